//! Points in a stream that the host or another stream can wait for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::Context;
use super::driver::call;
use super::sys::{self, Handle};
use crate::sync::poll_until;
use crate::{Error, Result};

/// `wait_until` spins for this long, and then sleeps between polls.
const SPIN: Duration = Duration::from_millis(1);

pub(crate) struct Event {
    context: Arc<Context>,
    pub(super) handle: Handle,
    /// Saves asking the driver again.
    reached: AtomicBool,
}

impl Event {
    /// An event that only orders, which is cheaper to record than one that keeps the time.
    pub(super) fn untimed(context: &Arc<Context>) -> Result<Self> {
        Self::new(context, sys::EVENT_DISABLE_TIMING)
    }

    pub(crate) fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::new(context, sys::EVENT_DEFAULT)
    }

    fn new(context: &Arc<Context>, flags: u32) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: the call writes one handle.
        unsafe { call!(context.bind()?, cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { context: context.clone(), handle, reached: AtomicBool::new(false) })
    }

    /// Readies the event to be recorded again.
    pub(super) fn reset(&mut self) {
        *self.reached.get_mut() = false;
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        if !self.reached.load(Acquire) {
            // SAFETY: the event is alive.
            match unsafe { call!(self.context.bind()?, cuEventQuery(self.handle)) } {
                Err(Error::Cuda { code: sys::ERROR_NOT_READY, .. }) => return Ok(false),
                other => other?,
            }
            self.reached.store(true, Release);
        }
        Ok(true)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(self.context.bind()?, cuEventSynchronize(self.handle)) }?;
        self.reached.store(true, Release);
        Ok(())
    }

    /// Polls until the event is reached or the deadline passes, and gives up the core if that takes long.
    pub(crate) fn wait_until(&self, deadline: Option<Instant>) -> Result<bool> {
        poll_until(deadline, SPIN, || self.poll())
    }

    /// The device time between two timed events that have both been reached.
    pub(crate) fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the call writes one float.
        unsafe { call!(self.context.bind()?, cuEventElapsedTime(&mut milliseconds, earlier.handle, self.handle)) }?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps what pending work needs of it.
        let _ = self.context.bind().and_then(|driver| unsafe { call!(driver, cuEventDestroy_v2(self.handle)) });
    }
}
