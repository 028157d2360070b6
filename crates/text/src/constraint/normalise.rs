//! Rewrites a JSON Schema into an equivalent or slightly stricter one that llguidance enforces correctly.
//!
//! The result has no annotations and no `oneOf`, and each `$ref` in it points to an entry of its own `$defs`.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::budget::Budget;
use super::constants::constants;
use super::expand::{self, expand};
use super::notation::with_options;
use super::numbers::{inexact_integer, tighten_bounds};
use super::placeholders::Placeholders;
use super::{lookaheads, patterns, regex, stages};
use crate::tools::resolve;

/// Keywords that are copied as they are. The first line is enforced, and llguidance rejects or ignores the others.
const COPIED: &str = "type const enum required multipleOf \
    contains dependencies dependentRequired dependentSchemas else if maxContains minContains then \
    $dynamicAnchor $dynamicRef $recursiveAnchor $recursiveRef";

/// The formats that llguidance enforces. Any other is an annotation.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
/// The start of a text that begins with a date. llguidance's own formats allow 29 February in any year.
const DATE: &str = concat!(
    r"^(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|",
    r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)",
);
/// llguidance has no formats for keys. Each of these regexes matches the usual texts of its format, and no other.
const KEY_FORMATS: [(&str, &str); 4] = [
    ("date", DATE),
    ("email", r"^\w+([.+-]\w+)*@([a-zA-Z\d]+(-+[a-zA-Z\d]+)*\.)+[a-zA-Z]{2,}"),
    ("uri", r"^[a-z][a-z\d+.-]*://[\w.-]+(:\d{1,5})?([/?]([\w.~!$&'*+,;=:@/?-]|%[\da-fA-F]{2})*)?(#[\w.~/-]*)?"),
    ("uuid", "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
];

/// Keywords that hold subschemas, or say which properties are present.
const STRUCTURE: [&str; 10] = [
    "$ref",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "patternProperties",
    "prefixItems",
    "properties",
    "required",
];

/// The longest chain of references to references.
const MAX_REFERENCES: usize = 64;

/// What is dropped from a schema if it cannot be enforced.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Relax {
    Nothing,
    /// Keywords that fail even apart from the subschemas beside them.
    Keywords,
    /// Those, and then the whole schema of each of the root's properties that still fails.
    Properties,
}

pub(super) fn normalise(root: &Value, relax: Relax, budget: &Budget) -> Result<Value, String> {
    if root.is_null() {
        return Ok(Value::Null);
    }
    let object = resolve(root, root);
    let mut dropped = HashSet::new();
    let properties = object["properties"].as_object().filter(|_| relax == Relax::Properties);
    for (name, property) in properties.into_iter().flatten() {
        let alone = Normaliser::new(root, true, &dropped, budget).document(property)?;
        let is_required = object["required"].as_array().is_some_and(|all| all.iter().any(|key| key == name));
        if (is_required || alone != false) && !compiles(alone, budget)? {
            dropped.insert(std::ptr::from_ref(property));
        }
    }
    Normaliser::new(root, relax != Relax::Nothing, &dropped, budget).document(root)
}

struct Normaliser<'a> {
    root: &'a Value,
    relax: bool,
    /// The addresses of subschemas that are replaced by `true`.
    dropped: &'a HashSet<*const Value>,
    budget: &'a Budget<'a>,
    /// The subschemas that are referred to, and each one's index by its address.
    targets: Vec<&'a Value>,
    indices: HashMap<*const Value, usize>,
}

type Fields = Map<String, Value>;

impl<'a> Normaliser<'a> {
    fn new(root: &'a Value, relax: bool, dropped: &'a HashSet<*const Value>, budget: &'a Budget<'a>) -> Self {
        Self { root, relax, dropped, budget, targets: Vec::new(), indices: HashMap::new() }
    }

    /// `part` of the root as a schema of its own, with the definitions that it refers to.
    fn document(mut self, part: &'a Value) -> Result<Value, String> {
        let (mut schema, mut definitions) = (self.schema(part)?, Map::new());
        while let Some(&target) = self.targets.get(definitions.len()) {
            definitions.insert(definitions.len().to_string(), self.schema(target)?);
        }
        if let Some(fields) = schema.as_object_mut() {
            fields.extend(self.root.get("$schema").map(|draft| ("$schema".into(), draft.clone())));
            fields.extend((!definitions.is_empty()).then(|| ("$defs".into(), definitions.into())));
        }
        Ok(schema)
    }

