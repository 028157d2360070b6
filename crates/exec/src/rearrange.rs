//! Matrices that a checkpoint does not store row by row in GGUF's block layout.
//!
//! Each is made from its file when it is first read, so a host cache can make an expert in its slot and keep no other
//! copy. Making an expert allocates nothing, and lets go of the pages that it read.

use dwell_circuit::internal::Selection;
use dwell_formats::Format;
use dwell_model::Bytes;

/// The bytes of codes in an MXFP4 block, which its exponent comes before.
pub(crate) const MXFP4_CODES: usize = 16;

/// The columns that are transposed together, whose cache lines then serve the next rows too.
const TILE: usize = 32;

fn picked_rows(pick: &Selection) -> usize {
    pick.runs().map(|run| run.len()).sum()
}

/// Some of the rows of a matrix that is stored column by column, in elements of `SIZE` bytes.
pub(crate) fn transposed<const SIZE: usize>(stored: Bytes, pick: &Selection, columns: usize) -> Bytes {
    let pick = pick.clone();
    Bytes::derived(picked_rows(&pick) * columns * SIZE, move |into| {
        let (from, into) = (stored.as_chunks::<SIZE>().0, into.as_chunks_mut::<SIZE>().0);
        let height = from.len() / columns;
        for (tile, from) in from.chunks(TILE * height).enumerate() {
            for (into, row) in into.chunks_exact_mut(columns).zip(pick.runs().flatten()) {
                into[tile * TILE..]
                    .iter_mut()
                    .zip(from[row..].iter().step_by(height))
                    .for_each(|(into, from)| *into = *from);
            }
        }
        stored.release();
    })
}

/// The transpose of a matrix with rows of this length. Blocks run the wrong way for that, so they become halves.
pub(crate) fn transposed_whole(format: Format, stored: Bytes, len: usize) -> (Format, Bytes) {
    let row_bytes = format.row_bytes(len).expect("a row is whole blocks");
    let (rows, made) = (stored.len() / row_bytes, if format.block_len() == 1 { format } else { Format::F16 });
    let size = made.block_bytes();
    let fill = move |into: &mut [u8]| {
        let mut values = vec![0.0; len];
        for (row, from) in stored.chunks_exact(row_bytes).enumerate() {
            format.decode(from, &mut values);
            for (value, into) in values.chunks(1).zip(into.chunks_exact_mut(rows * size)) {
                made.encode(value, &mut into[row * size..][..size]);
            }
        }
        stored.release();
    };
    (made, Bytes::derived(rows * len * size, fill))
}

/// Some rows of `blocks` blocks each. Safetensors pair neighbouring codes in a byte, and GGUF codes 16 apart.
pub(crate) fn mxfp4(codes: Bytes, exponents: Bytes, pick: &Selection, blocks: usize) -> Bytes {
    let pick = pick.clone();
    Bytes::derived(picked_rows(&pick) * blocks * (1 + MXFP4_CODES), move |into| {
        let (all_codes, all_exponents) = (codes.as_chunks::<MXFP4_CODES>().0, &exponents[..]);
        let numbers = pick.runs().flat_map(|rows| rows.start * blocks..rows.end * blocks);
        for (into, block) in into.as_chunks_mut::<{ 1 + MXFP4_CODES }>().0.iter_mut().zip(numbers) {
            into[0] = all_exponents[block];
            for pair in 0..MXFP4_CODES / 2 {
                let (early, late) = (all_codes[block][pair], all_codes[block][MXFP4_CODES / 2 + pair]);
                (into[1 + 2 * pair], into[2 + 2 * pair]) = (early & 15 | late << 4, early >> 4 | late & 0xf0);
            }
        }
        codes.release();
        exponents.release();
    })
}
