//! Writes row-wise ops as the terms and passes of `cu/rowwise.cuh`.

use std::collections::BTreeSet;

use super::activation::Bits;
use super::convolution::{self, ConvolutionShape, HistoryArgs, HistoryShape};
use super::function::{Function, Module, Start, WARPS, files};
use super::heads::HeadShape;
use super::strips::token_mask;
use crate::Activation;
use crate::gpu::header::shared;
use crate::gpu::{Address, GEMV_ROWS, Target};
use crate::layout::TOKEN_TYPE_SHIFT;

/// Up to so many elements are added up by the thread that needs their sum.
const SHORT_FOLD: usize = 32;

/// The most runs that attention can pool: one for each lane.
pub const MAX_POOLED: usize = 32;

/// The most rows of a matrix for the Sinkhorn-Knopp algorithm: a lane holds each element.
pub const MAX_BALANCED: usize = 5;

/// The most edges, weights and offsets that one kernel of row-wise ops takes.
const MAX_PLACES: usize = 64;

/// The most floats of shared memory with which a pass still keeps a convolution's result for later ones.
const KEPT_FLOATS: usize = 8 << 10;

shared! {
    /// For `rowwise`.
    RowwiseArgs {
        /// The step descriptor.
        step: Address,
        /// From one sequence's state to the next's.
        state_bytes: u64,
        /// The addresses and offsets that its terms name by their index.
        places: [u64; MAX_PLACES],
    }
}

static MODULE: Module = Module { needs: &[&convolution::MODULE], headers: &[HEADER], files: files!["rowwise.cuh"] };

/// A row of numbers, as a formula over edges and weights.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    index: usize,
    width: usize,
}

impl std::fmt::Display for Term {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "T{}", self.index)
    }
}

/// What is known of a term.
#[derive(Debug, Default)]
struct Formula {
    text: String,
    /// It, and all the terms that it is made from.
    needs: BTreeSet<usize>,
    /// Whether it has a pass, which must run before any element is asked for.
    is_pass: bool,
    /// Whether each element takes earlier rows.
    looks_back: bool,
    /// The place and the length of the weight that it is.
    weight: Option<(usize, usize)>,
    /// The two terms that it is, one after the other.
    halves: Option<[Term; 2]>,
}

/// The terms of one kernel. Addresses and offsets are arguments, so layers with the same ops get the same function.
#[derive(Debug, Default)]
pub struct Terms {
    formulas: Vec<Formula>,
    /// The passes that leave something in global memory.
    outputs: Vec<usize>,
    places: Vec<u64>,
    /// The floats of shared memory that passes take.
    floats: usize,
    /// Whether any term needs its row's position.
    is_placed: bool,
    state_bytes: u64,
}

impl Terms {
    fn term(&mut self, width: usize, inputs: &[Term], text: String) -> Term {
        let (index, inputs) = (self.formulas.len(), inputs.iter().map(|input| &self.formulas[input.index]));
        let needs = inputs.clone().flat_map(|input| &input.needs).copied().chain([index]).collect();
        let looks_back = inputs.clone().any(|input| input.looks_back);
        self.formulas.push(Formula { text, needs, looks_back, ..Formula::default() });
        Term { index, width }
    }

    fn pass(&mut self, width: usize, inputs: &[Term], text: String) -> Term {
        let term = self.term(width, inputs, text);
        (self.formulas[term.index].is_pass, self.formulas[term.index].looks_back) = (true, false);
        term
    }

    fn place(&mut self, value: u64) -> usize {
        self.places.push(value);
        self.places.len() - 1
    }

    /// The first of so many floats of shared memory.
    fn reserve(&mut self, floats: usize) -> usize {
        let first = self.floats;
        self.floats += floats.next_multiple_of(4);
        first
    }

    /// An edge of floats.
    pub fn edge(&mut self, address: Address, width: usize) -> Term {
        let place = self.place(address);
        self.term(width, &[], format!("Edge<{place}, {width}>"))
    }

