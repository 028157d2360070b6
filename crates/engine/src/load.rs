//! Choosing a device, and putting a model on it.

use dwell_exec::{Capacity, CpuExecutor, CudaExecutor, CudaOptions, Decoder, Executor, Loading, PAGE_TOKENS, Program};
use dwell_runtime::{Compiler, Device, Engine as DeviceKind, Error as RuntimeError};

use crate::feeder::Feeder;
use crate::fit::{self, Keep};
use crate::scheduler::Scheduler;
use crate::stepper::Stepper;
use crate::testing::{Script, Scripted};
use crate::{DeviceChoice, Engine, Error, Event, ExecutorChoice, Model, Result};

/// The rows of a prefill step: enough to keep tensor cores busy on every expert.
const GPU_ROWS: usize = 4096;
/// Larger steps gain the CPU little, and their arena counts towards peak memory.
const CPU_ROWS: usize = 512;
/// GPU memory left for what the driver allocates: loaded code, graphs and rounding.
const GPU_MARGIN: u64 = 256 << 20;
/// Beyond this, an `f32` no longer tells one position from the next.
const MAX_CONTEXT: usize = 1 << 24;
/// The rows of the smallest step that a card short of memory is left with.
const MAX_SEQUENCES: usize = 256;
/// By default the KV cache on the CPU, and the store of idle prefixes, may each grow to this part of the free memory.
const HOST_MEMORY_DIVISOR: u64 = 8;

/// Options for loading an [`Engine`].
#[derive(Clone)]
#[must_use]
pub struct EngineBuilder {
    model: Model,
    device: DeviceChoice,
    executor: ExecutorChoice,
    threads: Option<usize>,
    sequences: usize,
    context: Option<usize>,
    outputs: usize,
    host_memory: Option<u64>,
    cache_tokens: Option<usize>,
    spill_memory: Option<u64>,
    script: Option<Script>,
}

impl EngineBuilder {
    pub(crate) fn new(model: &Model) -> Self {
        Self {
            model: model.clone(),
            device: DeviceChoice::Auto,
            executor: ExecutorChoice::Auto,
            threads: None,
            sequences: 1,
            context: None,
            outputs: 1,
            host_memory: None,
            cache_tokens: None,
            spill_memory: None,
            script: None,
        }
    }

    /// Where to run.
    pub fn device(mut self, device: DeviceChoice) -> Self {
        self.device = device;
        self
    }

    /// What decodes a lone sequence. Asking for the megakernel rules out the CPU.
    pub fn executor(mut self, executor: ExecutorChoice) -> Self {
        self.executor = executor;
        self
    }

    /// The most requests that a [`Service`](crate::Service) runs at once, and the sequences that [`Engine::benchmark`]
    /// runs: from 1, the default, to 256.
    pub fn sequences(mut self, count: usize) -> Self {
        self.sequences = count;
        self
    }

    /// The threads to use on the CPU. The default is one for each physical core.
    pub fn threads(mut self, count: usize) -> Self {
        self.threads = Some(count);
        self
    }

    /// The most tokens of a prompt and its reply together. The default is the model's own up to 32,768, or fewer if a
    /// GPU lacks the memory.
    pub fn context(mut self, tokens: usize) -> Self {
        self.context = Some(tokens);
        self
    }

    /// The size of the KV cache, which all sequences and idle prefixes share: at least one context. The default is a
    /// context for each sequence, as far as the GPU's free memory goes, or an eighth of the CPU's.
    pub fn cache_tokens(mut self, tokens: usize) -> Self {
        self.cache_tokens = Some(tokens);
        self
    }

    /// The most bytes of the host's memory that keep prefixes which the KV cache has no room for, and the states from
    /// which recurrent and windowed layers resume. The default is an eighth of the free memory.
    pub fn spill_memory(mut self, bytes: u64) -> Self {
        self.spill_memory = Some(bytes);
        self
    }

    /// The most tokens of one step that get logits. Only [`Engine::score`] gains from more than the default, 1.
    pub fn outputs(mut self, count: usize) -> Self {
        self.outputs = count.max(1);
        self
    }

