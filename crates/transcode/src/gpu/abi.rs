//! The structures and constants that the host and the kernels share. Each is defined here, and written out as CUDA and
//! as WGSL.

use bytemuck::{Pod, Zeroable};

/// Threads in a block of the kernels that need no particular number.
pub(super) const THREADS: u32 = 128;
/// Rows for each warp of the kernels that read pixels, and of the wavelet.
pub(super) const COMPOSE_ROWS: u32 = 8;
pub(super) const CELL_ROWS: u32 = 16;
/// Columns for each warp of the wavelet: two for each lane, less the margins.
pub(super) const CELL_COLUMNS: u32 = 56;
/// A Huffman code of up to this length takes one lookup.
pub(super) const PREFIX_BITS: u32 = 10;

/// The most pairs of quads in a code block, and the most VLC bits and MEL events of one.
const MAX_PAIRS: u32 = 512;
pub(super) const PAIR_VLC_BITS: u32 = 30;
pub(super) const PAIR_EVENTS: u32 = 3;
/// The most that MEL makes of one event.
pub(super) const MEL_EVENT_BITS: u32 = 6;
/// Each has room for a read that overhangs its end.
pub(super) const VLC_WORDS: u32 = MAX_PAIRS * PAIR_VLC_BITS / 32 + 3;
pub(super) const EVENT_WORDS: u32 = MAX_PAIRS * PAIR_EVENTS / 32 + 1;
pub(super) const STUFFED_VLC_WORDS: u32 = VLC_WORDS * 8 / 7 + 1;

pub(super) const CONSTANTS: [(&str, u32); 9] = [
    ("THREADS", THREADS),
    ("COMPOSE_ROWS", COMPOSE_ROWS),
    ("CELL_ROWS", CELL_ROWS),
    ("CELL_COLUMNS", CELL_COLUMNS),
    ("MEL_EVENT_BITS", MEL_EVENT_BITS),
    ("PREFIX_BITS", PREFIX_BITS),
    ("VLC_WORDS", VLC_WORDS),
    ("EVENT_WORDS", EVENT_WORDS),
    ("STUFFED_VLC_WORDS", STUFFED_VLC_WORDS),
];

/// A type that CUDA lays out as Rust does.
trait Field {
    fn declare(name: &str) -> String;
}

macro_rules! scalars {
    ($($type:ty = $name:literal),*) => {$(
        impl Field for $type {
            fn declare(name: &str) -> String {
                format!("{} {name}", $name)
            }
        }
    )*};
}
scalars!(
    u8 = "unsigned char",
    u16 = "unsigned short",
    u32 = "unsigned",
    f32 = "float",
    Grid = "Grid",
    Quantizer = "Quantizer"
);

impl<T: Field, const N: usize> Field for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

macro_rules! structures {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
            #[repr(C)]
            pub(super) struct $name {
                $($(#[$field_doc])* pub(super) $field: $type,)*
            }
        )*

        pub(super) fn declarations() -> String {
            let mut text = String::new();
            $(
                let (name, size) = (stringify!($name), size_of::<$name>());
                let fields = [$(<$type>::declare(stringify!($field))),*].join("; ");
                text += &format!("struct {name} {{ {fields}; }};\nstatic_assert(sizeof({name}) == {size});\n");
            )*
            text
        }

        /// In words: each field's place as `Type_field`, and each size as `Type_WORDS`.
        pub(super) fn word_offsets() -> impl Iterator<Item = (&'static str, u32)> {
            let bytes = [$(
                $((concat!(stringify!($name), "_", stringify!($field)), std::mem::offset_of!($name, $field)),)*
                (concat!(stringify!($name), "_WORDS"), size_of::<$name>()),
            )*];
            bytes.into_iter().map(|(name, bytes)| (name, bytes as u32 / 4))
        }
    };
}

structures! {
    /// One component of the JPEG. Pairs are across, then down.
    struct Grid {
        size: [u32; 2],
        sampling: [u32; 2],
        /// The same two, of the grid that it is read on.
        read_size: [u32; 2],
        read_sampling: [u32; 2],
        /// Whether neighbours are blended to upsample it.
        blends: [u32; 2],
        inverts: u32,
        /// Where its first block is in a row of MCUs, and the steps to its next row of blocks and to the next MCU.
        first_block: u32,
        block_row: u32,
        next_mcu: u32,
        /// Where its samples begin, and the blocks in a row of them.
        start: u32,
        across: u32,
    }

    /// What the images of a batch have in common.
    struct Shape {
        /// An image's share of each of the two working buffers.
        words: u32,
        reversible: u32,
        levels: u32,
        precision: u32,
        components: u32,
        /// How many components share a grid, and are read together.
        group: u32,
        color_transform: u32,
        holds_luma: u32,
        transpose: u32,
        mirror: [u32; 2],
        mcus: u32,
        interval_mcus: u32,
        /// Blocks of coefficients in an MCU, and in a row of them.
        mcu_blocks: u32,
        row_blocks: u32,
        code_blocks: u32,
        grids: [Grid; 4],
    }

    /// One component of one tile, or of one patch. Its rows follow each other from `start`.
    struct Plane {
        x0: u32,
        y0: u32,
        x1: u32,
        y1: u32,
        component: u32,
        start: u32,
        /// Where its low band is after an odd number of levels.
        low_start: u32,
        /// The size of the part whose error counts, along the JPEG's axes.
        measured: [u32; 2],
    }

    /// Its places are in words, within an image's share of a buffer.
    struct CodeBlock {
        /// Where it lies among the bands.
        start: u32,
        stride: u32,
        width: u32,
        height: u32,
        /// Its band's index, and the gain that the wavelet has left out.
        band: u32,
        gain: f32,
        /// The most that MagSgn takes before it is stuffed.
        magnitude_words: u32,
        /// Where its segment goes.
        slot: u32,
    }

    struct Quantizer {
        step: f32,
        per_step: f32,
        /// The greatest magnitude.
        limit: u32,
    }

    /// What differs between the images of a batch.
    struct Picture {
        /// 0 where a batch has fewer images than it has room for.
        present: u32,
        /// The JPEG's, for each component.
        steps: [[u16; 64]; 4],
        /// For each band, of up to 16 levels.
        quantizers: [Quantizer; 64],
        /// Where in the upload each component's DC and AC tables are.
        tables: [u32; 8],
        /// After how many blocks the scan's choice of tables repeats.
        period: u32,
        /// Where its coefficients begin.
        first_block: u32,
    }

    /// The unstuffed bytes of a restart interval, which begin on a word of the upload.
    struct Interval {
        start: u32,
        bytes: u32,
    }

    struct HuffmanTable {
        /// `length << 8 | symbol`, or 0 if the code is longer.
        by_prefix: [u16; 1 << PREFIX_BITS],
        /// For each longer length: the first 16 bits past its codes, and what to add to a code to index `symbols`.
        ends: [u32; 16 - PREFIX_BITS as usize],
        offsets: [u32; 16 - PREFIX_BITS as usize],
        symbols: [u8; 256],
    }
}
