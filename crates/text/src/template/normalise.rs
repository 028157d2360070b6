//! Rewrites a chat into one that its template supports. A supported chat is unchanged.
//!
//! No rule moves text back by more than one turn, so a growing chat keeps its prefix and hits the prefix cache.

use std::mem;

use serde_json::{Map, Value, json};

use super::calls;
use super::caps::TemplateCaps;
use super::tojson::dumps;
use super::turn::{Call, Turn, append};
use super::value::Escape;
use crate::chat::Chat;
use crate::error::Result;
use crate::syntax::{NAMESPACE, ToolFormat};
use crate::tools::function;

/// The text of a turn that is inserted to satisfy a template. Some reject an empty one.
const PLACEHOLDER: &str = "...";

const TOOLS_BEFORE: &str = "You can call these tools, each of which is described by a line of JSON:\n<tools>";
const TOOLS_AFTER: &str = "\n</tools>\nTo call one, write its name and arguments as JSON between tags, like this:\n";
const RESULTS: &str = "\nIts result will come back between <tool_response> tags.";

/// The turns, and the tools if the template is to get any. Those are copied only one at a time.
pub(super) fn normalise(
    chat: &Chat,
    caps: &TemplateCaps,
    escape: Escape,
) -> Result<(Vec<Turn>, Option<impl Iterator<Item = Value>>)> {
    let mut turns = Turn::read_all(chat.messages, escape)?;
    let mut tools = (!chat.tools.is_empty()).then(|| chat.tools.iter().map(|tool| normalise_tool(tool, caps)));
    if let Some(tools) = tools.take_if(|_| !caps.lists_tools) {
        add_tool_prompt(&mut turns, tools, caps.tool_format, escape);
    }
    link_results(&mut turns, caps);
    if matches!(caps.tool_format, Some(ToolFormat::Dsml(_))) {
        sort_results(&mut turns);
    }
    turns = place_system(turns, caps);
    let allows_no_user = if tools.is_none() { caps.allows_no_user } else { caps.allows_tools_without_user };
    if !allows_no_user && !turns.iter().any(|turn| turn.is("user")) {
        turns.insert(turns.iter().take_while(|turn| turn.is("system")).count(), Turn::new("user", PLACEHOLDER.into()));
    }
    turns = inline_tool_use(turns, caps, escape);
    if !caps.allows_repeated_roles {
        turns = alternate(turns);
    }
    if caps.supports_results && !caps.keeps_system_after_tool {
        keep_system(&mut turns);
    }
    move_text_to_reasoning(&mut turns, caps);
    if !caps.supports_parallel_calls {
        turns = split_parallel_calls(turns);
    }
    Ok((turns, tools))
}

fn normalise_tool(tool: &Value, caps: &TemplateCaps) -> Value {
    let mut tool =
        if tool["function"].is_object() { tool.clone() } else { json!({"type": "function", "function": tool}) };
    let Some(function) = tool["function"].as_object_mut() else { return tool };
    function.retain(|_, value| !value.is_null());
    if !caps.allows_no_description {
        function.entry("description").or_insert("".into());
    }
    if !caps.allows_no_parameters
        && let Some(parameters) = function.entry("parameters").or_insert(json!({"type": "object"})).as_object_mut()
    {
        parameters.retain(|_, value| !value.is_null());
        parameters.entry("properties").or_insert(json!({}));
    }
    let properties = tool.pointer_mut("/function/parameters/properties").and_then(Value::as_object_mut);
    for schema in properties.into_iter().flat_map(Map::values_mut) {
        if !caps.allows_null_type {
            move_null_type(schema);
        }
        // gpt-oss's template joins the default of a choice to a string, and fails if it is not one.
        let is_joined =
            caps.tool_format == Some(ToolFormat::Harmony) && schema.get("enum").or(schema.get("oneOf")).is_some();
        if let Some(default) = schema.get_mut("default").filter(|default| is_joined && !default.is_string()) {
            *default = default.to_string().into();
        }
    }
    tool
}

