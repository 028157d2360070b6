//! Each op's arguments, shapes, state, fusion pattern and memory accesses, in a file of its own. This one lists them.

mod access;
mod arguments;
mod attention;
mod bidirectional;
mod compress;
mod convolution;
mod delta;
mod embedding;
mod experts;
mod hidden;
mod indexer;
mod matmul;
mod ngrams;
mod pattern;
mod pool;
mod rope;
mod rowwise;
mod shape;

pub(crate) use self::access::Accesses;
pub use self::access::Input;
pub(crate) use self::arguments::Arguments;
pub use self::attention::{Attend, CompressedKv, NewKv, Relative, Sinks, Sparse};
pub use self::bidirectional::Bidirectional;
pub use self::delta::DeltaNet;
pub use self::embedding::Embed;
pub use self::experts::{Combine, Gate, Gating, Route, SharedDown};
pub use self::hidden::{Hidden, HiddenCopy};
pub use self::indexer::Index;
pub use self::matmul::{Product, Project};
pub use self::ngrams::Ngrams;
use self::pattern::Match;
pub use self::pool::Pool;
pub use self::rowwise::{RowOp, Rowwise};
use self::shape::Check;
pub(crate) use self::shape::Shape;
use crate::limits::MAX_ITERATIONS;
use crate::load::statement::Statement;
use crate::{
    Activation, Attention, Circuit, DeltaRule, EdgeIdx, Error, Format, Lookup, Node, NodeIdx, Op, Result, Swiglu,
};

/// A statement's op, and the names of the edges that it reads.
pub(crate) fn read<'a>(mut args: Arguments<'a, '_>, statement: &Statement<'a>) -> Result<(Op, Vec<&'a str>)> {
    let names: &[_] = match statement.op {
        "attention" => &Attention::OPTIONAL_EDGES,
        "convolve" => &["dynamic"],
        "index" => &["weights"],
        "route" => &["experts"],
        _ => &[],
    };
    let named_edges = std::array::from_fn(|index| args.option(names.get(index)?));
    let (op, edges) = read_op(&mut args, statement, named_edges.map(|edge| edge.is_some()))?;
    match args.named.first() {
        Some((name, _)) => Err(Error::Definition(format!("{} takes no argument {name}", statement.op))),
        None => {
            Ok((op, statement.arguments[..edges].iter().copied().chain(named_edges.into_iter().flatten()).collect()))
        }
    }
}

