//! Checks a tuned executor against the scalar reference, stage by stage.
//!
//! The reference starts each stage from the tuned executor's own inputs. So errors do not add up along the model, a
//! near-tie between experts cannot send the two different ways, and the first edge that differs is the faulty one.

use std::fmt;

use dwell_circuit::internal::{Op, RowOp, StageKind};
use dwell_circuit::{EdgeIdx, Node, Stage};
use dwell_formats::Format;
use dwell_kernels::layout::PAGE_TOKENS;

use crate::reference::{Interpreter, height};
use crate::{Error, Executor, Program, Result, RowTolerance, Step};

/// What [`diff`] does with a step.
#[derive(Clone, Copy, Debug)]
pub enum Pass<'a> {
    /// Runs it and compares every edge that a stage writes.
    Check(Step<'a>),
    /// Runs it as far as it changes any state, and only notes that: a cheap way to reach a deep context.
    Record(Step<'a>),
}

impl<'a> From<Step<'a>> for Pass<'a> {
    fn from(step: Step<'a>) -> Self {
        Self::Check(step)
    }
}

/// How far one edge is from the reference, in one step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EdgeDiff {
    /// The index of the step.
    pub step: usize,
    /// The label of the stage that writes the edge.
    pub stage: String,
    /// The edge's id.
    pub edge: String,
    /// The L2 norm of the difference over that of the reference, which counts as at least 1 for an edge of one number a
    /// row. Numbers of experts or groups give 0 if equal, and else infinity.
    pub error: f64,
    /// The row that is furthest off.
    pub row: usize,
    /// The same error, of that row alone. A row counts as having a norm of at least a quarter of its edge's typical
    /// row's. One of fewer than 16 numbers counts as having all of that, and at least 1.
    pub row_error: f64,
    /// Whether the stage has quantised weights.
    pub is_quantized: bool,
}

/// How far the kernels are from the scalar reference, edge by edge. It displays as a table that ends in a verdict.
#[derive(Clone, Debug, PartialEq)]
pub struct DiffReport {
    edges: Vec<EdgeDiff>,
    tolerance: f64,
    /// For each step.
    row_tolerances: Vec<RowTolerance>,
    judges_rows: bool,
}

impl DiffReport {
    /// The default tolerance, which leaves room for activations rounded to 8 bits.
    pub const TOLERANCE: f64 = 0.02;

    /// Every edge compared, in the order written.
    pub fn edges(&self) -> &[EdgeDiff] {
        &self.edges
    }

    /// The largest error that passes.
    pub fn tolerance(&self) -> f64 {
        self.tolerance
    }

    /// Judges by another tolerance.
    #[must_use]
    pub fn with_tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// Also judges each row, by limits for the executor and the kind of weight. They are a few times what the tests'
    /// random models give, and real weights may exceed them.
    #[must_use]
    pub fn by_rows(self) -> Self {
        Self { judges_rows: true, ..self }
    }

    /// The first edge whose error exceeds the tolerance or is not finite.
    pub fn first_failure(&self) -> Option<&EdgeDiff> {
        self.edges.iter().find(|edge| self.fails(edge))
    }

    /// The edge with the largest error.
    pub fn worst(&self) -> Option<&EdgeDiff> {
        self.edges.iter().max_by(|a, b| a.error.abs().total_cmp(&b.error.abs()))
    }

    fn fails(&self, edge: &EdgeDiff) -> bool {
        let RowTolerance { float, quantized } = self.row_tolerances[edge.step];
        let limit = if edge.is_quantized { quantized } else { float };
        !edge.error.is_finite() || edge.error > self.tolerance || self.judges_rows && edge.row_error > limit
    }
}

impl fmt::Display for EdgeDiff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} (stage {}, step {}), with a relative error of {:.2e}, and of {:.2e} in row {}",
            self.edge, self.stage, self.step, self.error, self.row_error, self.row
        )
    }
}

