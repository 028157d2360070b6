//! Causal grouped-query attention (GQA): full, in a sliding window, sparse, latent or compressed.

use super::access::Accesses;
use super::arguments::Arguments;
use super::pattern::Match;
use super::shape::{Check, Shape};
use crate::{
    Activation, Attention, Circuit, EdgeIdx, Error, Format, Norm, Op, Result, Rope, State, StateIdx, WeightIdx,
};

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
    /// In [latent](Attention::latent) attention, the queries for the values: `heads * value_dim` wide. Where
    /// values are their [own keys](Attention::shared_kv), it is `query`, and `head_dim` is 0.
    pub latent: Option<EdgeIdx>,
    /// The rows' keys and values, unless an earlier stage stored them.
    pub stored: Option<NewKv>,
    /// What it sees beyond its window.
    pub compressed: Option<CompressedKv>,
    /// The positions or the compressed keys that each row sees, if not all.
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

/// The [compressed](Attention::compressed) keys of an [`Attend`], which are values too.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct CompressedKv {
    /// One a row, of which those that end a group are stored.
    pub keys: EdgeIdx,
    /// Where.
    pub state: StateIdx,
    /// The positions in a group.
    pub group: usize,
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

/// It reads so many `edges` before its optional ones. One that stores nothing reads the last state like its block's.
pub(super) fn read<'a>(
    args: &mut Arguments<'a, '_>,
    edges: usize,
    scale: &'a str,
    [latent, relative, row_sinks, compressed, sparse]: [bool; 5],
) -> Result<Attention> {
    let (stores, shared_kv) = (edges > 1, edges == 2);
    let entry = args.scope.block.state.as_ref();
    let entry = entry.ok_or(Error::Definition("its attention's block declares no state".into()))?;
    let (kv_heads, head_dim) = (args.size(&entry.kv_heads)?, args.size(&entry.head_dim)?);
    if latent != entry.latent.is_some() || latent && (edges < 3 || entry.window.is_some()) {
        let problem =
            "latent attention needs `latent` in both its node and its state, stores its own, and has no window";
        return Err(Error::Definition(problem.into()));
    }
    let value_dim = entry.latent.as_ref().map_or(Ok(head_dim), |width| args.size(width))?;
    let head_dim = if shared_kv { 0 } else { head_dim };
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
        (window, _) => State::Windowed { kv_heads, head_dim, value_dim, window },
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
    let is_windowed = matches!(wanted, State::Windowed { .. });
    let group = args.option("group").map(|group| args.size(group)).transpose()?;
    let problem = match () {
        () if compressed != group.is_some() => "compressed keys need both `compressed` and `group`",
        () if compressed && !(shared_kv && is_windowed && kv_heads == 1) => {
            "compressed keys need a window of one KV head, whose values are their own keys"
        }
        () if shared_kv && sparse && is_windowed && !compressed => "in a window, `among` needs compressed keys",
        () if row_sinks && sinks.is_some() => "attention takes `sinks` or `row_sinks`, not both",
        () if relative != distances.is_some() => "a relative bias needs both `relative` and `distances`",
        () if (relative || row_sinks) && (latent || shared_kv || sparse) => {
            "latent and sparse attention take neither `relative` nor `row_sinks`"
        }
        () => {
            let groups = |group| State::Groups { width: value_dim, group, format: Format::F16 };
            return Ok(Attention {
                state,
                stores,
                scale: args.number(scale)?,
                sinks,
                row_sinks,
                distances,
                sparse,
                latent,
                shared_kv,
                compressed: group.map(|group| args.add_state(groups(group))),
            });
        }
    };
    Err(Error::Definition(problem.into()))
}

