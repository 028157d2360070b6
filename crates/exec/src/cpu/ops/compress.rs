//! The pooling of each group of positions. Its states are rings of rows, indexed by position. A step's rows only read
//! them, and they move on when all are done.

use std::ops::Range;

use dwell_circuit::EdgeIdx;
use dwell_circuit::internal::Compressor;
use dwell_kernels::cpu::{self, Level};

use crate::Result;
use crate::cpu::descriptor::Descriptor;
use crate::cpu::inputs::vector;
use crate::cpu::memory::Memory;
use crate::cpu::states::Recurrent;
use crate::cpu::table::{Table, span};

pub(super) struct Pool {
    level: Level,
    group: usize,
    /// The rows in a ring.
    reach: usize,
    position_bias: Vec<f32>,
    /// The values, and the gates.
    inputs: [(Table<f32>, Recurrent); 2],
}

impl Pool {
    pub(super) fn new(memory: &Memory, edges: &[EdgeIdx], compressor: Compressor) -> Result<Self> {
        let input = |index: usize| {
            Result::<_>::Ok((memory.edge(edges[index])?, memory.states.recurrent(compressor.states[index])))
        };
        Ok(Pool {
            level: memory.level,
            group: compressor.group,
            reach: compressor.group * compressor.spans - 1,
            position_bias: vector(&memory.program, compressor.position_bias),
            inputs: [input(0)?, input(1)?],
        })
    }

    /// Makes the result of a row, whose sequence's rows start at `first`. `scratch` is twice as long.
    ///
    /// # Safety
    /// Nothing moves the sequence's states on meanwhile.
    pub(super) unsafe fn pool(
        &self,
        step: &Descriptor,
        [first, row]: [usize; 2],
        scratch: &mut [f32],
        into: &mut [f32],
    ) {
        let (position, width, dim) = (step.rows[row].position as usize, self.inputs[0].0.width(), into.len());
        if !(position + 1).is_multiple_of(self.group) {
            return into.fill(0.0);
        }
        let rows = (0..=self.reach.min(position)).map(|back| {
            let part = span((self.reach - back) / self.group, dim);
            // SAFETY: an earlier stage wrote the edges, and the caller rules out writers of the states.
            let [values, gates] = self.inputs.each_ref().map(|(edge, ring)| unsafe {
                match back <= row - first {
                    true => edge.rows(row - back..row - back + 1),
                    false => ring.stored(step.rows[row].sequence, span((position - back) % self.reach, width)),
                }
            });
            [values, gates, &self.position_bias[span((position - back) % self.group, width)]]
                .map(|row| &row[part.clone()])
        });
        cpu::compress(self.level, rows, scratch, into);
    }

    /// Moves a sequence's states on past these rows, unless they are tentative.
    ///
    /// # Safety
    /// Those states are this task's alone.
    pub(super) unsafe fn advance(&self, step: &Descriptor, rows: Range<usize>) {
        for row in rows.rev().take(if step.is_tentative { 0 } else { self.reach }) {
            for (edge, ring) in &self.inputs {
                let slot = span(step.rows[row].position as usize % self.reach, edge.width());
                // SAFETY: an earlier stage wrote the edge, and the caller has the state to itself.
                unsafe { ring.before(step, row, slot).copy_from_slice(edge.rows(row..row + 1)) };
            }
        }
    }
}
