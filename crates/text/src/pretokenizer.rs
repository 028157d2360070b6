//! Normalisation and pre-tokenization: splitting text into words, which are encoded separately.

use fancy_regex::{Regex, RegexBuilder};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use crate::charsmap::Charsmap;
use crate::error::{Error, Result};
use crate::vocabulary::{BYTE_CHARS, SPACE};

/// GPT-2's words: contractions, letters, digits and punctuation, each with the space before it.
pub(crate) const GPT2_REGEX: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// BERT's words: each mark of punctuation, and what lies between those and white space.
const BERT_REGEX: &str = r"[\p{P}[:punct:]]|[^\s\p{P}[:punct:]]+";
/// What BERT drops, and the ideographs that it takes one at a time.
const BERT_DROPPED: &str = r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}&&[^\t\n\r]]";
const BERT_IDEOGRAPHS: &str = concat!(
    r"[\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}",
    r"\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}]",
);

/// One step of the pipeline. It turns a word into any number of words; the first word is the whole text.
pub(crate) enum Step {
    /// Unicode's canonical composition.
    Nfc,
    /// Unicode's compatibility composition.
    Nfkc,
    /// Unicode's canonical decomposition.
    Nfd,
    /// Of each character by itself.
    Lowercase,
    Precompiled(Charsmap),
    Replace {
        from: String,
        to: String,
    },
    /// In `to`, `$0` is the match and `$$` a dollar sign.
    ReplaceMatches {
        pattern: Box<Regex>,
        to: String,
    },
    Prepend(String),
    /// Prepends unless the word already has the prefix.
    EnsurePrefix {
        prefix: String,
        /// Only at the very start of the text, and so not after an added token.
        first_only: bool,
    },
    /// Each match of the pattern is a word, and so is each gap between matches.
    Split(Box<Regex>),
    /// The same, but the gaps are dropped.
    Matches(Box<Regex>),
    /// Maps each byte to a printable character.
    ByteLevel,
}

fn compile(pattern: &str) -> Result<Box<Regex>> {
    // The default limit counts the steps of one search, and so would refuse a long stretch without a match.
    let regex = RegexBuilder::new(pattern).backtrack_limit(1 << 28).build();
    Ok(Box::new(regex.map_err(|error| Error::corrupt("the tokenizer's pattern", error))?))
}

/// The settings of BERT's normalizer.
pub(crate) struct BertNormalizer {
    pub(crate) cleans: bool,
    pub(crate) splits_ideographs: bool,
    pub(crate) strips_accents: bool,
    pub(crate) lowercases: bool,
}

impl BertNormalizer {
    pub(crate) fn steps(&self) -> Result<Vec<Step>> {
        let steps = [
            (self.cleans, Step::replace_matches(BERT_DROPPED, "")?),
            (self.cleans, Step::replace_matches(r"[^\S ]", " ")?),
            (self.splits_ideographs, Step::replace_matches(BERT_IDEOGRAPHS, " $0 ")?),
            (self.strips_accents, Step::Nfd),
            (self.strips_accents, Step::replace_matches(r"\p{Mn}", "")?),
            (self.lowercases, Step::Lowercase),
        ];
        Ok(steps.into_iter().filter_map(|(is_on, step)| is_on.then_some(step)).collect())
    }
}

impl Step {
    pub(crate) fn split(pattern: &str) -> Result<Self> {
        compile(pattern).map(Self::Split)
    }

    pub(crate) fn matches(pattern: &str) -> Result<Self> {
        compile(pattern).map(Self::Matches)
    }

    pub(crate) fn replace_matches(pattern: &str, to: &str) -> Result<Self> {
        Ok(Self::ReplaceMatches { pattern: compile(pattern)?, to: to.into() })
    }

    pub(crate) fn bert_words() -> Result<Self> {
        Self::matches(BERT_REGEX)
    }

    /// Starts a word at each [`SPACE`].
    pub(crate) fn metaspace_words() -> Result<Self> {
        Self::split(&format!("{SPACE}[^{SPACE}]*"))
    }

    pub(crate) fn metaspace() -> Self {
        Self::Replace { from: " ".into(), to: SPACE.into() }
    }
}

type Emit<'a> = &'a mut dyn FnMut(&str) -> Result<()>;

/// Calls `emit` with each word of `text`, until that fails. `first` says that nothing precedes the text.
pub(crate) fn for_each_word(steps: &[Step], text: &str, first: bool, emit: Emit) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((step, rest)) = steps.split_first() else { return emit(text) };
    let failed = |error: fancy_regex::Error| Error::Split(error.to_string());
    let changed = match step {
        Step::Nfc if is_nfc_quick(text.chars()) == IsNormalized::Yes => return for_each_word(rest, text, first, emit),
        Step::Nfc => text.nfc().collect(),
        Step::Nfkc => text.nfkc().collect(),
        Step::Nfd => text.nfd().collect(),
        Step::Lowercase => text.chars().flat_map(char::to_lowercase).collect(),
        Step::Precompiled(charsmap) => charsmap.normalise(text),
        Step::Replace { from, to } => text.replace(from, to),
        Step::ReplaceMatches { pattern, to } => pattern.try_replacen(text, 0, to.as_str()).map_err(failed)?.into(),
        Step::EnsurePrefix { prefix, first_only } if text.starts_with(prefix) || (*first_only && !first) => text.into(),
        Step::Prepend(prefix) | Step::EnsurePrefix { prefix, .. } => format!("{prefix}{text}"),
        Step::ByteLevel => text.bytes().map(|byte| BYTE_CHARS[usize::from(byte)]).collect(),
        Step::Matches(pattern) => {
            return pattern.find_iter(text).try_for_each(|found| {
                let found = found.map_err(failed)?;
                for_each_word(rest, found.as_str(), first && found.start() == 0, emit)
            });
        }
        Step::Split(pattern) => {
            let mut done = 0;
            for found in pattern.find_iter(text) {
                let found = found.map_err(failed)?;
                for border in [found.start(), found.end()] {
                    for_each_word(rest, &text[done..border], first && done == 0, emit)?;
                    done = border;
                }
            }
            return for_each_word(rest, &text[done..], first && done == 0, emit);
        }
    };
    for_each_word(rest, &changed, first, emit)
}
