//! Quantised weights whose codes, scales and zero points lie in separate tensors.
//!
//! When a checkpoint is opened, [`fold`] puts one tensor in the place of each such group, under the name that the weight
//! would have unquantised. Its rows are made on demand, in a format whose rows or blocks carry their own scales.
//! So nothing else knows of the parts, and an expert can be made straight into a slot of a cache.

mod encoding;
mod fold;
mod scales;

use std::ops::Range;

use dwell_formats::{E4M3_PER_HALF, Format};
use half::f16;

use crate::Bytes;
pub(crate) use fold::fold;
use scales::Scales;

/// Where AWQ puts each of eight rows in a word.
const AWQ_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// The rows and columns that are made together where a file has rows side by side, so that its cache lines are used whole.
const TILE: [usize; 2] = [64, 128];

/// The parts of a matrix, or of a stack of them. Their sizes have been checked against its shape.
#[derive(Debug)]
pub(crate) struct Packed {
    /// What its quantisation is called.
    pub(crate) name: &'static str,
    /// What it is made into.
    pub(crate) format: Format,
    extents: Extents,
    codes: Bytes,
    order: Order,
    /// Of NVFP4, the second level: one for each matrix.
    scales: Scales,
    /// NVFP4's scales for each 16, or the zero points of integers. It may be empty.
    extra: Bytes,
}

#[derive(Clone, Copy, Debug)]
struct Extents {
    matrices: usize,
    height: usize,
    columns: usize,
}

/// How codes lie in their tensor. Four-bit ones fill a word from its low end, and so do zero points.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Order {
    /// Row by row. A word of zero points is eight rows of one group, and the next word is of the next group.
    Rows,
    /// As the format has them, but for the scales of [`Packed::scales`].
    Blocks,
    /// A word is eight columns of one row, and the next word is of the next row. Zero points lie as AWQ's do, but in
    /// plain order, and less this number.
    Gptq(u8),
    /// A word is eight rows of one column or group, in [`AWQ_ORDER`], and the next word is of the next eight rows.
    Awq,
}

impl Packed {
    /// Writes rows, which are counted through all the matrices, and lets go of the pages that it read. It allocates
    /// nothing.
    pub(crate) fn write(&self, runs: impl Iterator<Item = Range<usize>> + Clone, mut into: &mut [u8]) {
        let Extents { matrices, height, columns } = self.extents;
        let bytes = |columns: usize| self.format.row_bytes(columns).expect("rows and tiles are whole blocks");
        let is_by_columns = matches!(self.order, Order::Gptq(_) | Order::Awq);
        let [down, across] = if is_by_columns { TILE } else { [1, columns] };
        let (row_bytes, is_one_row) = (bytes(columns), into.len() == bytes(columns));
        for run in runs.clone() {
            let own = into.split_off_mut(..run.len() * row_bytes).expect("there is room for every run");
            for (rows, first) in own.chunks_mut(down * row_bytes).zip(run.clone().step_by(down)) {
                for (row, into) in (first..).zip(rows.chunks_exact_mut(row_bytes)) {
                    self.write_header(row, &mut into[..self.format.header_bytes()]);
                }
                for column in (0..columns).step_by(across) {
                    let span = bytes(column)..bytes(columns.min(column + across));
                    for (row, into) in (first..).zip(rows.chunks_exact_mut(row_bytes)) {
                        self.write_row(row, column, &mut into[span.clone()]);
                    }
                }
            }
        }
        // That is a lookup in a table, which would take longer to release than to read.
        if is_one_row {
            return;
        }
        let first = runs.clone().map(|run| run.start).min().unwrap_or(0);
        let end = runs.map(|run| run.end).max().unwrap_or(0);
        let codes_together = if is_by_columns { height } else { 1 };
        for (part, rows) in [(&self.codes, codes_together), (&self.extra, height), (self.scales.bytes(), height)] {
            let each = part.len() / (matrices * height / rows);
            part.slice(first / rows * each..end.div_ceil(rows) * each).release();
        }
    }

    fn write_header(&self, row: usize, into: &mut [u8]) {
        match self.format {
            Format::FP8 | Format::NVFP4 => into.copy_from_slice(&self.scales.along(row, e4m3_scale)(0)),
            Format::UINT4 => into.copy_from_slice(&self.with_zeros(row)(0)),
            _ => {}
        }
    }

    /// Fills `into` with a row's blocks, from the column `start` on.
    fn write_row(&self, row: usize, start: usize, into: &mut [u8]) {
        let (Extents { height, columns, .. }, words) = (self.extents, self.codes.as_chunks().0);
        let word = |index: usize| u32::from_le_bytes(words[index]);
        match self.order {
            Order::Blocks => self.copy_blocks(row, into),
            Order::Rows => self.pair_codes(row, start, into, |column| word((row * columns + column) / 8)),
            Order::Gptq(_) => self.pair_codes(row, start, into, |column| word(column / 8 * height + row)),
            Order::Awq => self.pair_codes(row, start, into, |column| {
                let code = |column: usize| word(column * (height / 8) + row / 8) >> (4 * AWQ_ORDER[row % 8]) & 15;
                (0..8).fold(0, |codes, i| codes | code(column + i) << (4 * i))
            }),
        }
    }