    fn schema(&mut self, schema: &'a Value) -> Result<Value, String> {
        self.budget.spend(1)?;
        if self.dropped.contains(&std::ptr::from_ref(schema)) {
            return Ok(true.into());
        }
        let Some(fields) = schema.as_object() else {
            return Ok(if self.relax && !schema.is_boolean() { true.into() } else { schema.clone() });
        };
        let (mut out, mut also) = (Fields::new(), Vec::new());
        for (key, value) in fields {
            let value = match (key.as_str(), value) {
                // Serialisers write null for a keyword that is not set.
                (_, Value::Null) if key != "const" => continue,
                ("not", _) if allows_all(value) => return Ok(false.into()),
                ("not" | "uniqueItems", Value::Bool(false)) => continue,
                ("uniqueItems", _) if schema["maxItems"].as_u64().is_some_and(|max| max < 2) => continue,
                ("unevaluatedItems" | "unevaluatedProperties", _) if allows_all(value) => continue,
                ("not" | "uniqueItems" | "unevaluatedItems" | "unevaluatedProperties" | "propertyNames", _) => {
                    value.clone()
                }
                ("$ref", _) => match self.target(schema) {
                    Some(target) if *target == false || allows_all(&target["not"]) => return Ok(false.into()),
                    Some(target) => self.reference(target),
                    None if self.relax => continue,
                    None => return Err(format!("its reference {value} leads to no schema within it")),
                },
                ("anyOf" | "oneOf", Value::Array(options)) => {
                    let mut options = self.list(options)?;
                    options.retain(|option| *option != false);
                    join_patterns(&mut options);
                    if options.is_empty() {
                        return Ok(false.into());
                    } else if let Some(other) = out.insert("anyOf".into(), options.into()) {
                        also.push(json!({"anyOf": other}));
                    }
                    continue;
                }
                ("allOf" | "prefixItems" | "items", Value::Array(parts)) => self.list(parts)?.into(),
                ("items" | "additionalItems" | "additionalProperties", _) => self.schema(value)?,
                // PHP writes an empty object so.
                ("properties", Value::Array(none)) if none.is_empty() => continue,
                ("properties", Value::Object(named)) => {
                    named.iter().map(|(name, part)| Ok((name, self.schema(part)?))).collect::<Result<_, String>>()?
                }
                ("patternProperties", Value::Object(patterns)) => self.key_patterns(patterns)?,
                ("pattern", Value::String(pattern)) => {
                    let regex = regex::translate(pattern);
                    let mut all = lookaheads::split(&regex, self.budget).unwrap_or(vec![regex]);
                    let last = all.pop();
                    also.extend(all.into_iter().map(|regex| json!({"pattern": regex})));
                    last.into()
                }
                ("format", _) if schema["enum"].is_array() => continue,
                ("format", _) if value == "date" || value == "date-time" => {
                    if schema["pattern"].is_null() {
                        out.insert("pattern".into(), DATE.into());
                    } else {
                        also.push(json!({"pattern": DATE}));
                    }
                    value.clone()
                }
                ("format", _) if FORMATS.iter().any(|format| value == format) => value.clone(),
                ("type", Value::Array(names)) => names
                    .iter()
                    .enumerate()
                    .filter(|&(at, name)| !names[..at].contains(name))
                    .map(|(_, name)| name.clone())
                    .collect(),
                // No reply is this long. Such limits come from the range of a machine type.
                ("maxItems" | "maxLength" | "maxProperties", _) if value.as_f64() >= Some(i32::MAX.into()) => continue,
                // Protocol Buffers write every number as a float.
                ("maxItems" | "maxLength" | "maxProperties" | "minItems" | "minLength" | "minProperties", _) => {
                    let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
                    count.map_or_else(|| value.clone(), |count| (count as u64).into())
                }
                ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", _) => value.clone(),
                ("required", _)
                    if self.relax && !value.as_array().is_some_and(|all| all.iter().all(Value::is_string)) =>
                {
                    continue;
                }
                _ if COPIED.split(' ').any(|keyword| keyword == key) => value.clone(),
                ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "properties" | "patternProperties" | "pattern", _)
                    if !self.relax =>
                {
                    value.clone()
                }
                _ => continue,
            };
            out.insert(key.clone(), value);
        }
        tighten_bounds(&mut out);
        self.filter_enum(&mut out)?;
        self.property_names(schema, &mut out)?;
        if !also.is_empty() {
            also.extend(out.get("allOf").and_then(Value::as_array).into_iter().flatten().cloned());
            out.insert("allOf".into(), also.into());
        }
        for key in ["const", "enum"] {
            match out.get(key).and_then(inexact_integer) {
                Some(_) if self.relax => drop(out.shift_remove(key)),
                Some(number) => return Err(format!("its constant {number} has too many digits")),
                None => {}
            }
        }
        if self.relax {
            self.drop_unenforceable(&mut out)?;
        }
        Ok(out.into())
    }

    fn list(&mut self, schemas: &'a [Value]) -> Result<Vec<Value>, String> {
        schemas.iter().map(|schema| self.schema(schema)).collect()
    }

    /// What the `$ref` of `schema` points to, unless it dangles or loops.
    fn target(&self, schema: &'a Value) -> Option<&'a Value> {
        let chain = std::iter::successors(Some(schema), |part| Some(resolve(part, self.root)));
        chain.take(MAX_REFERENCES).any(|part| part.get("$ref").is_none()).then(|| resolve(schema, self.root))
    }

    fn reference(&mut self, target: &'a Value) -> Value {
        let index = *self.indices.entry(target).or_insert(self.targets.len());
        self.targets.extend((index == self.targets.len()).then_some(target));
        format!("#/$defs/{index}").into()
    }

    /// Applies a `pattern` to the `enum` beside it. llguidance would intersect it with each value, and run out of fuel.
    fn filter_enum(&self, out: &mut Fields) -> Result<(), String> {
        let pattern = out.get("pattern").and_then(Value::as_str).map(str::to_owned);
        if let Some(pattern) = pattern.filter(|_| out.get("enum").is_some_and(Value::is_array))
            && patterns::filter_constants(out, &pattern, self.budget).is_ok()
        {
            out.shift_remove("pattern");
        }
        self.budget.spend(0)
    }

    /// Joins the patterns that have the same schema, since llguidance compares every pair.
    fn key_patterns(&mut self, patterns: &'a Fields) -> Result<Value, String> {
        let (mut groups, mut indices) = (Vec::<(Vec<String>, Value)>::new(), HashMap::new());
        for (pattern, schema) in patterns {
            let schema = self.schema(schema)?;
            let index = *indices.entry(schema.to_string()).or_insert(groups.len());
            groups.extend((index == groups.len()).then(|| (Vec::new(), schema)));
            groups[index].0.push(format!("(?:{})", regex::translate(pattern)));
        }
        Ok(groups.into_iter().map(|(regexes, schema)| (regexes.join("|"), schema)).collect())
    }

    /// Expresses `propertyNames` as `properties` or `patternProperties`, where that is possible.
    fn property_names(&mut self, schema: &'a Value, out: &mut Fields) -> Result<(), String> {
        let names = resolve(&schema["propertyNames"], self.root);
        // Many objects can refer to one long list of names.
        self.budget.spend(names.to_string().len() / 4)?;
        let only = |keys: &[&str]| {
            let is_noop = |key: &str| is_annotation(key) || (key == "type" && names[key] == "string");
            names.as_object().is_some_and(|all| all.keys().all(|key| is_noop(key) || keys.contains(&key.as_str())))
        };
        if *names == true
            || only(&[])
            || (only(&["format"]) && !FORMATS.iter().any(|format| names["format"] == *format))
        {
            out.shift_remove("propertyNames");
            return Ok(());
        }
        let listed = constants(names, self.root);
        self.budget.spend(listed.as_ref().map_or(0, Vec::len))?;
        let regex = match &names["pattern"] {
            Value::String(pattern) if only(&["pattern", "format"]) => Some(regex::translate(pattern)),
            _ if only(&["format"]) => {
                KEY_FORMATS.iter().find(|(format, _)| names["format"] == *format).map(|(_, regex)| format!("{regex}$"))
            }
            _ if only(&["minLength", "maxLength"]) => {
                let max = names["maxLength"].as_u64().map(|max| max.to_string()).unwrap_or_default();
                Some(format!("^(?s:.){{{},{max}}}$", names["minLength"].as_u64().unwrap_or(0)))
            }
            _ => None,
        };
        let mut others = || match &schema["additionalProperties"] {
            others @ Value::Object(_) => json!({"$ref": self.reference(others)}),
            others => (*others != false).into(),
        };
        let declared = out.get("properties").and_then(Value::as_object);
        let (key, value) = match (listed, regex) {
            _ if out.contains_key("patternProperties") => return Ok(()),
            (Some(listed), _) if only(&["enum", "const"]) || only(&["anyOf"]) => {
                let (others, names) = (others(), listed.into_iter().filter_map(Value::as_str));
                (
                    "properties",
                    names
                        .map(|name| (name, declared.and_then(|all| all.get(name)).unwrap_or(&others).clone()))
                        .collect(),
                )
            }
            (_, Some(regex)) if declared.is_none_or(Map::is_empty) => ("patternProperties", json!({regex: others()})),
            _ => return Ok(()),
        };
        out.retain(|key, _| !["propertyNames", "additionalProperties"].contains(&key.as_str()));
        out.extend([(key.into(), value), ("additionalProperties".into(), false.into())]);
        Ok(())
    }

    /// Drops more and more of a schema's own keywords, until they compile.
    fn drop_unenforceable(&self, out: &mut Fields) -> Result<(), String> {
        let patterns = out.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
        let patterns: Value = patterns.map(|pattern| (pattern, true)).collect();
        if patterns != json!({}) && !compiles(json!({"type": "object", "patternProperties": patterns}), self.budget)? {
            out.retain(|key, _| !["patternProperties", "additionalProperties"].contains(&key.as_str()));
        }
        let is_pattern =
            |part: &Value| part.as_object().is_some_and(|all| all.len() == 1 && all.contains_key("pattern"));
        let is_own = |key: &str, value: &Value| {
            !STRUCTURE.contains(&key)
                || (key == "allOf" && value.as_array().is_some_and(|all| all.iter().all(is_pattern)))
        };
        let stages: [fn(&str) -> bool; 3] = [|key| key != "pattern" && key != "allOf", |key| key == "type", |_| false];
        for keeps in stages {
            let own = out.iter().filter(|(key, value)| is_own(key, value));
            if compiles(own.map(|(key, value)| (key, value.clone())).collect(), self.budget)? {
                break;
            }
            out.retain(|key, value| !is_own(key, value) || keeps(key));
        }
        Ok(())
    }
}

