//! Work on one row of activations.

use super::operands::{Quantized, Sums};
use super::simd::{Level, Simd, compiled_for, with_simd};
use crate::scalar::Groups;
use crate::{Activation, scalar};

/// How far above its row's typical scale a block's must be for it to be refined.
const OUTLIER: f32 = 3.0;

/// Rounds a row of whole blocks to bytes, in [`Quantized::row_len`] places.
pub fn quantize(level: Level, row: &[f32], into: &mut [Quantized]) {
    assert_eq!(2 * row.len(), into.len() * Quantized::LEN);
    let (blocks, refinements) = into.split_at_mut(into.len() / 2);
    with_simd!(level, |simd| quantize_row(simd, row.as_chunks().0, blocks, refinements))
}

#[inline(always)]
fn quantize_row<S: Simd>(
    simd: S,
    row: &[[f32; Quantized::LEN]],
    blocks: &mut [Quantized],
    refinements: &mut [Quantized],
) {
    let mut bits = 0;
    for (values, block) in row.iter().zip(&mut *blocks) {
        quantize_block(simd, values, block);
        bits += u64::from(block.scale.to_bits());
    }
    // A float's bits grow as its logarithm does, so this is nearly the geometric mean, which outliers barely move.
    let typical = f32::from_bits((bits / blocks.len().max(1) as u64) as u32);
    let mut refined = 0;
    for ((values, block), refinement) in row.iter().zip(blocks).zip(refinements).rev() {
        refined <<= 1;
        if block.scale > OUTLIER * typical {
            let mut lost = *values;
            for (lost, &code) in lost.iter_mut().zip(bytemuck::cast_slice::<_, i8>(&block.codes)) {
                *lost -= f32::from(code) * block.scale;
            }
            quantize_block(simd, &lost, refinement);
            refined |= 1;
        }
        block.refined = refined;
    }
}

#[inline(always)]
fn quantize_block<S: Simd>(simd: S, values: &[f32; Quantized::LEN], block: &mut Quantized) {
    let mut largest = simd.splat(0.0);
    for values in values.chunks_exact(S::LANES) {
        let magnitudes = simd.and(simd.to_bits(simd.load(values)), simd.splat_word(i32::MAX));
        largest = simd.max(largest, simd.with_bits(magnitudes));
    }
    // The floor keeps the inverse finite.
    block.scale = simd.max_lanes(largest).max(1e-20) / 127.0;
    let inverse = simd.splat(1.0 / block.scale);
    let codes: &mut [i8] = bytemuck::cast_slice_mut(&mut block.codes);
    for (half, half_sum) in block.half_sums.iter_mut().enumerate() {
        let mut sum = simd.splat_word(0);
        for vector in 0..16 / S::LANES {
            let at = 16 * half + vector * S::LANES;
            let rounded = simd.round(simd.mul(simd.load(&values[at..]), inverse));
            simd.store_bytes(&mut codes[at..], rounded);
            sum = simd.add_words(sum, rounded);
        }
        *half_sum = simd.sum_lanes(simd.to_floats(sum)) * block.scale;
    }
    block.sum = block.half_sums[0] + block.half_sums[1];
}

/// `into = row * gains / sqrt(mean(row * row) + epsilon)`, over each run of as many elements as `gains` has.
pub fn normalize(level: Level, row: &[f32], gains: &[f32], epsilon: f32, into: &mut [f32]) {
    with_simd!(level, |simd| for (run, into) in row.chunks(gains.len()).zip(into.chunks_mut(gains.len())) {
        let factor = 1.0 / (sum_of_squares(simd, run) / run.len() as f32 + epsilon).sqrt();
        for ((into, value), gain) in into.iter_mut().zip(run).zip(gains) {
            *into = value * factor * gain;
        }
    })
}

/// [`normalize`] of one run, once its mean has been taken off.
pub fn layer_norm(level: Level, run: &[f32], gains: &[f32], epsilon: f32, into: &mut [f32]) {
    with_simd!(level, |simd| {
        let mean = sum(simd, run) / run.len() as f32;
        into.iter_mut().zip(run).for_each(|(into, value)| *into = value - mean);
        let factor = 1.0 / (sum_of_squares(simd, into) / run.len() as f32 + epsilon).sqrt();
        into.iter_mut().zip(gains).for_each(|(into, gain)| *into *= factor * gain);
    })
}

