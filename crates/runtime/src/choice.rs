//! The `--device` option of Dwell's programs.

use std::str::FromStr;

use crate::Engine;

/// `auto`, `cpu`, `cuda` or `cuda:N`, in either case. Each program decides what `auto` picks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the spellings")]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            other => {
                parse_gpu(other).filter(|(engine, _)| *engine == Engine::Gpu).map(|(_, number)| Self::Cuda(number))
            }
        }
        .ok_or("a device is auto, cpu, cuda or cuda:N")
    }
}

/// The engine and the ordinal of `cuda`, `vulkan` or `metal`, in either case, with or without `:N`.
pub fn parse_gpu(text: &str) -> Option<(Engine, usize)> {
    let (name, number) = text.split_once(':').unwrap_or((text, "0"));
    let engine = match name.to_ascii_lowercase().as_str() {
        "cuda" => Engine::Gpu,
        "vulkan" => Engine::Vulkan,
        "metal" => Engine::Metal,
        _ => return None,
    };
    Some((engine, number.parse().ok()?))
}
