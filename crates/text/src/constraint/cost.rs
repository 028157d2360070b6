//! Estimates the work of compiling a normalised JSON Schema.
//!
//! llguidance intersects schemas by copying them, so a few kilobytes of references can grow to terabytes. This walks
//! the tree that it would build, without building it, until the budget runs out.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::budget::Budget;
use super::{patterns, regex};
use crate::tools::resolve;

/// llguidance gives up on deeper intersections too.
const MAX_DEPTH: usize = 256;
/// The work of one copy of a node, and of one member of an object that is written out many times.
const NODE_WORK: usize = 2;
const MEMBER_WORK: usize = 30;
/// The work of compiling the regex of a `format`.
const FORMAT_WORK: usize = 150;
/// The work of finding a string that fits both a regex and a length, or two regexes.
const SEARCH_WORK: usize = 100;

pub(super) fn charge(schema: &Value, budget: &Budget) -> Result<(), String> {
    let walk = Walk { root: schema, budget };
    let definitions = entries(schema, "$defs").map(|(_, definition)| definition);
    definitions.chain([schema]).try_for_each(|part| walk.intersection(vec![part], Vec::new(), 0))
}

fn entries<'a>(schema: &'a Value, key: &str) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
    schema[key].as_object().into_iter().flatten()
}

/// Whether `schema` is absent, a boolean or empty, so that intersecting with it copies nothing.
fn is_trivial(schema: &Value) -> bool {
    schema.as_object().is_none_or(Map::is_empty)
}

/// The schemas of an array's first items, in either draft's spelling.
pub(super) fn prefix(schema: &Value) -> &[Value] {
    schema["prefixItems"].as_array().or(schema["items"].as_array()).map_or(&[], Vec::as_slice)
}

pub(super) fn item(schema: &Value, index: usize) -> &Value {
    prefix(schema).get(index).unwrap_or(&schema[if schema["items"].is_array() { "additionalItems" } else { "items" }])
}

/// Whether `schema` does more than combine other schemas.
fn has_own_keywords(schema: &Value) -> bool {
    let mut keys = schema.as_object().into_iter().flat_map(Map::keys);
    keys.any(|key| !key.starts_with('$') && !["allOf", "anyOf", "x-guidance"].contains(&key.as_str()))
}

struct Walk<'a> {
    root: &'a Value,
    budget: &'a Budget<'a>,
}

impl<'a> Walk<'a> {
    /// Charges for the intersection of all these schemas. Those in `merged` have had their operands listed.
    fn intersection(&self, mut open: Vec<&'a Value>, mut merged: Vec<&'a Value>, depth: usize) -> Result<(), String> {
        self.budget.spend(open.len() / 16)?;
        open.retain(|schema| !is_trivial(schema));
        if open.is_empty() && merged.is_empty() {
            return Ok(());
        } else if depth > MAX_DEPTH {
            return Err("it intersects recursive references".into());
        }
        while let Some(schema) = open.pop() {
            self.budget.spend(NODE_WORK + (open.len() + merged.len()) / 16)?;
            if merged.iter().any(|&other| std::ptr::eq(other, schema)) {
                continue;
            }
            merged.push(schema);
            open.extend(schema["allOf"].as_array().into_iter().flatten().filter(|part| !is_trivial(part)));
            let options = schema["anyOf"].as_array();
            // A reference that is intersected with nothing is not copied.
            let is_alone = || open.is_empty() && options.is_none() && !merged.iter().copied().any(has_own_keywords);
            if schema.get("$ref").is_some() && !is_alone() {
                open.push(resolve(schema, self.root));
            }
            if let Some(options) = options {
                let with = |option| [&open[..], &[option]].concat();
                return options
                    .iter()
                    .try_for_each(|option| self.intersection(with(option), merged.clone(), depth + 1));
            }
        }
        // The rest of the intersection is copied for each value of an enum.
        let before = self.budget.spent();
        self.keywords(&merged)?;
        self.children(&merged, depth + 1)?;
        let rest = self.budget.spent() - before;
        let enums = merged.iter().filter_map(|schema| schema.get("enum").or(schema.get("const")));
        let mut copies = 1usize;
        for values in enums {
            let len = values.as_array().map_or(1, Vec::len);
            self.budget.spend(copies.saturating_mul(len * (rest + 1) + values.to_string().len() / 8))?;
            copies = copies.max(len);
        }
        Ok(())
    }

