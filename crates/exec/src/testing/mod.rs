//! Small models with random weights, for the tests of this crate and of others.
//!
//! Their attention is sharp, each block changes the residual stream by about its own size, and no norm gain is one, so
//! that a wrong rotation, expert or gain shows in the result.
//!
//! ```
//! use dwell_exec::testing::RandomModel;
//! use dwell_formats::Format;
//!
//! let model = RandomModel { layers: 1, ..RandomModel::new("qwen3moe") }.with_format(Format::Q8_0);
//! assert_eq!(model.program().vocabulary(), model.vocabulary);
//! ```

mod families;
mod tokenizer;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dwell_circuit::{Architecture, NodeIdx};
use dwell_formats::Format;
use dwell_model::testing::GgufWriter;
use dwell_model::{Bytes, Checkpoint};

use crate::{Outline, Program};

/// A model to make. Change any field: the rest follow.
#[derive(Clone, Debug)]
pub struct RandomModel {
    /// Any that is known, by its name in GGUF.
    pub architecture: &'static str,
    /// The number of layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The width of the feed-forward block, or of an expert.
    pub width: usize,
    /// The number of experts. A `llama` with some is Mixtral, and a `gemma4` or `deepseek2` with none has the parts
    /// of the small models. DeepSeek's are in groups of three.
    pub experts: usize,
    /// The number of experts that a token uses.
    pub top_k: usize,
    /// Whether Qwen's shares are a softmax over the chosen experts alone, DeepSeek V2's scores are sigmoids, and
    /// KDA's decay has a bound.
    pub normalize: bool,
    /// At least 258: a token for each byte, `<|im_start|>`, `<|im_end|>` (the end token), then short words.
    pub vocabulary: usize,
    /// How many of the last of those have no text.
    pub padding: usize,
    /// The context length.
    pub context: usize,
    /// The positions that a windowed layer sees.
    pub window: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// Whether it has a head for multi-token prediction: after its layers or, in `gemma4`, as an [assistant](Self::assistant).
    pub has_mtp: bool,
    /// GGUF's `pooling_type`, for `bert` and `qwen3`: 0 for none, 1 for the mean, 2 for the first token, 3 for the last, and
    /// 4 for a reranker.
    pub pooling: u32,
    /// The matrices take these in turn. One whose rows a format does not suit gets `Q8_0`, or else `F16`.
    pub formats: Vec<Format>,
    /// Formats for the tensors whose names contain these texts, which overrule `formats` and a router's `F32`.
    pub overrides: Vec<(&'static str, Format)>,
    /// Decides the weights.
    pub seed: u64,
}

/// One tensor of a [`RandomModel`], before it is encoded.
#[derive(Clone, Debug)]
pub struct RandomTensor {
    /// Its name in GGUF.
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// Row by row.
    pub values: Vec<f32>,
}

impl RandomModel {
    /// Two layers in `F32`, whose rows suit every format.
    pub fn new(architecture: &'static str) -> Self {
        Self {
            architecture,
            layers: 2,
            hidden: 256,
            heads: 4,
            kv_heads: 2,
            head_dim: 64,
            width: 256,
            experts: match architecture {
                "bert" | "gemma3" | "granite" | "llama" | "phi3" | "qwen2" | "qwen3" | "qwen35" => 0,
                "deepseek2" => 12,
                _ => 4,
            },
            top_k: 2,
            normalize: true,
            vocabulary: 301,
            padding: 0,
            context: 1024,
            window: 24,
            tied: architecture == "granitemoe",
            has_mtp: false,
            pooling: u32::from(architecture == "bert"),
            formats: vec![Format::F32],
            overrides: Vec::new(),
            seed: 1,
        }
    }

    /// Gives all matrices but the routers one format.
    #[must_use]
    pub fn with_format(self, format: Format) -> Self {
        Self { formats: vec![format], ..self }
    }

    /// Its tensors.
    pub fn tensors(&self) -> Vec<RandomTensor> {
        let mut random = Random(self.seed);
        // A matrix multiplies the size of its input by `gain`; a vector lies within 40% of `gain`.
        let fill = |(name, shape, gain): families::Wanted| {
            let (mean, spread) = match shape[..] {
                [.., _, columns] => (0.0, gain * (6.0 / columns as f32).sqrt()),
                _ => (gain, 0.4 * gain),
            };
            let value = |at: usize| match name.contains("tid2eid") {
                true => ((at / self.top_k * 7 / 3 + at % self.top_k) % self.experts) as f32,
                false => mean + spread * random.signed(),
            };
            let values = (0..shape.iter().product()).map(value).collect();
            RandomTensor { name, shape, values }
        };
        self.wanted().into_iter().map(fill).collect()
    }

