//! Which expert is in which slot, and which to evict.
//!
//! An expert's score counts its uses, each of which fades as tokens pass. A miss takes the slot of the lowest score.
//! `docs/internals/offloading.md` compares this with LRU and with the optimum.

use std::ops::Range;

use crate::slots::{self, Layer, TooSmall};
use crate::{ExpertCounts, ExpertStatus, Placer, Tier};

/// The tokens after which a use counts half.
const HALF_LIFE: f32 = 16.0;

/// Scores stop fading here, short of the subnormal numbers that processors are slow at.
const LEAST_SCORE: f32 = 1e-30;

/// The ranks of slots that no score stands for.
const EMPTY: i32 = i32::MIN;
const KEPT: i32 = f32::INFINITY.to_bits() as i32;
const IN_USE: i32 = i32::MAX;

/// The slots that a search for the lowest rank takes at once.
const RUN: usize = 128;

/// Where an expert is while its group is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Its number in the layer.
    pub expert: usize,
    /// Where its slot starts in the cache's bytes.
    pub offset: usize,
    /// Whether the slot has yet to be filled with it.
    pub is_miss: bool,
}

/// How soon an expert is evicted, given what another cache holds.
#[derive(Clone, Copy, Default)]
pub(crate) enum Priority {
    /// Before all others, and the highest score first: the other cache will keep that one longest.
    Spare,
    #[default]
    ByScore,
    /// Only for a request that finds no other slot.
    Kept,
}

#[derive(Clone, Copy, Default)]
struct Expert {
    /// Zero until its layer is observed.
    score: f32,
    uses: u64,
    slot: Option<usize>,
    priority: Priority,
}

impl Expert {
    /// A layer's experts are kept until it is observed, or a first prompt would evict them just before it needs them.
    fn rank(&self) -> i32 {
        match self.priority {
            Priority::Spare => !rank(self.score),
            Priority::ByScore if self.score > 0.0 => rank(self.score),
            _ => KEPT,
        }
    }
}

struct Slot {
    offset: usize,
    /// A layer, and an expert of it.
    holds: Option<(usize, usize)>,
}

/// One cache for the experts of all layers. It holds no weights, and a step makes it allocate nothing.
pub struct Cache {
    layers: Vec<Layer>,
    experts: Vec<Vec<Expert>>,
    slots: Vec<Slot>,
    /// For each slot, how hard it is to take: the bits of a score, which order as scores do, or one of the constants.
    ranks: Vec<i32>,
    /// Each size of slot, the smallest first, and the slots that have it.
    sizes: Vec<(usize, Range<usize>)>,
    bytes: usize,
    in_use: Vec<usize>,
    /// What a token leaves of a score.
    fade: f32,
    /// The layer of the request, and those of its experts that no group has had yet.
    layer: usize,
    waiting: Vec<bool>,
    group: Vec<Placement>,
    counts: ExpertCounts,
}

impl Cache {
    /// An empty cache of at most `bytes`, which has room for one token's experts in any layer.
    pub fn new(layers: &[Layer], bytes: usize) -> Result<Self, TooSmall> {
        Self::with_half_life(layers, bytes, HALF_LIFE)
    }

    /// The same, with uses that count half after so many `tokens`.
    pub fn with_half_life(layers: &[Layer], bytes: usize, tokens: f32) -> Result<Self, TooSmall> {
        slots::check(layers, bytes)?;
        Ok(Self { fade: 0.5f32.powf(tokens.recip()), ..Self::of_any_size(layers, bytes, |_| 0) })
    }

    /// The host's cache beside a GPU's. Its slots suit the experts for which that has none.
    pub fn beside(placer: &Placer, layers: &[Layer], bytes: usize) -> Result<Self, TooSmall> {
        slots::check(layers, bytes)?;
        Ok(Self::of_any_size(layers, bytes, |layer| placer.residents(layer).count()))
    }

