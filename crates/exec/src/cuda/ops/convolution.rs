//! The causal convolution.

use dwell_circuit::EdgeIdx;
use dwell_circuit::internal::{Convolution, StateIdx};
use dwell_kernels::cuda::convolution::{ConvolutionShape, HistoryArgs};

use crate::Result;
use crate::cuda::lowering::Lowering;

impl Lowering<'_> {
    pub(super) fn convolution(&self, convolution: Convolution) -> ConvolutionShape {
        let taps = self.bindings.program.weight(convolution.taps);
        let Convolution { bias, dilation, .. } = convolution;
        ConvolutionShape { channels: taps.rows, taps: taps.columns, dilation, biased: bias.is_some() }
    }

    pub(super) fn history(&self, edge: EdgeIdx, state: StateIdx) -> Result<HistoryArgs> {
        let state_bytes = self.bindings.layout.states.sequence_bytes as u64;
        Ok(HistoryArgs { step: self.step(), input: self.float_edge(edge)?, ring: self.own_state(state), state_bytes })
    }
}
