//! The loaded models, and which of them is the next to be unloaded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dwell_engine::Status;

use super::{Backend, Listing};

#[derive(Default)]
pub(super) struct Pool {
    /// The least recently used is first.
    slots: Vec<Slot>,
    loads: u64,
    /// The counters of the engines that have been unloaded, so that metrics never go down.
    retired: Status,
}

struct Slot {
    /// Tells this load of a model from its next.
    id: u64,
    /// A request holds a clone from when it picks the model until the engine has it.
    backend: Arc<Backend>,
    open_requests: usize,
    last_used: Instant,
    keep_alive: Option<Duration>,
    /// It takes no more requests, and is unloaded when its replies are done.
    is_leaving: bool,
    /// Its name now means other files. It takes no more requests, and the next load of that name replaces it.
    is_outdated: bool,
}

/// A loaded model. It cannot be unloaded while this is held.
pub(crate) struct Loaded {
    pub(crate) backend: Arc<Backend>,
    /// How much longer it stays if no other request comes, unless that is for ever.
    pub(crate) time_left: Option<Duration>,
}

impl Slot {
    fn time_left(&self) -> Option<Duration> {
        let idle = if self.open_requests == 0 { self.last_used.elapsed() } else { Duration::ZERO };
        Some(self.keep_alive?.saturating_sub(idle))
    }

    fn serves(&self, name: &str) -> bool {
        self.backend.name == name && !self.is_outdated
    }

    fn is_idle(&self) -> bool {
        self.open_requests == 0 && !self.is_leaving
    }

    fn is_replying(&self) -> bool {
        let status = self.backend.service.status();
        Arc::strong_count(&self.backend) > 1 || status.queued + status.running > 0
    }
}

impl Pool {
    pub(super) fn add(&mut self, backend: Backend, keep_alive: Option<Duration>) {
        self.loads += 1;
        let (id, backend, last_used) = (self.loads, Arc::new(backend), Instant::now());
        let (is_leaving, is_outdated) = (false, false);
        self.slots.push(Slot { id, backend, open_requests: 0, last_used, keep_alive, is_leaving, is_outdated });
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Backend>> {
        self.slots.iter().find(|slot| slot.serves(name)).map(|slot| Arc::clone(&slot.backend))
    }

    pub(super) fn mark_outdated(&mut self, listings: &[Listing]) {
        for Slot { backend, is_outdated, .. } in &mut self.slots {
            *is_outdated |=
                listings.iter().any(|listing| listing.name == backend.name && listing.digest != backend.digest);
        }
    }

    /// The most recently used is first.
    pub(super) fn loaded(&self) -> Vec<Loaded> {
        let loaded = |slot: &Slot| Loaded { backend: Arc::clone(&slot.backend), time_left: slot.time_left() };
        self.slots.iter().rev().map(loaded).collect()
    }

    /// Counts a request for a model, if that is loaded and takes requests. Gives the id for [`Self::end_request`].
    pub(super) fn begin_request(&mut self, name: &str) -> Option<(u64, Arc<Backend>)> {
        let slot = self.touch(|slot| slot.serves(name) && !slot.is_leaving)?;
        slot.open_requests += 1;
        Some((slot.id, Arc::clone(&slot.backend)))
    }

    pub(super) fn end_request(&mut self, id: u64) {
        self.touch(|slot| slot.id == id).into_iter().for_each(|slot| slot.open_requests -= 1);
    }

    pub(super) fn set_keep_alive(&mut self, name: &str, keep_alive: Option<Duration>) {
        self.slots.iter_mut().filter(|slot| slot.backend.name == name).for_each(|slot| slot.keep_alive = keep_alive);
    }

    /// How long it is until an idle model's keep-alive runs out.
    pub(super) fn next_expiry(&self) -> Option<Duration> {
        self.slots.iter().filter(|slot| slot.is_idle()).filter_map(Slot::time_left).min()
    }

    /// Marks as leaving a model whose keep-alive has run out.
    pub(super) fn evict_expired(&mut self) -> Option<u64> {
        let is_expired = |slot: &Slot| slot.is_idle() && slot.time_left() == Some(Duration::ZERO);
        self.slots.iter().position(is_expired).map(|index| self.evict(index))
    }

    /// Marks as leaving the model of this name.
    pub(super) fn evict_named(&mut self, name: &str) -> Option<u64> {
        self.slots.iter().position(|slot| slot.backend.name == name).map(|index| self.evict(index))
    }

    /// Marks as leaving the least recently used model, passing over those in mid-reply if there is another.
    pub(super) fn evict_oldest(&mut self) -> Option<u64> {
        let index = self.slots.iter().position(|slot| !slot.is_replying()).unwrap_or(0);
        (!self.slots.is_empty()).then(|| self.evict(index))
    }

    /// Takes a leaving model out, once its replies are done. Their clients need not have read them.
    pub(super) fn remove(&mut self, id: u64) -> Option<Arc<Backend>> {
        let index = self.slots.iter().position(|slot| slot.id == id && !slot.is_replying())?;
        let backend = self.slots.remove(index).backend;
        add_counters(&mut self.retired, &backend.service.status());
        Some(backend)
    }

    /// The sum over all engines. It is asleep if none is awake.
    pub(super) fn status(&self) -> Status {
        let mut total = self.retired.clone();
        total.asleep = true;
        for status in self.slots.iter().map(|slot| slot.backend.service.status()) {
            add_counters(&mut total, &status);
            total.asleep &= status.asleep;
            total.failure = total.failure.or(status.failure);
            total.queued += status.queued;
            total.running += status.running;
            total.cache_tokens += status.cache_tokens;
            total.cache_tokens_in_use += status.cache_tokens_in_use;
            total.cache_tokens_idle += status.cache_tokens_idle;
            total.spilled_bytes += status.spilled_bytes;
        }
        total
    }

    fn evict(&mut self, index: usize) -> u64 {
        self.slots[index].is_leaving = true;
        self.slots[index].id
    }

    /// Makes a model the most recently used.
    fn touch(&mut self, is_wanted: impl Fn(&Slot) -> bool) -> Option<&mut Slot> {
        let index = self.slots.iter().position(is_wanted)?;
        self.slots[index].last_used = Instant::now();
        self.slots[index..].rotate_left(1);
        self.slots.last_mut()
    }
}

fn add_counters(total: &mut Status, status: &Status) {
    total.steps += status.steps;
    total.prefilled_tokens += status.prefilled_tokens;
    total.cached_tokens += status.cached_tokens;
    total.restored_tokens += status.restored_tokens;
    total.generated_tokens += status.generated_tokens;
    total.drafted_tokens += status.drafted_tokens;
    total.accepted_tokens += status.accepted_tokens;
    total.preemptions += status.preemptions;
    total.reloads += status.reloads;
    if let Some(experts) = status.experts {
        let total = total.experts.get_or_insert_default();
        total.hits += experts.hits;
        total.misses += experts.misses;
        total.fetches += experts.fetches;
        total.cpu_experts += experts.cpu_experts;
    }
}
