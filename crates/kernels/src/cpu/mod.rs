//! SIMD kernels. Each does one task of a stage on one thread.
//!
//! A [`Level`] is an instruction set that this processor has, and every kernel takes one. A product goes in two steps:
//! [`quantize`] turns rows of activations into [`Quantized`] blocks, where the weights are quantised too, and
//! [`multiply`] applies a [`Strip`] of a [`Matrix`], read in place, to any number of those rows. [`Attention`] reads
//! the pages that a [`HeadLayout`] writes.
//!
//! Kernels are written once, over the vector trait in `simd`. A weight format is one description in `formats`.

mod attention;
mod dense;
mod formats;
mod integer;
mod matmul;
mod operands;
mod rows;
mod sequence;
mod simd;

pub use attention::{Attention, HeadLayout, merge};
pub use matmul::multiply;
pub use operands::{Activations, Matrix, Quantized, STRIP_ROWS, Strip, Sums, Workspace};
pub use rows::{
    activate, channel_decays, choose_by_score, choose_experts, gate, gate_capped, gate_clamped, layer_norm, normalize,
    quantize,
};
pub use sequence::{
    DELTA_COLUMNS, DeltaRows, INDEX_HEADS, add_weighted, compress, convolve, delta, index_scores, scale_to,
};
pub use simd::{Level, UnknownLevel, prefetch_to_write};