impl fmt::Display for DiffReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.edges.iter().map(|edge| edge.edge.len().max(edge.stage.len())).max().unwrap_or(0);
        writeln!(f, "step  {:width$}  {:width$}  relative error  worst row", "stage", "edge")?;
        for diff @ EdgeDiff { step, stage, edge, error, row_error, .. } in &self.edges {
            let mark = if self.fails(diff) { "  differs" } else { "" };
            writeln!(f, "{step:4}  {stage:width$}  {edge:width$}  {error:<14.2e}  {row_error:.2e}{mark}")?;
        }
        match (self.first_failure(), self.worst()) {
            (Some(edge), _) if edge.error <= self.tolerance => {
                writeln!(f, "\nthe first edge with a row that differs is {edge}")
            }
            (Some(edge), _) => writeln!(f, "\nthe first edge that differs by more than {} is {edge}", self.tolerance),
            (None, Some(edge)) => writeln!(f, "\nall edges agree within {}; the worst is {edge}", self.tolerance),
            (None, None) => writeln!(f, "\nno edge was compared"),
        }
    }
}

/// Runs steps (or [`Pass`]es) on `executor`, which must be running `program` and have its pages mapped.
///
/// The steps must hold all that their sequences attend to: each sequence starts at position 0, and has no gaps.
pub fn diff<'a>(
    program: &Program,
    executor: &mut dyn Executor,
    steps: impl IntoIterator<Item = impl Into<Pass<'a>>>,
) -> Result<DiffReport> {
    let sequences = executor.capacity().sequences;
    let reference = Interpreter::new(program, vec![Vec::new(); sequences]);
    let mut differ = Differ { program, executor, reference, lengths: vec![0; sequences], pages: 0 };
    let (mut edges, mut row_tolerances) = (Vec::new(), Vec::new());
    for (index, pass) in steps.into_iter().enumerate() {
        let pass @ (Pass::Check(step) | Pass::Record(step)) = pass.into();
        row_tolerances.push(differ.executor.row_tolerance(step.rows.len()));
        match pass {
            Pass::Check(step) => differ.check(index, step, &mut edges)?,
            Pass::Record(step) => differ.record(step)?,
        }
    }
    Ok(DiffReport { edges, tolerance: DiffReport::TOLERANCE, row_tolerances, judges_rows: false })
}

struct Differ<'a> {
    program: &'a Program,
    executor: &'a mut dyn Executor,
    reference: Interpreter,
    /// The positions seen of each sequence.
    lengths: Vec<usize>,
    /// The reference's pages in use. It numbers its own, so that a fault in the executor's paging shows.
    pages: usize,
}