    /// A vector of floats, which repeats without end.
    pub fn vector(&mut self, address: Address, len: usize) -> Term {
        let place = self.place(address);
        let term = self.term(len, &[], format!("Vector<{place}, {len}>"));
        self.formulas[term.index].weight = Some((place, len));
        term
    }

    /// A table's row for the row's token, which [may have a type](crate::layout::Row::token).
    pub fn token_row(&mut self, address: Address, width: usize, has_types: bool) -> Term {
        let place = self.place(address);
        self.term(width, &[], format!("TokenRow<{place}, {width}, 0, {}u>", token_mask(has_types)))
    }

    /// A table's row for the type of the row's token.
    pub fn type_row(&mut self, address: Address, width: usize) -> Term {
        let place = self.place(address);
        self.term(width, &[], format!("TokenRow<{place}, {width}, {TOKEN_TYPE_SHIFT}, ~0u>"))
    }

    /// A table's row for the row's position.
    pub fn position_row(&mut self, address: Address, width: usize) -> Term {
        self.is_placed = true;
        let place = self.place(address);
        self.term(width, &[], format!("PositionRow<{place}, {width}>"))
    }

    /// `a + b`.
    pub fn add(&mut self, a: Term, b: Term) -> Term {
        self.term(a.width, &[a, b], format!("Add<{a}, {b}>"))
    }

    /// `a * b`.
    pub fn mul(&mut self, a: Term, b: Term) -> Term {
        self.term(a.width, &[a, b], format!("Mul<{a}, {b}>"))
    }

    /// `a`, and then `b`.
    pub fn concat(&mut self, a: Term, b: Term) -> Term {
        let term = self.term(a.width + b.width, &[a, b], format!("Concat<{a}, {b}, {}>", a.width));
        self.formulas[term.index].halves = Some([a, b]);
        term
    }

    /// `a * factor`.
    pub fn scale(&mut self, a: Term, factor: f32) -> Term {
        self.term(a.width, &[a], format!("Mul<{a}, Constant<{}>>", Bits(factor)))
    }

    /// `a` times its row's [`log_scale`](crate::scalar::log_scale).
    pub fn log_scale(&mut self, a: Term, floor: f32, alpha: f32) -> Term {
        self.is_placed = true;
        self.term(a.width, &[a], format!("Mul<{a}, LogScale<{}, {}>>", Bits(floor), Bits(alpha)))
    }

    /// A function of each element.
    pub fn activate(&mut self, a: Term, activation: Activation) -> Term {
        self.term(a.width, &[a], format!("Activate<{a}, {activation}>"))
    }

    /// `len` elements from `first`, of each run.
    pub fn slice(&mut self, a: Term, run: usize, first: usize, len: usize) -> Term {
        let (place, align) = (self.place(first as u64), if first.is_multiple_of(4) { 4 } else { 1 });
        self.term(a.width / run * len, &[a], format!("Slice<{a}, {run}, {len}, {place}, {align}>"))
    }

    /// Each run, so many times.
    pub fn repeat(&mut self, a: Term, run: usize, times: usize) -> Term {
        self.term(a.width * times, &[a], format!("Repeat<{a}, {run}, {times}>"))
    }

    /// The sum of each `times` consecutive runs.
    pub fn fold(&mut self, a: Term, run: usize, times: usize) -> Term {
        match run == 1 && times > SHORT_FOLD {
            true => self.sums(a, times, "Total", None),
            false => self.term(a.width / times, &[a], format!("Fold<{a}, {run}, {times}>")),
        }
    }

    /// Weighted sums of the runs of `a`: one for each column of a matrix that has a row for each of those.
    pub fn mix(&mut self, a: Term, weights: Term, run: usize) -> Term {
        let (rows, columns) = (a.width / run, weights.width / (a.width / run));
        self.term(columns * run, &[a, weights], format!("Mix<{a}, {weights}, {run}, {rows}, {columns}>"))
    }

    /// [`sinkhorn`](crate::scalar::sinkhorn), of a matrix of up to [`MAX_BALANCED`] rows.
    pub fn sinkhorn(&mut self, a: Term, iterations: usize, epsilon: f32) -> Term {
        let (size, first) = (a.width.isqrt(), self.reserve(a.width));
        self.pass(a.width, &[a], format!("Sinkhorn<{a}, {size}, {iterations}, {}, {first}>", Bits(epsilon)))
    }

