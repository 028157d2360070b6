//! Builds the regexes of strings and keys with a pattern, for `expand`.
//!
//! llguidance parses a pattern in one step, and expands a class such as `\p{L}` anew wherever it occurs. Here each
//! distinct class is expanded once, and the work can be cancelled at each.

use std::collections::{HashMap, HashSet};

use llguidance::derivre::{ExprRef, JsonQuoteOptions, Regex, RegexAst, RegexBuilder};
use regex_syntax::ast::{self, Ast, ClassBracketed, ClassSet, ClassSetBinaryOpKind, ClassSetItem};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};
use serde_json::{Map, Value};

use super::budget::Budget;
use super::constants;
use super::errors::summarize;
use super::regex::{self, CONTROLS, FUEL_PER_WORK, Outline};

/// For finding a text that a regex matches. llguidance allows as much.
const MAX_FUEL: u64 = 10_000;
/// What is added for each character that such a text must have. A mask's fuel would not last for more of them.
const FUEL_PER_CHARACTER: u64 = 300;
const MAX_CHARACTERS: usize = 1500;
/// A `minLength` for which [`MAX_FUEL`] is enough.
const SHORT: u64 = 20;
/// The ranges of a class that take one unit of work to merge with others, and to write as a regex.
const MERGED_RANGES: usize = 128;
const WRITTEN_RANGES: usize = 4;

/// The texts of `regex` as JSON strings. Only a control character may have a `\u` escape.
pub(super) fn quoted(regex: RegexAst) -> RegexAst {
    RegexAst::JsonQuote(regex.into(), JsonQuoteOptions::regular())
}

/// Whether the text of a schema has a pattern, and a `minLength` that llguidance might not find a match for.
pub(super) fn may_be_long(schema: &str) -> bool {
    let is_long = |after: &str| after.split([',', '}']).next().and_then(|min| min.parse().ok()) > Some(SHORT);
    schema.contains("\"pattern\":") && schema.split("\"minLength\":").skip(1).any(is_long)
}

/// The automaton of `regex`, whose texts have at least `min_len` characters, and in which a [`RegexAst::SearchRegex`]
/// holds a translated pattern.
fn automaton(regex: &RegexAst, min_len: usize, budget: &Budget) -> Result<Regex, String> {
    let mut patterns = Patterns::default();
    let expression = patterns.build(regex, budget)?;
    budget.spend(patterns.builder.exprset().len() / 8)?;
    let (before, more) = (patterns.builder.exprset().cost(), FUEL_PER_CHARACTER * min_len.min(MAX_CHARACTERS) as u64);
    let automaton = patterns.builder.into_regex_limited(expression, MAX_FUEL + more);
    let used = automaton.as_ref().map_or(more, |automaton| automaton.cost().saturating_sub(before + MAX_FUEL));
    budget.spend((used / FUEL_PER_WORK) as usize)?;
    automaton.map_err(|_| "a pattern is too complex: no text was found that matches it".into())
}

/// The automaton that searches a text for a translated pattern.
pub(super) fn search(pattern: &str, budget: &Budget) -> Result<Regex, String> {
    automaton(&RegexAst::SearchRegex(pattern.into()), 0, budget)
}

/// Removes the strings in a schema's `enum` or `const` that do not match a translated pattern.
pub(super) fn filter_constants(schema: &mut Map<String, Value>, pattern: &str, budget: &Budget) -> Result<(), String> {
    if !schema.contains_key("enum") && !schema.contains_key("const") {
        return Ok(());
    }
    let mut automaton = search(pattern, budget)?;
    // Once the budget has run out, the next charge fails too.
    constants::retain(schema, |value| {
        value.as_str().is_none_or(|text| regex::is_match(&mut automaton, text, budget) == Ok(true))
    });
    budget.spend(0)
}

/// What is added to a part of a pattern at its start and its end: any text, or none beside an anchor. None in the
/// middle of the pattern, where no anchor may be.
type Padding = [Option<ExprRef>; 2];

#[derive(Default)]
pub(super) struct Patterns {
    pub(super) builder: RegexBuilder,
    searches: HashMap<String, ExprRef>,
    /// By their text, and whether case is folded.
    classes: HashMap<(String, bool), ExprRef>,
    members: HashMap<(String, bool), ClassUnicode>,
    /// Classes that are written differently may still be equal.
    sets: HashMap<Vec<u64>, ExprRef>,
}

impl Patterns {
    /// A [`RegexAst::SearchRegex`] holds a translated pattern.
    pub(super) fn build(&mut self, regex: &RegexAst, budget: &Budget) -> Result<ExprRef, String> {
        let mut part = |part| self.build(part, budget).map(RegexAst::ExprRef);
        let regex = match regex {
            RegexAst::SearchRegex(pattern) => return self.search(pattern, budget),
            RegexAst::And(parts) => RegexAst::And(parts.iter().map(part).collect::<Result<_, _>>()?),
            RegexAst::Or(parts) => RegexAst::Or(parts.iter().map(part).collect::<Result<_, _>>()?),
            RegexAst::Not(inner) => RegexAst::Not(part(inner)?.into()),
            RegexAst::JsonQuote(inner, _) => quoted(part(inner)?),
            other => other.clone(),
        };
        self.add(regex, budget)
    }

