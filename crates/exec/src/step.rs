//! A step, and the sizes that bound it.

use dwell_circuit::internal::Signature;
use dwell_kernels::layout::{INVARIANT_ROWS, PAGE_TOKENS, Row};

use crate::{Drafter, Draw, Error, Program, Result, Settings, StepKind};

/// Bounds on a [`Capacity`], within which no size of a buffer, a grid or a table's entry overflows.
pub(crate) const MAX_ROWS: usize = 4096;
const MAX_CONTEXT: usize = 1 << 24;
const MAX_PAGES: usize = 1 << 30;

/// The sizes that an executor allocates for, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Rows in a step: from 1 to 4,096.
    pub rows: usize,
    /// Rows of a step that get logits: at most `rows`.
    pub outputs: usize,
    /// Sequences that have a page table: from 1 to 4,096.
    pub sequences: usize,
    /// Positions in a sequence: from 1 to 2^24.
    pub context: usize,
    /// KV pages, shared by all sequences: from 1 to 2^30.
    pub pages: usize,
}

impl Capacity {
    /// The most rows of any step.
    pub const MAX_ROWS: usize = MAX_ROWS;

    /// The length of one sequence's page table.
    pub fn pages_per_sequence(&self) -> usize {
        self.context.div_ceil(PAGE_TOKENS)
    }

    /// The most outputs of a step that chooses tokens: one for each sequence, or those of a step that verifies a draft.
    pub fn draws(&self) -> usize {
        self.outputs.min(self.sequences.max(INVARIANT_ROWS))
    }

    /// Refuses sizes for which a checked step could still leave its buffers.
    pub(crate) fn check(&self) -> Result<()> {
        let Self { rows, outputs, sequences, context, pages } = *self;
        let sizes = [(rows, MAX_ROWS), (sequences, MAX_ROWS), (context, MAX_CONTEXT), (pages, MAX_PAGES)];
        let fits = outputs <= rows && sizes.iter().all(|&(size, most)| (1..=most).contains(&size));
        if fits { Ok(()) } else { Err(Error::Unsupported(format!("no executor can be made for {self:?}"))) }
    }

    /// Refuses draws that are too many, or not one for each output.
    pub(crate) fn check_draws(&self, outputs: usize, draws: &[(Settings, Draw<'_>)]) -> Result<()> {
        let fits = draws.len() == outputs && outputs <= self.draws();
        if fits { Ok(()) } else { Err(Error::InvalidStep("it has too many draws, or not one for each output")) }
    }

    /// Refuses a step that would make a kernel leave its buffers.
    pub(crate) fn check_step(&self, step: Step<'_>, program: &Program) -> Result<()> {
        let refuse = |why| Err(Error::InvalidStep(why));
        if step.rows.is_empty() || step.rows.len() > self.rows {
            return refuse("it has no rows, or more than the executor was made for");
        }
        if step.outputs.len() > self.outputs || step.outputs.iter().any(|&row| row as usize >= step.rows.len()) {
            return refuse("it wants too many outputs, or one of a row that it lacks");
        }
        let most = match (step.kind, program.drafter()) {
            (StepKind::Draft { .. }, None) => 0,
            (StepKind::Plain, _) | (StepKind::DRAFT, Some(Drafter::WithCache | Drafter::WithState)) => self.rows,
            // A GPU runs it as a step of several rows.
            (StepKind::Draft { is_tentative: true, .. }, _) if self.rows == 1 => 0,
            _ => INVARIANT_ROWS,
        };
        if step.rows.len() > most {
            return refuse("it has too many rows for its kind, or the program has no drafter");
        }
        let vocabulary = if step.kind.is_draft() { program.draft_vocabulary() } else { program.vocabulary() };
        let Signature { positions, token_types, is_bidirectional, .. } = program.signature;
        for (index, row) in step.rows.iter().enumerate() {
            if row.token_id() >= vocabulary || row.token_type() >= token_types {
                return refuse("a token is outside the vocabulary");
            }
            if row.sequence as usize >= self.sequences || row.position as usize >= self.context.min(positions) {
                return refuse("a sequence or position is out of range");
            }
            let earlier = &step.rows[..index];
            let in_order = match earlier.last() {
                Some(last) if last.sequence == row.sequence => row.position == last.position + 1,
                _ if is_bidirectional && row.position > 0 => return refuse("an encoder takes each sequence whole"),
                _ => earlier.iter().all(|other| other.sequence != row.sequence),
            };
            if !in_order {
                return refuse("a sequence's rows must stand together, at consecutive positions");
            }
        }
        Ok(())
    }

    /// Refuses a page or sequence that is not there. Gives the unit's size among `sizes`.
    pub(crate) fn check_unit(&self, unit: CacheUnit, sizes: CacheBytes) -> Result<usize> {
        match unit {
            CacheUnit::Page(page) if (page as usize) < self.pages => Ok(sizes.page),
            CacheUnit::State(sequence) if sequence < self.sequences => Ok(sizes.state),
            _ => Err(Error::InvalidStep("there is no such page or state")),
        }
    }

    /// Refuses page table entries that lie outside the table or the cache.
    pub(crate) fn check_pages(&self, sequence: usize, first: usize, pages: &[u32]) -> Result<()> {
        let fits = sequence < self.sequences
            && first.saturating_add(pages.len()) <= self.pages_per_sequence()
            && pages.iter().all(|&page| (page as usize) < self.pages);
        if fits { Ok(()) } else { Err(Error::InvalidStep("a page lies outside the page table or the cache")) }
    }
}

/// Memory that outlives a step, in the units in which it can be saved and restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheUnit {
    /// A page of the KV cache, of every layer that attends to all positions.
    Page(u32),
    /// All that a sequence keeps outside its pages: the state of windowed and recurrent layers, a drafter's too. It
    /// is as of the last row that is not [tentative](StepKind::Tentative). A row at position 0 starts it afresh.
    State(usize),
}

/// The bytes that each kind of [`CacheUnit`] takes when saved. Either is 0 if the model has no layer of that kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheBytes {
    /// Of a [`CacheUnit::Page`].
    pub page: usize,
    /// Of a [`CacheUnit::State`].
    pub state: usize,
}

/// One pass through the model.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    /// The tokens fed. A sequence's rows stand together, at consecutive positions.
    pub rows: &'a [Row],
    /// The indices of the rows that get logits.
    pub outputs: &'a [u32],
    /// What the rows go through, and what they leave behind.
    pub kind: StepKind,
}

impl<'a> Step<'a> {
    /// A [plain](StepKind::Plain) one.
    pub const fn new(rows: &'a [Row], outputs: &'a [u32]) -> Self {
        Self { rows, outputs, kind: StepKind::Plain }
    }
}
