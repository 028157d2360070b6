//! A schedule as submissions, each short enough for a display's watchdog.
//!
//! The phases need no more than their order: wgpu puts a barrier between any two dispatches that share an allocation
//! which one of them can write.

use std::sync::Arc;

use super::{Context, Dispatch, Timer};
use crate::Result;
use crate::cpu::Fence;
use crate::schedule::Schedule;

/// A submission ends before a dispatch would take it past either. The threads are those that copy 256 MiB.
const MAX_THREADS: u64 = 1 << 24;
const MAX_DISPATCHES: usize = 1024;

pub(crate) enum Op {
    Run(Vec<Arc<Dispatch>>),
    /// What follows is not submitted until the fence is signalled.
    Wait(Arc<Fence>),
}

pub(crate) struct Plan {
    pub(crate) schedule: Schedule<Op>,
    /// Each run is one submission.
    pub(super) steps: Vec<Op>,
    pub(super) timer: Option<Arc<Timer>>,
}

impl Plan {
    pub(crate) fn new(schedule: Schedule<Op>) -> Self {
        Self { steps: steps(&schedule), schedule, timer: None }
    }

    /// Runs the parts in submissions of their own, and times those.
    pub(crate) fn timed(context: &Arc<Context>, parts: &[(&Schedule<Op>, bool)]) -> Result<(Self, Arc<Timer>)> {
        let parts: Vec<_> = parts.iter().map(|(part, _)| steps(part)).collect();
        let timer = Arc::new(Timer::new(context, parts.iter().map(Vec::len).collect())?);
        let steps = parts.into_iter().flatten().collect();
        // A profiled batch cannot be nested, so it needs no schedule.
        Ok((Self { schedule: Schedule::batch(&[]), steps, timer: Some(timer.clone()) }, timer))
    }
}

fn steps(schedule: &Schedule<Op>) -> Vec<Op> {
    let (mut steps, mut threads) = (Vec::new(), 0u64);
    for op in schedule.phases().flatten() {
        match &**op {
            Op::Wait(fence) => steps.push(Op::Wait(fence.clone())),
            Op::Run(dispatches) => {
                for dispatch in dispatches {
                    threads = threads.saturating_add(dispatch.threads);
                    match steps.last_mut() {
                        Some(Op::Run(open)) if threads <= MAX_THREADS && open.len() < MAX_DISPATCHES => {
                            open.push(dispatch.clone());
                        }
                        _ => {
                            steps.push(Op::Run(vec![dispatch.clone()]));
                            threads = dispatch.threads;
                        }
                    }
                }
            }
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prepared::Work;
    use crate::{Device, Engine, PreparedGpu};

    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn submissions_are_bounded_in_bytes_and_in_dispatches() {
        let device = Device::open(Engine::PORTABLE, 0).unwrap();
        let (queue, buffer) = (device.queue().unwrap(), device.allocate(600 << 20).unwrap());
        let sizes = |command: PreparedGpu| {
            let Work::Portable(_, plan) = command.0 else { unreachable!() };
            plan.steps.iter().map(|step| if let Op::Run(all) = step { all.len() } else { 0 }).collect::<Vec<_>>()
        };
        assert_eq!(sizes(queue.prepare_fill(&buffer, 0, 600 << 20, 1).unwrap()), [16, 16, 6]);
        let small = vec![(queue.prepare_fill(&buffer, 0, 4, 1).unwrap(), true); 2500];
        // SAFETY: nothing is dispatched.
        assert_eq!(sizes(unsafe { queue.prepare_batch(&small) }.unwrap()), [1024, 1024, 452]);
    }
}
