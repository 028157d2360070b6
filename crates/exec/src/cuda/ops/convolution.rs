//! The causal convolution, and the earlier rows of an edge.

use dwell_circuit::EdgeIdx;
use dwell_circuit::internal::{Convolution, State, StateIdx};
use dwell_kernels::cuda::convolution::{ConvolutionShape, HistoryArgs, HistoryShape};

use crate::Result;
use crate::cuda::lowering::Lowering;

impl Lowering<'_> {
    pub(super) fn convolution(&self, convolution: Convolution) -> ConvolutionShape {
        let taps = self.bindings.program.weight(convolution.taps);
        let Convolution { bias, dilation, .. } = convolution;
        ConvolutionShape { channels: taps.rows, taps: taps.columns, dilation, biased: bias.is_some() }
    }

    pub(super) fn history_shape(&self, state: StateIdx) -> HistoryShape {
        let State::Recurrent { rows, columns } = self.bindings.layout.circuit.states()[state.0] else {
            unreachable!("its op made it")
        };
        HistoryShape { channels: columns, reach: rows }
    }

    pub(super) fn history(&self, edge: EdgeIdx, state: StateIdx) -> Result<HistoryArgs> {
        let state_bytes = self.bindings.layout.states.sequence_bytes as u64;
        Ok(HistoryArgs { step: self.step(), input: self.float_edge(edge)?, ring: self.own_state(state), state_bytes })
    }
}
