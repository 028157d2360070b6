//! The structs that host and device share. Each is declared here alone, and written into the CUDA source from here.

use std::fmt::Write;

use bytemuck::{Pod, Zeroable};

use super::attention::{MAX_HEAD_DIM, PACK_HEADS};
use super::resident::{COMMANDS_BUFFER, MEMORY_BUFFER, STAMPS_BUFFER};
use super::sample::{BINS, GROUP, NOT_FINITE, NOTHING_ALLOWED};
use super::strips::{SLAB_COLUMNS, STRIP_ROWS};
use crate::layout::PAGE_TOKENS;

/// A place in the device's memory. Zero stands for none.
pub type Address = u64;

/// The most products that one kernel does.
pub const MAX_PRODUCTS: usize = 3;

/// A command has room for the largest arguments.
const COMMAND_WORDS: usize = size_of::<ProjectArgs>() / 8;
const SPLIT_PAIRS: usize = PACK_HEADS * MAX_HEAD_DIM / 2;

/// Declares each struct in Rust and in CUDA. `Pod` forbids padding, so equal fields in equal order lie alike.
macro_rules! shared {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:tt,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }
        )*

        fn declare_structs(text: &mut String) -> std::fmt::Result {
            $(
                writeln!(text, "struct {} {{", stringify!($name))?;
                $(writeln!(text, "  {};", shared!(@field $field $type))?;)*
                writeln!(text, "}};\nstatic_assert(sizeof({}) == {});", stringify!($name), size_of::<$name>())?;
            )*
            Ok(())
        }
    };
    (@field $field:ident [$type:ty; $len:expr]) => { format!("{} {}[{}]", stringify!($type), stringify!($field), $len) };
    (@field $field:ident $type:ty) => { format!("{} {}", stringify!($type), stringify!($field)) };
}
pub(super) use shared;

