//! Quantised weights whose codes, scales and zero points lie in separate tensors.
//!
//! When a checkpoint is opened, [`fold`] puts one tensor in the place of each such group, under the name that the weight
//! would have unquantised. Its rows are made on demand, in a format whose rows or blocks carry their own scales.
//! So nothing else knows of the parts, and an expert can be made straight into a slot of a cache.

mod encoding;
mod fold;
mod scales;
mod writer;

use std::ops::Range;

use dwell_formats::Format;

use crate::Bytes;
pub(crate) use fold::fold;
use scales::Scales;
use writer::Writer;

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
    /// A word is eight rows of one column or group, in an order of its own, and the next word is of the next eight rows.
    Awq,
}

/// Some of a part's bytes, and where they start in it.
#[derive(Clone, Copy)]
struct Window<'a> {
    bytes: &'a [u8],
    start: usize,
}

impl<'a> Window<'a> {
    /// What it has from this offset in the part on.
    #[inline]
    fn at(self, offset: usize) -> &'a [u8] {
        &self.bytes[offset - self.start..]
    }

    #[inline]
    fn array<const N: usize>(self, offset: usize) -> [u8; N] {
        *self.at(offset).first_chunk().expect("the sizes of parts have been checked")
    }
}

impl Packed {
    /// The stored bytes that some rows are made from: their codes, extra bytes and scales. Rows are counted through all
    /// the matrices.
    pub(crate) fn parts(&self, rows: Range<usize>) -> [Bytes; 3] {
        let [codes, extra, scales] = self.spans(rows);
        [self.codes.slice(codes), self.extra.slice(extra), self.scales.bytes().slice(scales)]
    }

    fn spans(&self, rows: Range<usize>) -> [Range<usize>; 3] {
        let Extents { matrices, height, .. } = self.extents;
        let span = |part: &Bytes, is_by_rows: bool| {
            let together = if is_by_rows { 1 } else { height };
            let each = part.len() / (matrices * height / together);
            rows.start / together * each..rows.end.div_ceil(together) * each
        };
        let codes = span(&self.codes, matches!(self.order, Order::Rows | Order::Blocks));
        [codes, span(&self.extra, self.format == Format::NVFP4), self.scales.span(rows)]
    }

    /// Writes rows through the files' mapping, and lets go of the pages that it read. It allocates nothing.
    pub(crate) fn write(&self, runs: impl Iterator<Item = Range<usize>> + Clone, mut into: &mut [u8]) {
        let row_bytes = self.format.row_bytes(self.extents.columns).expect("a row is whole blocks");
        // That is a lookup in a table, which would take longer to release than to read.
        let is_one_row = into.len() == row_bytes;
        let [codes, extra, scales] =
            [&self.codes, &self.extra, self.scales.bytes()].map(|bytes| Window { bytes, start: 0 });
        for run in runs.clone() {
            let own = into.split_off_mut(..run.len() * row_bytes).expect("there is room for every run");
            Writer { packed: self, codes, extra, scales }.write(run, own);
        }
        if let Some(all) = runs.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).filter(|_| !is_one_row) {
            self.parts(all).iter().for_each(Bytes::release);
        }
    }

    /// Writes rows from copies of their [parts](Self::parts). It allocates nothing.
    pub(crate) fn write_from(&self, rows: Range<usize>, parts: [&[u8]; 3], into: &mut [u8]) {
        let spans = self.spans(rows.clone());
        let [codes, extra, scales] =
            std::array::from_fn(|part| Window { bytes: parts[part], start: spans[part].start });
        Writer { packed: self, codes, extra, scales }.write(rows, into);
    }
}
