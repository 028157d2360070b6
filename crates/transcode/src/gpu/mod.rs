//! The GPU back end: from parsed JPEGs to [`CodedBlocks`](crate::codestream::CodedBlocks), with the CPU's bytes.
//! All but the kernels themselves is the same for CUDA, and for Vulkan and Metal ([`wgsl`]).
//!
//! Images of one [`Geometry`] form a [`Group`], and are cut into batches. A [`Feeder`] packs a batch as an upload, and
//! submits it on a workspace from the [`WorkspacePool`] as one prepared command, which holds every stage. While that
//! runs, it makes the packets of its batch before, and packs its next. Where the step must be searched for, each
//! [`Job`] goes through again with every step that it is to try.
//!
//! The GPU reports only that a scan failed to decode. The CPU then redoes that image, and gives the error.

mod abi;
mod batch;
pub(crate) mod codegen;
pub(crate) mod commands;
mod feeder;
mod job;
mod limits;
mod plan;
mod submission;
mod upload;
mod wgsl;
mod workspace;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use dwell_runtime::{Device, Engine};
use rayon::prelude::*;

use self::commands::Kernels;
use self::feeder::{Feeder, Task};
use self::job::{Group, Job};
use self::limits::Limits;
use self::plan::Geometry;
use self::workspace::{WORKSPACE_BYTES, WorkspacePool};
use crate::codestream::Htj2k;
use crate::error::Result;
use crate::jpeg::{Block, Frame};
use crate::options::Options;
use crate::parallel::parallel_map;
use crate::profile::Dwt97Band;
use crate::simd::Isa;
use crate::source::Source;
use crate::timings::Profiler;

/// An image with more to upload stays on the CPU.
const MAX_UPLOAD_BYTES: usize = 1 << 27;
/// A batch on the GPU. Small ones overlap well, and many run at once.
const BATCH_PIXELS: usize = 4 << 20;
const BATCH_IMAGES: usize = 1024;
/// The most threads that feed the GPU in one call.
const MAX_SUBMIT_THREADS: usize = 16;

pub(crate) struct Gpu {
    pub(crate) device: Device,
    limits: Limits,
    kernels: Kernels,
    pool: WorkspacePool,
    /// Batches that are being timed take turns, so that none counts another's time.
    measuring: Mutex<()>,
}

/// An image's result, with its bands if they were asked for.
pub(crate) type Outcome = Result<(Htj2k, Vec<Dwt97Band>)>;

/// An image, and where its outcome goes.
type Input<'a> = (Source<'a>, &'a OnceLock<Outcome>);

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device.fmt(f)
    }
}

impl Gpu {
    pub(crate) fn open(engine: Engine, ordinal: usize) -> dwell_runtime::Result<Self> {
        let device = Device::open(engine, ordinal)?;
        let (kernels, pool) = (Kernels::load(&device)?, WorkspacePool::new(device.clone())?);
        Ok(Self { limits: Limits::of(device.info()), device, kernels, pool, measuring: Mutex::new(()) })
    }

    /// A batch for each thread that feeds the GPU, and at least enough for one thread to overlap them.
    pub(crate) fn batch_pixels() -> u64 {
        (rayon::current_num_threads().clamp(4, MAX_SUBMIT_THREADS) * BATCH_PIXELS) as u64
    }

    /// The outcome of each frame, or None for one that it leaves to the CPU.
    pub(crate) fn transcode(
        &self,
        isa: Isa,
        options: &Options,
        frames: &[Result<Frame<'_>>],
        profiler: Option<&Profiler>,
    ) -> Vec<Option<Outcome>> {
        let outcomes: Vec<_> = frames.iter().map(|_| OnceLock::new()).collect();
        let groups = group(options, self.limits, frames, &outcomes);
        let threads = rayon::current_num_threads().min(MAX_SUBMIT_THREADS);
        let batches: Vec<_> =
            groups.iter().flat_map(|(group, inputs)| split_into_batches(group, inputs, threads, self.limits)).collect();
        let next = AtomicUsize::new(0);
        let feed = |_| {
            let queue = std::iter::from_fn(|| batches.get(next.fetch_add(1, Ordering::Relaxed)));
            let task =
                |&(group, inputs): &(_, &[_])| Task::new(inputs.iter().map(|&input| Job::new(group, input)).collect());
            Feeder::new(self, isa, profiler).run(queue.map(task));
        };
        parallel_map(0..threads.min(batches.len()), feed);
        outcomes.into_iter().map(OnceLock::into_inner).collect()
    }
}

/// Sorts the images that the GPU takes by their geometry. A setting that does not suit one is the CPU's to report.
fn group<'a>(
    options: &'a Options,
    limits: Limits,
    frames: &'a [Result<Frame<'a>>],
    outcomes: &'a [OnceLock<Outcome>],
) -> Vec<(Group<'a>, Vec<Input<'a>>)> {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    for (frame, outcome) in frames.iter().zip(outcomes) {
        let source = frame.as_ref().ok().and_then(|frame| Source::new(frame, options).ok());
        if let Some(source) = source.filter(|source| is_supported(source, limits)) {
            groups.entry(Geometry::of(&source)).or_default().push((source, outcome));
        }
    }
    groups
        .into_par_iter()
        .filter_map(|(_, inputs)| Some((Group::new(&inputs[0].0, options, limits)?, inputs)))
        .collect()
}

