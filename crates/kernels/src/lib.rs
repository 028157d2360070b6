//! Scalar, SIMD, CUDA and WGSL code of each op. Internal to Dwell: nothing here is stable.
//!
//! [`scalar`] defines each op, and [`sample`] the choice of a token. [`cpu`] has the SIMD kernels, each of which does
//! part of a stage on one thread. [`gpu`] has the layouts that the host shares with any GPU. [`cuda`] makes the source
//! of the CUDA kernels, and [`portable`] that of the WGSL kernels. Neither launches any.

pub mod cpu;
pub mod cuda;
pub mod gpu;
pub mod layout;
pub mod portable;
pub mod sample;
pub mod scalar;

/// A function of one number, as [`scalar`] defines it. It displays as its type in the CUDA source.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each is named for its scalar function")]
pub enum Activation {
    Silu,
    Gelu,
    GeluErf,
    Sigmoid,
    SquaredRelu,
    SignedRoot,
    SqrtSoftplus,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}