    /// A cache for those who can do without it, and so make no [`request`](Self::request).
    pub(crate) fn of_any_size(layers: &[Layer], bytes: usize, elsewhere: impl Fn(usize) -> usize) -> Self {
        let (mut slots, mut sizes, mut end) = (Vec::new(), Vec::new(), 0);
        for (size, count) in slots::cut(layers, bytes, elsewhere) {
            sizes.insert(0, (size, slots.len()..slots.len() + count));
            slots.extend((0..count).map(|index| Slot { offset: end + index * size, holds: None }));
            end += count * size;
        }
        let most = layers.iter().map(|layer| layer.experts).max().unwrap_or(0);
        Self {
            layers: layers.into(),
            experts: layers.iter().map(|layer| vec![Expert::default(); layer.experts]).collect(),
            ranks: vec![EMPTY; slots.len()],
            slots,
            sizes,
            bytes: end,
            in_use: Vec::with_capacity(most),
            fade: 0.5f32.powf(HALF_LIFE.recip()),
            layer: 0,
            waiting: vec![false; most],
            group: Vec::with_capacity(most),
            counts: ExpertCounts::default(),
        }
    }

    /// The size of all slots together.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// What its groups have done so far.
    pub fn counts(&self) -> ExpertCounts {
        self.counts
    }

    /// Each layer's experts. Those in the cache are in its `tier`, and `elsewhere` places a layer's others.
    pub fn map(&self, tier: Tier, elsewhere: impl Fn(usize, usize) -> Tier) -> Vec<Vec<ExpertStatus>> {
        let status = |layer, (expert, &Expert { score, uses, slot, .. })| ExpertStatus {
            tier: if slot.is_some() { tier } else { elsewhere(layer, expert) },
            uses,
            score,
        };
        let layers = self.experts.iter().enumerate();
        layers.map(|(layer, experts)| experts.iter().enumerate().map(|one| status(layer, one)).collect()).collect()
    }

    /// Learns from a step's choices in a layer: `top_k` experts for each token, in order. So a prompt leaves behind
    /// the experts that its end used most.
    pub fn observe(&mut self, layer: usize, choices: &[u32]) {
        let (experts, top_k) = (&mut self.experts[layer], self.layers[layer].top_k);
        let (mut weight, fade) = (1.0_f32, self.fade.powi((choices.len() / top_k) as i32));
        experts.iter_mut().for_each(|expert| expert.score = (expert.score * fade).max(LEAST_SCORE));
        for token in choices.chunks(top_k).rev() {
            for &chosen in token {
                let expert = &mut experts[chosen as usize];
                expert.score += weight;
                expert.uses += 1;
            }
            weight = (weight * self.fade).max(LEAST_SCORE);
        }
        for expert in &*experts {
            if let Some(slot) = expert.slot.filter(|&slot| self.ranks[slot] != IN_USE) {
                self.ranks[slot] = expert.rank();
            }
        }
    }

    /// Asks for these experts of a layer, in place of any earlier request, for [`next_group`](Self::next_group).
    pub fn request(&mut self, layer: usize, choices: impl IntoIterator<Item = u32>) {
        self.layer = layer;
        self.waiting.fill(false);
        choices.into_iter().for_each(|expert| self.waiting[expert as usize] = true);
    }

    /// Whether every expert of the request has been in a group.
    pub fn is_served(&self) -> bool {
        !self.waiting.contains(&true)
    }

    /// Ends the use of the last group, and places as many of the waiting experts as fit at once: all the hits, and
    /// then misses. One token's experts always fit. None of them is evicted before the next call.
    pub fn next_group(&mut self) -> &[Placement] {
        self.release();
        self.group.clear();
        let (layer, Layer { experts, bytes, .. }) = (self.layer, self.layers[self.layer]);
        for expert in 0..experts {
            if self.waiting[expert]
                && let Some(offset) = self.hold(layer, expert)
            {
                self.counts.hits += 1;
                self.waiting[expert] = false;
                self.group.push(Placement { expert, offset, is_miss: false });
            }
        }
        for expert in 0..experts {
            if self.waiting[expert] {
                let Some(slot) = self.victim(layer) else { break };
                self.counts.misses += 1;
                self.counts.bytes_read += bytes as u64;
                self.waiting[expert] = false;
                let offset = self.replace(slot, layer, expert);
                self.group.push(Placement { expert, offset, is_miss: true });
            }
        }
        &self.group
    }

    /// Empties the slots of the last group's misses, which could not be filled.
    pub fn forget_misses(&mut self) {
        while let Some(placement) = self.group.pop() {
            if placement.is_miss {
                self.forget(self.layer, placement.expert);
            }
        }
    }

    /// Empties an expert's slot, if it has one.
    pub(crate) fn forget(&mut self, layer: usize, expert: usize) {
        if let Some(slot) = self.experts[layer][expert].slot.take() {
            self.slots[slot].holds = None;
            self.set_rank(slot, EMPTY);
        }
    }