    /// For a whole row.
    fn copy_blocks(&self, row: usize, into: &mut [u8]) {
        let len = self.codes.len() / (self.extents.matrices * self.extents.height);
        let stored = &self.codes[row * len..][..len];
        let (runs, scales) = (stored.as_chunks::<32>().0, self.scales.along(row, e4m3_scale));
        match self.format {
            Format::FP8G32 => fill::<32, _, _>(0, into, scales, |column| runs[column / 32]),
            Format::FP8G128 => fill::<128, _, _>(0, into, scales, |column| runs[column / 32]),
            Format::MXFP8 => fill::<32, _, _>(0, into, self.scales.along(row, exponent), |column| runs[column / 32]),
            _ => into.copy_from_slice(stored),
        }
    }

    /// `eight` gives the four-bit codes of eight columns, from the low end of a word. A block pairs them otherwise.
    #[inline]
    fn pair_codes(&self, row: usize, start: usize, into: &mut [u8], eight: impl Fn(usize) -> u32) {
        let pairs = |low: usize, apart: usize| spread(eight(low)) | spread(eight(low + apart)) << 4;
        let as_q4 = |column: usize| joined(pairs(column, 16), pairs(column + 8, 16));
        let scales = self.scales.along(row, |scale, _| half(scale));
        match self.format {
            Format::NVFP4 => {
                let scales = self.extra[row * self.extents.columns / 16..].as_chunks::<4>().0;
                let codes = |column: usize| joined(pairs(column, 8), pairs(column + 16, 8));
                fill::<64, _, _>(start, into, |column| scales[column / 64], codes)
            }
            Format::MXFP4 => fill::<32, _, _>(start, into, self.scales.along(row, exponent), as_q4),
            Format::Q4_0 => fill::<32, _, _>(start, into, scales, as_q4),
            Format::INT4G64 => fill::<64, _, _>(start, into, scales, as_q4),
            Format::INT4G128 => fill::<128, _, _>(start, into, scales, as_q4),
            Format::UINT4G32 => {
                let mut group = self.with_zeros(row);
                let both = |column: usize| {
                    let ([a, b, first], [c, d, second]) = (group(column), group(column + 32));
                    [a, b, c, d, first | second << 4]
                };
                fill::<64, _, _>(start, into, both, as_q4)
            }
            Format::UINT4G64 => fill::<64, _, _>(start, into, self.with_zeros(row), as_q4),
            Format::UINT4G128 => fill::<128, _, _>(start, into, self.with_zeros(row), as_q4),
            Format::UINT4 => fill::<32, _, _>(start, into, |_| [], as_q4),
            _ => {
                let head = |scale: f32, group: usize| {
                    let offset = -f16::from_f32(scale).to_f32() * f32::from(self.zero(row, group));
                    let ([a, b], [c, d]) = (half(scale), half(offset));
                    [a, b, c, d]
                };
                fill::<32, _, _>(start, into, self.scales.along(row, head), as_q4)
            }
        }
    }

    /// For any column of a row, its scale and its zero point.
    #[inline]
    fn with_zeros(&self, row: usize) -> impl FnMut(usize) -> [u8; 3] {
        self.scales.along(row, move |scale, group| {
            let [low, high] = half(scale);
            [low, high, self.zero(row, group)]
        })
    }

    /// The code that stands for zero.
    #[inline]
    fn zero(&self, row: usize, group: usize) -> u8 {
        let (height, groups) = (self.extents.height, self.scales.groups());
        let nibble = |word: usize, nibble: usize| self.extra[4 * word + nibble / 2] >> (nibble % 2 * 4) & 15;
        match self.order {
            _ if self.extra.is_empty() => 8,
            Order::Gptq(less) => (nibble(group * (height / 8) + row / 8, row % 8) + less) & 15,
            Order::Awq => nibble(group * (height / 8) + row / 8, AWQ_ORDER[row % 8]),
            _ => nibble((row / height * height.div_ceil(8) + row % height / 8) * groups + group, row % height % 8),
        }
    }
}

#[inline]
fn half(value: f32) -> [u8; 2] {
    f16::from_f32(value).to_le_bytes()
}

#[inline]
fn e4m3_scale(scale: f32, _group: usize) -> [u8; 2] {
    half(scale * E4M3_PER_HALF)
}

#[inline]
fn exponent(scale: f32, _group: usize) -> [u8; 1] {
    [(scale.to_bits() >> 23) as u8]
}

#[inline]
fn joined(first: u64, second: u64) -> [u8; 16] {
    (u128::from(first) | u128::from(second) << 64).to_le_bytes()
}

/// Writes blocks of `LEN` weights from the column `start` on: each a head, and `RUN` bytes of codes for each 32.
#[inline]
fn fill<const LEN: usize, const HEAD: usize, const RUN: usize>(
    start: usize,
    into: &mut [u8],
    mut head: impl FnMut(usize) -> [u8; HEAD],
    codes: impl Fn(usize) -> [u8; RUN],
) {
    for (index, block) in into.chunks_exact_mut(HEAD + LEN / 32 * RUN).enumerate() {
        let column = start + LEN * index;
        block[..HEAD].copy_from_slice(&head(column));
        for (index, run) in block[HEAD..].as_chunks_mut().0.iter_mut().enumerate() {
            *run = codes(column + 32 * index);
        }
    }
}

/// Gives each nibble a byte of its own.
#[inline]
fn spread(nibbles: u32) -> u64 {
    let steps = [(16, 0x0000_ffff_0000_ffff), (8, 0x00ff_00ff_00ff_00ff), (4, 0x0f0f_0f0f_0f0f_0f0f)];
    steps.into_iter().fold(nibbles.into(), |bits: u64, (shift, mask)| (bits | bits << shift) & mask)
}
