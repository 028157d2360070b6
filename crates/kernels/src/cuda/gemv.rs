//! GEMV stages, of up to eight rows: how strips and slabs are assigned to blocks and warps (see `cu/gemv.cuh`).

use dwell_formats::Format;

use super::function::{Function, Module, Start, WARPS, files};
use super::matmul::{
    self, CombineArgs, CombineShape, Epilogue, Formats, GateShape, InputArgs, InputShape, MAX_PRODUCTS, ProductArgs,
    RouteArgs, RouteShape, Share,
};
use super::strips::{SLAB_COLUMNS, STRIP_ROWS, slab_registers, stored_as};
use crate::gpu::header::shared;
use crate::gpu::{Address, Target};

/// The most rows that these kernels read past the end of a matrix: a wave of four teams with four strips each.
pub const OVERREAD_ROWS: usize = 16 * STRIP_ROWS;

shared! {
    /// For `project_gemv`.
    ProjectArgs {
        /// The input of each product.
        inputs: [InputArgs; MAX_PRODUCTS],
        /// The products.
        products: [ProductArgs; MAX_PRODUCTS],
    }

    /// For `gate_gemv`.
    GateArgs {
        /// The input of both products.
        input: InputArgs,
        /// The routing, if any.
        route: RouteArgs,
        /// The gate's strips or, when routed, its table of experts' addresses.
        gate: Address,
        /// The same of the up matrix, or of the gate again if there is none.
        up: Address,
        /// Added to the two products. When routed, they have a row for each expert.
        biases: [Address; 2],
        /// When routed, the table of the matrices that the next stage reads.
        next: Address,
        /// The edge written.
        output: Address,
    }
}

pub(super) static MODULE: Module =
    Module { needs: &[&matmul::MODULE], headers: &[HEADER], files: files!["gemv.cuh", "gemv_stages.cuh"] };

/// What a stream has to get through.
struct Work<'a> {
    /// For each set of blocks, its groups and the rows of each group's matrix.
    parts: &'a [(usize, usize)],
    slabs: usize,
    planes: usize,
    columns: usize,
    /// Of one slab of every plane.
    registers: usize,
    /// Shared memory that the job needs besides.
    job_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Tiling {
    team: usize,
    chunk: usize,
    strips: usize,
}

impl Tiling {
    /// As many slabs in flight as the registers hold, spread so that the busiest block has the least to do.
    fn choose(work: &Work<'_>, target: Target) -> Self {
        let (registers, most_chunk) = if work.columns == 1 { (64, 4) } else { (90, 2) };
        // Each further column has two totals for each plane of a strip.
        let totals = 2 * (work.columns - 1) * work.planes;
        let in_flight = ((registers - totals) / work.registers).max(1);
        let team = work.slabs.next_power_of_two().clamp(4, WARPS);
        let per_warp = work.slabs.div_ceil(team);
        let fits = |tiling: &Self| {
            tiling.wave() * work.columns * STRIP_ROWS <= WARPS * 32 && tiling.shared_bytes(work) <= target.shared_memory
        };
        let least = Self { team, chunk: 1, strips: 1 };
        let longest = (1..=in_flight.min(most_chunk)).rfind(|&chunk| fits(&Self { chunk, ..least })).unwrap_or(1);
        let chunk = per_warp.div_ceil(per_warp.div_ceil(longest));
        (1..=(registers / (chunk * work.registers + totals)).min(4))
            .map(|strips| Self { team, chunk, strips })
            .filter(fits)
            // The end of a wave costs about as much as half a strip.
            .min_by_key(|tiling| tiling.waves_a_block(work, target) * (2 * tiling.strips + 1))
            .unwrap_or(least)
    }

    fn wave(self) -> usize {
        WARPS / self.team * self.strips
    }

    fn waves(self, (groups, height): (usize, usize)) -> usize {
        groups * height.div_ceil(STRIP_ROWS * self.wave())
    }

    /// The fewest with which every block has a multiprocessor to itself.
    fn waves_a_block(self, work: &Work<'_>, target: Target) -> usize {
        let total: usize = work.parts.iter().map(|&part| self.waves(part)).sum();
        let blocks = |share: usize| work.parts.iter().map(|&part| self.waves(part).div_ceil(share)).sum::<usize>();
        (total.div_ceil(target.processors)..total).find(|&share| blocks(share) <= target.processors).unwrap_or(total)
    }

