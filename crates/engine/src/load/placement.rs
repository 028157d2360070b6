//! Decides where a model goes, from its header and the memory that is free. Nothing is loaded.

use dwell_exec::Error::{HostCacheTooSmall, Read};
use dwell_exec::{Capacity, ExpertSizes, GpuBackend, HostMemory, HostStorage, Misses, Offloading, PAGE_TOKENS};
use dwell_runtime::{Compiler, Device, Engine as DeviceKind, Error as RuntimeError, GpuKind};

use super::fit::{self, Demand, ExpertBudget};
use crate::error::Cause;
use crate::speculation::MAX_DRAFT;
use crate::{DeviceChoice, EngineBuilder, Error, Event, ExecutorChoice, Result, Task};

/// The rows of a prefill step: enough to keep tensor cores busy on every expert, and to pay for streaming them all.
const GPU_ROWS: usize = 4096;
/// Larger steps gain the CPU little, and their arena counts towards peak memory.
const CPU_ROWS: usize = 512;
/// Such a GPU may be slow and drive a display, whose watchdog limits each launch.
const PORTABLE_ROWS: usize = 512;
/// Any back end tells the experts' sizes on the host.
pub(super) const STORED: GpuBackend = GpuBackend::CUDA;
/// GPU memory left for what the driver allocates later: loaded code, graphs, page tables and rounding.
const GPU_MARGIN: u64 = 256 << 20;
/// By default the KV cache on the CPU, and the store of idle prefixes, may each grow to this part of the free memory.
pub(super) const HOST_MEMORY_DIVISOR: u64 = 8;

/// What a plan needs to know of a GPU.
pub(super) struct GpuInfo {
    pub(super) name: String,
    pub(super) free: u64,
    /// What the driver has taken for this process already.
    pub(super) taken: u64,
    pub(super) backend: GpuBackend,
    /// Of a prefill step.
    pub(super) rows: usize,
    /// Whether its memory is the host's.
    pub(super) is_unified: bool,
}

impl GpuInfo {
    pub(super) fn of(device: &Device) -> Result<Self> {
        let (info, free) = (device.info(), device.free_memory()?);
        // The rest of what is in use is other programs'.
        let taken = info.total_memory.saturating_sub(free).min(Self::driver_bytes(info.processors));
        let (backend, rows) =
            if info.portable.is_some() { (GpuBackend::PORTABLE, PORTABLE_ROWS) } else { (GpuBackend::CUDA, GPU_ROWS) };
        let is_unified = info.portable.as_ref().is_some_and(|info| info.kind == GpuKind::Integrated);
        Ok(Self { name: info.name.clone(), free, taken, backend, rows, is_unified })
    }

    /// An NVIDIA card that is not there.
    pub(super) fn assumed(free: u64, processors: usize) -> Self {
        let (name, taken) = ("an assumed GPU".into(), Self::driver_bytes(processors));
        Self { name, free, taken, backend: GpuBackend::CUDA, rows: GPU_ROWS, is_unified: false }
    }

    /// At most what the driver takes for a process: its own code, and a stack for every thread that the card can hold.
    fn driver_bytes(processors: usize) -> u64 {
        (320 << 20) + processors as u64 * (2 << 20)
    }
}

/// A model's place on a card.
pub(super) struct OnGpu {
    pub(super) capacity: Capacity,
    pub(super) offloading: Option<Offloading>,
    pub(super) experts: Vec<ExpertSizes>,
    /// The bytes that the executor allocates, and those that are left to the driver.
    pub(super) allocated: u64,
    pub(super) driver: u64,
}

