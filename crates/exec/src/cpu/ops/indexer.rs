//! The indexer of sparse attention. Its keys are `f32`.

use std::ops::Range;
use std::sync::Arc;

use dwell_circuit::internal::{Index, Indexer, Rope};
use dwell_kernels::cpu::{self, INDEX_HEADS, Level};
use dwell_kernels::layout::INVARIANT_ROWS;

use super::attention::rotate;
use crate::cpu::command::{Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::Descriptor;
use crate::cpu::inputs::{Gains, vector};
use crate::cpu::memory::Memory;
use crate::cpu::scratch::{Scratch, ScratchSizes};
use crate::cpu::states::{GroupKeys, Recurrent};
use crate::cpu::table::Table;
use crate::{Capacity, Program, Result};

/// The pages whose groups one task scores, in a step of few rows.
const SPLIT_PAGES: usize = 16;

struct IndexerLayer {
    level: Level,
    indexer: Indexer,
    query: Table<f32>,
    query_norm: Option<Gains>,
    key: Table<f32>,
    weights: Option<Table<f32>>,
    mean: Option<Mean>,
    keys: GroupKeys,
    /// Those of each of a few rows.
    scores: Table<f32>,
    output: Table<u32>,
}

struct Mean {
    norm: Option<Gains>,
    rope: Rope,
    frequencies: Vec<f32>,
    rotations: usize,
    /// The sum of the keys since the last whole group.
    pending: Recurrent,
}

impl CpuOp for Index {
    fn scratch(&self, program: &Program, capacity: Capacity) -> ScratchSizes {
        let (Indexer { head_dim, group, .. }, width) = (self.indexer, program.circuit.width(self.query));
        let (heads, groups) = ((width / head_dim).next_multiple_of(INDEX_HEADS), capacity.context / group);
        let floats = (heads + 1) * (head_dim + 1) + groups;
        ScratchSizes { floats, groups, partials: INVARIANT_ROWS * groups, ..Default::default() }
    }

    fn commands(&self, memory: &Memory, descriptor: &mut Descriptor) -> Result<Commands> {
        let mean = self.indexer.mean.map(|mean| {
            let frequencies = vector(&memory.program, mean.rope.frequencies);
            Result::<_>::Ok(Mean {
                norm: Gains::new(&memory.program, Some(mean.norm)),
                rope: mean.rope,
                rotations: descriptor.add_rotations(frequencies.clone(), 0)?,
                frequencies,
                pending: memory.states.recurrent(mean.pending),
            })
        });
        let stage = Arc::new(IndexerLayer {
            level: memory.level,
            indexer: self.indexer,
            query: memory.edge(self.query)?,
            query_norm: Gains::new(&memory.program, self.query_norm),
            key: memory.edge(self.key)?,
            weights: self.weights.map(|edge| memory.edge(edge)).transpose()?,
            mean: mean.transpose()?,
            keys: memory.states.group_keys(self.indexer.state),
            scores: memory.partials.view(0, INVARIANT_ROWS, memory.capacity.context / self.indexer.group),
            output: memory.edge(self.output)?,
        });
        Ok(Commands::alike(|| {
            vec![
                (".store", body(&stage, IndexerLayer::store)),
                (".score", body(&stage, IndexerLayer::score_splits)),
                ("", body(&stage, IndexerLayer::choose)),
            ]
        }))
    }
}

/// Orders as the score does, from the best, and then by the group.
fn rank(group: usize, score: f32) -> u64 {
    let bits = (score + 0.0).to_bits();
    u64::from(if bits >> 31 == 1 { bits } else { i32::MAX as u32 - bits }) << 32 | group as u64
}

impl IndexerLayer {
    fn whole_groups(&self, step: &Descriptor, row: usize) -> usize {
        (step.rows[row].position as usize + 1) / self.indexer.group
    }

    /// It is so little work that one task does it all.
    fn store(&self, TaskContext { step, tasks, .. }: TaskContext<'_>) {
        let group = self.indexer.group;
        for row in (0..step.rows.len()).filter(|_| tasks.is_first()) {
            // SAFETY: an earlier stage wrote the edge, and no other task is at work.
            let (key, stored) = unsafe { (self.key.rows(row..row + 1), self.keys.completed(step, row)) };
            let Some(mean) = &self.mean else {
                stored.into_iter().for_each(|stored| stored.copy_from_slice(key));
                continue;
            };
            // SAFETY: as above.
            let sum = unsafe { mean.pending.before(step, row, 0..key.len()) };
            sum.iter_mut().zip(key).for_each(|(sum, key)| *sum += key);
            if let Some(stored) = stored {
                sum.iter_mut().for_each(|sum| *sum /= group as f32);
                Gains::apply(mean.norm.as_ref(), self.level, sum, stored);
                let first = (step.rows[row].position as usize + 1 - group) as f32;
                rotate(
                    stored,
                    mean.frequencies.iter().map(|frequency| (first * frequency).sin_cos()),
                    Some(mean.rope),
                    1.0,
                );
                sum.fill(0.0);
            }
        }
    }

    /// Scores the groups that end in some of a row's pages. `scores` starts with the first of them.
    ///
    /// # Safety
    /// No task of this command writes a page.
    unsafe fn score(
        &self,
        step: &Descriptor,
        row: usize,
        pages: Range<usize>,
        floats: &mut [f32],
        mut scores: &mut [f32],
    ) {
        let head_dim = self.indexer.head_dim;
        let heads = (self.query.width() / head_dim).next_multiple_of(INDEX_HEADS);
        let (head, floats) = floats[..head_dim + heads * (head_dim + 1)].split_at_mut(head_dim);
        floats.fill(0.0);
        let (weights, queries) = floats.split_at_mut(heads);
        // SAFETY: earlier stages wrote the edges.
        let own = |edge| unsafe { Table::rows(edge, row..row + 1) };
        for (index, raw) in own(&self.query).chunks_exact(head_dim).enumerate() {
            Gains::apply(self.query_norm.as_ref(), self.level, raw, head);
            if let Some(mean) = &self.mean {
                rotate(head, step.turns(mean.rotations, row).iter().copied(), Some(mean.rope), 1.0);
            }
            queries[index..].iter_mut().step_by(heads).zip(&*head).for_each(|(query, element)| *query = *element);
            weights[index] = self.weights.as_ref().map_or(1.0, |weights| own(weights)[index]);
        }
        let whole = self.whole_groups(step, row);
        for groups in pages.map(|page| self.keys.in_page(page, whole)).filter(|groups| !groups.is_empty()) {
            let scores = scores.split_off_mut(..groups.len()).expect("it has room for them");
            // SAFETY: the caller rules out writers.
            cpu::index_scores(self.level, queries, weights, unsafe { self.keys.keys(step.pages(row), groups) }, scores);
        }
    }

    /// In a step of few rows, a task is some pages of one.
    fn score_splits(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        let rows = if step.rows.len() <= INVARIANT_ROWS { step.rows.len() } else { 0 };
        let chooses = |row: &usize| self.whole_groups(step, *row) > self.indexer.top;
        let splits =
            (0..rows).filter(chooses).map(|row| step.pages(row).len().div_ceil(SPLIT_PAGES)).max().unwrap_or(0);
        for task in tasks.of(rows * splits) {
            let (row, first) = (task.index / splits, task.index % splits * SPLIT_PAGES);
            let before = |page: usize| self.keys.in_page(page, self.whole_groups(step, row)).start;
            let groups = before(first)..before(first + SPLIT_PAGES);
            if chooses(&row) && !groups.is_empty() {
                // SAFETY: `store` ran before this command, and these scores are this task's.
                unsafe {
                    self.score(
                        step,
                        row,
                        first..first + SPLIT_PAGES,
                        &mut scratch.floats,
                        self.scores.part_mut(row, groups),
                    )
                };
            }
        }
    }

    /// A task is a row.
    fn choose(&self, TaskContext { step, tasks, scratch: Scratch { floats, ranks, .. } }: TaskContext<'_>) {
        let top = self.indexer.top;
        for row in tasks.of(step.rows.len()).map(|task| task.index) {
            // SAFETY: the row is this task's.
            let (groups, output) = (self.whole_groups(step, row), unsafe { self.output.part_mut(row, 0..top) });
            if groups <= top {
                (0..).zip(output).for_each(|(slot, output)| *output = if slot < groups { slot as u32 } else { 0 });
                continue;
            }
            let (own, floats) = floats.split_at_mut(groups);
            // SAFETY: `store` and `score_splits` ran before this command, which writes no page and no shared score.
            let scores = unsafe {
                if step.rows.len() <= INVARIANT_ROWS {
                    self.scores.part(row, 0..groups)
                } else {
                    self.score(step, row, 0..step.pages(row).len(), floats, own);
                    own
                }
            };
            ranks.clear();
            ranks.extend(scores.iter().enumerate().map(|(group, &score)| rank(group, score)));
            ranks.select_nth_unstable(top);
            output.iter_mut().zip(&*ranks).for_each(|(output, &rank)| *output = rank as u32);
            output.sort_unstable();
        }
    }
}
