//! Tokens and words that a reply may not have, whatever its grammar.

use std::collections::HashMap;

use crate::tokenizer::Tokenizer;

/// Bounds the look-ups for one mask, however long the words are.
const KEY_TOKENS: usize = 64;

/// vLLM's `allowed_token_ids` and `bad_words`.
pub struct Bans {
    allowed: Vec<u32>,
    /// The words of several tokens, by up to [`KEY_TOKENS`] tokens before their last.
    words: HashMap<Vec<u32>, Vec<Ending>>,
}

/// What a word has before its key, and its last token.
type Ending = (Box<[u32]>, u32);

impl Bans {
    /// Bans all but the `allowed` tokens, or none if that is empty.
    pub fn new(allowed: &[u32], tokenizer: &Tokenizer) -> Self {
        let mut mask = vec![0; tokenizer.len().div_ceil(32)];
        let (all, listed) = (0..tokenizer.len() as u32, allowed.iter().copied());
        for token in listed.filter(|token| all.contains(token)).chain(all.clone().filter(|_| allowed.is_empty())) {
            mask[token as usize / 32] |= 1 << (token % 32);
        }
        Self { allowed: mask, words: HashMap::new() }
    }

    /// Bans the last token of `word` after its others, with and without a space before it. A word of more than
    /// `max_tokens`, the most that a reply can have, needs no ban.
    pub fn add_word(&mut self, word: &str, max_tokens: usize, tokenizer: &Tokenizer) {
        let bare = Some(word.trim_start()).filter(|bare| !bare.is_empty());
        for text in bare.map_or(vec![word.into()], |bare| vec![bare.into(), format!(" {bare}")]) {
            match tokenizer.encode_without_bos(&text, max_tokens).as_deref() {
                Ok(&[only]) => ban(&mut self.allowed, only),
                Ok([others @ .., last]) => {
                    let (head, key) = others.split_at(others.len().saturating_sub(KEY_TOKENS));
                    self.words.entry(key.into()).or_insert_with(|| Vec::with_capacity(1)).push((head.into(), *last));
                }
                _ => {}
            }
        }
    }

    /// Removes from `mask` what may not follow `reply`.
    pub(super) fn apply(&self, reply: &[u32], mask: &mut [u32]) {
        mask.iter_mut().zip(&self.allowed).for_each(|(word, allowed)| *word &= allowed);
        for start in reply.len().saturating_sub(KEY_TOKENS)..reply.len() {
            let (before, key) = reply.split_at(start);
            let endings = self.words.get(key).into_iter().flatten();
            endings.filter(|(head, _)| before.ends_with(head)).for_each(|&(_, last)| ban(mask, last));
        }
    }
}

fn ban(mask: &mut [u32], token: u32) {
    mask[token as usize / 32] &= !(1 << (token % 32));
}
