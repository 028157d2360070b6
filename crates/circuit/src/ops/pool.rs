//! Pooling, which makes a text's embedding from those of its tokens.

use super::access::Accesses;
use super::pattern::Match;
use crate::{EdgeIdx, Op};

/// Writes a row for each that the step wants results for: that row, or the mean of all rows of its sequence.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pool {
    /// The edge read.
    pub input: EdgeIdx,
    /// Whether it takes the mean.
    pub is_mean: bool,
    /// The edge written.
    pub output: EdgeIdx,
}

impl Pool {
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        let (op @ (Op::Select | Op::MeanPool), &[input]) = found.take(output)? else { return None };
        Some(Self { input, is_mean: op == Op::MeanPool, output })
    }

    pub(super) fn accesses(&self) -> Accesses {
        Accesses::new([self.input], [self.output])
    }
}
