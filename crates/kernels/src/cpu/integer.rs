//! Products of block formats with 8-bit activations.
//!
//! Each lane is one row of the matrix, and four input bytes at a time go to all lanes. One input row meets the codes
//! as they are unpacked. For several, a panel of two vectors' rows by [`DEPTH`] columns is unpacked once: for each
//! group and each of the two vectors, its codes, its scale and its offset.
//!
//! Both ways give the same bits, because both sum the refinements of each [`DEPTH`] columns apart and add them last.

use std::marker::PhantomData;

use super::formats::{Block, BlockFormat, Groups, Shape};
use super::operands::{Job, Prefetcher, Quantized, Sums, Workspace};
use super::simd::{LINE, Simd, compiled_for, for_tiles};

/// The columns in a panel.
const DEPTH: usize = 512;

#[inline(always)]
pub(super) fn multiply<S: Simd, F: BlockFormat>(simd: S, job: Job<'_>) {
    // Plain Rust is vectorised only in short loops, so at that level even one row is faster through a panel.
    if const { S::LANES > 4 } && job.picks.len() == 1 {
        return multiply_format::<S, F>(simd, job);
    }
    multiply_shape::<S, F::Shape>(simd, job, pack::<S, F>)
}

/// Fills every other slot of a panel from a column on, out of a vector of rows that lie so many bytes apart.
type Pack<S> = fn(S, &[u8], usize, usize, &mut [f32]);

/// A function of its own, or all formats' loops would be inlined into one, whose registers are allocated worse.
#[inline(never)]
fn multiply_format<S: Simd, F: BlockFormat>(simd: S, job: Job<'_>) {
    compiled_for!(simd, multiply_one::<S, F>(simd, job))
}

/// Not generic over the format, so that it is compiled once for all those of a shape.
#[inline(never)]
fn multiply_shape<S: Simd, G: Shape>(simd: S, job: Job<'_>, pack: Pack<S>) {
    compiled_for!(simd, multiply_many::<S, G>(simd, job, pack))
}

/// The weights of one group of a panel, in two vectors of rows. The codes have been through [`Simd::arrange`].
struct Group<S: Simd> {
    codes: [[S::Words; 8]; 2],
    scales: [S::Floats; 2],
    offsets: [S::Floats; 2],
}

/// Adds a group's products with the `part`-th stretch of as many columns in each of `T` blocks of input.
#[inline(always)]
fn accumulate<S: Simd, G: Shape, const T: usize>(
    simd: S,
    group: &Group<S>,
    inputs: [&Quantized; T],
    part: usize,
    sums: &mut [[S::Floats; 2]; T],
) {
    let mut rows: [&[i32]; T] = [&[]; T];
    for (row, input) in rows.iter_mut().zip(inputs) {
        *row = stretch::<G>(input, part);
    }
    let totals = simd.arranged_dots(G::BITS, &group.codes, rows);
    for ((sums, totals), input) in sums.iter_mut().zip(&totals).zip(inputs) {
        for vector in 0..2 {
            let weights = [group.scales[vector], group.offsets[vector]];
            sums[vector] = add_scaled::<S, G>(simd, sums[vector], totals[vector], weights, input, part);
        }
    }
}

#[inline(always)]
fn stretch<G: Shape>(input: &Quantized, part: usize) -> &[i32] {
    &input.codes[part * G::GROUP / 4..][..G::GROUP / 4]
}

/// Adds to `sum` what the `dots` of a group's codes with those of a stretch of input stand for.
#[inline(always)]
fn add_scaled<S: Simd, G: Shape>(
    simd: S,
    sum: S::Floats,
    dots: S::Words,
    [scale, offset]: [S::Floats; 2],
    input: &Quantized,
    part: usize,
) -> S::Floats {
    let input_sum = simd.splat(if G::GROUP == Quantized::LEN { input.sum } else { input.half_sums[part] });
    let (dots, step) = (simd.to_floats(dots), simd.splat(input.scale));
    match G::BIASED {
        true => simd.mul_add(simd.mul_add(dots, step, simd.mul(offset, input_sum)), scale, sum),
        false => simd.mul_add(simd.mul(dots, step), scale, simd.mul_add(offset, input_sum, sum)),
    }
}

