//! A loaded circuit: nodes, the edges between them, and the weights and state that they use.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{DimExpr, EdgeIdx, Format, NgramHash, NodeIdx, Op, State, StateIdx, WeightIdx};

/// A tensor that passes from one node to others: `rows` by `dim` elements of `format`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edge {
    /// Its name, unique in the circuit: `l3.attn.q` inside a block, `stream.4` between blocks.
    pub id: String,
    /// The type of its elements.
    pub format: Format,
    /// Its height: `n`, the rows in a step, or a multiple such as `n*top_k`.
    pub rows: DimExpr,
    /// Its width, over the architecture's dims.
    pub dim: DimExpr,
    /// The value of `dim` for this model.
    pub dim_value: u64,
    /// Its writer. The loader refuses an edge that has none.
    pub producer: Option<NodeIdx>,
    /// Its readers, in node order.
    pub consumers: Vec<NodeIdx>,
    /// Whether something outside the circuit reads it, so that fusion must keep it.
    pub is_output: bool,
    /// Where an output is delivered. Executors refuse an output that has no such place.
    pub binds: Option<ModelBuffer>,
}

/// A buffer outside the arena, from which a step's results are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ModelBuffer {
    /// A score for each token of the vocabulary, for each row that the step wants results for.
    Logits,
    /// A text's embedding, for each such row.
    Embeddings,
    /// The logit of a document's relevance to a query, for each such row.
    Scores,
}

/// One op, with the edges that it reads and writes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Node {
    #[doc(hidden)]
    pub op: Op,
    /// The edges read, in the order of the op's arguments.
    pub inputs: Vec<EdgeIdx>,
    /// The edges written.
    pub outputs: Vec<EdgeIdx>,
    /// The layer that it belongs to, if any, counting a layer that runs again as a new one.
    pub layer: Option<usize>,
}

impl Node {
    /// What it computes, by the op's name in an architecture's file.
    pub fn op_name(&self) -> &'static str {
        self.op.name()
    }

    /// The weights that it reads.
    pub fn weights(&self) -> Vec<WeightIdx> {
        self.op.weights()
    }
}

/// A constant of the model: its shape, and where its values are.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Weight {
    /// Its name, unique in the circuit, such as `l3.Q`.
    pub id: String,
    /// The number of matrices, where there is one for each expert.
    pub experts: Option<usize>,
    /// The height of a matrix; 1 for a vector.
    pub rows: usize,
    /// The length of a row.
    pub columns: usize,
    /// Whether it is a vector, or one in each row, which executors read as `F32`.
    pub is_vector: bool,
    /// Whether quantising at load must leave it alone.
    pub exact: bool,
    #[doc(hidden)]
    pub origin: Origin,
}

impl Weight {
    /// The names of the model's tensors that it is made from.
    pub fn tensors(&self) -> Vec<String> {
        match &self.origin {
            Origin::Tensors(parts) => {
                let parts = parts.chunk_by(|a, b| a.tensor == b.tensor).map(|same| &same[0]);
                parts.flat_map(|part| part.reading.tensors(&part.tensor)).collect()
            }
            Origin::Computed { divisors, .. } => divisors.iter().cloned().collect(),
        }
    }
}

/// Where a weight's values are.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// In the model's tensors: one part for each matrix, for each shard of a table, or for each share of some vectors.
    Tensors(Vec<Part>),
    /// Computed from the model's settings.
    Computed {
        /// One row.
        values: Vec<f32>,
        /// A tensor of the same length, by which to divide them.
        divisors: Option<String>,
    },
}

/// The rows of a tensor that are one matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// The tensor's name.
    pub tensor: String,
    /// The shape that the tensor must have once it is read, outermost first.
    pub shape: Vec<usize>,
    /// Where the rows to pick from start, counting through all the outer dimensions.
    pub first_row: usize,
    /// Which of them belong to the weight. Of vectors, it picks elements.
    pub pick: Selection,
    /// How the tensor's numbers become the weight's.
    pub reading: Transform,
}

/// Some of the rows of a matrix in which several take turns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    pub(crate) runs: Vec<Range<usize>>,
    pub(crate) period: usize,
    pub(crate) periods: usize,
}

impl Selection {
    pub(crate) fn all(len: usize) -> Self {
        Self { runs: std::iter::once(0..len).collect(), period: len, periods: 1 }
    }

    /// The rows picked, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        let starts = (0..self.periods).map(|turn| turn * self.period);
        self.runs.iter().flat_map(move |run| starts.clone().map(|start| start + run.start..start + run.end))
    }
}

/// How a tensor's numbers become a weight's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    /// As they are.
    Plain,
    /// Each matrix is stored column by column.
    Transposed,
    /// The same, and it is those stored columns that are picked.
    TransposedPick,
    /// Vectors are stored column by column, the last column first.
    Flipped,
    /// There are two tensors of bytes: `NAME_blocks` has 32 four-bit codes in each 16, the low half of a byte first,
    /// and `NAME_scales` the exponent of each 32.
    Mxfp4,
    /// `1 + x`, of a vector.
    PlusOne,
    /// `-exp(x)`, of a vector.
    MinusExp,
    /// Vectors are stored as integers.
    Integers,
}

