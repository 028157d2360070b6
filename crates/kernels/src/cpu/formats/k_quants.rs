//! Blocks of 256 evenly spaced codes, in groups whose scales are small multiples of one unit.

use super::{Biased, Block, BlockFormat, Codes, F16, FloatFormat, Groups, Simd, byte, extend, fields};

/// A nibble of scale and one of minimum for each group of 16, 64 bytes of codes, and the F16 units of both. Each half
/// of the block has 32 of those bytes, which it goes along four times, from the lowest pair of bits up.
pub(in crate::cpu) struct Q2K;

impl BlockFormat for Q2K {
    const LEN: usize = 256;
    const BYTES: usize = 84;
    type Shape = Codes<16, 4>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let (multiples, units) = (block.words(0), block.words(68)[3]);
        let (unit, offset_unit) = (F16::pick(simd, units, 0), simd.mul(F16::pick(simd, units, 1), simd.splat(-1.0)));
        let units = [unit, simd.mul(unit, simd.splat(0.25))];
        unrolled!(half in [0, 1] {
            let multiples = [multiples[2 * half], multiples[2 * half + 1]];
            let (scales, minimums) = (fields(simd, multiples, 0, 4), fields(simd, multiples, 4, 4));
            let packed = [block.words(16 + 32 * half), block.words(32 + 32 * half)];
            unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
                let pending = groups.start(8 * half + group, &pairs(simd, packed[group % 2], group / 2));
                let scale = simd.mul(units[group / 2 % 2], byte(simd, &scales, group));
                groups.finish(8 * half + group, pending, scale, simd.mul(offset_unit, byte(simd, &minimums, group)));
            });
        });
    }
}

/// The `run`-th pair of bits of every byte. It stays where it is in its nibble, so the odd ones are four times too large.
#[inline(always)]
fn pairs<S: Simd>(simd: S, mut words: [S::Words; 4], run: usize) -> [S::Words; 4] {
    for word in &mut words {
        *word = simd.byte_field(*word, 2 * run as i32, 2, 2 * (run % 2) as i32);
    }
    words
}

/// 32 bytes of third bits, low bits as in [`Q2K`], the scales' low nibbles and high bit pairs, and their F16 unit.
/// Code 4 and scale 32 are zero.
pub(in crate::cpu) struct Q3K;

impl BlockFormat for Q3K {
    const LEN: usize = 256;
    const BYTES: usize = 110;
    type Shape = Biased<16, 5>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let unit = F16::pick(simd, block.words(94)[3], 1);
        let units = [unit, simd.mul(unit, simd.splat(0.25))];
        let [_, first, second, top] = block.words(92);
        let high = [block.words(0), block.words(16)];
        unrolled!(half in [0, 1] {
            let mut pending = [None; 8];
            unrolled!(part in [0, 1] {
                let packed = block.words(32 + 32 * half + 16 * part);
                unrolled!(run in [0, 1, 2, 3] {
                    let mut codes = pairs(simd, packed, run);
                    for (code, high) in codes.iter_mut().zip(high[part]) {
                        *code = simd.or(*code, simd.byte_field(high, (4 * half + run) as i32, 1, 2 + run as i32 % 2 * 2));
                    }
                    pending[2 * run + part] = Some(groups.start(8 * half + 2 * run + part, &codes));
                });
            });
            let mut scales = fields(simd, [first, second], 4 * half, 4);
            extend(simd, &mut scales[..1], &[top], 4 * half, 2);
            extend(simd, &mut scales[1..], &[top], 4 * half + 2, 2);
            unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
                let (unit, bias) = (units[group / 2 % 2], [-4.0, -16.0][group / 2 % 2]);
                let scale = simd.mul_add(unit, byte(simd, &scales, group), simd.mul(unit, simd.splat(-32.0)));
                groups.finish(8 * half + group, pending[group].unwrap(), scale, simd.splat(bias));
            });
        });
    }
}

/// The first 16 bytes of Q4_K and Q5_K: F16 units of scale and minimum, then six bits of each for eight groups.
struct Header<S: Simd> {
    scale_unit: S::Floats,
    offset_unit: S::Floats,
    /// A byte for each group.
    scales: [S::Words; 2],
    minimums: [S::Words; 2],
}

