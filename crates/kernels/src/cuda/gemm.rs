//! GEMM stages, of many rows, and the kernels around them (see `cu/gemm.cuh` and `cu/gemm_stages.cuh`).
//!
//! Each constructor takes the most rows that the launch must cover, and returns its grid. Blocks past the step's
//! real rows leave at once.

use dwell_formats::Format;

use super::function::{Function, Module, Start, files, has_wgmma, prefers_int8};
use super::matmul::{
    self, CombineArgs, CombineShape, Epilogue, Formats, GateShape, InputArgs, InputShape, MAX_PRODUCTS, ProductArgs,
    RouteArgs, RouteShape, Share,
};
use super::strips::{SLAB_COLUMNS, STRIP_ROWS, slab_registers, stored_as};
use crate::gpu::header::shared;
use crate::gpu::{Address, Target};

const WARPS: usize = 4;
/// The fewest rows that a tile of routed rows has room for.
const LEAST_TILE_ROWS: usize = 16;
const INT8_CHUNKS: usize = 18;
/// The rows of a tile, the warps of a block, and the warps that share a pair of strips.
const DENSE_TILINGS: [(usize, usize, usize); 10] = [
    (128, 8, 1),
    (64, 8, 1),
    (64, 8, 2),
    (32, 8, 2),
    (32, 8, 4),
    (32, 12, 4),
    (16, 8, 4),
    (16, 12, 4),
    (16, 8, 8),
    (8, 8, 8),
];

shared! {
    /// Rows of a routed edge that share an expert.
    ExpertTile {
        /// The expert.
        expert: u32,
        /// Where the rows start in the sorted order.
        first: u32,
        /// How many there are; 0 for a tile that the step does not need.
        count: u32,
    }

    /// For `prepare_rows`.
    PrepareRowsArgs {
        /// What is read.
        input: InputArgs,
        /// Written: the rows as halves or int8.
        output: Address,
        /// Written: a factor on each.
        factors: Address,
    }

    /// For `route_rows`.
    RouteRowsArgs {
        /// The step descriptor.
        step: Address,
        /// The routing.
        route: RouteArgs,
    }

    /// For `group_by_expert`.
    GroupArgs {
        /// The step descriptor.
        step: Address,
        /// Each row's experts.
        experts: Address,
        /// Written: the routed rows, sorted by expert.
        order: Address,
        /// Written: the tiles.
        tiles: Address,
        /// The tiles that products will read.
        tile_count: u64,
    }

    /// For `gemm`.
    GemmArgs {
        /// The step descriptor.
        step: Address,
        /// Rows of halves or int8, in whole slabs.
        input: Address,
        /// A factor on each, unless all are 1.
        factors: Address,
        /// When routed, the rows sorted by expert.
        order: Address,
        /// When routed, the tiles.
        tiles: Address,
        /// When routed, their weights are tables of experts' addresses, and their biases have a row for each expert.
        products: [ProductArgs; MAX_PRODUCTS],
    }
}

static MODULE: Module = Module {
    needs: &[&matmul::MODULE],
    headers: &[HEADER],
    files: files!["gemm_int8.cuh", "gemm.cuh", "gemm_stages.cuh"],
};

/// The rows of a step, each routed to some of a layer's experts.
#[derive(Clone, Copy, Debug)]
pub struct Routed {
    /// The most rows.
    pub rows: usize,
    /// The experts that each uses.
    pub top_k: usize,
    /// The experts in all.
    pub experts: usize,
}

impl Routed {
    /// The most tiles into which they, or any fewer, can fall.
    pub fn most_tiles(self) -> usize {
        self.tiles(LEAST_TILE_ROWS)
    }

    fn tiles(self, tile_rows: usize) -> usize {
        let choices = self.rows * self.top_k;
        (choices / tile_rows + self.experts).min(choices)
    }
}

/// How a GEMM's work is cut up (see `cu/gemm.cuh`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    tile_rows: usize,
    warps: usize,
    parts: usize,
    wgmma: bool,
    int8: bool,
    /// Of a multiprocessor.
    shared_memory: usize,
}

