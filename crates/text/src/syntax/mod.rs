//! The syntax of reasoning and tool calls. The parser and the grammar are both driven by this data.

mod families;

pub(crate) use families::{DEEPSEEK_CALLS, ToolFormat, reasoning_markers};

use crate::tokenizer::Tokenizer;
use crate::tools::Tool;
use crate::vocabulary::SPECIAL;

/// The longest unquoted name, key or number. It bounds how much is rescanned when more input arrives.
pub(crate) const MAX_WORD: usize = 256;

/// Before the name of a tool, for gpt-oss and Kimi.
pub(crate) const NAMESPACE: &str = "functions.";

/// The digits of a call's number.
pub(crate) const MAX_DIGITS: usize = 6;

/// Where the prompt ends, and so where the reply starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PromptEnd {
    /// At the start of the assistant's turn.
    Turn,
    /// Just after the marker that opens reasoning.
    Reasoning,
    /// After reasoning that the template has closed.
    Answer,
    /// Inside an answer that is to be continued.
    Text,
}

/// A delimiter, such as `<tool_call>`. Each special token in it is prefixed with [`SPECIAL`].
pub(crate) type Marker = Vec<u8>;

/// One part of a call. White space in a marker is what the model was trained on; the parser accepts any amount.
pub(crate) enum Step {
    Marker(Marker),
    /// The tool's name.
    Name,
    /// Kimi's call id, `functions.NAME:NUMBER`, of which only the name is kept.
    NumberedName,
    /// An optional marker, followed by a call id. The id is dropped, because the server assigns its own.
    Id(Marker),
    /// The arguments, as a JSON object.
    Arguments,
    /// A JSON object that holds the name, and the arguments under this key.
    JsonCall(&'static str),
    /// Each argument between tags, with strings unquoted.
    Parameters(Tags),
    /// Python's keyword arguments, in parentheses.
    Keywords,
}

pub(crate) struct Tags {
    pub(crate) key: Marker,
    /// Between the key and the value.
    pub(crate) between: Vec<Marker>,
    /// What follows those, if the model says which kind of value comes: for a string, and for JSON.
    pub(crate) kinds: Option<[Marker; 2]>,
    /// Surrounds the value, and is stripped from it.
    pub(crate) padding: &'static str,
    pub(crate) close: Marker,
    /// After the last argument.
    pub(crate) end: Marker,
}

impl Tags {
    /// The bytes that a key cannot hold.
    pub(crate) fn key_ends(&self) -> [u8; 4] {
        let next = self.between.first().and_then(|marker| marker.first()).filter(|byte| byte.is_ascii());
        [b'<', b'>', b'\n', *next.unwrap_or(&b'<')]
    }
}

#[derive(Default)]
pub(crate) struct CallSyntax {
    /// The markers that open a call, each with the step that follows it. The first is the canonical one. If there are
    /// none, a call can only start the answer.
    pub(crate) opens: Vec<(Marker, usize)>,
    pub(crate) steps: Vec<Step>,
    /// The markers after each call's arguments. The call is complete without them.
    pub(crate) ends: Vec<Marker>,
    pub(crate) close: Marker,
    /// The marker that begins another call before the closing one, and the step that follows it.
    pub(crate) next: Option<(Marker, usize)>,
    /// The calls are a JSON list after one opening marker.
    pub(crate) in_list: bool,
    /// Gemma's string delimiter. Strings have no escapes, and keys are unquoted.
    pub(crate) quote: Option<Marker>,
    /// The model writes the keys of JSON arguments in sorted order.
    pub(crate) sorts_keys: bool,
}

impl CallSyntax {
    /// The marker that ends a complete call, if there is one.
    pub(crate) fn end_marker(&self) -> Option<&[u8]> {
        match self.steps.last() {
            _ if !self.close.is_empty() => Some(self.close.trim_ascii()),
            Some(Step::Parameters(tags)) => Some(tags.end.trim_ascii()),
            _ => None,
        }
    }

    /// Whether `byte` can be in a tool's unquoted name, which ends where the next marker begins.
    pub(crate) fn is_name_byte(&self, byte: u8) -> bool {
        let ends_name = |steps: &[Step]| matches!(steps, [Step::Name, Step::Marker(next)] if next.trim_ascii_start().first() == Some(&byte));
        is_name_byte(byte) && !self.steps.windows(2).any(ends_name)
    }
}

/// Whether `byte` can be in an unquoted name.
pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte > b' ' && byte != SPECIAL && !b"<>[]{}()\"'\\".contains(&byte)
}

/// A reply that is a series of messages, each with a header that says whether it is reasoning, text or a call.
pub(crate) struct Messages {
    /// Includes the role.
    pub(crate) start: Marker,
    pub(crate) headers: Headers,
    pub(crate) end: Marker,
}

pub(crate) enum Headers {
    /// gpt-oss names a channel and any recipient.
    Harmony { channel: Marker, constrain: Marker, message: Marker },
    /// One of three markers, perhaps after a name.
    Inkling { reasoning: Marker, text: Marker, call: Marker },
}

/// The syntax of one reply. The default is plain text.
#[derive(Default)]
pub(crate) struct ReplySyntax {
    pub(crate) reasoning: Option<(Marker, Marker)>,
    /// Tags around the answer, which are dropped.
    pub(crate) answer: Option<(Marker, Marker)>,
    pub(crate) messages: Option<Messages>,
    pub(crate) calls: Option<CallSyntax>,
    pub(crate) tools: Vec<Tool>,
    /// The special tokens that occur in the markers. The parser skips all others.
    pub(crate) special_tokens: Vec<u32>,
}

impl ReplySyntax {
    pub(crate) fn marker(&mut self, text: &str, tokenizer: &Tokenizer) -> Marker {
        let mut marker = text.as_bytes().to_vec();
        for (token, offset) in tokenizer.find_special(text).into_iter().rev() {
            marker.insert(offset, SPECIAL);
            self.special_tokens.push(token);
        }
        marker
    }

    /// Whether a call has no marker, and can only start the answer.
    pub(crate) fn has_unmarked_calls(&self) -> bool {
        self.messages.is_none() && self.calls.as_ref().is_some_and(|calls| calls.opens.is_empty())
    }

    /// Whether a call of the tool `name` can be parsed. Outside JSON, names are unquoted.
    pub(crate) fn is_valid_name(&self, name: &str) -> bool {
        let Some(calls) = &self.calls else { return true };
        let is_numbered = calls.steps.iter().any(|step| matches!(step, Step::NumberedName));
        let len = name.len() + if is_numbered { NAMESPACE.len() + 1 + MAX_DIGITS } else { 0 };
        (self.messages.is_none() && matches!(calls.steps.last(), Some(Step::JsonCall(_))))
            || (len <= MAX_WORD && name.bytes().all(|byte| calls.is_name_byte(byte)))
    }

    pub(crate) fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

/// Converts to text, writing out any special tokens.
pub(crate) fn to_text(bytes: &[u8]) -> String {
    bytes.split(|&byte| byte == SPECIAL).map(String::from_utf8_lossy).collect()
}