impl<S: Simd> Header<S> {
    /// Groups 0 to 3 have the low six bits of a byte. The others take its top two, above a nibble of the last word.
    #[inline(always)]
    fn new(simd: S, [units, scales, minimums, nibbles]: [S::Words; 4]) -> Self {
        let later_scales = simd.or(simd.byte_field(nibbles, 0, 4, 0), simd.byte_field(scales, 6, 2, 4));
        let later_minimums = simd.or(simd.byte_field(nibbles, 4, 4, 0), simd.byte_field(minimums, 6, 2, 4));
        Header {
            scale_unit: F16::pick(simd, units, 0),
            offset_unit: simd.mul(F16::pick(simd, units, 1), simd.splat(-1.0)),
            scales: [simd.byte_field(scales, 0, 6, 0), later_scales],
            minimums: [simd.byte_field(minimums, 0, 6, 0), later_minimums],
        }
    }

    #[inline(always)]
    fn give(&self, simd: S, group: usize, codes: &[S::Words], groups: &mut impl Groups<S>) {
        let scale = simd.mul(self.scale_unit, byte(simd, &self.scales, group));
        groups.take(group, codes, scale, simd.mul(self.offset_unit, byte(simd, &self.minimums, group)));
    }
}

/// A [`Header`], then four runs of 32 bytes, each with one group in its low nibbles and the next in its high ones.
pub(in crate::cpu) struct Q4K;

impl BlockFormat for Q4K {
    const LEN: usize = 256;
    const BYTES: usize = 144;
    type Shape = Codes<32, 4>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let header = Header::new(simd, block.words(0));
        unrolled!(run in [0, 1, 2, 3] {
            let packed = block.array::<8>(16 + 32 * run);
            header.give(simd, 2 * run, &fields(simd, packed, 0, 4), groups);
            header.give(simd, 2 * run + 1, &fields(simd, packed, 4, 4), groups);
        });
    }
}

/// As [`Q4K`], with 32 bytes after the header, whose bit `g` is the fifth bit of a code of group `g`.
pub(in crate::cpu) struct Q5K;

impl BlockFormat for Q5K {
    const LEN: usize = 256;
    const BYTES: usize = 176;
    type Shape = Codes<32, 5>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let header = Header::new(simd, block.words(0));
        let high = block.array::<8>(16);
        unrolled!(run in [0, 1, 2, 3] {
            let packed = block.array::<8>(48 + 32 * run);
            unrolled!(nibble in [0, 1] {
                let mut codes = fields(simd, packed, 4 * nibble, 4);
                extend(simd, &mut codes, &high, 2 * run + nibble, 1);
                header.give(simd, 2 * run + nibble, &codes, groups);
            });
        });
    }
}

/// 128 bytes of low nibbles, 64 of high bit pairs, a signed scale for each group of 16, and the scales' F16 unit.
/// Each half of the block has half of each. Code 32 is zero.
pub(in crate::cpu) struct Q6K;

impl BlockFormat for Q6K {
    const LEN: usize = 256;
    const BYTES: usize = 210;
    const ALONG: bool = true;
    type Shape = Biased<16, 6>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let mut scales = block.words(192);
        for scales in &mut scales {
            *scales = simd.xor(*scales, simd.splat_word(i32::from_le_bytes([128; 4])));
        }
        let unit = F16::pick(simd, block.words(194)[3], 1);
        let zero = simd.mul(unit, simd.splat(-128.0));
        unrolled!(half in [0, 1] {
            let mut pending = [None; 8];
            unrolled!(part in [0, 1] {
                let high = block.along(128 + 32 * half + 16 * part);
                unrolled!(side in [0, 1] {
                    let (mut early, mut late) = (block.along(64 * half + 32 * side + 16 * part), high);
                    for (early, late) in early.iter_mut().zip(&mut late) {
                        // The high nibble of one changes places with the low nibble of the other.
                        let pairs = simd.and(simd.shift_right(*late, 2 * side as i32), simd.splat_word(0x3333_3333));
                        let change = simd.byte_field(simd.xor(simd.shift_right(*early, 4), pairs), 0, 4, 0);
                        (*early, *late) = (simd.xor(*early, simd.shift_left(change, 4)), simd.xor(pairs, change));
                    }
                    let group = 2 * side + part;
                    pending[group] = Some(groups.start(8 * half + group, &early));
                    pending[group + 4] = Some(groups.start(8 * half + group + 4, &late));
                });
            });
            unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
                let scale = simd.mul_add(unit, byte(simd, &scales, 8 * half + group), zero);
                groups.finish(8 * half + group, pending[group].unwrap(), scale, simd.splat(-32.0));
            });
        });
    }
}