    pub(super) fn is_empty(&mut self, regex: &RegexAst, min_len: usize, budget: &Budget) -> Result<bool, String> {
        let expression = self.build(regex, budget)?;
        Ok(!self.builder.exprset().is_positive(expression) && automaton(regex, min_len, budget)?.always_empty())
    }

    fn search(&mut self, pattern: &str, budget: &Budget) -> Result<ExprRef, String> {
        if let Some(&known) = self.searches.get(pattern) {
            return Ok(known);
        }
        budget.spend(pattern.len() / 8)?;
        let outline = Outline::parse(pattern)?;
        budget.spend(outline.nullable_cost())?;
        let any = self.class(r"[\x{0}-\x{10ffff}]", false, budget)?;
        let any = self.add(RegexAst::Repeat(RegexAst::ExprRef(any).into(), 0, u32::MAX), budget)?;
        let expression = self.part(&outline.hir, &outline, [Some(any); 2], budget)?;
        self.searches.insert(pattern.into(), expression);
        Ok(expression)
    }

    fn part(&mut self, hir: &Hir, outline: &Outline, padding: Padding, budget: &Budget) -> Result<ExprRef, String> {
        let [mut start, mut end] = padding;
        let mut part = |hir, padding| self.part(hir, outline, padding, budget).map(RegexAst::ExprRef);
        let regex = match hir.kind() {
            HirKind::Capture(group) => match outline.class(group) {
                Some((text, folds_case)) => RegexAst::ExprRef(self.class(text, folds_case, budget)?),
                None => return self.part(&group.sub, outline, padding, budget),
            },
            HirKind::Alternation(options) => {
                let options = options.iter().map(|option| part(option, padding)).collect::<Result<_, _>>()?;
                return self.add(RegexAst::Or(options), budget);
            }
            HirKind::Concat(parts) => {
                let starts = parts.iter().take_while(|part| *part.kind() == HirKind::Look(Look::Start)).count();
                let ends = parts.iter().rev().take_while(|part| *part.kind() == HirKind::Look(Look::End)).count();
                let side = |outer: Option<ExprRef>, distance, anchors| match distance {
                    0 => outer,
                    _ => outer.and((distance <= anchors).then_some(ExprRef::EMPTY_STRING)),
                };
                let padding = |at| [side(start, at, starts), side(end, parts.len() - 1 - at, ends)];
                let parts = parts.iter().enumerate().map(|(at, hir)| part(hir, padding(at)));
                let parts = parts.collect::<Result<_, _>>()?;
                return self.add(RegexAst::Concat(parts), budget);
            }
            HirKind::Look(Look::Start) if start.take().is_some() => RegexAst::EmptyString,
            HirKind::Look(Look::End) if end.take().is_some() => RegexAst::EmptyString,
            HirKind::Look(look) => {
                return Err(format!("a pattern has an assertion that is not supported there ({look:?})"));
            }
            HirKind::Empty => RegexAst::EmptyString,
            HirKind::Literal(text) => RegexAst::ByteLiteral(text.0.to_vec()),
            HirKind::Class(_) => RegexAst::ExprRef(self.set(characters(hir), budget)?),
            HirKind::Repetition(repeat) => {
                RegexAst::Repeat(part(&repeat.sub, [None; 2])?.into(), repeat.min, repeat.max.unwrap_or(u32::MAX))
            }
        };
        let [start, end] = [start, end].map(|padding| padding.map(RegexAst::ExprRef));
        self.add(RegexAst::Concat([start, Some(regex), end].into_iter().flatten().collect()), budget)
    }

    fn class(&mut self, text: &str, folds_case: bool, budget: &Budget) -> Result<ExprRef, String> {
        let key = (text.to_owned(), folds_case);
        if let Some(&known) = self.classes.get(&key) {
            return Ok(known);
        }
        let set = match &ast::parse::Parser::new().parse(text).map_err(|error| summarize(&error))? {
            Ast::ClassBracketed(class) => self.bracketed(class, &key, budget)?,
            _ => self.member(text, folds_case, budget)?,
        };
        self.set(set, budget).inspect(|&expression| _ = self.classes.insert(key, expression))
    }

    /// `whole` is the key of the outermost class.
    fn bracketed(&mut self, class: &ClassBracketed, whole: &(String, bool), budget: &Budget) -> Characters {
        let mut set = self.operation(&class.kind, whole, budget)?;
        if class.negated {
            set.negate();
        }
        Ok(set)
    }

