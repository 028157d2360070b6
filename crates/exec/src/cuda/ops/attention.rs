//! Attention.

use dwell_circuit::Stage;
use dwell_circuit::internal::{Attend, Norm, Pairing, Rope, Sinks, StageKind, State};
use dwell_kernels::cuda::Function;
use dwell_kernels::cuda::attention::{self, AttendArgs, AttentionShape, KvCache, PlanArgs};
use dwell_kernels::cuda::heads::{HeadArgs, HeadShape};
use dwell_kernels::cuda::latent::{self, LatentShape};
use dwell_kernels::gpu::{Address, GEMV_ROWS};

use crate::cuda::lowering::{CudaOp, Lowering, Region, Scratch, unsupported};
use crate::gpu::backend::Bindings;
use crate::gpu::class::StepClass;
use crate::{Capacity, Program, Result};

/// The plans that are kept at once: for decoding and for prefill, of two kinds of layer.
const PLANS: usize = 4;

impl CudaOp for Attend {
    fn scratch(&self, _: &Program, Capacity { rows, .. }: Capacity) -> Scratch {
        let partial_bytes = if self.latent.is_some() { latent::partial_bytes } else { attention::partial_bytes };
        Scratch::default()
            .with(Region::Counters, 4 * attention::COUNTERS)
            .with(Region::Prepared, rows * 2 * self.heads * self.head_dim)
            .with(Region::Partial, partial_bytes(self.value_dim, rows))
            .with(Region::Plans, PLANS * attention::plan_bytes(rows))
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let ((mut shape, args), StepClass { rows, has_runs, .. }) = (to.describe_attention(self)?, to.class);
        if self.latent.is_some() {
            let compressed = self.compressed.map(|compressed| compressed.group);
            let waits = to.has_long_runs() && matches!(shape.kv_cache, KvCache::Window(_));
            return to.attend_to_latents(
                LatentShape { attention: shape, value_dim: self.value_dim, compressed, waits },
                args,
            );
        }
        shape.unsupported().map_or(Ok(()), |what| Err(unsupported(what)))?;
        let has_prefill = has_runs && rows > GEMV_ROWS && shape.sparse.is_none();
        if has_prefill {
            let (kernel, plan) = attention::prefill(shape, to.target);
            let plan = to.plan(plan);
            to.launch(Some("heads"), attention::prepare_heads(shape, rows), &args);
            to.launch(None, kernel, &AttendArgs { plan, ..args });
        } else if shape.stores && (has_runs || shape.sparse.is_some()) {
            to.launch(Some("heads"), attention::store_heads(shape, rows), &args);
            shape.stores = false;
        }
        if !has_prefill || to.runs() > 1 {
            let (kernel, plan) = attention::decode(shape, rows, to.target);
            let plan = plan.map_or(0, |plan| to.plan(plan));
            to.launch(has_prefill.then_some("decode"), kernel, &AttendArgs { plan, ..args });
        }
        let shares = |stage: &Stage| matches!(&stage.kind, StageKind::Attend(other) if other.state == self.state);
        if has_prefill && matches!(shape.kv_cache, KvCache::Window(_)) && !to.later.iter().any(shares) {
            to.launch(Some("store"), attention::store_window(shape, rows), &args);
        }
        Ok(())
    }
}

