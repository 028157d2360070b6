//! The four-bit integers of AWQ, GPTQ and compressed-tensors, whose files keep scales and zero points in other tensors.
//!
//! A value is `scale * (code - zero)`, where the scale is a half. Each 32 codes take 16 bytes, laid out as in Q4_0.
//!
//! | format | before the codes |
//! | --- | --- |
//! | INT4_G64, INT4_G128 | the block's `scale`; `zero` is 8 |
//! | UINT4_G64, UINT4_G128 | the block's `scale`, and a byte whose low nibble is `zero` |
//! | UINT4_G32 | the scales of two groups, and a byte with their zero points |
//! | UINT4 | as in UINT4_G64, but once in a row, as its header |

use crate::block::{Description, describe, read_half, write_scale};
use crate::field::Field;
use crate::fit::{nearest_byte, peak, reciprocal};

macro_rules! in_groups {
    ($name:literal, gguf $type:literal, $len:literal in $bytes:literal bytes) => {
        describe!(
            $name, gguf $type, $len in $bytes bytes,
            |block, values| decode(&block[..$bytes - $len / 2], &block[$bytes - $len / 2..], values),
            |values, block| {
                let (header, codes) = block.split_at_mut($bytes - $len / 2);
                encode(values, header, codes)
            }
        )
    };
}

pub(crate) const INT4_G64: Description = in_groups!("INT4_G64", gguf 66_003, 64 in 34 bytes);
pub(crate) const INT4_G128: Description = in_groups!("INT4_G128", gguf 66_004, 128 in 66 bytes);
pub(crate) const UINT4_G32: Description = in_groups!("UINT4_G32", gguf 66_005, 64 in 37 bytes);
pub(crate) const UINT4_G64: Description = in_groups!("UINT4_G64", gguf 66_006, 64 in 35 bytes);
pub(crate) const UINT4_G128: Description = in_groups!("UINT4_G128", gguf 66_007, 128 in 67 bytes);
pub(crate) const UINT4: Description =
    Description { name: "UINT4", gguf_type: 66_008, block_len: 32, block_bytes: 16, header_bytes: 3, decode, encode };

const CODES: Field = Field::in_runs(0, 4, 16);

/// `header` has a scale for each group, and if a byte is left, their zero points.
#[inline(always)]
fn decode(header: &[u8], codes: &[u8], values: &mut [f32]) {
    let (scales, zeros) = header.as_chunks::<2>();
    let count = codes.len() / 16;
    for (index, (codes, values)) in codes.as_chunks::<16>().0.iter().zip(values.as_chunks_mut::<32>().0).enumerate() {
        let group = index * scales.len() / count;
        let (scale, zero) = (read_half(&scales[group]), zeros.first().map_or(8, |zeros| zeros >> (4 * group) & 15));
        *values = std::array::from_fn(|i| scale * (f32::from(CODES.get(codes, i)) - f32::from(zero)));
    }
}

fn encode(values: &[f32], header: &mut [u8], codes: &mut [u8]) {
    header.fill(0);
    let (scales, zeros) = header.as_chunks_mut::<2>();
    let len = values.len() / scales.len();
    for (group, scale) in scales.iter_mut().enumerate() {
        let values = &values[group * len..][..len];
        let (low, high) = values.iter().fold((0f32, 0f32), |(low, high), &value| (low.min(value), high.max(value)));
        let step = if zeros.is_empty() { peak(values) / -8.0 } else { (high - low) / 15.0 };
        let inverse = reciprocal(write_scale(step, scale));
        let zero = if zeros.is_empty() { 8 } else { nearest_byte(-low * inverse, 0.0, 15.0) };
        zeros.iter_mut().for_each(|zeros| *zeros |= zero << (4 * group));
        for (i, value) in values.iter().enumerate() {
            CODES.set(codes, group * len + i, nearest_byte(value * inverse + f32::from(zero), 0.0, 15.0));
        }
    }
}
