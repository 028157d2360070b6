//! Makes a weight's rows from its parts.

use std::ops::Range;

use dwell_formats::{E4M3_PER_HALF, Format};
use half::f16;

use super::{Extents, Order, Packed, Window};

/// Where AWQ puts each of eight rows in a word.
const AWQ_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// The rows and columns that are made together where a file has rows side by side, so that its cache lines are used whole.
const TILE: [usize; 2] = [64, 128];

/// A weight, with as much of each part as the rows to be written need.
pub(super) struct Writer<'a> {
    pub(super) packed: &'a Packed,
    pub(super) codes: Window<'a>,
    pub(super) extra: Window<'a>,
    pub(super) scales: Window<'a>,
}

impl Writer<'_> {
    pub(super) fn write(&self, run: Range<usize>, into: &mut [u8]) {
        let Packed { format, order, extents: Extents { columns, .. }, .. } = *self.packed;
        let bytes = |columns: usize| format.row_bytes(columns).expect("rows and tiles are whole blocks");
        let [down, across] = if matches!(order, Order::Gptq(_) | Order::Awq) { TILE } else { [1, columns] };
        let row_bytes = bytes(columns);
        for (rows, first) in into.chunks_mut(down * row_bytes).zip(run.step_by(down)) {
            for (row, into) in (first..).zip(rows.chunks_exact_mut(row_bytes)) {
                self.write_header(row, &mut into[..format.header_bytes()]);
            }
            for column in (0..columns).step_by(across) {
                let span = bytes(column)..bytes(columns.min(column + across));
                for (row, into) in (first..).zip(rows.chunks_exact_mut(row_bytes)) {
                    self.write_row(row, column, &mut into[span.clone()]);
                }
            }
        }
    }

    #[inline]
    fn along<T: Copy>(&self, row: usize, make: impl Fn(f32, usize) -> T) -> impl FnMut(usize) -> T {
        self.packed.scales.along(self.scales, row, make)
    }

    fn write_header(&self, row: usize, into: &mut [u8]) {
        match self.packed.format {
            Format::FP8 | Format::NVFP4 => into.copy_from_slice(&self.along(row, e4m3_scale)(0)),
            Format::UINT4 => into.copy_from_slice(&self.with_zeros(row)(0)),
            _ => {}
        }
    }

    /// Fills `into` with a row's blocks, from the column `start` on.
    fn write_row(&self, row: usize, start: usize, into: &mut [u8]) {
        let Extents { height, columns, .. } = self.packed.extents;
        let word = |index: usize| u32::from_le_bytes(self.codes.array(4 * index));
        match self.packed.order {
            Order::Blocks => self.copy_blocks(row, into),
            Order::Rows => {
                let runs = self.codes.at(row * columns / 2).as_chunks().0;
                self.pair_codes(row, start, into, |column| runs[column / 32]);
            }
            Order::Gptq(_) => self.pair_codes(row, start, into, by_eights(|column| word(column / 8 * height + row))),
            Order::Awq => self.pair_codes(
                row,
                start,
                into,
                by_eights(|column| {
                    let code = |column: usize| word(column * (height / 8) + row / 8) >> (4 * AWQ_ORDER[row % 8]) & 15;
                    (0..8).fold(0, |codes, i| codes | code(column + i) << (4 * i))
                }),
            ),
        }
    }

    /// For a whole row.
    fn copy_blocks(&self, row: usize, into: &mut [u8]) {
        let len = self.packed.codes.len() / (self.packed.extents.matrices * self.packed.extents.height);
        let stored = &self.codes.at(row * len)[..len];
        let (runs, scales) = (stored.as_chunks::<32>().0, self.along(row, e4m3_scale));
        match self.packed.format {
            Format::FP8G32 => fill::<32, _, _>(0, into, scales, |column| runs[column / 32]),
            Format::FP8G128 => fill::<128, _, _>(0, into, scales, |column| runs[column / 32]),
            Format::MXFP8 => {
                fill::<32, _, _>(0, into, self.packed.scales.exponents(self.scales, row), |column| runs[column / 32])
            }
            _ => into.copy_from_slice(stored),
        }
    }

    /// `run` gives the four-bit codes of 32 columns, with neighbours in a byte. A block pairs them otherwise.
    #[inline]
    fn pair_codes(&self, row: usize, start: usize, into: &mut [u8], run: impl Fn(usize) -> [u8; 16]) {
        let as_q4 = |column: usize| paired::<16>(run(column));
        let scales = self.along(row, |scale, _| half(scale));
        match self.packed.format {
            Format::NVFP4 => {
                let scales = self.extra.at(row * self.packed.extents.columns / 16).as_chunks::<4>().0;
                fill::<64, _, _>(start, into, |column| scales[column / 64], |column| paired::<8>(run(column)))
            }
            Format::MXFP4 => fill::<32, _, _>(start, into, self.packed.scales.exponents(self.scales, row), as_q4),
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
                fill::<32, _, _>(start, into, self.along(row, head), as_q4)
            }
        }
    }

    /// For any column of a row, its scale and its zero point.
    #[inline]
    fn with_zeros(&self, row: usize) -> impl FnMut(usize) -> [u8; 3] {
        self.along(row, move |scale, group| {
            let [low, high] = half(scale);
            [low, high, self.zero(row, group)]
        })
    }

    /// The code that stands for zero.
    #[inline]
    fn zero(&self, row: usize, group: usize) -> u8 {
        let (height, groups) = (self.packed.extents.height, self.packed.scales.groups());
        let nibble = |word: usize, nibble: usize| self.extra.at(4 * word + nibble / 2)[0] >> (nibble % 2 * 4) & 15;
        match self.packed.order {
            _ if self.packed.extra.is_empty() => 8,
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

/// The codes of 32 columns, where `eight` gives those of eight, from the low end of a word.
#[inline]
fn by_eights(eight: impl Fn(usize) -> u32) -> impl Fn(usize) -> [u8; 16] {
    move |column| (0..4).fold(0, |codes, i| codes | u128::from(eight(column + 8 * i)) << (32 * i)).to_le_bytes()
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

/// From bytes of neighbouring codes, makes bytes of codes that are `APART` columns apart.
#[inline]
fn paired<const APART: usize>(codes: [u8; 16]) -> [u8; 16] {
    std::array::from_fn(|i| {
        let first = i / APART * APART + i % APART / 2;
        let (low, high) = (codes[first], codes[first + APART / 2]);
        if i % 2 == 0 { low & 15 | high << 4 } else { low >> 4 | high & 0xf0 }
    })
}
