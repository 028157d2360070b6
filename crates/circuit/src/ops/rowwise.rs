//! Ops that make each row from the same row of their inputs, and the convolution, which also looks a few rows back.

use super::access::Accesses;
use super::pattern::Match;
use crate::{Activation, Convolution, EdgeIdx, NodeIdx, Norm, Op, WeightIdx};

/// The [`Op`]s that a [`Rowwise`] stage takes. Each has the same meaning as there.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "`Op` documents them")]
pub enum RowOp {
    Add,
    Mul,
    Concat,
    Scale(f32),
    Gain(WeightIdx),
    Activate(Activation),
    RmsNorm(Norm),
    L2Clip { run: usize, limit: f32 },
    LogScale { floor: f32, alpha: f32 },
    AttentionPool(WeightIdx),
    Convolve(Convolution),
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
            Op::Gain(gains) => Self::Gain(gains),
            Op::Activate(activation) => Self::Activate(activation),
            Op::RmsNorm(norm) => Self::RmsNorm(norm),
            Op::L2Clip { run, limit } => Self::L2Clip { run, limit },
            Op::LogScale { floor, alpha } => Self::LogScale { floor, alpha },
            Op::AttentionPool(query) => Self::AttentionPool(query),
            Op::Convolve(convolution) => Self::Convolve(convolution),
            Op::Slice { run, first, len } => Self::Slice { run, first, len },
            Op::Repeat { run, times } => Self::Repeat { run, times },
            Op::Fold { run, times } => Self::Fold { run, times },
            _ => return None,
        })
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
    /// Its convolutions. Each reads one of the `inputs`, since it needs other rows of it too.
    pub convolutions: Vec<(EdgeIdx, Convolution)>,
}

impl Rowwise {
    /// One node. Its neighbours join it later.
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        let (op, inputs) = found.take(output)?;
        let convolutions = if let Op::Convolve(convolution) = op { vec![(inputs[0], convolution)] } else { Vec::new() };
        let rowwise =
            Rowwise { nodes: found.nodes.clone(), inputs: inputs.into(), outputs: vec![output], convolutions };
        (RowOp::of(op).is_some() && found.is_whole(output)).then_some(rowwise)
    }

    pub(crate) fn accesses(&self) -> Accesses {
        let updates = self.convolutions.iter().map(|(_, convolution)| convolution.state).collect();
        Accesses { updates, ..Accesses::new(self.inputs.clone(), self.outputs.clone()) }
    }
}
