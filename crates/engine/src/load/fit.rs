//! Choosing sizes that a card's memory holds.

use dwell_exec::{Capacity, ExpertSizes};
use dwell_kernels::layout::PAGE_TOKENS;

/// The rows of the smallest step that a card short of memory is left with.
pub(super) const LEAST_ROWS: usize = 256;
/// A context that would fit is named in steps of this many tokens.
const CONTEXT_STEP: usize = 1024;

/// The sizes for sequences of `context` positions each, which a step can decode together.
pub(super) fn capacity(sequences: usize, context: usize, rows: usize, outputs: usize) -> Capacity {
    let rows = rows.min(context).max(sequences);
    let pages = sequences * context.div_ceil(PAGE_TOKENS);
    Capacity { rows, outputs: outputs.clamp(sequences, rows), sequences, context, pages }
}

/// The sizes for steps that pack many texts, of which none keeps its pages once it has been read.
pub(super) fn packed_capacity(context: usize, rows: usize, is_bidirectional: bool) -> Capacity {
    let rows = if is_bidirectional { rows.max(context) } else { rows };
    // A text of 16 tokens takes a page too.
    let pages = context.div_ceil(PAGE_TOKENS).max(rows / 16);
    Capacity { rows, outputs: LEAST_ROWS, sequences: LEAST_ROWS, context, pages }
}

/// A model, and what the user asked of it.
#[derive(Clone, Copy)]
pub(super) struct Demand<'a> {
    pub(super) wanted: Capacity,
    /// Whether the user set the size of the KV cache.
    pub(super) keeps_pages: bool,
    /// Of each layer with experts that can be offloaded.
    pub(super) experts: &'a [ExpertSizes],
    pub(super) expert_cache: Option<u64>,
    /// Whether no miss may go to the CPU.
    pub(super) fetches_all: bool,
    /// The bytes that a capacity takes: with all experts, or if they are offloaded with none.
    pub(super) needed: &'a dyn Fn(Capacity, bool) -> u64,
}

/// The card's memory for experts that live on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ExpertBudget {
    pub(super) cache: u64,
    pub(super) transit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fit {
    pub(super) capacity: Capacity,
    /// `None` if the card holds every expert.
    pub(super) experts: Option<ExpertBudget>,
}

