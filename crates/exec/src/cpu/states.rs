//! The memory that outlives a step: the pages that the caller maps, those of windows, and recurrent states.

use std::ops::Range;

use bytemuck::Pod;
use dwell_circuit::Circuit;
use dwell_circuit::internal::{State, StateIdx};
use dwell_formats::Format;
use dwell_kernels::cpu::{DELTA_COLUMNS, HeadLayout};
use dwell_kernels::layout::{INVARIANT_ROWS, PAGE_TOKENS};
use dwell_runtime::Device;
use half::f16;

use super::descriptor::Descriptor;
use super::table::Table;
use super::windows::{Windows, reach};
use crate::{CacheBytes, CacheUnit, Capacity, Error, Result};

/// The layout of one KV head of a state that has them.
pub(super) fn head_layout(state: State) -> HeadLayout {
    let head_dim = state.heads().map_or(0, |(_, head_dim)| head_dim);
    let layout = HeadLayout::new(head_dim, state.value_dim());
    if let State::Full { format: Format::Q8_0, .. } = state { layout.quantized() } else { layout }
}

/// The elements that a state takes of a mapped page, of a window's page, and of a sequence's floats.
fn sizes(state: State) -> [usize; 3] {
    match state {
        State::Full { kv_heads, .. } => [kv_heads * head_layout(state).page_len(), 0, 0],
        State::Windowed { kv_heads, .. } => [0, kv_heads * head_layout(state).page_len(), 0],
        State::Groups { width, group, format } => {
            [(format.block_bytes() / 2 * width * PAGE_TOKENS.div_ceil(group)).next_multiple_of(32), 0, 0]
        }
        State::Hidden { width } => [PAGE_TOKENS * width, 0, 0],
        State::Recurrent { rows, columns } => [0, 0, rows * columns.next_multiple_of(DELTA_COLUMNS)],
    }
}

fn total(states: &[State]) -> [usize; 3] {
    [0, 1, 2].map(|kind| states.iter().map(|&state| sizes(state)[kind]).sum())
}

pub(super) struct States {
    /// The model's, and then its drafter's.
    kinds: [Vec<State>; 2],
    /// A row for each page, holding every layer's heads, so that the memory in use is in one piece.
    mapped: Table<f16>,
    /// The same for the windowed layers of each, since the two may be at different positions.
    windowed: [Table<f16>; 2],
    /// A row for each sequence.
    floats: Table<f32>,
    /// A row for each sequence of a tentative step, with a copy of the one layer's floats that is at work.
    trial: Table<f32>,
}

/// One layer's floats in every sequence's state.
pub(super) struct Recurrent {
    floats: Table<f32>,
    trial: Table<f32>,
    offset: usize,
}

impl Recurrent {
    /// Part of a sequence's state as it was before the step, which means nothing at position 0.
    ///
    /// # Safety
    /// Nothing writes it while the slice lives.
    pub(super) unsafe fn stored(&self, sequence: u32, part: Range<usize>) -> &[f32] {
        // SAFETY: the caller rules out writers.
        unsafe { self.floats.part(sequence as usize, self.offset + part.start..self.offset + part.end) }
    }

    /// Part of the state as a row of the step finds it: all zeros at position 0. Tentative rows get a copy.
    ///
    /// # Safety
    /// Nothing else uses that part of the row's sequence's state while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "workers share a table, and the caller vouches for its own part")]
    pub(super) unsafe fn before(&self, step: &Descriptor, index: usize, part: Range<usize>) -> &mut [f32] {
        let (row, own) = (step.rows[index], self.offset + part.start..self.offset + part.end);
        // SAFETY: the caller has it to itself.
        let mut floats = unsafe { self.floats.part_mut(row.sequence as usize, own) };
        if step.is_tentative {
            let run = step.runs.partition_point(|run| run.end <= index);
            // SAFETY: and so its copy, since a command works on one state.
            let copy = unsafe { self.trial.part_mut(run, part) };
            if index == step.runs[run].start {
                copy.copy_from_slice(floats);
            }
            floats = copy;
        }
        if row.position == 0 {
            floats.fill(0.0);
        }
        floats
    }
}

/// One layer's keys of groups. A page holds those of the groups that end in it.
pub(super) struct GroupKeys {
    pages: Table<f16>,
    offset: usize,
    /// The elements of a page that a key takes.
    len: usize,
    pub(super) group: usize,
}

impl GroupKeys {
    /// Of the first so many groups, those that end in a sequence's `page`-th page.
    pub(super) fn in_page(&self, page: usize, groups: usize) -> Range<usize> {
        let before = |page: usize| (page * PAGE_TOKENS / self.group).min(groups);
        before(page)..before(page + 1)
    }

