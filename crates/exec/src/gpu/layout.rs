//! Where everything lies in the executor's one allocation on the GPU.

use std::ops::Range;

use dwell_circuit::{Circuit, EdgeIdx, MemoryPlan, WeightIdx};

use super::class::StepClass;
use super::sizes::Sizes;
use super::states::StatePlaces;
use crate::{Capacity, Program, Weight};

/// A weight's bytes. A vector is kept as it is, and matrices are repacked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WeightPlace {
    /// False for experts that live on the host.
    pub(crate) is_here: bool,
    pub(crate) data: usize,
    /// From one expert's or head's matrix to the next.
    pub(crate) matrix_bytes: usize,
    /// The address of each expert's matrix. Kernels reach experts through this alone.
    pub(crate) table: Option<usize>,
}

/// Offsets into the allocation, which starts with the step descriptor.
#[derive(Debug)]
pub(crate) struct Layout {
    /// The program's circuit, with the inputs of products as halves if the back end takes them so.
    pub(crate) circuit: Circuit,
    pub(crate) states: StatePlaces,
    pub(crate) page_tables: usize,
    /// The back end's to divide.
    pub(crate) scratch: usize,
    pub(crate) logits: usize,
    pub(crate) size: usize,
    pub(crate) plan: MemoryPlan,
    arena: usize,
    weights: Vec<WeightPlace>,
    weights_end: usize,
}

impl Layout {
    /// If experts are `offloaded`, only their tables have a place here.
    pub(crate) fn new(sizes: &dyn Sizes, program: &Program, capacity: Capacity, offloaded: bool) -> Self {
        let mut circuit = program.circuit.clone();
        if sizes.has_f16_edges() {
            circuit.use_f16_product_inputs(&program.stages);
        }
        let plan = MemoryPlan::new(&circuit, &program.stages, capacity.rows);

        let mut size = 0_usize;
        let mut take = |bytes: usize| {
            let offset = size;
            size = size.saturating_add(bytes).checked_next_multiple_of(256).unwrap_or(usize::MAX);
            offset
        };
        // One more word, for the token that the megakernel chooses.
        take(StepClass::largest(capacity).descriptor_bytes() + 4);

        let routed = program.routed_weights();
        let weights = (program.weights.iter().zip(circuit.weights()).enumerate())
            .map(|(index, (weight, declared))| {
                let matrix_bytes = match declared.is_vector {
                    true => 4 * weight.rows * weight.columns,
                    false => sizes.matrix_bytes(weight.format, weight.rows, weight.columns),
                };
                let is_table = program.ngram_stages().any(|(_, stage)| stage.table.table.0 == index);
                let is_routed = routed.contains(&WeightIdx(index));
                let is_here = !(is_table || is_routed && offloaded);
                let data = take(if is_here { matrix_bytes * weight.matrices.len() } else { 0 });
                let table = declared.experts.filter(|_| is_routed).map(|experts| take(8 * experts));
                WeightPlace { is_here, data, matrix_bytes, table }
            })
            .collect();
        let overread = |weight: &Weight| sizes.overread_bytes(weight.format, weight.columns);
        take(program.weights.iter().map(overread).max().unwrap_or(0));
        let weights_end = take(0);
        let states = StatePlaces::new(sizes, program, capacity, &mut take);

        Self {
            page_tables: take(4 * capacity.sequences * capacity.pages_per_sequence()),
            scratch: take(sizes.scratch_bytes(program, capacity)),
            logits: take(4 * capacity.outputs * program.output_width()),
            arena: take(plan.size()),
            size,
            plan,
            weights,
            weights_end,
            states,
            circuit,
        }
    }

    /// `None` for an edge that is fused away.
    pub(crate) fn edge(&self, edge: EdgeIdx) -> Option<usize> {
        match self.circuit.edge(edge).binds {
            Some(_) => Some(self.logits),
            None => self.plan.offset(edge).map(|offset| self.arena + offset),
        }
    }

    /// From the first weight to the end of the last.
    pub(crate) fn weights_range(&self) -> Range<usize> {
        self.weights.first().map_or(0, |first| first.data)..self.weights_end
    }

    pub(crate) fn weight(&self, weight: WeightIdx) -> WeightPlace {
        self.weights[weight.0]
    }
}
