//! The table of routes.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, Request, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any, get, post};
use axum::{Extension, Router};
use serde_json::json;

use crate::error::{Error, Kind, Result};
use crate::exchange::{Exchange, Job};
use crate::reply::{self, Parser};
use crate::state::Shared;
use crate::{api, body, encoding, middleware, page};

/// The first parts of the paths that belong under `/v1`.
const VERSIONED: [&str; 7] = ["models", "completions", "chat", "responses", "messages", "embeddings", "rerank"];

type Route = MethodRouter<Arc<Shared>>;

/// A request's path before [`normalise`].
#[derive(Clone)]
pub(crate) struct SentPath(pub(crate) Uri);

pub(crate) fn router(shared: &Arc<Shared>) -> Router {
    let open = Router::new().route("/health", get(health)).merge(page::files());
    let keyed = Router::new()
        .route("/metrics", get(metrics))
        .route("/v1/models", get(api::models::list))
        .route("/v1/models/{*model}", get(api::models::describe))
        .route("/v1/completions", generates(api::completions::parse))
        .route("/v1/chat/completions", generates(api::chat::parse))
        .route("/v1/responses", generates(api::responses::parse))
        .route("/v1/messages", generates(api::messages::parse))
        .route("/v1/messages/count_tokens", answers(api::messages::count_tokens))
        .route("/v1/embeddings", encodes(api::embeddings::parse))
        .route("/v1/rerank", encodes(api::rerank::parse))
        .merge(ollama_routes())
        .merge(llama_routes())
        .merge(page::routes());
    let require_key = from_fn_with_state(Arc::clone(shared), middleware::require_key);
    keyed
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(require_key)
        .merge(open.method_not_allowed_fallback(wrong_method))
        .layer(from_fn_with_state(Arc::clone(shared), middleware::exchange))
        .with_state(Arc::clone(shared))
}

fn ollama_routes() -> Router<Arc<Shared>> {
    use api::ollama::{self, library};
    let changes = ["/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/blobs/{digest}"];
    changes
        .into_iter()
        .fold(Router::new(), |router, path| router.route(path, any(library::refuse_change)))
        .route("/api/chat", post(ollama::chat))
        .route("/api/generate", post(ollama::generate))
        .route("/api/tags", get(library::tags))
        .route("/api/show", answers(library::show))
        .route("/api/ps", get(library::ps))
        .route("/api/version", get(library::version))
        .route("/api/embed", encodes(ollama::embed::parse))
        .route("/api/embeddings", encodes(ollama::embed::parse_older))
}

fn llama_routes() -> Router<Arc<Shared>> {
    use api::llama::{self, completion};
    Router::new()
        .route("/completion", generates(completion::parse))
        .route("/infill", generates(completion::parse_infill))
        .route("/tokenize", answers(llama::tokenize))
        .route("/detokenize", answers(llama::detokenize))
        .route("/apply-template", answers(llama::apply_template))
        .route("/props", get(llama::props))
}

/// Clients differ in whether `/v1` and a final slash belong to the base URL, so both may be missing or doubled.
pub(crate) fn normalise<B>(mut request: Request<B>) -> Request<B> {
    let sent = request.uri().clone();
    let parts = Vec::from_iter(sent.path().split('/').filter(|part| !part.is_empty()).skip_while(|&part| part == "v1"));
    // A bare `/v1` is a client's base URL, and not the page.
    let is_versioned = parts.first().map_or(sent.path().contains("v1"), |first| VERSIONED.contains(first));
    let version = if is_versioned { "/v1" } else { "" };
    let query = sent.query().map(|query| format!("?{query}")).unwrap_or_default();
    if let Ok(uri) = format!("{version}/{}{query}", parts.join("/")).parse() {
        *request.uri_mut() = uri;
    }
    request.extensions_mut().insert(SentPath(sent));
    request
}

/// A route whose model writes a reply.
fn generates(parse: Parser) -> Route {
    post(move |Extension(exchange): Extension<Arc<Exchange>>| async move {
        exchange.shared.models.check_ready()?;
        let prepared = exchange.prepare(move |job| reply::prepare(job, parse)).await?;
        reply::respond(prepared, exchange).await
    })
}

/// A route whose model embeds or reranks.
fn encodes(parse: encoding::Parser) -> Route {
    post(move |Extension(exchange): Extension<Arc<Exchange>>| encoding::respond(exchange, parse))
}

/// A route that makes its JSON on a worker.
fn answers(work: fn(Job<'_>) -> Result<String>) -> Route {
    post(move |Extension(exchange): Extension<Arc<Exchange>>| async move {
        exchange.shared.models.check_ready()?;
        exchange.answer(work).await
    })
}

async fn health(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    let (code, status) = match shared.models.status() {
        None => (StatusCode::SERVICE_UNAVAILABLE, "loading"),
        Some(engines) if engines.failure.is_none() => (StatusCode::OK, "ok"),
        Some(_) => (StatusCode::SERVICE_UNAVAILABLE, "failed"),
    };
    (code, body::json(&json!({"status": status})))
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Response {
    let page = shared.metrics.page(shared.models.status().as_ref(), shared.admission.held_bytes());
    body::typed("text/plain; version=0.0.4; charset=utf-8", page)
}

async fn unknown_route(Extension(SentPath(uri)): Extension<SentPath>) -> Error {
    Kind::NotFound.with_message(format!(
        "there is no route {}\nhelp: the main routes are /v1/models, /v1/completions, /v1/chat/completions, \
         /v1/responses, /v1/messages, /v1/embeddings, /v1/rerank, /api/chat and /completion",
        uri.path()
    ))
}

async fn wrong_method(method: Method) -> Error {
    Kind::Method.with_message(format!("this route does not take {method}\nhelp: the Allow header says what it takes"))
}
