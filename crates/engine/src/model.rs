//! A model's files, opened and checked, before any device holds them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use dwell_circuit::{Architecture, Circuit, Error as Refusal, Options, Report, Stage};
use dwell_exec::{Capacity, Error as Exec, Outline, Program};
use dwell_formats::Format;
use dwell_model::{Checkpoint, Container, Download, Library, Modelfile, Source, Value, head_beside};
use dwell_text::{ChatTemplate, Tokenizer};

use crate::error::Cause;
use crate::{Error, Event, Result, Sampling, Speculation, Task};

/// A model's weights, circuit and tokenizer. Clones share them.
///
/// The tokenizer and the chat template are read when first used, so a model that lacks them can still be timed.
#[derive(Clone)]
pub struct Model(Arc<Parts>);

struct Parts {
    /// As it was asked for.
    name: PathBuf,
    checkpoint: Checkpoint,
    outline: Outline,
    quantize: Option<Format>,
    program: OnceLock<Arc<Program>>,
    tokenizer: OnceLock<Tokenizer>,
    template: OnceLock<Option<ChatTemplate>>,
    sampling: OnceLock<Sampling>,
}

/// Options for opening a [`Model`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ModelBuilder {
    name: PathBuf,
    quantize: Option<Format>,
    chat_template: Option<String>,
    architecture: Option<Architecture>,
    options: Options,
    speculation: Speculation,
}

impl ModelBuilder {
    /// Builds the circuit from this architecture, as [`Architecture::parse`] reads it from a file, and not from one that
    /// is built in. It must [describe](Architecture::describes) the model.
    pub fn architecture(mut self, architecture: Architecture) -> Self {
        self.architecture = Some(architecture);
        self
    }

    /// Uses this Jinja template for chats, in place of the model's own.
    pub fn chat_template(mut self, source: impl Into<String>) -> Self {
        self.chat_template = Some(source.into());
        self
    }

    /// Quantises the matrices of safetensors to this format when an engine first loads them. A GGUF file is refused.
    pub fn quantize(mut self, format: Format) -> Self {
        self.quantize = Some(format);
        self
    }

    /// Keeps keys and values as [`Format::F16`], the default, or as [`Format::Q8_0`] in about half the memory.
    pub fn kv_cache(mut self, format: Format) -> Self {
        self.options = self.options.kv_cache(format);
        self
    }

    /// Stretches the context by YaRN, to `factor` times the one that the model was trained for. That is
    /// `original_context`, or else what the model says. It replaces any YaRN of the model's own.
    pub fn yarn(mut self, factor: f64, original_context: Option<usize>) -> Self {
        self.options = self.options.yarn(factor, original_context);
        self
    }

    /// With [`Speculation::Off`], a new download leaves out the side file of the model's head for multi-token prediction.
    pub fn speculate(mut self, speculation: Speculation) -> Self {
        self.speculation = speculation;
        self
    }

