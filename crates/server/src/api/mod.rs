//! The APIs. Each parses its requests, and has an [`Encoder`](encoder::Encoder) for its responses.

pub(crate) mod chat;
pub(crate) mod completions;
mod constraints;
pub(crate) mod embeddings;
pub(crate) mod encoder;
mod history;
pub(crate) mod llama;
pub(crate) mod messages;
pub(crate) mod models;
pub(crate) mod ollama;
mod openai;
pub(crate) mod rerank;
pub(crate) mod responses;
