//! The vector trait that every kernel is written over, and the choice of its implementation at run time.
//!
//! Generic kernels and their helpers are `#[inline(always)]`: an intrinsic becomes one instruction only inside a
//! function compiled for its instruction set, which [`Simd::enter`] provides.

use std::fmt;

/// Implements methods of [`Simd`] by intrinsics that touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` exists only where the processor has these instructions.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod broadcast;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

/// The bytes in a cache line.
pub(super) const LINE: usize = 64;

/// Makes the caller's frame start on a cache line. Otherwise vectors that it spills may each straddle two.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_stack() {
    #[repr(align(64))]
    struct Aligned {
        _byte: u8,
    }
    std::hint::black_box(&mut Aligned { _byte: 0 });
}

/// Asks for the cache lines of any memory, valid or not, ready to be written.
#[inline]
pub fn prefetch_to_write<T>(memory: *const [T]) {
    for offset in (0..memory.len() * size_of::<T>()).step_by(LINE) {
        let line = memory.cast::<u8>().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch cannot fault, and a processor without this one takes it for a no-op.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch cannot fault.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        portable::Portable.prefetch(line);
    }
}

/// An instruction set. Holding a value proves that the processor has it.
pub(super) trait Simd: Copy {
    /// [`Self::LANES`] floats.
    type Floats: Copy;
    /// [`Self::LANES`] words of 32 bits.
    type Words: Copy;
    /// 4, 8 or 16.
    const LANES: usize;
    /// What [`Self::byte_codes`] adds to each value.
    const BYTE_BIAS: f32;

    /// Calls `body`, which must be `#[inline(always)]`, compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;
    /// Asks for the cache line at any address, valid or not.
    fn prefetch(self, address: *const u8);

    /// Reads a vector.
    ///
    /// # Safety
    /// `4 * LANES` bytes at `from` are readable.
    unsafe fn read(self, from: *const u8) -> Self::Floats;
    /// Reads 16-bit values into the low halves of words.
    ///
    /// # Safety
    /// `2 * LANES` bytes at `from` are readable.
    unsafe fn read_shorts(self, from: *const u8) -> Self::Words;
    /// Reads half-precision floats.
    ///
    /// # Safety
    /// `2 * LANES` bytes at `from` are readable.
    unsafe fn read_halves(self, from: *const u8) -> Self::Floats;
    /// Reads four words from each of `LANES` rows. Lane `r` of vector `w` is word `w` of row `r`.
    ///
    /// # Safety
    /// `stride` is at least 16, and `(LANES - 1) * stride + 16` bytes at `from` are readable.
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [Self::Words; 4];
    /// Writes to the start of `into`.
    fn store(self, into: &mut [f32], value: Self::Floats);
    /// Writes words that fit in a byte to the start of `into`.
    fn store_bytes(self, into: &mut [i8], value: Self::Words);

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum_lanes(self, a: Self::Floats) -> f32;
    fn max_lanes(self, a: Self::Floats) -> f32;

