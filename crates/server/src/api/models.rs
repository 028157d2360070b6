//! `/v1/models`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::response::Response;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::error::{Result, Vendor};
use crate::exchange::Exchange;
use crate::{Listing, body};

pub(crate) async fn list(Extension(exchange): Extension<Arc<Exchange>>) -> Result<Response> {
    let listings = exchange.shared.listings().await?;
    let data = Vec::from_iter(listings.iter().map(|listing| model(listing, exchange.vendor)));
    let [first, last] = [listings.first(), listings.last()].map(|end| end.map(|listing| &listing.name));
    Ok(body::json(&match exchange.vendor {
        Vendor::Anthropic => json!({"data": data, "has_more": false, "first_id": first, "last_id": last}),
        _ => json!({"object": "list", "data": data}),
    }))
}

pub(crate) async fn describe(
    Extension(exchange): Extension<Arc<Exchange>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Response> {
    let listing = exchange.shared.find(name.ok().map(|Path(name)| name)).await?;
    Ok(body::json(&model(&listing, exchange.vendor)))
}

fn model(listing: &Listing, vendor: Vendor) -> Value {
    let (Listing { name, context, .. }, created) = (listing, Timestamp::try_from(listing.modified).unwrap_or_default());
    match vendor {
        Vendor::Anthropic => json!({
            "id": name, "type": "model", "display_name": name, "created_at": format!("{created:.0}"),
            "lifecycle": "active", "max_input_tokens": context, "max_tokens": context,
        }),
        // OpenAI has no field for the context. These are OpenRouter's and vLLM's, which clients look for.
        _ => json!({
            "id": name, "object": "model", "created": created.as_second(), "owned_by": "dwell",
            "context_length": context, "max_model_len": context, "task": listing.task.name(),
        }),
    }
}
