//! A model on a device.

use std::fmt;
use std::sync::Arc;

use dwell_exec::Capacity;
use dwell_runtime::Device;

use crate::encoding::Packer;
use crate::measure::Feeder;
use crate::runner::ModelRunner;
use crate::scheduler::Scheduler;
use crate::{
    DeviceChoice, EngineBuilder, ExecutorChoice, ExpertCounts, ExpertStatus, GpuMemory, Home, HostMemoryUse, Model,
    Result, Status,
};

/// A model loaded on a device, with its KV cache.
pub struct Engine {
    pub(crate) model: Model,
    pub(crate) runner: ModelRunner,
    /// The feeder and the scheduler use the same KV pages, so each is cleared before the other runs.
    pub(crate) feeder: Feeder,
    pub(crate) scheduler: Scheduler,
    /// It takes the scheduler's place if the model embeds or reranks.
    pub(crate) packer: Packer,
    pub(crate) spill_bytes: u64,
    pub(crate) device: Device,
    /// Never [`DeviceChoice::Auto`].
    pub(crate) device_choice: DeviceChoice,
    pub(crate) device_name: String,
    pub(crate) executor: ExecutorChoice,
    pub(crate) homes: Vec<Home>,
    pub(crate) gpu_memory: Option<GpuMemory>,
    pub(crate) host_memory: HostMemoryUse,
}

impl Engine {
    /// Loads a model on a GPU that can run it, or else on the CPU.
    pub fn load(model: &Model) -> Result<Self> {
        Self::builder(model).load(|_| {})
    }

    /// As [`load`](Self::load), with options, progress and warnings.
    pub fn builder(model: &Model) -> EngineBuilder {
        EngineBuilder::new(model)
    }

    /// The loaded model, which builds prompts.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        &self.device_name
    }

    /// The executor for single-sequence decoding: the megakernel or a batch, never [`ExecutorChoice::Auto`].
    pub fn executor(&self) -> ExecutorChoice {
        self.executor
    }

    /// The context length: the most tokens of a prompt and its reply together, or of an [`Input`](crate::Input).
    pub fn context(&self) -> usize {
        let Capacity { context, rows, .. } = self.capacity();
        if self.model.outline().signature().is_bidirectional { context.min(rows) } else { context }
    }

    /// Where each layer's experts live. A residency is the class achieved, which may be weaker than the one planned.
    pub fn homes(&self) -> &[Home] {
        &self.homes
    }

    /// The expert cache's counters since the load, if there is a cache [on the GPU](EngineBuilder::expert_cache) or [on
    /// the host](EngineBuilder::host_memory).
    pub fn expert_counts(&self) -> Option<ExpertCounts> {
        self.runner.inspect().expert_counts()
    }

    pub(crate) fn expert_map(&self) -> Option<Arc<[Vec<ExpertStatus>]>> {
        self.runner.inspect().expert_map().map(Arc::from)
    }

    pub(crate) fn capacity(&self) -> Capacity {
        self.runner.inspect().capacity()
    }

    pub(crate) fn status(&self) -> Status {
        let Self { gpu_memory, host_memory, .. } = *self;
        let status = self.scheduler.status();
        let running = status.running + self.packer.running();
        Status { experts: self.expert_counts(), gpu_memory, host_memory, running, ..status }
    }

    /// Sends the pending parts to their readers.
    pub(crate) fn flush(&mut self) {
        self.scheduler.flush();
        self.packer.flush();
    }

    /// Aborts every sequence and any step in flight.
    pub(crate) fn abort_all(&mut self) {
        self.scheduler.abort_all(&mut self.runner);
        self.scheduler.flush();
    }

    pub(crate) fn reset_prefix_cache(&mut self) {
        self.abort_all();
        self.scheduler = Scheduler::new(self.runner.inspect(), self.spill_bytes, self.scheduler.draft_lengths.take());
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("model", &self.model).field("device", &self.device_name).finish_non_exhaustive()
    }
}
