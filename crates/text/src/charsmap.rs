//! SentencePiece's precompiled normalisation: a table of strings and what each is replaced by.
//!
//! It is the size of a trie in four bytes, that trie, and the replacements, each of which ends in a zero byte. The trie is
//! Darts-clone's double array: a node's child for a byte is at the node's index, XOR its offset, XOR that byte.

use crate::error::{Error, Result};

/// Of a key, and of a replacement, in bytes. Real ones are at most about half of this.
const MAX_LEN: usize = 64;

const LABEL: u32 = 0x8000_00ff;
const HAS_VALUE: u32 = 1 << 8;
const HAS_LONG_OFFSET: u32 = 1 << 9;
const VALUE: u32 = 0x7fff_ffff;

pub(crate) struct Charsmap {
    nodes: Vec<u32>,
    replacements: String,
}

impl Charsmap {
    pub(crate) fn new(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let (len, rest) = bytes.split_first_chunk()?;
            let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            let nodes = trie.as_chunks().0.iter().map(|&node| u32::from_le_bytes(node)).collect();
            Some(Self { nodes, replacements: str::from_utf8(replacements).ok()?.into() })
        };
        read().ok_or_else(|| Error::corrupt("the tokenizer's precompiled_charsmap", "it is not a trie and its strings"))
    }

    /// Replaces the longest key at each place, as SentencePiece does.
    pub(crate) fn normalise(&self, mut text: &str) -> String {
        let mut normalised = String::with_capacity(text.len());
        while !text.is_empty() {
            let (character, rest) = text.split_at(text.ceil_char_boundary(1));
            let (replacement, rest) = self.longest(text).unwrap_or((character, rest));
            normalised.push_str(replacement);
            text = rest;
        }
        normalised
    }

    /// The replacement for the longest key that `text` starts with, and the text after that key.
    fn longest<'a>(&self, text: &'a str) -> Option<(&str, &'a str)> {
        let offset = |node: u32| (node >> 10 << if node & HAS_LONG_OFFSET == 0 { 0 } else { 8 }) as usize;
        let (mut index, mut longest) = (offset(*self.nodes.first()?), None);
        for (len, byte) in (1..=MAX_LEN).zip(text.bytes().take_while(|&byte| byte != 0)) {
            index ^= usize::from(byte);
            let Some(&node) = self.nodes.get(index).filter(|&node| node & LABEL == u32::from(byte)) else { break };
            index ^= offset(node);
            if node & HAS_VALUE != 0 {
                longest = Some((self.nodes.get(index)? & VALUE, len));
            }
        }
        let (start, len) = longest?;
        let replacement = self.replacements.get(start as usize..)?;
        let end = replacement.bytes().take(MAX_LEN + 1).position(|byte| byte == 0)?;
        Some((&replacement[..end], text.get(len..)?))
    }
}
