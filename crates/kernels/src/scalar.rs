//! Each op in plain `f32`: the definition that the fast kernels are checked against.
//!
//! Slices hold whole rows, one after another. Nothing here allocates.

use dwell_formats::Format;

use crate::Activation;

/// A whole number of blocks in every format.
const CHUNK: usize = 256;

/// A row-major matrix in its stored format.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    /// How its numbers are stored.
    pub format: Format,
    /// The length of a row: a whole number of blocks.
    pub columns: usize,
    /// Its rows.
    pub bytes: &'a [u8],
}

impl Matrix<'_> {
    fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns).expect("a row is whole blocks")
    }

    /// Expands `into.len()` numbers of a row, from the column `first` on.
    pub fn read(&self, row: usize, first: usize, into: &mut [f32]) {
        self.format.decode_part(&self.bytes[row * self.row_bytes()..], first, into);
    }
}

/// Sums in eight lanes, which loses less precision than one running sum does.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut lanes = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        for (lane, sum) in lanes.iter_mut().enumerate() {
            *sum += a[lane] * b[lane];
        }
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// `out[i] = matrix * x[i]`, for each row of `x`.
pub fn matmul(matrix: Matrix<'_>, x: &[f32], out: &mut [f32]) {
    let height = matrix.bytes.len() / matrix.row_bytes();
    let mut weights = [0.0; CHUNK];
    out.fill(0.0);
    if x.is_empty() {
        return;
    }
    for row in 0..height {
        for first in (0..matrix.columns).step_by(CHUNK) {
            let weights = &mut weights[..CHUNK.min(matrix.columns - first)];
            matrix.read(row, first, weights);
            for (x, out) in x.chunks_exact(matrix.columns).zip(out.chunks_exact_mut(height)) {
                out[row] += dot(weights, &x[first..][..weights.len()]);
            }
        }
    }
}

/// Scales each `run` elements to a root mean square of one, then by the gains, which repeat.
pub fn rms_norm(x: &mut [f32], gains: &[f32], run: usize, epsilon: f32) {
    for (run, gains) in x.chunks_exact_mut(run).zip(gains.chunks_exact(run).cycle()) {
        let factor = 1.0 / (dot(run, run) / run.len() as f32 + epsilon).sqrt();
        run.iter_mut().zip(gains).for_each(|(x, gain)| *x *= factor * gain);
    }
}

/// [`rms_norm`], once each run's mean has been taken off.
pub fn layer_norm(x: &mut [f32], gains: &[f32], run: usize, epsilon: f32) {
    for run in x.chunks_exact_mut(run) {
        let mean = run.iter().sum::<f32>() / run.len() as f32;
        run.iter_mut().for_each(|x| *x -= mean);
    }
    rms_norm(x, gains, run, epsilon);
}

/// Turns pair `i` of each head in a row by `position * frequencies[i]`. The pair is elements `2i` and `2i + 1` if
/// `adjacent`, and else element `i` of each half.
pub fn rope(row: &mut [f32], position: i32, frequencies: &[f32], adjacent: bool) {
    let half = frequencies.len();
    for (pair, frequency) in frequencies.iter().enumerate() {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        let (a, b) = if adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + half) };
        for head in row.chunks_exact_mut(2 * half) {
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
}

/// One head's attention: the mean of the values in `past`, weighted by the softmax of their scores. The sink is one more
/// score, whose value is zero.
pub fn attend<'a>(past: impl Iterator<Item = (f32, &'a [f32])> + Clone, sink: f32, out: &mut [f32]) {
    let largest = past.clone().map(|(score, _)| score).fold(sink, f32::max);
    let mut total = (sink - largest).exp();
    out.fill(0.0);
    for (score, value) in past {
        let weight = (score - largest).exp();
        add_scaled(out, value, weight);
        total += weight;
    }
    out.iter_mut().for_each(|out| *out /= total);
}

/// `sum += factor * x`.
pub fn add_scaled(sum: &mut [f32], x: &[f32], factor: f32) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
}

