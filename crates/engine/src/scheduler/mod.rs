//! Continuous batching: which requests run, and what each step holds.
//!
//! The owner calls [`Scheduler::start`] and [`Scheduler::finish`] in turn, and [`Scheduler::flush`] after either.
//! Sequences join and leave only in between, when no step is under way.
//!
//! The host's slow work runs beside a step. A sequence sits out the steps during which its pages or its state are
//! copied to or from the host or read from the disk, and grammars make their masks once the step has started. While all
//! sequences just decode, the next step is queued before this one ends.

mod admission;
mod budget;
mod drafts;
mod queuing;
mod restoring;

use std::collections::{HashSet, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use dwell_exec::{CacheUnit, Capacity, Draw, Executor, PAGE_TOKENS, Row, Settings, Step, StepKind};
use dwell_kernels::sample::Sampler;
use rayon::prelude::*;

use self::budget::{Budget, Demand};
use crate::error::Cause;
use crate::prefix_cache::disk::Reader;
use crate::prefix_cache::{Checkpoints, DiskCache, PageTable, RadixTree};
use crate::runner::ModelRunner;
use crate::sequence::Sequence;
use crate::speculation::{DraftLengths, StepTimes};
use crate::{Error, Result, Status};

/// How long to wait for the disk when nothing can run. New requests are taken in between.
const DISK_POLL: Duration = Duration::from_micros(500);

/// A sequence that has a slot.
struct Running {
    sequence: Sequence,
    slot: usize,
    table: PageTable,
    /// The tokens that the prefix cache had when it got the slot.
    cached: usize,
    /// Positions ahead at which to save a checkpoint.
    checkpoint_at: Vec<usize>,
    /// Its rows in the step in flight.
    rows: usize,
    /// How many tokens the drafter chose for that step.
    from_drafter: usize,
    /// The one that it chose, if that has no row and only tells how often the drafter is right.
    probe: Option<u32>,
    /// The positions that the drafter has taken for good.
    drafter_len: usize,
    /// While more of its prefix may come from the disk.
    reader: Option<Reader>,
}

impl Running {
    fn uncomputed(&self) -> usize {
        self.sequence.tokens.len() - self.table.len()
    }

    fn is_at_a_checkpoint(&self) -> bool {
        self.checkpoint_at.contains(&self.table.len())
    }

    /// Each sequence may have one output in a step. One that scores its prompt takes more from the spare ones.
    fn demand(&self, spare_outputs: &mut usize) -> Demand {
        let extra = self.sequence.unscored.min(*spare_outputs);
        *spare_outputs -= extra;
        let end = self.checkpoint_at.iter().copied().fold(self.sequence.first_output() + 1 + extra, usize::min);
        Demand { rows: end - self.table.len(), is_decode: self.uncomputed() == 1 }
    }

    /// How many of its rows in the step in flight get logits. They are its last.
    fn outputs(&self) -> usize {
        (self.table.len() + self.rows).saturating_sub(self.sequence.first_output())
    }

    /// One for each of its outputs.
    fn draws(&mut self) -> impl Iterator<Item = (Settings, Draw<'_>)> {
        let (outputs, unscored) = (self.outputs(), self.sequence.unscored);
        // An executor samples every output. For a token of the prompt, the result is ignored.
        let greedy = (Settings { temperature: 0.0, ..Settings::default() }, Draw::default());
        std::iter::repeat_n(greedy, outputs.min(unscored))
            .chain((outputs > unscored).then(|| self.sequence.draws()).into_iter().flatten())
    }
}

pub(crate) struct Scheduler {
    capacity: Capacity,
    budget: Budget,
    pages: RadixTree,
    /// If the model keeps state outside its pages.
    checkpoints: Option<Checkpoints>,
    pub(crate) disk: Option<DiskCache>,
    waiting: VecDeque<Sequence>,
    /// In order of arrival.
    running: Vec<Running>,
    /// Finished sequences, until their last parts are flushed.
    finished: Vec<Sequence>,
    rows: Vec<Row>,
    outputs: Vec<u32>,
    is_started: bool,
    /// Whether the device was given the step in flight before the one before it had ended.
    is_queued: bool,
    /// Whether the next step is likely to have drafts, which need this one's tokens.
    wants_drafts: bool,
    /// Whether the next waiting sequence lacks pages, which only the end of a running one can bring.
    is_short_of_pages: bool,
    /// If the step in flight lacks its draws: how many grammars have to make a mask for them.
    masks: Option<usize>,
    /// If the engine speculates.
    pub(crate) draft_lengths: Option<DraftLengths>,
    /// When the step in flight started, and what is known of it, if it had rows for drafts.
    timed: Option<(Instant, StepTimes)>,
    /// While this is `Some`, the drafter's outputs are added to it.
    #[cfg(feature = "testing")]
    pub(crate) drafts: Option<Vec<crate::testing::Draft>>,
    sampler: Sampler,
    /// Only its counters are used.
    totals: Status,
}

impl Scheduler {
    pub(crate) fn new(executor: &dyn Executor, spill_bytes: u64, draft_lengths: Option<DraftLengths>) -> Self {
        let (capacity, sizes) = (executor.capacity(), executor.cache_bytes());
        let for_states = if sizes.state > 0 { spill_bytes / 2 } else { 0 };
        // With an expert cache, a step costs much the same whatever its rows, so prefill chunks are not shortened.
        let mixed_rows = if executor.expert_counts().is_some() { capacity.rows } else { capacity.rows.div_ceil(8) };
        Self {
            capacity,
            budget: Budget { rows: capacity.rows, mixed_rows },
            pages: RadixTree::new(capacity.pages, sizes.page, spill_bytes - for_states),
            checkpoints: (sizes.state > 0).then(|| Checkpoints::new(sizes.state, for_states)),
            disk: None,
            waiting: VecDeque::new(),
            running: Vec::new(),
            finished: Vec::new(),
            rows: Vec::with_capacity(capacity.rows),
            outputs: Vec::with_capacity(capacity.outputs),
            is_started: false,
            is_queued: false,
            wants_drafts: false,
            is_short_of_pages: false,
            masks: None,
            draft_lengths,
            timed: None,
            #[cfg(feature = "testing")]
            drafts: None,
            sampler: Sampler::default(),
            totals: Status::default(),
        }
    }

    pub(crate) fn enqueue(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
        self.is_short_of_pages = false;
    }

    pub(crate) fn take_waiting(&mut self) -> VecDeque<Sequence> {
        std::mem::take(&mut self.waiting)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Whether a reply has ended since the last flush.
    pub(crate) fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Continues the counters of an earlier scheduler.
    pub(crate) fn restore_totals(&mut self, status: &Status) {
        self.totals = status.clone();
    }

    /// Counts a step that the packer ran, unless it had no rows.
    pub(crate) fn count_prefill(&mut self, rows: usize) {
        self.totals.steps += u64::from(rows > 0);
        self.totals.prefilled_tokens += rows as u64;
    }

    pub(crate) fn status(&self) -> Status {
        let states = self.checkpoints.as_ref().map_or(0, Checkpoints::bytes);
        Status {
            asleep: false,
            queued: self.waiting.len(),
            running: self.running.len(),
            cache_tokens: self.capacity.pages * PAGE_TOKENS,
            cache_tokens_in_use: (self.capacity.pages - self.pages.available()) * PAGE_TOKENS,
            cache_tokens_idle: self.pages.idle() * PAGE_TOKENS,
            spilled_bytes: self.pages.spilled_bytes() + states,
            ..self.totals.clone()
        }
    }

    /// Schedules and starts a step, if a sequence can run. An error means that the device failed, and every running
    /// sequence with it.
    pub(crate) fn start(&mut self, runner: &mut ModelRunner) -> Result<()> {
        let outcome = self.try_start(runner);
        self.handle_error(runner, outcome)
    }

    /// Waits for the step in flight, if any, and gives each sequence its token. Errors are as for `start`.
    pub(crate) fn finish(&mut self, runner: &mut ModelRunner) -> Result<()> {
        let outcome = if self.is_started { self.try_finish(runner) } else { Ok(()) };
        self.handle_error(runner, outcome)
    }

    pub(crate) fn flush(&mut self) {
        // A reply does not end for its reader while it holds a slot.
        let sequences = self.running.iter_mut().map(|running| &mut running.sequence);
        sequences.filter(|sequence| !sequence.is_finished()).for_each(Sequence::flush);
        self.waiting.iter_mut().for_each(Sequence::flush);
        self.finished.drain(..).for_each(|mut sequence| sequence.flush());
    }

    /// Aborts every sequence and any step in flight. What earlier steps computed stays cached.
    pub(crate) fn abort_all(&mut self, runner: &mut ModelRunner) {
        runner.cancel();
        (self.is_started, self.is_queued) = (false, false);
        // If the device has failed, its cache is of no further use.
        let _ = self.catch_up(runner, |_| true);
        self.finished.extend(self.waiting.drain(..));
        for running in self.running.drain(..) {
            self.pages.release(running.table);
            self.finished.push(running.sequence);
        }
    }

    fn try_start(&mut self, runner: &mut ModelRunner) -> Result<()> {
        if self.is_queued {
            return self.adopt_queued(runner);
        }
        self.free_finished(runner)?;
        self.admit(runner)?;
        self.preempt(runner)?;
        self.exchange_with_disk(runner.executor())?;
        for Running { sequence, slot, table, .. } in &mut self.running {
            let positions = sequence.tokens.len().min(table.len() + self.capacity.rows);
            self.pages.grow(runner.executor(), *slot, table, positions)?;
        }
        self.reserve_for_drafts(runner.executor())?;
        let ready = self.ready(runner.executor())?;
        if ready.is_empty() {
            return Ok(());
        }
        let mut spare_outputs = self.capacity.draws() - ready.len();
        let demands: Vec<_> = ready.iter().map(|&index| self.running[index].demand(&mut spare_outputs)).collect();
        for (&index, rows) in ready.iter().zip(budget::split(self.budget, &demands)) {
            self.running[index].rows = rows;
        }
        // A profile is of plain decoding.
        let may_draft = runner.profiles.is_none() && ready.iter().all(|&index| self.running[index].is_replying());
        let times = if may_draft { self.draft(runner, &ready)? } else { None };
        self.timed = times.map(|times| (Instant::now(), times));
        self.rows.clear();
        self.outputs.clear();
        let mut masks = 0;
        for index in ready {
            let running = &self.running[index];
            let (positions, slot) = (running.table.len()..running.table.len() + running.rows, running.slot as u32);
            self.rows.extend(positions.map(|at| Row {
                token: running.sequence.tokens[at],
                position: at as u32,
                sequence: slot,
            }));
            self.outputs.extend((self.rows.len() - running.outputs()) as u32..self.rows.len() as u32);
            masks += usize::from(running.outputs() > 0 && running.sequence.has_grammar());
        }
        self.masks = (masks > 0).then_some(masks);
        let draws = (masks == 0).then(|| Vec::from_iter(self.running.iter_mut().flat_map(Running::draws)));
        let kind = if times.is_some_and(|times| times.drafted > 0) { StepKind::Tentative } else { StepKind::Plain };
        runner.start(Step { rows: &self.rows, outputs: &self.outputs, kind }, draws.as_deref())?;
        self.is_started = true;
        Ok(())
    }

    /// The running sequences whose pages and state no copy is using. If there are none, it waits for a copy to end, or
    /// a moment for the disk.
    fn ready(&self, executor: &mut dyn Executor) -> Result<Vec<usize>> {
        let pending = executor.pending_copies(usize::MAX)?;
        let (count, busy) = (pending.len(), HashSet::<CacheUnit>::from_iter(pending.iter().copied()));
        let has_pages = busy.iter().any(|unit| matches!(unit, CacheUnit::Page(_)));
        let is_ready = |&index: &usize| {
            let Running { slot, table, reader, .. } = &self.running[index];
            let is_paging = has_pages && self.pages.pages_of(table).any(|page| busy.contains(&CacheUnit::Page(page)));
            reader.is_none() && !is_paging && !busy.contains(&CacheUnit::State(*slot))
        };
        let ready = Vec::from_iter((0..self.running.len()).filter(is_ready));
        if ready.is_empty() && (!self.running.is_empty() || self.is_writing()) {
            match count {
                0 => thread::sleep(DISK_POLL),
                _ => _ = executor.pending_copies(count - 1)?,
            }
        }
        Ok(ready)
    }

    fn try_finish(&mut self, runner: &mut ModelRunner) -> Result<()> {
        self.is_started = false;
        match self.masks {
            None => {}
            Some(..=1) => runner.sample(&Vec::from_iter(self.running.iter_mut().flat_map(Running::draws)))?,
            _ => runner.sample(&Vec::from_par_iter(self.running.par_iter_mut().flat_map_iter(Running::draws)))?,
        }
        self.is_queued = self.queue_next(runner)?;
        runner.finish()?;
        self.totals.steps += 1;
        let mut times = self.timed.map(|(started, times)| StepTimes { time: started.elapsed(), ..times });
        let (mut first_output, mut kept) = (0, Vec::new());
        for running in self.running.iter_mut().filter(|running| running.rows > 0) {
            let (outputs, start, rows) = (running.outputs(), running.table.len(), running.rows);
            let (with_draft, sequence) = (running.sequence.tokens.len(), &mut running.sequence);
            let (draft, len, mut accepted) = (sequence.take_draft(), sequence.tokens.len(), 0);
            for (index, output) in (first_output..first_output + outputs).enumerate() {
                if index > 0 && with_draft > len {
                    if !draft.get(accepted).is_some_and(|&token| sequence.accepts(token)) {
                        break;
                    }
                    accepted += 1;
                }
                let choice = runner.choice(output);
                let logits = if sequence.wants_logits() { runner.logits(output)? } else { &[] };
                sequence.append(choice, logits, &mut self.sampler);
            }
            (first_output, running.rows) = (first_output + outputs, 0);
            // The keys and values of rejected rows lie beyond the table's length, where later rows overwrite them.
            let end = start + rows - (with_draft - len) + accepted;
            kept.push(end - start);
            let judged = std::mem::take(&mut running.from_drafter);
            let right =
                running.probe.take().map_or(accepted, |token| usize::from(sequence.tokens.get(len) == Some(&token)));
            self.draft_lengths.iter_mut().for_each(|lengths| lengths.judge(right, judged));
            self.pages.append(&mut running.table, &sequence.tokens[start..end]);
            self.totals.prefilled_tokens += (sequence.prompt_len.clamp(start, end) - start) as u64;
            self.totals.generated_tokens += (sequence.tokens.len() - len) as u64;
            self.totals.drafted_tokens += (with_draft - len) as u64;
            self.totals.accepted_tokens += accepted as u64;
            // A sequence that has failed took no token, but the queued step feeds it one all the same.
            if self.is_queued && sequence.tokens.len() == len {
                sequence.tokens.push(runner.token(first_output - 1));
            }
        }
        if let Some(times) = times.as_mut().filter(|times| times.drafted > 0) {
            let started = Instant::now();
            runner.executor().commit(&kept)?;
            times.time += started.elapsed();
        }
        if let Some(lengths) = &mut self.draft_lengths {
            match times {
                Some(times) => lengths.record(times),
                None => lengths.interrupt(),
            }
        }
        if self.is_queued {
            self.waiting.retain(|sequence| !sequence.is_finished());
            return Ok(());
        }
        self.catch_up(runner, |running| running.has_left_the_drafter_behind() || running.is_at_a_checkpoint())?;
        for running in self.running.iter_mut().filter(|running| running.is_at_a_checkpoint()) {
            let Running { sequence, slot, table, checkpoint_at, .. } = running;
            checkpoint_at.retain(|&at| at > table.len());
            let save = |saved: &mut Checkpoints| saved.save(runner.executor(), *slot, &sequence.tokens[..table.len()]);
            self.checkpoints.as_mut().map_or(Ok(()), save)?;
        }
        self.running.iter_mut().for_each(|running| running.sequence.end_prefill());
        self.free_finished(runner)
    }

    /// Fails the sequences that an error affects. A failed read from disk affects only those in the step.
    fn handle_error(&mut self, runner: &mut ModelRunner, outcome: Result<()>) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        let failure = || Error::failed(error.to_string());
        if matches!(error.cause(), Cause::Exec(dwell_exec::Error::Read(_))) {
            for mut running in self.running.extract_if(.., |running| running.rows > 0) {
                running.sequence.fail(failure());
                self.pages.release(running.table);
                self.finished.push(running.sequence);
            }
            return Ok(());
        }
        let waiting = self.take_waiting();
        self.abort_all(runner);
        self.waiting = waiting;
        self.finished.iter_mut().for_each(|sequence| sequence.fail(failure()));
        Err(error)
    }
}
