//! Four lanes in plain Rust, shaped so that the compiler can use whatever vectors the target always has.

use std::array::from_fn;

use bytemuck::cast;

use super::Simd;
use super::broadcast::{BroadcastDot, dots_by_broadcast};

/// No particular instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) struct Portable;

type Floats = [f32; 4];
type Words = [i32; 4];

/// Implements methods of [`Simd`] by the value of each lane.
macro_rules! lanewise {
    ($lane:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            from_fn(|$lane| $value)
        }
    )*};
}

/// The half-precision float in the low bits, with no branch that would keep it from being vectorised.
#[inline(always)]
fn widen(half: i32) -> f32 {
    let magnitude = half & 0x7fff;
    let rebias = if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let subnormal = (magnitude as f32 / (1 << 24) as f32).to_bits() as i32;
    let bits = if magnitude < 0x400 { subnormal } else { (magnitude << 13) + rebias };
    cast(bits | (half & 0x8000) << 16)
}

impl Simd for Portable {
    type Floats = Floats;
    type Words = Words;
    const LANES: usize = 4;
    const BYTE_BIAS: f32 = 0.0;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    #[inline(always)]
    unsafe fn read(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for the bytes.
        unsafe { from.cast::<Floats>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn read_shorts(self, from: *const u8) -> Words {
        // SAFETY: the caller vouches for the bytes.
        unsafe { from.cast::<[u16; 4]>().read_unaligned() }.map(i32::from)
    }

    #[inline(always)]
    unsafe fn read_halves(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for the bytes.
        self.low_halves(unsafe { self.read_shorts(from) })
    }

    #[inline(always)]
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [Words; 4] {
        // SAFETY: the caller vouches for the bytes.
        let rows: [Words; 4] = from_fn(|row| unsafe { from.add(row * stride).cast::<Words>().read_unaligned() });
        from_fn(|word| from_fn(|row| rows[row][word]))
    }

    #[inline(always)]
    fn store(self, into: &mut [f32], value: Floats) {
        into[..4].copy_from_slice(&value);
    }

    #[inline(always)]
    fn store_bytes(self, into: &mut [i8], value: Words) {
        into[..4].copy_from_slice(&value.map(|word| word as i8));
    }

    #[inline(always)]
    fn sum_lanes(self, a: Floats) -> f32 {
        (a[0] + a[2]) + (a[1] + a[3])
    }

    #[inline(always)]
    fn max_lanes(self, a: Floats) -> f32 {
        a[0].max(a[2]).max(a[1].max(a[3]))
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn look_up(self, table: &[u8; 16], bytes: Words) -> Words {
        use std::arch::aarch64::{vld1q_u8, vqtbl1q_u8, vst1q_u8};
        let mut bytes: [u8; 16] = cast(bytes);
        let at = bytes.as_mut_ptr();
        // SAFETY: both arrays are a vector long, and these targets require NEON.
        unsafe { vst1q_u8(at, vqtbl1q_u8(vld1q_u8(table.as_ptr()), vld1q_u8(at))) };
        cast(bytes)
    }

    // A call, or every use would add sixteen loads to the code.
    #[cfg(not(target_arch = "aarch64"))]
    #[inline(never)]
    fn look_up(self, table: &[u8; 16], bytes: Words) -> Words {
        cast(cast::<_, [u8; 16]>(bytes).map(|byte| table[usize::from(byte & 15)]))
    }

    #[inline(always)]
    unsafe fn gather<const N: usize>(self, table: &[u32; N], &pairs: &Words) -> [Words; 2] {
        from_fn(|half| from_fn(|lane| table[(pairs[lane] >> (16 * half)) as usize % N].cast_signed()))
    }

    #[inline(always)]
    fn has_bits(self, a: Words, bits: Words) -> Words {
        let (a, bits): ([i8; 16], [i8; 16]) = (cast(a), cast(bits));
        cast::<[i8; 16], _>(from_fn(|at| -i8::from(a[at] & bits[at] != 0)))
    }

    dots_by_broadcast!();

    lanewise! { _lane;
        fn splat(value: f32) -> Floats = value;
        fn splat_word(value: i32) -> Words = value;
    }

    lanewise! { lane;
        fn add(a: Floats, b: Floats) -> Floats = a[lane] + b[lane];
        fn mul(a: Floats, b: Floats) -> Floats = a[lane] * b[lane];
        fn div(a: Floats, b: Floats) -> Floats = a[lane] / b[lane];
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = a[lane] * b[lane] + c[lane];
        fn max(a: Floats, b: Floats) -> Floats = if a[lane] > b[lane] { a[lane] } else { b[lane] };
        fn min(a: Floats, b: Floats) -> Floats = if a[lane] < b[lane] { a[lane] } else { b[lane] };
        fn add_words(a: Words, b: Words) -> Words = a[lane].wrapping_add(b[lane]);
        fn and(a: Words, b: Words) -> Words = a[lane] & b[lane];
        fn or(a: Words, b: Words) -> Words = a[lane] | b[lane];
        fn xor(a: Words, b: Words) -> Words = a[lane] ^ b[lane];
        fn shift_left(a: Words, bits: i32) -> Words = a[lane] << bits;
        fn shift_right(a: Words, bits: i32) -> Words = a[lane] >> bits;
        fn to_bits(a: Floats) -> Words = cast(a[lane]);
        fn with_bits(a: Words) -> Floats = cast(a[lane]);
        fn to_floats(a: Words) -> Floats = a[lane] as f32;
        // Adding 1.5 * 2^23 leaves the rounded value in the low bits.
        fn round(a: Floats) -> Words = cast::<_, i32>(a[lane] + 12_582_912.0).wrapping_sub(0x4b40_0000);
        fn low_halves(a: Words) -> Floats = widen(a[lane]);
        fn copies(a: Words, index: usize) -> Words = (a[lane] >> (8 * index) & 255).wrapping_mul(0x0101_0101);
        fn byte_codes(signed: Words) -> Words = signed[lane];
    }
}

impl BroadcastDot for Portable {
    #[inline(always)]
    fn dots_per_sum(bits: u32) -> usize {
        128 >> bits.min(7)
    }

    #[inline(always)]
    fn dot(self, _bits: u32, partial: Words, codes: Words, inputs: Words) -> Words {
        let (partial, codes, inputs): ([i16; 8], [i16; 8], [i16; 8]) = (cast(partial), cast(codes), cast(inputs));
        let pair = |at: usize| (codes[at] << 8 >> 8) * (inputs[at] << 8 >> 8) + (codes[at] >> 8) * (inputs[at] >> 8);
        cast::<[i16; 8], _>(from_fn(|at| partial[at] + pair(at)))
    }

    lanewise! { lane;
        fn finish_dots(partial: Words) -> Words = (partial[lane] << 16 >> 16) + (partial[lane] >> 16);
    }
}
