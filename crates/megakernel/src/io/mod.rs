//! The IO queue: requests from a device that the host serves.

mod client;
mod files;
mod server;

use std::fmt;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use dwell_runtime::internal::without_access;
use dwell_runtime::{Argument, Buffer, Device, Engine};

use crate::layout::{self, io};
use crate::words::{Words, nanoseconds};
use crate::{PipelineError, Result};
pub use client::IoTicket;
use files::Files;
pub use files::IoArguments;
use server::{Server, Service};

/// The files, buffers and services of an [`IoQueue`]. Each kind is numbered from 0, in the order given.
#[must_use]
pub struct IoBuilder {
    files: Vec<File>,
    buffers: Vec<Buffer>,
    services: Vec<Service>,
    deadline: Duration,
    io_uring: bool,
}

impl IoBuilder {
    /// A regular file or block device that kernels may read or write, as far as it was opened for that. With
    /// `O_DIRECT`, a request that is not aligned as the file needs gets `EINVAL`.
    pub fn file(mut self, file: File) -> Self {
        self.files.push(file);
        self
    }

    /// A buffer in host memory that files are read into and written from.
    pub fn buffer(mut self, buffer: &Buffer) -> Self {
        self.buffers.push(buffer.clone());
        self
    }

    /// A closure that the device may call. It runs on the queue's thread, and its value is the reply.
    ///
    /// A kernel waits for it, so it must not allocate on that kernel's device, or wait for it in any other way.
    pub fn service(mut self, service: impl FnMut(&IoArguments) -> i32 + Send + 'static) -> Self {
        self.services.push(Box::new(service));
        self
    }

    /// How long a requester waits for an entry, and for a reply. The default is 1 s.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Whether to try io_uring, as it does by default; threads stand in where the system has none. If not, files
    /// get plain reads and writes, one at a time.
    pub fn io_uring(self, io_uring: bool) -> Self {
        Self { io_uring, ..self }
    }

    /// Makes a queue for the kernels of `device`.
    ///
    /// # Errors
    ///
    /// [`PipelineError::Invalid`] for a file of another kind or a Vulkan or Metal device, and [`PipelineError::Runtime`]
    /// for a buffer that is not in host memory.
    ///
    /// # Safety
    ///
    /// From a file request until the host has replied, even past the requester's deadline, nothing else may write its
    /// range of the buffer, nor read it if the request is a read. Dropping the queue's last handle waits for every
    /// request that the host has begun.
    pub unsafe fn start(self, device: &Device) -> Result<IoQueue> {
        crate::builder::check_device(device)?;
        let (entries, claims) = (Words::new(device, io::WORDS)?, device.allocate(io::ENTRIES * 8)?);
        let deadline = self.deadline;
        let has_targets = !(self.files.is_empty() && self.services.is_empty());
        let start =
            || Server::start(Files::new(self.files, self.buffers, self.io_uring)?, self.services, entries.clone());
        let server = has_targets.then(start).transpose()?;
        // `Io` in `io.cu`.
        let (first, second) = (entries.buffer.device_address(device)?, claims.device_address(device)?);
        let handle = [first, second, nanoseconds(deadline), has_targets.into()].map(u64::to_ne_bytes);
        let retained = [&entries.buffer, &claims].map(without_access);
        Ok(IoQueue(Arc::new(Inner { server, entries, claims, retained, deadline, engine: device.engine(), handle })))
    }
}

/// A queue through which kernels read and write files and call the host. Clones are the same queue.
///
/// A megakernel takes it through [`Builder::io`](crate::Builder::io). An ordinary CUDA kernel starts its source with
/// [`IoQueue::cuda_source`], takes a `mk::Io` made of [`IoQueue::arguments`], and runs under [`IoQueue::serve`]. Code
/// on the CPU calls [`IoQueue::read`] and its like.
///
/// A reply is a count of bytes, which falls short only at the end of a file; a service's own value; or a negated
/// `errno`, such as those of [`layout::io_error`](crate::layout::io_error).
#[derive(Clone)]
pub struct IoQueue(Arc<Inner>);

struct Inner {
    server: Option<Server>,
    entries: Words,
    claims: Buffer,
    /// Those two as users see them, who must not copy in or out while the queue's thread uses the words.
    retained: [Buffer; 2],
    deadline: Duration,
    engine: Engine,
    handle: [[u8; 8]; 4],
}

impl IoQueue {
    /// A queue with nothing behind it.
    pub fn builder() -> IoBuilder {
        let deadline = Duration::from_secs(1);
        IoBuilder { files: Vec::new(), buffers: Vec::new(), services: Vec::new(), deadline, io_uring: true }
    }

    /// The CUDA text that defines `mk::Io`. A megakernel's source has it already.
    pub fn cuda_source() -> String {
        [&layout::cuda(), include_str!("../cuda/words.cu"), include_str!("../cuda/io.cu")].concat()
    }

    /// One kernel parameter of type `mk::Io`, and what keeps its memory alive.
    pub fn arguments(&self) -> [Argument<'_>; 3] {
        let Inner { handle, retained: [entries, claims], .. } = &*self.0;
        [Argument::Bytes(handle.as_flattened()), Argument::Retain(entries), Argument::Retain(claims)]
    }

    /// Has the queue's thread poll for requests until the result is dropped. At other times it sleeps.
    pub fn serve(&self) -> Serving {
        self.0.server.iter().for_each(Server::acquire);
        Serving(self.clone())
    }

    /// Whether files go through io_uring, which a system can forbid.
    pub fn uses_io_uring(&self) -> bool {
        self.0.server.as_ref().is_some_and(|server| server.uses_io_uring)
    }

    pub(crate) fn words(&self) -> &Words {
        &self.0.entries
    }

    pub(crate) fn for_device(&self, device: &Device) -> Result<Self> {
        match self.0.claims.device_address(device) {
            Ok(_) => Ok(self.clone()),
            Err(_) => Err(PipelineError::Invalid(format!("the IO queue was not made for {device:?}"))),
        }
    }
}

/// While this lives, an [`IoQueue`] is served.
#[derive(Debug)]
#[must_use]
pub struct Serving(IoQueue);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.0.server.iter().for_each(Server::release);
    }
}

impl fmt::Debug for IoQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IoQueue({})", self.0.engine)
    }
}

impl fmt::Debug for IoBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IoBuilder").field("files", &self.files).field("buffers", &self.buffers).finish_non_exhaustive()
    }
}
