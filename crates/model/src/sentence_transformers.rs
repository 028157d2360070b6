//! The files in which sentence-transformers says how a model pools, and what follows that.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::display::Quoted;
use crate::names::is_safe_path;
use crate::safetensors::{parse_json, read_text};
use crate::{Error, Result, file};

const MODULES: &str = "modules.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
const GENERAL: &str = "config_sentence_transformers.json";
/// Their usual names, by which they are downloaded.
pub(crate) const FILES: [&str; 5] =
    [MODULES, TRANSFORMER, GENERAL, "1_Pooling/config.json", "1_LogitScore/config.json"];
const MAX_BYTES: u64 = 16 << 20;

/// The flag that older files have for each mode of pooling, after `pooling_mode_`.
const POOLING_FLAGS: [(&str, &str); 6] = [
    ("cls_token", "cls"),
    ("max_tokens", "max"),
    ("mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("weightedmean_tokens", "weightedmean"),
    ("lasttoken", "lasttoken"),
];

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

/// The model's general settings, with its modules' classes as `types`, and their settings under those names.
pub(crate) fn read(folder: &Path) -> Result<Option<Value>> {
    let path = folder.join(MODULES);
    let Some(text) = file::read_text(&path, MAX_BYTES)? else { return Ok(None) };
    let (mut all, mut types) = (optional(&folder.join(GENERAL))?, Vec::new());
    for module in parse_json::<Vec<Module>>(&path, &text)? {
        let class = module.r#type.rsplit('.').next().unwrap_or_default();
        let settings = match class {
            "Transformer" => transformer(folder)?,
            "Pooling" | "LogitScore" if !is_safe_path(&module.path) => {
                return Err(Error::corrupt(
                    &path,
                    format!("it names {}, which is not in its folder", Quoted(&module.path)),
                ));
            }
            "Pooling" | "LogitScore" => {
                let path = folder.join(&module.path).join("config.json");
                let settings =
                    parse_json(&path, &read_text(&path, "the settings of one of the model's modules", MAX_BYTES)?)?;
                if class == "Pooling" { with_one_mode(settings) } else { settings }
            }
            _ => Map::new(),
        };
        all.insert(class.into(), settings.into());
        types.push(json!(class));
    }
    all.insert("types".into(), types.into());
    Ok(Some(all.into()))
}

fn optional(path: &Path) -> Result<Map<String, Value>> {
    file::read_text(path, MAX_BYTES)?.map_or(Ok(Map::new()), |text| parse_json(path, &text))
}

/// Newer files leave the longest input to the tokenizer.
fn transformer(folder: &Path) -> Result<Map<String, Value>> {
    let mut settings = optional(&folder.join(TRANSFORMER))?;
    if settings.get("max_seq_length").is_none_or(Value::is_null) {
        let length = optional(&folder.join("tokenizer_config.json"))?.remove("model_max_length");
        settings.insert("max_seq_length".into(), length.into());
    }
    Ok(settings)
}

/// Makes `pooling_mode` a string, however it was written. Several modes are joined by `+`.
fn with_one_mode(mut settings: Map<String, Value>) -> Map<String, Value> {
    let is_set = |flag: &str| settings.get(&format!("pooling_mode_{flag}")) == Some(&Value::Bool(true));
    let modes: Vec<_> = match settings.get("pooling_mode") {
        Some(Value::String(mode)) => vec![&**mode],
        Some(Value::Array(modes)) => modes.iter().filter_map(Value::as_str).collect(),
        _ => POOLING_FLAGS.iter().filter(|(flag, _)| is_set(flag)).map(|&(_, mode)| mode).collect(),
    };
    let mode = if modes.is_empty() { "mean".into() } else { modes.join("+") };
    settings.insert("pooling_mode".into(), mode.into());
    settings
}
