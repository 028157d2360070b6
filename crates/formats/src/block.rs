//! The description of a format, and how one is made from the functions for a single block.

use half::f16;

/// All that is known of one format. Its functions take whole blocks, in slices of matching lengths, and the header
/// of the row that those are in.
pub(crate) struct Description {
    pub(crate) name: &'static str,
    pub(crate) gguf_type: u32,
    pub(crate) block_len: usize,
    pub(crate) block_bytes: usize,
    pub(crate) header_bytes: usize,
    pub(crate) decode: fn(&[u8], &[u8], &mut [f32]),
    pub(crate) encode: fn(&[f32], &mut [u8], &mut [u8]),
}

/// Makes a [`Description`] from functions over one block, as arrays: the compiler checks the sizes against them.
macro_rules! describe {
    ($name:literal, gguf $type:literal, $len:literal in $bytes:literal bytes, $decode:expr, $encode:expr) => {
        $crate::block::Description {
            name: $name,
            gguf_type: $type,
            block_len: $len,
            block_bytes: $bytes,
            header_bytes: 0,
            decode: |_, from, to| describe!(@slices from: [u8; $bytes] => to: [f32; $len], $decode),
            encode: |from, _, to| describe!(@slices from: [f32; $len] => to: [u8; $bytes], $encode),
        }
    };
    (@slices $from:ident: $source:ty => $to:ident: $result:ty, $convert:expr) => {{
        const CONVERT: fn(&$source, &mut $result) = $convert;
        // Passed as it is, a large function would stay behind a call, and miss being compiled for AVX2.
        $crate::block::each_block($from, $to, #[inline(always)] |from, to| CONVERT(from, to))
    }};
}
pub(crate) use describe;

/// Converts block by block. The loop is compiled a second time for AVX2, and `convert` with it if it is inlined.
#[inline(always)]
pub(crate) fn each_block<A, B, const FROM: usize, const TO: usize>(
    from: &[A],
    to: &mut [B],
    convert: impl Fn(&[A; FROM], &mut [B; TO]),
) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        #[target_feature(enable = "avx2,f16c")]
        fn wide<A, B>(from: &[A], to: &mut [B], convert: impl Fn(&A, &mut B)) {
            zip_blocks(from, to, convert);
        }
        // SAFETY: the CPU has both features.
        return unsafe { wide(from.as_chunks().0, to.as_chunks_mut().0, convert) };
    }
    zip_blocks(from.as_chunks().0, to.as_chunks_mut().0, convert);
}

#[inline(always)]
fn zip_blocks<A, B>(from: &[A], to: &mut [B], convert: impl Fn(&A, &mut B)) {
    for (from, to) in from.iter().zip(to) {
        convert(from, to);
    }
}

/// The half-precision number that `bytes` starts with. Free of branches, so that a loop over it vectorises.
#[inline(always)]
pub(crate) fn read_half(bytes: &[u8]) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    const SUBNORMAL_STEP: f32 = 1.0 / (1 << 24) as f32;
    let bits = u32::from(u16::from_le_bytes([bytes[0], bytes[1]]));
    let magnitude = bits & 0x7fff;
    let value = match magnitude {
        0..0x400 => magnitude as f32 * SUBNORMAL_STEP,
        0x400..0x7c00 => f32::from_bits(magnitude << 13) * REBIAS,
        _ => f32::from_bits(magnitude << 13 | 0x7f80_0000),
    };
    f32::from_bits(value.to_bits() | (bits & 0x8000) << 16)
}

/// Stores a block's scale in half precision at the start of `bytes`, and returns what decoding will read there.
#[inline(always)]
pub(crate) fn write_scale(scale: f32, bytes: &mut [u8]) -> f32 {
    let limit = f16::MAX.to_f32_const();
    let mut half = f16::from_f32(scale.clamp(-limit, limit));
    // Subnormal halves are so far apart that rounding one down would clip the block's largest values.
    if !half.is_normal() && half.to_f32().abs() < scale.abs() {
        half = f16::from_bits(half.to_bits() + 1);
    }
    bytes[..2].copy_from_slice(&half.to_le_bytes());
    read_half(bytes)
}
