//! Attention: a row-wise kernel prepares the queries and stores the keys and values, one attends to each split of
//! the positions, and one merges the splits.

use dwell_circuit::Stage;
use dwell_circuit::internal::{Attend, Sinks, StageKind, State};
use dwell_kernels::gpu::GEMV_ROWS;
use dwell_kernels::portable::wgsl::{ATTENTION, BASE};
use dwell_kernels::portable::{Kernel, cache::Cache};

use crate::portable::lowering::{Lowering, PortableOp, Region, Scratch, unsupported};
use crate::{Capacity, Program, Result};

/// The most splits of a row, in a step of few rows. A larger step shares out as many as those have together.
const SPLITS: usize = 32;
/// A thread keeps its part of the sums of values in registers.
const MAX_VALUE_DIM: usize = 1024;

fn splits(rows: usize) -> usize {
    (GEMV_ROWS * SPLITS / rows).clamp(1, SPLITS)
}

impl PortableOp for Attend {
    fn scratch(&self, _: &Program, Capacity { rows, .. }: Capacity) -> Scratch {
        Scratch::default()
            .with(Region::Prepared, 4 * rows * self.heads * self.head_dim)
            .with(Region::Partial, 4 * rows.max(GEMV_ROWS * SPLITS) * self.heads * (self.value_dim + 4))
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        if to.in_quads(self.head_dim).and(to.in_quads(self.value_dim))? > MAX_VALUE_DIM {
            return Err(unsupported(format_args!("heads of {} elements", self.value_dim)));
        }
        let (cache, window) = (to.cache(self.state), to.window(self));
        let fresh = window.filter(|_| to.has_long_runs()).map(|_| to.fresh(self.state));
        to.prepare_heads(self, fresh.unwrap_or(cache))?;
        to.attend(self, fresh)?;
        to.merge(self)?;
        let shares = |stage: &Stage| matches!(&stage.kind, StageKind::Attend(other) if other.state == self.state);
        let Some(fresh) = fresh.filter(|_| !to.later.iter().any(shares)) else { return Ok(()) };
        let mut terms = to.terms();
        let entry = terms.load(fresh, 0);
        terms.store(entry, cache);
        to.launch_terms(Some("store"), terms)
    }
}

impl Lowering<'_> {
    fn window(&self, attend: &Attend) -> Option<usize> {
        let state = self.bindings.layout.circuit.states()[attend.state.0];
        if let State::Windowed { window, .. } = state { Some(window) } else { None }
    }

    fn prepare_heads(&mut self, attend: &Attend, cache: Cache) -> Result<()> {
        let (mut terms, dim) = (self.terms(), attend.head_dim);
        if dim > 0 {
            let mut queries = self.row(&mut terms, attend.query);
            if attend.has_interleaved_gates() {
                queries = terms.slice(queries, 2 * dim, 0, dim);
            }
            let queries = self.heads(&mut terms, queries, attend.query_norm, attend.rope);
            terms.write(queries, self.scratch(Region::Prepared));
        }
        if let Some(stored) = attend.stored {
            let values = self.row(&mut terms, stored.value);
            let mut entry = self.heads(&mut terms, values, stored.value_norm, None);
            if dim > 0 {
                let keys = self.row(&mut terms, stored.key);
                let keys = self.heads(&mut terms, keys, stored.key_norm, attend.rope);
                entry = terms.concat(keys, entry);
            }
            terms.store(entry, cache);
        }
        if let Some(compressed) = attend.compressed {
            let keys = self.row(&mut terms, compressed.keys);
            terms.store(keys, self.cache(compressed.state));
        }
        self.launch_terms(Some("heads"), terms)
    }

    /// What both the splits and their merge know.
    fn attention(&self, attend: &Attend, section: &str) -> Kernel {
        let Attend { heads, head_dim, value_dim, sparse, compressed, .. } = *attend;
        let group = compressed.map(|it| it.group).or(sparse.map(|it| it.group)).unwrap_or(1);
        let (top, window) = (sparse.map(|it| self.width(it.groups)), self.window(attend));
        let mut kernel = self.kernel();
        kernel.include(ATTENTION, "").include(ATTENTION, section).value("splits", splits(self.class.rows));
        kernel.constants([("HEADS", heads), ("HEAD_DIM", head_dim), ("VALUE_DIM", value_dim), ("GROUP", group)]);
        kernel.constants([("TOP", top.unwrap_or(usize::MAX)), ("WINDOW", window.unwrap_or(usize::MAX))]);
        kernel.constants([("SPARSE", sparse.is_some()), ("COMPRESSED", compressed.is_some())]);
        kernel.write("partials", "vec4f", self.scratch(Region::Partial));
        kernel
    }

    fn attend(&mut self, attend: &Attend, fresh: Option<Cache>) -> Result<()> {
        let (mut kernel, sharing) = (self.attention(attend, "attend"), attend.heads / attend.kv_heads);
        let caches = [Some(self.cache(attend.state)), fresh, attend.compressed.map(|it| self.cache(it.state))];
        for (number, cache) in caches.into_iter().enumerate() {
            match cache {
                Some(cache) => cache.add_to(&mut kernel, number, false),
                None => Cache::add_none(&mut kernel, number),
            }
        }
        let packs = if sharing > 4 { 2 } else { 1 };
        let distances = attend.relative.map(|it| self.bindings.program.weight(it.distances));
        let (reach, rank) = distances.map_or((0, 1), |weight| (weight.rows, weight.columns));
        kernel.constants([("KV_HEADS", attend.kv_heads), ("PACKS", packs), ("DISTANCES", reach), ("RANK", rank)]);
        kernel.constant("FRESH", fresh.is_some()).constant("SCALE", attend.scale);
        kernel.optional("queries", "vec4f", (attend.head_dim > 0).then(|| self.scratch(Region::Prepared)));
        kernel.optional("latent", "vec4f", attend.latent.map(|edge| self.edge(edge)));
        kernel.optional("groups", "u32", attend.sparse.map(|it| self.edge(it.groups)));
        kernel.optional("relative", "f32", attend.relative.map(|it| self.edge(it.queries)));
        kernel.optional("distances", "f32", attend.relative.map(|it| self.vector(it.distances)));
        // No split is shorter than a tile.
        let (rows, tiles) = (self.class.rows, (2 * self.bindings.capacity.context).div_ceil(64));
        kernel.shape([rows, attend.kv_heads * sharing.div_ceil(4 * packs), splits(rows).min(tiles)], 64);
        self.launch(None, kernel)
    }

    fn merge(&mut self, attend: &Attend) -> Result<()> {
        let mut kernel = self.attention(attend, "merge");
        let (sinks, per_row) = match attend.sinks {
            Some(Sinks::Weight(sinks)) => (Some(self.vector(sinks)), 0),
            Some(Sinks::Edge(sinks)) => (Some(self.edge(sinks)), attend.heads),
            None => (None, 0),
        };
        kernel.include(BASE, "activations").optional("sinks", "f32", sinks).constant("SINKS_PER_ROW", per_row);
        kernel.optional("gates", "vec4f", attend.gate.map(|edge| self.edge(edge)));
        kernel.constant("GATE_STRIDE", 1 + usize::from(attend.has_interleaved_gates()));
        kernel.write("output", "vec4f", self.edge(attend.output));
        kernel.shape([self.class.rows, (attend.heads * attend.value_dim).div_ceil(4 * 64), 1], 64);
        self.launch(Some("merge"), kernel)
    }
}
