//! The options for loading an engine.

use std::sync::Arc;

use dwell_exec::Outline;

use super::fit::LEAST_ROWS;
use crate::error::Cause;
use crate::prefix_cache::disk::CacheDir;
use crate::speculation::MAX_DRAFT;
use crate::{DeviceChoice, Engine, Error, Event, ExecutorChoice, Model, Result, Speculation, Task};

/// Beyond this, an `f32` no longer tells one position from the next.
const MAX_CONTEXT: usize = 1 << 24;
/// Any step has a row for each.
const MAX_SEQUENCES: usize = LEAST_ROWS;

/// Options for loading an [`Engine`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineBuilder {
    pub(super) model: Model,
    pub(super) device: DeviceChoice,
    pub(super) executor: ExecutorChoice,
    pub(super) threads: Option<usize>,
    pub(super) sequences: usize,
    pub(super) context: Option<usize>,
    pub(super) outputs: usize,
    pub(super) host_memory: Option<u64>,
    pub(super) gpu_memory: Option<u64>,
    pub(super) expert_cache: Option<u64>,
    pub(super) pin_budget: Option<u64>,
    pub(super) is_deterministic: bool,
    pub(super) cache_tokens: Option<usize>,
    pub(super) spill_memory: Option<u64>,
    /// Only a service sets it, since only its thread goes on while no reply does.
    pub(crate) cache_dir: Option<CacheDir>,
    pub(super) speculation: Speculation,
    pub(super) draft_tokens: Option<usize>,
    pub(super) draft_model: Option<Model>,
    /// The model followed by its drafter, once a device has been found to have room for one.
    pub(super) with_drafter: Option<Arc<Outline>>,
    #[cfg(feature = "testing")]
    pub(crate) script: Option<crate::testing::Script>,
}

impl EngineBuilder {
    pub(crate) fn new(model: &Model) -> Self {
        Self {
            model: model.clone(),
            device: DeviceChoice::Auto,
            executor: ExecutorChoice::Auto,
            threads: None,
            sequences: 1,
            context: None,
            outputs: 1,
            host_memory: None,
            gpu_memory: None,
            expert_cache: None,
            pin_budget: None,
            is_deterministic: false,
            cache_tokens: None,
            spill_memory: None,
            cache_dir: None,
            speculation: Speculation::Auto,
            draft_tokens: None,
            draft_model: None,
            with_drafter: None,
            #[cfg(feature = "testing")]
            script: None,
        }
    }

    /// Where to run.
    pub fn device(mut self, device: DeviceChoice) -> Self {
        self.device = device;
        self
    }

    /// The executor for single-sequence decoding. The megakernel rules out the CPU.
    pub fn executor(mut self, executor: ExecutorChoice) -> Self {
        self.executor = executor;
        self
    }

    /// The most requests that a [`Service`](crate::Service) runs at once, and the sequences that [`Engine::benchmark`]
    /// runs: from 1, the default, to 256. An embedding model or a reranker always packs up to 256 texts into a step.
    pub fn sequences(mut self, count: usize) -> Self {
        self.sequences = count;
        self
    }

    /// The threads to use on the CPU, alone or beside a GPU. The default is about one for each physical core.
    pub fn threads(mut self, count: usize) -> Self {
        self.threads = Some(count);
        self
    }

    /// The most tokens of a prompt and its reply together. The default is the model's own up to 32,768, or what
    /// fits if the model is larger than the CPU's memory.
    pub fn context(mut self, tokens: usize) -> Self {
        self.context = Some(tokens);
        self
    }

    /// The size of the KV cache, which all sequences and idle prefixes share: at least one context. The default is a
    /// context for each sequence, as far as the GPU's free memory goes, or an eighth of the CPU's.
    pub fn cache_tokens(mut self, tokens: usize) -> Self {
        self.cache_tokens = Some(tokens);
        self
    }

    /// The most bytes of the host's memory that keep prefixes which the KV cache has no room for, and the states from
    /// which recurrent and windowed layers resume. The default is an eighth of the free memory, or up to half if two
    /// states need that.
    pub fn spill_memory(mut self, bytes: u64) -> Self {
        self.spill_memory = Some(bytes);
        self
    }

    /// The most tokens of one step that [`Engine::score`] gets logits for. More than the default, 1, make it faster, and
    /// each takes four bytes for every token of the vocabulary.
    pub fn scored_tokens(mut self, count: usize) -> Self {
        self.outputs = count.max(1);
        self
    }

    /// Holds at most this many bytes of experts in the host's memory, and reads the others from the model's files as
    /// they are chosen, so that a model larger than memory runs. It needs a mixture of experts that is not quantised
    /// at load. By default, a model that does not fit gets what the free memory allows.
    pub fn host_memory(mut self, bytes: u64) -> Self {
        self.host_memory = Some(bytes);
        self
    }

