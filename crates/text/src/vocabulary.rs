//! The table of tokens.

use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;

/// SentencePiece's symbol for a space.
pub(crate) const SPACE: &str = "▁";

/// Prefixes a special token's text in a byte stream. It is invalid in UTF-8, so plain text cannot imitate one.
pub(crate) const SPECIAL: u8 = 0xff;

/// Ids may have gaps. This bounds the table that a corrupt id could ask for.
const MAX_TOKENS: u32 = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenType {
    /// Text, in the vocabulary's [`Alphabet`].
    Normal,
    /// Plain text that is matched whole, such as `<think>`.
    Added,
    /// A special token, such as `<|im_end|>`: matched whole, and skipped in decoding.
    Special,
    /// A gap in the ids.
    Unused,
}

/// How normal tokens represent bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alphabet {
    /// One printable character for each byte, as in GPT-2.
    ByteLevel,
    /// The text itself, with [`SPACE`] for a space and `<0x0A>` for a lone byte.
    SentencePiece,
}

/// The character for each byte: printable Latin-1 stands for itself, and the rest count up from U+0100.
pub(crate) const BYTE_CHARS: [char; 256] = {
    let mut chars = ['\0'; 256];
    let (mut byte, mut next) = (0, 0x100);
    while byte < 256 {
        if matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) {
            chars[byte] = byte as u8 as char;
        } else {
            chars[byte] = char::from_u32(next).unwrap();
            next += 1;
        }
        byte += 1;
    }
    chars
};

const CHAR_BYTES: [Option<u8>; 0x144] = {
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[BYTE_CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

/// Every token's text in one string, so that 150,000 tokens cost a few megabytes and no allocation each.
pub(crate) struct Vocabulary {
    pub(crate) alphabet: Alphabet,
    text: String,
    /// Token `id` is `text[bounds[id]..bounds[id + 1]]`.
    bounds: Vec<usize>,
    kinds: Vec<TokenType>,
    ids: HashTable<u32>,
    hasher: RandomState,
}

impl Vocabulary {
    /// `tokens` come in the order of their ids. Of two with the same text, the first is the one found.
    pub(crate) fn new<'a>(alphabet: Alphabet, tokens: impl Iterator<Item = (&'a str, TokenType)>) -> Self {
        let (mut text, mut bounds, mut kinds) = (String::new(), vec![0], Vec::new());
        for (token, kind) in tokens {
            text.push_str(token);
            bounds.push(text.len());
            kinds.push(kind);
        }
        let (mut ids, hasher) = (HashTable::with_capacity(kinds.len()), RandomState::new());
        let text_of = |&id: &u32| &text[bounds[id as usize]..bounds[id as usize + 1]];
        for id in (0..kinds.len() as u32).filter(|&id| kinds[id as usize] != TokenType::Unused) {
            let token = text_of(&id);
            ids.entry(hasher.hash_one(token), |other| text_of(other) == token, |id| hasher.hash_one(text_of(id)))
                .or_insert(id);
        }
        Self { alphabet, text, bounds, kinds, ids, hasher }
    }

    /// `listed` may come in any order, and leave gaps. Of two with the same id, the last counts.
    pub(crate) fn with_ids<'a>(
        alphabet: Alphabet,
        listed: impl Iterator<Item = (u32, &'a str, TokenType)>,
    ) -> Result<Self, String> {
        let mut tokens = Vec::with_capacity(listed.size_hint().0);
        for (id, text, kind) in listed {
            if id >= MAX_TOKENS {
                return Err(format!("token {text:?} has id {id}, and the limit is {MAX_TOKENS}"));
            }
            tokens.resize(tokens.len().max(id as usize + 1), ("", TokenType::Unused));
            tokens[id as usize] = (text, kind);
        }
        Ok(Self::new(alphabet, tokens.into_iter()))
    }

    pub(crate) fn len(&self) -> usize {
        self.kinds.len()
    }

    pub(crate) fn kind(&self, id: u32) -> TokenType {
        self.kinds.get(id as usize).copied().unwrap_or(TokenType::Unused)
    }

    /// The token as the model's files write it; empty for an id past the end.
    pub(crate) fn text(&self, id: u32) -> &str {
        self.bounds.get(id as usize..id as usize + 2).map_or("", |bounds| &self.text[bounds[0]..bounds[1]])
    }

    pub(crate) fn id(&self, text: &str) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(text), |&id| self.text(id) == text).copied()
    }

    /// Like [`Self::id`], but never a special token, which a word must not become.
    pub(crate) fn normal_id(&self, text: &str) -> Option<u32> {
        self.id(text).filter(|&id| self.kind(id) != TokenType::Special)
    }

    /// Like [`Self::decode`], but a special token gives its text.
    pub(crate) fn bytes(&self, id: u32) -> Vec<u8> {
        let mut bytes = if self.kind(id) == TokenType::Special { self.text(id).into() } else { Vec::new() };
        self.decode(id, &mut bytes);
        bytes
    }

    /// Appends the token's decoded bytes.
    pub(crate) fn decode(&self, id: u32, out: &mut Vec<u8>) {
        let text = self.text(id);
        match (self.kind(id), self.alphabet) {
            (TokenType::Special | TokenType::Unused, _) => {}
            (TokenType::Added, Alphabet::ByteLevel) => out.extend(text.bytes()),
            (TokenType::Normal, Alphabet::ByteLevel) => {
                for c in text.chars() {
                    match CHAR_BYTES.get(c as usize) {
                        Some(&Some(byte)) => out.push(byte),
                        _ => out.extend(c.encode_utf8(&mut [0; 4]).bytes()),
                    }
                }
            }
            (_, Alphabet::SentencePiece) => match lone_byte(text) {
                Some(byte) => out.push(byte),
                None => {
                    for (index, part) in text.split(SPACE).enumerate() {
                        out.extend((index > 0).then_some(b' '));
                        out.extend(part.bytes());
                    }
                }
            },
        }
    }
}

fn lone_byte(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
