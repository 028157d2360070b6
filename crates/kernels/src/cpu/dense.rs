//! Products of float formats with `f32` activations.
//!
//! A few input rows take dot products along the matrix's rows. For more, two vectors' rows by [`DEPTH`] columns are
//! widened into a panel, column after column, so that each lane is one row and each input goes to all lanes.

use super::formats::{F32, FloatFormat};
use super::operands::{Activations, Job, Prefetcher, Sums, Workspace};
use super::simd::{LINE, Simd, compiled_for, for_tiles};
use crate::layout::INVARIANT_ROWS;

/// The columns in a panel.
const DEPTH: usize = 256;

/// What the loops here need of a format.
pub(super) trait Dense {
    /// One row's products with `T` inputs. It meanwhile fetches as many bytes from `ahead`.
    fn dots<S: Simd, const T: usize>(simd: S, weights: &[u8], inputs: [&[f32]; T], ahead: *const u8) -> [f32; T];

    /// Fills a panel from the column `first` on, out of rows that lie `stride` bytes apart.
    fn pack<S: Simd>(simd: S, rows: &[u8], stride: usize, first: usize, panel: &mut [f32]);
}

impl<F: FloatFormat> Dense for F {
    #[inline(always)]
    fn dots<S: Simd, const T: usize>(simd: S, weights: &[u8], inputs: [&[f32]; T], ahead: *const u8) -> [f32; T] {
        dots::<S, F, T>(simd, weights, inputs, ahead)
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, rows: &[u8], stride: usize, first: usize, panel: &mut [f32]) {
        pack::<S, F>(simd, &rows[first * F::BYTES..], stride, panel)
    }
}

#[inline(always)]
pub(super) fn multiply<S: Simd, F: Dense>(simd: S, job: Job<'_>) {
    match job.picks.len() {
        ..=INVARIANT_ROWS => compiled_for!(simd, multiply_few::<S, F>(simd, job)),
        _ => compiled_for!(simd, multiply_many::<S, F>(simd, job)),
    }
}

/// `sums[t] += sum over k of left[t][k] * right[k]`, where `right[k]` is the `V` vectors at byte `k * stride`.
/// If `ahead` is given, the same bytes from there are fetched.
#[inline(always)]
pub(super) fn accumulate<S: Simd, F: FloatFormat, const T: usize, const V: usize>(
    simd: S,
    left: [&[f32]; T],
    right: &[u8],
    stride: usize,
    ahead: Option<*const u8>,
    sums: &mut [[S::Floats; V]; T],
) {
    let (depth, vector_bytes) = (left[0].len(), S::LANES * F::BYTES);
    assert!(depth > 0 && left.iter().all(|row| row.len() == depth));
    assert!((depth - 1) * stride + V * vector_bytes <= right.len());
    for step in 0..depth {
        if let Some(ahead) = ahead {
            for line in 0..(V * vector_bytes).div_ceil(LINE) {
                simd.prefetch(ahead.wrapping_add(step * stride + line * LINE));
            }
        }
        let mut vectors = [simd.splat(0.0); V];
        for (index, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: the last step's last vector was checked to lie within `right`.
            *vector = unsafe { F::read(simd, right.as_ptr().add(step * stride + index * vector_bytes)) };
        }
        for (sums, row) in sums.iter_mut().zip(left) {
            // SAFETY: every row was checked to be `depth` long.
            let factor = simd.splat(unsafe { *row.get_unchecked(step) });
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = simd.mul_add(factor, vector, *sum);
            }
        }
    }
}

/// A tile of input rows stays in L1 while the strip passes. The later tiles find the strip cached, and fetch the next.
#[inline(always)]
fn multiply_few<S: Simd, F: Dense>(simd: S, job: Job<'_>) {
    let Job { strip, next, inputs, picks, sums, .. } = job;
    let stride = Activations::stride(strip.columns);
    for_tiles!(at in picks.len(), T in [3, 2, 1], {
        let tile = std::array::from_fn(|token| &inputs.floats[picks[at + token] as usize * stride..][..strip.columns]);
        for (index, row) in strip.bytes.chunks_exact(strip.row_bytes).enumerate() {
            // Two rows on, since one may be too short to cover the latency of memory.
            let ahead = index + if at == 0 { 2 } else { strip.rows };
            let after = strip.after(ahead, next.get(ahead.saturating_sub(strip.rows) * strip.row_bytes..).unwrap_or(&[]));
            let ahead = if after.is_empty() { row.as_ptr() } else { after.as_ptr() };
            for (sums, sum) in sums[at..].iter_mut().zip(F::dots::<S, T>(simd, row, tile, ahead)) {
                sums[index] = sum;
            }
        }
    });
}

