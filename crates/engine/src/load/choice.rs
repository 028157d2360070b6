//! Where a model runs, and what runs it.

use std::fmt;
use std::str::FromStr;

use dwell_runtime::Engine as DeviceKind;
use dwell_runtime::internal::parse_gpu;

use crate::{Error, Result};

/// Where to run. It parses from `auto`, `cpu`, and `cuda`, `vulkan` or `metal` with or without `:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU through CUDA, or else through Vulkan or Metal, or else the CPU. It never takes a software device,
    /// nor an integrated GPU that measures slower than the CPU. A GPU that cannot run the model causes a
    /// [warning](crate::Event::Warning).
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU of this number, or an error.
    Cuda(usize),
    /// The Vulkan device of this number, or an error.
    Vulkan(usize),
    /// The Metal device of this number, or an error.
    Metal(usize),
}

impl DeviceChoice {
    pub(super) fn of(kind: DeviceKind, ordinal: usize) -> Self {
        match kind {
            DeviceKind::Gpu => Self::Cuda(ordinal),
            DeviceKind::Vulkan => Self::Vulkan(ordinal),
            DeviceKind::Metal => Self::Metal(ordinal),
            _ => Self::Cpu,
        }
    }

    /// The GPU that it names, if it names one.
    #[doc(hidden)]
    pub fn gpu(self) -> Option<(DeviceKind, usize)> {
        match self {
            Self::Auto | Self::Cpu => None,
            Self::Cuda(ordinal) => Some((DeviceKind::Gpu, ordinal)),
            Self::Vulkan(ordinal) => Some((DeviceKind::Vulkan, ordinal)),
            Self::Metal(ordinal) => Some((DeviceKind::Metal, ordinal)),
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            other => parse_gpu(other).map(|(kind, ordinal)| Self::of(kind, ordinal)),
        }
        .ok_or_else(|| Error::option("a device is auto, cpu, cuda or cuda:N, vulkan or vulkan:N, or metal or metal:N"))
    }
}

/// The executor for single-sequence decoding. It parses from, and displays as, `auto`, `megakernel` and `batch`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecutorChoice {
    /// The faster of those that the device has.
    #[default]
    Auto,
    /// One kernel that stays on the GPU from step to step. The CPU has none.
    Megakernel,
    /// A prepared batch of commands for each step.
    Batch,
}

impl fmt::Display for ExecutorChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Megakernel => "megakernel",
            Self::Batch => "batch",
        })
    }
}

impl FromStr for ExecutorChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all = [Self::Auto, Self::Megakernel, Self::Batch].into_iter();
        all.find(|choice| choice.to_string().eq_ignore_ascii_case(text))
            .ok_or_else(|| Error::option("an executor is auto, megakernel or batch"))
    }
}

/// Whether steps verify drafted tokens. That changes only the speed of a reply. It parses from `auto` and `off`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// Where it is faster. A model's head for multi-token prediction is loaded, unless experts would be offloaded.
    #[default]
    Auto,
    /// Never.
    Off,
}

impl FromStr for Speculation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            _ => Err(Error::option("speculation is auto or off")),
        }
    }
}
