//! Translates JSON Schema's regular expressions (ECMA-262) to llguidance's (Rust's, with no look-around).
//!
//! Rust's own syntax, which pydantic's patterns use, is kept where ECMA-262 has no use for it: `\A`, `\z`, `(?i)`,
//! `\x{41}` and `[[:alpha:]]`.

use std::collections::BTreeSet;

use llguidance::derivre::Regex;
use llguidance::regex_to_lark;
use regex_syntax::hir::{Capture, Hir, HirKind};

use super::budget::{Budget, MAX_WORK};
use super::errors::summarize;

/// `[^\s\S]` would be slow to fold by case.
pub(super) const NOTHING: &str = "[a&&b]";
const WHITE_SPACE: &str = r"[\s\x{feff}]--\x{85}";

/// A set of characters, in which the last bit stands for all beyond ASCII too.
pub(super) type CharSet = u128;
const QUOTE: CharSet = 1 << b'"';
const BACKSLASH: CharSet = 1 << b'\\';
/// In JSON, llguidance adds `"` and `\` to a set that has every control character, or all but the line feed, and it
/// makes one set of alternatives. So a class with these loses the first, unless it has `"` and `\` anyway.
pub(super) const CONTROLS: [char; 2] = ['\x01', '\x02'];

/// Where the letters that have cases are. Only speed depends on this.
const CASED_BLOCKS: [[u32; 2]; 6] =
    [[0, 0x2e00], [0xa640, 0xabc0], [0xfb00, 0xff60], [0x10400, 0x118e0], [0x16e40, 0x16f00], [0x1e900, 0x1e950]];
/// A class with more is written as a union of classes.
const MAX_MEMBERS: usize = 512;

/// The lexer's fuel that takes as long as one unit of a [`Budget`].
pub(super) const FUEL_PER_WORK: u64 = 8;

/// llguidance's work on a translated regex. A Unicode class is slow to expand, and a wide class to fold by case.
pub(super) fn cost(regex: &str) -> usize {
    let folds_case = regex.split('(').skip(1).any(|group| sets_flag(group, 'i'));
    let properties = properties_in(regex);
    let folded = if folds_case { 100 * properties + 30 * regex.matches(r"-\x{").count() } else { 0 };
    let work = 20 + regex.len() / 2 + 150 * properties + folded;
    let outline = (work <= MAX_WORK).then(|| Outline::parse(regex).ok()).flatten();
    work.saturating_add(outline.map_or(0, |outline| {
        // Distinct classes are the slowest, and nothing stops it between those of one regex. So this keeps them few.
        let distinct = BTreeSet::from_iter(outline.classes.iter().filter(|class| properties_in(class) > 0));
        outline.nullable_cost().saturating_add(distinct.len().pow(2))
    }))
}

/// The Unicode properties in the text of a regex, or of a normalised schema.
pub(super) fn properties_in(text: &str) -> usize {
    text.matches(r"\p").count() + text.matches(r"\P").count()
}

/// Whether such a text names a class that may have [`CONTROLS`], which [`translate`] does not see into.
pub(super) fn names_controls(text: &str) -> bool {
    [r"\P", r"\pC", r"\p{C}", r"\p{Cc}", "[:cntrl:]"].iter().any(|name| text.contains(name))
}

/// A translated regex, parsed without expanding its classes.
pub(super) struct Outline {
    /// In place of each class is a group that is named by its index. It holds a letter, which shows if case is folded.
    pub(super) hir: Hir,
    classes: Vec<String>,
}