/// `x / (1 + exp(-x))`.
pub fn silu(x: f32) -> f32 {
    x / (1.0 + (-x).exp())
}

/// `1 / (1 + exp(-x))`.
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// GELU, in its approximation by `tanh`.
pub fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + (std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

/// Exact GELU.
pub fn gelu_erf(x: f32) -> f32 {
    0.5 * x * libm::erfcf(-x * std::f32::consts::FRAC_1_SQRT_2)
}

/// `ln(1 + exp(x))`.
pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// `sign(x) * sqrt(max(|x|, 1e-6))`.
pub fn signed_root(x: f32) -> f32 {
    if x == 0.0 { 0.0 } else { x.abs().max(1e-6).sqrt().copysign(x) }
}

/// Any of the functions of one number.
pub fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Silu => silu(x),
        Activation::Gelu => gelu(x),
        Activation::GeluErf => gelu_erf(x),
        Activation::Sigmoid => sigmoid(x),
        Activation::SquaredRelu => x * x.max(0.0),
        Activation::SignedRoot => signed_root(x),
        Activation::SqrtSoftplus => softplus(x).sqrt(),
        Activation::SoftCap(cap) => soft_cap(x, cap),
    }
}

/// SwiGLU with both inputs cut off, a steeper sigmoid, and an offset added to `up`.
pub fn clamped_swiglu(gate: f32, up: f32, [alpha, limit, offset]: [f32; 3]) -> f32 {
    let gate = gate.min(limit);
    gate * sigmoid(alpha * gate) * (up.min(limit).max(-limit) + offset)
}

/// `cap * tanh(x / cap)`.
pub fn soft_cap(x: f32, cap: f32) -> f32 {
    cap * (x / cap).tanh()
}

/// What brings a vector's L2 norm down to `limit`, or 1.
pub fn clip_factor(x: &[f32], limit: f32) -> f32 {
    (limit / (dot(x, x).sqrt() + 1e-6)).min(1.0)
}

/// A factor that grows with the logarithm of the position, after the first `floor`.
pub fn log_scale(position: u32, floor: f32, alpha: f32) -> f32 {
    1.0 + alpha * ((position + 1) as f32 / floor).max(1.0).ln()
}

/// The mean of a row's runs, weighted by the softmax of their scaled products with the query.
pub fn attention_pool(row: &[f32], query: &[f32], out: &mut [f32]) {
    let scale = (query.len() as f32).sqrt().recip();
    attend(row.chunks(query.len()).map(|run| (scale * dot(query, run), run)), f32::NEG_INFINITY, out);
}

/// The softmax of each row of a square matrix, whose columns and rows are then made to sum to one, in turn.
pub fn sinkhorn(matrix: &mut [f32], iterations: usize, epsilon: f32) {
    let size = matrix.len().isqrt();
    for row in matrix.chunks_mut(size) {
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = row.iter().map(|x| (x - largest).exp()).sum();
        row.iter_mut().for_each(|x| *x = (*x - largest).exp() / total + epsilon);
    }
    for [apart, along] in [[1, size], [size, 1]].into_iter().cycle().take(2 * iterations - 1) {
        for line in 0..size {
            let places = (0..size).map(|at| line * apart + at * along);
            let total = places.clone().map(|place| matrix[place]).sum::<f32>() + epsilon;
            places.for_each(|place| matrix[place] /= total);
        }
    }
}

/// The factor by which one row of a KDA head's matrix fades. `decay` is negative, and a `bound` of 0 means none.
pub fn channel_decay(rate: f32, decay: f32, bound: f32) -> f32 {
    if bound == 0.0 { decay * softplus(rate) } else { -bound * sigmoid(-decay * rate) }.exp()
}

