//! The thread that owns a service's engine.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::shared::{Shared, State};
use crate::prefix_cache::DiskCache;
use crate::{Engine, EngineBuilder, Error, Event, Result, Status};

pub(super) struct Worker {
    pub(super) shared: Arc<Shared>,
    /// None while it sleeps or reloads.
    pub(super) engine: Option<Engine>,
    pub(super) builder: EngineBuilder,
    pub(super) sleep_after: Option<Duration>,
    pub(super) report: Box<dyn FnMut(Event<'_>) + Send>,
}

impl Worker {
    pub(super) fn run(mut self) {
        let Err(failure) = catch_panic(|| self.serve()) else { return };
        // Before any reader gets the error, so that none then finds the service healthy.
        let mut state = self.shared.lock();
        state.status = Status { failure: Some(failure.to_string()), ..unloaded(&state.status) };
        fail_inbox(&mut state, &failure.to_string());
    }

    /// An error means that the device cannot be used again.
    fn serve(&mut self) -> Result<()> {
        while self.wait_for_work() {
            match &mut self.engine {
                Some(engine) => catch_panic(|| work(engine, &self.shared, &mut self.report))
                    .or_else(|failure| self.recover(&failure))?,
                None => self.wake(),
            }
        }
        Ok(())
    }

    /// Returns false once no more can come.
    fn wait_for_work(&mut self) -> bool {
        let is_quiet = |state: &mut State| state.unseen() == 0 && !state.closed;
        if let Some(idle) = self.sleep_after.filter(|_| self.engine.is_some()) {
            let waited = self.shared.changed.wait_timeout_while(self.shared.lock(), idle, is_quiet);
            if waited.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
                self.engine = None;
                let mut state = self.shared.lock();
                state.status = Status { asleep: true, queued: state.unseen(), ..unloaded(&state.status) };
            }
        }
        let state =
            self.shared.changed.wait_while(self.shared.lock(), is_quiet).unwrap_or_else(PoisonError::into_inner);
        state.unseen() > 0
    }

    /// Another program may have taken the device meanwhile. That fails the requests now waiting, but not later ones.
    fn wake(&mut self) {
        match self.load() {
            Ok(engine) => self.engine = Some(engine),
            Err(error) => fail_inbox(&mut self.shared.lock(), &format!("cannot load the model again: {error}")),
        }
    }

    /// Replaces an engine that has failed. New requests wait in the inbox meanwhile.
    fn recover(&mut self, failure: &Error) -> Result<()> {
        let mut state = self.shared.lock();
        let reloads = state.status.reloads + 1;
        state.status = Status { queued: state.unseen(), reloads, ..unloaded(&state.status) };
        drop(state);
        // The old engine must be gone before the new one asks for its memory.
        self.engine.take().into_iter().for_each(|mut engine| engine.flush());

        let failure = failure.to_string();
        let cause = failure.lines().next().unwrap_or_default();
        (self.report)(Event::Warning(&format!("loading the model again after a failure: {cause}")));
        let engine = self.load().and_then(|mut engine| engine.runner.self_test().map(|()| engine));
        let lost = |error| Error::failed(format!("{cause}; the model could not be loaded again: {error}"));
        let engine = self.engine.insert(engine.map_err(lost)?);
        let mut state = self.shared.lock();
        state.status = Status { queued: state.unseen(), ..engine.status() };
        Ok(())
    }

    fn load(&mut self) -> Result<Engine> {
        let mut engine = self.builder.clone().load(&mut self.report)?;
        let mut state = self.shared.lock();
        engine.scheduler.restore_totals(&state.status);
        state.expert_map = engine.expert_map();
        Ok(engine)
    }
}

fn catch_panic(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let message = "the engine's thread panicked\nhelp: this is a bug in Dwell; please report it";
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::failed(message)))
}

/// Runs steps until no sequence is left, and the disk has what is idle. If the device fails, those that were not
/// running go back to the inbox. After a panic they do not, since one of them may have caused it.
fn work(engine: &mut Engine, shared: &Shared, report: &mut dyn FnMut(Event<'_>)) -> Result<()> {
    let mut step_until_idle = || {
        // Waking the readers takes long, so it waits until the next step is running, unless a reply has ended, or this
        // thread has to feed experts to that step.
        let feeds_experts = engine.runner.inspect().expert_counts().is_some();
        sync(engine, shared);
        while !engine.packer.is_idle() {
            engine.encode_step()?;
            sync(engine, shared);
        }
        while !engine.scheduler.is_idle() || engine.scheduler.is_writing() {
            let only_writes = engine.scheduler.is_idle();
            engine.scheduler.start(&mut engine.runner)?;
            if let Some(warning) = engine.scheduler.disk.as_mut().and_then(DiskCache::take_warning) {
                report(Event::Warning(&warning));
            }
            if only_writes {
                take_inbox(engine, &mut shared.lock());
                continue;
            }
            sync(engine, shared);
            engine.scheduler.finish(&mut engine.runner)?;
            take_inbox(engine, &mut shared.lock());
            if feeds_experts || engine.scheduler.has_finished() || engine.scheduler.is_idle() {
                sync(engine, shared);
            }
        }
        Ok(())
    };
    step_until_idle().inspect_err(|_| drop(shared.lock().inbox.splice(..0, engine.scheduler.take_waiting())))
}

/// Takes in new sequences, and publishes the status before the parts that it counts.
fn sync(engine: &mut Engine, shared: &Shared) {
    let mut state = shared.lock();
    take_inbox(engine, &mut state);
    state.status = engine.status();
    if std::mem::take(&mut state.is_map_read) || engine.scheduler.is_idle() {
        state.expert_map = engine.expert_map();
    }
    drop(state);
    engine.flush();
}

fn take_inbox(engine: &mut Engine, state: &mut State) {
    state.inbox.drain(..).for_each(|sequence| engine.scheduler.enqueue(sequence));
    state.jobs.drain(..).for_each(|job| engine.packer.enqueue(job));
}

fn fail_inbox(state: &mut State, why: &str) {
    state.status.queued = 0;
    for mut sequence in state.inbox.drain(..) {
        sequence.fail(Error::failed(why.to_owned()));
        sequence.flush();
    }
    for mut job in state.jobs.drain(..) {
        job.fail(Error::failed(why.to_owned()));
        job.flush();
    }
}

/// A status with only its counters kept.
fn unloaded(status: &Status) -> Status {
    let Status { steps, prefilled_tokens, cached_tokens, generated_tokens, preemptions, reloads, .. } = *status;
    let Status { drafted_tokens, accepted_tokens, restored_tokens, .. } = *status;
    let rest = Status { drafted_tokens, accepted_tokens, restored_tokens, ..Status::default() };
    Status { steps, prefilled_tokens, cached_tokens, generated_tokens, preemptions, reloads, ..rest }
}