#[inline(always)]
fn sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let vectors = values.chunks_exact(S::LANES);
    let rest: f32 = vectors.remainder().iter().sum();
    let mut total = simd.splat(0.0);
    for vector in vectors {
        total = simd.add(simd.load(vector), total);
    }
    simd.sum_lanes(total) + rest
}

#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let vectors = values.chunks_exact(S::LANES);
    let rest: f32 = vectors.remainder().iter().map(|value| value * value).sum();
    let mut total = simd.splat(0.0);
    for vector in vectors {
        total = simd.mul_add(simd.load(vector), simd.load(vector), total);
    }
    simd.sum_lanes(total) + rest
}

/// `gates = silu(gates) * ups`.
pub fn gate(level: Level, gates: &mut [Sums], ups: &[Sums]) {
    with_simd!(level, |simd| gate_vectors(simd, gates.as_flattened_mut(), ups.as_flattened()))
}

#[inline(always)]
fn gate_vectors<S: Simd>(simd: S, gates: &mut [f32], ups: &[f32]) {
    for (gates, ups) in gates.chunks_exact_mut(S::LANES).zip(ups.chunks_exact(S::LANES)) {
        let gate = simd.load(gates);
        simd.store(gates, simd.mul(times_sigmoid(simd, gate, gate), simd.load(ups)));
    }
}

/// `gates = g * sigmoid(alpha * g) * (u + offset)`: see [`scalar::clamped_swiglu`].
pub fn gate_clamped(level: Level, gates: &mut [Sums], ups: &[Sums], constants: [f32; 3]) {
    with_simd!(level, |simd| clamp_vectors(simd, gates.as_flattened_mut(), ups.as_flattened(), constants))
}

#[inline(always)]
fn clamp_vectors<S: Simd>(simd: S, gates: &mut [f32], ups: &[f32], [alpha, limit, offset]: [f32; 3]) {
    for (gates, ups) in gates.chunks_exact_mut(S::LANES).zip(ups.chunks_exact(S::LANES)) {
        let gate = simd.min(simd.splat(limit), simd.load(gates));
        let up = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), simd.load(ups)));
        let opened = times_sigmoid(simd, gate, simd.mul(gate, simd.splat(alpha)));
        simd.store(gates, simd.mul_add(opened, up, simd.mul(opened, simd.splat(offset))));
    }
}

/// `gates = soft_cap(gates) * sigmoid(gates) * soft_cap(ups)`, with these two caps.
pub fn gate_capped(level: Level, gates: &mut [Sums], ups: &[Sums], caps: [f32; 2]) {
    with_simd!(level, |simd| cap_vectors(simd, gates.as_flattened_mut(), ups.as_flattened(), caps))
}

#[inline(always)]
fn cap_vectors<S: Simd>(simd: S, gates: &mut [f32], ups: &[f32], [gate_cap, up_cap]: [f32; 2]) {
    for (gates, ups) in gates.chunks_exact_mut(S::LANES).zip(ups.chunks_exact(S::LANES)) {
        let gate = simd.load(gates);
        let capped = simd.mul(soft_cap(simd, gate, gate_cap), soft_cap(simd, simd.load(ups), up_cap));
        simd.store(gates, times_sigmoid(simd, capped, gate));
    }
}

/// `tanh(x)` is `2 * sigmoid(2 * x) - 1`.
#[inline(always)]
fn soft_cap<S: Simd>(simd: S, x: S::Floats, cap: f32) -> S::Floats {
    simd.add(times_sigmoid(simd, simd.splat(2.0 * cap), simd.mul(x, simd.splat(2.0 / cap))), simd.splat(-cap))
}

/// `max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2`, by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of `erfc`.
#[inline(always)]
fn gelu_erf<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let (size, one) = (simd.with_bits(simd.and(simd.to_bits(x), simd.splat_word(i32::MAX))), simd.splat(1.0));
    let t = simd.div(one, simd.mul_add(size, simd.splat(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2), one));
    let mut series = simd.splat(-0.5 * 1.061_405_4);
    for coefficient in [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = simd.mul_add(series, t, simd.splat(-0.5 * coefficient));
    }
    let tail = simd.mul(simd.mul(series, t), simd.exp(simd.mul(simd.mul(x, simd.splat(-0.5)), x)));
    simd.mul_add(size, tail, simd.max(simd.splat(0.0), x))
}

/// `factor * sigmoid(x)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, factor: S::Floats, x: S::Floats) -> S::Floats {
    simd.div(factor, simd.add(simd.splat(1.0), simd.exp(simd.mul(x, simd.splat(-1.0)))))
}

