//! Transcodes JPEG to High-Throughput JPEG 2000 (HTJ2K, ITU-T T.814).
//!
//! A [`Transcoder`] is made from [`Options`], takes a [`Jpeg`], and gives an [`Htj2k`]. By default that is lossless:
//! its pixels are exactly those that libjpeg-turbo decodes from the JPEG. [`Quality`] asks for a smaller, lossy file.
//! What is not one JPEG goes by way of [`Pixels`].
//!
//! ```
//! use dwell_transcode::{Container, Jpeg, Options, Quality, Transcoder};
//!
//! # let bytes = [
//! #     &b"\xFF\xD8\xFF\xDB\0\x43\0"[..], &[1; 64],
//! #     b"\xFF\xC0\0\x0B\x08\0\x08\0\x08\x01\x01\x11\0\xFF\xDA\0\x08\x01\x01\0\0\x3F\0\x2B\xFF\xD9",
//! # ].concat();
//! // `bytes` is a JPEG file, here of 8x8 pixels.
//! let file = Transcoder::new(Options::new())?.transcode(Jpeg::new(&bytes))?;
//! assert_eq!((file.width(), file.height()), (8, 8));
//! assert_eq!(&file.to_vec()[20..24], b"jph ");
//!
//! // Lossy codestreams for a batch of tiles.
//! let options = Options::new().quality(Quality::Step(0.014)).container(Container::Codestream);
//! for frame in Transcoder::new(options)?.transcode_batch(&[Jpeg::new(&bytes); 3]) {
//!     frame?.write_to(std::io::sink())?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Inside are four stages: `jpeg` decodes the DCT coefficients, `transform` turns them into wavelet bands, `block`
//! codes those, and `codestream` makes the packets. `cpu` is the back end that drives the middle two, and `gpu` does
//! the first three on a GPU, through CUDA, Vulkan or Metal: see [`Transcoder::on_device`].

mod block;
mod codestream;
mod cpu;
mod error;
mod geometry;
mod gpu;
#[doc(hidden)]
pub mod internal;
mod jpeg;
mod options;
mod parallel;
mod pixels;
mod profile;
mod psnr;
mod rate;
mod scratch;
mod simd;
mod source;
mod timings;
mod transcoder;
mod transform;
mod warning;

pub use codestream::Htj2k;
pub use error::{Error, Result};
pub use geometry::BandKind;
pub use jpeg::{ColorSpace, Jpeg, JpegInfo};
pub use options::{Container, Options, Progression, Quality};
pub use pixels::Pixels;
pub use profile::{BatchProfile, Dwt97Band, Outputs};
pub use timings::Dwt97BatchStageTimings;
pub use transcoder::Transcoder;
pub use warning::Warning;

/// Not under `gpu`, as that word in a test's path means that it needs a GPU.
#[cfg(test)]
mod nvrtc {
    use dwell_runtime::Compiler;

    use crate::gpu::codegen;
    use crate::gpu::commands::KERNELS;

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_kernels_compile_without_warnings_or_spills() {
        let compiler = Compiler::find().unwrap().with_cache(None);
        for (kernel, target) in KERNELS.iter().flat_map(|kernel| [(8, 0), (9, 0), (12, 0)].map(|to| (kernel, to))) {
            let cubin = compiler.compile(&codegen::source(kernel).option("--ptxas-options=-v"), target).unwrap();
            let log = cubin.log();
            let frames: Vec<_> = log.lines().filter(|line| line.contains("stack frame")).collect();
            let clean = |line: &&str| line.contains(" 0 bytes stack frame, 0 bytes spill stores");
            assert!(!log.contains("warning") && !frames.is_empty() && frames.iter().all(clean), "{target:?}: {log}");
        }
    }
}