impl Outline {
    pub(super) fn parse(regex: &str) -> Result<Self, String> {
        let regex = regex_to_lark(regex, "dw");
        let (mut rest, mut out, mut classes) = (regex.as_str(), String::new(), Vec::new());
        while !rest.is_empty() {
            let mut depth = 0;
            let last = match rest.as_bytes() {
                [b'\\', b'p' | b'P', b'{', ..] => rest.find('}'),
                [b'\\', b'p' | b'P', b'A'..=b'Z' | b'a'..=b'z', ..] => Some(2),
                [b'[', ..] => rest.bytes().position(|byte| {
                    depth += i32::from(byte == b'[') - i32::from(byte == b']');
                    depth == 0
                }),
                _ => {
                    out.extend(next(&mut rest));
                    continue;
                }
            };
            // The parser keeps names sorted, which is quick if they come in order.
            out += &format!("(?<c{:06}>a)", classes.len());
            let len = last.map_or(rest.len(), |last| last + 1);
            classes.push(take(&mut rest, len).to_owned());
        }
        Ok(Self { hir: regex_syntax::parse(&out).map_err(|error| summarize(&error))?, classes })
    }

    /// The class that `group` stands for, if any, and whether its case is folded.
    pub(super) fn class(&self, group: &Capture) -> Option<(&str, bool)> {
        let index: usize = group.name.as_ref()?.strip_prefix('c')?.parse().ok()?;
        Some((self.classes.get(index)?, matches!(group.sub.kind(), HirKind::Class(_))))
    }

    pub(super) fn nullable_cost(&self) -> usize {
        let mut work = 0;
        nullable_items(&self.hir, &mut work);
        work
    }
}

/// The most nullable items in one concatenation of `hir`, once flattened. Adds the cost of them all to `work`.
fn nullable_items(hir: &Hir, work: &mut usize) -> usize {
    let parts: Vec<_> = hir.kind().subs().iter().map(|part| nullable_items(part, work)).collect();
    let count = if let HirKind::Concat(_) = hir.kind() {
        *work = work.saturating_add(concatenation_cost(&parts));
        parts.into_iter().sum()
    } else {
        parts.into_iter().max().unwrap_or(0)
    };
    count.max((hir.properties().minimum_len() == Some(0)).into())
}

/// The work of one derivative of a concatenation whose parts have these numbers of nullable items. It is quadratic in
/// them, and no fuel stops it halfway. The last part is shared, so it has been paid for.
pub(super) fn concatenation_cost(nullable_items: &[usize]) -> usize {
    let (all, last) = (nullable_items.iter().sum::<usize>(), nullable_items.last().unwrap_or(&0));
    (all - last).saturating_mul(all + last) / 40
}

/// `group` is the text after an opening parenthesis.
fn sets_flag(group: &str, flag: char) -> bool {
    group.strip_prefix('?').is_some_and(|flags| flags.chars().take_while(char::is_ascii_alphabetic).any(|c| c == flag))
}

/// The automaton builds its states as it reads, and each is charged for.
pub(super) fn is_match(automaton: &mut Regex, text: &str, budget: &Budget) -> Result<bool, String> {
    let mut state = automaton.initial_state();
    for byte in text.bytes() {
        let before = automaton.cost() / FUEL_PER_WORK;
        state = automaton.transition(state, byte);
        budget.spend((automaton.cost() / FUEL_PER_WORK - before) as usize)?;
    }
    Ok(automaton.is_accepting(state))
}

/// In the result, a parenthesis or `|` is always an operator.
pub(super) fn translate(pattern: &str) -> String {
    let (mut rest, mut out, mut has_dot_all, mut folds_case) = (pattern, String::new(), false, false);
    while let Some(c) = next(&mut rest) {
        has_dot_all |= c == '(' && sets_flag(rest, 's');
        folds_case |= c == '(' && sets_flag(rest, 'i');
        match c {
            '\\' => match escape(&mut rest, false) {
                Item::Char(code) => out += &char::from_u32(code).map_or(NOTHING.into(), literal),
                Item::Other(text) => out += &text,
            },
            '[' => out += &class(&mut rest, folds_case),
            '(' if rest.starts_with("?P<") || (rest.starts_with("?<") && !rest[2..].starts_with(['=', '!'])) => {
                rest = rest.split_once('>').map_or("", |(_, after)| after);
                out += "(?:";
            }
            '{' if rest.starts_with(|c: char| c.is_ascii_digit()) => {
                let len = rest.find(|c: char| !c.is_ascii_digit() && c != ',').unwrap_or(0);
                let is_quantifier = rest[len..].starts_with('}');
                out += &if is_quantifier { format!("{{{}", take(&mut rest, len + 1)) } else { literal(c) };
            }
            '{' | '}' | ']' => out += &literal(c),
            // U+2028 and U+2029 are left in: without them, llguidance's fast path for strings would not apply.
            '.' if !has_dot_all => out += r"[^\n\r]",
            _ => out.push(c),
        }
    }
    out
}

