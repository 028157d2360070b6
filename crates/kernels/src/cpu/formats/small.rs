//! Blocks of 32 evenly spaced codes.

use super::{Biased, Block, BlockFormat, Codes, F16, FloatFormat, Groups, Simd, nibbles};

/// An F16 scale, then 16 bytes: codes 0 to 15 in their low nibbles, and the rest in the high ones. Code 8 is zero.
pub(in crate::cpu) struct Q4_0;

impl BlockFormat for Q4_0 {
    const LEN: usize = 32;
    const BYTES: usize = 18;
    type Shape = Codes<32, 4>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let scale = block.first_half();
        groups.take(0, &nibbles(simd, block.words(2)), scale, simd.mul(scale, simd.splat(-8.0)));
    }
}

/// An F16 scale, then 32 signed bytes.
pub(in crate::cpu) struct Q8_0;

impl BlockFormat for Q8_0 {
    const LEN: usize = 32;
    const BYTES: usize = 34;
    const ALONG: bool = true;
    type Shape = Biased<32, 8>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let mut codes = [block.along(2), block.along(18)];
        for code in codes.as_flattened_mut() {
            *code = simd.byte_codes(*code);
        }
        groups.take(0, codes.as_flattened(), block.first_half(), simd.splat(-S::BYTE_BIAS));
    }
}

/// An F16 scale and offset, then codes as in [`Q4_0`].
pub(in crate::cpu) struct Q4_1;

impl BlockFormat for Q4_1 {
    const LEN: usize = 32;
    const BYTES: usize = 20;
    type Shape = Codes<32, 4>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let head = block.words(0)[0];
        groups.take(0, &nibbles(simd, block.words(4)), F16::pick(simd, head, 0), F16::pick(simd, head, 1));
    }
}

/// Nibbles as in [`Q4_0`], under fifth bits that start at nibble `first` of `head`.
#[inline(always)]
fn five_bits<S: Simd>(simd: S, packed: [S::Words; 4], head: [S::Words; 4], first: usize) -> [S::Words; 8] {
    let mut codes = nibbles(simd, packed);
    for (code, nibble) in codes.iter_mut().zip(first..) {
        *code = simd.or(*code, simd.byte_field(simd.spread(head[nibble / 8], nibble % 8), 4, 1, 4));
    }
    codes
}

/// An F16 scale, 32 fifth bits, and 16 bytes of nibbles. Code 16 is zero.
pub(in crate::cpu) struct Q5_0;

impl BlockFormat for Q5_0 {
    const LEN: usize = 32;
    const BYTES: usize = 22;
    type Shape = Codes<32, 5>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let head = block.words(0);
        let scale = F16::pick(simd, head[0], 0);
        groups.take(0, &five_bits(simd, block.words(6), head, 4), scale, simd.mul(scale, simd.splat(-16.0)));
    }
}

/// An F16 scale and offset, 32 fifth bits, and 16 bytes of nibbles.
pub(in crate::cpu) struct Q5_1;

impl BlockFormat for Q5_1 {
    const LEN: usize = 32;
    const BYTES: usize = 24;
    type Shape = Codes<32, 5>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let head = block.words(0);
        let (scale, offset) = (F16::pick(simd, head[0], 0), F16::pick(simd, head[0], 1));
        groups.take(0, &five_bits(simd, block.words(8), head, 8), scale, offset);
    }
}
