//! One description of each weight format, which is all that the product loops know about it.
//!
//! A description reads the same block of several matrix rows at once, one row in each lane. So it is written like a
//! scalar decoder, whose every value happens to be a vector, and no product ever adds across lanes.

/// Repeats `$body` with `$name` as each value, so that the shifts and indices in it are constants.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}

mod floats;
mod fp8;
mod gridded;
mod int4;
mod k_quants;
mod small;
mod tabled;

use std::marker::PhantomData;
use std::ops::Range;

use dwell_formats::Format;

pub(super) use self::floats::{BF16, F16, F32};
pub(super) use self::fp8::{FP8, FP8G32, FP8G128, MXFP8};
pub(super) use self::gridded::{IQ1M, IQ1S, IQ2S, IQ2XS, IQ2XXS, IQ3S, IQ3XXS};
pub(super) use self::int4::{INT4G64, INT4G128, UINT4, UINT4G32, UINT4G64, UINT4G128};
pub(super) use self::k_quants::{Q2K, Q3K, Q4K, Q5K, Q6K};
pub(super) use self::small::{Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
pub(super) use self::tabled::{IQ4NL, IQ4XS, MXFP4, NVFP4};
use super::simd::Simd;

/// A format whose weights are floats.
pub(super) trait FloatFormat {
    const FORMAT: Format;
    /// The bytes in a weight: 2 or 4.
    const BYTES: usize;

    /// Reads consecutive weights.
    ///
    /// # Safety
    /// `S::LANES * BYTES` bytes at `from` are readable.
    unsafe fn read<S: Simd>(simd: S, from: *const u8) -> S::Floats;

    /// The `index`-th weight in each word.
    fn pick<S: Simd>(simd: S, words: S::Words, index: usize) -> S::Floats;
}

/// A format whose weights come in blocks, and within those in groups of `scale * code + offset`, or else
/// [biased](Shape::BIASED) ones.
pub(super) trait BlockFormat: Sized {
    /// The weights in a block.
    const LEN: usize;
    /// The bytes in a block.
    const BYTES: usize;
    /// The bytes before a row's blocks: at most 4.
    const HEADER: usize = 0;
    /// Whether it hands over codes in the order of [`Simd::read_along`].
    const ALONG: bool = false;
    /// Its groups.
    type Shape: Shape;

    /// Hands over a block's groups.
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>);
}

/// All that arithmetic needs to know of unpacked groups. Formats of one shape share their loops over many rows.
pub(super) trait Shape {
    /// The weights in a group: 16 or 32.
    const GROUP: usize;
    /// A width that holds every code, as [`Simd::dots`] understands it. Any under 4 is no faster than 4.
    const BITS: u32;
    /// Whether the offset is in codes, so that a weight is `scale * (code + offset)`.
    const BIASED: bool;
}

pub(super) struct Codes<const GROUP: usize, const BITS: u32, const BIASED: bool = false>;
pub(super) type Biased<const GROUP: usize, const BITS: u32> = Codes<GROUP, BITS, true>;

impl<const GROUP: usize, const BITS: u32, const BIASED: bool> Shape for Codes<GROUP, BITS, BIASED> {
    const GROUP: usize = GROUP;
    const BITS: u32 = BITS;
    const BIASED: bool = BIASED;
}

/// What takes the groups of a block.
pub(super) trait Groups<S: Simd> {
    /// What is kept of a group's codes until it has its scale.
    type Pending: Copy;

    /// Takes the codes of the `index`-th group, in any order. Each word holds four consecutive ones, one in each byte.
    fn start(&mut self, index: usize, codes: &[S::Words]) -> Self::Pending;

    /// Takes the rest of it. Groups finish in order.
    fn finish(&mut self, index: usize, pending: Self::Pending, scale: S::Floats, offset: S::Floats);

    /// Takes a whole group.
    #[inline(always)]
    fn take(&mut self, index: usize, codes: &[S::Words], scale: S::Floats, offset: S::Floats) {
        let pending = self.start(index, codes);
        self.finish(index, pending, scale, offset);
    }
}

/// The same block of `S::LANES` rows.
pub(super) struct Block<'a, S: Simd, F> {
    simd: S,
    /// In the first row.
    start: *const u8,
    stride: usize,
    /// The rows' first word, where that has a header: as the scale that it starts with, and as it is.
    header: (S::Floats, S::Words),
    format: PhantomData<(F, &'a [u8])>,
}

