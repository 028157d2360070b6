//! Flash attention, with grouped queries (GQA) and a paged KV cache (see `cu/kv_cache.cuh`, `cu/flash_decode.cuh` and `cu/flash_prefill.cuh`).

use dwell_formats::Format;

use super::function::{Function, Module, Start, WARPS, files, has_wgmma};
use super::heads::{self, HeadArgs, HeadShape};
use super::strips;
use crate::gpu::header::shared;
use crate::gpu::{Address, GEMV_ROWS, MAX_PROCESSORS, Target};
use crate::layout::PAGE_TOKENS;

/// The query heads that one block of flash decoding serves.
const PACK_HEADS: usize = 8;
/// The most elements of a head that one warp of flash decoding has registers for.
const PART_DIM: usize = 128;
const HEAD_DIMS: [usize; 6] = [32, 64, 96, 128, 256, 512];

const PREFILL_WARPS: usize = 8;
const PREPARE_WARPS: usize = 4;
/// The distances from 16 queries to 32 keys, padded so that stores meet in no bank of shared memory.
const BIAS_COLUMNS: usize = 56;

/// The most tasks for each multiprocessor that leave a partial result, in a step that follows a plan.
pub(super) const PARTIAL_TASKS: usize = 4;
/// The words that count arrivals: one for each partial result, and the last for handing out tasks.
pub const COUNTERS: usize = GEMV_ROWS * MAX_PROCESSORS + 64;

const SPLIT_PAIRS: usize = PACK_HEADS * PART_DIM / 2;

shared! {
    const PACK_HEADS: i32, PART_DIM: i32, BIAS_COLUMNS: i32, COUNTERS: u32;

    /// What one split of the context adds to the attention of a pack of heads, or of one part of each.
    SplitResult {
        /// For each head, the base-2 logarithm of the sum of its weights.
        log_totals: [f32; PACK_HEADS],
        /// The weighted means, as pairs of halves in the order of the threads that hold them.
        pairs: [u32; SPLIT_PAIRS],
    }

    /// Opens a list of [`AttentionItem`]s.
    AttentionPlan {
        /// How many follow.
        items: u32,
    }

    /// One split of the context of some consecutive rows.
    AttentionItem {
        /// The first row.
        row: u32,
        /// How many.
        rows: u32,
        /// The first row of their run.
        run_row: u32,
        /// Which split it is.
        split: u32,
        /// The most that the context is cut into.
        splits: u32,
        /// The number of the first of them, among the items that leave a partial result.
        partial: u32,
    }

    /// For `plan_attention`.
    PlanArgs {
        /// The step descriptor.
        step: Address,
        /// Written: an [`AttentionPlan`].
        plan: Address,
    }

    /// For the kernels of attention.
    AttendArgs {
        /// The step descriptor.
        step: Address,
        /// The edges of queries, keys and values.
        edges: [Address; 3],
        /// In latent attention, the edge of the queries for the values.
        latent: Address,
        /// Their norms and rotation.
        heads: HeadArgs,
        /// A score for each head, or an edge of those.
        sinks: Address,
        /// The first of the gates.
        gates: Address,
        /// For a relative position bias: the edge of its queries.
        relative: Address,
        /// A vector for each distance.
        distances: Address,
        /// The edge of the groups that each row sees.
        groups: Address,
        /// The layer's pages, or the first sequence's ring.
        cache: Address,
        /// From one sequence's state to the next's.
        state_bytes: u64,
        /// The keys and values that wait for a ring.
        fresh: Address,
        /// The page tables, one after the other.
        pages: Address,
        /// Prepared queries.
        scratch: Address,
        /// Splits' results.
        partials: Address,
        /// The [`AttentionPlan`], in a step of more than a few rows.
        plan: Address,
        /// [`COUNTERS`] words, zero between kernels.
        counters: Address,
        /// The edge written.
        output: Address,
        /// The length of a page table.
        pages_per_sequence: u32,
        /// The factor on scores.
        scale: f32,
        /// The edge of compressed keys.
        compressed: Address,
        /// Their pages.
        compressed_cache: Address,
    }
}

pub(super) static MODULE: Module = Module {
    needs: &[&strips::MODULE, &heads::MODULE],
    headers: &[HEADER],
    files: files!["kv_cache.cuh", "attention_plan.cuh", "flash_decode.cuh", "flash_prefill.cuh"],
};

/// Where a layer keeps its keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvCache {
    /// In pages, as `F16` or `Q8_0`.
    Pages(Format),
    /// In a ring for each sequence, since a row sees only so many positions.
    Window(usize),
}

impl KvCache {
    /// The positions in a page, or in a ring. A ring has room for all rows of a short step, and is read 16 at a time.
    fn positions(self) -> usize {
        match self {
            Self::Pages(_) => PAGE_TOKENS,
            Self::Window(window) => (window + GEMV_ROWS - 1).next_multiple_of(16),
        }
    }

