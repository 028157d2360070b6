//! A request for embeddings or scores inside the engine: its inputs, and the results that are not yet sent.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use dwell_kernels::layout::TOKEN_TYPE_SHIFT;
use dwell_kernels::sample::all_finite;
use dwell_kernels::scalar::{dot, sigmoid};
use dwell_model::Container;

use super::Input;
use crate::error::Cause;
use crate::reply::{self, Sender};
use crate::{Error, FinishReason, Model, Outcome, Part, Reply, Result, Task};

/// Where the files of a cross-encoder may name the function that sentence-transformers applies to its logit.
const ACTIVATION_KEYS: [&str; 3] =
    ["modules.activation_fn", "sentence_transformers.activation_fn", "sbert_ce_default_activation_function"];

/// Options for embeddings and scores. The default gives what the model's files ask for.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EncodeOptions {
    dimensions: Option<usize>,
    normalize: Option<bool>,
}

impl EncodeOptions {
    /// Keeps only the first so many numbers of an embedding, before it is normalised. That suits models that were
    /// trained for it (Matryoshka), such as Qwen3-Embedding.
    pub fn dimensions(mut self, count: usize) -> Self {
        self.dimensions = Some(count);
        self
    }

    /// Whether an embedding is scaled to a length of 1, and whether a score is the sigmoid of its logit.
    pub fn normalize(mut self, normalize: bool) -> Self {
        self.normalize = Some(normalize);
        self
    }
}

pub(crate) struct Job {
    /// Those that have no result yet.
    pub(super) inputs: VecDeque<Input>,
    dimensions: usize,
    normalizes: bool,
    tokens: usize,
    submitted: Instant,
    started: Option<Instant>,
    pending: Vec<Result<Part>>,
    pub(super) ended: bool,
    sender: Sender,
}

impl Job {
    /// Validates the request here, so that it cannot fail a step that others share.
    pub(crate) fn new(
        model: &Model,
        context: usize,
        inputs: Vec<Input>,
        options: &EncodeOptions,
    ) -> Result<(Self, Reply)> {
        let signature = model.outline().signature();
        let check = |input: Input| {
            model.task().check(input.task)?;
            model.check_tokens(&Vec::from_iter(input.tokens()))?;
            if input.tokens.iter().any(|&token| (token >> TOKEN_TYPE_SHIFT) as usize >= signature.token_types) {
                return Err(Error::option("an input was made by another model"));
            }
            model.check_input(input, context)
        };
        let inputs: VecDeque<_> = inputs.into_iter().map(check).collect::<Result<_>>()?;
        if model.task() == Task::Generate || options.dimensions.is_some() {
            model.task().check(Task::Embed)?;
        }
        let (dimensions, width) = (options.dimensions.unwrap_or(signature.width), signature.width);
        if !(1..=width).contains(&dimensions) {
            return Err(Error::option(format!(
                "this model's embeddings can have from 1 to {width} dimensions, not {dimensions}"
            )));
        }
        let (sender, reply) = reply::channel();
        let mut job = Self {
            tokens: inputs.iter().map(|input| input.tokens.len()).sum(),
            inputs,
            dimensions,
            normalizes: options.normalize.unwrap_or_else(|| normalizes(model)),
            submitted: Instant::now(),
            started: None,
            pending: Vec::new(),
            ended: false,
            sender,
        };
        job.finish_if_done();
        Ok((job, reply))
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.sender.is_cancelled()
    }

    /// Records that a step has some of its rows.
    pub(super) fn start(&mut self) {
        if self.started.is_none() {
            self.started = Some(Instant::now());
            self.pending.push(Ok(Part::Started { cached_tokens: 0 }));
        }
    }

    /// Takes the model's output for its next input.
    pub(super) fn append(&mut self, output: &[f32]) {
        let input = self.inputs.pop_front().expect("the output is that of an input");
        if !all_finite(output) {
            return self.fail(Cause::NotFinite { tokens: input.tokens.len() }.into());
        }
        let values = &output[..self.dimensions];
        self.pending.push(Ok(match input.task {
            Task::Rerank => Part::Score(if self.normalizes { sigmoid(values[0]) } else { values[0] }),
            _ => {
                let length = if self.normalizes { dot(values, values).sqrt().max(1e-12) } else { 1.0 };
                Part::Embedding(values.iter().map(|value| value / length).collect())
            }
        }));
        self.finish_if_done();
    }

    pub(crate) fn fail(&mut self, error: Error) {
        self.pending.push(Err(error));
        self.ended = true;
    }

    /// Sends the pending parts to the reader.
    pub(crate) fn flush(&mut self) {
        if !self.pending.is_empty() {
            self.sender.send(self.pending.drain(..));
        }
    }

    fn finish_if_done(&mut self) {
        if !self.inputs.is_empty() {
            return;
        }
        let started = self.started.unwrap_or(self.submitted);
        self.pending.push(Ok(Part::Done(Outcome {
            reason: FinishReason::Stop,
            seed: 0,
            prompt_tokens: self.tokens,
            cached_tokens: 0,
            completion_tokens: 0,
            reasoning_tokens: 0,
            drafted_tokens: 0,
            accepted_tokens: 0,
            queued: started - self.submitted,
            prefill: started.elapsed(),
            decode: Duration::ZERO,
        })));
        self.ended = true;
    }
}

/// As in sentence-transformers. A GGUF file does not say.
fn normalizes(model: &Model) -> bool {
    match model.task() {
        Task::Rerank => ACTIVATION_KEYS
            .iter()
            .find_map(|key| model.text_setting(key))
            .is_none_or(|name| !name.ends_with("Identity")),
        _ => {
            model.checkpoint().container() == Container::Gguf || model.checkpoint().value("modules.Normalize").is_some()
        }
    }
}
