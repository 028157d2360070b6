//! `/v1/rerank`, as Cohere, Jina, vLLM and llama.cpp have it.

use dwell_engine::{EncodeOptions, Limit, Task};
use serde_json::json;

use crate::encoding::{self, EncodeRequest, Encoded, blame};
use crate::error::Result;
use crate::exchange::Job;
use crate::field::Field;

pub(crate) fn parse(job: Job<'_>) -> Result<EncodeRequest> {
    let (backend, body) = (job.backend_for(Task::Rerank)?, job.body());
    let (query, list) = (body.get("query").required_string()?, body.get("documents"));
    let (items, top) = (list.required_items()?, body.get("top_n").count(0..=i32::MAX as usize)?);
    let truncates = body.get("truncate").boolean()? == Some(true);
    let limit = if truncates { Limit::Truncate } else { Limit::Refuse }(backend.service.context());
    let returned = match body.get("return_documents").boolean()? {
        Some(true) => items.iter().map(|item| text(item).map(String::from)).collect::<Result<_>>()?,
        _ => Vec::new(),
    };
    let inputs = encoding::inputs(&job, &list, &items, |item| {
        backend.service.model().rerank_input(query, text(item)?, limit).map_err(|error| blame(item, error))
    })?;
    // vLLM's clients send 0 for all.
    let top = top.filter(|&top| top > 0).unwrap_or(usize::MAX);
    let id = job.exchange.log().id.clone();
    let answer = move |Encoded { model, outputs, tokens }| {
        let mut ranked = Vec::from_iter(outputs.into_iter().flatten().enumerate());
        ranked.sort_by(|a: &(usize, f32), b| b.1.total_cmp(&a.1));
        let results = ranked.into_iter().take(top).map(|(index, score)| match returned.get(index) {
            Some(text) => json!({"index": index, "relevance_score": score, "document": {"text": text}}),
            None => json!({"index": index, "relevance_score": score}),
        });
        let (results, usage) = (Vec::from_iter(results), json!({"prompt_tokens": tokens, "total_tokens": tokens}));
        Ok(json!({"id": id, "object": "list", "model": model, "results": results, "usage": usage}).to_string())
    };
    Ok(EncodeRequest { backend, inputs, options: EncodeOptions::default(), answer: Box::new(answer) })
}

/// A document is a string, or an object with a `text`.
fn text<'a>(document: &Field<'a>) -> Result<&'a str> {
    if document.value.is_object() { document.get("text").required_string() } else { document.required_string() }
}
