//! The prefix cache: the KV pages and states of earlier sequences, kept for later ones with the same prefix.

mod checkpoints;
pub(crate) mod disk;
mod radix_tree;

pub(crate) use self::checkpoints::Checkpoints;
pub(crate) use self::disk::DiskCache;
pub(crate) use self::radix_tree::{PageTable, RadixTree};

pub(crate) fn common_prefix_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
