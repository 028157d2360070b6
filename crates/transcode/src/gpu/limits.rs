//! What a GPU takes. The rest stays on the CPU, which never holds an image whole.

use dwell_runtime::DeviceInfo;

use super::plan::Plan;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// In one image.
    pub(super) pixels: usize,
    /// The GPU's memory for one batch.
    pub(super) bytes: usize,
    /// Thread blocks along a grid's first axis.
    grid: u32,
}

impl Limits {
    pub(super) const CUDA: Self = Self { pixels: 1 << 26, bytes: usize::MAX, grid: i32::MAX as u32 };

    /// On Vulkan and Metal a batch is one binding. An image's stage is one dispatch, which a slow GPU must finish
    /// before its watchdog.
    pub(super) fn of(device: &DeviceInfo) -> Self {
        let Some(portable) = &device.portable else { return Self::CUDA };
        Self { pixels: 1 << 25, bytes: portable.max_binding_bytes, grid: portable.max_grid }
    }

    /// Whether its launches fit. The other kernels have fewer thread blocks than 65,535 within `pixels`.
    pub(super) fn admits(&self, plan: &Plan) -> bool {
        plan.shape.code_blocks.max(plan.dims.intervals) <= self.grid
    }
}
