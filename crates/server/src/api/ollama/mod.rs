//! Ollama's API.

pub(crate) mod embed;
mod encoder;
mod input;
pub(crate) mod library;

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::response::Response;
use dwell_engine::Task;
use jiff::SignedDuration;
use serde_json::Value;

use self::encoder::Shape;
use crate::body;
use crate::error::Result;
use crate::exchange::{Exchange, Job};
use crate::field::Field;
use crate::reply::{self, Prepared};

enum Step {
    Generate(Box<Prepared>),
    Done(Value),
}

pub(crate) async fn chat(Extension(exchange): Extension<Arc<Exchange>>) -> Result<Response> {
    respond(exchange, Shape::Chat).await
}

pub(crate) async fn generate(Extension(exchange): Extension<Arc<Exchange>>) -> Result<Response> {
    respond(exchange, Shape::Generate).await
}

async fn respond(exchange: Arc<Exchange>, shape: Shape) -> Result<Response> {
    exchange.shared.models.check_ready()?;
    match exchange.prepare(move |job| prepare(job, shape)).await? {
        Step::Generate(prepared) => reply::respond(*prepared, exchange).await,
        Step::Done(value) => Ok(body::json(&value)),
    }
}

/// A request with nothing to reply to only loads its model, or with a `keep_alive` of 0 unloads it.
fn prepare(job: Job<'_>, shape: Shape) -> Result<Step> {
    let (body, models) = (job.body(), &job.exchange.shared.models);
    let (is_empty, parse): (_, reply::Parser) = match shape {
        Shape::Chat => (body.get("messages").is_empty(), input::chat),
        Shape::Generate => (body.get("prompt").is_empty() && body.get("suffix").is_empty(), input::generate),
    };
    let keep_alive = keep_alive(&body.get("keep_alive"))?;
    let unloads = is_empty && keep_alive == Some(Some(Duration::ZERO));
    let name = match (unloads, is_empty) {
        (true, _) => models.find(&body.get("model"))?.name,
        (false, true) => job.backend()?.name.clone(),
        (false, false) => job.backend_for(Task::Generate)?.name.clone(),
    };
    keep_alive.into_iter().for_each(|keep_alive| models.set_keep_alive(&name, keep_alive));
    Ok(match is_empty {
        true => Step::Done(shape.without_reply(&name, if unloads { "unload" } else { "load" })),
        false => Step::Generate(Box::new(reply::prepare(job, parse)?)),
    })
}

/// Seconds, or a duration such as `1h30m`. A negative one means for ever, which is `Some(None)`.
fn keep_alive(field: &Field) -> Result<Option<Option<Duration>>> {
    let seconds = match field.value {
        Value::Null => return Ok(None),
        Value::String(text) if text.is_empty() => return Ok(None),
        Value::String(text) => {
            text.parse().ok().or_else(|| text.parse().ok().map(|time| SignedDuration::as_secs_f64(&time)))
        }
        value => value.as_f64(),
    };
    let seconds = seconds.filter(|seconds| !seconds.is_nan());
    let seconds = seconds.ok_or_else(|| field.must_be("a number of seconds, or a duration such as \"5m\""))?;
    Ok(Some(Duration::try_from_secs_f64(seconds).ok()))
}
