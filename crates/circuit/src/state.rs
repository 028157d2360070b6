//! The KV cache and the recurrent state of a layer.

use crate::Format;

/// What a layer remembers of a sequence between steps.
///
/// What grows with the sequence is kept in pages. The rest is as of its last row, and starts afresh at position 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A key and a value for every position.
    Full {
        /// The number of key and value heads.
        kv_heads: usize,
        /// The width of a head.
        head_dim: usize,
        /// That of a value. It differs only in latent attention, and where values are their own keys.
        value_dim: usize,
        /// How they are stored: `F16` or `Q8_0`.
        format: Format,
    },
    /// A key and a value, in `F16`, for the last positions.
    Windowed {
        /// The number of key and value heads.
        kv_heads: usize,
        /// The width of a head.
        head_dim: usize,
        /// That of a value.
        value_dim: usize,
        /// The positions that a row sees, its own among them.
        window: usize,
    },
    /// A key for every whole group of positions, in the page of its last.
    Groups {
        /// The width of a key.
        width: usize,
        /// The positions in a group.
        group: usize,
        /// How it is stored: `F32` or `F16`.
        format: Format,
    },
    /// A hidden state, in `F16`, for every position.
    Hidden {
        /// Its length.
        width: usize,
    },
    /// An `F32` matrix of a fixed size, whose meaning is its op's. Executors need no code for a new one.
    Recurrent {
        /// Its height.
        rows: usize,
        /// Its width.
        columns: usize,
    },
}

impl State {
    /// The number of key and value heads and their width, if it holds any.
    pub fn heads(self) -> Option<(usize, usize)> {
        match self {
            Self::Full { kv_heads, head_dim, .. } | Self::Windowed { kv_heads, head_dim, .. } => {
                Some((kv_heads, head_dim))
            }
            Self::Groups { .. } | Self::Hidden { .. } | Self::Recurrent { .. } => None,
        }
    }

    /// The width of a value, or 0.
    pub fn value_dim(self) -> usize {
        if let Self::Full { value_dim, .. } | Self::Windowed { value_dim, .. } = self { value_dim } else { 0 }
    }

    /// The bytes that each position adds to it.
    pub fn bytes_per_position(self) -> u64 {
        match self {
            Self::Full { kv_heads, head_dim, value_dim, format } => {
                product([1, kv_heads, format.row_bytes(head_dim + value_dim).unwrap_or(0)])
            }
            Self::Groups { width, group, format } => (format.block_bytes() * width).div_ceil(group) as u64,
            Self::Hidden { width } => 2 * width as u64,
            Self::Windowed { .. } | Self::Recurrent { .. } => 0,
        }
    }

    /// The bytes that it takes for a sequence, whatever its length.
    pub fn bytes_per_sequence(self) -> u64 {
        match self {
            Self::Full { .. } | Self::Groups { .. } | Self::Hidden { .. } => 0,
            Self::Windowed { kv_heads, head_dim, value_dim, window } => {
                product([2 * kv_heads, head_dim + value_dim, window - 1])
            }
            Self::Recurrent { rows, columns } => product([4, rows, columns]),
        }
    }
}

fn product(factors: [usize; 3]) -> u64 {
    factors.into_iter().fold(1, |product, factor| product.saturating_mul(factor as u64))
}
