//! The sizes of a placed model's parts.

use dwell_circuit::Report;
use dwell_circuit::internal::Op;
use dwell_exec::{Capacity, ExpertSizes, HostStorage, PAGE_TOKENS};

use super::placement::OnGpu;
use crate::{EngineBuilder, GpuMemory, HostMemoryUse};

impl EngineBuilder {
    pub(super) fn parts_on_gpu(&self, placed: &OnGpu) -> (GpuMemory, HostMemoryUse) {
        let &OnGpu { capacity, offloading, ref experts, allocated, driver } = placed;
        let (all, stored) = (total(experts, |layer| layer.slot), total(experts, |layer| layer.stored));
        let (weights, kv_cache) = (self.weight_bytes(stored), self.kv_bytes(capacity));
        let [cached, transit] =
            offloading.map_or([all, 0], |room| [room.cache_bytes, room.transit_bytes].map(|bytes| bytes as u64));
        let working = allocated.saturating_sub(weights + cached + transit + kv_cache);
        let on_host = offloading.map_or(0, |offloading| match offloading.storage {
            HostStorage::Files { bytes, .. } => bytes.min(stored),
            HostStorage::Banks { .. } => stored,
        });
        (
            GpuMemory { weights, experts: cached, transit, kv_cache, working, driver },
            HostMemoryUse { experts: on_host, ..HostMemoryUse::default() },
        )
    }

    /// For a model whose routed experts take `stored` bytes.
    pub(super) fn parts_on_cpu(&self, capacity: Capacity, stored: u64) -> HostMemoryUse {
        HostMemoryUse {
            weights: self.weight_bytes(stored),
            experts: self.host_memory.map_or(stored, |bytes| bytes.min(stored)),
            kv_cache: self.kv_bytes(capacity),
            working: self.costs(capacity.rows).arena_bytes as u64,
        }
    }

    /// What the drafter adds to the weights and to the KV cache.
    pub(super) fn drafter_bytes(&self, capacity: Capacity) -> u64 {
        let size =
            |costs: Report| costs.weight_bytes + costs.state_bytes_per_position * (capacity.pages * PAGE_TOKENS) as u64;
        size(self.costs(1)) - size(self.model.costs(1))
    }

    fn kv_bytes(&self, Capacity { pages, sequences, .. }: Capacity) -> u64 {
        let costs = self.costs(1);
        costs.state_bytes_per_position * (pages * PAGE_TOKENS) as u64
            + costs.state_bytes_per_sequence * sequences as u64
    }

    /// All weights but the experts, and the tables of n-grams, which stay in the model's files.
    fn weight_bytes(&self, experts: u64) -> u64 {
        let program = self.unconverted_program();
        let lookups = program.circuit().nodes().iter().filter(|node| matches!(node.op, Op::Ngrams(_)));
        let shards = lookups.flat_map(|node| node.op.weights()).flat_map(|table| &program.weight(table).matrices);
        self.costs(1).weight_bytes.saturating_sub(experts + shards.map(|shard| shard.len() as u64).sum::<u64>())
    }
}

pub(super) fn total(experts: &[ExpertSizes], each: fn(&ExpertSizes) -> usize) -> u64 {
    experts.iter().map(|layer| (layer.experts * each(layer)) as u64).sum()
}
