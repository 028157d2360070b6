//! The `--device` option of Dwell's programs.

use crate::Engine;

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
