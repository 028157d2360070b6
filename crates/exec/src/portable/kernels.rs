//! A program's kernels on a device. The driver compiles each when a step first needs it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use dwell_kernels::gpu::GEMV_ROWS;
use dwell_kernels::portable::Span;
use dwell_kernels::portable::matrix::grid_points;
use dwell_runtime::{Argument, Buffer, Completion, Device, Kernel, Queue};

use super::lowering::{Context, Launch, Limits};
use super::offload::Parts;
use super::work;
use crate::gpu::backend::{Bindings, Command, ExpertHost, Kernels, Megakernel, Work};
use crate::gpu::sampling::GpuSampler;
use crate::{Error, Result};

/// An allocation ends where it can, before it passes this.
const ALLOCATION_BYTES: usize = 1 << 30;

/// In a step of many rows, a launch of so many threads starts a submission. The runtime bounds one by its threads alone,
/// but each of these does far more than a copy's, and a display's watchdog would not wait for many layers.
const LONG_LAUNCH_THREADS: usize = 1 << 14;

pub(super) struct PortableKernels {
    /// By their text.
    kernels: Mutex<HashMap<String, Kernel>>,
    limits: Limits,
    grids: Buffer,
    cuts: Vec<usize>,
    /// It has ended. Waiting for it takes no time, but ends a submission.
    ended: Completion,
}

impl PortableKernels {
    /// Refuses a program or a capacity that is beyond the device's limits.
    pub(super) fn new(bindings: Bindings<'_>, device: &Device) -> Result<Self> {
        let foreign = || Error::Unsupported(format!("{} is neither a Vulkan nor a Metal device", device.info().name));
        let limits = Limits::of(device.info().portable.as_ref().ok_or_else(foreign)?);
        // Offloaded experts have no memory yet, and what stands in for it is no part of the layout.
        let plan = bindings.offload.map(|plan| plan.at(work::ELSEWHERE));
        let bindings = Bindings { offload: plan.as_ref(), ..bindings };
        let launches = work::every_launch(Context::new(bindings, limits, work::ELSEWHERE))?;
        let spans =
            launches.iter().flat_map(|launch| &launch.kernel.bindings).filter(|it| it.address < work::ELSEWHERE);
        let ranges = spans.map(|span| span.address as usize..span.address as usize + span.bytes).collect();
        // wgpu binds an allocation read-only only if a launch writes none of it, so the weights have their own.
        let cuts = cuts(ranges, bindings.layout.weights_range(), ALLOCATION_BYTES);
        let points = grid_points();
        let grids = device.allocate(size_of_val(&points[..]))?;
        // SAFETY: nothing else has the buffer yet, and the fill is waited for.
        let ended = unsafe { device.queue()?.prepare_fill(&grids, 0, 4, 0)?.dispatch() }?;
        ended.wait()?;
        grids.write(0, bytemuck::cast_slice(&points))?;
        Ok(Self { kernels: Mutex::default(), limits, grids, cuts, ended })
    }

