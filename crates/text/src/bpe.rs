//! Byte-pair encoding: a word starts as its characters, and the best pair of neighbours merges until none can.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::error::{Error, Result};
use crate::vocabulary::{Alphabet, Vocabulary};

/// Merging takes about 100 bytes for each of a word's own, and with SentencePiece a "word" is the whole text. So a long
/// one is merged this many bytes at a time.
pub(crate) const WINDOW: usize = 32 << 10;
/// The end of a window is merged again with the next. Cutting a word at a token boundary changes no token, and the text
/// after a window moves only its last few boundaries.
pub(crate) const OVERLAP: usize = 4 << 10;

/// Which neighbours merge, and in what order.
pub(crate) enum Merges {
    /// The listed pairs of tokens, each with its place in the list.
    Ranked(HashMap<(u32, u32), u32>),
    /// Any pair that forms a token, the highest score first. Indexed by token.
    Scored(Vec<f32>),
    /// Any pair that forms a token, the lowest id first, as in tiktoken.
    ById,
}

impl Merges {
    /// Drops pairs that name an unknown token, since they can never occur.
    pub(crate) fn ranked<'a>(
        vocabulary: &Vocabulary,
        pairs: impl Iterator<Item = Result<(&'a str, &'a str)>>,
    ) -> Result<Self> {
        let mut ranks = HashMap::with_capacity(pairs.size_hint().0);
        for (rank, pair) in (0..).zip(pairs) {
            let (left, right) = pair?;
            if let Some(pair) = vocabulary.normal_id(left).zip(vocabulary.normal_id(right)) {
                ranks.entry(pair).or_insert(rank);
            }
        }
        Ok(Self::Ranked(ranks))
    }

    /// Splits a merge that is written as `left right`.
    pub(crate) fn parse(merge: &str) -> Result<(&str, &str)> {
        merge.split_once(' ').ok_or_else(|| Error::corrupt("the tokenizer", format!("merge {merge:?} is not a pair")))
    }
}

/// Encodes words that are already in the vocabulary's alphabet.
pub(crate) struct Bpe {
    pub(crate) merges: Merges,
    /// A word that is in the vocabulary becomes that token, even if no merges lead to it.
    pub(crate) ignore_merges: bool,
    /// For a character with no token and no byte fallback. Without it the character is dropped.
    pub(crate) unknown: Option<u32>,
}

/// A run of a word's bytes. One that was merged into its left neighbour is empty.
#[derive(Clone, Copy)]
struct Symbol {
    start: usize,
    end: usize,
    token: Option<u32>,
    previous: Option<usize>,
    next: usize,
}

/// Ordered by cost, then leftmost first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    cost: i64,
    left: usize,
    /// Where the right symbol ended when the pair was queued, which tells a stale candidate from a live one.
    end: usize,
    token: u32,
}

impl Bpe {
    /// Appends the tokens of `word`. It may stop early once there are more than `max`.
    pub(crate) fn encode(&self, vocabulary: &Vocabulary, mut word: &str, max: usize, tokens: &mut Vec<u32>) {
        if self.ignore_merges
            && let Some(token) = vocabulary.normal_id(word)
        {
            return tokens.push(token);
        }
        while !word.is_empty() && tokens.len() <= max {
            let window = &word[..word.floor_char_boundary(WINDOW)];
            let settled = if window.len() < word.len() { WINDOW - OVERLAP } else { WINDOW };
            let symbols = self.merge(vocabulary, window).into_iter().filter(|symbol| symbol.start < symbol.end);
            let mut done = 0;
            for Symbol { start, end, token, .. } in symbols.take_while(|symbol| symbol.start < settled) {
                match token {
                    Some(token) => tokens.push(token),
                    None => self.byte_fallback(vocabulary, &window[start..end], tokens),
                }
                done = end;
            }
            word = &word[done..];
        }
    }

    /// In O(n log n).
    fn merge(&self, vocabulary: &Vocabulary, word: &str) -> Vec<Symbol> {
        let mut symbols = Vec::with_capacity(word.len());
        for (index, (start, c)) in word.char_indices().enumerate() {
            let end = start + c.len_utf8();
            let token = vocabulary.normal_id(&word[start..end]);
            symbols.push(Symbol { start, end, token, previous: index.checked_sub(1), next: index + 1 });
        }
        let candidate = |symbols: &[Symbol], left: usize| {
            let (first, second) = (symbols[left], symbols.get(symbols[left].next)?);
            let (cost, token) = self.pair(vocabulary, first.token.zip(second.token), &word[first.start..second.end])?;
            Some(Reverse(Candidate { cost, left, end: second.end, token }))
        };
        let mut queue: BinaryHeap<_> = (0..symbols.len()).filter_map(|left| candidate(&symbols, left)).collect();
        while let Some(Reverse(Candidate { left, end, token, .. })) = queue.pop() {
            let first = symbols[left];
            let live = |second: &&mut Symbol| first.start < first.end && second.end == end;
            let Some(second) = symbols.get_mut(first.next).filter(live) else { continue };
            second.start = end;
            let next = second.next;
            symbols[left] = Symbol { end, token: Some(token), next, ..first };
            if let Some(after) = symbols.get_mut(next) {
                after.previous = Some(left);
            }
            queue.extend(first.previous.into_iter().chain([left]).filter_map(|left| candidate(&symbols, left)));
        }
        symbols
    }

    /// The cost of merging two neighbours into `text`, and the resulting token.
    fn pair(&self, vocabulary: &Vocabulary, pair: Option<(u32, u32)>, text: &str) -> Option<(i64, u32)> {
        match &self.merges {
            Merges::Ranked(ranks) => Some((i64::from(*ranks.get(&pair?)?), vocabulary.normal_id(text)?)),
            Merges::ById => vocabulary.normal_id(text).map(|token| (token.into(), token)),
            Merges::Scored(scores) => {
                let token = vocabulary.normal_id(text)?;
                let score = *scores.get(token as usize)?;
                // The bits of a float's magnitude are ordered as the magnitude is.
                let magnitude = i64::from(score.abs().to_bits());
                Some((if score < 0.0 { magnitude } else { -magnitude }, token))
            }
        }
    }

    fn byte_fallback(&self, vocabulary: &Vocabulary, character: &str, tokens: &mut Vec<u32>) {
        let bytes: Option<Vec<u32>> = match vocabulary.alphabet {
            Alphabet::SentencePiece => {
                character.bytes().map(|byte| vocabulary.id(&format!("<0x{byte:02X}>"))).collect()
            }
            Alphabet::ByteLevel => None,
        };
        match bytes {
            Some(bytes) => tokens.extend(bytes),
            None => tokens.extend(self.unknown),
        }
    }
}
