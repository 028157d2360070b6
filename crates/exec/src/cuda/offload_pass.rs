//! The launches that go around a layer's offloaded experts.

use bytemuck::Zeroable;
use dwell_circuit::internal::{Combine, Gate, Route};
use dwell_kernels::cuda::matmul::RouteArgs;
use dwell_kernels::cuda::offload::{
    self, AddArgs, CacheArgs, FetchExpertsArgs, FetchedMatrix, HostLink, PlaceArgs, PostArgs,
};
use dwell_kernels::cuda::strips::{self, STRIP_ROWS};
use dwell_kernels::cuda::write_back::{WriteBackArgs, WrittenMatrix, recoding, write_back_experts};
use dwell_kernels::gpu::Address;

use super::launch::Launch;
use super::lowering::{Context, Lowering};
use crate::gpu::backend::Bindings;
use crate::gpu::class::StepClass;
use crate::gpu::offload::layers::{Layer, routed_at};
use crate::gpu::offload::plan::{Addresses, OffloadPlan};
use crate::{Error, Result};

/// The blocks that fetch while nothing else runs. More would not fill the bus any better.
const FETCH_BLOCKS: usize = 32;
/// The blocks that fetch while the others multiply.
const PREFETCH_BLOCKS: usize = 16;

/// Puts the requests to the host around each layer's products, unless the host streams experts to such a step.
pub(super) fn add_requests(context: Context<'_>, mut launches: Vec<Launch>, class: StepClass) -> Result<Vec<Launch>> {
    let Some(plan) = context.bindings.offload else { return Ok(launches) };
    for (stage, index) in plan.gates().into_iter().rev() {
        let first = launches.iter().position(|launch| launch.stage == stage && launch.reads_experts);
        match (first, launches.iter().rposition(|launch| launch.stage == stage + 1)) {
            (Some(first), Some(last)) if !plan.is_streamed(class) => {
                let layer = OffloadedLayer { stage, ..OffloadedLayer::new(context, index) };
                launches.splice(last + 1..last + 1, layer.after(class));
                launches.splice(first..first, layer.before(class)?);
            }
            (Some(_), Some(_)) | (None, None) => {}
            _ => return Err(Error::InvalidStep("the two stages of offloaded experts only run together")),
        }
    }
    Ok(launches)
}

pub(super) struct OffloadedLayer<'a> {
    context: Context<'a>,
    plan: &'a OffloadPlan,
    layer: &'a Layer,
    index: usize,
    /// One of its gate's stages.
    stage: usize,
}

impl<'a> OffloadedLayer<'a> {
    pub(super) fn new(context: Context<'a>, index: usize) -> Self {
        let plan = context.bindings.offload.expect("only offloaded models have such work");
        Self { context, plan, layer: &plan.layers[index], index, stage: plan.layers[index].stages[0] }
    }

    fn label(&self, stage: usize, part: &str) -> String {
        format!("{}.{part}", self.context.bindings.program.stages[stage].label)
    }

    fn routed(&self) -> (&'a Gate, Route, &'a Combine) {
        routed_at(self.context.bindings.program, self.stage).expect("the plan has such stages")
    }

    fn before(&self, class: StepClass) -> Result<[Launch; 3]> {
        let (stage, (gate, route, _), lowering) = (self.stage, self.routed(), Lowering::new(self.context, class));
        let ((input_shape, input, _), (shape, route)) =
            (lowering.input(gate.input)?, lowering.route(route, self.layer.experts())?);
        let Addresses { manifest, inputs, choices, shares, .. } = self.plan.addresses;
        let post = PostArgs {
            step: input.step,
            edge: input.edge,
            inputs,
            route: RouteArgs { experts: choices, shares, ..route },
        };
        let ask = Launch::new(&self.label(stage, "ask"), (offload::ask_for_experts(), [1, 1]), &self.place_args());
        Ok([
            Launch::new(&self.label(stage, "post"), (offload::post_rows(input_shape, shape), [class.rows, 1]), &post),
            Launch { stays_in_block: true, ..ask },
            self.fetch(manifest, FETCH_BLOCKS.min(self.context.target.processors)),
        ]
        .map(|launch| Launch { stage, ..launch }))
    }