    fn operation(&mut self, set: &ClassSet, whole: &(String, bool), budget: &Budget) -> Characters {
        let items = match set {
            ClassSet::Item(ClassSetItem::Union(union)) => &union.items,
            ClassSet::Item(item) => std::slice::from_ref(item),
            ClassSet::BinaryOp(op) => {
                let (mut left, right) =
                    (self.operation(&op.lhs, whole, budget)?, self.operation(&op.rhs, whole, budget)?);
                match op.kind {
                    ClassSetBinaryOpKind::Intersection => left.intersect(&right),
                    ClassSetBinaryOpKind::Difference => left.difference(&right),
                    ClassSetBinaryOpKind::SymmetricDifference => left.symmetric_difference(&right),
                }
                return Ok(left);
            }
        };
        let (mut union, mut seen) = (ClassUnicode::empty(), HashSet::new());
        for item in items {
            let text = &whole.0[item.span().start.offset..item.span().end.offset];
            union.union(&match item {
                _ if text.is_empty() || !seen.insert(text) => continue,
                ClassSetItem::Bracketed(class) => self.bracketed(class, whole, budget)?,
                _ => self.member(text, whole.1, budget)?,
            });
            budget.spend(union.ranges().len() / MERGED_RANGES)?;
        }
        Ok(union)
    }

    /// A character, a range or a property.
    fn member(&mut self, text: &str, folds_case: bool, budget: &Budget) -> Characters {
        let key = (text.to_owned(), folds_case);
        if let Some(known) = self.members.get(&key) {
            return Ok(known.clone());
        }
        let class = format!("{}[{text}]", if folds_case { "(?i)" } else { "" });
        let set = characters(&regex_syntax::parse(&class).map_err(|error| summarize(&error))?);
        budget.spend(if folds_case { regex::cost(&class) / 4 } else { 1 })?;
        self.members.insert(key, set.clone());
        Ok(set)
    }

    fn set(&mut self, mut set: ClassUnicode, budget: &Budget) -> Result<ExprRef, String> {
        let has = |c| set.iter().any(|range| (range.start()..=range.end()).contains(&c));
        if CONTROLS.into_iter().all(has) && !(has('"') && has('\\')) {
            set.difference(&ClassUnicode::new([ClassUnicodeRange::new('\x01', '\x01')]));
        }
        let key = Vec::from_iter(set.iter().map(|range| u64::from(range.start()) << 32 | u64::from(range.end())));
        if let Some(&known) = self.sets.get(&key) {
            return Ok(known);
        }
        budget.spend(2 + key.len() / WRITTEN_RANGES)?;
        let expression = self.builder.mk_regex(&Hir::class(Class::Unicode(set)).to_string());
        expression.map_err(|error| summarize(&error)).inspect(|&expression| _ = self.sets.insert(key, expression))
    }

    fn add(&mut self, regex: RegexAst, budget: &Budget) -> Result<ExprRef, String> {
        let before = self.builder.exprset().cost() / FUEL_PER_WORK;
        let expression = self.builder.mk(&regex).map_err(|error| summarize(&error))?;
        budget.spend((self.builder.exprset().cost() / FUEL_PER_WORK - before) as usize).map(|()| expression)
    }
}

type Characters = Result<ClassUnicode, String>;

/// Those of a parsed class, which is a literal if it has only one.
fn characters(class: &Hir) -> ClassUnicode {
    match class.kind() {
        HirKind::Class(Class::Unicode(set)) => set.clone(),
        HirKind::Class(Class::Bytes(set)) => set.to_unicode_class().unwrap_or(ClassUnicode::empty()),
        HirKind::Literal(text) => {
            ClassUnicode::new(String::from_utf8_lossy(&text.0).chars().map(|c| ClassUnicodeRange::new(c, c)))
        }
        _ => ClassUnicode::empty(),
    }
}

#[cfg(test)]
mod tests {
    use llguidance::regex_to_lark;

    use super::*;

    #[test]
    fn a_search_finds_what_that_of_llguidance_does() {
        let pieces = ["", "^", "$", "|", "a", "(?i)", r"[^\d\p{Lt}a]", r"[\sk-m]+", "(^b|a$)", "(?i:[K])?"];
        let letters = ["", "a", "b", "A", "\u{212a}", "1"];
        let texts = Vec::from_iter(letters.iter().flat_map(|first| letters.map(|second| [first, second].concat())));
        for n in 0..1000 {
            let pattern = regex::translate(&[n / 100, n / 10 % 10, n % 10].map(|at| pieces[at]).concat());
            let mut builder = RegexBuilder::new();
            let expected = builder.mk_regex_for_serach(&regex_to_lark(&pattern, "dw")).map(|e| builder.into_regex(e));
            let [found, expected] = [search(&pattern, &Budget::new(None)).ok(), expected.ok()].map(|automaton| {
                automaton.map(|mut automaton| Vec::from_iter(texts.iter().filter(|text| automaton.is_match(text))))
            });
            assert_eq!(found, expected, "{pattern}");
        }
    }
}