shared! {
    /// Opens the step descriptor. A [`StepSlot`] for each row follows.
    StepHeader {
        /// The rows fed.
        rows: u32,
        /// The rows that get logits.
        outputs: u32,
        /// The runs of rows of one sequence.
        runs: u32,
    }

    /// Entry `i` of the descriptor's lists. They are interleaved, so that a short step is a short copy.
    StepSlot {
        /// Row `i`'s token.
        token: u32,
        /// Row `i`'s position.
        position: u32,
        /// Row `i`'s sequence.
        sequence: u32,
        /// The row of output `i`.
        output: u32,
        /// The first row of run `i`.
        run_start: u32,
    }

    /// Rows of a routed edge that share an expert.
    ExpertTile {
        /// The expert.
        expert: u32,
        /// Where the rows start in the sorted order.
        first: u32,
        /// How many there are; 0 for a tile that the step does not need.
        count: u32,
    }

    /// What one split of the context adds to the attention of a pack of heads.
    SplitResult {
        /// For each head, the base-2 logarithm of the sum of its weights.
        log_totals: [f32; PACK_HEADS],
        /// The weighted means, as pairs of halves in the order of the threads that hold them.
        pairs: [u32; SPLIT_PAIRS],
    }

    /// For `repack`.
    RepackArgs {
        /// Matrices in GGUF's layout, one after the other.
        source: Address,
        /// Their strips.
        destination: Address,
        /// The rows of each.
        rows: i32,
        /// The columns of each.
        columns: i32,
        /// The bytes in a row of the source.
        row_bytes: u64,
    }

    /// For `fetch_step`.
    FetchArgs {
        /// The descriptor in the host's memory.
        source: Address,
        /// The descriptor on the device.
        destination: Address,
        /// Its length in 32-bit words.
        words: u64,
    }

    /// For `embed`.
    EmbedArgs {
        /// The step descriptor.
        step: Address,
        /// The table's strips.
        table: Address,
        /// The edge written.
        output: Address,
        /// The factor on each row.
        scale: f32,
        /// Zero.
        padding: u32,
    }

    /// The rows that a stage multiplies.
    InputArgs {
        /// The step descriptor.
        step: Address,
        /// The edge read.
        edge: Address,
        /// The norm's gains.
        gains: Address,
        /// The norm's epsilon.
        epsilon: f32,
        /// Zero.
        padding: u32,
    }

    /// One product of [`ProjectArgs`].
    ProductArgs {
        /// The matrix's strips.
        weights: Address,
        /// The edge added.
        residual: Address,
        /// The edge written.
        output: Address,
        /// The factor on the product.
        scale: f32,
        /// The matrix's rows.
        height: i32,
        /// Which of the function's formats it has.
        format: u32,
        /// The first of its blocks.
        first_block: u32,
        /// The waves that each of them takes.
        waves: u32,
        /// Zero.
        padding: u32,
    }

    /// For `project_narrow`.
    ProjectArgs {
        /// The shared input.
        input: InputArgs,
        /// The products.
        products: [ProductArgs; MAX_PRODUCTS],
    }

    /// The edges of a routing.
    RouteArgs {
        /// Read.
        logits: Address,
        /// Written.
        experts: Address,
        /// Written.
        shares: Address,
    }

    /// For `gate_narrow`.
    GateArgs {
        /// The input of both products.
        input: InputArgs,
        /// The routing, if any.
        route: RouteArgs,
        /// The gate's strips or, when routed, its table of experts' addresses.
        gate: Address,
        /// The same of the up matrix.
        up: Address,
        /// When routed, the table of the matrices that the next stage reads.
        next: Address,
        /// The edge written.
        output: Address,
    }

    /// For `combine_narrow` and `sum_experts`.
    CombineArgs {
        /// The step descriptor.
        step: Address,
        /// The routed edge read, or for `sum_experts` its products.
        input: Address,
        /// The table of experts' addresses.
        table: Address,
        /// Each row's experts.
        experts: Address,
        /// Each row's shares.
        shares: Address,
        /// The edge added.
        residual: Address,
        /// The edge written.
        output: Address,
        /// The factor on the sum.
        scale: f32,
        /// Zero.
        padding: u32,
    }

    /// For `narrow_rows`.
    NarrowRowsArgs {
        /// What is read.
        input: InputArgs,
        /// The rows as halves.
        output: Address,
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
        /// Rows of halves.
        input: Address,
        /// A matrix's strips or, when routed, its table of experts' addresses.
        first: Address,
        /// The up matrix's, or `first` again.
        second: Address,
        /// When routed, the rows sorted by expert.
        order: Address,
        /// When routed, the tiles.
        tiles: Address,
        /// The edge added.
        residual: Address,
        /// The edge written.
        output: Address,
        /// The factor on the product.
        scale: f32,
        /// Zero.
        padding: u32,
    }

    /// How one row's token is chosen.
    SampleRequest {
        /// The tokens kept: 1 takes the likeliest, and 0 keeps all.
        top_k: u32,
        /// Turns a difference of logits into the base-2 logarithm of a ratio of weights.
        sharpness: f32,
        /// The share of the weight kept.
        top_p: f32,
        /// How far below the best logit min-p keeps tokens.
        reach: f32,
        /// Where the draw falls in the kept weight, in units of 2^-32 of it.
        point: u32,
        /// Divides a recent token's logit if it is positive, and multiplies it if not.
        repeat_penalty: f32,
        /// Taken from a recent token's logit for each time that it occurs.
        frequency_penalty: f32,
        /// Taken from a recent token's logit once.
        presence_penalty: f32,
        /// How many adjustments the row's extras hold.
        adjustments: u32,
        /// Whether they hold a mask.
        masked: u32,
    }

    /// What changes one token's logit.
    SampleAdjustment {
        /// The token.
        token: u32,
        /// Added first.
        bias: f32,
        /// How often it is among the recent tokens.
        count: u32,
    }

    /// A summary of a group of logits.
    SampleGroup {
        /// The largest.
        best: f32,
        /// The first token that has it.
        id: u32,
        /// The least above minus infinity.
        least: f32,
    }

    /// For `sample`. All but `step` have an entry for each output row.
    SampleArgs {
        /// The step descriptor.
        step: Address,
        /// The logits, with no gap between rows.
        logits: Address,
        /// The [`SampleRequest`]s.
        requests: Address,
        /// The extras, in the host's memory.
        extras: Address,
        /// Scratch memory.
        scratch: Address,
        /// Words that are zero between stages.
        counters: Address,
        /// Written: words for [`decode`](super::sample::decode).
        choices: Address,
    }

    /// The whole descriptor of a step of one row.
    LoneStep {
        /// Its counts.
        header: StepHeader,
        /// The row.
        slot: StepSlot,
        /// How to choose its token.
        request: SampleRequest,
    }

    /// The arguments of a slot of the megakernel's ring.
    DecodeRequest {
        /// The step.
        step: LoneStep,
        /// The first command to run.
        first: u32,
        /// The command after the last.
        end: u32,
        /// Whether to record when each command's turn comes.
        timed: u32,
    }

    /// One stage in the megakernel.
    Command {
        /// The index of its function.
        function: u32,
        /// Whether it signals the barrier afterwards, so that the next command waits there.
        signals: u32,
        /// Zero.
        padding: u64,
        /// The function's arguments.
        args: [u64; COMMAND_WORDS],
    }

    /// For the kernels of attention.
    AttendArgs {
        /// The step descriptor.
        step: Address,
        /// The edge of queries.
        query: Address,
        /// The edge of keys.
        key: Address,
        /// The edge of values.
        value: Address,
        /// The gains of the queries' norm.
        query_gains: Address,
        /// The gains of the keys' norm.
        key_gains: Address,
        /// The rotation's frequencies.
        frequencies: Address,
        /// The layer's pages.
        cache: Address,
        /// The page tables, one after the other.
        pages: Address,
        /// Splits' results, or prepared queries.
        scratch: Address,
        /// A word for each block, zero between stages.
        counters: Address,
        /// The edge written.
        output: Address,
        /// The length of a page table.
        pages_per_sequence: u32,
        /// The factor on scores.
        scale: f32,
        /// The epsilon of the queries' norm.
        query_epsilon: f32,
        /// The epsilon of the keys' norm.
        key_epsilon: f32,
    }
}