/// Applies a function to each of the values.
pub fn activate(level: Level, activation_kernel: Activation, values: &mut [f32]) {
    with_simd!(level, |simd| bend(simd, activation_kernel, values))
}

#[inline(always)]
pub(super) fn bend<S: Simd>(simd: S, activation_kernel: Activation, values: &mut [f32]) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        bend_vector(simd, activation_kernel, vector);
    }
    let (rest, mut padded) = (vectors.into_remainder(), [0.0; 16]);
    if !rest.is_empty() {
        padded[..rest.len()].copy_from_slice(rest);
        bend_vector(simd, activation_kernel, &mut padded[..S::LANES]);
        rest.copy_from_slice(&padded[..rest.len()]);
    }
}

#[inline(always)]
fn bend_vector<S: Simd>(simd: S, activation_kernel: Activation, values: &mut [f32]) {
    let x = simd.load(values);
    let bent = match activation_kernel {
        Activation::Silu => times_sigmoid(simd, x, x),
        Activation::Sigmoid => times_sigmoid(simd, simd.splat(1.0), x),
        Activation::SquaredRelu => simd.mul(x, simd.max(simd.splat(0.0), x)),
        Activation::Gelu => {
            let slope = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
            let steepness = simd.mul_add(simd.mul(x, x), simd.splat(0.044715 * slope), simd.splat(slope));
            times_sigmoid(simd, x, simd.mul(x, steepness))
        }
        Activation::GeluErf => gelu_erf(simd, x),
        Activation::SoftCap(cap) => soft_cap(simd, x, cap),
        Activation::SignedRoot | Activation::SqrtSoftplus => {
            return values.iter_mut().for_each(|value| *value = scalar::activate(activation_kernel, *value));
        }
    };
    simd.store(values, bent);
}

/// Replaces each rate by its [`scalar::channel_decay`]. Their number is a multiple of [`DELTA_COLUMNS`](super::DELTA_COLUMNS).
pub fn channel_decays(level: Level, rates: &mut [f32], decay: f32, bound: f32) {
    if bound == 0.0 {
        return rates.iter_mut().for_each(|rate| *rate = scalar::channel_decay(*rate, decay, bound));
    }
    with_simd!(level, |simd| bounded_decays(simd, rates, decay, bound))
}

#[inline(always)]
fn bounded_decays<S: Simd>(simd: S, rates: &mut [f32], decay: f32, bound: f32) {
    for rates in rates.chunks_exact_mut(S::LANES) {
        let exponents = times_sigmoid(simd, simd.splat(-bound), simd.mul(simd.load(rates), simd.splat(-decay)));
        simd.store(rates, simd.exp(exponents));
    }
}

/// Picks the largest scores in falling order, the lower index first among equals, and leaves them in `best`. The picks
/// are distinct and in range whatever the scores are.
fn pick_best(scores: impl ExactSizeIterator<Item = f32>, experts: &mut [u32], best: &mut [f32]) {
    assert!(!experts.is_empty() && experts.len() <= scores.len() && experts.len() == best.len());
    let last = experts.len() - 1;
    for (expert, score) in scores.enumerate() {
        if expert > last && score <= best[last] {
            continue;
        }
        let mut slot = expert.min(last);
        while slot > 0 && score > best[slot - 1] {
            (experts[slot], best[slot]) = (experts[slot - 1], best[slot - 1]);
            slot -= 1;
        }
        (experts[slot], best[slot]) = (expert as u32, score);
    }
}

/// Picks experts by a function of their logits plus a bias, and leaves those sums in `best`.
pub fn choose_by_score(
    logits: &[f32],
    function: Activation,
    bias: &[f32],
    groups: Groups,
    experts: &mut [u32],
    best: &mut [f32],
) {
    let score = groups.mask(logits.len(), 2, |expert| scalar::activate(function, logits[expert]) + bias[expert]);
    pick_best((0..logits.len()).map(score), experts, best);
}

/// Picks experts by their logits. Their shares are a softmax over the picked logits if `normalize`, and else over all.
pub fn choose_experts(logits: &[f32], groups: Groups, normalize: bool, experts: &mut [u32], shares: &mut [f32]) {
    pick_best((0..logits.len()).map(groups.mask(logits.len(), 1, |expert| logits[expert])), experts, shares);
    let largest = shares[0];
    let total: f32 = if normalize { &*shares } else { logits }.iter().map(|logit| (logit - largest).exp()).sum();
    for share in shares {
        *share = (*share - largest).exp() / total;
    }
}
