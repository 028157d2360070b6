//! Small tools for sharing between threads.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;

/// Locks a mutex. No user code runs under the locks that this is for, so poisoning is ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Polls until the answer is true or the deadline passes. After `spin`, it gives up the core between polls.
pub(crate) fn poll_until(deadline: Option<Instant>, spin: Duration, poll: impl Fn() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !poll()? {
        let now = Instant::now();
        if deadline.is_some_and(|deadline| now >= deadline) {
            return Ok(false);
        }
        if now - start < spin { thread::yield_now() } else { thread::sleep(Duration::from_micros(100)) }
    }
    Ok(true)
}

/// Reuses shared objects once all their other owners are gone, so that a dispatch need not allocate.
pub(crate) struct ObjectPool<T>(Vec<Arc<T>>);

impl<T> ObjectPool<T> {
    /// Covers the object in use, one that the caller still holds, and one that a worker has yet to let go of.
    const INITIAL: usize = 4;
    /// Bounds the search when a caller keeps many completions.
    const LIMIT: usize = 256;

    pub(crate) fn new(create: impl Fn() -> Result<T>) -> Result<Self> {
        (0..Self::INITIAL).map(|_| create().map(Arc::new)).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn take(&mut self, reset: impl FnOnce(&mut T), create: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        for item in &mut self.0 {
            if let Some(unshared) = Arc::get_mut(item) {
                reset(unshared);
                return Ok(item.clone());
            }
        }
        let item = Arc::new(create()?);
        if self.0.len() < Self::LIMIT {
            self.0.push(item.clone());
        }
        Ok(item)
    }
}
