//! What nodes compute, and the constants that they do it with.

use crate::{StateIdx, WeightIdx};

/// What a node computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// The table's row for each token of the step.
    Embed(WeightIdx),
    /// Rows of a table, found by hashing each token with those before it.
    Ngrams(NgramTable),
    /// Each row plus one of a table's vectors.
    AddEmbedding(WeightIdx, Lookup),
    /// Normalises its input.
    RmsNorm(Norm),
    /// The same, once each run's mean has been taken off.
    LayerNorm(Norm),
    /// The matrix times each row of its input.
    MatMul(WeightIdx),
    /// Each head of its input times a matrix of its own.
    HeadMatMul(WeightIdx),
    /// Rotates each head of its input by the row's position.
    Rope(Rope),
    /// Reads queries, any keys and values that it stores, and then its [optional edges](Attention::optional_edges).
    /// Attends causally.
    Attention(Attention),
    /// Reads queries, keys and values. Each row attends to all rows of its sequence, and nothing is stored.
    BidirectionalAttention {
        /// The width of a head.
        head_dim: usize,
        /// The factor on scores before the softmax.
        scale: f32,
    },
    /// Reads queries, one key a row and any weights, and writes the groups of positions that each row is to attend to.
    Index(Indexer),
    /// Reads values and gates, and pools those of each group of positions.
    Compress(Compressor),
    /// Mixes each element of a row with the same element of earlier rows. A second input has dynamic taps.
    Convolve(Convolution),
    /// Reads queries, keys and values side by side, then rates, then any strengths, and runs the gated delta rule, KDA
    /// or Mamba-2.
    Delta(DeltaRule),
    /// Keeps each row of its input at the row's position. Nothing need read its result, which is that input.
    StoreHidden(StateIdx),
    /// What is stored so many positions before each row's, or zeros if that is before position 0.
    LoadHidden(StateIdx, u32),
    /// Each row of one input, followed by that of another.
    Concat,
    /// The sum of two inputs.
    Add,
    /// The elementwise product of two inputs.
    Mul,
    /// Its input times a constant.
    Scale(f32),
    /// Each row plus a vector.
    Bias(WeightIdx),
    /// Each row times a vector, which repeats along it.
    Gain(WeightIdx),
    /// A function of each element.
    Activate(Activation),
    /// Reads gates and ups, and combines them.
    Swiglu(Swiglu),
    /// Scales each run whose L2 norm is above `limit` down to that, by `limit / (norm + 1e-6)`.
    L2Clip {
        /// The length of a run.
        run: usize,
        /// The largest norm.
        limit: f32,
    },
    /// Each row times `1 + alpha * ln(max((position + 1) / floor, 1))`.
    LogScale {
        /// The positions that are left as they are.
        floor: f32,
        /// The strength.
        alpha: f32,
    },
    /// The mean of a row's runs, each as long as this query, weighted by the softmax of `query . run / sqrt(length)`.
    AttentionPool(WeightIdx),
    /// Reads runs of `run` elements, and a matrix with a row for each. Each column weights their sum, to make one run.
    Mix {
        /// The length of a run.
        run: usize,
    },
    /// Brings a square matrix near to doubly stochastic. It takes the softmax of each row, adds `epsilon`, and then
    /// divides the columns, the rows, the columns and so on by their sums plus `epsilon`.
    Sinkhorn {
        /// The height and width of the matrix.
        size: usize,
        /// How often the columns are divided.
        iterations: usize,
        /// Keeps the sums from zero.
        epsilon: f32,
    },
    /// Keeps `len` elements from `first`, of each run of `run`.
    Slice {
        /// The length of a run of the input.
        run: usize,
        /// Where the part kept starts in a run.
        first: usize,
        /// Its length.
        len: usize,
    },
    /// Writes each run of `run` elements `times` times.
    Repeat {
        /// The length of a run.
        run: usize,
        /// The copies made of it.
        times: usize,
    },
    /// Adds up each `times` consecutive runs of `run` elements into one.
    Fold {
        /// The length of a run.
        run: usize,
        /// The runs in a sum.
        times: usize,
    },
    /// Reads a logit for each expert, and writes each row's experts and their shares, as [`Route`](crate::Route) says.
    /// A second input gives the experts.
    Route {
        /// The number of experts that each row uses.
        top_k: usize,
        /// Whether the chosen experts' scores are made to sum to one.
        normalize: bool,
        /// How logits become scores and shares.
        scoring: Scoring,
    },
    /// Reads rows (one a token, or one for each of its experts) and expert numbers, and writes one product an expert.
    ExpertMatMul(WeightIdx),
    /// Reads routed rows and expert numbers, and adds to each row its expert's vector.
    ExpertBias(WeightIdx),
    /// Reads routed rows and their shares, and writes one sum a token.
    WeightedSum,
    /// Keeps the rows that the step wants results for, packed.
    Select,
    /// For each of those rows, the mean of all rows of its sequence.
    MeanPool,
}

