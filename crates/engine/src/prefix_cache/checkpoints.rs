//! Saved states of recurrent and windowed layers.
//!
//! Such a state cannot be rewound, so a sequence can resume from cached pages only where it has a checkpoint.

use std::collections::VecDeque;

use dwell_exec::{CacheUnit, Executor, Result, Saved};

/// Bounds the time of a search, where states are so small that memory would not.
const MAX_CHECKPOINTS: u64 = 256;

struct Checkpoint {
    /// The tokens that the state has seen.
    tokens: Vec<u32>,
    state: Saved,
}

pub(crate) struct Checkpoints {
    /// The least recently used first.
    saved: VecDeque<Checkpoint>,
    limit: usize,
    state_bytes: usize,
}

impl Checkpoints {
    pub(crate) fn new(state_bytes: usize, memory: u64) -> Self {
        Self { saved: VecDeque::new(), limit: (memory / state_bytes as u64).min(MAX_CHECKPOINTS) as usize, state_bytes }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.limit > 0
    }

    /// Whether there is room for just one checkpoint, and it is the one after `tokens`.
    pub(crate) fn is_filled_by(&self, tokens: &[u32]) -> bool {
        self.limit == 1 && self.saved.iter().any(|saved| saved.tokens == tokens)
    }

    pub(crate) fn bytes(&self) -> u64 {
        (self.saved.len() * self.state_bytes) as u64
    }

    /// The lengths of the prefixes of `tokens` that have a checkpoint.
    pub(crate) fn along(&self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        self.saved.iter().filter(|saved| tokens.starts_with(&saved.tokens)).map(|saved| saved.tokens.len())
    }

    /// The longest of them.
    pub(crate) fn longest(&self, tokens: &[u32]) -> usize {
        self.along(tokens).max().unwrap_or(0)
    }

    /// The state after `tokens`. Looking is no use of it.
    pub(crate) fn get(&self, tokens: &[u32]) -> Option<Saved> {
        self.saved.iter().find(|saved| saved.tokens == tokens).map(|saved| saved.state.clone())
    }

    /// Loads the state after `tokens` into a slot. [`Self::longest`] has found their length.
    pub(crate) fn restore(&mut self, executor: &mut dyn Executor, slot: usize, tokens: &[u32]) -> Result<()> {
        self.touch(tokens).map_or(Ok(()), |saved| executor.restore(CacheUnit::State(slot), &saved.state))
    }

    /// Saves the state of a slot that has computed exactly `tokens`.
    pub(crate) fn save(&mut self, executor: &mut dyn Executor, slot: usize, tokens: &[u32]) -> Result<()> {
        if let Some(state) = self.make_room(tokens) {
            executor.save(CacheUnit::State(slot), &state)?;
            self.saved.push_back(Checkpoint { tokens: tokens.to_vec(), state });
        }
        Ok(())
    }

    /// Keeps a state that has come from the disk.
    pub(crate) fn insert(&mut self, tokens: &[u32], state: &Saved) {
        if self.make_room(tokens).is_some() {
            self.saved.push_back(Checkpoint { tokens: tokens.to_vec(), state: state.clone() });
        }
    }

    /// Memory for the state after `tokens`, unless that is not to be added.
    fn make_room(&mut self, tokens: &[u32]) -> Option<Saved> {
        if tokens.is_empty() || !self.has_room() || self.touch(tokens).is_some() {
            return None;
        }
        let oldest = if self.saved.len() == self.limit { self.saved.pop_front() } else { None };
        Some(oldest.map(|oldest| oldest.state.recycle()).unwrap_or_default())
    }

    fn touch(&mut self, tokens: &[u32]) -> Option<&Checkpoint> {
        let index = self.saved.iter().position(|saved| saved.tokens == tokens)?;
        self.saved.make_contiguous()[index..].rotate_left(1);
        self.saved.back()
    }
}
