//! A program that is loaded on a GPU: what batches and the megakernel both work with.

use std::sync::Arc;

use dwell_runtime::{Buffer, Device, Queue};

use super::backend::{Backend, Bindings, Command, Kernels, Work};
use super::class::StepClass;
use super::layout::Layout;
use super::offload::Offload;
use super::sampling::GpuSampler;
use crate::{Capacity, Program, Result};

pub(super) struct GpuModel {
    pub(super) backend: &'static dyn Backend,
    pub(super) program: Arc<Program>,
    pub(super) capacity: Capacity,
    pub(super) layout: Layout,
    pub(super) kernels: Box<dyn Kernels>,
    pub(super) queue: Queue,
    /// All that `layout` places.
    pub(super) memory: Buffer,
    /// Present if experts live on the host.
    pub(super) offload: Option<Offload>,
}

impl GpuModel {
    pub(super) fn device(&self) -> &Device {
        self.queue.device()
    }

    pub(super) fn address(&self, buffer: &Buffer) -> Result<u64> {
        Ok(buffer.device_address(self.device())?)
    }

    pub(super) fn bindings(&self) -> Result<Bindings<'_>> {
        let (base, offload) = (self.address(&self.memory)?, self.offload.as_ref().map(|offload| &offload.plan));
        Ok(Bindings { program: &self.program, capacity: self.capacity, layout: &self.layout, base, offload })
    }

    /// `buffers` are those that the work gives addresses of.
    pub(super) fn prepare(&self, work: Work<'_>, queue: &Queue, buffers: &[&Buffer]) -> Result<Vec<Command>> {
        let experts = self.offload.iter().flat_map(Offload::buffers);
        let buffers = Vec::from_iter([&self.memory].into_iter().chain(buffers.iter().copied()).chain(experts));
        // SAFETY: every other address is of the layout, which is sized for the capacity, or of the offloaded experts'
        // memory, which this holds. What a kernel indexes with at run time is a checked step, a checked page table,
        // an expert that it chose itself, or a slot that the host gave it.
        unsafe { self.kernels.prepare(self.bindings()?, work, queue, &buffers) }
    }

    pub(super) fn sampler(&self, class: StepClass) -> Result<GpuSampler> {
        GpuSampler::new(self.backend, self.device(), self.program.logit_count(class.kind), class)
    }
}
