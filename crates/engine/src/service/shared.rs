//! What a service's handles share with its worker.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::encoding::Job;
use crate::sequence::Sequence;
use crate::{ExpertStatus, Status};

#[derive(Default)]
pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    /// Sequences that the worker has not yet seen. The status counts them as queued.
    pub(super) inbox: Vec<Sequence>,
    /// The same, if the model embeds or reranks.
    pub(super) jobs: Vec<Job>,
    pub(super) status: Status,
    pub(super) expert_map: Option<Arc<[Vec<ExpertStatus>]>>,
    /// Somebody has read the map, and so will want a newer one.
    pub(super) is_map_read: bool,
    /// The number of groups submitted so far.
    pub(super) groups: u64,
    /// Every handle is gone.
    pub(super) closed: bool,
}

impl State {
    /// The requests that the worker has not yet seen.
    pub(super) fn unseen(&self) -> usize {
        self.inbox.len() + self.jobs.len()
    }
}

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
