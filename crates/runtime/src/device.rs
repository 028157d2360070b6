//! Devices: a pool of CPU threads, or one GPU.

use std::fmt;
use std::sync::Arc;

use dwell_sys::host;

use crate::buffer::{Memory, map_host};
use crate::kernel::Loaded;
use crate::{Buffer, Cubin, Engine, Error, Module, PortableInfo, PortableOptions, Queue, Result};
use crate::{cpu, cuda, portable};

/// What a device is and has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The maker's name for the processor or GPU.
    pub name: String,
    /// Worker threads on the CPU, multiprocessors on a GPU. Vulkan and Metal do not say, so there it is 1.
    pub processors: usize,
    /// A CUDA GPU's (major, minor) architecture version.
    pub compute_capability: Option<(u32, u32)>,
    /// The most bytes of shared memory that a block can ask for; 0 on the CPU.
    pub shared_memory_per_block: usize,
    /// Bytes of memory; on the CPU, within the limit of the process's cgroup.
    pub total_memory: u64,
    /// Whether the system kills kernels that run for seconds, as it does on a GPU that drives a display.
    pub watchdog: bool,
    /// The most bytes a second that its memory can deliver, where the device says.
    pub memory_bandwidth: Option<u64>,
    /// What more there is to know of a Vulkan or Metal device.
    pub portable: Option<PortableInfo>,
}

/// An open device. Clones are the same device.
///
/// A call that reaches CUDA makes the GPU's primary context the calling thread's current one, and leaves it so.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    info: DeviceInfo,
    backend: Backend,
}

pub(crate) enum Backend {
    Cpu(cpu::Pool),
    Cuda(Arc<cuda::Context>),
    Portable(Arc<portable::Context>),
}

impl Device {
    /// Opens a device. The CPU has ordinal 0, and gets one thread for each physical core that this process may use.
    /// A Vulkan or Metal device gets the [`PortableOptions`] that the variable `DWELL_PORTABLE` lists.
    ///
    /// # Errors
    ///
    /// [`Error::NoDevice`]; for CUDA also [`Error::DriverMissing`], [`Error::DriverTooOld`] and
    /// [`Error::UnsupportedDevice`].
    pub fn open(engine: Engine, ordinal: usize) -> Result<Self> {
        match engine {
            // A core's second thread adds little to SIMD code.
            Engine::Cpu if ordinal == 0 => Self::cpu(host::physical_cores()),
            Engine::Cpu => Err(Error::NoDevice { engine, ordinal, count: 1 }),
            Engine::Gpu => {
                let (context, info) = cuda::Context::open(ordinal)?;
                Ok(Self(Arc::new(Inner { info, backend: Backend::Cuda(context) })))
            }
            Engine::Vulkan | Engine::Metal => {
                Self::open_portable(engine, ordinal, PortableOptions::from_environment()?)
            }
        }
    }

    /// Opens a Vulkan or Metal device with these options. With other options it is another device, and so it is once
    /// it has been lost.
    ///
    /// # Errors
    ///
    /// [`Error::NoDevice`], and [`Error::Invalid`] for another engine.
    pub fn open_portable(engine: Engine, ordinal: usize, options: PortableOptions) -> Result<Self> {
        portable::Context::open(engine.portable()?, ordinal, options).map(Self::on_portable)
    }

    fn on_portable(context: Arc<portable::Context>) -> Self {
        Self(Arc::new(Inner { info: context.info().clone(), backend: Backend::Portable(context) }))
    }

    /// Opens the CPU with a pool of its own, of 1 to 1,024 threads.
    pub fn cpu(threads: usize) -> Result<Self> {
        let backend = Backend::Cpu(cpu::Pool::start(threads)?);
        let info = DeviceInfo {
            name: host::cpu_name(),
            processors: threads,
            compute_capability: None,
            shared_memory_per_block: 0,
            memory_bandwidth: None,
            watchdog: false,
            total_memory: host::total_memory(),
            portable: None,
        };
        Ok(Self(Arc::new(Inner { info, backend })))
    }

    /// The kind of this device.
    pub fn engine(&self) -> Engine {
        match self.backend() {
            Backend::Cpu(_) => Engine::Cpu,
            Backend::Cuda(_) => Engine::Gpu,
            Backend::Portable(context) => context.engine,
        }
    }

