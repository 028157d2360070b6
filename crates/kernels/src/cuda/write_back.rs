//! The kernel that copies experts from a GPU's cache back to the host (see `cu/write_back.cuh`).

use dwell_formats::Format;

use super::function::{Function, Module, Start, WARPS, files};
use super::offload::FETCH;
use crate::gpu::Address;
use crate::gpu::header::shared;
use crate::gpu::offload::Recoding;

shared! {
    /// One of an expert's matrices, on its way to the host. All zeros stand for one that it does not have.
    WrittenMatrix {
        /// For each term and each word of a strip on the host: a bit's number in the packed strip, and a mask. The
        /// term is that bit's word, rotated so that the bit is the lowest, under the mask. The first is two masks
        /// instead: of the nibbles that are recoded, and of the bits that are flipped.
        terms: Address,
        /// See [`Recoding::codes`].
        codes: u64,
        /// The terms of a word.
        term_count: u32,
        /// Where it starts in a slot.
        slot: u32,
        /// Where it starts in the expert's bytes on the host.
        destination: u32,
        /// Its 32-bit words on the host.
        words: u32,
        /// Those of one strip.
        strip_words: u32,
        /// Those of one strip in the slot.
        packed_words: u32,
    }

    /// For `write_back_experts`.
    WriteBackArgs {
        /// A manifest on the card, whose moves are made backwards.
        manifest: Address,
        /// The gate, up and down matrices.
        matrices: [WrittenMatrix; 3],
    }
}

static MODULE: Module = Module { needs: &[&FETCH], headers: &[HEADER], files: files!["write_back.cuh"] };

/// What repacking does to a format's codes, beyond moving them.
pub fn recoding(format: Format) -> Option<Recoding> {
    // The inverse of `Fp4::NIBBLES`. That has one code for both zeros, and none that is 15.
    (format == Format::MXFP4).then_some(Recoding { first_byte: 1, codes: 0x0653_10ae_7429_bcdf })
}

/// Copies experts of any format to the host. It takes any number of blocks.
pub fn write_back_experts() -> Function {
    MODULE.function::<WriteBackArgs>("write_back_experts", WARPS).start(Start::Alone)
}