enum Item {
    /// A code point, which may be a lone surrogate.
    Char(u32),
    Other(String),
}

pub(super) fn take<'a>(rest: &mut &'a str, len: usize) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(len);
    taken
}

fn next(rest: &mut &str) -> Option<char> {
    rest.chars().next().inspect(|c| *rest = &rest[c.len_utf8()..])
}

fn literal(c: char) -> String {
    if c.is_ascii_alphanumeric() { c.into() } else { format!(r"\x{{{:x}}}", u32::from(c)) }
}

/// A range in a class, without the surrogates at its ends.
pub(super) fn range(low: u32, high: u32) -> String {
    let (low, high) = (char::from_u32(low).unwrap_or('\u{e000}'), char::from_u32(high).unwrap_or('\u{d7ff}'));
    match (low, high) {
        ('\u{e000}', '\u{d7ff}') => NOTHING.into(),
        _ if low == high => literal(low),
        _ => format!("{}-{}", literal(low), literal(high)),
    }
}

pub(super) const fn char_set(low: u32, high: u32) -> CharSet {
    (CharSet::MAX << (127 - 127u32.saturating_sub(low))) & (CharSet::MAX >> 127u32.saturating_sub(high))
}

/// Takes `len` hex digits, or any number of them in braces.
fn hex(rest: &mut &str, len: usize) -> Option<u32> {
    let (digits, after) = match rest.strip_prefix('{') {
        Some(inner) => {
            inner.split_at_checked(inner.bytes().take(9).position(|byte| byte == b'}')?).map(|(a, b)| (a, &b[1..]))?
        }
        None => rest.split_at_checked(len)?,
    };
    u32::from_str_radix(digits, 16).ok().filter(|&code| code <= char::MAX.into()).inspect(|_| *rest = after)
}

fn escape(rest: &mut &str, in_class: bool) -> Item {
    let Some(c) = next(rest) else { return Item::Other('\\'.into()) };
    Item::Char(match c {
        's' => return Item::Other(format!("[{WHITE_SPACE}]")),
        'S' => return Item::Other(format!("[^{WHITE_SPACE}]")),
        'p' | 'P' if rest.starts_with('{') => {
            let name = take(rest, rest.find('}').map_or(rest.len(), |end| end + 1));
            // Folding the case of this property would visit every character.
            let letters: String = name.chars().filter(char::is_ascii_alphabetic).collect();
            return Item::Other(match letters.to_lowercase().ends_with("any") {
                true if (c == 'p') != name.contains("!=") => format!("[^{NOTHING}]"),
                true => NOTHING.into(),
                false => format!(r"\{c}{name}"),
            });
        }
        'p' | 'P' if rest.starts_with(|c: char| c.is_ascii_alphabetic()) => {
            return Item::Other(format!(r"\{c}{}", take(rest, 1)));
        }
        'b' if in_class => 8,
        'A' | 'z' | 'Z' if !in_class => return Item::Other(if c == 'A' { "^" } else { "$" }.into()),
        'd' | 'D' | 'w' | 'W' | 'p' | 'P' | 'b' | 'B' | 'k' | '1'..='9' => return Item::Other(format!(r"\{c}")),
        'c' if rest.starts_with(|c: char| c.is_ascii_alphabetic()) => u32::from(take(rest, 1).as_bytes()[0] % 32),
        'x' => hex(rest, 2).unwrap_or(c.into()),
        'U' => hex(rest, 8).unwrap_or(c.into()),
        'u' => {
            let (unit, mut after) = (hex(rest, 4).unwrap_or(c.into()), rest.strip_prefix(r"\u").unwrap_or_default());
            match (unit, hex(&mut after, 4)) {
                (0xd800..0xdc00, Some(low @ 0xdc00..0xe000)) => {
                    *rest = after;
                    0x10000 + ((unit - 0xd800) << 10) + (low - 0xdc00)
                }
                _ => unit,
            }
        }
        '0' => 0,
        't' => 9,
        'n' => 10,
        'v' => 11,
        'f' => 12,
        'r' => 13,
        _ => c.into(),
    })
}

