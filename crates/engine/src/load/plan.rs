//! Where a model would go, as plain data.

use dwell_runtime::HostResidency;

/// Where a model would go, from [`EngineBuilder::plan`](crate::EngineBuilder::plan). Sizes are in bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The device's name.
    pub device: String,
    /// The most tokens of a prompt and its reply together.
    pub context: usize,
    /// The most tokens that one step reads.
    pub step_tokens: usize,
    /// What the GPU would hold, if the model runs on one.
    pub gpu_memory: Option<GpuMemory>,
    /// The weights and the KV cache of the draft model, or of the head for multi-token prediction, if one is loaded.
    /// The other sizes include them.
    pub drafter: u64,
    /// Each layer that has experts, in order.
    pub layers: Vec<LayerPlan>,
    /// The host's memory for experts.
    pub host_memory: u64,
    /// The bytes of experts a second that the bus was found or taken to carry, if any cross it.
    pub bus_rate: Option<f64>,
    /// The bytes of weights a second that the CPU was found to multiply, if it computes any.
    pub cpu_rate: Option<f64>,
    /// The bytes of experts a second that the disk was found or taken to read, if some are in no memory.
    pub disk_rate: Option<f64>,
    /// Whether the GPU is an assumed one, since the machine has none.
    pub is_assumed: bool,
    /// The tokens a second of one sequence with an empty context, if tokens choose their experts at random. Real text
    /// hits a cache more often. It says nothing about a model that generates no text.
    pub tokens_per_second: f64,
}

/// The parts of a model on a GPU, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GpuMemory {
    /// All weights but the routed experts.
    pub weights: u64,
    /// The experts, or their cache.
    pub experts: u64,
    /// The staging area for experts that are fetched for one step.
    pub transit: u64,
    /// The KV cache, and the states of other kinds of layer.
    pub kv_cache: u64,
    /// Activations and scratch memory.
    pub working: u64,
    /// What is left for the driver.
    pub driver: u64,
}

impl GpuMemory {
    /// All the parts together.
    pub fn total(&self) -> u64 {
        self.weights + self.experts + self.transit + self.kv_cache + self.working + self.driver
    }
}

/// The parts of a model in the host's memory, in bytes. A cache takes its size only as it fills.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HostMemoryUse {
    /// All weights but the routed experts, if the model runs on the CPU.
    pub weights: u64,
    /// The experts, or their cache.
    pub experts: u64,
    /// The KV cache, and the states of other kinds of layer, if it runs on the CPU.
    pub kv_cache: u64,
    /// The activations, if it runs on the CPU.
    pub working: u64,
}

impl HostMemoryUse {
    /// All the parts together.
    pub fn total(&self) -> u64 {
        self.weights + self.experts + self.kv_cache + self.working
    }
}

/// One layer's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerPlan {
    /// How many there are.
    pub experts: usize,
    /// The size of them all.
    pub bytes: u64,
    /// Where they live.
    pub home: Home,
}

/// Where a layer's experts live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Home {
    /// On the GPU.
    Gpu,
    /// In the host's memory.
    Host(HostResidency),
    /// In the model's files, behind a cache in the host's memory.
    Files,
}

impl Home {
    /// Its label: `gpu`, `files`, or that of the [`HostResidency`].
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Host(residency) => residency.as_str(),
            Self::Files => "files",
        }
    }
}