    fn after(&self, class: StepClass) -> [Launch; 2] {
        let (Addresses { manifest, sums, .. }, lowering) = (self.plan.addresses, Lowering::new(self.context, class));
        let (stage, combine) = (self.stage + 1, self.routed().2);
        let (output, width) =
            (lowering.edge(combine.output), lowering.bindings.program.weight(combine.weight).rows as i32);
        let args = AddArgs { step: lowering.step(), manifest, sums, output, scale: combine.scale, width };
        let add = Launch::new(&self.label(stage, "add"), (offload::add_cpu_sums(), [class.rows, 1]), &args);
        [
            Launch::new(&self.label(stage, "await"), (offload::await_cpu(), [1, 1]), &self.link()),
            Launch { stays_in_block: true, ..add },
        ]
        .map(|launch| Launch { stage, ..launch })
    }

    pub(super) fn map(&self) -> Launch {
        Launch::new(&self.label(self.stage, "map"), (offload::map_experts(), [1, 1]), &self.place_args())
    }

    pub(super) fn cache(&self) -> Launch {
        let args = CacheArgs { manifest: self.plan.addresses.manifest, bytes: self.layer.slot_bytes() as u64 };
        Launch::new(&self.label(self.stage, "cache"), offload::cache_experts(self.layer.experts()), &args)
    }

    pub(super) fn prefetch(&self, manifest: Address) -> Launch {
        self.fetch(manifest, PREFETCH_BLOCKS.min(self.context.target.processors.div_ceil(4)))
    }

    pub(super) fn write_back(&self, manifest: Address, terms: [(Address, usize); 3]) -> Launch {
        let matrices = std::array::from_fn(|part| {
            let Some(weight) = self.layer.weights()[part] else { return WrittenMatrix::zeroed() };
            let weight = self.context.bindings.program.weight(weight);
            WrittenMatrix {
                terms: terms[part].0,
                codes: recoding(weight.format).map_or(0, |recoding| recoding.codes),
                term_count: terms[part].1 as u32,
                slot: self.layer.starts[part] as u32,
                destination: self.layer.source.starts()[part] as u32,
                words: (weight.rows * weight.row_bytes()).div_ceil(4) as u32,
                strip_words: (STRIP_ROWS * weight.row_bytes() / 4) as u32,
                packed_words: (strips::matrix_bytes(weight.format, STRIP_ROWS, weight.columns) / 4) as u32,
            }
        });
        let (args, grid) = (WriteBackArgs { manifest, matrices }, [2 * self.context.target.processors, 1]);
        Launch::new(&self.label(self.stage, "write_back"), (write_back_experts(), grid), &args)
    }

    /// Fetches the experts that a manifest lists.
    fn fetch(&self, manifest: Address, blocks: usize) -> Launch {
        let (Self { plan, layer, .. }, program) = (self, self.context.bindings.program);
        let mut formats = Vec::from_iter(
            plan.layers.iter().flat_map(Layer::weights).flatten().map(|weight| program.weight(weight).format),
        );
        formats.sort();
        formats.dedup();
        let matrices = std::array::from_fn(|part| {
            let Some(weight) = layer.weights()[part] else { return FetchedMatrix::zeroed() };
            let (weight, starts) = (program.weight(weight), [layer.source.starts()[part], layer.starts[part]]);
            FetchedMatrix::new(weight.format, &formats, [weight.rows, weight.columns], starts)
        });
        let tasks = matrices.iter().map(|matrix: &FetchedMatrix| matrix.tasks).sum();
        let args = FetchExpertsArgs { manifest, matrices, tasks, blocks: blocks as u32 };
        let function = offload::fetch_experts(&formats, plan.most_experts());
        Launch::new(&self.label(self.stage, "fetch"), (function, [blocks, 1]), &args)
    }

    fn link(&self) -> HostLink {
        let (Addresses { manifest, offered, .. }, Context { io, bindings, .. }) = (self.plan.addresses, self.context);
        HostLink { io, step: bindings.base, offered, manifest, layer: self.index as u32, ..Zeroable::zeroed() }
    }

    fn place_args(&self) -> PlaceArgs {
        let Bindings { base, layout, .. } = self.context.bindings;
        let table = |weight| base + layout.weight(weight).table.expect("experts have a table") as u64;
        PlaceArgs {
            link: self.link(),
            // A missing up matrix starts where the down matrix does, whose table thus gets its entries twice.
            tables: self.layer.weights().map(|weight| table(weight.unwrap_or(self.layer.combine.weight))),
            zeros: self.plan.addresses.zeros,
            starts: [0, 1, 2].map(|part| self.layer.starts[part] as u32),
            experts: self.layer.experts() as u32,
        }
    }
}
