//! One thread's feeding of the GPU, with two batches in flight where workspaces allow.
//!
//! Nothing here may call on rayon, which could start work that waits for this thread's own workspace.

use std::sync::PoisonError;
use std::time::Instant;

use super::batch::Batch;
use super::job::Job;
use super::submission::Submission;
use super::upload::Upload;
use super::{Gpu, upload_bytes};
use crate::error::Error;
use crate::simd::Isa;
use crate::timings::{Profiler, Stage};

/// The images of a batch that have no outcome yet. One that is dropped without an outcome is left to the CPU.
pub(super) struct Task<'a> {
    /// How many there were at first.
    room: usize,
    /// Those that are on the GPU, and those that wait for a later pass.
    sent: Vec<Job<'a>>,
    waiting: Vec<Job<'a>>,
}

impl<'a> Task<'a> {
    pub(super) fn new(jobs: Vec<Job<'a>>) -> Self {
        Self { room: jobs.len(), sent: Vec::new(), waiting: jobs }
    }

    /// A lack of memory leaves the images to the CPU. Any other failure of the GPU is theirs.
    fn fail(self, error: dwell_runtime::Error) {
        if !matches!(error, dwell_runtime::Error::OutOfMemory { .. }) {
            let error = Error::from_runtime(error);
            self.sent.iter().chain(&self.waiting).for_each(|job| job.fail(&error));
        }
    }
}

pub(super) struct Feeder<'a> {
    gpu: &'a Gpu,
    isa: Isa,
    profiler: Option<&'a Profiler>,
    in_flight: Option<(Submission<'a>, Task<'a>)>,
    /// Batches that need another pass.
    unfinished: Vec<Task<'a>>,
}

impl<'a> Feeder<'a> {
    pub(super) fn new(gpu: &'a Gpu, isa: Isa, profiler: Option<&'a Profiler>) -> Self {
        Self { gpu, isa, profiler, in_flight: None, unfinished: Vec::new() }
    }

    /// Takes batches until there are none.
    pub(super) fn run(mut self, mut queue: impl Iterator<Item = Task<'a>>) {
        let (gpu, mut bytes) = (self.gpu, Vec::new());
        loop {
            let Some(mut task) = self.unfinished.pop().or_else(|| queue.next()) else {
                if self.in_flight.is_none() {
                    return;
                }
                self.finish();
                continue;
            };
            let _alone = self.profiler.map(|_| gpu.measuring.lock().unwrap_or_else(PoisonError::into_inner));
            match self.submit(&mut task, &mut bytes) {
                Ok(Some(submission)) => {
                    self.finish();
                    self.in_flight = Some((submission, task));
                }
                Ok(None) => {}
                Err(error) => task.fail(error),
            }
            if self.profiler.is_some() {
                self.finish();
            }
        }
    }

    /// Starts the earliest pass that any of the images waits for. None leaves them all to the CPU.
    fn submit(&mut self, task: &mut Task<'a>, bytes: &mut Vec<u8>) -> dwell_runtime::Result<Option<Submission<'a>>> {
        let Some(first) = task.waiting.iter().min_by_key(|job| job.pass) else { return Ok(None) };
        let (started, pass, plan) = (Instant::now(), first.pass, first.plan());
        let mut upload = Upload::new(bytes, plan, task.room);
        // With an eighth for the tables, so that it is not copied as it grows.
        upload.bytes.reserve(task.waiting.iter().map(|job| upload_bytes(job.source.frame)).sum::<usize>() * 9 / 8);
        let due = task.waiting.extract_if(.., |job| job.pass == pass);
        task.sent.extend(due.filter(|job| upload.add(self.isa, job.source.frame, &job.layout().quantization)));
        if task.sent.is_empty() {
            return Ok(None);
        }
        upload.finish();

        let (batch, bytes, pool) = (Batch::new(pass, plan, &upload), &upload.bytes[..], &self.gpu.pool);
        // A guess at the segments' bytes, which only has to be large enough most of the time.
        let guess = plan.samples * batch.room / if plan.shape.reversible == 0 { 5 } else { 2 };
        let offsets = batch.offsets();
        let needed = offsets.input + bytes.len();
        if needed > self.gpu.limits.bytes {
            return Ok(None);
        }
        let acquire = |wait| pool.acquire(needed, [bytes.len(), offsets.status_bytes + guess], wait);
        let mut workspace = acquire(self.in_flight.is_none())?;
        if workspace.is_none() && self.in_flight.is_some() {
            self.finish();
            workspace = acquire(true)?;
        }
        let Some(workspace) = workspace else { return Ok(None) };
        workspace.upload.write(0, bytes)?;
        if let Some(profiler) = self.profiler {
            profiler.add(Stage::Upload, started.elapsed());
            profiler.count(|counts| counts.pack_upload_bytes += bytes.len() as u64);
        }
        Submission::submit(&self.gpu.kernels, plan, batch, workspace, self.profiler).map(Some)
    }

    /// Waits for the batch in flight, if there is one, and gives its images their outputs.
    fn finish(&mut self) {
        let Some((submission, mut task)) = self.in_flight.take() else { return };
        let outputs = match submission.finish(task.sent.len(), self.profiler) {
            Ok(outputs) => outputs,
            Err(error) => return task.fail(error),
        };
        for (mut job, output) in task.sent.drain(..).zip(outputs) {
            if output.is_some_and(|output| job.advance(output)) {
                task.waiting.push(job);
            }
        }
        if !task.waiting.is_empty() {
            self.unfinished.push(task);
        }
    }
}
