//! Where a GPU finds each expert that a step chose: in its cache, after a fetch, or not at all.
//!
//! The GPU's memory for experts starts with the transit area, which takes fetches that the cache does not want. The
//! cache's slots follow.

use std::time::Duration;

use crate::split::{Miss, Split};
use crate::{Cache, ExpertCounts, ExpertStatus, Layer, Tier};

/// Who takes the experts that are not in the GPU's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Misses {
    /// The bus and the CPU, by their measured rates.
    #[default]
    Shared,
    /// The bus. A layer that the GPU cannot reach goes to the CPU whole, so no result depends on the cache or on time.
    Fetched,
    /// The CPU.
    OnCpu,
}

/// An expert, and where it is in the GPU's memory for experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// Its number in the layer.
    pub expert: usize,
    /// Where its slot starts.
    pub offset: usize,
}

/// What becomes of the experts that a step chose in a layer.
#[derive(Debug)]
pub struct Assignment {
    /// Those in the cache.
    pub hits: Vec<Slot>,
    /// Those to fetch.
    pub fetches: Vec<Slot>,
    /// The rest.
    pub on_cpu: Vec<u32>,
}

/// The policy of a GPU's experts. A step makes it allocate nothing.
pub struct Placer {
    layers: Vec<Layer>,
    pub(crate) cache: Cache,
    pub(crate) transit_bytes: usize,
    pub(crate) policy: Misses,
    split: Split,
    /// For each expert of the layer at work, the rows that chose it.
    rows: Vec<u32>,
    misses: Vec<Miss>,
    assignment: Assignment,
    pub(crate) counts: ExpertCounts,
}

impl Placer {
    /// With a full cache: [`residents`](Self::residents) says what to put into it.
    pub fn new(layers: &[Layer], cache_bytes: usize, transit_bytes: usize, policy: Misses) -> Self {
        let most = layers.iter().map(|layer| layer.experts).max().unwrap_or(0);
        let mut cache = Cache::of_any_size(layers, cache_bytes, |_| 0);
        cache.partition(|_, _| true);
        let [hits, fetches] = [(); 2].map(|()| Vec::with_capacity(most));
        Self {
            layers: layers.into(),
            cache,
            transit_bytes,
            policy,
            split: Split::new(),
            rows: vec![0; most],
            misses: Vec::with_capacity(most),
            assignment: Assignment { hits, fetches, on_cpu: Vec::with_capacity(most) },
            counts: ExpertCounts::default(),
        }
    }

    /// What it has decided so far.
    pub fn counts(&self) -> ExpertCounts {
        self.counts
    }

    /// Each layer's experts, given which of them the host has in memory.
    pub fn map(&self, is_on_host: impl Fn(usize, usize) -> bool) -> Vec<Vec<ExpertStatus>> {
        self.cache.map(Tier::Gpu, |layer, expert| if is_on_host(layer, expert) { Tier::Host } else { Tier::Disk })
    }

    /// Whether an expert is in the cache.
    pub fn holds(&self, layer: usize, expert: usize) -> bool {
        self.cache.find(layer, expert).is_some()
    }

    /// A layer's experts in the cache.
    pub fn residents(&self, layer: usize) -> impl Iterator<Item = Slot> {
        let slot = move |expert| Some(Slot { expert, offset: self.transit_bytes + self.cache.find(layer, expert)? });
        (0..self.layers[layer].experts).filter_map(slot)
    }

    /// Decides for a step's `choices`, in a layer whose misses the GPU can or cannot reach. Every expert of the layer
    /// before is out of use by now.
    pub fn assign(&mut self, layer: usize, choices: &[u32], is_reachable: bool) -> &Assignment {
        self.sort(layer, choices, is_reachable || self.policy != Misses::Fetched);
        let bytes = self.layers[layer].bytes;
        let room = if is_reachable { self.transit_bytes / bytes } else { 0 };
        let fetched = match self.policy {
            Misses::Shared => self.split.choose(&self.misses, room, choices.len(), bytes),
            Misses::Fetched => room.min(self.misses.len()),
            Misses::OnCpu => 0,
        };
        let mut next_in_transit = 0;
        for &Miss { expert, .. } in &self.misses[..fetched] {
            let offset =
                self.cache.admit(layer, expert).map(|offset| self.transit_bytes + offset).unwrap_or_else(|| {
                    next_in_transit += bytes;
                    next_in_transit - bytes
                });
            self.assignment.fetches.push(Slot { expert, offset });
        }
        self.assignment.on_cpu.extend(self.misses[fetched..].iter().map(|miss| miss.expert as u32));
        self.count_fetches(layer, fetched);
        self.counts.cpu_experts += self.assignment.on_cpu.len() as u64;
        self.counts.bytes_on_cpu += (self.assignment.on_cpu.len() * bytes) as u64;
        &self.assignment
    }

