//! Writes a GBNF grammar as Lark, choosing which of its parts become lexemes.
//!
//! GBNF has no lexer. llguidance has a greedy one, and its masks are fast only inside long lexemes. So each largest part
//! without recursion starts as one lexeme. A lexeme is then split into its parts if it could overrun, that is, match a
//! whole lexeme and the character after it: greedy matching would lose that other reading. Single characters never do.

use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};

use super::budget::Budget;
use super::gbnf::{Node, deeper};
use super::lark::Lark;
use super::notation::literal;
use super::regex::{self, CharSet, char_set};

/// For deciding whether one lexeme can overrun. One that needs more is split.
const MAX_FUEL: u64 = 20_000;

/// The work of each symbol that a split literal becomes. llguidance has room for 65,525.
const SYMBOL_WORK: usize = 8;

/// The expression for the grammar whose root is the first of `nodes`.
pub(super) fn write(nodes: Vec<Node>, lark: &mut Lark, budget: &Budget) -> Result<String, String> {
    let mut grammar =
        Grammar { nodes, budget, builder: RegexBuilder::new(), regexes: Vec::new(), is_split: Vec::new() };
    grammar.regex(0, 0)?;
    loop {
        let overrunning = grammar.overrunning()?;
        if overrunning.is_empty() {
            let names = vec![[None, None]; grammar.nodes.len()];
            return Writer { grammar, lark, names }.expression(0, false, 0);
        }
        overrunning.into_iter().try_for_each(|index| grammar.split(index))?;
    }
}

/// A node's regex. Concatenations are flattened, so a few rules that each repeat the next can make it huge.
#[derive(Clone, Copy)]
struct Regex {
    expression: ExprRef,
    /// The items in its longest concatenation, and the nullable ones.
    len: usize,
    nullable_items: usize,
}

struct Grammar<'a> {
    nodes: Vec<Node>,
    budget: &'a Budget<'a>,
    builder: RegexBuilder,
    /// For each node that has been visited, its regex if it has no recursion and no token.
    regexes: Vec<Option<Option<Regex>>>,
    is_split: Vec<bool>,
}