impl Op {
    /// Its name in an architecture's file.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Ngrams(_) => "ngrams",
            Self::AddEmbedding(_, Lookup::Position { .. }) => "add_position",
            Self::AddEmbedding(_, Lookup::TokenType) => "add_token_type",
            Self::RmsNorm(_) => "rms_norm",
            Self::LayerNorm(_) => "layer_norm",
            Self::MatMul(_) => "matmul",
            Self::HeadMatMul(_) => "head_matmul",
            Self::Rope(_) => "rope",
            Self::Attention(_) => "attention",
            Self::BidirectionalAttention { .. } => "bidirectional_attention",
            Self::Index(_) => "index",
            Self::Convolve(_) => "convolve",
            Self::Compress(_) => "compress",
            Self::Delta(DeltaRule { per_channel: true, .. }) => "kda",
            Self::Delta(DeltaRule { skip: None, .. }) => "delta",
            Self::Delta(_) => "mamba2",
            Self::StoreHidden(_) => "store_hidden",
            Self::LoadHidden(..) => "load_hidden",
            Self::Concat => "concat",
            Self::Add => "add",
            Self::Mul => "mul",
            Self::Scale(_) => "scale",
            Self::Bias(_) => "bias",
            Self::Gain(_) => "gain",
            Self::Activate(Activation::Silu) => "silu",
            Self::Activate(Activation::Gelu) => "gelu",
            Self::Activate(Activation::GeluErf) => "gelu_erf",
            Self::Activate(Activation::Sigmoid) => "sigmoid",
            Self::Activate(Activation::SquaredRelu) => "squared_relu",
            Self::Activate(Activation::SignedRoot) => "signed_root",
            Self::Activate(Activation::SqrtSoftplus) => "sqrt_softplus",
            Self::Activate(Activation::SoftCap(_)) => "soft_cap",
            Self::Swiglu(Swiglu::Clamped { .. }) => "clamped_swiglu",
            Self::Swiglu(Swiglu::Capped { .. }) => "capped_swiglu",
            Self::L2Clip { .. } => "l2_clip",
            Self::LogScale { .. } => "log_scale",
            Self::AttentionPool(_) => "attention_pool",
            Self::Mix { .. } => "mix",
            Self::Sinkhorn { .. } => "sinkhorn",
            Self::Slice { .. } => "slice",
            Self::Repeat { .. } => "repeat",
            Self::Fold { .. } => "fold",
            Self::Route { .. } => "route",
            Self::ExpertMatMul(_) => "expert_matmul",
            Self::ExpertBias(_) => "expert_bias",
            Self::WeightedSum => "weighted_sum",
            Self::Select => "select",
            Self::MeanPool => "mean_pool",
        }
    }

    /// The weights that it reads.
    pub fn weights(&self) -> Vec<WeightIdx> {
        match *self {
            Self::Embed(weight)
            | Self::AddEmbedding(weight, _)
            | Self::MatMul(weight)
            | Self::HeadMatMul(weight)
            | Self::ExpertMatMul(weight)
            | Self::Bias(weight)
            | Self::Gain(weight)
            | Self::AttentionPool(weight)
            | Self::ExpertBias(weight) => vec![weight],
            Self::Ngrams(ngrams) => vec![ngrams.table],
            Self::RmsNorm(norm) | Self::LayerNorm(norm) => vec![norm.weight],
            Self::Rope(rope) => vec![rope.frequencies],
            Self::Attention(attention) => attention.sinks.into_iter().chain(attention.distances).collect(),
            Self::Index(indexer) => indexer.mean.iter().flat_map(|it| [it.norm.weight, it.rope.frequencies]).collect(),
            Self::Compress(compressor) => vec![compressor.position_bias],
            Self::Convolve(convolution) => [convolution.taps].into_iter().chain(convolution.bias).collect(),
            Self::Delta(rule) => [rule.rate_bias, rule.decay].into_iter().chain(rule.skip).collect(),
            Self::Route { scoring, .. } => scoring.bias.into_iter().chain(scoring.factors).collect(),
            Self::StoreHidden(_)
            | Self::LoadHidden(..)
            | Self::Concat
            | Self::Add
            | Self::Mul
            | Self::Scale(_)
            | Self::Activate(_)
            | Self::Swiglu(_)
            | Self::L2Clip { .. }
            | Self::LogScale { .. }
            | Self::Mix { .. }
            | Self::Sinkhorn { .. }
            | Self::Slice { .. }
            | Self::Repeat { .. }
            | Self::Fold { .. }
            | Self::WeightedSum
            | Self::BidirectionalAttention { .. }
            | Self::MeanPool
            | Self::Select => Vec::new(),
        }
    }
}

