//! The embeddings of tokens, of their positions and of their types.

use super::access::Accesses;
use super::pattern::Match;
use super::shape::{Check, Shape};
use crate::{EdgeIdx, Lookup, Op, Result, WeightIdx};

/// `output = scale * table[token]`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Embed {
    /// One row for each token: a matrix, or vectors.
    pub table: WeightIdx,
    /// The factor on the row.
    pub scale: f32,
    /// The edge written.
    pub output: EdgeIdx,
}

pub(super) fn shape(check: &Check<'_>, table: WeightIdx) -> Result<Shape> {
    let node = check.circuit.edge(check.node.outputs[0]).producer;
    match check.weight(table, check.circuit.weight(table).is_vector, false)? {
        table if node.is_some_and(|node| table.rows == check.circuit.vocabulary_at(node)) => {
            Ok(Shape::rows(table.columns))
        }
        table => Err(check.mismatch(format_args!("{} does not have one row for each token", table.id))),
    }
}

pub(super) fn sum_shape(check: &Check<'_>, table: WeightIdx, lookup: Lookup) -> Result<Shape> {
    match (check.weight(table, true, false)?, lookup) {
        (table, Lookup::Position { first }) if first >= table.rows => {
            Err(check.mismatch(format_args!("{} has no row {first}", table.id)))
        }
        (table, _) => check.exactly(0, Shape::rows(table.columns)),
    }
}

impl Embed {
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        let (edge, scale) = found.scaled(output);
        let (Op::Embed(table), _) = found.take(edge)? else { return None };
        Some(Self { table, scale, output })
    }

    pub(super) fn accesses(&self) -> Accesses {
        Accesses::new([], [self.output])
    }
}
