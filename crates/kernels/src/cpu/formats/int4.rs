//! The four-bit integers of AWQ, GPTQ and compressed-tensors. Each 32 codes are laid out as in Q4_0.

use super::{Block, BlockFormat, Codes, F16, FloatFormat, Groups, Simd, bits, nibbles};

/// Blocks of `LEN` codes, after an F16 scale for each `GROUP` and, if `ZEROS`, a byte with their zero points.
pub(in crate::cpu) struct Int4<const LEN: usize, const GROUP: usize, const ZEROS: bool>;

pub(in crate::cpu) type INT4G64 = Int4<64, 64, false>;
pub(in crate::cpu) type INT4G128 = Int4<128, 128, false>;
pub(in crate::cpu) type UINT4G32 = Int4<64, 32, true>;
pub(in crate::cpu) type UINT4G64 = Int4<64, 64, true>;
pub(in crate::cpu) type UINT4G128 = Int4<128, 128, true>;

/// What a scale adds to each weight, where the zero point is the nibble at bit `from` of `word`.
#[inline(always)]
fn offset<S: Simd>(simd: S, scale: S::Floats, word: S::Words, from: usize) -> S::Floats {
    simd.mul(simd.mul(scale, simd.splat(-1.0)), simd.to_floats(bits(simd, word, from, 4)))
}

impl<const LEN: usize, const GROUP: usize, const ZEROS: bool> BlockFormat for Int4<LEN, GROUP, ZEROS> {
    const LEN: usize = LEN;
    const BYTES: usize = 2 * (LEN / GROUP) + ZEROS as usize + LEN / 2;
    type Shape = Codes<32, 4>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let (head, zeros) = (block.words(0), 16 * (LEN / GROUP));
        for group in 0..LEN / GROUP {
            let scale = F16::pick(simd, head[0], group);
            let offset = match ZEROS {
                true => offset(simd, scale, head[zeros / 32], zeros % 32 + 4 * group),
                false => simd.mul(scale, simd.splat(-8.0)),
            };
            for run in group * GROUP / 32..(group + 1) * GROUP / 32 {
                groups.take(run, &nibbles(simd, block.words(Self::BYTES - LEN / 2 + 16 * run)), scale, offset);
            }
        }
    }
}

/// Codes alone. A row's header is its F16 scale and its zero point.
pub(in crate::cpu) struct UINT4;

impl BlockFormat for UINT4 {
    const LEN: usize = 32;
    const BYTES: usize = 16;
    const HEADER: usize = 3;
    type Shape = Codes<32, 4>;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Block<'_, S, Self>, groups: &mut impl Groups<S>) {
        let (scale, header) = block.header;
        groups.take(0, &nibbles(simd, block.words(0)), scale, offset(simd, scale, header, 16));
    }
}