    /// Takes the times that each side needed for the last [assignment](Self::assign).
    pub fn learn(&mut self, gpu: Duration, cpu: Duration) {
        if self.policy == Misses::Shared {
            self.split.learn(gpu, cpu);
        }
    }

    /// For a step that fetches all its misses, in turns: gives the hits, and lists the misses, the worthiest last.
    pub fn survey(&mut self, layer: usize, choices: &[u32], misses: &mut Vec<usize>) -> &[Slot] {
        self.sort(layer, choices, true);
        misses.clear();
        misses.extend(self.misses.iter().rev().map(|miss| miss.expert));
        &self.assignment.hits
    }

    /// Lists the experts of a layer that are not in the cache, the likeliest to be chosen last.
    pub fn absent(&self, layer: usize, experts: &mut Vec<usize>) {
        experts.clear();
        experts.extend((0..self.layers[layer].experts).filter(|&expert| !self.holds(layer, expert)));
        experts.sort_unstable_by(|&a, &b| self.cache.score(layer, a).total_cmp(&self.cache.score(layer, b)));
    }

    /// Whether the step that was last surveyed chose this expert.
    pub fn is_chosen(&self, expert: usize) -> bool {
        self.rows[expert] > 0
    }

    /// Counts fetches that the caller decided on.
    pub fn count_fetches(&mut self, layer: usize, count: usize) {
        self.counts.fetches += count as u64;
        self.counts.bytes_fetched += (count * self.layers[layer].bytes) as u64;
    }

    /// Says that the GPU is done with every slot that it was given.
    pub fn release(&mut self) {
        self.cache.release();
    }

    /// The slot to copy an expert in transit to, if the cache wants it.
    pub fn keep(&mut self, layer: usize, expert: usize) -> Option<usize> {
        self.cache.admit(layer, expert).map(|offset| self.transit_bytes + offset)
    }

