//! Putting a model on a device: the options, the choice of sizes and places that they lead to, and the load itself.

mod builder;
mod choice;
mod drafter;
mod fit;
mod host_limit;
mod memory;
mod placement;
mod plan;
mod portable;
mod predict;
mod sharing;
mod step_time;

use dwell_exec::{
    CacheBytes, CpuExecutor, Decoder, Executor, GpuExecutor, GpuOptions, HostMemory, HostStorage, Loading, PAGE_TOKENS,
    Program,
};
use dwell_runtime::{Compiler, Device, Engine as DeviceKind};

pub use self::builder::EngineBuilder;
pub use self::choice::{DeviceChoice, ExecutorChoice, Speculation};
use self::placement::{GpuInfo, HOST_MEMORY_DIVISOR, OnGpu, STORED};
pub use self::plan::{GpuMemory, Home, HostMemoryUse, LayerPlan, Plan};
use crate::encoding::Packer;
use crate::error::Cause;
use crate::measure::Feeder;
use crate::prefix_cache::{DiskCache, disk};
use crate::runner::{DrafterInfo, ModelRunner};
use crate::scheduler::Scheduler;
use crate::speculation::DraftLengths;
use crate::{Engine, Event, Model, Result};

impl EngineBuilder {
    /// Opens the device and readies the model on it. If a GPU has too little memory even with the experts on the host,
    /// the error says what would fit.
    pub fn load(self, mut report: impl FnMut(Event<'_>)) -> Result<Engine> {
        self.model.check_downloaded()?;
        self.draft_model.iter().try_for_each(Model::check_downloaded)?;
        let context = self.check(&mut report)?;
        #[cfg(feature = "testing")]
        if let Some(script) = &self.script {
            let (device, capacity) = self.place_on_cpu(context, &mut report)?;
            let executor = crate::testing::Scripted::new(script.clone(), capacity, self.model.vocabulary());
            return self.finish(Box::new(executor), device, DeviceChoice::Cpu, &mut report);
        }
        let on_gpu = self.try_gpu(&mut report, |gpu, report| {
            // Before any weight is read.
            if gpu.engine() == DeviceKind::Gpu {
                Compiler::find()?;
            }
            let card = GpuInfo::of(&gpu)?;
            self.with_drafter(Some(&card), context, report)?.on_gpu(gpu, &card, context, report)
        })?;
        if let Some(engine) = on_gpu {
            return Ok(engine);
        }
        let (builder, context) = self.for_cpu(HostMemory::measure()?, context, &mut report)?;
        builder.on_cpu(context, &mut report)
    }

    fn on_cpu(&self, context: usize, report: &mut dyn FnMut(Event<'_>)) -> Result<Engine> {
        let (device, capacity) = self.place_on_cpu(context, report)?;
        let program = self.program(report)?;
        let homes = vec![self.home_on_cpu(); STORED.expert_sizes(&program).map_or(0, |layers| layers.len())];
        let host_memory = self.parts_on_cpu(capacity, expert_bytes(&program));
        let cache_bytes = self.host_memory.map(|_| host_memory.experts);
        let executor = match self.host_memory {
            Some(bytes) => CpuExecutor::with_host_cache(&program, &device, capacity, bytes)
                .inspect(|_| warn_of_a_large_cache(&device, cache_bytes.unwrap_or(bytes), report)),
            None => CpuExecutor::new(program, &device, capacity),
        };
        let executor = executor.map_err(|error| match error {
            dwell_exec::Error::Runtime(dwell_runtime::Error::OutOfMemory { len, .. }) => {
                let kv_bytes = self.costs(1).state_bytes_per_position * (capacity.pages * PAGE_TOKENS) as u64;
                match cache_bytes {
                    Some(bytes) if bytes >= kv_bytes => Cause::HostCacheTooLarge { bytes },
                    _ => Cause::HostTooSmall {
                        len,
                        context,
                        sequences: self.sequences,
                        has_cache: cache_bytes.is_some(),
                    },
                }
            }
            error => Cause::Exec(error),
        })?;
        Ok(Engine { homes, host_memory, ..self.finish(Box::new(executor), device, DeviceChoice::Cpu, report)? })
    }

    fn on_gpu(
        &self,
        device: Device,
        card: &GpuInfo,
        context: usize,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Result<Engine> {
        let placed = self.place_on_gpu(card, context)?;
        let (gpu_memory, host_memory) = self.parts_on_gpu(&placed);
        let OnGpu { capacity, offloading, experts, .. } = placed;
        // Experts are quantised straight into their banks, so that there is no second copy.
        let program = if offloading.is_some() { self.unconverted_program() } else { self.program(report)? };
        let decoder = match self.executor {
            ExecutorChoice::Auto => Decoder::Auto,
            ExecutorChoice::Megakernel => Decoder::Megakernel,
            ExecutorChoice::Batch => Decoder::Batch,
        };
        let options = GpuOptions { decoder, offloading, ..GpuOptions::new(capacity) };
        let executor = GpuExecutor::new(program, card.backend, &device, options, &mut |loading| match loading {
            Loading::Compiling => report(Event::Compiling),
            Loading::Warning(text) => report(Event::Warning(text)),
            Loading::Banking { done, total } => report(Event::ReadingExperts { done, total }),
            Loading::Uploading { done, total } => report(Event::Uploading { done, total }),
        })?;
        let chosen =
            if executor.decoder() == Decoder::Batch { ExecutorChoice::Batch } else { ExecutorChoice::Megakernel };
        let homes = match offloading.map(|offloading| offloading.storage) {
            None => vec![Home::Gpu; experts.len()],
            Some(HostStorage::Files { .. }) => vec![Home::Files; experts.len()],
            Some(HostStorage::Banks { .. }) => executor.residencies().into_iter().map(Home::Host).collect(),
        };
        let choice = DeviceChoice::of(device.engine(), device.ordinal());
        let mut engine = self.finish(Box::new(executor), device, choice, report)?;
        // With offloading, a step's misses take longer than its preparation, and would be counted.
        if offloading.is_none() {
            engine.runner.warm_up_drafts()?;
        }
        Ok(Engine { executor: chosen, homes, gpu_memory: Some(gpu_memory), host_memory, ..engine })
    }

    fn finish(
        &self,
        executor: Box<dyn Executor>,
        device: Device,
        device_choice: DeviceChoice,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Result<Engine> {
        // Half of the store is for states, and a second turn is cached only if that holds one.
        let for_one_state = 2 * executor.cache_bytes().state as u64;
        let spill_bytes = match self.spill_memory {
            Some(bytes) => bytes,
            None => {
                let free = if device_choice == DeviceChoice::Cpu {
                    device.free_memory()
                } else {
                    Device::cpu(1)?.free_memory()
                }?;
                (free / HOST_MEMORY_DIVISOR).max((2 * for_one_state).min(free / 2))
            }
        };
        if spill_bytes < for_one_state && (spill_bytes > 0 || self.cache_dir.is_some()) {
            report(Event::Warning(&format!(
                "every chat turn will prefill the whole conversation: too little memory to cache the model's state\n\
                 help: give --spill-memory {}MiB or more",
                for_one_state.div_ceil(1 << 20)
            )));
        }
        let drafter = self.with_drafter.as_ref().and_then(|both| DrafterInfo::of(&both.unconverted()));
        let [both, model] = [self.costs(1), self.model.costs(1)].map(|costs| costs.bytes_per_token as f32);
        let draft_lengths = self.speculates().then(|| DraftLengths::new(self.draft_tokens, both / model - 1.0));
        let mut scheduler = Scheduler::new(&*executor, spill_bytes, draft_lengths);
        scheduler.disk = self.disk_cache(&device, executor.cache_bytes(), report);
        Ok(Engine {
            model: self.model.clone(),
            scheduler,
            packer: Packer::new(&self.model),
            feeder: Feeder::new(executor.capacity()),
            runner: ModelRunner::new(executor, self.model.outline().signature().width, drafter),
            spill_bytes,
            device_name: describe(&device),
            device,
            device_choice,
            executor: ExecutorChoice::Batch,
            homes: Vec::new(),
            gpu_memory: None,
            host_memory: HostMemoryUse::default(),
        })
    }

    fn disk_cache(&self, device: &Device, sizes: CacheBytes, report: &mut dyn FnMut(Event<'_>)) -> Option<DiskCache> {
        let dir = self.cache_dir.as_ref()?;
        let checkpoints = [&self.model].into_iter().chain(&self.draft_model).map(Model::checkpoint);
        let identity = disk::identity(checkpoints, &self.unconverted_program(), &device.info().name, sizes);
        let warn = |error| report(Event::Warning(&format!("cannot keep prefixes in {}: {error}", dir.path.display())));
        identity.and_then(|identity| DiskCache::new(dir, identity, sizes)).map_err(warn).ok()
    }
}

/// A device in words.
fn describe(device: &Device) -> String {
    let info = device.info();
    match (device.engine(), info.processors) {
        (DeviceKind::Cpu, 1) => format!("{} (1 thread)", info.name),
        (DeviceKind::Cpu, threads) => format!("{} ({threads} threads)", info.name),
        _ => info.name.clone(),
    }
}

fn expert_bytes(program: &Program) -> u64 {
    let experts = program.weights().iter().filter(|weight| weight.matrices.len() > 1);
    experts.flat_map(|weight| &weight.matrices).map(|matrix| matrix.len() as u64).sum()
}

/// A cache takes memory only as it fills, so one that is too large would fail long after the load.
fn warn_of_a_large_cache(device: &Device, full: u64, report: &mut dyn FnMut(Event<'_>)) {
    if let Some(free) = device.free_memory().ok().filter(|&free| free < full) {
        report(Event::Warning(&format!(
            "the cache of experts can grow to {} MiB, but only {} MiB of memory are free\nhelp: lower --host-memory",
            full >> 20,
            free >> 20
        )));
    }
}