impl Transform {
    /// The tensors that hold the one of this name.
    pub fn tensors(self, name: &str) -> Vec<String> {
        match self {
            Self::Mxfp4 => vec![format!("{name}_blocks"), format!("{name}_scales")],
            _ => vec![name.into()],
        }
    }
}

/// How many rows an edge has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Height {
    /// Rows for each row of the step.
    pub(crate) per_row: usize,
    /// Whether only the step's wanted rows count.
    pub(crate) selected: bool,
}

/// One model's graph, checked: every edge has one writer, which stands before its readers, and all shapes agree.
///
/// Its indices, and the stages and plans made from it, belong to it alone. A function that is given those of another
/// circuit may panic.
#[derive(Clone, Debug, PartialEq)]
pub struct Circuit {
    pub(crate) architecture: String,
    pub(crate) dims: BTreeMap<String, u64>,
    pub(crate) edges: Vec<Edge>,
    pub(crate) heights: Vec<Height>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) weights: Vec<Weight>,
    pub(crate) states: Vec<State>,
    pub(crate) ngram_hashes: Vec<NgramHash>,
    pub(crate) drafter: Option<Drafter>,
}

/// A drafter's nodes follow the model's, and share no edge with them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Drafter {
    pub(crate) first_node: NodeIdx,
    first_state: StateIdx,
    vocabulary: usize,
}

impl Circuit {
    /// The name of its architecture.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// The value of one of the architecture's dims.
    pub fn dim(&self, name: &str) -> Option<u64> {
        self.dims.get(name).copied()
    }

    /// The number of tokens that it knows.
    pub fn vocabulary(&self) -> usize {
        self.dims["vocabulary"] as usize
    }

    /// The number of positions that the model was trained for, or that the user's YaRN stretches it to.
    pub fn context_length(&self) -> usize {
        self.dims["context"] as usize
    }

    /// Every edge.
    pub fn edges(&self) -> &[Edge] {
        &self.edges
    }

    /// One edge.
    pub fn edge(&self, edge: EdgeIdx) -> &Edge {
        &self.edges[edge.0]
    }

    /// The edge that has this id.
    pub fn find_edge(&self, id: &str) -> Option<EdgeIdx> {
        self.edges.iter().position(|edge| edge.id == id).map(EdgeIdx)
    }

    /// The height of an edge in a step of `n` rows.
    pub fn rows(&self, edge: EdgeIdx, n: usize) -> usize {
        self.heights[edge.0].per_row.saturating_mul(n)
    }

    /// Whether an edge comes after a `select`, so that its `n` is the number of rows that the step wants results for.
    pub fn is_selected(&self, edge: EdgeIdx) -> bool {
        self.heights[edge.0].selected
    }

    /// Every node, each after the nodes that it depends on.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// One node.
    pub fn node(&self, node: NodeIdx) -> &Node {
        &self.nodes[node.0]
    }

    /// Every weight that a node reads.
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// One weight.
    pub fn weight(&self, weight: WeightIdx) -> &Weight {
        &self.weights[weight.0]
    }

    /// Every layer's state.
    #[doc(hidden)]
    pub fn states(&self) -> &[State] {
        &self.states
    }

    /// The hash of each table of n-grams.
    #[doc(hidden)]
    pub fn ngram_hashes(&self) -> &[NgramHash] {
        &self.ngram_hashes
    }

    /// Whether a node is a drafter's: part of a head for multi-token prediction, or of a draft model.
    #[doc(hidden)]
    pub fn is_drafting(&self, node: NodeIdx) -> bool {
        self.drafter.is_some_and(|drafter| node >= drafter.first_node)
    }

    /// The model's states, and then those that its drafter has for itself.
    #[doc(hidden)]
    pub fn states_by_owner(&self) -> [&[State]; 2] {
        self.states.split_at(self.drafter.map_or(self.states.len(), |it| it.first_state.0)).into()
    }

    /// The number of tokens that a node's model knows. A draft model may have other padding.
    #[doc(hidden)]
    pub fn vocabulary_at(&self, node: NodeIdx) -> usize {
        self.drafter.filter(|_| self.is_drafting(node)).map_or(self.vocabulary(), |drafter| drafter.vocabulary)
    }

    /// Makes all that is added from now on a drafter's.
    pub(crate) fn begin_drafter(&mut self, vocabulary: usize) {
        let (first_node, first_state) = (NodeIdx(self.nodes.len()), StateIdx(self.states.len()));
        self.drafter = Some(Drafter { first_node, first_state, vocabulary });
    }

    /// Whether an edge's producer has to run even if no node reads the edge.
    pub(crate) fn is_wanted(&self, edge: EdgeIdx) -> bool {
        let edge = self.edge(edge);
        edge.is_output || edge.producer.is_some_and(|node| matches!(self.node(node).op, Op::StoreHidden(_)))
    }

    /// The size of an edge in a step of `n` rows, or `usize::MAX` if it is more.
    pub(crate) fn bytes(&self, edge: EdgeIdx, n: usize) -> usize {
        self.rows(edge, n).saturating_mul(self.width(edge) * self.edge(edge).format.block_bytes())
    }

    /// The elements in a row of an edge.
    #[doc(hidden)]
    pub fn width(&self, edge: EdgeIdx) -> usize {
        self.edge(edge).dim_value as usize
    }
}