/// Which of a table's vectors a row takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// That of its position.
    Position {
        /// The vector of position 0.
        first: usize,
    },
    /// That of its token's type, which tells the texts of a pair apart.
    TokenType,
}

/// `x * weight / sqrt(mean(x * x) + epsilon)`, over each run of `run` elements. The gains repeat along the row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Norm {
    /// The gains, for one run or for several.
    pub weight: WeightIdx,
    /// Added to the mean square.
    pub epsilon: f32,
    /// The number of elements that are normalised together.
    pub run: usize,
}

/// A rotary position embedding: pair `i` of each head turns by `position * frequencies[i]` radians. The pairs are at
/// the start of the head, and what follows them is left as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// A frequency for each pair, with any scaling applied.
    pub frequencies: WeightIdx,
    /// Which elements form pair `i`.
    pub pairing: Pairing,
    /// The width of a head.
    pub head_dim: usize,
    /// The factor on the pairs, which YaRN raises above 1.
    pub magnitude: f32,
    /// What is added to a row's position.
    pub offset: i32,
}

/// Which elements of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + pairs`.
    Halves,
}

/// A function of one number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU, in its approximation by `tanh`.
    Gelu,
    /// Exact GELU: `x * (1 + erf(x / sqrt(2))) / 2`.
    GeluErf,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `max(x, 0)` squared.
    SquaredRelu,
    /// `sign(x) * sqrt(max(|x|, 1e-6))`.
    SignedRoot,
    /// `sqrt(ln(1 + exp(x)))`.
    SqrtSoftplus,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

/// A SwiGLU whose result is bounded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Swiglu {
    /// `g * sigmoid(alpha * g) * (u + offset)`, where `g` is the gate cut off above `limit`, and `u` the up at `±limit`.
    Clamped {
        /// The sigmoid's steepness.
        alpha: f32,
        /// Where both are cut off.
        limit: f32,
        /// Added to the up.
        offset: f32,
    },
    /// `soft_cap(gate) * sigmoid(gate) * soft_cap(up)`.
    Capped {
        /// The [soft cap](Activation::SoftCap) of the gate.
        gate: f32,
        /// That of the up.
        up: f32,
    },
}

