//! Eight lanes. Byte products add up in pairs of 16-bit sums, for as long as those cannot overflow.

use std::arch::asm;
use std::arch::x86_64::*;

use super::broadcast::{BroadcastDot, dots_by_broadcast};
use super::{Simd, align_stack};

/// AVX2, with FMA and F16C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Avx2(()))
    }
}

/// Looks up one half of each of eight words, with a load for each. The gather instruction is several times slower
/// under the microcode that many of Intel's processors have.
///
/// # Safety
/// The processor has AVX2, `pairs` points to eight words, and their halves lie within the table.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn gather_eight(table: &[u32], pairs: *const u16, half: usize) -> __m256i {
    let entries;
    // SAFETY: the caller vouches for all of it.
    unsafe {
        // A broadcast is only a load, and any port blends. The compiler would make slower insertions of these.
        asm!(
            "movzx {index:e}, word ptr [{pairs}]",
            "vpbroadcastd {entries}, dword ptr [{table} + 4 * {index}]",
            ".irp lane, 1, 2, 3, 4, 5, 6, 7",
            "movzx {index:e}, word ptr [{pairs} + 4 * \\lane]",
            "vpbroadcastd {entry}, dword ptr [{table} + 4 * {index}]",
            "vpblendd {entries}, {entries}, {entry}, 1 << \\lane",
            ".endr",
            table = in(reg) table.as_ptr(),
            pairs = in(reg) pairs.add(half),
            index = out(reg) _,
            entry = out(ymm_reg) _,
            entries = out(ymm_reg) entries,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    entries
}

/// 16 bytes of each of eight rows: vector `r` has those of row `r` under those of row `r + 4`.
///
/// # Safety
/// As for [`Simd::read_across`], and the processor has AVX2.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn read_pairs(from: *const u8, stride: usize) -> [__m256i; 4] {
    let (a, b, c, d);
    // SAFETY: the 16 further bytes that it reads of a lower row lie before the end of the last one.
    unsafe {
        // Any port blends. The compiler would insert, which AMD's processors do on only one.
        asm!(
            "vbroadcasti128 {a}, [{from} + 4 * {one}]",
            "vbroadcasti128 {b}, [{from} + {five}]",
            "vbroadcasti128 {c}, [{from} + 2 * {three}]",
            "vbroadcasti128 {d}, [{from} + {seven}]",
            "vpblendd {a}, {a}, [{from}], 15",
            "vpblendd {b}, {b}, [{from} + {one}], 15",
            "vpblendd {c}, {c}, [{from} + 2 * {one}], 15",
            "vpblendd {d}, {d}, [{from} + {three}], 15",
            from = in(reg) from,
            one = in(reg) stride,
            three = in(reg) 3 * stride,
            five = in(reg) 5 * stride,
            seven = in(reg) 7 * stride,
            a = out(ymm_reg) a,
            b = out(ymm_reg) b,
            c = out(ymm_reg) c,
            d = out(ymm_reg) d,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    [a, b, c, d]
}

#[inline]
#[target_feature(enable = "avx2")]
fn settle(mut words: __m256i) -> __m256i {
    // SAFETY: there are no instructions.
    unsafe { asm!("/* {} */", inout(ymm_reg) words, options(nomem, nostack, preserves_flags)) };
    words
}

impl Simd for Avx2 {
    type Floats = __m256;
    type Words = __m256i;
    const LANES: usize = 8;
    const BYTE_BIAS: f32 = 0.0;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            align_stack();
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { avx2(body) }
    }

    #[inline(always)]
    unsafe fn read(self, from: *const u8) -> __m256 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { _mm256_loadu_ps(from.cast()) }
    }

    #[inline(always)]
    unsafe fn read_shorts(self, from: *const u8) -> __m256i {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_halves(self, from: *const u8) -> __m256 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [__m256i; 4] {
        // SAFETY: the caller vouches for the bytes.
        self.transpose(unsafe { self.read_along(from, stride) })
    }

    #[inline(always)]
    unsafe fn read_along(self, from: *const u8, stride: usize) -> [__m256i; 4] {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { read_pairs(from, stride) }
    }

    #[inline(always)]
    fn store(self, into: &mut [f32], value: __m256) {
        // SAFETY: the slice is cut to the length written, and `self` vouches for the instructions.
        unsafe { _mm256_storeu_ps(into[..8].as_mut_ptr(), value) }
    }

    #[inline(always)]
    fn store_bytes(self, into: &mut [i8], value: __m256i) {
        // SAFETY: the slice is cut to the length written, and `self` vouches for the instructions.
        unsafe {
            let shorts = _mm_packs_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256::<1>(value));
            _mm_storeu_si64(into[..8].as_mut_ptr().cast(), _mm_packs_epi16(shorts, shorts));
        }
    }

    #[inline(always)]
    fn byte_codes(self, signed: __m256i) -> __m256i {
        signed
    }

    #[inline(always)]
    unsafe fn gather<const N: usize>(self, table: &[u32; N], pairs: &__m256i) -> [__m256i; 2] {
        let halves = std::ptr::from_ref(pairs).cast();
        // SAFETY: the caller vouches for the indices, and `self` for the instructions.
        unsafe { [gather_eight(table, halves, 0), gather_eight(table, halves, 1)] }
    }

    #[inline(always)]
    fn dots_along(self, bits: u32, codes: &[__m256i; 8], input: &[i32]) -> __m256i {
        // Partial sums stay narrow through the first round of transposing, if they have room for it.
        let (zero, is_narrow) = (self.splat_word(0), Self::dots_per_sum(bits) >= input.len() / 2);
        // SAFETY: `self` vouches for the instructions.
        unsafe {
            let mut sums = [zero; 4];
            for (&sixteen, codes) in input.as_chunks::<4>().0.iter().zip(codes.as_chunks::<4>().0) {
                let inputs = _mm256_broadcastsi128_si256(bytemuck::cast(sixteen));
                for (sum, &codes) in sums.iter_mut().zip(codes) {
                    *sum = match is_narrow {
                        true => self.dot(bits, *sum, codes, inputs),
                        false => self.add_words(*sum, self.finish_dots(self.dot(bits, zero, codes, inputs))),
                    };
                }
            }
            let mut pairs = [zero; 2];
            for (pair, &[a, b]) in pairs.iter_mut().zip(sums.as_chunks().0) {
                let (low, high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
                *pair =
                    if is_narrow { self.finish_dots(_mm256_add_epi16(low, high)) } else { self.add_words(low, high) };
            }
            self.add_words(_mm256_unpacklo_epi64(pairs[0], pairs[1]), _mm256_unpackhi_epi64(pairs[0], pairs[1]))
        }
    }

    dots_by_broadcast!();

    intrinsics! {
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(address.cast());
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn sum_lanes(a: __m256) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn max_lanes(a: __m256) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
        fn splat_word(value: i32) -> __m256i = _mm256_set1_epi32(value);
        fn add_words(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn shift_left(a: __m256i, bits: i32) -> __m256i = _mm256_sllv_epi32(a, _mm256_set1_epi32(bits));
        fn shift_right(a: __m256i, bits: i32) -> __m256i = _mm256_srav_epi32(a, _mm256_set1_epi32(bits));
        fn to_bits(a: __m256) -> __m256i = _mm256_castps_si256(a);
        fn with_bits(a: __m256i) -> __m256 = _mm256_castsi256_ps(a);
        fn to_floats(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn round(a: __m256) -> __m256i = _mm256_cvtps_epi32(a);
        fn low_halves(a: __m256i) -> __m256 = {
            let low = _mm256_and_si256(a, _mm256_set1_epi32(0xffff));
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        };
        fn look_up(table: &[u8; 16], bytes: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(*table)), bytes);
        fn byte(a: __m256i, index: usize) -> __m256i = {
            let firsts = _mm256_broadcastsi128_si256(_mm_setr_epi32(-256, -252, -248, -244));
            _mm256_shuffle_epi8(a, _mm256_add_epi32(firsts, _mm256_set1_epi32(index as i32)))
        };
        fn transpose(rows: [__m256i; 4]) -> [__m256i; 4] = {
            let low = [_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])];
            let high = [_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])];
            [
                _mm256_unpacklo_epi64(low[0], low[1]),
                _mm256_unpackhi_epi64(low[0], low[1]),
                _mm256_unpacklo_epi64(high[0], high[1]),
                _mm256_unpackhi_epi64(high[0], high[1]),
            ]
        };
        fn settle(a: __m256i) -> __m256i = settle(a);
        fn copies(a: __m256i, index: usize) -> __m256i = {
            let firsts = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm256_shuffle_epi8(a, _mm256_add_epi8(firsts, _mm256_set1_epi8(index as i8)))
        };
        fn has_bits(a: __m256i, bits: __m256i) -> __m256i = _mm256_cmpeq_epi8(_mm256_and_si256(a, bits), bits);
    }
}

impl BroadcastDot for Avx2 {
    #[inline(always)]
    fn dots_per_sum(bits: u32) -> usize {
        128 >> bits.min(7)
    }

    intrinsics! {
        fn dot(bits: u32, partial: __m256i, codes: __m256i, inputs: __m256i) -> __m256i = {
            // The instruction takes one unsigned side, and a biased byte would saturate it: move the sign across.
            let (codes, inputs) =
                if bits == 8 { (_mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes)) } else { (codes, inputs) };
            _mm256_add_epi16(partial, _mm256_maddubs_epi16(codes, inputs))
        };
        fn finish_dots(partial: __m256i) -> __m256i = _mm256_madd_epi16(partial, _mm256_set1_epi16(1));
    }
}