impl Grammar<'_> {
    fn regex(&mut self, index: usize, depth: usize) -> Result<Option<Regex>, String> {
        self.regexes.resize(self.nodes.len(), None);
        self.is_split.resize(self.nodes.len(), false);
        if let Some(known) = self.regexes[index] {
            return Ok(known);
        }
        // A cycle finds this.
        self.regexes[index] = Some(None);
        let children = self.nodes[index].children().to_vec();
        let parts = children.iter().map(|&child| self.regex(child, deeper(depth)?)).collect::<Result<Vec<_>, _>>()?;
        let Some(parts) = parts.into_iter().collect::<Option<Vec<_>>>() else {
            return self.group_runs(index).map(|()| None);
        };
        let (lens, nullables): (Vec<_>, Vec<_>) = parts.iter().map(|part| (part.len, part.nullable_items)).unzip();
        let [len, nullable_items] = match &self.nodes[index] {
            Node::Literal(text) => [1 + text.len() / 16, 0],
            Node::Sequence(_) => {
                self.budget.spend(lens.iter().rev().skip(1).sum::<usize>() / 2)?;
                self.budget.spend(regex::concatenation_cost(&nullables))?;
                [lens, nullables].map(|counts| counts.into_iter().sum())
            }
            _ => [lens, nullables].map(|counts| counts.into_iter().max().unwrap_or(0)),
        };
        let mut parts: Vec<_> = parts.iter().map(|part| RegexAst::ExprRef(part.expression)).collect();
        let ast = match &self.nodes[index] {
            Node::Token(_) => return Ok(None),
            Node::Literal(text) => RegexAst::Literal(text.clone()),
            Node::Class { negated, ranges } => RegexAst::Regex(class(*negated, ranges)),
            Node::Sequence(_) => RegexAst::Concat(parts),
            Node::Choice(_) => RegexAst::Or(parts),
            Node::Repeat { min, max, .. } => RegexAst::Repeat(parts.remove(0).into(), *min, max.unwrap_or(u32::MAX)),
        };
        let expression = self.builder.mk(&ast).map_err(|error| error.to_string())?;
        let is_nullable = self.builder.is_nullable(expression);
        let regex = Regex { expression, len: len.max(1), nullable_items: nullable_items.max(is_nullable.into()) };
        self.regexes[index] = Some(Some(regex));
        Ok(Some(regex))
    }

    /// In a sequence with recursion, makes one node of each run of items that have none.
    fn group_runs(&mut self, index: usize) -> Result<(), String> {
        let Node::Sequence(items) = &self.nodes[index] else { return Ok(()) };
        let runs = items.chunk_by(|&a, &b| self.lexeme(a).and(self.lexeme(b)).is_some()).map(<[_]>::to_vec);
        let runs: Vec<_> = runs.collect();
        let item = |run: Vec<usize>| if let [item] = run[..] { Ok(item) } else { self.add(Node::Sequence(run)) };
        self.nodes[index] = Node::Sequence(runs.into_iter().map(item).collect::<Result<_, _>>()?);
        Ok(())
    }

    fn add(&mut self, node: Node) -> Result<usize, String> {
        let index = self.nodes.len();
        self.nodes.push(node);
        self.regex(index, 0).map(|_| index)
    }

    fn lexeme(&self, index: usize) -> Option<ExprRef> {
        self.regexes[index].flatten().filter(|_| !self.is_split[index]).map(|regex| regex.expression)
    }

    fn split(&mut self, index: usize) -> Result<(), String> {
        self.is_split[index] = true;
        if let Node::Literal(text) = &self.nodes[index] {
            self.budget.spend(SYMBOL_WORK * text.chars().count())?;
            let characters =
                text.clone().chars().map(|c| self.add(Node::Literal(c.into()))).collect::<Result<_, _>>()?;
            self.nodes[index] = Node::Sequence(characters);
        }
        Ok(())
    }

    fn overrunning(&mut self) -> Result<Vec<usize>, String> {
        let (mut open, mut is_seen, mut lexemes) = (vec![0], vec![false; self.nodes.len()], Vec::new());
        while let Some(index) = open.pop() {
            match self.lexeme(index) {
                _ if std::mem::replace(&mut is_seen[index], true) => {}
                Some(regex) => lexemes.push((index, RegexAst::ExprRef(regex))),
                None => open.extend(self.nodes[index].children()),
            }
        }
        let follow = self.follow_sets()?;
        let any_bytes = |min| RegexAst::Repeat(RegexAst::ByteSet(vec![u32::MAX; 8]).into(), min, u32::MAX);
        let overruns = lexemes.iter().map(|(index, regex)| {
            let beyond_ascii = if follow[*index] >> 127 == 1 { u32::MAX } else { 0 };
            let next = (0..4).map(|word| (follow[*index] >> (32 * word)) as u32).chain([beyond_ascii; 4]).collect();
            RegexAst::Concat(vec![
                RegexAst::And(vec![regex.clone(), any_bytes(1)]),
                RegexAst::ByteSet(next),
                any_bytes(0),
            ])
        });
        let overruns = self.builder.mk(&RegexAst::Or(overruns.collect())).map_err(|error| error.to_string())?;
        let mut found = Vec::new();
        for (index, regex) in lexemes {
            match &self.nodes[index] {
                Node::Class { .. } => continue,
                Node::Literal(text) if text.chars().count() < 2 => continue,
                _ => self.budget.spend(50 + self.builder.exprset().len() / 16)?,
            }
            let both = self.builder.mk(&RegexAst::And(vec![regex, RegexAst::ExprRef(overruns)]));
            match both.and_then(|both| self.builder.to_regex_limited(both, MAX_FUEL)) {
                Ok(mut both) => found.extend((!both.always_empty()).then_some(index)),
                Err(_) => self.budget.spend(MAX_FUEL as usize / 16).map(|()| found.push(index))?,
            }
        }
        Ok(found)
    }

    /// The characters that can come after each node: the usual FOLLOW sets, by iteration to a fixed point.
    fn follow_sets(&self) -> Result<Vec<CharSet>, String> {
        // Each node's FIRST set, whether it can be empty, and its FOLLOW set.
        let mut sets = vec![(0, false, 0); self.nodes.len()];
        loop {
            self.budget.spend(1 + self.nodes.len() / 16)?;
            let before = sets.clone();
            for (index, node) in self.nodes.iter().enumerate() {
                let (mut first, mut is_nullable) = match node {
                    Node::Literal(text) => {
                        text.chars().next().map_or((0, true), |c| (char_set(c.into(), c.into()), false))
                    }
                    Node::Class { negated, ranges } => {
                        let listed = ranges.iter().fold(0, |all, &(low, high)| all | char_set(low, high));
                        (if *negated { !listed | 1 << 127 } else { listed }, false)
                    }
                    Node::Token(_) | Node::Choice(_) => (0, false),
                    Node::Sequence(_) => (0, true),
                    Node::Repeat { min, .. } => (0, *min == 0),
                };
                let after = sets[index].2;
                for &child in node.children().iter().rev() {
                    let (child_first, child_is_nullable, follow) = &mut sets[child];
                    if let Node::Sequence(_) = node {
                        *follow |= first | if is_nullable { after } else { 0 };
                        first = *child_first | if *child_is_nullable { first } else { 0 };
                        is_nullable &= *child_is_nullable;
                    } else {
                        let repeats = matches!(node, Node::Repeat { max: None | Some(2..), .. });
                        *follow |= after | if repeats { *child_first } else { 0 };
                        first |= *child_first;
                        is_nullable |= *child_is_nullable;
                    }
                }
                (sets[index].0, sets[index].1) = (first, is_nullable);
            }
            if sets == before {
                return Ok(sets.into_iter().map(|(.., follow)| follow).collect());
            }
        }
    }
}

