//! The handler of every route that generates: from a request's JSON to its reply, streamed or whole.

use std::future::poll_fn;
use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use dwell_engine::{Prompt, Task};

use crate::api::encoder::Encoder;
use crate::body::{JSON, StreamBody, typed};
use crate::error::{Kind, Result};
use crate::exchange::{Exchange, Job};
use crate::field::Field;
use crate::generation::Generation;
use crate::output::Usage;
use crate::request::GenerateRequest;
use crate::{Backend, footprint};

/// A response with more is encoded on a worker, since it can run to many megabytes.
const MAX_INLINE_LOGPROBS: usize = 4096;

/// Parses a request's body into what to generate, and how to encode it.
pub(crate) type Parser = fn(&Field, &Backend, &Exchange) -> Result<(GenerateRequest, Box<dyn Encoder>)>;

pub(crate) struct Prepared {
    backend: Arc<Backend>,
    request: GenerateRequest,
    /// The encoder may report this error in its own way.
    prompts: Result<Vec<Prompt>>,
    encoder: Box<dyn Encoder>,
}

/// Parses and tokenises. It submits nothing, so a client that hangs up meanwhile never reaches the engine.
pub(crate) fn prepare(job: Job<'_>, parse: Parser) -> Result<Prepared> {
    let (backend, cancel, exchange) = (job.backend_for(Task::Generate)?, job.cancel, job.exchange);
    let (mut request, encoder) = parse(&job.body(), &backend, exchange)?;
    drop(job);
    let footprint = footprint::of(&request) + encoder.footprint();
    let prompts = request.prompts(&backend.service, cancel);
    match &prompts {
        Ok(prompts) => {
            let kept = prompts.iter().filter(|_| request.keeps_prompts).map(|prompt| size_of_val(prompt.tokens()));
            let regexes = prompts.first().map_or(0, dwell_engine::internal::regex_bytes);
            exchange.reserve(footprint + regexes + kept.sum::<usize>())?;
        }
        Err(error) if error.kind == Kind::Cancelled => return Err(error.clone()),
        Err(_) => {}
    }
    Ok(Prepared { backend, request, prompts, encoder })
}

pub(crate) async fn respond(prepared: Prepared, exchange: Arc<Exchange>) -> Result<Response> {
    let Prepared { backend, request, prompts, mut encoder } = prepared;
    let (is_stream, stream_type, id) = (request.stream, encoder.stream_type(), exchange.log().id.clone());
    exchange.log().omitted_media = prompts.iter().flatten().map(Prompt::omitted_media).sum();
    exchange.log().dropped_messages = request.truncation.as_ref().map_or(0, |it| it.dropped_messages);
    let started = prompts.and_then(|prompts| Generation::start(request, &prompts, &backend, id.clone()));
    drop(backend);
    match started {
        Ok(generation) if is_stream => {
            exchange.log().usage = Some(Usage::default());
            let body = Body::new(StreamBody::new(generation, encoder, exchange));
            // Without the second, nginx holds events back until its buffer is full.
            let headers = [("cache-control", "no-cache"), ("x-accel-buffering", "no")];
            Ok((headers, typed(stream_type, body)).into_response())
        }
        Ok(mut generation) => {
            poll_fn(|cx| generation.poll(cx, &mut exchange.log(), &mut |_, _| {})).await?;
            let is_large = generation.output.logprobs() > MAX_INLINE_LOGPROBS || generation.output.prompts.len() > 1;
            let encode = move || Ok(typed(JSON, encoder.response(&generation.output)));
            if is_large { exchange.shared.workers.slow(move |_| encode()).await } else { encode() }
        }
        Err(error) => match encoder.stream_error(&error, &id).filter(|_| is_stream) {
            Some(events) => {
                exchange.log().error = Some(error.kind);
                Ok(typed(stream_type, events.into_bytes()))
            }
            None => Err(error),
        },
    }
}