fn class(rest: &mut &str, folds_case: bool) -> String {
    let negation = take(rest, usize::from(rest.starts_with('^')));
    let item = |rest: &mut &str| match next(rest)? {
        '\\' => Some(escape(rest, true)),
        '[' if rest.starts_with(':') && rest[1..].trim_start_matches(char::is_alphabetic).starts_with(":]") => {
            Some(Item::Other(format!("[{}", take(rest, rest.find(']')? + 1))))
        }
        c => Some(Item::Char(c.into())),
    };
    let (mut members, mut listed) = (Vec::new(), 0);
    // `[]` is the empty class. But where that would leave a stray `]`, as in `[^]]`, the first one is a member.
    while !rest.strip_prefix(']').is_some_and(|after| !members.is_empty() || !has_stray_bracket(after)) {
        match item(rest) {
            None => return format!("[{}", members.concat()),
            Some(Item::Other(text)) => {
                listed |= if text.starts_with(r"\p") || text.starts_with("[:") { QUOTE } else { 0 };
                members.push(text);
            }
            Some(Item::Char(low)) => {
                let mut after = rest.strip_prefix('-').filter(|after| !after.starts_with(']')).unwrap_or_default();
                let high = if let Some(Item::Char(high)) = item(&mut after) { Some(high) } else { None };
                let high = high.inspect(|_| *rest = after).unwrap_or(low);
                listed |= char_set(low, high);
                let cuts =
                    CASED_BLOCKS.into_iter().flatten().filter(|cut| folds_case && (low + 1..=high).contains(cut));
                let bounds = Vec::from_iter([low].into_iter().chain(cuts).chain([high + 1]));
                members.extend(bounds.windows(2).map(|pair| range(pair[0], pair[1] - 1)));
            }
        }
    }
    take(rest, 1);
    // Each member that is added to a class sorts it again, and folding a class visits every character of a range that has
    // any letter with cases. Neither is done again for a nested class.
    let nested = |len| members.chunks(len).map(|members| format!("[{}]", members.concat())).collect::<String>();
    let mut members = match members.len() {
        2.. if folds_case => nested(1),
        ..=MAX_MEMBERS => members.concat(),
        _ => nested(MAX_MEMBERS),
    };
    let set = if negation.is_empty() { listed } else { !listed };
    if CONTROLS.iter().all(|&c| set >> u32::from(c) & 1 == 1) && set & (QUOTE | BACKSLASH) != QUOTE | BACKSLASH {
        members += if negation.is_empty() { r"--\x{1}" } else { r"[\x{1}]" };
    }
    format!("[{negation}{}]", if members.is_empty() { NOTHING } else { &members })
}

/// Whether the first bracket in `text` that is not escaped is a closing one.
fn has_stray_bracket(mut text: &str) -> bool {
    loop {
        match next(&mut text) {
            Some('\\') => _ = next(&mut text),
            Some(']') => return true,
            Some('[') | None => return false,
            Some(_) => {}
        }
    }
}
