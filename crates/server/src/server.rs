//! Accepting connections, and graceful shutdown.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioTimer;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tower::ServiceExt;

use crate::admission::Admission;
use crate::api::responses::Store;
use crate::metrics::Metrics;
use crate::models::Models;
use crate::socket::Socket;
use crate::state::Shared;
use crate::workers::{WORKERS, Workers};
use crate::{Backend, Catalog, Config, Drain, routes};

/// Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: u32 = 4096;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// What a connection buffers in each direction.
const BUFFER_BYTES: usize = MAX_HEAD_BYTES;
/// Lines beyond this are dropped and counted, so that a log that nobody reads stalls no request.
const LOG_BACKLOG: usize = 4096;

/// A running server.
pub struct Server {
    shared: Arc<Shared>,
    threads: [JoinHandle<()>; 2],
}

impl Server {
    /// Answers on `listener`, from threads of its own. `log` gets one line for each request, as that ends.
    pub fn start(
        listener: std::net::TcpListener,
        config: Config,
        log: Box<dyn FnMut(String) + Send>,
    ) -> io::Result<Self> {
        // Templates and schemas are walked by recursion, so their threads get a main thread's stack. The last thread is
        // for loading models.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("dwell-prepare")
            .thread_stack_size(8 << 20)
            .max_blocking_threads(WORKERS + 1)
            .build()?;
        listener.set_nonblocking(true)?;
        let listener = {
            let _context = runtime.enter();
            TcpListener::from_std(listener)?
        };
        let (sender, lines) = mpsc::sync_channel(LOG_BACKLOG);
        let drain = Drain::default();
        let admission = Admission::new(&config, drain.clone());
        let shared = Arc::new(Shared {
            models: Arc::new(Models::new(config.keep_alive, sender.clone())),
            responses: Arc::new(Store::new(config.stored_response_bytes)),
            config,
            admission,
            workers: Workers::new(),
            drain,
            metrics: Metrics::default(),
            log: sender,
        });
        runtime.spawn(Arc::clone(&shared.models).unload_expired());
        let accepting = accept(listener, Arc::clone(&shared));
        let threads = [
            thread::Builder::new().name("dwell-log".into()).spawn(move || lines.into_iter().for_each(log))?,
            thread::Builder::new().name("dwell-http".into()).spawn(move || runtime.block_on(accepting))?,
        ];
        Ok(Self { shared, threads })
    }

    /// Makes the server ready. `loaded` is one of the catalog's models. Only the first call counts.
    pub fn serve(&self, catalog: Box<dyn Catalog>, loaded: Option<Backend>) {
        self.shared.models.offer(catalog, loaded);
    }

    /// The handle that shuts it down.
    pub fn drain(&self) -> Drain {
        self.shared.drain.clone()
    }

    /// Returns once the server has drained, its engines have stopped, and its log is written.
    pub fn wait(self) {
        let join = |thread: JoinHandle<()>| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let Self { shared, threads: [log, http] } = self;
        join(http);
        // Only an idle engine is waited for while it writes its cache.
        shared.models.wait_for_replies();
        // The log's thread ends when the last sender is gone.
        drop(shared);
        join(log);
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let router = routes::router(&shared);
    while !shared.drain.has_begun() {
        let next = async { (Arc::clone(&permits).acquire_owned().await, listener.accept().await) };
        match shared.drain.unless_begun(pin!(next)).await {
            Some((permit, Ok((stream, _)))) => {
                let (shared, router) = (Arc::clone(&shared), router.clone());
                tokio::spawn(async move {
                    serve_connection(stream, shared, router).await;
                    drop(permit);
                });
            }
            // Most likely the process is out of file descriptors, until some connection closes.
            Some((_, Err(_))) => tokio::time::sleep(Duration::from_millis(50)).await,
            None => {}
        }
    }
    drop(listener);
    drop(permits.acquire_many(MAX_CONNECTIONS).await);
}

/// Serves one connection. When its client hangs up, hyper drops the request's future or body, which cancels the reply.
async fn serve_connection(stream: TcpStream, shared: Arc<Shared>, router: Router) {
    let (client_timeout, has_request) = (shared.config.client_timeout, AtomicBool::new(false));
    let service = service_fn(|request| {
        has_request.store(true, Ordering::Relaxed);
        router.clone().oneshot(routes::normalise(request))
    });
    let mut options = http1::Builder::new();
    options
        .timer(TokioTimer::new())
        .header_read_timeout(client_timeout)
        .max_buf_size(BUFFER_BYTES)
        .max_header_size(MAX_HEAD_BYTES);
    let socket = Socket::new(stream, client_timeout, shared.drain.clone());
    let mut connection = pin!(options.serve_connection(socket, service));
    // An error here is a disconnect or invalid HTTP. A request that it interrupts logs that itself.
    let is_draining = shared.drain.unless_begun(connection.as_mut()).await.is_none();
    // hyper closes a connection that is between requests, but would wait for the rest of the first one's head.
    if is_draining && has_request.load(Ordering::Relaxed) {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
