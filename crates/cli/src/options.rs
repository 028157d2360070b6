//! Options that several commands share.

use std::borrow::Cow;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use dwell_engine::circuit::Architecture;
use dwell_engine::{DeviceChoice, Engine, EngineBuilder, ExecutorChoice, Format, Model, ModelBuilder, Speculation};
use dwell_runtime::{Device, Engine as DeviceKind, Fabric};

use crate::output::{Failure, Result};
use crate::progress::Progress;
use crate::{text, units};

pub(crate) const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelOptions {
    /// A name from `dwell list`, a GGUF file, a folder of safetensors, or a Hugging Face repository: owner/repo[:QUANT]
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    pub(crate) model: PathBuf,
    #[command(flatten)]
    pub(crate) load: LoadOptions,
}

/// How to open a model, whichever it is.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct LoadOptions {
    /// Quantise a safetensors model while loading it
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    quantize: Option<Quantize>,
    /// Data type of the KV cache; q8_0 uses about half the memory
    #[arg(long, value_name = "FORMAT", ignore_case = true, default_value = "f16")]
    kv_cache: KvCache,
    /// Extend the model's training context by FACTOR, with YaRN RoPE scaling
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    yarn: Option<f64>,
    /// Original context size for --yarn [default: from the model]
    #[arg(long, value_name = "N", requires = "yarn", value_parser = positive, allow_negative_numbers = true)]
    yarn_original_ctx: Option<usize>,
    /// Use this architecture file (TOML) instead of a built-in one
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    #[arg(value_parser = PathBufValueParser::new().try_map(|path| architecture(&path)))]
    architecture: Option<Architecture>,
}

fn architecture(path: &Path) -> std::result::Result<Architecture, String> {
    match text::read(path) {
        Ok(text) => Architecture::parse(&text).map_err(|error| error.to_string()),
        Err(Failure::Error(message)) => Err(message),
        Err(Failure::BrokenPipe) => unreachable!("nothing is written"),
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum KvCache {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Quantize {
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_k")]
    Q4K,
}

impl ModelOptions {
    pub(crate) fn open(&self) -> Result<Model> {
        self.load.open(&self.model, None, Speculation::Auto)
    }

    /// Opens it without downloading its weights.
    pub(crate) fn open_headers(&self) -> Result<Model> {
        let mut progress = Progress::default();
        Ok(self.load.builder(&self.model).open_headers(|event| progress.show(event))?)
    }

    /// As the user gave it.
    pub(crate) fn name(&self) -> Cow<'_, str> {
        self.model.to_string_lossy()
    }
}

impl LoadOptions {
    /// Opens a model with this chat template, if there is one, in place of its own.
    pub(crate) fn open(&self, name: &Path, template: Option<String>, speculation: Speculation) -> Result<Model> {
        let builder = template.into_iter().fold(self.builder(name).speculate(speculation), ModelBuilder::chat_template);
        let mut progress = Progress::default();
        Ok(builder.open(|event| progress.show(event))?)
    }

    /// Without the options that suit only some models.
    pub(crate) fn for_any_model(&self) -> Self {
        Self { quantize: None, kv_cache: self.kv_cache, yarn: None, yarn_original_ctx: None, architecture: None }
    }

    pub(crate) fn builder(&self, name: &Path) -> ModelBuilder {
        let builder = self.architecture.iter().cloned().fold(Model::builder(name), ModelBuilder::architecture);
        let builder = match self.quantize {
            Some(Quantize::Q8_0) => builder.quantize(Format::Q8_0),
            Some(Quantize::Q4K) => builder.quantize(Format::Q4K),
            None => builder,
        };
        let builder = builder.kv_cache(match self.kv_cache {
            KvCache::F16 => Format::F16,
            KvCache::Q8_0 => Format::Q8_0,
        });
        self.yarn.into_iter().fold(builder, |all, factor| all.yarn(factor, self.yarn_original_ctx))
    }
}

/// A model's name as it was given, or of a path, the last part without the extension of a GGUF file.
pub(crate) fn short_name(name: &Path) -> String {
    let is_gguf = name.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    let last = if is_gguf { name.file_stem() } else { name.file_name() };
    last.filter(|_| name.exists()).unwrap_or(name.as_os_str()).to_string_lossy().into()
}

/// For the commands that apply a chat template.
#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct TemplateOptions {
    /// Use this Jinja chat template instead of the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
}

impl TemplateOptions {
    pub(crate) fn read(&self) -> Result<Option<String>> {
        self.chat_template_file.as_deref().map(text::read).transpose()
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceOptions {
    /// Device: auto, cpu, cuda[:N], vulkan[:N] or metal[:N]
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// CPU threads [default: one per core]
    #[arg(short, long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    threads: Option<usize>,
    /// Maximum GPU memory (VRAM) to use, such as 8G or 5600MiB [default: all free memory]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    gpu_memory: Option<u64>,
    /// Offload experts to RAM, and cache this much of them on the GPU [default: automatic]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    expert_cache: Option<u64>,
    /// Maximum RAM for experts; the rest are read from disk on demand [default: all free RAM]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    host_memory: Option<u64>,
    /// Maximum RAM to pin (page-lock) for offloaded experts [default: automatic]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, allow_hyphen_values = true)]
    pin_budget: Option<u64>,
    /// Make runs with the same seed identical even when experts are offloaded (slower)
    #[arg(long)]
    deterministic: bool,
}

impl DeviceOptions {
    /// Refuses a GPU that was asked for and is not there, so that no model is downloaded for it.
    pub(crate) fn check(&self) -> Result {
        let Some((kind, ordinal)) = self.device.gpu() else { return Ok(()) };
        // Opening a GPU takes time and memory, so that is left to say why one is not listed.
        let list = |fabric: Fabric| if kind == DeviceKind::Gpu { fabric.gpus() } else { fabric.portable_gpus(kind) };
        if Fabric::resolve().and_then(list).is_ok_and(|cards| ordinal < cards.len()) {
            return Ok(());
        }
        let refuse = |error| Failure::Error(format!("{error}; or use --device cpu"));
        Device::open(kind, ordinal).map(drop).map_err(refuse)
    }

    /// Loads an engine on the chosen device, showing progress.
    pub(crate) fn load(&self, builder: EngineBuilder) -> Result<Engine> {
        let mut progress = Progress::default();
        Ok(self.apply(builder).load(|event| progress.show(event))?)
    }

    fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        let builder = builder.device(self.device).deterministic(self.deterministic);
        let builder = self.threads.into_iter().fold(builder, EngineBuilder::threads);
        let builder = self.gpu_memory.into_iter().fold(builder, EngineBuilder::gpu_memory);
        let builder = self.expert_cache.into_iter().fold(builder, EngineBuilder::expert_cache);
        let builder = self.pin_budget.into_iter().fold(builder, EngineBuilder::pin_budget);
        self.host_memory.into_iter().fold(builder, EngineBuilder::host_memory)
    }
}

/// The options of the commands that decode.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DecodeOptions {
    #[command(flatten)]
    device: DeviceOptions,
    /// Executor for single-sequence decoding on a GPU: auto, megakernel or batch
    #[arg(long, default_value = "auto")]
    executor: ExecutorChoice,
}

impl DecodeOptions {
    pub(crate) fn check(&self) -> Result {
        self.device.check()
    }

    pub(crate) fn load(&self, builder: EngineBuilder) -> Result<Engine> {
        self.device.load(builder.executor(self.executor))
    }

    pub(crate) fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        self.device.apply(builder.executor(self.executor))
    }
}