    /// The bytes of one page, or of one ring, where a position has so many elements.
    pub fn bytes(self, elements: usize) -> usize {
        let format = if let Self::Pages(format) = self { format } else { Format::F16 };
        (elements / format.block_len() * format.block_bytes()).saturating_mul(self.positions())
    }
}

/// A layer's attention.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Each of them.
    pub head: HeadShape,
    /// Its cache.
    pub kv_cache: KvCache,
    /// Whether it stores the rows' own keys and values.
    pub stores: bool,
    /// Whether the result has gates.
    pub gated: bool,
    /// Whether those follow each head of the queries.
    pub interleaved: bool,
    /// Whether heads have sinks.
    pub sinks: bool,
    /// Whether each row has its own.
    pub row_sinks: bool,
    /// If it has a relative position bias: the distances that have a vector, and the length of one.
    pub relative: Option<(usize, usize)>,
    /// If it is sparse: the groups that a row sees, and the positions in each.
    pub sparse: Option<(usize, usize)>,
    /// The format of the edge written.
    pub output: Format,
}

impl AttentionShape {
    /// What the kernels lack for this shape, if anything.
    pub fn unsupported(self) -> Option<String> {
        if !HEAD_DIMS.contains(&self.head.dim) {
            return Some(format!("heads of {} elements (they take 32, 64, 96, 128, 256 or 512)", self.head.dim));
        }
        if self.sparse.is_some() && self.window() > 0 {
            return Some("sparse attention within a window".into());
        }
        if let Some((_, dim)) = self.relative.filter(|(_, dim)| ![4, 8, 12, 16].contains(dim)) {
            return Some(format!("a relative position bias of {dim} elements (they take 4, 8, 12 or 16)"));
        }
        (self.tile_rows() == 0).then(|| format!("{} query heads to one KV head", self.heads / self.kv_heads))
    }

    pub(super) fn window(self) -> usize {
        if let KvCache::Window(window) = self.kv_cache { window } else { 0 }
    }

    fn tile_rows(self) -> usize {
        PREFILL_WARPS * 16 / (self.heads / self.kv_heads)
    }

    /// All that says where keys and values lie.
    fn cache(self, function: Function) -> Function {
        function
            .int("KV_HEADS", self.kv_heads)
            .flag("QUANTIZED", self.kv_cache == KvCache::Pages(Format::Q8_0))
            .int("WINDOW", self.window())
            .int("RING", self.kv_cache.positions())
    }

    pub(super) fn describe(self, function: Function) -> Function {
        (self.head.describe(self.cache(function)))
            .int("HEADS", self.heads)
            .flag("STORES", self.stores)
            .flag("GATED", self.gated)
            .flag("INTERLEAVED", self.interleaved)
            .flag("SINKS", self.sinks)
            .flag("ROW_SINKS", self.row_sinks)
            .int("EXTENT", self.relative.unwrap_or_default().0)
            .int("RELATIVE_DIM", self.relative.unwrap_or_default().1)
            .element("Output", self.output)
    }

    fn function(self, name: &'static str, warps: usize) -> Function {
        self.describe(MODULE.function::<AttendArgs>(name, warps))
    }

    /// The elements of a result that one block of flash prefill makes, and the keys of its round. A lane's queries,
    /// scores and results must fit in its registers, and two rounds in a small GPU's shared memory.
    fn prefill_tile(self) -> (usize, usize) {
        (if self.head.dim > 256 { 128 } else { self.head.dim }, if self.head.dim > 128 { 32 } else { PAGE_TOKENS })
    }

    /// Costs are in the time that a key takes: of starting a task, and of merging one more split.
    pub(super) fn plan(
        self,
        tile_rows: usize,
        units: usize,
        blocks: usize,
        [task, merge]: [usize; 2],
        target: Target,
    ) -> Function {
        let most_keys = match (self.sparse, self.kv_cache) {
            (Some((top, group)), _) => (top + 1) * group,
            (None, KvCache::Window(window)) => window + tile_rows,
            (None, KvCache::Pages(_)) => usize::MAX,
        };
        (MODULE.function::<PlanArgs>("plan_attention", WARPS).shared(8).start(Start::Alone))
            .int("TILE_ROWS", tile_rows)
            .int("UNITS", units)
            .int("BLOCKS", blocks)
            .int("MOST_KEYS", most_keys.min(1 << 24))
            .int("MOST_PARTIAL", PARTIAL_TASKS * target.processors)
            .int("TASK_COST", task)
            .int("MERGE_COST", merge)
    }

    /// A kernel whose warps store heads.
    fn storing(self, name: &'static str, warps: usize) -> Function {
        let staged = if self.kv_cache == KvCache::Pages(Format::Q8_0) { 4 * self.head.dim } else { 0 };
        self.function(name, warps).shared(warps * staged)
    }
}

/// The scratch memory for splits' results, in steps of up to `rows` rows.
pub fn partial_bytes(head_dim: usize, rows: usize) -> usize {
    let decode = GEMV_ROWS * head_dim.div_ceil(PART_DIM) * size_of::<SplitResult>();
    let prefill = if rows > GEMV_ROWS { PARTIAL_TASKS * prefill_partial_bytes(head_dim.min(256)) } else { 0 };
    MAX_PROCESSORS * decode.max(prefill)
}

