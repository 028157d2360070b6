//! Queues: where commands are checked, prepared and put in order.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::argument::Arguments;
use crate::completion::Signal;
use crate::device::Backend;
use crate::kernel::Code;
use crate::prepared::Work;
use crate::profile::Timestamps;
use crate::schedule::Schedule;
use crate::transfer::Transfer;
use crate::{Argument, Buffer, Completion, Device, Error, Kernel, PreparedGpu, ProfiledGpu, Result};
use crate::{cpu, cuda, portable};

/// In one batch. Nesting is flattened, so a few lines could otherwise ask for more memory than there is.
const MAX_COMMANDS: usize = 1 << 20;

/// The form in which a queue's device takes its commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QueueCommand {
    /// Blocks that host threads claim.
    HostBlocks,
    /// CUDA graphs and kernel launches on a stream.
    CudaGraph,
    /// Vulkan or Metal command buffers, recorded for each dispatch.
    CommandBuffer,
}

/// An ordered stream of commands on one device: each dispatch starts when the one before it has finished.
///
/// Clones are the same queue. Dropping the last handle to a CUDA queue, counting its commands and completions, waits
/// for the work in flight.
#[derive(Clone)]
pub struct Queue {
    device: Device,
    native: Native,
}

#[derive(Clone)]
enum Native {
    Cpu(Arc<cpu::Queue>),
    Cuda(Arc<cuda::Stream>),
    Portable(Arc<portable::Queue>),
}

