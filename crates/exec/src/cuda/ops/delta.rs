//! The gated delta net, KDA and Mamba-2.

use std::ops::Range;

use dwell_circuit::internal::{DeltaNet, DeltaRule, StageKind};
use dwell_kernels::cuda::convolution;
use dwell_kernels::cuda::delta::{self, DeltaArgs, DeltaShape};
use dwell_kernels::gpu::GEMV_ROWS;

use crate::activation::activation_kernel;
use crate::cuda::lowering::{CudaOp, Lowering, Region, Scratch, unsupported};
use crate::{Capacity, Program, Result};

fn row_bytes(net: &DeltaNet, program: &Program) -> usize {
    let decays = if net.rule.per_channel { net.rule.rates() } else { 0 };
    DeltaShape::scratch_bytes(program.circuit.width(net.input), net.rule.value_heads, decays)
}

/// Its place among the logs.
fn log(net: &DeltaNet, program: &Program) -> Range<usize> {
    let bytes = |net| (GEMV_ROWS * row_bytes(net, program)).next_multiple_of(256);
    let earlier = program.stages.iter().filter_map(|stage| match &stage.kind {
        StageKind::DeltaNet(other) if other.rule.state.0 < net.rule.state.0 => Some(bytes(other)),
        _ => None,
    });
    let start = earlier.sum();
    start..start + bytes(net)
}

impl CudaOp for DeltaNet {
    fn scratch(&self, program: &Program, capacity: Capacity) -> Scratch {
        Scratch::default()
            .with(Region::Prepared, capacity.rows * row_bytes(self, program))
            .with(Region::Logs, log(self, program).end)
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let ((shape, args), rows, runs) = (to.describe_delta(self)?, to.class.rows, to.runs());
        if !to.class.has_runs {
            to.launch(None, delta::single_rows(shape, rows, to.target), &args);
        } else if rows <= GEMV_ROWS {
            to.launch(None, delta::few_rows(shape, runs, to.class.kind.is_tentative()), &args);
        } else {
            to.launch(Some("inputs"), delta::inputs(shape, rows), &args);
            if shape.per_channel {
                to.launch(None, delta::scan(shape, runs, false), &args);
            } else {
                to.launch(Some("chunks"), delta::chunks(shape, rows), &args);
                to.launch(None, delta::prefill(shape, runs), &args);
            }
            to.launch(Some("outputs"), delta::outputs(shape, rows), &args);
            to.launch(Some("history"), convolution::store_history(shape.convolution.history(), runs), &args.history)
                .waits = false;
        }
        Ok(())
    }
}

impl Lowering<'_> {
    pub(super) fn commit_delta(&mut self, net: &DeltaNet) -> Result<()> {
        let (shape, args) = self.describe_delta(net)?;
        self.launch(Some("commit"), delta::scan(shape, self.runs(), true), &args);
        Ok(())
    }

    fn describe_delta(&self, net: &DeltaNet) -> Result<(DeltaShape, DeltaArgs)> {
        let DeltaRule { state, rate_bias, decay, skip, key_heads, key_dim, value_heads, value_dim, tiled, .. } =
            net.rule;
        let shape = DeltaShape {
            convolution: self.convolution(net.convolution),
            key_heads,
            key_dim,
            value_heads,
            value_dim,
            tiled,
            mamba2: skip.is_some(),
            per_channel: net.rule.per_channel,
            normed: net.norm.is_some(),
            activation: activation_kernel(net.activation),
            output: self.format(net.output),
        };
        let (gains, epsilon) = self.norm(net.norm);
        let args = DeltaArgs {
            history: self.history(net.input, net.convolution.state)?,
            taps: self.weight(net.convolution.taps),
            rates: self.float_edge(net.rates)?,
            strengths: self.optional_edge(net.strengths)?,
            rate_bias: self.weight(rate_bias),
            decay: self.weight(decay),
            matrices: self.own_state(state),
            gains,
            gate: self.float_edge(net.gate)?,
            scratch: match self.class.kind.is_tentative() {
                true => self.scratch(Region::Logs) + log(net, self.bindings.program).start as u64,
                false => self.scratch(Region::Prepared),
            },
            output: self.edge(net.output),
            epsilon,
            bound: net.rule.bound,
            bias: self.optional_weight(net.convolution.bias),
            skip: self.optional_weight(skip),
        };
        shape.unsupported().map_or(Ok((shape, args)), |what| Err(unsupported(what)))
    }
}
