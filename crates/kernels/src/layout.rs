//! Layouts that the host and every kind of kernel share. The CUDA source gets its constants from here.

use bytemuck::{Pod, Zeroable};

/// The positions in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// In a step of up to this many rows, each row gets the logits that it has alone, bit for bit (batch invariance).
pub const INVARIANT_ROWS: usize = 8;

/// No vocabulary has more tokens than these bits can number.
pub const TOKEN_TYPE_SHIFT: u32 = 24;

/// One row of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    /// The token fed. In a model that has token types, its type is in the bits from [`TOKEN_TYPE_SHIFT`] on.
    pub token: u32,
    /// Its place in its sequence, from 0.
    pub position: u32,
    /// Whose page table it uses.
    pub sequence: u32,
}

impl Row {
    /// Its token's index in the vocabulary.
    pub fn token_id(self) -> usize {
        self.token as usize % (1 << TOKEN_TYPE_SHIFT)
    }

    /// Its token's type, which is 0 in most models.
    pub fn token_type(self) -> usize {
        self.token as usize >> TOKEN_TYPE_SHIFT
    }
}
