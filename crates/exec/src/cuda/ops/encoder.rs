//! An encoder's attention and pooling.

use dwell_circuit::internal::{Bidirectional, Pool};
use dwell_kernels::cuda::encoder::{self, BidirectionalArgs, MAX_HEAD_DIM, PoolArgs};

use crate::cuda::lowering::{CudaOp, Lowering, Scratch, unsupported};
use crate::{Capacity, Program, Result};

impl CudaOp for Bidirectional {
    fn scratch(&self, _: &Program, _: Capacity) -> Scratch {
        Scratch::default()
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let Self { heads, head_dim, scale, .. } = *self;
        if head_dim > MAX_HEAD_DIM || !head_dim.is_multiple_of(4) {
            return Err(unsupported(format_args!("bidirectional attention with heads of {head_dim}")));
        }
        let [queries, keys, values] = self.inputs.map(|edge| to.float_edge(edge));
        let (edges, output) = ([queries?, keys?, values?], to.float_edge(self.output)?);
        let args = BidirectionalArgs { step: to.step(), edges, output, scale, padding: 0 };
        to.launch(None, encoder::attention(heads, head_dim, to.class.rows), &args);
        Ok(())
    }
}

impl CudaOp for Pool {
    fn scratch(&self, _: &Program, _: Capacity) -> Scratch {
        Scratch::default()
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let args = PoolArgs { step: to.step(), input: to.float_edge(self.input)?, output: to.float_edge(self.output)? };
        if to.class.outputs > 0 {
            let width = to.bindings.layout.circuit.width(self.input);
            to.launch(None, encoder::pool(width, self.is_mean, to.class.outputs), &args);
        }
        Ok(())
    }
}