/// Causal attention with grouped queries, over the positions that its state keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// The keys and values.
    pub state: StateIdx,
    /// Whether it stores the rows' own first. If not, an earlier layer has.
    pub stores: bool,
    /// The factor on scores before the softmax.
    pub scale: f32,
    /// For each head, one more score in its softmax, whose value is zero.
    pub sinks: Option<WeightIdx>,
    /// Whether each row has such scores of its own, from an edge.
    pub row_sinks: bool,
    /// For a relative position bias: a vector for each distance from 0. Each head has a short query of its own, whose
    /// product with that vector adds to the scaled score. Keys that are further away get no bias.
    pub distances: Option<WeightIdx>,
    /// Whether a row sees only the groups that an [`Indexer`] chose for it, and the positions after its last whole
    /// group. Where there are `compressed` keys, it is those that are chosen.
    pub sparse: bool,
    /// Whether each head has a second query, whose product with the value adds to the score. That is multi-head latent
    /// attention (MLA), with the keys' up-projection absorbed into the queries: the value is the latent.
    pub latent: bool,
    /// Whether each value is its own key, and is stored once. The state's keys then have no elements.
    pub shared_kv: bool,
    /// With shared keys and values in a window: one more for each whole group of positions, which a row sees however
    /// far back it lies. A group's last row gives it.
    pub compressed: Option<StateIdx>,
}

impl Attention {
    /// The names of the edges that may follow the queries, keys and values, in their order.
    pub(crate) const OPTIONAL_EDGES: [&str; 5] = ["latent", "relative", "row_sinks", "compressed", "among"];

    /// Of a node's inputs: the queries for the values, those for the distances, the sinks, the compressed keys, and the
    /// groups seen.
    pub fn optional_edges<T>(&self, inputs: impl IntoIterator<Item = T>) -> [Option<T>; 5] {
        let mut rest = inputs.into_iter().skip(if self.stores { 1 + self.value_input() } else { 1 });
        [self.latent, self.distances.is_some(), self.row_sinks, self.compressed.is_some(), self.sparse]
            .map(|has| has.then(|| rest.next())?)
    }

    /// Which of a node's inputs has the values that it stores.
    pub fn value_input(&self) -> usize {
        if self.shared_kv { 1 } else { 2 }
    }
}

/// Chooses the groups of positions that a row attends to.
///
/// A group's score is the sum over the query's heads of `weight * max(query . key, 0)`. Of the groups that are whole at
/// a row, the `top` best are written in rising order, the earlier preferred among equals. Where there are fewer, zeros
/// follow them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Indexer {
    /// The groups' keys.
    pub state: StateIdx,
    /// The width of a key.
    pub head_dim: usize,
    /// How a group's key is made, unless it is that of the group's last row.
    pub mean: Option<MeanKey>,
    /// Whether an edge gives each head's weight. If not, all are 1.
    pub weighted: bool,
    /// The positions in a group.
    pub group: usize,
    /// The number of groups chosen.
    pub top: usize,
}

/// The mean of a group's keys, normalised, and turned as at its first position.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MeanKey {
    /// What is known of the group that is not yet whole.
    pub pending: StateIdx,
    /// Applied to the mean.
    pub norm: Norm,
    /// Applied after that.
    pub rope: Rope,
}

/// A row that completes a group of positions gets a weighted mean of values, and any other row zeros. Each element has
/// weights of its own: the softmax, over the positions, of its gates plus their position biases.
///
/// The mean may span several groups, as far as they exist. A row then has a part for each, of which the oldest group
/// gives its first.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Compressor {
    /// The last rows of the values, and of the gates.
    pub states: [StateIdx; 2],
    /// A row for each position of a group.
    pub position_bias: WeightIdx,
    /// The positions in a group.
    pub group: usize,
    /// The groups that a mean spans.
    pub spans: usize,
}

/// A causal convolution of each channel. The last tap meets the row itself, and rows before position 0 are zeros.
///
/// Dynamic taps add to these. A row has them for each of some equal groups of channels, and the first meets the row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Convolution {
    /// The last rows.
    pub state: StateIdx,
    /// A row of taps for each channel.
    pub taps: WeightIdx,
    /// Added to each channel's sum.
    pub bias: Option<WeightIdx>,
    /// The positions from one tap to the next.
    pub dilation: usize,
}

