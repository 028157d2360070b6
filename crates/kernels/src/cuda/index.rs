//! Choosing the positions for sparse attention (see `cu/index.cuh`).

use super::convolution::{self, HistoryArgs, HistoryShape};
use super::function::{Function, Module, WARPS, files};
use super::heads::{self, HeadArgs, HeadShape};
use crate::gpu::header::shared;
use crate::gpu::{Address, MAX_PROCESSORS, Target};

shared! {
    /// For the kernels of an indexer.
    IndexArgs {
        /// The keys.
        history: HistoryArgs,
        /// The edge of queries.
        query: Address,
        /// The norms and rotation.
        heads: HeadArgs,
        /// The pages of groups' keys.
        cache: Address,
        /// The page tables, one after the other.
        pages: Address,
        /// A row of scores for each block.
        scratch: Address,
        /// A word for each block, zero between stages.
        counters: Address,
        /// The edge written.
        output: Address,
        /// The length of a page table.
        pages_per_sequence: u32,
        /// The length of a row of scores.
        most_groups: u32,
        /// The edge of the heads' weights.
        weights: Address,
    }
}

static MODULE: Module =
    Module { needs: &[&convolution::MODULE, &heads::MODULE], headers: &[HEADER], files: files!["index.cuh"] };

/// An indexer.
#[derive(Clone, Copy, Debug)]
pub struct IndexShape {
    /// A head of the queries, and the key.
    pub head: HeadShape,
    /// Query heads.
    pub heads: usize,
    /// The positions in a group.
    pub group: usize,
    /// The groups chosen.
    pub top: usize,
    /// Whether a group's key is the mean of its rows'.
    pub mean: bool,
    /// Whether heads have weights.
    pub weighted: bool,
}

impl IndexShape {
    /// What the kernels lack for this shape, if anything.
    pub fn unsupported(self) -> Option<String> {
        let dim = self.head.dim;
        (!dim.is_multiple_of(4)).then(|| format!("an indexer's heads of {dim} elements (they take multiples of 4)"))
    }

    /// What a mean keeps of a sequence.
    pub fn history(self) -> HistoryShape {
        HistoryShape { channels: self.head.dim, reach: self.group - 1 }
    }

    fn function(self, name: &'static str, has_runs: bool) -> Function {
        let function = self.history().describe(MODULE.function::<IndexArgs>(name, WARPS), has_runs);
        self.head.describe(function).int("GROUP", self.group).flag("MEAN", self.mean)
    }
}

/// Makes the keys of the groups that up to `rows` rows complete. With runs and a mean,
/// [`store_history`](convolution::store_history) must follow.
pub fn keys(shape: IndexShape, rows: usize, has_runs: bool) -> (Function, [usize; 2]) {
    (shape.function("index_keys", has_runs), [rows.div_ceil(WARPS), 1])
}

/// The scratch memory that [`groups`] needs.
pub fn scratch_bytes(most_groups: usize) -> usize {
    4 * most_groups * MAX_PROCESSORS
}

/// Chooses each row's groups.
pub fn groups(shape: IndexShape, target: Target) -> (Function, [usize; 2]) {
    let function = (shape.function("index_groups", false))
        .int("HEADS", shape.heads)
        .int("TOP", shape.top)
        .flag("WEIGHTED", shape.weighted)
        .int("BLOCKS", target.processors)
        .shared(4 * (shape.heads * (shape.head.dim + 1) + WARPS) + 32);
    (function, [target.processors, 1])
}
