//! Kernels that run along a sequence: the gated delta rule and Mamba-2, their convolution, and an indexer's scores.

use super::simd::{Level, Simd, compiled_for, with_simd};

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
        None => delta_blocks::<_, true>(simd, matrix, key_dim, rows),
        Some(_) => delta_blocks::<_, false>(simd, matrix, key_dim, rows),
    })
}

#[inline(always)]
fn delta_blocks<S: Simd, const CORRECTS: bool>(simd: S, matrix: &mut [f32], key_dim: usize, rows: DeltaRows<'_>) {
    let DeltaRows { queries, keys, gates, skip, values } = rows;
    let (width, zeros) = (matrix.len() / key_dim, [simd.splat(0.0); 2]);
    for column in (0..width).step_by(2 * S::LANES) {
        let block = matrix[column / DELTA_COLUMNS * key_dim * DELTA_COLUMNS..].as_chunks_mut::<DELTA_COLUMNS>().0;
        let (block, at) = (&mut block[..key_dim], [column % DELTA_COLUMNS, column % DELTA_COLUMNS + S::LANES]);
        assert!(at[1] + S::LANES <= DELTA_COLUMNS);
        // What the matrix holds under the coming row's key.
        let mut recalled = zeros;
        for (line, &key) in block.iter().zip(if CORRECTS { keys } else { &[] }) {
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
            let next = &keys[(row + 1).min(gates.len() - 1) * key_dim..][..key_dim];
            recalled = zeros;
            for (((line, &query), &key), &next) in block.iter_mut().zip(query).zip(key).zip(next) {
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

/// For each of the keys, which are `head_dim` wide, the sum over the queries of `max(query . key, 0)`.
pub fn index_scores(level: Level, queries: &[f32], keys: &[f32], head_dim: usize, into: &mut [f32]) {
    with_simd!(level, |simd| for (key, score) in keys.chunks_exact(head_dim).zip(into) {
        *score = 0.0;
        for query in queries.chunks_exact(head_dim) {
            *score += dot(simd, query, key).max(0.0);
        }
    })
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