impl Demand<'_> {
    /// Gives up first what is missed least: pages beyond one whole context, large steps, and then experts' places on
    /// the card. The context never shrinks. The error is the least memory that would do.
    pub(super) fn fit(&self, budget: u64) -> Result<Fit, u64> {
        let all: u64 = self.experts.iter().map(|layer| (layer.experts * layer.slot) as u64).sum();
        let asked = self.expert_cache.filter(|&bytes| bytes < all);
        if asked.is_none() {
            match self.shrink(self.wanted, |capacity| (self.needed)(capacity, false), budget) {
                Err(_) if !self.experts.is_empty() && self.expert_cache.is_none() => {}
                outcome => return outcome.map(|capacity| Fit { capacity, experts: None }),
            }
        }
        let most = |size: &dyn Fn(&ExpertSizes) -> usize| self.experts.iter().map(size).max().unwrap_or(0) as u64;
        let least = most(&|layer| layer.least_transit(self.fetches_all));
        // Every expert that the cache holds saves more than a second context's pages do.
        let pages =
            if self.keeps_pages || asked.is_some() { self.wanted.pages } else { self.wanted.pages_per_sequence() };
        let needed = |capacity| (self.needed)(capacity, true).saturating_add(asked.unwrap_or(0));
        // Pages that nobody asked for do not take the transit area's room.
        let layer = most(&|layer| layer.experts.next_multiple_of(2) * layer.slot).max(least);
        let beside = |capacity: Capacity| {
            if !self.keeps_pages && capacity.pages > capacity.pages_per_sequence() { layer } else { least }
        };
        let capacity = self.shrink(
            Capacity { pages, ..self.wanted },
            |sizes| needed(sizes).saturating_add(beside(sizes)),
            budget,
        )?;
        let left = budget - needed(capacity);
        let transit = if asked.is_some() { left } else { left / 2 }.clamp(least, layer);
        Ok(Fit { capacity, experts: Some(ExpertBudget { cache: asked.unwrap_or(all.min(left - transit)), transit }) })
    }

    /// The longest context short of the wanted one that fits, if any does.
    pub(super) fn longest_context(&self, budget: u64) -> Option<usize> {
        let Capacity { sequences, context, rows, outputs, .. } = self.wanted;
        let fits = |&context: &usize| {
            let wanted = capacity(sequences, context, rows, outputs);
            Demand { wanted, keeps_pages: false, ..*self }.fit(budget).is_ok()
        };
        let contexts: Vec<_> = (CONTEXT_STEP..context).step_by(CONTEXT_STEP).collect();
        contexts[..contexts.partition_point(fits)].last().copied()
    }

    /// Fewer sequences that would fit, if any would. Each has states of its own in windowed and recurrent layers.
    pub(super) fn fewer_sequences(&self, budget: u64) -> Option<usize> {
        let fits =
            |&sequences: &usize| Demand { wanted: Capacity { sequences, ..self.wanted }, ..*self }.fit(budget).is_ok();
        std::iter::successors(Some(self.wanted.sequences / 2), |count| Some(count / 2))
            .take_while(|&count| count > 0)
            .find(fits)
    }

    fn shrink(&self, mut sizes: Capacity, needed: impl Fn(Capacity) -> u64, budget: u64) -> Result<Capacity, u64> {
        while needed(sizes) > budget {
            let Capacity { sequences, context, rows, outputs, pages } = sizes;
            sizes = match sizes.pages_per_sequence() {
                least if pages > least && !self.keeps_pages => Capacity { pages: (pages * 7 / 8).max(least), ..sizes },
                _ if rows > LEAST_ROWS => {
                    Capacity { pages, ..capacity(sequences, context, (rows / 2).max(LEAST_ROWS), outputs) }
                }
                _ => return Err(needed(sizes)),
            };
        }
        Ok(sizes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 100 layers of 1,000 bytes.
    const EXPERTS: [ExpertSizes; 100] = [ExpertSizes { experts: 100, top_k: 4, slot: 10, stored: 10 }; 100];

    /// A position and a row take a byte each.
    fn dense() -> Demand<'static> {
        let needed = &|capacity: Capacity, _| (capacity.pages * PAGE_TOKENS + capacity.rows) as u64;
        let wanted = capacity(1, 32_768, 4096, 1);
        Demand { wanted, keeps_pages: false, experts: &[], expert_cache: None, fetches_all: false, needed }
    }

    fn routed() -> Demand<'static> {
        let needed = &|capacity, offloaded| (dense().needed)(capacity, false) + if offloaded { 0 } else { 100_000 };
        Demand { experts: &EXPERTS, needed, ..dense() }
    }

    /// The rows, and the cache and transit area if there are any.
    fn fitted(demand: Demand<'_>, budget: u64) -> Result<(usize, Option<(u64, u64)>), u64> {
        let fit = demand.fit(budget)?;
        assert_eq!(fit.capacity.context, 32_768);
        Ok((fit.capacity.rows, fit.experts.map(|room| (room.cache, room.transit))))
    }

    #[test]
    fn steps_shrink_but_the_context_does_not() {
        assert_eq!(fitted(dense(), 40_000), Ok((4096, None)));
        assert_eq!(fitted(dense(), 34_000), Ok((1024, None)));
        assert_eq!(fitted(dense(), 30_000), Err(32_768 + 256));
    }

    #[test]
    fn a_refusal_can_name_a_context_that_fits() {
        assert_eq!(dense().longest_context(30_000), Some(29_696));
        assert_eq!(dense().longest_context(1000), None);
    }

    #[test]
    fn or_a_number_of_sequences() {
        let needed = &|capacity: Capacity, _| (dense().needed)(capacity, false) + 10_000 * capacity.sequences as u64;
        let demand = Demand { wanted: capacity(8, 32_768, 4096, 1), needed, ..dense() };
        assert_eq!([60_000, 40_000].map(|budget| demand.fewer_sequences(budget)), [Some(2), None]);
    }

    #[test]
    fn experts_leave_the_card_last_and_their_cache_takes_what_is_left() {
        assert_eq!(fitted(routed(), 134_000), Ok((1024, None)));
        assert_eq!(fitted(routed(), 100_000), Ok((4096, Some((100_000 - 36_864 - 1000, 1000)))));
        assert_eq!(fitted(routed(), 37_000), Ok((4096, Some((68, 68)))));
        assert_eq!(fitted(routed(), 36_884), Ok((4096, Some((0, 20)))));
        assert_eq!(fitted(routed(), 36_883).unwrap().0, 2048);
        assert_eq!(fitted(routed(), 33_000), Err(32_768 + 256 + 20));
        assert_eq!(fitted(Demand { fetches_all: true, ..routed() }, 33_000), Err(32_768 + 256 + 320));
    }

    #[test]
    fn a_cache_that_was_asked_for_has_that_size_or_is_refused() {
        let with = |bytes| Demand { expert_cache: Some(bytes), ..routed() };
        assert_eq!(fitted(with(5000), 1 << 30), Ok((4096, Some((5000, 1000)))));
        assert_eq!(fitted(with(0), 1 << 30), Ok((4096, Some((0, 1000)))));
        assert_eq!(fitted(with(1 << 40), 1 << 30), Ok((4096, None)));
        assert_eq!(fitted(with(50_000), 60_000), Err(32_768 + 256 + 50_000 + 20));
        assert_eq!(fitted(with(100_000), 130_000), Err(32_768 + 256 + 100_000));
    }

    #[test]
    fn sequences_share_fewer_pages_unless_their_number_was_set() {
        let demand = Demand { wanted: capacity(8, 32_768, 4096, 1), ..dense() };
        let fitted = demand.fit(64_000 + 4096).unwrap().capacity;
        assert!((875..=1000).contains(&fitted.pages), "{fitted:?}");
        assert_eq!(Capacity { pages: demand.wanted.pages, ..fitted }, demand.wanted);
        assert_eq!(Demand { keeps_pages: true, ..demand }.fit(64_000), Err(8 * 32_768 + 256));
        assert_eq!(Demand { wanted: demand.wanted, ..routed() }.fit(100_000).unwrap().capacity.pages, 512);
    }
}
