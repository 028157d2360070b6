//! Whether a Vulkan or Metal device is worth using unasked, and how fast its memory is.

use std::time::Instant;

use dwell_exec::measure_rates;
use dwell_formats::Format;
use dwell_runtime::{Device, Engine as DeviceKind, Fabric, GpuKind};

use crate::{DeviceChoice, Result};

/// More than a GPU's caches hold.
const COPY_BYTES: usize = 128 << 20;

/// The bytes a second that a GPU's memory moves in a copy, which neither API says.
pub(super) fn measure_bandwidth(gpu: &Device) -> Result<f64> {
    let copy = gpu.queue()?.prepare_copy(&gpu.allocate(COPY_BYTES)?, 0, &gpu.allocate(COPY_BYTES)?, 0, COPY_BYTES)?;
    let mut seconds = f64::MAX;
    for _ in 0..4 {
        let began = Instant::now();
        // SAFETY: nothing else has the buffers, and each copy ends before the next.
        unsafe { copy.dispatch() }?.wait()?;
        seconds = seconds.min(began.elapsed().as_secs_f64());
    }
    Ok(2.0 * COPY_BYTES as f64 / seconds)
}

/// Half of its bandwidth is what decoding is taken to reach.
fn beats_the_cpu(gpu: &Device) -> Result<bool> {
    Ok(measure_bandwidth(gpu)? / 2.0 > measure_rates(&Device::open(DeviceKind::Cpu, 0)?, None, Format::Q4K)?.cpu)
}

fn is_worth_using(kind: GpuKind, is_faster: impl FnOnce() -> bool) -> bool {
    kind == GpuKind::Discrete || kind != GpuKind::Software && is_faster()
}

impl DeviceChoice {
    /// The device that [`Auto`](Self::Auto) takes where CUDA cannot be used, if any. The list starts with the best.
    #[doc(hidden)]
    pub fn instead_of_cuda() -> Option<Device> {
        let listed = Fabric::resolve().and_then(|fabric| fabric.portable_gpus(DeviceKind::PORTABLE)).ok()?;
        let open = || Device::open(DeviceKind::PORTABLE, 0).ok();
        let is_faster = || open().is_some_and(|gpu| beats_the_cpu(&gpu).unwrap_or(false));
        is_worth_using(listed.first()?.portable.as_ref()?.kind, is_faster).then(open)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_takes_no_software_device_and_an_integrated_gpu_only_if_it_is_faster() {
        assert!(is_worth_using(GpuKind::Discrete, || unreachable!()) && !is_worth_using(GpuKind::Software, || true));
        assert!(is_worth_using(GpuKind::Integrated, || true) && !is_worth_using(GpuKind::Integrated, || false));
    }
}
