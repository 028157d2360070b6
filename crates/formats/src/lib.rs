//! Element and block formats of weights. Internal to Dwell, but for [`Format`] and its documented methods, which the
//! public crates re-export and which therefore stay.
//!
//! A [`Format`] says how a run of numbers is stored: in blocks of [`Format::block_len`] numbers, each
//! [`Format::block_bytes`] long, laid out as in GGUF files. Those from [`Format::FP8`] on are Dwell's own, for weights
//! whose files keep scales apart, and in three of them a row starts with a header. [`Format::decode`] defines what
//! those bytes mean, and is what kernels are tested against; `Format::encode` quantises.
//!
//! ```
//! use dwell_formats::Format;
//!
//! let row: Vec<f32> = (0..64).map(|i| i as f32 / 64.0).collect();
//! let mut bytes = vec![0; Format::Q8_0.row_bytes(row.len()).unwrap()];
//! Format::Q8_0.encode(&row, &mut bytes);
//!
//! let mut back = [0.0; 64];
//! Format::Q8_0.decode(&bytes, &mut back);
//! assert!((back[40] - row[40]).abs() < 0.005);
//! ```
//!
//! A new format is a variant, its place in `Format::description` and in `WEIGHTS`, and one `Description` beside its
//! two functions.

mod block;
mod elements;
mod field;
mod fit;
mod gridded;
mod grids;
mod int4;
mod k_quants;
mod k_small;
mod minifloat;
mod q_small;
mod q_zero;
mod tabled;
mod ternary;

use std::fmt;

use block::Description;
pub use grids::Grid;
pub use minifloat::{E4M3_PER_HALF, e4m3_as_half};
pub use tabled::{FP4_VALUES, IQ4_VALUES};

/// How the numbers of a tensor are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// Signed 32-bit integers: token ids and indices, never weights.
    I32,
    /// 32 four-bit codes with one scale.
    Q4_0,
    /// 32 eight-bit codes with one scale.
    Q8_0,
    /// 256 four-bit codes, with a scale and a minimum for each 32.
    Q4K,
    /// 256 five-bit codes, with a scale and a minimum for each 32.
    Q5K,
    /// 256 six-bit codes, with a scale for each 16.
    Q6K,
    /// 32 four-bit codes with a scale and a minimum.
    Q4_1,
    /// 32 five-bit codes with one scale.
    Q5_0,
    /// 32 five-bit codes with a scale and a minimum.
    Q5_1,
    /// 256 two-bit codes, with a scale and a minimum for each 16.
    Q2K,
    /// 256 three-bit codes, with a scale for each 16.
    Q3K,
    /// 32 four-bit floats with a power of two as their scale.
    MXFP4,
    /// 32 four-bit codes of unevenly spaced values, with one scale.
    IQ4NL,
    /// 256 such codes, with a scale for each 32.
    IQ4XS,
    /// 256 numbers, each four of them one of 256 points.
    IQ3XXS,
    /// 256 numbers, each four of them one of 512 points.
    IQ3S,
    /// 256 numbers, each eight of them one of 256 points.
    IQ2XXS,
    /// 256 numbers, each eight of them one of 512 points.
    IQ2XS,
    /// 256 numbers, each eight of them one of 1,024 points.
    IQ2S,
    /// 256 numbers, each eight of them one of 2,048 points, with a scale for each 32.
    IQ1S,
    /// The same, with a scale for each 16.
    IQ1M,
    /// 32 eight-bit floats (E4M3). A row starts with its scale.
    FP8,
    /// 64 four-bit floats, with an E4M3 scale for each 16. A row starts with a copy of its tensor's scale.
    NVFP4,
    /// 32 eight-bit floats with one scale.
    FP8G32,
    /// 128 eight-bit floats with one scale.
    FP8G128,
    /// 32 eight-bit floats with a power of two as their scale.
    MXFP8,
    /// 64 four-bit codes with one scale.
    INT4G64,
    /// 128 four-bit codes with one scale.
    INT4G128,
    /// 64 four-bit codes, with a scale and a zero point for each 32.
    UINT4G32,
    /// 64 four-bit codes with a scale and a zero point.
    UINT4G64,
    /// 128 four-bit codes with a scale and a zero point.
    UINT4G128,
    /// 32 four-bit codes. A row starts with its scale and its zero point.
    UINT4,
}

