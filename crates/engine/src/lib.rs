//! Load a language model and generate text with it, on an NVIDIA GPU or on the CPU.
//!
//! A [`Model`] is a model's files, opened and checked: it turns a [`Chat`] or a text into a [`Prompt`], and needs no
//! device. An [`Engine`] is that model on a device. Given a prompt and a [`Request`], it yields the [`Part`]s of a
//! reply: on the caller's thread ([`Engine::generate`]), or for many callers at once as a [`Service`]. An engine also
//! measures speed ([`Engine::benchmark`]), perplexity ([`Engine::score`]), and its kernels' agreement with the scalar
//! reference ([`Engine::diff`]).
//!
//! ```no_run
//! use dwell_engine::{Chat, Engine, Message, Model, Part, Request, Service};
//!
//! let model = Model::open("ibm-granite/granite-3.1-1b-a400m-instruct")?;
//! let service = Service::builder(Engine::builder(&model).sequences(8)).start(|_| {})?;
//! let prompt = model.chat_prompt(&Chat::new(&[Message::new("user", "Why is the sky blue?")]))?;
//! for part in service.submit(&prompt, &Request::default().max_tokens(200))? {
//!     if let Part::Text(text) = part? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), dwell_engine::Error>(())
//! ```
//!
//! A model whose [`Task`] is to embed or to rerank takes [`Input`]s instead of prompts.
//!
//! ```no_run
//! use dwell_engine::{Engine, Model};
//!
//! let mut engine = Engine::load(&Model::open("sentence-transformers/all-MiniLM-L6-v2")?)?;
//! let vectors = engine.embed(&["A cat sleeps.", "A kitten naps."])?;
//! println!("cosine: {}", vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum::<f32>());
//! # Ok::<(), dwell_engine::Error>(())
//! ```

mod encoding;
mod engine;
mod error;
mod event;
mod generate;
#[doc(hidden)]
pub mod internal;
mod load;
mod measure;
mod model;
mod part;
mod prefix_cache;
mod prompt;
mod reply;
mod request;
mod runner;
mod sampling;
mod scheduler;
mod sequence;
mod service;
mod speculation;
mod status;
mod task;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod token_filter;

/// The crate whose types describe a [`Model`]'s graph.
pub use dwell_circuit as circuit;
pub use dwell_exec::{DiffReport, EdgeDiff, ExpertCounts, ExpertStatus, Tier};
pub use dwell_formats::Format;
pub use dwell_runtime::{HostResidency, Profile, Span};
pub use dwell_text::{Chat, Message, ReplyFormat, ToolChoice};
pub use encoding::{EncodeOptions, Input, Limit};
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use generate::Generation;
pub use load::{
    DeviceChoice, EngineBuilder, ExecutorChoice, GpuMemory, Home, HostMemoryUse, LayerPlan, Plan, Speculation,
};
pub use measure::{Chunks, Measurement, Perplexity, StepProfile, Test};
pub use model::{Model, ModelBuilder};
pub use part::{FinishReason, Outcome, Part, Token};
pub use prompt::Prompt;
pub use reply::Reply;
pub use request::Request;
pub use sampling::Sampling;
/// The crate whose values are a [`Chat`]'s tools and schemas.
pub use serde_json;
pub use service::{Service, ServiceBuilder};
pub use status::Status;
pub use task::Task;