#[inline(always)]
fn dots<S: Simd, F: FloatFormat, const T: usize>(
    simd: S,
    weights: &[u8],
    inputs: [&[f32]; T],
    mut ahead: *const u8,
) -> [f32; T] {
    let (mut totals, mut sums) = ([[simd.splat(0.0); 4]; T], [0.0; T]);
    let (chunks, len) = (weights.chunks_exact(4 * S::LANES * F::BYTES), inputs[0].len());
    assert!(weights.len() == len * F::BYTES && inputs.iter().all(|input| input.len() == len));
    let whole = chunks.len() * 4 * S::LANES;
    if whole < len {
        let mut decoded = [0.0; 64];
        F::FORMAT.decode(chunks.remainder(), &mut decoded[..len - whole]);
        sums = inputs.map(|input| decoded.iter().zip(&input[whole..]).map(|(weight, input)| weight * input).sum());
    }
    for (chunk, weights) in chunks.enumerate() {
        for line in 0..weights.len().div_ceil(LINE) {
            simd.prefetch(ahead.wrapping_add(line * LINE));
        }
        ahead = ahead.wrapping_add(weights.len());
        for index in 0..4 {
            // SAFETY: the chunk holds four vectors.
            let vector = unsafe { F::read(simd, weights.as_ptr().add(index * S::LANES * F::BYTES)) };
            let start = (4 * chunk + index) * S::LANES;
            for (totals, input) in totals.iter_mut().zip(inputs) {
                // SAFETY: every input was checked to be as long as the weights.
                let input = simd.load(unsafe { input.get_unchecked(start..start + S::LANES) });
                totals[index] = simd.mul_add(vector, input, totals[index]);
            }
        }
    }
    for (sum, totals) in sums.iter_mut().zip(totals) {
        *sum += simd.sum_lanes(simd.add(simd.add(totals[0], totals[1]), simd.add(totals[2], totals[3])));
    }
    sums
}

#[inline(always)]
fn multiply_many<S: Simd, F: Dense>(simd: S, job: Job<'_>) {
    let Job { strip, next, inputs, picks, sums, workspace: Workspace { panel, spare } } = job;
    let stride = Activations::stride(strip.columns);
    let panels = strip.rows.div_ceil(2 * S::LANES) * strip.columns.div_ceil(DEPTH);
    let mut prefetcher = Prefetcher::new(next, panels * picks.len().div_ceil(if S::LANES == 16 { 8 } else { 6 }));
    sums.fill([0.0; _]);
    for first in (0..strip.rows).step_by(2 * S::LANES) {
        let tile = strip.tile(first, 2 * S::LANES, spare);
        for column in (0..strip.columns).step_by(DEPTH) {
            let panel = &mut panel.0[..DEPTH.min(strip.columns - column) * 2 * S::LANES];
            F::pack(simd, tile, strip.row_bytes, column, panel);
            let floats = &inputs.floats[column..];
            compiled_for!(simd, multiply_panel(simd, panel, floats, stride, picks, sums, first, &mut prefetcher));
        }
    }
}

#[inline(always)]
fn pack<S: Simd, F: FloatFormat>(simd: S, bytes: &[u8], stride: usize, panel: &mut [f32]) {
    let (height, per_word) = (2 * S::LANES, 4 / F::BYTES);
    let depth = panel.len() / height;
    assert!((height - 1) * stride + depth * F::BYTES <= bytes.len());
    for vector in 0..2 {
        for (index, columns) in panel.chunks_exact_mut(4 * per_word * height).enumerate() {
            // SAFETY: these 16 bytes are among a row's `depth` weights, and the last row's were checked above.
            let words =
                unsafe { simd.read_across(bytes.as_ptr().add(vector * S::LANES * stride + 16 * index), stride) };
            for (column, into) in columns.chunks_exact_mut(height).enumerate() {
                simd.store(&mut into[vector * S::LANES..], F::pick(simd, words[column / per_word], column % per_word));
            }
        }
    }
    for at in (depth - depth % (4 * per_word)) * height..panel.len() {
        F::FORMAT.decode(&bytes[at % height * stride + at / height * F::BYTES..][..F::BYTES], &mut panel[at..=at]);
    }
}

/// Adds a panel's products with the picked rows, which are `stride` apart, to their sums from `first` on.
#[inline(always)]
#[expect(clippy::too_many_arguments, reason = "apart from its caller only so that all formats share its code")]
fn multiply_panel<S: Simd>(
    simd: S,
    panel: &[f32],
    floats: &[f32],
    stride: usize,
    picks: &[u32],
    sums: &mut [Sums],
    first: usize,
    prefetcher: &mut Prefetcher<'_>,
) {
    let depth = panel.len() / (2 * S::LANES);
    macro_rules! tiles {
        ($($size:literal),*) => {
            for_tiles!(at in picks.len(), T in [$($size),*], {
                prefetcher.step(simd);
                let mut rows = [floats; T];
                let mut totals = [[simd.splat(0.0); 2]; T];
                for token in 0..T {
                    let sums = &sums[at + token][first..];
                    rows[token] = &floats[picks[at + token] as usize * stride..][..depth];
                    totals[token] = [simd.load(sums), simd.load(&sums[S::LANES..])];
                }
                accumulate::<S, F32, T, 2>(simd, rows, bytemuck::cast_slice(panel), 8 * S::LANES, None, &mut totals);
                for (sums, totals) in sums[at..].iter_mut().zip(totals) {
                    simd.store(&mut sums[first..], totals[0]);
                    simd.store(&mut sums[first + S::LANES..], totals[1]);
                }
            })
        };
    }
    if const { S::LANES == 16 } { tiles!(8, 4, 2, 1) } else { tiles!(6, 4, 2, 1) }
}
