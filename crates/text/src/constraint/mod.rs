//! Constrained decoding, with llguidance.
//!
//! The `compiler` turns a request's `spec` into one `grammar` for the whole reply, written in `lark` from the same syntax
//! that the parser follows. JSON Schemas pass through `schema` and `normalise`, and slow ones and those with
//! `multiples` through `expand`, which leaves `placeholders` for those and for `patterns`. GBNF passes through `gbnf`
//! and `lexemes`. `stages` hands the result to llguidance.

mod arguments;
mod bans;
mod budget;
mod compiler;
mod constants;
mod cost;
mod errors;
mod expand;
mod gbnf;
mod grammar;
mod keys;
mod lark;
mod lexemes;
mod lookaheads;
mod multiples;
mod normalise;
mod notation;
mod numbers;
mod patterns;
mod placeholders;
mod regex;
mod schema;
mod spec;
mod stages;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use bans::Bans;
use budget::Budget;
use compiler::Compiler;
use errors::summarize;
use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
pub(crate) use spec::GrammarSpec;
use spec::is_strict;
use stages::{Compiled, Stages};

use crate::chat::ReplyFormat;
use crate::error::{Error, Result};
use crate::stack::with_large_stack;
use crate::syntax::{PromptEnd, ReplySyntax};
use crate::tokenizer::Tokenizer;
use crate::vocabulary::SPECIAL;

/// Computes which tokens a grammar and bans allow next. A clone is independent.
pub struct Constraint {
    matcher: Option<Matcher>,
    /// With the reply so far.
    bans: Option<(Arc<Bans>, Vec<u32>)>,
    mask: Vec<u32>,
    words: usize,
    regex_bytes: usize,
}

impl Constraint {
    /// Constrains a completion, which has no reasoning and no tool calls. None for [`ReplyFormat::Text`].
    ///
    /// Once another thread sets `cancel`, compiling stops at its next step with [`Error::Cancelled`].
    pub fn for_format(
        answer: &ReplyFormat,
        tokenizer: &Tokenizer,
        cancel: Option<&AtomicBool>,
    ) -> Result<Option<Self>> {
        let tools = Vec::new();
        let spec = GrammarSpec { answer, tools, must_call: false, parallel_calls: false, may_reason: false, cancel };
        Self::new(&spec, &ReplySyntax::default(), PromptEnd::Text, tokenizer)
    }

    /// None if the reply is unconstrained.
    pub(crate) fn new(
        spec: &GrammarSpec,
        syntax: &ReplySyntax,
        prompt_end: PromptEnd,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>> {
        let any_calls = spec.parallel_calls && !spec.tools.is_empty() && !spec.tools.iter().copied().any(is_strict);
        if spec.allows_any_text() && (syntax.calls.is_none() || any_calls) {
            return Ok(None);
        }
        let stages = Stages::new(tokenizer.parser_factory()?);
        let compiler = Compiler { spec, syntax, prompt_end, tokenizer, stages: &stages, spent: 0 };
        let is_cancelled = || Budget::new(spec.cancel).is_cancelled();
        let poll = || {
            if is_cancelled() {
                stages.interrupt();
            }
        };
        let matcher = with_large_stack(|| compiler.compile(), poll);
        if !matches!(matcher, Ok(Ok(_))) && is_cancelled() {
            return Err(Error::Cancelled);
        }
        let Compiled { matcher, regex_bytes } = matcher.map_err(|error| Error::Constraint(error.to_string()))??;
        Ok(Some(Self {
            matcher: Some(matcher),
            bans: None,
            mask: Vec::new(),
            words: tokenizer.len().div_ceil(32),
            regex_bytes,
        }))
    }

    /// Allows what both `bans` and the `grammar` do.
    pub fn with_bans(grammar: Option<&Self>, bans: Arc<Bans>, tokenizer: &Tokenizer) -> Self {
        let matcher = grammar.and_then(|grammar| grammar.matcher.clone());
        let (words, regex_bytes) = (tokenizer.len().div_ceil(32), grammar.map_or(0, Self::regex_bytes));
        Self { matcher, bans: Some((bans, Vec::new())), mask: Vec::new(), words, regex_bytes }
    }

    /// The memory that the grammar's regexes take. A short schema can have large ones.
    pub fn regex_bytes(&self) -> usize {
        self.regex_bytes
    }

    /// Bit `t % 32` of word `t / 32` allows token `t`; ids beyond the mask are not allowed. End tokens are allowed
    /// where the reply may end.
    pub fn mask(&mut self) -> Result<&[u32]> {
        self.mask.clear();
        match &mut self.matcher {
            Some(matcher) => self.mask.extend(&grammar_mask(matcher)?.as_slice()[..self.words]),
            None => self.mask.resize(self.words, u32::MAX),
        }
        if let Some((bans, reply)) = &self.bans {
            bans.apply(reply, &mut self.mask);
        }
        Ok(&self.mask)
    }

    /// Advances past `token`, which the mask must have allowed.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        if let Some((_, reply)) = &mut self.bans {
            reply.push(token);
        }
        let Some(matcher) = &mut self.matcher else { return Ok(()) };
        // Once the grammar is complete the matcher rejects every token, even an end token.
        if matcher.is_stopped() && allows(grammar_mask(matcher)?.as_slice(), token) {
            return Ok(());
        }
        matcher.consume_token(token).map_err(|error| Error::Constraint(summarize(&error)))
    }

    /// A copy to look ahead with. It is cheaper than a clone, as the two share the lexer's tables.
    pub fn fork(&self) -> Self {
        Self { matcher: self.matcher.clone(), bans: self.bans.clone(), mask: Vec::new(), ..*self }
    }

    /// The text that must come next, in the longest tokens that spell it. The model may choose others.
    pub fn forced_tokens(&self) -> Vec<u32> {
        let Some(matcher) = &self.matcher else { return Vec::new() };
        let bytes = matcher.clone().compute_ff_bytes();
        let text = bytes.split(|&byte| byte == SPECIAL).next().unwrap_or_default();
        matcher.tok_env().map_or(Vec::new(), |tokens| tokens.tokenize_bytes(text))
    }
}

fn grammar_mask(matcher: &mut Matcher) -> Result<SimpleVob> {
    matcher.compute_mask_or_eos().map_err(|error| Error::Constraint(summarize(&error)))
}

fn allows(mask: &[u32], token: u32) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        let matcher = self.matcher.as_ref().map(Matcher::deep_clone);
        Self { matcher, bans: self.bans.clone(), mask: Vec::new(), ..*self }
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").finish_non_exhaustive()
    }
}
