//! Finding the GPUs, and what each will be opened with.

use std::sync::OnceLock;

use wgpu::{CooperativeScalarType, DeviceType, Features, InstanceFlags};

use super::{MAX_VALUE_BYTES, PortableOptions, hal};
use crate::{DeviceInfo, Engine};

/// Where a Vulkan or Metal device computes, in the order of the listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum GpuKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the CPU's memory.
    Integrated,
    /// A virtual GPU, or one that does not say.
    Other,
    /// The CPU, as with lavapipe.
    Software,
}

/// What the kernels of a Vulkan or Metal device may use, after its [`PortableOptions`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortableInfo {
    /// Where it computes.
    pub kind: GpuKind,
    /// The driver's name and version. Metal gives none.
    pub driver: String,
    /// The most bytes of one buffer argument.
    pub max_binding_bytes: usize,
    /// The most buffers that a kernel can use.
    pub max_bindings: u32,
    /// The most threads in a block (a workgroup).
    pub max_block_threads: u32,
    /// The most blocks along each axis of a grid.
    pub max_grid: u32,
    /// The least and the greatest size that a subgroup may have, if there are subgroup operations.
    pub subgroup_sizes: Option<(u32, u32)>,
    /// Whether a kernel may `enable f16`.
    pub f16: bool,
    /// The sides of the square cooperative matrices that multiply `f16` into `f32`.
    pub matrix_sides: Vec<u32>,
}

pub(super) struct Adapter {
    pub(super) raw: wgpu::Adapter,
    pub(super) features: Features,
    pub(super) limits: wgpu::Limits,
    pub(super) info: DeviceInfo,
}

pub(crate) fn list(engine: Engine, options: PortableOptions) -> Vec<DeviceInfo> {
    adapters(engine, options).into_iter().map(|adapter| adapter.info).collect()
}

/// By ordinal. There are none if the system lacks the API, or its loader.
pub(super) fn adapters(engine: Engine, options: PortableOptions) -> Vec<Adapter> {
    static FOUND: OnceLock<Vec<wgpu::Adapter>> = OnceLock::new();
    if engine != Engine::PORTABLE {
        return Vec::new();
    }
    let found = FOUND.get_or_init(|| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        // No validation layers, even in a debug build.
        descriptor.flags = InstanceFlags::empty();
        pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::all()))
    });
    let usable = found.iter().filter(|raw| raw.features().contains(Features::IMMEDIATES));
    let mut adapters: Vec<_> = usable.map(|raw| Adapter::new(raw, options)).collect();
    adapters.sort_by_key(|adapter| adapter.info.portable.as_ref().map(|info| info.kind));
    adapters
}

impl Adapter {
    fn new(raw: &wgpu::Adapter, options: PortableOptions) -> Self {
        let (about, mut limits) = (raw.get_info(), raw.limits());
        options.lower(&mut limits);
        limits.max_immediate_size = MAX_VALUE_BYTES;

        let is_usable = |shape: &wgpu::CooperativeMatrixProperties| {
            (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
                && [shape.n_size, shape.k_size] == [shape.m_size; 2]
                && options.allows_matrices(shape.m_size)
        };
        let shapes = raw.cooperative_matrix_properties().into_iter().filter(is_usable);
        let mut matrix_sides: Vec<_> = shapes.map(|shape| shape.m_size).collect();
        let mut wanted = Features::IMMEDIATES
            | Features::MAPPABLE_PRIMARY_BUFFERS
            | Features::TIMESTAMP_QUERY
            | Features::SHADER_F16;
        wanted.set(Features::SUBGROUP | Features::SUBGROUP_BARRIER, !options.no_subgroups);
        wanted.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, !matrix_sides.is_empty());
        let features = raw.features() & wanted;
        matrix_sides.retain(|_| features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16));

        let kind = match about.device_type {
            DeviceType::DiscreteGpu => GpuKind::Discrete,
            DeviceType::IntegratedGpu => GpuKind::Integrated,
            DeviceType::VirtualGpu | DeviceType::Other => GpuKind::Other,
            DeviceType::Cpu => GpuKind::Software,
        };
        let portable = PortableInfo {
            kind,
            driver: format!("{} {}", about.driver, about.driver_info).trim().into(),
            max_binding_bytes: limits.max_storage_buffer_binding_size.min(max_part_bytes(&limits) as u64) as usize & !3,
            max_bindings: limits.max_storage_buffers_per_shader_stage,
            max_block_threads: limits.max_compute_invocations_per_workgroup,
            max_grid: limits.max_compute_workgroups_per_dimension,
            subgroup_sizes: (features.contains(Features::SUBGROUP))
                .then_some((about.subgroup_min_size, about.subgroup_max_size)),
            f16: features.contains(Features::SHADER_F16),
            matrix_sides,
        };
        let info = DeviceInfo {
            name: about.name,
            processors: 1,
            compute_capability: None,
            shared_memory_per_block: limits.max_compute_workgroup_storage_size as usize,
            total_memory: hal::memory(raw).total,
            // Neither API says, and most such GPUs drive a display.
            watchdog: kind != GpuKind::Software,
            memory_bandwidth: None,
            portable: Some(portable),
        };
        Self { raw: raw.clone(), features, limits, info }
    }
}

/// The most bytes of one allocation. It is whole pages, and leaves room to align a mapping.
pub(super) fn max_part_bytes(limits: &wgpu::Limits) -> usize {
    (limits.max_buffer_size as usize - 1024) & !0xFFFF
}
