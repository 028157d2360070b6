//! How a matrix lies on the device, and the description of each format.
//!
//! A repacked row has the codes of all its blocks, which are whole vectors of 16 bytes, then the other bytes of each
//! block, and then any header. A strip interleaves the vectors of [`STRIP_ROWS`] rows, so that threads with
//! neighbouring rows load neighbouring vectors. Rows are padded with zeros to whole groups of 32 columns, and matrices
//! to whole strips.

use std::ops::Range;

use dwell_formats::{FP4_VALUES, Format, Grid, IQ4_VALUES};

use super::wgsl::{FORMATS, MATRIX, REPACK};
use super::{Array, Kernel, Span};
use crate::gpu::Address;

/// The rows of a strip.
pub const STRIP_ROWS: usize = 16;

/// The bytes of one vector of each of them.
pub const LINE_BYTES: usize = 16 * STRIP_ROWS;

const GRIDS: [Grid; 6] = [Grid::IQ1, Grid::IQ2_XXS, Grid::IQ2_XS, Grid::IQ2_S, Grid::IQ3_XXS, Grid::IQ3_S];

/// The points of every grid, which the device must have for the formats that use them.
pub fn grid_points() -> Vec<u32> {
    GRIDS.iter().flat_map(|grid| grid.points).copied().collect()
}

struct Description {
    /// The bytes of a block that count as its codes. In a format of single numbers, 16 of those are a block.
    codes: Range<usize>,
    /// Of `formats.wgsl`.
    sections: &'static [&'static str],
    table: &'static [i8],
    /// Among [`GRIDS`].
    grid: Option<usize>,
}

fn describe(format: Format) -> Option<Description> {
    let tabled = |codes, sections, table| Description { codes, sections, table, grid: None };
    let plain = |codes, sections| tabled(codes, sections, &[]);
    let gridded =
        |codes, sections, at: usize| Description { grid: Some(at), ..tabled(codes, sections, GRIDS[at].levels) };
    let from = |first| first..format.block_bytes();
    Some(match format {
        Format::F32 => plain(0..64, &["F32"]),
        Format::F16 => plain(0..32, &["F16", "16 bits"]),
        Format::BF16 => plain(0..32, &["BF16", "16 bits"]),
        Format::Q8_0 => plain(from(2), &["Q8_0"]),
        Format::Q4_0 | Format::INT4G64 | Format::INT4G128 => plain(from(2), &["nibbles", "Q4_0"]),
        Format::UINT4G64 | Format::UINT4G128 => plain(from(3), &["nibbles", "UINT4 in groups"]),
        Format::UINT4G32 => plain(from(5), &["nibbles", "UINT4_G32"]),
        Format::UINT4 => plain(from(0), &["nibbles", "UINT4"]),
        Format::Q4_1 => plain(from(4), &["nibbles", "Q4_1"]),
        Format::Q5_0 => plain(from(6), &["nibbles", "Q5_0"]),
        Format::Q5_1 => plain(from(8), &["nibbles", "Q5_1"]),
        Format::Q4K | Format::Q5K => plain(from(16), &["Q4_K and Q5_K"]),
        Format::Q6K => plain(0..192, &["bit pairs", "Q6_K"]),
        Format::Q2K => plain(0..80, &["bit pairs", "Q2_K"]),
        Format::Q3K => plain(0..96, &["bit pairs", "Q3_K"]),
        Format::MXFP4 => tabled(from(1), &["nibbles", "table", "MXFP4"], &FP4_VALUES),
        Format::IQ4NL => tabled(from(2), &["nibbles", "table", "IQ4_NL"], &IQ4_VALUES),
        Format::IQ4XS => tabled(from(8), &["nibbles", "table", "IQ4_XS"], &IQ4_VALUES),
        Format::NVFP4 => tabled(from(4), &["E4M3", "table", "NVFP4"], &FP4_VALUES),
        Format::FP8 => plain(from(0), &["E4M3", "FP8"]),
        Format::FP8G32 | Format::FP8G128 => plain(from(2), &["E4M3", "FP8 in groups"]),
        Format::MXFP8 => plain(from(1), &["E4M3", "MXFP8"]),
        Format::IQ1S => gridded(from(2), &["table", "grid", "IQ1_S"], 0),
        Format::IQ1M => gridded(0..48, &["table", "grid", "IQ1_M"], 0),
        Format::IQ2XXS => gridded(from(2), &["table", "grid", "IQ2_XXS"], 1),
        Format::IQ2XS => gridded(2..66, &["table", "grid", "IQ2_XS"], 2),
        Format::IQ2S => gridded(from(2), &["table", "grid", "IQ2_S"], 3),
        Format::IQ3XXS => gridded(from(2), &["table", "grid", "IQ3_XXS"], 4),
        Format::IQ3S => gridded(2..66, &["table", "grid", "IQ3_S"], 5),
        _ => return None,
    })
}

