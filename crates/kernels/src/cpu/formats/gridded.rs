//! The IQ1, IQ2 and IQ3 formats, whose magnitudes are points of a grid. `dwell_formats` has their layouts.
//!
//! A description finds the indices, signs and scales of 32 weights at a time. A [`Codebook`] fetches each lane's point,
//! changes the index of each level whose sign is set, and looks the result up in a table of codes.

use dwell_formats::Grid;

use super::{Biased, Block, BlockFormat, Codes, Groups, Simd, bits};

struct Codebook<const POINTS: usize> {
    /// The indices of a point's levels: the first four in the bytes' low nibbles, any others in the high ones.
    points: [u32; POINTS],
    /// The code of each index. From `new`, the levels go from the first on, and their negatives from the last back.
    codes: [u8; 16],
    /// The code of zero.
    bias: f32,
}

/// The indices of a block's points, in `N` fours. They are all made before any is used, or each lookup would wait for
/// its index to get from a vector to an address.
struct Picks<'a, S: Simd, const POINTS: usize, const N: usize> {
    simd: S,
    table: &'a [u32; POINTS],
    /// Every half of these is under `POINTS`.
    pairs: [[S::Words; 2]; N],
    /// Which half each of the four points has.
    order: [usize; 4],
}

impl<S: Simd, const POINTS: usize, const N: usize> Picks<'_, S, POINTS, N> {
    #[inline(always)]
    fn four(&self, index: usize) -> [S::Words; 4] {
        let [first, second] = &self.pairs[index];
        // SAFETY: the indices were masked when they were made.
        let ([a, b], [c, d]) = unsafe { (self.simd.gather(self.table, first), self.simd.gather(self.table, second)) };
        let points = [a, b, c, d];
        [points[self.order[0]], points[self.order[1]], points[self.order[2]], points[self.order[3]]]
    }
}

static IQ1: Codebook<2048> = Codebook::new(Grid::IQ1);
static IQ2_XXS: Codebook<256> = Codebook::of_three(Grid::IQ2_XXS);
static IQ2_XS: Codebook<512> = Codebook::of_three(Grid::IQ2_XS);
static IQ2_S: Codebook<1024> = Codebook::of_three(Grid::IQ2_S);
static IQ3_XXS: Codebook<256> = Codebook::new(Grid::IQ3_XXS);
static IQ3_S: Codebook<512> = Codebook::new(Grid::IQ3_S);

impl<const POINTS: usize> Codebook<POINTS> {
    const fn new(Grid { dims, levels, points: digits }: Grid) -> Self {
        let (mut points, mut codes, bias) = ([0; POINTS], [0; 16], levels[levels.len() - 1]);
        let mut at = 0;
        while at < digits.len() * dims {
            let i = at % dims;
            points[at / dims] |= (digits[at / dims] >> (4 * i) & 7) << (i % 4 * 8 + i / 4 * 4);
            at += 1;
        }
        at = 0;
        while at < levels.len() {
            (codes[at], codes[15 - at]) = ((bias + levels[at]) as u8, (bias - levels[at]) as u8);
            at += 1;
        }
        Codebook { points, codes, bias: bias as f32 }
    }

    /// For three levels, whose indices are such that in byte `i`, a change of bit `i` alone negates the level. So signs
    /// need not move from where a byte of them has them.
    const fn of_three(grid: Grid) -> Self {
        const INDICES: [[usize; 4]; 3] = [[1, 2, 4, 8], [7, 7, 13, 13], [11, 14, 14, 11]];
        let plain = Self::new(grid);
        let (mut points, mut codes, mut at) = ([0; POINTS], [0; 16], 0);
        while at < 8 * POINTS {
            let (byte, shift) = (at % 4, at % 4 * 8 + at / 4 % 2 * 4);
            let level = (plain.points[at / 8] >> shift & 7) as usize;
            let index = INDICES[level][byte];
            points[at / 8] |= (index as u32) << shift;
            (codes[index], codes[index ^ 1 << byte]) = (plain.codes[level], plain.codes[15 - level]);
            at += 1;
        }
        Codebook { points, codes, ..plain }
    }

