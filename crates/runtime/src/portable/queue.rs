//! Queues, over the GPU's only one.
//!
//! Nothing that is submitted ever waits, since that would hold up every queue, and trip a watchdog. A queue keeps what
//! follows a wait on the host instead, and whichever thread ends the wait submits it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::{Context, Op, Plan};
use crate::Result;
use crate::cpu::{Fence, Listener};
use crate::sync::{lock, poll_until};

pub(crate) struct Queue {
    pub(crate) context: Arc<Context>,
    state: Mutex<State>,
    /// For the fence that it waits for, to keep it alive by.
    this: std::sync::Weak<Self>,
}

#[derive(Default)]
struct State {
    /// Each with the number of its next step.
    jobs: VecDeque<(Arc<Plan>, usize, Arc<Progress>)>,
    /// Whether some thread is bound to submit them.
    running: bool,
    /// The number of its latest submission.
    latest: u64,
}

/// How far one dispatch has come.
pub(crate) struct Progress {
    context: Arc<Context>,
    submitted: Arc<Fence>,
    /// From then on, the submission with which it ends.
    last: AtomicU64,
}

impl Queue {
    pub(crate) fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self { context: context.clone(), state: Mutex::default(), this: this.clone() })
    }

    pub(crate) fn submit(&self, plan: &Arc<Plan>) -> Result<Arc<Progress>> {
        self.context.check()?;
        let progress = Progress { context: self.context.clone(), submitted: Arc::default(), last: AtomicU64::new(0) };
        let (progress, mut state) = (Arc::new(progress), lock(&self.state));
        state.jobs.push_back((plan.clone(), 0, progress.clone()));
        let is_first = !std::mem::replace(&mut state.running, true);
        drop(state);
        if is_first {
            self.release();
        }
        Ok(progress)
    }

    /// Submits steps from `next` on. It stops at a wait that has not ended, and gives that.
    fn advance<'a>(&self, plan: &'a Plan, next: &mut usize) -> Result<Option<&'a Fence>> {
        while let Some(step) = plan.steps.get(*next) {
            match step {
                // A fence that has failed has ended too.
                Op::Wait(fence) if matches!(fence.poll(), Ok(false)) => return Ok(Some(fence)),
                Op::Wait(_) => {}
                Op::Run(dispatches) => {
                    let number = match &plan.timer {
                        Some(timer) => timer.submit(*next, dispatches),
                        None => self.context.submit(dispatches, None, |_| {}),
                    };
                    lock(&self.state).latest = number?;
                }
            }
            *next += 1;
        }
        Ok(None)
    }
}

impl Listener for Queue {
    /// Submits jobs until there are none, or one must wait.
    fn release(&self) {
        loop {
            let mut state = lock(&self.state);
            let Some((plan, mut next, progress)) = state.jobs.pop_front() else {
                state.running = false;
                return;
            };
            drop(state);
            let outcome = self.advance(&plan, &mut next);
            if let Ok(Some(fence)) = outcome {
                lock(&self.state).jobs.push_front((plan.clone(), next, progress));
                return fence.subscribe(self.this.upgrade().expect("the caller has it"));
            }
            progress.last.store(lock(&self.state).latest, Relaxed);
            progress.submitted.signal(outcome.map(drop));
        }
    }
}

impl Progress {
    pub(crate) fn poll(&self) -> Result<bool> {
        self.context.check()?;
        Ok(self.submitted.poll()? && self.context.has_reached(self.last.load(Relaxed))?)
    }

    pub(crate) fn wait_until(&self, deadline: Option<Instant>) -> Result<bool> {
        poll_until(deadline, self.context.spin(), || self.poll())
    }

    /// All that a queue of the same GPU must wait for: what is submitted later runs later.
    pub(crate) fn submitted_to(&self, context: &Context) -> Option<Arc<Fence>> {
        (self.context.id == context.id).then(|| self.submitted.clone())
    }
}
