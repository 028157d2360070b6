//! What a back end needs to know of offloaded experts.

use std::time::Duration;

use dwell_kernels::gpu::Address;

use super::layers::Layer;
use crate::gpu::class::StepClass;
use crate::gpu::sizes::Sizes;
use crate::{Program, Result};

/// How long a kernel waits for the host, which may be reading a slow disk.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

/// Where the kernels find what they share with the host.
#[derive(Clone, Copy, Default)]
pub(crate) struct Addresses {
    /// On the GPU.
    pub(crate) manifest: Address,
    pub(crate) zeros: Address,
    /// The end of the slots.
    pub(crate) end: Address,
    /// In the host's memory.
    pub(crate) offered: Address,
    pub(crate) inputs: Address,
    pub(crate) choices: Address,
    pub(crate) shares: Address,
    pub(crate) sums: Address,
}

pub(crate) struct OffloadPlan {
    pub(crate) layers: Vec<Layer>,
    pub(crate) addresses: Addresses,
    /// A step of up to so many rows asks for each layer's experts. The host streams them to a larger one.
    pub(super) request_rows: usize,
    /// Whether kernels cannot call the host, so that a step pauses to ask.
    pub(super) pauses_to_ask: bool,
}

impl OffloadPlan {
    /// One with no addresses yet.
    pub(crate) fn new(sizes: &dyn Sizes, program: &Program) -> Result<Self> {
        let layers = Layer::all(sizes, program)?;
        Ok(Self { layers, addresses: Addresses::default(), request_rows: usize::MAX, pauses_to_ask: false })
    }

    /// The same layers, with no slots, and with this for the addresses that kernels are bound to.
    pub(crate) fn at(&self, address: Address) -> Self {
        let addresses =
            Addresses { manifest: address, end: address, sums: address, offered: address, ..self.addresses };
        Self { layers: self.layers.clone(), addresses, ..*self }
    }

    pub(crate) fn is_streamed(&self, class: StepClass) -> bool {
        class.rows > self.request_rows
    }

    /// Each gate's stage and its layer, in the order in which they run.
    pub(crate) fn gates(&self) -> Vec<(usize, usize)> {
        let layers = self.layers.iter().enumerate();
        let mut gates =
            Vec::from_iter(layers.flat_map(|(index, layer)| layer.stages.iter().map(move |&stage| (stage, index))));
        gates.sort_unstable();
        gates
    }

    pub(crate) fn largest_slot(&self) -> usize {
        self.layers.iter().map(Layer::slot_bytes).max().unwrap_or(0)
    }

    pub(crate) fn most_experts(&self) -> usize {
        self.layers.iter().map(Layer::experts).max().unwrap_or(0)
    }
}
