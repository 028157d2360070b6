//! Sixteen lanes. VNNI adds four products of an unsigned and a signed byte straight into each word.

use std::arch::x86_64::*;

use super::avx2::{Avx2, gather_eight};
use super::broadcast::{BroadcastDot, dots_by_broadcast};
use super::{Simd, align_stack};

/// AVX-512 with VNNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) struct Avx512(pub(super) Avx2);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        // These kernels use AVX2's instructions too, and a virtual machine can hide any feature by itself.
        Avx2::detect().filter(|_| found).map(Avx512)
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Words = __m512i;
    const LANES: usize = 16;
    const BYTE_BIAS: f32 = 128.0;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            align_stack();
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { avx512(body) }
    }

    #[inline(always)]
    unsafe fn read(self, from: *const u8) -> __m512 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { _mm512_loadu_ps(from.cast()) }
    }

    #[inline(always)]
    unsafe fn read_shorts(self, from: *const u8) -> __m512i {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_halves(self, from: *const u8) -> __m512 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [__m512i; 4] {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let mut rows = [_mm512_setzero_si512(); 4];
            for (index, row) in rows.iter_mut().enumerate() {
                let from = from.add(index * stride);
                let low = _mm256_loadu2_m128i(from.add(4 * stride).cast(), from.cast());
                let high = _mm256_loadu2_m128i(from.add(12 * stride).cast(), from.add(8 * stride).cast());
                *row = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high);
            }
            let low = [_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3])];
            let high = [_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3])];
            [
                _mm512_unpacklo_epi64(low[0], low[1]),
                _mm512_unpackhi_epi64(low[0], low[1]),
                _mm512_unpacklo_epi64(high[0], high[1]),
                _mm512_unpackhi_epi64(high[0], high[1]),
            ]
        }
    }

    #[inline(always)]
    fn store(self, into: &mut [f32], value: __m512) {
        // SAFETY: the slice is cut to the length written, and `self` vouches for the instructions.
        unsafe { _mm512_storeu_ps(into[..16].as_mut_ptr(), value) }
    }

    #[inline(always)]
    fn store_bytes(self, into: &mut [i8], value: __m512i) {
        // SAFETY: the slice is cut to the length written, and `self` vouches for the instructions.
        unsafe { _mm_storeu_si128(into[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(value)) }
    }

    #[inline(always)]
    unsafe fn gather<const N: usize>(self, table: &[u32; N], pairs: &__m512i) -> [__m512i; 2] {
        let (halves, mut entries) = (std::ptr::from_ref(pairs).cast(), [*pairs; 2]);
        for (half, entries) in entries.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the indices, and `self` for the instructions.
            unsafe {
                let low = _mm512_castsi256_si512(gather_eight(table, halves, half));
                *entries = _mm512_inserti64x4::<1>(low, gather_eight(table, halves.add(16), half));
            }
        }
        entries
    }

    dots_by_broadcast!();

    intrinsics! {
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn sum_lanes(a: __m512) -> f32 = _mm512_reduce_add_ps(a);
        fn max_lanes(a: __m512) -> f32 = _mm512_reduce_max_ps(a);
        fn splat_word(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn add_words(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn shift_left(a: __m512i, bits: i32) -> __m512i = _mm512_sllv_epi32(a, _mm512_set1_epi32(bits));
        fn shift_right(a: __m512i, bits: i32) -> __m512i = _mm512_srav_epi32(a, _mm512_set1_epi32(bits));
        fn to_bits(a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn with_bits(a: __m512i) -> __m512 = _mm512_castsi512_ps(a);
        fn to_floats(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn round(a: __m512) -> __m512i = _mm512_cvtps_epi32(a);
        fn low_halves(a: __m512i) -> __m512 = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a));
        fn byte_codes(signed: __m512i) -> __m512i = _mm512_xor_si512(signed, _mm512_set1_epi8(i8::MIN));
        fn look_up(table: &[u8; 16], bytes: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(*table)), bytes);
        fn copies(a: __m512i, index: usize) -> __m512i = {
            let firsts = _mm512_broadcast_i32x4(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm512_shuffle_epi8(a, _mm512_add_epi8(firsts, _mm512_set1_epi8(index as i8)))
        };
        fn has_bits(a: __m512i, bits: __m512i) -> __m512i = _mm512_movm_epi8(_mm512_test_epi8_mask(a, bits));
    }
}

impl BroadcastDot for Avx512 {
    #[inline(always)]
    fn dots_per_sum(_bits: u32) -> usize {
        1 << 15
    }

    #[inline(always)]
    fn finish_dots(self, partial: __m512i) -> __m512i {
        partial
    }

    intrinsics! {
        fn dot(_bits: u32, partial: __m512i, codes: __m512i, inputs: __m512i) -> __m512i =
            _mm512_dpbusd_epi32(partial, codes, inputs);
    }
}
