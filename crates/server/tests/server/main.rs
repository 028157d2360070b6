//! The server from end to end, over loopback sockets, with a model whose replies the tests choose.

mod access;
mod agents;
mod bad_input;
mod client;
mod constraints;
mod editors;
mod embeddings;
mod load;
mod models;
mod ollama;
mod openai;
mod page;
mod replies;
mod rig;
mod routes;
mod stored;