struct Writer<'a, 'b> {
    grammar: Grammar<'a>,
    lark: &'a mut Lark<'b>,
    /// Each node's name as a rule and as a terminal, once it has one.
    names: Vec<[Option<String>; 2]>,
}

impl Writer<'_, '_> {
    fn expression(&mut self, index: usize, in_lexeme: bool, depth: usize) -> Result<String, String> {
        let is_terminal = in_lexeme || self.grammar.lexeme(index).is_some();
        let children = match (&self.grammar.nodes[index], &self.names[index][usize::from(is_terminal)]) {
            (Node::Literal(text), _) => return Ok(literal(text)),
            (Node::Class { negated, ranges }, _) => return Ok(format!("/{}/", class(*negated, ranges))),
            // Lark has no such range.
            (Node::Repeat { max: Some(0), .. }, _) => return Ok(literal("")),
            (Node::Token(name), _) | (_, Some(name)) => return Ok(name.clone()),
            (node, None) => node.children().to_vec(),
        };
        let name = self.lark.reserve(if is_terminal { 'T' } else { 'r' });
        self.names[index][usize::from(is_terminal)] = Some(name.clone());
        let parts = children.into_iter().map(|child| self.expression(child, is_terminal, deeper(depth)?));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let body = match &self.grammar.nodes[index] {
            Node::Repeat { min, max, .. } => {
                format!("{}{{{min},{}}}", parts[0], max.map(|max| max.to_string()).unwrap_or_default())
            }
            Node::Choice(_) => parts.join(" | "),
            _ if parts.is_empty() => literal(""),
            _ => parts.join(" "),
        };
        self.lark.define(&name, &body);
        Ok(name)
    }
}

fn class(negated: bool, ranges: &[(u32, u32)]) -> String {
    let members: String = ranges.iter().map(|&(low, high)| regex::range(low, high)).collect();
    format!("[{}{}]", if negated { "^" } else { "" }, if members.is_empty() { regex::NOTHING } else { &members })
}