    /// The layers that its slots were cut for.
    pub(crate) fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The layer that the next group is of.
    pub(crate) fn requested_layer(&self) -> usize {
        self.layer
    }

    /// Each size of slot, and the layer and the number of what each such slot holds.
    pub(crate) fn sizes(
        &self,
    ) -> impl ExactSizeIterator<Item = (usize, impl ExactSizeIterator<Item = Option<(usize, usize)>>)> {
        self.sizes.iter().map(|(size, slots)| (*size, self.slots[slots.clone()].iter().map(|slot| slot.holds)))
    }

    pub(crate) fn score(&self, layer: usize, expert: usize) -> f32 {
        self.experts[layer][expert].score
    }

    /// Where an expert is, if it is here.
    pub(crate) fn find(&self, layer: usize, expert: usize) -> Option<usize> {
        self.experts[layer][expert].slot.map(|slot| self.slots[slot].offset)
    }

    /// The same, and the expert is in use until the next [`release`](Self::release).
    pub(crate) fn hold(&mut self, layer: usize, expert: usize) -> Option<usize> {
        let slot = self.experts[layer][expert].slot?;
        if std::mem::replace(&mut self.ranks[slot], IN_USE) != IN_USE {
            self.in_use.push(slot);
        }
        Some(self.slots[slot].offset)
    }

    /// Ends the use of every expert.
    pub(crate) fn release(&mut self) {
        for slot in self.in_use.drain(..) {
            let held = self.slots[slot].holds;
            self.ranks[slot] = held.map_or(EMPTY, |(layer, expert)| self.experts[layer][expert].rank());
        }
    }

    /// The score that an expert of this layer must pass to be admitted.
    pub(crate) fn bar(&self, layer: usize) -> f32 {
        self.victim(layer).map_or(f32::INFINITY, |slot| f32::from_bits(self.ranks[slot].max(0) as u32))
    }

    /// Gives an absent expert a slot, in use, if it scores higher than what it would evict.
    pub(crate) fn admit(&mut self, layer: usize, expert: usize) -> Option<usize> {
        let slot = self.victim(layer).filter(|&slot| self.ranks[slot] < rank(self.score(layer, expert)))?;
        Some(self.replace(slot, layer, expert))
    }

    /// Gives an absent expert a slot in which it is [kept](Priority::Kept), unless all others are, and tells `evicted`
    /// whose it was. None may be in use.
    pub(crate) fn insert_kept(&mut self, layer: usize, expert: usize, evicted: impl FnOnce((usize, usize))) -> bool {
        let Some(slot) = self.victim(layer).filter(|&slot| self.ranks[slot] < KEPT) else { return false };
        self.slots[slot].holds.map(evicted);
        self.replace(slot, layer, expert);
        self.set_priority(layer, expert, Priority::Kept);
        self.release();
        true
    }

    /// It lasts for as long as the expert has its slot.
    pub(crate) fn set_priority(&mut self, layer: usize, expert: usize, priority: Priority) {
        let expert = &mut self.experts[layer][expert];
        expert.priority = priority;
        if let (Some(slot), rank) = (expert.slot, expert.rank()) {
            self.set_rank(slot, rank);
        }
    }

    pub(crate) fn reset_priorities(&mut self) {
        for slot in 0..self.slots.len() {
            if let Some((layer, expert)) = self.slots[slot].holds {
                self.set_priority(layer, expert, Priority::ByScore);
            }
        }
    }

    /// Divides the empty slots evenly among the layers, for absent experts that are `wanted`.
    pub(crate) fn partition(&mut self, wanted: impl Fn(usize, usize) -> bool) {
        for expert in 0..self.waiting.len() {
            for layer in 0..self.layers.len() {
                if expert < self.layers[layer].experts
                    && wanted(layer, expert)
                    && let Some(slot) = self.victim(layer).filter(|&slot| self.ranks[slot] == EMPTY)
                {
                    self.replace(slot, layer, expert);
                    self.release();
                }
            }
        }
    }

    /// A slot in use gets its rank when it is released.
    fn set_rank(&mut self, slot: usize, rank: i32) {
        if self.ranks[slot] != IN_USE {
            self.ranks[slot] = rank;
        }
    }

