//! The commands that take one batch from its upload to its readback.

use bytemuck::bytes_of;
use dwell_runtime::Argument::{Buffer as Whole, BufferAt, Bytes, U32};
use dwell_runtime::{Argument, Buffer, Compiler, Device, Kernel, PreparedGpu, Result};

use super::abi::{CELL_COLUMNS, CELL_ROWS, COMPOSE_ROWS, THREADS};
use super::batch::Batch;
use super::codegen;
use super::wgsl::{self, Wgsl};
use super::workspace::Workspace;
use crate::timings::Stage;

/// Enough loads in flight to fill the bus.
const TRANSFER_BLOCKS: u32 = 32;

macro_rules! kernels {
    ($($name:ident),*) => {
        pub(super) struct Kernels {
            $($name: Kernel,)*
            /// On Vulkan and Metal.
            wgsl: Option<Wgsl>,
        }

        #[cfg(test)]
        pub(crate) const KERNELS: &[&str] = &[$(stringify!($name)),*];

        impl Kernels {
            pub(super) fn load(device: &Device) -> Result<Self> {
                if let Some(info) = &device.info().portable {
                    let wgsl = Wgsl::load(device, info)?;
                    return Ok(Self { $($name: wgsl.module.kernel(stringify!($name))?,)* wgsl: Some(wgsl) });
                }
                let (compiler, target) = (Compiler::find()?, device.info().compute_capability.expect("a card has one"));
                let load = |name| device.load(&compiler.compile(&codegen::source(name), target)?)?.kernel(name);
                // Not on rayon, whose threads may be waiting for this one.
                std::thread::scope(|scope| {
                    $(let $name = scope.spawn(|| load(stringify!($name)));)*
                    Ok(Self { $($name: $name.join().expect("compiling does not panic")?,)* wgsl: None })
                })
            }
        }
    };
}

kernels! {
    transfer, decode_huffman, inverse_dct, compose_direct, compose_rounded, forward_dwt, find_significant,
    encode_blocks, place_segments, compact, requantize, inverse_dwt, sum_errors
}