    fn kernel(&self, device: &Device, launch: &Launch) -> Result<Kernel> {
        let (text, mut known) = (launch.kernel.text(), self.kernels.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(kernel) = known.get(&text) {
            return Ok(kernel.clone());
        }
        let kernel = device.load_wgsl(&launch.label, &text)?.kernel("main")?;
        Ok(known.entry(text).or_insert(kernel).clone())
    }
}

/// Cuts that none of the `ranges` crosses: around `apart`, and wherever a part would otherwise be longer than `most`.
fn cuts(mut ranges: Vec<Range<usize>>, apart: Range<usize>, most: usize) -> Vec<usize> {
    ranges.sort_by_key(|range| range.start);
    // `free` is the last start that no range crosses.
    let (mut cuts, mut last, mut free, mut end) = (Vec::new(), 0, 0, 0);
    for range in ranges {
        if range.start >= end {
            free = range.start;
        }
        end = end.max(range.end);
        if free > last && (end - last > most || apart.contains(&free) != apart.contains(&last)) {
            last = *cuts.push_mut(free);
        }
    }
    cuts
}

impl Kernels for PortableKernels {
    unsafe fn prepare(
        &self,
        bindings: Bindings<'_>,
        work: Work<'_>,
        queue: &Queue,
        buffers: &[&Buffer],
    ) -> Result<Vec<Command>> {
        let device = queue.device();
        let starts = buffers.iter().copied().chain([&self.grids]).map(|it| Ok((it, it.device_address(device)?)));
        let starts = starts.collect::<Result<Vec<_>>>()?;
        let find = |address: u64| {
            let holds = |(buffer, start): &&(&Buffer, u64)| (*start..start + buffer.len() as u64).contains(&address);
            let &(buffer, start) = starts.iter().find(holds).expect("the caller gives every buffer");
            (buffer, (address - start) as usize)
        };
        let command = |prepared, label, experts_of| Command { prepared, label, waits: true, experts_of };
        if let Work::FetchStep { source, class } = work {
            let ((memory, _), (mailbox, offset)) = (find(bindings.base), find(source));
            let copy = queue.prepare_copy(memory, 0, mailbox, offset, class.descriptor_bytes())?;
            return Ok(vec![command(copy, "step".into(), None)]);
        }
        let is_long = matches!(work, Work::Stages { class, .. } if class.rows > GEMV_ROWS);
        let mut commands = Vec::new();
        let prepare = |launch: Launch| {
            if is_long && launch.kernel.grid.iter().product::<usize>() * launch.kernel.threads >= LONG_LAUNCH_THREADS {
                commands.push(command(queue.prepare_wait(&self.ended)?, launch.label.clone(), launch.experts_of));
            }
            let bind = |&Span { address, bytes }| {
                let (buffer, offset) = find(address);
                Argument::BufferRange(buffer, offset, bytes)
            };
            let values = launch.kernel.values.iter().map(|&(_, value)| Argument::U32(value));
            let arguments = Vec::from_iter(launch.kernel.bindings.iter().map(bind).chain(values));
            let (grid, block) = (launch.kernel.grid.map(|side| side as u32), [launch.kernel.threads as u16, 1, 1]);
            // SAFETY: each binding is sized for the capacity, and the caller answers for what kernels index with.
            let prepared = unsafe { queue.prepare(&self.kernel(device, &launch)?, grid, block, &arguments) }?;
            commands.push(command(prepared, launch.label, launch.experts_of));
            Ok::<_, Error>(())
        };
        let context = Context::new(bindings, self.limits, self.grids.device_address(device)?);
        let rest = |address| {
            let (buffer, offset) = find(address);
            Span { address, bytes: buffer.len() - offset }
        };
        work::lower(context, work, device, rest)?.into_iter().try_for_each(prepare)?;
        Ok(commands)
    }

    fn cuts(&self) -> &[usize] {
        &self.cuts
    }

    fn allocate_slots(&self, device: &Device, bytes: usize, slot: usize) -> Result<Buffer> {
        let Parts { bytes, count, .. } = Parts::new(bytes, slot, self.limits);
        Ok(device.allocate_split(count * bytes, &Vec::from_iter((1..count).map(|part| part * bytes)))?)
    }

    fn uses_int8(&self) -> bool {
        false
    }

    fn connect(&mut self, _: &Device, _: Arc<dyn ExpertHost>) -> Result<bool> {
        Ok(false)
    }

    fn serve(&mut self, _: bool) {}

    fn megakernel(
        &self,
        _: Bindings<'_>,
        _: &Device,
        _: &Buffer,
        _: &GpuSampler,
    ) -> Result<Option<Box<dyn Megakernel>>> {
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn cuts_keep_the_weights_apart_and_cross_no_binding() {
        let ranges = vec![0..1, 1..5, 5..9, 9..14, 12..18, 9..10, 18..20, 20..22, 22..24];
        assert_eq!(super::cuts(ranges, 1..20, 10), [1, 9, 18, 20]);
    }
}
