//! The back end for Vulkan and Metal: it lowers stages to WGSL kernels, which the runtime runs through wgpu.

mod backend;
mod kernels;
mod lowering;
mod offload;
mod ops;
mod work;

#[cfg(feature = "testing")]
pub use self::backend::portable_sources;
