//! Attention of the queries that share a KV head, one page at a time, with a running softmax.
//!
//! A head's page is F16: the keys as `[dimension][position]`, then the values as `[position][dimension]`. So lanes
//! are positions for the scores and dimensions for the output, and both are the same register-tiled product.
//!
//! A quantised page has the same order, with signed bytes for the elements. The keys' are followed by their F16 scales,
//! as `[block of 32 dimensions][position]`, and the values' by theirs, as `[position][block]`.
//!
//! In latent attention a query goes on with a part for the values, so a page's values are also read as keys. The keys
//! themselves may then have no elements.

use std::ops::Range;

use bytemuck::Pod;
use dwell_formats::Format;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::dense::accumulate;
use super::formats::{F16, F32, FloatFormat};
use super::simd::{Level, Simd, compiled_for, for_tiles, with_simd};
use crate::layout::PAGE_TOKENS;

/// Rows are padded to whole vectors of the widest level.
const WIDEST: usize = 16;

/// The dimensions that share a scale in a quantised page.
const BLOCK: usize = Format::Q8_0.block_len();

/// Where one KV head's keys and values lie in its part of a page.
#[derive(Clone, Copy, Debug)]
pub struct HeadLayout {
    head_dim: usize,
    value_dim: usize,
    /// Of a value.
    padded: usize,
    query_dim: usize,
    quantized: bool,
}

impl HeadLayout {
    /// For keys and values of these widths.
    pub fn new(head_dim: usize, value_dim: usize) -> Self {
        HeadLayout {
            head_dim,
            value_dim,
            padded: value_dim.next_multiple_of(WIDEST),
            query_dim: head_dim,
            quantized: false,
        }
    }

    /// The same for latent attention.
    pub fn latent(self) -> Self {
        HeadLayout { query_dim: self.head_dim + self.value_dim, ..self }
    }

    /// The same rounded as Q8_0 is, which needs widths that are multiples of 32.
    pub fn quantized(self) -> Self {
        assert!(self.head_dim.is_multiple_of(BLOCK) && self.value_dim.is_multiple_of(BLOCK));
        HeadLayout { quantized: true, ..self }
    }

    /// The elements that a page's keys or values of this width take.
    fn len_of(self, dim: usize) -> usize {
        (if self.quantized { dim / 2 + dim / BLOCK } else { dim }) * PAGE_TOKENS
    }

    /// The elements in one head's part of a page.
    pub fn page_len(self) -> usize {
        self.len_of(self.head_dim) + self.len_of(self.padded)
    }

    /// The floats in a query.
    pub fn query_dim(self) -> usize {
        self.query_dim
    }

    /// Where a position's key and then its value are in a page that is not quantised.
    pub fn places(self, slot: usize) -> impl Iterator<Item = usize> {
        let value = self.head_dim * PAGE_TOKENS + slot * self.padded;
        (slot..self.head_dim * PAGE_TOKENS).step_by(PAGE_TOKENS).chain(value..value + self.value_dim)
    }

    /// The floats in what [`Attention::save`] writes for one query: its largest score, its total, its sums.
    pub fn partial_len(self) -> usize {
        2 + self.value_dim
    }

    /// Puts a key and a value at a position of a page.
    pub fn store(self, page: &mut [f16], slot: usize, key: &[f32], value: &[f32]) {
        let (keys, values) = page.split_at_mut(self.len_of(self.head_dim));
        if self.quantized {
            Self::store_blocks(keys, key, |dimension, _| dimension * PAGE_TOKENS + slot);
            return Self::store_blocks(values, value, |dimension, count| slot * count + dimension);
        }
        let values = &mut values[slot * self.padded..][..self.value_dim];
        // The key passes through the value's place, where it can be rounded a vector at a time.
        for (key, keys) in key.chunks(values.len()).zip(keys.chunks_mut(values.len() * PAGE_TOKENS)) {
            values[..key.len()].convert_from_f32_slice(key);
            keys.chunks_exact_mut(PAGE_TOKENS)
                .zip(&*values)
                .for_each(|(positions, &element)| positions[slot] = element);
        }
        values.convert_from_f32_slice(value);
    }

