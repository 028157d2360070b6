//! Latent attention (see `cu/latent.cuh`).

use dwell_formats::Format;

use super::attention::{self, AttendArgs, AttentionShape, KvCache, PARTIAL_TASKS};
use super::function::{Function, Module, Start, WARPS, files};
use crate::gpu::{GEMV_ROWS, MAX_PROCESSORS, Target};

/// The widest value and key whose queries and results fit in a lane's registers.
const MAX_DIMS: [usize; 2] = [512, 64];

/// The blocks that merge a single row's splits. The other multiprocessors can then load the next stage's weights.
const MERGERS: usize = 40;

static MODULE: Module = Module { needs: &[&attention::MODULE], headers: &[], files: files!["latent.cuh"] };

/// A layer's latent attention.
#[derive(Clone, Copy, Debug)]
pub struct LatentShape {
    /// Its heads are those of the keys.
    pub attention: AttentionShape,
    /// The width of a latent.
    pub value_dim: usize,
    /// If it has compressed keys, the positions that one stands for.
    pub compressed: Option<usize>,
    /// Whether the step's entries wait beside a window's ring, which they could overrun.
    pub waits: bool,
}

/// The warps of a block, and the queries of its tile. A few rows have few queries, and may be in the megakernel.
fn tile(rows: usize) -> (usize, usize) {
    if rows <= GEMV_ROWS { (WARPS, 32) } else { (8, 64) }
}

/// The scratch memory for splits' results, in steps of up to `rows` rows.
pub fn partial_bytes(value_dim: usize, rows: usize) -> usize {
    let queries = (rows.min(GEMV_ROWS) * tile(1).1).max(PARTIAL_TASKS * tile(rows).1);
    MAX_PROCESSORS * queries * (2 * value_dim + 4)
}

impl LatentShape {
    /// What the kernels lack for this shape, if anything.
    pub fn unsupported(self) -> Option<String> {
        let AttentionShape { kv_heads, head, .. } = self.attention;
        if [self.value_dim, head.dim].iter().zip(MAX_DIMS).any(|(&dim, most)| dim > most || !dim.is_multiple_of(32)) {
            let [latents, keys] = MAX_DIMS;
            return Some(format!(
                "latents of {} with keys of {} (they take multiples of 32, up to {latents} and {keys})",
                self.value_dim, head.dim
            ));
        }
        let is_plain = head.dim == 0 || head.adjacent && 2 * head.turned == head.dim && !head.normed[0];
        (!is_plain || kv_heads > 1)
            .then(|| "latent attention that differs from DeepSeek's in more than its sizes".into())
    }

    /// Whether each row has a list of its entries. Such attention does not store.
    pub fn gathers(self) -> bool {
        self.attention.sparse.is_some() || self.attention.window() > 0
    }

    fn function(self, name: &'static str, warps: usize) -> Function {
        let (top, group) = self.attention.sparse.unwrap_or((0, self.compressed.unwrap_or(1)));
        (self.attention.describe(MODULE.function::<AttendArgs>(name, warps)))
            .int("VALUE_DIM", self.value_dim)
            .flag("GATHERS", self.gathers())
            .int("TOP", top)
            .int("GROUP_LEN", group)
            .flag("COMPRESSED", self.compressed.is_some())
            .flag("WAITS", self.waits)
    }

    /// Stores up to `rows` rows, for attention that does not. Those that wait are stored once more, `afterwards`.
    pub fn store(self, rows: usize, afterwards: bool) -> (Function, [usize; 2]) {
        let (shape, warps) =
            (Self { waits: self.waits && !afterwards, ..self }, if self.gathers() { WARPS } else { 4 });
        let function = shape.function("store_latents", warps).flag("AFTERWARDS", afterwards);
        (function.shared(warps * 4 * (self.value_dim + self.attention.head.dim)), [(2 * rows).div_ceil(warps), 1])
    }

    /// Attention, the merge that follows it, and the function that makes their plan if they need one. If it stores, no
    /// two of its rows may be of one sequence.
    pub fn attend(self, rows: usize, target: Target) -> ([(Function, [usize; 2]); 2], Option<Function>) {
        let ((warps, queries), width) = (tile(rows), self.value_dim + self.attention.head.dim);
        let bytes =
            |(keys, stages): (usize, usize)| keys * (stages * 2 * width.next_multiple_of(64) + 64 * warps) + 2 * width;
        let fitting = [(32, 3), (32, 2)].into_iter().find(|&pipeline| bytes(pipeline) <= target.shared_memory);
        let (keys, stages) = fitting.unwrap_or((16, 3));
        let function = |name, warps| {
            (self.function(name, warps))
                .int("ROWS", if rows <= GEMV_ROWS { rows } else { 0 })
                .int("BLOCKS", target.processors)
                .int("QUERIES", queries)
                .int("KEYS", keys)
        };
        let attend = function("latent_attention", warps).int("STAGES", stages).shared(bytes((keys, stages)));
        let mergers = if rows == 1 { MERGERS.min(target.processors) } else { target.processors };
        let kernels = [(attend, target.processors), (function("merge_latents", WARPS), mergers)]
            .map(|(function, blocks)| (function.int("GRID", blocks).start(Start::Early), [blocks, 1]));

        let heads = self.attention.heads;
        let (tile_rows, units) = (if self.gathers() { 1 } else { (queries / heads).max(1) }, heads.div_ceil(queries));
        let mut planned = self.attention;
        if self.compressed.is_some() {
            // For the plan, which needs only a bound on a list's length.
            planned.sparse = planned.sparse.map(|(top, _)| (top + planned.window(), 1));
            planned.kv_cache = KvCache::Pages(Format::F16);
        }
        let plan = planned.plan(tile_rows, units, target.processors, [96, 2], target);
        let plan = plan.flag("SINGLE_ROWS", true).flag("LONGER_RUNS", true);
        (kernels, Some(plan).filter(|_| rows > GEMV_ROWS))
    }
}
