//! Builds a grammar in llguidance's dialect of Lark. Each method returns an expression to use in later rules.
//!
//! The lexer is greedy and never backtracks. So free text and the marker that ends it are one terminal, and a literal
//! that could be a prefix of another is kept short.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::Value;

use super::budget::Budget;
use super::expand::{self, expand};
use super::notation::{check_size, literal, with_options};
use super::placeholders::{Placeholders, Source};
use crate::syntax::{Marker, to_text};
use crate::tokenizer::Tokenizer;
use crate::vocabulary::SPECIAL;

/// A terminal for any text.
const ANY: &str = "/(?s:.*)/";

pub(super) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    budget: &'a Budget<'a>,
    text: String,
    placeholders: Placeholders,
    /// By their definitions, so that each is compiled once.
    names: HashMap<String, String>,
    error: Option<String>,
}

impl<'a> Lark<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, budget: &'a Budget<'a>) -> Self {
        let placeholders = Placeholders::default();
        Self { tokenizer, budget, text: String::new(), placeholders, names: HashMap::new(), error: None }
    }

    pub(super) fn finish(mut self, start: &str) -> Result<Source, String> {
        self.define("start", start);
        self.error.map_or(Ok(Source { text: self.text, placeholders: self.placeholders }), Err)
    }

    /// Whether the grammar is already too large or too slow to compile.
    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// JSON that matches a normalised `schema`. With `lenient`, unsupported keywords are ignored.
    pub(super) fn json(&mut self, schema: &Value, lenient: bool) -> String {
        if self.has_failed() {
            return literal("");
        }
        let whole = with_options(schema, lenient);
        let key = format!("%json {whole}");
        let name = self.names.get(&key).cloned().unwrap_or_else(|| {
            let (name, checkpoint) = (format!("r{}", self.names.len()), self.budget.checkpoint());
            let body = expand::is_needed(&whole, self.budget).and_then(|is_needed| match is_needed {
                true => expand(schema, lenient, &mut self.placeholders, self.budget),
                false => Ok(format!("{key}{checkpoint}")),
            });
            match body {
                Ok(body) => self.define(&name, &body),
                Err(cause) => self.fail(cause),
            }
            self.names.insert(key.clone(), name.clone());
            name
        });
        self.budget.spend(key.len() / 256).unwrap_or_else(|cause| self.fail(cause));
        name
    }

    pub(super) fn define(&mut self, name: &str, body: &str) {
        writeln!(self.text, "{name}: {body}").expect("a string grows");
        check_size(&self.text).unwrap_or_else(|cause| self.fail(cause));
    }

    fn fail(&mut self, cause: String) {
        self.error.get_or_insert(cause);
    }

    /// A name for a rule (`kind` is `r`) or a terminal (`T`) that is defined later.
    pub(super) fn reserve(&mut self, kind: char) -> String {
        let name = format!("{kind}{}", self.names.len());
        self.names.insert(name.clone(), String::new());
        name
    }

    pub(super) fn rule(&mut self, body: &str) -> String {
        self.named('r', body)
    }

    pub(super) fn terminal(&mut self, body: &str) -> String {
        self.named('T', body)
    }

    fn named(&mut self, kind: char, body: &str) -> String {
        let (key, name) = (format!("{kind} {body}"), format!("{kind}{}", self.names.len()));
        self.budget.spend(key.len() / 256).unwrap_or_else(|cause| self.fail(cause));
        self.names.get(&key).cloned().unwrap_or_else(|| {
            self.define(&name, body);
            self.names.insert(key, name.clone());
            name
        })
    }

    /// A marker, whose leading white space is optional.
    pub(super) fn marker(&self, marker: &[u8]) -> String {
        let (whitespace, rest) = marker.split_at(marker.len() - marker.trim_ascii_start().len());
        let (text, mut parts, mut done) = (to_text(rest), Vec::new(), 0);
        parts.extend((!whitespace.is_empty()).then(|| literal(&to_text(whitespace)) + "?"));
        for (token, offset) in self.tokenizer.find_special(&text) {
            parts.extend([literal(&text[done..offset]), format!("<[{token}]>")]);
            done = offset + self.tokenizer.bytes(token).len();
        }
        parts.push(literal(&text[done..]));
        parts.join(" ")
    }

    /// Optional text that contains none of `markers` and does not begin with the terminal `not_first`.
    pub(super) fn text(&mut self, markers: &[&Marker], not_first: Option<&str>) -> String {
        self.terminal(&format!("/(?s:.+)/{}", exclusions(markers, "", not_first))) + "?"
    }

    /// Like [`Self::text`], followed by `end`, which is one of the markers.
    pub(super) fn text_to(&mut self, end: &Marker, markers: &[&Marker], not_first: Option<&str>) -> String {
        // What comes before a special token belongs to the text's lexeme, which would not give it back.
        let (text, rest) = end.split_at(end.iter().position(|&byte| byte == SPECIAL).unwrap_or(end.len()));
        let start = match text {
            [] => self.text(markers, not_first),
            _ => self.terminal(&format!(
                "({ANY} {}){}",
                literal(&to_text(text)),
                exclusions(markers, "/(?s:.)/", not_first)
            )),
        };
        if rest.is_empty() { start } else { format!("{start} {}", self.marker(rest)) }
    }
}

/// Excludes text in which `then` follows one of `markers`. Markers with special tokens cannot occur in text.
fn exclusions(markers: &[&Marker], then: &str, not_first: Option<&str>) -> String {
    let textual = markers.iter().filter(|marker| !marker.contains(&SPECIAL));
    let anywhere = textual.map(|marker| format!(" & ~({ANY} {} {then} {ANY})", literal(&to_text(marker))));
    anywhere.chain(not_first.map(|first| format!(" & ~(({first}) {ANY})"))).collect()
}
