//! Commands that are built once and replayed.

use std::fmt;
use std::sync::Arc;

use crate::completion::Signal;
use crate::{Completion, Result, cpu, cuda, portable};

/// An immutable command or batch, bound to the queue that prepared it, on any back end. Clones are cheap.
#[derive(Clone)]
pub struct PreparedGpu(pub(crate) Work);

#[derive(Clone)]
pub(crate) enum Work {
    Cpu(Arc<cpu::Queue>, Arc<cpu::Plan>),
    Cuda(Arc<cuda::Stream>, Arc<cuda::Plan>),
    Portable(Arc<portable::Queue>, Arc<portable::Plan>),
}

impl PreparedGpu {
    /// Queues the command behind the queue's earlier ones and returns. Its buffers stay alive until it has run.
    ///
    /// The first dispatch of a CUDA batch builds its graph. Later ones allocate nothing, except on Vulkan and Metal,
    /// where each records its commands anew.
    ///
    /// # Safety
    ///
    /// Until it completes, nothing outside this queue may write memory that the command uses, or read memory that it
    /// writes. That covers other queues, and [`Buffer::read`](crate::Buffer::read) and
    /// [`Buffer::write`](crate::Buffer::write) on any thread. The buffers' present contents must meet each kernel's
    /// contract.
    pub unsafe fn dispatch(&self) -> Result<Completion> {
        Ok(Completion(match &self.0 {
            Work::Cpu(queue, plan) => Signal::Cpu(queue.submit(plan)?),
            Work::Cuda(stream, plan) => Signal::Cuda(stream.clone(), stream.submit(plan)?),
            Work::Portable(queue, plan) => Signal::Portable(queue.submit(plan)?),
        }))
    }
}

impl fmt::Debug for PreparedGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreparedGpu").finish_non_exhaustive()
    }
}
