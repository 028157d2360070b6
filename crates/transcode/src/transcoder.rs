//! The stages, in order.

use std::sync::Arc;

use dwell_runtime::Engine;
use rayon::prelude::*;

use crate::codestream::{Htj2k, Layout};
use crate::error::{Error, Result};
use crate::gpu::{Gpu, Outcome};
use crate::jpeg::{Frame, Jpeg, Tags};
use crate::options::{Options, Quality};
use crate::parallel::parallel_map;
use crate::pixels::Pixels;
use crate::profile::{BatchProfile, Outputs};
use crate::psnr::{Patches, Trial};
use crate::simd::Isa;
use crate::source::Source;
use crate::timings::{Profiler, Stage};
use crate::{cpu, internal, rate};

/// Turns JPEGs into HTJ2K, all with the same settings.
///
/// It works on the current [rayon](https://docs.rs/rayon) pool: the global one, unless it is called within
/// `ThreadPool::install`. The output does not depend on the number of threads, on the processor, or on whether
/// a GPU does the work.
#[derive(Debug, Clone)]
pub struct Transcoder {
    pub(crate) options: Options,
    pub(crate) isa: Isa,
    gpu: Option<Arc<Gpu>>,
}

impl Transcoder {
    /// A transcoder that works on the CPU.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] if an option is out of range.
    pub fn new(options: Options) -> Result<Self> {
        options.check()?;
        Ok(Self { isa: if options.simd { Isa::detect() } else { Isa::PORTABLE }, options, gpu: None })
    }

    /// Moves the work to the NVIDIA GPU of this ordinal. That starts CUDA, which takes up to a second, and compiles
    /// the kernels unless they are in the runtime's cache.
    ///
    /// The CPU keeps what the GPU does not take: [`Pixels`], JPEGs of more than 2^26 pixels or with more than 128 MiB
    /// to upload, a scan that its threads cannot share out, and a batch for which it lacks the memory.
    ///
    /// The transcoder, its clones and those [`with_options`](Self::with_options) hold at most 4 GiB of that, or
    /// half of what is free. [`Htj2k::is_from_gpu`] tells which of the two coded an image.
    ///
    /// # Errors
    ///
    /// [`Error::NoGpu`] if there is no driver or no such GPU, and [`Error::Gpu`] if the GPU is too old or too full,
    /// or NVRTC is missing.
    pub fn on_gpu(self, ordinal: usize) -> Result<Self> {
        self.on_device(Engine::Gpu, ordinal)
    }

    /// Moves the work to a device of any [`Engine`]. For [`Engine::Gpu`], this is [`on_gpu`](Self::on_gpu).
    ///
    /// Vulkan and Metal leave more to the CPU: JPEGs of more than 2^25 pixels, of more code blocks or restart intervals
    /// than a grid has room for, or that need more memory than one binding holds.
    ///
    /// # Errors
    ///
    /// As from [`on_gpu`](Self::on_gpu).
    pub fn on_device(self, engine: Engine, ordinal: usize) -> Result<Self> {
        let gpu = (engine != Engine::Cpu).then(|| Gpu::open(engine, ordinal));
        Ok(Self { gpu: gpu.transpose().map_err(Error::from_runtime)?.map(Arc::new), ..self })
    }

    /// The ordinal of its CUDA GPU, if it has one.
    pub fn gpu(&self) -> Option<usize> {
        let (engine, ordinal) = self.device();
        (engine == Engine::Gpu).then_some(ordinal)
    }

    /// The engine and the ordinal of its device.
    pub fn device(&self) -> (Engine, usize) {
        self.gpu.as_ref().map_or((Engine::Cpu, 0), |gpu| (gpu.device.engine(), gpu.device.ordinal()))
    }

    /// Another transcoder on the same device, which is cheap to make.
    ///
    /// # Errors
    ///
    /// As from [`new`](Self::new).
    pub fn with_options(&self, options: Options) -> Result<Self> {
        Ok(Self { gpu: self.gpu.clone(), ..Self::new(options)? })
    }

    /// Transcodes one JPEG. A large one is shared among the threads.
    ///
    /// # Errors
    ///
    /// If the JPEG is damaged, too large or of a kind that is not read, if a setting does not suit it, or if the GPU
    /// fails. No image is ever filled in.
    pub fn transcode(&self, jpeg: Jpeg<'_>) -> Result<Htj2k> {
        self.transcode_batch(&[jpeg]).remove(0)
    }

