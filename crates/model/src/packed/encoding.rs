//! The choice of the smallest format that holds a weight, by how many columns share a scale.

use dwell_formats::Format;

use super::Packed;

impl Packed {
    /// With the format for its scales. It comes with the one that has a scale in every 32 columns, and so suits any.
    pub(super) fn compact(self) -> Self {
        let is_by_row = self.scales.groups() == 1;
        let shared = |len: usize| self.scales.width() >= len && self.extents.columns.is_multiple_of(len);
        let format = match self.format {
            Format::FP8G32 if is_by_row => Format::FP8,
            Format::FP8G32 if shared(128) => Format::FP8G128,
            Format::FP8G32 if self.scales.are_exponents() => Format::MXFP8,
            Format::Q4_0 | Format::Q4_1 if is_by_row => Format::UINT4,
            Format::Q4_0 if shared(128) => Format::INT4G128,
            Format::Q4_0 if shared(64) => Format::INT4G64,
            Format::Q4_1 if shared(128) => Format::UINT4G128,
            Format::Q4_1 if shared(64) => Format::UINT4G64,
            Format::Q4_1 if self.extents.columns.is_multiple_of(64) => Format::UINT4G32,
            other => other,
        };
        Self { format, ..self }
    }
}