    /// Its GGUF file, to which a test may still add keys and tensors.
    pub fn gguf(&self) -> GgufWriter {
        self.gguf_of(self.tensors())
    }

    /// The same, with these tensors in place of its own.
    pub fn gguf_of(&self, tensors: Vec<RandomTensor>) -> GgufWriter {
        let mut file = self.settings();
        tokenizer::describe(&mut file, self.vocabulary, self.padding);
        let mut turns = self.formats.iter().copied().cycle();
        for RandomTensor { name, shape, values } in tensors {
            let wanted = match self.overrides.iter().find(|(text, _)| name.contains(text)) {
                Some(&(_, format)) => Some(format),
                None if name.contains("tid2eid") => Some(Format::I32),
                None if shape.len() == 1
                    || ["gate_inp", "bias", "conv", "_ape"].iter().any(|part| name.contains(part)) =>
                {
                    Some(Format::F32)
                }
                None => turns.next(),
            };
            let suits = |format: &Format| format.row_bytes(shape[shape.len() - 1]).is_some();
            file.tensor(
                &name,
                wanted.into_iter().chain([Format::Q8_0]).find(suits).unwrap_or(Format::F16),
                &shape,
                &values,
            );
        }
        file
    }

    /// The side file of a `gemma4` with a head. Its two layers are like the model's first.
    pub fn assistant(&self) -> Option<GgufWriter> {
        let assistant =
            Self { architecture: "gemma4-assistant", layers: 2, has_mtp: false, tied: true, seed: 9, ..self.clone() };
        (self.has_mtp && self.architecture == "gemma4").then(|| Self { experts: 0, ..assistant }.gguf())
    }

    /// Writes its GGUF file.
    pub fn write(&self, path: impl AsRef<Path>) -> std::io::Result<()> {
        self.gguf().write(path)
    }

    /// It, loaded, with its head for multi-token prediction if it has one.
    pub fn program(&self) -> Arc<Program> {
        let checkpoint = open(&self.gguf());
        let side = self.assistant().map(|file| open(&file));
        let outline = Outline::load(&checkpoint, None).expect("the model is valid");
        let outline = outline.with_head(&checkpoint, side.as_ref()).expect("so is its head").unwrap_or(outline);
        Arc::new(outline.into_program().expect("nothing is converted"))
    }
}

/// The known architectures whose models generate text.
pub fn decoders() -> impl Iterator<Item = &'static str> {
    Architecture::known().into_iter().filter(|&name| name != "bert")
}

/// Opens a GGUF file by way of a temporary one, which is removed once it is mapped.
pub fn open(file: &GgufWriter) -> Checkpoint {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let name = format!("dwell-test-{}-{}.gguf", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    let path = std::env::temp_dir().join(name);
    file.write(&path).expect("the temporary folder is writable");
    let checkpoint = Checkpoint::open(&path);
    std::fs::remove_file(&path).expect("a mapped file can be removed");
    checkpoint.expect("the file is well formed")
}

/// A program that is wrong on purpose: `change` has had the matrices of the weight `name`, and left their sizes alone.
pub fn with_changed_weight(program: &Program, name: &str, change: impl FnOnce(&mut [Bytes])) -> Arc<Program> {
    let mut program = program.clone();
    let weight = program.weights.iter_mut().find(|weight| weight.name == name).expect("there is such a weight");
    let lens = Vec::from_iter(weight.matrices.iter().map(Bytes::len));
    change(&mut weight.matrices);
    assert!(weight.matrices.iter().map(Bytes::len).eq(lens), "a matrix changed its size");
    Arc::new(program)
}

/// A program whose stages, on the reference executor, leave a node out.
pub fn without_node(program: &Program, node: NodeIdx) -> Arc<Program> {
    let mut program = program.clone();
    program.stages.iter_mut().for_each(|stage| stage.nodes.retain(|&other| other != node));
    Arc::new(program)
}

/// A seeded stream of numbers, from a linear congruential generator's high bits.
#[derive(Clone, Debug)]
pub struct Random(pub u64);

impl Random {
    /// A number from 0 up to, but not including, `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }

    /// A number between -1 and 1, likelier near 0, with a variance of 1/6.
    pub fn signed(&mut self) -> f32 {
        (self.below(1 << 20) as f32 - self.below(1 << 20) as f32) / (1 << 20) as f32
    }
}