    /// Transcodes many JPEGs, such as the tiles of a slide, in parallel. The results are in the same order, and a bad
    /// JPEG fails only its own.
    ///
    /// Several threads may call it at once, so that one batch fills the gaps of another.
    pub fn transcode_batch(&self, jpegs: &[Jpeg<'_>]) -> Vec<Result<Htj2k>> {
        self.batch(jpegs, None).into_iter().map(|outcome| Ok(outcome?.0)).collect()
    }

    /// Transcodes a batch and times its stages. That is slower, for on a GPU they run one at a time.
    pub fn profile_batch(&self, jpegs: &[Jpeg<'_>], outputs: Outputs) -> BatchProfile {
        let profiler = Profiler::new(outputs == Outputs::ImagesAndBands);
        let split =
            |outcome: Outcome| outcome.map_or_else(|e| (Err(e), Vec::new()), |(image, bands)| (Ok(image), bands));
        let (images, bands) = self.batch(jpegs, Some(&profiler)).into_iter().map(split).unzip();
        let (timings, gpu_huffman_us) = profiler.finish();
        BatchProfile { images, bands, timings, gpu_huffman_us }
    }

    /// How many pixels a batch should hold to keep the device busy. More only take more memory.
    pub fn batch_pixels(&self) -> u64 {
        match self.gpu {
            Some(_) => Gpu::batch_pixels(),
            None => (rayon::current_num_threads() as u64).clamp(2, 32) << 20,
        }
    }

    /// Codes pixels with the same settings.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] if the image would have too many tiles or code blocks, or too large a tile.
    pub fn encode(&self, pixels: &Pixels) -> Result<Htj2k> {
        internal::encode(self, &pixels.raster, &Tags { file_bytes: pixels.samples().len() as u64, ..Tags::default() })
    }

    /// The pixels that libjpeg-turbo decodes from an 8-bit JPEG in grey, YCbCr or RGB, as they are stored: not turned.
    ///
    /// # Errors
    ///
    /// As from [`verify`](Self::verify), and [`Error::Unsupported`] for 12 bits or four components.
    pub fn decode(&self, jpeg: Jpeg<'_>) -> Result<Pixels> {
        let frame = jpeg.parse(self.options.max_pixels)?;
        if frame.precision != 8 || frame.components.len() == 4 {
            return Err(Error::Unsupported("would decode to 12-bit or CMYK pixels"));
        }
        Ok(Pixels { raster: cpu::decode(self.isa, &frame, &Options::new())?.remove(0) })
    }

    /// Finds the damage that [`transcode`](Self::transcode) would, in a small part of the time.
    ///
    /// # Errors
    ///
    /// If the JPEG is damaged, too large or of a kind that is not read.
    pub fn verify(&self, jpeg: Jpeg<'_>) -> Result<()> {
        internal::verify(self, jpeg).map(drop)
    }

    fn batch(&self, jpegs: &[Jpeg<'_>], profiler: Option<&Profiler>) -> Vec<Outcome> {
        let limit = self.options.max_pixels;
        let Some(gpu) = &self.gpu else {
            return parallel_map(jpegs.iter(), |jpeg| self.on_cpu(&jpeg.parse(limit)?, profiler));
        };
        let frames: Vec<_> = jpegs.par_iter().map(|jpeg| jpeg.parse(limit)).collect();
        let outcomes = gpu.transcode(self.isa, &self.options, &frames, profiler);
        let finish =
            |(outcome, frame): (Option<_>, Result<_>)| outcome.unwrap_or_else(|| self.on_cpu(&frame?, profiler));
        outcomes.into_par_iter().zip(frames).map(finish).collect()
    }

    pub(crate) fn on_cpu(&self, frame: &Frame<'_>, profiler: Option<&Profiler>) -> Outcome {
        let (options, source) = (&self.options, Source::new(frame, &self.options)?);
        match options.quality {
            Quality::Lossless => self.at_step(&source, None, profiler),
            Quality::Step(step) => self.at_step(&source, Some(step), profiler),
            Quality::Psnr(target) => {
                let patches = Patches::new(&source, &Layout::new(&source, options, None)?, options);
                let Trial { rounded, step } = cpu::search_psnr(self.isa, &source, &patches, options.levels, target)?;
                self.at_step(&Source { rounded, ..source }, Some(step), profiler)
            }
            Quality::Ratio(ratio) => self.at_size(&source, rate::target(frame, ratio), profiler),
        }
    }

    fn at_size(&self, source: &Source<'_>, target: f64, profiler: Option<&Profiler>) -> Outcome {
        let mut last = None;
        let (step, _) = rate::find_step(target, |step| {
            last = None;
            Ok::<_, Error>(last.insert(self.at_step(source, Some(step), profiler)?).0.byte_len())
        })?;
        let last = last.filter(|(image, _)| image.step() == Some(step));
        let (mut image, bands) = last.map_or_else(|| self.at_step(source, Some(step), profiler), Ok)?;
        rate::check_size(&mut image, target).map(|()| (image, bands))
    }

    fn at_step(&self, source: &Source<'_>, step: Option<f32>, profiler: Option<&Profiler>) -> Outcome {
        let layout = Layout::new(source, &self.options, step)?;
        let blocks = cpu::code(self.isa, source, &layout, profiler)?;
        let bands = match profiler.filter(|profiler| profiler.wants_bands && step.is_some()) {
            Some(profiler) => profiler.time(Stage::Bands, || cpu::bands(self.isa, source, &layout))?,
            None => Vec::new(),
        };
        Ok((Htj2k::new(source, &layout, &self.options, blocks)?, bands))
    }
}