    fn splat_word(self, value: i32) -> Self::Words;
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, a: Self::Words, bits: i32) -> Self::Words;
    /// Copies the sign bit in.
    fn shift_right(self, a: Self::Words, bits: i32) -> Self::Words;

    fn to_bits(self, a: Self::Floats) -> Self::Words;
    fn with_bits(self, a: Self::Words) -> Self::Floats;
    fn to_floats(self, a: Self::Words) -> Self::Floats;
    /// To the nearest integer, for magnitudes under 2^22.
    fn round(self, a: Self::Floats) -> Self::Words;
    /// The half-precision float in the low half of each word.
    fn low_halves(self, a: Self::Words) -> Self::Floats;

    /// The entry of `table` that each byte picks. Every byte is under 16.
    fn look_up(self, table: &[u8; 16], bytes: Self::Words) -> Self::Words;
    /// The entry of `table` that the low half of each word picks, then the high half. It is quickest if the words were
    /// stored some time ago.
    ///
    /// # Safety
    /// Every half is under `N`.
    unsafe fn gather<const N: usize>(self, table: &[u32; N], pairs: &Self::Words) -> [Self::Words; 2];
    /// The `index`-th byte of each word, in all four of its bytes.
    fn copies(self, a: Self::Words, index: usize) -> Self::Words;
    /// All ones in each byte of `a` that has the one bit of that byte of `bits`, and zeros in the others.
    fn has_bits(self, a: Self::Words, bits: Self::Words) -> Self::Words;

    /// Turns signed bytes into the 8-bit codes that [`Self::dots`] takes.
    fn byte_codes(self, signed: Self::Words) -> Self::Words;
    /// Each lane's products with `T` rows of four or eight words of signed bytes, for `V` vectors of as many words of
    /// codes. Codes are unsigned and `bits` wide, except that those of 8 bits come from [`Self::byte_codes`].
    fn dots<const T: usize, const V: usize>(
        self,
        bits: u32,
        codes: &[[Self::Words; 8]; V],
        inputs: [&[i32]; T],
    ) -> [[Self::Words; V]; T];

    /// The bytes that [`Self::read_across`] reads, in an order of this level's own, which only arithmetic that treats
    /// all bytes alike may meet. Wide codes may be quicker to multiply so, since their sums take less transposing.
    ///
    /// # Safety
    /// As for [`Self::read_across`].
    #[inline(always)]
    unsafe fn read_along(self, from: *const u8, stride: usize) -> [Self::Words; 4] {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.read_across(from, stride) }
    }

    /// From the order of [`Self::read_along`] to that of [`Self::read_across`].
    #[inline(always)]
    fn transpose(self, bytes: [Self::Words; 4]) -> [Self::Words; 4] {
        bytes
    }

    /// [`Self::dots`] with one input row, of codes in the order of [`Self::read_along`].
    #[inline(always)]
    fn dots_along(self, bits: u32, codes: &[Self::Words; 8], input: &[i32]) -> Self::Words {
        self.dots(bits, &[*codes], [input])[0][0]
    }

    /// Two consecutive words of codes, in the order that is fastest for several input rows.
    #[inline(always)]
    fn arrange(self, codes: [Self::Words; 2]) -> [Self::Words; 2] {
        codes
    }

    /// [`Self::dots`], of codes that have been through [`Self::arrange`].
    #[inline(always)]
    fn arranged_dots<const T: usize, const V: usize>(
        self,
        bits: u32,
        codes: &[[Self::Words; 8]; V],
        inputs: [&[i32]; T],
    ) -> [[Self::Words; V]; T] {
        self.dots(bits, codes, inputs)
    }

    /// Reads the start of `from`.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Floats {
        // SAFETY: the slice has been cut to a vector's length.
        unsafe { self.read(from[..Self::LANES].as_ptr().cast()) }
    }

    /// `a`, worked out before any later read. Where registers are few, the compiler's own order spills many of them.
    #[inline(always)]
    fn settle(self, a: Self::Words) -> Self::Words {
        a
    }

    /// The `index`-th byte of each word.
    #[inline(always)]
    fn byte(self, a: Self::Words, index: usize) -> Self::Words {
        self.and(self.shift_right(a, 8 * index as i32), self.splat_word(255))
    }

    /// Each bit of every word's `nibble`-th nibble, as a byte of all zeros or all ones.
    #[inline(always)]
    fn spread(self, a: Self::Words, nibble: usize) -> Self::Words {
        self.has_bits(self.copies(a, nibble / 2), self.splat_word(0x0804_0201 << (nibble % 2 * 4)))
    }

    /// Moves the `width` bits at bit `from` of each byte to bit `to`, and clears the rest.
    #[inline(always)]
    fn byte_field(self, a: Self::Words, from: i32, width: i32, to: i32) -> Self::Words {
        let moved = if from >= to { self.shift_right(a, from - to) } else { self.shift_left(a, to - from) };
        self.and(moved, self.splat_word(i32::from_le_bytes([(((1 << width) - 1) << to) as u8; 4])))
    }

    /// `e^x` within three parts in ten million, and exactly 0 from -88 down.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        // ln 2 in two parts, of which the first has an exact product with any exponent.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        let exponent = self.round(self.mul(x, self.splat(std::f32::consts::LOG2_E)));
        let whole = self.to_floats(exponent);
        let rest = self.mul_add(whole, self.splat(-LN_2[1]), self.mul_add(whole, self.splat(-LN_2[0]), x));
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        self.mul(series, self.with_bits(self.shift_left(self.add_words(exponent, self.splat_word(127)), 23)))
    }
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(pub(super) Choice);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Dotprod(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    I8mm(neon::Neon<true>),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] of a [`Level`], and compiled for it.
macro_rules! with_simd {
    ($level:expr, |$simd:ident| $body:expr) => {
        match $level.0 {
            $crate::cpu::simd::Choice::Portable($simd) => compiled_for!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Choice::Avx2($simd) => compiled_for!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Choice::Avx512($simd) => compiled_for!($simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Choice::Dotprod($simd) => compiled_for!($simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Choice::I8mm($simd) => compiled_for!($simd, $body),
        }
    };
}

/// Evaluates `$body` in a function of its own, compiled for `$simd`.
macro_rules! compiled_for {
    ($simd:expr, $body:expr) => {
        $crate::cpu::simd::Simd::enter(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}

/// Covers `0..$count` with tiles, taking each of the falling `$size`s for as long as it fits. `$body` sees a tile's
/// start as `$at` and its size as the constant `$tile`.
macro_rules! for_tiles {
    ($at:ident in $count:expr, $tile:ident in [$($size:literal),*], $body:expr) => {{
        let mut $at = 0;
        $(while $count - $at >= $size {
            const $tile: usize = $size;
            $body;
            $at += $size;
        })*
    }};
}

pub(super) use {compiled_for, for_tiles, with_simd};

/// The levels of all processors, narrowest first, so that any of them is a cap on any processor.
const NAMES: [&str; 5] = ["portable", "dotprod", "i8mm", "avx2", "avx512"];

impl Level {
    /// Every level that this processor has, slowest first.
    pub fn available() -> impl Iterator<Item = Level> {
        let choices = [
            Some(Choice::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Choice::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Choice::Avx512),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Choice::Dotprod),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Choice::I8mm),
        ];
        choices.into_iter().flatten().map(Level)
    }

    /// The fastest level that this processor has and that the variable `DWELL_SIMD` allows.
    pub fn detect() -> Result<Level, UnknownLevel> {
        match std::env::var_os("DWELL_SIMD") {
            Some(cap) if !cap.is_empty() => Level::at_most(&cap.to_string_lossy()),
            _ => Level::at_most(NAMES[NAMES.len() - 1]),
        }
    }

    /// The fastest that this processor has, up to the one of this name.
    pub fn at_most(cap: &str) -> Result<Level, UnknownLevel> {
        let rank = NAMES.iter().position(|name| name.eq_ignore_ascii_case(cap));
        let allowed = &NAMES[..rank.map_or(0, |rank| rank + 1)];
        Level::available().filter(|level| allowed.contains(&level.name())).last().ok_or(UnknownLevel(cap.to_owned()))
    }

    /// With vectors of at most 256 bits. Products of codes have the same bits at both.
    pub(super) fn narrow(self) -> Level {
        #[cfg(target_arch = "x86_64")]
        if let Choice::Avx512(wide) = self.0 {
            return Level(Choice::Avx2(wide.0));
        }
        self
    }

    /// `portable`, `dotprod`, `i8mm`, `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Choice::Portable(_) => NAMES[0],
            #[cfg(target_arch = "aarch64")]
            Choice::Dotprod(_) => NAMES[1],
            #[cfg(target_arch = "aarch64")]
            Choice::I8mm(_) => NAMES[2],
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2(_) => NAMES[3],
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512(_) => NAMES[4],
        }
    }
}

/// `DWELL_SIMD` names no level.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownLevel(String);

impl fmt::Display for UnknownLevel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (value, names) = (&self.0, NAMES.join(", "));
        write!(formatter, "DWELL_SIMD is {value:?}, which is no SIMD level\nhelp: unset it, or use one of {names}")
    }
}

impl std::error::Error for UnknownLevel {}
