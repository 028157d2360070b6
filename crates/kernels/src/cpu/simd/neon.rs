//! Eight lanes, in two registers: the first has lanes 0 to 3. Arm's 32 registers then hold what AVX2's 16 do, so the
//! same tiles fill them.
//!
//! SDOT adds four products of signed bytes into each word, and takes its inputs from one lane of a register. SMMLA does
//! twice the work, on two input rows at once, so only a panel's products use it. Neither has a stable intrinsic.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::Simd;

/// NEON with the dot product extension, and perhaps with that for 8-bit matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) struct Neon<const I8MM: bool>(());

impl<const I8MM: bool> Neon<I8MM> {
    pub(super) fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm"))).then_some(Neon(()))
    }
}

type Floats = [float32x4_t; 2];
type Words = [int32x4_t; 2];

/// Implements methods of [`Simd`] by the value of each register, with intrinsics that touch no memory.
macro_rules! by_register {
    ($half:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $value:expr;)*) => {
        intrinsics! {$(
            fn $name($($argument: $type),*) -> $output = [{ let $half = 0; $value }, { let $half = 1; $value }];
        )*}
    };
}

/// Repeats `$body` with the constant `$word` as each index of `$words`, of which there are at most eight. The compiler
/// does not unroll such a loop over assembly by itself.
macro_rules! for_words {
    ($word:ident in $words:expr, $body:block) => {
        for_words!($word in $words, $body, 0 1 2 3 4 5 6 7)
    };
    ($word:ident in $words:expr, $body:block, $($index:literal)*) => {$(
        if $index < $words.len() {
            const $word: usize = $index;
            $body
        }
    )*};
}

