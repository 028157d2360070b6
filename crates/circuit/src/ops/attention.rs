//! Causal grouped-query attention (GQA): full, in a sliding window, sparse, or latent.

use super::access::Accesses;
use super::arguments::Arguments;
use super::pattern::Match;
use super::shape::{Check, Shape};
use crate::{Activation, Attention, EdgeIdx, Error, Norm, Op, Result, Rope, State, StateIdx, WeightIdx};

/// Causal attention: norms and rotates queries and keys, stores each row's key and value at its position, and attends
/// over its sequence up to and including that position, as far back as its state reaches.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attend {
    /// Queries: `heads * head_dim` wide, or twice that if the gates are among them.
    pub query: EdgeIdx,
    /// Applied to each head of the queries, before the rotation.
    pub query_norm: Option<Norm>,
    /// The edge whose sigmoids multiply the result. If it is `query`, each head's gates follow that head.
    pub gate: Option<EdgeIdx>,
    /// In [latent](Attention::latent) attention, the queries for the values: `heads * value_dim` wide.
    pub latent: Option<EdgeIdx>,
    /// The rows' keys and values, unless an earlier stage stored them.
    pub stored: Option<NewKv>,
    /// The positions that each row sees, if not all.
    pub sparse: Option<Sparse>,
    /// The rotation of queries and keys, if any.
    pub rope: Option<Rope>,
    /// The number of query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The width of a query and of a key.
    pub head_dim: usize,
    /// The width of a value.
    pub value_dim: usize,
    /// The factor on scores before the softmax.
    pub scale: f32,
    /// For each head, one more score in its softmax, whose value is zero.
    pub sinks: Option<Sinks>,
    /// The relative position bias, if any.
    pub relative: Option<Relative>,
    /// The layer's KV cache.
    pub state: StateIdx,
    /// The edge written: `heads * value_dim` wide.
    pub output: EdgeIdx,
}

/// What an [`Attend`] stores.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NewKv {
    /// Keys: `kv_heads * head_dim` wide.
    pub key: EdgeIdx,
    /// Values: `kv_heads * value_dim` wide. It may be the same edge.
    pub value: EdgeIdx,
    /// Applied to each head of the keys, before the rotation.
    pub key_norm: Option<Norm>,
    /// Applied to each head of the values.
    pub value_norm: Option<Norm>,
}

/// Where the sinks of an [`Attend`] are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sinks {
    /// In a vector, for all rows.
    Weight(WeightIdx),
    /// In each row of an edge.
    Edge(EdgeIdx),
}

/// A [relative position bias](Attention::distances).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Relative {
    /// For each head, as many numbers as a distance's vector has.
    pub queries: EdgeIdx,
    /// A vector for each distance.
    pub distances: WeightIdx,
}

/// The positions that a row of sparse attention sees: some whole groups, and all after its last whole group.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sparse {
    /// Each row's groups, as an [`Index`](super::Index) wrote them.
    pub groups: EdgeIdx,
    /// The positions in a group.
    pub group: usize,
}

/// One that stores nothing reads the last state like its block's.
pub(super) fn read<'a>(
    args: &mut Arguments<'a, '_>,
    stores: bool,
    scale: &'a str,
    [latent, relative, row_sinks, sparse]: [bool; 4],
) -> Result<Attention> {
    let entry = args.scope.block.state.as_ref();
    let entry = entry.ok_or(Error::Definition("its attention's block declares no state".into()))?;
    let (kv_heads, head_dim) = (args.size(&entry.kv_heads)?, args.size(&entry.head_dim)?);
    if latent != entry.latent.is_some() || latent && (!stores || entry.window.is_some()) {
        let problem =
            "latent attention needs `latent` in both its node and its state, stores its own, and has no window";
        return Err(Error::Definition(problem.into()));
    }
    let value_dim = entry.latent.as_ref().map_or(Ok(head_dim), |width| args.size(width))?;
    let format = args.settings.options.kv_cache;
    let ragged = [head_dim, value_dim].into_iter().find(|&dim| format.row_bytes(dim).is_none());
    let wanted = match (args.settings.count(entry.window.as_deref().unwrap_or("0"), args.scope.layer)?, ragged) {
        (0, Some(dim)) => {
            return Err(Error::InvalidOption(format!(
                "a KV cache in {format} needs heads of a multiple of 32, and this model's are of {dim}\nhelp: keep it \
                 in F16"
            )));
        }
        (0, None) => State::Full { kv_heads, head_dim, value_dim, format },
        (window, _) => State::Windowed { kv_heads, head_dim, window },
    };
    let state = match args.circuit.states.iter().rposition(|state| *state == wanted) {
        _ if stores => args.add_state(wanted),
        Some(earlier) => StateIdx(earlier),
        None => {
            let evidence = format!("layer {} shares them", args.scope.layer.unwrap_or(0));
            return Err(args.settings.unsupported("keys and values that no earlier layer stores", evidence));
        }
    };
    let (sinks, distances) = (args.optional_weight("sinks")?, args.optional_weight("distances")?);
    let problem = match () {
        () if row_sinks && sinks.is_some() => "attention takes `sinks` or `row_sinks`, not both",
        () if relative != distances.is_some() => "a relative bias needs both `relative` and `distances`",
        () if (relative || row_sinks) && (latent || sparse) => {
            "latent and sparse attention take neither `relative` nor `row_sinks`"
        }
        () => {
            return Ok(Attention {
                state,
                stores,
                scale: args.number(scale)?,
                sinks,
                row_sinks,
                distances,
                sparse,
                latent,
            });
        }
    };
    Err(Error::Definition(problem.into()))
}