    /// Copies a position's key and value from one page to another.
    pub fn copy(self, (from, from_slot): (&[f16], usize), (to, to_slot): (&mut [f16], usize)) {
        fn column<T: Copy>((from, from_slot): (&[T], usize), (to, to_slot): (&mut [T], usize)) {
            let lines = to.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(from.as_chunks::<PAGE_TOKENS>().0);
            lines.for_each(|(to, from)| to[to_slot] = from[from_slot]);
        }
        let ((keys, values), (to_keys, to_values)) =
            (from.split_at(self.len_of(self.head_dim)), to.split_at_mut(self.len_of(self.head_dim)));
        let mut row = |start: usize, len: usize| {
            to_values[start + to_slot * len..][..len].copy_from_slice(&values[start + from_slot * len..][..len]);
        };
        let codes = if self.quantized { self.head_dim * PAGE_TOKENS / 2 } else { 0 };
        column::<u8>(
            (bytemuck::cast_slice(&keys[..codes]), from_slot),
            (bytemuck::cast_slice_mut(&mut to_keys[..codes]), to_slot),
        );
        column((&keys[codes..], from_slot), (&mut to_keys[codes..], to_slot));
        if self.quantized {
            row(0, self.value_dim / 2);
            row(self.value_dim * PAGE_TOKENS / 2, self.value_dim / BLOCK);
        } else {
            row(0, self.padded);
        }
    }

    /// A position's value, in a page that is not quantised.
    pub fn value_mut(self, page: &mut [f16], slot: usize) -> &mut [f16] {
        &mut page[self.len_of(self.head_dim) + slot * self.padded..][..self.value_dim]
    }

    /// `place` says where the `i`-th of a position's `count` codes, or scales, goes among those of the page.
    fn store_blocks(half: &mut [f16], head: &[f32], place: impl Fn(usize, usize) -> usize) {
        let (codes, scales) = half.split_at_mut(head.len() * PAGE_TOKENS / 2);
        let (codes, mut block) = (bytemuck::cast_slice_mut::<_, u8>(codes), [0; Format::Q8_0.block_bytes()]);
        for (index, values) in head.chunks_exact(BLOCK).enumerate() {
            Format::Q8_0.encode(values, &mut block);
            scales[place(index, head.len() / BLOCK)] = f16::from_le_bytes([block[0], block[1]]);
            (index * BLOCK..).zip(&block[2..]).for_each(|(at, &code)| codes[place(at, head.len())] = code);
        }
    }
}

/// One thread's attention in progress: [`begin`](Self::begin), [`attend`](Self::attend), then the results.
#[derive(Debug)]
pub struct Attention {
    layout: HeadLayout,
    count: usize,
    queries: Vec<f32>,
    /// A page's scores for each query, and then their exponentials.
    scores: Vec<f32>,
    /// For each query, the weighted values so far, relative to its largest score.
    sums: Vec<f32>,
    largest: Vec<f32>,
    totals: Vec<f32>,
    /// For each row of the queries, the positions that it sees of a page.
    masks: Vec<u64>,
    /// The keys or the values of a quantised page.
    widened: Vec<f32>,
    /// A page's latents, laid out as keys.
    transposed: Vec<f32>,
}

impl Attention {
    /// With room for this many queries at once, of up to this width.
    pub fn new(queries: usize, head_dim: usize) -> Self {
        let layout = HeadLayout::new(head_dim, head_dim);
        let floats = |each: usize| vec![0.0; queries * each];
        let (scores, sums) = (floats(PAGE_TOKENS), floats(layout.padded));
        let (masks, widened) = (vec![0; queries], vec![0.0; layout.padded * PAGE_TOKENS]);
        let (queries, largest, totals) = (floats(head_dim), floats(1), floats(1));
        Attention {
            layout,
            count: 0,
            queries,
            scores,
            sums,
            largest,
            totals,
            masks,
            transposed: widened.clone(),
            widened,
        }
    }

    /// Starts afresh, and lends the place for `count` queries, to be filled with them already scaled.
    pub fn begin(&mut self, layout: HeadLayout, count: usize) -> &mut [f32] {
        (self.layout, self.count) = (layout, count);
        self.sums[..count * layout.padded].fill(0.0);
        self.largest[..count].fill(f32::MIN);
        self.totals[..count].fill(0.0);
        &mut self.queries[..count * layout.query_dim]
    }