/// Multiplies a block's groups as they come, and meanwhile fetches as many bytes from `ahead`. Most blocks meet no
/// refinement, and run much faster with no branch between their groups: hence the constant.
struct Direct<'a, S: Simd, F, const REFINED: bool> {
    simd: S,
    input: &'a [Quantized],
    refinements: &'a [Quantized],
    /// Of the input, and of its refinements.
    sums: [&'a mut S::Floats; 2],
    ahead: *const u8,
    format: PhantomData<F>,
}

impl<S: Simd, F: BlockFormat, const REFINED: bool> Direct<'_, S, F, REFINED> {
    /// The block of input that a group meets, the stretch of that, and whether it has a refinement.
    #[inline(always)]
    fn place(&self, index: usize) -> (usize, usize, bool) {
        let parts = Quantized::LEN / F::Shape::GROUP;
        (index / parts, index % parts, REFINED && self.input[0].refined & (1 << (index / parts)) != 0)
    }

    #[inline(always)]
    fn dots(&self, codes: &[S::Words], input: &Quantized, part: usize) -> S::Words {
        let (mut all, input) = ([codes[0]; 8], stretch::<F::Shape>(input, part));
        all[..codes.len()].copy_from_slice(codes);
        match F::ALONG {
            true => self.simd.dots_along(F::Shape::BITS, &all, input),
            false => self.simd.dots(F::Shape::BITS, &[all], [input])[0][0],
        }
    }
}

impl<S: Simd, F: BlockFormat, const REFINED: bool> Groups<S> for Direct<'_, S, F, REFINED> {
    type Pending = [S::Words; 2];

    #[inline(always)]
    fn start(&mut self, index: usize, codes: &[S::Words]) -> [S::Words; 2] {
        let (block, part, is_refined) = self.place(index);
        let mut dots = [self.simd.settle(self.dots(codes, &self.input[block], part)); 2];
        if is_refined {
            std::hint::cold_path();
            dots[1] = self.dots(codes, &self.refinements[block], part);
        }
        dots
    }

    #[inline(always)]
    fn finish(&mut self, index: usize, dots: [S::Words; 2], scale: S::Floats, offset: S::Floats) {
        let share = (S::LANES * F::BYTES).div_ceil(F::LEN / F::Shape::GROUP);
        for line in 0..share.div_ceil(LINE) {
            self.simd.prefetch(self.ahead.wrapping_add(line * LINE));
        }
        self.ahead = self.ahead.wrapping_add(share);
        let ((block, part, is_refined), [sum, refined]) = (self.place(index), &mut self.sums);
        let added = add_scaled::<S, F::Shape>(self.simd, **sum, dots[0], [scale, offset], &self.input[block], part);
        **sum = self.simd.with_bits(self.simd.settle(self.simd.to_bits(added)));
        if is_refined {
            std::hint::cold_path();
            let input = &self.refinements[block];
            **refined = add_scaled::<S, F::Shape>(self.simd, **refined, dots[1], [scale, offset], input, part);
        }
    }
}

#[inline(always)]
fn multiply_one<S: Simd, F: BlockFormat>(simd: S, job: Job<'_>) {
    let Job { strip, next, inputs, picks, sums, workspace } = job;
    let (width, per_block) = (strip.columns / Quantized::LEN, F::LEN / Quantized::LEN);
    let (input, refinements) = inputs.blocks[picks[0] as usize * 2 * width..][..2 * width].split_at(width);
    let (zero, format) = (simd.splat(0.0), PhantomData);
    for first in (0..strip.rows).step_by(S::LANES) {
        let tile = strip.tile(first, S::LANES, &mut workspace.spare);
        let after = strip.after(first + S::LANES, next);
        let mut ahead = if after.is_empty() { tile.as_ptr() } else { after.as_ptr() };
        let (mut sum, mut refinement_sum) = (zero, zero);
        let inputs = input.chunks_exact(per_block).zip(refinements.chunks_exact(per_block));
        let blocks = Block::<S, F>::each(simd, tile, strip.row_bytes, 0..inputs.len());
        for (index, (block, (input, refinements))) in blocks.zip(inputs).enumerate() {
            if index % (DEPTH / F::LEN) == 0 {
                (sum, refinement_sum) = (simd.add(sum, refinement_sum), zero);
            }
            let sums = [&mut sum, &mut refinement_sum];
            if input[0].refined & ((1 << per_block) - 1) == 0 {
                F::unpack(simd, block, &mut Direct::<S, F, false> { simd, input, refinements, sums, ahead, format });
            } else {
                // Or what the two arms share would be moved before them, and wait there on the stack.
                let block = block.disguised();
                F::unpack(simd, block, &mut Direct::<S, F, true> { simd, input, refinements, sums, ahead, format });
            }
            ahead = ahead.wrapping_add(S::LANES * F::BYTES);
        }
        simd.store(&mut sums[0][first..], simd.add(sum, refinement_sum));
    }
}

