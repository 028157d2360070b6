//! The choice of device. `auto` starts the GPU only when there is enough work to cover its start-up time.

use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use dwell_runtime::Engine;
use dwell_runtime::internal::parse_gpu;
use dwell_transcode::{Error, Transcoder};

use crate::{Result, report};

/// A thread converts this much JPEG in half a second to a second, which is longer than CUDA takes to start.
const GPU_BYTES_PER_THREAD: u64 = 16_000_000;
/// The most files in one thread's batch.
pub(crate) const BATCH_FILES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    Auto,
    Cpu,
    Gpu(Engine, usize),
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            other => parse_gpu(other).map(|(engine, ordinal)| Self::Gpu(engine, ordinal)),
        }
        .ok_or("a device is auto, cpu, cuda[:N], vulkan[:N] or metal[:N]")
    }
}

pub(crate) struct Device {
    cpu: Transcoder,
    /// Unset while `auto` has not decided.
    gpu: OnceLock<Option<Transcoder>>,
    expected_bytes: AtomicU64,
}

impl Device {
    pub(crate) fn new(choice: Choice, cpu: Transcoder) -> Result<Self> {
        let gpu = match choice {
            Choice::Auto => OnceLock::new(),
            Choice::Cpu => None.into(),
            Choice::Gpu(engine, ordinal) => {
                Some(cpu.clone().on_device(engine, ordinal).map_err(|e| e.to_string())?).into()
            }
        };
        Ok(Self { cpu, gpu, expected_bytes: AtomicU64::new(0) })
    }

    /// Counts bytes of JPEG that are about to be transcoded. Many small slides add up to a large job.
    pub(crate) fn add_work(&self, bytes: u64) {
        let total = self.expected_bytes.fetch_add(bytes, Ordering::Relaxed).saturating_add(bytes);
        if total / rayon::current_num_threads() as u64 >= GPU_BYTES_PER_THREAD {
            self.prefer_gpu();
        }
    }

    /// Has `auto` take the first CUDA GPU, if there is one.
    pub(crate) fn prefer_gpu(&self) {
        self.gpu.get_or_init(|| match self.cpu.clone().on_gpu(0) {
            Ok(gpu) => Some(gpu),
            Err(Error::NoGpu { .. }) => None,
            Err(error) => {
                report::warning(&format!("falling back to the CPU, as the GPU cannot be used: {error}"));
                None
            }
        });
    }

    pub(crate) fn transcoder(&self) -> &Transcoder {
        self.gpu.get().and_then(Option::as_ref).unwrap_or(&self.cpu)
    }

    /// The pixels that each thread should gather in a batch of files. The CPU gains nothing from one.
    pub(crate) fn batch_pixels_per_thread(&self) -> u64 {
        let transcoder = self.transcoder();
        match transcoder.device() {
            (Engine::Cpu, _) => 0,
            _ => 2 * transcoder.batch_pixels() / rayon::current_num_threads() as u64,
        }
    }
}
