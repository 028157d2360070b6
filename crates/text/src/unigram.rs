//! SentencePiece's Unigram, as in XLM-RoBERTa: a word is the tokens whose scores have the highest sum.

use crate::bpe::{OVERLAP, WINDOW};
use crate::error::{Error, Result};
use crate::vocabulary::{TokenType, Vocabulary};

/// A character with no token scores this much less than any token.
const UNKNOWN_PENALTY: f64 = 10.0;
/// Each character of a word is looked up with every length up to the longest token's. Real ones have 16 characters.
const MAX_TOKEN_BYTES: usize = 512;

pub(crate) struct Unigram {
    /// By token.
    scores: Vec<f32>,
    /// For a run of characters with no token. Without it they are dropped.
    pub(crate) unknown: Option<u32>,
    unknown_score: f64,
    max_chars: usize,
}

/// The best way to reach a place in a word: its sum, and its last token with where that starts.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    start: usize,
    token: Option<u32>,
}

impl Unigram {
    pub(crate) fn new(vocabulary: &Vocabulary, scores: Vec<f32>, unknown: Option<u32>) -> Result<Self> {
        let normal = || (0..).zip(&scores).filter(|&(id, _)| vocabulary.kind(id) == TokenType::Normal);
        if let Some((id, _)) =
            normal().find(|&(id, score)| !score.is_finite() || vocabulary.text(id).len() > MAX_TOKEN_BYTES)
        {
            let cause = format!("token {id} has no finite score, or has over {MAX_TOKEN_BYTES} bytes");
            return Err(Error::corrupt("the tokenizer", cause));
        }
        let unknown_score = f64::from(normal().map(|(_, &score)| score).fold(0.0, f32::min)) - UNKNOWN_PENALTY;
        let max_chars = normal().map(|(id, _)| vocabulary.text(id).chars().count()).fold(1, usize::max);
        Ok(Self { scores, unknown, unknown_score, max_chars })
    }

    /// Appends the tokens of `word`, which is taken in windows as in BPE. It may stop early once there are more than `max`.
    pub(crate) fn encode(&self, vocabulary: &Vocabulary, mut word: &str, max: usize, tokens: &mut Vec<u32>) {
        let mut follows_unknown = false;
        while !word.is_empty() && tokens.len() <= max {
            let window = &word[..word.floor_char_boundary(WINDOW)];
            let settled = if window.len() < word.len() { WINDOW - OVERLAP } else { WINDOW };
            let mut done = 0;
            for (end, Path { token, .. }) in
                self.viterbi(vocabulary, window).take_while(|(_, path)| path.start < settled)
            {
                tokens.extend(token.or(self.unknown.filter(|_| !follows_unknown)));
                (done, follows_unknown) = (end, token.is_none());
            }
            word = &word[done..];
        }
    }

    /// The best path's steps, each with where it ends.
    fn viterbi(&self, vocabulary: &Vocabulary, word: &str) -> impl Iterator<Item = (usize, Path)> {
        let mut best: Vec<Option<Path>> = vec![None; word.len() + 1];
        for (start, _) in word.char_indices() {
            let before = best[start].map_or(0.0, |path| path.score);
            for (offset, c) in word[start..].char_indices().take(self.max_chars) {
                let end = start + offset + c.len_utf8();
                let token = vocabulary.normal_id(&word[start..end]);
                let score = match token.and_then(|token| self.scores.get(token as usize)) {
                    Some(&score) => before + f64::from(score),
                    None if offset == 0 => before + self.unknown_score,
                    None => continue,
                };
                if best[end].is_none_or(|path| score > path.score) {
                    best[end] = Some(Path { score, start, token });
                }
            }
        }
        let step = |end: usize| Some((end, best[end]?));
        Vec::from_iter(std::iter::successors(step(word.len()), |(_, path)| step(path.start))).into_iter().rev()
    }
}
