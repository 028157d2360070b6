//! The calls of Metal itself.

use std::ptr::NonNull;

use objc2_metal::{MTLDevice, MTLResourceOptions};
use wgpu::hal::metal;

use super::{MemoryInfo, descriptor};

pub(super) type Api = metal::Api;

const PAGE: usize = if cfg!(target_arch = "aarch64") { 16 << 10 } else { 4 << 10 };

pub(in crate::portable) fn open(
    adapter: &wgpu::Adapter,
    wanted: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    pollster::block_on(adapter.request_device(wanted)).map_err(|error| error.to_string())
}

/// Metal's working set: what it can keep on the GPU without paging.
pub(in crate::portable) fn memory(adapter: &wgpu::Adapter) -> MemoryInfo {
    // SAFETY: the adapter is only asked about itself.
    let hal = unsafe { adapter.as_hal::<Api>() }.expect("the adapter is Metal's");
    let total = hal.raw_device().recommendedMaxWorkingSetSize();
    MemoryInfo { total, free: total.saturating_sub(hal.raw_device().currentAllocatedSize() as u64) }
}

/// A buffer over the pages that hold `len` bytes at `address`.
///
/// # Safety
///
/// `address` begins a page, and those pages stay mapped until the buffer is destroyed and the GPU is done with it.
pub(in crate::portable) unsafe fn import(
    device: &wgpu::Device,
    address: u64,
    len: usize,
) -> Result<wgpu::Buffer, String> {
    let (pointer, size) = (NonNull::new(address as *mut _).expect("it is mapped"), len.next_multiple_of(PAGE));
    // SAFETY: the range is whole pages of one mapping, and the buffer goes to wgpu with its true size.
    unsafe {
        let hal = device.as_hal::<Api>().expect("the device is Metal's");
        let shared = MTLResourceOptions::StorageModeShared;
        let raw = hal.raw_device().newBufferWithBytesNoCopy_length_options_deallocator(pointer, size, shared, None);
        let buffer = metal::Device::buffer_from_raw(raw.ok_or_else(|| format!("Metal refused to import {len} bytes"))?);
        Ok(device.create_buffer_from_hal::<Api>(buffer, &descriptor(size, wgpu::BufferUsages::STORAGE)))
    }
}