pub(super) fn shape(check: &Check<'_>, attention: Attention) -> Result<Shape> {
    let state = check.circuit.states[attention.state.0];
    let (kv_heads, head_dim) = state.heads().expect("it made the state");
    let query = check.exactly(0, Shape::rows(check.input(0).width))?;
    let heads = query.width / head_dim;
    let output = query.with_width(heads * state.value_dim());
    if attention.stores {
        check.exactly(1, Shape::rows(kv_heads * head_dim))?;
        check.exactly(2, Shape::rows(kv_heads * state.value_dim()))?;
    }
    let [latent, relative, sinks, groups] = attention.optional_edges(0..);
    let rank = attention.distances.map_or(Ok(0), |vectors| check.weight(vectors, true, false).map(|it| it.columns))?;
    for (index, width) in [(latent, output.width), (relative, heads * rank), (sinks, heads)] {
        index.map(|index| check.exactly(index, Shape::rows(width))).transpose()?;
    }
    if let Some(groups) = groups {
        check.need(groups, matches!(check.producer_op(groups), Some(Op::Index(_))), "the groups of an index")?;
    }
    attention.sinks.map_or(Ok(()), |sinks| check.vectors(sinks, 1, heads))?;
    let wanted = format_args!("as many heads of {head_dim} for each of its {kv_heads} KV heads");
    check.need(0, query.width.is_multiple_of(kv_heads * head_dim), wanted).map(|()| output)
}

impl Attend {
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        let gated = found.either_way(output, Op::Mul, |found, mixed, opened| {
            let attend = attention(found, mixed, output).filter(|attend| attend.latent.is_none())?;
            let (Activation::Sigmoid, gate) = found.activated(opened)? else { return None };
            let interleaved = found.attempt(|found| {
                let both = half(found, attend.query, attend.head_dim, 0)?;
                (half(found, gate, attend.head_dim, 1)? == both).then_some((both, both))
            });
            // Where anything else reads the ungated result, the gate is left to row-wise ops.
            let ungated = found.circuit.edge(mixed);
            let is_apart = gate != attend.query && ungated.consumers.len() == 1 && !ungated.is_output;
            let (query, gate) = interleaved.or(is_apart.then_some((attend.query, gate)))?;
            Some(Attend { query, gate: Some(gate), ..attend })
        });
        gated.or_else(|| attention(found, output, output))
    }

    /// Whether each head of `query` is followed by its gates.
    pub fn has_interleaved_gates(&self) -> bool {
        self.gate == Some(self.query)
    }

    pub(super) fn accesses(&self) -> Accesses {
        let stored = self.stored.iter().flat_map(|stored| [stored.key, stored.value]);
        let optional = [
            self.gate.filter(|_| !self.has_interleaved_gates()),
            self.latent,
            self.relative.map(|relative| relative.queries),
            if let Some(Sinks::Edge(edge)) = self.sinks { Some(edge) } else { None },
            self.sparse.map(|sparse| sparse.groups),
        ];
        let reads = [self.query].into_iter().chain(stored).chain(optional.into_iter().flatten());
        let (updates, shares) =
            if self.stored.is_some() { (vec![self.state], None) } else { (Vec::new(), Some(self.state)) };
        Accesses { updates, shares, uses_scratch: true, ..Accesses::new(reads, [self.output]) }
    }
}

/// The first or second of each two heads.
fn half(found: &mut Match<'_>, edge: EdgeIdx, head_dim: usize, which: usize) -> Option<EdgeIdx> {
    let (op, &[both]) = found.take(edge)? else { return None };
    (op == Op::Slice { run: 2 * head_dim, first: which * head_dim, len: head_dim }).then_some(both)
}

/// `attention(rope?(rms_norm?(q)), rope?(rms_norm?(k)), rms_norm?(v))`.
fn attention(found: &mut Match<'_>, edge: EdgeIdx, output: EdgeIdx) -> Option<Attend> {
    let (Op::Attention(op @ Attention { state, stores, mut scale, .. }), inputs) = found.take(edge)? else {
        return None;
    };
    let [latent, relative, row_sinks, groups] = op.optional_edges(inputs.iter().copied());
    let (kv_heads, head_dim) = found.circuit.states[state.0].heads()?;
    let value_dim = found.circuit.states[state.0].value_dim();
    let (query, query_norm, mut rope) = found.rotated(inputs[0], head_dim);
    let mut stored = None;
    if stores {
        let (key, key_norm, _) = Some(found.rotated(inputs[1], head_dim)).filter(|(.., other)| *other == rope)?;
        let (value, value_norm) = found.normed(inputs[2], value_dim);
        stored = Some(NewKv { key, value, key_norm, value_norm });
    }
    if let Some(rope) = &mut rope
        && latent.is_none()
        && 2 * found.circuit.weight(rope.frequencies).columns == head_dim
    {
        // It is on all of both the query and the key.
        scale *= std::mem::replace(&mut rope.magnitude, 1.0).powi(2);
    }
    let sparse = groups.and_then(|groups| match found.peek(groups)? {
        (Op::Index(indexer), _) => Some(Sparse { groups, group: indexer.group }),
        _ => None,
    });
    let heads = found.circuit.width(query) / head_dim;
    Some(Attend {
        query,
        query_norm,
        gate: None,
        latent,
        stored,
        sparse,
        rope,
        heads,
        kv_heads,
        head_dim,
        value_dim,
        scale,
        sinks: op.sinks.map(Sinks::Weight).or(row_sinks.map(Sinks::Edge)),
        relative: relative.zip(op.distances).map(|(queries, distances)| Relative { queries, distances }),
        state,
        output,
    })
}