/// The op, and how many of its arguments, from the first, are edges.
fn read_op<'a>(args: &mut Arguments<'a, '_>, statement: &Statement<'a>, named_edges: [bool; 5]) -> Result<(Op, usize)> {
    Ok(match (statement.op, &statement.arguments[..]) {
        ("embed", &[table]) => (Op::Embed(args.weight(table)?), 0),
        ("ngrams", &[table]) => (Op::Ngrams(ngrams::read(args, table)?), 0),
        ("rms_norm", &[_, gains, epsilon]) => (Op::RmsNorm(args.norm(gains, epsilon)?), 1),
        ("layer_norm", &[_, gains, epsilon]) => (Op::LayerNorm(args.norm(gains, epsilon)?), 1),
        ("add_position", &[_, table, first]) => {
            (Op::AddEmbedding(args.weight(table)?, Lookup::Position { first: args.count(first)? }), 1)
        }
        ("add_token_type", &[_, table]) => (Op::AddEmbedding(args.weight(table)?, Lookup::TokenType), 1),
        ("matmul", &[_, matrix]) => (Op::MatMul(args.weight(matrix)?), 1),
        ("head_matmul", &[_, matrices]) => (Op::HeadMatMul(args.weight(matrices)?), 1),
        ("rope", [_]) => (Op::Rope(rope::read(args)?), 1),
        ("attention", &[ref edges @ .., scale]) if (1..=3).contains(&edges.len()) => {
            (Op::Attention(attention::read(args, edges.len(), scale, named_edges)?), edges.len())
        }
        ("bidirectional_attention", &[_, _, _, head_dim, scale]) => {
            (Op::BidirectionalAttention { head_dim: args.size(head_dim)?, scale: args.number(scale)? }, 3)
        }
        ("index", &[_, _, head_dim, group, top]) => {
            (Op::Index(indexer::read(args, [head_dim, group, top], named_edges[0])?), 2)
        }
        ("index", &[_, _, gains, epsilon, group, top]) => {
            (Op::Index(indexer::read_with_mean(args, [gains, epsilon, group, top], named_edges[0])?), 2)
        }
        ("compress", &[_, _, bias, spans]) => (Op::Compress(compress::read(args, bias, spans)?), 2),
        ("convolve", &[_, taps, dilation]) => (Op::Convolve(convolution::read(args, taps, dilation)?), 1),
        ("delta", &[_, _, _, bias, decay, heads, key_dim, value_dim, tiled]) => {
            let tiled = args.flag(tiled)?;
            (Op::Delta(DeltaRule { tiled, ..delta::read(args, [bias, decay, heads, key_dim, value_dim])? }), 3)
        }
        ("kda", &[_, _, _, bias, decay, heads, head_dim, bound]) => {
            let rule = delta::read(args, [bias, decay, heads, head_dim, head_dim])?;
            (Op::Delta(DeltaRule { per_channel: true, bound: args.number(bound)?, ..rule }), 3)
        }
        ("mamba2", &[_, _, bias, decay, skip, groups, state_size, head_dim]) => {
            let skip = Some(args.weight(skip)?);
            (Op::Delta(DeltaRule { skip, ..delta::read(args, [bias, decay, groups, state_size, head_dim])? }), 2)
        }
        ("store_hidden", [_]) => (Op::StoreHidden(hidden::read(args, statement.outputs[0].dim, true)?), 1),
        ("load_hidden", &[width, back]) => {
            (Op::LoadHidden(hidden::read(args, width, false)?, args.count(back)? as u32), 0)
        }
        ("concat", [_, _]) => (Op::Concat, 2),
        ("add", [_, _]) => (Op::Add, 2),
        ("mul", [_, _]) => (Op::Mul, 2),
        ("scale", &[_, factor]) => (Op::Scale(args.number(factor)?), 1),
        ("bias", &[_, vector]) => (Op::Bias(args.weight(vector)?), 1),
        ("gain", &[_, vector]) => (Op::Gain(args.weight(vector)?), 1),
        ("silu", [_]) => (Op::Activate(Activation::Silu), 1),
        ("gelu", [_]) => (Op::Activate(Activation::Gelu), 1),
        ("gelu_erf", [_]) => (Op::Activate(Activation::GeluErf), 1),
        ("sigmoid", [_]) => (Op::Activate(Activation::Sigmoid), 1),
        ("squared_relu", [_]) => (Op::Activate(Activation::SquaredRelu), 1),
        ("signed_root", [_]) => (Op::Activate(Activation::SignedRoot), 1),
        ("sqrt_softplus", [_]) => (Op::Activate(Activation::SqrtSoftplus), 1),
        ("soft_cap", &[_, cap]) => (Op::Activate(Activation::SoftCap(args.number(cap)?)), 1),
        ("clamped_swiglu", &[_, _, alpha, limit]) => {
            let offset = args.option("offset").map_or(Ok(1.0), |offset| args.number(offset))?;
            (Op::Swiglu(Swiglu::Clamped { alpha: args.number(alpha)?, limit: args.number(limit)?, offset }), 2)
        }
        ("capped_swiglu", &[_, _, gate, up]) => {
            (Op::Swiglu(Swiglu::Capped { gate: args.number(gate)?, up: args.number(up)? }), 2)
        }
        ("l2_clip", &[_, run, limit]) => (Op::L2Clip { run: args.size(run)?, limit: args.number(limit)? }, 1),
        ("log_scale", &[_, floor, alpha]) => {
            (Op::LogScale { floor: args.size(floor)? as f32, alpha: args.number(alpha)? }, 1)
        }
        ("attention_pool", &[_, query]) => (Op::AttentionPool(args.weight(query)?), 1),
        ("mix", &[_, _, run]) => (Op::Mix { run: args.size(run)? }, 2),
        ("sinkhorn", &[_, size, iterations, epsilon]) => {
            let (size, iterations) = (args.size(size)?, args.size(iterations)?);
            (Op::Sinkhorn { size, iterations, epsilon: args.number(epsilon)? }, 1)
        }
        ("slice", &[_, run, first, len]) => {
            let first = args.count(first)?;
            (Op::Slice { run: args.size(run)?, first, len: args.size(len)? }, 1)
        }
        ("repeat", &[_, run, times]) => (Op::Repeat { run: args.size(run)?, times: args.size(times)? }, 1),
        ("fold", &[_, run, times]) => (Op::Fold { run: args.size(run)?, times: args.size(times)? }, 1),
        ("route", &[_, top_k, normalize]) => {
            let (top_k, normalize) = (args.size(top_k)?, args.flag(normalize)?);
            (Op::Route { top_k, normalize, scoring: experts::read_scoring(args)? }, 1)
        }
        ("expert_matmul", &[_, _, matrices]) => (Op::ExpertMatMul(args.weight(matrices)?), 2),
        ("expert_bias", &[_, _, vectors]) => (Op::ExpertBias(args.weight(vectors)?), 2),
        ("weighted_sum", [_, _]) => (Op::WeightedSum, 2),
        ("select", [_]) => (Op::Select, 1),
        ("mean_pool", [_]) => (Op::MeanPool, 1),
        (op, arguments) => {
            return Err(Error::Definition(format!("there is no op {op} of {} arguments", arguments.len())));
        }
    })
}

