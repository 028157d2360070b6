//! The indexer of sparse attention.

use dwell_circuit::internal::{Index, Indexer};
use dwell_kernels::cuda::convolution::{self, HistoryArgs};
use dwell_kernels::cuda::index::{self, IndexArgs, IndexShape};
use dwell_kernels::gpu::MAX_PROCESSORS;

use crate::cuda::lowering::{CudaOp, Lowering, Region, Scratch, unsupported};
use crate::gpu::backend::Bindings;
use crate::{Capacity, Program, Result};

impl CudaOp for Index {
    fn scratch(&self, _: &Program, capacity: Capacity) -> Scratch {
        Scratch::default()
            .with(Region::Counters, 4 * MAX_PROCESSORS)
            .with(Region::Partial, index::scratch_bytes(capacity.context / self.indexer.group))
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (Bindings { layout, capacity, .. }, target, indexer) = (to.bindings, to.target, self.indexer);
        let Indexer { mean, group, top, weighted, .. } = indexer;
        let (head, heads) =
            to.heads(indexer.head_dim, mean.map(|it| it.rope), [self.query_norm, mean.map(|it| it.norm), None]);
        let queries = layout.circuit.edge(self.query).dim_value as usize / head.dim;
        let shape = IndexShape { head, heads: queries, group, top, mean: mean.is_some(), weighted };
        if let Some(what) = shape.unsupported() {
            return Err(unsupported(what));
        }
        let args = IndexArgs {
            history: match mean {
                Some(mean) => to.history(self.key, mean.pending)?,
                None => HistoryArgs { step: to.step(), input: to.float_edge(self.key)?, ring: 0, state_bytes: 0 },
            },
            query: to.float_edge(self.query)?,
            heads,
            cache: to.address(layout.states.pages(indexer.state)),
            pages: to.address(layout.page_tables),
            scratch: to.scratch(Region::Partial),
            counters: to.scratch(Region::Counters),
            output: to.edge(self.output),
            pages_per_sequence: capacity.pages_per_sequence() as u32,
            most_groups: (capacity.context / group) as u32,
            weights: to.optional_edge(self.weights)?,
        };
        to.launch(Some("keys"), index::keys(shape, to.class.rows, to.class.has_runs), &args);
        to.launch(None, index::groups(shape, target), &args);
        if to.class.has_runs && shape.mean {
            to.launch(Some("history"), convolution::store_history(shape.history(), to.runs()), &args.history).waits =
                false;
        }
        Ok(())
    }
}