impl Format {
    /// The formats that a weight may have.
    #[doc(hidden)]
    #[rustfmt::skip]
    pub const WEIGHTS: [Format; 34] = [
        Self::F32, Self::F16, Self::BF16, Self::Q4_0, Self::Q8_0, Self::Q4K, Self::Q5K, Self::Q6K, Self::Q4_1,
        Self::Q5_0, Self::Q5_1, Self::Q2K, Self::Q3K, Self::MXFP4, Self::IQ4NL, Self::IQ4XS, Self::IQ3XXS, Self::IQ3S,
        Self::IQ2XXS, Self::IQ2XS, Self::IQ2S, Self::IQ1S, Self::IQ1M, Self::FP8, Self::NVFP4, Self::FP8G32,
        Self::FP8G128, Self::MXFP8, Self::INT4G64, Self::INT4G128, Self::UINT4G32, Self::UINT4G64, Self::UINT4G128,
        Self::UINT4,
    ];

    /// The formats that [`encode`](Self::encode) is good enough for to quantise a real model.
    #[doc(hidden)]
    pub const TARGETS: [Format; 8] =
        [Self::F32, Self::F16, Self::BF16, Self::Q4_0, Self::Q8_0, Self::Q4K, Self::Q5K, Self::Q6K];

    const fn description(self) -> &'static Description {
        match self {
            Self::F32 => &elements::F32,
            Self::F16 => &elements::F16,
            Self::BF16 => &elements::BF16,
            Self::I32 => &elements::I32,
            Self::Q4_0 => &q_zero::Q4_0,
            Self::Q8_0 => &q_zero::Q8_0,
            Self::Q4K => &k_quants::Q4_K,
            Self::Q5K => &k_quants::Q5_K,
            Self::Q6K => &k_quants::Q6_K,
            Self::Q4_1 => &q_small::Q4_1,
            Self::Q5_0 => &q_small::Q5_0,
            Self::Q5_1 => &q_small::Q5_1,
            Self::Q2K => &k_small::Q2_K,
            Self::Q3K => &k_small::Q3_K,
            Self::MXFP4 => &tabled::MXFP4,
            Self::IQ4NL => &tabled::IQ4_NL,
            Self::IQ4XS => &tabled::IQ4_XS,
            Self::IQ3XXS => &gridded::IQ3_XXS,
            Self::IQ3S => &gridded::IQ3_S,
            Self::IQ2XXS => &gridded::IQ2_XXS,
            Self::IQ2XS => &gridded::IQ2_XS,
            Self::IQ2S => &gridded::IQ2_S,
            Self::IQ1S => &ternary::IQ1_S,
            Self::IQ1M => &ternary::IQ1_M,
            Self::FP8 => &minifloat::FP8,
            Self::NVFP4 => &minifloat::NVFP4,
            Self::FP8G32 => &minifloat::FP8_G32,
            Self::FP8G128 => &minifloat::FP8_G128,
            Self::MXFP8 => &minifloat::MXFP8,
            Self::INT4G64 => &int4::INT4_G64,
            Self::INT4G128 => &int4::INT4_G128,
            Self::UINT4G32 => &int4::UINT4_G32,
            Self::UINT4G64 => &int4::UINT4_G64,
            Self::UINT4G128 => &int4::UINT4_G128,
            Self::UINT4 => &int4::UINT4,
        }
    }

    fn all() -> impl Iterator<Item = Format> {
        Self::WEIGHTS.into_iter().chain([Self::I32])
    }

    /// The format of this name, in either case: `Q4_K`, `bf16`.
    pub fn from_name(name: &str) -> Option<Format> {
        Self::all().find(|format| format.name().eq_ignore_ascii_case(name))
    }

    /// The format with this type number in GGUF files.
    pub fn from_gguf_type(number: u32) -> Option<Format> {
        Self::all().find(|format| format.gguf_type() == number)
    }

    /// The usual name, such as `Q4_K`.
    pub const fn name(self) -> &'static str {
        self.description().name
    }

    /// The type number in GGUF files. Dwell's own formats have numbers over 65,535.
    pub const fn gguf_type(self) -> u32 {
        self.description().gguf_type
    }

    /// The numbers in one block: 1 for an element format.
    pub const fn block_len(self) -> usize {
        self.description().block_len
    }

    /// The bytes in one block.
    pub const fn block_bytes(self) -> usize {
        self.description().block_bytes
    }

    /// The bytes that come before a row's blocks: none, but for FP8, NVFP4 and UINT4.
    pub const fn header_bytes(self) -> usize {
        self.description().header_bytes
    }

    /// Whether its numbers are small integers times scales, which a product can multiply with 8-bit activations.
    #[doc(hidden)]
    pub const fn has_integer_codes(self) -> bool {
        self.block_len() > 1 && !matches!(self, Self::FP8 | Self::FP8G32 | Self::FP8G128 | Self::MXFP8)
    }

    /// The bytes that a row of `len` numbers takes, or `None` if they are not whole blocks or the size overflows.
    pub const fn row_bytes(self, len: usize) -> Option<usize> {
        match (len / self.block_len()).checked_mul(self.block_bytes()) {
            Some(blocks) if len.is_multiple_of(self.block_len()) => blocks.checked_add(self.header_bytes()),
            _ => None,
        }
    }

    /// The bytes that an array of this shape takes, row after row.
    #[doc(hidden)]
    pub fn array_bytes(self, shape: &[usize]) -> Option<usize> {
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        outer.iter().try_fold(self.row_bytes(columns)?, |bytes, &extent| bytes.checked_mul(extent))
    }

    /// Expands a row's `bytes`, which need no alignment, into `values`. Rows with no
    /// [header](Self::header_bytes) may be given several at a time.
    ///
    /// # Panics
    /// Unless `bytes.len()` is [`row_bytes`](Self::row_bytes) of `values.len()`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        self.check_lengths(values.len(), bytes.len());
        self.decode_part(bytes, 0, values);
    }

    /// Expands whole blocks of the row that `bytes` starts with, from the column `first` on.
    #[doc(hidden)]
    pub fn decode_part(self, bytes: &[u8], first: usize, values: &mut [f32]) {
        let [start, end] = [first, first + values.len()].map(|len| self.row_bytes(len).expect("blocks are whole"));
        (self.description().decode)(&bytes[..self.header_bytes()], &bytes[start..end], values);
    }

    /// Expands rows of `columns` numbers.
    #[doc(hidden)]
    pub fn decode_rows(self, columns: usize, bytes: &[u8]) -> Vec<f32> {
        let rows = bytes.chunks(self.row_bytes(columns).expect("blocks are whole"));
        let mut values = vec![0.0; rows.len() * columns];
        rows.zip(values.chunks_mut(columns)).for_each(|(bytes, values)| self.decode(bytes, values));
        values
    }

    /// Stores a row in `bytes`: for the [`TARGETS`](Self::TARGETS), with as little squared error as a short search
    /// finds, and otherwise by plain rounding, which serves to make models for tests. The result is the same on every
    /// CPU. A block that holds an infinity or a NaN decodes to unspecified numbers.
    ///
    /// # Panics
    /// Unless `bytes.len()` is [`row_bytes`](Self::row_bytes) of `values.len()`.
    #[doc(hidden)]
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        self.check_lengths(values.len(), bytes.len());
        let (header, blocks) = bytes.split_at_mut(self.header_bytes());
        (self.description().encode)(values, header, blocks);
    }

    /// Encodes rows of `columns` numbers.
    #[doc(hidden)]
    pub fn encode_rows(self, columns: usize, values: &[f32]) -> Vec<u8> {
        let (rows, row_bytes) = (values.chunks(columns), self.row_bytes(columns).expect("blocks are whole"));
        let mut bytes = vec![0; rows.len() * row_bytes];
        rows.zip(bytes.chunks_mut(row_bytes)).for_each(|(values, bytes)| self.encode(values, bytes));
        bytes
    }

    fn check_lengths(self, values: usize, bytes: usize) {
        assert!(self.row_bytes(values) == Some(bytes), "{values} numbers of {self} do not take {bytes} bytes");
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
