//! An encoder's attention and pooling (see `cu/encoder.cuh`).

use super::function::{Function, Module, files};
use crate::gpu::Address;
use crate::gpu::header::shared;

/// The widest head. A thread holds its part of a query and of a result in registers.
pub const MAX_HEAD_DIM: usize = 256;

const WARPS: usize = 4;
/// The rows that a block of attention has queries for, and the keys that it takes at a time.
const TILE: usize = 16 * WARPS;

shared! {
    /// For `bidirectional_attention`.
    BidirectionalArgs {
        /// The step descriptor.
        step: Address,
        /// The edges of the queries, the keys and the values.
        edges: [Address; 3],
        /// The edge written.
        output: Address,
        /// The factor on scores.
        scale: f32,
        /// Zero.
        padding: u32,
    }

    /// For `pool`.
    PoolArgs {
        /// The step descriptor.
        step: Address,
        /// The edge read.
        input: Address,
        /// The edge written.
        output: Address,
    }
}

static MODULE: Module = Module { needs: &[], headers: &[HEADER], files: files!["encoder.cuh"] };

/// Attention within each sequence of a step of up to `rows` rows. A head's width is a multiple of 4.
pub fn attention(heads: usize, head_dim: usize, rows: usize) -> (Function, [usize; 2]) {
    let padded = head_dim.next_multiple_of(16);
    let bytes = 2 * TILE * (padded + 8) + 2 * padded * (TILE + 8) + 4 * TILE;
    let function = MODULE.function::<BidirectionalArgs>("bidirectional_attention", WARPS).shared(bytes);
    (function.int("HEADS", heads).int("HEAD_DIM", head_dim), [rows.div_ceil(TILE), heads])
}

/// For each of up to `outputs` outputs, its row or the mean of its sequence's.
pub fn pool(width: usize, is_mean: bool, outputs: usize) -> (Function, [usize; 2]) {
    let function = MODULE.function::<PoolArgs>("pool", WARPS).int("WIDTH", width).flag("MEAN", is_mean);
    (function, [outputs, width.div_ceil(32 * WARPS)])
}
