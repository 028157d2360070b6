//! `dwell-htj2k bench`: speed and size, from memory to memory.

use std::hint::black_box;
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use dwell_runtime::Engine;
use dwell_transcode::Htj2k;
use rayon::prelude::*;

use crate::device::BATCH_FILES;
use crate::inputs::{self, Kind};
use crate::settings::{Context, Format, LARGE_PIXELS, Settings, transcode_error};
use crate::shard::Shard;
use crate::stats::Stats;
use crate::timings::Timings;
use crate::{Result, report, slide};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// JPEG files, slides, and folders to search for them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Number of timed passes over the inputs, after a warm-up
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

/// With this much JPEG in all, `auto` takes a GPU. Its start is not timed, so it has only to be kept busy.
const GPU_BYTES: u64 = 16_000_000;

type File = (PathBuf, Vec<u8>);

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    if let Err(message) = args.settings.check() {
        return Ok(report::usage_error(&message));
    }
    let found = inputs::find(&args.inputs, args.settings.format, false, None, Shard::ALL);
    let has_slides = found.inputs.iter().any(|input| input.kind.is_slide());
    let context =
        args.settings.start(args.settings.format.unwrap_or(if has_slides { Format::J2c } else { Format::Jph }))?;
    if let Some(message) =
        found.records.into_iter().find(|record| record.outcome.is_error()).and_then(|record| record.reason)
    {
        return Err(message);
    }
    let (mut files, options) =
        (Vec::<File>::new(), slide::Options::new(&Default::default(), &args.settings, &context, None));
    for inputs::Input { path, kind, .. } in found.inputs {
        let jpegs = match kind {
            Kind::Jpeg => vec![context.read(&path)?],
            _ => slide::tiles(&path, kind == Kind::Dicom, &options)?,
        };
        files.extend(jpegs.into_iter().map(|bytes| (path.clone(), bytes)));
    }
    if files.is_empty() {
        return Err(report::with_path(&args.inputs[0], "no JPEG was found in it"));
    }
    let count = files.len();
    let bytes: u64 = files.iter().map(|(_, bytes)| bytes.len() as u64).sum();
    if bytes.saturating_mul(args.repeat.into()) >= GPU_BYTES {
        context.device.prefer_gpu();
    }
    let sized = files.into_iter().map(|file| (context.pixels(&file.1), file));
    let (large, small) = sized.partition(|&(pixels, _)| pixels > LARGE_PIXELS);
    let (work, repeat) = (Work { context: &context, small, large }, args.repeat as usize);

    let warm_up = work.warm_up(repeat);
    // In two parts, as the most batches overlap when all threads start at once, with their memory already there.
    for passes in [warm_up / 2, warm_up.div_ceil(2)] {
        work.transcode(passes, None)?;
    }
    let started = Instant::now();
    let (all, gpu_pixels) = work.transcode(repeat, None)?;
    let seconds = started.elapsed().as_secs_f64();
    // In passes of their own, which leaves the rate as it is without them.
    if let Some(timings) = &context.timings {
        work.transcode(repeat, Some(timings))?;
    }

    let (megapixels, ratio, threads) = (all.megapixels(), all.size_ratio(), rayon::current_num_threads());
    let device = device_name(context.device.transcoder().device(), gpu_pixels, all.pixels);
    if args.json {
        let mut object = serde_json::json!({
            "megapixels_per_second": megapixels / seconds,
            "size_ratio": ratio,
            "device": device,
            "threads": threads,
            "files": count,
            "repeat": args.repeat,
            "warm_up": warm_up,
            "megapixels": megapixels,
            "gpu_megapixels": gpu_pixels as f64 / 1e6,
            "seconds": seconds,
            "input_bytes": all.bytes_in,
            "output_bytes": all.bytes_out,
        });
        if let Some(timings) = &context.timings {
            object["timings"] = timings.json();
        }
        report::result(object)?;
    } else {
        context.timings.iter().for_each(Timings::print);
        report::result(format_args!(
            "{:.1} megapixels/s, size ratio {ratio:.2} \
             ({} x {}: {megapixels:.1} megapixels in {seconds:.3} s; {device}, threads: {threads})",
            megapixels / seconds,
            report::plural(count, if has_slides { "tile" } else { "file" }),
            args.repeat,
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// What did the work, which is not always what was asked to: a GPU leaves some images to the CPU.
fn device_name((engine, ordinal): (Engine, usize), gpu_pixels: u64, pixels: u64) -> String {
    let api = match engine {
        _ if gpu_pixels == 0 => return "cpu".into(),
        Engine::Vulkan => "vulkan",
        Engine::Metal => "metal",
        _ => "cuda",
    };
    format!("{api}:{ordinal}{}", if gpu_pixels == pixels { "" } else { "+cpu" })
}

/// The inputs, each with its pixels.
struct Work<'a> {
    context: &'a Context,
    small: Vec<(u64, File)>,
    large: Vec<(u64, File)>,
}

impl Work<'_> {
    /// Takes every file, `repeat` times, all the way to one buffer of output. Also returns the pixels that a GPU coded.
    fn transcode(&self, repeat: usize, timings: Option<&Timings>) -> Result<(Stats, u64)> {
        let (transcoder, nothing) = (self.context.device.transcoder(), (Stats::default(), 0));
        let add = |a: (Stats, u64), b: (Stats, u64)| Ok((a.0 + b.0, a.1 + b.1));
        let batch = |files: &[(u64, File)], numbers: Range<usize>| {
            let files: Vec<_> = numbers.map(|number| &files[number % files.len()].1).collect();
            let jpegs: Vec<_> = files.iter().map(|(_, bytes)| self.context.jpeg(bytes)).collect();
            let images =
                timings.map_or_else(|| transcoder.transcode_batch(&jpegs), |timings| timings.batch(transcoder, &jpegs));
            let finish = |((path, bytes), image): (&File, dwell_transcode::Result<Htj2k>)| {
                let image = image.map_err(|e| transcode_error(path, e))?;
                let stats = Stats::of(bytes.len() as u64, &image);
                black_box(image.to_vec());
                Ok((stats, if image.is_from_gpu() { stats.pixels } else { 0 }))
            };
            files.into_par_iter().zip(images).map(finish).try_reduce(|| nothing, add)
        };
        // As in a conversion: the CPU takes a file at a time, and a GPU a batch from each thread.
        let (count, mean) = (self.small.len() * repeat, self.small_pixels() / self.small.len().max(1) as u64);
        let size = (self.context.device.batch_pixels_per_thread() / mean.max(1)).clamp(1, BATCH_FILES as u64) as usize;
        let next = AtomicUsize::new(0);
        let totals = rayon::broadcast(|_| {
            let firsts = std::iter::repeat_with(|| next.fetch_add(size, Ordering::Relaxed));
            let mut batches = firsts.take_while(|&first| first < count).map(|first| first..count.min(first + size));
            batches.try_fold(nothing, |total, numbers| add(total, batch(&self.small, numbers)?))
        });
        let total = totals.into_iter().try_fold(nothing, |total, more| add(total, more?))?;
        (0..self.large.len() * repeat)
            .try_fold(total, |total, number| add(total, batch(&self.large, number..number + 1)?))
    }

    fn small_pixels(&self) -> u64 {
        self.small.iter().map(|(pixels, _)| pixels).sum()
    }

    /// The passes that warm up. A GPU allocates as batches first overlap, so it needs enough of them for that.
    fn warm_up(&self, repeat: usize) -> usize {
        let enough = 4 * self.context.device.batch_pixels_per_thread() * rayon::current_num_threads() as u64;
        (enough.div_ceil(self.small_pixels().max(1)) as usize).clamp(1, repeat)
    }
}
