//! Kernels that run along a sequence: the gated delta rule, KDA and Mamba-2, their convolution, the pooling of groups,
//! and an indexer's scores.

use super::simd::{Level, Simd, compiled_for, for_tiles, with_simd};

/// A delta rule's matrix is kept as blocks of this many columns, each row after row. Columns do not affect one another,
/// so a block stays in the first-level cache while all of a step's rows pass through it.
pub const DELTA_COLUMNS: usize = 32;

/// `into += sum of taps[i] * rows[i]`, elementwise, where each of `taps` is as long as `into`.
pub fn convolve<'a>(level: Level, taps: &[f32], rows: impl Iterator<Item = &'a [f32]>, into: &mut [f32]) {
    with_simd!(level, |_simd| {
        for (taps, row) in taps.chunks_exact(into.len()).zip(rows) {
            for ((into, tap), value) in into.iter_mut().zip(taps).zip(row) {
                *into += tap * value;
            }
        }
    })
}

/// `into += sum of weight * row`, over the starts of the rows.
pub fn add_weighted<'a>(level: Level, rows: impl Iterator<Item = (f32, &'a [f32])>, into: &mut [f32]) {
    with_simd!(level, |_simd| {
        for (weight, row) in rows {
            for (into, value) in into.iter_mut().zip(row) {
                *into += weight * value;
            }
        }
    })
}

/// Scales a head to about this length.
pub fn scale_to(level: Level, head: &mut [f32], length: f32) {
    with_simd!(level, |simd| {
        let factor = length / (dot(simd, head, head) + 1e-6).sqrt();
        for value in head {
            *value *= factor;
        }
    })
}

/// Consecutive rows of one head of a delta rule.
pub struct DeltaRows<'a> {
    /// One after another, already scaled.
    pub queries: &'a [f32],
    /// The same.
    pub keys: &'a [f32],
    /// For each row, the factor on the matrix, and then that on the correction.
    pub gates: &'a [[f32; 2]],
    /// In KDA, each row's factors on the rows of the matrix, each padded to whole blocks of [`DELTA_COLUMNS`]. The factor
    /// in `gates` is then 1. Otherwise it is empty.
    pub decays: &'a [f32],
    /// In Mamba-2, the factor on a value in its row's result. The whole value then stands in for the correction.
    pub skip: Option<f32>,
    /// One after another, each padded to whole blocks of [`DELTA_COLUMNS`]. The results replace them.
    pub values: &'a mut [f32],
}

/// Passes rows through a head's matrix. How a sequence is cut into calls changes no bit.
///
/// A row costs one pass over the matrix, of four operations an element. The form that solves a chunk of rows at once
/// takes three, and more for its triangular system, so it pays only where there are tensor cores.
pub fn delta(level: Level, matrix: &mut [f32], rows: DeltaRows<'_>) {
    let key_dim = rows.keys.len() / rows.gates.len();
    with_simd!(level, |simd| match rows.skip {
        None if rows.decays.is_empty() => delta_blocks::<_, true, false>(simd, matrix, key_dim, rows),
        None => delta_blocks::<_, true, true>(simd, matrix, key_dim, rows),
        Some(_) => delta_blocks::<_, false, false>(simd, matrix, key_dim, rows),
    })
}

#[inline(always)]
fn delta_blocks<S: Simd, const CORRECTS: bool, const PER_CHANNEL: bool>(
    simd: S,
    matrix: &mut [f32],
    key_dim: usize,
    rows: DeltaRows<'_>,
) {
    let DeltaRows { queries, keys, gates, decays, skip, values } = rows;
    // Without any, keys stand in for them, and are not read.
    let decays_of = |row: usize| match PER_CHANNEL {
        true => &decays[row * key_dim.next_multiple_of(DELTA_COLUMNS)..][..key_dim],
        false => &keys[..key_dim],
    };
    let (width, zeros) = (matrix.len() / key_dim, [simd.splat(0.0); 2]);
    for column in (0..width).step_by(2 * S::LANES) {
        let block = matrix[column / DELTA_COLUMNS * key_dim * DELTA_COLUMNS..].as_chunks_mut::<DELTA_COLUMNS>().0;
        let (block, at) = (&mut block[..key_dim], [column % DELTA_COLUMNS, column % DELTA_COLUMNS + S::LANES]);
        assert!(at[1] + S::LANES <= DELTA_COLUMNS);
        // What the matrix holds under the coming row's key.
        let mut recalled = zeros;
        for ((line, &key), &own) in block.iter().zip(if CORRECTS { keys } else { &[] }).zip(decays_of(0)) {
            let key = if PER_CHANNEL { key * own } else { key };
            for half in 0..2 {
                recalled[half] = simd.mul_add(simd.splat(key), simd.load(&line[at[half]..]), recalled[half]);
            }
        }
        for (row, &[decay, strength]) in gates.iter().enumerate() {
            let value = &mut values[row * width + column..][..2 * S::LANES];
            let (mut correction, mut read) = (zeros, zeros);
            for half in 0..2 {
                let value = simd.load(&value[half * S::LANES..]);
                correction[half] =
                    simd.mul(simd.mul_add(recalled[half], simd.splat(-decay), value), simd.splat(strength));
                if let Some(skip) = skip {
                    read[half] = simd.mul(value, simd.splat(skip));
                }
            }
            let [query, key] = [queries, keys].map(|rows| &rows[row * key_dim..][..key_dim]);
            let coming = (row + 1).min(gates.len() - 1);
            let (next, decays) = (&keys[coming * key_dim..][..key_dim], decays_of(row).iter().zip(decays_of(coming)));
            recalled = zeros;
            for ((((line, &query), &key), &next), (&own, &coming)) in
                block.iter_mut().zip(query).zip(key).zip(next).zip(decays)
            {
                let (decay, next) = if PER_CHANNEL { (own, next * coming) } else { (decay, next) };
                for half in 0..2 {
                    let faded = simd.mul(simd.load(&line[at[half]..]), simd.splat(decay));
                    let updated = simd.mul_add(simd.splat(key), correction[half], faded);
                    simd.store(&mut line[at[half]..], updated);
                    read[half] = simd.mul_add(simd.splat(query), updated, read[half]);
                    if CORRECTS {
                        recalled[half] = simd.mul_add(simd.splat(next), updated, recalled[half]);
                    }
                }
            }
            simd.store(value, read[0]);
            simd.store(&mut value[S::LANES..], read[1]);
        }
    }
}

