//! Pooling.

use std::sync::Arc;

use dwell_circuit::internal::Pool;
use dwell_kernels::cpu::{self, Level};

use crate::cpu::command::{Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::Descriptor;
use crate::cpu::memory::Memory;
use crate::cpu::scratch::ScratchSizes;
use crate::cpu::table::Table;
use crate::{Capacity, Program, Result};

struct Pooler {
    level: Level,
    is_mean: bool,
    input: Table<f32>,
    output: Table<f32>,
}

impl CpuOp for Pool {
    fn scratch(&self, _: &Program, _: Capacity) -> ScratchSizes {
        ScratchSizes::default()
    }

    fn commands(&self, memory: &Memory, _: &mut Descriptor) -> Result<Commands> {
        let (input, output) = (memory.edge(self.input)?, memory.edge(self.output)?);
        let stage = Arc::new(Pooler { level: memory.level, is_mean: self.is_mean, input, output });
        Ok(Commands::alike(|| vec![("", body(&stage, Pooler::run))]))
    }
}

impl Pooler {
    /// A task is an output.
    fn run(&self, TaskContext { step, tasks, .. }: TaskContext<'_>) {
        let width = self.input.width();
        for task in tasks.of(step.outputs.len()) {
            let row = step.outputs[task.index] as usize;
            let rows = if self.is_mean { step.run_of(row) } else { row..row + 1 };
            let share = 1.0 / rows.len() as f32;
            // SAFETY: an earlier stage wrote the input, and the output's row is this task's.
            let (rows, output) = unsafe { (self.input.rows(rows), self.output.part_mut(task.index, 0..width)) };
            output.fill(0.0);
            cpu::add_weighted(self.level, rows.chunks(width).map(|row| (share, row)), output);
        }
    }
}