/// The shared memory in which a warp's two slabs wait, for matrices of these formats.
fn weight_bytes(formats: impl Iterator<Item = Format>) -> usize {
    2 * 32 * 4 * formats.map(slab_registers).max().unwrap_or(0)
}

impl Tiling {
    fn new(tile_rows: usize, warps: usize, parts: usize, formats: &[Format], target: Target) -> Self {
        let wgmma = has_wgmma(target) && tile_rows >= 64 && (warps / parts).is_multiple_of(4);
        // A smaller tile is bound by reading weights.
        let int8 = prefers_int8(target) && tile_rows >= 32 && formats.iter().all(|format| format.has_integer_codes());
        Self { tile_rows, warps, parts, wgmma, int8, shared_memory: target.shared_memory }
    }

    /// A tile has room for about twice an expert's average rows. While those are few, a step is bound by reading
    /// weights, and small blocks keep more of them in flight.
    pub fn routed(routed: Routed, formats: &[Format], target: Target) -> Self {
        let wanted = (2 * routed.rows * routed.top_k).div_ceil(routed.experts).next_power_of_two();
        let tile_rows = wanted.clamp(LEAST_TILE_ROWS, if has_wgmma(target) { 128 } else { 64 });
        Self::new(tile_rows, if tile_rows <= 32 { WARPS } else { 8 }, 1, formats, target)
    }

    /// The one that should take the fewest cycles, for matrices of these formats and heights. If they are `gated`,
    /// they are the gate and the up matrix.
    pub fn dense(input: InputShape, products: &[(Format, usize)], gated: bool, rows: usize, target: Target) -> Self {
        /// What L2 gives one multiprocessor in a cycle, alone and while all read.
        const BYTES: [usize; 2] = [48, 30];
        /// A block's cycles before its first round and after its last.
        const START: usize = 3000;
        let formats = Vec::from_iter(products.iter().map(|&(format, _)| format));
        let weight_bytes = weight_bytes(formats.iter().copied());
        let cycles = |tiling: &Self| {
            let Self { tile_rows, warps, parts, wgmma, int8, .. } = *tiling;
            let heights = products.iter().map(|&(_, height)| height).skip(usize::from(gated));
            let blocks = heights.map(|height| tiling.blocks(height, gated)).sum::<usize>()
                * input.heads
                * rows.div_ceil(tile_rows);
            let bytes = tiling.stage_bytes() + warps * weight_bytes;
            // A warp's cycles for a round, as measured on an H100: unpacking and `mma` hardly overlap.
            let of_warp = match (wgmma, prefers_int8(target) && !int8) {
                (true, _) => 700 + 8 * tile_rows,
                (false, true) => 360 + 32 * tile_rows,
                (false, false) => 360 + 24 * tile_rows,
            };
            let (rounds, waves) = (input.width.div_ceil(SLAB_COLUMNS * parts), blocks.div_ceil(target.processors));
            let round = waves * (warps / 4 * of_warp).max(bytes / BYTES[0]);
            waves * START + rounds * round.max(blocks * bytes / (BYTES[1] * target.processors))
        };
        DENSE_TILINGS
            .into_iter()
            .map(|(tile_rows, warps, parts)| Self::new(tile_rows, warps, parts, &formats, target))
            .filter(|tiling| (tiling.tile_rows, tiling.parts) <= (64, 1) || tiling.wgmma)
            .filter(|tiling| input.heads * rows.div_ceil(tiling.tile_rows) <= u16::MAX.into())
            .filter(|tiling| tiling.shared_bytes(1, weight_bytes) <= target.shared_memory)
            .min_by_key(cycles)
            .unwrap_or(Self::new(16, WARPS, 1, &formats, target))
    }

    fn blocks(self, height: usize, gated: bool) -> usize {
        height.div_ceil(STRIP_ROWS * if gated { 1 } else { 2 }).div_ceil(self.warps / self.parts)
    }

