//! Tokenizers, chat templates and replies: on tiny checkpoints written here, and against other implementations.

mod chats;
mod constraints;
mod deepseek;
mod encoders;
mod fixtures;
mod grammars;
mod models;
mod ollama;
mod oracles;
mod replies;
mod schemas;
mod templates;
mod tokenizers;
