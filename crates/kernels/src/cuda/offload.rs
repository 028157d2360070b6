//! The kernels around experts that live in the host's memory (see `cu/offload.cuh` and `cu/fetch.cuh`).

use dwell_formats::Format;

use super::function::{Function, Module, WARPS, files};
use super::matmul::{self, InputShape, RouteArgs, RouteShape};
use super::strips::{self, SLAB_COLUMNS, STRIP_ROWS};
use crate::gpu::header::shared;
use crate::gpu::{self, Address};

/// The IO queue's service that takes a layer and a number of rows, and replies with a summary.
pub const ASK_SERVICE: u32 = 0;
/// The service that replies when the CPU's sums are written.
pub const AWAIT_SERVICE: u32 = 1;

/// The room in shared memory for one row of a segment, and for all its rows with their skew.
const ROW_BYTES: usize = 1280;
const SEGMENT_BYTES: usize = STRIP_ROWS * ROW_BYTES + 128;
/// Segments start at a multiple of every format's block.
const SEGMENT_STEP: usize = 256;

shared! {
    const ASK_SERVICE: u32, AWAIT_SERVICE: u32;

    /// For `post_rows`.
    PostArgs {
        /// The step descriptor.
        step: Address,
        /// The edge that the experts read.
        edge: Address,
        /// Written: its rows, as floats.
        inputs: Address,
        /// The routing, which is written to the host's memory.
        route: RouteArgs,
    }

    /// How a layer reaches the host, and all that `await_cpu` takes.
    HostLink {
        /// An `mk::Io`.
        io: [u64; 4],
        /// The step descriptor.
        step: Address,
        /// The manifest that the host writes.
        offered: Address,
        /// Its copy on the card.
        manifest: Address,
        /// The layer's number among those with experts.
        layer: u32,
        /// Zero.
        padding: u32,
    }

    /// For `ask_for_experts` and `map_experts`.
    PlaceArgs {
        /// The way to the host.
        link: HostLink,
        /// The address tables of the gate, up and down matrices.
        tables: [Address; 3],
        /// A matrix of zeros, in any format.
        zeros: Address,
        /// Where each matrix starts in a slot.
        starts: [u32; 3],
        /// The length of a table.
        experts: u32,
    }

    /// One of an expert's matrices, on its way from the host.
    FetchedMatrix {
        /// Where it starts in the expert's bytes: a multiple of 16, with as much room after it.
        source: u32,
        /// Where it starts in a slot.
        slot: u32,
        /// Its rows.
        rows: u32,
        /// Its columns.
        columns: u32,
        /// The bytes of a row.
        row_bytes: u32,
        /// The columns that a task takes.
        segment_columns: u32,
        /// Their bytes in a row.
        segment_bytes: u32,
        /// Its strips times its segments.
        tasks: u32,
        /// Which of the function's formats it has.
        format: u32,
        /// The bytes before a row's blocks. Each segment has as many before its own.
        header_bytes: u32,
    }

    /// For `fetch_experts`.
    FetchExpertsArgs {
        /// The manifest, whose moves are made.
        manifest: Address,
        /// The gate, up and down matrices.
        matrices: [FetchedMatrix; 3],
        /// The tasks of all three.
        tasks: u32,
        /// The blocks that take part.
        blocks: u32,
    }

    /// For `cache_experts`.
    CacheArgs {
        /// The manifest.
        manifest: Address,
        /// The size of an expert's strips.
        bytes: u64,
    }

    /// For `add_cpu_sums`.
    AddArgs {
        /// The step descriptor.
        step: Address,
        /// The manifest, which says whether there are sums.
        manifest: Address,
        /// The sums, in the host's memory.
        sums: Address,
        /// The edge added to.
        output: Address,
        /// The factor on the sums.
        scale: f32,
        /// The width of a row.
        width: i32,
    }
}

pub(super) static FETCH: Module = Module {
    needs: &[&matmul::MODULE, &strips::MODULE],
    headers: &[gpu::offload::HEADER, HEADER],
    files: files!["fetch.cuh"],
};
static HOST_CALLS: Module = Module { needs: &[&FETCH], headers: &[], files: files!["offload.cuh"] };

fn calling_host<Args>(name: &'static str) -> Function {
    HOST_CALLS.function::<Args>(name, WARPS).with_io()
}

impl FetchedMatrix {
    /// A matrix of `format`, which is among `formats`, cut into segments as even as fit in shared memory.
    pub fn new(format: Format, formats: &[Format], [rows, columns]: [usize; 2], [source, slot]: [usize; 2]) -> Self {
        let bytes = |columns: usize| columns / format.block_len() * format.block_bytes();
        let most =
            ((ROW_BYTES - 16 - format.header_bytes()) / bytes(SEGMENT_STEP) * SEGMENT_STEP).min(WARPS * SLAB_COLUMNS);
        let segment_columns = columns.div_ceil(columns.div_ceil(most)).next_multiple_of(SEGMENT_STEP);
        Self {
            source: source as u32,
            slot: slot as u32,
            rows: rows as u32,
            columns: columns as u32,
            row_bytes: (format.header_bytes() + bytes(columns)) as u32,
            segment_columns: segment_columns as u32,
            segment_bytes: bytes(segment_columns) as u32,
            tasks: (rows.div_ceil(STRIP_ROWS) * columns.div_ceil(segment_columns)) as u32,
            format: formats.iter().take_while(|&&other| other != format).count() as u32,
            header_bytes: format.header_bytes() as u32,
        }
    }
}

/// Routes rows, and gives them to the host.
pub fn post_rows(input: InputShape, route: RouteShape) -> Function {
    calling_host::<PostArgs>("post_rows").element("Input", input.format).int("WIDTH", input.width).route(route)
}

/// Asks the host where the layer's experts are to be. It takes one block.
pub fn ask_for_experts() -> Function {
    calling_host::<PlaceArgs>("ask_for_experts").shared(4)
}

/// Follows a manifest that the host has written unasked. It takes one block.
pub fn map_experts() -> Function {
    calling_host::<PlaceArgs>("map_experts")
}

/// Fetches up to `experts` experts, whose matrices have these formats.
pub fn fetch_experts(formats: &[Format], experts: usize) -> Function {
    let names: Vec<_> = formats.iter().map(Format::to_string).collect();
    FETCH
        .function::<FetchExpertsArgs>("fetch_experts", WARPS)
        .alias("Formats", format_args!("FormatList<{}>", names.join(", ")))
        .int("EXPERTS", experts)
        .int("SEGMENT_BYTES", SEGMENT_BYTES)
        .int("ROW_BYTES", ROW_BYTES)
        .shared((2 * SEGMENT_BYTES + 16 * experts).next_multiple_of(128))
}

/// Copies up to `experts` experts into the cache.
pub fn cache_experts(experts: usize) -> (Function, [usize; 2]) {
    (FETCH.function::<CacheArgs>("cache_experts", WARPS), [8, experts])
}

/// Waits for the CPU's share. It takes one block.
pub fn await_cpu() -> Function {
    calling_host::<HostLink>("await_cpu")
}

/// Adds the CPU's share to the layer's result.
pub fn add_cpu_sums() -> Function {
    calling_host::<AddArgs>("add_cpu_sums")
}
