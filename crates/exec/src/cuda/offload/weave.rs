//! The launches that go around a layer's experts. Nothing here touches a device.

use bytemuck::Zeroable;
use dwell_formats::Format;
use dwell_kernels::cuda::Function;
use dwell_kernels::cuda::args::{Address, RouteArgs};
use dwell_kernels::cuda::offload::{
    self, AddArgs, FetchExpertsArgs, FetchedMatrix, HostLink, KeepArgs, PlaceArgs, PostArgs,
};

use super::layers::Layer;
use crate::cuda::lower::{Launch, Placed};
use crate::cuda::step::StepClass;
use crate::{Error, Program, Result};

/// The blocks that fetch while nothing else runs. More would not fill the bus any better.
const FETCH_BLOCKS: usize = 32;

/// Where the kernels find what they share with the host.
#[derive(Clone, Copy, Default)]
pub(super) struct Addresses {
    pub(super) io: [u64; 4],
    /// On the card.
    pub(super) manifest: Address,
    pub(super) zeros: Address,
    /// In the host's memory.
    pub(super) offered: Address,
    pub(super) inputs: Address,
    pub(super) choices: Address,
    pub(super) shares: Address,
    pub(super) sums: Address,
}

pub(in crate::cuda) struct Weave {
    pub(super) layers: Vec<Layer>,
    pub(super) addresses: Addresses,
    /// A step of up to so many rows asks for each layer's experts. The host leads a larger one.
    pub(super) asking_rows: usize,
    formats: Vec<Format>,
}

impl Weave {
    /// One that is good for compiling, and not for running.
    pub(in crate::cuda) fn unplaced(program: &Program) -> Result<Self> {
        let layers = Layer::all(program)?;
        let is_used = |format: &Format| {
            layers.iter().flat_map(Layer::weights).any(|weight| program.weight(weight).format == *format)
        };
        let formats = Format::WEIGHTS.into_iter().filter(is_used).collect();
        Ok(Self { layers, addresses: Addresses::default(), asking_rows: usize::MAX, formats })
    }

    pub(in crate::cuda) fn is_streamed(&self, class: StepClass) -> bool {
        class.rows > self.asking_rows
    }

    /// The functions that only a step that the host leads has.
    pub(in crate::cuda) fn streaming_functions(&self) -> [Function; 2] {
        [offload::point_at_experts(), offload::keep_experts(0).0]
    }

    /// Puts the requests to the host around each layer's products, unless the host leads such a step.
    pub(in crate::cuda) fn around(
        &self,
        placed: &Placed<'_>,
        mut launches: Vec<Launch>,
        class: StepClass,
    ) -> Result<Vec<Launch>> {
        for (index, layer) in self.layers.iter().enumerate().rev() {
            let first = launches.iter().position(|launch| launch.stage == layer.stage && launch.reads_experts);
            match (first, launches.iter().rposition(|launch| launch.stage == layer.stage + 1)) {
                (Some(first), Some(last)) if !self.is_streamed(class) => {
                    launches.splice(last + 1..last + 1, self.after(placed, index, class));
                    launches.splice(first..first, self.before(placed, index, class)?);
                }
                (Some(_), Some(_)) | (None, None) => {}
                _ => return Err(Error::InvalidStep("the two stages of offloaded experts only run together")),
            }
        }
        Ok(launches)
    }

    fn before(&self, placed: &Placed<'_>, index: usize, class: StepClass) -> Result<[Launch; 3]> {
        let (layer, Addresses { manifest, inputs, choices, shares, .. }) = (&self.layers[index], self.addresses);
        let ((input_shape, input), (shape, route)) =
            (placed.input(layer.gate.input)?, placed.route(layer.route, layer.experts())?);
        let route = RouteArgs { experts: choices, shares, ..route };
        let post = PostArgs { step: placed.base, edge: input.edge, inputs, route };
        let launch = |part: &str| format!("{}.{part}", placed.program.stages[layer.stage].label);
        let ask = Launch::new(&launch("ask"), (offload::ask_for_experts(), [1, 1]), &self.place_args(placed, index));
        Ok([
            Launch::new(&launch("post"), (offload::post_rows(input_shape, shape), [class.rows, 1]), &post),
            Launch { stays_in_block: true, ..ask },
            self.fetch(placed, index, manifest, FETCH_BLOCKS),
        ]
        .map(|launch| Launch { stage: layer.stage, ..launch }))
    }