/// The options of the commands that write replies.
#[derive(clap::Args)]
#[command(next_help_heading = "Speculative decoding (changes the speed, never the reply)")]
pub(crate) struct SpeculationOptions {
    /// Draft several tokens, from the context or with the model's MTP head, and verify them in one step: auto or off
    #[arg(long, value_name = "MODE", default_value = "auto")]
    pub(crate) speculate: Speculation,
    #[command(flatten)]
    pub(crate) drafts: DraftOptions,
}

impl SpeculationOptions {
    /// `draft` is what [`DraftOptions::open`] gave.
    pub(crate) fn apply(&self, builder: EngineBuilder, draft: Option<&Model>) -> EngineBuilder {
        self.drafts.apply(builder.speculate(self.speculate), draft)
    }
}

#[derive(clap::Args)]
pub(crate) struct DraftOptions {
    /// Draft with this smaller model, which must have the same vocabulary
    #[arg(long, value_name = "MODEL")]
    pub(crate) draft: Option<PathBuf>,
    /// Tokens to draft in each step, from 1 to 7 [default: adaptive]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=7))]
    draft_tokens: Option<u8>,
}

impl DraftOptions {
    /// Opens the draft model, if there is one. It needs no head of its own.
    pub(crate) fn open(&self, load: &LoadOptions) -> Result<Option<Model>> {
        self.draft.as_deref().map(|name| load.for_any_model().open(name, None, Speculation::Off)).transpose()
    }

    pub(crate) fn apply(&self, builder: EngineBuilder, draft: Option<&Model>) -> EngineBuilder {
        let builder = draft.into_iter().fold(builder, EngineBuilder::draft_model);
        self.draft_tokens.map(usize::from).into_iter().fold(builder, EngineBuilder::draft_tokens)
    }
}

/// Parses a whole number of at least 1.
pub(crate) fn positive(text: &str) -> std::result::Result<usize, &'static str> {
    text.parse().map(NonZeroUsize::get).map_err(|_| "expected a whole number, 1 or more")
}

/// Parses a whole number of at least 0.
pub(crate) fn non_negative<T: std::str::FromStr>(text: &str) -> std::result::Result<T, &'static str> {
    text.parse().map_err(|_| "expected a whole number, 0 or more")
}

/// Parses a number of sequences, so that too many are refused before a model is downloaded.
pub(crate) fn sequences(text: &str) -> std::result::Result<usize, &'static str> {
    positive(text).ok().filter(|&count| count <= 256).ok_or("expected a whole number, from 1 to 256")
}
