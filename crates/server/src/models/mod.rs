//! The models that a server offers: finding one by its name, loading it on demand, and unloading it.
//!
//! One load or unload runs at a time, in the order in which they were asked for. Requests for a model that is loaded do
//! not wait for any of that.

mod catalog;
mod pool;

use std::pin::pin;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use dwell_engine::{ErrorKind, Model, Status, internal};
use dwell_model::find_name;
use futures_util::future::{Either, select};
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

pub use self::catalog::{Backend, Catalog, Listing};

use self::pool::{Loaded, Pool};
use crate::error::{Error, Kind, Result};
use crate::field::Field;

/// How often a model that is leaving is checked for whether its replies are done.
const POLL: Duration = Duration::from_millis(5);
/// How long a name is taken to mean the same files, so that a burst of requests does not list the catalog for each.
const MAX_LISTING_AGE: Duration = Duration::from_secs(2);

pub(crate) struct Models {
    catalog: OnceLock<Box<dyn Catalog>>,
    /// What the catalog last listed, and when.
    listings: Mutex<Option<(Arc<[Listing]>, Instant)>>,
    pool: Mutex<Pool>,
    /// Held for a load or an unload.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// A model has been loaded, or its time to leave has changed.
    changed: Notify,
    keep_alive: Option<Duration>,
    log: SyncSender<String>,
}

/// A request's use of a model. The model's idle time starts when the last of these is dropped.
pub(crate) struct Lease {
    models: Arc<Models>,
    id: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.models.pool().end_request(self.id);
        self.models.changed.notify_waiters();
    }
}

impl Models {
    pub(crate) fn new(keep_alive: Option<Duration>, log: SyncSender<String>) -> Self {
        let (catalog, listings, pool, turn, changed) = Default::default();
        Self { catalog, listings, pool, turn, changed, keep_alive, log }
    }

    /// Only the first call counts.
    pub(crate) fn offer(&self, catalog: Box<dyn Catalog>, loaded: Option<Backend>) {
        self.catalog.get_or_init(|| {
            loaded.into_iter().for_each(|backend| self.pool().add(backend, self.keep_alive));
            catalog
        });
        self.changed.notify_waiters();
    }

    pub(crate) fn check_ready(&self) -> Result<()> {
        self.catalog().map(drop)
    }

    /// The most recently used is first. Looking is no use of a model.
    pub(crate) fn loaded(&self) -> Vec<Loaded> {
        self.pool().loaded()
    }

    /// The sum over all engines, once the server is ready.
    pub(crate) fn status(&self) -> Option<Status> {
        self.catalog.get().map(|_| self.pool().status())
    }

    /// Asks the catalog, which may block.
    pub(crate) fn list(&self) -> Result<Arc<[Listing]>> {
        let listings = Arc::from(self.catalog()?.list());
        self.pool().mark_outdated(&listings);
        *lock(&self.listings) = Some((Arc::clone(&listings), Instant::now()));
        Ok(listings)
    }

    /// The model that a request's field names. With one model, any name means that one. It may block.
    pub(crate) fn find(&self, field: &Field) -> Result<Listing> {
        let name = field.string()?.unwrap_or_default();
        let recent = lock(&self.listings).clone().filter(|(_, listed)| listed.elapsed() < MAX_LISTING_AGE);
        if let Some(listing) = recent.iter().flat_map(|(known, _)| known.iter()).find(|listing| listing.name == name) {
            return Ok(listing.clone());
        }
        match &*self.list()? {
            [only] => Ok(only.clone()),
            _ if name.is_empty() => Err(field.must_be("the name of one of the models that /v1/models lists")),
            listings => {
                let names = Vec::from_iter(listings.iter().map(|listing| &*listing.name));
                let found = find_name(name, &names).map_err(|error| Kind::UnknownModel.with_message(error.to_string()));
                Ok(listings[found?].clone())
            }
        }
    }

    /// A model, if it is loaded. Looking is no use of it.
    pub(crate) fn peek(&self, name: &str) -> Option<Arc<Backend>> {
        self.pool().get(name)
    }

    /// Opens a model, with its tokenizer and its chat template, but does not load it. It may block.
    pub(crate) fn open(&self, listing: &Listing) -> Result<Model> {
        if let Some(backend) = self.peek(&listing.name) {
            return Ok(backend.service.model().clone());
        }
        let opened = self.catalog()?.open(listing).and_then(|model| {
            internal::tokenizer(&model)?;
            internal::chat_template(&model)?;
            Ok(model)
        });
        opened.map_err(|error| self.cannot_load(&listing.name, &error))
    }

    /// A model, if it is loaded. It is not unloaded before the backend is dropped and its replies are done.
    pub(crate) fn lease(self: &Arc<Self>, name: &str) -> Option<(Arc<Backend>, Lease)> {
        let (id, backend) = self.pool().begin_request(name)?;
        Some((backend, Lease { models: Arc::clone(self), id }))
    }

