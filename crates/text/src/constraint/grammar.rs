//! The grammar of a whole reply: reasoning, then an answer or calls.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::budget::Budget;
use super::lark::Lark;
use super::normalise::Relax;
use super::notation::{literal, one_of};
use super::placeholders::Source;
use super::spec::{GrammarSpec, ToolSpec};
use super::{arguments, gbnf, lexemes, regex, schema};
use crate::chat::ReplyFormat;
use crate::syntax::{
    CallSyntax, Headers, MAX_DIGITS, Marker, Messages, NAMESPACE, PromptEnd, ReplySyntax, Step, to_text,
};
use crate::tokenizer::Tokenizer;
use crate::vocabulary::SPECIAL;

/// The white space that may come before reasoning, JSON or a call. MiniMax writes three line breaks.
const PADDING: &str = r"/[ \n]{1,3}/?";

pub(super) fn write(
    spec: &GrammarSpec,
    tools: &[ToolSpec],
    syntax: &ReplySyntax,
    prompt_end: PromptEnd,
    tokenizer: &Tokenizer,
    budget: &Budget,
) -> Result<Source, String> {
    let mut lark = Lark::new(tokenizer, budget);
    let (json, text) = match spec.answer {
        _ if spec.must_call => (None, None),
        ReplyFormat::Text => (None, None),
        ReplyFormat::Json => (Some(lark.json(&json!({"type": "object"}), false)), None),
        ReplyFormat::Schema(schema) => {
            (Some(lark.json(&schema::prepare(schema, Relax::Nothing, budget)?, false)), None)
        }
        ReplyFormat::Grammar(source) => {
            (None, Some(lexemes::write(gbnf::parse(source, tokenizer)?, &mut lark, budget)?))
        }
        ReplyFormat::Regex(pattern) => {
            let regex = regex::translate(pattern);
            budget.spend(regex::cost(&regex))?;
            // The empty group keeps an empty pattern from being read as a comment.
            (None, Some(lark.terminal(&format!("/(?:){}/", regex_to_lark(&regex, "dw")))))
        }
        ReplyFormat::Choice(texts) if texts.is_empty() => return Err("it is empty".into()),
        ReplyFormat::Choice(texts) => {
            budget.spend(texts.len())?;
            (None, Some(lark.terminal(&one_of(texts.iter().map(|text| literal(text))))))
        }
    };
    let mut writer = Writer { lark, spec, tools, syntax, json, text };
    let start = match &syntax.messages {
        Some(Messages { start, headers: Headers::Harmony { channel, constrain, message }, end }) => {
            writer.harmony([start, channel, constrain, message], end, prompt_end)
        }
        Some(Messages { start, headers: Headers::Inkling { reasoning, text, call }, end }) => {
            writer.inkling([start, reasoning, text, call], end, prompt_end)
        }
        None => writer.reply(prompt_end),
    };
    writer.lark.finish(&start)
}

struct Writer<'a> {
    lark: Lark<'a>,
    spec: &'a GrammarSpec<'a>,
    tools: &'a [ToolSpec<'a>],
    syntax: &'a ReplySyntax,
    /// The answer, if it must be JSON.
    json: Option<String>,
    /// The answer, if it must be other text. No padding may come before it.
    text: Option<String>,
}

impl<'a> Writer<'a> {
    fn reply(&mut self, prompt_end: PromptEnd) -> String {
        let answer = self.answer(None);
        let Some((open, close)) = &self.syntax.reasoning else { return answer };
        // The parser drops these line breaks.
        let breaks = if self.text.is_some() { r"/\n{1,2}/?" } else { "" };
        let reasoned = format!("{} {breaks} {answer}", self.lark.text_to(close, &[close], None));
        match prompt_end {
            PromptEnd::Reasoning => reasoned,
            PromptEnd::Turn if self.spec.allows_any_text() && !open.contains(&SPECIAL) => {
                let open = self.lark.terminal(&format!(r"/[ \t\r\n]*/ {}", literal(&to_text(open))));
                format!("{open} {reasoned} | {}", self.answer(Some(&open)))
            }
            PromptEnd::Turn if self.spec.may_reason => {
                format!("{PADDING} {} {reasoned} | {answer}", self.lark.marker(open))
            }
            _ => answer,
        }
    }

