//! An encoder's attention and pooling.

use dwell_circuit::internal::{Bidirectional, Pool};
use dwell_kernels::portable::wgsl::ENCODER;

use crate::Result;
use crate::portable::lowering::{Lowering, PortableOp, unsupported};

const THREADS: usize = 64;

impl PortableOp for Bidirectional {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (mut kernel, quads) = (to.kernel(), to.in_quads(self.head_dim)? / 4);
        if quads > THREADS {
            return Err(unsupported(format_args!("bidirectional attention with heads of {}", self.head_dim)));
        }
        kernel.include(ENCODER, "").include(ENCODER, "attend").constant("QUADS", quads).constant("SCALE", self.scale);
        for (name, edge) in ["queries", "keys", "values"].into_iter().zip(self.inputs) {
            kernel.read(name, "vec4f", to.edge(edge));
        }
        kernel.write("output", "vec4f", to.edge(self.output)).shape([to.class.rows, self.heads, 1], THREADS);
        to.launch(None, kernel)
    }
}

impl PortableOp for Pool {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (mut kernel, width) = (to.kernel(), to.width(self.input));
        kernel.include(ENCODER, "").include(ENCODER, "pool").constant("WIDTH", width).constant("MEAN", self.is_mean);
        kernel.read("input", "f32", to.edge(self.input)).write("output", "f32", to.edge(self.output));
        kernel.shape([to.class.outputs, width.div_ceil(THREADS), 1], THREADS);
        to.launch(None, kernel)
    }
}