    fn replace(&mut self, slot: usize, layer: usize, expert: usize) -> usize {
        if let Some((layer, evicted)) = self.slots[slot].holds.replace((layer, expert)) {
            self.experts[layer][evicted].slot = None;
        }
        let own = &mut self.experts[layer][expert];
        (own.slot, own.priority) = (Some(slot), Priority::ByScore);
        self.hold(layer, expert).expect("it has just been placed")
    }

    /// Of the slots not in use, those that fit most tightly; of those, an empty one or else that of the lowest score.
    fn victim(&self, layer: usize) -> Option<usize> {
        self.sizes.iter().filter(|(size, _)| *size >= self.layers[layer].bytes).find_map(|(_, slots)| {
            // In runs, so that both passes are vector code: a GPU waits for this.
            let lowest = |ranks: &[i32]| ranks.iter().copied().fold(IN_USE, i32::min);
            let ranks = &self.ranks[slots.clone()];
            let (least, run) = ranks.chunks(RUN).map(lowest).zip(0..).min().filter(|&(least, _)| least != IN_USE)?;
            Some(slots.start + run * RUN + ranks[run * RUN..].iter().position(|&rank| rank == least)?)
        })
    }
}

fn rank(score: f32) -> i32 {
    score.to_bits() as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYER: Layer = Layer { experts: 8, top_k: 1, bytes: 1 };

    /// The misses of a step that needs one group.
    fn misses(cache: &mut Cache, layer: usize, choices: &[u32]) -> Vec<usize> {
        cache.observe(layer, choices);
        cache.request(layer, choices.iter().copied());
        cache.next_group().iter().filter(|placed| placed.is_miss).map(|placed| placed.expert).collect()
    }

    #[test]
    fn a_favourite_outlasts_a_run_of_strangers_from_another_layer() {
        let mut cache = Cache::new(&[LAYER; 2], 2).unwrap();
        assert_eq!(misses(&mut cache, 0, &[5, 5, 5]), [5]);
        (0..8).for_each(|expert| assert_eq!(misses(&mut cache, 1, &[expert]), [expert as usize]));
        assert!(misses(&mut cache, 0, &[5]).is_empty());
        assert_eq!(cache.counts(), ExpertCounts { hits: 1, misses: 9, bytes_read: 9, ..ExpertCounts::default() });
    }

    #[test]
    fn an_old_favourite_fades() {
        let mut cache = Cache::new(&[LAYER], 2).unwrap();
        misses(&mut cache, 0, &[0; 5000]);
        misses(&mut cache, 0, &[1; 500]);
        misses(&mut cache, 0, &[2]);
        assert_eq!(misses(&mut cache, 0, &[0, 1]), [0]);
    }

    #[test]
    fn misses_that_were_not_filled_are_missed_again() {
        let mut cache = Cache::new(&[LAYER], 8).unwrap();
        misses(&mut cache, 0, &[0]);
        misses(&mut cache, 0, &[0, 1, 2]);
        cache.forget_misses();
        assert_eq!(misses(&mut cache, 0, &[0, 1, 2]), [1, 2]);
    }

    #[test]
    fn every_expert_of_a_group_is_whole_in_memory_at_any_size() {
        let layers = [3, 5, 3, 2].map(|bytes| Layer { experts: 8, top_k: 2, bytes });
        for bytes in 10..110 {
            let (mut cache, mut memory) = (Cache::new(&layers, bytes).unwrap(), vec![None; bytes]);
            for step in 0..200usize {
                let (layer, tokens) = (step % 4, [1, 1, 9][step % 3]);
                let mut choices: Vec<_> = (0..2 * tokens).map(|at| ((step + at).pow(3) % 101 % 8) as u32).collect();
                cache.observe(layer, &choices);
                cache.request(layer, choices.iter().copied());
                let mut served = Vec::new();
                while !cache.is_served() {
                    let group = cache.next_group();
                    let slot = |placed: &Placement| placed.offset..placed.offset + layers[layer].bytes;
                    for placed in group.iter().filter(|placed| placed.is_miss) {
                        memory[slot(placed)].fill(Some((layer, placed.expert)));
                    }
                    for placed in group {
                        assert!(memory[slot(placed)].iter().all(|&byte| byte == Some((layer, placed.expert))));
                        served.push(placed.expert as u32);
                    }
                    assert!(!group.is_empty() && (tokens > 1 || cache.is_served()));
                }
                served.sort_unstable();
                choices.sort_unstable();
                choices.dedup();
                assert_eq!(served, choices);
            }
        }
    }
}
