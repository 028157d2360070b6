//! The token trie that llguidance computes masks with.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use crate::vocabulary::{SPECIAL, TokenType, Vocabulary};

/// The trie has few bits for a token's length. A longer token is never allowed.
const MAX_TOKEN_BYTES: usize = 250;

/// Limits on one mask, which is computed between two steps of the model. llguidance's defaults are too low for the
/// largest schemas that are allowed: each optional property and each object in an enum is several parser items.
/// A grammar whose words may run together, as in SQL with optional white space, takes a million for one mask.
const MAX_ROW_ITEMS: usize = 50_000;
const MAX_STEP_ITEMS: usize = 2_000_000;
/// 500 `patternProperties` that each name a suffix take more than the default.
const MAX_STEP_FUEL: u64 = 500_000;
/// A grammar is reduced to about half its symbols, and then 65,525 are allowed. One with more than this fails early.
const MAX_SYMBOLS: usize = 250_000;

struct Tokens(TokTrie);

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// Turns off token forcing: the model chooses among all tokens that fit, even where only one text does.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// `end_tokens` are sorted.
pub(crate) fn build(vocabulary: &Vocabulary, end_tokens: &[u32]) -> Result<ParserFactory, String> {
    let ids = 0..vocabulary.len() as u32;
    let end_tokens = &end_tokens[..end_tokens.partition_point(|token| ids.contains(token))];
    let eos = *end_tokens.first().ok_or("the model has no end token")?;
    let is_special = |token| vocabulary.kind(token) == TokenType::Special || end_tokens.binary_search(&token).is_ok();
    let words = ids.map(|token| match vocabulary.bytes(token) {
        bytes if bytes.is_empty() || bytes.len() > MAX_TOKEN_BYTES || bytes.contains(&SPECIAL) => Vec::new(),
        bytes if is_special(token) => [&[SPECIAL], &bytes[..]].concat(),
        bytes => bytes,
    });
    let trie = TokTrie::from(&TokRxInfo::new(vocabulary.len() as u32, eos), &words.collect::<Vec<_>>());
    let tokens: TokEnv = Arc::new(Tokens(trie.with_eos_tokens(end_tokens)));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    (limits.max_items_in_row, limits.step_max_items) = (MAX_ROW_ITEMS, MAX_STEP_ITEMS);
    (limits.step_lexer_fuel, limits.max_grammar_size) = (MAX_STEP_FUEL, MAX_SYMBOLS);
    Ok(factory)
}
