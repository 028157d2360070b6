//! A service's gauges and counters.

use crate::{ExpertCounts, GpuMemory, HostMemoryUse};

/// A [`Service`](crate::Service)'s state now, and its totals since it started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// Why the device cannot be used again, after a failure and a reload. Every request now fails.
    pub failure: Option<String>,
    /// Whether the engine is unloaded because it was idle.
    pub asleep: bool,
    /// The requests that wait for a slot.
    pub queued: usize,
    /// The requests that have one.
    pub running: usize,
    /// The size of the KV cache. This and its two parts are counted in whole pages.
    pub cache_tokens: usize,
    /// The part that running requests hold.
    pub cache_tokens_in_use: usize,
    /// The part that holds prefixes for later requests.
    pub cache_tokens_idle: usize,
    /// The host memory that holds more of them.
    pub spilled_bytes: u64,
    /// The forward passes.
    pub steps: u64,
    /// The tokens of prompts that were computed.
    pub prefilled_tokens: u64,
    /// The tokens of prompts that the prefix cache had.
    pub cached_tokens: u64,
    /// The tokens that were read from the [disk](crate::ServiceBuilder::cache_dir). Those of prompts count as cached too.
    pub restored_tokens: u64,
    /// The tokens of replies.
    pub generated_tokens: u64,
    /// How often a request was preempted, because the KV cache was full or its [group](crate::Service::submit_group)
    /// had to give up a slot.
    pub preemptions: u64,
    /// How often the engine has failed, and the service set out to load it again.
    pub reloads: u64,
    /// The counters of the [expert cache](crate::EngineBuilder::host_memory) since the engine was last loaded.
    pub experts: Option<ExpertCounts>,
    /// What the engine holds on a GPU, while it is loaded on one.
    pub gpu_memory: Option<GpuMemory>,
    /// What it holds on the host, beside the [spilled prefixes](Self::spilled_bytes).
    pub host_memory: HostMemoryUse,
    /// The tokens that [speculation](crate::Speculation) drafted and verified.
    pub drafted_tokens: u64,
    /// Those of them that were accepted, each of which saved a step.
    pub accepted_tokens: u64,
}
