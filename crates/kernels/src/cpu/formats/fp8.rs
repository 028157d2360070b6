//! E4M3 floats, in groups that each start with a scale. No small integer holds those, so they meet `f32` activations.

use dwell_formats::{E4M3_PER_HALF, e4m3_as_half};

use super::{Simd, bits, e4m3};
use crate::cpu::dense::Dense;

/// The codes that are widened together.
const RUN: usize = 32;

/// Groups of `GROUP` codes, or else whole rows, after `SCALE` bytes: an F16, or an exponent.
pub(in crate::cpu) struct Fp8<const GROUP: usize, const SCALE: usize>;

const ROW: usize = 1 << (usize::BITS - 2);

pub(in crate::cpu) type FP8 = Fp8<ROW, 2>;
pub(in crate::cpu) type FP8G32 = Fp8<32, 2>;
pub(in crate::cpu) type FP8G128 = Fp8<128, 2>;
pub(in crate::cpu) type MXFP8 = Fp8<32, 1>;

impl<const GROUP: usize, const SCALE: usize> Fp8<GROUP, SCALE> {
    /// Where a row has the scale of a column, and its code.
    #[inline(always)]
    fn places(column: usize) -> [usize; 2] {
        let group = column / GROUP * (SCALE + GROUP);
        [group, group + SCALE + column % GROUP]
    }

    /// The scale that each word starts with.
    #[inline(always)]
    fn scale<S: Simd>(simd: S, word: S::Words) -> S::Floats {
        match SCALE {
            2 => simd.low_halves(word),
            _ => simd.mul(simd.with_bits(simd.shift_left(bits(simd, word, 0, 8), 23)), simd.splat(E4M3_PER_HALF)),
        }
    }
}

impl<const GROUP: usize, const SCALE: usize> Dense for Fp8<GROUP, SCALE> {
    #[inline(always)]
    fn dots<S: Simd, const T: usize>(simd: S, weights: &[u8], inputs: [&[f32]; T], ahead: *const u8) -> [f32; T] {
        let (len, mut totals) = (if GROUP == ROW { inputs[0].len() } else { GROUP }, [simd.splat(0.0); T]);
        for (index, group) in weights.chunks_exact(SCALE + len).enumerate() {
            let (scale, runs) = (&group[..SCALE], group[SCALE..].as_chunks::<RUN>().0);
            let scale = match *scale {
                // SAFETY: no vector has more lanes than the array has halves.
                [low, high] => unsafe { simd.read_halves([u16::from_le_bytes([low, high]); 16].as_ptr().cast()) },
                _ => Self::scale(simd, simd.splat_word(scale[0].into())),
            };
            let inputs = inputs.map(|input| &input[index * len..].as_chunks::<RUN>().0[..runs.len()]);
            for (run, codes) in runs.iter().enumerate() {
                simd.prefetch(ahead.wrapping_add(index * (SCALE + len) + run * RUN));
                let (mut halves, mut parts) = ([0; RUN], [simd.splat(0.0); T]);
                for (half, &code) in halves.iter_mut().zip(codes) {
                    *half = e4m3_as_half(code);
                }
                for start in (0..RUN).step_by(S::LANES) {
                    // SAFETY: the slice has been cut to a vector's length.
                    let vector = unsafe { simd.read_halves(halves[start..][..S::LANES].as_ptr().cast()) };
                    for (part, input) in parts.iter_mut().zip(inputs) {
                        *part = simd.mul_add(vector, simd.load(&input[run][start..]), *part);
                    }
                }
                for (total, part) in totals.iter_mut().zip(parts) {
                    *total = simd.mul_add(part, scale, *total);
                }
            }
        }
        let mut sums = [0.0; T];
        for (sum, total) in sums.iter_mut().zip(totals) {
            *sum = simd.sum_lanes(total);
        }
        sums
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, rows: &[u8], stride: usize, first: usize, panel: &mut [f32]) {
        let height = 2 * S::LANES;
        for vector in 0..2 {
            for (index, columns) in panel.chunks_exact_mut(RUN * height).enumerate() {
                let [scale, codes] = Self::places(first + index * RUN);
                assert!((height - 1) * stride + codes + RUN <= rows.len());
                // SAFETY: no read goes past the run's codes, and the last row's were checked above.
                let (head, codes) = unsafe {
                    let row = rows.as_ptr().add(vector * S::LANES * stride);
                    let codes =
                        [simd.read_across(row.add(codes), stride), simd.read_across(row.add(codes + 16), stride)];
                    (simd.read_across(row.add(scale), stride), codes)
                };
                let scale = Self::scale(simd, head[0]);
                for (columns, &word) in columns.chunks_exact_mut(4 * height).zip(codes.as_flattened()) {
                    unrolled!(byte in [0, 1, 2, 3] {
                        let weights = simd.mul(e4m3(simd, word, byte), scale);
                        simd.store(&mut columns[byte * height + vector * S::LANES..], weights);
                    });
                }
            }
        }
    }
}