    /// Gives a query's softmax one more score, whose value is zero. This comes before any page.
    pub fn sink(&mut self, query: usize, score: f32) {
        (self.largest[query], self.totals[query]) = (score, 1.0);
    }

    /// Attends over these pages of a sequence, whose memory `page` finds. Each `group` queries are a row, and
    /// `visible(row, page)` has a bit for each position that the row sees. All before the last seen must be stored.
    /// `bias(query, page, scores)` adds to a query's scores for a page, which are zeros.
    pub fn attend<'a>(
        &mut self,
        level: Level,
        group: usize,
        pages: Range<usize>,
        page: impl Fn(usize) -> &'a [f16],
        visible: impl Fn(usize, usize) -> u64,
        bias: impl Fn(usize, usize, &mut [f32]),
    ) {
        for index in pages.clone() {
            let masks = &mut self.masks[..self.count / group];
            masks.iter_mut().enumerate().for_each(|(row, mask)| *mask = visible(row, index));
            if let Some(last) = masks.iter().fold(0, |all, mask| all | mask).checked_ilog2() {
                let scores = &mut self.scores[..self.count * PAGE_TOKENS];
                scores.fill(0.0);
                scores.chunks_exact_mut(PAGE_TOKENS).enumerate().for_each(|(query, scores)| bias(query, index, scores));
                self.attend_page(level, last as usize + 1, group, page(index), page((index + 1).min(pages.end - 1)));
            }
        }
    }

    /// No row sees any but the first `seen` positions.
    fn attend_page(&mut self, level: Level, seen: usize, group: usize, page: &[f16], next: &[f16]) {
        let HeadLayout { head_dim, value_dim, padded, query_dim, quantized } = self.layout;
        let width = seen.next_multiple_of(WIDEST);
        let (keys, values) = page.split_at(self.layout.len_of(head_dim));
        let scores = &mut self.scores[..self.count * PAGE_TOKENS];
        let sums = &mut self.sums[..self.count * padded];
        let widened = &mut self.widened[..];

        let queries = Operand { elements: &self.queries[..], stride: query_dim, width: head_dim };
        if quantized && head_dim > 0 {
            with_simd!(level, |simd| widen_keys(simd, keys, widened));
            product::<F32, _>(level, queries, Operand { elements: widened, stride: PAGE_TOKENS, width }, None, scores);
        } else if head_dim > 0 {
            product::<F16, _>(
                level,
                queries,
                Operand { elements: keys, stride: PAGE_TOKENS, width },
                Some(values),
                scores,
            );
        }

        if quantized {
            with_simd!(level, |simd| widen_values(simd, values, &mut widened[..seen * value_dim]));
        }
        if query_dim > head_dim {
            let into = &mut self.transposed[..padded * PAGE_TOKENS];
            match quantized {
                true => with_simd!(level, |simd| transpose::<_, F32>(simd, bytemuck::cast_slice(widened), width, into)),
                false => with_simd!(level, |simd| transpose::<_, F16>(simd, bytemuck::cast_slice(values), width, into)),
            }
            let queries = Operand { elements: &self.queries[head_dim..], stride: query_dim, width: value_dim };
            product::<F32, _>(level, queries, Operand { elements: into, stride: PAGE_TOKENS, width }, None, scores);
        }

        with_simd!(level, |simd| for (query, scores) in scores.chunks_exact_mut(PAGE_TOKENS).enumerate() {
            let mut hidden = !self.masks[query / group] & u64::MAX >> (PAGE_TOKENS - width);
            while hidden != 0 {
                scores[hidden.trailing_zeros() as usize] = f32::NEG_INFINITY;
                hidden &= hidden - 1;
            }
            let sums = &mut sums[query * padded..][..padded];
            soften(simd, &mut scores[..width], &mut self.largest[query], &mut self.totals[query], sums);
        });

        let weights = Operand { elements: &scores[..], stride: PAGE_TOKENS, width: seen };
        if quantized {
            product::<F32, _>(level, weights, Operand { elements: widened, stride: padded, width: padded }, None, sums);
        } else {
            product::<F16, _>(
                level,
                weights,
                Operand { elements: values, stride: padded, width: padded },
                Some(next),
                sums,
            );
        }
    }

    fn sums(&self, query: usize) -> &[f32] {
        &self.sums[query * self.layout.padded..][..self.layout.value_dim]
    }

    /// Writes a query's result.
    pub fn finish(&self, query: usize, into: &mut [f32]) {
        let factor = 1.0 / self.totals[query];
        for (into, sum) in into.iter_mut().zip(self.sums(query)) {
            *into = sum * factor;
        }
    }

    /// Writes a query's state after some of its pages, for [`merge`].
    pub fn save(&self, query: usize, partial: &mut [f32]) {
        partial[..2].copy_from_slice(&[self.largest[query], self.totals[query]]);
        partial[2..].copy_from_slice(self.sums(query));
    }
}

