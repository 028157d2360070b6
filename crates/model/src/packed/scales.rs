//! A scale for each tile of a matrix. A tile may be the whole matrix, a row, a group within a row, or a block.

use std::ops::Range;

use half::{bf16, f16};

use super::{Extents, Window};
use crate::Bytes;
use crate::tensor::Entry;

#[derive(Debug)]
pub(super) struct Scales {
    data: Bytes,
    read: fn(Window, usize) -> f32,
    /// The bytes in each.
    size: usize,
    reading: Reading,
    /// The rows of a matrix.
    height: usize,
    /// The logarithms of a tile's rows and columns.
    tile: [u32; 2],
    groups: usize,
    /// From one scale to that of the next matrix, the tile below, and the tile beside.
    strides: [usize; 3],
}

/// How a stored number becomes the factor on its weights.
#[derive(Debug)]
enum Reading {
    Plain,
    Reciprocal,
    /// Divided by this F32.
    Over(Bytes),
}

impl Scales {
    /// A scale of 1 for everything.
    pub(super) fn one() -> Self {
        let (data, tile) = (Vec::new().into(), [usize::BITS - 1; 2]);
        Self { data, read: |_, _| 1.0, size: 0, reading: Reading::Plain, height: 1, tile, groups: 1, strides: [0; 3] }
    }

    /// The tiles follow from the tensor's shape, since their sides are powers of two. The last may be cut short, but
    /// no block of `block_len` lies in two.
    pub(super) fn new(entry: &Entry, extents: Extents, block_len: usize, is_transposed: bool) -> Result<Self, String> {
        let (Extents { matrices, height, columns }, shape) = (extents, &entry.shape[..]);
        let (size, read): (_, fn(Window, usize) -> f32) = match entry.dtype() {
            "F32" => (4, |data, at| f32::from_le_bytes(data.array(at))),
            "F16" => (2, |data, at| f16::from_le_bytes(data.array(at)).to_f32()),
            "BF16" => (2, |data, at| bf16::from_le_bytes(data.array(at)).to_f32()),
            "U8" | "F8_E8M0" => (1, |data, at| f32::from_bits(u32::from(data.at(at)[0]) << 23)),
            other => return Err(format!("with scales in {other}")),
        };
        let (count, unsuited) = (shape.iter().product::<usize>(), || format!("with scales of the shape {shape:?}"));
        let [down, across] = match *shape {
            _ if count == 1 || count == matrices => [1, 1],
            [across, down] if is_transposed => [down, across],
            [.., down, 1, across, 1] if down * across * matrices == count => [down, across],
            [.., down, across] if down * across * matrices == count => [down, across],
            _ => [height, 1],
        };
        let side = |extent: usize, tiles: usize| {
            let side = extent.div_ceil(tiles.max(1)).next_power_of_two();
            (extent.div_ceil(side) == tiles).then_some(side.ilog2()).ok_or_else(unsuited)
        };
        let tile = [side(height, down)?, side(columns, across)?];
        if count != 1 && count != matrices * down * across || entry.data.len() != count * size {
            return Err(unsuited());
        }
        if 1 << tile[1] < block_len {
            return Err(format!("with a scale for each {} weights", 1 << tile[1]));
        }
        let strides = match count {
            1 => [0; 3],
            _ if is_transposed => [count, 1, down],
            _ => [down * across, across, 1],
        };
        Ok(Self {
            data: entry.data.clone(),
            read,
            size,
            reading: Reading::Plain,
            height,
            tile,
            groups: across,
            strides,
        })
    }

    /// With each one's reciprocal.
    pub(super) fn inverted(self) -> Self {
        Self { reading: Reading::Reciprocal, ..self }
    }

    /// With each one divided by the one number in a tensor.
    pub(super) fn over(self, denominator: &Entry) -> Result<Self, String> {
        match (denominator.dtype(), denominator.data.len()) {
            ("F32", 4) => Ok(Self { reading: Reading::Over(denominator.data.clone()), ..self }),
            (dtype, _) => Err(format!("with a denominator of the shape {:?} in {dtype}", denominator.shape)),
        }
    }

    pub(super) fn bytes(&self) -> &Bytes {
        &self.data
    }

    /// The tiles across a matrix.
    pub(super) fn groups(&self) -> usize {
        self.groups
    }

    /// The columns of a tile.
    pub(super) fn width(&self) -> usize {
        1 << self.tile[1]
    }

    /// Whether they are stored as powers of two.
    pub(super) fn are_exponents(&self) -> bool {
        self.size == 1
    }

    /// The index of a row's first scale. Rows are counted through all the matrices.
    #[inline]
    fn first(&self, row: usize) -> usize {
        row / self.height * self.strides[0] + ((row % self.height) >> self.tile[0]) * self.strides[1]
    }

    /// Where those of some rows lie in its [bytes](Self::bytes).
    pub(super) fn span(&self, rows: Range<usize>) -> Range<usize> {
        let last = self.first(rows.end - 1) + (self.groups - 1) * self.strides[2];
        self.first(rows.start) * self.size..(last + 1) * self.size
    }

    /// For any column of a row, its scale's byte, if they [are exponents](Self::are_exponents).
    #[inline]
    pub(super) fn exponents(&self, data: Window, row: usize) -> impl Fn(usize) -> [u8; 1] {
        let (bytes, shift) = (data.at(self.first(row)), self.tile[1]);
        move |column| [bytes[column >> shift]]
    }

    /// For any column of a row, what `make` makes of its scale and of its tile's place in the row. It is made once for
    /// neighbours.
    #[inline]
    pub(super) fn along<T: Copy>(
        &self,
        data: Window,
        row: usize,
        make: impl Fn(f32, usize) -> T,
    ) -> impl FnMut(usize) -> T {
        let (first, mut last) = (self.first(row), None);
        move |column| match (column >> self.tile[1], last) {
            (group, Some((known, made))) if group == known => made,
            (group, _) => {
                let scale = (self.read)(data, (first + group * self.strides[2]) * self.size);
                let factor = match &self.reading {
                    Reading::Plain => scale,
                    Reading::Reciprocal => scale.recip(),
                    Reading::Over(denominator) => scale / f32::from_le_bytes(denominator.as_chunks().0[0]),
                };
                last.insert((group, make(factor, group))).1
            }
        }
    }
}