pub(super) fn shape(check: &Check<'_>, attention: Attention) -> Result<Shape> {
    let state = check.circuit.states[attention.state.0];
    let (kv_heads, head_dim) = state.heads().expect("it made the state");
    let head_dim = if attention.shared_kv { state.value_dim() } else { head_dim };
    let query = check.exactly(0, Shape::rows(check.input(0).width))?;
    let heads = query.width / head_dim;
    let output = query.with_width(heads * state.value_dim());
    if attention.stores {
        check.exactly(1, Shape::rows(kv_heads * head_dim))?;
        check.exactly(attention.value_input(), Shape::rows(kv_heads * state.value_dim()))?;
    }
    let [latent, relative, sinks, compressed, groups] = attention.optional_edges(0..);
    let rank = attention.distances.map_or(Ok(0), |vectors| check.weight(vectors, true, false).map(|it| it.columns))?;
    for (index, width) in [(latent, output.width), (relative, heads * rank), (sinks, heads), (compressed, head_dim)] {
        index.map(|index| check.exactly(index, Shape::rows(width))).transpose()?;
    }
    if let Some(groups) = groups {
        let size = attention.compressed.map(|state| group_of(check.circuit, state));
        let suits = |op| matches!(op, Op::Index(indexer) if size.is_none_or(|size| size == indexer.group));
        check.need(groups, check.producer_op(groups).is_some_and(suits), "the groups of an index")?;
    }
    attention.sinks.map_or(Ok(()), |sinks| check.vectors(sinks, 1, heads))?;
    let wanted = format_args!("as many heads of {head_dim} for each of its {kv_heads} KV heads");
    check.need(0, query.width.is_multiple_of(kv_heads * head_dim), wanted).map(|()| output)
}

fn group_of(circuit: &Circuit, compressed: StateIdx) -> usize {
    let State::Groups { group, .. } = circuit.states[compressed.0] else { unreachable!("`read` made the state") };
    group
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

    /// Whether each row has a list of the entries that it sees, which are few among many, or lie in two states.
    pub fn gathers(&self) -> bool {
        self.latent.is_some() && self.sparse.is_some() || self.compressed.is_some()
    }

    pub(super) fn accesses(&self) -> Accesses {
        let stored = self.stored.iter().flat_map(|stored| [stored.key, stored.value]);
        let optional = [
            self.gate.filter(|_| !self.has_interleaved_gates()),
            self.latent,
            self.relative.map(|relative| relative.queries),
            if let Some(Sinks::Edge(edge)) = self.sinks { Some(edge) } else { None },
            self.compressed.map(|compressed| compressed.keys),
            self.sparse.map(|sparse| sparse.groups),
        ];
        let reads = [self.query].into_iter().chain(stored).chain(optional.into_iter().flatten());
        let states = [self.state].into_iter().chain(self.compressed.map(|compressed| compressed.state));
        let (updates, shares) =
            if self.stored.is_some() { (states.collect(), None) } else { (Vec::new(), Some(self.state)) };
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
    let [latent, relative, row_sinks, compressed, groups] = op.optional_edges(inputs.iter().copied());
    let (kv_heads, head_dim) = found.circuit.states[state.0].heads()?;
    let value_dim = found.circuit.states[state.0].value_dim();
    let (query, query_norm, mut rope) = found.rotated(inputs[0], head_dim);
    let (mut stored, latent) = (None, latent.or(op.shared_kv.then_some(query)));
    if stores {
        let (key, key_norm, _) = Some(found.rotated(inputs[1], head_dim)).filter(|(.., other)| *other == rope)?;
        let (value, value_norm) = found.normed(inputs[op.value_input()], value_dim);
        stored = Some(NewKv { key: if op.shared_kv { value } else { key }, value, key_norm, value_norm });
    }
    let compressed = compressed.zip(op.compressed);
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
    let heads = found.circuit.width(edge) / value_dim;
    Some(Attend {
        query,
        query_norm,
        gate: None,
        latent,
        stored,
        compressed: compressed.map(|(keys, state)| CompressedKv { keys, state, group: group_of(found.circuit, state) }),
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
