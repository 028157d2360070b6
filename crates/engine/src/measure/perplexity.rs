//! Perplexity, measured as llama-perplexity measures it.

use dwell_kernels::sample::log_sum_exp;

use crate::error::Cause;
use crate::{Engine, Error, Model, Result, Task};

/// A text cut into chunks of equal length, each of which is read in an empty context.
#[derive(Clone, Debug)]
pub struct Chunks {
    tokens: Vec<u32>,
    len: usize,
}

impl Chunks {
    /// Cuts a text into chunks of `len` tokens, and drops what is left over.
    ///
    /// One final newline is dropped first. Special tokens in the text are treated as plain text. If the tokenizer adds
    /// a BOS token, that token replaces the first of every chunk.
    pub fn new(model: &Model, text: &str, len: usize) -> Result<Self> {
        model.task().check(Task::Generate)?;
        if len < 3 {
            return Err(Error::option(format!("a chunk of {len} tokens has none to score: it needs at least 3")));
        }
        let tokenizer = model.tokenizer()?;
        let mut tokens = tokenizer.encode_plain(text.strip_suffix('\n').unwrap_or(text), true)?;
        if tokens.len() < len {
            return Err(Cause::TextTooShort { tokens: tokens.len(), chunk: len }.into());
        }
        if let Some(bos) = tokenizer.bos() {
            tokens.iter_mut().step_by(len).for_each(|token| *token = bos);
        }
        Ok(Self { tokens, len })
    }

    /// The chunks, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.tokens.chunks_exact(self.len)
    }
}

/// A running perplexity, which [`Engine::score`] adds to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Perplexity {
    tokens: usize,
    loss: f64,
    squared_loss: f64,
}

impl Perplexity {
    /// The number of tokens scored.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The exponential of their mean negative log-probability.
    pub fn value(&self) -> f64 {
        (self.loss / self.tokens as f64).exp()
    }

    /// The standard error of [`value`](Self::value).
    pub fn error(&self) -> f64 {
        let count = self.tokens as f64;
        let variance = self.squared_loss / count - (self.loss / count).powi(2);
        self.value() * (variance.max(0.0) / (count - 1.0).max(1.0)).sqrt()
    }
}

impl Engine {
    /// Reads a chunk in an empty context, and adds to `total` what each token of its second half predicts of the next.
    ///
    /// This is fastest where [`EngineBuilder::scored_tokens`](crate::EngineBuilder::scored_tokens) covers that half.
    pub fn score(&mut self, chunk: &[u32], total: &mut Perplexity) -> Result<()> {
        self.model.task().check(Task::Generate)?;
        self.model.check_tokens(chunk)?;
        self.reset_prefix_cache();
        self.feeder.truncate(0, 0);
        // The last token predicts nothing that the chunk holds.
        let fed = &chunk[..chunk.len() - 1];
        self.feeder.feed(&mut self.runner, 0, fed, fed.len().saturating_sub(chunk.len() / 2), |index, logits| {
            let loss = log_sum_exp(logits) - f64::from(logits[chunk[index + 1] as usize]);
            total.tokens += 1;
            total.loss += loss;
            total.squared_loss += loss * loss;
        })
    }
}
