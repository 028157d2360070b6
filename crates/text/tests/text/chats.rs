//! Chats that a template would refuse or show only in part.

use dwell_text::Chat;
use serde_json::{Value, json};

use crate::fixtures::messages;
use crate::models::Model;

/// A template that shows each message as `role:content|`, and runs `rules` at each. It takes tools and shows calls.
fn template(rules: &str) -> String {
    let calls = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.arguments | tojson }}{% endfor %}";
    let tools = "{% for tool in tools or [] %}{{ tool.function.name }}|{% endfor %}";
    format!("{tools}{{% for m in messages %}}{rules}{{{{ m.role + ':' + m.content }}}}{calls}|{{% endfor %}}")
}

fn refusing(condition: &str) -> String {
    template(&format!("{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"))
}

fn render(template: &str, chat: &Value) -> String {
    Model::new(template).template.render(&Chat::new(&messages(chat))).unwrap()
}

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn calling(calls: &[(&str, Value)]) -> Value {
    let calls = calls.iter().map(|(id, arguments)| json!({"id": id, "function": {"name": id, "arguments": arguments}}));
    json!({"role": "assistant", "content": null, "tool_calls": calls.collect::<Value>()})
}

fn result(id: &str, content: &str) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": content})
}

#[test]
fn content_of_any_shape_becomes_text() {
    let chat = json!([
        {"role": "developer"},
        {"role": "user", "content": null},
        {"role": "user", "content": [{"type": "text", "text": "a"}, "b ", {"type": "input_text", "text": "c"}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]},
        {"role": "user", "content": [1, {"a": 2}]},
    ]);
    let note = "[An image was attached here, but you can only read text. Say that you cannot open it. Do not guess.]";
    assert_eq!(render(&template(""), &chat), format!("system:|user:|user:a\nb c|user:{note}|user:[1,{{\"a\":2}}]|"));
}

#[test]
fn media_that_the_model_cannot_read_are_counted() {
    let text = json!({"type": "text", "text": "image"});
    let parts = json!([{"type": "image_url", "text": ""}, text, {"type": "input_audio"}]);
    let chat = json!([{"role": "user", "content": parts}, {"role": "tool", "content": [{"type": "input_file"}]}]);
    assert_eq!(Model::new(&template("")).prepare(&Chat::new(&messages(&chat))).omitted_media, 3);
}

#[test]
fn the_values_in_arguments_that_are_strings_are_limited_over_the_chat() {
    let template = Model::new("{{ messages | length }}{# <tool_call> #}").template;
    let render = |arguments: &[String]| {
        let chat: Value = arguments.iter().map(|text| calling(&[("f", json!(text))])).collect();
        template.render(&Chat::new(&messages(&chat))).map_err(|error| error.to_string())
    };
    let zeros = |count: usize| "0,".repeat(count);
    let too_many = format!("{{\"a\": [{}0]}}", zeros((1 << 20) - 50));
    assert!(
        render(&[format!("{{'a': [{}]}}", zeros(100)), too_many]).unwrap_err().contains("over 1048576 JSON values")
    );
    assert!(render(&[format!("{{\"a\": \"{}\"}}", ",".repeat(1 << 20))]).is_ok());
}