    fn keywords(&self, merged: &[&Value]) -> Result<(), String> {
        let all = |key| merged.iter().flat_map(move |schema| entries(schema, key));
        for schema in merged {
            let format = if schema["format"].is_string() { FORMAT_WORK } else { 0 };
            self.budget.spend(schema["pattern"].as_str().map_or(0, regex::cost).saturating_add(format))?;
        }
        let count =
            |keys: &[&str]| merged.iter().flat_map(|schema| keys.iter().filter_map(|key| schema.get(key))).count();
        let regexes = count(&["pattern", "format"]);
        self.budget.spend(if regexes > 0 && regexes + count(&["minLength", "maxLength"]) > 1 {
            SEARCH_WORK
        } else {
            0
        })?;
        // Each pair of key patterns is proved disjoint, in time that grows with all of them.
        let patterns: Vec<_> = all("patternProperties").map(|(pattern, _)| regex::cost(pattern)).collect();
        let (total, pairs) = (patterns.iter().sum::<usize>(), patterns.len() * patterns.len().saturating_sub(1) / 2);
        // That is done again for each schema that they are intersected with.
        self.budget.spend((total + pairs * (5 + total / 400)).saturating_mul(merged.len()))?;
        let properties = all("properties").count();
        let required = merged.iter().filter_map(|schema| schema["required"].as_array()).flatten();
        let listed = required.clone().count();
        self.budget.spend(listed + properties.max(listed).pow(2) / 100)?;
        // A closed object with a limit on its size is written out once for each optional property.
        let required: BTreeSet<_> = required.filter_map(Value::as_str).collect();
        let limits = |key| merged.iter().filter_map(move |schema| schema[key].as_u64());
        let members = match (limits("minProperties").max(), limits("maxProperties").min()) {
            _ if !merged.iter().any(|schema| schema["additionalProperties"] == false) => 0,
            (_, Some(max)) if max == required.len() as u64 + 1 => required.len() + 1,
            (Some(min), None) if min == required.len() as u64 + 1 => properties,
            _ => 0,
        };
        let optional = all("properties").filter(|(name, _)| !required.contains(name.as_str())).count();
        self.budget.spend(optional * members * MEMBER_WORK)
    }

    fn children(&self, merged: &[&'a Value], depth: usize) -> Result<(), String> {
        let walk = |parts: Vec<&'a Value>| self.intersection(parts, Vec::new(), depth);
        let all = |key| merged.iter().flat_map(move |schema| entries(schema, key));
        let mut patterns: Vec<_> = all("patternProperties")
            .filter_map(|(pattern, part)| Some((patterns::search(pattern, self.budget).ok()?, part)))
            .collect();
        for name in all("properties").map(|(name, _)| name).collect::<BTreeSet<_>>() {
            self.budget.spend(patterns.len() / 4)?;
            let own =
                merged.iter().map(|schema| schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]));
            let mut parts: Vec<_> = own.collect();
            for (automaton, part) in &mut patterns {
                parts.extend(regex::is_match(automaton, name, self.budget)?.then_some(*part));
            }
            walk(parts)?;
        }
        let others: Vec<_> = merged.iter().map(|schema| &schema["additionalProperties"]).collect();
        for (index, schema) in merged.iter().enumerate() {
            let with = |part| [&others[..index], &[part], &others[index + 1..]].concat();
            entries(schema, "patternProperties").try_for_each(|(_, part)| walk(with(part)))?;
        }
        walk(others)?;
        let len = merged.iter().map(|schema| prefix(schema).len()).max().unwrap_or(0);
        (0..=len).try_for_each(|index| walk(merged.iter().map(|schema| item(schema, index)).collect()))
    }
}