/// Where the parts of a repacked row are, in bytes.
struct RowLayout {
    block_len: usize,
    /// In the file.
    block_bytes: usize,
    codes: Range<usize>,
    /// Of a block. Halves stay aligned.
    side_bytes: usize,
    sides: usize,
    header: usize,
    vectors: usize,
}

impl RowLayout {
    fn new(format: Format, columns: usize) -> Self {
        let block_len = format.block_len().max(16);
        let block_bytes = block_len / format.block_len() * format.block_bytes();
        let codes = describe(format).map_or(0..block_bytes, |description| description.codes);
        let side_bytes = match block_bytes - codes.len() {
            1 => 1,
            bytes => bytes.next_multiple_of(2),
        };
        let blocks = columns.next_multiple_of(32) / block_len;
        let (sides, header) = (blocks * codes.len(), blocks * (codes.len() + side_bytes));
        let vectors = (header + format.header_bytes()).div_ceil(16);
        Self { block_len, block_bytes, codes, side_bytes, sides, header, vectors }
    }

    fn strip_bytes(&self) -> usize {
        self.vectors * LINE_BYTES
    }
}

/// Whether kernels can read matrices of a format.
pub fn is_known(format: Format) -> bool {
    describe(format).is_some()
}

/// What a repacked matrix takes.
pub fn matrix_bytes(format: Format, rows: usize, columns: usize) -> usize {
    rows.div_ceil(STRIP_ROWS) * RowLayout::new(format, columns).strip_bytes()
}

/// Repacked matrices of a [known](is_known) format, one after another.
#[derive(Clone, Copy, Debug)]
pub struct Matrices {
    /// Of the first.
    pub address: Address,
    /// How their numbers are stored.
    pub format: Format,
    /// How many there are, and the rows and the columns of each.
    pub shape: [usize; 3],
    /// Where the device has the [`grid_points`].
    pub grids: Address,
    /// For offloaded experts: memory with some of their slots, and where the matrix starts in a slot. Kernels then know
    /// a matrix by the line at which its slot starts there.
    pub slots: Option<(Span, usize)>,
}

impl Matrices {
    fn strips(&self) -> usize {
        self.shape[1].div_ceil(STRIP_ROWS)
    }

    fn array(&self, row: &RowLayout) -> Array {
        let stride = row.strip_bytes();
        Array { first: Span { address: self.address, bytes: stride }, stride, count: self.shape[0] * self.strips() }
    }

