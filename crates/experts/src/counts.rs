//! What became of the experts that steps chose.

/// What a cache of experts has done. An expert counts once for a step, however many of the step's tokens use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertCounts {
    /// The experts that were in the cache when needed: the GPU's, or without one the host's.
    pub hits: u64,
    /// Those that were not.
    pub misses: u64,
    /// The experts that crossed the bus to a GPU. A long prompt sends them ahead, and may not use them all.
    pub fetches: u64,
    /// The misses of a GPU that the CPU computed.
    pub cpu_experts: u64,
    /// The size of the fetches.
    pub bytes_fetched: u64,
    /// The size of the CPU's experts.
    pub bytes_on_cpu: u64,
    /// What was read from the model's files.
    pub bytes_read: u64,
    /// The experts that a GPU copied to the host, which had no copy of its own, so that it could evict them.
    pub write_backs: u64,
}

impl ExpertCounts {
    /// What has been added to `earlier` counts of the same cache.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            hits: self.hits.saturating_sub(earlier.hits),
            misses: self.misses.saturating_sub(earlier.misses),
            fetches: self.fetches.saturating_sub(earlier.fetches),
            cpu_experts: self.cpu_experts.saturating_sub(earlier.cpu_experts),
            bytes_fetched: self.bytes_fetched.saturating_sub(earlier.bytes_fetched),
            bytes_on_cpu: self.bytes_on_cpu.saturating_sub(earlier.bytes_on_cpu),
            bytes_read: self.bytes_read.saturating_sub(earlier.bytes_read),
            write_backs: self.write_backs.saturating_sub(earlier.write_backs),
        }
    }
}
