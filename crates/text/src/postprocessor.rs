//! The input of an encoder: a text, or a pair of them, among the special tokens that the model expects.

/// A part of an input, with the token type that it gets.
pub(crate) type Item = (Piece, u32);

#[derive(Clone, Copy)]
pub(crate) enum Piece {
    Token(u32),
    /// The first text or the second.
    Text(usize),
}

/// What an embedding model or a reranker reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Encoding {
    /// With the special tokens.
    pub tokens: Vec<u32>,
    /// The type of each token. With BERT, it is 1 from the second text on.
    pub type_ids: Vec<u32>,
    /// Whether a text was cut short.
    pub is_truncated: bool,
}

pub(crate) struct PostProcessor {
    pub(crate) single: Vec<Item>,
    pub(crate) pair: Vec<Item>,
}

impl PostProcessor {
    /// `before` and `after` go around the whole, and `between` between two texts. Only what follows that has `second_type`.
    pub(crate) fn new(before: Option<u32>, between: &[u32], after: Option<u32>, second_type: u32) -> Self {
        let token = |type_id| move |token| (Piece::Token(token), type_id);
        let first = || before.map(token(0)).into_iter().chain([(Piece::Text(0), 0)]);
        let second = [(Piece::Text(1), second_type)].into_iter().chain(after.map(token(second_type)));
        let pair = first().chain(between.iter().copied().map(token(0))).chain(second).collect();
        Self { single: first().chain(after.map(token(0))).collect(), pair }
    }

    /// The token that it puts before a text.
    pub(crate) fn first_token(&self) -> Option<u32> {
        if let Some(&(Piece::Token(token), _)) = self.single.first() { Some(token) } else { None }
    }

    pub(crate) fn tokens(&self) -> impl Iterator<Item = u32> {
        special_tokens(&self.single).chain(special_tokens(&self.pair))
    }

    /// With texts cut at their ends, as little as leaves at most `max` tokens. The longer is cut first.
    pub(crate) fn apply(&self, first: &[u32], second: Option<&[u32]>, max: usize) -> Encoding {
        let (items, second) = second.map_or((&self.single, &[][..]), |second| (&self.pair, second));
        let room = max.saturating_sub(special_tokens(items).count());
        let (texts, shorter) = ([first, second], usize::from(first.len() > second.len()));
        let mut lens = [room - texts[shorter].len().min(room / 2); 2];
        lens[shorter] = room - lens[shorter];
        let is_truncated = first.len() + second.len() > room;
        let mut encoding = Encoding { is_truncated, ..Encoding::default() };
        for &(piece, type_id) in items {
            match piece {
                Piece::Token(token) => encoding.tokens.push(token),
                Piece::Text(text) => encoding.tokens.extend(texts[text].iter().take(lens[text])),
            }
            encoding.type_ids.resize(encoding.tokens.len(), type_id);
        }
        encoding
    }
}

fn special_tokens(items: &[Item]) -> impl Iterator<Item = u32> {
    items.iter().filter_map(|&(piece, _)| if let Piece::Token(token) = piece { Some(token) } else { None })
}