    /// The points that the halves of these words pick, modulo their count.
    #[inline(always)]
    fn by_halves<S: Simd, const N: usize>(&self, simd: S, words: &[S::Words]) -> Picks<'_, S, POINTS, N> {
        let mut pairs = [[words[0]; 2]; N];
        for (pair, &word) in pairs.as_flattened_mut().iter_mut().zip(words) {
            *pair = simd.and(word, simd.splat_word((POINTS as i32 - 1) * 0x1_0001));
        }
        Picks { simd, table: &self.points, pairs, order: [0, 1, 2, 3] }
    }

    /// The points whose indices are the bytes of `N` evenly spaced words of `low`, each under `width` bits of `high`.
    /// There, four points' bits are padded to a power of two.
    #[inline(always)]
    fn by_bytes<S: Simd, const N: usize>(
        &self,
        simd: S,
        low: &[S::Words],
        high: &[S::Words],
        width: i32,
    ) -> Picks<'_, S, POINTS, N> {
        let mut pairs = [[simd.splat_word(0); 2]; N];
        for (index, pairs) in pairs.iter_mut().enumerate() {
            let (low, at) = (low[index * (low.len() / N)], index * (4 * width as usize).next_power_of_two());
            let high = bits(simd, high[at / 32], at % 32, 4 * width);
            let high = simd.or(simd.shift_left(high, 8), simd.shift_left(high, 24 - 2 * width));
            unrolled!(odd in [0, 1] {
                let low = simd.and(simd.shift_right(low, 8 * odd as i32), simd.splat_word(0x00ff_00ff));
                let mask = simd.splat_word(((POINTS as i32 - 1) & !255) * 0x1_0001);
                pairs[odd] = simd.or(low, simd.and(simd.shift_right(high, width * odd as i32), mask));
            });
        }
        Picks { simd, table: &self.points, pairs, order: [0, 2, 1, 3] }
    }

    /// The codes of 32 weights: of four points of eight or eight of four, and a bit of `signs` for each.
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, points: &[S::Words], signs: S::Words) -> [S::Words; 8] {
        let mut codes = [signs; 8];
        unrolled!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
            let indices = if points.len() == 4 {
                let signs = simd.and(simd.copies(signs, word / 2), simd.splat_word(0x8844_2211_u32.cast_signed()));
                simd.byte_field(simd.xor(points[word / 2], signs), 4 * (word % 2) as i32, 4, 0)
            } else {
                simd.byte_field(simd.xor(points[word], simd.spread(signs, word)), 0, 4, 0)
            };
            codes[word] = simd.look_up(&self.codes, indices);
        });
        codes
    }

    /// Hands over a group whose scale is `2 * multiple + 1` units.
    #[inline(always)]
    fn give<S: Simd>(
        &self,
        simd: S,
        index: usize,
        codes: &[S::Words],
        (unit, multiple): (S::Floats, S::Words),
        groups: &mut impl Groups<S>,
    ) {
        let scale = simd.mul_add(simd.add(unit, unit), simd.to_floats(multiple), unit);
        // The formats with groups of 16 are the `Biased` ones.
        let offset = simd.splat(-self.bias);
        groups.take(index, codes, scale, if codes.len() == 4 { offset } else { simd.mul(scale, offset) });
    }
}

/// Gives each byte of seven signs its eighth, which makes the count of ones even.
#[inline(always)]
fn complete<S: Simd>(simd: S, sevens: S::Words) -> S::Words {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    simd.or(sevens, simd.look_up(&ODD, simd.byte_field(simd.xor(sevens, simd.shift_right(sevens, 4)), 0, 4, 0)))
}