/// The floats that one vector of rows of one group takes in a panel.
#[inline(always)]
fn slot_len<S: Simd, G: Shape>() -> usize {
    (G::GROUP / 4 + 2) * S::LANES
}

/// Writes a block's groups to every other slot of a panel.
struct Packer<'a, S, F> {
    simd: S,
    slots: &'a mut [f32],
    format: PhantomData<F>,
}

impl<S: Simd, F: BlockFormat> Groups<S> for Packer<'_, S, F> {
    type Pending = ();

    #[inline(always)]
    fn start(&mut self, index: usize, codes: &[S::Words]) {
        let (simd, len) = (self.simd, slot_len::<S, F::Shape>());
        let slot = &mut self.slots[2 * index * len..][..len];
        for (&four, slot) in codes.as_chunks().0.iter().zip(slot.chunks_exact_mut(4 * S::LANES)) {
            let [a, b, c, d] = if F::ALONG { simd.transpose(four) } else { four };
            for (index, &codes) in [simd.arrange([a, b]), simd.arrange([c, d])].as_flattened().iter().enumerate() {
                simd.store(&mut slot[index * S::LANES..], simd.with_bits(codes));
            }
        }
    }

    #[inline(always)]
    fn finish(&mut self, index: usize, (): (), scale: S::Floats, offset: S::Floats) {
        let end = &mut self.slots[(2 * index + 1) * slot_len::<S, F::Shape>() - 2 * S::LANES..];
        self.simd.store(end, scale);
        self.simd.store(&mut end[S::LANES..], offset);
    }
}

fn pack<S: Simd, F: BlockFormat>(simd: S, rows: &[u8], row_bytes: usize, column: usize, panel: &mut [f32]) {
    compiled_for!(simd, {
        let slot = slot_len::<S, F::Shape>();
        let len = F::LEN / F::Shape::GROUP * 2 * slot;
        let places = column / F::LEN..column / F::LEN + panel.len().div_ceil(len);
        for (slots, block) in panel.chunks_mut(len).zip(Block::each(simd, rows, row_bytes, places)) {
            F::unpack(simd, block, &mut Packer { simd, slots: &mut slots[..len - slot], format: PhantomData::<F> });
        }
    })
}

#[inline(always)]
fn multiply_many<S: Simd, G: Shape>(simd: S, job: Job<'_>, pack: Pack<S>) {
    let Job { strip, next, inputs, picks, sums, workspace: Workspace { panel, spare } } = job;
    let (width, slot) = (strip.columns / Quantized::LEN, slot_len::<S, G>());
    let panels = strip.rows.div_ceil(2 * S::LANES) * strip.columns.div_ceil(DEPTH);
    let mut prefetcher = Prefetcher::new(next, panels * picks.len().div_ceil(if S::LANES == 16 { 6 } else { 4 }));
    sums.fill([0.0; _]);
    for first in (0..strip.rows).step_by(2 * S::LANES) {
        let tile = strip.tile(first, 2 * S::LANES, spare);
        for column in (0..strip.columns).step_by(DEPTH) {
            let panel = &mut panel.0[..DEPTH.min(strip.columns - column) / G::GROUP * 2 * slot];
            for (vector, rows) in tile.chunks_exact(S::LANES * strip.row_bytes).enumerate() {
                pack(simd, rows, strip.row_bytes, column, &mut panel[vector * slot..]);
            }
            let blocks = &inputs.blocks[column / Quantized::LEN..];
            macro_rules! tiles {
                ($($size:literal),*) => {
                    for_tiles!(at in picks.len(), T in [$($size),*], {
                        prefetcher.step(simd);
                        multiply_tile::<S, G, T>(simd, panel, blocks, width, &picks[at..], &mut sums[at..], first)
                    })
                };
            }
            if const { S::LANES == 16 } {
                tiles!(6, 3, 1)
            } else {
                tiles!(4, 2, 1)
            }
            for (&pick, sums) in picks.iter().zip(&mut *sums) {
                refine::<S, G>(simd, panel, &blocks[pick as usize * 2 * width..], width, &mut sums[first..]);
            }
        }
    }
}

