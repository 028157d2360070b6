//! The product of a few rows of a matrix with any number of input rows: the choice of loop.

use dwell_formats::Format;

use super::operands::{Activations, Job, Strip, Sums, Workspace};
use super::simd::{Level, compiled_for, with_simd};
use super::{dense, formats, integer};

/// Sets `sums[i][r]` to the product of the strip's row `r` with input row `picks[i]`. The rest of `sums[i]` is left
/// with no meaning. `next` is the strip that this thread will most likely read next, and is only prefetched.
///
/// A sum does not depend on where the strip starts or ends.
pub fn multiply(
    level: Level,
    strip: Strip<'_>,
    next: Option<Strip<'_>>,
    inputs: Activations<'_>,
    picks: &[u32],
    sums: &mut [Sums],
    workspace: &mut Workspace,
) {
    // A GEMV of this format is nearly all lookups, which are slower beside AVX-512.
    let level = if strip.format == Format::IQ3XXS && picks.len() == 1 { level.narrow() } else { level };
    let next = next.map_or(&[][..], |next| next.bytes);
    let job = Job { strip, next, inputs, picks, sums: &mut sums[..picks.len()], workspace };
    macro_rules! by_format {
        ($($kind:ident: $($name:ident)*;)*) => {
            with_simd!(level, |simd| match strip.format {
                $($(Format::$name => $kind::multiply::<_, formats::$name>(simd, job),)*)*
                other => panic!("{other} is not a format of weights"),
            })
        };
    }
    by_format! {
        dense: F32 F16 BF16 FP8 FP8G32 FP8G128 MXFP8;
        integer: Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2K Q3K Q4K Q5K Q6K MXFP4 IQ4NL IQ4XS IQ3XXS IQ3S IQ2XXS IQ2XS IQ2S
            IQ1S IQ1M NVFP4 INT4G64 INT4G128 UINT4G32 UINT4G64 UINT4G128 UINT4;
    }
}
