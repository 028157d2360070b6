//! A template's capabilities, detected by rendering small chats and looking for their text in the output.
//!
//! Inspecting the source would not work: templates reject or drop unsupported input in too many ways.

use serde_json::{Value, json};

use super::effort;
use crate::syntax::{DEEPSEEK_CALLS, ToolFormat};

/// The fields of a message under which clients send reasoning, and templates look for it.
pub(super) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Renders messages and tools unchanged, at a reasoning effort. None if the template fails.
type Render<'a> = &'a dyn Fn(&[&Value], &[Value], Option<&str>) -> Option<String>;

#[derive(Debug)]
pub(super) struct TemplateCaps {
    pub(super) supports_system: bool,
    /// False for Mistral Nemo, which drops the system message when the chat ends in a tool result.
    pub(super) keeps_system_after_tool: bool,
    /// A system message after the first turn stays where it is.
    pub(super) supports_late_system: bool,
    /// False for Qwen3.5, which requires a user message.
    pub(super) allows_no_user: bool,
    /// False for Llama 3.1, which lists the tools in the first user message.
    pub(super) allows_tools_without_user: bool,
    pub(super) allows_repeated_roles: bool,
    /// None if the template ignores tools and calls, or its format is unknown.
    pub(super) tool_format: Option<ToolFormat>,
    /// It has a known format, and describes the tools to the model.
    pub(super) lists_tools: bool,
    /// True for DeepSeek, whose templates join a call's arguments to a string.
    pub(super) needs_string_arguments: bool,
    pub(super) allows_no_description: bool,
    /// False for Hermes, whose templates need `parameters`, and `properties` in them.
    pub(super) allows_no_parameters: bool,
    /// False for Hermes, whose templates recurse for ever on the type `null`.
    pub(super) allows_null_type: bool,
    pub(super) supports_calls: bool,
    pub(super) supports_parallel_calls: bool,
    /// Mistral's templates want ids of nine characters.
    pub(super) allows_any_call_id: bool,
    pub(super) supports_results: bool,
    /// A tool result with no call before it, as is left when an agent truncates its history.
    pub(super) supports_orphan_results: bool,
    pub(super) reasoning_key: &'static str,
    /// A tool call may come with both text and reasoning.
    pub(super) supports_text_with_reasoning: bool,
    /// The text that came with a call is rendered after the result, which ends the turn too early.
    pub(super) puts_text_after_result: bool,
    /// The levels of reasoning effort, lowest first.
    pub(super) efforts: Vec<&'static str>,
}

impl TemplateCaps {
    pub(super) fn probe(source: &str, render: Render) -> Self {
        let message = |role: &str, text: &str| json!({"role": role, "content": text});
        let (system, user, reply) =
            (message("system", "_system_"), message("user", "_user_"), message("assistant", "_reply_"));
        let again = message("user", "_again_");
        let parameters = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}});
        let tool = json!({"name": "_tool_", "description": "A tool", "parameters": parameters});
        let tools = [json!({"type": "function", "function": tool})];
        let function = |arguments: Value| json!({"name": "_tool_", "arguments": arguments});
        let call_with = |id: &str, arguments| json!({"id": id, "type": "function", "function": function(arguments)});
        let calling = |calls: &[Value]| json!({"role": "assistant", "content": "", "tool_calls": calls});
        let answer = |id: &str| json!({"role": "tool", "name": "_tool_", "tool_call_id": id, "content": "_result_"});
        let result = answer("123456789");

        // Whether the output contains all of `words`, in order.
        let shows = |messages: &[&Value], tools: &[Value], words: &[&str]| {
            let Some(text) = render(messages, tools, None) else { return false };
            words.iter().try_fold(text.as_str(), |rest, word| Some(rest.split_once(word)?.1)).is_some()
        };
        let shows_step = |message: &Value, words: &[&str]| shows(&[&user, message, &result], &tools, words);
        let takes = |arguments| shows_step(&calling(&[call_with("123456789", arguments)]), &["_first_"]);
        let needs_string_arguments = !takes(json!({"key": "_first_"})) && takes(r#"{"key": "_first_"}"#.into());
        let call = |id: &str, value: &str| {
            let arguments = json!({"key": value});
            call_with(id, if needs_string_arguments { arguments.to_string().into() } else { arguments })
        };
        let first = call("123456789", "_first_");
        let one = calling(std::slice::from_ref(&first));
        let with = |fields: &[(&str, &str)]| {
            let mut message = one.clone();
            fields.iter().for_each(|&(key, text)| message[key] = text.into());
            message
        };

        let reasoning_key = REASONING_KEYS.into_iter().find(|key| shows_step(&with(&[(key, "_why_")]), &["_why_"]));
        let reasoning_key = reasoning_key.unwrap_or(REASONING_KEYS[0]);
        let undescribed = [json!({"type": "function", "function": {"name": "_tool_", "parameters": parameters}})];
        let lists_tools = ToolFormat::of(source).is_some() && shows(&[&user], &tools, &["_tool_"]);
        // DeepSeek's templates write calls but ignore tools. Its first ones garble every call after the first.
        let (rounds, calls) = ([&user, &one, &result, &reply, &again, &one, &result], [DEEPSEEK_CALLS, "_first_"]);
        let tool_format = ToolFormat::of(source).filter(|_| lists_tools || shows(&rounds, &tools, &calls.repeat(2)));
        let nullable = json!({"type": ["string", "null"], "description": "A key"});
        let allows = |parameters: Option<Value>| {
            let mut tool = json!({"type": "function", "function": {"name": "_tool_", "description": "A tool"}});
            parameters.into_iter().for_each(|parameters| tool["function"]["parameters"] = parameters);
            !lists_tools || shows(&[&user], &[tool], &["_tool_"])
        };
        // If even the simplest chat fails, rewrite nothing: the template's own error is more useful.
        let broken = !shows(&[&user], &[], &["_user_"]);
        Self {
            supports_system: broken || shows(&[&system, &user], &[], &["_system_"]),
            keeps_system_after_tool: shows(&[&system, &user, &one, &result], &tools, &["_system_"]),
            supports_late_system: broken
                || shows(&[&user, &reply, &system, &again], &[], &["_reply_", "_system_", "_again_"]),
            allows_no_user: broken || shows(&[&system], &[], &["_system_"]),
            allows_tools_without_user: broken || shows(&[&system], &tools, &["_system_"]),
            allows_repeated_roles: broken || shows(&[&user, &again], &[], &["_user_", "_again_"]),
            tool_format,
            lists_tools,
            needs_string_arguments,
            allows_no_description: shows(&[&user], &undescribed, &["_tool_"]),
            allows_no_parameters: allows(None),
            allows_null_type: allows(Some(json!({"type": "object", "properties": {"key": nullable}}))),
            efforts: effort::supported(source, |level| render(&[&user], &[], Some(level))),
            supports_calls: shows_step(&one, &["_first_"]),
            supports_parallel_calls: shows_step(
                &calling(&[first, call("987654321", "_second_")]),
                &["_first_", "_second_"],
            ),
            allows_any_call_id: shows(&[&user, &calling(&[call("id", "_first_")]), &answer("id")], &tools, &[]),
            supports_results: shows_step(&one, &["_result_"]),
            supports_orphan_results: shows(&[&user, &result], &tools, &["_result_"]),
            reasoning_key,
            supports_text_with_reasoning: shows_step(&with(&[("content", "_reply_"), (reasoning_key, "_why_")]), &[]),
            puts_text_after_result: shows_step(&with(&[("content", "_reply_")]), &["_result_", "_reply_"]),
        }
    }
}