    /// This device's number among those of its kind.
    pub fn ordinal(&self) -> usize {
        match self.backend() {
            Backend::Cpu(_) => 0,
            Backend::Cuda(context) => context.ordinal(),
            Backend::Portable(context) => context.ordinal,
        }
    }

    /// What this device is and has.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The bytes that could be allocated now.
    pub fn free_memory(&self) -> Result<u64> {
        match self.backend() {
            Backend::Cpu(_) => host::free_memory()
                .map_err(|error| Error::System { action: "measure free memory", reason: error.to_string() }),
            Backend::Cuda(context) => context.free_memory(),
            Backend::Portable(context) => context.free_memory(),
        }
    }

    /// Makes a new queue, which runs independently of this device's other queues.
    pub fn queue(&self) -> Result<Queue> {
        Queue::new(self)
    }

    /// Allocates zeroed memory of this device, aligned to 256 bytes. On the CPU a page is committed when first written.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`].
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        self.allocate_split(len, &[])
    }

    /// Allocates a buffer that may be made of several allocations, with a new one at each of `cuts`.
    ///
    /// Vulkan and Metal limit an allocation, to 2 GiB on some drivers, and a kernel's buffer argument must lie within
    /// one. Cut a larger buffer where no argument crosses; a run that is still too long is cut at the limit. Reads,
    /// writes, copies and fills cross any cut. On other devices this is [`Device::allocate`].
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`], and [`Error::Invalid`] unless the cuts are ascending multiples of 256 up to `len`.
    pub fn allocate_split(&self, len: usize, cuts: &[usize]) -> Result<Buffer> {
        if !cuts.is_sorted() || cuts.iter().any(|&cut| cut % 256 != 0 || cut > len) {
            return Err(Error::Invalid(format!("the cuts of a buffer must be ascending multiples of 256 up to {len}")));
        }
        let memory = match self.backend() {
            Backend::Cpu(_) => Memory::Host(map_host(len)?),
            Backend::Cuda(context) => Memory::Device(cuda::DeviceMemory::new(context, len)?),
            Backend::Portable(context) => Memory::Portable(portable::Memory::on_gpu(context, len, cuts)?),
        };
        Ok(Buffer::new(memory, len))
    }

    /// Loads compiled code onto this GPU.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for the code of another kind of GPU, [`Error::CompilerIncompatible`] for code that is too new
    /// for the driver, and [`Error::WrongDevice`] on any device but CUDA's.
    pub fn load(&self, cubin: &Cubin) -> Result<Module> {
        match self.backend() {
            Backend::Cpu(_) | Backend::Portable(_) => Err(self.wrong_device(format!("the GPU code {}", cubin.name()))),
            Backend::Cuda(context) => {
                cubin.check_driver(context.driver.version)?;
                // SAFETY: a `Cubin` is NVRTC's output, whole.
                unsafe { cuda::Module::load(context, cubin.name(), cubin.bytes()) }.map(|it| Module(Loaded::Cuda(it)))
            }
        }
    }

    /// Loads WGSL text onto this Vulkan or Metal device. `name` is the file name in errors.
    ///
    /// The driver compiles a kernel when its first launch is prepared. Unlike in WebGPU, workgroup memory does not start
    /// zeroed, and neither indices nor divisions are checked.
    ///
    /// # Errors
    ///
    /// [`Error::Compile`], also for a feature that the device lacks, and [`Error::WrongDevice`] on any other device.
    pub fn load_wgsl(&self, name: &str, text: &str) -> Result<Module> {
        match self.backend() {
            Backend::Portable(context) => Ok(Module(Loaded::Wgsl(portable::Shader::new(context, name, text)?))),
            Backend::Cpu(_) | Backend::Cuda(_) => Err(self.wrong_device(format!("the WGSL code {name}"))),
        }
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.0.backend
    }

    pub(crate) fn wrong_device(&self, what: impl Into<String>) -> Error {
        Error::WrongDevice { what: what.into(), device: format!("{} {}", self.engine(), self.ordinal()) }
    }
}

/// For tests: a Vulkan or Metal device that nobody else has, and a function that loses it.
pub fn open_losable(engine: Engine, ordinal: usize) -> Result<(Device, impl Fn() + Send + Sync)> {
    let context = Arc::new(portable::Context::new(engine.portable()?, ordinal, PortableOptions::from_environment()?)?);
    Ok((Device::on_portable(context.clone()), move || context.lose("it was destroyed")))
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} {}, {})", self.engine(), self.ordinal(), self.info().name)
    }
}