    /// Reads experts from the model's files as they are chosen, into a cache of at most this many bytes, so that a
    /// model larger than memory runs. Results do not change. It needs the CPU, which [`DeviceChoice::Auto`] then means,
    /// and a mixture of experts that is not quantised at load.
    pub fn host_memory(mut self, bytes: u64) -> Self {
        self.host_memory = Some(bytes);
        self
    }

    /// Opens the device and readies the model on it.
    pub fn load(self, mut report: impl FnMut(Event<'_>)) -> Result<Engine> {
        let trained = self.model.context_length();
        let default = self.model.default_context().min(self.cache_tokens.unwrap_or(usize::MAX));
        let context = self.context.unwrap_or(default);
        if !(1..=MAX_CONTEXT).contains(&context) {
            return Err(Error::InvalidOption(format!(
                "a context of {context} tokens is out of range\nhelp: this model takes up to {trained}"
            )));
        }
        if !(1..=MAX_SEQUENCES).contains(&self.sequences) {
            return Err(Error::InvalidOption(format!(
                "an engine takes from 1 to {MAX_SEQUENCES} sequences, not {}",
                self.sequences
            )));
        }
        if let Some(tokens) = self.cache_tokens.filter(|tokens| !(context..=MAX_CONTEXT).contains(tokens)) {
            return Err(Error::InvalidOption(format!(
                "a KV cache of {tokens} tokens is out of range\nhelp: give it from the context, {context}, to {MAX_CONTEXT}"
            )));
        }
        if context > trained {
            report(Event::Warning(&format!(
                "the context of {context} tokens is longer than the {trained} that the model was trained for"
            )));
        }
        if self.script.is_some() {
            return self.on_cpu(context, &mut report);
        }
        if self.host_memory.is_some() {
            self.check_host_memory()?;
            return self.on_cpu(context, &mut report);
        }
        match self.device {
            DeviceChoice::Cpu => self.on_cpu(context, &mut report),
            DeviceChoice::Cuda(ordinal) => self.on_gpu(ordinal, context, &mut report),
            DeviceChoice::Auto => self.on_gpu(0, context, &mut report).or_else(|error| {
                if !matches!(error, Error::Runtime(RuntimeError::DriverMissing { .. } | RuntimeError::NoDevice { .. }))
                {
                    if self.executor == ExecutorChoice::Megakernel {
                        return Err(error);
                    }
                    report(Event::Warning(&format!("using the CPU, not the GPU: {error}")));
                }
                self.on_cpu(context, &mut report)
            }),
        }
    }

    pub(crate) fn script(self, script: Script) -> Self {
        Self { script: Some(script), ..self }
    }

    /// Loads again what gave this engine, on the same device and with the same context, or else fails.
    pub(crate) fn like(self, engine: &Engine) -> Self {
        self.device(engine.device_choice).executor(engine.executor).context(engine.context())
    }

    fn capacity(&self, context: usize, rows: usize) -> Capacity {
        let capacity = fit::capacity(self.sequences, context, rows, self.outputs);
        Capacity { pages: self.cache_tokens.map_or(capacity.pages, |tokens| tokens.div_ceil(PAGE_TOKENS)), ..capacity }
    }

    fn check_host_memory(&self) -> Result<()> {
        if matches!(self.device, DeviceChoice::Cuda(_)) || self.executor == ExecutorChoice::Megakernel {
            Err(Error::HostMemoryOnGpu)
        } else if self.model.is_quantized_at_load() {
            Err(Error::HostMemoryQuantized)
        } else {
            Ok(())
        }
    }

    fn on_cpu(&self, context: usize, report: &mut dyn FnMut(Event<'_>)) -> Result<Engine> {
        if self.executor == ExecutorChoice::Megakernel {
            return Err(Error::MegakernelOnCpu);
        }
        let device = self.threads.map_or_else(|| Device::open(DeviceKind::Cpu, 0), Device::cpu)?;
        let program = self.model.program(report);
        let mut capacity = self.capacity(context, CPU_ROWS);
        if self.cache_tokens.is_none() {
            // Pages take memory only once they are used, but idle prefixes come to use them all.
            let page_bytes = self.model.plan(1).state_bytes_per_position.max(1) * PAGE_TOKENS as u64;
            let affordable = device.free_memory()? / HOST_MEMORY_DIVISOR / page_bytes;
            capacity.pages = capacity.pages.min(affordable as usize).max(capacity.pages_per_sequence());
        }
        let executor: Box<dyn Executor> = match (&self.script, self.host_memory) {
            (Some(script), _) => Box::new(Scripted::new(script.clone(), capacity, program.vocabulary())),
            (None, Some(bytes)) => {
                let executor = CpuExecutor::with_host_cache(&program, &device, capacity, bytes)?;
                warn_of_a_large_cache(&program, &device, bytes, report);
                Box::new(executor)
            }
            (None, None) => Box::new(CpuExecutor::new(program, &device, capacity)?),
        };
        let name = match device.info().processors {
            1 => format!("{} (1 thread)", device.info().name),
            threads => format!("{} ({threads} threads)", device.info().name),
        };
        self.finish(executor, ExecutorChoice::Batch, (device, DeviceChoice::Cpu, name))
    }

    fn on_gpu(&self, ordinal: usize, context: usize, report: &mut dyn FnMut(Event<'_>)) -> Result<Engine> {
        let device = Device::open(DeviceKind::Gpu, ordinal)?;
        let compiler = Compiler::find()?;
        let program = self.model.program(report);
        CudaExecutor::check(&program)?;
        let (name, free) = (device.info().name.clone(), device.free_memory()?);
        let needed = |capacity| {
            CudaExecutor::memory_needed(&program, capacity, None).unwrap_or(u64::MAX).saturating_add(GPU_MARGIN)
        };
        let wanted = self.capacity(context, GPU_ROWS);
        let keep = Keep { context: self.context.is_some(), pages: self.cache_tokens.is_some() };
        let capacity = fit::shrink(wanted, keep, |capacity| needed(capacity) <= free).map_err(|least| {
            Error::GpuTooSmall { name: name.clone(), needed: needed(least), free, context: least.context }
        })?;
        let decoder = match self.executor {
            ExecutorChoice::Auto => Decoder::Auto,
            ExecutorChoice::Megakernel => Decoder::Megakernel,
            ExecutorChoice::Batch => Decoder::Batch,
        };
        let options = CudaOptions { decoder, ..CudaOptions::new(capacity) };
        let executor = CudaExecutor::new(program, &device, &compiler, options, &mut |loading| match loading {
            Loading::Compiling => report(Event::Compiling),
            Loading::Warning(text) => report(Event::Warning(text)),
            Loading::Banking { done, total } | Loading::Uploading { done, total } => {
                report(Event::Uploading { done, total })
            }
        })?;
        let chosen =
            if executor.decoder() == Decoder::Batch { ExecutorChoice::Batch } else { ExecutorChoice::Megakernel };
        self.finish(Box::new(executor), chosen, (device, DeviceChoice::Cuda(ordinal), name))
    }

    fn finish(
        &self,
        executor: Box<dyn Executor>,
        chosen: ExecutorChoice,
        (device, device_choice, device_name): (Device, DeviceChoice, String),
    ) -> Result<Engine> {
        let spill_bytes = match self.spill_memory {
            Some(bytes) => bytes,
            None if device_choice == DeviceChoice::Cpu => device.free_memory()? / HOST_MEMORY_DIVISOR,
            None => Device::cpu(1)?.free_memory()? / HOST_MEMORY_DIVISOR,
        };
        Ok(Engine {
            model: self.model.clone(),
            scheduler: Scheduler::new(&*executor, spill_bytes),
            feeder: Feeder::new(Stepper::new(executor, self.model.vocabulary())),
            spill_bytes,
            device,
            device_choice,
            device_name,
            executor: chosen,
        })
    }
}

/// A cache takes memory only as it fills, so one that is too large would fail long after the load.
fn warn_of_a_large_cache(program: &Program, device: &Device, bytes: u64, report: &mut dyn FnMut(Event<'_>)) {
    let experts = program.weights.iter().filter(|weight| weight.matrices.len() > 1).flat_map(|weight| &weight.matrices);
    let full = bytes.min(experts.map(|matrix| matrix.len() as u64).sum());
    if let Some(free) = device.free_memory().ok().filter(|&free| free < full) {
        report(Event::Warning(&format!(
            "the cache of experts can grow to {} MiB, but only {} MiB of memory are free\nhelp: lower --host-memory",
            full >> 20,
            free >> 20
        )));
    }
}
