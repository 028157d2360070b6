//! GGUF and safetensors checkpoints, and the hub (internal to Dwell).
//!
//! [`locate`] turns what a user typed, a path or a hub name, into a path, downloading what the cache lacks.
//! A [`Library`] lists the models on this machine, Ollama's and LM Studio's too, and does the same for their short names.
//! [`Checkpoint::open`] maps the files there and checks their headers. Whichever the [`Container`], a checkpoint offers
//! settings as [`Value`]s and weights as [`Tensor`]s, whose [`Bytes`] are the mapped file itself, or, where
//! a file keeps scales apart from their codes, are made from it on demand.
//!
//! ```no_run
//! use dwell_model::{Checkpoint, locate};
//!
//! let path = locate("HuggingFaceTB/SmolLM2-135M-Instruct", &mut |_| {})?;
//! let checkpoint = Checkpoint::open(&path)?;
//! let layers = checkpoint.value("num_hidden_layers").and_then(|value| value.as_u64());
//! let embedding = checkpoint.tensor("model.embed_tokens.weight")?;
//! # Ok::<(), dwell_model::Error>(())
//! ```

mod bytes;
mod checkpoint;
mod container;
mod display;
mod env;
mod error;
mod file;
mod gguf;
mod head;
mod hub;
mod library;
mod names;
mod ollama;
mod packed;
mod quantization;
mod safetensors;
mod sentence_transformers;
mod store;
mod tensor;
#[doc(hidden)]
pub mod testing;
mod value;

pub use bytes::{Bytes, Location};
pub use checkpoint::Checkpoint;
pub use container::Container;
pub use error::{Error, NameError, Result};
pub use head::head_beside;
pub use hub::{Download, Hub, HubError, Removal, locate};
pub use library::{Library, Source, find_name, known_names};
pub use ollama::Modelfile;
pub use store::{Entry, Store};
pub use tensor::Tensor;
pub use value::{Array, Value};
