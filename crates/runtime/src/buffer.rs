//! Memory that devices work on.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, PoisonError, RwLock};
use std::{fmt, ptr, slice};

use dwell_sys::memory::Mapping;

use crate::device::Backend;
use crate::{Device, Error, Result, cuda, portable};

/// One allocation. Clones share it, and it is freed when the last clone and the last command that uses it are gone.
///
/// A device can write it at any time, so the host copies in and out and never borrows it. Copies from several threads
/// are safe; they do not wait for commands in flight, except in the memory of a Vulkan or Metal GPU.
#[derive(Clone)]
pub struct Buffer {
    inner: Arc<Inner>,
    /// The bytes that this handle reaches.
    len: usize,
}

struct Inner {
    memory: Memory,
    /// Keeps safe copies from racing with each other. Ordering them against commands is the contract of `dispatch`.
    host_access: RwLock<()>,
}

pub(crate) enum Memory {
    Host(Mapping),
    Shared(cuda::PinnedMemory),
    Registered(cuda::RegisteredMemory),
    Device(cuda::DeviceMemory),
    /// The GPU's own, or the host's.
    Portable(portable::Memory),
}

pub(crate) fn map_host(len: usize) -> Result<Mapping> {
    Mapping::new(len).map_err(|_| Error::OutOfMemory { memory: "host", len })
}

/// A handle that keeps a buffer alive and reaches none of its bytes, so that it may be shown to safe code.
pub fn without_access(buffer: &Buffer) -> Buffer {
    Buffer { len: 0, ..buffer.clone() }
}

impl Buffer {
    pub(crate) fn new(memory: Memory, len: usize) -> Self {
        Self { inner: Arc::new(Inner { memory, host_access: RwLock::new(()) }), len }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills `bytes` from the buffer, starting at `offset`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], or [`Error::Cuda`] once a kernel has faulted on the GPU, or [`Error::DeviceLost`].
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let source = self.locate(offset, bytes.len())?;
        let _reading = self.inner.host_access.read().unwrap_or_else(PoisonError::into_inner);
        match &self.inner.memory {
            Memory::Device(memory) => return memory.read(offset, bytes),
            Memory::Portable(memory) if !memory.is_on_host() => return memory.read(offset, bytes),
            _ => {}
        }
        // SAFETY: the range is host memory inside the buffer, and the lock keeps safe writers out.
        unsafe { ptr::copy(source as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Copies `bytes` into the buffer at `offset`. Every command dispatched afterwards sees them.
    ///
    /// # Errors
    ///
    /// As for [`Buffer::read`].
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let destination = self.locate(offset, bytes.len())?;
        let _writing = self.inner.host_access.write().unwrap_or_else(PoisonError::into_inner);
        match &self.inner.memory {
            Memory::Device(memory) => return memory.write(offset, bytes),
            Memory::Portable(memory) if !memory.is_on_host() => return memory.write(offset, bytes),
            _ => {}
        }
        // SAFETY: the range is host memory inside the buffer, and the lock keeps safe readers and writers out.
        unsafe { ptr::copy(bytes.as_ptr(), destination as *mut u8, bytes.len()) };
        Ok(())
    }

    /// The whole 64-bit words of a buffer in host memory, for talking to a kernel while it runs.
    ///
    /// A GPU's loads and stores of a word are atomic against the host's, but its read-modify-writes are not.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a GPU's own memory.
    ///
    /// # Safety
    ///
    /// While a word is used through the slice, every other access to it must be a 64-bit atomic one, or be ordered
    /// before or after. [`Buffer::read`] and [`Buffer::write`] are not atomic.
    pub unsafe fn atomic_words(&self) -> Result<&[AtomicU64]> {
        if self.is_device_memory() {
            let help = "allocate it with `Fabric::allocate`";
            return Err(Error::Invalid(format!("the host cannot address {self:?}\nhelp: {help}")));
        }
        // SAFETY: the memory is aligned and initialised, and lives as long as `self`.
        Ok(unsafe { slice::from_raw_parts(self.locate(0, 0)? as *const AtomicU64, self.len() / 8) })
    }

    /// The address of the first byte as `device` sees it; on the CPU, a host pointer. Vulkan and Metal have no
    /// addresses, so there it only tells the bytes of all live buffers apart, and no kernel can follow it.
    ///
    /// An address keeps nothing alive: see [`Argument::Retain`](crate::Argument::Retain).
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`] if `device` cannot reach the buffer.
    pub fn device_address(&self, device: &Device) -> Result<u64> {
        self.range_address(device, 0, 0)
    }

    /// The address of a range, once it is known that `device` can reach all of it.
    pub(crate) fn range_address(&self, device: &Device, offset: usize, len: usize) -> Result<u64> {
        match (&self.inner.memory, device.backend()) {
            (_, Backend::Cpu(_)) if !self.is_device_memory() => self.locate(offset, len),
            (Memory::Shared(_), Backend::Cuda(_)) => self.locate(offset, len),
            (Memory::Portable(memory), Backend::Portable(context)) if memory.is_on(context) => self.locate(offset, len),
            (Memory::Registered(memory), Backend::Cuda(context)) if memory.is_on(context) => {
                self.locate(offset, len).map(|_| memory.device_address() + offset as u64)
            }
            (Memory::Device(memory), Backend::Cuda(context)) if memory.is_on(context) => self.locate(offset, len),
            _ => Err(device.wrong_device(format!("a buffer of {} bytes", self.len()))),
        }
    }

    pub(crate) fn is_device_memory(&self) -> bool {
        match &self.inner.memory {
            Memory::Portable(memory) => !memory.is_on_host(),
            memory => matches!(memory, Memory::Device(_)),
        }
    }

    /// Of a buffer that a Vulkan or Metal device has been found to reach.
    pub(crate) fn portable(&self) -> &portable::Memory {
        let Memory::Portable(memory) = &self.inner.memory else { unreachable!("such a device reaches no other") };
        memory
    }

    fn locate(&self, offset: usize, len: usize) -> Result<u64> {
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            return Err(Error::OutOfRange { offset, len, buffer_len: self.len() });
        }
        let base = match &self.inner.memory {
            Memory::Host(memory) => memory.address(),
            Memory::Shared(memory) => memory.address(),
            Memory::Registered(memory) => memory.address(),
            Memory::Device(memory) => memory.address(),
            Memory::Portable(memory) => memory.address(),
        };
        Ok(base + offset as u64)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.inner.memory {
            Memory::Host(_) => "host",
            _ if self.is_device_memory() => "GPU",
            _ => "shared",
        };
        write!(f, "Buffer({} bytes of {place} memory)", self.len())
    }
}
