//! Describing a megakernel, and starting it.

use std::collections::BTreeMap;
use std::time::Duration;

use dwell_runtime::{Buffer, Cubin, Device, Engine, Source};

use crate::handler::{Closure, Code};
use crate::layout::{limit, opcode};
use crate::{Handler, IoQueue, Megakernel, PipelineError, Result, cuda};

const MAX_SLOTS: u32 = 1 << 20;

/// The limits on a GPU whose watchdog kills a kernel after about two seconds. Ten deadlines must fit in them.
const WATCHDOG_LAUNCH: Duration = Duration::from_millis(50);
const WATCHDOG_DEADLINE: Duration = Duration::from_millis(150);

/// The code and settings of a [`Megakernel`]. They are checked by [`Builder::source`] and [`Builder::start`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    handlers: Vec<(u32, Handler)>,
    pub(crate) text: String,
    pub(crate) options: Vec<String>,
    pub(crate) threads: u16,
    pub(crate) cubin: Option<Cubin>,
    pub(crate) shared_memory: usize,
    pub(crate) max_blocks: Option<usize>,
    pub(crate) slots: u32,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) io: Option<IoQueue>,
    pub(crate) stages: Vec<String>,
    pub(crate) messages: Vec<String>,
    pub(crate) idle: Duration,
    pub(crate) deadline: Duration,
    pub(crate) max_launch: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            handlers: Vec::new(),
            text: String::new(),
            options: Vec::new(),
            threads: 256,
            cubin: None,
            shared_memory: 0,
            max_blocks: None,
            slots: 256,
            buffers: Vec::new(),
            io: None,
            stages: Vec::new(),
            messages: Vec::new(),
            idle: Duration::from_millis(10),
            deadline: Duration::from_secs(2),
            max_launch: Duration::MAX,
        }
    }
}

impl Builder {
    /// Gives an opcode from [`opcode::FIRST_USER`] to 63 its handler. It can have one for each back end.
    pub fn handler(mut self, opcode: u32, handler: Handler) -> Self {
        self.handlers.push((opcode, handler));
        self
    }

    /// Adds CUDA C++ text, which defines handlers. It comes after the library's namespace `mk`.
    pub fn cuda(mut self, text: &str) -> Self {
        self.text.extend([text, "\n"]);
        self
    }

    /// Adds an NVRTC option.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// The threads of a block on a GPU: a multiple of 32 up to 1,024. The default is 256.
    pub fn threads(self, threads: u16) -> Self {
        Self { threads, ..self }
    }

    /// The compiled [`Builder::source`]. Without it, starting on a GPU finds NVRTC and compiles.
    pub fn cubin(self, cubin: Cubin) -> Self {
        Self { cubin: Some(cubin), ..self }
    }

    /// Bytes of dynamic shared memory for each block on a GPU, all of them the handlers'.
    ///
    /// The library takes up to [`Builder::OWN_SHARED_MEMORY`] static bytes besides.
    pub fn shared_memory(self, bytes: usize) -> Self {
        Self { shared_memory: bytes, ..self }
    }

    /// The most static shared memory that the library's own code takes. A later release may take more.
    pub const OWN_SHARED_MEMORY: usize = 512;

    /// The most blocks to launch; fewer if they do not all fit. The default is one for each of the device's processors.
    pub fn max_blocks(self, blocks: usize) -> Self {
        Self { max_blocks: Some(blocks), ..self }
    }

    /// The size of the ring: a power of two from 2 to 2^20. The default is 256.
    pub fn slots(self, slots: u32) -> Self {
        Self { slots, ..self }
    }

    /// Keeps a buffer alive, and lets built-in opcodes and handlers reach it by its number: 0, 1 and so on.
    pub fn buffer(mut self, buffer: &Buffer) -> Self {
        self.buffers.push(buffer.clone());
        self
    }

    /// The queue through which handlers reach files and services. It is served whenever the kernel is resident.
    pub fn io(self, queue: &IoQueue) -> Self {
        Self { io: Some(queue.clone()), ..self }
    }

