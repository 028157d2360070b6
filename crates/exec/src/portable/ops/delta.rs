//! The gated delta net, KDA and Mamba-2: the recurrence, between two row-wise kernels.

use dwell_circuit::internal::{DeltaNet, DeltaRule, StageKind};
use dwell_kernels::Activation;
use dwell_kernels::gpu::GEMV_ROWS;
use dwell_kernels::portable::Span;
use dwell_kernels::portable::wgsl::DELTA;

use crate::activation::activation_kernel;
use crate::portable::lowering::{Lowering, PortableOp, Region, Scratch, divide, divided_bytes, unsupported};
use crate::{Capacity, Program, Result};

/// The rows of a run that one launch takes in turn, which keeps it short.
const LAUNCH_ROWS: usize = 256;
/// A thread keeps a column in registers.
const MAX_KEY_DIM: usize = 256;

/// Of the recurrence's inputs for so many rows: the convolved row, the decays and the strengths.
fn input_bytes(net: &DeltaNet, program: &Program, rows: usize) -> [usize; 3] {
    [program.circuit.width(net.input), net.rule.rates(), net.rule.value_heads].map(|width| 4 * rows * width)
}

fn log_start(net: &DeltaNet, program: &Program) -> usize {
    let earlier = program.stages.iter().filter_map(|stage| match &stage.kind {
        StageKind::DeltaNet(other) if other.rule.state.0 < net.rule.state.0 => Some(other),
        _ => None,
    });
    earlier.map(|other| divided_bytes(input_bytes(other, program, GEMV_ROWS))).sum()
}

impl PortableOp for DeltaNet {
    fn scratch(&self, program: &Program, Capacity { rows, .. }: Capacity) -> Scratch {
        Scratch::default()
            .with(Region::Prepared, divided_bytes(input_bytes(self, program, rows)))
            .with(Region::Partial, 4 * rows * program.circuit.width(self.output))
            .with(Region::Logs, log_start(self, program) + divided_bytes(input_bytes(self, program, GEMV_ROWS)))
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (rule, mut terms) = (self.rule, to.terms());
        let convolved = to.convolve(&mut terms, self.input, self.convolution, None);
        let mixed = terms.activate(convolved, Activation::Silu);
        let (rates, decay) = (to.row(&mut terms, self.rates), terms.vector(to.vector(rule.decay)));
        let (rates, decay) =
            (to.bias(&mut terms, rates, rule.rate_bias), terms.repeat(decay, 1, rule.rates() / rule.value_heads));
        let steps = terms.softplus(rates);
        let exponents = if rule.per_channel && rule.bound != 0.0 {
            let product = terms.mul(rates, decay);
            let negated = terms.scale(product, -1.0);
            let share = terms.activate(negated, Activation::Sigmoid);
            terms.scale(share, -rule.bound)
        } else {
            terms.mul(steps, decay)
        };
        let strengths = self.strengths.map(|edge| to.row(&mut terms, edge));
        let strengths = strengths.map_or(steps, |logits| terms.activate(logits, Activation::Sigmoid));
        for (term, span) in [mixed, terms.exp(exponents), strengths].into_iter().zip(to.scan_inputs(self)) {
            terms.write(term, span);
        }
        to.launch_terms(Some("inputs"), terms)?;
        to.store_histories(&[(self.input, self.convolution.state)])?;
        to.scan(self, false)?;

        let mut terms = to.terms();
        let (found, gate) =
            (terms.edge(to.scratch(Region::Partial), to.width(self.output)), to.row(&mut terms, self.gate));
        let (normed, opened) =
            (to.heads(&mut terms, found, self.norm, None), terms.activate(gate, activation_kernel(self.activation)));
        let output = terms.mul(normed, opened);
        terms.write(output, to.edge(self.output));
        to.launch_terms(Some("outputs"), terms)
    }
}

impl Lowering<'_> {
    /// Those of a tentative step are kept for its commit.
    fn scan_inputs(&self, net: &DeltaNet) -> [Span; 3] {
        let program = self.bindings.program;
        let (start, rows) = match self.class.kind.is_tentative() {
            true => (self.scratch(Region::Logs).address + log_start(net, program) as u64, GEMV_ROWS),
            false => (self.scratch(Region::Prepared).address, self.bindings.capacity.rows),
        };
        divide(start, input_bytes(net, program, rows))
    }

    pub(super) fn scan(&mut self, net: &DeltaNet, is_commit: bool) -> Result<()> {
        let DeltaRule { key_heads, key_dim, value_heads, value_dim, tiled, per_channel, .. } = net.rule;
        if self.in_quads(key_dim)? > MAX_KEY_DIM {
            return Err(unsupported(format_args!("a recurrence with keys of {key_dim} elements")));
        }
        let ([mixed, decays, strengths], [queries, keys, values]) = (self.scan_inputs(net), net.rule.starts());
        let mut kernel = self.kernel();
        kernel.include(DELTA, "").constants([("TILED", tiled), ("PER_CHANNEL", per_channel)]);
        kernel.constants([
            ("KEY_HEADS", key_heads),
            ("KEY_DIM", key_dim),
            ("VALUE_HEADS", value_heads),
            ("VALUE_DIM", value_dim),
        ]);
        kernel.constants([("WIDTH", self.width(net.input)), ("QUERIES", queries), ("KEYS", keys), ("VALUES", values)]);
        kernel.read("mixed", "f32", mixed).read("decays", "f32", decays).read("strengths", "f32", strengths);
        kernel.optional("skip", "f32", net.rule.skip.map(|skip| self.vector(skip)));
        kernel.array("matrices", "f32", self.cache(net.rule.state).units, true);
        kernel.write("output", "f32", self.scratch(Region::Partial)).value("is_commit", is_commit.into());
        kernel.value("stores", (is_commit || !self.class.kind.is_tentative()).into()).value("count", LAUNCH_ROWS);
        kernel.shape([self.bindings.capacity.sequences.min(self.class.rows), value_heads, value_dim.div_ceil(32)], 32);
        for first in (0..if self.class.has_runs { self.class.rows } else { 1 }).step_by(LAUNCH_ROWS) {
            self.launch(is_commit.then_some("commit"), kernel.value("first", first).clone())?;
        }
        Ok(())
    }
}
