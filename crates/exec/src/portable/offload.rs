//! The slots of offloaded experts, and the launches that fill them (see `wgsl/offload.wgsl`).

use dwell_circuit::WeightIdx;
use dwell_kernels::gpu::Address;
use dwell_kernels::gpu::offload::{ExpertPlace, Manifest};
use dwell_kernels::portable::matrix::LINE_BYTES;
use dwell_kernels::portable::wgsl::OFFLOAD;
use dwell_kernels::portable::{Array, Kernel, Span};

use super::lowering::{Limits, Lowering};
use crate::Result;
use crate::gpu::offload::layers::Layer;
use crate::gpu::offload::plan::OffloadPlan;

/// The blocks that copy one expert.
const COPY_BLOCKS: usize = 32;

const _: () = assert!(size_of::<Manifest>() == 16 && size_of::<ExpertPlace>() == 32, "the kernels count their words");

/// How the memory for experts is cut, so that each part is one binding and each slot lies within a part.
#[derive(Clone, Copy)]
pub(super) struct Parts {
    /// A part has the slots whose addresses are in so many bytes.
    reach: usize,
    /// Its size, with room for the last of those.
    pub(super) bytes: usize,
    pub(super) count: usize,
}

impl Parts {
    /// For addresses up to `bytes`, and slots of at most `slot`. The parts are equal, and as few as can be.
    pub(super) fn new(bytes: usize, slot: usize, limits: Limits) -> Self {
        let count = bytes.div_ceil((limits.binding_bytes.saturating_sub(slot) / LINE_BYTES).max(1) * LINE_BYTES).max(1);
        let reach = bytes.div_ceil(count * LINE_BYTES).max(1).saturating_mul(LINE_BYTES);
        Self { reach, bytes: reach.saturating_add(if count > 1 { slot } else { 0 }), count }
    }
}

/// One layer's offloaded experts.
#[derive(Clone, Copy)]
pub(super) struct Slots<'a> {
    plan: &'a OffloadPlan,
    layer: &'a Layer,
    pub(super) parts: Parts,
    pub(super) table: Span,
}

impl Slots<'_> {
    /// A part, and where a weight's matrix starts in a slot.
    pub(super) fn part(&self, part: usize, weight: WeightIdx) -> (Span, usize) {
        let index = self.layer.weights().iter().position(|&own| own == Some(weight)).expect("it is the layer's");
        let Array { first, stride, .. } = self.array();
        (Span { address: first.address + (part * stride) as u64, ..first }, self.layer.starts[index])
    }

    fn array(&self) -> Array {
        let Parts { bytes, count, .. } = self.parts;
        Array { first: Span { address: self.plan.addresses.manifest, bytes }, stride: bytes, count }
    }

    /// Where the CPU leaves its sums.
    pub(super) fn sums(&self) -> Address {
        self.plan.addresses.sums
    }

    pub(super) fn add_to<'k>(&self, kernel: &'k mut Kernel) -> &'k mut Kernel {
        kernel.include(OFFLOAD, "").value("part_lines", self.parts.reach / LINE_BYTES)
    }

    fn add_manifest<'k>(&self, kernel: &'k mut Kernel, manifest: Span) -> &'k mut Kernel {
        let first_line = (self.plan.addresses.manifest / LINE_BYTES as u64) as usize;
        self.add_to(kernel).declare_manifest().include(OFFLOAD, "manifest").read("manifest", "u32", manifest);
        kernel.value("first_line", first_line)
    }
}

impl<'a> Lowering<'a> {
    /// Those of the layer that has this weight, if it is offloaded.
    pub(super) fn slots(&self, weight: WeightIdx) -> Option<Slots<'a>> {
        let plan = self.bindings.offload?;
        Some(self.slots_of(plan.layers.iter().position(|layer| layer.weights().contains(&Some(weight)))?))
    }

    fn slots_of(&self, layer: usize) -> Slots<'a> {
        let plan = self.bindings.offload.expect("only offloaded models have such work");
        let (layer, bytes) = (&plan.layers[layer], (plan.addresses.end - plan.addresses.manifest) as usize);
        let table = self.bindings.layout.weight(layer.gate.gate).table.expect("experts have a table");
        let parts = Parts::new(bytes, plan.largest_slot(), self.limits);
        Slots { plan, layer, parts, table: self.span(table, 8 * layer.experts()) }
    }

    pub(super) fn map_experts(&mut self, layer: usize) -> Result<()> {
        let (slots, mut kernel) = (self.slots_of(layer), self.kernel());
        let bytes = size_of::<Manifest>() + slots.layer.experts() * size_of::<ExpertPlace>();
        slots.add_manifest(&mut kernel, Span { address: slots.plan.addresses.offered, bytes });
        kernel.include(OFFLOAD, "map").write("table", "vec2u", slots.table).value("experts", slots.layer.experts());
        self.launch(Some("map"), kernel)
    }

    /// `staged` has a manifest, and then the experts that it moves.
    pub(super) fn fetch_experts(&mut self, layer: usize, staged: Span) -> Result<()> {
        let slots = self.slots_of(layer);
        for (index, weight) in slots.layer.weights().into_iter().enumerate() {
            let Some(weight) = weight else { continue };
            let (matrices, mut kernel) = (self.matrices(weight)?, self.kernel());
            slots.add_manifest(&mut kernel, staged).include(OFFLOAD, "fetch").array(
                "parts",
                "u32",
                slots.array(),
                true,
            );
            kernel.value("manifest_address", staged.address as usize);
            kernel.value("source_start", slots.layer.source.starts()[index]);
            matrices
                .add_repacking(kernel.value("slot_start", slots.layer.starts[index] / LINE_BYTES), matrices.shape[1]);
            self.launch(Some("fetch"), kernel)?;
        }
        Ok(())
    }

    pub(super) fn cache_experts(&mut self, layer: usize) -> Result<()> {
        let (slots, mut kernel) = (self.slots_of(layer), self.kernel());
        slots.add_to(&mut kernel).include(OFFLOAD, "keep").read("table", "vec2u", slots.table);
        kernel.array("parts", "vec4u", slots.array(), true).value("slot_lines", slots.layer.slot_bytes() / LINE_BYTES);
        kernel.shape([COPY_BLOCKS, slots.layer.experts(), 1], 128);
        self.launch(Some("cache"), kernel)
    }
}
