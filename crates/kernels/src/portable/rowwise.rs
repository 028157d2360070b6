//! One kernel for any row-wise ops (see `wgsl/rowwise.wgsl`).

use std::fmt;

use dwell_formats::Format;

use super::cache::Cache;
use super::wgsl::{BASE, ROWWISE};
use super::{Constant, Kernel, Span, activate};
use crate::Activation;

/// The numbers of a row that one block writes, in a step of few rows.
const BLOCK_NUMBERS: usize = 512;

/// A row of numbers. It displays as the function that gives one.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    id: usize,
    /// How many there are.
    pub width: usize,
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "t{}", self.id)
    }
}

/// A rotary embedding, as `scalar::rope` does it to the start of each head.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// One for each pair.
    pub frequencies: Term,
    /// The width of a head.
    pub dim: usize,
    /// Whether neighbours are pairs.
    pub adjacent: bool,
    /// Added to the position.
    pub offset: i32,
    /// The factor on the pairs.
    pub magnitude: f32,
}

/// A kernel, as far as it has been made. Methods with no documentation are the ops of their names.
#[derive(Debug)]
pub struct Terms {
    kernel: Kernel,
    count: usize,
    inputs: Vec<Span>,
    passes: String,
    writes: String,
    widest: usize,
    shared_floats: usize,
}

#[expect(missing_docs, reason = "the circuit's ops document them")]
impl Terms {
    pub fn new(mut kernel: Kernel) -> Self {
        kernel.include(BASE, "activations").include(ROWWISE, "");
        Self {
            kernel,
            count: 0,
            inputs: Vec::new(),
            passes: String::new(),
            writes: String::new(),
            widest: 0,
            shared_floats: 0,
        }
    }

    fn next(&mut self, width: usize) -> Term {
        self.count += 1;
        Term { id: self.count, width }
    }

    /// The term whose number `i` is this expression.
    fn define(&mut self, width: usize, expression: String) -> Term {
        let term = self.next(width);
        self.kernel.line(format!("fn {term}(i: u32) -> f32 {{ return {expression}; }}"));
        term
    }

    fn section(&mut self, term: Term, name: &str, replacements: &[(&str, String)]) -> Term {
        let id = term.id.to_string();
        let all = replacements.iter().map(|(old, new)| (*old, new.as_str())).chain([("#", id.as_str())]);
        self.kernel.instance(ROWWISE, name, &Vec::from_iter(all));
        term
    }

    fn with_pass(&mut self, width: usize, name: &str, replacements: &[(&str, String)]) -> Term {
        let term = self.next(width);
        self.passes += &format!("pass{}(); ", term.id);
        self.shared_floats += width.next_multiple_of(4);
        self.section(term, name, replacements)
    }

    /// The name of a binding, which all that read the same memory share.
    fn input(&mut self, span: Span) -> String {
        let known = self.inputs.iter().position(|other| *other == span);
        let name = format!("input{}", known.unwrap_or(self.inputs.len()));
        if known.is_none() {
            self.inputs.push(span);
            self.kernel.read(&name, "f32", span);
        }
        name
    }

    fn bound(&mut self, span: Span, width: usize, index: String) -> Term {
        let name = self.input(span);
        self.define(width, format!("{name}[{index}]"))
    }

    /// The row of an edge.
    pub fn edge(&mut self, span: Span, width: usize) -> Term {
        self.bound(span, width, format!("row * {width}u + i"))
    }

    /// A weight, which repeats for as long as it is read.
    pub fn vector(&mut self, span: Span) -> Term {
        self.bound(span, span.bytes / 4, format!("i % {}u", span.bytes / 4))
    }

    /// A table's row for the token.
    pub fn token_row(&mut self, span: Span, width: usize) -> Term {
        self.bound(span, width, format!("token_id(row) * {width}u + i"))
    }

    /// A table's row for the token's type.
    pub fn type_row(&mut self, span: Span, width: usize) -> Term {
        self.bound(span, width, format!("(descriptor.slots[row].token >> TOKEN_TYPE_SHIFT) * {width}u + i"))
    }

    /// A table's row for the position, if position 0 has row `first`.
    pub fn position_row(&mut self, span: Span, width: usize, first: usize) -> Term {
        self.bound(span, width, format!("(position + {first}u) * {width}u + i"))
    }

    /// The entry so many positions back, or zeros.
    pub fn load(&mut self, cache: Cache, back: usize) -> Term {
        let term = self.next(cache.width);
        cache.add_to(&mut self.kernel, term.id, false);
        self.section(term, "load", &[("$BACK", back.literal())])
    }

    /// The row of an edge, and then the rows before it, the latest first. If it `stores`, the row joins the ring, which
    /// needs a spare slot for each row of the run.
    pub fn history(&mut self, edge: Span, ring: Cache, stores: bool) -> Term {
        let term = self.next(ring.width);
        ring.add_to(&mut self.kernel, term.id, stores);
        let edge = self.input(edge);
        self.section(term, "history", &[("$edge", edge)]);
        if stores {
            self.store_in(term, term, ring.format);
        }
        term
    }