    /// Finds or downloads the files, and checks them against their architecture. They must then stay as they are: see
    /// [`Model::open`]. A model that is not supported is refused from its headers, before its weights are downloaded.
    pub fn open(self, mut report: impl FnMut(Event<'_>)) -> Result<Model> {
        let library = Library::from_environment();
        let checkpoint = library.open_headers(&self.name, &mut downloading(&mut report))?;
        if !checkpoint.is_header_only() {
            return self.build(checkpoint);
        }
        self.outline(&checkpoint)?;
        let path = library.locate(&self.name, &mut downloading(&mut report))?;
        let wants_head = self.speculation != Speculation::Off;
        let (source, model) = (library.resolve(&self.name)?, self.build(Checkpoint::open(&path)?)?);
        if let (Source::Hub(name), true) = (source, wants_head && model.lacks_its_head()) {
            let outcome = library.hub().download_head(&name, &mut downloading(&mut report));
            if let Err(error) = outcome {
                let text = format!("the model's MTP head is not downloaded; `dwell pull {name}` tries again: {error}");
                report(Event::Warning(&text));
            }
        }
        Ok(model)
    }

    /// As [`open`](Self::open), but of a model that is not yet downloaded it fetches only the headers. That is enough
    /// for its circuit, its costs and a [`plan`](crate::EngineBuilder::plan). Loading it into an engine is an error.
    pub fn open_headers(self, mut report: impl FnMut(Event<'_>)) -> Result<Model> {
        let checkpoint = Library::from_environment().open_headers(&self.name, &mut downloading(&mut report))?;
        self.build(checkpoint)
    }

    fn outline(&self, checkpoint: &Checkpoint) -> Result<Outline> {
        let Some(architecture) = &self.architecture else {
            return Ok(Outline::load_with(checkpoint, self.quantize, self.options)?);
        };
        let (ours, theirs) = (architecture.name(), checkpoint.architecture());
        if !architecture.describes(theirs) {
            return Err(Error::option(format!(
                "the architecture file is for {ours:?}, but the model is a {theirs:?}\nhelp: if it is meant for this \
                 model, add {theirs:?} to its aliases"
            )));
        }
        Outline::load_as(architecture, checkpoint, self.quantize, self.options).map_err(|error| match error {
            Exec::Circuit(Refusal::Setting { .. } | Refusal::MissingTensor(_) | Refusal::Unsupported { .. })
            | Exec::Tensor { .. } => Cause::OwnArchitecture(error).into(),
            other => other.into(),
        })
    }

    fn build(self, checkpoint: Checkpoint) -> Result<Model> {
        let outline = self.outline(&checkpoint)?;
        let template = self.chat_template.map(|source| ChatTemplate::with_source(&checkpoint, &source)).transpose()?;
        let template = template.map_or_else(OnceLock::new, |template| Some(template).into());
        let (program, tokenizer, sampling) = Default::default();
        let Self { name, quantize, .. } = self;
        Ok(Model(Arc::new(Parts { name, checkpoint, outline, quantize, program, tokenizer, template, sampling })))
    }
}

impl Model {
    /// Opens a GGUF file, a folder of safetensors, `owner/repo[:QUANT]` from Hugging Face or its cache, or a model
    /// that `dwell list` shows, by its short name.
    ///
    /// The files are mapped, since a model may be larger than memory. Nothing may truncate or rewrite them while the
    /// model or an engine of it lives: as with any mapping, no library can guard against that. Deleting one, or renaming
    /// another over it, is safe.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        Self::builder(name).open(|_| {})
    }

    /// As [`open`](Self::open), with options and progress.
    pub fn builder(name: impl AsRef<Path>) -> ModelBuilder {
        let (name, options, speculation) = (name.as_ref().into(), Options::new(), Speculation::Auto);
        ModelBuilder { name, quantize: None, chat_template: None, architecture: None, options, speculation }
    }

    /// The number of tokens that it gives logits for.
    pub fn vocabulary(&self) -> usize {
        self.circuit().vocabulary()
    }

    /// The number of positions that it was trained for. An encoder reads a text in one step, and so has at most 4,096.
    pub fn context_length(&self) -> usize {
        let signature = self.0.outline.signature();
        let most = if signature.is_bidirectional { Capacity::MAX_ROWS } else { usize::MAX };
        self.circuit().context_length().min(signature.positions).min(most)
    }

    /// The context that an engine gets by default. It is capped, because the KV cache of a model's whole context is
    /// often larger than its weights. An embedding model or a reranker may have been tuned for less than it can take.
    pub fn default_context(&self) -> usize {
        let tuned = self.0.checkpoint.value("modules.Transformer.max_seq_length").and_then(Value::as_u64);
        let tuned = tuned.filter(|&tokens| tokens > 0 && self.task() != Task::Generate);
        self.context_length().min(tuned.unwrap_or(u64::MAX).min(32_768) as usize)
    }

    /// The sampling settings in its files, with [`Sampling::default`] for the rest.
    pub fn sampling(&self) -> Result<Sampling> {
        once(&self.0.sampling, || Sampling::of_model(&self.0.checkpoint)).copied()
    }

    /// Whether [`chat_prompt`](Self::chat_prompt) has a template to use. Base models have none.
    pub fn has_chat_template(&self) -> Result<bool> {
        Ok(self.template()?.is_some())
    }

    /// Its graph.
    pub fn circuit(&self) -> &Circuit {
        self.0.outline.circuit()
    }

    /// The stages that its graph fuses into.
    pub fn stages(&self) -> &[Stage] {
        self.0.outline.stages()
    }

    /// What steps of `rows` rows cost: the stages, the arena and the bytes read for a token.
    pub fn costs(&self, rows: usize) -> Report {
        self.0.outline.report(rows)
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.0.checkpoint
    }

    pub(crate) fn outline(&self) -> &Outline {
        &self.0.outline
    }

    /// With its head for multi-token prediction, if it has one: in its own files, or else in a side file.
    pub(crate) fn with_head(&self) -> Result<Option<Outline>> {
        let side = if self.lacks_its_head() { self.side_file()? } else { None };
        Ok(self.0.outline.with_head(&self.0.checkpoint, side.as_ref())?)
    }

    /// The one that lies beside it, or that would come with its download.
    fn side_file(&self) -> Result<Option<Checkpoint>> {
        let (Parts { name, checkpoint, .. }, library) = (&*self.0, Library::from_environment());
        match head_beside(checkpoint.path()) {
            Some(path) => Ok(Some(Checkpoint::open(&path)?)),
            None if checkpoint.is_header_only() => match library.resolve(name)? {
                Source::Hub(name) => Ok(library.hub().open_head_headers(&name)?),
                _ => Ok(None),
            },
            None => Ok(None),
        }
    }

    /// Whether a side file could give it such a head.
    pub(crate) fn lacks_its_head(&self) -> bool {
        let Parts { checkpoint, outline, .. } = &*self.0;
        checkpoint.container() == Container::Gguf
            && outline.takes_a_head()
            && !matches!(outline.with_head(checkpoint, None), Ok(Some(_)))
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary();
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Cause::UnknownToken { token, vocabulary }.into()),
            None if tokens.is_empty() => Err(Cause::EmptyPrompt.into()),
            None => Ok(()),
        }
    }

    pub(crate) fn check_downloaded(&self) -> Result<()> {
        match self.0.checkpoint.is_header_only() {
            true => Err(dwell_model::Error::NotDownloaded(self.0.checkpoint.path().into()).into()),
            false => Ok(()),
        }
    }

    /// An Ollama model's template may mark its turns with plain text, at which a reply must end too.
    pub(crate) fn stop_strings(&self) -> impl Iterator<Item = &str> {
        self.0.checkpoint.modelfile().into_iter().flat_map(Modelfile::stop)
    }

    pub(crate) fn is_quantized_at_load(&self) -> bool {
        self.0.quantize.is_some()
    }

    /// Quantises on the first call, so that no time is spent on it before an engine needs the weights.
    pub(crate) fn program(&self, threads: Option<usize>, report: &mut dyn FnMut(Event<'_>)) -> Result<Arc<Program>> {
        let convert = || {
            self.0.quantize.into_iter().for_each(|format| report(Event::Quantizing(format)));
            convert(self.0.outline.clone(), threads.filter(|_| self.is_quantized_at_load()))
        };
        once(&self.0.program, convert).cloned()
    }

    /// The program with its final formats, at no cost: a matrix is quantised only by whoever reads it.
    pub(crate) fn unconverted_program(&self) -> Arc<Program> {
        self.0.program.get().cloned().unwrap_or_else(|| Arc::new(self.0.outline.unconverted()))
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        once(&self.0.tokenizer, || Tokenizer::load(&self.0.checkpoint))
    }

    pub(crate) fn chat_template(&self) -> Result<&ChatTemplate> {
        self.task().check(Task::Generate)?;
        self.template()?.ok_or_else(|| Cause::NoChatTemplate(self.0.checkpoint.path().into()).into())
    }

    pub(crate) fn template(&self) -> Result<Option<&ChatTemplate>> {
        if self.task() != Task::Generate {
            return Ok(None);
        }
        once(&self.0.template, || ChatTemplate::load(&self.0.checkpoint)).map(Option::as_ref)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("path", &self.0.checkpoint.path()).finish_non_exhaustive()
    }
}