/// One row of one head of the gated delta rule. The matrix has a row for each element of the key: it fades by `decay`,
/// moves what it holds under the key towards the value by `strength`, and is then read under the query.
pub fn delta(matrix: &mut [f32], [query, key, value]: [&[f32]; 3], [decay, strength]: [f32; 2], out: &mut [f32]) {
    let length = |x: &[f32]| (dot(x, x) + 1e-6).sqrt();
    let (key_factor, query_factor) = (1.0 / length(key), 1.0 / length(query) / (key.len() as f32).sqrt());
    matrix.iter_mut().for_each(|element| *element *= decay);
    out.copy_from_slice(value);
    matrix.chunks(out.len()).zip(key).for_each(|(line, key)| add_scaled(out, line, -key * key_factor));
    matrix.chunks_mut(out.len()).zip(key).for_each(|(line, key)| add_scaled(line, out, strength * key * key_factor));
    out.fill(0.0);
    matrix.chunks(out.len()).zip(query).for_each(|(line, query)| add_scaled(out, line, query * query_factor));
}

/// One row of one head of Mamba-2, whose matrix is laid out as that of [`delta`].
pub fn mamba2(matrix: &mut [f32], [query, key, value]: [&[f32]; 3], [decay, step, skip]: [f32; 3], out: &mut [f32]) {
    matrix.iter_mut().for_each(|element| *element *= decay);
    matrix.chunks_mut(out.len()).zip(key).for_each(|(line, key)| add_scaled(line, value, step * key));
    out.iter_mut().zip(value).for_each(|(out, value)| *out = skip * value);
    matrix.chunks(out.len()).zip(query).for_each(|(line, &query)| add_scaled(out, line, query));
}

/// The experts with the largest scores in falling order, the lower index first among equals.
fn best(count: usize, score: impl Fn(usize) -> f32, experts: &mut [u32]) {
    for slot in 0..experts.len() {
        let left = (0..count).filter(|&expert| !experts[..slot].contains(&(expert as u32)));
        let best = left.reduce(|best, next| if score(next) > score(best) { next } else { best });
        experts[slot] = best.expect("there are at least as many experts as slots") as u32;
    }
}

/// Equal groups of consecutive experts, of which a row may use only the best.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    /// At most 32.
    pub count: usize,
    /// The groups that a row may use.
    pub top: usize,
}

impl Groups {
    /// All experts together.
    pub const ONE: Self = Self { count: 1, top: 1 };

    /// The experts' scores, but minus infinity outside the best groups. Those go by the sum of their `summed` best: 1 or 2.
    pub fn mask(self, experts: usize, summed: usize, score: impl Fn(usize) -> f32) -> impl Fn(usize) -> f32 {
        let (size, mut totals, mut open) = (experts / self.count, [0.0; 32], [0; 32]);
        for (group, total) in totals[..self.count].iter_mut().enumerate().filter(|_| self.count > 1) {
            let (own, mut leaders) = (|expert: usize| score(group * size + expert), [0; 2]);
            best(size, own, &mut leaders[..summed]);
            *total = leaders[..summed].iter().map(|&expert| own(expert as usize)).sum();
        }
        best(self.count, |group| totals[group], &mut open[..self.top]);
        let open = open[..self.top].iter().fold(0_u32, |bits, group| bits | 1 << group);
        move |expert| {
            if self.count == 1 || open >> (expert / size) & 1 == 1 { score(expert) } else { f32::NEG_INFINITY }
        }
    }
}

/// Chooses one row's experts by a function of their logits plus a bias, which may be empty.
pub fn route_by_score(logits: &[f32], function: Activation, bias: &[f32], groups: Groups, experts: &mut [u32]) {
    let score = |expert: usize| activate(function, logits[expert]) + bias.get(expert).unwrap_or(&0.0);
    best(logits.len(), groups.mask(logits.len(), 2, score), experts);
}

/// The shares of such experts: the function's values alone, made to sum to one if `normalize`.
pub fn share_by_score(logits: &[f32], function: Activation, normalize: bool, experts: &[u32], shares: &mut [f32]) {
    shares.iter_mut().zip(experts).for_each(|(share, &expert)| *share = activate(function, logits[expert as usize]));
    let total = if normalize { shares.iter().sum::<f32>() + 1e-20 } else { 1.0 };
    shares.iter_mut().for_each(|share| *share /= total);
}

