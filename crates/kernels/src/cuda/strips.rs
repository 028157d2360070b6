//! The sizes of matrices as the device keeps them (see `cu/formats.cuh`), and the kernels that only unpack or pack.

use dwell_formats::Format;

use super::function::{Function, Module, Start, WARPS, files};
use crate::gpu::Address;
use crate::gpu::header::shared;
use crate::layout::TOKEN_TYPE_SHIFT;

/// The rows of a matrix that are repacked together.
pub const STRIP_ROWS: usize = 16;

/// The columns in a slab.
pub(super) const SLAB_COLUMNS: usize = 128;

shared! {
    const STRIP_ROWS: i32, SLAB_COLUMNS: i32;

    /// For `repack`.
    RepackArgs {
        /// Matrices in GGUF's layout, one after the other.
        source: Address,
        /// Their strips.
        destination: Address,
        /// The rows of each.
        rows: i32,
        /// The columns of each.
        columns: i32,
        /// The bytes in a row of the source.
        row_bytes: u64,
    }

    /// For `fetch_step`.
    FetchArgs {
        /// The descriptor in the host's memory.
        source: Address,
        /// The descriptor on the device.
        destination: Address,
        /// Its length in 32-bit words.
        words: u64,
    }

    /// For `embed`.
    EmbedArgs {
        /// The step descriptor.
        step: Address,
        /// The table's strips.
        table: Address,
        /// The edge written.
        output: Address,
        /// The factor on each row.
        scale: f32,
        /// Zero.
        padding: u32,
    }
}

pub(super) static MODULE: Module =
    Module { needs: &[], headers: &[HEADER], files: files!["formats.cuh", "slab.cuh", "repack.cuh", "embed.cuh"] };

/// The format whose description unpacks a matrix once it is on the device.
pub(super) fn stored_as(format: Format) -> Format {
    if format.block_len() == 1 { Format::F16 } else { format }
}

/// The fewest slabs that hold whole blocks, and their bytes: as many as in the file, since repacking only reorders.
fn span(format: Format) -> (usize, usize) {
    let (format, slabs) = (stored_as(format), format.block_len().div_ceil(SLAB_COLUMNS));
    (slabs, STRIP_ROWS * slabs * SLAB_COLUMNS / format.block_len() * format.block_bytes())
}

/// About how many registers of each lane a slab takes.
pub(super) fn slab_registers(format: Format) -> usize {
    let (slabs, bytes) = span(format);
    // A field that is narrower than a word, or that lanes or slabs share, still takes a register of its own.
    let narrow_fields = match format {
        Format::Q4K | Format::Q5K | Format::Q2K | Format::IQ2XS => 1,
        Format::FP8 | Format::NVFP4 | Format::UINT4G64 | Format::UINT4G128 => 1,
        Format::Q3K | Format::IQ4XS | Format::IQ3S | Format::UINT4 => 2,
        Format::IQ1M => 3,
        _ => 0,
    };
    bytes.div_ceil(slabs * 32 * 4) + narrow_fields
}

/// The bytes that a matrix takes on the device.
pub fn matrix_bytes(format: Format, rows: usize, columns: usize) -> usize {
    let (slabs, bytes) = span(format);
    rows.div_ceil(STRIP_ROWS) * (STRIP_ROWS * format.header_bytes() + columns.div_ceil(slabs * SLAB_COLUMNS) * bytes)
}

/// Turns matrices of this format into strips.
pub fn repack(format: Format) -> Function {
    let (slabs, bytes) = span(format);
    let function = MODULE.function::<RepackArgs>("repack", WARPS).alias("Format", format);
    function.int("SPAN", slabs).int("BYTES", bytes).int("HEADER_BYTES", format.header_bytes())
}

/// The grid of [`repack`].
pub fn repack_grid(matrices: usize, rows: usize, columns: usize) -> [usize; 2] {
    [(rows.div_ceil(STRIP_ROWS) * columns.div_ceil(SLAB_COLUMNS)).div_ceil(WARPS), matrices]
}

/// Copies a step descriptor of `words` words to the device.
pub fn fetch_step(words: usize) -> (Function, [usize; 2]) {
    (MODULE.function::<FetchArgs>("fetch_step", WARPS).start(Start::Alone), [words.div_ceil(WARPS * 32), 1])
}

/// The bits of a row's token that index the vocabulary.
pub(super) fn token_mask(has_types: bool) -> u32 {
    if has_types { (1 << TOKEN_TYPE_SHIFT) - 1 } else { u32::MAX }
}

/// Looks up the tokens of up to `rows` rows, which [may have types](crate::layout::Row::token).
pub fn embed(format: Format, width: usize, has_types: bool, rows: usize) -> (Function, [usize; 2]) {
    let function = MODULE.function::<EmbedArgs>("embed", WARPS).alias("Format", stored_as(format)).int("WIDTH", width);
    let function = function.int("TOKEN_MASK", token_mask(has_types) as i32);
    (function, [(rows * width.div_ceil(SLAB_COLUMNS)).div_ceil(WARPS), 1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantised_matrix_of_whole_slabs_is_as_large_as_on_the_host() {
        for format in Format::WEIGHTS.into_iter().filter(|format| format.block_len() > 1) {
            assert_eq!(Some(matrix_bytes(format, 48, 768)), format.array_bytes(&[48, 768]), "{format}");
        }
    }
}
