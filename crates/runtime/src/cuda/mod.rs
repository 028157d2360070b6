//! The CUDA back end. A queue is a [`Stream`], a batch is a graph, and a completion is an [`Event`].

mod builtin;
mod context;
mod cross_wait;
mod driver;
mod event;
mod free;
mod graph;
mod memory;
mod module;
mod residents;
mod stream;
mod sys;

pub(crate) use builtin::{PROBES, timestamp_cost};
pub(crate) use context::Context;
pub(crate) use cross_wait::HostFlag;
pub(crate) use driver::Driver;
pub(crate) use event::Event;
pub(crate) use free::DeferGuard;
pub(crate) use graph::{Op, Plan};
pub(crate) use memory::{DeviceMemory, PinnedMemory, RegisteredMemory};
pub(crate) use module::{Function, Launch, Module};
pub use residents::Resident;
pub(crate) use residents::register_resident;
pub(crate) use stream::Stream;
