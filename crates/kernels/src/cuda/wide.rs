//! Product stages of many rows, and the kernels around them (see `cu/gemm.cuh` and `cu/wide.cuh`).
//!
//! Each constructor takes the most rows that the launch must cover, and returns its grid. Blocks past the step's
//! real rows leave at once.

use dwell_formats::Format;

use super::args::{CombineArgs, GemmArgs, GroupArgs, NarrowRowsArgs, RouteRowsArgs};
use super::strips::{SLAB_COLUMNS, STRIP_ROWS, kept_as};
use super::{CombineShape, Finish, Function, GateShape, Gating, InputShape, RouteShape};

const WARPS: usize = 4;
/// With all the registers that they want, eight warps beat twelve that spill, and share one copy of the tile.
const GEMM_WARPS: usize = 8;
const TILE_ROWS: usize = 64;
const STAGES: usize = 3;

/// The most tiles into which `choices` routed rows can fall.
pub fn most_tiles(choices: usize, experts: usize) -> usize {
    (choices / TILE_ROWS + experts).min(choices)
}

/// Makes a stage's input ready for its products.
pub fn narrow_rows(input: InputShape, rows: usize) -> (Function, [usize; 2]) {
    (Function::new::<NarrowRowsArgs>("narrow_rows", WARPS).input(input), [rows.div_ceil(WARPS), 1])
}

/// Chooses each row's experts.
pub fn route_rows(route: RouteShape, rows: usize) -> (Function, [usize; 2]) {
    (Function::new::<RouteRowsArgs>("route_rows", WARPS).route(route), [rows.div_ceil(WARPS), 1])
}

/// Sorts routed rows into tiles.
pub fn group_by_expert(experts: usize, top_k: usize) -> (Function, [usize; 2]) {
    let function = Function::new::<GroupArgs>("group_by_expert", 32).int("EXPERTS", experts).int("TOP_K", top_k);
    (function.int("TILE_ROWS", TILE_ROWS).shared(8 * experts), [1, 1])
}

/// Adds up the products of [`experts`].
pub fn sum_experts(shape: CombineShape, rows: usize) -> (Function, [usize; 2]) {
    let function = Function::new::<CombineArgs>("sum_experts", WARPS).int("HEIGHT", shape.height);
    let function = function.int("TOP_K", shape.top_k).flag("BIASED", shape.biased);
    (function, [shape.height.div_ceil(4 * 32 * WARPS), rows])
}

struct Gemm {
    formats: [Format; 2],
    width: usize,
    height: usize,
    output: Format,
    gating: Option<Gating>,
    finish: Finish,
    residual: bool,
    selected: bool,
    /// When routed: the experts, the routed rows, and how many of those read one row of the input.
    routed: Option<(usize, usize, usize)>,
}

impl Gemm {
    fn launch(self, rows: usize) -> (Function, [usize; 2]) {
        let [first, second] = self.formats.map(kept_as);
        let function = Function::new::<GemmArgs>("gemm", GEMM_WARPS)
            .alias("First", first)
            .alias("Second", second)
            .int("WIDTH", self.width)
            .int("HEIGHT", self.height)
            .element("Output", self.output)
            .flag("GATED", self.gating.is_some())
            .alias("Gating", self.gating.map_or("void".into(), |gating| gating.to_string()))
            .finish(self.finish)
            .flag("RESIDUAL", self.residual)
            .flag("SELECTED", self.selected)
            .flag("ROUTED", self.routed.is_some())
            .int("OUTPUTS_A_ROW", self.routed.map_or(1, |(_, _, outputs)| outputs))
            .int("TILE_ROWS", TILE_ROWS)
            .int("STAGES", STAGES)
            .shared(TILE_ROWS * (STAGES * 2 * SLAB_COLUMNS + 4));
        let block_height = GEMM_WARPS * STRIP_ROWS * if self.gating.is_some() { 1 } else { 2 };
        let tiles = self.routed.map_or(rows.div_ceil(TILE_ROWS), |(experts, choices, _)| most_tiles(choices, experts));
        (function, [self.height.div_ceil(block_height), tiles])
    }
}

/// One dense product.
pub fn product(
    input: InputShape,
    format: Format,
    height: usize,
    finish: Finish,
    residual: bool,
    rows: usize,
) -> (Function, [usize; 2]) {
    let InputShape { width, selected, .. } = input;
    let formats = [format; 2];
    Gemm { formats, width, height, output: Format::F32, gating: None, finish, residual, selected, routed: None }
        .launch(rows)
}

/// A gated activation, dense or routed.
pub fn gate(input: InputShape, shape: GateShape, rows: usize) -> (Function, [usize; 2]) {
    let InputShape { width, selected, .. } = input;
    let GateShape { formats, height, biased, gating, output, route } = shape;
    let finish = Finish { biased, ..Finish::default() };
    let routed = route.map(|route| (route.experts, rows * route.top_k, route.top_k));
    Gemm { formats, width, height, output, gating: Some(gating), finish, residual: false, selected, routed }
        .launch(rows)
}

/// Each routed row's product with its expert's matrix.
pub fn experts(shape: CombineShape, rows: usize) -> (Function, [usize; 2]) {
    let CombineShape { format, width, height, experts, top_k, .. } = shape;
    let (formats, routed) = ([format; 2], Some((experts, rows * top_k, 1)));
    Gemm {
        formats,
        width,
        height,
        output: Format::F32,
        gating: None,
        finish: Finish::default(),
        residual: false,
        selected: false,
        routed,
    }
    .launch(rows)
}