    fn shared_bytes(self, work: &Work<'_>) -> usize {
        let staged = work.columns * (2 * SLAB_COLUMNS + 32 + 4);
        let partial = 2 * 4 * work.columns * (self.strips * work.planes * STRIP_ROWS + 1);
        WARPS * (self.chunk * staged + partial) + work.job_bytes
    }

    fn function<Args>(self, name: &'static str, rows: usize, work: &Work<'_>, target: Target) -> Function {
        MODULE
            .function::<Args>(name, WARPS)
            .int("ROWS", rows)
            .int("BLOCKS", target.processors)
            .int("TEAM", self.team)
            .int("CHUNK", self.chunk)
            .int("STRIPS", self.strips)
            .shared(self.shared_bytes(work))
    }
}

fn routing_bytes(planes: usize, experts: usize, choices: usize) -> usize {
    (8 * planes * experts + 4 * choices).next_multiple_of(16)
}

/// Up to [`MAX_PRODUCTS`] products of inputs of one shape, given as their formats and heights, for 1 or [`GEMV_ROWS`](crate::gpu::GEMV_ROWS) rows.
/// `finish` has what any of them needs.
pub fn project(
    input: InputShape,
    products: &[(Format, usize)],
    finish: Epilogue,
    rows: usize,
    target: Target,
) -> (Function, Vec<Share>) {
    let formats = Formats::of(products);
    let parts: Vec<_> = products.iter().map(|&(_, height)| (input.heads, height)).collect();
    let work = Work {
        parts: &parts,
        slabs: input.width.div_ceil(SLAB_COLUMNS),
        planes: 1,
        columns: rows,
        registers: formats.0.iter().map(|&format| slab_registers(format)).max().unwrap_or(1),
        job_bytes: 0,
    };
    let tiling = Tiling::choose(&work, target);
    let waves = tiling.waves_a_block(&work, target);
    let shares = products.iter().map(|&(format, height)| Share {
        format: formats.index(format),
        blocks: tiling.waves((input.heads, height)).div_ceil(waves),
        waves,
    });
    let function = tiling
        .function::<ProjectArgs>("project_gemv", rows, &work, target)
        .input(input)
        .heads(input, products)
        .finish(finish)
        .products(&formats, products.len())
        .start(Start::Early);
    (function, shares.collect())
}

/// Stands for the routing of a dense gate.
const UNROUTED: RouteShape =
    RouteShape { experts: 1, top_k: 1, groups: [1, 1], normalize: false, function: None, given: false, scaled: false };

