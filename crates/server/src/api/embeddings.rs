//! OpenAI's `/v1/embeddings`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use dwell_engine::{EncodeOptions, Limit, Model, Task};
use serde::Serialize;
use serde_json::{Value, json};

use crate::encoding::{self, EncodeRequest, Encoded, blame};
use crate::error::Result;
use crate::exchange::Job;
use crate::field::Field;

/// A `Value` would widen each float, and print twice the digits.
#[derive(Serialize)]
struct Answer {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Embedding,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Embedding {
    Floats(Vec<f32>),
    Base64(String),
}

pub(crate) fn parse(job: Job<'_>) -> Result<EncodeRequest> {
    let (backend, body) = (job.backend_for(Task::Embed)?, job.body());
    let (model, context) = (backend.service.model(), backend.service.context());
    let format = body.get("encoding_format");
    let is_base64 = match format.string()? {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(format.must_be("\"float\" or \"base64\"")),
    };
    let (options, list) = (options(&body, model)?, body.get("input"));
    let items = match list.value {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => list.required_items()?,
        _ => vec![body.get("input")],
    };
    let truncates = body.get("truncate").boolean()? == Some(true);
    let inputs = encoding::inputs(&job, &list, &items, |item| {
        let input = match item.value {
            Value::String(text) if truncates => model.embedding_input(text, Limit::Truncate(context)),
            Value::String(text) => model.embedding_input(text, Limit::Refuse(context)),
            Value::Array(_) => {
                let ids = item.required_items()?.into_iter().take(if truncates { context } else { usize::MAX });
                model.token_input(ids.map(|id| id.token(model)).collect::<Result<_>>()?, context)
            }
            _ => return Err(item.must_be("a string or a list of token ids, or a list of those")),
        };
        input.map_err(|error| blame(item, error))
    })?;
    Ok(EncodeRequest { backend, inputs, options, answer: Box::new(move |encoded| answer(encoded, is_base64)) })
}

/// Those that a request's `dimensions` gives.
pub(super) fn options(body: &Field, model: &Model) -> Result<EncodeOptions> {
    let dimensions = body.get("dimensions").count(1..=model.embedding_length().unwrap_or(1))?;
    Ok(dimensions.into_iter().fold(EncodeOptions::default(), EncodeOptions::dimensions))
}

fn answer(Encoded { model, outputs, tokens }: Encoded, is_base64: bool) -> serde_json::Result<String> {
    let item = |(index, vector): (usize, Vec<f32>)| {
        let embedding = match is_base64 {
            true => Embedding::Base64(STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes)))),
            false => Embedding::Floats(vector),
        };
        Item { object: "embedding", index, embedding }
    };
    let (data, usage) =
        (outputs.into_iter().enumerate().map(item).collect(), json!({"prompt_tokens": tokens, "total_tokens": tokens}));
    serde_json::to_string(&Answer { object: "list", data, model, usage })
}
