//! An engine on a thread of its own, which answers many requests at once.

mod shared;
mod worker;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use self::shared::{Shared, State};
use self::worker::Worker;
use crate::encoding::Job;
use crate::error::Cause;
use crate::prefix_cache::disk::CacheDir;
use crate::sequence::Sequence;
use crate::{
    EncodeOptions, EngineBuilder, Error, Event, ExpertStatus, Input, Model, Prompt, Reply, Request, Result, Status,
};

/// Options for starting a [`Service`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServiceBuilder {
    engine: EngineBuilder,
    queue: usize,
    sleep_after: Option<Duration>,
}

impl ServiceBuilder {
    /// The most requests that may wait, beyond the engine's [sequences](EngineBuilder::sequences). The default is 256.
    pub fn queue(mut self, requests: usize) -> Self {
        self.queue = requests;
        self
    }

    /// Unloads the engine, and so frees the device and the prefix cache's memory, after this long without a request. The next
    /// request loads it again.
    pub fn sleep_after(mut self, idle: Duration) -> Self {
        self.sleep_after = Some(idle);
        self
    }

    /// Also keeps idle prefixes in files under `path`, up to `bytes` for all models together, so that they outlive the
    /// engine. Dropping an idle service waits until they are written. A failure of the disk is only a warning.
    pub fn cache_dir(mut self, path: impl Into<PathBuf>, bytes: u64) -> Self {
        self.engine.cache_dir = Some(CacheDir { path: path.into(), bytes });
        self
    }

    /// Loads the engine, and starts its thread. `report` gets the events of this load and of every reload.
    pub fn start(self, mut report: impl FnMut(Event<'_>) + Send + 'static) -> Result<Service> {
        let engine = self.engine.clone().load(&mut report)?;
        let (model, context, device) = (engine.model.clone(), engine.context(), engine.device().to_owned());
        // Whatever is wrong with the model's files fails the start, and not every request.
        model.tokenizer()?;
        model.sampling()?.check()?;
        let max_requests = engine.capacity().sequences.saturating_add(self.queue);
        let shared = Arc::new(Shared::default());
        shared.lock().status = engine.status();
        shared.lock().expert_map = engine.expert_map();
        let worker = Worker {
            shared: Arc::clone(&shared),
            builder: self.engine.for_reload(&engine),
            engine: Some(engine),
            sleep_after: self.sleep_after,
            report: Box::new(report),
        };
        let thread = thread::Builder::new().name("dwell-engine".into()).spawn(|| worker.run());
        let thread = thread.map_err(|error| Error::failed(format!("cannot start the engine's thread: {error}")))?;
        Ok(Service(Arc::new(Handle { shared, thread: Some(thread), model, context, device, max_requests })))
    }
}

/// Answers requests together, by continuous batching over a shared prefix cache. Clones share the engine, which stops
/// once they and all replies are gone.
#[derive(Clone)]
pub struct Service(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    model: Model,
    context: usize,
    device: String,
    max_requests: usize,
}

impl Service {
    /// Options for a service over the engine that `engine` describes.
    pub fn builder(engine: EngineBuilder) -> ServiceBuilder {
        ServiceBuilder { engine, queue: 256, sleep_after: None }
    }

    /// Queues a request, or rejects it at once. It never blocks.
    pub fn submit(&self, prompt: &Prompt, request: &Request) -> Result<Reply> {
        Ok(self.submit_group([(prompt, request)])?.remove(0))
    }

    /// Queues all of these requests or none, such as the `n` choices for one prompt. They use every free slot, but give
    /// way to other callers, so that a large group does not hold up a small request.
    pub fn submit_group<'a>(
        &self,
        requests: impl IntoIterator<Item = (&'a Prompt, &'a Request)>,
    ) -> Result<Vec<Reply>> {
        let Handle { shared, model, context, .. } = &*self.0;
        let sequences = requests.into_iter().map(|(prompt, request)| Sequence::new(model, *context, prompt, request));
        let (sequences, replies): (Vec<_>, Vec<_>) = sequences.collect::<Result<_>>()?;
        let mut state = self.admit(sequences.len())?;
        state.groups += 1;
        for mut sequence in sequences.into_iter().filter(|sequence| !sequence.is_finished()) {
            sequence.group = state.groups;
            state.inbox.push(sequence);
            state.status.queued += 1;
        }
        shared.changed.notify_one();
        Ok(replies)
    }

    /// Queues inputs to embed or to score as one request, or rejects them at once. The reply has an
    /// [`Embedding`](crate::Part::Embedding) or a [`Score`](crate::Part::Score) for each, in their order. Requests share
    /// steps, and take turns, so that a large one does not hold up a small one.
    pub fn encode(&self, inputs: Vec<Input>, options: &EncodeOptions) -> Result<Reply> {
        let (job, reply) = Job::new(&self.0.model, self.0.context, inputs, options)?;
        let mut state = self.admit(1)?;
        state.jobs.push(job);
        state.status.queued += 1;
        self.0.shared.changed.notify_one();
        Ok(reply)
    }

    /// The state, if it can take so many more requests.
    fn admit(&self, requests: usize) -> Result<MutexGuard<'_, State>> {
        let state = self.0.shared.lock();
        if let Some(failure) = &state.status.failure {
            return Err(Error::failed(failure.clone()));
        }
        if state.status.queued + state.status.running + requests > self.0.max_requests {
            return Err(Cause::QueueFull.into());
        }
        Ok(state)
    }

    /// The loaded model, which builds prompts.
    pub fn model(&self) -> &Model {
        &self.0.model
    }

    /// The most tokens of a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.0.context
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        &self.0.device
    }

    /// The current status. It counts every part that a reply has yielded.
    pub fn status(&self) -> Status {
        self.0.shared.lock().status.clone()
    }

    /// The experts of each layer that has any, while a model with an [expert cache](Status::experts) is loaded.
    ///
    /// It never waits for a step. The engine copies the map when it falls idle, and once after each call of this, so
    /// while it is busy the map is at most as old as the previous call.
    pub fn expert_map(&self) -> Option<Arc<[Vec<ExpertStatus>]>> {
        let mut state = self.0.shared.lock();
        state.is_map_read = true;
        state.status.experts.and(state.expert_map.clone())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.closed = true;
        let is_idle = state.status.queued + state.status.running == 0;
        drop(state);
        self.shared.changed.notify_one();
        // So that the device is free when this returns. With replies under way, the thread ends after the last.
        if let Some(thread) = self.thread.take().filter(|_| is_idle) {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service").field("model", self.model()).field("device", &self.device()).finish_non_exhaustive()
    }
}
