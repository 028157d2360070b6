//! Ops that make each row from the same row of their inputs, and those that also look a few rows back.

use super::access::Accesses;
use super::pattern::Match;
use crate::{Activation, Compressor, Convolution, EdgeIdx, Lookup, NodeIdx, Norm, Op, Rope, StateIdx, WeightIdx};

/// The [`Op`]s that a [`Rowwise`] stage takes. Each has the same meaning as there.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "`Op` documents them")]
pub enum RowOp {
    Add,
    Mul,
    Concat,
    Scale(f32),
    Bias(WeightIdx),
    Gain(WeightIdx),
    Activate(Activation),
    RmsNorm(Norm),
    LayerNorm(Norm),
    AddEmbedding(WeightIdx, Lookup),
    Rope(Rope),
    L2Clip { run: usize, limit: f32 },
    LogScale { floor: f32, alpha: f32 },
    AttentionPool(WeightIdx),
    Convolve(Convolution),
    Compress(Compressor),
    Mix { run: usize },
    Sinkhorn { size: usize, iterations: usize, epsilon: f32 },
    Slice { run: usize, first: usize, len: usize },
    Repeat { run: usize, times: usize },
    Fold { run: usize, times: usize },
}

impl RowOp {
    /// `None` for an op that is not row-wise.
    pub fn of(op: Op) -> Option<Self> {
        Some(match op {
            Op::Add => Self::Add,
            Op::Mul => Self::Mul,
            Op::Concat => Self::Concat,
            Op::Scale(factor) => Self::Scale(factor),
            Op::Bias(bias) => Self::Bias(bias),
            Op::Rope(rope) => Self::Rope(rope),
            Op::Gain(gains) => Self::Gain(gains),
            Op::Activate(activation) => Self::Activate(activation),
            Op::RmsNorm(norm) => Self::RmsNorm(norm),
            Op::LayerNorm(norm) => Self::LayerNorm(norm),
            Op::AddEmbedding(table, lookup) => Self::AddEmbedding(table, lookup),
            Op::L2Clip { run, limit } => Self::L2Clip { run, limit },
            Op::LogScale { floor, alpha } => Self::LogScale { floor, alpha },
            Op::AttentionPool(query) => Self::AttentionPool(query),
            Op::Convolve(convolution) => Self::Convolve(convolution),
            Op::Compress(compressor) => Self::Compress(compressor),
            Op::Mix { run } => Self::Mix { run },
            Op::Sinkhorn { size, iterations, epsilon } => Self::Sinkhorn { size, iterations, epsilon },
            Op::Slice { run, first, len } => Self::Slice { run, first, len },
            Op::Repeat { run, times } => Self::Repeat { run, times },
            Op::Fold { run, times } => Self::Fold { run, times },
            _ => return None,
        })
    }

    /// The states that hold the last rows of its first inputs.
    pub fn histories(&self) -> &[StateIdx] {
        match self {
            Self::Convolve(convolution) => std::slice::from_ref(&convolution.state),
            Self::Compress(compressor) => &compressor.states,
            _ => &[],
        }
    }
}

/// A run of [`RowOp`]s.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rowwise {
    /// The nodes, each after those that it depends on.
    pub nodes: Vec<NodeIdx>,
    /// The edges that they read from earlier stages.
    pub inputs: Vec<EdgeIdx>,
    /// Those of their edges that anything else reads. The others are never in memory.
    pub outputs: Vec<EdgeIdx>,
    /// Those of the `inputs` whose earlier rows it needs too, each with the state that holds them.
    pub histories: Vec<(EdgeIdx, StateIdx)>,
}

impl Rowwise {
    /// One node. Its neighbours join it later.
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        let (op, inputs) = found.take(output)?;
        let histories = inputs.iter().copied().zip(RowOp::of(op)?.histories().iter().copied()).collect();
        let rowwise = Rowwise { nodes: found.nodes.clone(), inputs: inputs.into(), outputs: vec![output], histories };
        found.is_whole(output).then_some(rowwise)
    }

    pub(crate) fn accesses(&self) -> Accesses {
        let updates = self.histories.iter().map(|&(_, state)| state).collect();
        Accesses { updates, ..Accesses::new(self.inputs.clone(), self.outputs.clone()) }
    }
}
