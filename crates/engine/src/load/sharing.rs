//! Whether an engine fits beside others in one process.

use dwell_exec::HostStorage;
use dwell_runtime::Device;

use super::expert_bytes;
use super::placement::{GpuInfo, HOST_MEMORY_DIVISOR};
use crate::{EngineBuilder, ErrorKind, ExecutorChoice, Result, Status};

impl EngineBuilder {
    /// See [`crate::internal::beside`].
    pub(crate) fn beside(mut self, others: &[Status], host_budget: u64) -> Result<Option<Self>> {
        let context = self.check(&mut |_| {})?;
        // By default the KV cache would take the memory that the next model needs.
        self.cache_tokens.get_or_insert(context);
        // A megakernel holds every multiprocessor for as long as its reply lasts.
        if self.executor == ExecutorChoice::Auto {
            self.executor = ExecutorChoice::Batch;
        }
        if others.is_empty() {
            return Ok(Some(self));
        }
        let on_gpu: u64 =
            others.iter().filter_map(|other| other.gpu_memory).map(|parts| parts.total() - parts.driver).sum();
        self.gpu_memory = self.gpu_memory.map(|cap| cap.saturating_sub(on_gpu));

        let needed = match self.try_gpu(&mut |_| {}, |gpu, _| self.host_bytes_beside(&GpuInfo::of(&gpu)?, context))? {
            Some(needed) => needed,
            None => {
                let builder = self.with_drafter(None, context, &mut |_| {})?;
                let (_, capacity) = builder.place_on_cpu(context, &mut |_| {})?;
                Some(builder.parts_on_cpu(capacity, expert_bytes(&builder.unconverted_program())).total())
            }
        };
        // Mapped weights and caches that are not yet full count as free memory, so that alone would say too little.
        let held: u64 = others.iter().map(|other| other.host_memory.total()).sum();
        let for_prefixes = host_budget / HOST_MEMORY_DIVISOR;
        let room = host_budget.saturating_sub(held + for_prefixes).min(Device::cpu(1)?.free_memory()?);
        Ok(needed.filter(|&needed| needed <= room).map(|_| self))
    }

    /// The host's memory that it needs with this card, unless it would have to keep experts further away than was asked.
    fn host_bytes_beside(&self, card: &GpuInfo, context: usize) -> Result<Option<u64>> {
        let builder = self.with_drafter(Some(card), context, &mut |_| {})?;
        let placed = match builder.place_on_gpu(card, context) {
            Err(error) if error.kind() == ErrorKind::Memory => return Ok(None),
            placed => placed?,
        };
        let is_as_asked = placed.offloading.is_none_or(|offloading| {
            let is_on_disk = matches!(offloading.storage, HostStorage::Files { .. });
            self.expert_cache.is_some() && (self.host_memory.is_some() || !is_on_disk)
        });
        Ok(is_as_asked.then(|| builder.parts_on_gpu(&placed).1.total()))
    }
}

#[cfg(test)]
mod tests {
    use dwell_exec::testing::RandomModel;

    use super::*;
    use crate::{DeviceChoice, Engine, Model};

    fn builder() -> EngineBuilder {
        let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
        RandomModel::new("qwen3moe").write(file.path()).unwrap();
        Engine::builder(&Model::open(file.path()).unwrap()).context(128).sequences(4).threads(1)
    }

    #[test]
    fn on_the_cpu_models_fit_together_while_their_sum_is_within_the_budget() {
        let builder = builder().device(DeviceChoice::Cpu);
        let first =
            builder.clone().beside(&[], 0).unwrap().expect("one alone always fits").load(|_| {}).unwrap().status();
        assert_eq!(first.cache_tokens, 128);
        let each = first.host_memory.total();
        let fits = |others, budget| builder.clone().beside(&vec![first.clone(); others], budget).unwrap().is_some();
        assert_eq!(
            [fits(1, 2 * each), fits(1, 3 * each), fits(2, 3 * each), fits(2, 4 * each)],
            [false, true, false, true]
        );
    }

    #[test]
    fn a_card_on_which_experts_would_be_offloaded_has_no_room_unless_that_was_asked() {
        let (builder, card) = (builder(), |free| GpuInfo { taken: 0, ..GpuInfo::assumed(free, 0) });
        let whole = builder.place_on_gpu(&card(1 << 40), 128).unwrap();
        let experts = builder.parts_on_gpu(&whole).0.experts;
        let [ample, tight, none] =
            [0, experts / 2, whole.allocated].map(|less| card(whole.allocated + whole.driver - less));
        assert!(builder.place_on_gpu(&tight, 128).unwrap().offloading.is_some());
        assert_eq!(
            [&ample, &tight, &none].map(|card| builder.host_bytes_beside(card, 128).unwrap()),
            [Some(0), None, None]
        );
        assert!(builder.expert_cache(0).host_bytes_beside(&tight, 128).unwrap().is_some_and(|bytes| bytes > 0));
    }
}