impl Differ<'_> {
    fn admit(&mut self, step: Step<'_>) -> Result<()> {
        self.executor.capacity().check_step(step, self.program)?;
        for row in step.rows {
            let (sequence, position) = (row.sequence as usize, row.position as usize);
            if position > self.lengths[sequence] {
                return Err(Error::InvalidStep("it attends to positions that the comparison has not seen"));
            }
            self.lengths[sequence] = position + 1;
            if position == self.reference.states.page_tables[sequence].len() * PAGE_TOKENS {
                self.reference.states.page_tables[sequence].push(self.pages as u32);
                self.pages += 1;
            }
        }
        self.reference.states.reserve(self.pages, self.lengths.iter().copied().max().unwrap_or(0))
    }

    fn check(&mut self, index: usize, step: Step<'_>, found: &mut Vec<EdgeDiff>) -> Result<()> {
        self.admit(step)?;
        let program = self.program;
        for at in program.stages_of(step.kind, !step.outputs.is_empty()) {
            let stage = &program.stages[at];
            self.take_inputs(stage, step)?;
            self.executor.run_stages(step, at..at + 1)?;
            stage.nodes.iter().for_each(|&node| self.reference.run(program, program.circuit.node(node), step));
            let mut weights = stage.nodes.iter().flat_map(|&node| program.circuit.node(node).weights());
            let is_quantized = weights.any(|weight| program.weight(weight).format.has_integer_codes());
            for written in stage.writes().into_iter().filter(|&edge| height(program, edge, step) > 0) {
                let (actual, expected) = (self.read(written, step)?, &self.reference.values[written.0]);
                let edge = program.circuit.edge(written);
                let (error, (row, row_error)) = match edge.format {
                    Format::I32 if actual != *expected => (f64::INFINITY, (0, f64::INFINITY)),
                    _ => errors(&actual, expected, edge.dim_value as usize),
                };
                let (stage, edge) = (stage.label.clone(), edge.id.clone());
                found.push(EdgeDiff { step: index, stage, edge, error, row, row_error, is_quantized });
            }
            self.reference.values.fill(Vec::new());
        }
        Ok(())
    }

    fn record(&mut self, step: Step<'_>) -> Result<()> {
        self.admit(step)?;
        let (program, stages) = (self.program, self.program.stages_of(step.kind, !step.outputs.is_empty()));
        let mut done = stages.start;
        for (at, stage) in stages.clone().zip(&program.stages[stages]) {
            let nodes = stage.nodes.iter().map(|&node| program.circuit.node(node));
            if stage.states().is_empty() {
                continue;
            }
            self.executor.run_stages(step, done..at)?;
            done = at;
            // The queries are the widest edge, and leave nothing behind.
            let query = match &stage.kind {
                StageKind::Attend(attend)
                    if attend.stored.is_none_or(|kv| ![kv.key, kv.value].contains(&attend.query)) =>
                {
                    Some(attend.query)
                }
                _ => None,
            };
            for edge in stage.reads().into_iter().filter(|&edge| Some(edge) != query) {
                self.reference.values[edge.0] = self.read(edge, step)?;
            }
            // Nor do the row-wise ops at the stage's end, unless they look back.
            let may_have_state = |node: &Node| RowOp::of(node.op).is_none_or(|op| !op.histories().is_empty());
            let count = nodes.clone().rposition(may_have_state).map_or(0, |last| last + 1);
            for node in nodes.take(count) {
                match node.op {
                    Op::Attention(_) | Op::Index(_) => self.reference.store(program, node, step),
                    _ if node.inputs.iter().any(|edge| self.reference.values[edge.0].is_empty()) => {}
                    _ => self.reference.run(program, node, step),
                }
            }
            self.reference.values.fill(Vec::new());
        }
        // Nothing after the last stage that uses a state leaves anything behind either.
        self.executor.run_stages(step, done..done + 1)
    }

    fn take_inputs(&mut self, stage: &Stage, step: Step<'_>) -> Result<()> {
        for edge in stage.reads() {
            self.reference.values[edge.0] = self.read(edge, step)?;
        }
        Ok(())
    }

    fn read(&self, edge: EdgeIdx, step: Step<'_>) -> Result<Vec<f32>> {
        let (rows, described) = (height(self.program, edge, step), self.program.circuit.edge(edge));
        let width = described.dim_value as usize;
        if described.binds.is_some() {
            let mut logits = vec![0.0; rows * width];
            logits.chunks_mut(width).enumerate().try_for_each(|(output, into)| self.executor.logits(output, into))?;
            return Ok(logits);
        }
        let values = self.executor.read_edge(edge, rows)?;
        if values.len() == rows * width { Ok(values) } else { Err(Error::InvalidStep("an edge has the wrong length")) }
    }
}

/// The relative error of the whole, and the worst row with its own.
fn errors(actual: &[f32], expected: &[f32], width: usize) -> (f64, (usize, f64)) {
    // A few logits can be as near zero as they like, and no rounding is small beside that.
    let whole = relative_error(actual, expected, if width == 1 { 1.0 } else { 0.0 });
    let typical = norm(expected) / ((expected.len() / width) as f64).sqrt();
    let least = if width < 16 { typical.max(1.0) } else { typical / 4.0 };
    let rows = actual.chunks(width).zip(expected.chunks(width)).map(|(a, b)| relative_error(a, b, least));
    (whole, rows.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default())
}

/// The expected values count as having a norm of at least `least`.
fn relative_error(actual: &[f32], expected: &[f32], least: f64) -> f64 {
    let apart: f64 = actual.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    if apart == 0.0 { 0.0 } else { apart.sqrt() / norm(expected).max(least) }
}

fn norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}
