//! What the host shares with the kernels of every GPU back end: the step descriptor, sampling requests, and lists of
//! offloaded experts.

pub(crate) mod header;
pub mod offload;
pub mod sample;

use self::header::shared;
use crate::layout::PAGE_TOKENS;

/// A place in a buffer, as a kernel is given it. Zero stands for none. Shared code only adds offsets to one, so a back end
/// that has no device addresses can number its buffers in the high bits.
pub type Address = u64;

/// The most rows of a step whose products are GEMVs.
pub const GEMV_ROWS: usize = crate::layout::INVARIANT_ROWS;

/// The most multiprocessors that kernels use, so that scratch memory can be planned with no GPU at hand.
pub const MAX_PROCESSORS: usize = 256;

/// The limits of the GPU that kernels are shaped for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// Its multiprocessors.
    pub processors: usize,
    /// The bytes of shared memory that a block may have.
    pub shared_memory: usize,
    /// The newest instructions that kernels may use, as the back end numbers its GPUs' generations.
    pub generation: u32,
}

shared! {
    const PAGE_TOKENS: i32;

    /// Opens the step descriptor. A [`StepSlot`] for each row follows.
    StepHeader {
        /// The rows fed.
        rows: u32,
        /// The rows that get logits.
        outputs: u32,
        /// The runs of rows of one sequence.
        runs: u32,
    }

    /// Entry `i` of the descriptor's lists. They are interleaved, so that a short step is a short copy.
    StepSlot {
        /// Row `i`'s token.
        token: u32,
        /// Row `i`'s position.
        position: u32,
        /// Row `i`'s sequence.
        sequence: u32,
        /// The row of output `i`.
        output: u32,
        /// The first row of run `i`.
        run_start: u32,
    }
}
