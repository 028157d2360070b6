//! How the host tells a GPU where a layer's offloaded experts are.

use super::Address;
use super::header::shared;

/// The most experts that a layer may have. Their tables must fit in shared memory.
pub const MAX_EXPERTS: usize = 1024;

const SUMMARY_MOVE: u32 = 2 * MAX_EXPERTS as u32;
const SUMMARY_CPU: u32 = SUMMARY_MOVE * SUMMARY_MOVE;

shared! {
    const SUMMARY_MOVE: u32, SUMMARY_CPU: u32;

    /// Opens a list of [`ExpertPlace`]s.
    Manifest {
        /// See [`summary`].
        summary: u32,
        /// The `errno` of a request that failed, or zero.
        failure: u32,
        /// Zero.
        padding: u64,
    }

    /// Where one of a layer's experts is during a step.
    ExpertPlace {
        /// Its repacked matrices, or zero if the CPU computes it.
        slot: Address,
        /// If it has yet to be fetched, its bytes in the host's memory.
        source: Address,
        /// The slot to copy it to afterwards, if any.
        keep: Address,
        /// Its number.
        expert: u64,
    }
}

/// How a GPU changes the four-bit codes of a format, which fill the end of each block.
#[derive(Clone, Copy, Debug)]
pub struct Recoding {
    /// Where they start in a block.
    pub first_byte: usize,
    /// Nibble `i` is the code that the GPU keeps as `i`. It need not use 15.
    pub codes: u64,
}

/// A manifest in one word: its places, how many of the first are to be fetched, and whether the CPU has a share.
pub fn summary(places: usize, moves: usize, on_cpu: bool) -> u32 {
    places as u32 + moves as u32 * SUMMARY_MOVE + u32::from(on_cpu) * SUMMARY_CPU
}