fn prefill_partial_bytes(value_dim: usize) -> usize {
    PREFILL_WARPS * 32 * (value_dim + 8)
}

/// The size of a plan for up to `rows` rows.
pub fn plan_bytes(rows: usize) -> usize {
    (size_of::<AttentionPlan>() + (rows + PARTIAL_TASKS * MAX_PROCESSORS) * size_of::<AttentionItem>())
        .next_multiple_of(256)
}

/// Flash decoding, and the function that makes its plan if it needs one. That leaves it the rows that have a sequence
/// to themselves or, if attention is sparse, all rows. If it stores, no two of its rows may be of one sequence.
pub fn decode(shape: AttentionShape, rows: usize, target: Target) -> ((Function, [usize; 2]), Option<Function>) {
    let parts = shape.head.dim.div_ceil(PART_DIM);
    let per_warp = PACK_HEADS * (4 * shape.head.dim / parts + 8) + if parts > 1 { 2 * 32 * 16 } else { 0 };
    let (top, group) = shape.sparse.unwrap_or((0, 1));
    // Where it does not store, a few rows are likely to be of one sequence.
    let has_runs = (2..=GEMV_ROWS).contains(&rows) && !shape.stores && shape.sparse.is_none();
    let bytes = |heads: usize| WARPS * per_warp + heads * 2 * (shape.head.dim + 32) + 32;
    let (tile_rows, heads) = match has_runs && shape.relative.is_none() && bytes(2 * PACK_HEADS) <= target.shared_memory
    {
        true => (2, 2 * PACK_HEADS),
        false => (1, PACK_HEADS + 2),
    };
    let function = shape
        .function("flash_decode", WARPS)
        .int("TILE_ROWS", tile_rows)
        .int("ROWS", if rows <= GEMV_ROWS { rows } else { 0 })
        .int("BLOCKS", target.processors)
        // One pass of a block takes less time than a merge of splits.
        .int("LEAST_SPAN", WARPS / parts * 16)
        .int("TOP", top)
        .int("GROUP_LEN", group)
        .shared(bytes(heads))
        .start(Start::Early);
    let units = shape.kv_heads * (shape.heads / shape.kv_heads).div_ceil(PACK_HEADS);
    let plan = shape.plan(1, units, target.processors, [256, 8], target);
    let plan = plan.flag("SINGLE_ROWS", true).flag("LONGER_RUNS", shape.sparse.is_some());
    ((function, [target.processors, 1]), Some(plan).filter(|_| rows > GEMV_ROWS))
}

/// Stores up to `rows` rows in the cache, for a [`decode`] that does not.
pub fn store_heads(shape: AttentionShape, rows: usize) -> (Function, [usize; 2]) {
    (shape.storing("store_heads", WARPS), [(rows * shape.kv_heads).div_ceil(WARPS), 1])
}

/// What comes before [`prefill`].
pub fn prepare_heads(shape: AttentionShape, rows: usize) -> (Function, [usize; 2]) {
    (shape.storing("prepare_heads", PREPARE_WARPS), [rows.div_ceil(PREPARE_WARPS), shape.kv_heads])
}

/// Flash attention for the runs of several rows, and the function that makes its plan.
pub fn prefill(shape: AttentionShape, target: Target) -> ((Function, [usize; 2]), Function) {
    let (dim, (value_dim, keys)) = (shape.head.dim, shape.prefill_tile());
    let wgmma = has_wgmma(target) && [64, 128, 256].contains(&dim);
    let stages = if wgmma { 4 } else { 2 };
    let stage_bytes = keys * 2 * (dim.next_multiple_of(64) + value_dim.next_multiple_of(64));
    let bias_bytes = shape.relative.map_or(1, |_| PREFILL_WARPS * 16) * 4 * BIAS_COLUMNS;
    let function = shape
        .function("flash_prefill", PREFILL_WARPS)
        .int("KEYS", keys)
        .int("VALUE_DIM", value_dim)
        .int("STAGES", stages)
        .int("PARTIAL_BYTES", prefill_partial_bytes(value_dim))
        .flag("WGMMA", wgmma)
        .shared(stages * stage_bytes + bias_bytes + 16 + if wgmma { 1024 } else { 0 });
    let (units, blocks) = (shape.kv_heads * dim / value_dim, target.processors);
    let plan = shape.plan(shape.tile_rows(), units, blocks, [256, 48], target);
    ((function, [blocks, 1]), plan.flag("SINGLE_ROWS", false).flag("LONGER_RUNS", true))
}

/// What comes after the last [`prefill`] that reads a window.
pub fn store_window(shape: AttentionShape, rows: usize) -> (Function, [usize; 2]) {
    let function =
        shape.cache(MODULE.function::<AttendArgs>("store_window", PREPARE_WARPS)).int("HEAD_DIM", shape.head.dim);
    (function, [rows.div_ceil(PREPARE_WARPS), shape.kv_heads])
}