/// The shapes that a node makes, if its inputs suit it.
pub(crate) fn shapes(circuit: &Circuit, node: &Node) -> Result<Vec<Shape>> {
    let check = &Check { circuit, node };
    let x = if node.inputs.is_empty() { Shape::rows(0) } else { check.input(0) };
    check.need(0, x.format == Format::F32, "F32")?;
    Ok(vec![match node.op {
        Op::Embed(table) => embedding::shape(check, table)?,
        Op::AddEmbedding(table, lookup) => embedding::sum_shape(check, table, lookup)?,
        Op::Ngrams(table) => ngrams::shape(check, table)?,
        Op::MatMul(matrix) => matmul::shape(check, matrix)?,
        Op::HeadMatMul(matrices) => matmul::heads_shape(check, matrices)?,
        Op::Attention(attention) => attention::shape(check, attention)?,
        Op::BidirectionalAttention { head_dim, .. } => bidirectional::shape(check, head_dim)?,
        Op::Index(indexer) => indexer::shape(check, indexer)?,
        Op::Compress(compressor) => compress::shape(check, compressor)?,
        Op::Convolve(convolution) => convolution::shape(check, convolution)?,
        Op::Delta(rule) => delta::shape(check, rule)?,
        Op::StoreHidden(state) | Op::LoadHidden(state, _) => hidden::shape(check, state)?,
        Op::Concat => check.exactly(1, x.with_width(check.input(1).width)).map(|y| x.with_width(x.width + y.width))?,
        Op::Route { top_k, scoring, .. } => return experts::route_shapes(check, top_k, scoring),
        Op::ExpertMatMul(matrices) => experts::matmul_shape(check, matrices)?,
        Op::ExpertBias(biases) => experts::bias_shape(check, biases)?,
        Op::WeightedSum => experts::sum_shape(check)?,
        Op::RmsNorm(norm) | Op::LayerNorm(norm) => check.norm(0, norm)?,
        Op::Rope(rope) => check.rope(0, rope)?,
        Op::Add | Op::Mul | Op::Swiglu(_) => check.exactly(1, x)?,
        Op::Scale(_) | Op::Activate(_) => x,
        Op::Bias(bias) => check.vectors(bias, 1, x.width).map(|()| x)?,
        Op::Gain(gains) => check.gains(0, gains)?,
        Op::L2Clip { run, .. } => check.in_runs(0, run)?,
        Op::LogScale { .. } => check.exactly(0, Shape::rows(x.width))?,
        Op::AttentionPool(query) => check.gains(0, query)?.with_width(circuit.weight(query).columns),
        Op::Mix { run } => {
            let runs = check.in_runs(0, run)?.width / run;
            let weights = check.exactly(1, x.with_width(check.in_runs(1, runs)?.width))?;
            x.with_width(weights.width / runs * run)
        }
        Op::Sinkhorn { size, iterations, .. } => {
            check.need(0, iterations <= MAX_ITERATIONS, format_args!("at most {MAX_ITERATIONS} iterations"))?;
            check.exactly(0, x.with_width(size * size))?
        }
        Op::Slice { run, first, len } => {
            check.need(0, first + len <= run, "runs that hold the slice")?;
            check.in_runs(0, run)?.with_width(x.width / run * len)
        }
        Op::Repeat { run, times } => check.in_runs(0, run)?.with_width(x.width * times),
        Op::Fold { run, times } => check.in_runs(0, run * times)?.with_width(x.width / times),
        Op::Select | Op::MeanPool => check.exactly(0, Shape::rows(x.width))?.selected(),
    }])
}

