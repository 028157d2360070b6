//! The end of one dispatch.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{Error, Result, cpu, cuda, portable};

/// The point at which one dispatch, and all before it on its queue, has finished. Dropping it cancels nothing.
#[derive(Clone)]
pub struct Completion(pub(crate) Signal);

#[derive(Clone)]
pub(crate) enum Signal {
    Cpu(Arc<cpu::Fence>),
    Cuda(Arc<cuda::Stream>, Arc<cuda::Event>),
    Portable(Arc<portable::Progress>),
}

impl Completion {
    /// Whether the work has finished, without blocking. Failed work gives its error, each time.
    pub fn poll(&self) -> Result<bool> {
        match &self.0 {
            Signal::Cpu(fence) => fence.poll(),
            Signal::Cuda(stream, event) => stream.retiring(event.poll()),
            Signal::Portable(progress) => progress.poll(),
        }
    }

    /// Blocks until the work has finished. The caller sleeps for CPU work, and spins for GPU work.
    ///
    /// # Errors
    ///
    /// [`Error::KernelPanicked`] on the CPU, and [`Error::Cuda`] on a GPU, which this process cannot use again.
    /// Vulkan and Metal give [`Error::DeviceLost`].
    pub fn wait(&self) -> Result<()> {
        match &self.0 {
            Signal::Cpu(fence) => fence.wait(None).map(drop),
            Signal::Cuda(stream, event) => stream.retiring(event.synchronize()),
            Signal::Portable(progress) => progress.wait_until(None).map(drop),
        }
    }

    /// Blocks for at most `timeout`, and says whether the work has finished. If not, it goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now().checked_add(timeout);
        match &self.0 {
            Signal::Cpu(fence) => fence.wait(deadline),
            Signal::Cuda(stream, event) => stream.retiring(event.wait_until(deadline)),
            Signal::Portable(progress) => progress.wait_until(deadline),
        }
    }

    /// A CPU fence that is signalled when this is reached. For a GPU a thread of its own watches, so no worker is held
    /// up.
    pub(crate) fn fence(&self) -> Result<Arc<cpu::Fence>> {
        // Not the stream, whose last handle would wait for all its work as it is dropped.
        let wait_until: Box<dyn Fn(Option<Instant>) -> Result<bool> + Send> = match self.0.clone() {
            Signal::Cpu(fence) => return Ok(fence),
            Signal::Cuda(_, event) => Box::new(move |deadline| event.wait_until(deadline)),
            Signal::Portable(progress) => Box::new(move |deadline| progress.wait_until(deadline)),
        };
        let fence = Arc::new(cpu::Fence::default());
        if wait_until(Some(Instant::now()))? {
            fence.signal(Ok(()));
        } else {
            let fence = fence.clone();
            let watch = move || fence.signal(wait_until(None).map(drop));
            let spawned = std::thread::Builder::new().name("dwell-wait".into()).spawn(watch);
            spawned.map_err(|error| Error::System { action: "start a thread to wait", reason: error.to_string() })?;
        }
        Ok(fence)
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}