/// The 32 signs that the low 28 bits of a word stand for.
#[inline(always)]
fn signs_of_28<S: Simd>(simd: S, word: S::Words) -> S::Words {
    // Adding a word's upper bits to it again moves them up by one.
    let mut sevens = bits(simd, word, 0, 28);
    for byte in 1..4 {
        sevens = simd.add_words(sevens, simd.and(sevens, simd.splat_word(-1 << (8 * byte - 1))));
    }
    complete(simd, sevens)
}

/// The top seven bits of each half of a word, in its two low bytes.
#[inline(always)]
fn signs_of_two<S: Simd>(simd: S, word: S::Words) -> S::Words {
    simd.or(bits(simd, word, 9, 7), simd.and(simd.shift_right(word, 17), simd.splat_word(0x7f00)))
}

pub(in crate::cpu) struct IQ1S;

impl BlockFormat for IQ1S {
    const LEN: usize = 256;
    const BYTES: usize = 50;
    type Shape = Codes<32, 4>;

    /// A code is a level plus one, and the offset takes in the shift of an eighth.
    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let (unit, words) = (block.first_half(), block.array::<12>(2));
        let picks = IQ1.by_bytes::<S, 8>(simd, &words[..8], &words[8..], 3);
        for group in 0..8 {
            let rest = simd.shift_right(words[8 + group / 2], group as i32 % 2 * 16);
            let (points, mut codes) = (picks.four(group), [rest; 8]);
            unrolled!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
                codes[word] = simd.byte_field(points[word / 2], 4 * (word % 2) as i32, 2, 0);
            });
            let scale = simd.mul_add(simd.add(unit, unit), simd.to_floats(bits(simd, rest, 12, 3)), unit);
            let shift = simd.mul_add(simd.to_floats(bits(simd, rest, 15, 1)), simd.splat(-0.25), simd.splat(-0.875));
            groups.take(group, &codes, scale, simd.mul(scale, shift));
        }
    }
}

pub(in crate::cpu) struct IQ1M;

impl BlockFormat for IQ1M {
    const LEN: usize = 256;
    const BYTES: usize = 56;
    type Shape = Biased<16, 5>;

    /// The shift changes within a group, so a code counts eighths, from -9.
    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let (words, tail) = (block.array::<12>(0), block.words(40));
        let mut half = simd.splat_word(0);
        unrolled!(nibble in [0, 1, 2, 3] {
            let part = bits(simd, tail[2 + nibble / 2], 12 + nibble % 2 * 16, 4);
            half = simd.or(half, simd.shift_left(part, 4 * nibble as i32));
        });
        let unit = simd.mul(simd.low_halves(half), simd.splat(0.125));
        let picks = IQ1.by_bytes::<S, 8>(simd, &words[..8], &words[8..], 4);
        for pair in 0..8 {
            let rest = simd.shift_right(words[8 + pair / 2], pair as i32 % 2 * 16);
            let (points, mut codes) = (picks.four(pair), [rest; 8]);
            let upwards = simd.xor(rest, simd.splat_word(-1));
            unrolled!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
                let is_up = simd.shift_right(simd.shift_left(upwards, 28 - 4 * (word / 2) as i32), 31);
                let level = simd.byte_field(points[word / 2], 4 * (word % 2) as i32, 2, 3);
                codes[word] = simd.or(level, simd.and(is_up, simd.splat_word(0x0202_0202)));
            });
            unrolled!(part in [0, 1] {
                let multiple = bits(simd, tail[2 + pair / 4], pair / 2 % 2 * 16 + pair % 2 * 6 + 3 * part, 3);
                let scale = simd.mul_add(simd.add(unit, unit), simd.to_floats(multiple), unit);
                groups.take(2 * pair + part, &codes[4 * part..][..4], scale, simd.splat(-9.0));
            });
        }
    }
}

pub(in crate::cpu) struct IQ2XXS;

