//! The CUDA kernels, and the choice of their constants.
//!
//! A [`Function`] is one device function from `cu/` with a model's dims as constants. Each module here declares the
//! arguments of its functions, makes the functions from plain shapes, and says how many blocks to launch.

mod activation;
pub mod attention;
pub mod convolution;
pub mod delta;
pub mod encoder;
mod function;
pub mod gemm;
pub mod gemv;
pub mod heads;
pub mod hidden;
pub mod index;
pub mod latent;
pub mod matmul;
pub mod megakernel;
pub mod offload;
pub mod rowwise;
pub mod sample;
pub mod strips;
mod tables;
pub mod write_back;

pub use activation::Gating;
pub use function::{Function, OPTIONS, WARPS, prefers_int8};
