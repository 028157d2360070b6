//! WordPiece, as in BERT: a word is the longest token that it starts with, and so on for the rest.
//!
//! The vocabulary is as GGUF has it: a token that starts a word begins with [`SPACE`], and the others have no mark.

use crate::vocabulary::{SPACE, Vocabulary};

/// BERT's limit on a word's characters, for which GGUF has no key.
pub(crate) const MAX_WORD_CHARS: usize = 100;

pub(crate) struct WordPiece {
    /// For a whole word that is too long, or has a part with no token.
    pub(crate) unknown: Option<u32>,
    pub(crate) max_chars: usize,
}

impl WordPiece {
    /// Appends the tokens of `word`.
    pub(crate) fn encode(&self, vocabulary: &Vocabulary, word: &str, tokens: &mut Vec<u32>) {
        let before = tokens.len();
        if word.chars().nth(self.max_chars).is_some() || Self::split(vocabulary, word, tokens).is_none() {
            tokens.truncate(before);
            tokens.extend(self.unknown);
        }
    }

    fn split(vocabulary: &Vocabulary, word: &str, tokens: &mut Vec<u32>) -> Option<()> {
        let marked = format!("{SPACE}{word}");
        let mut rest = marked.as_str();
        while !rest.is_empty() {
            let mut ends = rest.char_indices().rev().map(|(start, c)| start + c.len_utf8());
            let (token, end) = ends.find_map(|end| Some((vocabulary.normal_id(&rest[..end])?, end)))?;
            tokens.push(token);
            // In the text, that character would pass for the start of another word.
            rest = Some(&rest[end..]).filter(|rest| !rest.starts_with(SPACE))?;
        }
        Some(())
    }
}