    /// RoPE, with a factor on the pairs that rotate.
    pub fn rotate(&mut self, a: Term, frequencies: Term, head: HeadShape, magnitude: f32) -> Term {
        self.is_placed = true;
        let (HeadShape { dim, turned, adjacent, offset, .. }, magnitude) = (head, Bits(magnitude));
        let text = format!("Rotate<{a}, {frequencies}, {dim}, {turned}, {adjacent}, {offset}, {magnitude}>");
        self.term(a.width, &[a, frequencies], text)
    }

    /// Each run over the root of its mean square, to which `epsilon` is added.
    pub fn normalize(&mut self, a: Term, run: usize, epsilon: f32) -> Term {
        self.scale_runs(a, run, &format!("InverseRms<{}>", Bits(epsilon)))
    }

    /// Each run less its mean.
    pub fn centre(&mut self, a: Term, run: usize) -> Term {
        let sums = self.sums(a, run, "Total", None);
        let offsets = self.scale(sums, -1.0 / run as f32);
        let spread = self.repeat(offsets, 1, run);
        self.add(a, spread)
    }

    /// Each run times its [`clip_factor`](crate::scalar::clip_factor).
    pub fn clip(&mut self, a: Term, run: usize, limit: f32) -> Term {
        self.scale_runs(a, run, &format!("ClipFactor<{}>", Bits(limit)))
    }

    fn scale_runs(&mut self, a: Term, run: usize, kind: &str) -> Term {
        let keeps = self.formulas[a.index].looks_back && self.floats + a.width <= KEPT_FLOATS;
        let kept = keeps.then(|| self.reserve(a.width));
        let factors = self.sums(a, run, kind, kept);
        let a = kept.map_or(a, |first| self.term(a.width, &[factors], format!("InShared<{first}>")));
        let spread = self.repeat(factors, 1, run);
        self.mul(a, spread)
    }

    fn sums(&mut self, a: Term, run: usize, kind: &str, kept: Option<usize>) -> Term {
        let runs = a.width / run;
        let partial = (runs <= WARPS / 2 && run > 512).then(|| self.reserve(runs * WARPS));
        let ([partial, kept], first) = ([partial, kept].map(|at| at.map_or(-1, |at| at as isize)), self.reserve(runs));
        self.pass(runs, &[a], format!("Sums<{a}, {runs}, {run}, {kind}, {first}, {partial}, {kept}>"))
    }

    /// [`attention_pool`](crate::scalar::attention_pool), of up to [`MAX_POOLED`] runs as long as the query.
    pub fn attention_pool(&mut self, a: Term, query: Address, run: usize) -> Term {
        let (query, runs) = (self.vector(query, run), a.width / run);
        let (first, partial) = (self.reserve(runs), self.reserve(runs * WARPS));
        self.pass(run, &[a, query], format!("AttentionPool<{a}, {query}, {runs}, {run}, {first}, {partial}>"))
    }

    /// The type that gives an edge's earlier rows. If it `stores` the row in the ring, that is one more output.
    fn past(&mut self, shape: HistoryShape, history: HistoryArgs, [has_runs, stores]: [bool; 2]) -> String {
        (self.is_placed, self.state_bytes) = (true, history.state_bytes);
        let [input, _] = [history.input, history.ring].map(|address| self.place(address));
        let past = format!("Past<{input}, {}, {}, {has_runs}>", shape.channels, shape.slots());
        if stores {
            let store = self.pass(0, &[], past.clone());
            self.outputs.push(store.index);
        }
        past
    }

