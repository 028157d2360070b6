//! Parses one tool call, by following the steps of its syntax.

use std::mem;

use super::input::{Input, ParseError, ParseResult};
use super::json::{self, JsonParser, Quoting};
use crate::syntax::{CallSyntax, NAMESPACE, ReplySyntax, Step, Tags, is_name_byte, to_text};
use crate::tools::TypeSet;
use crate::vocabulary::SPECIAL;

/// The parser's position within a step.
#[derive(Clone, Default)]
enum State {
    #[default]
    Begin,
    Id,
    Arguments(JsonParser),
    /// In a JSON call: before a key or the closing brace. In keyword arguments: after a value.
    Member,
    MemberKey(JsonParser),
    MemberColon,
    MemberValue(JsonParser),
    /// In tagged parameters and keyword arguments: before the next one, or their end.
    Parameter,
    Key,
    Between(usize),
    Padding,
    Value,
}

#[derive(Clone, Default)]
pub(super) struct CallParser {
    pub(super) name: Option<String>,
    /// Strict JSON that has been parsed but not yet emitted.
    pub(super) arguments: String,
    /// It is an item of a JSON list.
    pub(super) in_list: bool,
    /// It must not be emitted before it is complete.
    pub(super) is_tentative: bool,
    /// It has the keys of a tool's definition. Granite writes calls so, but it also copies real definitions.
    is_like_definition: bool,
    /// Inside the object under the key `function`.
    in_function: bool,
    step: usize,
    state: State,
    has_arguments: bool,
    key: String,
    /// What the schema allows for the tagged value that is being read.
    types: TypeSet,
    /// A value that is buffered until it is complete.
    value: String,
    quoting: Quoting,
}

impl CallParser {
    pub(super) fn new(step: usize, name: Option<String>, in_list: bool) -> Self {
        Self { step, name, in_list, ..Self::default() }
    }

    /// Succeeds once the name and all of the arguments are read.
    pub(super) fn read(&mut self, input: &mut Input, syntax: &ReplySyntax) -> ParseResult<()> {
        let calls = syntax.calls.as_ref().ok_or(ParseError::Malformed)?;
        while let Some(step) = calls.steps.get(self.step) {
            match step {
                Step::Marker(marker) => input.expect(marker)?,
                Step::Name => self.name = Some(name(input, |byte| calls.is_name_byte(byte))?),
                Step::NumberedName => self.name = Some(name_in_id(&name(input, is_name_byte)?)?),
                Step::Id(marker) => {
                    if matches!(self.state, State::Id) || input.accept(marker)? {
                        self.state = State::Id;
                        name(input, is_name_byte)?;
                    }
                }
                Step::Arguments => self.object(input, calls)?,
                Step::JsonCall(key) => self.json_call(input, syntax, key)?,
                Step::Parameters(tags) => self.parameters(input, syntax, tags)?,
                Step::Keywords => self.keywords(input)?,
            }
            (self.step, self.state) = (self.step + 1, State::Begin);
        }
        Ok(())
    }

    fn object(&mut self, input: &mut Input, calls: &CallSyntax) -> ParseResult<()> {
        loop {
            if let State::Arguments(json) = &mut self.state {
                return json.read(input, calls.quote.as_deref(), &mut self.arguments);
            }
            input.whitespace();
            if input.peek(0)? != b'{' {
                return Err(ParseError::Malformed);
            }
            self.state = State::Arguments(JsonParser::default());
        }
    }