    /// As [`Self::lease`], but loads it if need be. A load that has begun goes on if this future is dropped.
    pub(crate) async fn load(self: &Arc<Self>, name: String) -> Result<(Arc<Backend>, Lease)> {
        let mut turn = pin!(Arc::clone(&self.turn).lock_owned());
        let turn = loop {
            // Another request may load it meanwhile, and a third unload it again before this one's turn.
            let changed = pin!(self.changed.notified());
            if let Some(leased) = self.lease(&name) {
                return Ok(leased);
            }
            if let Either::Left((turn, _)) = select(turn.as_mut(), changed).await {
                break turn;
            }
        };
        let models = Arc::clone(self);
        spawn_blocking(move || {
            let _turn = turn;
            models.lease(&name).map_or_else(|| models.make_room_and_load(&name), Ok)
        })
        .await?
    }

    /// Sets how long a loaded model stays after its last request. `None` is for ever.
    pub(crate) fn set_keep_alive(&self, name: &str, keep_alive: Option<Duration>) {
        self.pool().set_keep_alive(name, keep_alive);
        self.changed.notify_waiters();
    }

    /// Unloads each model whose keep-alive runs out. It never returns.
    pub(crate) async fn unload_expired(self: Arc<Self>) {
        loop {
            let (changed, wait) = (self.changed.notified(), self.pool().next_expiry().unwrap_or(Duration::MAX));
            if timeout(wait, changed).await.is_err() {
                let (_turn, models) = (self.turn.lock().await, Arc::clone(&self));
                let expired = self.pool().evict_expired();
                let _ = spawn_blocking(move || expired.into_iter().for_each(|id| models.unload(id))).await;
            }
        }
    }

    /// Waits until every reply has left its engine. One whose client has hung up does so at the end of a step.
    pub(crate) fn wait_for_replies(&self) {
        while self.status().is_some_and(|status| status.queued + status.running > 0) {
            thread::sleep(POLL);
        }
    }

    fn make_room_and_load(self: &Arc<Self>, name: &str) -> Result<(Arc<Backend>, Lease)> {
        let (catalog, listings, started) = (self.catalog()?, self.list()?, Instant::now());
        let gone = || Kind::UnknownModel.with_message(format!("the model {name} has been removed"));
        let listing = listings.iter().find(|listing| listing.name == name).ok_or_else(gone)?;
        // First, so that no model is unloaded for one whose files are damaged.
        let model = self.open(listing)?;
        let outdated = self.pool().evict_named(name);
        outdated.into_iter().for_each(|id| self.unload(id));
        let backend = loop {
            let loaded = Vec::from_iter(self.loaded().into_iter().map(|loaded| loaded.backend));
            match catalog.load(listing, &model, &loaded) {
                Ok(Some(backend)) => break backend,
                // Whether it fits beside others is only an estimate, and other programs take memory too.
                Err(error) if error.kind() != ErrorKind::Memory || loaded.is_empty() => {
                    return Err(self.cannot_load(name, &error));
                }
                _ => drop(loaded),
            }
            let oldest = self.pool().evict_oldest();
            self.unload(oldest.expect("a catalog loads a model that is alone"));
        };
        self.note(format_args!("loaded {name} in {:.3}s", started.elapsed().as_secs_f64()));
        let mut pool = self.pool();
        pool.add(backend, self.keep_alive);
        let (id, backend) = pool.begin_request(name).expect("a backend has its listing's name");
        self.changed.notify_waiters();
        Ok((backend, Lease { models: Arc::clone(self), id }))
    }

    /// Waits for a leaving model's replies. Its memory is free when this returns.
    fn unload(&self, id: u64) {
        let backend = loop {
            let removed = self.pool().remove(id);
            match removed {
                Some(backend) => break backend,
                None => thread::sleep(POLL),
            }
        };
        let name = backend.name.clone();
        drop(backend);
        dwell_sys::memory::trim_heap();
        self.note(format_args!("unloaded {name}"));
    }

    /// An error about a model's files has their paths, which are no client's business.
    fn cannot_load(&self, name: &str, error: &dwell_engine::Error) -> Error {
        self.note(format_args!("cannot load {name}: {error}"));
        Kind::Internal.with_message(match error.kind() {
            ErrorKind::Model => format!("cannot load {name} from its files\nhelp: the server's log says why"),
            _ => format!("cannot load {name}: {error}"),
        })
    }

    fn catalog(&self) -> Result<&dyn Catalog> {
        self.catalog.get().map(Box::as_ref).ok_or_else(|| Kind::Loading.with_message("the model is still loading"))
    }

    fn note(&self, message: std::fmt::Arguments<'_>) {
        let _ = self.log.try_send(format!("{:.0} {message}", Timestamp::now()));
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        lock(&self.pool)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
