//! All that changes from one step to the next. The host writes it between steps, and commands only read it.

use std::ops::Range;

use dwell_kernels::layout::{PAGE_TOKENS, Row};

use super::table::span;
use super::windows::{Windows, reach};
use crate::try_alloc::reserve;
use crate::{Capacity, Program, Result, Step};

/// The most rows that attend together.
pub(super) const TILE_ROWS: usize = 12;

pub(super) struct Descriptor {
    pub(super) rows: Vec<Row>,
    pub(super) outputs: Vec<u32>,
    pub(super) is_tentative: bool,
    /// How many logits an output gets.
    pub(super) logits: usize,
    /// In a commit: where each row was in the tentative step.
    pub(super) logged: Vec<usize>,
    /// The rows of each sequence.
    pub(super) runs: Vec<Range<usize>>,
    /// Runs of at most [`TILE_ROWS`] rows of one sequence.
    pub(super) tiles: Vec<Range<usize>>,
    /// The model's, and then its drafter's, where any layer is windowed.
    pub(super) windows: [Option<Windows>; 2],
    page_tables: Vec<u32>,
    table_len: usize,
    rotations: Vec<Rotations>,
}

/// The sine and cosine of each pair of each row, which all heads of all layers with these frequencies share.
struct Rotations {
    frequencies: Vec<f32>,
    /// What is added to positions.
    offset: i32,
    turns: Vec<(f32, f32)>,
}

impl Descriptor {
    pub(super) fn new(capacity: Capacity, program: &Program) -> Result<Self> {
        let table_len = capacity.pages_per_sequence();
        let mut page_tables = reserve(table_len.saturating_mul(capacity.sequences))?;
        page_tables.resize(table_len * capacity.sequences, 0);
        let (rows, outputs, tiles) = (reserve(capacity.rows)?, reserve(capacity.outputs)?, reserve(capacity.rows)?);
        let [model, drafter] =
            program.circuit.states_by_owner().map(|states| reach(states).map(|reach| Windows::new(reach, capacity)));
        let (runs, windows) = (reserve(capacity.rows)?, [model.transpose()?, drafter.transpose()?]);
        let (is_tentative, logits, logged, rotations) = Default::default();
        Ok(Descriptor {
            rows,
            outputs,
            is_tentative,
            logits,
            logged,
            runs,
            tiles,
            windows,
            page_tables,
            table_len,
            rotations,
        })
    }

    /// Has every step work out the turns for these frequencies, and returns their number for [`Self::turns`].
    pub(super) fn add_rotations(&mut self, frequencies: Vec<f32>, offset: i32) -> Result<usize> {
        if let Some(known) =
            self.rotations.iter().position(|known| known.frequencies == frequencies && known.offset == offset)
        {
            return Ok(known);
        }
        let turns = reserve(self.rows.capacity().saturating_mul(frequencies.len()))?;
        self.rotations.push(Rotations { frequencies, offset, turns });
        Ok(self.rotations.len() - 1)
    }

    pub(super) fn map_pages(&mut self, sequence: usize, first: usize, pages: &[u32]) {
        self.page_tables[sequence * self.table_len + first..][..pages.len()].copy_from_slice(pages);
    }

    pub(super) fn describe(&mut self, step: Step<'_>, program: &Program) {
        step.rows.clone_into(&mut self.rows);
        step.outputs.clone_into(&mut self.outputs);
        (self.is_tentative, self.logits) = (step.kind.is_tentative(), program.logit_count(step.kind));
        self.runs.clear();
        self.tiles.clear();
        for run in step.rows.chunk_by(|a, b| a.sequence == b.sequence) {
            let start = self.runs.last().map_or(0, |last| last.end);
            let end = start + run.len();
            self.runs.push(start..end);
            self.tiles.extend((start..end).step_by(TILE_ROWS).map(|first| first..end.min(first + TILE_ROWS)));
        }
        if let Some(windows) = &mut self.windows[usize::from(step.kind.is_draft())] {
            windows.admit(step.rows, &self.runs, self.is_tentative);
        }
        for Rotations { frequencies, offset, turns } in &mut self.rotations {
            turns.clear();
            for row in step.rows {
                turns.extend(
                    frequencies.iter().map(|frequency| ((row.position as i32 + *offset) as f32 * frequency).sin_cos()),
                );
            }
        }
    }

    /// Whether the step suits the commands for a single row, which write its page while they read the earlier ones.
    pub(super) fn is_decode(&self) -> bool {
        let pages = self.pages(0).split_last();
        let is_lone = self.rows.len() == 1 && self.outputs.len() <= 1 && !self.is_tentative;
        is_lone && pages.is_some_and(|(last, rest)| !rest.contains(last))
    }

    /// The rows of a row's sequence.
    pub(super) fn run_of(&self, row: usize) -> Range<usize> {
        self.runs[self.runs.partition_point(|run| run.end <= row)].clone()
    }

    /// The pages that a row attends over. Its own position is in the last.
    pub(super) fn pages(&self, row: usize) -> &[u32] {
        let Row { sequence, position, .. } = self.rows[row];
        &self.page_tables[span(sequence as usize, self.table_len)][..=position as usize / PAGE_TOKENS]
    }

    /// The same for the windowed layers of one owner. Entries before the row's window mean nothing.
    pub(super) fn window_pages(&self, owner: usize, row: usize) -> &[u32] {
        let Row { sequence, position, .. } = self.rows[row];
        self.windows[owner]
            .as_ref()
            .map_or(&[], |windows| &windows.table(sequence as usize)[..=position as usize / PAGE_TOKENS])
    }

    /// The sine and cosine of each pair of a row.
    pub(super) fn turns(&self, rotations: usize, row: usize) -> &[(f32, f32)] {
        let Rotations { frequencies, turns, .. } = &self.rotations[rotations];
        &turns[span(row, frequencies.len())]
    }
}
