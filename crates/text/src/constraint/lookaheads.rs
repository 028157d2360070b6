//! Rewrites the lookaheads at the start of a pattern, which llguidance does not have.

use std::collections::{BTreeMap, BTreeSet};

use llguidance::regex_to_lark;
use regex_syntax::hir::{Class, Hir, HirKind};

use super::budget::Budget;
use super::patterns::search;
use super::regex::{CONTROLS, NOTHING, cost, range, take, translate};

/// Limits on the automaton of a negative lookahead, and on the regex that is made from it.
const MAX_STATES: usize = 32;
const MAX_BYTES: usize = 8 << 10;

/// Splits a translated `^(?=a)(?!b)c` into regexes with no lookahead, all of which must match. Zod's email addresses
/// and pydantic's decimals have this form. None for any other.
pub(super) fn split(regex: &str, budget: &Budget) -> Option<Vec<String>> {
    // The bytes of `text` that are in no group, with their offsets. A group's closing parenthesis is among them.
    fn top_level(text: &str) -> impl Iterator<Item = (usize, u8)> {
        let mut depth = 0;
        text.bytes().enumerate().filter(move |&(_, byte)| {
            depth += i32::from(byte == b'(') - i32::from(byte == b')');
            depth == 0
        })
    }
    let (mut rest, mut all) = (regex.strip_prefix('^')?, Vec::new());
    while rest.starts_with("(?=") || rest.starts_with("(?!") {
        let (end, _) = top_level(rest).next()?;
        let group = take(&mut rest, end + 1);
        let inner = format!("^(?:{}", &group[3..]);
        all.push(if group.starts_with("(?=") { inner } else { complement(&inner, budget)? });
    }
    all.push(format!("^{rest}"));
    (all.len() > 1 && !top_level(rest).any(|(_, byte)| byte == b'|')).then_some(all)
}

/// A regex for the texts in which `regex` finds no match: its automaton, inverted, with the states eliminated.
fn complement(regex: &str, budget: &Budget) -> Option<String> {
    budget.spend(cost(regex).saturating_mul(MAX_STATES)).ok()?;
    let mut bounds = BTreeSet::from([0, 1, 2, 0xd800, 0xe000, u32::from(char::MAX) + 1]);
    add_bounds(&regex_syntax::parse(&regex_to_lark(regex, "dw")).ok()?, &mut bounds);
    let bounds: Vec<_> = bounds.into_iter().collect();
    let mut automaton = search(regex, budget).ok()?;

    let (start, end) = (MAX_STATES, MAX_STATES + 1);
    let (mut states, mut edges) = (vec![automaton.initial_state()], BTreeMap::from([((start, 0), String::new())]));
    let mut from = 0;
    while let Some(&state) = states.get(from) {
        let mut classes = BTreeMap::<usize, String>::new();
        for (c, high) in bounds.windows(2).filter_map(|pair| Some((char::from_u32(pair[0])?, pair[1] - 1))) {
            // A class may have lost this one, so the automaton cannot tell that it is allowed.
            if c == CONTROLS[0] {
                continue;
            }
            let target = automaton.transition_bytes(state, c.to_string().as_bytes());
            let to = states.iter().position(|&known| known == target).unwrap_or(states.len());
            states.extend((to == states.len()).then_some(target));
            classes.entry(to).or_default().push_str(&range(c.into(), high));
        }
        if states.len() > MAX_STATES {
            return None;
        }
        edges.extend(classes.into_iter().map(|(to, members)| ((from, to), translate(&format!("[{members}]")))));
        edges.extend((!automaton.is_accepting(state)).then(|| ((from, end), String::new())));
        from += 1;
    }
    for state in (0..states.len()).rev() {
        let repeat = edges.remove(&(state, state)).map(|cycle| format!("(?:{cycle})*")).unwrap_or_default();
        let incoming: Vec<_> = edges.extract_if(.., |&(_, to), _| to == state).collect();
        let outgoing: Vec<_> = edges.extract_if(.., |&(from, _), _| from == state).collect();
        for ((from, _), before) in &incoming {
            for ((_, to), after) in &outgoing {
                let path = [before.as_str(), &repeat, after].concat();
                let path = edges.get(&(*from, *to)).map_or(path.clone(), |other| format!("(?:{other}|{path})"));
                edges.insert((*from, *to), Some(path).filter(|path| path.len() <= MAX_BYTES)?);
            }
        }
    }
    Some(format!("^{}$", edges.get(&(start, end)).map_or(NOTHING, String::as_str)))
}

/// Adds the code points at which the regex may begin to treat characters differently.
fn add_bounds(hir: &Hir, bounds: &mut BTreeSet<u32>) {
    let mut add = |low: char, high: char| bounds.extend([u32::from(low), u32::from(high) + 1]);
    match hir.kind() {
        HirKind::Literal(text) => String::from_utf8_lossy(&text.0).chars().for_each(|c| add(c, c)),
        HirKind::Class(Class::Unicode(class)) => class.iter().for_each(|range| add(range.start(), range.end())),
        other => other.subs().iter().for_each(|part| add_bounds(part, bounds)),
    }
}
