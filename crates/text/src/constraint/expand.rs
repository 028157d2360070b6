//! Writes the objects, arrays and unions of a normalised JSON Schema as Lark, and leaves llguidance only its scalars.
//!
//! This is for schemas that llguidance would be slow to compile whole. It copies what it intersects, and compares all
//! pairs of `patternProperties`. Here each intersection is one rule however often it is used, and the work can be
//! cancelled at each. It is also for schemas with a `multipleOf`, whose numbers Dwell builds itself, as it does the
//! strings with a pattern, and for those with a class that llguidance would escape wrongly.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use llguidance::derivre::RegexAst;
use serde_json::{Map, Value, json};

use super::budget::Budget;
use super::multiples::{self, Multiples};
use super::notation::{WHITE_SPACE, check_size, literal, one_of, with_options};
use super::placeholders::Placeholders;
use super::{cost, keys, patterns, regex, stages};
use crate::tools::resolve;

/// llguidance recurses through rules. A member of an object or an array is one deeper than the one before it.
const MAX_DEPTH: usize = 12_000;
const LEVEL_DEPTH: usize = 4;

/// A rule's name, or None if no value fits.
type Rule = Result<Option<String>, String>;

/// Whether llguidance cannot be given `schema` whole. If it can, that is charged for.
pub(super) fn is_needed(schema: &Value, budget: &Budget) -> Result<bool, String> {
    let text = schema.to_string();
    Ok(multiples::occur_in(schema)
        || regex::names_controls(&text)
        || patterns::may_be_long(&text)
        // Many small schemas may have the same Unicode properties, which llguidance would expand for each.
        || (budget.is_slow() && regex::properties_in(&text) > 0)
        || !budget.is_one_piece(|piece| cost::charge(schema, piece))?)
}

/// A nested grammar for `schema`. With `lenient`, unsupported keywords are ignored.
pub(super) fn expand(
    schema: &Value,
    lenient: bool,
    placeholders: &mut Placeholders,
    budget: &Budget,
) -> Result<String, String> {
    let mut top = schema.clone();
    top.as_object_mut().into_iter().for_each(|fields| fields.retain(|key, _| key != "$defs" && key != "$schema"));
    let mut writer =
        Writer { root: schema, lenient, placeholders, budget, text: String::new(), names: 0, known: HashMap::new() };
    let start = writer.value(vec![top], 0)?.ok_or("no value matches it")?;
    // With the same white space as in its scalars, llguidance reads all of it with one lexer.
    let options = format!("%llguidance {{\"ignore_once\": true}}\n%ignore /{WHITE_SPACE}/");
    Ok(format!("%lark {{\n{options}\nstart: {start}\n{}}}", writer.text))
}

struct Writer<'a> {
    root: &'a Value,
    lenient: bool,
    placeholders: &'a mut Placeholders,
    budget: &'a Budget<'a>,
    text: String,
    names: usize,
    /// By the text of the schemas that are intersected.
    known: HashMap<String, Option<String>>,
}