    pub fn add(&mut self, a: Term, b: Term) -> Term {
        self.define(a.width, format!("{a}(i) + {b}(i)"))
    }

    pub fn mul(&mut self, a: Term, b: Term) -> Term {
        self.define(a.width, format!("{a}(i) * {b}(i)"))
    }

    pub fn scale(&mut self, a: Term, factor: f32) -> Term {
        self.define(a.width, format!("{a}(i) * {}", factor.literal()))
    }

    pub fn activate(&mut self, a: Term, function: Activation) -> Term {
        self.define(a.width, activate(function, &format!("{a}(i)")))
    }

    pub fn softplus(&mut self, a: Term) -> Term {
        self.define(a.width, format!("softplus({a}(i))"))
    }

    pub fn exp(&mut self, a: Term) -> Term {
        self.define(a.width, format!("exp({a}(i))"))
    }

    pub fn concat(&mut self, a: Term, b: Term) -> Term {
        let (term, first) = (self.next(a.width + b.width), a.width);
        let body = format!("if i < {first}u {{ return {a}(i); }} return {b}(i - {first}u);");
        self.kernel.line(format!("fn {term}(i: u32) -> f32 {{ {body} }}"));
        term
    }

    pub fn slice(&mut self, a: Term, run: usize, first: usize, len: usize) -> Term {
        self.define(a.width / run * len, format!("{a}(i / {len}u * {run}u + {first}u + i % {len}u)"))
    }

    pub fn repeat(&mut self, a: Term, run: usize, times: usize) -> Term {
        self.define(a.width * times, format!("{a}(i / {}u * {run}u + i % {run}u)", run * times))
    }

    fn sum(&mut self, width: usize, count: usize, value: String) -> Term {
        let term = self.next(width);
        self.section(term, "sum", &[("$COUNT", count.literal()), ("$value", value)])
    }

    pub fn fold(&mut self, a: Term, run: usize, times: usize) -> Term {
        self.sum(a.width / times, times, format!("{a}((i / {run}u * {times}u + k) * {run}u + i % {run}u)"))
    }

    pub fn mix(&mut self, a: Term, matrix: Term, run: usize) -> Term {
        let (count, columns) = (a.width / run, matrix.width / (a.width / run));
        self.sum(columns * run, count, format!("{a}(k * {run}u + i % {run}u) * {matrix}(k * {columns}u + i / {run}u)"))
    }

    pub fn log_scale(&mut self, a: Term, floor: f32, alpha: f32) -> Term {
        let (floor, alpha) = (floor.literal(), alpha.literal());
        self.define(a.width, format!("{a}(i) * (1.0 + {alpha} * log(max(f32(position + 1u) / {floor}, 1.0)))"))
    }

    fn reduce(&mut self, a: Term, run: usize, fold: &str) -> Term {
        let runs = a.width / run;
        self.widest = self.widest.max(a.width);
        let sizes = [("$RUNS", runs), ("$RUN", run), ("$SPREAD", runs.next_power_of_two())];
        let texts = [("$a", a.to_string()), ("$fold", fold.into())];
        self.with_pass(runs, "reduce", &[&sizes.map(|(name, size)| (name, size.literal()))[..], &texts].concat())
    }

    fn squares(&mut self, a: Term, run: usize) -> Term {
        let squared = self.define(a.width, format!("squared_relu(abs({a}(i)))"));
        self.reduce(squared, run, "x + y")
    }

    /// A norm, without its gains.
    pub fn normalize(&mut self, a: Term, run: usize, epsilon: f32) -> Term {
        let (squares, epsilon) = (self.squares(a, run), epsilon.literal());
        self.define(a.width, format!("{a}(i) * inverseSqrt({squares}(i / {run}u) / {run}.0 + {epsilon})"))
    }

    /// Each run less its mean.
    pub fn centre(&mut self, a: Term, run: usize) -> Term {
        let sums = self.reduce(a, run, "x + y");
        self.define(a.width, format!("{a}(i) - {sums}(i / {run}u) / {run}.0"))
    }

    pub fn clip(&mut self, a: Term, run: usize, limit: f32) -> Term {
        let (squares, limit) = (self.squares(a, run), limit.literal());
        self.define(a.width, format!("{a}(i) * min({limit} / (sqrt({squares}(i / {run}u)) + 1e-6), 1.0)"))
    }

    fn softmax(&mut self, width: usize, count: usize, [first, score, value]: [String; 3]) -> Term {
        let term = self.next(width);
        self.section(
            term,
            "softmax",
            &[("$COUNT", count.literal()), ("$first", first), ("$score", score), ("$value", value)],
        )
    }