    /// `key` is the one that the syntax has for the arguments.
    fn json_call(&mut self, input: &mut Input, syntax: &ReplySyntax, key: &str) -> ParseResult<()> {
        // With no opening marker, any JSON in an answer looks like a call. It must then name a known tool.
        let unmarked = syntax.has_unmarked_calls();
        loop {
            self.state = match &mut self.state {
                State::Member if input.accept(b"}")? => {
                    if !mem::take(&mut self.in_function) {
                        return self.finish_json_call(syntax);
                    }
                    State::Member
                }
                State::Member if input.accept(b",")? => State::Member,
                State::Member => {
                    self.key.clear();
                    State::MemberKey(JsonParser::default())
                }
                State::MemberKey(json) => {
                    json.read(input, None, &mut self.key)?;
                    match self.key.trim_matches('"') {
                        "name" | "type" => {}
                        found if self.holds_arguments() && (found == key || found == "arguments") => {
                            (self.is_tentative, self.is_like_definition) = (false, false);
                        }
                        _ if unmarked => return Err(ParseError::Malformed),
                        "id" => {}
                        "function" | "description" if self.is_tentative => self.is_like_definition = true,
                        _ if self.holds_arguments() => self.is_like_definition = true,
                        _ => return Err(ParseError::Malformed),
                    }
                    input.whitespace();
                    State::MemberColon
                }
                State::MemberColon => input.expect(b":").map(|()| State::Value)?,
                State::Value => {
                    input.whitespace();
                    if self.holds_arguments() && input.peek(0)? == b'{' {
                        self.has_arguments = true;
                        State::Arguments(JsonParser::default())
                    } else if self.key == "\"function\"" && !self.in_function {
                        input.expect(b"{")?;
                        self.in_function = true;
                        State::Member
                    } else {
                        State::MemberValue(JsonParser::default())
                    }
                }
                State::Arguments(json) => json.read(input, None, &mut self.arguments).map(|()| State::Member)?,
                State::MemberValue(json) => {
                    json.read(input, None, &mut self.value)?;
                    self.member(unmarked.then_some(syntax)).ok_or(ParseError::Malformed)?;
                    State::Member
                }
                _ => {
                    self.is_tentative = true;
                    self.in_list = self.in_list || input.accept(b"[")?;
                    input.expect(b"{").map(|()| State::Member)?
                }
            };
        }
    }

    fn finish_json_call(&mut self, syntax: &ReplySyntax) -> ParseResult<()> {
        let name = self.name.as_ref().ok_or(ParseError::Malformed)?;
        self.arguments.push_str(if self.has_arguments { "" } else { "{}" });
        let is_copy = self.is_like_definition && syntax.tool(name).is_some_and(|tool| !tool.accepts(&self.arguments));
        if is_copy { Err(ParseError::Malformed) } else { Ok(()) }
    }

    fn holds_arguments(&self) -> bool {
        !self.has_arguments && ["\"arguments\"", "\"parameters\"", "\"args\""].contains(&self.key.as_str())
    }

    /// Handles a complete member of a JSON call. With `known`, the name must be one of its tools.
    fn member(&mut self, known: Option<&ReplySyntax>) -> Option<()> {
        let value = mem::take(&mut self.value);
        let text = || serde_json::from_str::<String>(&value).ok();
        if self.key == "\"name\"" {
            let fits = |name: &String| !name.is_empty() && known.is_none_or(|syntax| syntax.tool(name).is_some());
            self.name = Some(text().filter(|name| self.name.is_none() && fits(name))?);
        } else if self.holds_arguments() && value != "null" {
            // Some models write the arguments as they are sent to clients: as a string that holds JSON.
            self.arguments = json::repair(&text()?).filter(|json| json.starts_with('{'))?;
            self.has_arguments = true;
        }
        Some(())
    }

    fn parameters(&mut self, input: &mut Input, syntax: &ReplySyntax, tags: &Tags) -> ParseResult<()> {
        loop {
            self.state = match self.state {
                State::Parameter if input.accept(&tags.end)? => {
                    self.arguments.push('}');
                    return Ok(());
                }
                State::Parameter => input.expect(&tags.key).map(|()| State::Key)?,
                State::Key => {
                    let key = input.word(|byte| byte != SPECIAL && !tags.key_ends().contains(&byte))?;
                    let key = to_text(input.take(key.len()).trim_ascii());
                    let tool = self.name.as_ref().and_then(|name| syntax.tool(name));
                    self.types = tool.map_or(TypeSet::ANY, |tool| tool.types(&key));
                    self.push_key(&key);
                    State::Between(0)
                }
                State::Between(index) if index < tags.between.len() => {
                    input.expect(&tags.between[index]).map(|()| State::Between(index + 1))?
                }
                State::Between(_) => {
                    if let Some([string, json]) = &tags.kinds {
                        let is_string = input.accept(string)? || input.expect(json).map(|()| false)?;
                        // Where the model contradicts the schema, the schema holds.
                        self.types = self.types.only(is_string).unwrap_or(self.types);
                    }
                    State::Padding
                }
                State::Padding => {
                    input.eat(tags.padding.as_bytes())?;
                    self.arguments.push_str(if self.types == TypeSet::STRING { "\"" } else { "" });
                    State::Value
                }
                State::Value => self.tagged_value(input, tags).map(|()| State::Parameter)?,
                _ => {
                    self.arguments.push('{');
                    State::Parameter
                }
            };
        }
    }