    /// The names of the stage numbers that handlers give to their waits, from 0 on.
    pub fn stages(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { stages: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The messages of the debug log, from 0 on. A record's values replace `{}` (unsigned), `{i}` (signed), `{x}`
    /// (hexadecimal) and `{f}` (the bits of a float).
    pub fn messages(self, templates: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { messages: templates.into_iter().map(Into::into).collect(), ..self }
    }

    /// How long the kernel stays without work. The default is 10 ms.
    pub fn idle(self, idle: Duration) -> Self {
        Self { idle, ..self }
    }

    /// How long one wait in a handler may last. The default is 2 s; under a display's watchdog it is at most 150 ms.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// After this long a launch starts no more slots, and the next launch takes over. There is no limit by default,
    /// except 50 ms under a display's watchdog.
    pub fn max_launch(self, time: Duration) -> Self {
        Self { max_launch: time, ..self }
    }

    /// The whole CUDA source. It depends only on the handlers, text, options and threads, and needs no GPU.
    pub fn source(&self) -> Result<Source> {
        cuda::source(self)
    }

    /// Makes the megakernel. It goes onto the device when the first slot is published.
    ///
    /// # Errors
    ///
    /// [`PipelineError::Invalid`] for a bad setting or a Vulkan or Metal device, and [`PipelineError::Runtime`] if the
    /// source does not compile, a buffer is another device's, or memory is short.
    ///
    /// # Safety
    ///
    /// The caller vouches for every request that will be published, so it must not share the kernel with code that it
    /// cannot vouch for.
    ///
    /// - CUDA handlers must stay inside live memory.
    /// - Slots that can run at the same time must not race, built-in copies included.
    /// - From a slot's publication until it has finished, nothing else may write memory that it uses or read memory
    ///   that it writes, except with atomics of the same width. [`Buffer::read`] and [`Buffer::write`] are not atomic,
    ///   and a GPU's read-modify-writes are not atomic against the host's.
    /// - A [`Builder::cubin`] must come from this builder's source.
    pub unsafe fn start(mut self, device: &Device) -> Result<Megakernel> {
        check_device(device)?;
        if !self.slots.is_power_of_two() || !(2..=MAX_SLOTS).contains(&self.slots) {
            return invalid(format!("a ring has a power of two from 2 to {MAX_SLOTS} slots, not {}", self.slots));
        }
        if self.max_blocks == Some(0) || self.deadline.is_zero() {
            return invalid("a megakernel needs at least one block, and a deadline above zero".into());
        }
        if device.info().watchdog {
            self.max_launch = self.max_launch.min(WATCHDOG_LAUNCH);
            self.deadline = self.deadline.min(WATCHDOG_DEADLINE);
        }
        Megakernel::new(self, device)
    }

    pub(crate) fn block_limit(&self, device: &Device) -> usize {
        self.max_blocks.unwrap_or(device.info().processors).min(limit::BLOCKS)
    }

    /// The handlers for a GPU, by opcode, and whether each takes the whole grid.
    pub(crate) fn functions(&self) -> Result<BTreeMap<u32, (bool, &str)>> {
        self.select(Engine::Gpu, |code| if let Code::Cuda(name) = code { Some(name.as_str()) } else { None })
    }

    /// The same for the CPU.
    pub(crate) fn closures(&self) -> Result<BTreeMap<u32, (bool, Closure)>> {
        self.select(Engine::Cpu, |code| if let Code::Host(closure) = code { Some(closure.clone()) } else { None })
    }

    fn select<'a, T>(
        &'a self,
        engine: Engine,
        pick: impl Fn(&'a Code) -> Option<T>,
    ) -> Result<BTreeMap<u32, (bool, T)>> {
        let (mut chosen, opcodes) = (BTreeMap::new(), opcode::FIRST_USER..limit::OPCODES as u32);
        for (opcode, handler) in &self.handlers {
            if !opcodes.contains(opcode) {
                return invalid(format!("opcode {opcode} cannot have a handler\nhelp: use one in {opcodes:?}"));
            }
            if pick(&handler.code).is_some_and(|code| chosen.insert(*opcode, (handler.whole_grid, code)).is_some()) {
                return invalid(format!("opcode {opcode} has two handlers for the {engine}"));
            }
        }
        match self.handlers.iter().find(|(opcode, _)| !chosen.contains_key(opcode)) {
            Some((opcode, _)) => invalid(format!("opcode {opcode} has no handler for the {engine}")),
            None => Ok(chosen),
        }
    }
}

pub(crate) fn check_device(device: &Device) -> Result<()> {
    match device.engine() {
        Engine::Cpu | Engine::Gpu => Ok(()),
        engine => invalid(format!(
            "a megakernel cannot run on a {engine}, where no kernel may wait\nhelp: use CUDA or the CPU, or prepare a batch"
        )),
    }
}

fn invalid<T>(problem: String) -> Result<T> {
    Err(PipelineError::Invalid(problem))
}
