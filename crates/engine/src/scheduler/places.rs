//! Who gets a place in the executor, and who gives one up.

use dwell_exec::{Executor, PAGE_TOKENS};

use super::{Running, Scheduler};
use crate::Result;
use crate::job::Job;
use crate::prefixes::{Checkpoints, Path, common_len};

/// So many new tokens before a prompt's last message are worth a saved state, and the extra step that it takes.
const LONG_HISTORY: usize = 1024;

impl Scheduler {
    /// Frees the places of jobs that are over.
    pub(super) fn retire(&mut self, executor: &dyn Executor) -> Result<()> {
        self.waiting.retain(|job| !job.is_over());
        while let Some(index) = self.running.iter().position(|running| running.job.is_over()) {
            let job = self.vacate(executor, index)?;
            self.leaving.push(job);
        }
        Ok(())
    }

    /// Gives places to waiting jobs, in order, while there are places and pages for them.
    pub(super) fn admit(&mut self, executor: &mut dyn Executor) -> Result<()> {
        let mut index = 0;
        while index < self.waiting.len() && self.running.len() < self.capacity.sequences {
            if self.follows_another(index) {
                index += 1;
                continue;
            }
            let tokens = &self.waiting[index].tokens;
            // The last token is always read again, for its logits.
            let found = self.pages.find(&tokens[..tokens.len() - 1]);
            let cached = self.checkpoints.as_ref().map_or(found.len, |saved| saved.longest(&tokens[..found.len]));
            // A page to spare for each running job, so that a newcomer is not at once sent back.
            let needed = self.pages_owed() + self.running.len() + self.pages.cost(&found, cached, tokens.len());
            if needed > self.pages.available() {
                break;
            }

            let mut job = self.waiting.remove(index).expect("the index is in range");
            if job.admit(cached) {
                self.totals.cached_tokens += cached as u64;
            }
            let is_free = |sequence: &usize| self.running.iter().all(|running| running.sequence != *sequence);
            let sequence = (0..self.capacity.sequences).find(is_free).expect("there are more places than jobs");
            // Where it parts from a cached sequence, others may too: that is often the end of a system prompt.
            let parting = Some(found.len.min(job.lasting)).filter(|&parting| parting >= cached + PAGE_TOKENS);
            // Clients rewrite their last message, and a new chat has another one after the same system prompt.
            let last_message = Some(job.last_message).filter(|&start| start >= cached + LONG_HISTORY);
            let marks = [parting, last_message, Some(job.lasting)].into_iter().flatten();
            let marks = marks.filter(|&mark| mark > cached && self.saves_states()).collect();
            self.running.push(Running { job, sequence, path: Path::default(), cached, marks, rows: 0 });

            let Running { job, path, .. } = self.running.last_mut().expect("it has just been added");
            self.pages.attach(executor, sequence, path, &found, cached)?;
            if let Some(checkpoints) = &mut self.checkpoints {
                checkpoints.restore(executor, sequence, &job.tokens[..cached])?;
            }
        }
        Ok(())
    }

    /// Sends the latest jobs back to the queue until the rest have pages for all their tokens. What they have computed
    /// stays in the prefix cache. The first never goes, since the cache holds a whole context.
    pub(super) fn make_room(&mut self, executor: &dyn Executor) -> Result<()> {
        while self.pages_owed() > self.pages.available() {
            let job = self.vacate(executor, self.running.len() - 1)?;
            self.waiting.push_front(job);
            self.totals.preemptions += 1;
        }
        Ok(())
    }

    /// The pages that running jobs have yet to take for the tokens that they have.
    fn pages_owed(&self) -> usize {
        self.running.iter().map(|running| running.job.tokens.len().div_ceil(PAGE_TOKENS) - running.path.pages()).sum()
    }

    fn saves_states(&self) -> bool {
        self.checkpoints.as_ref().is_some_and(Checkpoints::has_room)
    }

    /// Whether a running job is about to read a page or more that a waiting one begins with, so that it pays to wait.
    /// If so, the running one will save its state there.
    fn follows_another(&mut self, index: usize) -> bool {
        let (follower, saves_states) = (&self.waiting[index], self.saves_states());
        if self.checkpoints.is_some() && !saves_states {
            return false;
        }
        let mut leaders = self.running.iter_mut().filter(|leader| leader.unread() > 1);
        leaders.any(|leader| {
            let shared = common_len(&leader.job.tokens, &follower.tokens).min(leader.job.lasting).min(follower.lasting);
            let is_ahead = shared > leader.path.len() && shared >= leader.cached + PAGE_TOKENS;
            if is_ahead && saves_states && !leader.marks.contains(&shared) {
                leader.marks.push(shared);
            }
            is_ahead
        })
    }

    /// Takes a job's place from it, and leaves all that it has read in the prefix cache.
    fn vacate(&mut self, executor: &dyn Executor, index: usize) -> Result<Job> {
        if let Some(checkpoints) = &mut self.checkpoints {
            let Running { job, sequence, path, .. } = &self.running[index];
            // Every next turn can go on from before the reply, and only some from its end.
            if !(job.is_over() && checkpoints.is_filled_by(&job.tokens[..job.lasting])) {
                checkpoints.save(executor, *sequence, &job.tokens[..path.len()])?;
            }
        }
        let running = self.running.remove(index);
        self.pages.release(running.path);
        Ok(running.job)
    }
}
