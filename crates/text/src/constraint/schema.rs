//! Prepares JSON Schemas for llguidance.

use serde_json::Value;

use super::budget::Budget;
use super::normalise::{Relax, normalise};

/// Limits on one schema, as a JSON document. Checking them costs little, and compiling beyond them might not.
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 10_000;
const MAX_BYTES: usize = 256 << 10;
/// Compiling an object is quadratic in its properties.
const MAX_KEYS: usize = 1000;

/// Checks the size of `schema`, and normalises it.
pub(super) fn prepare(schema: &Value, relax: Relax, budget: &Budget) -> Result<Value, String> {
    check_size(schema).and_then(|()| normalise(schema, relax, budget))
}

fn check_size(schema: &Value) -> Result<(), String> {
    if !matches!(schema, Value::Object(_) | Value::Bool(_) | Value::Null) {
        return Err("it is not an object".into());
    }
    let (mut open, mut values, mut bytes) = (vec![(schema, 1)], 1, 0);
    while let Some((value, depth)) = open.pop() {
        let before = open.len();
        match value {
            Value::Array(items) => open.extend(items.iter().take(MAX_VALUES).map(|item| (item, depth + 1))),
            Value::Object(fields) if fields.len() > MAX_KEYS => {
                return Err(format!("it has an object with more than {MAX_KEYS} keys"));
            }
            Value::Object(fields) => open.extend(fields.iter().map(|(key, field)| {
                bytes += key.len();
                (field, depth + 1)
            })),
            scalar => bytes += scalar.as_str().map_or(0, str::len),
        }
        values += open.len() - before;
        if depth > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        } else if values > MAX_VALUES {
            return Err(format!("it has more than {MAX_VALUES} values"));
        } else if bytes > MAX_BYTES {
            return Err(format!("it has more than {MAX_BYTES} bytes of text"));
        }
    }
    Ok(())
}

/// `part` of the normalised schema `root` as a schema of its own, with the definitions that it may refer to.
pub(super) fn detach(part: &Value, root: &Value) -> Value {
    let mut schema = part.clone();
    if let (true, Some(fields)) = (part.to_string().contains("\"$ref\""), schema.as_object_mut()) {
        fields.extend(root.get("$defs").map(|definitions| ("$defs".into(), definitions.clone())));
    }
    schema
}
