//! The memory that an executor's workers share, all of it reserved at the start.

use std::sync::Arc;

use bytemuck::Pod;
use dwell_circuit::{EdgeIdx, MemoryPlan};
use dwell_kernels::cpu::{Level, Quantized};
use dwell_runtime::Device;

use super::scratch::ScratchSizes;
use super::slots::Slots;
use super::states::States;
use super::table::Table;
use crate::{Capacity, Error, Program, Result};

pub(super) struct Memory {
    pub(super) program: Arc<Program>,
    pub(super) capacity: Capacity,
    pub(super) level: Level,
    pub(super) logits: Table<f32>,
    pub(super) states: States,
    /// The prepared input of the stage at work, in either form.
    pub(super) floats: Table<f32>,
    pub(super) blocks: Table<Quantized>,
    /// Results within a stage: each expert's product, each split's attention, or what a convolution or a hash made.
    pub(super) partials: Table<f32>,
    /// Where experts are, if not in the mapped files.
    pub(super) slots: Option<Arc<Slots>>,
    pub(super) sizes: ScratchSizes,
    arena: Table<u8>,
    plan: MemoryPlan,
}

impl Memory {
    pub(super) fn new(
        program: Arc<Program>,
        device: &Device,
        capacity: Capacity,
        level: Level,
        sizes: ScratchSizes,
    ) -> Result<Self> {
        let rows = capacity.rows.max(capacity.outputs);
        let plan = MemoryPlan::new(&program.circuit, &program.stages, rows);
        Ok(Memory {
            logits: Table::allocate(device, capacity.outputs, program.output_width())?,
            states: States::new(&program.circuit, device, capacity)?,
            floats: Table::allocate(device, rows, sizes.input)?,
            blocks: Table::allocate(device, rows, Quantized::row_len(sizes.input))?,
            partials: Table::allocate(device, 1, sizes.partials)?,
            arena: Table::allocate(device, 1, plan.size())?,
            slots: None,
            program,
            capacity,
            level,
            plan,
            sizes,
        })
    }

    /// The memory of an edge that a stage writes, whose elements are 32 bits wide.
    pub(super) fn edge<T: Pod>(&self, index: EdgeIdx) -> Result<Table<T>> {
        let circuit = &self.program.circuit;
        let edge = circuit.edge(index);
        let refuse = |why| Err(Error::Unsupported(format!("edge {} {why}", edge.id)));
        if edge.format.block_bytes() != size_of::<T>() {
            return refuse("is not 32 bits wide, as the CPU needs");
        }
        let rows =
            circuit.rows(index, if circuit.is_selected(index) { self.capacity.outputs } else { self.capacity.rows });
        match (edge.binds, self.plan.offset(index)) {
            // A drafter's may be of another width, but it writes no more than the model's.
            (Some(_), _) => Ok(self.logits.view(0, rows, self.logits.width())),
            (None, Some(offset)) => Ok(self.arena.view(offset, rows, edge.dim_value as usize)),
            _ => refuse("is never in memory"),
        }
    }
}