/// Makes one of the options that are just a string's pattern. The lexer would follow each through every token.
fn join_patterns(options: &mut Vec<Value>) {
    let is_pattern = |option: &Value| {
        option["type"] == "string" && option["pattern"].is_string() && option.as_object().map(Map::len) == Some(2)
    };
    if options.iter().filter(|option| is_pattern(option)).count() > 1 {
        let patterns = options.extract_if(.., |option| is_pattern(option));
        let groups = Vec::from_iter(patterns.filter_map(|option| Some(format!("(?:{})", option["pattern"].as_str()?))));
        options.push(json!({"type": "string", "pattern": groups.join("|")}));
    }
}

fn compiles(schema: Value, budget: &Budget) -> Result<bool, String> {
    let whole = with_options(&schema, true);
    budget.within(budget.remaining() / 2, |trial| match expand::is_needed(&whole, trial) {
        Ok(true) => expand(&schema, true, &mut Placeholders::default(), trial).is_ok(),
        Ok(false) => stages::try_schema(whole, trial).is_ok_and(|outcome| outcome.is_ok()),
        Err(_) => false,
    })
}

fn is_annotation(key: &str) -> bool {
    ["title", "description", "default", "examples", "deprecated", "$comment"].contains(&key)
}

fn allows_all(schema: &Value) -> bool {
    // zod-to-json-schema writes this for `{}` when its target is OpenAI.
    let is_any = |key: &str| is_annotation(key) || (key == "$ref" && schema[key] == "#/definitions/OpenAiAnyType");
    *schema == true || schema.as_object().is_some_and(|fields| fields.keys().all(|key| is_any(key)))
}