/// Adds to each word of `sums` the products of the same word of `codes` with word `WORD % 4` of `inputs`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const WORD: usize>(mut sums: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sums, in(vreg) codes, in(vreg) inputs, const WORD % 4,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Adds to word `2 * i + r` of `sums` the products of the `i`-th eight bytes of `inputs` and the `r`-th of `codes`.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, inputs: int32x4_t, codes: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) inputs, in(vreg) codes,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// The low halves of both registers, then the high halves of both. For the intrinsic, the compiler copies and inserts.
#[inline(always)]
fn zip_halves(a: int32x4_t, b: int32x4_t) -> Words {
    let (low, high);
    // SAFETY: they touch only these registers.
    unsafe {
        asm!(
            "zip1 {:v}.2d, {:v}.2d, {:v}.2d", lateout(vreg) low, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
        asm!(
            "zip2 {:v}.2d, {:v}.2d, {:v}.2d", lateout(vreg) high, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

#[inline]
#[target_feature(enable = "neon")]
fn transpose([a, b, c, d]: [int32x4_t; 4]) -> [int32x4_t; 4] {
    let (even, odd) = (zip_halves(vtrn1q_s32(a, b), vtrn1q_s32(c, d)), zip_halves(vtrn2q_s32(a, b), vtrn2q_s32(c, d)));
    [even[0], odd[0], even[1], odd[1]]
}

/// Eight half-precision floats.
#[inline]
#[target_feature(enable = "neon")]
fn widen(halves: uint16x8_t) -> Floats {
    let halves = vreinterpretq_f16_u16(halves);
    [vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)]
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type Floats = Floats;
    type Words = Words;
    const LANES: usize = 8;
    const BYTE_BIAS: f32 = 0.0;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn dotprod<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[inline(never)]
        #[target_feature(enable = "dotprod,i8mm")]
        fn i8mm<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { if I8MM { i8mm(body) } else { dotprod(body) } }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch cannot fault.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn read(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for the bytes.
        unsafe { [from.cast::<float32x4_t>().read_unaligned(), from.add(16).cast::<float32x4_t>().read_unaligned()] }
    }

    #[inline(always)]
    unsafe fn read_shorts(self, from: *const u8) -> Words {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let shorts = from.cast::<uint16x8_t>().read_unaligned();
            [cast(vmovl_u16(vget_low_u16(shorts))), cast(vmovl_high_u16(shorts))]
        }
    }

    #[inline(always)]
    unsafe fn read_halves(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { widen(from.cast::<uint16x8_t>().read_unaligned()) }
    }

    #[inline(always)]
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [Words; 4] {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        let [low, high] = unsafe {
            let row = |row: usize| from.add(row * stride).cast::<int32x4_t>().read_unaligned();
            [transpose([row(0), row(1), row(2), row(3)]), transpose([row(4), row(5), row(6), row(7)])]
        };
        [[low[0], high[0]], [low[1], high[1]], [low[2], high[2]], [low[3], high[3]]]
    }

    #[inline(always)]
    fn store(self, into: &mut [f32], value: Floats) {
        let into = into[..8].as_mut_ptr();
        // SAFETY: the slice is cut to the length written, and `self` vouches for the instructions.
        unsafe {
            vst1q_f32(into, value[0]);
            vst1q_f32(into.add(4), value[1]);
        }
    }

    #[inline(always)]
    fn store_bytes(self, into: &mut [i8], value: Words) {
        // SAFETY: the slice is cut to the length written, and `self` vouches for the instructions.
        unsafe { vst1_s8(into[..8].as_mut_ptr(), vmovn_s16(vuzp1q_s16(cast(value[0]), cast(value[1])))) }
    }

    #[inline(always)]
    unsafe fn gather<const N: usize>(self, table: &[u32; N], &pairs: &Words) -> [Words; 2] {
        let mut entries = [pairs; 2];
        for half in 0..2 {
            let [low, high]: [usize; 2] = cast(pairs[half]);
            for (entries, shift) in entries.iter_mut().zip([0, 16]) {
                let entry = |bits: usize| table[(bits >> shift) % N];
                entries[half] = cast([entry(low), entry(low >> 32), entry(high), entry(high >> 32)]);
            }
        }
        entries
    }

    #[inline(always)]
    fn byte_codes(self, signed: Words) -> Words {
        signed
    }

    #[inline(always)]
    fn dots<const T: usize, const V: usize>(
        self,
        _bits: u32,
        codes: &[[Words; 8]; V],
        inputs: [&[i32]; T],
    ) -> [[Words; V]; T] {
        let mut totals = [[self.splat_word(0); V]; T];
        for_words!(WORD in inputs[0], {
            for token in 0..T {
                let four = four_words(inputs[token], WORD / 4);
                for (total, codes) in totals[token].iter_mut().zip(codes) {
                    let [low, high] = codes[WORD];
                    // SAFETY: `detect` found dotprod.
                    *total = unsafe { [sdot::<WORD>(total[0], low, four), sdot::<WORD>(total[1], high, four)] };
                }
            }
        });
        totals
    }

    /// For SMMLA, each register gets both words of two rows: the first vector has rows 0, 1, 4 and 5.
    #[inline(always)]
    fn arrange(self, [a, b]: [Words; 2]) -> [Words; 2] {
        if !I8MM {
            return [a, b];
        }
        // SAFETY: `self` vouches for the instructions.
        unsafe { [[vzip1q_s32(a[0], b[0]), vzip1q_s32(a[1], b[1])], [vzip2q_s32(a[0], b[0]), vzip2q_s32(a[1], b[1])]] }
    }

    #[inline(always)]
    fn arranged_dots<const T: usize, const V: usize>(
        self,
        bits: u32,
        codes: &[[Words; 8]; V],
        inputs: [&[i32]; T],
    ) -> [[Words; V]; T] {
        if !I8MM {
            return self.dots(bits, codes, inputs);
        }
        // For each pair of input rows, the sums of the even words of codes and of the odd ones. A last row may be
        // paired with itself.
        let mut totals = [[self.splat_word(0); V]; T];
        let (mut sums, partner) = ([[totals[0]; 2]; T], |pair: usize| (2 * pair + 1).min(T - 1));
        for_words!(WORD in inputs[0], {
            for pair in 0..T.div_ceil(2) {
                let fours = [four_words(inputs[2 * pair], WORD / 4), four_words(inputs[partner(pair)], WORD / 4)];
                let eights = zip_halves(fours[0], fours[1])[WORD / 2 % 2];
                for (sum, codes) in sums[pair][WORD % 2].iter_mut().zip(codes) {
                    // SAFETY: `detect` found i8mm.
                    *sum = unsafe { [smmla(sum[0], eights, codes[WORD][0]), smmla(sum[1], eights, codes[WORD][1])] };
                }
            }
        });
        for (token, totals) in totals.iter_mut().enumerate() {
            let [even, odd] = &sums[token / 2];
            for (total, (even, odd)) in totals.iter_mut().zip(even.iter().zip(odd)) {
                *total = [zip_halves(even[0], odd[0])[token % 2], zip_halves(even[1], odd[1])[token % 2]];
            }
        }
        totals
    }

    intrinsics! {
        fn splat(value: f32) -> Floats = [vdupq_n_f32(value); 2];
        fn splat_word(value: i32) -> Words = [vdupq_n_s32(value); 2];
        fn sum_lanes(a: Floats) -> f32 = vaddvq_f32(vaddq_f32(a[0], a[1]));
        fn max_lanes(a: Floats) -> f32 = vmaxnmvq_f32(vmaxnmq_f32(a[0], a[1]));
        fn low_halves(a: Words) -> Floats = widen(vuzp1q_u16(cast(a[0]), cast(a[1])));
    }

    by_register! { half;
        fn add(a: Floats, b: Floats) -> Floats = vaddq_f32(a[half], b[half]);
        fn mul(a: Floats, b: Floats) -> Floats = vmulq_f32(a[half], b[half]);
        fn div(a: Floats, b: Floats) -> Floats = vdivq_f32(a[half], b[half]);
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = vfmaq_f32(c[half], a[half], b[half]);
        // FMAX and FMAXNM both treat their two sides alike, so neither gives `b` for a NaN.
        fn max(a: Floats, b: Floats) -> Floats = vbslq_f32(vcgtq_f32(a[half], b[half]), a[half], b[half]);
        fn min(a: Floats, b: Floats) -> Floats = vbslq_f32(vcltq_f32(a[half], b[half]), a[half], b[half]);
        fn add_words(a: Words, b: Words) -> Words = vaddq_s32(a[half], b[half]);
        fn and(a: Words, b: Words) -> Words = vandq_s32(a[half], b[half]);
        fn or(a: Words, b: Words) -> Words = vorrq_s32(a[half], b[half]);
        fn xor(a: Words, b: Words) -> Words = veorq_s32(a[half], b[half]);
        fn shift_left(a: Words, bits: i32) -> Words = vshlq_s32(a[half], vdupq_n_s32(bits));
        fn shift_right(a: Words, bits: i32) -> Words = vshlq_s32(a[half], vdupq_n_s32(-bits));
        fn to_bits(a: Floats) -> Words = vreinterpretq_s32_f32(a[half]);
        fn with_bits(a: Words) -> Floats = vreinterpretq_f32_s32(a[half]);
        fn to_floats(a: Words) -> Floats = vcvtq_f32_s32(a[half]);
        fn round(a: Floats) -> Words = vcvtnq_s32_f32(a[half]);
        fn look_up(table: &[u8; 16], bytes: Words) -> Words = cast(vqtbl1q_u8(cast(*table), cast(bytes[half])));
        fn copies(a: Words, index: usize) -> Words = {
            let firsts = cast([0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c]);
            cast(vqtbl1q_u8(cast(a[half]), vaddq_u8(firsts, vdupq_n_u8(index as u8))))
        };
        fn has_bits(a: Words, bits: Words) -> Words = cast(vtstq_u8(cast(a[half]), cast(bits[half])));
        // Bytes shift by themselves, so a field at their top needs no mask.
        fn byte_field(a: Words, from: i32, width: i32, to: i32) -> Words = {
            let moved = vshlq_u8(cast(a[half]), vdupq_n_s8((to - from) as i8));
            let mask = vdupq_n_u8((((1 << width) - 1) << to) as u8);
            cast(if from + width == 8 && to == 0 { moved } else { vandq_u8(moved, mask) })
        };
    }
}

/// The `index`-th four of `words`.
#[inline(always)]
fn four_words(words: &[i32], index: usize) -> int32x4_t {
    cast(words.as_chunks::<4>().0[index])
}