/// The `index`-th group of a panel.
#[inline(always)]
fn load_group<S: Simd, G: Shape>(simd: S, panel: &[f32], index: usize) -> Group<S> {
    let (words, len, zero) = (G::GROUP / 4, slot_len::<S, G>(), simd.splat(0.0));
    let mut group = Group { codes: [[simd.splat_word(0); 8]; 2], scales: [zero; 2], offsets: [zero; 2] };
    for vector in 0..2 {
        let slot = &panel[(2 * index + vector) * len..][..len];
        for word in 0..words {
            group.codes[vector][word] = simd.to_bits(simd.load(&slot[word * S::LANES..]));
        }
        group.scales[vector] = simd.load(&slot[words * S::LANES..]);
        group.offsets[vector] = simd.load(&slot[(words + 1) * S::LANES..]);
    }
    group
}

/// Adds a panel's products with the refinements of one row, which lie `width` places after its blocks.
#[inline(always)]
fn refine<S: Simd, G: Shape>(simd: S, panel: &[f32], row: &[Quantized], width: usize, sums: &mut [f32]) {
    let parts = Quantized::LEN / G::GROUP;
    let mut refined = row[0].refined & ((1 << (panel.len() / (parts * 2 * slot_len::<S, G>()))) - 1);
    if refined == 0 {
        return;
    }
    let mut totals = [[simd.splat(0.0); 2]];
    while refined != 0 {
        let block = refined.trailing_zeros() as usize;
        refined &= refined - 1;
        for part in 0..parts {
            let group = load_group::<S, G>(simd, panel, block * parts + part);
            accumulate::<S, G, 1>(simd, &group, [&row[width + block]], part, &mut totals);
        }
    }
    for (sums, total) in sums.chunks_exact_mut(S::LANES).zip(totals[0]) {
        simd.store(sums, simd.add(simd.load(sums), total));
    }
}

/// Adds a panel's products with the first `T` picked rows, of `width` blocks each, to their sums from `first` on.
#[inline(always)]
fn multiply_tile<S: Simd, G: Shape, const T: usize>(
    simd: S,
    panel: &[f32],
    blocks: &[Quantized],
    width: usize,
    picks: &[u32],
    sums: &mut [Sums],
    first: usize,
) {
    let (slot, parts) = (slot_len::<S, G>(), Quantized::LEN / G::GROUP);
    let depth = panel.len() / (parts * 2 * slot);
    let mut rows = [&blocks[..depth]; T];
    let mut totals = [[simd.splat(0.0); 2]; T];
    for token in 0..T {
        rows[token] = &blocks[picks[token] as usize * 2 * width..][..depth];
        totals[token] = [simd.load(&sums[token][first..]), simd.load(&sums[token][first + S::LANES..])];
    }
    for (index, slots) in (0..depth).zip(panel.chunks_exact(parts * 2 * slot)) {
        let mut inputs = [&rows[0][index]; T];
        for (input, row) in inputs.iter_mut().zip(rows) {
            *input = &row[index];
        }
        for part in 0..parts {
            accumulate::<S, G, T>(simd, &load_group::<S, G>(simd, slots, part), inputs, part, &mut totals);
        }
    }
    for (sums, totals) in sums.iter_mut().zip(totals) {
        simd.store(&mut sums[first..], totals[0]);
        simd.store(&mut sums[first + S::LANES..], totals[1]);
    }
}
