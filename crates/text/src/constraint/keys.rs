//! The keys of a JSON object as terminals, for `expand`. No key can pass for another by the way that it is escaped.

use llguidance::derivre::{ExprRef, Regex, RegexAst, RegexBuilder};
use serde_json::Value;

use super::budget::Budget;
use super::notation::{literal, one_of};
use super::patterns::{self, Patterns, quoted};
use super::placeholders::Placeholders;

/// Any key, in its one spelling with no `\u` escape.
const ANY: &str = r#""(?:[^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*""#;
/// For proving that two groups of patterns are disjoint. Groups that need more are halved.
const MAX_FUEL: u64 = 20_000;

/// A key of `patternProperties`.
pub(super) struct Pattern<'a> {
    pub(super) source: &'a str,
    pub(super) automaton: Regex,
}

impl Pattern<'_> {
    fn regex(&self) -> RegexAst {
        quoted(RegexAst::SearchRegex(self.source.into()))
    }

    /// The keys that it matches, but for these.
    pub(super) fn terminal(&self, except: &[&str], placeholders: &mut Placeholders) -> String {
        placeholders.regex(without(self.regex(), except, &[]))
    }
}

pub(super) fn name(name: &str) -> String {
    literal(&Value::from(name).to_string())
}

/// The keys that are none of these.
pub(super) fn others(names: &[&str], patterns: &[Pattern], placeholders: &mut Placeholders) -> String {
    match (names, patterns) {
        ([], []) => format!("/{ANY}/"),
        (_, []) => format!("/{ANY}/ & ~{}", one_of(names.iter().copied().map(name))),
        _ => placeholders.regex(without(RegexAst::Regex(ANY.into()), names, patterns)),
    }
}

fn without(keys: RegexAst, names: &[&str], patterns: &[Pattern]) -> RegexAst {
    let names = names.iter().map(|&name| quoted(RegexAst::Literal(name.into())));
    let except = RegexAst::Or(names.chain(patterns.iter().map(Pattern::regex)).collect());
    RegexAst::And(vec![keys, RegexAst::Not(except.into())])
}

/// Fails if two of them may match one key. llguidance tries each pair, in time that grows with all of them.
pub(super) fn disjoint_patterns<'a>(sources: &[&'a str], budget: &Budget) -> Result<Vec<Pattern<'a>>, String> {
    let (mut all, mut patterns, mut expressions) = (Patterns::default(), Vec::new(), Vec::new());
    for &source in sources {
        let pattern = Pattern { source, automaton: patterns::search(source, budget)? };
        expressions.push((source, all.build(&pattern.regex(), budget)?));
        patterns.push(pattern);
    }
    check_within(&expressions, &all.builder, budget).map(|()| patterns)
}

type Group<'a> = [(&'a str, ExprRef)];

fn check_within(group: &Group, builder: &RegexBuilder, budget: &Budget) -> Result<(), String> {
    let (first, second) = group.split_at(group.len() / 2);
    if first.is_empty() {
        return Ok(());
    }
    check_within(first, builder, budget)?;
    check_within(second, builder, budget)?;
    check_between(first, second, builder, budget)
}

fn check_between(a: &Group, b: &Group, builder: &RegexBuilder, budget: &Budget) -> Result<(), String> {
    budget.spend(10 + builder.exprset().len() / 256)?;
    let any = |group: &Group| RegexAst::Or(group.iter().map(|&(_, regex)| RegexAst::ExprRef(regex)).collect());
    let mut copy = builder.clone();
    let both = copy.mk(&RegexAst::And(vec![any(a), any(b)])).and_then(|both| copy.into_regex_limited(both, MAX_FUEL));
    match (both.map(|mut both| both.always_empty()), a, b) {
        (Ok(true), ..) => Ok(()),
        (_, [(a, _)], [(b, _)]) => Err(format!("its patternProperties /{a}/ and /{b}/ may match the same key")),
        _ => {
            budget.spend(MAX_FUEL as usize / 32)?;
            let (longer, other) = if a.len() > b.len() { (a, b) } else { (b, a) };
            longer.chunks(longer.len().div_ceil(2)).try_for_each(|half| check_between(half, other, builder, budget))
        }
    }
}
