//! A limit on the work of compiling one grammar.
//!
//! Work is counted in units of a few microseconds, and cancellation is checked at each charge. llguidance's work is
//! estimated and charged beforehand.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

/// Under ten seconds, in the slowest kinds of schema.
pub(super) const MAX_WORK: usize = 1_250_000;
/// About a tenth of a second.
const SLOW_WORK: usize = 25_000;
/// The most that llguidance is given as one schema, and the work between two checkpoints.
const PIECE_WORK: usize = 50_000;
const CHECKPOINT_WORK: usize = 10_000;

/// An alternative that matches nothing, and names a token. A nested grammar is read in turn with the schemas.
/// `stages` can stop llguidance at each.
const CHECKPOINT: &str = " | /[^\\s\\S]/ %lark { start: <[1]>\n}";

type SlowLock = MutexGuard<'static, ()>;

pub(super) struct Budget<'a> {
    spent: Cell<usize>,
    limit: usize,
    last_checkpoint: Cell<usize>,
    cancel: Option<&'a AtomicBool>,
}

impl<'a> Budget<'a> {
    pub(super) fn new(cancel: Option<&'a AtomicBool>) -> Self {
        Self { spent: Cell::new(0), limit: MAX_WORK, last_checkpoint: Cell::new(0), cancel }
    }

    /// Whether `estimate` charges little enough for llguidance to do the work in one piece.
    pub(super) fn is_one_piece(&self, estimate: impl FnOnce(&Self) -> Result<(), String>) -> Result<bool, String> {
        self.within(PIECE_WORK, |piece| match estimate(piece) {
            Err(_) if piece.remaining() == 0 => Ok(false),
            outcome => outcome.map(|()| true),
        })?
    }

    /// Gives `work` a budget of its own, which it may use up without failing this one, and charges for what it spends.
    pub(super) fn within<T>(&self, limit: usize, work: impl FnOnce(&Self) -> T) -> Result<T, String> {
        let part = Self { limit, ..Self::new(self.cancel) };
        let outcome = work(&part);
        self.spend(part.spent()).map(|()| outcome)
    }

    /// What to add to the rule of the next schema, so that llguidance can be stopped there.
    pub(super) fn checkpoint(&self) -> &'static str {
        if self.spent() - self.last_checkpoint.get() < CHECKPOINT_WORK {
            return "";
        }
        self.last_checkpoint.set(self.spent());
        CHECKPOINT
    }

    pub(super) fn spend(&self, work: usize) -> Result<(), String> {
        self.spent.set(self.spent.get().saturating_add(work));
        if self.is_cancelled() {
            Err("it was cancelled".into())
        } else if self.spent.get() > self.limit {
            Err("it would take too long to compile".into())
        } else {
            Ok(())
        }
    }

    /// Slow grammars are compiled one at a time. The others wait here, where they can still be cancelled, so that they
    /// cannot hold all of a server's threads.
    pub(super) fn lock_if_slow(&self) -> Result<Option<SlowLock>, String> {
        self.is_slow().then(|| self.lock()).transpose()
    }

    pub(super) fn is_slow(&self) -> bool {
        self.spent() > SLOW_WORK
    }

    fn lock(&self) -> Result<SlowLock, String> {
        static SLOW: Mutex<()> = Mutex::new(());
        loop {
            match SLOW.try_lock() {
                Ok(guard) => return Ok(guard),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(5)),
            }
            self.spend(0)?;
        }
    }

    pub(super) fn spent(&self) -> usize {
        self.spent.get().min(self.limit)
    }

    pub(super) fn remaining(&self) -> usize {
        self.limit - self.spent()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancel.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slow_grammar_waits_for_another_and_it_can_be_cancelled_meanwhile() {
        let cancel = AtomicBool::new(false);
        let [first, second, quick] = [SLOW_WORK + 1, SLOW_WORK + 1, SLOW_WORK].map(|work| {
            let budget = Budget::new(Some(&cancel));
            budget.spend(work).map(|()| budget).unwrap()
        });
        let guard = first.lock_if_slow().unwrap();
        cancel.store(true, Ordering::Relaxed);
        assert!(quick.lock_if_slow().is_ok());
        assert_eq!(second.lock_if_slow().unwrap_err(), "it was cancelled");
        drop(guard);
        assert!(second.lock_if_slow().unwrap().is_some());
    }
}
