//! What is kept for positions: keys and values, hidden states, the keys of groups, and the last rows of an edge.
//!
//! An entry is a row of numbers in `F32`, `F16` or `Q8_0`. In `Q8_0` it has all its codes, and then their scales.

use dwell_formats::Format;

use super::wgsl::CACHE;
use super::{Array, Constant, Kernel, Span};

/// How an entry is found.
#[derive(Clone, Copy, Debug)]
pub enum Placing {
    /// Each unit is a page, with an entry for each `group` of positions that ends in it.
    Pages {
        /// The positions in a group.
        group: usize,
        /// Each sequence's pages.
        tables: Span,
        /// The length of a table.
        per_sequence: usize,
    },
    /// Each unit is a sequence's ring, with so many slots.
    Ring(usize),
    /// The one unit has an entry for each row of the step.
    Rows,
}

/// Entries of one layer.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    /// Their memory.
    pub units: Array,
    /// Which is whose.
    pub placing: Placing,
    /// How their numbers are stored.
    pub format: Format,
    /// The numbers of one.
    pub width: usize,
}

/// What an entry takes.
pub fn entry_bytes(format: Format, width: usize) -> usize {
    (width / format.block_len() * format.block_bytes()).next_multiple_of(4)
}

impl Cache {
    /// Gives a kernel the names of a cache that it does not have, for dead code.
    pub fn add_none(kernel: &mut Kernel, number: usize) {
        kernel.instance(CACHE, "none", &[("#", &number.to_string())]);
    }

    /// Gives a kernel the functions of `cache.wgsl`, with `number` for the `#`.
    pub fn add_to(&self, kernel: &mut Kernel, number: usize, writes: bool) {
        let (section, size) = match self.placing {
            Placing::Pages { group, tables, per_sequence } => {
                kernel.pages(tables, per_sequence);
                ("pages", group)
            }
            Placing::Ring(slots) => ("ring", slots),
            Placing::Rows => ("rows", 0),
        };
        let element = match self.format {
            Format::F32 => "f32",
            Format::F16 => "vec2u",
            _ => "u32",
        };
        let (id, size) = (number.to_string(), size.literal());
        kernel.constant(&format!("ENTRY{id}"), self.width).array(&format!("cache{id}"), element, self.units, writes);
        kernel.instance(CACHE, section, &[("#", &id), ("$GROUP", &size), ("$SLOTS", &size)]);
        kernel.instance(CACHE, self.format.name(), &[("#", &id)]);
    }
}
