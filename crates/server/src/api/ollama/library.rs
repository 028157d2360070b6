//! The routes of Ollama's API that describe models. None of them loads one.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use dwell_engine::{Task, internal};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::encoder::merge;
use crate::error::{Error, Kind, Result};
use crate::exchange::Job;
use crate::state::Shared;
use crate::{Listing, body};

/// Apps compare this with Ollama's releases, to learn whether tools, thinking and schemas work.
const API_VERSION: &str = "0.13.5";
/// The API has no word for a model that stays for ever. Ollama too gives a date centuries ahead.
const FOR_EVER: Duration = Duration::from_secs(200 * 365 * 86_400);

pub(crate) async fn version() -> Response {
    body::json(&json!({"version": API_VERSION, "dwell_version": env!("CARGO_PKG_VERSION")}))
}

pub(crate) async fn tags(State(shared): State<Arc<Shared>>) -> Result<Response> {
    Ok(body::json(&json!({"models": Vec::from_iter(shared.listings().await?.iter().map(describe))})))
}

pub(crate) async fn ps(State(shared): State<Arc<Shared>>) -> Result<Response> {
    let listings = shared.listings().await?;
    let running = shared.models.loaded().into_iter().filter_map(|loaded| {
        let (service, time_left) = (&loaded.backend.service, loaded.time_left.unwrap_or(FOR_EVER).min(FOR_EVER));
        let status = Some(service.status()).filter(|status| !status.asleep)?;
        let (name, vram) = (&loaded.backend.name, status.gpu_memory.map_or(0, |memory| memory.total()));
        // A model stays loaded when its files are removed.
        let listing = listings.iter().find(|listing| listing.name == *name);
        let mut model = listing.map_or_else(|| json!({"name": name, "model": name}), describe);
        let state = json!({
            "size": vram + status.host_memory.total(), "size_vram": vram, "context_length": service.context(),
            "expires_at": format!("{:.6}", Timestamp::now() + time_left),
        });
        merge(&mut model, state);
        Some(model)
    });
    Ok(body::json(&json!({"models": Vec::from_iter(running)})))
}

pub(crate) fn show(job: Job<'_>) -> Result<String> {
    let (body, models) = (job.body(), &job.exchange.shared.models);
    // Ollama's own client sends both, and leaves one empty.
    let is_named = body.get("model").is_empty() && !body.get("name").is_empty();
    let listing = models.find(&body.get(if is_named { "name" } else { "model" }))?;
    let model = models.open(&listing)?;
    let template = internal::chat_template(&model)?;
    let capabilities = [
        ("completion", listing.task == Task::Generate),
        ("embedding", listing.task == Task::Embed),
        ("tools", template.is_some_and(|template| template.has_tools())),
        ("insert", listing.task == Task::Generate && internal::tokenizer(&model)?.can_infill()),
        ("thinking", template.is_some_and(|template| template.has_reasoning())),
    ];
    let (Listing { architecture, context, parameters, .. }, mut described) = (&listing, describe(&listing));
    // Apps size their prompts by the context that they find here, so it is the one that is served.
    let mut info = json!({
        "general.architecture": architecture, "general.basename": listing.name, "general.parameter_count": parameters,
        format!("{architecture}.context_length"): context,
        format!("{architecture}.vocab_size"): model.vocabulary(),
    });
    if let Some(length) = model.embedding_length() {
        info[format!("{architecture}.embedding_length")] = length.into();
    }
    let shown = json!({
        "parameters": format!("num_ctx {context}"),
        "template": template.map_or("{{ .Prompt }}", |template| template.source()),
        "details": described["details"].take(), "model_info": info,
        "capabilities": Vec::from_iter(capabilities.iter().filter(|(_, has)| *has).map(|(name, _)| *name)),
        "modified_at": described["modified_at"].take(),
    });
    Ok(shown.to_string())
}

pub(crate) async fn refuse_change() -> Error {
    Kind::NotImplemented.with_message(
        "this server does not download, create, copy, upload or delete models\n\
         help: run `dwell pull MODEL` or `dwell rm MODEL` on its machine",
    )
}

fn describe(listing: &Listing) -> Value {
    let Listing { name, bytes, digest, format, architecture, quantization, parameter_size, .. } = listing;
    let details = json!({
        "parent_model": "", "format": format, "family": architecture, "families": [architecture],
        "parameter_size": parameter_size, "quantization_level": quantization,
    });
    let modified = Timestamp::try_from(listing.modified).unwrap_or_default().to_string();
    json!({"name": name, "model": name, "modified_at": modified, "size": bytes, "digest": digest, "details": details})
}
