//! FP8, MXFP8 and NVFP4, whose files keep scales in tensors of their own. Here a row or a block starts with its scale.
//!
//! An E4M3 float is read by moving its bits into a half, which is then [`E4M3_PER_HALF`] times too small. So a scale
//! `d`, which is a half, is that many times the file's. The two codes that stand for NaN are read as ±480.
//!
//! | format | a row's header | a block | value |
//! | --- | --- | --- | --- |
//! | FP8 | `d` | E4M3 codes | `d * half(code)` |
//! | FP8_G32, FP8_G128 | | `d`, then the codes | the same |
//! | MXFP8 | | a byte `e`, then the codes | `2^(e - 127) * code`, but 0 if `e` is |
//! | NVFP4 | `d` | GGUF's: an E4M3 `scale` for each 16, then codes | `(d * half(scale) / 2) * FP4_VALUES[code]` |

use half::f16;

use crate::block::{Description, describe, read_half, write_scale};
use crate::field::Field;
use crate::fit::{peak, reciprocal};
use crate::tabled::{FP4_VALUES, fp4_code};

// The numbers of these two are those of GGUF's F8_E4M3 and NVFP4, plus 65,536.
pub(crate) const FP8: Description = Description {
    name: "FP8",
    gguf_type: 65_579,
    block_len: 32,
    block_bytes: 32,
    header_bytes: 2,
    decode: decode_fp8,
    encode: encode_fp8,
};
pub(crate) const NVFP4: Description = Description {
    name: "NVFP4",
    gguf_type: 65_576,
    block_len: 64,
    block_bytes: 36,
    header_bytes: 2,
    decode: decode_nvfp4,
    encode: encode_nvfp4,
};
pub(crate) const FP8_G32: Description = describe!("FP8_G32", gguf 66_000, 32 in 34 bytes, decode_group, encode_group);
pub(crate) const FP8_G128: Description =
    describe!("FP8_G128", gguf 66_001, 128 in 130 bytes, decode_group, encode_group);
pub(crate) const MXFP8: Description = describe!("MXFP8", gguf 66_002, 32 in 33 bytes, decode_mx, encode_mx);

/// An E4M3 float, over the half that [`e4m3_as_half`] makes of it.
pub const E4M3_PER_HALF: f32 = 256.0;
const LARGEST: f32 = 448.0 / E4M3_PER_HALF;

const NVFP4_CODES: Field = Field::in_runs(4, 4, 8);

/// The bits of the half with an E4M3 float's sign, exponent and mantissa.
#[inline(always)]
pub const fn e4m3_as_half(code: u8) -> u16 {
    (code.cast_signed() as u16) << 7 & 0xbfff
}

#[inline(always)]
fn widen(code: u8) -> f32 {
    read_half(&e4m3_as_half(code).to_le_bytes())
}

fn narrow(value: f32) -> u8 {
    let bits = f16::from_f32(value).to_bits();
    (((bits & 0x7fff) + 0x40) >> 7).min(0x7e) as u8 | (bits >> 8) as u8 & 0x80
}

#[inline(always)]
fn widen_all(scale: f32, codes: &[u8], values: &mut [f32]) {
    values.iter_mut().zip(codes).for_each(|(value, &code)| *value = scale * widen(code));
}

fn narrow_all(scale: f32, values: &[f32], codes: &mut [u8]) {
    let inverse = reciprocal(scale);
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = narrow(value * inverse));
}

#[inline(always)]
fn decode_fp8(scale: &[u8], codes: &[u8], values: &mut [f32]) {
    widen_all(read_half(scale), codes, values);
}

fn encode_fp8(values: &[f32], scale: &mut [u8], codes: &mut [u8]) {
    narrow_all(write_scale(peak(values).abs() / LARGEST, scale), values, codes);
}

#[inline(always)]
fn decode_group<const BYTES: usize, const LEN: usize>(block: &[u8; BYTES], values: &mut [f32; LEN]) {
    decode_fp8(block, &block[2..], values);
}

fn encode_group<const LEN: usize, const BYTES: usize>(values: &[f32; LEN], block: &mut [u8; BYTES]) {
    let (scale, codes) = block.split_at_mut(2);
    encode_fp8(values, scale, codes);
}

#[inline(always)]
fn mx_scale(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent) << 23) * E4M3_PER_HALF
}

#[inline(always)]
fn decode_mx(block: &[u8; 33], values: &mut [f32; 32]) {
    widen_all(mx_scale(block[0]), &block[1..], values);
}

/// The largest value gets the codes' highest power of two.
fn encode_mx(values: &[f32; 32], block: &mut [u8; 33]) {
    block[0] = ((peak(values).to_bits() >> 23) as u8).saturating_sub(8);
    narrow_all(mx_scale(block[0]), values, &mut block[1..]);
}

fn decode_nvfp4(header: &[u8], blocks: &[u8], values: &mut [f32]) {
    for (block, values) in blocks.as_chunks::<36>().0.iter().zip(values.chunks_mut(64)) {
        for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale = read_half(header) * widen(block[group]) * 0.5;
            let code = |i| usize::from(NVFP4_CODES.get(block, 16 * group + i));
            *values = std::array::from_fn(|i| scale * f32::from(FP4_VALUES[code(i)]));
        }
    }
}

fn encode_nvfp4(values: &[f32], header: &mut [u8], blocks: &mut [u8]) {
    let unit = write_scale(peak(values).abs() / (6.0 * LARGEST), header);
    for (block, values) in blocks.as_chunks_mut::<36>().0.iter_mut().zip(values.chunks(64)) {
        for (group, values) in values.chunks(16).enumerate() {
            block[group] = narrow(peak(values).abs() / 6.0 * reciprocal(unit));
            let inverse = reciprocal(unit * widen(block[group]) * 0.5);
            for (i, value) in values.iter().enumerate() {
                NVFP4_CODES.set(block, 16 * group + i, fp4_code(value * inverse));
            }
        }
    }
}
