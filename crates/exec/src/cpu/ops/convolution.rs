//! The causal convolution. Its rows only read its state, which moves on when they are all done.

use std::ops::Range;

use dwell_circuit::EdgeIdx;
use dwell_circuit::internal::Convolution;
use dwell_kernels::cpu::{self, Level};

use crate::Result;
use crate::cpu::descriptor::Descriptor;
use crate::cpu::inputs::vector;
use crate::cpu::memory::Memory;
use crate::cpu::states::Recurrent;
use crate::cpu::table::{Table, span};
use crate::cpu::work_steal::Tasks;

/// Each part with each sequence's rows. Parts vary slowest, so that every worker gets a share of a long prompt.
pub(super) fn run_tasks<'a>(
    step: &'a Descriptor,
    tasks: Tasks<'a>,
    parts: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let runs = &step.runs;
    tasks.of(parts * runs.len()).map(|task| (task.index / runs.len(), runs[task.index % runs.len()].clone()))
}

pub(super) struct Convolver {
    level: Level,
    input: Table<f32>,
    /// The channels of each task. Its taps lie together, tap after tap, and so do its past rows, the oldest first.
    pub(super) parts: Vec<Range<usize>>,
    taps: Vec<f32>,
    bias: Vec<f32>,
    count: usize,
    dilation: usize,
    past: Recurrent,
}

impl Convolver {
    pub(super) fn new(
        memory: &Memory,
        input: EdgeIdx,
        convolution: Convolution,
        parts: Vec<Range<usize>>,
    ) -> Result<Self> {
        let (by_channel, count) =
            (vector(&memory.program, convolution.taps), memory.program.weight(convolution.taps).columns);
        let mut in_order = parts.clone();
        in_order.sort_by_key(|part| part.start);
        let places = in_order
            .iter()
            .flat_map(|part| (0..count).flat_map(move |tap| part.clone().map(move |at| at * count + tap)));
        Ok(Convolver {
            level: memory.level,
            input: memory.edge(input)?,
            taps: places.map(|place| by_channel[place]).collect(),
            bias: convolution.bias.map_or(vec![0.0; by_channel.len() / count], |bias| vector(&memory.program, bias)),
            parts,
            count,
            dilation: convolution.dilation,
            past: memory.states.recurrent(convolution.state),
        })
    }

    /// Where a part's past rows are in the state, and how many they are.
    fn past(&self, part: usize) -> (Range<usize>, usize) {
        let (channels, reach) = (&self.parts[part], (self.count - 1) * self.dilation);
        (channels.start * reach..channels.end * reach, reach)
    }

    /// Convolves a part of a row, whose sequence's rows start at `first`. It may have `dynamic` taps.
    ///
    /// # Safety
    /// Nothing moves that part of the sequence's state on meanwhile.
    pub(super) unsafe fn convolve(
        &self,
        step: &Descriptor,
        part: usize,
        [first, row]: [usize; 2],
        dynamic: &[f32],
        into: &mut [f32],
    ) {
        let (channels, (past, reach)) = (&self.parts[part], self.past(part));
        // SAFETY: the caller rules out writers.
        let past = unsafe { self.past.stored(step.rows[row].sequence, past) };
        let earlier = |tap: usize| match (tap * self.dilation).checked_sub(row - first) {
            Some(before @ 1..) => &past[span(reach - before, channels.len())],
            // SAFETY: an earlier stage wrote the edge.
            _ => unsafe { self.input.part(row - tap * self.dilation, channels.clone()) },
        };
        // The other taps meet rows before position 0.
        let count = self.count.min(step.rows[row].position as usize / self.dilation + 1);
        let taps = &self.taps[channels.end * self.count - count * channels.len()..channels.end * self.count];
        into.copy_from_slice(&self.bias[channels.clone()]);
        cpu::convolve(self.level, taps, (0..count).rev().map(earlier), into);
        for (group, taps) in dynamic.chunks(self.count).enumerate() {
            let own = span(group, channels.len() * self.count / dynamic.len());
            let rows = (0..count).map(|tap| (taps[tap], &earlier(tap)[own.start..]));
            cpu::add_weighted(self.level, rows, &mut into[own.clone()]);
        }
    }

    /// Moves a part of a sequence's state on past these rows, unless they are tentative.
    ///
    /// # Safety
    /// That part of the rows' sequence is this task's alone.
    pub(super) unsafe fn advance(&self, step: &Descriptor, part: usize, rows: Range<usize>) {
        if step.is_tentative {
            return;
        }
        let (channels, (past, reach)) = (&self.parts[part], self.past(part));
        // SAFETY: the caller has the part to itself.
        let (past, width) = (unsafe { self.past.before(step, rows.start, past) }, channels.len());
        for slot in 0..reach {
            match (slot + rows.len()).checked_sub(reach) {
                // SAFETY: an earlier stage wrote the edge.
                Some(index) => past[span(slot, width)]
                    .copy_from_slice(unsafe { self.input.part(rows.start + index, channels.clone()) }),
                None => past.copy_within(span(slot + rows.len(), width), slot * width),
            }
        }
    }
}