    fn keywords(&mut self, input: &mut Input) -> ParseResult<()> {
        loop {
            self.state = match &mut self.state {
                State::Parameter | State::Member if input.accept(b")")? => {
                    self.arguments.push('}');
                    return Ok(());
                }
                State::Parameter => {
                    let key = input.word(|byte| byte != SPECIAL && !b"=,()\"'\n".contains(&byte))?;
                    self.push_key(&to_text(input.take(key.len()).trim_ascii()));
                    State::MemberColon
                }
                State::MemberColon => input.expect(b"=").map(|()| State::Arguments(JsonParser::default()))?,
                State::Arguments(json) => json.read(input, None, &mut self.arguments).map(|()| State::Member)?,
                State::Member => input.expect(b",").map(|()| State::Parameter)?,
                _ => {
                    input.expect(b"(")?;
                    self.arguments.push('{');
                    State::Parameter
                }
            };
        }
    }

    fn push_key(&mut self, key: &str) {
        self.arguments.push_str(if mem::replace(&mut self.has_arguments, true) { ", " } else { "" });
        json::push_string(key, &mut self.arguments);
        self.arguments.push_str(": ");
    }

    /// Only the schema tells the string `42` from the number. A value that does not fit it is passed on as a string.
    fn tagged_value(&mut self, input: &mut Input, tags: &Tags) -> ParseResult<()> {
        let padded = [tags.padding.as_bytes(), &tags.close].concat();
        let ends = [&padded[..], &tags.close];
        if self.types == TypeSet::STRING {
            return json::raw_string(input, ends.into_iter(), &mut self.arguments).map(|()| self.arguments.push('"'));
        }
        loop {
            let (text, end) = input.until(ends.into_iter());
            self.value.push_str(&to_text(text));
            if !self.types.has_strings() && self.value.starts_with(['[', '{']) {
                self.quoting = text.iter().fold(self.quoting, |quoting, &byte| quoting.after(byte));
            }
            match end {
                Some(_) if self.quoting == Quoting::Outside => break,
                Some(end) => self.value.push_str(&to_text(ends[end])),
                None => {
                    // Emitted verbatim, a truncated value could close the arguments and look like a complete call.
                    if input.ended {
                        json::push_string(&self.value, &mut self.arguments);
                        self.arguments.pop();
                    }
                    return Err(input.end_of_input());
                }
            }
            self.quoting = Quoting::Inside;
        }
        let value = mem::take(&mut self.value);
        match json::repair(&value).filter(|json| !json.starts_with('"') && self.types.allows(json)) {
            Some(json) => self.arguments.push_str(&json),
            None => json::push_string(&value, &mut self.arguments),
        }
        Ok(())
    }
}

fn name(input: &mut Input, is_part: impl Fn(u8) -> bool) -> ParseResult<String> {
    input.whitespace();
    let name = input.word(is_part)?;
    Ok(to_text(input.take(name.len())))
}

/// The namespace and the number may be missing.
fn name_in_id(id: &str) -> ParseResult<String> {
    let id = id.strip_prefix(NAMESPACE).unwrap_or(id);
    let numbered = id.rsplit_once(':').filter(|(_, number)| number.bytes().all(|byte| byte.is_ascii_digit()));
    let name = numbered.map_or(id, |(name, _)| name);
    if name.is_empty() { Err(ParseError::Malformed) } else { Ok(name.to_owned()) }
}
