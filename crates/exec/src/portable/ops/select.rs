//! What chooses the best of many: the indexer of sparse attention, and the sampler.

use dwell_circuit::internal::{Index, Indexer, MeanKey};
use dwell_kernels::gpu::Address;
use dwell_kernels::gpu::sample::{SAMPLE_GROUP, SampleRequest, extras_bytes};
use dwell_kernels::portable::wgsl::{BASE, INDEX, SAMPLE, SELECT};
use dwell_kernels::portable::{Kernel, Source, Span};

use crate::gpu::backend::Bindings;
use crate::gpu::class::StepClass;
use crate::portable::lowering::{Context, Launch, Lowering, PortableOp, Region, Scratch};
use crate::{Capacity, Program, Result};

/// The rows whose scores are in memory at once.
const LAUNCH_ROWS: usize = 64;

/// Of one row's keys of so many items.
pub(in crate::portable) fn keys_bytes(items: usize) -> usize {
    4 * items.div_ceil(SAMPLE_GROUP).max(1) * (SAMPLE_GROUP + 1)
}

impl Lowering<'_> {
    /// The kernel that makes the `keys` of a row's items, and the one that chooses by them, from these sections.
    fn selection(&self, source: Source, sections: [&str; 2], keys: Span, items: usize) -> [Kernel; 2] {
        [("put", sections[0]), ("cut", sections[1])].map(|(shared, own)| {
            let mut kernel = self.kernel();
            kernel.declare_sampling().include(BASE, "ordered").include(SELECT, "").include(SELECT, shared);
            kernel.include(source, "").include(source, own).write("keys", "u32", keys);
            kernel.value("groups", items.div_ceil(SAMPLE_GROUP).max(1));
            kernel
        })
    }
}

impl PortableOp for Index {
    fn scratch(&self, program: &Program, capacity: Capacity) -> Scratch {
        Scratch::default()
            .with(Region::Prepared, 4 * capacity.rows * program.circuit.width(self.query))
            .with(Region::Partial, capacity.rows.min(LAUNCH_ROWS) * keys_bytes(capacity.context / self.indexer.group))
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let Indexer { state, head_dim, mean, group, top, .. } = self.indexer;
        let (queries, mut terms) = (to.scratch(Region::Prepared), to.terms());
        let query = to.row(&mut terms, self.query);
        let query = to.heads(&mut terms, query, self.query_norm, mean.map(|mean| mean.rope));
        terms.write(query, queries);
        let key = match mean {
            None => to.row(&mut terms, self.key),
            Some(MeanKey { pending, norm, mut rope, .. }) => {
                let past = to.history(&mut terms, self.key, pending);
                let mean = terms.mean(past, group);
                rope.offset -= group as i32 - 1;
                to.heads(&mut terms, mean, Some(norm), Some(rope))
            }
        };
        terms.store(key, to.cache(state));
        to.launch_terms(Some("keys"), terms)?;
        to.store_histories(mean.map(|mean| (self.key, mean.pending)).as_slice())?;

        let items = to.bindings.capacity.context / group;
        let [mut score, mut choose] = to.selection(INDEX, ["score", "choose"], to.scratch(Region::Partial), items);
        to.cache(state).add_to(&mut score, 0, false);
        score.constant("HEADS", to.width(self.query) / to.in_quads(head_dim)?).read("queries", "vec4f", queries);
        score
            .optional("weights", "f32", self.weights.map(|edge| to.edge(edge)))
            .constants([("GROUP", group), ("TOP", top)]);
        choose.write("output", "u32", to.edge(self.output)).constants([("GROUP", group), ("TOP", top)]);
        for first in (0..to.class.rows).step_by(LAUNCH_ROWS) {
            let rows = LAUNCH_ROWS.min(to.class.rows - first);
            score.shape([rows, items.div_ceil(SAMPLE_GROUP).min(512 / rows), 1], SAMPLE_GROUP);
            to.launch(Some("scores"), score.value("first", first).clone())?;
            to.launch(None, choose.shape([rows, 1, 1], 256).value("first", first).clone())?;
        }
        Ok(())
    }
}

/// Samples each output of a step, in the memory of a [`GpuSampler`](crate::gpu::sampling::GpuSampler).
pub(in crate::portable) fn sample(
    context: Context<'_>,
    class: StepClass,
    [scratch, exchange]: [Span; 2],
    next_step: Address,
) -> Result<Vec<Launch>> {
    let (mut to, Bindings { program, layout, .. }) = (Lowering::new(context, class, "sample"), context.bindings);
    let vocabulary = program.logit_count(class.kind);
    let (extras_words, [mut adjust, mut draw]) =
        (extras_bytes(vocabulary) / 4, to.selection(SAMPLE, ["adjust", "draw"], scratch, vocabulary));
    for kernel in [&mut adjust, &mut draw] {
        kernel.read("words", "u32", to.descriptor()).constant("REQUEST_WORDS", size_of::<SampleRequest>() / 4);
        kernel.value("requests", class.requests_offset() / 4).value("vocabulary", vocabulary);
    }
    adjust.read("logits", "u32", to.span(layout.logits, 4 * class.outputs * vocabulary));
    adjust.read("exchange", "u32", exchange).value("extras_words", extras_words);
    adjust.shape([class.outputs, vocabulary.div_ceil(SAMPLE_GROUP), 1], SAMPLE_GROUP);
    draw.write("exchange", "u32", exchange).value("tokens", class.outputs * extras_words);
    draw.bind("next", "read_write", "Descriptor", Span { address: next_step, bytes: class.descriptor_bytes() });
    draw.shape([class.outputs, 1, 1], 256);
    to.launch(Some("keys"), adjust)?;
    to.launch(None, draw)?;
    Ok(to.launches)
}
