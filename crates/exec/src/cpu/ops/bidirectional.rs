//! An encoder's attention. A task lays one head of its sequence out as pages of a KV cache, in the worker's own memory.

use std::sync::Arc;

use dwell_circuit::internal::Bidirectional;
use dwell_kernels::cpu::{HeadLayout, Level};
use dwell_kernels::layout::PAGE_TOKENS;

use super::attention::bits;
use crate::cpu::command::{Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::{Descriptor, TILE_ROWS};
use crate::cpu::memory::Memory;
use crate::cpu::scratch::{Scratch, ScratchSizes};
use crate::cpu::table::{Table, span};
use crate::{Capacity, Program, Result};

/// The most queries of a task: enough to pay for laying the pages out, and few enough for one text to keep many threads busy.
const TASK_ROWS: usize = 256;
/// The queries that pass over the pages together.
const QUERIES: usize = 4 * TILE_ROWS;

struct Layer {
    level: Level,
    stage: Bidirectional,
    inputs: [Table<f32>; 3],
    output: Table<f32>,
}

impl CpuOp for Bidirectional {
    fn scratch(&self, _: &Program, capacity: Capacity) -> ScratchSizes {
        let pages = capacity.rows.min(capacity.context).div_ceil(PAGE_TOKENS);
        let page = pages * HeadLayout::new(self.head_dim, self.head_dim).page_len();
        ScratchSizes { group: QUERIES / TILE_ROWS, head_dim: self.head_dim, page, ..Default::default() }
    }

    fn commands(&self, memory: &Memory, _: &mut Descriptor) -> Result<Commands> {
        let [queries, keys, values] = self.inputs.map(|edge| memory.edge(edge));
        let (inputs, output) = ([queries?, keys?, values?], memory.edge(self.output)?);
        let layer = Arc::new(Layer { level: memory.level, stage: self.clone(), inputs, output });
        Ok(Commands::alike(|| vec![("", body(&layer, Layer::attend))]))
    }
}

impl Layer {
    /// A task is one head of some rows of a sequence.
    fn attend(&self, TaskContext { step, tasks, scratch: Scratch { attention, page: pages, .. } }: TaskContext<'_>) {
        let Bidirectional { heads, head_dim, scale, .. } = self.stage;
        let layout = HeadLayout::new(head_dim, head_dim);
        let parts = step.runs.iter().map(|run| run.len().div_ceil(TASK_ROWS)).max().unwrap_or(0);
        for task in tasks.of(step.runs.len() * parts * heads) {
            let (part, columns) = (task.index / heads, span(task.index % heads, head_dim));
            let run = &step.runs[part / parts];
            let start = run.start + part % parts * TASK_ROWS;
            let end = run.end.min(start + TASK_ROWS);
            if start >= end {
                continue;
            }
            // SAFETY: earlier stages wrote the edges.
            let head = |input: usize, row: usize| unsafe { self.inputs[input].part(row, columns.clone()) };
            for (position, row) in run.clone().enumerate() {
                let page = &mut pages[span(position / PAGE_TOKENS, layout.page_len())];
                layout.store(page, position % PAGE_TOKENS, head(1, row), head(2, row));
            }
            for rows in (start..end).step_by(QUERIES).map(|first| first..end.min(first + QUERIES)) {
                for (query, row) in attention.begin(layout, rows.len()).chunks_exact_mut(head_dim).zip(rows.clone()) {
                    query.iter_mut().zip(head(0, row)).for_each(|(query, value)| *query = value * scale);
                }
                attention.attend(
                    self.level,
                    rows.len(),
                    0..run.len().div_ceil(PAGE_TOKENS),
                    |page| &pages[span(page, layout.page_len())],
                    |_, page| bits(0..run.len(), page),
                    |_, _, _| (),
                );
                for (query, row) in rows.enumerate() {
                    // SAFETY: this head of these rows is this task's.
                    attention.finish(query, unsafe { self.output.part_mut(row, columns.clone()) });
                }
            }
        }
    }
}