impl<'a, S: Simd, F: BlockFormat> Block<'a, S, F> {
    /// Some of the blocks of the rows that start `bytes`, `stride` bytes apart.
    #[inline(always)]
    pub(super) fn each(simd: S, bytes: &'a [u8], stride: usize, places: Range<usize>) -> impl Iterator<Item = Self> {
        let len = F::HEADER + places.end.max(1) * F::BYTES;
        assert!(F::BYTES >= 16 && len <= stride && (S::LANES - 1) * stride + len <= bytes.len());
        let word = match F::HEADER {
            0 => simd.splat_word(0),
            // SAFETY: every row was checked to have a block, which is at least this long.
            _ => unsafe { simd.read_across(bytes.as_ptr(), stride)[0] },
        };
        let header = (simd.low_halves(word), word);
        let at = move |place: usize| bytes.as_ptr().wrapping_add(F::HEADER + place * F::BYTES);
        places.map(move |place| Block { simd, start: at(place), stride, header, format: PhantomData })
    }

    /// The same block, where the compiler cannot tell that it is.
    #[inline(always)]
    pub(super) fn disguised(self) -> Self {
        Block { start: std::hint::black_box(self.start), ..self }
    }

    /// The 16 bytes from `at`.
    #[inline(always)]
    fn words(&self, at: usize) -> [S::Words; 4] {
        assert!(at + 16 <= F::BYTES);
        // SAFETY: the bytes lie within the block, and `each` checked that the last row's lies within the slice.
        unsafe { self.simd.read_across(self.start.add(at), self.stride) }
    }

    /// The same, for a format whose codes are [read along](BlockFormat::ALONG) the rows.
    #[inline(always)]
    fn along(&self, at: usize) -> [S::Words; 4] {
        assert!(F::ALONG && at + 16 <= F::BYTES);
        // SAFETY: as in `words`.
        unsafe { self.simd.read_along(self.start.add(at), self.stride) }
    }

    /// The F16 that the block starts with.
    #[inline(always)]
    fn first_half(&self) -> S::Floats {
        self.simd.low_halves(self.words(0)[0])
    }

    /// `N` words from `at`, where `N` is a multiple of four.
    #[inline(always)]
    fn array<const N: usize>(&self, at: usize) -> [S::Words; N] {
        let mut words = [self.simd.splat_word(0); N];
        for (index, four) in words.as_chunks_mut().0.iter_mut().enumerate() {
            *four = self.words(at + 16 * index);
        }
        words
    }
}

/// The `width` bits at bit `from` of every byte.
#[inline(always)]
fn fields<S: Simd, const N: usize>(simd: S, mut words: [S::Words; N], from: usize, width: i32) -> [S::Words; N] {
    for word in &mut words {
        *word = simd.byte_field(*word, from as i32, width, 0);
    }
    words
}

/// The low nibbles of 16 bytes, then their high ones.
#[inline(always)]
fn nibbles<S: Simd>(simd: S, packed: [S::Words; 4]) -> [S::Words; 8] {
    let (low, high) = (fields(simd, packed, 0, 4), fields(simd, packed, 4, 4));
    [low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]]
}

/// The `width` bits at bit `from` of every word.
#[inline(always)]
fn bits<S: Simd>(simd: S, word: S::Words, from: usize, width: i32) -> S::Words {
    simd.and(simd.shift_right(word, from as i32), simd.splat_word((1 << width) - 1))
}

/// Puts the `width` bits at bit `from` of every byte of `high` above the four bits of `codes`.
#[inline(always)]
fn extend<S: Simd>(simd: S, codes: &mut [S::Words], high: &[S::Words], from: usize, width: i32) {
    for (code, &high) in codes.iter_mut().zip(high) {
        *code = simd.or(*code, simd.byte_field(high, from as i32, width, 4));
    }
}

/// The `index`-th byte of each word, as [`dwell_formats::e4m3_as_half`] reads it.
#[inline(always)]
fn e4m3<S: Simd>(simd: S, word: S::Words, index: usize) -> S::Floats {
    let moved = simd.shift_right(simd.shift_left(word, 24 - 8 * index as i32), 17);
    simd.low_halves(simd.and(moved, simd.splat_word(0xbf80)))
}

/// The `index`-th byte of `words`.
#[inline(always)]
fn byte<S: Simd>(simd: S, words: &[S::Words], index: usize) -> S::Floats {
    simd.to_floats(simd.byte(words[index / 4], index % 4))
}