impl Lowering<'_> {
    fn attend_to_latents(&mut self, mut shape: LatentShape, args: AttendArgs) -> Result<()> {
        shape.unsupported().map_or(Ok(()), |what| Err(unsupported(what)))?;
        shape.attention.stores = !self.class.has_runs && !shape.gathers();
        let ([attend, merge], plan) = shape.attend(self.class.rows, self.target);
        let args = AttendArgs { plan: plan.map_or(0, |plan| self.plan(plan)), ..args };
        if !shape.attention.stores {
            self.launch(Some("heads"), shape.store(self.class.rows, false), &args);
        }
        self.launch(None, attend, &args);
        self.launch(Some("merge"), merge, &args);
        if shape.waits {
            self.launch(Some("store"), shape.store(self.class.rows, true), &args);
        }
        Ok(())
    }

    /// Where the plan that `function` makes is, once it has been made.
    fn plan(&mut self, function: Function) -> Address {
        let known = self.plans.iter().position(|other| *other == function);
        if known.is_none() && self.plans.len() == PLANS {
            self.plans.clear();
        }
        let offset = known.unwrap_or(self.plans.len()) * attention::plan_bytes(self.bindings.capacity.rows);
        let plan = self.scratch(Region::Plans) + offset as u64;
        if known.is_none() {
            self.plans.push(function.clone());
            self.launch(Some("plan"), (function, [1, 1]), &PlanArgs { step: self.step(), plan });
        }
        plan
    }

    /// `norms` are those of queries, keys and values.
    pub(super) fn heads(&self, dim: usize, rope: Option<Rope>, norms: [Option<Norm>; 3]) -> (HeadShape, HeadArgs) {
        let (frequencies, magnitude) = (rope.map(|rope| rope.frequencies), rope.map_or(1.0, |rope| rope.magnitude));
        let shape = HeadShape {
            dim,
            normed: norms.map(|norm| norm.is_some()),
            turned: frequencies.map_or(0, |frequencies| self.bindings.program.weight(frequencies).columns),
            adjacent: rope.is_some_and(|rope| rope.pairing == Pairing::Adjacent),
            magnified: magnitude != 1.0,
            offset: rope.map_or(0, |rope| rope.offset),
        };
        let (gains, epsilons) = (norms.map(|norm| self.norm(norm).0), norms.map(|norm| self.norm(norm).1));
        (shape, HeadArgs { gains, frequencies: self.optional_weight(frequencies), epsilons, magnitude })
    }

    fn describe_attention(&self, attend: &Attend) -> Result<(AttentionShape, AttendArgs)> {
        let Bindings { layout, capacity, .. } = self.bindings;
        let Attend { stored, state, .. } = *attend;
        let (kv_cache, cache) = match layout.circuit.states()[state.0] {
            State::Full { format, .. } => (KvCache::Pages(format), self.address(layout.states.pages(state))),
            State::Windowed { window, .. } => (KvCache::Window(window), self.own_state(state)),
            State::Groups { .. } | State::Hidden { .. } | State::Recurrent { .. } => {
                unreachable!("the loader gives attention keys and values")
            }
        };
        let norms = [attend.query_norm, stored.and_then(|kv| kv.key_norm), stored.and_then(|kv| kv.value_norm)];
        let (head, heads) = self.heads(attend.head_dim, attend.rope, norms);
        let shape = AttentionShape {
            heads: attend.heads,
            kv_heads: attend.kv_heads,
            head,
            kv_cache,
            stores: stored.is_some(),
            gated: attend.gate.is_some(),
            interleaved: attend.has_interleaved_gates(),
            sinks: attend.sinks.is_some(),
            row_sinks: matches!(attend.sinks, Some(Sinks::Edge(_))),
            relative: attend.relative.map(|it| layout.circuit.weight(it.distances)).map(|it| (it.rows, it.columns)),
            sparse: attend.sparse.map(|sparse| (layout.circuit.edge(sparse.groups).dim_value as usize, sparse.group)),
            output: self.format(attend.output),
        };
        let (key, value) = (stored.map(|stored| stored.key), stored.map(|stored| stored.value));
        let args = AttendArgs {
            step: self.step(),
            edges: [self.float_edge(attend.query)?, self.optional_edge(key)?, self.optional_edge(value)?],
            latent: self.optional_edge(attend.latent)?,
            heads,
            sinks: match attend.sinks {
                Some(Sinks::Weight(sinks)) => self.weight(sinks),
                Some(Sinks::Edge(sinks)) => self.float_edge(sinks)?,
                None => 0,
            },
            gates: self.optional_edge(attend.gate)? + if shape.interleaved { 4 * attend.head_dim as u64 } else { 0 },
            relative: self.optional_edge(attend.relative.map(|relative| relative.queries))?,
            distances: self.optional_weight(attend.relative.map(|relative| relative.distances)),
            groups: attend.sparse.map_or(0, |sparse| self.edge(sparse.groups)),
            cache,
            state_bytes: layout.states.sequence_bytes as u64,
            fresh: self.address(layout.states.fresh(state)),
            pages: self.address(layout.page_tables),
            scratch: self.scratch(Region::Prepared),
            partials: self.scratch(Region::Partial),
            plan: 0,
            counters: self.scratch(Region::Counters),
            output: self.edge(attend.output),
            pages_per_sequence: capacity.pages_per_sequence() as u32,
            scale: attend.scale,
            compressed: self.optional_edge(attend.compressed.map(|compressed| compressed.keys))?,
            compressed_cache: attend.compressed.map_or(0, |it| self.address(layout.states.pages(it.state))),
        };
        Ok((shape, args))
    }
}