    /// Gives a kernel `weights#`, with `number` for the `#`.
    pub fn add_to(&self, kernel: &mut Kernel, number: usize) {
        let Description { sections, table, grid, .. } = describe(self.format).expect("the format is known");
        let (row, id) = (RowLayout::new(self.format, self.shape[2]), number.to_string());
        if number == 0 {
            kernel.constant("STRIP_ROWS", STRIP_ROWS).include(MATRIX, "");
        }
        let (array, [first, matrix, strip]) = match self.slots {
            None => (self.array(&row), [0, self.strips(), 1]),
            Some((part, start)) => {
                let lines = Array {
                    first: Span { bytes: LINE_BYTES, ..part },
                    stride: LINE_BYTES,
                    count: part.bytes / LINE_BYTES,
                };
                (lines, [start / LINE_BYTES, 1, row.vectors])
            }
        };
        kernel.array(&format!("matrix{id}"), "vec4u", array, false).instance(MATRIX, "matrix", &[("#", &id)]);
        for (name, value) in [
            ("STRIPS", self.strips()),
            ("FIRST_UNIT", first),
            ("MATRIX_UNITS", matrix),
            ("STRIP_UNITS", strip),
            ("BLOCK_SIXTEENS", row.block_len / 16),
            ("CODE_BYTES", row.codes.len()),
            ("SIDE_BYTES", row.side_bytes),
            ("SIDES", row.sides),
            ("HEADER", row.header),
        ] {
            kernel.constant(&format!("{name}{id}"), value);
        }
        for section in sections {
            kernel.instance(FORMATS, section, &[("#", &id)]);
        }
        if !table.is_empty() {
            let bytes: [i8; 16] = std::array::from_fn(|at| table.get(at).copied().unwrap_or(0));
            let [x, y, z, w]: [u32; 4] = bytemuck::cast(bytes);
            kernel.line(format!("const TABLE{id} = vec4u({x}u, {y}u, {z}u, {w}u);"));
        }
        if let Some(grid) = grid {
            let before: usize = GRIDS[..grid].iter().map(|grid| size_of_val(grid.points)).sum();
            let points = Span { address: self.grids + before as u64, bytes: size_of_val(GRIDS[grid].points) };
            kernel.read(&format!("grid{id}"), "u32", points);
        }
    }

    /// Makes `kernel` repack these rows of these matrices, which lie at `source` as in GGUF. They start a strip.
    pub fn repack(&self, kernel: &mut Kernel, source: Address, matrices: Range<usize>, rows: Range<usize>) {
        let row = RowLayout::new(self.format, self.shape[2]);
        let row_bytes = self.format.row_bytes(self.shape[2]).expect("a row is whole blocks");
        let source = Span { address: source, bytes: matrices.len() * rows.len() * row_bytes };
        kernel.include(REPACK, "upload").read("source", "u32", source).array("strips", "u32", self.array(&row), true);
        kernel.value("first_strip", matrices.start * self.strips() + rows.start / STRIP_ROWS);
        self.add_repacking(kernel.value("matrix_strips", self.strips()), rows.len());
        kernel.grid[2] = matrices.len();
    }

    /// Gives a kernel `repacked`, and the grid for so many rows of one matrix.
    pub fn add_repacking(&self, kernel: &mut Kernel, rows: usize) {
        let row = RowLayout::new(self.format, self.shape[2]);
        let row_bytes = self.format.row_bytes(self.shape[2]).expect("a row is whole blocks");
        kernel.constant("STRIP_ROWS", STRIP_ROWS).include(REPACK, "");
        for (name, value) in [
            ("rows", rows),
            ("row_bytes", row_bytes),
            ("header_bytes", self.format.header_bytes()),
            ("block_bytes", row.block_bytes),
            ("first_code", row.codes.start),
            ("code_bytes", row.codes.len()),
            ("side_bytes", row.side_bytes),
            ("sides", row.sides),
            ("header", row.header),
        ] {
            kernel.value(name, value);
        }
        kernel.shape([row.vectors, rows.div_ceil(STRIP_ROWS), 1], 4 * STRIP_ROWS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_takes_at_most_3_percent_more_than_in_its_file() {
        for format in Format::WEIGHTS {
            let stored = 32 * format.row_bytes(8192).unwrap();
            assert!(
                is_known(format) && (stored..=stored * 103 / 100).contains(&matrix_bytes(format, 32, 8192)),
                "{format}"
            );
        }
    }
}
