//! Runs a step of a circuit on CPU workers or on a GPU. Internal to Dwell: nothing here is stable.
//!
//! A [`Program`] is a checkpoint's circuit, its fused stages and its [`Weight`]s. An [`Executor`] allocates for a
//! [`Capacity`] once, and then runs the program one [`Step`] at a time. [`diff`] checks an executor against the
//! scalar reference, which defines the results.
//!
//! The feature `testing` adds small random models, and the reference as an executor.

mod activation;
mod cpu;
mod cuda;
mod cursor;
mod diff;
mod error;
mod executor;
mod gpu;
mod ngrams;
mod parallel;
mod portable;
mod probe;
mod program;
mod quantize;
mod rearrange;
mod reference;
mod sampling;
mod saved;
mod step;
mod step_kind;
mod tentative;
#[cfg(feature = "testing")]
pub mod testing;
mod try_alloc;
mod weights;

pub use cpu::CpuExecutor;
#[cfg(feature = "testing")]
pub use cuda::compile_cuda;
pub use diff::{DiffReport, EdgeDiff, Pass, diff};
pub use dwell_experts::{
    ExpertCounts, ExpertStatus, HostMemory, HostStorage, Misses, POOL_DIVISOR, Rates, Tier, WRITE_BACK_DIVISOR,
};
pub use dwell_kernels::layout::{INVARIANT_ROWS, PAGE_TOKENS, Row};
pub use dwell_kernels::sample::{Choice, Draw, Settings};
pub use error::{Error, Result};
pub use executor::{Executor, RowTolerance};
pub use gpu::{Decoder, ExpertSizes, GpuBackend, GpuExecutor, GpuOptions, Loading, Offloading};
#[cfg(feature = "testing")]
pub use portable::portable_sources;
pub use probe::{measure_disk, measure_rates};
pub use program::{Drafter, Outline, Program};
#[cfg(feature = "testing")]
pub use reference::ReferenceExecutor;
pub use saved::Saved;
pub use step::{CacheBytes, CacheUnit, Capacity, Step};
pub use step_kind::StepKind;
pub use weights::Weight;
