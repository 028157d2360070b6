//! The tables of an architecture's file. Users store such files, so a key may be added here but never taken away.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Container, ModelBuffer};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Definition {
    pub(crate) name: String,
    #[serde(default)]
    pub(crate) aliases: Vec<String>,
    pub(crate) layers: Vec<LayerKind>,
    pub(crate) r#loop: Option<Loop>,
    pub(crate) layer_prefix: Each<String>,
    pub(crate) wrapper: Option<Wrapper>,
    #[serde(default)]
    pub(crate) ignored_tensors: Ignored,
    pub(crate) dims: BTreeMap<String, Setting>,
    #[serde(default)]
    pub(crate) scalars: BTreeMap<String, Setting>,
    #[serde(default)]
    pub(crate) flags: BTreeMap<String, Setting>,
    #[serde(default)]
    pub(crate) layer_settings: BTreeMap<String, Setting>,
    pub(crate) rope: Option<RopeSettings>,
    /// For some layers. Each was laid over `rope`.
    #[serde(default)]
    pub(crate) ropes: Vec<RopeSettings>,
    pub(crate) ngrams: Option<NgramSettings>,
    pub(crate) mtp: Option<Mtp>,
    #[serde(default)]
    pub(crate) refuse: BTreeMap<String, Refusal>,
    pub(crate) weights: BTreeMap<String, WeightEntry>,
    #[serde(default)]
    pub(crate) layer_weights: BTreeMap<String, WeightEntry>,
    pub(crate) blocks: BTreeMap<String, Block>,
}

/// The layers from `start` up to `end` run `passes` times in all, with the same weights and states of their own.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Loop {
    pub(crate) start: String,
    pub(crate) end: String,
    pub(crate) passes: String,
}

/// The head for multi-token prediction. It counts as the layer after the last, unless it is an assistant.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Mtp {
    /// Whether a model has one.
    pub(crate) when: Option<String>,
    pub(crate) blocks: Vec<String>,
    /// If it is not that of the other layers.
    pub(crate) layer_prefix: Option<Each<String>>,
    /// The architecture of a side file that is a model of its own.
    pub(crate) assistant: Option<String>,
}

/// Where the safetensors of a multimodal model have their language model.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wrapper {
    /// What may come before its keys.
    pub(crate) settings: Names,
    /// What may come before the names of all its tensors.
    pub(crate) prefix: Option<String>,
    /// What its tensors' names start with when it is alone, and then in each way that it may be wrapped.
    pub(crate) tensors: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Ignored {
    pub(crate) gguf: Names,
    pub(crate) hf: Names,
}

/// Something that differs between the containers.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Each<T> {
    gguf: T,
    hf: T,
}

impl<T> Each<T> {
    pub(crate) fn of(&self, container: Container) -> &T {
        pick(container, &self.gguf, &self.hf)
    }
}

pub(crate) fn pick<T>(container: Container, gguf: T, hf: T) -> T {
    if container == Container::Gguf { gguf } else { hf }
}

/// Spellings of a key or tensor, to be tried in order.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(untagged)]
pub(crate) enum Names {
    One(String),
    Several(Vec<String>),
    #[default]
    None,
}

impl Names {
    pub(crate) fn all(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Several(names) => names,
            Self::None => &[],
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub(crate) enum Literal {
    Flag(bool),
    Number(f64),
    /// An expression, or text to compare with.
    Text(String),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub(crate) enum Fallback {
    Same(Literal),
    Each(Each<Literal>),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Setting {
    pub(crate) gguf: Names,
    pub(crate) hf: Names,
    pub(crate) default: Option<Fallback>,
    pub(crate) max: Option<u64>,
    /// Whether it may be 0, which it is when absent.
    pub(crate) optional: bool,
    /// Makes a text true or false, by whether it is this one.
    pub(crate) is: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Refusal {
    pub(crate) gguf: Names,
    pub(crate) hf: Names,
    pub(crate) unless: Vec<Literal>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PairingName {
    Adjacent,
    Halves,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RopeSettings {
    pub(crate) when: Option<String>,
    pub(crate) dim: String,
    pub(crate) rotated: Setting,
    pub(crate) fraction: Setting,
    pub(crate) pairing: Each<PairingName>,
    pub(crate) base: Setting,
    pub(crate) scaling: Setting,
    /// The scaling of a model that names none.
    pub(crate) untyped: String,
    pub(crate) factor: Setting,
    pub(crate) low_factor: Setting,
    pub(crate) high_factor: Setting,
    pub(crate) original_context: Setting,
    pub(crate) beta_fast: Setting,
    pub(crate) beta_slow: Setting,
    pub(crate) truncate: Setting,
    pub(crate) magnitude: Setting,
    /// An expression. Unless it is 0, YaRN scales whole scores by way of it, and not the pairs that rotate.
    pub(crate) log_multiplier: Option<String>,
    #[serde(default)]
    pub(crate) divisors: Names,
    #[serde(default)]
    pub(crate) short_factors: PairFactors,
    #[serde(default)]
    pub(crate) long_factors: PairFactors,
}

/// LongRoPE's divisor for each pair: a tensor in GGUF, and a list in `config.json`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PairFactors {
    pub(crate) gguf: Names,
    pub(crate) hf: Names,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NgramSettings {
    pub(crate) multipliers: Each<String>,
    pub(crate) sizes: Each<String>,
    pub(crate) offsets: Each<String>,
    pub(crate) boundary: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WeightEntry {
    pub(crate) shape: String,
    pub(crate) gguf: Names,
    pub(crate) hf: Names,
    pub(crate) tie: Option<Tie>,
    pub(crate) exact: bool,
    /// Whether its rows are vectors, and not a matrix.
    pub(crate) vectors: bool,
    /// Makes it a vector of this number or expression, which no tensor holds.
    pub(crate) fill: Option<Literal>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tie {
    pub(crate) to: String,
    pub(crate) when: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LayerKind {
    pub(crate) blocks: Vec<String>,
    pub(crate) when: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Block {
    pub(crate) nodes: Vec<String>,
    pub(crate) state: Option<StateEntry>,
    #[serde(default)]
    pub(crate) outputs: Vec<Output>,
    /// The names of its arguments, where another block calls it.
    #[serde(default = "only_in")]
    pub(crate) takes: Vec<String>,
    /// Weights that a model may have even where no node reads them.
    #[serde(default)]
    pub(crate) spare: Vec<String>,
}

fn only_in() -> Vec<String> {
    vec!["in".into()]
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StateEntry {
    pub(crate) kv_heads: String,
    pub(crate) head_dim: String,
    /// The width of a value, in latent attention.
    pub(crate) latent: Option<String>,
    /// Absent or 0 where the layer attends to all positions.
    pub(crate) window: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Output {
    pub(crate) edge: String,
    pub(crate) binds: Option<BufferName>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BufferName {
    Logits,
    Embeddings,
    Scores,
}

impl BufferName {
    pub(crate) fn buffer(self) -> ModelBuffer {
        match self {
            Self::Logits => ModelBuffer::Logits,
            Self::Embeddings => ModelBuffer::Embeddings,
            Self::Scores => ModelBuffer::Scores,
        }
    }
}