/// Rewrites a `type` that includes null as the equivalent `anyOf`, here and in the values of a record.
fn move_null_type(schema: &mut Value) {
    let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let options =
        types.iter().any(|name| name == "null").then(|| types.iter().map(|name| json!({"type": name})).collect());
    let Some(fields) = schema.as_object_mut() else { return };
    if let Some(options) = options {
        fields.shift_remove("type");
        fields.entry("anyOf").or_insert(options);
    }
    fields.get_mut("additionalProperties").into_iter().for_each(move_null_type);
}

/// For a template that ignores tools. Without a format, the prompt asks for that of Hermes, which most models know.
fn add_tool_prompt(
    turns: &mut Vec<Turn>,
    tools: impl Iterator<Item = Value>,
    tool_format: Option<ToolFormat>,
    escape: Escape,
) {
    if !turns.first().is_some_and(|turn| turn.is("system")) {
        turns.insert(0, Turn::new("system", String::new()));
    }
    let lines: String = tools.map(|tool| format!("\n{}", dumps(function(&tool)))).collect();
    let example =
        Call { id: String::new(), name: "the tool's name".into(), arguments: json!({"a parameter": "its value"}) };
    let (example, results) =
        (calls::write(&[example], tool_format, escape), if tool_format.is_none() { RESULTS } else { "" });
    turns[0].append(&[TOOLS_BEFORE, &escape(&lines), TOOLS_AFTER, &example, results].concat());
}

/// Gives each result the id and the name of its call. One without an id answers the first call that is still open.
fn link_results(turns: &mut [Turn], caps: &TemplateCaps) {
    let fit = |id: &str| if caps.allows_any_call_id || id.chars().count() == 9 { id.to_owned() } else { short_id(id) };
    // Each with the id that the client gave it, its new one, and its name.
    let (mut open, mut number) = (Vec::<(String, String, String)>::new(), 0);
    for turn in turns {
        if turn.is("tool") {
            let given = turn.call_id();
            let place = open.iter().position(|(open, ..)| given.is_none_or(|given| given == open));
            let call = place.map(|place| open.remove(place));
            let id = call.as_ref().map_or_else(|| fit(given.unwrap_or("call")), |(_, id, _)| id.clone());
            turn.fields.insert("tool_call_id".into(), id.into());
            if let Some((.., name)) = call {
                turn.fields.entry("name").or_insert(Value::String(name));
            }
        } else if !turn.calls.is_empty() {
            open.clear();
            for call in &mut turn.calls {
                // Kimi's templates show a call's id in place of its name.
                let is_numbered = caps.tool_format == Some(ToolFormat::Kimi);
                let id = if is_numbered { format!("{NAMESPACE}{}:{number}", call.name) } else { fit(&call.id) };
                open.push((mem::replace(&mut call.id, id.clone()), id, call.name.clone()));
                number += 1;
            }
        }
    }
}

/// Puts results in the order of their calls, which is all that DeepSeek's models have to pair them by.
fn sort_results(turns: &mut [Turn]) {
    for round in turns.chunk_by_mut(|_, next| next.is("tool")) {
        if let [Turn { calls, .. }, results @ ..] = round {
            let place = |result: &Turn| calls.iter().position(|call| result.call_id() == Some(&call.id));
            results.sort_by_cached_key(|result| place(result).unwrap_or(calls.len()));
        }
    }
}

/// Nine digits that depend on `id` alone (by FNV-1a), and so stay the same from one request to the next.
fn short_id(id: &str) -> String {
    let hash =
        id.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    format!("{:09}", hash % 1_000_000_000)
}

/// Appends an unsupported system message to the previous turn, unless that is the assistant's. As a new user turn it
/// would make templates drop the reasoning of the current task.
fn place_system(turns: Vec<Turn>, caps: &TemplateCaps) -> Vec<Turn> {
    let mut placed: Vec<Turn> = Vec::with_capacity(turns.len());
    for turn in turns {
        let note = || format!("<system>\n{}\n</system>", turn.text);
        match placed.last_mut() {
            Some(last) if turn.is("system") && !caps.supports_late_system => match last.role.as_str() {
                "system" => last.merge(turn),
                "assistant" => placed.push(Turn::new("user", note())),
                _ => last.append(&note()),
            },
            _ => placed.push(turn),
        }
    }
    if !caps.supports_system && placed.first().is_some_and(|turn| turn.is("system")) {
        placed[0].role = "user".into();
        if placed.get(1).is_some_and(|turn| turn.is("user")) {
            let user = placed.remove(1);
            placed[0].merge(user);
        }
    }
    placed
}

