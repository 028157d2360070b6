//! Tests of loading, of the reference and its diff, and of every executor against the conformance suite.

#[macro_use]
mod conformance;

mod allocations;
mod cpu;
mod diff;
mod families;
mod gpu;
mod gpu_offload;
mod host_cache;
mod nvrtc;
mod portable;
mod program;
mod reference;
mod sampled;
mod script;
mod speculation;
