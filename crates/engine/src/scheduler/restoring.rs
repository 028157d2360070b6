//! Prefixes that come from the disk. A sequence has its slot and its pages meanwhile, and sits out the steps.

use dwell_exec::{CacheUnit, Executor};

use super::{Running, Scheduler};
use crate::prefix_cache::DiskCache;
use crate::{Result, Status};

impl Running {
    /// Tells its reader how much of its prompt was cached, once that is known.
    pub(super) fn begin(&mut self, totals: &mut Status) {
        if self.reader.is_none() && self.sequence.admit(self.cached) {
            totals.cached_tokens += self.cached as u64;
        }
    }
}

impl Scheduler {
    /// Whether idle prefixes are still on their way to the disk. They get there by calls of [`Self::start`].
    pub(crate) fn is_writing(&self) -> bool {
        self.disk.as_ref().is_some_and(DiskCache::is_writing)
    }

    /// Takes in what has been read, and hands out what is to be written. Running sequences must have their pages.
    pub(super) fn exchange_with_disk(&mut self, executor: &mut dyn Executor) -> Result<()> {
        let Some(disk) = &mut self.disk else { return Ok(()) };
        for running in &mut self.running {
            let Some((units, is_done)) = running.reader.as_ref().map(|reader| reader.take()) else { continue };
            for (unit, bytes) in units {
                let Running { sequence, slot, table, .. } = running;
                if unit.is_state {
                    executor.restore(CacheUnit::State(*slot), &bytes)?;
                    self.checkpoints.iter_mut().for_each(|saved| saved.insert(&sequence.tokens[..unit.len], &bytes));
                } else {
                    self.pages.grow(executor, *slot, table, unit.len)?;
                    executor.restore(CacheUnit::Page(self.pages.page_at(table, unit.index())), &bytes)?;
                }
                // Where there are states, pages count only with one. If that never comes, prefill overwrites them.
                if unit.is_state || self.checkpoints.is_none() {
                    let restored = &sequence.tokens[table.len()..unit.len];
                    self.totals.restored_tokens += restored.len() as u64;
                    self.pages.append(table, restored);
                    (running.cached, running.drafter_len) = (unit.len, unit.len);
                    running.checkpoint_at.retain(|&at| at > unit.len);
                }
            }
            if is_done {
                running.reader = None;
                running.begin(&mut self.totals);
            }
        }
        Ok(disk.feed_writer(executor, &self.pages, self.checkpoints.as_ref())?)
    }
}