/// Declares [`StageKind`] from one list, so that no stage can lack its pattern, its accesses or its name.
macro_rules! stages {
    ($($(#[$doc:meta])* $kind:ident: $name:literal,)*) => {
        /// The kinds of work that executors have kernels for.
        #[derive(Clone, Debug, PartialEq)]
        pub enum StageKind {
            $($(#[$doc])* $kind($kind),)*
        }

        impl StageKind {
            /// The first kind whose pattern can write an edge, and the nodes that it takes.
            pub(crate) fn fuse(circuit: &Circuit, root: EdgeIdx) -> Option<(Self, Vec<NodeIdx>)> {
                let mut found = Match { circuit, nodes: Vec::new() };
                let kind = None$(.or_else(|| found.attempt(|found| $kind::fuse(found, root)).map(Self::$kind)))*?;
                Some((kind, found.nodes))
            }

            pub(crate) fn accesses(&self) -> Accesses {
                match self {
                    $(Self::$kind(stage) => stage.accesses(),)*
                }
            }

            pub(crate) fn name(&self) -> &'static str {
                match self {
                    $(Self::$kind(_) => $name,)*
                }
            }
        }
    };
}

// Patterns are tried in this order.
stages! {
    /// Looks up each row's token.
    Embed: "embed",
    /// Looks up each row's n-grams.
    Ngrams: "ngrams",
    /// The down projection of a mixture of experts, and their weighted sum.
    Combine: "combine",
    /// Multiplies one input by one or more matrices.
    Project: "project",
    /// Stores keys and values, and attends over them.
    Attend: "attend",
    /// Attends over the step's own rows, with no mask within a sequence.
    Bidirectional: "attend",
    /// Makes one row of each sequence.
    Pool: "pool",
    /// Chooses the positions for sparse attention.
    Index: "index",
    /// A gated delta net, KDA or Mamba-2, between its projections.
    DeltaNet: "recur",
    /// Stores or loads the hidden states that a head for multi-token prediction reads.
    Hidden: "hidden",
    /// The gate and up projections of a feed-forward block, dense or routed.
    Gate: "gate",
    /// Row-wise ops that can be no other stage's prelude.
    Rowwise: "rowwise",
}
