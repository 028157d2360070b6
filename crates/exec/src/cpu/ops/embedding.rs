//! The token embedding.

use std::sync::Arc;

use dwell_circuit::internal::Embed;
use dwell_formats::Format;
use dwell_model::Bytes;

use crate::cpu::command::{Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::Descriptor;
use crate::cpu::memory::Memory;
use crate::cpu::scratch::ScratchSizes;
use crate::cpu::table::{Table, span};
use crate::{Capacity, Program, Result};

struct Lookup {
    table: Bytes,
    format: Format,
    row_bytes: usize,
    scale: f32,
    output: Table<f32>,
}

impl CpuOp for Embed {
    fn scratch(&self, _: &Program, _: Capacity) -> ScratchSizes {
        ScratchSizes::default()
    }

    fn commands(&self, memory: &Memory, _: &mut Descriptor) -> Result<Commands> {
        let weight = memory.program.weight(self.table);
        let (table, format) = (weight.matrices[0].clone(), weight.format);
        let row_bytes = table.len() / weight.rows;
        let stage = Arc::new(Lookup { table, format, row_bytes, scale: self.scale, output: memory.edge(self.output)? });
        Ok(Commands::alike(|| vec![("", body(&stage, Lookup::run))]))
    }
}

impl Lookup {
    /// A task is a row.
    fn run(&self, TaskContext { step, tasks, .. }: TaskContext<'_>) {
        for task in tasks.of(step.rows.len()) {
            // SAFETY: the row is this task's.
            let output = unsafe { self.output.part_mut(task.index, 0..self.output.width()) };
            self.format.decode(&self.table[span(step.rows[task.index].token_id(), self.row_bytes)], output);
            output.iter_mut().for_each(|value| *value *= self.scale);
        }
    }
}