/// The gated delta rule. Each value head keeps a matrix `S`, and for each row in turn:
///
/// ```text
/// k = key / |key|,  q = query / |query| / sqrt(key_dim),  where |x| = sqrt(x . x + 1e-6)
/// S = S * exp(decay * softplus(rate + rate_bias))
/// S = S + outer(k, sigmoid(strength) * (value - k S))
/// output = q S
/// ```
///
/// Mamba-2 is the same recurrence without the correction. Its `C`, `B` and `x` are the query, the key and the value:
///
/// ```text
/// dt = softplus(rate + rate_bias)
/// S = S * exp(decay * dt) + outer(key, dt * value)
/// output = query S + skip * value
/// ```
///
/// Kimi delta attention (KDA) has a rate and a bias for each element of a key, by which that row of `S` fades.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeltaRule {
    /// The matrices.
    pub state: StateIdx,
    /// One for each rate.
    pub rate_bias: WeightIdx,
    /// One for each value head, and negative.
    pub decay: WeightIdx,
    /// One for each value head. Only Mamba-2 has them.
    pub skip: Option<WeightIdx>,
    /// The number of query and key heads.
    pub key_heads: usize,
    /// Their width.
    pub key_dim: usize,
    /// The number of value heads: a multiple of `key_heads`.
    pub value_heads: usize,
    /// Their width.
    pub value_dim: usize,
    /// Whether value heads take the key heads in turn. If not, neighbours share one.
    pub tiled: bool,
    /// Whether it is KDA.
    pub per_channel: bool,
    /// In KDA, unless it is 0: the exponent is `-bound * sigmoid(-decay * (rate + rate_bias))` instead.
    pub bound: f32,
}

impl DeltaRule {
    /// The number of rates in a row.
    pub fn rates(&self) -> usize {
        self.value_heads * if self.per_channel { self.key_dim } else { 1 }
    }

    /// Where the queries, the keys and the values start in a row. Mamba-2 has them in the opposite order.
    pub fn starts(&self) -> [usize; 3] {
        let (keys, values) = (self.key_heads * self.key_dim, self.value_heads * self.value_dim);
        if self.skip.is_some() { [values + keys, values, 0] } else { [0, keys, 2 * keys] }
    }

    /// The key head that a value head uses.
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.tiled { value_head % self.key_heads } else { value_head / (self.value_heads / self.key_heads) }
    }
}

/// How a router's logits become scores, by which experts are chosen, and shares.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scoring {
    /// What makes a score of each logit. Without it, scores are a softmax.
    pub function: Option<Activation>,
    /// Added to a function's scores for the choice, but not for the shares.
    pub bias: Option<WeightIdx>,
    /// The number of equal groups that the experts are in. A group's score is the sum of its best two scores, or in
    /// a softmax its best.
    pub groups: usize,
    /// A row chooses only from so many of the best groups.
    pub top_groups: usize,
    /// A last factor on each expert's share.
    pub factors: Option<WeightIdx>,
    /// A last factor on all shares.
    pub scale: f32,
}

/// A table of n-grams. A token's result is one of its rows for each head of the hash, side by side.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NgramTable {
    /// The last tokens.
    pub state: StateIdx,
    /// The table, which is too large for any device, and is read where it is mapped.
    pub table: WeightIdx,
    /// An index into [`Circuit::ngram_hashes`](crate::Circuit::ngram_hashes).
    pub hash: usize,
}

/// Finds the rows of an [`NgramTable`]. The heads are in equal groups, for n-grams of 2 tokens, of 3, and so on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NgramHash {
    /// One for each token of the longest n-gram, the latest first. The products are joined by exclusive or.
    pub multipliers: Vec<u64>,
    /// For each head, the number of its rows, modulo which it takes the hash.
    pub sizes: Vec<u64>,
    /// For each head, its first row.
    pub offsets: Vec<u64>,
    /// The token that stands for all before the sequence, and for all before its own last occurrence.
    pub boundary: u32,
}
