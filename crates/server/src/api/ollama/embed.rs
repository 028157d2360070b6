//! Ollama's `/api/embed`, and the older `/api/embeddings`.

use std::sync::Arc;

use dwell_engine::{EncodeOptions, Limit, Task};
use serde::Serialize;

use super::keep_alive;
use crate::Backend;
use crate::api::embeddings::options;
use crate::encoding::{self, EncodeRequest, Encoded, blame};
use crate::error::{Error, Kind, Result};
use crate::exchange::Job;
use crate::field::Field;

#[derive(Serialize)]
struct Answer {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u128,
    load_duration: u128,
    prompt_eval_count: usize,
}

#[derive(Serialize)]
struct OlderAnswer {
    embedding: Vec<f32>,
}

/// It always normalises, and truncates unless it is told not to. With no input, it only loads the model.
pub(crate) fn parse(job: Job<'_>) -> Result<EncodeRequest> {
    let (backend, body, arrived) = (backend(&job)?, job.body(), job.exchange.log().arrived);
    let (list, load_duration) = (body.get("input"), arrived.elapsed().as_nanos());
    let options = options(&body, backend.service.model())?.normalize(true);
    let limit = if body.get("truncate").boolean()? == Some(false) { Limit::Refuse } else { Limit::Truncate };
    let items = if list.value.is_array() { list.items()? } else { one_or_none(body.get("input")) };
    let inputs = inputs(&job, &list, &items, limit(backend.service.context()))?;
    let answer = move |Encoded { model, outputs, tokens }| {
        let total_duration = arrived.elapsed().as_nanos();
        serde_json::to_string(&Answer {
            model,
            embeddings: outputs,
            total_duration,
            load_duration,
            prompt_eval_count: tokens,
        })
    };
    Ok(EncodeRequest { backend, inputs, options, answer: Box::new(answer) })
}

/// It takes one text, and neither normalises nor truncates.
pub(crate) fn parse_older(job: Job<'_>) -> Result<EncodeRequest> {
    let (backend, body) = (backend(&job)?, job.body());
    let limit = Limit::Refuse(backend.service.context());
    let inputs = inputs(&job, &body.get("prompt"), &one_or_none(body.get("prompt")), limit)?;
    let answer = |encoded: Encoded| serde_json::to_string(&OlderAnswer { embedding: encoded.outputs.concat() });
    Ok(EncodeRequest { backend, inputs, options: EncodeOptions::default().normalize(false), answer: Box::new(answer) })
}

fn backend(job: &Job<'_>) -> Result<Arc<Backend>> {
    let keep_alive = keep_alive(&job.body().get("keep_alive"))?;
    // Ollama's status for a model that has no embeddings.
    let backend = job.backend_for(Task::Embed).map_err(|error| match error.kind {
        Kind::WrongTask => Error { kind: Kind::NotImplemented, ..error },
        _ => error,
    })?;
    keep_alive.into_iter().for_each(|time| job.exchange.shared.models.set_keep_alive(&backend.name, time));
    Ok(backend)
}

fn one_or_none(text: Field) -> Vec<Field> {
    if text.is_present() && *text.value != "" { vec![text] } else { Vec::new() }
}

fn inputs<'a>(job: &Job<'_>, list: &Field<'a>, items: &[Field<'a>], limit: Limit) -> Result<Vec<dwell_engine::Input>> {
    let backend = job.backend()?;
    encoding::inputs(job, list, items, |item| {
        backend.service.model().embedding_input(item.required_string()?, limit).map_err(|error| blame(item, error))
    })
}
