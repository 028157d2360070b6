//! The gated delta net, KDA and Mamba-2 (see `cu/delta.cuh` and `cu/delta_chunks.cuh`).

use dwell_formats::Format;

use super::convolution::{self, ConvolutionShape, HistoryArgs};
use super::function::{Function, Module, Start, WARPS, files};
use crate::Activation;
use crate::gpu::header::shared;
use crate::gpu::{Address, GEMV_ROWS, Target};

/// A lane holds four channels of a head.
const MAX_HEAD_DIM: usize = 128;
const ROW_WARPS: usize = 8;
const PREFILL_WARPS: usize = 4;
const PREFILL_STAGES: usize = 3;
const DELTA_CHUNK: usize = 16;
/// What a row has in scratch memory for each head, beside its channels.
const DELTA_HEAD_FLOATS: usize = 4 + 2 * DELTA_CHUNK;

shared! {
    const DELTA_CHUNK: i32, DELTA_HEAD_FLOATS: i32;

    /// For the kernels of a gated delta net.
    DeltaArgs {
        /// The queries, keys and values, before the convolution.
        history: HistoryArgs,
        /// A row of taps for each channel.
        taps: Address,
        /// The edge of rates.
        rates: Address,
        /// The edge of strengths.
        strengths: Address,
        /// Added to the rates.
        rate_bias: Address,
        /// The factors on their softplus.
        decay: Address,
        /// The first sequence's matrices.
        matrices: Address,
        /// The norm's gains.
        gains: Address,
        /// The edge of gates.
        gate: Address,
        /// What the kernels for runs hand to each other, or the log of tentative rows.
        scratch: Address,
        /// The edge written.
        output: Address,
        /// The norm's epsilon.
        epsilon: f32,
        /// In KDA, the bound on the exponent of a decay, or 0.
        bound: f32,
        /// The convolution's bias.
        bias: Address,
        /// Mamba-2's factor on each head's values.
        skip: Address,
    }
}

static MODULE: Module =
    Module { needs: &[&convolution::MODULE], headers: &[HEADER], files: files!["delta.cuh", "delta_chunks.cuh"] };

/// A gated delta net.
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    /// What comes first.
    pub convolution: ConvolutionShape,
    /// Query and key heads.
    pub key_heads: usize,
    /// Their width.
    pub key_dim: usize,
    /// Value heads.
    pub value_heads: usize,
    /// Their width.
    pub value_dim: usize,
    /// Whether value heads take the key heads in turn.
    pub tiled: bool,
    /// Whether the recurrence is Mamba-2's.
    pub mamba2: bool,
    /// Whether it is KDA's.
    pub per_channel: bool,
    /// Whether each head of its result is normed.
    pub normed: bool,
    /// Applied to the gate.
    pub activation: Activation,
    /// The format of the edge written.
    pub output: Format,
}

impl DeltaShape {
    /// What the kernels lack for this shape, if anything.
    pub fn unsupported(self) -> Option<String> {
        let unfit = [self.key_dim, self.value_dim].into_iter().find(|&dim| dim % 4 != 0 || dim > MAX_HEAD_DIM);
        unfit.map(|dim| {
            format!("a recurrent layer's heads of {dim} elements (they take multiples of 4 up to {MAX_HEAD_DIM})")
        })
    }

    /// The scratch memory that each row of a step with runs needs. Only KDA has `decays` for channels.
    pub fn scratch_bytes(channels: usize, value_heads: usize, decays: usize) -> usize {
        4 * (channels + DELTA_HEAD_FLOATS * value_heads + decays)
    }

    /// The shared memory for a row's inputs of one head, and its result.
    fn row_bytes(self) -> usize {
        4 * (4 + usize::from(self.per_channel)) * MAX_HEAD_DIM
    }

    fn function(self, name: &'static str, warps: usize, has_runs: bool) -> Function {
        (self.convolution.describe(MODULE.function::<DeltaArgs>(name, warps), has_runs))
            .int("KEY_HEADS", self.key_heads)
            .int("KEY_DIM", self.key_dim)
            .int("VALUE_HEADS", self.value_heads)
            .int("VALUE_DIM", self.value_dim)
            .flag("TILED", self.tiled)
            .flag("MAMBA2", self.mamba2)
            .flag("PER_CHANNEL", self.per_channel)
            .flag("NORMED", self.normed)
            .alias("Activation", self.activation)
            .element("Output", self.output)
    }
}

/// All of it, for up to `rows` rows that each have a sequence to themselves.
pub fn single_rows(shape: DeltaShape, rows: usize, target: Target) -> (Function, [usize; 2]) {
    let function = shape.function("delta_decode", WARPS, false).start(Start::Early).shared(shape.row_bytes() + 16);
    (function, [(rows * shape.value_heads).min(target.processors), 1])
}

/// What comes before the rule in chunks, and [`store_history`](convolution::store_history).
pub fn inputs(shape: DeltaShape, rows: usize) -> (Function, [usize; 2]) {
    let heads = 2 * shape.key_heads + shape.value_heads;
    (shape.function("delta_inputs", ROW_WARPS, true), [heads, rows.div_ceil(ROW_WARPS)])
}

/// All of it, for up to `runs` runs of [`GEMV_ROWS`] rows in all. Its results have the bits of [`single_rows`]'.
/// Tentative rows are logged, and leave the matrices alone.
pub fn few_rows(shape: DeltaShape, runs: usize, is_tentative: bool) -> (Function, [usize; 2]) {
    let function = shape.function("delta_rows", WARPS, true).int("ROWS", GEMV_ROWS).flag("TENTATIVE", is_tentative);
    (function.start(Start::Early).shared(GEMV_ROWS * (shape.row_bytes() + 8)), [shape.value_heads, runs])
}

/// The rule row by row, in place of [`chunks`] and [`prefill`]. A commit applies those tentative rows that are kept.
pub fn scan(shape: DeltaShape, runs: usize, is_commit: bool) -> (Function, [usize; 2]) {
    (shape.function("delta_scan", WARPS, true).flag("COMMIT", is_commit), [shape.value_heads, runs])
}

/// What comes before [`prefill`].
pub fn chunks(shape: DeltaShape, rows: usize) -> (Function, [usize; 2]) {
    let function = shape.function("delta_chunks", PREFILL_WARPS, true);
    (
        function.shared(PREFILL_WARPS * 8 * DELTA_CHUNK * DELTA_CHUNK),
        [shape.value_heads, rows.div_ceil(PREFILL_WARPS * DELTA_CHUNK)],
    )
}

/// The rule in chunks, for up to `runs` runs.
pub fn prefill(shape: DeltaShape, runs: usize) -> (Function, [usize; 2]) {
    let columns = 16 * PREFILL_WARPS;
    let row_bytes = 4 * (2 * shape.key_dim.next_multiple_of(16) + columns + DELTA_HEAD_FLOATS + 4);
    let function = shape.function("delta_prefill", PREFILL_WARPS, true).int("STAGES", PREFILL_STAGES);
    (
        function.shared(PREFILL_STAGES * DELTA_CHUNK * row_bytes),
        [shape.value_heads * shape.value_dim.div_ceil(columns), runs],
    )
}

/// What comes after the rule.
pub fn outputs(shape: DeltaShape, rows: usize) -> (Function, [usize; 2]) {
    (shape.function("delta_outputs", ROW_WARPS, true), [shape.value_heads, rows.div_ceil(ROW_WARPS)])
}
