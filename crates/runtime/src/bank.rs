//! Large host memory that is filled once, and then pinned or locked.

use std::{fmt, io, slice};

use dwell_sys::memory::Mapping;

use crate::buffer::{Memory, map_host};
use crate::device::Backend;
use crate::{Buffer, Device, Error, HostResidency, Result, cuda, portable};

/// Zeroed host memory, on huge pages where the system has them, that no device can reach yet.
///
/// It is filled before it is pinned, since pinning first would fault in every page on one thread.
pub struct HostBank {
    mapping: Mapping,
    len: usize,
}

/// A [`HostBank`] that has been [settled](HostBank::settle).
#[derive(Debug)]
#[non_exhaustive]
pub struct SettledBank {
    /// Its bytes. A GPU can address them only if they are pinned.
    pub buffer: Buffer,
    /// The class that it has, which may be weaker than the one asked for.
    pub residency: HostResidency,
    /// Why each stronger class was refused, naming the limit.
    pub refusals: Vec<Error>,
}

impl HostBank {
    /// Reserves `len` bytes, which take memory as they are written.
    pub fn new(len: usize) -> Result<Self> {
        let mapping = map_host(len)?;
        mapping.prefer_huge_pages();
        Ok(Self { mapping, len })
    }

    /// Its bytes, to fill from any number of threads.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is initialised, and nothing else has its address until `settle` consumes it.
        unsafe { slice::from_raw_parts_mut(self.mapping.address() as *mut u8, self.len) }
    }

    /// Gives it the residency `wanted`, or else the next weaker one that works. Pinning needs `device` to be a GPU.
    /// Locking raises the process's soft `RLIMIT_MEMLOCK` to the hard one if it has to.
    pub fn settle(self, wanted: HostResidency, device: &Device) -> SettledBank {
        let (Self { mut mapping, len }, mut refusals) = (self, Vec::new());
        if wanted == HostResidency::Pinned {
            let pinned = match device.backend() {
                Backend::Cuda(context) => cuda::RegisteredMemory::new(context, mapping).map(Memory::Registered),
                Backend::Portable(context) => portable::Memory::import(context, mapping).map(Memory::Portable),
                Backend::Cpu(_) => {
                    Err((mapping, Error::System { action: "pin memory", reason: "that needs a GPU".into() }))
                }
            };
            match pinned {
                Ok(memory) => {
                    return SettledBank { buffer: Buffer::new(memory, len), residency: wanted, refusals };
                }
                Err((unpinned, refusal)) => {
                    mapping = unpinned;
                    refusals.push(refusal);
                }
            }
        }
        let refuse =
            |error: io::Error| refusals.push(Error::System { action: "lock memory", reason: error.to_string() });
        let is_locked = wanted != HostResidency::Pageable && mapping.lock().map_err(refuse).is_ok();
        let residency = if is_locked { HostResidency::Locked } else { HostResidency::Pageable };
        SettledBank { buffer: Buffer::new(Memory::Host(mapping), len), residency, refusals }
    }
}

impl fmt::Debug for HostBank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBank({} bytes)", self.len)
    }
}