    /// The 16-byte chunks that a row of activations has under a slab.
    fn chunks(self) -> usize {
        if self.int8 { INT8_CHUNKS } else { 2 * SLAB_COLUMNS / 16 }
    }

    fn stage_bytes(self) -> usize {
        self.parts * self.tile_rows * 16 * self.chunks()
    }

    /// Of a block that copies so many rounds ahead.
    fn shared_bytes(self, ahead: usize, weight_bytes: usize) -> usize {
        let beside = self.stage_bytes() + 8 * self.tile_rows + if self.wgmma { self.stage_bytes() + 1024 } else { 0 };
        ahead * (self.stage_bytes() + self.warps * weight_bytes) + beside
    }

    /// If it is `routed`, so many choices read one row of the input.
    fn function(
        self,
        input: InputShape,
        products: &[(Format, usize)],
        gate: Option<GateShape>,
        epilogue: Epilogue,
        routed: Option<usize>,
    ) -> Function {
        let Self { tile_rows, warps, parts, wgmma, int8, shared_memory } = self;
        let up = gate.and_then(|gate| gate.up);
        let formats = products.iter().map(|&(format, _)| format).chain(up);
        let weight_bytes = weight_bytes(formats.clone());
        // A lane has as many sums as a tile has rows, and wide formats need every register beside them.
        let is_light = tile_rows <= 32 && parts == 1 && formats.clone().all(|format| format.block_len() > 1);
        let blocks = if is_light { (if int8 { 12 } else { 16 }) / warps } else { 1 };
        let fits = |&ahead: &usize| blocks * (self.shared_bytes(ahead, weight_bytes) + 1024) <= shared_memory;
        let ahead = (2..=if wgmma { 2 } else { 3 }).rfind(fits).unwrap_or(1);
        (MODULE.function::<GemmArgs>("gemm", warps).products(&Formats::of(products), products.len()).finish(epilogue))
            .flag("ACTIVATED", gate.is_some())
            .flag("GATED", up.is_some())
            .alias("Up", stored_as(up.unwrap_or(Format::F16)))
            .int("WIDTH", input.width)
            .heads(input, products)
            .flag("SELECTED", input.selected)
            .flag("RESIDUAL", epilogue.residual)
            .flag("EVEN", products.iter().all(|&(_, height)| height % 2 == 0))
            .flag("ROUTED", routed.is_some())
            .int("OUTPUTS_A_ROW", routed.unwrap_or(1))
            .int("TILE_ROWS", tile_rows)
            .int("PARTS", parts)
            .int("AHEAD", ahead)
            .int("WEIGHT_BYTES", weight_bytes)
            .flag("WGMMA", wgmma)
            .flag("INT8", int8)
            .int("CHUNKS", self.chunks())
            .blocks_per_processor(blocks)
            .shared(self.shared_bytes(ahead, weight_bytes))
            .start(Start::Early)
    }
}

/// The most bytes that [`prepare_rows`] writes for so many rows: their elements, and their factors.
pub fn prepared_bytes(width: usize, rows: usize) -> [usize; 2] {
    [rows * width.div_ceil(SLAB_COLUMNS) * 16 * INT8_CHUNKS, 4 * rows]
}

/// Whether a GEMM can read such an edge as it is.
pub fn is_prepared(input: InputShape, tiling: Tiling) -> bool {
    let InputShape { format, width, normed, selected, .. } = input;
    format == Format::F16 && width.is_multiple_of(SLAB_COLUMNS) && !normed && !selected && !tiling.wgmma && !tiling.int8
}

/// Makes an edge with `per_token` rows for each of up to `rows` tokens ready for a GEMM.
pub fn prepare_rows(input: InputShape, tiling: Tiling, rows: usize, per_token: usize) -> (Function, [usize; 2]) {
    let warps = input.width.div_ceil(4 * SLAB_COLUMNS).min(32);
    let function = MODULE.function::<PrepareRowsArgs>("prepare_rows", warps).input(input).start(Start::Early);
    let function = function.flag("PERMUTED", tiling.wgmma).flag("INT8", tiling.int8).int("CHUNKS", tiling.chunks());
    (function.int("ROWS_A_TOKEN", per_token).shared(16 * warps).triggers_first(), [rows * per_token, 1])
}