    /// What follows any reasoning. Free text does not begin with the terminal `not_first`.
    fn answer(&mut self, not_first: Option<&str>) -> String {
        let calls = self.syntax.calls.as_ref();
        if let Some(calls) = calls.filter(|_| self.spec.allows_any_text()) {
            return self.text_and_calls(calls, not_first);
        }
        let calls = calls.filter(|_| !self.tools.is_empty()).map(|calls| self.calls_alone(calls));
        let padded = self.json.iter().chain(&calls).map(|option| format!("{PADDING} {option}"));
        one_of(padded.chain(self.text.clone()))
    }

    fn calls_alone(&mut self, calls: &CallSyntax) -> String {
        let Some((open, step)) = calls.opens.first() else { return self.call(calls, 0) };
        let call = format!("{} {}", self.lark.marker(open), self.call(calls, *step));
        let repeats = self.spec.parallel_calls && !calls.in_list && calls.next.is_none();
        // Nemotron ends each call with a line break, and must be able to stop there.
        if repeats { format!(r#"{call} ("\n"? {call})* "\n"?"#) } else { call }
    }

    /// Any text, in which a call that has begun must be well formed.
    fn text_and_calls(&mut self, calls: &'a CallSyntax, not_first: Option<&str>) -> String {
        let opens: Vec<&Marker> = calls.opens.iter().map(|(open, _)| open).collect();
        if opens.is_empty() {
            let brace = if self.tools.is_empty() { r#"/\s*\{\s*"name"/"# } else { r"/\s*\{/" };
            let text = self.lark.text(&[], Some(&one_of(not_first.into_iter().chain([brace]).map(str::to_owned))));
            let call = (!self.tools.is_empty()).then(|| format!("{PADDING} {}", self.call(calls, 0)));
            return one_of([text].into_iter().chain(call));
        }
        let text = self.lark.text(&opens, not_first);
        if self.tools.is_empty() {
            return text;
        }
        let mut text_and_call = |not_first| {
            let options = calls.opens.iter();
            one_of(
                options.map(|(open, step)| self.lark.text_to(open, &opens, not_first) + " " + &self.call(calls, *step)),
            )
        };
        let (first, later) = (text_and_call(not_first), text_and_call(None));
        if self.spec.parallel_calls {
            format!("({text} | {first} {later}* {})", self.lark.text(&opens, None))
        } else {
            format!("({text} | {first})")
        }
    }

    /// What follows a mark that opens a call at step `first`: the call, or a list of them, and the closing mark.
    fn call(&mut self, calls: &CallSyntax, first: usize) -> String {
        let mut call = self.any_tool(calls, first);
        if let Some((next, step)) = calls.next.as_ref().filter(|_| self.spec.parallel_calls) {
            call = format!("{call} ({} {})*", self.lark.marker(next), self.any_tool(calls, *step));
        }
        let close = self.lark.marker(&calls.close);
        match (calls.in_list, self.spec.parallel_calls) {
            (true, true) => format!(r#"" "? "[" {call} ("," " "? {call})* "]""#),
            (true, false) => format!(r#"" "? "[" {call} "]""#),
            // A model that has left out the opening mark may leave out the closing one.
            (false, _) if first > 0 => format!("{call} ({close})?"),
            (false, _) => format!("{call} {close}"),
        }
    }

    fn any_tool(&mut self, calls: &CallSyntax, first: usize) -> String {
        let options: Vec<_> = self.tools.iter().map(|tool| self.steps(calls, first, tool)).collect();
        let ends: Vec<_> = calls.ends.iter().map(|end| self.lark.marker(end)).collect();
        self.lark.rule(&format!("{} {}", one_of(options), ends.join(" ")))
    }

    fn steps(&mut self, calls: &CallSyntax, first: usize, tool: &ToolSpec) -> String {
        let name = &tool.function["name"];
        let sorted = calls.sorts_keys.then(|| {
            let mut schema = tool.schema.clone();
            schema.iter_mut().for_each(Value::sort_all_objects);
            ToolSpec { function: tool.function, schema }
        });
        let tool = sorted.as_ref().unwrap_or(tool);
        let lark = &mut self.lark;
        let steps = calls.steps[first..].iter().map(|step| match step {
            Step::Marker(marker) => lark.marker(marker),
            Step::Name => literal(name.as_str().unwrap_or_default()),
            Step::NumberedName => {
                let name = literal(&format!("{NAMESPACE}{}:", name.as_str().unwrap_or_default()));
                lark.terminal(&format!("{name} /[0-9]{{1,{MAX_DIGITS}}}/"))
            }
            Step::Id(marker) => format!("({} /[a-zA-Z0-9]{{9}}/)?", lark.marker(marker)),
            Step::Arguments => match &calls.quote {
                Some(quote) => arguments::gemma(lark, tool, quote),
                None => arguments::json(lark, tool),
            },
            Step::JsonCall(key) => {
                let (name, arguments) = (literal(&name.to_string()), arguments::json(lark, tool));
                format!(r#""{{" "\"name\"" ":" " "? {name} "," " "? "\"{key}\"" ":" " "? {arguments} "}}""#)
            }
            Step::Parameters(tags) => arguments::tagged(lark, tool, tags),
            Step::Keywords => arguments::keywords(lark, tool),
        });
        steps.collect::<Vec<_>>().join(" ")
    }

    /// A call is the reply's last message, so there is never more than one.
    fn harmony(&mut self, markers: [&Marker; 4], end: &Marker, prompt_end: PromptEnd) -> String {
        let [start, channel, constrain, message] = markers.map(|marker| self.lark.marker(marker));
        let text = self.lark.text(&[end], None);
        if prompt_end != PromptEnd::Turn {
            return text;
        }
        let preamble = format!("{message} {} {start}", self.lark.text_to(end, &[end], None));
        let body = format!(r#"(" "? {constrain} ("json" | "JSON") | " json")? {message}"#);
        let mut last = Vec::new();
        for tool in self.tools {
            let to = format!(r#"" to=functions." {}"#, literal(tool.function["name"].as_str().unwrap_or_default()));
            let arguments = arguments::json(&mut self.lark, tool);
            last.push(format!(r#"({to} {channel} "commentary" | {channel} "commentary" {to}) {body} {arguments}"#));
        }
        if self.spec.allows_any_text() {
            last.push(format!(r#"{channel} "final" {message} {text}"#));
            return format!(r#"({channel} ("analysis" | "commentary") {preamble})* {}"#, one_of(last));
        }
        last.extend(self.json.iter().map(|json| format!(r#"{channel} "final" {body} {json}"#)));
        last.extend(self.text.iter().map(|text| format!(r#"{channel} "final" {message} {text}"#)));
        format!(r#"({channel} "analysis" {preamble})? {}"#, one_of(last))
    }

    /// Each call is a message. The marker that starts the first message may be the end of the prompt.
    fn inkling(&mut self, markers: [&Marker; 4], end: &Marker, prompt_end: PromptEnd) -> String {
        let [start, reasoning, text, call] = markers.map(|marker| self.lark.marker(marker));
        let (body, end) = (self.lark.text_to(end, &[end], None), self.lark.marker(end));
        let answers = self.json.iter().chain(&self.text);
        let mut last: Vec<_> = answers.map(|answer| format!("{text} {answer} {end}")).collect();
        if let Some(calls) = self.syntax.calls.as_ref().filter(|_| !self.tools.is_empty()) {
            let options = self.tools.iter().map(|tool| {
                let name = literal(tool.function["name"].as_str().unwrap_or_default());
                format!("{name}? {call} {} {end}", self.steps(calls, 0, tool))
            });
            let options = one_of(options);
            let call = self.lark.rule(&options);
            last.push(if self.spec.parallel_calls { format!("{call} ({start} {call})*") } else { call });
        }
        let messages = if self.spec.allows_any_text() {
            last.push(format!("{text} {body}"));
            format!("(({reasoning} | {text}) {body} {start})* {}", one_of(last))
        } else {
            format!("({reasoning} {body} {start})? {}", one_of(last))
        };
        match prompt_end {
            PromptEnd::Turn => format!("({start})? {messages}"),
            _ => format!("{body} ({start} {messages})?"),
        }
    }
}
