//! The names of a sequence's pages and states: a chain of hashes over its pages, which starts from the engine's identity.

use dwell_exec::PAGE_TOKENS;
use ring::digest::{Context, SHA256};

pub(crate) type Key = [u8; 32];

/// The page in which a sequence's first `len` tokens end, or the state after them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Unit {
    pub(crate) len: usize,
    pub(crate) is_state: bool,
}

impl Unit {
    pub(super) fn page(len: usize) -> Self {
        Self { len, is_state: false }
    }

    pub(super) fn state(len: usize) -> Self {
        Self { len, is_state: true }
    }

    /// Those that end after `start` tokens and within `end`.
    pub(super) fn whole_pages(start: usize, end: usize) -> impl Iterator<Item = Self> {
        (start / PAGE_TOKENS + 1..=end / PAGE_TOKENS).map(|pages| Self::page(pages * PAGE_TOKENS))
    }

    /// The index of its page in the sequence.
    pub(crate) fn index(self) -> usize {
        (self.len - 1) / PAGE_TOKENS
    }
}

/// What one file holds.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) key: Key,
    pub(super) is_state: bool,
}

pub(super) struct Keys<'a> {
    tokens: &'a [u32],
    /// For each page, the key of the one before it.
    parents: Vec<Key>,
}

impl<'a> Keys<'a> {
    pub(super) fn new(identity: Key, tokens: &'a [u32]) -> Self {
        let mut keys = Self { tokens, parents: vec![identity] };
        Unit::whole_pages(0, tokens.len()).for_each(|page| keys.parents.push(keys.entry(page).key));
        keys
    }

    pub(super) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn entry(&self, unit: Unit) -> Entry {
        let mut hash = Context::new(&SHA256);
        hash.update(&self.parents[unit.index()]);
        hash.update(&[unit.is_state.into()]);
        let own = &self.tokens[unit.index() * PAGE_TOKENS..unit.len];
        hash.update(&Vec::from_iter(own.iter().flat_map(|token| token.to_le_bytes())));
        Entry { key: finish(hash), is_state: unit.is_state }
    }
}

pub(super) fn finish(hash: Context) -> Key {
    hash.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}
