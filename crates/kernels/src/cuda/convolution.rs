//! A sequence's last rows, and the causal convolution over them (see `cu/history.cuh`).

use super::function::{Function, Module, files};
use crate::gpu::header::shared;
use crate::gpu::{Address, GEMV_ROWS};

const ROW_WARPS: usize = 8;

shared! {
    /// An edge, and the rows that it had in earlier steps. For `store_history` too.
    HistoryArgs {
        /// The step descriptor.
        step: Address,
        /// The edge.
        input: Address,
        /// The first sequence's last rows.
        ring: Address,
        /// From one sequence's state to the next's.
        state_bytes: u64,
    }
}

pub(super) static MODULE: Module = Module { needs: &[], headers: &[HEADER], files: files!["history.cuh"] };

/// The last rows of a sequence.
#[derive(Clone, Copy, Debug)]
pub struct HistoryShape {
    /// The width of a row.
    pub channels: usize,
    /// How many rows back anything looks.
    pub reach: usize,
}

impl HistoryShape {
    pub(super) fn slots(self) -> usize {
        self.reach + GEMV_ROWS
    }

    /// What a sequence keeps.
    pub fn bytes(self) -> usize {
        self.slots().saturating_mul(4 * self.channels)
    }

    pub(super) fn describe(self, function: Function, has_runs: bool) -> Function {
        function.int("CHANNELS", self.channels).int("SLOTS", self.slots()).flag("RUNS", has_runs)
    }
}

/// Stores the last rows of up to `runs` runs, after everything has read the ones before them.
pub fn store_history(shape: HistoryShape, runs: usize) -> (Function, [usize; 2]) {
    let function = shape.describe(MODULE.function::<HistoryArgs>("store_history", ROW_WARPS), true);
    (function, [shape.channels.div_ceil(32 * ROW_WARPS), runs])
}

/// A causal convolution of each channel.
#[derive(Clone, Copy, Debug)]
pub struct ConvolutionShape {
    /// The width of a row.
    pub channels: usize,
    /// The taps of a channel.
    pub taps: usize,
    /// The positions from one tap to the next.
    pub dilation: usize,
    /// Whether each channel has a bias.
    pub biased: bool,
}

impl ConvolutionShape {
    /// What it keeps of a sequence.
    pub fn history(self) -> HistoryShape {
        HistoryShape { channels: self.channels, reach: (self.taps - 1) * self.dilation }
    }

    pub(super) fn describe(self, function: Function, has_runs: bool) -> Function {
        let function = self.history().describe(function, has_runs).int("TAPS", self.taps);
        function.int("DILATION", self.dilation).flag("BIASED", self.biased)
    }
}
