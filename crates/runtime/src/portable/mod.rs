//! The portable back end: Vulkan or Metal, through wgpu.
//!
//! Every command is a [`Dispatch`] of a WGSL kernel, copies and fills too. A [`Plan`] groups them into submissions,
//! which a [`Queue`] records anew for each replay and hands to the one queue that the [`Context`] has.

mod adapter;
mod context;
mod hal;
mod launch;
mod memory;
mod options;
mod plan;
mod queue;
mod shader;
mod timer;
mod transfer;

use std::panic::RefUnwindSafe;

pub(crate) use adapter::list;
pub use adapter::{GpuKind, PortableInfo};
pub(crate) use context::Context;
pub(crate) use launch::{Dispatch, Function};
pub(crate) use memory::Memory;
pub use options::PortableOptions;
pub(crate) use plan::{Op, Plan};
pub(crate) use queue::{Progress, Queue};
pub(crate) use shader::Shader;
pub use shader::translate_to_metal;
pub(crate) use timer::Timer;
pub(crate) use transfer::transfer;

/// A binding begins at a multiple of this, and a kernel's values take at most this many bytes. Some drivers allow more,
/// but a kernel that relied on it would not be portable.
const BINDING_ALIGNMENT: usize = 256;
const MAX_VALUE_BYTES: u32 = 128;

// Users may hold a device or a buffer across `catch_unwind`. wgpu's handles do not allow that, but no user's code runs
// while one of them is being changed.
impl RefUnwindSafe for Context {}
impl RefUnwindSafe for Memory {}
