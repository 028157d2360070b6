//! The kernels around experts that live in the host's memory (see `cu/offload.cuh` and `cu/fetch.cuh`).

use std::fmt::Write;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use dwell_formats::Format;

use super::args::{Address, RouteArgs, shared};
use super::function::cuda_file;
use super::resident::WARPS;
use super::strips::{SLAB_COLUMNS, STRIP_ROWS};
use super::{Function, InputShape, RouteShape};

/// The IO queue's service that takes a layer and a number of rows, and replies with a [`summary`].
pub const ASK_SERVICE: u32 = 0;
/// The service that replies when the CPU's sums are written.
pub const AWAIT_SERVICE: u32 = 1;

const SUMMARY_MOVE: u32 = 2 * RouteShape::MAX_EXPERTS as u32;
const SUMMARY_CPU: u32 = SUMMARY_MOVE * SUMMARY_MOVE;

/// The room in shared memory for one row of a segment, and for all its rows with their skew.
const ROW_BYTES: usize = 1280;
const SEGMENT_BYTES: usize = STRIP_ROWS * ROW_BYTES + 128;
/// Segments start at a multiple of every format's block.
const SEGMENT_STEP: usize = 256;

shared! {
    /// Opens a list of [`ExpertPlace`]s.
    Manifest {
        /// See [`summary`].
        summary: u32,
        /// The `errno` of a request that failed, or zero.
        failure: u32,
        /// Zero.
        padding: u64,
    }

    /// Where one of a layer's experts is during a step.
    ExpertPlace {
        /// Its strips, or zero if the CPU computes it.
        slot: Address,
        /// If it has yet to be fetched, its bytes in the host's memory.
        source: Address,
        /// The slot to copy it to afterwards, if any.
        keep: Address,
        /// Its number.
        expert: u64,
    }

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
        /// The [`Manifest`] that the host writes.
        offered: Address,
        /// Its copy on the card.
        manifest: Address,
        /// The layer's number among those with experts.
        layer: u32,
        /// Zero.
        padding: u32,
    }

    /// For `ask_for_experts` and `point_at_experts`.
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
        /// Zero.
        padding: u32,
    }

    /// For `fetch_experts`.
    FetchExpertsArgs {
        /// The [`Manifest`], whose moves are made.
        manifest: Address,
        /// The gate, up and down matrices.
        matrices: [FetchedMatrix; 3],
        /// The tasks of all three.
        tasks: u32,
        /// The blocks that take part.
        blocks: u32,
    }

    /// For `keep_experts`.
    KeepArgs {
        /// The [`Manifest`].
        manifest: Address,
        /// The size of an expert's strips.
        bytes: u64,
    }

    /// For `add_cpu_sums`.
    AddArgs {
        /// The step descriptor.
        step: Address,
        /// The [`Manifest`], which says whether there are sums.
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

static DECLARATIONS: LazyLock<String> = LazyLock::new(|| {
    let mut text = format!(
        "[[maybe_unused]] constexpr u32 ASK_SERVICE = {ASK_SERVICE}, AWAIT_SERVICE = {AWAIT_SERVICE}, \
         SUMMARY_MOVE = {SUMMARY_MOVE}, SUMMARY_CPU = {SUMMARY_CPU};\n"
    );
    declare_structs(&mut text).expect("a string takes any text");
    text
});

/// A manifest in one word: its places, how many of the first are to be fetched, and whether the CPU has a share.
pub fn summary(places: usize, moves: usize, on_cpu: bool) -> u32 {
    places as u32 + moves as u32 * SUMMARY_MOVE + u32::from(on_cpu) * SUMMARY_CPU
}

impl FetchedMatrix {
    /// A matrix of `format`, which is among `formats`, cut into segments as even as fit in shared memory.
    pub fn new(format: Format, formats: &[Format], [rows, columns]: [usize; 2], [source, slot]: [usize; 2]) -> Self {
        let bytes = |columns: usize| columns / format.block_len() * format.block_bytes();
        let most = ((ROW_BYTES - 16) / bytes(SEGMENT_STEP) * SEGMENT_STEP).min(WARPS * SLAB_COLUMNS);
        let segment_columns = columns.div_ceil(columns.div_ceil(most)).next_multiple_of(SEGMENT_STEP);
        Self {
            source: source as u32,
            slot: slot as u32,
            rows: rows as u32,
            columns: columns as u32,
            row_bytes: bytes(columns) as u32,
            segment_columns: segment_columns as u32,
            segment_bytes: bytes(segment_columns) as u32,
            tasks: (rows.div_ceil(STRIP_ROWS) * columns.div_ceil(segment_columns)) as u32,
            format: formats.iter().take_while(|&&other| other != format).count() as u32,
            padding: 0,
        }
    }
}

fn moving<Args>(name: &'static str) -> Function {
    Function::new::<Args>(name, WARPS).with_file(&DECLARATIONS).with_file(cuda_file!("fetch.cuh"))
}

fn talking<Args>(name: &'static str) -> Function {
    moving::<Args>(name).with_file(cuda_file!("offload.cuh")).with_io()
}

/// Routes rows, and gives them to the host.
pub fn post_rows(input: InputShape, route: RouteShape) -> Function {
    talking::<PostArgs>("post_rows").element("Input", input.format).int("WIDTH", input.width).route(route)
}

/// Asks the host where the layer's experts are to be. It takes one block.
pub fn ask_for_experts() -> Function {
    talking::<PlaceArgs>("ask_for_experts").shared(4)
}

/// Follows a manifest that the host has written unasked. It takes one block.
pub fn point_at_experts() -> Function {
    talking::<PlaceArgs>("point_at_experts")
}

/// Fetches up to `experts` experts, whose matrices have these formats.
pub fn fetch_experts(formats: &[Format], experts: usize) -> Function {
    let names: Vec<_> = formats.iter().map(Format::to_string).collect();
    moving::<FetchExpertsArgs>("fetch_experts")
        .alias("Formats", format_args!("FormatList<{}>", names.join(", ")))
        .int("EXPERTS", experts)
        .int("SEGMENT_BYTES", SEGMENT_BYTES)
        .int("ROW_BYTES", ROW_BYTES)
        .shared((2 * SEGMENT_BYTES + 16 * experts).next_multiple_of(128))
}

/// Copies up to `experts` experts into the cache.
pub fn keep_experts(experts: usize) -> (Function, [usize; 2]) {
    (moving::<KeepArgs>("keep_experts"), [8, experts])
}

/// Waits for the CPU's share. It takes one block.
pub fn await_cpu() -> Function {
    talking::<HostLink>("await_cpu")
}

/// Adds the CPU's share to the layer's result.
pub fn add_cpu_sums() -> Function {
    talking::<AddArgs>("add_cpu_sums")
}