fn with_gate_work<T>(input: InputShape, shape: GateShape, rows: usize, with: impl FnOnce(&Work<'_>) -> T) -> T {
    let route = shape.route.unwrap_or(UNROUTED);
    let (groups, columns) = if shape.route.is_some() { (rows * route.top_k, 1) } else { (1, rows) };
    with(&Work {
        parts: &[(groups, shape.height)],
        slabs: input.width.div_ceil(SLAB_COLUMNS),
        planes: shape.formats().len(),
        columns,
        registers: shape.formats().into_iter().map(slab_registers).sum(),
        job_bytes: routing_bytes(3, route.experts, rows * route.top_k),
    })
}

/// A gated activation for 1 or [`GEMV_ROWS`](crate::gpu::GEMV_ROWS) rows. It takes a block for each multiprocessor.
pub fn gate(input: InputShape, shape: GateShape, rows: usize, target: Target) -> (Function, [usize; 2]) {
    let tiled = |work: &Work<'_>| Tiling::choose(work, target).function::<GateArgs>("gate_gemv", rows, work, target);
    let planes = Vec::from_iter(shape.formats().into_iter().map(|format| stored_as(format).to_string())).join(", ");
    let function = with_gate_work(input, shape, rows, tiled)
        .input(input)
        .route(shape.route.unwrap_or(UNROUTED))
        .flag("ROUTED", shape.route.is_some())
        .alias("Weights", format_args!("Planes<{planes}>"))
        .int("HEIGHT", shape.height)
        .flag("BIASED", shape.biased)
        .alias("Gating", shape.gating)
        .start(Start::Early);
    (function, [target.processors, 1])
}

/// Divides the multiprocessors between two gates that run side by side, so that the busiest has the least to read. One
/// division serves from 2 to 8 rows, and is made for 2: a dense gate takes as long for those as for 8.
pub fn divide(gates: [(InputShape, GateShape); 2], rows: usize, target: Target) -> [Target; 2] {
    let rows = rows.min(2);
    let load = |(input, shape): (InputShape, GateShape), target| {
        with_gate_work(input, shape, rows, |work| {
            let tiling = Tiling::choose(work, target);
            tiling.waves_a_block(work, target) * tiling.wave() * work.slabs * work.registers
        })
    };
    let ways = (1..target.processors).map(|second| [target.processors - second, second]);
    ways.map(|way| way.map(|processors| Target { processors, ..target }))
        .min_by_key(|&[first, second]| load(gates[0], first).max(load(gates[1], second)))
        .unwrap_or([target; 2])
}

/// The experts' weighted sum for 1 or [`GEMV_ROWS`](crate::gpu::GEMV_ROWS) rows. It takes a block for each multiprocessor.
pub fn combine(shape: CombineShape, rows: usize, target: Target) -> Function {
    let work = Work {
        parts: &[(rows, shape.height)],
        slabs: shape.top_k * shape.width.div_ceil(SLAB_COLUMNS) + shape.shared_width.div_ceil(SLAB_COLUMNS),
        planes: 1,
        columns: 1,
        registers: slab_registers(shape.format),
        job_bytes: routing_bytes(1, shape.experts, rows * shape.top_k),
    };
    Tiling::choose(&work, target)
        .function::<CombineArgs>("combine_gemv", rows, &work, target)
        .alias("Format", stored_as(shape.format))
        .int("WIDTH", shape.width)
        .int("SHARED_WIDTH", shape.shared_width)
        .int("HEIGHT", shape.height)
        .int("EXPERTS", shape.experts)
        .int("TOP_K", shape.top_k)
        .flag("BIASED", shape.biased)
        .start(Start::Early)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Activation;
    use crate::cuda::Gating;
    use crate::gpu::GEMV_ROWS;

    const INPUT: InputShape = InputShape { format: Format::F32, width: 2048, heads: 1, normed: true, selected: false };

    fn dense(format: Format, height: usize) -> GateShape {
        let gating = Gating::Plain(Activation::Silu);
        GateShape { gate: format, up: Some(format), height, biased: false, gating, route: None }
    }

    #[test]
    fn a_shared_expert_like_the_routed_ones_gets_as_many_multiprocessors_as_each_of_those() {
        let shared = dense(Format::Q4K, 512);
        let routed = GateShape { route: Some(RouteShape { experts: 64, top_k: 3, ..UNROUTED }), ..shared };
        let targets = divide(
            [(INPUT, routed), (INPUT, shared)],
            1,
            Target { processors: 64, shared_memory: 97 << 10, generation: 80 },
        );
        assert_eq!(targets.map(|target| target.processors), [48, 16]);
    }

    #[test]
    fn products_share_the_multiprocessors_in_one_wave_where_registers_allow() {
        let products = [(Format::Q4K, 4096), (Format::Q4K, 512), (Format::Q6K, 512)];
        let (_, shares) = project(
            INPUT,
            &products,
            Epilogue::default(),
            1,
            Target { processors: 132, shared_memory: 227 << 10, generation: 80 },
        );
        // 320 strips over 132 blocks is three strips a block.
        let expected = [(0, 86), (0, 11), (1, 11)].map(|(format, blocks)| Share { format, blocks, waves: 1 });
        assert_eq!(shares, expected);
    }

    #[test]
    fn a_small_card_gets_no_more_blocks_or_shared_memory_than_it_has() {
        let target = Target { processors: 28, shared_memory: 97 << 10, generation: 80 };
        for format in Format::WEIGHTS {
            for (width, rows) in [(256, 1), (256, GEMV_ROWS), (2048, GEMV_ROWS), (28_672, 1), (28_672, GEMV_ROWS)] {
                let products = [(format, 8192), (format, 1024), (format, 1024)];
                let (function, shares) =
                    project(InputShape { width, ..INPUT }, &products, Epilogue::default(), rows, target);
                let shape = dense(format, 14_336);
                let (gated, _) = gate(InputShape { width, ..INPUT }, shape, rows, target);
                let shape = CombineShape {
                    format,
                    height: 4096,
                    width,
                    experts: 1024,
                    top_k: 32,
                    biased: false,
                    shared_width: width,
                };
                for function in [function, gated, combine(shape, rows, target)] {
                    assert!(function.shared_bytes() <= target.shared_memory, "{function:?}");
                }
                assert!(shares.iter().map(|share| share.blocks).sum::<usize>() <= target.processors);
            }
        }
    }
}
