//! Admission and preemption: which sequences get a slot, and which give one up.

use dwell_exec::PAGE_TOKENS;

use super::{Running, Scheduler};
use crate::Result;
use crate::prefix_cache::{Checkpoints, PageTable, common_prefix_len};
use crate::runner::ModelRunner;
use crate::sequence::Sequence;

/// This many new tokens before a prompt's last message are worth a checkpoint, and the extra step that it takes.
const LONG_HISTORY: usize = 1024;

impl Scheduler {
    /// Frees the slots of finished sequences.
    pub(super) fn free_finished(&mut self, runner: &mut ModelRunner) -> Result<()> {
        self.waiting.retain(|sequence| !sequence.is_finished());
        while let Some(index) = self.running.iter().position(|running| running.sequence.is_finished()) {
            let sequence = self.free_slot(runner, index)?;
            self.finished.push(sequence);
        }
        Ok(())
    }

    /// Admits waiting sequences while there are slots and pages for them. A group with no slot takes one from a group
    /// with several.
    pub(super) fn admit(&mut self, runner: &mut ModelRunner) -> Result<()> {
        self.is_short_of_pages = false;
        while let Some(index) = self.next_waiting() {
            let tokens = &self.waiting[index].tokens;
            let found = self.pages.match_prefix(&tokens[..self.waiting[index].first_output()]);
            let cached = self.checkpoints.as_ref().map_or(found.len, |saved| saved.longest(&tokens[..found.len]));
            // A spare page for each running sequence, so that the new one is not preempted at once.
            let needed =
                self.pages_pending() + self.running.len() + self.pages.pages_needed(&found, cached, tokens.len());
            if self.is_full() || needed > self.pages.available() {
                let Some(surplus) = self.surplus().filter(|_| self.slots_of(&self.waiting[index]) == 0) else {
                    self.is_short_of_pages = self.pages_pending() == 0;
                    break;
                };
                self.requeue(runner, surplus)?;
                continue;
            }

            // It may share the pages of a reply that is still being written.
            self.catch_up(runner, |_| cached > 0)?;
            let sequence = self.waiting.remove(index).expect("the index is in range");
            let reader =
                self.disk.as_ref().and_then(|disk| disk.read(&sequence.tokens[..sequence.first_output()], cached));
            let is_free = |slot: &usize| self.running.iter().all(|running| running.slot != *slot);
            let slot = (0..self.capacity.sequences).find(is_free).expect("there are more slots than sequences");
            // Where it diverges from a cached sequence, others may too: that is often the end of a system prompt.
            let branch = Some(found.len.min(sequence.stable_len)).filter(|&branch| branch >= cached + PAGE_TOKENS);
            // Clients rewrite their last message, and a new chat has another one after the same system prompt.
            let last_message = Some(sequence.last_message).filter(|&start| start >= cached + LONG_HISTORY);
            let checkpoint_at = [branch, last_message, Some(sequence.stable_len)].into_iter().flatten();
            let checkpoint_at = checkpoint_at.filter(|&at| at > cached && self.saves_checkpoints()).collect();
            let (table, rows, from_drafter, probe) = (PageTable::default(), 0, 0, None);
            self.running.push(Running {
                sequence,
                slot,
                table,
                cached,
                checkpoint_at,
                rows,
                from_drafter,
                probe,
                drafter_len: cached,
                reader,
            });

            let running = self.running.last_mut().expect("it has just been added");
            running.begin(&mut self.totals);
            let Running { sequence, table, .. } = running;
            self.pages.attach(runner.executor(), slot, table, &found, cached)?;
            if let Some(checkpoints) = &mut self.checkpoints {
                checkpoints.restore(runner.executor(), slot, &sequence.tokens[..cached])?;
            }
        }
        Ok(())
    }

    /// Preempts the latest sequences until the rest have pages for all their tokens. What they have computed stays in
    /// the prefix cache. The first is never preempted, since the cache holds a whole context.
    pub(super) fn preempt(&mut self, runner: &mut ModelRunner) -> Result<()> {
        while self.pages_pending() > self.pages.available() {
            self.requeue(runner, self.running.len() - 1)?;
        }
        Ok(())
    }