    pub fn attention_pool(&mut self, a: Term, query: Term) -> Term {
        let (run, products) = (query.width, self.mul(a, query));
        let scores = self.reduce(products, run, "x + y");
        let score = format!("{scores}(k) * inverseSqrt({run}.0)");
        self.softmax(run, scores.width, ["0u".into(), score, format!("{a}(k * {run}u + i)")])
    }

    pub fn sinkhorn(&mut self, a: Term, iterations: usize, epsilon: f32) -> Term {
        let sizes = [("$SIZE", a.width.isqrt().literal()), ("$ITERATIONS", iterations.literal())];
        self.with_pass(
            a.width,
            "sinkhorn",
            &[&sizes[..], &[("$a", a.to_string()), ("$EPSILON", epsilon.literal())]].concat(),
        )
    }

    pub fn rotate(&mut self, a: Term, Rotation { frequencies, dim, adjacent, offset, magnitude }: Rotation) -> Term {
        let (term, pairs) = (self.next(a.width), frequencies.width);
        let replacements = [
            ("$a", a.to_string()),
            ("$b", frequencies.to_string()),
            ("$DIM", dim.literal()),
            ("$PAIRS", pairs.literal()),
            ("$APART", if adjacent { 1 } else { pairs }.literal()),
            ("$OFFSET", format!("({offset})")),
            ("$MAGNITUDE", magnitude.literal()),
        ];
        self.section(term, "rope", &replacements)
    }

    /// Of a [history](Self::history).
    pub fn convolve(&mut self, past: Term, taps: Term, dynamic: Option<Term>, dilation: usize) -> Term {
        let (channels, count) = (past.width, taps.width / past.width);
        let own = dynamic.map(|own| format!(" + {own}(i / {}u * {count}u + k)", channels / (own.width / count)));
        let tap = format!("{taps}((i + 1u) * {count}u - 1u - k){}", own.unwrap_or_default());
        self.sum(channels, count, format!("({tap}) * {past}(k * {}u + i)", dilation * channels))
    }

    /// The mean of the last rows of a [history](Self::history).
    pub fn mean(&mut self, past: Term, rows: usize) -> Term {
        self.sum(past.width, rows, format!("{past}(k * {}u + i) / {rows}.0", past.width))
    }

    /// Of the [histories](Self::history) of values and gates.
    pub fn compress(&mut self, [values, gates]: [Term; 2], biases: Term, group: usize, spans: usize) -> Term {
        let (width, rows) = (values.width, group * spans);
        let column = format!("k / {group}u * {}u + i", width / spans);
        let at = format!("({}u - k) * {width}u + {column}", rows - 1);
        let first = format!("select({rows}u, {rows}u - min(position + 1u, {rows}u), (position + 1u) % {group}u == 0u)");
        let score = format!("{gates}({at}) + {biases}(k % {group}u * {width}u + {column})");
        self.softmax(width / spans, rows, [first, score, format!("{values}({at})")])
    }

    /// Makes a term the row of an edge.
    pub fn write(&mut self, a: Term, span: Span) {
        let term = self.next(a.width);
        self.kernel.write(&format!("output{}", term.id), "f32", span);
        self.section(term, "write", &[("$a", a.to_string()), ("$WIDTH", a.width.literal())]);
        self.add_write(term);
    }

    /// Makes a term the entry of the row's position.
    pub fn store(&mut self, a: Term, cache: Cache) {
        let owner = self.next(a.width);
        cache.add_to(&mut self.kernel, owner.id, true);
        self.store_in(a, owner, cache.format);
    }

    /// The cache has the number of `owner`.
    fn store_in(&mut self, a: Term, owner: Term, format: Format) {
        let peaks = if format == Format::Q8_0 { self.reduce(a, 32, "max(x, abs(y))") } else { a };
        let replacements = [("$a", a.to_string()), ("$b", peaks.to_string())];
        if format != Format::F32 {
            self.section(owner, "four", &replacements);
        }
        self.section(owner, &format!("store {format}"), &replacements);
        self.add_write(owner);
    }

    fn add_write(&mut self, term: Term) {
        self.writes += &format!("write{}(); ", term.id);
        self.widest = self.widest.max(term.width);
    }

    /// The bytes of workgroup memory that its passes leave their results in.
    pub fn shared_bytes(&self) -> usize {
        4 * self.shared_floats
    }

    /// The kernel for so many rows, or for the rows of so many outputs if they are `selected`.
    pub fn finish(mut self, rows: usize, selected: bool) -> Kernel {
        let parts = self.widest.div_ceil(BLOCK_NUMBERS).min((128 / rows.max(1)).clamp(1, 16));
        self.kernel.line(format!("fn passes() {{ {} }}\nfn writes() {{ {} }}", self.passes, self.writes));
        self.kernel.constant("SELECTED", selected).shape([rows, parts, 1], if self.widest > 1024 { 256 } else { 64 });
        self.kernel
    }
}
