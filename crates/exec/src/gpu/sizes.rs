//! What a back end's layouts take of the GPU's memory.

use dwell_circuit::internal::State;
use dwell_formats::Format;

use crate::{Capacity, Program};

/// The bytes of one layer's state.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StateBytes {
    /// In each page.
    pub(crate) page: usize,
    /// For each sequence.
    pub(crate) sequence: usize,
    /// For each row of a step, while it waits to be stored.
    pub(crate) row: usize,
}

/// None of these depends on the device.
pub(crate) trait Sizes: Sync {
    /// Of a matrix once it is repacked. Its first rows, in multiples of [`Self::row_alignment`], take the start of that.
    fn matrix_bytes(&self, format: Format, rows: usize, columns: usize) -> usize;

    /// The rows of a matrix that are repacked together.
    fn row_alignment(&self) -> usize;

    /// How far past the end of such a matrix a kernel may read.
    fn overread_bytes(&self, format: Format, columns: usize) -> usize;

    /// Whether attention hands its results to matrix products as halves.
    fn has_f16_edges(&self) -> bool {
        true
    }

    /// Whether kernels reach only the buffers that they are given, and so not the host's experts. Those are then copied
    /// to a staging buffer on the GPU first.
    fn needs_staging(&self) -> bool {
        false
    }

    /// What [`allocate_slots`](super::backend::Kernels::allocate_slots) takes.
    fn slots_bytes(&self, bytes: usize, _slot: usize) -> usize {
        bytes
    }

    fn state_bytes(&self, state: State) -> StateBytes;

    /// Of all that kernels hand to each other outside edges. It starts as zeros.
    fn scratch_bytes(&self, program: &Program, capacity: Capacity) -> usize;

    /// Of what the sampler works in, for each output. It starts as zeros.
    fn sampler_bytes(&self, vocabulary: usize) -> usize;
}
