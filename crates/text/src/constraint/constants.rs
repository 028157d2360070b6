//! Schemas that allow only a list of values.

use serde_json::{Map, Value};

use crate::tools::resolve;

/// A schema with more options and references than this is not taken for a list.
const MAX_OPTIONS: usize = 256;

/// The values in the `enum` or `const` of `schema`, if there are any.
pub(super) fn choices(schema: &Value) -> Option<&[Value]> {
    let choices = schema["enum"].as_array().map(Vec::as_slice).or(schema.get("const").map(std::slice::from_ref));
    choices.filter(|choices| !choices.is_empty())
}

/// All the values that `schema` allows, through its unions and references, if they are constants or null.
pub(super) fn constants<'a>(schema: &'a Value, root: &'a Value) -> Option<Vec<&'a Value>> {
    collect(schema, root, &mut { MAX_OPTIONS })
}

fn collect<'a>(schema: &'a Value, root: &'a Value, visits: &mut usize) -> Option<Vec<&'a Value>> {
    *visits = visits.checked_sub(1)?;
    let options = schema["anyOf"].as_array().or(schema["allOf"].as_array().filter(|parts| parts.len() == 1));
    if let Some(choices) = choices(schema) {
        Some(choices.iter().collect())
    } else if schema["type"] == "null" {
        Some(vec![&Value::Null])
    } else if let Some(options) = options {
        options.iter().map(|option| collect(option, root, visits)).collect::<Option<Vec<_>>>().map(|all| all.concat())
    } else {
        schema.get("$ref").and_then(|_| collect(resolve(schema, root), root, visits))
    }
}

/// Keeps only those values of a schema's `enum` or `const` that fit.
pub(super) fn retain(schema: &mut Map<String, Value>, mut fits: impl FnMut(&Value) -> bool) {
    if schema.get("const").is_some_and(|value| !fits(value)) {
        schema.insert("enum".into(), Value::Array(Vec::new()));
    } else if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(fits);
    }
}
