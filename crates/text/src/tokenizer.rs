use std::fmt;
use std::sync::{Arc, OnceLock};

use dwell_model::Checkpoint;
use llguidance::ParserFactory;

use crate::added_tokens::{self, AddedTokens};
use crate::detokenizer::Detokenizer;
use crate::error::{Error, Result};
use crate::load::{self, TokenizerSpec};
use crate::model::Model;
use crate::postprocessor::{Encoding, PostProcessor};
use crate::pretokenizer::{Step, for_each_word};
use crate::trie;
use crate::vocabulary::{TokenType, Vocabulary};

/// A model's tokenizer. It matches added tokens first, pre-tokenizes the text between them into words, and runs BPE,
/// Unigram or WordPiece on each word.
pub struct Tokenizer {
    vocabulary: Arc<Vocabulary>,
    added: AddedTokens,
    steps: Vec<Step>,
    model: Model,
    post_processor: PostProcessor,
    end_tokens: Vec<u32>,
    suppressed: Vec<u32>,
    parser_factory: OnceLock<std::result::Result<ParserFactory, String>>,
}

impl Tokenizer {
    /// Reads the tokenizer from a GGUF file's keys, or from the `tokenizer.json` or `tiktoken.model` beside safetensors.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let TokenizerSpec { vocabulary, strip, steps, model, post_processor, end_tokens, suppressed } =
            load::tokenizer(checkpoint)?;
        let added = AddedTokens::new(&vocabulary, strip)?;
        let (vocabulary, parser_factory) = (Arc::new(vocabulary), OnceLock::new());
        Ok(Self { vocabulary, added, steps, model, post_processor, end_tokens, suppressed, parser_factory })
    }

    /// Encodes `text`, parsing any special tokens in it.
    ///
    /// With `add_special` the result begins with [`Self::bos`], once, even if the text begins with it too.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        Ok(self.add_bos(self.encode_except(text, &[], usize::MAX)?, add_special))
    }

    /// Like [`Self::encode`] with `add_special`, but soon after `max` tokens it stops with [`Error::TooLong`].
    pub fn encode_within(&self, text: &str, max: usize) -> Result<Vec<u32>> {
        Ok(self.add_bos(self.encode_except(text, &[], max)?, true))
    }

    /// Like [`Self::encode`], but special tokens in `text` are treated as plain text.
    pub fn encode_plain(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        Ok(self.add_bos(self.encode_escaped(&self.escape(text), usize::MAX)?, add_special))
    }

    /// Like [`Self::encode_within`], for a text that is not the start of a prompt.
    pub fn encode_without_bos(&self, text: &str, max: usize) -> Result<Vec<u32>> {
        self.encode_except(text, &[], max)
    }

    /// Like [`Self::encode_without_bos`], but special tokens in `text` are treated as plain text.
    pub fn encode_plain_within(&self, text: &str, max: usize) -> Result<Vec<u32>> {
        self.encode_escaped(&self.escape(text), max)
    }

    /// The input of an encoder, from one text or a pair, in which special tokens are treated as plain text.
    ///
    /// It is cut to `max` tokens as by transformers' `longest_first`, but keeps all its special tokens. Little more of a
    /// text is encoded than that, so of two that are each too long, either may get the odd token.
    pub fn encode_input(&self, first: &str, second: Option<&str>, max: usize) -> Result<Encoding> {
        let encode = |text| self.encode_start(&self.escape(text), max);
        Ok(self.post_processor.apply(&encode(first)?, second.map(encode).transpose()?.as_deref(), max))
    }

    /// The input of a reranker that reads a prompt, whose `template` has `{query}` and then `{document}`. Special tokens
    /// in those two are treated as plain text. It is cut to `max` tokens from the document's end.
    pub fn encode_rerank_prompt(&self, template: &str, query: &str, document: &str, max: usize) -> Result<Encoding> {
        let (before, after) = template.split_once("{document}").unwrap_or((template, ""));
        let start = before.replacen("{query}", &self.escape(query), 1) + &self.escape(document);
        let (mut tokens, end) = (self.encode_start(&start, max)?, self.encode(after, false)?);
        let is_truncated = tokens.len() + end.len() > max;
        tokens.truncate(max.saturating_sub(end.len()));
        tokens.extend(end);
        Ok(Encoding { type_ids: vec![0; tokens.len()], tokens, is_truncated })
    }

    /// The tokens of an [escaped](Self::escape) text, until they are more than `max`.
    fn encode_start(&self, escaped_text: &str, max: usize) -> Result<Vec<u32>> {
        let ((text, escaped), mut tokens) = (added_tokens::unescape(escaped_text), Vec::new());
        match self.append(&text, &escaped, max, &mut tokens) {
            Ok(()) | Err(Error::TooLong { .. }) => Ok(tokens),
            Err(error) => Err(error),
        }
    }

    /// Whether `token` ends a reply.
    pub fn is_end(&self, token: u32) -> bool {
        self.end_tokens.binary_search(&token).is_ok()
    }

    /// The tokens that end a reply, sorted. A model may name one that is beyond its tokenizer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The model's `suppress_tokens`, which must never be sampled, sorted.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.suppressed
    }

    /// Whether `token` is a special token, such as `<|im_end|>`. Decoding skips these.
    pub fn is_special(&self, token: u32) -> bool {
        self.vocabulary.kind(token) == TokenType::Special
    }

    /// The bytes of `token`, which need not be whole characters. A special token gives its text.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        self.vocabulary.bytes(token)
    }

    /// The BOS token, if the model adds one.
    pub fn bos(&self) -> Option<u32> {
        self.post_processor.first_token()
    }

    /// One more than the highest id. A model's output is often padded beyond it.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary does not load")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    pub(crate) fn id(&self, text: &str) -> Option<u32> {
        self.vocabulary.id(text)
    }

    pub(crate) fn detokenizer(&self) -> Detokenizer {
        Detokenizer::new(Arc::clone(&self.vocabulary))
    }

    /// llguidance's grammar compiler for this vocabulary. Its trie is built on first use.
    pub(crate) fn parser_factory(&self) -> Result<&ParserFactory> {
        self.parser_factory
            .get_or_init(|| trie::build(&self.vocabulary, &self.end_tokens))
            .as_ref()
            .map_err(|cause| Error::Constraint(cause.clone()))
    }

    /// The special tokens in `text`, each with its offset.
    pub(crate) fn find_special(&self, text: &str) -> Vec<(u32, usize)> {
        let next = |from| self.added.find(text, from, &[]);
        let found = std::iter::successors(next(0), |(_, range)| next(range.end));
        let special_tokens = found.filter(|(token, _)| self.is_special(*token));
        // The range of an `lstrip` token includes the white space before it.
        let special = |token, from: usize| Some((token, from + text[from..].find(self.vocabulary.text(token))?));
        special_tokens.filter_map(|(token, range)| special(token, range.start)).collect()
    }

    /// Escapes the special tokens in `text`, so that [`Self::encode_escaped`] treats them as plain text.
    pub(crate) fn escape(&self, text: &str) -> String {
        self.added.escape(text)
    }

    pub(crate) fn encode_escaped(&self, escaped_text: &str, max: usize) -> Result<Vec<u32>> {
        let (text, escaped) = added_tokens::unescape(escaped_text);
        self.encode_except(&text, &escaped, max)
    }

    /// With `add_special`, makes `tokens` begin with [`Self::bos`].
    pub fn add_bos(&self, mut tokens: Vec<u32>, add_special: bool) -> Vec<u32> {
        if let Some(bos) = self.bos().filter(|bos| add_special && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    fn encode_except(&self, text: &str, escaped: &[usize], max: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        self.append(text, escaped, max, &mut tokens).map(|()| tokens)
    }

    fn append(&self, text: &str, escaped: &[usize], max: usize, tokens: &mut Vec<u32>) -> Result<()> {
        let check = |tokens: &[u32]| if tokens.len() > max { Err(self.too_long(text, tokens)) } else { Ok(()) };
        let mut done = 0;
        loop {
            let added = self.added.find(text, done, escaped);
            let end = added.as_ref().map_or(text.len(), |(_, range)| range.start);
            for_each_word(&self.steps, &text[done..end], done == 0, &mut |word| {
                self.model.encode(&self.vocabulary, word, max, tokens);
                check(tokens)
            })?;
            let Some((token, range)) = added else { return Ok(()) };
            tokens.push(token);
            check(tokens)?;
            done = range.end;
        }
    }

    /// `tokens` are those of the beginning of `text`.
    fn too_long(&self, text: &str, tokens: &[u32]) -> Error {
        let read = tokens.iter().map(|&token| self.bytes(token).len()).sum::<usize>().max(1);
        Error::TooLong { estimate: (tokens.len().saturating_mul(text.len()) / read).max(tokens.len()) }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Tokenizer");
        f.field("len", &self.len())
            .field("bos", &self.bos())
            .field("end_tokens", &self.end_tokens)
            .finish_non_exhaustive()
    }
}