/// For templates that show the system message within the user's last turn, and only while that ends the chat.
fn keep_system(turns: &mut Vec<Turn>) {
    if let [system, between @ .., last] = &mut turns[..]
        && system.is("system")
        && last.is("tool")
        && let Some(user) = between.iter_mut().rfind(|turn| turn.is("user"))
    {
        system.append(&user.text);
        user.text = mem::take(&mut system.text);
        turns.remove(0);
    }
}

/// Writes the tool calls and results that the template would drop into the messages' text.
fn inline_tool_use(turns: Vec<Turn>, caps: &TemplateCaps, escape: Escape) -> Vec<Turn> {
    let (mut output, mut after_call, mut joins) = (Vec::<Turn>::with_capacity(turns.len()), false, false);
    for mut turn in turns {
        let is_result = turn.is("tool");
        after_call = !turn.calls.is_empty() || (after_call && is_result);
        if !turn.calls.is_empty() && (caps.tool_format.is_none() || !caps.supports_calls) {
            let text = calls::write(&mem::take(&mut turn.calls), caps.tool_format, escape);
            turn.append(&text);
        }
        let shown = caps.tool_format.is_some() && caps.supports_results && (after_call || caps.supports_orphan_results);
        let rewritten = is_result && !shown;
        if rewritten {
            turn = Turn::new("user", format!("<tool_response>\n{}\n</tool_response>", turn.text));
        }
        match output.last_mut() {
            Some(last) if rewritten && joins => last.merge(turn),
            _ => output.push(turn),
        }
        joins = rewritten;
    }
    output
}

/// Makes user and assistant turns alternate, starting with the user. Calls and their results do not count.
fn alternate(turns: Vec<Turn>) -> Vec<Turn> {
    let mut merged: Vec<Turn> = Vec::with_capacity(turns.len());
    for turn in turns {
        match merged.last_mut() {
            Some(last) if last.role == turn.role && !turn.is("tool") => last.merge(turn),
            _ => merged.push(turn),
        }
    }
    let (mut taken, mut due) = (Vec::with_capacity(merged.len()), ["user", "assistant"]);
    for turn in merged {
        if turn.is(due[1]) {
            taken.push(Turn::new(due[0], PLACEHOLDER.into()));
            due.reverse();
        }
        if turn.is(due[0]) && turn.calls.is_empty() {
            due.reverse();
        }
        taken.push(turn);
    }
    taken
}

/// For templates that cannot render both text and reasoning before a call.
fn move_text_to_reasoning(turns: &mut [Turn], caps: &TemplateCaps) {
    let task = turns.iter().rposition(|turn| turn.is("user")).unwrap_or(0);
    for (index, turn) in turns.iter_mut().enumerate().filter(|(_, turn)| !turn.calls.is_empty()) {
        if (!caps.supports_text_with_reasoning && turn.reasoning.is_some())
            || (caps.puts_text_after_result && index > task)
        {
            append(turn.reasoning.get_or_insert_default(), &mem::take(&mut turn.text));
        }
    }
}

/// Gives each call a turn of its own, with its result after it.
fn split_parallel_calls(turns: Vec<Turn>) -> Vec<Turn> {
    let (mut split, mut turns) = (Vec::with_capacity(turns.len()), turns.into_iter().peekable());
    while let Some(mut turn) = turns.next() {
        if turn.calls.len() < 2 {
            split.push(turn);
            continue;
        }
        let mut results: Vec<_> = std::iter::from_fn(|| turns.next_if(|next| next.is("tool"))).collect();
        for call in mem::take(&mut turn.calls) {
            let result = results.iter().position(|result| result.call_id() == Some(&call.id));
            split.push(Turn { calls: vec![call], ..mem::replace(&mut turn, Turn::new("assistant", String::new())) });
            split.extend(result.map(|place| results.remove(place)));
        }
        split.extend(results);
    }
    split
}
