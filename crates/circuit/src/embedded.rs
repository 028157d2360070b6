//! The architecture files that are built in.

/// The name and text of each of these files.
macro_rules! files {
    ($folder:literal: $($name:literal),*) => {
        [$(($name, include_str!(concat!("../architectures/", $folder, $name, ".toml")))),*]
    };
}

pub(crate) const EMBEDDED: [(&str, &str); 26] = files!("":
    "bert", "deepseek2", "deepseek32", "deepseek4", "gemma3", "gemma4", "glm4moe", "glm5-next", "gpt-oss",
    "granite", "granitemoe", "inkling2_loop", "lfm2", "llama", "minimax-m2", "nemotron_h", "olmoe", "phi3",
    "qwen2", "qwen2moe", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen4exp"
);
/// Models that only draft for another.
pub(crate) const ASSISTANTS: [(&str, &str); 1] = files!("assistants/": "gemma4-assistant");
/// What a file may include. They are part of the file format: see `tests/circuit/stored.rs`.
pub(crate) const PARTS: [(&str, &str); 11] = files!("parts/": "common", "dense", "experts", "attention", "hybrid", "mtp", "mtp_streams", "latent", "indexer", "mhc", "clamped");

pub(crate) fn names() -> Vec<&'static str> {
    EMBEDDED.iter().map(|(name, _)| *name).collect()
}
