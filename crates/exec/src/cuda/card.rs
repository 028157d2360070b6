//! A program that is loaded on a card: what batches and the megakernel both work with.

use std::sync::Arc;

use dwell_kernels::cuda::Target;
use dwell_runtime::{Buffer, Device, Queue};

use super::layout::Layout;
use super::library::Library;
use super::lower::Placed;
use super::offload::Offload;
use crate::{Capacity, Program, Result};

pub(super) struct Card {
    pub(super) program: Arc<Program>,
    pub(super) capacity: Capacity,
    pub(super) target: Target,
    pub(super) layout: Layout,
    pub(super) library: Library,
    pub(super) queue: Queue,
    /// All that `layout` places.
    pub(super) memory: Buffer,
    /// Present if experts live on the host.
    pub(super) offload: Option<Offload>,
}

impl Card {
    pub(super) fn device(&self) -> &Device {
        self.queue.device()
    }

    pub(super) fn address(&self, buffer: &Buffer) -> Result<u64> {
        Ok(buffer.device_address(self.device())?)
    }

    pub(super) fn placed(&self) -> Result<Placed<'_>> {
        let Self { program, layout, capacity, target, .. } = self;
        let (base, weave) = (self.address(&self.memory)?, self.offload.as_ref().map(|offload| &offload.weave));
        Ok(Placed { program, layout, base, capacity: *capacity, target: *target, weave })
    }
}