/// Writes the result of a query whose pages were split up, from the saved states of the parts, one after another.
pub fn merge(partials: &[f32], into: &mut [f32]) {
    let partials = partials.chunks_exact(2 + into.len());
    let largest = partials.clone().map(|partial| partial[0]).fold(f32::MIN, f32::max);
    let total: f32 = partials.clone().map(|partial| (partial[0] - largest).exp() * partial[1]).sum();
    into.fill(0.0);
    for partial in partials {
        let factor = (partial[0] - largest).exp() / total;
        for (into, sum) in into.iter_mut().zip(&partial[2..]) {
            *into += sum * factor;
        }
    }
}

/// The codes of half a quantised page, and their scales.
#[inline(always)]
fn codes_and_scales(half: &[f16]) -> (&[i8], &[f16]) {
    let (codes, scales) = half.split_at(half.len() / (BLOCK + 2) * BLOCK);
    (bytemuck::cast_slice(codes), scales)
}

#[inline(always)]
fn widen_keys<S: Simd>(_: S, half: &[f16], into: &mut [f32]) {
    let ((codes, scales), mut factors) = (codes_and_scales(half), [0.0; PAGE_TOKENS]);
    let lines = into.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(codes.as_chunks::<PAGE_TOKENS>().0);
    for (dimension, (into, codes)) in lines.enumerate() {
        if dimension % BLOCK == 0 {
            scales[dimension / BLOCK * PAGE_TOKENS..][..PAGE_TOKENS].convert_to_f32_slice(&mut factors);
        }
        for position in 0..PAGE_TOKENS {
            into[position] = f32::from(codes[position]) * factors[position];
        }
    }
}

#[inline(always)]
fn widen_values<S: Simd>(_: S, half: &[f16], into: &mut [f32]) {
    let ((codes, scales), mut factors) = (codes_and_scales(half), [0.0; PAGE_TOKENS]);
    let blocks = into.as_chunks_mut::<BLOCK>().0.iter_mut().zip(codes.as_chunks::<BLOCK>().0);
    for (block, (into, codes)) in blocks.enumerate() {
        if block % PAGE_TOKENS == 0 {
            scales[block..][..PAGE_TOKENS].convert_to_f32_slice(&mut factors);
        }
        for dimension in 0..BLOCK {
            into[dimension] = f32::from(codes[dimension]) * factors[block % PAGE_TOKENS];
        }
    }
}

/// Widens the first so many of a page's values, from `[position][dimension]` into `[dimension][position]`.
#[inline(always)]
fn transpose<S: Simd, F: FloatFormat>(simd: S, values: &[u8], positions: usize, into: &mut [f32]) {
    let (stride, per_word) = (into.len() / PAGE_TOKENS * F::BYTES, 4 / F::BYTES);
    assert!(positions.is_multiple_of(S::LANES) && positions * stride <= values.len());
    for first in (0..positions).step_by(S::LANES) {
        for (index, lines) in into.chunks_exact_mut(4 * per_word * PAGE_TOKENS).enumerate() {
            // SAFETY: these 16 bytes lie within a value, and the last value was checked above.
            let words = unsafe { simd.read_across(values.as_ptr().add(first * stride + 16 * index), stride) };
            for (at, line) in lines.chunks_exact_mut(PAGE_TOKENS).enumerate() {
                simd.store(&mut line[first..], F::pick(simd, words[at / per_word], at % per_word));
            }
        }
    }
}

