//! llama.cpp's own routes, which editors use.

pub(crate) mod completion;
mod encoder;

use std::sync::Arc;

use axum::extract::{RawQuery, State};
use axum::response::Response;
use dwell_engine::{Sampling, internal};
use serde_json::{Value, json};

use super::chat;
use crate::body;
use crate::error::{Kind, Result};
use crate::exchange::Job;
use crate::field::Field;
use crate::state::Shared;

/// The most tokens that `/tokenize` gives, which is as many as a request can send back.
const MAX_TOKENS: usize = 1 << 20;

pub(crate) fn tokenize(job: Job<'_>) -> Result<String> {
    let (body, backend) = (job.body(), job.backend()?);
    let tokenizer = internal::tokenizer(backend.service.model())?;
    let text = body.get("content").string()?.unwrap_or_default();
    let tokens = match body.get("parse_special").boolean()? {
        Some(false) => tokenizer.encode_plain_within(text, MAX_TOKENS),
        _ => tokenizer.encode_without_bos(text, MAX_TOKENS),
    };
    let tokens = tokens.map_err(|error| match error {
        internal::TextError::TooLong { .. } => {
            Kind::TooLarge.with_message(format!("the text has more than {MAX_TOKENS} tokens"))
        }
        error => dwell_engine::Error::from(error).into(),
    })?;
    let tokens = tokenizer.add_bos(tokens, body.get("add_special").boolean()? == Some(true));
    if body.get("with_pieces").boolean()? != Some(true) {
        return Ok(json!({"tokens": tokens}).to_string());
    }
    let pieces = tokens.iter().map(|&id| {
        // A token that is part of a character is given as its bytes.
        let piece = String::from_utf8(tokenizer.bytes(id)).map_or_else(|error| error.as_bytes().into(), Value::from);
        json!({"id": id, "piece": piece}).to_string()
    });
    Ok(super::openai::with_lists(&json!({"tokens": []}), "tokens", [pieces]))
}

pub(crate) fn detokenize(job: Job<'_>) -> Result<String> {
    let backend = job.backend()?;
    let (model, tokens) = (backend.service.model(), job.body().get("tokens").items()?);
    let tokens: Vec<_> = tokens.iter().map(|id| id.token(model)).collect::<Result<_>>()?;
    Ok(json!({"content": crate::output::spell(model, &tokens)}).to_string())
}

pub(crate) fn apply_template(job: Job<'_>) -> Result<String> {
    let (body, backend) = (job.body(), job.backend()?);
    let mut chat = chat::input(&body)?;
    if let Some(adds) = body.get("add_generation_prompt").boolean()? {
        chat.variables.insert("add_generation_prompt".into(), adds.into());
    }
    let prompt = internal::render(backend.service.model(), &chat.as_chat(job.cancel))?;
    Ok(json!({"prompt": prompt}).to_string())
}

/// It loads no model, since any web page can make a browser send a `GET`.
pub(crate) async fn props(State(shared): State<Arc<Shared>>, RawQuery(query): RawQuery) -> Result<Response> {
    let query = query.unwrap_or_default();
    let name = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "model").map(|(_, name)| name);
    let (listing, models) = (shared.find(name.map(Into::into)).await?, Arc::clone(&shared.models));
    let describe = move |_: &_| {
        let (model, backend) = (models.open(&listing)?, models.peek(&listing.name));
        let template = internal::chat_template(&model)?;
        let params = backend.as_ref().map_or(json!({}), |backend| settings(&backend.sampling, backend.seed, None));
        let context = backend.as_ref().map_or(listing.context, |backend| backend.service.context());
        Ok(body::json(&json!({
            "default_generation_settings": {"n_ctx": context, "params": params},
            "total_slots": backend.as_ref().map_or(0, |backend| backend.parallel),
            "model_alias": listing.name, "model_path": listing.path.file_name().map(|name| name.to_string_lossy()),
            "chat_template": template.map_or("", |template| template.source()),
            "modalities": {"vision": false, "audio": false},
            "is_sleeping": backend.is_none_or(|backend| backend.service.status().asleep),
            "build_info": concat!("dwell ", env!("CARGO_PKG_VERSION")),
        })))
    };
    shared.workers.fast(describe).await
}

/// Generation settings, under llama.cpp's names.
fn settings(sampling: &Sampling, seed: Option<u64>, max_tokens: Option<usize>) -> Value {
    let (settings, window) = (sampling.settings(), internal::penalty_window(sampling));
    json!({
        "seed": seed.map_or(json!(-1), Value::from), "n_predict": max_tokens.map_or(json!(-1), Value::from),
        "temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p, "min_p": settings.min_p,
        "repeat_last_n": i64::try_from(window).unwrap_or(-1), "repeat_penalty": settings.repeat_penalty,
        "presence_penalty": settings.presence_penalty, "frequency_penalty": settings.frequency_penalty,
    })
}

/// The strings of a list.
fn strings(field: &Field) -> Result<Vec<String>> {
    field.items()?.iter().map(|item| item.required_string().map(str::to_owned)).collect()
}
