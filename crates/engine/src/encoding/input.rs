//! Turning texts into what an embedding model or a reranker reads.

use std::borrow::Cow;

use dwell_kernels::layout::TOKEN_TYPE_SHIFT;
use dwell_model::Value;
use dwell_text::Encoding;

use crate::error::Cause;
use crate::prompt::COUNTED_EXCESS;
use crate::{Model, Result, Task};

/// The prompt that Qwen3-Reranker was trained on. Its GGUF files have their own copy.
const RERANK_PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and \
    the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: \
    {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
const RERANK_INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";

/// The tokens of a text to embed, or of a query and a document to score. It suits only the model that made it.
#[derive(Clone, Debug)]
pub struct Input {
    pub(super) task: Task,
    /// As rows have them, with their types.
    pub(super) tokens: Vec<u32>,
}

impl Input {
    /// The token ids, with the model's special tokens.
    pub fn tokens(&self) -> impl ExactSizeIterator<Item = u32> + '_ {
        self.tokens.iter().map(|token| token % (1 << TOKEN_TYPE_SHIFT))
    }
}

/// The most tokens of an [`Input`], and what becomes of a longer one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// It is an error.
    Refuse(usize),
    /// Its end is cut off. Of a query and a document, a cross-encoder cuts the longer.
    Truncate(usize),
}

impl Model {
    /// Tokenises a text to embed. Special tokens in it are treated as plain text.
    pub fn embedding_input(&self, text: &str, limit: Limit) -> Result<Input> {
        self.task().check(Task::Embed)?;
        let (tokenizer, text) = (self.tokenizer()?, self.prepared(self.default_prompt(), text));
        self.input(limit, |max| tokenizer.encode_input(&text, None, max))
    }

    /// Exactly these tokens, to embed. No special token is added.
    pub fn token_input(&self, tokens: Vec<u32>, context: usize) -> Result<Input> {
        self.task().check(Task::Embed)?;
        self.check_tokens(&tokens)?;
        self.check_input(Input { task: Task::Embed, tokens }, context)
    }

    /// Tokenises a query and a document for a reranker. Special tokens in them are treated as plain text.
    pub fn rerank_input(&self, query: &str, document: &str, limit: Limit) -> Result<Input> {
        self.task().check(Task::Rerank)?;
        let tokenizer = self.tokenizer()?;
        if self.outline().signature().is_bidirectional {
            let (query, document) = (self.prepared(self.default_prompt(), query), self.prepared(None, document));
            return self.input(limit, |max| tokenizer.encode_input(&query, Some(&document), max));
        }
        let template = match self.text_setting("tokenizer.chat_template.rerank") {
            Some(own) => own.into(),
            None => RERANK_PROMPT.replace("{instruction}", self.default_prompt().unwrap_or(RERANK_INSTRUCTION)),
        };
        if let Limit::Truncate(context) = limit {
            // Only the document is cut, so the rest must fit.
            self.input(Limit::Refuse(context), |max| tokenizer.encode_rerank_prompt(&template, query, "", max))?;
        }
        self.input(limit, |max| tokenizer.encode_rerank_prompt(&template, query, document, max))
    }

    fn input(&self, limit: Limit, encode: impl FnOnce(usize) -> Result<Encoding, dwell_text::Error>) -> Result<Input> {
        let (Encoding { tokens, type_ids, .. }, context) = match limit {
            Limit::Refuse(context) => (encode(context.saturating_add(COUNTED_EXCESS))?, context),
            Limit::Truncate(context) => (encode(context)?, context),
        };
        self.check_tokens(&tokens)?;
        let last_type = self.outline().signature().token_types as u32 - 1;
        let typed = tokens.iter().zip(type_ids).map(|(token, kind)| token | kind.min(last_type) << TOKEN_TYPE_SHIFT);
        self.check_input(Input { task: self.task(), tokens: typed.collect() }, context)
    }

    pub(super) fn check_input(&self, input: Input, context: usize) -> Result<Input> {
        match input.tokens.len() {
            tokens if tokens <= context => Ok(input),
            tokens => Err(Cause::InputTooLong { tokens, context, trained: self.context_length() }.into()),
        }
    }

    /// A text as sentence-transformers hands it to the tokenizer.
    fn prepared<'a>(&self, prompt: Option<&str>, text: &'a str) -> Cow<'a, str> {
        let text = prompt.map_or(Cow::Borrowed(text), |prompt| [prompt, text].concat().into());
        let lowercases = self.checkpoint().value("modules.Transformer.do_lower_case").and_then(Value::as_bool);
        if lowercases == Some(true) { text.to_lowercase().into() } else { text }
    }

    fn default_prompt(&self) -> Option<&str> {
        self.text_setting(&format!("modules.prompts.{}", self.text_setting("modules.default_prompt_name")?))
    }

    pub(super) fn text_setting(&self, key: &str) -> Option<&str> {
        self.checkpoint().value(key)?.as_str()
    }
}