    fn place(&self, table: &[u32], groups: Range<usize>) -> (usize, Range<usize>) {
        let page = ((groups.start + 1) * self.group - 1) / PAGE_TOKENS;
        let at = |group: usize| self.offset + self.len * (group - page * PAGE_TOKENS / self.group);
        (table[page] as usize, at(groups.start)..at(groups.end))
    }

    /// The keys of one or more groups that end in one page.
    ///
    /// # Safety
    /// Nothing writes them while the slice lives.
    pub(super) unsafe fn keys<T: Pod>(&self, table: &[u32], groups: Range<usize>) -> &[T] {
        let (page, part) = self.place(table, groups);
        // SAFETY: the caller rules out writers.
        bytemuck::cast_slice(unsafe { self.pages.part(page, part) })
    }

    /// The key of the group that a row completes, if it does.
    ///
    /// # Safety
    /// Nothing else uses it while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "workers share a table, and the caller vouches for its own part")]
    pub(super) unsafe fn completed<T: Pod>(&self, step: &Descriptor, row: usize) -> Option<&mut [T]> {
        let end = Some(step.rows[row].position as usize + 1).filter(|end| end.is_multiple_of(self.group))?;
        let (page, part) = self.place(step.pages(row), end / self.group - 1..end / self.group);
        // SAFETY: the caller has it to itself.
        Some(bytemuck::cast_slice_mut(unsafe { self.pages.part_mut(page, part) }))
    }
}

impl States {
    pub(super) fn new(circuit: &Circuit, device: &Device, capacity: Capacity) -> Result<Self> {
        let ([mapped, _, floats], kinds) = (total(circuit.states()), circuit.states_by_owner());
        let largest = circuit.states().iter().map(|&state| sizes(state)[2]).max().unwrap_or(0);
        let [model, drafter] = kinds
            .map(|kinds| Table::allocate(device, Windows::pages(reach(kinds).unwrap_or(0), capacity), total(kinds)[1]));
        Ok(States {
            kinds: kinds.map(Vec::from),
            mapped: Table::allocate(device, capacity.pages, mapped)?,
            windowed: [model?, drafter?],
            floats: Table::allocate(device, capacity.sequences, floats)?,
            trial: Table::allocate(device, capacity.sequences.min(INVARIANT_ROWS), largest)?,
        })
    }

    /// 0 for a state of the model's, and 1 for one of its drafter's.
    pub(super) fn owner(&self, state: StateIdx) -> usize {
        usize::from(state.0 >= self.kinds[0].len())
    }

    /// The pages that hold a layer's keys, and where its part starts in each.
    pub(super) fn pages(&self, state: StateIdx) -> (Table<f16>, usize) {
        let (all, owner) = (self.kinds.concat(), self.owner(state));
        let (pages, offset) = match all[state.0] {
            State::Windowed { .. } => (&self.windowed[owner], total(&all[owner * self.kinds[0].len()..state.0])[1]),
            State::Full { .. } | State::Groups { .. } | State::Hidden { .. } | State::Recurrent { .. } => {
                (&self.mapped, total(&all[..state.0])[0])
            }
        };
        (pages.view(0, pages.height(), pages.width()), offset)
    }

    pub(super) fn group_keys(&self, state: StateIdx) -> GroupKeys {
        let State::Groups { width, group, format } = self.kinds.concat()[state.0] else {
            unreachable!("its op made it")
        };
        let (pages, offset) = self.pages(state);
        GroupKeys { pages, offset, len: format.block_bytes() / 2 * width, group }
    }

    pub(super) fn recurrent(&self, state: StateIdx) -> Recurrent {
        let [floats, trial] = [&self.floats, &self.trial].map(|table| table.view(0, table.height(), table.width()));
        Recurrent { floats, trial, offset: total(&self.kinds.concat()[..state.0])[2] }
    }

    /// A saved state is the sequence's floats. For each owner that has windows, its length follows, and then the keys
    /// and values that its next row would see, with zeros for those before position 0.
    pub(super) fn cache_bytes(&self) -> CacheBytes {
        let windows = self.window_bytes(0).saturating_add(self.window_bytes(1));
        CacheBytes { page: 2 * self.mapped.width(), state: windows.saturating_add(4 * self.floats.width()) }
    }

    fn window_bytes(&self, owner: usize) -> usize {
        let windows = self.kinds[owner].iter().filter(|state| matches!(state, State::Windowed { .. }));
        let windows = windows.map(|state| state.bytes_per_sequence() as usize).reduce(usize::saturating_add);
        windows.map_or(0, |bytes| bytes.saturating_add(4))
    }