/// Turns scores into weights relative to the largest score so far, and rescales what came before if that has risen.
#[inline(always)]
fn soften<S: Simd>(simd: S, scores: &mut [f32], largest: &mut f32, total: &mut f32, sums: &mut [f32]) {
    let mut peak = simd.splat(*largest);
    for scores in scores.chunks_exact(S::LANES) {
        peak = simd.max(peak, simd.load(scores));
    }
    let peak = simd.max_lanes(peak);
    if peak > *largest {
        let factor = simd.exp(simd.splat(*largest - peak));
        for sums in sums.chunks_exact_mut(S::LANES) {
            simd.store(sums, simd.mul(simd.load(sums), factor));
        }
        (*largest, *total) = (peak, *total * simd.max_lanes(factor));
    }
    let mut added = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = simd.exp(simd.add(simd.load(scores), simd.splat(-peak)));
        simd.store(scores, weights);
        added = simd.add(added, weights);
    }
    *total += simd.sum_lanes(added);
}

/// Rows that start `stride` apart, of which the first `width` elements count.
#[derive(Clone, Copy)]
struct Operand<'a, T> {
    elements: &'a [T],
    stride: usize,
    width: usize,
}

/// `sums += left * right`, where the rows of `sums` are as far apart as those of `right`. Fetches `next` meanwhile.
fn product<F: FloatFormat, E: Pod>(
    level: Level,
    left: Operand<'_, f32>,
    right: Operand<'_, E>,
    next: Option<&[E]>,
    sums: &mut [f32],
) {
    // With nothing to fetch, what is being read will do, and saves the loops a test.
    let next = next.unwrap_or(right.elements);
    with_simd!(level, |simd| product_rows::<_, F, E>(simd, left, right, next, sums))
}

#[inline(always)]
fn product_rows<S: Simd, F: FloatFormat, E: Pod>(
    simd: S,
    left: Operand<'_, f32>,
    right: Operand<'_, E>,
    next: &[E],
    sums: &mut [f32],
) {
    let (count, vectors) = (sums.len() / right.stride, right.width / S::LANES);
    // The fewer the rows in a tile, the more vectors it needs to keep enough sums in flight.
    macro_rules! tiles {
        ($row:ident, $rows:ident, $($size:literal),*) => {
            for_tiles!(vector in vectors, V in [$($size),*], {
                product_tile::<S, F, E, $rows, V>(simd, left, right, next, sums, $row, vector * S::LANES)
            })
        };
    }
    for_tiles!(row in count, T in [6, 4, 2, 1], {
        if const { S::LANES == 16 || T <= 2 } { tiles!(row, T, 4, 2, 1) } else { tiles!(row, T, 2, 1) }
    });
}

#[inline(always)]
fn product_tile<S: Simd, F: FloatFormat, E: Pod, const T: usize, const V: usize>(
    simd: S,
    left: Operand<'_, f32>,
    right: Operand<'_, E>,
    next: &[E],
    sums: &mut [f32],
    row: usize,
    column: usize,
) {
    let mut rows = [left.elements; T];
    let mut totals = [[simd.splat(0.0); V]; T];
    for (index, totals) in totals.iter_mut().enumerate() {
        rows[index] = &left.elements[(row + index) * left.stride..][..left.width];
        let sums = &sums[(row + index) * right.stride + column..][..V * S::LANES];
        for (vector, total) in totals.iter_mut().enumerate() {
            *total = simd.load(&sums[vector * S::LANES..]);
        }
    }
    let (bytes, ahead) = (bytemuck::cast_slice(&right.elements[column..]), next.as_ptr().wrapping_add(column));
    accumulate::<S, F, T, V>(simd, rows, bytes, F::BYTES * right.stride, Some(ahead.cast()), &mut totals);
    for (index, totals) in totals.iter().enumerate() {
        let sums = &mut sums[(row + index) * right.stride + column..][..V * S::LANES];
        for (vector, &total) in totals.iter().enumerate() {
            simd.store(&mut sums[vector * S::LANES..], total);
        }
    }
}
