//! The layers whose experts can live on the host, and the sizes of their slots.

use dwell_circuit::WeightIdx;
use dwell_circuit::internal::{Combine, Gate, Route, StageKind};
use dwell_experts::Source;
use dwell_kernels::gpu::GEMV_ROWS;

use crate::gpu::sizes::Sizes;
use crate::{Error, Program, Result, Weight};

/// One layer's routed experts.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    /// The index of the gate's stage, each time that the layer runs. The combine's is the next.
    pub(crate) stages: Vec<usize>,
    /// These three are of the first time. Later ones differ only in their edges.
    pub(crate) gate: Gate,
    pub(crate) route: Route,
    pub(crate) combine: Combine,
    pub(crate) source: Source,
    /// Where each matrix starts in a slot on the GPU, and where the next slot does.
    pub(crate) starts: [usize; 4],
    /// What kernels read past the end of a matrix.
    pub(crate) overread: usize,
}

impl Layer {
    pub(crate) fn all(sizes: &dyn Sizes, program: &Program) -> Result<Vec<Self>> {
        let mut layers: Vec<Self> = Vec::new();
        for (stage, current) in program.stages.iter().enumerate() {
            if !matches!(current.kind, StageKind::Gate(Gate { route: Some(_), .. })) {
                continue;
            }
            let Some((gate, route, combine)) = routed_at(program, stage) else {
                return Err(refuse(format_args!("those of {} are not summed in the next stage", current.label)));
            };
            let constants = |gate: &Gate, route: Route| (gate.input.norm, gate.biases, gate.gating, route.top_k);
            let is_same = |layer: &&mut Self| {
                layer.weights() == matrices(gate, combine)
                    && constants(&layer.gate, layer.route) == constants(gate, route)
            };
            if let Some(layer) = layers.iter_mut().find(is_same) {
                layer.stages.push(stage);
                continue;
            }
            let weights = matrices(gate, combine).map(|weight| weight.map(|weight| program.weight(weight)));
            let size = |weight: &Weight| sizes.matrix_bytes(weight.format, weight.rows, weight.columns);
            let [first, second, third] = weights.map(|weight| weight.map_or(0, size).next_multiple_of(256));
            let overread = weights.iter().flatten().map(|it| sizes.overread_bytes(it.format, it.columns)).max();
            let source = Source::new(weights.map(|it| it.map_or(Vec::new(), |it| it.matrices.clone())), route.top_k);
            let starts = [0, first, first + second, first + second + third];
            if u32::try_from(starts[3].max(source.layer().bytes)).is_err() {
                return Err(refuse("one of them is 4 GiB or larger"));
            }
            let (gate, combine, overread) = (gate.clone(), combine.clone(), overread.unwrap_or(0));
            layers.push(Self { stages: vec![stage], gate, route, combine, source, starts, overread });
        }
        let placed = layers.iter().flat_map(Self::weights).flatten().count();
        match program.routed_weights().len() {
            0 => Err(refuse("it has none")),
            count if count != placed => Err(refuse("some are used outside a feed-forward block")),
            _ => Ok(layers),
        }
    }

    pub(crate) fn weights(&self) -> [Option<WeightIdx>; 3] {
        matrices(&self.gate, &self.combine)
    }

    pub(crate) fn experts(&self) -> usize {
        self.source.layer().experts
    }

    pub(crate) fn slot_bytes(&self) -> usize {
        self.starts[3]
    }

    pub(crate) fn sizes(&self) -> ExpertSizes {
        let (top_k, stored) = (self.route.top_k, self.source.layer().bytes);
        ExpertSizes { experts: self.experts(), top_k, slot: self.slot_bytes(), stored }
    }

    /// Its sizes on the GPU.
    pub(crate) fn on_gpu(&self) -> dwell_experts::Layer {
        dwell_experts::Layer { bytes: self.slot_bytes(), ..self.source.layer() }
    }
}

/// The routed gate of a stage, if the next stage sums its experts.
pub(crate) fn routed_at(program: &Program, stage: usize) -> Option<(&Gate, Route, &Combine)> {
    match (&program.stages[stage].kind, &program.stages.get(stage + 1)?.kind) {
        (StageKind::Gate(gate @ Gate { route: Some(route), .. }), StageKind::Combine(combine))
            if combine.experts == route.experts =>
        {
            Some((gate, *route, combine))
        }
        _ => None,
    }
}

/// In their order in a slot, where one that is missing takes no room.
fn matrices(gate: &Gate, combine: &Combine) -> [Option<WeightIdx>; 3] {
    [Some(gate.gate), gate.up, Some(combine.weight)]
}

fn refuse(why: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("this model's experts cannot be kept off the GPU: {why}"))
}

/// The sizes of one layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertSizes {
    /// How many it has.
    pub experts: usize,
    /// How many a token uses.
    pub top_k: usize,
    /// The bytes of one on the GPU.
    pub slot: usize,
    /// The bytes of one on the host.
    pub stored: usize,
}

impl ExpertSizes {
    /// The least [transit area](crate::Offloading::transit_bytes) that works: a slot in each half. If no miss may go
    /// to the CPU, it must also hold all that a step of a few rows can miss.
    pub fn least_transit(self, fetches_all: bool) -> usize {
        let misses = if fetches_all { self.experts.min(GEMV_ROWS * self.top_k) } else { 0 };
        misses.max(2) * self.slot
    }
}