/// The mean of some rows of values, each of whose elements is weighted by the softmax, over the rows, of its gate plus its
/// bias. `rows` gives each one's values, gates and biases, and `scratch` is twice as long as the result.
pub fn compress<'a>(
    level: Level,
    rows: impl Iterator<Item = [&'a [f32]; 3]> + Clone,
    scratch: &mut [f32],
    into: &mut [f32],
) {
    let (largest, totals) = scratch.split_at_mut(into.len());
    largest.fill(f32::MIN);
    totals.fill(0.0);
    into.fill(0.0);
    with_simd!(level, |_simd| {
        for [_, gates, biases] in rows.clone() {
            largest
                .iter_mut()
                .zip(gates)
                .zip(biases)
                .for_each(|((largest, gate), bias)| *largest = largest.max(gate + bias));
        }
        for [values, gates, biases] in rows {
            for (at, (into, total)) in into.iter_mut().zip(&mut *totals).enumerate() {
                let weight = (gates[at] + biases[at] - largest[at]).exp();
                (*into, *total) = (*into + weight * values[at], *total + weight);
            }
        }
        into.iter_mut().zip(&*totals).for_each(|(into, total)| *into /= total);
    })
}

/// An indexer's heads are padded to a multiple of this, with weights of zero.
pub const INDEX_HEADS: usize = 16;

/// For each of the keys, the sum over the heads of `weight * max(query . key, 0)`. `queries` has a row for each element
/// of a key, and a column for each head.
pub fn index_scores(level: Level, queries: &[f32], weights: &[f32], keys: &[f32], into: &mut [f32]) {
    with_simd!(level, |simd| {
        let head_dim = queries.len() / weights.len();
        for_tiles!(first in keys.len() / head_dim, T in [8, 4, 1], {
            index_tile::<_, T>(simd, queries, weights, &keys[first * head_dim..][..T * head_dim], &mut into[first..][..T])
        })
    })
}

#[inline(always)]
fn index_tile<S: Simd, const T: usize>(simd: S, queries: &[f32], weights: &[f32], keys: &[f32], into: &mut [f32]) {
    let (head_dim, zero) = (keys.len() / T, simd.splat(0.0));
    let (keys, mut scores): ([&[f32]; T], _) =
        (std::array::from_fn(|key| &keys[key * head_dim..][..head_dim]), [zero; T]);
    for head in (0..weights.len()).step_by(S::LANES) {
        let mut dots = [zero; T];
        for (at, queries) in (0..head_dim).zip(queries.chunks_exact(weights.len())) {
            let queries = simd.load(&queries[head..]);
            for key in 0..T {
                dots[key] = simd.mul_add(simd.splat(keys[key][at]), queries, dots[key]);
            }
        }
        for key in 0..T {
            scores[key] = simd.mul_add(simd.max(zero, dots[key]), simd.load(&weights[head..]), scores[key]);
        }
    }
    for key in 0..T {
        into[key] = simd.sum_lanes(scores[key]);
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let (a, b) = (a.chunks_exact(S::LANES), b.chunks_exact(S::LANES));
    let rest: f32 = a.remainder().iter().zip(b.remainder()).map(|(a, b)| a * b).sum();
    let mut total = simd.splat(0.0);
    for (a, b) in a.zip(b) {
        total = simd.mul_add(simd.load(a), simd.load(b), total);
    }
    simd.sum_lanes(total) + rest
}