impl Batch {
    /// Each depends on the one before. They leave the status in the workspace's `readback`, and then the segments if
    /// those fit. `bands` gets the second working buffer as the wavelet leaves it.
    pub(super) fn commands(
        &self,
        kernels: &Kernels,
        workspace: &Workspace,
        bands: Option<&Buffer>,
    ) -> Result<Vec<(Stage, PreparedGpu)>> {
        let (Workspace { queue, memory, upload, readback, .. }, offsets) = (workspace, self.offsets());
        let Self { pass, shape, dims, sections, .. } = self;
        // WGSL fixes a kernel's threads and its shared memory.
        let (decoder_threads, placer_threads, coder_bytes) = match kernels.wgsl {
            Some(_) => (wgsl::MAX_THREADS, wgsl::MAX_THREADS, 0),
            None => (self.decoder_threads, 1024, 4 * dims.coder_words as usize),
        };
        let launch = |kernel: &Kernel, grid: [u32; 3], threads: u32, arguments: &[Argument<'_>]| {
            let as_words =
                kernels.wgsl.as_ref().map(|it| it.arguments(memory, offsets.input + sections.shape, arguments));
            let arguments = as_words.as_deref().unwrap_or(arguments);
            // SAFETY: the workspace has room for `offsets` and the upload. `Plan` and `Upload` give every place that a
            // kernel reaches within those, and give each sample and segment one writer.
            unsafe { queue.prepare(kernel, grid, [threads as u16, 1, 1], arguments) }
        };
        // For a kernel that leaves most of the GPU idle. If it queued behind the large ones of other batches, all would
        // fall into step, and wait for the bus and the Huffman decoder at the same time.
        let launch_small = |kernel: &Kernel, grid, threads, arguments: &[Argument<'_>]| {
            launch(&kernel.with_high_priority(), grid, threads, arguments)
        };
        let at = |offset| BufferAt(memory, offset);
        let transfer = |bytes, room: usize, from, to| {
            launch_small(&kernels.transfer, [TRANSFER_BLOCKS, 1, 1], 256, &[bytes, U32(room as u32), from, to])
        };
        let [input, planes, blocks, pictures, intervals] =
            [0, sections.planes, sections.blocks, sections.pictures, sections.intervals]
                .map(|to| at(offsets.input + to));
        let [total, refused, results] = [0, 4, offsets.results].map(|to| at(offsets.status + to));
        let (first, second, starts) = (at(0), at(offsets.second), at(offsets.starts));
        let coefficients = if dims.intervals > 0 { at(offsets.coefficients) } else { input };
        let (room, described) = (self.room as u32, Bytes(bytes_of(shape)));
        // A warp's cells across a plane, and the thread blocks for all. An odd origin adds a sample to the first.
        let cells = |(width, height), done: u32, columns: u32, rows: u32, odd: bool| {
            let count = |side: u32, cell| (side.div_ceil(1 << done) + u32::from(odd)).div_ceil(cell);
            let across = count(width, columns);
            (U32(across), (across * count(height, rows)).div_ceil(THREADS / 32))
        };
        let idct = |integers: bool, to| {
            let most = shape.grids.iter().fold(0, |most, grid| most.max(grid.across * grid.size[1].div_ceil(8)));
            let arguments = [described, pictures, U32(integers.into()), coefficients, to];
            launch(&kernels.inverse_dct, [most.div_ceil(THREADS), shape.components, room], THREADS, &arguments)
        };
        let on_pixels = |kernel, buffers: &[Argument<'_>]| {
            let size = if shape.transpose == 0 { dims.largest } else { (dims.largest.1, dims.largest.0) };
            let (across, in_all) = cells(size, 0, 32, COMPOSE_ROWS, false);
            let arguments = [&[described, pictures, planes, across], buffers].concat();
            launch(kernel, [in_all, dims.planes / shape.group, room], THREADS, &arguments)
        };
        let wavelet = |kernel, done, more: &[Argument<'_>]| {
            let (across, in_all) = cells(dims.largest, done, CELL_COLUMNS, CELL_ROWS, dims.offset);
            let arguments = [&[described, pictures, planes, U32(done), across, first, second], more].concat();
            let grid = [in_all, dims.planes, room];
            if done == 0 {
                launch(kernel, grid, THREADS, &arguments)
            } else {
                launch_small(kernel, grid, THREADS, &arguments)
            }
        };
        let without_wavelet = |to, from| queue.prepare_copy(memory, to, memory, from, offsets.second);
        let read_status = queue.prepare_copy(readback, 0, memory, offsets.status, offsets.status_bytes)?;

        let mut all = vec![(Stage::Upload, transfer(Whole(upload), upload.len(), Whole(upload), input)?)];
        all.push((Stage::Huffman, queue.prepare_fill(memory, offsets.status, offsets.status_bytes, 0)?));
        if dims.intervals > 0 {
            let bytes = 4 * shape.coefficient_words() * self.room;
            all.push((Stage::Huffman, queue.prepare_fill(memory, offsets.coefficients, bytes, 0)?));
            let arguments = [described, input, pictures, intervals, coefficients, refused];
            let grid = [dims.intervals, 1, room];
            all.push((Stage::Huffman, launch_small(&kernels.decode_huffman, grid, decoder_threads, &arguments)?));
        }

        all.push((Stage::IdctAndRows, idct(self.is_rounded(), at(offsets.samples))?));
        if self.composes() {
            let compose = if self.is_rounded() { &kernels.compose_rounded } else { &kernels.compose_direct };
            all.push((Stage::IdctAndRows, on_pixels(compose, &[second, first])?));
        }
        for done in 0..shape.levels {
            let upsamples = U32((done == 0 && !self.composes()).into());
            all.push((Stage::Columns, wavelet(&kernels.forward_dwt, done, &[upsamples])?));
        }
        if shape.levels == 0 {
            all.push((Stage::Columns, without_wavelet(offsets.second, 0)?));
        }

        let grid = [shape.code_blocks, 1, room];
        if !pass.codes {
            let mut trial = vec![launch(&kernels.requantize, grid, THREADS, &[described, pictures, blocks, second])?];
            for done in (0..shape.levels).rev() {
                trial.push(wavelet(&kernels.inverse_dwt, done, &[])?);
            }
            if shape.levels == 0 {
                trial.push(without_wavelet(0, offsets.second)?);
            }
            trial.extend([idct(true, second)?, on_pixels(&kernels.sum_errors, &[second, first, results])?]);
            all.extend(trial.into_iter().map(|command| (Stage::Quantize, command)));
            all.push((Stage::Status, read_status));
            return Ok(all);
        }

        if let Some(bands) = bands {
            all.push((Stage::Bands, queue.prepare_copy(bands, 0, memory, offsets.second, offsets.second)?));
        }
        let by_warps = [shape.code_blocks.div_ceil(THREADS / 32), 1, room];
        let arguments = [described, pictures, blocks, second, results];
        all.push((Stage::Quantize, launch_small(&kernels.find_significant, by_warps, THREADS, &arguments)?));
        let coder = kernels.encode_blocks.with_shared_memory(coder_bytes)?;
        all.push((Stage::Cleanup, launch(&coder, grid, 32, &[described, pictures, blocks, second, first, results])?));
        let arguments = [results, U32(shape.code_blocks * room), starts, total];
        all.push((Stage::Compact, launch_small(&kernels.place_segments, [1; 3], placer_threads, &arguments)?));
        let arguments = [described, blocks, results, starts, first, second];
        all.push((Stage::Compact, launch_small(&kernels.compact, by_warps, THREADS, &arguments)?));

        all.push((Stage::Status, read_status));
        let to = BufferAt(readback, offsets.status_bytes);
        all.push((Stage::Output, transfer(total, readback.len() - offsets.status_bytes, second, to)?));
        Ok(all)
    }
}