    /// Visits each head of each position that is saved with a sequence.
    fn saved_heads(&self, owner: usize, windows: &Windows, sequence: usize, mut visit: impl FnMut(SavedHead)) {
        let (length, mut offset, mut saved) = (windows.length(sequence), 0, 0);
        for &state in &self.kinds[owner] {
            let State::Windowed { kv_heads, head_dim, value_dim, window } = state else { continue };
            let (layout, each) = (head_layout(state), 2 * (head_dim + value_dim));
            for _ in 0..kv_heads {
                for (index, position) in (length.saturating_sub(window - 1)..length).enumerate() {
                    let (page, start) = (windows.table(sequence)[position / PAGE_TOKENS], saved + each * index);
                    let (part, bytes) = (offset..offset + layout.page_len(), start..start + each);
                    visit(SavedHead { layout, page: page as usize, part, slot: position % PAGE_TOKENS, bytes });
                }
                (offset, saved) = (offset + layout.page_len(), saved + each * (window - 1));
            }
        }
    }

    /// # Safety
    /// No command is running. `kept` and the length are checked.
    pub(super) unsafe fn save(&self, unit: CacheUnit, windows: &[Option<Windows>; 2], into: &mut [u8]) {
        let sequence = match unit {
            CacheUnit::State(sequence) => sequence,
            CacheUnit::Page(page) => {
                // SAFETY: the caller rules out writers.
                return into.copy_from_slice(bytemuck::cast_slice(unsafe {
                    self.mapped.part(page as usize, 0..into.len() / 2)
                }));
            }
        };
        let (floats, mut rest) = into.split_at_mut(4 * self.floats.width());
        // SAFETY: as above.
        floats.copy_from_slice(bytemuck::cast_slice(unsafe { self.floats.rows(sequence..sequence + 1) }));
        for (owner, windows) in windows.iter().enumerate() {
            let own = rest.split_off_mut(..self.window_bytes(owner)).and_then(<[u8]>::split_first_chunk_mut);
            let (Some(windows), Some((length, heads))) = (windows, own) else { continue };
            *length = (windows.length(sequence) as u32).to_le_bytes();
            heads.fill(0);
            self.saved_heads(owner, windows, sequence, |SavedHead { layout, page, part, slot, bytes }| {
                // SAFETY: as above.
                let page = unsafe { self.windowed[owner].part(page, part) };
                let halves = heads[bytes].as_chunks_mut().0.iter_mut().zip(layout.places(slot));
                halves.for_each(|(half, place)| *half = page[place].to_le_bytes());
            });
        }
    }

    /// # Safety
    /// No command is running. `kept` and the length are checked.
    pub(super) unsafe fn restore(
        &self,
        unit: CacheUnit,
        windows: &mut [Option<Windows>; 2],
        from: &[u8],
        context: usize,
    ) -> Result<()> {
        let sequence = match unit {
            CacheUnit::State(sequence) => sequence,
            CacheUnit::Page(page) => {
                // SAFETY: the caller rules out other users.
                let page = unsafe { self.mapped.part_mut(page as usize, 0..from.len() / 2) };
                bytemuck::cast_slice_mut(page).copy_from_slice(from);
                return Ok(());
            }
        };
        let (floats, mut rest) = from.split_at(4 * self.floats.width());
        for (owner, (windows, pages)) in windows.iter_mut().zip(&self.windowed).enumerate() {
            let own = rest.split_off(..self.window_bytes(owner)).and_then(<[u8]>::split_first_chunk);
            let (Some(windows), Some((&length, heads))) = (windows, own) else { continue };
            match u32::from_le_bytes(length) as usize {
                length if length <= context => windows.resize(sequence, length),
                _ => return Err(Error::InvalidStep("the state is of a sequence longer than the context")),
            }
            // Values before the window get a weight of zero, which would not hide another sequence's infinity.
            for &page in windows.held(sequence) {
                // SAFETY: as above.
                unsafe { pages.part_mut(page as usize, 0..pages.width()) }.fill(f16::ZERO);
            }
            self.saved_heads(owner, windows, sequence, |SavedHead { layout, page, part, slot, bytes }| {
                // SAFETY: as above.
                let page = unsafe { pages.part_mut(page, part) };
                let halves = heads[bytes].as_chunks().0.iter().zip(layout.places(slot));
                halves.for_each(|(&half, place)| page[place] = f16::from_le_bytes(half));
            });
        }
        // SAFETY: as above.
        bytemuck::cast_slice_mut(unsafe { self.floats.part_mut(sequence, 0..self.floats.width()) })
            .copy_from_slice(floats);
        Ok(())
    }
}

/// One KV head of one position of a saved window.
struct SavedHead {
    layout: HeadLayout,
    page: usize,
    /// The head's part of the page.
    part: Range<usize>,
    slot: usize,
    /// Where it is among the saved heads.
    bytes: Range<usize>,
}
