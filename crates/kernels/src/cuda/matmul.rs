//! What GEMV and GEMM stages have in common: their inputs, epilogues and routers.

use dwell_formats::Format;

use super::activation::Gating;
use super::function::{Function, Module, files};
use super::strips::{self, stored_as};
use crate::Activation;
use crate::gpu::Address;
use crate::gpu::header::shared;

/// The most products that one kernel does.
pub const MAX_PRODUCTS: usize = 8;

shared! {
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

    /// One product of a kernel.
    ProductArgs {
        /// The matrix's strips.
        weights: Address,
        /// The vector added to the product.
        bias: Address,
        /// An edge of one number a row, whose sigmoid is a factor on the product.
        logits: Address,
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
        /// The first of its blocks: past them all, if there is no such product.
        first_block: u32,
        /// In a GEMV, the waves that each of them takes.
        waves: u32,
        /// The bound of a soft cap, or zero.
        cap: f32,
    }

    /// The edges of a routing.
    RouteArgs {
        /// Read.
        logits: Address,
        /// Written.
        experts: Address,
        /// Written.
        shares: Address,
        /// Added to a function's scores for the choice. Or the edge of the experts, if they are given.
        bias: Address,
        /// A factor on each expert's share.
        factors: Address,
        /// A factor on all shares.
        scale: f32,
        /// Zero.
        padding: u32,
    }

    /// For `combine_gemv` and `sum_experts`.
    CombineArgs {
        /// The step descriptor.
        step: Address,
        /// The routed edge read, or for `sum_experts` its products.
        input: Address,
        /// The table of experts' addresses.
        table: Address,
        /// A row for each expert, added to its product.
        bias: Address,
        /// Each row's experts.
        experts: Address,
        /// Each row's shares.
        shares: Address,
        /// The edge added.
        residual: Address,
        /// The edge written.
        output: Address,
        /// For a shared expert that is summed with the others: the edge read.
        shared_input: Address,
        /// Its matrix.
        shared: Address,
        /// The edge of its share's logit, if it has one.
        shared_logits: Address,
        /// The factor on the sum.
        scale: f32,
        /// Zero.
        padding: u32,
    }
}

pub(super) static MODULE: Module = Module { needs: &[&strips::MODULE], headers: &[HEADER], files: files!["route.cuh"] };

/// How a stage reads the rows that it multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputShape {
    /// `F32` or `F16`.
    pub format: Format,
    /// The elements in a row, or in one of its heads.
    pub width: usize,
    /// The parts of a row that each meet a matrix of their own.
    pub heads: usize,
    /// Whether a norm applies first.
    pub normed: bool,
    /// Whether only the rows that get logits are read.
    pub selected: bool,
}

/// What happens to a product before it is scaled and added to a residual, in this order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    /// Whether a vector is added.
    pub biased: bool,
    /// Whether it has a soft cap.
    pub capped: bool,
    /// Whether each row has a logit, whose sigmoid is a factor on it.
    pub weighted: bool,
    /// Whether there is a residual.
    pub residual: bool,
}

/// How experts are chosen.
#[derive(Clone, Copy, Debug)]
pub struct RouteShape {
    /// The experts to choose from.
    pub experts: usize,
    /// The experts that each row uses, up to [`RouteShape::MAX_TOP_K`].
    pub top_k: usize,
    /// Whether the chosen experts' scores are made to sum to one.
    pub normalize: bool,
    /// What makes a score of each logit, unless scores are a softmax.
    pub function: Option<Activation>,
    /// Whether an edge gives the experts.
    pub given: bool,
    /// The groups that experts are in, and those that a row may use.
    pub groups: [usize; 2],
    /// Whether shares have last factors.
    pub scaled: bool,
}

impl RouteShape {
    /// A lane holds each choice.
    pub const MAX_TOP_K: usize = 32;
}

/// The one or two matrices before a feed-forward block's activation.
#[derive(Clone, Copy, Debug)]
pub struct GateShape {
    /// The format of the gate matrix.
    pub gate: Format,
    /// That of the up matrix, if there is one.
    pub up: Option<Format>,
    /// The rows of each.
    pub height: usize,
    /// Whether either has a bias.
    pub biased: bool,
    /// How their products are joined.
    pub gating: Gating,
    /// How experts are chosen, if there are any.
    pub route: Option<RouteShape>,
}

impl GateShape {
    /// Those of its matrices.
    pub fn formats(self) -> Vec<Format> {
        std::iter::once(self.gate).chain(self.up).collect()
    }
}

/// The matrices that bring experts' activations back.
#[derive(Clone, Copy, Debug)]
pub struct CombineShape {
    /// The matrices' format.
    pub format: Format,
    /// Their rows.
    pub height: usize,
    /// Their columns.
    pub width: usize,
    /// How many there are.
    pub experts: usize,
    /// How many each row uses.
    pub top_k: usize,
    /// Whether they have biases.
    pub biased: bool,
    /// The columns of a shared expert of their format that is summed with them, or 0.
    pub shared_width: usize,
}

/// Where a product of several lies in their kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// Which of the function's formats it has.
    pub format: usize,
    /// How many blocks it has, after those of the products before it.
    pub blocks: usize,
    /// In a GEMV, the waves that each of them takes.
    pub waves: usize,
}

/// The distinct formats that some matrices have on the GPU.
pub(super) struct Formats(pub(super) Vec<Format>);

impl Formats {
    pub(super) fn of(products: &[(Format, usize)]) -> Self {
        assert!(products.len() <= MAX_PRODUCTS);
        let mut formats = Vec::from_iter(products.iter().map(|&(format, _)| stored_as(format)));
        formats.sort();
        formats.dedup();
        Self(formats)
    }

    pub(super) fn index(&self, format: Format) -> usize {
        self.0.partition_point(|&other| other < stored_as(format))
    }
}

impl Function {
    pub(super) fn products(self, Formats(formats): &Formats, count: usize) -> Self {
        let names = Vec::from_iter(formats.iter().map(Format::to_string)).join(", ");
        // Three products and four then share a function, which is one less to compile.
        self.int("PRODUCTS", count.next_power_of_two()).alias("Formats", format_args!("FormatList<{names}>"))
    }

    pub(super) fn input(self, input: InputShape) -> Self {
        self.element("Input", input.format)
            .int("WIDTH", input.width)
            .flag("NORMED", input.normed)
            .flag("SELECTED", input.selected)
    }

    /// With several heads, there is one product, whose matrices follow one another.
    pub(super) fn heads(self, input: InputShape, products: &[(Format, usize)]) -> Self {
        let (format, height) = products[0];
        let apart = if input.heads > 1 { strips::matrix_bytes(format, height, input.width) } else { 0 };
        self.int("HEADS", input.heads).int("MATRIX_BYTES", apart)
    }

    pub(super) fn route(self, route: RouteShape) -> Self {
        self.int("EXPERTS", route.experts)
            .int("TOP_K", route.top_k)
            .int("GROUPS", route.groups[0])
            .int("TOP_GROUPS", route.groups[1])
            .flag("NORMALIZE", route.normalize)
            .flag("SCORED", route.function.is_some())
            .alias("Score", route.function.unwrap_or(Activation::Sigmoid))
            .flag("GIVEN", route.given)
            .flag("SCALED", route.scaled)
    }

    pub(super) fn finish(self, finish: Epilogue) -> Self {
        self.flag("BIASED", finish.biased).flag("CAPPED", finish.capped).flag("WEIGHTED", finish.weighted)
    }
}