/// Whether to give the GPU room for an image, by its header alone.
fn is_supported(source: &Source<'_>, limits: Limits) -> bool {
    // A block takes at least two bits of a Huffman scan, so one with fewer is cut short.
    let truncated = source.frame.single_scan().is_some() && 4 * source.frame.coded_bytes() < source.frame.blocks();
    source.rect().area() <= limits.pixels && upload_bytes(source.frame) <= MAX_UPLOAD_BYTES && !truncated
}

/// Its scan, or its coefficients if the host decodes those. Every thread that feeds the GPU may hold this much.
fn upload_bytes(frame: &Frame<'_>) -> usize {
    frame.single_scan().map_or(frame.blocks() * size_of::<Block>(), |_| frame.coded_bytes())
}

/// Cuts images of one geometry into batches.
fn split_into_batches<'a>(
    group: &'a Group<'a>,
    mut inputs: &'a [Input<'a>],
    threads: usize,
    limits: Limits,
) -> impl Iterator<Item = (&'a Group<'a>, &'a [Input<'a>])> {
    let (first, _) = inputs[0];
    let fitting = WORKSPACE_BYTES * 15 / 16 / group.working_bytes();
    let mut most = (BATCH_PIXELS / first.rect().area()).min(fitting).min(BATCH_IMAGES);
    if first.frame.single_scan().is_none() {
        // The host's decoding is then the greater part, so every thread must have some.
        most = most.min(inputs.len().div_ceil(threads));
    }
    std::iter::from_fn(move || {
        let (mut bytes, mut working) = (0, 0);
        let within = |(source, _): &&Input<'_>| {
            bytes += upload_bytes(source.frame);
            working += group.working_bytes();
            // With some room for tables and results.
            bytes <= MAX_UPLOAD_BYTES && bytes + working <= limits.bytes / 64 * 63
        };
        let count = inputs.iter().take(most.max(1)).take_while(within).count().max(1);
        inputs.split_off(..count).map(|batch| (group, batch))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jpeg::Jpeg;

    const HUFFMAN: u8 = 0xC0;
    const ARITHMETIC: u8 = 0xC9;

    /// Whether the GPU gets a square JPEG of three full components, whose scan is this many zeros.
    fn is_taken(process: u8, side: u16, scan: usize, options: Options) -> bool {
        let parts: [&[u8]; 9] = [
            b"\xFF\xD8\xFF\xDB\0\x43\0",
            &[1; 64],
            &[0xFF, process, 0, 17, 8],
            &side.to_be_bytes(),
            &side.to_be_bytes(),
            b"\x03\x01\x11\0\x02\x11\0\x03\x11\0",
            b"\xFF\xDA\0\x0C\x03\x01\0\x02\0\x03\0\0\x3F\0",
            &vec![0; scan],
            b"\xFF\xD9",
        ];
        let bytes = parts.concat();
        let (frames, outcomes) = ([Ok(Jpeg::new(&bytes).parse(u64::MAX).unwrap())], [OnceLock::new()]);
        !group(&options, Limits::CUDA, &frames, &outcomes).is_empty()
    }

    #[test]
    fn a_few_bytes_cannot_claim_hundreds_of_megabytes() {
        // Coefficients of 96 and of 384 MiB.
        assert!(is_taken(ARITHMETIC, 4096, 1, Options::new()));
        assert!(!is_taken(ARITHMETIC, 8192, 1, Options::new()));
        // Three million blocks, at two bits each.
        assert!(is_taken(HUFFMAN, 8192, 3 << 18, Options::new()));
        assert!(!is_taken(HUFFMAN, 8192, (3 << 18) - 1, Options::new()));
        assert!(!is_taken(HUFFMAN, 8192, 3 << 18, Options::new().block(4, 4)));
    }
}