/// Chooses one row's experts by their logits. Their shares are a softmax over the chosen logits if `normalize`, and
/// else over all.
pub fn route(logits: &[f32], groups: Groups, normalize: bool, experts: &mut [u32], shares: &mut [f32]) {
    best(logits.len(), groups.mask(logits.len(), 1, |expert| logits[expert]), experts);
    let weight = |logit: f32| (logit - logits[experts[0] as usize]).exp();
    shares.iter_mut().zip(&*experts).for_each(|(share, &expert)| *share = weight(logits[expert as usize]));
    let total: f32 = if normalize { shares.iter().sum() } else { logits.iter().copied().map(weight).sum() };
    shares.iter_mut().for_each(|share| *share /= total);
}

#[cfg(test)]
mod tests {
    use std::f32::consts::{FRAC_PI_2, LN_2};

    use super::*;

    #[track_caller]
    fn assert_near(actual: &[f32], expected: &[f32]) {
        assert_eq!(actual.len(), expected.len());
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{actual:?} is not {expected:?}");
    }

    #[test]
    fn a_product_covers_a_row_that_ends_inside_a_chunk() {
        let weights: Vec<f32> = (1..=300).map(|column| column as f32).chain([2.0; 300]).collect();
        let matrix = Matrix { format: Format::F32, columns: 300, bytes: bytemuck::cast_slice(&weights) };
        let mut out = [f32::NAN; 4];
        matmul(matrix, &[[1.0; 300], [-0.5; 300]].concat(), &mut out);
        assert_eq!(out, [45150.0, 600.0, -22575.0, -300.0]);
    }

    #[test]
    fn each_run_is_normalised_alone() {
        let mut x = [1.0, 7.0, 0.0, 0.0];
        rms_norm(&mut x, &[2.0, -1.0], 2, 75.0);
        assert_near(&x, &[0.2, -0.7, 0.0, 0.0]);
    }

    #[test]
    fn a_quarter_turn_moves_the_pair_that_the_pairing_names() {
        let (mut adjacent, mut halves) = ([1.0, 2.0, 3.0, 4.0], [1.0, 2.0, 3.0, 4.0]);
        rope(&mut adjacent, 2, &[FRAC_PI_2 / 2.0, 0.0], true);
        rope(&mut halves, 2, &[FRAC_PI_2 / 2.0, 0.0], false);
        assert_near(&adjacent, &[-2.0, 1.0, 3.0, 4.0]);
        assert_near(&halves, &[-3.0, 2.0, 1.0, 4.0]);
    }

    #[test]
    fn attention_weighs_values_by_the_softmax_of_large_scores() {
        let past: [(&[f32], &[f32]); 2] = [(&[400.0], &[0.0]), (&[401.0], &[0.3])];
        let mut out = [f32::NAN];
        attend(past.into_iter().map(|(key, value)| (LN_2 * key[0], value)), f32::NEG_INFINITY, &mut out);
        assert_near(&out, &[0.2]);
    }

    #[test]
    fn sinkhorn_reaches_the_doubly_stochastic_matrix_with_the_same_cross_ratio() {
        // Scaling rows and columns keeps ad / bc, which is 9 here, so that a / (1 - a) is 3.
        let mut matrix = [6.0_f32, 1.0, 2.0, 3.0].map(f32::ln);
        sinkhorn(&mut matrix, 20, 0.0);
        assert_near(&matrix, &[0.75, 0.25, 0.25, 0.75]);
    }

    #[test]
    fn routing_prefers_the_lower_of_equal_experts() {
        let logits = [1.0f32, 2.0, 3.0, 2.0].map(f32::ln);
        let (mut experts, mut shares) = ([0; 2], [0.0; 2]);
        route(&logits, Groups::ONE, true, &mut experts, &mut shares);
        assert_eq!(experts, [2, 1]);
        assert_near(&shares, &[0.6, 0.4]);
        route(&logits, Groups::ONE, false, &mut experts, &mut shares);
        assert_near(&shares, &[0.375, 0.25]);
    }
}
