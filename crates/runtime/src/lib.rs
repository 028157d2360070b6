//! Devices, buffers and queues of prepared commands, on the CPU, CUDA, Vulkan and Metal.
//!
//! - A [`Device`] is a pool of CPU threads or a GPU. It allocates [`Buffer`]s and makes [`Queue`]s. The
//!   [`Fabric`] lists the GPUs, and allocates buffers that the CPU and a GPU both address. A [`HostBank`] is
//!   host memory that is filled first, and then given a [`HostResidency`].
//! - A [`Kernel`] is a closure on the CPU. For CUDA, the [`Compiler`] turns a [`Source`] into a [`Cubin`], which the
//!   device loads as a [`Module`] of kernels. Vulkan and Metal [load WGSL](Device::load_wgsl).
//! - A queue prepares launches, copies, fills, waits and batches of these, each as a [`PreparedGpu`] that replays any
//!   number of times. Each dispatch gives a [`Completion`]. A [`ProfiledGpu`] gives a [`Profile`] instead.
//!
//! The NVIDIA driver, NVRTC and Vulkan are loaded when first needed, so a program builds and runs without them.
//!
//! ```
//! use dwell_runtime::{Argument, Device, Engine, Kernel};
//!
//! let device = Device::open(Engine::Cpu, 0)?;
//! let (queue, buffer) = (device.queue()?, device.allocate(4)?);
//! let add_index = Kernel::host("add_index", |block| {
//!     let index = block.index()[0];
//!     // SAFETY: each block owns one byte of the buffer.
//!     unsafe { *block.pointer::<u8>(0).add(index as usize) += index as u8 };
//! });
//!
//! let fill = queue.prepare_fill(&buffer, 0, 4, 10)?;
//! // SAFETY: there are as many blocks as bytes, the kernel depends on the fill, and the host reads only afterwards.
//! unsafe {
//!     let add = queue.prepare(&add_index, [4, 1, 1], [1, 1, 1], &[Argument::Buffer(&buffer)])?;
//!     queue.prepare_batch(&[(fill, false), (add, true)])?.dispatch()?.wait()?;
//! }
//!
//! let mut bytes = [0; 4];
//! buffer.read(0, &mut bytes)?;
//! assert_eq!(bytes, [10, 11, 12, 13]);
//! # Ok::<(), dwell_runtime::Error>(())
//! ```

mod argument;
mod bank;
mod buffer;
mod choice;
mod compiler;
mod completion;
mod cpu;
mod cuda;
mod device;
mod engine;
mod error;
mod fabric;
mod kernel;
mod library;
mod panics;
mod portable;
mod prepared;
mod profile;
mod queue;
mod residency;
mod resident;
mod schedule;
mod sync;
mod transfer;

pub use argument::Argument;
pub use bank::{HostBank, SettledBank};
pub use buffer::Buffer;
pub use compiler::{Compiler, Cubin, Source};
pub use completion::Completion;
pub use cpu::Block;
pub use device::{Device, DeviceInfo};
pub use engine::Engine;
pub use error::{Error, Result};
pub use fabric::Fabric;
pub use kernel::{Kernel, Module};
pub use portable::{GpuKind, PortableInfo, PortableOptions};
pub use prepared::PreparedGpu;
pub use profile::{Profile, ProfiledGpu, Span};
pub use queue::{Queue, QueueCommand};
pub use residency::HostResidency;

/// What Dwell's other crates need. It is outside this crate's promise of compatibility, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::buffer::without_access;
    pub use crate::choice::parse_gpu;
    pub use crate::cuda::Resident;
    pub use crate::device::open_losable;
    pub use crate::panics::catch;
    pub use crate::portable::translate_to_metal;
    pub use crate::resident::{DeferredFrees, defer_frees, register_resident};
    pub use crate::sync::lock;
}