    /// The pooling of some groups of an edge of values, by one of gates. `mode` is whether the step has runs, and
    /// whether its rows are stored in the rings.
    pub fn compress(
        &mut self,
        (shape, edges): (HistoryShape, [HistoryArgs; 2]),
        bias: Address,
        group: usize,
        mode: [bool; 2],
    ) -> Term {
        let ([values, gates], spans) = (edges.map(|edge| self.past(shape, edge, mode)), (shape.reach + 1) / group);
        // Few rows need it, so it is not prefetched.
        let (bias, len, width) = (self.place(bias), group * shape.channels, shape.channels / spans);
        let term = self.term(
            width,
            &[],
            format!("Compress<{values}, {gates}, Vector<{bias}, {len}>, {group}, {spans}, {width}>"),
        );
        self.formulas[term.index].looks_back = true;
        term
    }

    /// The convolution of an edge, without its bias. `mode` is as for [`compress`](Self::compress).
    pub fn convolve(
        &mut self,
        (shape, history): (ConvolutionShape, HistoryArgs),
        taps: Address,
        dynamic: Option<Term>,
        mode: [bool; 2],
    ) -> Term {
        let (ConvolutionShape { channels, taps: count, dilation, .. }, past) =
            (shape, self.past(shape.history(), history, mode));
        let inputs = Vec::from_iter([self.vector(taps, channels * count)].into_iter().chain(dynamic));
        let (place, group) = (self.places.len() - 1, dynamic.map_or(channels, |it| channels * count / it.width));
        let dynamic = dynamic.map_or("Constant<0>".into(), |dynamic| dynamic.to_string());
        let term =
            self.term(channels, &inputs, format!("Convolve<{past}, {place}, {count}, {dilation}, {dynamic}, {group}>"));
        self.formulas[term.index].looks_back = true;
        term
    }

    /// Has the kernel write a term to an edge.
    pub fn write(&mut self, a: Term, address: Address) {
        let (place, mut first) = (self.place(address), 0);
        for part in self.formulas[a.index].halves.map_or(vec![a], Vec::from) {
            let write = self.pass(0, &[part], format!("Write<{part}, {place}, {}, {first}, {}>", a.width, part.width));
            self.outputs.push(write.index);
            first += part.width;
        }
    }

    /// The lists of passes that make some outputs: those before the stage's turn, and the rest.
    fn part(&self, outputs: impl Iterator<Item = usize>, prefetches: bool) -> [String; 2] {
        let needed = BTreeSet::from_iter(outputs.flat_map(|output| &self.formulas[output].needs).copied());
        let passes = needed.iter().filter(|&&index| self.formulas[index].is_pass).map(|index| format!("T{index}"));
        let weights = needed.iter().filter_map(|&index| self.formulas[index].weight).filter(|_| prefetches);
        let early = weights.map(|(place, len)| format!("Prefetch<{place}, {len}>"));
        [Vec::from_iter(early), passes.collect()].map(|passes| format!("Passes<{}>", passes.join(", ")))
    }

    /// The kernel for up to `rows` rows, and its arguments. `None` if they are too many.
    pub fn finish(self, step: Address, rows: usize, target: Target) -> Option<((Function, [usize; 2]), RowwiseArgs)> {
        let mut args = RowwiseArgs { step, state_bytes: self.state_bytes, places: [0; MAX_PLACES] };
        args.places.get_mut(..self.places.len())?.copy_from_slice(&self.places);
        let mut function = MODULE.function::<RowwiseArgs>("rowwise", WARPS).shared(4 * self.floats.max(1));
        for (index, formula) in self.formulas.iter().enumerate() {
            function = function.alias(&format!("T{index}"), &formula.text);
        }
        // A few rows leave most of the GPU idle, so outputs are made side by side, even where they share work.
        let is_short = rows <= GEMV_ROWS;
        let count = if is_short { self.outputs.len().min(target.processors) } else { 1 };
        let part = |first| self.part(self.outputs.iter().copied().skip(first).step_by(count), is_short);
        let (early, all): (Vec<_>, Vec<_>) = (0..count).map(|first| part(first).into()).unzip();
        let function = (function.int("PARTS", count).flag("PLACED", self.is_placed).start(Start::Early))
            .blocks_per_processor(if is_short { 1 } else { 2 })
            .alias("Early", format!("Parts<{}>", early.join(", ")))
            .alias("All", format!("Parts<{}>", all.join(", ")));
        Some(((function, [rows * count, 1]), args))
    }
}
