//! The machine as a whole: which devices it has, and memory that several of them address.

use crate::buffer::{Memory, map_host};
use crate::device::Backend;
use crate::{Buffer, Device, DeviceInfo, Engine, Error, PortableOptions, Result, cuda, portable};

/// The devices of this machine, and the memory between them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fabric {}

impl Fabric {
    /// Gives this machine's fabric. It needs no GPU, and starts the driver only when asked about one.
    pub fn resolve() -> Result<Self> {
        Ok(Self {})
    }

    /// The newest (major, minor) CUDA version that the NVIDIA driver supports.
    pub fn driver_version(&self) -> Result<(u32, u32)> {
        Ok(cuda::Driver::get()?.version)
    }

    /// Every NVIDIA GPU by ordinal, also those too old to open. It takes none of their memory.
    pub fn gpus(&self) -> Result<Vec<DeviceInfo>> {
        cuda::Driver::get()?.devices()
    }

    /// Every Vulkan or Metal device by ordinal: discrete GPUs first, and software devices last. There are none if the
    /// system lacks that API or its loader. An NVIDIA GPU is in this list as well as in [`Fabric::gpus`].
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for another engine, or for an unknown option in `DWELL_PORTABLE`.
    pub fn portable_gpus(&self, engine: Engine) -> Result<Vec<DeviceInfo>> {
        Ok(portable::list(engine.portable()?, PortableOptions::from_environment()?))
    }

    /// Allocates zeroed host memory, aligned to 256 bytes, that the host and all of `devices` address.
    ///
    /// With a GPU among them it is pinned, mapped and cached: the host reads it at full speed, and kernels reach it
    /// over the bus. A Vulkan or Metal device shares only with the CPU, and no more than one allocation holds.
    pub fn allocate(&self, len: usize, devices: &[Device]) -> Result<Buffer> {
        if devices.is_empty() {
            return Err(Error::Invalid("a shared buffer needs at least one device".into()));
        }
        let gpu = devices.iter().find(|device| device.engine() != Engine::Cpu).unwrap_or(&devices[0]);
        let memory = match gpu.backend() {
            Backend::Cuda(context) => Memory::Shared(cuda::PinnedMemory::new(context, len)?),
            Backend::Portable(context) => Memory::Portable(portable::Memory::on_host(context, len)?),
            Backend::Cpu(_) => Memory::Host(map_host(len)?),
        };
        let buffer = Buffer::new(memory, len);
        match devices.iter().find(|device| buffer.device_address(device).is_err()) {
            Some(other) => Err(Error::Invalid(format!("{gpu:?} and {other:?} cannot share a buffer"))),
            None => Ok(buffer),
        }
    }
}
