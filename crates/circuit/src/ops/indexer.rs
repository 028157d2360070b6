//! The indexer of sparse attention.

use super::access::Accesses;
use super::arguments::Arguments;
use super::pattern::Match;
use super::shape::{Check, Shape};
use crate::{EdgeIdx, Format, Indexer, MeanKey, Norm, Op, Result, State};

/// Runs an [`Indexer`]. One that takes the mean of its keys also norms and rotates the queries.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Index {
    /// Queries: heads as wide as the key.
    pub query: EdgeIdx,
    /// Applied to each of their heads, before the rotation.
    pub query_norm: Option<Norm>,
    /// One key a row.
    pub key: EdgeIdx,
    /// One for each head.
    pub weights: Option<EdgeIdx>,
    /// How groups are made and chosen.
    pub indexer: Indexer,
    /// Written: `n` rows of group numbers, as `I32`.
    pub output: EdgeIdx,
}

pub(super) fn read<'a>(args: &mut Arguments<'a, '_>, sizes: [&'a str; 3], weighted: bool) -> Result<Indexer> {
    let [head_dim, group, top] = sizes.map(|size| args.size(size));
    Ok(new(args, [head_dim?, group?, top?], weighted))
}

pub(super) fn read_with_mean<'a>(args: &mut Arguments<'a, '_>, texts: [&'a str; 4], weighted: bool) -> Result<Indexer> {
    let [gains, epsilon, group, top] = texts;
    let (norm, group, top) = (args.norm(gains, epsilon)?, args.size(group)?, args.size(top)?);
    let pending = args.add_state(State::Recurrent { rows: (group - 1).max(1), columns: norm.run });
    let mean = Some(MeanKey { pending, norm, rope: args.rope()? });
    Ok(Indexer { mean, ..new(args, [norm.run, group, top], weighted) })
}

fn new(args: &mut Arguments<'_, '_>, [head_dim, group, top]: [usize; 3], weighted: bool) -> Indexer {
    let state = args.add_state(State::Groups { width: head_dim, group, format: Format::F32 });
    Indexer { state, head_dim, mean: None, weighted, group, top }
}

pub(super) fn shape(check: &Check<'_>, indexer: Indexer) -> Result<Shape> {
    if let Some(MeanKey { norm, rope, .. }) = indexer.mean {
        check.exactly(1, Shape::rows(rope.head_dim))?;
        check.need(1, norm.run == rope.head_dim, "a gain for each element")?;
        check.norm(1, norm).and(check.rope(0, rope))?;
    }
    check.exactly(1, Shape::rows(indexer.head_dim))?;
    let queries = check.exactly(0, Shape::rows(check.in_runs(0, indexer.head_dim)?.width))?;
    if indexer.weighted {
        check.exactly(2, Shape::rows(queries.width / indexer.head_dim))?;
    }
    Ok(Shape::rows(indexer.top).integers())
}

impl Index {
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        let (Op::Index(indexer), &[query, key, ref rest @ ..]) = found.take(output)? else { return None };
        let (query, query_norm, _) = match indexer.mean {
            Some(mean) => Some(found.rotated(query, indexer.head_dim)).filter(|(.., rope)| *rope == Some(mean.rope))?,
            None => (query, None, None),
        };
        Some(Self { query, query_norm, key, weights: rest.first().copied(), indexer, output })
    }

    pub(super) fn accesses(&self) -> Accesses {
        let edges = Accesses::new([self.query, self.key].into_iter().chain(self.weights), [self.output]);
        let updates = self.indexer.mean.map(|mean| mean.pending).into_iter().chain([self.indexer.state]).collect();
        Accesses { updates, uses_scratch: true, ..edges }
    }
}
