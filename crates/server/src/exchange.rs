//! One request as its handler sees it: its body, its model and its line in the log.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use dwell_engine::Task;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use crate::Backend;
use crate::access_log::LogEntry;
use crate::api::encoder::Client;
use crate::body::{self, JSON};
use crate::error::{Error, Kind, Result, Vendor};
use crate::field::Field;
use crate::state::Shared;

/// Every handler can extract it. It lives until the response has been written, or the client has gone.
pub(crate) struct Exchange {
    pub(crate) shared: Arc<Shared>,
    pub(crate) vendor: Vendor,
    pub(crate) client: Client,
    /// Kept here and not in the request, so that the rest of it can be read after an error.
    body: tokio::sync::Mutex<Body>,
    footprint: OnceLock<OwnedSemaphorePermit>,
    log: Mutex<LogEntry>,
}

/// What work on a request's body is given.
pub(crate) struct Job<'a> {
    pub(crate) exchange: &'a Exchange,
    /// Once it is set, the work should soon fail with [`Kind::Cancelled`].
    pub(crate) cancel: &'a AtomicBool,
    json: Value,
    backend: &'a OnceLock<Arc<Backend>>,
}

impl Exchange {
    pub(crate) fn new(shared: Arc<Shared>, vendor: Vendor, headers: &HeaderMap, body: Body, log: LogEntry) -> Self {
        Self {
            shared,
            vendor,
            client: Client::of(headers),
            body: body.into(),
            footprint: OnceLock::new(),
            log: log.into(),
        }
    }

    pub(crate) fn log(&self) -> MutexGuard<'_, LogEntry> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the body, and runs `work` on a worker. The request then counts as open. If `work` asks for a model that is
    /// not loaded or for memory that is not free, it is run again once that is. Meanwhile only the body's bytes are kept,
    /// since what is made of them can be hundreds of times as large.
    pub(crate) async fn prepare<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(Job<'_>) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let Shared { admission, workers, models, .. } = &*self.shared;
        let body = Arc::new(admission.read(&mut *self.body.lock().await).await?);
        self.log().permit = Some(admission.admit()?);
        let (bytes, backend) = (body.len(), Arc::new(OnceLock::new()));
        let (exchange, chosen) = (Arc::clone(self), Arc::clone(&backend));
        let attempt =
            move |cancel: &AtomicBool| work(Job { exchange: &exchange, cancel, json: body.parse()?, backend: &chosen });
        loop {
            match workers.by_size(bytes, attempt.clone()).await {
                Err(Error { kind: Kind::NotLoaded, message, .. }) => {
                    let (loaded, lease) = models.load(message).await?;
                    backend.get_or_init(|| loaded);
                    self.log().lease = Some(lease);
                }
                Err(Error { kind: Kind::NoMemory { bytes }, .. }) => {
                    let permit = admission.reserve(bytes).await;
                    self.footprint.get_or_init(|| permit);
                }
                outcome => return outcome,
            }
        }
    }

    /// The last step of the work of [`Self::prepare`], if its result holds about this much memory until it is sent.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<()> {
        if self.footprint.get().is_none() {
            let permit = self.shared.admission.try_reserve(bytes).ok_or(Kind::NoMemory { bytes }.with_message(""))?;
            self.footprint.get_or_init(|| permit);
        }
        Ok(())
    }

    /// Responds with the JSON that `work` makes of the body. That counts towards what open requests may hold.
    pub(crate) async fn answer(
        self: &Arc<Self>,
        work: impl FnOnce(Job<'_>) -> Result<String> + Clone + Send + 'static,
    ) -> Result<Response> {
        let reserved = move |job: Job<'_>| {
            let exchange = job.exchange;
            work(job).and_then(|json| exchange.reserve(json.len()).map(|()| json))
        };
        Ok(body::typed(JSON, self.prepare(reserved).await?))
    }

    /// Reads whatever the handler left of the body.
    pub(crate) async fn discard_body(&self) {
        self.shared.admission.discard(&mut *self.body.lock().await).await;
    }
}

impl Job<'_> {
    pub(crate) fn body(&self) -> Field<'_> {
        Field::root(&self.json)
    }

    /// As [`backend`](Self::backend), but a model for another task is refused before it is loaded.
    pub(crate) fn backend_for(&self, task: Task) -> Result<Arc<Backend>> {
        if self.backend.get().is_none() {
            self.exchange.shared.models.find(&self.body().get("model"))?.task.check(task)?;
        }
        self.backend()
    }

    /// The model that the body names.
    pub(crate) fn backend(&self) -> Result<Arc<Backend>> {
        if let Some(backend) = self.backend.get() {
            return Ok(Arc::clone(backend));
        }
        let models = &self.exchange.shared.models;
        let name = models.find(&self.body().get("model"))?.name;
        let (backend, lease) = models.lease(&name).ok_or_else(|| Kind::NotLoaded.with_message(name))?;
        self.exchange.log().lease = Some(lease);
        Ok(Arc::clone(self.backend.get_or_init(|| backend)))
    }
}
