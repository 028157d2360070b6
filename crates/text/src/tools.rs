//! What the reply parser needs from tool definitions: their names, and their parameters' types.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// Beyond this many levels of unions and references, a parameter may have any type.
const MAX_DEPTH: usize = 64;

pub(crate) struct Tool {
    pub(crate) name: String,
    types: HashMap<String, TypeSet>,
    required: Vec<String>,
    /// The schema says that it takes parameters beyond those that it lists.
    is_open: bool,
}

impl Tool {
    pub(crate) fn new(tool: &Value) -> Result<Self> {
        let function = function(tool);
        let name = function["name"].as_str().filter(|name| !name.is_empty()).ok_or_else(|| {
            Error::chat("a tool has no name", r#"write it as {"type": "function", "function": {"name": ...}}"#)
        })?;
        let root = &function["parameters"];
        let schema = resolve(root, root);
        let properties = schema["properties"].as_object().into_iter().flatten();
        let mut resolver = TypeResolver::new(root);
        let types = properties.map(|(key, schema)| (key.clone(), resolver.of(schema))).collect();
        let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let is_open = schema.get("additionalProperties").is_some_and(|others| *others != false);
        Ok(Self { name: name.to_owned(), types, required: required.map(str::to_owned).collect(), is_open })
    }

    /// Whether the JSON object `arguments` has the required parameters, and only declared ones of the right types.
    pub(crate) fn accepts(&self, arguments: &str) -> bool {
        let Ok(Value::Object(given)) = serde_json::from_str(arguments) else { return false };
        let fits = |(key, value): (&String, &Value)| {
            self.types.get(key).map_or(self.is_open, |types| types.allows(&value.to_string()))
        };
        given.iter().all(fits) && self.required.iter().all(|key| given.contains_key(key))
    }

    pub(crate) fn types(&self, parameter: &str) -> TypeSet {
        self.types.get(parameter).copied().unwrap_or(TypeSet::ANY)
    }
}

/// The `function` object of a tool or a call. Some clients send it without the wrapper.
pub(crate) fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

/// The target of `schema`'s `$ref` within `root`, or else `schema` itself.
pub(crate) fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    // A reference is a URI fragment, but not every writer percent-encodes it.
    let find = |pointer: &str| {
        root.pointer(pointer).or_else(|| root.pointer(&percent_decode_str(pointer).decode_utf8_lossy()))
    };
    schema["$ref"].as_str().and_then(|target| find(target.strip_prefix('#')?)).unwrap_or(schema)
}

/// Finds the types that the subschemas of one schema allow.
pub(crate) struct TypeResolver<'a> {
    root: &'a Value,
    /// By reference, so that a large definition is read once however many parameters share it.
    cache: HashMap<&'a str, TypeSet>,
}

impl<'a> TypeResolver<'a> {
    pub(crate) fn new(root: &'a Value) -> Self {
        Self { root, cache: HashMap::new() }
    }

    pub(crate) fn of(&mut self, schema: &'a Value) -> TypeSet {
        self.at_depth(schema, 0)
    }

    fn at_depth(&mut self, schema: &'a Value, depth: usize) -> TypeSet {
        let list = |key| schema.get(key).map(|one| one.as_array().map_or(std::slice::from_ref(one), Vec::as_slice));
        if depth > MAX_DEPTH {
            TypeSet::ANY
        } else if *schema == false || schema.get("not") == Some(&json!({})) {
            TypeSet(0)
        } else if let Some(names) = list("type") {
            TypeSet::union(names.iter().filter_map(Value::as_str).map(TypeSet::named))
        } else if let Some(values) = list("enum").or(schema.get("const").map(std::slice::from_ref)) {
            TypeSet::union(values.iter().map(|value| TypeSet::of_json(&value.to_string())))
        } else if let Some(options) = ["anyOf", "oneOf", "allOf"].into_iter().find_map(list) {
            TypeSet::union(options.iter().map(|option| self.at_depth(option, depth + 1)))
        } else if let Some(target) = schema["$ref"].as_str() {
            if !self.cache.contains_key(target) {
                // A cycle of references sees this entry.
                self.cache.insert(target, TypeSet::ANY);
                let types = self.at_depth(resolve(schema, self.root), depth + 1);
                self.cache.insert(target, types);
            }
            self.cache[target]
        } else {
            TypeSet::ANY
        }
    }
}

/// A set of JSON's types.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct TypeSet(u8);

impl TypeSet {
    const NAMES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
    pub(crate) const STRING: Self = Self(1);
    pub(crate) const ANY: Self = Self(0x3f);

    /// An empty union allows any type.
    fn union(each: impl Iterator<Item = Self>) -> Self {
        each.reduce(|all, one| Self(all.0 | one.0)).unwrap_or(Self::ANY)
    }

    pub(crate) fn has_strings(self) -> bool {
        self.0 & Self::STRING.0 != 0
    }

    /// Its strings alone, or all but those. None if that leaves nothing.
    pub(crate) fn only(self, strings: bool) -> Option<Self> {
        Some(Self(self.0 & if strings { Self::STRING.0 } else { !Self::STRING.0 })).filter(|types| types.0 != 0)
    }

    /// Whether the JSON text `json` has one of these types.
    pub(crate) fn allows(self, json: &str) -> bool {
        self.0 & Self::of_json(json).0 != 0
    }

    fn named(name: &str) -> Self {
        let name = if name == "integer" { "number" } else { name };
        Self::NAMES.iter().position(|known| known.eq_ignore_ascii_case(name)).map_or(Self::ANY, |bit| Self(1 << bit))
    }

    fn of_json(json: &str) -> Self {
        Self::named(match json.bytes().next() {
            Some(b'"') => "string",
            Some(b't' | b'f') => "boolean",
            Some(b'n') => "null",
            Some(b'[') => "array",
            Some(b'{') => "object",
            _ => "number",
        })
    }
}
