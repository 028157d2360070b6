//! Keeps a model on the CPU within the machine's memory, or its container's, when the user has set no limit.

use dwell_exec::{HostMemory, PAGE_TOKENS};

use super::memory::total;
use super::placement::{HOST_MEMORY_DIVISOR, STORED, least_host_cache};
use crate::{EngineBuilder, Event, HostMemoryUse, Result};

/// About what the process takes beside the parts of its model: its code, the tokenizer, and buffers for reads.
const PROCESS_BYTES: u64 = 128 << 20;
/// The default context is lowered no further than this.
const LEAST_CONTEXT: usize = 512;

impl EngineBuilder {
    /// With its drafter, and with a cache of experts if the model is larger than `memory`. Mapped, such a model would
    /// have every token fault pages in one by one, and evict those that the next token needs. The default
    /// context then shrinks to what fits, since idle prefixes come to fill the KV cache even if every request is short.
    pub(super) fn for_cpu(
        &self,
        memory: HostMemory,
        context: usize,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Result<(Self, usize)> {
        let builder = self.with_drafter(None, context, report)?;
        let experts = STORED.expert_sizes(&builder.unconverted_program()).unwrap_or_default();
        let drafts_with_experts =
            self.draft_model.iter().any(|it| !it.unconverted_program().routed_weights().is_empty());
        if self.host_memory.is_some() || experts.is_empty() || self.model.is_quantized_at_load() || drafts_with_experts
        {
            return Ok((builder, context));
        }
        let (_, capacity) = builder.place_on_cpu(context, &mut |_| {})?;
        let parts = builder.parts_on_cpu(capacity, total(&experts, |layer| layer.stored));
        let Some([bytes, kv_bytes]) = cache_bytes(parts, memory) else { return Ok((builder, context)) };
        let costs = builder.costs(1);
        let for_pages = kv_bytes.saturating_sub(costs.state_bytes_per_sequence * capacity.sequences as u64);
        let context = match (self.context.or(self.cache_tokens), for_pages.checked_div(costs.state_bytes_per_position))
        {
            (None, Some(tokens)) => context.min((tokens as usize / PAGE_TOKENS * PAGE_TOKENS).max(LEAST_CONTEXT)),
            _ => context,
        };
        let bytes = bytes.max(least_host_cache(&experts));
        report(Event::Warning(&format!(
            "the model does not fit in {} MiB of memory, so its experts are read from disk into a cache of {} MiB, \
             and its context is {context} tokens\n\
             help: a smaller --ctx leaves the cache more, and --host-memory sets its size",
            memory.total >> 20,
            bytes >> 20
        )));
        Ok((self.clone().host_memory(bytes).with_drafter(None, context, &mut |_| {})?, context))
    }
}

/// The size of the cache of experts, if the model needs one, and what that leaves the KV cache.
fn cache_bytes(parts: HostMemoryUse, memory: HostMemory) -> Option<[u64; 2]> {
    let rest = parts.weights + parts.working + PROCESS_BYTES;
    let room = memory.free.saturating_sub(rest + memory.free / HOST_MEMORY_DIVISOR);
    let kv_cache = parts.kv_cache.min(room - room / 4);
    (rest + parts.experts > memory.total).then_some([room - kv_cache, kv_cache])
}

#[cfg(test)]
mod tests {
    use dwell_exec::testing::RandomModel;

    use super::*;
    use crate::{Engine, Model};

    const MIB: u64 = 1 << 20;

    fn memory(total: u64, free: u64) -> HostMemory {
        HostMemory { total: total * MIB, free: free * MIB, lockable: 0, has_wddm: false }
    }

    #[test]
    fn the_cache_takes_what_the_rest_of_a_model_that_does_not_fit_leaves() {
        let cache = |kv_cache: u64, memory| {
            let [weights, experts, kv_cache, working] = [800, 16_000, kv_cache, 72].map(|size| size * MIB);
            cache_bytes(HostMemoryUse { weights, experts, kv_cache, working }, memory).map(|[bytes, _]| bytes / MIB)
        };
        assert_eq!(cache(2000, memory(17_000, 8000)), None);
        assert_eq!(cache(2000, memory(16_999, 8000)), Some(4000));
        assert_eq!(cache(9000, memory(8000, 8000)), Some(1500));
        assert_eq!(cache(2000, memory(900, 900)), Some(0));
    }

    #[test]
    fn only_a_model_with_experts_and_no_limit_of_its_own_is_given_one() {
        let limit = |architecture, options: fn(EngineBuilder) -> EngineBuilder, mib| {
            let (file, mut warnings) = (tempfile::Builder::new().suffix(".gguf").tempfile().unwrap(), 0);
            RandomModel::new(architecture).write(file.path()).unwrap();
            let builder = options(Engine::builder(&Model::open(file.path()).unwrap()).threads(1));
            (builder.for_cpu(memory(mib, mib), 128, &mut |_| warnings += 1).unwrap().0.host_memory, warnings)
        };
        assert!(matches!(limit("qwen3moe", |it| it, 128), (Some(1..), 1)));
        assert_eq!(limit("qwen3moe", |it| it, 1024), (None, 0));
        assert_eq!(limit("qwen3moe", |it| it.host_memory(5 * MIB), 128), (Some(5 * MIB), 0));
        assert_eq!(limit("llama", |it| it, 128), (None, 0));
    }

    #[test]
    fn only_the_default_context_shrinks_to_what_the_kv_cache_has_room_for() {
        let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
        RandomModel::new("qwen3moe").write(file.path()).unwrap();
        let builder = Engine::builder(&Model::open(file.path()).unwrap()).threads(1);
        let context =
            |builder: &EngineBuilder, free| builder.for_cpu(memory(128, free), 32_768, &mut |_| {}).unwrap().1;
        // 8 MiB more of free memory leave 7 beside the idle prefixes, and the KV cache has three quarters of those.
        let more = (21 * MIB / 4 / builder.costs(1).state_bytes_per_position) as usize;
        assert!((context(&builder, 168) - context(&builder, 160)).abs_diff(more) <= PAGE_TOKENS);
        assert_eq!([100, 10_000].map(|free| context(&builder, free)), [512, 32_768]);
        assert_eq!(context(&builder.clone().context(32_768), 100), 32_768);
        assert_eq!(context(&builder.cache_tokens(32_768), 100), 32_768);
    }
}
