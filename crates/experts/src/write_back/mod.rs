//! Keeps a GPU's cache and the host's from holding the same experts, when the host cannot hold them all.
//!
//! An expert that the GPU admits is on the host too, and that copy is the first that the host gives up. From then on
//! the GPU may not evict the expert before it has written it back. So before each step it writes back a few of its
//! lowest scores, and the host keeps those. They stay on the GPU, as a pool that the step's fetches replace at no cost.

use crate::cache::Priority;
use crate::{Cache, Misses, Placer, Slot};

/// One in so many of the GPU's slots is in the pool. These experts are held twice, which leaves more on the disk.
pub const POOL_DIVISOR: usize = 64;
/// At most one expert is written back for so many that a step uses, since the step waits for that.
pub const WRITE_BACK_DIVISOR: usize = 96;

/// An expert that the GPU is to copy to its new slot on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteBack {
    /// Its layer.
    pub layer: usize,
    /// Where it is on the GPU.
    pub slot: Slot,
}

/// The policy. A step makes it allocate nothing.
pub(crate) struct Exclusion {
    /// Whether the GPU can reach the host's cache. If not, it evicts as it likes, and only the files have what leaves.
    is_pinned: bool,
    /// Those in the GPU's slots of one size: each one's score, layer and number.
    residents: Vec<(f32, usize, usize)>,
    write_backs: Vec<WriteBack>,
}

impl Exclusion {
    /// Also gives out the slots of the host's empty cache: first to the experts that the GPU lacks.
    pub(crate) fn new(placer: &Placer, host: &mut Cache, is_pinned: bool) -> Self {
        host.partition(|layer, expert| !placer.holds(layer, expert));
        host.partition(|layer, expert| placer.holds(layer, expert));
        let slots = placer.cache.sizes().map(|(_, slots)| slots.len()).sum();
        Self { is_pinned, residents: Vec::with_capacity(slots), write_backs: Vec::with_capacity(slots) }
    }

    /// Says what each cache is to evict in a step of so many rows, and what must be written back before it. Where
    /// `can_write_back` denies that for a layer, as many of its experts may leave without.
    pub(crate) fn rebalance(
        &mut self,
        placer: &mut Placer,
        host: &mut Cache,
        rows: usize,
        can_write_back: impl Fn(usize) -> bool,
    ) -> &[WriteBack] {
        self.write_backs.clear();
        // The CPU then computes every expert, and needs its own copy of the GPU's favourites most.
        if !self.is_pinned && placer.policy == Misses::Fetched {
            return &[];
        }
        host.release();
        placer.release();
        host.reset_priorities();
        let sizes = placer.cache.sizes().len();
        for index in 0..sizes {
            self.choose(index, &mut placer.cache, host, rows, &can_write_back);
        }
        // Only now are all the copies known that the host can spare.
        self.write_backs.retain_mut(|WriteBack { layer, slot }| {
            let mut keep = |(layer, expert)| placer.cache.set_priority(layer, expert, Priority::Kept);
            let has_room = host.insert_kept(*layer, slot.expert, &mut keep);
            if !has_room {
                keep((*layer, slot.expert));
            }
            slot.offset += placer.transit_bytes;
            has_room
        });
        placer.counts.write_backs += self.write_backs.len() as u64;
        &self.write_backs
    }

    /// For the GPU's slots of the `index`-th size.
    fn choose(
        &mut self,
        index: usize,
        gpu: &mut Cache,
        host: &mut Cache,
        rows: usize,
        can_write_back: impl Fn(usize) -> bool,
    ) {
        let (size, slots) = gpu.sizes().nth(index).expect("there are so many sizes");
        self.residents.clear();
        self.residents.extend(slots.flatten().map(|(layer, expert)| (gpu.score(layer, expert), layer, expert)));
        self.residents.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let uses: usize = gpu.layers().iter().filter(|layer| layer.bytes == size).map(|layer| layer.top_k).sum();
        let mut budget = (rows * uses).div_ceil(WRITE_BACK_DIVISOR);
        let mut pool = if self.is_pinned { self.residents.len().div_ceil(POOL_DIVISOR) } else { 0 };
        for &(_, layer, expert) in &self.residents {
            let is_on_host = host.find(layer, expert).is_some();
            let is_leaving = !is_on_host && pool > 0 && budget > 0;
            let may_leave = is_on_host || is_leaving || !self.is_pinned;
            gpu.set_priority(layer, expert, if may_leave { Priority::ByScore } else { Priority::Kept });
            if is_on_host {
                host.set_priority(layer, expert, if pool > 0 { Priority::Kept } else { Priority::Spare });
            } else if is_leaving && can_write_back(layer) {
                let offset = gpu.find(layer, expert).expect("it is resident");
                self.write_backs.push(WriteBack { layer, slot: Slot { expert, offset } });
            }
            budget -= usize::from(is_leaving);
            pool = pool.saturating_sub(usize::from(may_leave));
        }
    }
}

#[cfg(test)]
mod tests;
