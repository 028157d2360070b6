//! What the GPU executor asks of a back end.

use std::ops::Range;
use std::sync::Arc;

use dwell_circuit::WeightIdx;
use dwell_formats::Format;
use dwell_kernels::gpu::Address;
use dwell_kernels::gpu::offload::Recoding;
use dwell_runtime::{Buffer, Device, PreparedGpu, Profile, Queue};

use super::class::StepClass;
use super::layout::Layout;
use super::offload::plan::OffloadPlan;
use super::options::{GpuOptions, Loading};
use super::sampling::GpuSampler;
use super::sizes::Sizes;
use crate::{Capacity, Program, Result};

/// A way to run kernels on one family of GPUs.
pub(crate) trait Backend: Sizes {
    /// Refuses, by name, all that a program uses and no kernel does. It needs no device.
    fn check(&self, program: &Program) -> Result<()>;

    /// What repacking does to a format's codes, beyond moving and flipping their bits.
    fn recoding(&self, format: Format) -> Option<Recoding>;

    /// Compiles all that any [`Work`] of a checked program can need. The bindings have no addresses yet.
    fn compile(
        &self,
        bindings: Bindings<'_>,
        device: &Device,
        options: GpuOptions,
        progress: &mut dyn FnMut(Loading),
    ) -> Result<Box<dyn Kernels>>;
}

/// A program, and where its memory is.
#[derive(Clone, Copy)]
pub(crate) struct Bindings<'a> {
    pub(crate) program: &'a Program,
    pub(crate) capacity: Capacity,
    pub(crate) layout: &'a Layout,
    /// Of the buffer that the layout divides.
    pub(crate) base: Address,
    /// Present if experts live on the host.
    pub(crate) offload: Option<&'a OffloadPlan>,
}

/// All that the executor has a GPU do.
#[derive(Clone)]
pub(crate) enum Work<'a> {
    /// Copies a step's descriptor from the host's memory to the start of the layout.
    FetchStep { source: Address, class: StepClass },
    /// Runs stages of a step. Unless offloaded experts are streamed to such a step, it asks the host for them.
    Stages { stages: Range<usize>, class: StepClass },
    /// Applies the rows that are kept of a tentative step, where its stages have not. The descriptor is that step's,
    /// with the last such row of each run as an output.
    Commit(StepClass),
    /// Samples a token for each output. If each row was an output, the descriptor at `next_step` becomes that of the
    /// step which feeds those tokens.
    Sample { sampler: &'a GpuSampler, next_step: Address },
    /// Repacks rows of some of a weight's matrices, which lie at `source` as in GGUF, into their place in the layout.
    Repack { source: Address, weight: WeightIdx, matrices: Range<usize>, rows: Range<usize> },
    /// Fetches and repacks the experts of a layer that a manifest lists, while other work runs.
    Prefetch { layer: usize, manifest: Address },
    /// Points a layer's tables at the experts that the host has offered. Its products skip all others.
    MapExperts { layer: usize },
    /// Copies those of them that the cache is to keep.
    CacheExperts { layer: usize },
    /// Undoes the fetches that a manifest lists, of any layer that is shaped like this one. Each matrix has the address
    /// of the terms that unpack a strip, and their number for each word.
    WriteBack { layer: usize, manifest: Address, terms: [(Address, usize); 3] },
}

/// Part of some [`Work`].
pub(crate) struct Command {
    pub(crate) prepared: PreparedGpu,
    pub(crate) label: String,
    /// Whether it waits for the commands before it.
    pub(crate) waits: bool,
    /// The stage whose routed experts it multiplies by, if it does. A layer's such commands stand together.
    pub(crate) experts_of: Option<usize>,
}

/// A program's compiled kernels.
pub(crate) trait Kernels: Send + Sync {
    /// # Safety
    /// `buffers` hold all that the bindings and the work give addresses of, or the caller keeps that alive.
    unsafe fn prepare(
        &self,
        bindings: Bindings<'_>,
        work: Work<'_>,
        queue: &Queue,
        buffers: &[&Buffer],
    ) -> Result<Vec<Command>>;

    /// Where the layout's buffer may be cut into allocations, if the device limits their size.
    fn cuts(&self) -> &[usize] {
        &[]
    }

    /// The memory for offloaded experts, whose addresses go up to `bytes` from its own. No slot is larger than `slot`.
    fn allocate_slots(&self, device: &Device, bytes: usize, _slot: usize) -> Result<Buffer> {
        Ok(device.allocate(bytes)?)
    }

    /// Whether a GEMM with quantised weights may round its activations to 8 bits.
    fn uses_int8(&self) -> bool;

    /// Lets kernels call `host` in the middle of a step. False if they cannot: the host then leads every step.
    fn connect(&mut self, device: &Device, host: Arc<dyn ExpertHost>) -> Result<bool>;

    /// Starts or stops watching for those calls, which takes a thread.
    fn serve(&mut self, is_serving: bool);

    /// Starts the megakernel, if one was compiled. `memory` is the layout's.
    fn megakernel(
        &self,
        bindings: Bindings<'_>,
        device: &Device,
        memory: &Buffer,
        sampler: &GpuSampler,
    ) -> Result<Option<Box<dyn Megakernel>>>;
}

/// The host's side of a step that asks for its experts. `None` says that it has failed.
pub(crate) trait ExpertHost: Send + Sync {
    /// Decides where a layer's experts are, starts the CPU on its share, and gives the manifest's summary.
    fn place(&self, layer: usize, rows: usize) -> Option<u32>;

    /// Returns when the CPU's sums are written.
    fn await_cpu(&self, layer: usize) -> Option<()>;
}

/// A kernel that stays on the GPU, and runs steps of [`StepClass::DECODE`] one at a time.
pub(crate) trait Megakernel: Send {
    /// Starts some stages of a described step. Sampling counts as the stage after the last.
    fn start(&mut self, descriptor: &[u8], stages: Range<usize>) -> Result<()>;

    /// Waits for them, and gives the sampler's word.
    fn finish(&mut self) -> Result<u32>;

    /// Withdraws them if they have not begun. Either way the kernel is done with them afterwards.
    fn cancel(&mut self) -> Result<()>;

    /// Runs all stages but sampling, and times each.
    fn profile(&mut self, descriptor: &[u8]) -> Result<Profile>;

    /// Gives the GPU back, until the next start.
    fn leave(&self) -> Result<()>;
}
