//! The token embedding, and that of n-grams.

use dwell_circuit::internal::{Embed, Ngrams};
use dwell_kernels::cuda::rowwise::Terms;
use dwell_kernels::cuda::strips::{self, EmbedArgs};

use crate::cuda::lowering::{CudaOp, Lowering, Scratch};
use crate::{Capacity, Program, Result};

impl CudaOp for Embed {
    fn scratch(&self, _: &Program, _: Capacity) -> Scratch {
        Scratch::default()
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let format = to.bindings.program.weight(self.table).format;
        let (table, output) = (to.weight(self.table), to.float_edge(self.output)?);
        let (circuit, has_types) = (&to.bindings.layout.circuit, to.bindings.program.signature.token_types > 1);
        if circuit.weight(self.table).is_vector {
            let mut terms = Terms::default();
            let found = terms.token_row(table, circuit.width(self.output), has_types);
            let scaled = terms.scale(found, self.scale);
            terms.write(scaled, output);
            return to.launch_terms(None, terms);
        }
        let args = EmbedArgs { step: to.step(), table, output, scale: self.scale, padding: 0 };
        to.launch(None, strips::embed(format, to.width(self.output)?, has_types, to.class.rows), &args);
        Ok(())
    }
}

/// The host has found the rows before the step starts.
impl CudaOp for Ngrams {
    fn scratch(&self, _: &Program, _: Capacity) -> Scratch {
        Scratch::default()
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (layout, mut terms) = (to.bindings.layout, Terms::default());
        let found = terms.edge(to.address(layout.states.fresh(self.table.state)), to.width(self.output)?);
        terms.write(found, to.float_edge(self.output)?);
        to.launch_terms(None, terms)
    }
}