impl EngineBuilder {
    /// Runs `on_gpu` with the chosen GPU. `None` says to use the CPU.
    pub(super) fn try_gpu<T>(
        &self,
        report: &mut dyn FnMut(Event<'_>),
        on_gpu: impl FnOnce(Device, &mut dyn FnMut(Event<'_>)) -> Result<T>,
    ) -> Result<Option<T>> {
        if self.device == DeviceChoice::Cpu {
            return Ok(None);
        }
        match self.open_gpu(report).and_then(|gpu| on_gpu(gpu, report)) {
            Ok(outcome) => Ok(Some(outcome)),
            Err(error) if self.device != DeviceChoice::Auto => Err(error),
            Err(error) if is_absent(&error) => Ok(None),
            // The CPU is no answer to a user who has a GPU in mind.
            Err(error) if self.executor == ExecutorChoice::Megakernel || self.gpu_flag().is_some() => Err(error),
            Err(error) if has_a_better_answer(error.cause()) => Err(error),
            Err(error) => {
                report(Event::Warning(&format!("using the CPU, not the GPU: {error}")));
                Ok(None)
            }
        }
    }

    /// The GPU that was named, or else the best that can be used. With none, the error is CUDA's.
    pub(super) fn open_gpu(&self, report: &mut dyn FnMut(Event<'_>)) -> Result<Device> {
        if let Some((kind, ordinal)) = self.device.gpu() {
            return Ok(Device::open(kind, ordinal)?);
        }
        let cuda = Device::open(DeviceKind::Gpu, 0).map_err(Error::from);
        let no_compiler = cuda.is_ok().then(Compiler::find).and_then(|found| found.err()).map(Error::from);
        let fault = cuda.as_ref().err().or(no_compiler.as_ref());
        let Some(fault) = fault.filter(|_| self.executor != ExecutorChoice::Megakernel) else { return cuda };
        let Some(gpu) = DeviceChoice::instead_of_cuda() else { return cuda };
        if !is_absent(fault) {
            report(Event::Warning(&format!(
                "using {} as a {}, not through CUDA: {fault}",
                gpu.info().name,
                gpu.engine()
            )));
        }
        Ok(gpu)
    }

    /// A flag that was given, and means something only with a GPU.
    fn gpu_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--gpu-memory", self.gpu_memory),
            ("--expert-cache", self.expert_cache),
            ("--pin-budget", self.pin_budget),
        ];
        flags.into_iter().find_map(|(name, size)| size.map(|_| name))
    }

    pub(super) fn place_on_gpu(&self, card: &GpuInfo, context: usize) -> Result<OnGpu> {
        let program = self.unconverted_program();
        card.backend.check(&program)?;
        let experts = match card.backend.expert_sizes(&program) {
            Err(error) if self.expert_cache.is_some() => {
                return Err(Error::option(format!("{error}\nhelp: leave out --expert-cache")));
            }
            sizes => sizes.unwrap_or_default(),
        };
        let stored = experts.iter().map(|layer| (layer.experts * layer.stored) as u64).sum();
        // On unified memory, a copy on the host would hold the experts twice.
        let host_memory = self.host_memory.or(card.is_unified.then_some(0));
        let storage = match HostStorage::choose(stored, HostMemory::measure()?, self.pin_budget, host_memory) {
            HostStorage::Files { bytes, may_pin } if self.host_memory != Some(bytes) => {
                HostStorage::Files { bytes: bytes.max(least_host_cache(&experts)), may_pin }
            }
            storage => storage,
        };
        let misses = if self.is_deterministic { Misses::Fetched } else { Misses::Shared };
        let offloading = |ExpertBudget { cache, transit }| Offloading {
            cache_bytes: cache as usize,
            transit_bytes: transit as usize,
            storage,
            misses,
            threads: self.threads,
        };
        let allocated = |capacity, budget: Option<_>| {
            card.backend.memory_needed(&program, capacity, budget.map(offloading)).unwrap_or(u64::MAX)
        };
        let demand = Demand {
            wanted: self.capacity(context, card.rows),
            keeps_pages: self.cache_tokens.is_some(),
            experts: &experts,
            expert_cache: self.expert_cache,
            fetches_all: self.is_deterministic,
            needed: &|capacity, offloaded| {
                allocated(capacity, offloaded.then_some(ExpertBudget { cache: 0, transit: 0 }))
            },
        };

        let cap = self.gpu_memory.filter(|&cap| cap <= card.free.saturating_add(card.taken));
        let (budget, driver) = (cap.unwrap_or(card.free.saturating_add(card.taken)), card.taken + GPU_MARGIN);
        let fit = demand.fit(budget.saturating_sub(driver)).map_err(|least| Cause::GpuTooSmall {
            name: cap.is_none().then(|| card.name.clone()),
            needed: least.saturating_add(driver),
            budget,
            context,
            fitting: demand.longest_context(budget.saturating_sub(driver)),
            sequences: demand.fewer_sequences(budget.saturating_sub(driver)),
            expert_cache: self.expert_cache.filter(|&bytes| bytes > 0),
        })?;
        let offloading = fit.experts.map(offloading);
        if self.model.is_quantized_at_load() && offloading.is_some() && matches!(storage, HostStorage::Files { .. }) {
            return Err(Cause::HostMemoryQuantized.into());
        }
        if let (Some(_), HostStorage::Files { bytes, .. }) = (offloading, storage) {
            check_host_cache(&experts, bytes)?;
        }
        // The logits of drafted rows come out of the margin, so that they cost no rows, pages or experts.
        let capacity = self.with_outputs_for_drafts(fit.capacity);
        let [without, allocated] = [fit.capacity, capacity].map(|capacity| allocated(capacity, fit.experts));
        Ok(OnGpu { capacity, offloading, allocated, driver: driver.saturating_sub(allocated - without), experts })
    }

    pub(super) fn place_on_cpu(&self, context: usize, report: &mut dyn FnMut(Event<'_>)) -> Result<(Device, Capacity)> {
        if self.executor == ExecutorChoice::Megakernel {
            return Err(Cause::MegakernelOnCpu.into());
        }
        if let Some(flag) = self.gpu_flag() {
            report(Event::Warning(&format!("{flag} has no effect, since the model runs on the CPU")));
        }
        let device = self.threads.map_or_else(|| Device::open(DeviceKind::Cpu, 0), Device::cpu)?;
        let mut capacity = self.with_outputs_for_drafts(self.capacity(context, CPU_ROWS));
        if self.cache_tokens.is_none() {
            // Pages take memory only once they are used, but idle prefixes come to use them all.
            let page_bytes = self.costs(1).state_bytes_per_position.max(1) * PAGE_TOKENS as u64;
            let affordable = device.free_memory()? / HOST_MEMORY_DIVISOR / page_bytes;
            capacity.pages = capacity.pages.min(affordable as usize).max(capacity.pages_per_sequence());
        }
        Ok((device, capacity))
    }

    fn with_outputs_for_drafts(&self, capacity: Capacity) -> Capacity {
        let wanted = if self.speculates() { 1 + MAX_DRAFT } else { 1 };
        Capacity { outputs: wanted.clamp(capacity.outputs, capacity.rows), ..capacity }
    }

    fn capacity(&self, context: usize, rows: usize) -> Capacity {
        let capacity = match self.model.task() {
            Task::Generate => fit::capacity(self.sequences, context, rows, self.outputs),
            _ => fit::packed_capacity(context, rows, self.model.outline().signature().is_bidirectional),
        };
        Capacity { pages: self.cache_tokens.map_or(capacity.pages, |tokens| tokens.div_ceil(PAGE_TOKENS)), ..capacity }
    }
}

pub(super) fn least_host_cache(experts: &[ExpertSizes]) -> u64 {
    let most = |size: fn(&ExpertSizes) -> usize| experts.iter().map(size).max().unwrap_or(0) as u64;
    most(|layer| layer.top_k) * most(|layer| layer.stored)
}

/// Refuses, before anything is loaded, a host cache that cannot hold one token's experts of a layer.
pub(super) fn check_host_cache(experts: &[ExpertSizes], bytes: u64) -> Result<()> {
    let needed = least_host_cache(experts);
    if bytes < needed { Err(HostCacheTooSmall { bytes, needed }.into()) } else { Ok(()) }
}

/// Whether less context or fewer sequences would fit the GPU, or the CPU would fail in the same way.
fn has_a_better_answer(cause: &Cause) -> bool {
    match cause {
        Cause::GpuTooSmall { fitting, sequences, .. } => fitting.or(*sequences).is_some(),
        cause => matches!(cause, Cause::Exec(Read(_) | HostCacheTooSmall { .. })),
    }
}

/// Whether the error says that the machine has no GPU.
pub(super) fn is_absent(error: &Error) -> bool {
    matches!(error.cause(), Cause::Runtime(RuntimeError::DriverMissing { .. } | RuntimeError::NoDevice { .. }))
}