/// Chooses each row's experts.
pub fn route_rows(route: RouteShape, rows: usize) -> (Function, [usize; 2]) {
    (MODULE.function::<RouteRowsArgs>("route_rows", WARPS).route(route), [rows.div_ceil(WARPS), 1])
}

/// Sorts routed rows into tiles. Also gives the number of tiles that products will read.
pub fn group_by_expert(routed: Routed, tiling: Tiling) -> ((Function, [usize; 2]), usize) {
    let function =
        MODULE.function::<GroupArgs>("group_by_expert", 32).int("EXPERTS", routed.experts).int("TOP_K", routed.top_k);
    let function = function.int("TILE_ROWS", tiling.tile_rows).shared(4 * routed.experts + 8 * 33).start(Start::Early);
    ((function, [1, 1]), routed.tiles(tiling.tile_rows))
}

/// The bytes that [`experts`] writes for each routed row.
pub fn product_bytes(height: usize) -> usize {
    2 * height.next_multiple_of(2 * STRIP_ROWS)
}

/// Adds up the products of [`experts`].
pub fn sum_experts(shape: CombineShape, rows: usize) -> (Function, [usize; 2]) {
    let function = MODULE.function::<CombineArgs>("sum_experts", WARPS).int("HEIGHT", shape.height);
    let function = function.int("TOP_K", shape.top_k).flag("BIASED", shape.biased).triggers_first();
    (function, [shape.height.div_ceil(8 * 32 * WARPS), rows])
}

/// Up to [`MAX_PRODUCTS`] dense products of one input, given as their formats and heights. `epilogue` has what any of
/// them needs. Also gives the grid's second dimension.
pub fn project(
    input: InputShape,
    products: &[(Format, usize)],
    epilogue: Epilogue,
    tiling: Tiling,
    rows: usize,
) -> (Function, Vec<Share>, usize) {
    let formats = Formats::of(products);
    let share = |&(format, height): &(Format, usize)| Share {
        format: formats.index(format),
        blocks: tiling.blocks(height, false),
        waves: 0,
    };
    let function = tiling.function(input, products, None, epilogue, None);
    (function, products.iter().map(share).collect(), input.heads * rows.div_ceil(tiling.tile_rows))
}

/// A gated activation, dense or routed.
pub fn gate(input: InputShape, shape: GateShape, tiling: Tiling, rows: usize) -> (Function, [usize; 2]) {
    let GateShape { gate, up, height, biased, gating, route } = shape;
    let epilogue = Epilogue { biased, ..Epilogue::default() };
    let function = tiling.function(input, &[(gate, height)], Some(shape), epilogue, route.map(|route| route.top_k));
    let (function, blocks) = (function.alias("Gating", gating), tiling.blocks(height, up.is_some()));
    match route {
        // The kernel before it makes its tiles.
        Some(RouteShape { top_k, experts, .. }) => {
            (function.start(Start::AfterWait), [blocks, Routed { rows, top_k, experts }.tiles(tiling.tile_rows)])
        }
        None => (function, [blocks, rows.div_ceil(tiling.tile_rows)]),
    }
}

/// Each routed row's product with its expert's matrix. It must follow [`prepare_rows`], and that a kernel that has waited
/// for the tiles, since it reads them early.
pub fn experts(input: InputShape, shape: CombineShape, tiling: Tiling, rows: usize) -> (Function, [usize; 2]) {
    let CombineShape { format, height, experts, top_k, .. } = shape;
    let function = tiling.function(input, &[(format, height)], None, Epilogue::default(), Some(1));
    (function, [tiling.blocks(height, false), Routed { rows, top_k, experts }.tiles(tiling.tile_rows)])
}