impl BlockFormat for IQ2XXS {
    const LEN: usize = 256;
    const BYTES: usize = 66;
    type Shape = Codes<32, 7>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let unit = simd.mul(block.first_half(), simd.splat(0.125));
        let words = block.array::<16>(2);
        let picks = IQ2_XXS.by_bytes::<S, 8>(simd, &words, &words, 0);
        for (group, &[_, rest]) in words.as_chunks().0.iter().enumerate() {
            let codes = IQ2_XXS.codes(simd, &picks.four(group), signs_of_28(simd, rest));
            IQ2_XXS.give(simd, group, &codes, (unit, bits(simd, rest, 28, 4)), groups);
        }
    }
}

pub(in crate::cpu) struct IQ2XS;

impl BlockFormat for IQ2XS {
    const LEN: usize = 256;
    const BYTES: usize = 74;
    type Shape = Biased<16, 7>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let unit = simd.mul(block.first_half(), simd.splat(0.125));
        let (words, scales) = (block.array::<16>(2), block.words(58));
        let picks = IQ2_XS.by_halves::<S, 8>(simd, &words);
        for (pair, &[first, second]) in words.as_chunks().0.iter().enumerate() {
            let sevens = simd.or(signs_of_two(simd, first), simd.shift_left(signs_of_two(simd, second), 16));
            let codes = IQ2_XS.codes(simd, &picks.four(pair), complete(simd, sevens));
            unrolled!(part in [0, 1] {
                let multiple = bits(simd, scales[2 + pair / 4], pair % 4 * 8 + 4 * part, 4);
                IQ2_XS.give(simd, 2 * pair + part, &codes[4 * part..][..4], (unit, multiple), groups);
            });
        }
    }
}

pub(in crate::cpu) struct IQ2S;

impl BlockFormat for IQ2S {
    const LEN: usize = 256;
    const BYTES: usize = 82;
    type Shape = Biased<16, 7>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let unit = simd.mul(block.first_half(), simd.splat(0.125));
        let (words, tail) = (block.array::<16>(2), block.words(66));
        let picks = IQ2_S.by_bytes::<S, 8>(simd, &words[..8], &tail, 2);
        for pair in 0..8 {
            let codes = IQ2_S.codes(simd, &picks.four(pair), words[8 + pair]);
            unrolled!(part in [0, 1] {
                let multiple = bits(simd, tail[2 + pair / 4], pair % 4 * 8 + 4 * part, 4);
                IQ2_S.give(simd, 2 * pair + part, &codes[4 * part..][..4], (unit, multiple), groups);
            });
        }
    }
}

pub(in crate::cpu) struct IQ3XXS;

impl BlockFormat for IQ3XXS {
    const LEN: usize = 256;
    const BYTES: usize = 98;
    type Shape = Codes<32, 7>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let unit = simd.mul(block.first_half(), simd.splat(0.25));
        let words = block.array::<24>(2);
        let picks = IQ3_XXS.by_bytes::<S, 16>(simd, &words[..16], &words, 0);
        for (group, &rest) in words[16..].iter().enumerate() {
            let points = [picks.four(2 * group), picks.four(2 * group + 1)];
            let codes = IQ3_XXS.codes(simd, points.as_flattened(), signs_of_28(simd, rest));
            IQ3_XXS.give(simd, group, &codes, (unit, bits(simd, rest, 28, 4)), groups);
        }
    }
}

pub(in crate::cpu) struct IQ3S;

impl BlockFormat for IQ3S {
    const LEN: usize = 256;
    const BYTES: usize = 110;
    type Shape = Codes<32, 5>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let (unit, words, scales) = (block.first_half(), block.array::<20>(2), block.words(94));
        let signs = block.array::<8>(74);
        let picks = IQ3_S.by_bytes::<S, 16>(simd, &words[..16], &words[16..], 1);
        for (group, &signs) in signs.iter().enumerate() {
            let points = [picks.four(2 * group), picks.four(2 * group + 1)];
            let codes = IQ3_S.codes(simd, points.as_flattened(), signs);
            IQ3_S.give(simd, group, &codes, (unit, bits(simd, scales[3], 4 * group, 4)), groups);
        }
    }
}
