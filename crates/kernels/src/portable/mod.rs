//! The kernels for Vulkan and Metal, in WGSL. Nothing here touches a device.
//!
//! WGSL has neither templates nor addresses. So a [`Kernel`] is put together from sections of the files in [`wgsl`],
//! with its shapes as constants and a binding for each [`Span`] of memory. [`matrix`] lays weights out and reads them,
//! [`cache`] does so for what is kept for positions, and [`rowwise`] makes one kernel of any row-wise ops.

pub mod cache;
mod kernel;
pub mod matrix;
pub mod rowwise;

pub use self::kernel::{Array, Constant, Kernel, Source, Span, activate};

/// The files. Each says how its kernels' threads map to the data, and uses the constants and bindings that it needs.
pub mod wgsl {
    macro_rules! files {
        ($($name:ident $file:literal)*) => {$(
            #[doc = concat!("`", $file, "`.")]
            pub const $name: super::Source = super::Source(include_str!(concat!("wgsl/", $file)));
        )*};
    }

    files! {
        ATTENTION "attention.wgsl" BASE "base.wgsl" CACHE "cache.wgsl" DELTA "delta.wgsl" ENCODER "encoder.wgsl"
        FORMATS "formats.wgsl" INDEX "index.wgsl" MATMUL "matmul.wgsl" MATRIX "matrix.wgsl" OFFLOAD "offload.wgsl"
        REPACK "repack.wgsl" ROUTE "route.wgsl" ROWWISE "rowwise.wgsl" SAMPLE "sample.wgsl"
        SELECT "select.wgsl"
    }
}
