//! A device with the test kernels, and shorthands.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dwell_runtime::{
    Argument, Block, Buffer, Compiler, Completion, Device, Engine, Fabric, Kernel, Module, PreparedGpu, Queue, Source,
};

pub(crate) const ONE: [u16; 3] = [1; 3];
pub(crate) const WGSL: &str = include_str!("kernels.wgsl");

pub(crate) struct Rig {
    pub(crate) device: Device,
    pub(crate) queue: Queue,
    module: Option<Module>,
    /// GPU tests take turns: one test's frees would wait for another's held kernel.
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Rig {
    pub(crate) fn cpu(threads: usize) -> Self {
        let device = Device::cpu(threads).unwrap();
        Self { queue: device.queue().unwrap(), device, module: None, _turn: None }
    }

    pub(crate) fn gpu() -> Self {
        static CARD: Mutex<Option<Device>> = Mutex::new(None);
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let device = Device::open(Engine::Gpu, 0).unwrap();
        // Starting a context takes a while, so one stays open between tests.
        CARD.lock().unwrap().get_or_insert_with(|| device.clone());
        let target = device.info().compute_capability.unwrap();
        let module = device.load(&Compiler::find().unwrap().compile(&source(), target).unwrap()).unwrap();
        Self { queue: device.queue().unwrap(), device, module: Some(module), _turn: Some(turn) }
    }

    pub(crate) fn portable() -> Self {
        let device = Device::open(Engine::PORTABLE, 0).unwrap();
        let module = device.load_wgsl("kernels.wgsl", WGSL).unwrap();
        Self { queue: device.queue().unwrap(), device, module: Some(module), _turn: None }
    }

    pub(crate) fn is_portable(&self) -> bool {
        self.device.engine() == Engine::PORTABLE
    }

    /// The least offset, beside 0, at which a buffer of words can be passed.
    pub(crate) fn alignment(&self) -> usize {
        if self.is_portable() { 256 } else { 4 }
    }

    pub(crate) fn module(&self) -> &Module {
        self.module.as_ref().unwrap()
    }

    pub(crate) fn kernel(&self, name: &str) -> Kernel {
        match (&self.module, name) {
            (Some(module), _) => module.kernel(name).unwrap(),
            (None, "echo") => Kernel::host(name, echo),
            (None, "step") => Kernel::host(name, step),
            (None, "store_later") => Kernel::host(name, store_later),
            (None, "store_when") => Kernel::host(name, store_when),
            _ => panic!("no host kernel {name}"),
        }
    }

    /// Prepares a test kernel with one thread a block.
    pub(crate) fn launch(&self, name: &str, blocks: u32, arguments: &[Argument<'_>]) -> PreparedGpu {
        // SAFETY: each test sizes its buffers for the kernel that it names.
        unsafe { self.queue.prepare(&self.kernel(name), [blocks, 1, 1], ONE, arguments) }.unwrap()
    }

    pub(crate) fn step(&self, to: &Buffer, from: &Buffer, salt: u32) -> PreparedGpu {
        self.launch("step", to.len() as u32 / 4, &[Argument::Buffer(to), Argument::Buffer(from), Argument::U32(salt)])
    }

    pub(crate) fn store_later(&self, buffer: &Buffer, word: usize, value: u32, microseconds: u32) -> PreparedGpu {
        let store = |to| self.launch("store_later", 1, &[to, Argument::U32(value), Argument::U32(microseconds)]);
        if (4 * word).is_multiple_of(self.alignment()) {
            return store(Argument::BufferAt(buffer, 4 * word));
        }
        let aligned = self.allocate(4);
        let copy = self.queue.prepare_copy(buffer, 4 * word, &aligned, 0, 4).unwrap();
        self.batch(&[(store(Argument::Buffer(&aligned)), false), (copy, true)])
    }

    /// A command that stores `value` in the buffer's first word once the latch is opened.
    pub(crate) fn held(&self, buffer: &Buffer, value: u32) -> (PreparedGpu, Latch) {
        if self.is_portable() {
            // No kernel may wait there, so the queue waits for a host kernel that does.
            let cpu = Self::cpu(1);
            let (on_cpu, latch) = cpu.held(&cpu.allocate(4), 0);
            let wait = self.queue.prepare_wait(&start(&on_cpu)).unwrap();
            let command = self.batch(&[(wait, true), (self.store_later(buffer, 0, value, 0), true)]);
            return (command, Latch { _cpu: Some(cpu.device), ..latch });
        }
        let flag = self.shared(4);
        let arguments = [Argument::Buffer(buffer), Argument::U32(value), Argument::Buffer(&flag)];
        let command = self.launch("store_when", 1, &arguments);
        (command, Latch { address: flag.device_address(&Device::cpu(1).unwrap()).unwrap(), _flag: flag, _cpu: None })
    }

    pub(crate) fn batch(&self, commands: &[(PreparedGpu, bool)]) -> PreparedGpu {
        // SAFETY: each test flags its conflicting commands.
        unsafe { self.queue.prepare_batch(commands) }.unwrap()
    }

    pub(crate) fn allocate(&self, len: usize) -> Buffer {
        self.device.allocate(len).unwrap()
    }

    pub(crate) fn shared(&self, len: usize) -> Buffer {
        Fabric::resolve().unwrap().allocate(len, &[Device::cpu(1).unwrap(), self.device.clone()]).unwrap()
    }

    pub(crate) fn upload(&self, words: &[u32]) -> Buffer {
        let buffer = self.allocate(4 * words.len());
        buffer.write(0, &words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>()).unwrap();
        buffer
    }
}

pub(crate) struct Latch {
    address: u64,
    _flag: Buffer,
    _cpu: Option<Device>,
}

impl Latch {
    pub(crate) fn open(&self) {
        // SAFETY: the word is alive and aligned, and kernels only load it atomically.
        unsafe { AtomicU32::from_ptr(self.address as *mut u32) }.store(1, Ordering::SeqCst);
    }
}

pub(crate) fn source() -> Source {
    Source::new("kernels.cu", include_str!("kernels.cu"))
}

pub(crate) fn start(command: &PreparedGpu) -> Completion {
    // SAFETY: each test waits before it touches a command's memory, and orders its queues.
    unsafe { command.dispatch() }.unwrap()
}

pub(crate) fn run(command: &PreparedGpu) {
    start(command).wait().unwrap();
}

pub(crate) fn bytes(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0xee; buffer.len()];
    buffer.read(0, &mut bytes).unwrap();
    bytes
}

pub(crate) fn words(buffer: &Buffer) -> Vec<u32> {
    bytes(buffer).as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect()
}

/// What the `step` kernel makes of `words`, once for each salt.
pub(crate) fn stepped(mut words: Vec<u32>, salts: impl IntoIterator<Item = u32>) -> Vec<u32> {
    for salt in salts {
        words.rotate_left(1);
        words.iter_mut().for_each(|word| *word = word.wrapping_mul(3).wrapping_add(salt));
    }
    words
}

/// Writes eight words a block: its place (added, so that a second run shows), its shape and its arguments.
fn echo(block: &Block<'_>) {
    let ([x, y, z], [width, height, _]) = (block.index(), block.grid());
    let shape = block.shape().iter().fold(0, |digits, &size| 10 * digits + u32::from(size));
    let pair = |index: usize| u32::from_ne_bytes(block.bytes(5).as_chunks().0[index]);
    // SAFETY: each block owns its eight words.
    let out = unsafe { &mut *block.pointer::<[u32; 8]>(0).add((x + width * (y + height * z)) as usize) };
    let (place, high) = (out[0] + 100 * x + 10 * y + z + 1, (block.u64(3) >> 32) as u32);
    *out = [place, shape, block.u32(1), -block.i32(2) as u32, high, (2.0 * block.f32(4)) as u32, pair(0), pair(1)];
}

/// Each block reads its neighbour's word, so a missing barrier changes the result.
fn step(block: &Block<'_>) {
    let (index, len) = (block.index()[0] as usize, block.grid()[0] as usize);
    // SAFETY: both buffers have a word for each block, and they differ.
    unsafe {
        let from = *block.pointer::<u32>(1).add((index + 1) % len);
        *block.pointer::<u32>(0).add(index) = from.wrapping_mul(3).wrapping_add(block.u32(2));
    }
}

fn store_later(block: &Block<'_>) {
    std::thread::sleep(Duration::from_micros(block.u32(2).into()));
    // SAFETY: the one block owns the word.
    unsafe { *block.pointer(0) = block.u32(1) };
}

fn store_when(block: &Block<'_>) {
    // SAFETY: the flag is only accessed atomically, and the one block owns the word.
    unsafe {
        while AtomicU32::from_ptr(block.pointer(2)).load(Ordering::SeqCst) == 0 {
            std::thread::yield_now();
        }
        *block.pointer(0) = block.u32(1);
    }
}
