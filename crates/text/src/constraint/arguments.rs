//! The grammar of a call's arguments: as JSON, as Python's keywords, between tags, or in Gemma's syntax.
//!
//! llguidance enforces the whole schema on JSON values. In the last two, only `enum` and `const` constrain a string.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::constants::{choices, constants};
use super::lark::Lark;
use super::notation::{literal, one_of};
use super::schema;
use super::spec::{ToolSpec, is_strict};
use crate::syntax::{Marker, Tags};
use crate::tools::{TypeResolver, TypeSet, resolve};

/// Beyond this many levels, counting references, a value in Gemma's syntax is unconstrained.
const MAX_DEPTH: usize = 64;

/// The properties of an object's schema, each with whether it is required. None if it leaves them open.
fn properties(schema: &Value) -> Option<Vec<(&str, &Value, bool)>> {
    let is_required = |key: &str| schema["required"].as_array().is_some_and(|keys| keys.iter().any(|k| k == key));
    match schema["properties"].as_object() {
        Some(listed) => Some(
            listed
                .iter()
                .filter(|(_, value)| **value != false)
                .map(|(key, value)| (key.as_str(), value, is_required(key)))
                .collect(),
        ),
        None => (schema.is_null() || schema["additionalProperties"] == false).then(Vec::new),
    }
}

pub(super) fn json(lark: &mut Lark, tool: &ToolSpec) -> String {
    let mut schema = match &tool.schema {
        Some(Value::Null) => json!({"additionalProperties": false}),
        Some(schema @ Value::Object(_)) => schema.clone(),
        _ => json!({}),
    };
    schema["type"] = "object".into();
    lark.json(&schema, !is_strict(tool.function))
}

