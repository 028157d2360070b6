//! Experts that live on the host, behind a cache on the GPU.
//!
//! A step of few rows runs as ever, in the megakernel or as one batch, and asks the host for each layer's experts. The
//! [server](server) answers: it shares the misses out between the bus and the CPU. To a step of many rows, the host
//! [streams](stream) them. If the host cannot hold every expert, those that leave the GPU are
//! [written back](write_back). Where kernels cannot call the host, it leads steps of few rows too.
//!
//! Where each expert goes is policy, and is `dwell-experts`'s to say.

mod banks;
pub(crate) mod layers;
mod manifest;
pub(crate) mod plan;
mod prefetch;
mod server;
mod staging;
pub(super) mod stream;
mod tiers;
mod unpacking;
pub(super) mod write_back;

pub(super) use self::tiers::Offload;
