//! What a reply is made of.

use std::time::Duration;

/// One event of a reply. The last is [`Done`](Self::Done), unless an error ends the reply first.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Part {
    /// The request has left the queue.
    #[non_exhaustive]
    Started {
        /// How many of the prompt's tokens the prefix cache had.
        cached_tokens: usize,
    },
    /// A token was sampled. It comes before any text that it completes.
    Token(Token),
    /// More of the answer, in whole characters.
    Text(String),
    /// More of the model's reasoning.
    Reasoning(String),
    /// A call to a tool begins.
    #[non_exhaustive]
    ToolCall {
        /// The tool's name.
        name: String,
    },
    /// More of the latest call's arguments. Joined, they are a JSON object, unless the model broke the call off or a
    /// limit cut it short. They then do not parse, and the call should not be made.
    ToolArguments(String),
    /// The reply is complete.
    Done(Outcome),
    /// The prompt's next token, if [`Request::prompt_logprobs`](crate::Request::prompt_logprobs) asked for them. All
    /// come before the reply's. The first has no log-probability.
    PromptToken(Token),
    /// The embedding of the next of a request's [inputs](crate::Service::encode).
    Embedding(Vec<f32>),
    /// The next input's score, from a reranker.
    Score(f32),
}

/// One token. Its log-probabilities are the model's own, before any sampling setting, bias or grammar.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its index in the vocabulary.
    pub id: u32,
    /// Whether it is an end token, which has no text.
    pub is_end: bool,
    /// Its log-probability, if [`Request::logprobs`](crate::Request::logprobs) asked for it.
    pub logprob: Option<f32>,
    /// The likeliest ids at its step, likeliest first, with their log-probabilities.
    pub top_logprobs: Vec<(u32, f32)>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model chose an end token, or wrote one of the stop strings that Ollama keeps with it.
    Stop,
    /// The text reached the [stop string](crate::Request::stop) with this index.
    StopString(usize),
    /// The reply reached [`Request::max_tokens`](crate::Request::max_tokens).
    Length,
    /// The prompt and the reply fill the context.
    ContextFull,
}

/// How a reply ended, and what it took.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// Why it ended.
    pub reason: FinishReason,
    /// The request's seed, or the one drawn for it.
    pub seed: u64,
    /// The tokens of the prompt.
    pub prompt_tokens: usize,
    /// Those of them that the prefix cache had.
    pub cached_tokens: usize,
    /// The tokens generated, an end token included.
    pub completion_tokens: usize,
    /// Those of them that were reasoning.
    pub reasoning_tokens: usize,
    /// The time in the queue.
    pub queued: Duration,
    /// The time from there to the first token.
    pub prefill: Duration,
    /// The time from the first token to the last.
    pub decode: Duration,
    /// The tokens that [speculation](crate::Speculation) drafted and verified.
    pub drafted_tokens: usize,
    /// Those of them that were accepted, each of which saved a step.
    pub accepted_tokens: usize,
}
