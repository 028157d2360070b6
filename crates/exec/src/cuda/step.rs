//! A step as the card sees it: its descriptor, and the class that picks its batch.

use dwell_kernels::cuda::args::{SampleRequest, StepHeader, StepSlot};
use dwell_kernels::cuda::sample::Encoder;
use dwell_kernels::cuda::{narrow, wide};

use super::choosing::Choosing;
use crate::{Capacity, Draw, Result, Settings, Step};

/// Steps of one class replay one batch. Counts are rounded up, to keep the classes few.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StepClass {
    pub(super) rows: usize,
    pub(super) outputs: usize,
    /// Whether some sequence has several rows.
    pub(super) has_runs: bool,
}

fn round_up(count: usize, most: usize) -> usize {
    match count {
        0 | 1 => count,
        2..=narrow::MAX_ROWS => narrow::MAX_ROWS,
        _ => count.next_power_of_two().min(most),
    }
}

impl StepClass {
    /// One decoding sequence.
    pub(super) const LONE: Self = Self { rows: 1, outputs: 1, has_runs: false };

    /// The class with the longest descriptor.
    pub(super) fn largest(capacity: Capacity) -> Self {
        let [rows, outputs] = [capacity.rows, capacity.outputs].map(|most| round_up(most, most));
        Self { rows, outputs, has_runs: true }
    }

    pub(super) fn of(step: Step<'_>, capacity: Capacity) -> Self {
        Self {
            rows: round_up(step.rows.len(), capacity.rows),
            outputs: round_up(step.outputs.len(), capacity.outputs),
            has_runs: step.rows.windows(2).any(|pair| pair[0].sequence == pair[1].sequence),
        }
    }

    /// Classes that between them use every kernel that a step within `capacity` can need.
    pub(super) fn covering(capacity: Capacity) -> impl Iterator<Item = Self> {
        [1, 2, 2 * narrow::MAX_ROWS, wide::SHORT_ROWS, usize::MAX].into_iter().flat_map(move |count| {
            let rows = round_up(count.min(capacity.rows), capacity.rows);
            let outputs = round_up(count.min(capacity.outputs), capacity.outputs);
            let without_runs = (rows == 1 || capacity.sequences > 1).then_some(false);
            [without_runs, (rows > 1).then_some(true)].into_iter().flatten().map(move |has_runs| Self {
                rows,
                outputs,
                has_runs,
            })
        })
    }

    /// A descriptor is a header, a slot for each row or output, and from here a sampling request for each output.
    pub(super) fn requests_offset(self) -> usize {
        size_of::<StepHeader>() + self.rows.max(self.outputs) * size_of::<StepSlot>()
    }

    pub(super) fn descriptor_bytes(self) -> usize {
        self.requests_offset() + self.outputs * size_of::<SampleRequest>()
    }
}

/// The host's copy of the step descriptor.
pub(super) struct Descriptor {
    words: Vec<u32>,
    encoder: Encoder,
}

impl Descriptor {
    pub(super) fn new(capacity: Capacity, vocabulary: usize) -> Self {
        Self { words: vec![0; StepClass::largest(capacity).descriptor_bytes() / 4], encoder: Encoder::new(vocabulary) }
    }

    /// Describes a checked step of `class`. Its draws' biases, penalties and masks go to `choosing`.
    pub(super) fn describe(
        &mut self,
        step: Step<'_>,
        class: StepClass,
        draws: &[(Settings, Draw<'_>)],
        choosing: Option<&Choosing>,
    ) -> Result<&[u8]> {
        let used = &mut self.words[..class.descriptor_bytes() / 4];
        let (front, requests) = used.split_at_mut(class.requests_offset() / 4);
        let (header, slots) = front.split_at_mut(size_of::<StepHeader>() / 4);
        let slots: &mut [StepSlot] = bytemuck::cast_slice_mut(slots);
        let mut runs = 0;
        for (index, row) in step.rows.iter().enumerate() {
            let slot = &mut slots[index];
            (slot.token, slot.position, slot.sequence) = (row.token, row.position, row.sequence);
            if index == 0 || step.rows[index - 1].sequence != row.sequence {
                slots[runs].run_start = index as u32;
                runs += 1;
            }
        }
        for (slot, &output) in slots.iter_mut().zip(step.outputs) {
            slot.output = output;
        }
        let counts = StepHeader { rows: step.rows.len() as u32, outputs: step.outputs.len() as u32, runs: runs as u32 };
        header.copy_from_slice(bytemuck::cast_slice(&[counts]));

        if let Some(choosing) = choosing {
            let requests: &mut [SampleRequest] = bytemuck::cast_slice_mut(requests);
            for (output, (settings, draw)) in draws.iter().enumerate() {
                let (request, extras) = self.encoder.encode(settings, draw);
                requests[output] = request;
                choosing.write_extras(output, extras)?;
            }
        }
        Ok(bytemuck::cast_slice(used))
    }
}
