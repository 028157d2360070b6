//! Packs all that the GPU needs for a batch into one run of bytes.
//!
//! That is its own length; the shape, planes, code blocks, images and restart intervals; and then each image's
//! Huffman tables and unstuffed scan, or its coefficients if the host must decode them.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use super::abi::{HuffmanTable, Interval, PREFIX_BITS, Picture, Quantizer};
use super::plan::Plan;
use crate::codestream::Quantization;
use crate::jpeg::{Block, Decoder, Frame, SingleScan};
use crate::simd::Isa;

/// A table is shared with an equal one among this many before it. The tiles of a slide all have the same.
const RECENT_TABLES: usize = 8;
/// The decoder reads a little past a scan's end.
const OVERHANG: usize = 16;

/// Where the arrays begin, in bytes.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Sections {
    pub(super) shape: usize,
    pub(super) planes: usize,
    pub(super) blocks: usize,
    pub(super) pictures: usize,
    pub(super) intervals: usize,
}

pub(super) struct Upload<'a> {
    pub(super) bytes: &'a mut Vec<u8>,
    pub(super) sections: Sections,
    /// The images that it has room for, and those so far.
    pub(super) room: usize,
    pub(super) count: usize,
    plan: &'a Plan,
    /// The class, definition and place of each Huffman table.
    tables: Vec<(usize, Cow<'a, [u8]>, u32)>,
}

impl<'a> Upload<'a> {
    /// Begins a batch of up to `room` images in `bytes`.
    pub(super) fn new(bytes: &'a mut Vec<u8>, plan: &'a Plan, room: usize) -> Self {
        bytes.clear();
        append(bytes, &[0u32]);
        let shape = append(bytes, &[plan.shape]);
        let (planes, blocks) = (append(bytes, &plan.planes), append(bytes, &plan.blocks));
        let pictures = append(bytes, &[0u8; 0]);
        let intervals = pictures + room * size_of::<Picture>();
        bytes.resize(intervals + room * plan.dims.intervals as usize * size_of::<Interval>(), 0);
        Self {
            bytes,
            sections: Sections { shape, planes, blocks, pictures, intervals },
            room,
            count: 0,
            plan,
            tables: Vec::new(),
        }
    }

    /// Returns whether the image was added. One in which the host finds a fault is not.
    pub(super) fn add(&mut self, isa: Isa, frame: &'a Frame<'a>, quantization: &Quantization) -> bool {
        let mut picture = Picture::zeroed();
        let added = match frame.single_scan() {
            Some(scan) => self.scan(scan, &mut picture),
            None => self.coefficients(isa, frame, &mut picture),
        };
        if added.is_none() {
            return false;
        }
        picture.present = 1;
        picture.steps.iter_mut().zip(&frame.components).for_each(|(to, component)| *to = component.quantization);
        for (to, band) in picture.quantizers.iter_mut().zip(&quantization.bands) {
            *to = Quantizer { step: band.step, per_step: 1.0 / band.step, limit: band.limit() as u32 };
        }
        put(self.bytes, self.sections.pictures, self.count, &picture);
        self.count += 1;
        true
    }

    pub(super) fn finish(&mut self) {
        let len = self.bytes.len().next_multiple_of(16) + OVERHANG;
        self.bytes.resize(len, 0);
        put(self.bytes, 0, 0, &(len as u32));
    }

    fn scan(&mut self, scan: SingleScan<'a>, picture: &mut Picture) -> Option<()> {
        let shape = &self.plan.shape;
        for (index, definition) in scan.tables().enumerate() {
            picture.tables[index] = self.table(index % 2, definition?)?;
        }
        // A thread that starts within a scan can learn its place in the MCU only as far as the tables tell it apart.
        let blocks = shape.grids.map(|grid| (grid.sampling[0] * grid.sampling[1]) as usize);
        let choices = picture.tables.chunks(2).zip(blocks).flat_map(|(pair, count)| std::iter::repeat_n(pair, count));
        let choices: Vec<_> = choices.collect();
        let repeats = |period: &usize| choices.chunks(*period).all(|part| part == &choices[..*period]);
        picture.period = (1..=choices.len()).find(repeats)? as u32;
        picture.first_block = self.count as u32 * shape.mcus * shape.mcu_blocks;

        let (mut index, section) = (self.count * self.plan.dims.intervals as usize, self.sections.intervals);
        let mut start = append(self.bytes, &[0u8; 0]);
        scan.unstuff(self.bytes, |bytes| {
            let interval = Interval { start: start as u32, bytes: (bytes.len() - start) as u32 };
            put(bytes, section, index, &interval);
            (index, start) = (index + 1, bytes.len().next_multiple_of(4));
            bytes.resize(start, 0);
        })
    }

    fn table(&mut self, class: usize, definition: Cow<'a, [u8]>) -> Option<u32> {
        let mut recent = self.tables.iter().rev().take(RECENT_TABLES);
        if let Some(known) = recent.find(|known| known.0 == class && known.1 == definition) {
            return Some(known.2);
        }
        let place = append(self.bytes, &[HuffmanTable::new(class, &definition)?]) as u32;
        self.tables.push((class, definition, place));
        Some(place)
    }

    fn coefficients(&mut self, isa: Isa, frame: &Frame<'_>, picture: &mut Picture) -> Option<()> {
        let (mut decoder, first) = (Decoder::new(frame, isa).ok()?, self.bytes.len().div_ceil(size_of::<Block>()));
        self.bytes.resize(first * size_of::<Block>(), 0);
        picture.first_block = first as u32;
        for _ in 0..frame.mcus().1 {
            self.bytes.extend_from_slice(cast_slice(decoder.row().ok()?.coefficients()));
        }
        Some(())
    }
}

/// Returns where it begins, which is a multiple of 16.
fn append<T: Pod>(bytes: &mut Vec<u8>, values: &[T]) -> usize {
    let start = bytes.len().next_multiple_of(16);
    bytes.resize(start, 0);
    bytes.extend_from_slice(cast_slice(values));
    start
}

fn put<T: Pod>(bytes: &mut [u8], section: usize, index: usize, value: &T) {
    bytes[section + index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytes_of(value));
}

impl HuffmanTable {
    /// `class` is 0 for DC. None if the table is malformed, or has more symbols than there are.
    fn new(class: usize, definition: &[u8]) -> Option<Self> {
        let (mut table, (counts, symbols)) = (Self::zeroed(), definition.split_at(16));
        table.symbols.get_mut(..symbols.len())?.copy_from_slice(symbols);
        let (mut code, mut next) = (0u32, 0);
        for (len, count) in (1u32..).zip(counts.iter().map(|&count| u32::from(count))) {
            let (first, own) = (2 * code, &symbols[next as usize..][..count as usize]);
            (code, next) = (first + count, next + count);
            if code > 1 << len || (class == 0 && own.iter().any(|&symbol| symbol > 15)) {
                return None;
            }
            if let Some(spare) = PREFIX_BITS.checked_sub(len) {
                let places = table.by_prefix[(first << spare) as usize..].chunks_mut(1 << spare);
                places.zip(own).for_each(|(places, &symbol)| places.fill((len << 8) as u16 | u16::from(symbol)));
            } else {
                let extra = (len - PREFIX_BITS - 1) as usize;
                (table.ends[extra], table.offsets[extra]) = (code << (16 - len), next.wrapping_sub(code));
            }
        }
        Some(table)
    }
}
