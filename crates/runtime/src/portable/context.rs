//! An open GPU: its one queue, its errors and its loss.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use wgpu::ErrorFilter;

use super::adapter::{Adapter, adapters};
use super::memory::Part;
use super::transfer::Builtins;
use super::{Dispatch, PortableInfo, PortableOptions, hal};
use crate::sync::lock;
use crate::{DeviceInfo, Engine, Error, Result};

pub(crate) struct Context {
    pub(crate) engine: Engine,
    pub(crate) ordinal: usize,
    /// Different for each context of the process.
    pub(super) id: u64,
    pub(super) options: PortableOptions,
    pub(super) adapter: Adapter,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) builtins: OnceLock<Builtins>,
    /// What the host's copies to and from the GPU's memory pass through.
    pub(super) staging: Mutex<Option<Part>>,
    /// The number of the latest submission, and of the latest that has ended.
    submitted: Mutex<u64>,
    ended: Arc<AtomicU64>,
    /// Why the device was lost.
    loss: Arc<OnceLock<String>>,
}

impl Context {
    /// A GPU that is open with these options, and not lost, is shared.
    pub(crate) fn open(engine: Engine, ordinal: usize, options: PortableOptions) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        open.retain(|context| context.strong_count() > 0);
        let is_same = |other: &Arc<Self>| (other.engine, other.ordinal, other.options) == (engine, ordinal, options);
        if let Some(context) = open.iter().filter_map(Weak::upgrade).filter(is_same).find(|it| it.check().is_ok()) {
            return Ok(context);
        }
        let context = Arc::new(Self::new(engine, ordinal, options)?);
        open.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// A context that nobody else has.
    pub(crate) fn new(engine: Engine, ordinal: usize, options: PortableOptions) -> Result<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let all = adapters(engine, options);
        let count = all.len();
        let adapter = all.into_iter().nth(ordinal).ok_or(Error::NoDevice { engine, ordinal, count })?;
        let descriptor = wgpu::DeviceDescriptor {
            required_features: adapter.features,
            required_limits: adapter.limits.clone(),
            // SAFETY: cooperative matrices are the only such feature, and launching a kernel is unsafe already.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // Small blocks, so that a large buffer is an allocation of its own and wastes none.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = hal::open(&adapter.raw, &descriptor).map_err(|reason| Error::System {
            action: "open the GPU",
            reason: format!("{}: {reason}", adapter.info.name),
        })?;
        let loss = Arc::new(OnceLock::new());
        let reason = loss.clone();
        device.set_device_lost_callback(move |_, message| _ = reason.set(message));
        let context = Self {
            engine,
            ordinal,
            id: IDS.fetch_add(1, Relaxed),
            options,
            adapter,
            device,
            queue,
            builtins: OnceLock::new(),
            staging: Mutex::new(None),
            submitted: Mutex::new(0),
            ended: Arc::default(),
            loss,
        };
        let builtins = Builtins::new(&context)?;
        context.builtins.get_or_init(|| builtins);
        Ok(context)
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        &self.adapter.info
    }

    pub(super) fn limits(&self) -> &PortableInfo {
        self.info().portable.as_ref().expect("an adapter has them")
    }

    pub(super) fn builtins(&self) -> &Builtins {
        self.builtins.get().expect("they are made with the context")
    }

    pub(crate) fn free_memory(&self) -> Result<u64> {
        self.poll()?;
        Ok(hal::memory(&self.adapter.raw).free)
    }

    /// Fails for good once the device is lost.
    pub(super) fn check(&self) -> Result<()> {
        if self.loss.get().is_none() && self.device.as_core().is_some_and(|device| device.is_valid()) {
            return Ok(());
        }
        let reason = self.loss.get().map_or("the driver gave no reason", String::as_str).into();
        Err(Error::DeviceLost { device: self.info().name.clone(), reason })
    }

    pub(crate) fn lose(&self, reason: &str) {
        self.loss.get_or_init(|| reason.into());
        self.device.destroy();
    }

    /// Makes calls of wgpu, and gives the error that it would otherwise panic with.
    pub(super) fn capture<T>(&self, calls: impl FnOnce() -> T) -> Result<Result<T, wgpu::Error>> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let value = calls();
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        self.check()?;
        Ok(errors.into_iter().next().map_or(Ok(value), Err))
    }

    /// The same, for calls whose arguments have been checked.
    pub(super) fn call<T>(&self, action: &'static str, calls: impl FnOnce() -> T) -> Result<T> {
        self.capture(calls)?.map_err(|error| Error::System { action, reason: one_line(&error) })
    }

    /// Records and submits one pass, and gives its number. `after` may add commands that follow the pass.
    pub(super) fn submit(
        &self,
        dispatches: &[Arc<Dispatch>],
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites<'_>>,
        after: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<u64> {
        let all = || dispatches.iter().map(Arc::as_ref).chain([&self.builtins().count]);
        let commands = self.call("record GPU commands", || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
            all().for_each(|dispatch| dispatch.record(&mut pass));
            drop(pass);
            after(&mut encoder);
            show_to_host(&mut encoder, all().flat_map(|dispatch| &dispatch.host_outputs));
            encoder.finish()
        })?;
        let mut submitted = lock(&self.submitted);
        self.call("submit GPU commands", || self.queue.submit([commands]))?;
        *submitted += 1;
        let (ended, number) = (self.ended.clone(), *submitted);
        self.queue.on_submitted_work_done(move || _ = ended.fetch_max(number, Release));
        Ok(number)
    }

    /// The number of the latest submission.
    pub(super) fn latest(&self) -> u64 {
        *lock(&self.submitted)
    }

    /// Whether a submission has finished.
    pub(super) fn has_reached(&self, number: u64) -> Result<bool> {
        self.poll()?;
        if self.ended.load(Acquire) < number {
            return Ok(false);
        }
        // Metal ends a command buffer that it has aborted as it does any other, so each counts itself as it finishes.
        // SAFETY: the word is alive and aligned, and the host only loads it.
        let finished = unsafe { AtomicU32::from_ptr(self.builtins().counter.host_address() as *mut u32) }.load(Acquire);
        if finished.wrapping_sub(number as u32).cast_signed() < 0 {
            self.lose("it dropped commands");
        }
        self.check().map(|()| true)
    }

    pub(super) fn wait(&self, number: u64) -> Result<()> {
        crate::sync::poll_until(None, self.spin(), || self.has_reached(number)).map(drop)
    }

    /// How long a wait spins before it sleeps: longer than a step of a model, unless the device needs the core.
    pub(super) fn spin(&self) -> std::time::Duration {
        std::time::Duration::from_millis(if self.limits().kind == super::GpuKind::Software { 0 } else { 20 })
    }

    /// Notes the submissions that have ended, and frees what only they held.
    fn poll(&self) -> Result<()> {
        // wgpu's own `poll` panics if the device is lost.
        if let Some(Err(error)) = self.device.as_core().map(|device| device.poll(wgpu::wgt::PollType::Poll)) {
            self.loss.get_or_init(|| error.to_string());
        }
        self.check()
    }
}

/// Makes what the GPU has written to host memory visible there.
pub(super) fn show_to_host<'a>(encoder: &mut wgpu::CommandEncoder, buffers: impl Iterator<Item = &'a wgpu::Buffer>) {
    let to_host = |buffer| wgpu::BufferTransition { buffer, state: wgpu::BufferUses::MAP_READ };
    encoder.transition_resources(buffers.map(to_host), std::iter::empty());
}

/// wgpu puts each cause on a line of its own.
pub(super) fn one_line(error: &wgpu::Error) -> String {
    let text = error.to_string();
    let causes = text.split_once("Caused by:").map_or(text.as_str(), |(_, causes)| causes);
    causes.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn commands_that_end_without_having_run_lose_the_device() {
        let context = Context::new(Engine::PORTABLE, 0, PortableOptions::default()).unwrap();
        let run = || context.wait(context.submit(&[], None, |_| {})?);
        run().unwrap();
        *lock(&context.submitted) += 1;
        assert!(matches!(run(), Err(Error::DeviceLost { .. })));
    }
}