    /// Tells hits from misses. The misses that most rows chose come first: they cost the CPU most, and the bus no more.
    fn sort(&mut self, layer: usize, choices: &[u32], uses_cache: bool) {
        let Assignment { hits, fetches, on_cpu } = &mut self.assignment;
        hits.clear();
        fetches.clear();
        on_cpu.clear();
        self.misses.clear();
        self.cache.release();
        self.cache.observe(layer, choices);
        self.rows.fill(0);
        choices.iter().for_each(|&expert| self.rows[expert as usize] += 1);
        for (expert, &rows) in self.rows.iter().enumerate().filter(|&(_, &rows)| rows > 0) {
            match uses_cache.then(|| self.cache.hold(layer, expert)).flatten() {
                Some(offset) => hits.push(Slot { expert, offset: self.transit_bytes + offset }),
                None => self.misses.push(Miss { expert, rows, lead: self.cache.score(layer, expert) - rows as f32 }),
            }
        }
        if !self.misses.is_empty() {
            let bar = self.cache.bar(layer);
            self.misses.sort_unstable_by(|a, b| b.rows.cmp(&a.rows).then(b.lead.total_cmp(&a.lead)));
            self.misses.iter_mut().for_each(|miss| miss.lead -= bar);
        }
        self.counts.hits += hits.len() as u64;
        self.counts.misses += self.misses.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: [Layer; 3] = [
        Layer { experts: 8, top_k: 2, bytes: 3 },
        Layer { experts: 8, top_k: 2, bytes: 5 },
        Layer { experts: 6, top_k: 2, bytes: 3 },
    ];

    fn cached(placer: &Placer, layer: usize) -> Vec<usize> {
        placer.residents(layer).map(|slot| slot.expert).collect()
    }

    #[test]
    fn every_chosen_expert_is_whole_on_the_gpu_or_goes_to_the_cpu() {
        for (cache, transit, policy) in (0..90).step_by(7).flat_map(|cache| {
            [(10, Misses::Shared), (40, Misses::Shared), (40, Misses::Fetched), (10, Misses::OnCpu)]
                .map(|(transit, policy)| (cache, transit, policy))
        }) {
            let (mut placer, mut memory) = (Placer::new(&LAYERS, cache, transit, policy), vec![None; transit + cache]);
            let bytes = |layer: usize, slot: &Slot| slot.offset..slot.offset + LAYERS[layer].bytes;
            for layer in 0..3 {
                placer.residents(layer).for_each(|slot| memory[bytes(layer, &slot)].fill(Some((layer, slot.expert))));
            }
            for step in 0..300_usize {
                let (layer, tokens, is_reachable) = (step % 3, [1, 1, 1, 9][step % 4], step % 3 != 2);
                let choose = |at: usize| ((step + at).pow(3) % 101 % LAYERS[layer].experts) as u32;
                let mut choices: Vec<_> = (0..2 * tokens).map(choose).collect();
                let Assignment { hits, fetches, on_cpu } = placer.assign(layer, &choices, is_reachable);
                fetches.iter().for_each(|slot| memory[bytes(layer, slot)].fill(Some((layer, slot.expert))));
                let mut served = on_cpu.clone();
                for slot in hits.iter().chain(fetches) {
                    assert!(memory[bytes(layer, slot)].iter().all(|&byte| byte == Some((layer, slot.expert))));
                    served.push(slot.expert as u32);
                }
                served.sort_unstable();
                choices.sort_unstable();
                choices.dedup();
                assert_eq!(served, choices);
                assert!(fetches.is_empty() || (is_reachable && policy != Misses::OnCpu));
                if policy == Misses::Fetched {
                    assert_eq!(on_cpu.len(), if is_reachable { 0 } else { served.len() });
                }
            }
            let counts = placer.counts();
            assert_eq!(counts.misses, counts.fetches + counts.cpu_experts);
        }
    }

    #[test]
    fn the_cache_starts_with_the_same_share_of_each_layer() {
        let placer = Placer::new(&[LAYERS[0]; 3], 3 * 9, 0, Misses::Shared);
        assert!((0..3).all(|layer| cached(&placer, layer) == [0, 1, 2]));
    }

    #[test]
    fn a_prompt_leaves_the_experts_of_its_end_and_spares_the_layers_to_come() {
        let (mut placer, mut misses) = (Placer::new(&[LAYERS[0]; 2], 3 * 4, 0, Misses::Shared), Vec::new());
        let choices = [[0, 1].repeat(300), [2, 3].repeat(300), [6, 7].repeat(100)].concat();
        assert_eq!(placer.survey(0, &choices, &mut misses).len(), 2);
        for &expert in misses.iter().rev() {
            placer.release();
            placer.keep(0, expert);
        }
        assert_eq!([0, 1].map(|layer| cached(&placer, layer)), [[6, 7], [0, 1]]);
    }

    #[test]
    fn the_map_has_each_experts_fastest_tier_and_its_tokens() {
        use Tier::{Disk, Gpu, Host};
        let mut placer = Placer::new(&[Layer { experts: 4, top_k: 1, bytes: 1 }; 2], 2, 4, Misses::Fetched);
        placer.assign(1, &[0, 0, 3, 3, 3], true);
        placer.survey(1, &[2, 0], &mut Vec::new());
        let map = placer.map(|_, expert| expert < 2);
        let summary = |layer: usize| Vec::from_iter(map[layer].iter().map(|expert| (expert.tier, expert.uses)));
        assert_eq!(summary(0), [(Gpu, 0), (Host, 0), (Disk, 0), (Disk, 0)]);
        assert_eq!(summary(1), [(Gpu, 3), (Host, 0), (Disk, 1), (Disk, 3)]);
        assert!(map[1][3].score > map[1][2].score && map[1][2].score > map[1][1].score);
    }

    #[test]
    fn a_stranger_passes_through_without_evicting_a_favourite() {
        let mut placer = Placer::new(&LAYERS[..1], 3 * 2, 6, Misses::Fetched);
        placer.assign(0, &[0, 1].repeat(5), true);
        let offsets: Vec<_> = placer.assign(0, &[4, 5], true).fetches.iter().map(|slot| slot.offset).collect();
        assert_eq!((offsets, cached(&placer, 0)), (vec![0, 3], vec![0, 1]));
    }
}
