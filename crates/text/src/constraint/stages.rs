//! Runs llguidance's compiler in stages, so that it can be cancelled.
//!
//! It has no way to be interrupted until it computes a mask. But while it reads a grammar, it asks the tokenizer about
//! each token that the grammar names. So a long grammar names one here and there, and after a cancellation the answer
//! is that there is no such token.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::Grammar;
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{InferenceCapabilities, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{CancellationHandle, Logger, Matcher, ParserFactory};
use serde_json::Value;

use super::budget::Budget;
use super::errors::summarize;
use super::placeholders::Source;

/// Each schema in a grammar compiles its white space anew.
const FUEL_PER_SCHEMA: u64 = 128;
const MAX_SCHEMAS: usize = 5000;
/// A parser holds its regexes in its grammar, in its lexer, and again over the lexer's own alphabet.
const REGEX_COPIES: usize = 3;

pub(super) struct Compiled {
    pub(super) matcher: Matcher,
    pub(super) regex_bytes: usize,
}

pub(super) struct Stages<'a> {
    factory: &'a ParserFactory,
    tokens: Arc<Tokens>,
    first_mask: Mutex<Option<CancellationHandle>>,
}

impl<'a> Stages<'a> {
    pub(super) fn new(factory: &'a ParserFactory) -> Self {
        let only_first = TokTrie::from(&TokRxInfo::new(1, 0), &[vec![b'a']]);
        let tokens = Tokens { all: factory.tok_env().clone(), only_first, is_cancelled: false.into() };
        Self { factory, tokens: tokens.into(), first_mask: None.into() }
    }

    /// Makes the stage that another thread is in fail soon.
    pub(super) fn interrupt(&self) {
        self.tokens.is_cancelled.store(true, Ordering::Relaxed);
        self.first_mask.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(CancellationHandle::cancel);
    }

    pub(super) fn matcher(&self, source: Source, budget: &Budget) -> Result<Compiled, String> {
        let _slow = budget.lock_if_slow()?;
        let mut limits = self.factory.limits().clone();
        limits.initial_lexer_fuel += FUEL_PER_SCHEMA * source.text.matches(": %json ").count().min(MAX_SCHEMAS) as u64;
        let (grammar, mut lexer) = read(TopLevelGrammar::from_lark(source.text), Some(self.tokens.clone()), limits)?;
        budget.spend(0)?;
        let searches = source.placeholders.fill_in(&mut lexer, budget)?;
        let regex_bytes = REGEX_COPIES * lexer.regex_builder.exprset().num_bytes() + searches.bytes;
        let mut limits = self.factory.limits().clone();
        limits.step_lexer_fuel += searches.mask_fuel;
        let init = GrammarInit::Internal(grammar, lexer);
        let parser =
            self.factory.create_parser_from_init_ext(init, Logger::new(0, 0), InferenceCapabilities::default(), limits);
        let matcher = Matcher::new(Ok(parser.map_err(|error| summarize(&error))?));
        // Some grammars only exceed llguidance's limits here, and should fail before decoding starts.
        let mut first = matcher.clone().into_cancellable();
        *self.first_mask.lock().unwrap_or_else(PoisonError::into_inner) = first.cancellation_handle();
        if self.tokens.is_cancelled.load(Ordering::Relaxed) {
            self.interrupt();
        }
        first.compute_mask().map(|_| Compiled { matcher, regex_bytes }).map_err(|error| summarize(&error))
    }
}

/// Compiles a small schema alone, as far as is needed to know whether llguidance takes it. The inner error is its own.
pub(super) fn try_schema(schema: Value, budget: &Budget) -> Result<Result<(), String>, String> {
    let outcome = read(TopLevelGrammar::from_json_schema(schema), None, ParserLimits::default()).map(drop);
    budget.spend(20).map(|()| outcome)
}

fn read(
    grammar: TopLevelGrammar,
    tokens: Option<TokEnv>,
    limits: ParserLimits,
) -> Result<(Grammar, LexerSpec), String> {
    let work = || GrammarInit::Serialized(grammar).to_internal(tokens, limits);
    catch_unwind(AssertUnwindSafe(work)).map_err(|error| summarize(&error))
}

/// The model's tokens, until compiling is cancelled.
struct Tokens {
    all: TokEnv,
    only_first: TokTrie,
    is_cancelled: AtomicBool,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        if self.is_cancelled.load(Ordering::Relaxed) { &self.only_first } else { self.all.tok_trie() }
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.all.tokenize_bytes(bytes)
    }
}

#[cfg(test)]
mod tests {
    use llguidance::toktrie::ApproximateTokEnv;
    use serde_json::json;

    use super::*;
    use crate::constraint::expand::expand;
    use crate::stack::with_large_stack;

    #[test]
    fn an_interrupted_grammar_stops_midway_or_in_its_first_mask() {
        let strings: Value =
            (0..200).map(|n| json!({"type": "string", "format": "hostname", "maxLength": n + 1})).collect();
        let long = expand(
            &json!({"type": "array", "prefixItems": strings}),
            false,
            &mut Default::default(),
            &Budget::new(None),
        )
        .unwrap();
        let bad_at_its_end = format!("start: {}", long.replace(r#""maxLength":200"#, r#""maxLength":"last""#));
        let factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        let stages = Stages::new(&factory);
        let error = |lark: &str| {
            let source = Source { text: lark.into(), placeholders: Default::default() };
            with_large_stack(|| stages.matcher(source, &Budget::new(None)).err(), || ()).unwrap().unwrap_or_default()
        };
        assert!(error(&bad_at_its_end).contains("last") && error("start: /a/").is_empty());
        stages.interrupt();
        assert!(error(&bad_at_its_end).contains("Token range") && error("start: /a/").contains("cancelled"));
    }
}
