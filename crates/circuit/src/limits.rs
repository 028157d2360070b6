//! The bounds on an architecture's file, and on the circuit that it and a model's settings unroll into.

pub(crate) const MAX_FILE_BYTES: usize = 256 << 10;
/// Of a string or a key in the file, and of an edge's id.
pub(crate) const MAX_TEXT_BYTES: usize = 512;
/// Of an array or a table in the file.
pub(crate) const MAX_ITEMS: usize = 256;
/// It bounds the parser's recursion too.
pub(crate) const MAX_EXPRESSION_BYTES: usize = 200;
/// The parts that a weight's rows are picked among.
pub(crate) const MAX_SHARES: usize = 16;

/// The groups that a layer's experts are in.
pub(crate) const MAX_EXPERT_GROUPS: usize = 32;

/// Of the Sinkhorn-Knopp algorithm, which a kernel runs for every row.
pub(crate) const MAX_ITERATIONS: usize = 1024;

/// No dim or width is larger. Products of two fit a `u64` with room to spare.
pub(crate) const MAX_DIM: u64 = 1 << 24;
pub(crate) const MAX_LAYERS: u64 = 1024;
/// How many uses of blocks one block of a layer may come to, by calling others.
pub(crate) const MAX_CALLS: usize = 32;
/// The nodes that those uses may have.
pub(crate) const MAX_BLOCK_NODES: usize = 1024;

/// A count over a whole circuit, which is taken before what it counts is allocated.
pub(crate) struct Allowance {
    unit: &'static str,
    limit: usize,
    used: usize,
}

impl Allowance {
    /// With those whose conditions fail, and one for each use of a block.
    pub(crate) const NODES: Self = Self { unit: "nodes", limit: 1 << 18, used: 0 };
    /// Each expert's counts as one.
    pub(crate) const MATRICES: Self = Self { unit: "matrices and vectors", limit: 1 << 19, used: 0 };
    /// Those that the circuit itself holds: filled vectors, RoPE's frequencies and the constants of hashes.
    pub(crate) const NUMBERS: Self = Self { unit: "constants", limit: 1 << 24, used: 0 };

    pub(crate) fn take(&mut self, count: usize) -> crate::Result<()> {
        self.used = self.used.saturating_add(count);
        if self.used > self.limit { Err(crate::Error::TooLarge { unit: self.unit, limit: self.limit }) } else { Ok(()) }
    }
}