/// Quantises what is to be, on so many threads or else on all.
pub(crate) fn convert(outline: Outline, threads: Option<usize>) -> Result<Arc<Program>> {
    let into_program = || Ok(Arc::new(outline.into_program()?));
    let Some(threads) = threads else { return into_program() };
    let pool = rayon::ThreadPoolBuilder::new().thread_name(|_| "dwell-quantize".into()).num_threads(threads).build();
    pool.map_err(|error| Error::option(format!("cannot start threads: {error}\nhelp: lower --threads")))?
        .install(into_program)
}

fn downloading(report: &mut impl FnMut(Event<'_>)) -> impl FnMut(Download<'_>) {
    |download| report(Event::Downloading { file: download.file, done: download.done, total: download.total })
}

fn once<T, E: Into<Error>>(cell: &OnceLock<T>, load: impl FnOnce() -> Result<T, E>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => load().map(|value| cell.get_or_init(|| value)).map_err(Into::into),
    }
}

#[cfg(test)]
mod tests {
    use dwell_exec::testing::RandomModel;
    use dwell_model::Hub;
    use dwell_model::testing::hub_server;

    use super::*;
    use crate::{DeviceChoice, Engine, ErrorKind};

    #[test]
    fn a_model_of_headers_alone_is_never_run() {
        let (url, _) = hub_server(vec![("m.gguf", RandomModel::new("qwen3moe").gguf().to_bytes())]);
        let cache = tempfile::tempdir().unwrap();
        let hub = Hub::from_variables(&|name| match name {
            "HF_ENDPOINT" => Some((&url).into()),
            "HF_HOME" => Some(cache.path().into()),
            _ => None,
        });
        let model = Model::builder("a/b").build(hub.open_headers("a/b", &mut |_| {}).unwrap()).unwrap();
        let builder = Engine::builder(&model).device(DeviceChoice::Cpu);
        let error = builder.load(|_| {}).unwrap_err();
        assert!(error.kind() == ErrorKind::Model && error.to_string().contains("only the headers"), "{error}");
    }
}
