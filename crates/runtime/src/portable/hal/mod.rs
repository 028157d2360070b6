//! What wgpu does not offer, from the API below it: free memory, and host memory that a GPU addresses while it is
//! mapped.

use wgpu::hal::{BufferDescriptor, Device as _, MemoryFlags};
use wgpu::{BufferUsages, BufferUses};

use super::memory::descriptor;

#[cfg_attr(target_vendor = "apple", path = "metal.rs")]
#[cfg_attr(not(target_vendor = "apple"), path = "vulkan.rs")]
mod api;

use api::Api;
pub(super) use api::{import, memory, open};

/// Of the GPU's own memory, in bytes.
pub(super) struct MemoryInfo {
    pub(super) total: u64,
    pub(super) free: u64,
}

/// A buffer of coherent host memory and its address, or None if memory is short. wgpu would not let the GPU use a
/// buffer that it had mapped itself.
pub(super) fn allocate_mapped(device: &wgpu::Device, size: usize) -> Option<(wgpu::Buffer, u64)> {
    // To be read, so that the host caches it. Resolving timestamps is a copy.
    let usage = BufferUses::MAP_READ | BufferUses::STORAGE_READ_WRITE | BufferUses::COPY_DST;
    let wanted = BufferDescriptor { label: None, size: size as u64, usage, memory_flags: MemoryFlags::empty() };
    // SAFETY: the device is not destroyed. The buffer is its own, and either goes to wgpu as it was described, or is
    // destroyed unused. The mapping lasts as long as the buffer.
    unsafe {
        let hal = device.as_hal::<Api>()?;
        let (raw, _) = hal.create_buffer(&wanted).ok()?;
        let Some(mapping) = hal.map_buffer(&raw, 0..wanted.size).ok().filter(|mapping| mapping.is_coherent) else {
            hal.destroy_buffer(raw);
            return None;
        };
        let usage = BufferUsages::STORAGE | BufferUsages::QUERY_RESOLVE;
        Some((device.create_buffer_from_hal::<Api>(raw, &descriptor(size, usage)), mapping.ptr.as_ptr() as u64))
    }
}
