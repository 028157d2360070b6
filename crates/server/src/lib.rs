//! OpenAI's, Anthropic's, Ollama's and llama.cpp's HTTP APIs over [`dwell_engine::Service`]s. This crate is internal to
//! Dwell.
//!
//! A [`Server`] listens at once, under a [`Config`], and answers 503 until it is given a [`Catalog`] of models.
//! It loads those on demand, each as a [`Backend`]. `routes` has the table of routes.
//!
//! Each API is a thin adapter in `api`. It parses a request's JSON into a `GenerateRequest`. The parts of the reply are
//! collected in an `Output`, which the API's `Encoder` writes. A stream reports each change to the output, and a
//! non-streamed response is the final output, so the two cannot differ. The routes that embed or rerank go through
//! `encoding` instead.
//!
//! One thread does all network IO. Parsing and tokenising run on a pool of threads, and the log has its own.
//!
//! ```no_run
//! use dwell_server::{Catalog, Config, Server};
//!
//! # let catalog: Box<dyn Catalog> = unreachable!();
//! let listener = std::net::TcpListener::bind("127.0.0.1:8080")?;
//! let server = Server::start(listener, Config::default(), Box::new(|line| eprintln!("{line}")))?;
//! server.serve(catalog, None);
//! server.wait();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod access_log;
mod admission;
mod api;
mod auth;
mod body;
mod config;
mod drain;
mod encoding;
mod error;
mod exchange;
mod field;
mod footprint;
mod generation;
mod json;
mod line_limits;
mod metrics;
mod middleware;
mod models;
mod output;
mod page;
mod reply;
mod request;
mod routes;
mod server;
mod socket;
mod state;
mod truncation;
mod workers;

pub use config::{AllowedOrigin, Config};
pub use drain::Drain;
pub use models::{Backend, Catalog, Listing};
pub use server::Server;
