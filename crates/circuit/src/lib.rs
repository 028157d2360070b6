//! A language model as a graph: load it, check it, fuse it and plan its memory. No IO and no device.
//!
//! An [`Architecture`] is a TOML file. Loaded against a model's settings and tensor names (a [`Source`]), it becomes a
//! [`Circuit`]: [`Node`]s of small ops, joined by [`Edge`]s. [`fuse`] groups the nodes into the [`Stage`]s that
//! executors have kernels for, and a [`MemoryPlan`] places the edges that remain in one arena. A [`Report`] sums up
//! what a step costs, and a [`Schedule`] says where the workers of a resident kernel must meet.
//!
//! ```
//! use dwell_circuit::{Architecture, Container, Description, MemoryPlan, fuse};
//!
//! let model = Description::new(Container::Gguf)
//!     .with("llama.block_count", 1)
//!     .with("llama.context_length", 2048)
//!     .with("llama.vocab_size", 1000)
//!     .with("llama.embedding_length", 256)
//!     .with("llama.feed_forward_length", 512)
//!     .with("llama.attention.head_count", 4)
//!     .with_tensors(["token_embd.weight", "output_norm.weight"])
//!     .with_tensors(["norm", "q", "k", "v", "output"].map(|name| format!("blk.0.attn_{name}.weight")))
//!     .with_tensors(["norm", "gate", "up", "down"].map(|name| format!("blk.0.ffn_{name}.weight")));
//!
//! let circuit = Architecture::named("llama")?.load(&model)?;
//! let stages = fuse(&circuit)?;
//! let labels: Vec<_> = stages.iter().map(|stage| stage.label.as_str()).collect();
//! assert_eq!(labels, ["embed", "l0.qkv", "l0.attend", "l0.output", "l0.gate", "l0.down", "head"]);
//! println!("512 rows need {} bytes", MemoryPlan::new(&circuit, &stages, 512).size());
//! # Ok::<(), dwell_circuit::Error>(())
//! ```

mod architecture;
mod definition;
mod embedded;
mod error;
mod expr;
mod fusion;
mod graph;
mod index;
mod limits;
mod load;
mod op;
mod ops;
mod options;
mod plan;
mod render;
mod report;
mod schedule;
mod signature;
mod source;
mod stage;
mod state;

pub use architecture::Architecture;
pub use dwell_formats::Format;
pub use error::{Error, Result};
pub use expr::DimExpr;
pub use fusion::fuse;
pub use graph::{Circuit, Edge, ModelBuffer, Node, Weight};
pub use index::{EdgeIdx, NodeIdx, WeightIdx};
use internal::*;
pub use options::Options;
pub use plan::MemoryPlan;
pub use report::{Report, StageCost};
pub use schedule::{Flaw, Region, Schedule, Task};
pub use source::{Container, Description, Source, Value};
pub use stage::Stage;

/// The contract with Dwell's own executors. It, and the hidden fields and methods of the other types, may change in any
/// release. Its enums are exhaustive, so that an executor cannot overlook a new op.
#[doc(hidden)]
pub mod internal {
    pub use crate::graph::{Origin, Part, Selection, Transform};
    pub use crate::index::StateIdx;
    pub use crate::op::*;
    pub use crate::ops::*;
    pub use crate::signature::Signature;
    pub use crate::state::State;
}