impl Writer<'_> {
    /// The values that match all of `parts`.
    fn value(&mut self, mut parts: Vec<Value>, depth: usize) -> Rule {
        let (mut key, mut seen) = (String::new(), HashSet::new());
        parts.retain(|part| {
            let text = part.to_string();
            let counts = !["null", "true", "{}"].contains(&text.as_str()) && seen.insert(text.clone());
            key += if counts { &text } else { "" };
            counts
        });
        self.budget.spend(2 + key.len() / 64)?;
        if let Some(known) = self.known.get(&key) {
            return Ok(known.clone());
        } else if parts.contains(&false.into()) {
            return Ok(None);
        } else if let Some(part) = parts.iter().find(|part| !part.is_object()) {
            return Err(format!("it has {part} in place of a schema"));
        } else if depth > MAX_DEPTH {
            return Err("it is nested too deep through its references".into());
        }
        let name = self.name('r');
        self.known.insert(key.clone(), Some(name.clone()));
        let options = self.options(parts, depth + LEVEL_DEPTH)?;
        let is_empty = options.is_empty();
        self.define(&name, &if is_empty { format!("/{}/", regex::NOTHING) } else { options.join(" | ") })?;
        self.known.extend(is_empty.then_some((key, None)));
        Ok((!is_empty).then_some(name))
    }

    fn options(&mut self, mut parts: Vec<Value>, depth: usize) -> Result<Vec<String>, String> {
        let mut options = Vec::new();
        let operator = parts.iter_mut().enumerate().find_map(|(at, part)| Some((at, take_operator(part, self.root)?)));
        if let Some((at, (is_after_properties, union))) = operator {
            let (before, after) = parts.split_at(at + usize::from(is_after_properties));
            for operands in union {
                options.extend(self.value([before, &operands, after].concat(), depth)?);
            }
            return Ok(options);
        }
        let has_type = |kinds: &[&str]| {
            parts.iter().all(|part| match &part["type"] {
                _ if part.get("enum").or(part.get("const")).is_some() => false,
                Value::Array(listed) => kinds.iter().any(|kind| listed.iter().any(|listed| listed == kind)),
                only => only.is_null() || kinds.iter().any(|kind| only == kind),
            })
        };
        let [objects, arrays, strings] = ["object", "array", "string"].map(|kind| has_type(&[kind]));
        let numbers = has_type(&["integer", "number"]);
        let multiples = Multiples::of(&parts, numbers && !has_type(&["number"]))?;
        multiples.iter().for_each(|multiples| parts.iter_mut().for_each(|part| multiples.take_from(part)));
        let patterns = self.take_patterns(&mut parts)?;
        let (multiples, patterns) = (multiples.filter(|_| numbers), patterns.filter(|_| strings));
        let mut scalars = Vec::new();
        if objects || arrays || multiples.is_some() || patterns.is_some() {
            scalars.extend(["null", "boolean"]);
            scalars.extend(multiples.is_none().then_some("number"));
            scalars.extend(patterns.is_none().then_some("string"));
        }
        options.extend(self.scalar(&parts, &scalars)?);
        let multiples = multiples.filter(|multiples| !multiples.is_empty());
        options.extend(multiples.map(|multiples| self.placeholders.number(multiples)));
        if let Some(patterns) = patterns {
            options.extend(self.string(patterns, &parts)?);
        }
        options.extend(if objects { self.object(&parts, depth)? } else { None });
        options.extend(if arrays { self.array(&parts, depth)? } else { None });
        Ok(options)
    }

    /// Removes the patterns of `parts`, and the constants that do not match them. None if there are no patterns, or if
    /// there is also a `format`, whose regex only llguidance has.
    fn take_patterns(&self, parts: &mut [Value]) -> Result<Option<Vec<RegexAst>>, String> {
        let all = Vec::from_iter(parts.iter().filter_map(|part| part["pattern"].as_str()).map(str::to_owned));
        if all.is_empty() || parts.iter().any(|part| part.get("format").is_some()) {
            return Ok(None);
        }
        for fields in parts.iter_mut().filter_map(Value::as_object_mut) {
            fields.retain(|key, value| key != "pattern" || !value.is_string());
            all.iter().try_for_each(|pattern| patterns::filter_constants(fields, pattern, self.budget))?;
        }
        Ok(Some(all.into_iter().map(RegexAst::SearchRegex).collect()))
    }

    /// The strings that match all of `regexes`, and the lengths of `parts`.
    fn string(&mut self, mut regexes: Vec<RegexAst>, parts: &[Value]) -> Rule {
        let lengths = bounds(parts, "minLength", "maxLength");
        match lengths {
            (0, None) => {}
            (min, Some(max)) if min > max => return Ok(None),
            (min, max) => {
                let max = max.map(|max| max.to_string()).unwrap_or_default();
                regexes.push(RegexAst::SearchRegex(format!("^(?s:.){{{min},{max}}}$")));
            }
        }
        let regex = RegexAst::And(regexes);
        let is_empty = self.placeholders.is_empty(&regex, lengths.0, self.budget)?;
        Ok((!is_empty).then(|| self.placeholders.regex(patterns::quoted(regex))))
    }

    /// llguidance sees every keyword that is not a well-formed subschema, and so refuses what it would in the whole. It is
    /// held to `types`, if there are any.
    fn scalar(&mut self, parts: &[Value], types: &[&str]) -> Rule {
        let is_structure = |key: &str, value: &Value| match key {
            "properties" | "patternProperties" => value.is_object(),
            "prefixItems" => value.is_array(),
            "required" => value.as_array().is_some_and(|names| names.iter().all(Value::is_string)),
            _ => ["additionalProperties", "items", "additionalItems"].contains(&key),
        };
        let own = |part: &Value| {
            let fields = part.as_object().into_iter().flatten().filter(|(key, value)| !is_structure(key, value));
            fields.map(|(key, value)| (key, value.clone())).collect::<Value>()
        };
        let scalars = (!types.is_empty()).then(|| json!({"type": types}));
        let schema =
            with_options(&json!({"allOf": Vec::from_iter(parts.iter().map(own).chain(scalars))}), self.lenient);
        let body = format!("%json {schema}");
        if let Some(known) = self.known.get(&body) {
            return Ok(known.clone());
        }
        cost::charge(&schema, self.budget)?;
        let name = match stages::try_schema(schema, self.budget)? {
            Ok(()) => Some(self.rule('r', &format!("{body}{}", self.budget.checkpoint()))?),
            Err(cause) if cause.starts_with("Unsatisfiable schema") => None,
            Err(cause) => return Err(cause),
        };
        self.known.insert(body, name.clone());
        Ok(name)
    }

    fn object(&mut self, parts: &[Value], depth: usize) -> Rule {
        let keys_of =
            |key| parts.iter().filter_map(move |part| part[key].as_object()).flat_map(Map::keys).map(String::as_str);
        let required = parts.iter().filter_map(|part| part["required"].as_array()).flatten().filter_map(Value::as_str);
        let names = unique(keys_of("properties").chain(required.clone()));
        let required: HashSet<_> = required.collect();
        let mut patterns = keys::disjoint_patterns(&unique(keys_of("patternProperties")), self.budget)?;
        let mut matched = vec![Vec::new(); patterns.len()];
        let schemas = |name: Option<&str>, pattern: Option<&str>| {
            let of_part = |part: &Value| {
                let own =
                    [("properties", name), ("patternProperties", pattern)].map(|(kind, key)| part[kind].get(key?));
                let own = Vec::from_iter(own.into_iter().flatten().cloned());
                if own.is_empty() { vec![part["additionalProperties"].clone()] } else { own }
            };
            Vec::from_iter(parts.iter().flat_map(of_part))
        };
        let mut members = Vec::new();
        for &name in &names {
            self.budget.spend(parts.len() / 4 + patterns.len() / 16)?;
            let mut source = None;
            for (pattern, matched) in patterns.iter_mut().zip(&mut matched) {
                if regex::is_match(&mut pattern.automaton, name, self.budget)? {
                    matched.push(name);
                    source = Some(pattern.source);
                }
            }
            match self.value(schemas(Some(name), source), depth + members.len())? {
                Some(value) => members.push((format!(r#"{} ":" {value}"#, keys::name(name)), required.contains(name))),
                None if required.contains(name) => return Ok(None),
                None => {}
            }
        }
        let mut others = Vec::new();
        for pattern in patterns.iter().zip(&matched).map(Some).chain([None]) {
            let source = pattern.map(|(pattern, _)| pattern.source);
            if let Some(value) = self.value(schemas(None, source), depth + members.len())? {
                let key = match pattern {
                    Some((pattern, names)) => pattern.terminal(names, self.placeholders),
                    None => keys::others(&names, &patterns, self.placeholders),
                };
                others.push(format!(r#"{} ":" {value}"#, self.rule('T', &key)?));
            }
        }
        let other = (!others.is_empty()).then(|| self.rule('r', &others.join(" | "))).transpose()?;
        let (mut min, mut max) = bounds(parts, "minProperties", "maxProperties");
        // Each count needs rules of its own, so llguidance counts no more than one optional property.
        if members.len() > required.len() && max.unwrap_or(0).max(min) > required.len() + 1 {
            if !self.lenient {
                return Err("minProperties and maxProperties can count only one optional property".into());
            }
            (min, max) = (0, None);
        }
        Ok(self.members(&members, other, min, max)?.map(|members| format!(r#""{{" {members} "}}""#)))
    }

    /// The members in their order, each with whether it is required, and then any `other` ones: `min` to `max` in all.
    fn members(&mut self, members: &[(String, bool)], other: Option<String>, min: usize, max: Option<usize>) -> Rule {
        // Counts beyond this one need not be told apart.
        let top = max.unwrap_or(min.max(1));
        let mut fewest = members.iter().filter(|(_, is_required)| *is_required).count();
        if max.is_some_and(|max| max < fewest.max(min)) {
            return Ok(None);
        }
        let counts = |fewest: usize, most: usize| fewest.min(top)..=most.min(top);
        // From the last member back: the rest of the object, by how many members have been written.
        let mut rest = HashMap::new();
        for count in counts(fewest, members.len()) {
            rest.extend(repeated(other.as_deref(), count, min, max).map(|others| (count, others)));
        }
        for (at, (member, is_required)) in members.iter().enumerate().rev() {
            fewest -= usize::from(*is_required);
            let later = std::mem::take(&mut rest);
            for count in counts(fewest, at) {
                let with = later.get(&if max.is_some() { count + 1 } else { top.min(count + 1) });
                let with = with.map(|later| format!("{}{member} {later}", comma(count)));
                let options =
                    Vec::from_iter(with.into_iter().chain(later.get(&count).filter(|_| !is_required).cloned()));
                if !options.is_empty() {
                    rest.insert(count, self.rule('r', &options.join(" | "))?);
                }
            }
        }
        Ok(rest.remove(&0))
    }

    fn array(&mut self, parts: &[Value], depth: usize) -> Rule {
        let (min, max) = bounds(parts, "minItems", "maxItems");
        let items = |index| Vec::from_iter(parts.iter().map(|part| cost::item(part, index).clone()));
        let (len, mut prefix) = (parts.iter().map(|part| cost::prefix(part).len()).max().unwrap_or(0), Vec::new());
        let mut other = None;
        for index in 0..max.unwrap_or(usize::MAX).min(len + 1) {
            let Some(item) = self.value(items(index), depth + index)? else { break };
            if index < len { prefix.push(item) } else { other = Some(item) }
        }
        let mut rest = repeated(other.as_deref(), prefix.len(), min, max);
        for (count, item) in prefix.iter().enumerate().rev() {
            let with = rest.map(|rest| format!("{}{item} {rest}", comma(count)));
            let options = Vec::from_iter(with.into_iter().chain((count >= min).then(|| literal(""))));
            rest = (!options.is_empty()).then(|| self.rule('r', &one_of(options))).transpose()?;
        }
        Ok(rest.map(|items| format!(r#""[" {items} "]""#)))
    }

    fn name(&mut self, kind: char) -> String {
        self.names += 1;
        format!("{kind}{}", self.names)
    }

    fn rule(&mut self, kind: char, body: &str) -> Result<String, String> {
        let name = self.name(kind);
        self.define(&name, body).map(|()| name)
    }

    fn define(&mut self, name: &str, body: &str) -> Result<(), String> {
        writeln!(self.text, "{name}: {body}").expect("a string grows");
        check_size(&self.text).and_then(|()| self.budget.spend(2))
    }
}

/// Removes the first keyword that combines other schemas, and gives it as a union of intersections. The flag says
/// whether the schema's own properties come before those.
fn take_operator(schema: &mut Value, root: &Value) -> Option<(bool, Vec<Vec<Value>>)> {
    let is_scalar = |value: &Value| !value.is_object() && !value.is_array();
    let (at, key, union) = schema.as_object()?.iter().enumerate().find_map(|(at, (key, value))| {
        let union = match (key.as_str(), value) {
            ("$ref", _) => vec![vec![resolve(schema, root).clone()]],
            ("allOf", Value::Array(parts)) => vec![parts.clone()],
            ("anyOf", Value::Array(options)) => options.iter().map(|option| vec![option.clone()]).collect(),
            ("const", _) if !is_scalar(value) => vec![vec![constant(value)]],
            ("enum", Value::Array(values)) if !values.iter().all(is_scalar) => {
                let (scalars, others): (Vec<_>, Vec<_>) = values.iter().partition(|value| is_scalar(value));
                others.into_iter().map(constant).chain([json!({"enum": scalars})]).map(|part| vec![part]).collect()
            }
            _ => return None,
        };
        Some((at, key.clone(), union))
    })?;
    let fields = schema.as_object_mut()?;
    fields.shift_remove(&key);
    Some((fields.keys().take(at).any(|key| key == "properties"), union))
}

fn constant(value: &Value) -> Value {
    match value {
        Value::Array(items) => {
            let prefix: Value = items.iter().map(constant).collect();
            json!({"type": "array", "prefixItems": prefix, "minItems": items.len(), "items": false})
        }
        Value::Object(fields) => {
            let properties: Value = fields.iter().map(|(key, value)| (key, constant(value))).collect();
            let required = Vec::from_iter(fields.keys());
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
        }
        scalar => json!({"const": scalar}),
    }
}

fn unique<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = HashSet::new();
    names.filter(|&name| seen.insert(name)).collect()
}

fn bounds(parts: &[Value], min: &str, max: &str) -> (usize, Option<usize>) {
    let all = |key| parts.iter().filter_map(move |part| Some(part[key].as_u64()?.min(i32::MAX as u64 - 1) as usize));
    (all(min).max().unwrap_or(0), all(max).min())
}

/// What comes before an item that follows `count` others.
fn comma(count: usize) -> &'static str {
    if count > 0 { r#""," "# } else { "" }
}

/// After `count` items, as many of `item` as make `min` to `max`. None if that cannot be.
fn repeated(item: Option<&str>, count: usize, min: usize, max: Option<usize>) -> Option<String> {
    let (min, max) = (min.saturating_sub(count), max.map(|max| max - count));
    let Some(item) = item.filter(|_| max.is_none_or(|max| max >= min.max(1))) else {
        return (min == 0).then(|| literal(""));
    };
    let more = match max {
        Some(1) => String::new(),
        _ => format!(
            r#"("," {item}){{{},{}}}"#,
            min.saturating_sub(1),
            max.map(|max| (max - 1).to_string()).unwrap_or_default()
        ),
    };
    Some(format!("({}{item} {more}){}", comma(count), if min == 0 { "?" } else { "" }))
}
