//! The embeddings of tokens and of n-grams, and the hidden states that a head for multi-token prediction reads.

use dwell_circuit::internal::{Embed, Hidden, HiddenCopy, Ngrams};
use dwell_kernels::portable::wgsl::MATRIX;

use crate::Result;
use crate::portable::lowering::{Lowering, PortableOp};

impl PortableOp for Embed {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (width, output) = (to.width(self.output), to.edge(self.output));
        if to.bindings.layout.circuit.weight(self.table).is_vector {
            let mut terms = to.terms();
            let found = terms.token_row(to.vector(self.table), width);
            let scaled = terms.scale(found, self.scale);
            terms.write(scaled, output);
            return to.launch_terms(None, terms);
        }
        let mut kernel = to.kernel();
        to.matrices(self.table)?.add_to(&mut kernel, 0);
        kernel.include(MATRIX, "embed").constant("WIDTH", to.in_quads(width)?).constant("SCALE", self.scale);
        kernel.write("output", "vec4f", output).shape([to.class.rows, width.div_ceil(16 * 64), 1], 64);
        to.launch(None, kernel)
    }
}

/// The host has found the rows before the step starts.
impl PortableOp for Ngrams {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (output, mut terms) = (to.edge(self.output), to.terms());
        let sent = to.span(to.bindings.layout.states.fresh(self.table.state), output.bytes);
        let found = terms.edge(sent, to.width(self.output));
        terms.write(found, output);
        to.launch_terms(None, terms)
    }
}

impl PortableOp for Hidden {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (edge, cache, mut terms) = (to.edge(self.edge), to.cache(self.state), to.terms());
        let width = to.in_quads(cache.width)?;
        if let HiddenCopy::Load(back) = self.copy {
            let stored = terms.load(cache, back as usize);
            terms.write(stored, edge);
        } else {
            let row = terms.edge(edge, width);
            terms.store(row, cache);
        }
        match self.copy {
            HiddenCopy::StoreSelected => to.launch(None, terms.finish(to.class.outputs, true)),
            _ => to.launch_terms(None, terms),
        }
    }
}
