//! Formats whose nibbles pick from a table. All but NVFP4's are laid out as in Q4_0.

use dwell_formats::{FP4_VALUES, IQ4_VALUES};

use super::{Biased, Block, BlockFormat, Codes, Groups, Simd, bits, e4m3, nibbles};

/// What 16 bytes of nibbles stand for.
#[inline(always)]
fn look_up<S: Simd>(simd: S, packed: [S::Words; 4], table: &[u8; 16]) -> [S::Words; 8] {
    let mut codes = nibbles(simd, packed);
    for code in &mut codes {
        *code = simd.look_up(table, *code);
    }
    codes
}

const fn raised(values: [i8; 16], bias: u8) -> [u8; 16] {
    let (mut table, mut index) = ([0; 16], 0);
    while index < 16 {
        table[index] = bias.wrapping_add_signed(values[index]);
        index += 1;
    }
    table
}

#[inline(always)]
fn give_iq4<S: Simd>(simd: S, index: usize, packed: [S::Words; 4], scale: S::Floats, groups: &mut impl Groups<S>) {
    let codes = look_up(simd, packed, &const { raised(IQ4_VALUES, S::BYTE_BIAS as u8) });
    groups.take(index, &codes, scale, simd.splat(-S::BYTE_BIAS));
}

/// The exponent of twice the scale, then the nibbles. The least exponent is read as a scale of zero, not of 2^-128.
pub(in crate::cpu) struct MXFP4;

impl BlockFormat for MXFP4 {
    const LEN: usize = 32;
    const BYTES: usize = 17;
    type Shape = Codes<32, 5>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let twice = simd.with_bits(simd.shift_left(bits(simd, block.words(0)[0], 0, 8), 23));
        let codes = look_up(simd, block.words(1), &const { raised(FP4_VALUES, 12) });
        groups.take(0, &codes, simd.mul(twice, simd.splat(0.5)), simd.mul(twice, simd.splat(-6.0)));
    }
}

/// Four E4M3 scales, then eight bytes for each group: its first eight codes in the low nibbles. A row's header is the
/// scales' F16 unit.
pub(in crate::cpu) struct NVFP4;

impl BlockFormat for NVFP4 {
    const LEN: usize = 64;
    const BYTES: usize = 36;
    const HEADER: usize = 2;
    type Shape = Biased<16, 5>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let (unit, scales) = (simd.mul(block.header.0, simd.splat(0.5)), block.words(0)[0]);
        unrolled!(pair in [0, 1] {
            let codes = look_up(simd, block.words(4 + 16 * pair), &const { raised(FP4_VALUES, 12) });
            unrolled!(part in [0, 1] {
                let (group, at) = (2 * pair + part, 2 * part);
                let scale = simd.mul(unit, e4m3(simd, scales, group));
                let codes = [codes[at], codes[at + 1], codes[at + 4], codes[at + 5]];
                groups.take(group, &codes, scale, simd.splat(-12.0));
            });
        });
    }
}

/// An F16 scale, then the nibbles.
pub(in crate::cpu) struct IQ4NL;

impl BlockFormat for IQ4NL {
    const LEN: usize = 32;
    const BYTES: usize = 18;
    type Shape = Biased<32, 8>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        give_iq4(simd, 0, block.words(2), block.first_half(), groups);
    }
}

/// An F16 unit, the high bit pairs and low nibbles of eight scales, then each group's nibbles. Scale 32 is zero.
pub(in crate::cpu) struct IQ4XS;

impl BlockFormat for IQ4XS {
    const LEN: usize = 256;
    const BYTES: usize = 136;
    type Shape = Biased<32, 8>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let [high, low, ..] = block.words(0);
        let unit = simd.low_halves(high);
        let zero = simd.mul(unit, simd.splat(-32.0));
        for group in 0..8 {
            let multiple =
                simd.or(bits(simd, low, 4 * group, 4), simd.shift_left(bits(simd, high, 16 + 2 * group, 2), 4));
            let scale = simd.mul_add(unit, simd.to_floats(multiple), zero);
            give_iq4(simd, group, block.words(8 + 16 * group), scale, groups);
        }
    }
}
