//! The kinds of device.

use std::fmt;

use crate::{Error, Result};

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// A pool of host threads.
    Cpu,
    /// An NVIDIA GPU, through CUDA.
    Gpu,
    /// A GPU of any maker, through Vulkan. macOS has none.
    Vulkan,
    /// A Mac's GPU, through Metal.
    Metal,
}

impl Engine {
    /// The one of Vulkan and Metal that this system can have.
    pub const PORTABLE: Self = if cfg!(target_vendor = "apple") { Self::Metal } else { Self::Vulkan };

    pub(crate) fn portable(self) -> Result<Self> {
        match self {
            Self::Vulkan | Self::Metal => Ok(self),
            Self::Cpu | Self::Gpu => Err(Error::Invalid(format!("Engine::{self:?} is neither Vulkan nor Metal"))),
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "CPU",
            Self::Gpu => "GPU",
            Self::Vulkan => "Vulkan GPU",
            Self::Metal => "Metal GPU",
        })
    }
}
