//! The built-in templates. The expected prompts are those of DeepSeek's encoders: deepseek-recipe 0.2.0 for V4, and
//! encoding_dsv32.py for V3.2. `oracles.rs` checks the long passages that are left out here.

use dwell_text::{Chat, ChatTemplate};
use serde_json::{Value, json};

use crate::fixtures::{Fixture, messages};

pub(crate) fn built_in(model_type: &str, encoder: Option<&str>) -> ChatTemplate {
    let encoder = encoder.map(|code| ("encoding/encoding_dsv4.py", code.into()));
    let files = [("config.json", json!({"model_type": model_type}))].into_iter().chain(encoder);
    Fixture::folder(&Vec::from_iter(files)).template().unwrap().unwrap()
}

pub(crate) const PREVIEW: Option<&str> = Some("import json\nREASONING_EFFORT_MAX = ('..')");

/// With short names for the markers.
fn render(template: &ChatTemplate, chat: &Chat) -> String {
    let markers = [("<｜begin▁of▁sentence｜>", "^"), ("<｜end▁of▁sentence｜>", "$"), ("｜DSML｜", "#"), ("｜", "")];
    markers.iter().fold(template.render(chat).unwrap(), |text, (long, short)| text.replace(long, short))
}

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content, "reasoning_content": (role == "assistant").then_some("Hm.")})
}

/// Two calls, whose results come back out of order.
fn round() -> [Value; 4] {
    let call = |id, arguments| json!({"id": id, "function": {"name": id, "arguments": arguments}});
    let mut calling = say("assistant", "Ok.");
    calling["tool_calls"] = json!([call("f", r#"{"x": 1.0, "y": ["é"], "z": "\"1\""}"#), call("g", "{}")]);
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": id});
    [say("user", "Go."), calling, result("g"), result("f")]
}

const CALL: &str = "<#invoke name=\"f\">\n<#parameter name=\"x\" string=\"false\">1.0</#parameter>\n\
    <#parameter name=\"y\" string=\"false\">[\"é\"]</#parameter>\n\
    <#parameter name=\"z\" string=\"true\">\"1\"</#parameter>\n</#invoke>";

#[test]
fn only_a_deepseek_model_without_a_template_gets_a_built_in_one() {
    for (name, tag) in [("deepseek32", "function_calls>"), ("deepseek4", "tool_calls>")] {
        let template = Fixture::gguf_of(name, &json!({})).template().unwrap().unwrap();
        assert!(template.source().contains(tag) && template.has_tools() && template.has_reasoning());
        let own = Fixture::gguf_of(name, &json!({"chat_template": "own"})).template().unwrap().unwrap();
        assert_eq!(own.source(), "own");
    }
    assert!(Fixture::gguf_of("deepseek2", &json!({})).template().unwrap().is_none());
}

#[test]
fn earlier_reasoning_is_dropped_and_only_v4_thinks_by_default() {
    let chat = messages(&json!([say("system", "S"), say("user", "A"), say("assistant", "B"), say("user", "C")]));
    let (chat, history) = (Chat::new(&chat), "^S<User>A<Assistant></think>B$<User>C<Assistant>");
    for (name, default) in [("deepseek_v4", "<think>"), ("deepseek_v32", "</think>")] {
        let template = built_in(name, None);
        for (chat, end) in [
            (chat.clone(), default),
            (chat.clone().reasoning_effort("none"), "</think>"),
            (chat.clone().reasoning_effort("low"), "<think>"),
            (chat.clone().variable("enable_thinking", false), "</think>"),
            (chat.clone().variable("thinking", true), "<think>"),
        ] {
            assert_eq!(render(&template, &chat), format!("{history}{end}"), "{name}");
        }
    }
}

#[test]
fn v4_has_results_in_the_users_turn_and_keeps_all_reasoning_if_there_are_tools() {
    let (template, chat) = (built_in("deepseek_v4", None), [&round()[..], &[say("user", "More.")]].concat());
    let (chat, tools) = (messages(&chat.into()), [json!({"name": "f", "strict": true})]);
    let rest = format!(
        "</think>Ok.\n\n<#tool_calls>\n{CALL}\n<#invoke name=\"g\">\n</#invoke>\n</#tool_calls>$\
         <User><tool_result>f</tool_result>\n\n<tool_result>g</tool_result>\n\nMore.<Assistant><think>"
    );
    assert_eq!(render(&template, &Chat::new(&chat)), format!("^<User>Go.<Assistant>{rest}"));
    let prompt = render(&template, &Chat::new(&chat).tools(&tools));
    assert!(prompt.starts_with("^\n\n## Tools\n\n"), "{prompt}");
    assert!(prompt.contains("\n\n{\"name\": \"f\", \"description\": \"\", \"parameters\": {}}\n\n"), "{prompt}");
    assert!(prompt.ends_with(&format!(".\n<User>Go.<Assistant><think>Hm.{rest}")), "{prompt}");
}

#[test]
fn v32_has_results_in_the_assistants_turn_and_keeps_reasoning_until_the_next_question() {
    let (template, chat) = (built_in("deepseek_v32", None), [&round()[..], &[say("user", "More.")]].concat());
    let chat = messages(&chat.into());
    let rest = format!(
        "</think>Ok.\n\n<#function_calls>\n{CALL}\n<#invoke name=\"g\">\n\n</#invoke>\n</#function_calls>$\
         \n\n<function_results>\n<result>f</result>\n<result>g</result>\n</function_results>\n\n"
    );
    let render = |messages| render(&template, &Chat::new(messages).variable("thinking", true));
    assert_eq!(render(&chat[..4]), format!("^<User>Go.<Assistant><think>Hm.{rest}<think>"));
    assert_eq!(render(&chat), format!("^<User>Go.<Assistant>{rest}</think><User>More.<Assistant><think>"));
}

#[test]
fn v4s_previews_have_their_own_levels_of_effort() {
    let chat = messages(&json!([say("user", "A")]));
    let current = Some("REASONING_EFFORT_PROMPTS = {}");
    for (encoder, expected) in [(None, "--AAB"), (current, "--AAB"), (PREVIEW, "----A")] {
        let template = built_in("deepseek_v4", encoder);
        let initial = |effort| {
            let prompt = render(&template, &Chat::new(&chat).reasoning_effort(effort));
            prompt.strip_prefix("^Reasoning Effort: ").unwrap_or("-")[..1].to_owned()
        };
        assert_eq!(["none", "low", "medium", "high", "max"].map(initial).concat(), expected);
    }
}

#[test]
fn a_late_system_message_leaves_the_start_of_the_prompt_alone() {
    let chat = messages(&json!([say("system", "S"), say("developer", "T"), say("user", "A"), say("system", "B")]));
    let prompt = render(&built_in("deepseek_v4", None), &Chat::new(&chat));
    assert_eq!(prompt, "^S\n\nT<User>A\n\n<system>\nB\n</system><Assistant><think>");
}

#[test]
fn a_role_or_an_effort_that_it_lacks_is_an_error() {
    let (template, chat) = (built_in("deepseek_v4", None), messages(&json!([say("user", "A"), say("critic", "B")])));
    let error = |chat: Chat| template.render(&chat).unwrap_err().to_string();
    assert!(error(Chat::new(&chat)).ends_with("it has no role critic"));
    assert!(error(Chat::new(&chat[..1]).variable("reasoning_effort", "some")).ends_with("low, high or max"));
}
