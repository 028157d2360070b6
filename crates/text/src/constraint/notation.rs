//! Pieces of llguidance's notation, for those that write grammars.

use serde_json::{Value, json};

/// A grammar repeats parts of its schemas, so their limits do not bound it.
const MAX_BYTES: usize = 2 << 20;

/// Between two tokens of JSON: one space, or one line break and its indentation. A model cannot loop on it.
pub(super) const WHITE_SPACE: &str = r" |\n[ \t]{0,40}";

pub(super) fn check_size(grammar: &str) -> Result<(), String> {
    if grammar.len() > MAX_BYTES { Err(format!("its grammar has more than {MAX_BYTES} bytes")) } else { Ok(()) }
}

pub(super) fn literal(text: &str) -> String {
    // Lark's string syntax is JSON's, except for this character.
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn one_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", options.into_iter().collect::<Vec<_>>().join(" | "))
}

/// A normalised `schema` with llguidance's options. With `lenient`, unsupported keywords are ignored.
pub(super) fn with_options(schema: &Value, lenient: bool) -> Value {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(false) => json!({"allOf": [false]}),
        _ => json!({}),
    };
    schema["x-guidance"] = json!({"whitespace_pattern": WHITE_SPACE, "lenient": lenient});
    schema
}
