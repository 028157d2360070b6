//! Fills the slots of the host's cache in the background, so that a model answers before they are full.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::{Reader, Source};

struct State {
    /// By its slot's address: the layer and the number of each expert that has yet to be read.
    unread: BTreeMap<usize, (usize, usize)>,
    reading: Option<usize>,
    is_stopped: bool,
}

struct Shared {
    state: Mutex<State>,
    read: Condvar,
}

/// Owns each unread slot until it has filled it, or until the slot is [claimed](Self::claim).
pub(crate) struct Filler {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Filler {
    pub(crate) fn new(unread: BTreeMap<usize, (usize, usize)>) -> Self {
        let state = Mutex::new(State { unread, reading: None, is_stopped: false });
        Self { shared: Arc::new(Shared { state, read: Condvar::new() }), thread: None }
    }

    /// A read that fails ends the filling. Whoever claims that slot reads it again, and has someone to tell.
    ///
    /// # Safety
    /// Each address has room for its expert of `sources`, until this is dropped. Nothing uses one before claiming it.
    pub(crate) unsafe fn start(&mut self, sources: Vec<Source>) {
        let shared = Arc::clone(&self.shared);
        let fill = move || {
            let mut reader = Reader::direct();
            while let Some((address, (layer, expert))) = shared.next() {
                // SAFETY: the caller vouches for the room, and a claim waits for this read.
                let read = || unsafe { reader.read(sources[layer].reads(expert, address as *mut u8)) };
                let is_read = matches!(catch_unwind(AssertUnwindSafe(read)), Ok(Ok(())));
                let mut state = shared.lock();
                state.reading = None;
                if !is_read {
                    state.unread.insert(address, (layer, expert));
                    state.is_stopped = true;
                }
                shared.read.notify_all();
            }
        };
        self.thread = self.thread.take().or_else(|| thread::Builder::new().name("dwell-fill".into()).spawn(fill).ok());
    }

    /// Takes a slot over, and says whether it is still unread.
    pub(crate) fn claim(&self, address: usize) -> bool {
        let state = self.shared.read.wait_while(self.shared.lock(), |state| state.reading == Some(address));
        state.unwrap_or_else(PoisonError::into_inner).unread.remove(&address).is_some()
    }

    pub(crate) fn is_unread(&self, address: usize) -> bool {
        let state = self.shared.lock();
        state.reading == Some(address) || state.unread.contains_key(&address)
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        self.shared.lock().is_stopped = true;
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self) -> Option<(usize, (usize, usize))> {
        let mut state = self.lock();
        let next = if state.is_stopped { None } else { state.unread.pop_first() };
        state.reading = next.map(|(address, _)| address);
        next
    }
}