    fn after(&self, placed: &Placed<'_>, index: usize, class: StepClass) -> [Launch; 2] {
        let (Layer { stage, combine, .. }, Addresses { manifest, sums, .. }) = (&self.layers[index], self.addresses);
        let output = placed.base + placed.layout.edge(combine.output).expect("a stage's output has a place") as u64;
        let width = placed.program.weight(combine.weight).rows as i32;
        let args = AddArgs { step: placed.base, manifest, sums, output, scale: combine.scale, width };
        let label = |part: &str| format!("{}.{part}", placed.program.stages[stage + 1].label);
        let add = Launch::new(&label("add"), (offload::add_cpu_sums(), [class.rows, 1]), &args);
        [
            Launch::new(&label("await"), (offload::await_cpu(), [1, 1]), &self.link(placed, index)),
            Launch { stays_in_block: true, ..add },
        ]
        .map(|launch| Launch { stage: stage + 1, ..launch })
    }

    /// What comes before and after a layer's products in each turn of a step that the host leads.
    pub(super) fn turn(&self, placed: &Placed<'_>, index: usize) -> [Launch; 2] {
        let layer = &self.layers[index];
        let label = |part: &str| format!("{}.{part}", placed.program.stages[layer.stage].label);
        let keep = KeepArgs { manifest: self.addresses.manifest, bytes: layer.slot_bytes() as u64 };
        [
            Launch::new(&label("point"), (offload::point_at_experts(), [1, 1]), &self.place_args(placed, index)),
            Launch::new(&label("keep"), offload::keep_experts(layer.experts()), &keep),
        ]
    }

    /// Makes the moves of a manifest of a layer's experts, on up to so many blocks.
    pub(super) fn fetch(&self, placed: &Placed<'_>, index: usize, manifest: Address, blocks: usize) -> Launch {
        let (layer, blocks) = (&self.layers[index], blocks.min(placed.target.processors));
        let matrices = std::array::from_fn(|part| {
            let weight = placed.program.weight(layer.weights()[part]);
            let starts = [layer.source.starts()[part], layer.starts[part]];
            FetchedMatrix::new(weight.format, &self.formats, [weight.rows, weight.columns], starts)
        });
        let tasks = matrices.iter().map(|matrix: &FetchedMatrix| matrix.tasks).sum();
        let args = FetchExpertsArgs { manifest, matrices, tasks, blocks: blocks as u32 };
        let function = offload::fetch_experts(&self.formats, self.most_experts());
        Launch::new(&format!("{}.fetch", placed.program.stages[layer.stage].label), (function, [blocks, 1]), &args)
    }

    pub(super) fn most_experts(&self) -> usize {
        self.layers.iter().map(Layer::experts).max().unwrap_or(0)
    }

    fn link(&self, placed: &Placed<'_>, index: usize) -> HostLink {
        let Addresses { io, manifest, offered, .. } = self.addresses;
        HostLink { io, step: placed.base, offered, manifest, layer: index as u32, ..Zeroable::zeroed() }
    }

    fn place_args(&self, placed: &Placed<'_>, index: usize) -> PlaceArgs {
        let layer = &self.layers[index];
        let table = |weight| placed.base + placed.layout.weight(weight).table.expect("experts have a table") as u64;
        PlaceArgs {
            link: self.link(placed, index),
            tables: layer.weights().map(table),
            zeros: self.addresses.zeros,
            starts: [0, 1, 2].map(|part| layer.starts[part] as u32),
            experts: layer.experts() as u32,
        }
    }
}