/// The CUDA text of the scalar types, the shared constants and the structs.
pub(super) fn declarations() -> String {
    let mut text = format!(
        "using u8 = unsigned char;\nusing u16 = unsigned short;\nusing u32 = unsigned;\nusing i32 = int;\n\
         using u64 = unsigned long long;\nusing f32 = float;\nusing Address = u64;\n\
         [[maybe_unused]] constexpr int PAGE_TOKENS = {PAGE_TOKENS}, PACK_HEADS = {PACK_HEADS};\n\
         [[maybe_unused]] constexpr int SAMPLE_GROUP = {GROUP}, SAMPLE_BINS = {BINS};\n\
         [[maybe_unused]] constexpr u32 SAMPLE_NOTHING_ALLOWED = {NOTHING_ALLOWED}u, SAMPLE_NOT_FINITE = {NOT_FINITE}u;\n\
         [[maybe_unused]] constexpr u32 MEMORY_BUFFER = {MEMORY_BUFFER}, COMMANDS_BUFFER = {COMMANDS_BUFFER}, \
         STAMPS_BUFFER = {STAMPS_BUFFER};\n\
         [[maybe_unused]] constexpr int STRIP_ROWS = {STRIP_ROWS}, SLAB_COLUMNS = {SLAB_COLUMNS};\n"
    );
    declare_structs(&mut text).expect("a string takes any text");
    text
}
