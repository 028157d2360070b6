//! The calls of Vulkan itself.

use ash::ext::{external_memory_host, memory_budget};
use ash::vk;
use wgpu::hal::vulkan;

use super::{MemoryInfo, descriptor};

pub(super) type Api = vulkan::Api;

/// The smallest page of any system. A driver that imports only larger units is refused.
const PAGE: usize = 4096;

/// Opens the GPU, with the extension that imports host memory if it has that.
pub(in crate::portable) fn open(
    adapter: &wgpu::Adapter,
    wanted: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    // SAFETY: the features and limits are within the adapter's, the one extension that is added is supported, and the
    // device goes to wgpu with the descriptor that it was opened by.
    unsafe {
        let hal = adapter.as_hal::<Api>().expect("the adapter is Vulkan's");
        let imports = hal.physical_device_capabilities().supports_extension(external_memory_host::NAME);
        let extend: Box<vulkan::CreateDeviceCallback<'_>> =
            Box::new(|arguments| arguments.extensions.extend(imports.then_some(external_memory_host::NAME)));
        let open = hal.open_with_callback(
            wanted.required_features,
            &wanted.required_limits,
            &wanted.memory_hints,
            Some(extend),
        );
        adapter
            .create_device_from_hal(open.map_err(|error| error.to_string())?, wanted)
            .map_err(|error| error.to_string())
    }
}

/// Of the largest heap on the device. A driver that keeps no budget has all of it free.
pub(in crate::portable) fn memory(adapter: &wgpu::Adapter) -> MemoryInfo {
    // SAFETY: the adapter is only asked about itself, and for a budget only if it has one.
    unsafe {
        let hal = adapter.as_hal::<Api>().expect("the adapter is Vulkan's");
        let (instance, gpu) = (hal.shared_instance(), hal.raw_physical_device());
        let properties = instance.raw_instance().get_physical_device_memory_properties(gpu);
        let heaps = properties.memory_heaps_as_slice().iter().enumerate();
        let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let (index, total) =
            local.map(|(index, heap)| (index, heap.size)).max_by_key(|heap| heap.1).unwrap_or_default();
        let has_budget = hal.physical_device_capabilities().supports_extension(memory_budget::NAME);
        if !has_budget || instance.instance_api_version() < vk::API_VERSION_1_1 {
            return MemoryInfo { total, free: total };
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        instance.raw_instance().get_physical_device_memory_properties2(gpu, &mut properties);
        MemoryInfo { total, free: budget.heap_budget[index].saturating_sub(budget.heap_usage[index]).min(total) }
    }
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
    const HANDLE: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;
    let (pointer, size) = (address as *mut std::ffi::c_void, len.next_multiple_of(PAGE));
    let refused = |error: vk::Result| format!("the driver refused to import {len} bytes: {error}");
    // SAFETY: the extension is enabled, and the range is aligned as it asks. The buffer and the memory either go to
    // wgpu, bound together, or are freed unused.
    unsafe {
        let hal = device.as_hal::<Api>().expect("the device is Vulkan's");
        let (instance, gpu, raw) = (hal.shared_instance().raw_instance(), hal.raw_physical_device(), hal.raw_device());
        if !hal.enabled_device_extensions().contains(&external_memory_host::NAME) {
            return Err("the driver lacks VK_EXT_external_memory_host".into());
        }
        let mut limits = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        instance
            .get_physical_device_properties2(gpu, &mut vk::PhysicalDeviceProperties2::default().push_next(&mut limits));
        if limits.min_imported_host_pointer_alignment > PAGE as u64 {
            return Err(format!(
                "the driver imports only units of {} bytes",
                limits.min_imported_host_pointer_alignment
            ));
        }
        let mut host = vk::MemoryHostPointerPropertiesEXT::default();
        let ask = external_memory_host::Device::new(instance, raw).fp().get_memory_host_pointer_properties_ext;
        ask(raw.handle(), HANDLE, pointer, &mut host).result().map_err(refused)?;

        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HANDLE);
        let wanted = vk::BufferCreateInfo::default().size(size as u64).usage(vk::BufferUsageFlags::STORAGE_BUFFER);
        let buffer = raw.create_buffer(&wanted.push_next(&mut external), None).map_err(refused)?;
        let allowed = host.memory_type_bits & raw.get_buffer_memory_requirements(buffer).memory_type_bits;
        let types = instance.get_physical_device_memory_properties(gpu).memory_types;
        let suits = |&index: &usize| {
            allowed >> index & 1 == 1 && types[index].property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
        };
        let bound = (0..types.len()).find(suits).ok_or(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE).and_then(|index| {
            let mut source = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HANDLE).host_pointer(pointer);
            let wanted = vk::MemoryAllocateInfo::default().allocation_size(size as u64).memory_type_index(index as u32);
            let memory = raw.allocate_memory(&wanted.push_next(&mut source), None)?;
            raw.bind_buffer_memory(buffer, memory, 0).inspect_err(|_| raw.free_memory(memory, None)).map(|()| memory)
        });
        let memory = bound.inspect_err(|_| raw.destroy_buffer(buffer, None)).map_err(refused)?;
        let buffer = vulkan::Buffer::from_raw_managed(buffer, memory, 0, size as u64);
        Ok(device.create_buffer_from_hal::<Api>(buffer, &descriptor(size, wgpu::BufferUsages::STORAGE)))
    }
}
