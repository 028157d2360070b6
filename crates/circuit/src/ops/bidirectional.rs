//! An encoder's attention. It keeps no state, so a step holds each of its sequences whole.

use super::access::Accesses;
use super::pattern::Match;
use super::shape::{Check, Shape};
use crate::{EdgeIdx, Op, Result};

/// Each head of each row attends to that head of all rows of its sequence.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Bidirectional {
    /// The queries, the keys and the values: each `heads * head_dim` wide.
    pub inputs: [EdgeIdx; 3],
    /// The number of heads.
    pub heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The factor on scores before the softmax.
    pub scale: f32,
    /// The edge written, which is as wide as the inputs.
    pub output: EdgeIdx,
}

pub(super) fn shape(check: &Check<'_>, head_dim: usize) -> Result<Shape> {
    let rows = Shape::rows(check.in_runs(0, head_dim)?.width);
    (0..3).try_fold(rows, |rows, index| check.exactly(index, rows))
}

impl Bidirectional {
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        let (Op::BidirectionalAttention { head_dim, scale }, inputs) = found.take(output)? else { return None };
        let heads = found.circuit.width(output) / head_dim;
        Some(Self { inputs: inputs.try_into().ok()?, heads, head_dim, scale, output })
    }

    pub(super) fn accesses(&self) -> Accesses {
        Accesses::new(self.inputs, [self.output])
    }
}
