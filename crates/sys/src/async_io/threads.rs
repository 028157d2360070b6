//! Without io_uring, which containers often forbid: each transfer blocks one of a few threads.
//!
//! macOS allows a process few POSIX asynchronous requests, and Windows often serves an overlapped read of a cached file
//! on the calling thread.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use super::{QUEUE_DEPTH, Queue, Transfer};

const THREADS: usize = 8;

struct Pool(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    submitted: Condvar,
    completed: Condvar,
}

struct State {
    submissions: VecDeque<(usize, Transfer)>,
    completions: VecDeque<(usize, io::Result<usize>)>,
    is_closed: bool,
}

/// None if the threads cannot be started.
pub(super) fn open() -> Option<Box<dyn Queue>> {
    let state = Mutex::new(State {
        submissions: VecDeque::with_capacity(QUEUE_DEPTH),
        completions: VecDeque::with_capacity(QUEUE_DEPTH),
        is_closed: false,
    });
    let pool = Pool(Arc::new(Shared { state, submitted: Condvar::new(), completed: Condvar::new() }));
    for _ in 0..THREADS {
        let shared = Arc::clone(&pool.0);
        thread::Builder::new().name("dwell-io".into()).spawn(move || shared.serve()).ok()?;
    }
    Some(Box::new(pool))
}

impl Queue for Pool {
    unsafe fn push(&mut self, entry: usize, transfer: Transfer) {
        self.0.lock().submissions.push_back((entry, transfer));
        self.0.submitted.notify_one();
    }

    fn poll(&mut self) -> Option<(usize, io::Result<usize>)> {
        self.0.lock().completions.pop_front()
    }

    fn wait(&mut self) {
        drop(self.0.completed.wait_while(self.0.lock(), |state| state.completions.is_empty()));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.submitted.notify_all();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a submission. None comes once the queue is closed and empty.
    fn next(&self) -> Option<(usize, Transfer)> {
        let state = self.submitted.wait_while(self.lock(), |state| state.submissions.is_empty() && !state.is_closed);
        state.ok()?.submissions.pop_front()
    }

    fn serve(&self) {
        while let Some((entry, transfer)) = self.next() {
            // SAFETY: the caller of `push` keeps the file and the memory until it has this outcome.
            let outcome = unsafe { transfer.file.with(transfer.is_write, |file| transfer.attempt(file)) };
            self.lock().completions.push_back((entry, outcome));
            self.completed.notify_one();
        }
    }
}
