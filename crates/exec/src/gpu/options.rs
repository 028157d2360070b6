//! What a caller asks of the GPU executor, and the progress that it is told of.

use dwell_experts::{HostStorage, Misses};
use dwell_kernels::gpu::Target;

use crate::{Capacity, ExpertSizes};

/// What runs the steps of a single row. Both ways give the same results, bit for bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Decoder {
    /// Whichever measures faster when the model is loaded.
    #[default]
    Auto,
    /// One resident kernel, fed through its ring.
    Megakernel,
    /// A prepared batch, with a kernel for each stage.
    Batch,
}

/// How a GPU runs a model whose experts live on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offloading {
    /// The size of the cache of experts on the GPU.
    pub cache_bytes: usize,
    /// The room beside it for experts that are fetched for one step. See [`ExpertSizes`](crate::ExpertSizes).
    pub transit_bytes: usize,
    /// Where the host keeps them.
    pub storage: HostStorage,
    /// Who takes the misses.
    pub misses: Misses,
    /// The threads that compute experts. The default is one for each core, less any that the host needs to keep up.
    pub threads: Option<usize>,
}

impl Offloading {
    /// Whether the host has a cache of these experts that is to be pinned. All of a layer's misses are then fetched from
    /// it or computed together, so it must hold a whole layer.
    pub fn pins_cache(&self, experts: &[ExpertSizes]) -> bool {
        let most = |size: fn(&ExpertSizes) -> usize| experts.iter().map(size).max().unwrap_or(0) as u64;
        let layer = most(|layer| layer.experts) * most(|layer| layer.stored);
        matches!(self.storage, HostStorage::Files { bytes, may_pin: true } if bytes >= layer)
    }
}

/// Settings of a [`GpuExecutor`](crate::GpuExecutor).
#[derive(Clone, Copy, Debug)]
pub struct GpuOptions {
    /// What to allocate for.
    pub capacity: Capacity,
    /// What decodes.
    pub decoder: Decoder,
    /// Without this, all experts are on the GPU.
    pub offloading: Option<Offloading>,
    /// Shapes the kernels for a smaller GPU than the one that runs them.
    pub limits: Option<Target>,
}

impl GpuOptions {
    /// For this GPU as it is, with [`Decoder::Auto`].
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, decoder: Decoder::Auto, offloading: None, limits: None }
    }
}

/// How far loading has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loading<'a> {
    /// Kernels that are not in the cache are being compiled.
    Compiling,
    /// The load goes on, but not as it was meant to.
    Warning(&'a str),
    /// Experts are being read into the host's memory.
    Banking {
        /// The bytes that are there.
        done: u64,
        /// The bytes in all.
        total: u64,
    },
    /// Weights are on their way to the GPU.
    Uploading {
        /// The bytes that have arrived.
        done: u64,
        /// The bytes in all.
        total: u64,
    },
}