    fn requeue(&mut self, runner: &mut ModelRunner, index: usize) -> Result<()> {
        let sequence = self.free_slot(runner, index)?;
        self.waiting.push_front(sequence);
        self.totals.preemptions += 1;
        Ok(())
    }

    /// The earliest waiting sequence of the groups with the fewest slots, if it could get one.
    pub(super) fn next_waiting(&mut self) -> Option<usize> {
        let is_full = self.is_full();
        if self.waiting.is_empty() || (is_full && self.surplus().is_none()) {
            return None;
        }
        let ranks = self.waiting.iter().enumerate().map(|(index, sequence)| (self.slots_of(sequence), index));
        let mut ranks: Vec<_> = ranks.filter(|&(slots, _)| slots == 0 || !is_full).collect();
        ranks.sort_unstable();
        ranks.into_iter().map(|(_, index)| index).find(|&index| !self.waits_for_prefix(index))
    }

    /// The latest running sequence of the group with the most slots, if that has several.
    fn surplus(&self) -> Option<usize> {
        let ranks = self.running.iter().enumerate().map(|(index, running)| (self.slots_of(&running.sequence), index));
        ranks.max().filter(|&(slots, _)| slots > 1).map(|(_, index)| index)
    }

    /// The slots that a sequence's group holds.
    fn slots_of(&self, sequence: &Sequence) -> usize {
        self.running.iter().filter(|running| running.sequence.group == sequence.group).count()
    }

    fn is_full(&self) -> bool {
        self.running.len() == self.capacity.sequences
    }

    /// The pages that running sequences still need for the tokens that they have.
    pub(super) fn pages_pending(&self) -> usize {
        self.running
            .iter()
            .map(|running| running.sequence.tokens.len().div_ceil(PAGE_TOKENS).saturating_sub(running.table.pages()))
            .sum()
    }

    fn saves_checkpoints(&self) -> bool {
        self.checkpoints.as_ref().is_some_and(Checkpoints::has_room)
    }

    /// Whether a running sequence is about to prefill a page or more of a waiting one's prefix, so that it pays to
    /// wait. If so, the running one will save a checkpoint there.
    fn waits_for_prefix(&mut self, index: usize) -> bool {
        let (follower, saves_checkpoints) = (&self.waiting[index], self.saves_checkpoints());
        if self.checkpoints.is_some() && !saves_checkpoints {
            return false;
        }
        let mut leaders = self.running.iter_mut().filter(|leader| leader.uncomputed() > 1);
        leaders.any(|leader| {
            let shared = common_prefix_len(&leader.sequence.tokens, &follower.tokens)
                .min(leader.sequence.stable_len)
                .min(follower.stable_len.min(follower.first_output()));
            let is_ahead = shared > leader.table.len() && shared >= leader.cached + PAGE_TOKENS;
            if is_ahead && saves_checkpoints && !leader.checkpoint_at.contains(&shared) {
                leader.checkpoint_at.push(shared);
            }
            is_ahead
        })
    }

    /// Frees a sequence's slot, and leaves what it has computed in the prefix cache.
    fn free_slot(&mut self, runner: &mut ModelRunner, index: usize) -> Result<Sequence> {
        let slot = self.running[index].slot;
        self.catch_up(runner, |running| running.slot == slot)?;
        if let Some(checkpoints) = &mut self.checkpoints {
            let Running { sequence, slot, table, .. } = &self.running[index];
            // Every next turn can go on from before the reply, and only some from its end.
            if !(sequence.is_finished() && checkpoints.is_filled_by(&sequence.tokens[..sequence.stable_len])) {
                checkpoints.save(runner.executor(), *slot, &sequence.tokens[..table.len()])?;
            }
        }
        let running = self.running.remove(index);
        if let Some(disk) = &mut self.disk {
            disk.keep(&running.sequence.tokens[..running.table.len()], self.checkpoints.as_ref());
        }
        self.pages.release(running.table);
        Ok(running.sequence)
    }
}