    /// The most memory that the process takes on a GPU, the driver's included. The default is all that is free.
    pub fn gpu_memory(mut self, bytes: u64) -> Self {
        self.gpu_memory = Some(bytes);
        self
    }

    /// Keeps experts on the host, behind a cache of this size on the GPU. By default that happens only if they do not
    /// fit, and the cache takes all the memory that is left.
    pub fn expert_cache(mut self, bytes: u64) -> Self {
        self.expert_cache = Some(bytes);
        self
    }

    /// The most bytes of experts that are pinned, so that a GPU can fetch them. The CPU decodes the misses of the other
    /// layers. The default leaves the system an eighth of the memory. On Windows and under WSL it is at most 40%.
    pub fn pin_budget(mut self, bytes: u64) -> Self {
        self.pin_budget = Some(bytes);
        self
    }

    /// Makes results independent of timing and of what a GPU's cache of experts holds, at some cost in speed. Without
    /// such a cache, they always are.
    pub fn deterministic(mut self, is_deterministic: bool) -> Self {
        self.is_deterministic = is_deterministic;
        self
    }

    /// Whether to use speculative decoding.
    pub fn speculate(mut self, speculation: Speculation) -> Self {
        self.speculation = speculation;
        self
    }

    /// Verifies this many drafted tokens in each step that has them, from 1 to 7. By default the number follows how often
    /// drafts are accepted and what steps cost, down to none.
    pub fn draft_tokens(mut self, count: usize) -> Self {
        self.draft_tokens = Some(count);
        self
    }

    /// Has this smaller model draft, in place of the model's own head for multi-token prediction. It needs the same
    /// vocabulary, but for padding and special tokens.
    pub fn draft_model(mut self, model: &Model) -> Self {
        self.draft_model = Some(model.clone());
        self
    }

    pub(super) fn speculates(&self) -> bool {
        self.speculation == Speculation::Auto && self.model.task() == Task::Generate
    }

    /// Pins the options so that a reload gives the same device, executor and context, or else fails.
    pub(crate) fn for_reload(self, engine: &Engine) -> Self {
        self.device(engine.device_choice).executor(engine.executor).context(engine.context())
    }

    /// Refuses options that no device could meet, and gives the context.
    pub(super) fn check(&self, report: &mut dyn FnMut(Event<'_>)) -> Result<usize> {
        let trained = self.model.context_length();
        let default = self.model.default_context().min(self.cache_tokens.unwrap_or(usize::MAX));
        let context = self.context.unwrap_or(default);
        if !(1..=MAX_CONTEXT).contains(&context) {
            return Err(Error::option(format!(
                "a context of {context} tokens is out of range\nhelp: give from 1 to {MAX_CONTEXT}; this model was \
                 trained for {trained}"
            )));
        }
        if !(1..=MAX_SEQUENCES).contains(&self.sequences) {
            return Err(Error::option(format!(
                "an engine takes from 1 to {MAX_SEQUENCES} sequences, not {}",
                self.sequences
            )));
        }
        if let Some(tokens) = self.cache_tokens.filter(|tokens| !(context..=MAX_CONTEXT).contains(tokens)) {
            return Err(Error::option(format!(
                "a KV cache of {tokens} tokens is out of range\nhelp: give it from the context, {context}, to {MAX_CONTEXT}"
            )));
        }
        if let Some(count) = self.draft_tokens.filter(|count| !(1..=MAX_DRAFT).contains(count)) {
            return Err(Error::option(format!("a draft has from 1 to {MAX_DRAFT} tokens, not {count}")));
        }
        self.draft_model.iter().try_for_each(|draft| self.with_draft_model(draft).map(drop))?;
        let (signature, checkpoint) = (self.model.outline().signature(), self.model.checkpoint());
        if context > trained && (signature.is_bidirectional || context > signature.positions) {
            return Err(Error::option(format!(
                "a context of {context} tokens is too long\nhelp: this model takes up to {trained}"
            )));
        }
        let pooling_keys = ["modules.Pooling".into(), format!("{}.pooling_type", checkpoint.architecture())];
        if self.model.task() == Task::Embed && pooling_keys.iter().all(|key| checkpoint.value(key).is_none()) {
            report(Event::Warning(
                "the model's files do not say how it pools, so its embeddings are the mean of its tokens'\nhelp: if it has \
                 a modules.json, fetch that too, as `dwell pull` does",
            ));
        }
        if context > trained {
            report(Event::Warning(&format!(
                "the context of {context} tokens is longer than the {trained} that the model was trained for"
            )));
        }
        if self.host_memory.is_some() && self.model.is_quantized_at_load() {
            return Err(Cause::HostMemoryQuantized.into());
        }
        if self.host_memory.is_some() && self.model.unconverted_program().routed_weights().is_empty() {
            return Err(dwell_exec::Error::NoExperts.into());
        }
        Ok(context)
    }
}
