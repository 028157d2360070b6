//! The handler of every route that embeds or reranks: from a request's JSON to its results.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::response::Response;
use dwell_engine::{EncodeOptions, ErrorKind, Input, Part};

use crate::Backend;
use crate::body::{JSON, typed};
use crate::error::{Error, Kind, Result};
use crate::exchange::{Exchange, Job};
use crate::field::Field;
use crate::output::{StopReason, Usage};

/// The most tokens of a request, and the most numbers of its answer.
const MAX_NUMBERS: usize = 1 << 24;
/// What a number takes as a float, and then as JSON.
const BYTES_PER_NUMBER: usize = 20;
/// An answer with more numbers is written in the slow lane.
const MAX_FAST_NUMBERS: usize = 1 << 18;

/// Parses and tokenises a request. It submits nothing.
pub(crate) type Parser = fn(Job<'_>) -> Result<EncodeRequest>;

pub(crate) struct EncodeRequest {
    pub(crate) backend: Arc<Backend>,
    pub(crate) inputs: Vec<Input>,
    pub(crate) options: EncodeOptions,
    /// Writes the answer's JSON.
    pub(crate) answer: Box<dyn FnOnce(Encoded) -> serde_json::Result<String> + Send>,
}

pub(crate) struct Encoded {
    pub(crate) model: String,
    /// For each input, its embedding, or its score alone.
    pub(crate) outputs: Vec<Vec<f32>>,
    pub(crate) tokens: usize,
}

/// Makes an input of each of a list's `items`, and then reserves the request's memory.
pub(crate) fn inputs<'a>(
    job: &Job<'_>,
    list: &Field<'a>,
    items: &[Field<'a>],
    make: impl Fn(&Field<'a>) -> Result<Input>,
) -> Result<Vec<Input>> {
    let too_many =
        |what| list.error(Kind::Invalid, &format!("has too many {what}\nhelp: send them in several requests"));
    let numbers = items.len() * job.backend()?.service.model().embedding_length().unwrap_or(1);
    if numbers > MAX_NUMBERS {
        return Err(too_many("texts"));
    }
    let (mut inputs, mut tokens) = (Vec::new(), 0);
    for item in items {
        if job.cancel.load(Ordering::Relaxed) {
            return Err(Kind::Cancelled.with_message(""));
        }
        tokens += inputs.push_mut(make(item)?).tokens().len();
        if tokens > MAX_NUMBERS {
            return Err(too_many("tokens"));
        }
    }
    job.exchange.reserve(size_of::<u32>() * tokens + BYTES_PER_NUMBER * numbers).map(|()| inputs)
}

/// Names the field whose text could not be made into an input.
pub(crate) fn blame(field: &Field, error: dwell_engine::Error) -> Error {
    match error.kind() {
        ErrorKind::PromptTooLong { tokens, context, .. } => field
            .error(Kind::PromptTooLong { tokens, context }, &format!("exceeds the maximum context length: {error}")),
        ErrorKind::InvalidPrompt => field.error(Kind::Invalid, &format!("cannot be read: {error}")),
        _ => error.into(),
    }
}

pub(crate) async fn respond(exchange: Arc<Exchange>, parse: Parser) -> Result<Response> {
    exchange.shared.models.check_ready()?;
    let EncodeRequest { backend, inputs, options, answer } = exchange.prepare(parse).await?;
    let tokens = inputs.iter().map(|input| input.tokens().len()).sum();
    let mut reply = backend.service.encode(inputs, &options)?;
    let mut encoded = Encoded { model: backend.name.clone(), outputs: Vec::new(), tokens };
    drop(backend);
    exchange.log().usage = Some(Usage { prompt: tokens, ..Usage::default() });
    while let Some(part) = reply.next_part().await {
        match part.map_err(|error| Kind::Internal.with_message(error.to_string()))? {
            Part::Embedding(vector) => encoded.outputs.push(vector),
            Part::Score(score) => encoded.outputs.push(vec![score]),
            other => exchange.log().observe(&other),
        }
    }
    exchange.log().stop_reason = Some(StopReason::Stop);
    let is_large = encoded.outputs.iter().map(Vec::len).sum::<usize>() > MAX_FAST_NUMBERS;
    let write = move || Ok(typed(JSON, answer(encoded).expect("an answer is JSON")));
    let workers = &exchange.shared.workers;
    if is_large { workers.slow(move |_| write()).await } else { workers.fast(move |_| write()).await }
}
