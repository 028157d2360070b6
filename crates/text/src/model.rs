//! The ways to turn a word into tokens.

use crate::bpe::Bpe;
use crate::unigram::Unigram;
use crate::vocabulary::Vocabulary;
use crate::wordpiece::WordPiece;

/// What `tokenizer.json` calls its model.
pub(crate) enum Model {
    Bpe(Bpe),
    Unigram(Unigram),
    WordPiece(WordPiece),
}

impl Model {
    /// Appends the tokens of `word`. It may stop early once there are more than `max`.
    pub(crate) fn encode(&self, vocabulary: &Vocabulary, word: &str, max: usize, tokens: &mut Vec<u32>) {
        match self {
            Self::Bpe(bpe) => bpe.encode(vocabulary, word, max, tokens),
            Self::Unigram(unigram) => unigram.encode(vocabulary, word, max, tokens),
            Self::WordPiece(wordpiece) => wordpiece.encode(vocabulary, word, tokens),
        }
    }

    pub(crate) fn unknown(&self) -> Option<u32> {
        match *self {
            Self::Bpe(Bpe { unknown, .. })
            | Self::Unigram(Unigram { unknown, .. })
            | Self::WordPiece(WordPiece { unknown, .. }) => unknown,
        }
    }
}
