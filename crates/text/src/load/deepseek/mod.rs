//! Chat templates for DeepSeek V3.2 and V4, which are published with a Python encoder in place of one.

use dwell_model::Checkpoint;

use crate::error::Result;

const V32: &str = concat!(include_str!("common.jinja"), include_str!("v32.jinja"));
const V4: &str = concat!(include_str!("common.jinja"), include_str!("v4.jinja"));

/// V4's previews give the levels of effort other prompts, and nothing but this file tells them apart. It is never run.
const V4_ENCODER: &str = "encoding/encoding_dsv4.py";
const PREVIEW_CONSTANT: &str = "\nREASONING_EFFORT_MAX";

/// The built-in template for the checkpoint's architecture, if there is one.
pub(crate) fn template(checkpoint: &Checkpoint) -> Result<Option<String>> {
    Ok(match checkpoint.architecture() {
        "deepseek_v32" | "deepseek32" => Some(V32.into()),
        "deepseek_v4" | "deepseek4" => {
            let is_preview = checkpoint.sidecar(V4_ENCODER)?.is_some_and(|code| code.contains(PREVIEW_CONSTANT));
            Some(format!("{{% set is_preview = {is_preview} %}}\n{V4}"))
        }
        _ => None,
    })
}