/// Each value is JSON, which Python reads too, or a boolean as Python spells it.
pub(super) fn keywords(lark: &mut Lark, tool: &ToolSpec) -> String {
    const COMMA: &str = r#""," " "?"#;
    let Some((root, properties)) = tool.schema.as_ref().and_then(|root| Some((root, properties(resolve(root, root))?)))
    else {
        let member = format!(r#"/[A-Za-z_][A-Za-z0-9_]{{0,60}}/ "=" {}"#, lark.json(&json!({}), false));
        return format!(r#""(" ({member} ({COMMA} {member})*)? ")""#);
    };
    let mut members = Vec::new();
    for (name, schema, is_required) in properties {
        if lark.has_failed() {
            break;
        }
        let json = lark.json(&schema::detach(schema, root), !is_strict(tool.function));
        let is_boolean = schema["type"] == "boolean" && choices(schema).is_none();
        let python = if is_boolean { r#" | "True" | "False""# } else { "" };
        members.push((format!(r#"{} "=" ({json}{python})"#, literal(name)), is_required));
    }
    format!(r#""(" {} ")""#, separated(lark, members, COMMA))
}

/// Members in their order, each with whether it is required, and `comma` between those that are written.
fn separated(lark: &mut Lark, members: Vec<(String, bool)>, comma: &str) -> String {
    // From the last one back: the members from here on, as the first of all, and after a comma.
    let (mut first, mut later) = (literal(""), literal(""));
    for (member, is_required) in members.into_iter().rev() {
        let (otherwise, optional) = if is_required { (String::new(), "") } else { (format!(" | {first}"), "?") };
        first = lark.rule(&format!("{member} {later}{otherwise}"));
        later = lark.rule(&format!("({comma} {member}){optional} {later}"));
    }
    first
}

pub(super) fn tagged(lark: &mut Lark, tool: &ToolSpec, tags: &Tags) -> String {
    let (key, end, padding) = (lark.marker(&tags.key), lark.marker(&tags.end), literal(tags.padding));
    let between: Vec<_> = tags.between.iter().map(|marker| lark.marker(marker)).collect();
    let between = format!("{} {padding}", between.join(" "));
    let [string, other] =
        [0, 1].map(|kind| tags.kinds.as_ref().map_or(String::new(), |kinds| lark.marker(&kinds[kind])));
    let any_text = format!("{string} {}", lark.text_to(&tags.close, &[&tags.close], None));
    let close = format!("{padding} {}", lark.marker(&tags.close));
    // Unless the model says which kind of value it writes, text covers JSON too.
    let value_of = |lark: &mut Lark, types: TypeSet, schema: &dyn Fn() -> Value| {
        let has_json = !types.has_strings() || (tags.kinds.is_some() && types.only(false).is_some());
        let json = has_json.then(|| format!("{other} {} {close}", lark.json(&schema(), !is_strict(tool.function))));
        one_of(types.has_strings().then(|| any_text.clone()).into_iter().chain(json))
    };
    let Some((root, properties)) = tool.schema.as_ref().and_then(|root| Some((root, properties(resolve(root, root))?)))
    else {
        let ends = tags.key_ends().map(|byte| format!(r"\x{byte:02x}")).concat();
        return format!("({key} /[^{ends}]{{1,60}}/ {between} {})* {end}", value_of(lark, TypeSet::ANY, &|| json!({})));
    };
    let (mut parts, mut types) = (Vec::new(), TypeResolver::new(root));
    for (name, schema, is_required) in properties {
        if lark.has_failed() {
            break;
        }
        let raw = |value: &Value| match value.as_str() {
            Some(text) => format!("{string} {}", literal(text)),
            None => format!("{other} {}", literal(&value.to_string())),
        };
        let value = match constants(schema, root).filter(|_| types.of(schema).has_strings()) {
            Some(values) => format!("{} {close}", lark.terminal(&one_of(values.into_iter().map(raw)))),
            None => value_of(lark, types.of(schema), &|| schema::detach(schema, root)),
        };
        parts.push(format!("({key} {} {between} {value}){}", literal(name), if is_required { "" } else { "?" }));
    }
    format!("{} {end}", parts.join(" "))
}

/// JSON with bare keys in sorted order, no white space, and `quote` around strings.
pub(super) fn gemma(lark: &mut Lark, tool: &ToolSpec, quote: &Marker) -> String {
    let open = lark.marker(quote);
    let string = format!("{open} {}", lark.text_to(quote, &[quote], None));
    let (any, object) = (lark.reserve('r'), lark.reserve('r'));
    let scalar = lark.json(&json!({"type": ["number", "boolean", "null"]}), false);
    let member = format!(r#"(/[^\s:,{{}}\[\]"'<][^\n:,{{}}\[\]"<]{{0,60}}/ | {string}) ":" {any}"#);
    lark.define(&object, &format!(r#""{{" ({member} ("," {member})*)? "}}""#));
    lark.define(&any, &format!(r#"{string} | {scalar} | {object} | "[" ({any} ("," {any})*)? "]""#));
    let Some(root) = tool.schema.as_ref() else { return object };
    let lenient = !is_strict(tool.function);
    GemmaArguments { lark, root, lenient, open, string, any, object, references: HashMap::new() }
        .object(resolve(root, root), 0)
}

struct GemmaArguments<'a, 'b> {
    lark: &'a mut Lark<'b>,
    root: &'a Value,
    lenient: bool,
    open: String,
    /// The expressions for any string, any value and any object.
    string: String,
    any: String,
    object: String,
    references: HashMap<&'a str, String>,
}

impl<'a> GemmaArguments<'a, '_> {
    fn value(&mut self, schema: &'a Value, depth: usize) -> String {
        if depth > MAX_DEPTH || self.lark.has_failed() {
            return self.any.clone();
        }
        if let Some(target) = schema["$ref"].as_str() {
            if !self.references.contains_key(target) {
                let name = self.lark.reserve('r');
                self.references.insert(target, name.clone());
                let body = self.value(resolve(schema, self.root), depth + 1);
                self.lark.define(&name, &body);
            }
            return self.references[target].clone();
        }
        if let Some(choices) = choices(schema).filter(|all| all.iter().all(|one| !one.is_object() && !one.is_array())) {
            return one_of(choices.iter().map(|choice| match choice.as_str() {
                Some(text) => format!("{0} {1} {0}", self.open, literal(text)),
                None => literal(&choice.to_string()),
            }));
        }
        let options = schema["anyOf"].as_array().or(schema["allOf"].as_array().filter(|parts| parts.len() == 1));
        let options: Vec<_> = match (&schema["type"], options) {
            (Value::String(kind), _) => vec![self.typed(kind, schema, depth)],
            (Value::Array(kinds), _) => {
                let known = ["string", "object", "array", "number", "integer", "boolean", "null"].into_iter();
                known
                    .filter(|known| kinds.iter().any(|kind| kind == known))
                    .map(|kind| self.typed(kind, schema, depth))
                    .collect()
            }
            (_, options) => options.into_iter().flatten().map(|option| self.value(option, depth + 1)).collect(),
        };
        if options.is_empty() { self.any.clone() } else { self.lark.rule(&one_of(options)) }
    }

    fn typed(&mut self, kind: &str, schema: &'a Value, depth: usize) -> String {
        match kind {
            "string" => self.string.clone(),
            "object" => self.object(schema, depth),
            "array" => {
                let item = self.value(&schema["items"], depth + 1);
                let bound = |key: &str| schema[key].as_u64().map(|bound| bound.min(1 << 20));
                let least = bound("minItems").unwrap_or(0);
                let more = match bound("maxItems") {
                    Some(0) => return r#""[" "]""#.into(),
                    Some(1) => String::new(),
                    max => {
                        let max = max.map(|max| (max - 1).to_string()).unwrap_or_default();
                        format!(r#"("," {item}){{{},{max}}}"#, least.saturating_sub(1))
                    }
                };
                format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" })
            }
            _ => {
                let mut scalar = schema::detach(schema, self.root);
                scalar["type"] = kind.into();
                self.lark.json(&scalar, self.lenient)
            }
        }
    }

    fn object(&mut self, schema: &'a Value, depth: usize) -> String {
        let Some(mut properties) = properties(schema) else { return self.object.clone() };
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        let members = properties.into_iter().map(|(key, schema, is_required)| {
            (format!(r#"{} ":" {}"#, literal(key), self.value(schema, depth + 1)), is_required)
        });
        let members = members.collect();
        format!(r#""{{" {} "}}""#, separated(self.lark, members, r#"",""#))
    }
}