#[test]
fn arguments_reach_the_template_as_an_object() {
    for (given, expected) in [
        (json!({"a": 1}), r#"{"a": 1}"#),
        (json!(r#"{"a":1}"#), r#"{"a": 1}"#),
        (json!("{'a': 1,}"), r#"{"a": 1}"#),
        (json!(r#"{"a": "cut"#), r#"{"arguments": "{\"a\": \"cut"}"#),
        (json!("[1]"), r#"{"arguments": [1]}"#),
        (json!(""), "{}"),
        (Value::Null, "{}"),
    ] {
        assert_eq!(
            render(&template(""), &json!([calling(&[("f", given)])])),
            format!("assistant:<tool_call>{expected}|")
        );
    }
}

#[test]
fn a_late_system_message_leaves_the_earlier_prompt_as_it_was() {
    let chat = [
        say("system", "a"),
        say("developer", "b"),
        say("user", "c"),
        calling(&[("f", json!({}))]),
        result("f", "d"),
        say("system", "e"),
        say("assistant", "f"),
        say("developer", "g"),
    ];
    let expected = "system:a\n\nb|user:c|assistant:<tool_call>{}|tool:d\n\n<system>\ne\n</system>|assistant:f|\
        user:<system>\ng\n</system>|";
    let late = "m.role == 'system' and not loop.first";
    for template in [refusing(late), template(&format!("{{% if {late} %}}{{% continue %}}{{% endif %}}"))] {
        assert_eq!(render(&template, &json!(chat)), expected);
        for len in 1..chat.len() {
            assert!(expected.starts_with(render(&template, &json!(chat[..len])).trim_end_matches('|')));
        }
    }
    assert!(render(&template(""), &json!(chat)).ends_with("tool:d|system:e|assistant:f|system:g|"));
}

#[test]
fn a_system_message_is_not_dropped_once_a_tool_has_answered() {
    let template = template("{% if m.role == 'system' and messages[-1].role != 'user' %}{% continue %}{% endif %}");
    let chat = json!([say("system", "a"), say("user", "b"), calling(&[("f", json!({}))]), result("f", "c")]);
    assert_eq!(render(&template, &chat), "user:a\n\nb|assistant:<tool_call>{}|tool:c|");
}

#[test]
fn a_template_that_demands_a_user_gets_one() {
    let chat = json!([say("developer", "a"), calling(&[("f", json!({}))]), result("f", "b")]);
    let demanding = refusing("'user' not in messages | map(attribute='role')");
    assert_eq!(render(&demanding, &chat), "system:a|user:...|assistant:<tool_call>{}|tool:b|");
    assert_eq!(render(&template(""), &chat), "system:a|assistant:<tool_call>{}|tool:b|");
}

#[test]
fn a_template_that_demands_alternating_roles_gets_them() {
    let template = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]");
    let chat =
        json!([say("system", "a"), say("user", "b"), say("user", "c"), calling(&[("f", json!({}))]), result("f", "d")]);
    let expected = "user:a\n\nb\n\nc|assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>|\
        user:<tool_response>\nd\n</tool_response>|";
    assert_eq!(render(&template, &chat), expected);
    assert_eq!(render(&template, &json!([say("assistant", "a"), say("user", "b")])), "user:...|assistant:a|user:b|");
}

#[test]
fn a_template_of_single_calls_gets_each_with_its_result() {
    let chat =
        json!([calling(&[("f", json!({"n": 1})), ("g", json!({"n": 2}))]), result("g", "two"), result("f", "one")]);
    let expected = r#"assistant:<tool_call>{"n": 1}|tool:one|assistant:<tool_call>{"n": 2}|tool:two|"#;
    assert_eq!(render(&refusing("(m.tool_calls or []) | length > 1"), &chat), expected);
}

#[test]
fn a_result_gets_the_name_of_its_call_and_an_id_that_the_template_takes() {
    let chat = json!([calling(&[("f", json!({})), ("g", json!({}))]), result("g", ""), say("tool", "")]);
    assert!(render(&template("{{ m.name }}"), &chat).ends_with("|gtool:|ftool:|"));
    let rules = "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}\
        {{ raise_exception('id') if id | length != 9 }}#{{ id }}{% endfor %}";
    let prompt = render(&template(rules), &chat);
    let ids: Vec<_> = prompt.split('#').skip(1).map(|rest| &rest[..9]).collect();
    assert!(ids[0] != ids[1] && ids[2..] == [ids[1], ids[0]], "{prompt}");
}

#[test]
fn reasoning_goes_under_the_key_that_the_template_reads() {
    for (given, read) in [("reasoning_content", "thinking"), ("reasoning", "reasoning_content")] {
        let chat = json!([{"role": "assistant", "content": "b", given: "a"}]);
        assert_eq!(render(&template(&format!("{{{{ m.{read} }}}}")), &chat), "aassistant:b|");
    }
}

#[test]
fn tools_that_a_template_ignores_are_described_and_their_calls_read() {
    let model = Model::new("{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}");
    let (asked, tools) =
        (messages(&json!([say("user", "a")])), [json!({"function": {"name": "f", "description": "<s>"}})]);
    let chat = Chat::new(&asked).tools(&tools);
    let (prompt, prepared) = (model.template.render(&chat).unwrap(), model.prepare(&chat));
    assert!(prompt.starts_with("system:") && prompt.contains(r#"{"name": "f", "description": "<s>"}"#), "{prompt}");
    assert!(!prepared.tokens.iter().any(|&token| model.tokenizer.is_special(token)));
    let reply =
        Model::read(&prepared.parser, &model.tokens(r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#));
    assert_eq!(reply.parsed_calls(), [("f", json!({}))]);
}

/// Like DeepSeek's, it ignores tools, and fails unless arguments are a string.
fn deepseek(comment: &str, opens_calls: &str) -> Model {
    Model::new(&format!(
        "{{# {comment} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}\
        {{{{ '<｜tool▁calls▁begin｜>' if {opens_calls} }}}}{{{{ '=' + c.function.arguments }}}}{{% endfor %}}|{{% endfor %}}"
    ))
}

#[test]
fn deepseek_is_shown_its_tools_and_its_own_format() {
    let chat = messages(&json!([say("user", "a"), calling(&[("f", json!({"n": [1, 2]}))]), result("f", "b")]));
    let tools = [json!({"name": "f", "description": "d"})];
    let chat = Chat::new(&chat).tools(&tools);
    for (comment, example) in [
        ("", "the tool's name<｜tool▁sep｜>{\"a parameter\": \"its value\"}"),
        ("```json", "function<｜tool▁sep｜>the tool's name\n```json\n{\"a parameter\": \"its value\"}\n```"),
    ] {
        let prompt = deepseek(comment, "true").template.render(&chat).unwrap();
        let example =
            format!("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{example}<｜tool▁call▁end｜><｜tool▁calls▁end｜>");
        assert!(prompt.contains("<tools>\n{\"name\": \"f\", \"description\": \"d\"}\n</tools>"), "{prompt}");
        assert!(prompt.ends_with(&format!("{example}|a|<｜tool▁calls▁begin｜>={{\"n\": [1, 2]}}|b|")), "{prompt}");
    }
    let prompt = deepseek("```json", "m is sameas messages[1]").template.render(&chat).unwrap();
    assert!(prompt.contains("|a|<tool_call>") && !prompt.contains("tool▁"), "{prompt}");
}

#[test]
fn kimis_calls_get_ids_that_name_their_tools() {
    let source = "{# <|tool_calls_section_begin|> #}{{ tools }}{% for m in messages %}\
        {% for c in m.tool_calls or [] %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}\
        {{ m.tool_call_id }}{{ m.content }}|{% endfor %}";
    let (both, last) = (calling(&[("f", json!({})), ("g", json!({}))]), calling(&[("f", json!({}))]));
    let chat = json!([both, result("g", "a"), result("f", "b"), last, result("f", "c")]);
    let expected = "Nonefunctions.f:0{}functions.g:1{}|functions.g:1a|functions.f:0b|functions.f:2{}|functions.f:2c|";
    assert_eq!(render(source, &chat), expected);
    let expected = "None<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}\
        <|tool_call_end|><|tool_calls_section_end|>|";
    assert_eq!(render(&source.replace("m.tool_calls", "none"), &json!([last])), expected);
}

#[test]
fn granites_calls_are_written_with_its_token_and_their_arguments_stay_text() {
    let model = Model::new("{# <|tool_call|> #}{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}");
    let chat = messages(&json!([calling(&[("f", json!({"a": "<|tool_call|>"}))])]));
    let json = crate::fixtures::bytes(r#"[{"name": "f", "arguments": {"a": "<|tool_call|>"}}]"#);
    assert_eq!(model.prepare(&Chat::new(&chat)).tokens, [model.tokens("None<|tool_call|>"), json].concat());
}

#[test]
fn reasoning_effort_becomes_what_templates_read() {
    let template = Model::new("{{ enable_thinking }} {{ reasoning_effort }}").template;
    let render = |chat: Chat| template.render(&chat).unwrap_or_else(|error| error.to_string());
    assert_eq!(render(Chat::new(&[]).reasoning_effort("none")), "False low");
    assert_eq!(render(Chat::new(&[]).reasoning_effort("xhigh")), "True high");
    assert_eq!(render(Chat::new(&[]).variable("enable_thinking", false).reasoning_effort("medium")), "False medium");
    assert!(render(Chat::new(&[]).reasoning_effort("lots")).starts_with("the reasoning effort \"lots\" is not known"));
}

#[test]
fn a_template_gets_the_nearest_effort_that_it_supports() {
    let only = |levels| {
        format!("{{{{ raise_exception('no') if reasoning_effort | default('{}') not in [{levels}] }}}}", "high")
    };
    for (rules, expected) in [
        (only("'xhigh', 'medium', 'low'"), "low low low medium xhigh xhigh xhigh"),
        (only("'none', 'high'"), "none none high high high high high"),
        ("{{ '' if reasoning_effort == 'max' or tool_choice == 'none' }}".into(), "low low low medium high max max"),
        (String::new(), "low low low medium high high high"),
    ] {
        let template = Model::new(&(rules + "{{ reasoning_effort }}")).template;
        let render = |effort| template.render(&Chat::new(&[]).reasoning_effort(effort)).unwrap();
        assert_eq!(["none", "minimal", "low", "medium", "high", "xhigh", "max"].map(render).join(" "), expected);
    }
}

/// The first two are as in GLM-5.2 and 5.3, and the third as in llama.cpp's template for DeepSeek V4.
#[test]
fn a_level_is_unsupported_if_the_template_takes_it_for_another_that_it_names() {
    for (source, expected) in [
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high max"),
        ("{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}", "low low high high max"),
        ("{{ reasoning_effort if reasoning_effort in ['high', 'max'] else '-' }}", "- - - high max"),
    ] {
        let template = Model::new(source).template;
        let render = |effort| template.render(&Chat::new(&[]).reasoning_effort(effort)).unwrap();
        assert_eq!(["none", "low", "medium", "high", "max"].map(render).join(" "), expected);
    }
}

#[test]
fn a_template_that_demands_a_user_only_with_tools_gets_one_then() {
    let template = Model::new(&refusing("tools and 'user' not in messages | map(attribute='role')")).template;
    let (chat, tools) = (messages(&json!([say("system", "a")])), [json!({"name": "f"})]);
    assert_eq!(template.render(&Chat::new(&chat).tools(&tools)).unwrap(), "f|system:a|user:...|");
    assert_eq!(template.render(&Chat::new(&chat)).unwrap(), "system:a|");
}

#[test]
fn a_template_like_that_of_hermes_gets_tools_that_it_can_render() {
    let rules = "{% for tool in tools or [] %}{% for _, part in tool.function.parameters.properties | items %}\
        {{ raise_exception('null') if 'null' in (part.type or '') }}{% endfor %}{{ tool.function | tojson }}{% endfor %}";
    let template = Model::new(&format!("{{# <tool_call> #}}{rules}")).template;
    let nullable = json!({"a": {"type": ["string", "null"]}, "b": {"type": ["string", "integer"]}});
    let moved = json!({"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "b": nullable["b"]});
    for (parameters, expected) in [
        (Value::Null, json!({"type": "object", "properties": {}})),
        (json!({"properties": null}), json!({"properties": {}})),
        (json!({"properties": nullable}), json!({"properties": moved})),
    ] {
        let prompt = template.render(&Chat::new(&[]).tools(&[json!({"name": "f", "parameters": parameters})])).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&prompt).unwrap()["parameters"], expected);
    }
}

#[test]
fn a_last_message_of_the_assistant_is_continued_where_asked() {
    let template = Model::new(&(template("") + "{{ 'assistant:' if add_generation_prompt }}")).template;
    let chat = messages(&json!([say("user", "a"), say("assistant", "b ")]));
    let render = |chat, continues| template.render(&Chat::new(chat).continue_final_message(continues)).unwrap();
    assert_eq!(render(&chat, true), "user:a|assistant:b ");
    assert_eq!(render(&chat, false), "user:a|assistant:b |assistant:");
    assert_eq!(render(&chat[..1], true), "user:a|assistant:");
}

#[test]
fn a_malformed_or_refused_chat_is_an_error_that_says_why() {
    let template = Model::new(&refusing("m.content == 'bad'")).template;
    for (message, expected) in [
        (json!({"content": "a"}), "message 0 has no role"),
        (json!({"role": "assistant", "tool_calls": [{}]}), "message 0 has a tool call with no name"),
        (json!({"role": "assistant", "tool_calls": vec![0; 4097]}), "message 0 has over 4096 calls"),
        (say("user", "bad"), "refuses this chat: no"),
    ] {
        let error = template.render(&Chat::new(&messages(&json!([message])))).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