impl Queue {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let native = match device.backend() {
            Backend::Cpu(pool) => Native::Cpu(Arc::new(pool.queue()?)),
            Backend::Cuda(context) => Native::Cuda(Arc::new(cuda::Stream::new(context)?)),
            Backend::Portable(context) => Native::Portable(portable::Queue::new(context)),
        };
        Ok(Self { device: device.clone(), native })
    }

    /// The device that runs this queue's commands.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Which of the device's queue families this queue is from. Each back end has one, 0, which runs every command.
    pub fn family_ordinal(&self) -> u32 {
        0
    }

    /// The form in which the device takes this queue's commands.
    pub fn command(&self) -> QueueCommand {
        match self.native {
            Native::Cpu(_) => QueueCommand::HostBlocks,
            Native::Cuda(_) => QueueCommand::CudaGraph,
            Native::Portable(_) => QueueCommand::CommandBuffer,
        }
    }

    /// Prepares a launch of `grid` blocks of `block` threads each. A host kernel is called once for each block.
    /// For a WGSL kernel, `block` must be its `@workgroup_size`.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`] for another device's kernel or buffer, [`Error::OutOfRange`] for an offset past a
    /// buffer's end, and [`Error::Invalid`] for a shape or arguments that the kernel cannot take.
    ///
    /// # Safety
    ///
    /// With these arguments and this shape, the kernel must stay inside live memory and its blocks must not race.
    /// A GPU kernel's arguments must match its parameters: only their sizes are checked, and only from CUDA 12.4 on.
    /// A WGSL kernel must stay inside its arguments, and must not wait for the host or for another block.
    pub unsafe fn prepare(
        &self,
        kernel: &Kernel,
        grid: [u32; 3],
        block: [u16; 3],
        arguments: &[Argument<'_>],
    ) -> Result<PreparedGpu> {
        if grid.contains(&0) || block.contains(&0) {
            let name = kernel.name();
            return Err(Error::Invalid(format!("kernel {name} has an empty launch: grid {grid:?}, block {block:?}")));
        }
        let arguments = Arguments::capture(&self.device, arguments)?;
        match (&self.native, &kernel.0) {
            (Native::Cpu(queue), Code::Host(function)) => {
                let launch = cpu::Launch::new(function, grid, block, arguments)?;
                Ok(on_cpu(queue, Schedule::single(cpu::Op::Launch(launch))))
            }
            (Native::Cuda(stream), Code::Cuda(function)) if function.is_on(stream.context()) => {
                let launch = cuda::Launch::new(function, grid, block, arguments)?;
                Ok(on_gpu(stream, Schedule::single(cuda::Op::Launch(launch))))
            }
            (Native::Portable(queue), Code::Wgsl(function)) if function.is_on(&queue.context) => {
                let launch = Arc::new(function.launch(&queue.context, grid, block, arguments)?);
                Ok(on_portable(queue, Schedule::single(portable::Op::Run(vec![launch]))))
            }
            _ => Err(self.device.wrong_device(format!("kernel {}", kernel.name()))),
        }
    }

    /// Prepares a launch and dispatches it once.
    ///
    /// # Safety
    ///
    /// As for [`Queue::prepare`] and [`PreparedGpu::dispatch`].
    pub unsafe fn dispatch(
        &self,
        kernel: &Kernel,
        grid: [u32; 3],
        block: [u16; 3],
        arguments: &[Argument<'_>],
    ) -> Result<Completion> {
        // SAFETY: the caller keeps both contracts.
        unsafe { self.prepare(kernel, grid, block, arguments)?.dispatch() }
    }

    /// Joins commands, from any queues of this device, into one. Nested batches are flattened.
    ///
    /// A command whose flag is true starts after all those before it have finished, and sees what they wrote. One whose
    /// flag is false may overlap those before it, back to the latest true flag.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`] for another device's command, and [`Error::Invalid`] for more than 2^20 in all.
    ///
    /// # Safety
    ///
    /// Where two commands use the same memory and one writes it, a true flag must lie between them.
    pub unsafe fn prepare_batch(&self, commands: &[(PreparedGpu, bool)]) -> Result<PreparedGpu> {
        Ok(match &self.native {
            Native::Cpu(queue) => on_cpu(queue, Schedule::batch(&self.cpu_parts(commands)?)),
            Native::Cuda(stream) => on_gpu(stream, Schedule::batch(&self.gpu_parts(stream, commands)?)),
            Native::Portable(queue) => on_portable(queue, Schedule::batch(&self.portable_parts(queue, commands)?)),
        })
    }

    /// Prepares a batch that times each command on the device, under its label. A nested batch is one span.
    ///
    /// The commands run one at a time, whatever their flags, so judge overall speed by a plain batch.
    ///
    /// # Safety
    ///
    /// As for [`Queue::prepare_batch`].
    pub unsafe fn prepare_profiled_batch(
        &self,
        commands: &[(PreparedGpu, bool)],
        labels: &[String],
    ) -> Result<ProfiledGpu> {
        let count = commands.len();
        if labels.len() != count {
            return Err(Error::Invalid(format!("a profiled batch has {count} commands but {} labels", labels.len())));
        }
        let (batch, timestamps) = match &self.native {
            Native::Cpu(queue) => {
                let times: Vec<_> = (0..=count).map(|_| Arc::new(Mutex::new(Instant::now()))).collect();
                let timestamps = times.iter().cloned().map(cpu::Op::Timestamp);
                (on_cpu(queue, Schedule::timed(&self.cpu_parts(commands)?, timestamps)), Timestamps::Cpu(times))
            }
            Native::Cuda(stream) => {
                let probes = stream.probes()?;
                let mut parts: Vec<_> = probes.iter().map(|probe| (probe, true)).collect();
                parts.extend(self.gpu_parts(stream, commands)?);
                let events = (0..=parts.len()).map(|_| cuda::Event::timed(stream.context()).map(Arc::new));
                let events = events.collect::<Result<Vec<_>>>()?;
                let timestamps = events.iter().cloned().map(cuda::Op::Timestamp);
                (on_gpu(stream, Schedule::timed(&parts, timestamps)), Timestamps::Cuda(events))
            }
            Native::Portable(queue) => {
                let (plan, timer) = portable::Plan::timed(&queue.context, &self.portable_parts(queue, commands)?)?;
                (PreparedGpu(Work::Portable(queue.clone(), Arc::new(plan))), Timestamps::Portable(timer))
            }
        };
        Ok(ProfiledGpu::new(batch, labels, timestamps))
    }

    /// Prepares a command that holds this queue back until `completion`, from any queue of any device, is reached.
    ///
    /// The host does not block. In a batch it holds back all that follows, whatever the flags. It only orders work: if
    /// a host kernel behind `completion` fails, the wait ends all the same, and the error stays with `completion`.
    pub fn prepare_wait(&self, completion: &Completion) -> Result<PreparedGpu> {
        Ok(match &self.native {
            Native::Cpu(queue) => on_cpu(queue, Schedule::barrier(cpu::Op::Wait(completion.fence()?))),
            Native::Cuda(stream) => {
                let wait = match &completion.0 {
                    Signal::Cuda(_, event) => cuda::Op::Wait(event.clone()),
                    _ => cuda::Op::WaitHost(cuda::HostFlag::set_by(stream.context(), &*completion.fence()?)?),
                };
                on_gpu(stream, Schedule::barrier(wait))
            }
            Native::Portable(queue) => {
                let submitted = match &completion.0 {
                    Signal::Portable(progress) => progress.submitted_to(&queue.context),
                    _ => None,
                };
                on_portable(
                    queue,
                    Schedule::barrier(portable::Op::Wait(submitted.map_or_else(|| completion.fence(), Ok)?)),
                )
            }
        })
    }

    /// Prepares a copy of `length` bytes, of any size. Empty, out-of-range and overlapping ranges are errors.
    pub fn prepare_copy(
        &self,
        destination: &Buffer,
        destination_offset: usize,
        source: &Buffer,
        source_offset: usize,
        length: usize,
    ) -> Result<PreparedGpu> {
        let copy = Transfer::copy(&self.device, (destination, destination_offset), (source, source_offset), length)?;
        self.transfer(copy)
    }

    /// Prepares to set `length` bytes, of any size, to `value`. Empty and out-of-range ranges are errors.
    pub fn prepare_fill(&self, destination: &Buffer, offset: usize, length: usize, value: u8) -> Result<PreparedGpu> {
        self.transfer(Transfer::fill(&self.device, destination, offset, length, value)?)
    }

    fn transfer(&self, transfer: Transfer) -> Result<PreparedGpu> {
        Ok(match &self.native {
            Native::Cpu(queue) => on_cpu(queue, Schedule::single(cpu::Op::Transfer(transfer))),
            Native::Cuda(stream) => on_gpu(stream, Schedule::single(stream.transfer(transfer)?)),
            Native::Portable(queue) => {
                on_portable(queue, Schedule::single(portable::transfer(&queue.context, transfer)?))
            }
        })
    }

    fn cpu_parts<'a>(&self, commands: &'a [(PreparedGpu, bool)]) -> Result<Vec<(&'a Schedule<cpu::Op>, bool)>> {
        self.parts(commands, |work| match (work, &self.native) {
            (Work::Cpu(other, plan), Native::Cpu(queue)) if queue.shares_pool(other) => Some(&plan.schedule),
            _ => None,
        })
    }

    fn gpu_parts<'a>(
        &self,
        stream: &cuda::Stream,
        commands: &'a [(PreparedGpu, bool)],
    ) -> Result<Vec<(&'a Schedule<cuda::Op>, bool)>> {
        self.parts(commands, |work| match work {
            Work::Cuda(other, plan) if other.context() == stream.context() => Some(&plan.schedule),
            _ => None,
        })
    }

    fn portable_parts<'a>(
        &self,
        queue: &portable::Queue,
        commands: &'a [(PreparedGpu, bool)],
    ) -> Result<Vec<(&'a Schedule<portable::Op>, bool)>> {
        self.parts(commands, |work| match work {
            Work::Portable(other, plan) if Arc::ptr_eq(&other.context, &queue.context) => Some(&plan.schedule),
            _ => None,
        })
    }

    /// The commands' schedules. `schedule` gives none for work of another device.
    fn parts<'a, Op>(
        &self,
        commands: &'a [(PreparedGpu, bool)],
        schedule: impl Fn(&'a Work) -> Option<&'a Schedule<Op>>,
    ) -> Result<Vec<(&'a Schedule<Op>, bool)>> {
        let mut count = 0;
        let part = |(index, (command, flag)): (usize, &'a (PreparedGpu, bool))| {
            let part =
                schedule(&command.0).ok_or_else(|| self.device.wrong_device(format!("command {index} of a batch")))?;
            count += part.op_count();
            if count > MAX_COMMANDS {
                return Err(Error::Invalid(format!(
                    "a batch has more than {MAX_COMMANDS} commands, with those of the batches in it\nhelp: dispatch a \
                     smaller one several times"
                )));
            }
            Ok((part, *flag))
        };
        commands.iter().enumerate().map(part).collect()
    }
}

fn on_cpu(queue: &Arc<cpu::Queue>, schedule: Schedule<cpu::Op>) -> PreparedGpu {
    PreparedGpu(Work::Cpu(queue.clone(), Arc::new(cpu::Plan::new(schedule))))
}

fn on_gpu(stream: &Arc<cuda::Stream>, schedule: Schedule<cuda::Op>) -> PreparedGpu {
    PreparedGpu(Work::Cuda(stream.clone(), Arc::new(cuda::Plan::new(schedule))))
}

fn on_portable(queue: &Arc<portable::Queue>, schedule: Schedule<portable::Op>) -> PreparedGpu {
    PreparedGpu(Work::Portable(queue.clone(), Arc::new(portable::Plan::new(schedule))))
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("device", &self.device).finish_non_exhaustive()
    }
}
