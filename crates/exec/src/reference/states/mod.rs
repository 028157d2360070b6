//! What the reference remembers of its sequences, in the plainest form: all `f32`, and every position of a window.

#[cfg(feature = "testing")]
mod save;

use dwell_circuit::internal::{State, StateIdx};
use dwell_kernels::layout::{PAGE_TOKENS, Row};

use crate::Result;
use crate::try_alloc::grow;

pub(crate) struct States {
    kinds: Vec<State>,
    /// By sequence: the page for each run of `PAGE_TOKENS` positions.
    pub(crate) page_tables: Vec<Vec<u32>>,
    /// By state: an entry for each place in each page.
    paged: Vec<Vec<f32>>,
    /// By sequence and state: what is not in pages.
    own: Vec<Vec<Vec<f32>>>,
    /// By sequence and state: the position after the last that a window stored.
    lengths: Vec<Vec<u32>>,
}

/// The floats for each position: a key and a value, a group's key if the position ends one, or a hidden state.
fn entry_len(state: State) -> usize {
    match state {
        State::Groups { width, .. } | State::Hidden { width } => width,
        State::Full { kv_heads, head_dim, .. } | State::Windowed { kv_heads, head_dim, .. } => {
            kv_heads * (head_dim + state.value_dim())
        }
        State::Recurrent { .. } => 0,
    }
}

fn page_len(state: State) -> usize {
    if matches!(state, State::Windowed { .. }) { 0 } else { PAGE_TOKENS * entry_len(state) }
}

/// The floats that are saved with a sequence.
fn saved_len(state: State) -> usize {
    match state {
        State::Full { .. } | State::Groups { .. } | State::Hidden { .. } => 0,
        State::Windowed { window, .. } => (window - 1) * entry_len(state),
        State::Recurrent { rows, columns } => rows * columns,
    }
}

impl States {
    pub(crate) fn new(kinds: &[State], page_tables: Vec<Vec<u32>>) -> Self {
        let own = vec![kinds.iter().map(|&kind| vec![0.0; saved_len(kind)]).collect(); page_tables.len()];
        let (paged, lengths) = (vec![Vec::new(); kinds.len()], vec![vec![0; kinds.len()]; page_tables.len()]);
        Self { kinds: kinds.into(), page_tables, paged, own, lengths }
    }

    /// Makes room for so many pages, and for sequences of so many positions.
    pub(crate) fn reserve(&mut self, pages: usize, positions: usize) -> Result<()> {
        for (index, &kind) in self.kinds.iter().enumerate() {
            grow(&mut self.paged[index], pages * page_len(kind))?;
            if let State::Windowed { .. } = kind {
                self.own.iter_mut().try_for_each(|own| grow(&mut own[index], positions * entry_len(kind)))?;
            }
        }
        Ok(())
    }

    fn place(&self, sequence: usize, position: usize) -> usize {
        self.page_tables[sequence][position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    /// The entry of a position in a row's sequence.
    pub(super) fn entry(&self, state: StateIdx, row: &Row, position: usize) -> &[f32] {
        let (sequence, len) = (row.sequence as usize, entry_len(self.kinds[state.0]));
        match self.kinds[state.0] {
            State::Windowed { .. } => &self.own[sequence][state.0][position * len..][..len],
            State::Full { .. } | State::Groups { .. } | State::Hidden { .. } | State::Recurrent { .. } => {
                &self.paged[state.0][self.place(sequence, position) * len..][..len]
            }
        }
    }

    /// A row's own entry, to fill.
    pub(super) fn entry_mut(&mut self, state: StateIdx, row: &Row) -> &mut [f32] {
        let (sequence, position, len) = (row.sequence as usize, row.position as usize, entry_len(self.kinds[state.0]));
        if let State::Windowed { .. } = self.kinds[state.0] {
            self.lengths[sequence][state.0] = row.position + 1;
            return &mut self.own[sequence][state.0][position * len..][..len];
        }
        let place = self.place(sequence, position);
        &mut self.paged[state.0][place * len..][..len]
    }

    /// The keys of the groups that are whole at a row.
    pub(super) fn groups(&self, state: StateIdx, row: &Row) -> impl ExactSizeIterator<Item = &[f32]> + Clone {
        let group = self.group(state);
        (0..(row.position as usize + 1) / group).map(move |index| self.entry(state, row, (index + 1) * group - 1))
    }

    fn group(&self, state: StateIdx) -> usize {
        if let State::Groups { group, .. } = self.kinds[state.0] { group } else { 1 }
    }

    /// The key of the group that a row completes, if it does, to fill.
    pub(super) fn completed(&mut self, state: StateIdx, row: &Row) -> Option<&mut [f32]> {
        self.before_and_completed(state, state, row).1
    }

    /// The same, after a recurrent state.
    pub(super) fn before_and_completed(
        &mut self,
        recurrent: StateIdx,
        state: StateIdx,
        row: &Row,
    ) -> (&mut [f32], Option<&mut [f32]>) {
        let (sequence, position, len) = (row.sequence as usize, row.position as usize, entry_len(self.kinds[state.0]));
        let place = (position + 1).is_multiple_of(self.group(state)).then(|| self.place(sequence, position));
        (&mut self.own[sequence][recurrent.0], place.map(|place| &mut self.paged[state.0][place * len..][..len]))
    }

    /// A recurrent state, which means nothing at position 0.
    pub(super) fn recurrent(&self, state: StateIdx, row: &Row) -> &[f32] {
        &self.own[row.sequence as usize][state.0]
    }

    /// A recurrent state, as a row finds it: all `initial` at position 0.
    pub(super) fn before(&mut self, state: StateIdx, row: &Row, initial: f32) -> &mut [f32] {
        let floats = &mut self.own[row.sequence as usize][state.0];
        if row.position == 0 {
            floats.fill(initial);
        }
        floats
    }
}
