//! Asynchronous scheduling: while every sequence decodes, the device gets the next step before this one ends.
//!
//! The device feeds each sequence the token that it chose. The draws follow once the host knows that token, so
//! penalties and grammars work as in any step. A sequence that ends keeps its slot until the queued step has too.

use std::time::Instant;

use super::{Running, Scheduler};
use crate::Result;
use crate::prefix_cache::DiskCache;
use crate::runner::ModelRunner;
use crate::sequence::Sequence;
use crate::speculation::MAX_LAG;

impl Running {
    /// Whether it decodes in the step in flight, and as far as is known will in the next, with no need of the host.
    fn goes_on(&self, has_drafter: bool) -> bool {
        let Self { sequence, rows, .. } = self;
        let is_plain = *rows == 1 && self.is_replying() && !sequence.wants_logits();
        is_plain && !sequence.is_finished() && sequence.draft_limit() > 0 && !(has_drafter && self.lag() + 1 >= MAX_LAG)
    }
}

impl Scheduler {
    /// Queues the next step behind the one in flight, if that can be done. Says whether it was.
    pub(super) fn queue_next(&mut self, runner: &mut ModelRunner) -> Result<bool> {
        let wants_drafts = std::mem::take(&mut self.wants_drafts);
        let may_queue = runner.executor().can_queue_next()
            && !wants_drafts
            && !self.disk.as_mut().is_some_and(DiskCache::is_waiting)
            && self.running.iter().all(|running| running.goes_on(runner.drafter.is_some()))
            && self.pages.available() >= self.running.len()
            && (self.is_short_of_pages && !self.waiting.iter().any(Sequence::is_finished)
                || self.next_waiting().is_none());
        if !may_queue {
            return Ok(false);
        }
        for Running { sequence, slot, table, .. } in &mut self.running {
            self.pages.grow(runner.executor(), *slot, table, sequence.tokens.len() + 1)?;
        }
        // A new page may still be on its way to the host.
        let is_ready = runner.executor().pending_copies(usize::MAX)?.is_empty();
        if is_ready {
            runner.executor().queue_next()?;
        }
        Ok(is_ready)
    }

    /// Makes the queued step the one in flight.
    pub(super) fn adopt_queued(&mut self, runner: &mut ModelRunner) -> Result<()> {
        self.running.iter_mut().for_each(|running| running.rows = 1);
        let goes_on = self.running.iter().all(|running| !running.sequence.is_finished());
        let times = if goes_on { self.draft(runner, &Vec::from_iter(0..self.running.len()))? } else { None };
        self.timed = times.map(|times| (Instant::now(), times));
        self.masks = Some(self.running.iter().filter(|running| running.sequence.has_grammar()).count());
        self.is_started = true;
        Ok(())
    }
}
