//! Requests that are refused, and how each API says so.

use std::io::Write;

use serde_json::{Value, json};

use crate::client::Answer;
use crate::rig::{Rig, Setup, assert_has, say, with};
use crate::routes::{ALL, CHATS, Route, text};

/// Checks that an error has its API's shape, and gives what is inside.
#[track_caller]
pub(crate) fn refusal(route: Route, answer: Answer, status: u16) -> Value {
    let body = answer.json(status);
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ");
    let expected = if route == Route::Messages {
        ["type error request_id", "type message"]
    } else {
        ["error", "message type param code"]
    };
    assert_eq!([keys(&body), keys(&body["error"])], expected);
    body["error"].clone()
}

#[test]
fn a_prompt_past_the_context_is_refused_at_once_with_both_numbers() {
    let rig = Rig::with(Setup { context: 256, ..Setup::default() });
    rig.allow(Some(0));
    for route in ALL {
        let request = route.request(&"a".repeat(1000));
        let frame = route.pick([
            "",
            "{user\n}\n{assistant\n",
            "{user\n}\n{assistant\n",
            "thinking false\n{user\n}\n{assistant\n",
        ]);
        let tokens = 1000 + frame.len();
        for answer in [rig.post(route.path(), &request), rig.stream(route.path(), &request)] {
            let error = refusal(route, answer, 400);
            if route == Route::Messages {
                assert_eq!(error["message"], format!("prompt is too long: {tokens} tokens > 256 maximum"));
            } else {
                assert_eq!(error["code"], "context_length_exceeded");
                assert_has(&error["message"], &["maximum context length is 256 tokens", &tokens.to_string()]);
            }
        }
    }
}

#[test]
fn a_prompt_far_past_the_context_is_not_tokenised_to_its_end() {
    // The pattern that splits words would give up on that much white space.
    let (rig, prompt) =
        (Rig::with(Setup { context: 256, ..Setup::default() }), "a".repeat(40_000) + &" ".repeat(1_100_000));
    let error = refusal(Route::Completions, rig.post("/v1/completions", &Route::Completions.request(&prompt)), 400);
    assert_has(&error["message"], &["maximum context length is 256 tokens", "1140000"]);
    let count = rig.post("/v1/messages/count_tokens", &Route::Messages.request(&prompt)).json(200);
    assert!(count["input_tokens"].as_u64().unwrap().abs_diff(1_140_000) < 2000, "{count}");
}

#[test]
fn an_error_quotes_only_the_ends_of_a_long_value() {
    let choice = json!({"tool_choice": {"type": "tool", "name": "я".repeat(50_000)}});
    let rig = Rig::new();
    let answer = rig.post("/v1/messages", &with(&Route::Messages.request("a"), choice));
    let id = answer.header("request-id").unwrap().to_owned();
    let body = answer.json(400);
    assert_has(&body["error"]["message"], &["`tool_choice` must be", "я...я", "is not"]);
    assert!(body.to_string().len() < 5000 && body["request_id"] == id);
}

#[test]
fn a_template_that_raises_gives_its_message() {
    let rig = Rig::new();
    for route in CHATS {
        assert_has(
            &refusal(route, rig.stream(route.path(), &route.request("rude")), 400)["message"],
            &["mind your manners"],
        );
    }
}

#[test]
fn a_body_that_is_no_json_object_is_refused() {
    let (rig, deep) = (Rig::new(), "[".repeat(100_000));
    for route in ALL {
        for body in [&b""[..], b"{\"model\": ", b"[]", b"{\"a\": \"\xff\"}", b"{\"a\": \"\\ud8", deep.as_bytes()] {
            let error = refusal(route, rig.send(&format!("POST {}", route.path()), &[], body).answer(), 400);
            assert_eq!(error["type"], "invalid_request_error");
            assert_has(&error["message"], &["JSON"]);
        }
    }
}

#[test]
fn a_body_that_curl_sends_from_a_windows_file_is_read() {
    let (rig, form) = (Rig::new(), [("content-type", "application/x-www-form-urlencoded")]);
    for route in ALL {
        let body = format!("\u{feff}{:#}\n", route.request(&say("a"))).replace('\n', "\r\n");
        let answer = rig.send(&format!("POST {}", route.path()), &form, body).answer().json(200);
        assert_eq!(route.hear_whole(&answer).text, "a");
    }
}

#[test]
fn a_field_that_is_wrong_or_cannot_be_honoured_is_named() {
    use Route::{Chat, Completions, Messages, Responses};
    let rig = Rig::new();
    let cases = [
        (Chat, "messages", json!({"messages": []})),
        (Chat, "messages", json!({"messages": "hi"})),
        (Chat, "messages[0].role", json!({"messages": [{"role": "narrator", "content": "a"}]})),
        (Chat, "messages[0].content", json!({"messages": [{"role": "user", "content": 5}]})),
        (Chat, "temperature", json!({"temperature": -1})),
        (Chat, "temperature", json!({"temperature": "hot"})),
        (Chat, "top_p", json!({"top_p": 1.5})),
        (Chat, "stream", json!({"stream": "yes"})),
        (Chat, "max_completion_tokens", json!({"max_completion_tokens": -5})),
        (Chat, "n_predict", json!({"max_completion_tokens": null, "n_predict": -3})),
        (Chat, "min_tokens", json!({"min_tokens": -1})),
        (Chat, "stop_token_ids[0]", json!({"stop_token_ids": [258]})),
        (Chat, "n", json!({"n": 0})),
        (Chat, "n", json!({"n": 129})),
        // More than may run and wait together, so that a 429 would be for ever.
        (Chat, "n", json!({"n": 69})),
        (Chat, "top_logprobs", json!({"logprobs": true, "top_logprobs": 21})),
        (Chat, "logprobs", json!({"top_logprobs": 2})),
        (Chat, "logprobs", json!({"logprobs": true, "top_logprobs": 20, "n": 20, "max_completion_tokens": 10_000})),
        (Completions, "logprobs", json!({"logprobs": 20, "n": 20, "max_tokens": 10_000})),
        (Chat, "logit_bias", json!({"logit_bias": {"258": 1}})),
        (Chat, "logit_bias.5", json!({"logit_bias": {"5": 101}})),
        (Chat, "stop", json!({"stop": vec!["a"; 65]})),
        (Chat, "stop[0]", json!({"stop": [1]})),
        (Chat, "tools[0].function.name", json!({"tools": [{"type": "function", "function": {}}]})),
        (Chat, "tool_choice", json!({"tool_choice": "required"})),
        (Chat, "tool_choice", json!({"tool_choice": {"type": "function", "function": {"name": "absent"}}})),
        (Chat, "response_format.type", json!({"response_format": {"type": "yaml"}})),
        (Chat, "response_format.json_schema.schema", json!({"response_format": {"type": "json_schema"}})),
        (Chat, "modalities", json!({"modalities": ["text", "audio"]})),
        (Chat, "functions", json!({"functions": [{"name": "f"}]})),
        (Completions, "prompt", json!({"prompt": null})),
        (Completions, "prompt", json!({"prompt": [1, -2]})),
        (Completions, "suffix", json!({"suffix": "end"})),
        (Completions, "best_of", json!({"best_of": 3})),
        (Responses, "input", json!({"input": []})),
        (Responses, "input[0]", json!({"input": [{"type": "item_reference", "id": "msg_1"}]})),
        (Responses, "input[0].call_id", json!({"input": [{"type": "function_call", "output": "a"}]})),
        (Responses, "previous_response_id", json!({"previous_response_id": "resp_1"})),
        (Responses, "tools[0].name", json!({"tools": [{"type": "namespace", "name": "n".repeat(257)}]})),
        (Responses, "background", json!({"background": true})),
        (Responses, "truncation", json!({"truncation": "auto"})),
        (Responses, "tool_choice", json!({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}})),
        (Messages, "max_tokens", json!({"max_tokens": null})),
        (
            Messages,
            "messages[0].content[0].text",
            json!({"messages": [{"role": "user", "content": [{"type": "text"}]}]}),
        ),
        (Messages, "mcp_servers", json!({"mcp_servers": [{"type": "url"}]})),
    ];
    for (route, field, wrong) in cases {
        let error = refusal(route, rig.post(route.path(), &with(&route.request("a"), wrong)), 400);
        assert!(text(&error["message"]).starts_with(&format!("`{field}` ")), "{field}: {error}");
        assert!(route == Messages || error["param"] == field, "{error}");
    }
    for prompt in [json!(""), json!([]), json!([258])] {
        refusal(Completions, rig.post("/v1/completions", &json!({"prompt": prompt})), 400);
    }
}

#[test]
fn null_and_harmless_values_of_those_fields_are_accepted() {
    let rig = Rig::new();
    let harmless = json!({
        "temperature": null, "stop": null, "tools": [], "tool_choice": null, "n": 1.0, "seed": -1, "suffix": "",
        "best_of": 1, "background": false, "previous_response_id": null, "functions": [], "modalities": ["text"],
        "store": true, "user": "me", "logit_bias": {}, "response_format": {"type": "text"}, "truncation": "disabled",
    });
    for route in ALL {
        assert_eq!(route.ask(&rig, &with(&route.request(&say("a")), harmless.clone())).text, "a");
    }
}

#[test]
fn a_schema_that_is_too_deep_or_wrong_is_refused() {
    let rig = Rig::new();
    let deep = (0..110).fold(json!({"type": "integer"}), |inner, _| json!({"type": "array", "items": inner}));
    for schema in [deep, json!({"type": "colour"})] {
        let format = json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
        let answer = rig.post("/v1/chat/completions", &with(&Route::Chat.limited("a", 1), format));
        assert_has(&refusal(Route::Chat, answer, 400)["message"], &["schema"]);
    }
}

#[test]
fn a_body_past_the_limit_is_refused_however_it_is_sent() {
    let (rig, large) = (Rig::new(), vec![b' '; (32 << 20) + 1]);
    // The client sends all of it before it reads, and must still get the answer.
    let error = refusal(Route::Messages, rig.send("POST /v1/messages", &[], &large).answer(), 413);
    assert_eq!(error["type"], "request_too_large");

    let head = format!("{:x}\r\n", large.len());
    let mut call = rig.send("POST /v1/responses", &[("transfer-encoding", "chunked")], head);
    call.0.get_mut().write_all(&large).and_then(|()| call.0.get_mut().write_all(b"\r\n0\r\n\r\n")).unwrap();
    assert_has(&refusal(Route::Responses, call.answer(), 413)["message"], &["32 MiB"]);

    let asks_first = [("content-length", "99999999999"), ("expect", "100-continue")];
    refusal(Route::Chat, rig.send("POST /v1/chat/completions", &asks_first, "").answer(), 413);
    let many_values = format!("{{\"prompt\": [{}0]}}", "0,".repeat(1 << 20));
    refusal(Route::Completions, rig.send("POST /v1/completions", &[], many_values).answer(), 413);
}

#[test]
fn json_within_strings_counts_towards_the_limit_on_values() {
    // Each half is within the limit. The stray quote must not hide what follows it.
    let (rig, half) = (Rig::new(), format!("{{'q': '\"', 'a': [{}0]}}", "0,".repeat(1 << 19)));
    let call = json!({"type": "function_call", "call_id": "1", "name": "f", "arguments": half});
    let chat = json!({"messages": [{"role": "assistant", "tool_calls": [{"function": call}]}], "guided_json": half});
    for (route, request) in [(Route::Chat, chat), (Route::Responses, json!({"input": [call, call]}))] {
        assert_has(&refusal(route, rig.post(route.path(), &request), 413)["message"], &["1048576 JSON values"]);
    }
}

#[test]
fn the_text_within_arguments_and_the_number_of_tools_have_no_limit_of_their_own() {
    let rig = Rig::new();
    let call = json!({"function": {"name": "f", "arguments": json!({"csv": ",".repeat(1 << 20)}).to_string()}});
    let answer = rig.post(Route::Chat.path(), &json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}));
    assert_eq!(refusal(Route::Chat, answer, 400)["code"], "context_length_exceeded");
    let tools: Value = (0..40_000).map(|n| json!({"name": format!("f{n}"), "defer_loading": n > 0})).collect();
    rig.post(Route::Messages.path(), &with(&Route::Messages.request(&say("a")), json!({"tools": tools}))).json(200);
}

#[test]
fn a_head_past_the_limit_is_refused() {
    let rig = Rig::new();
    let status = |bytes| rig.send("GET /health", &[("x-padding", &"a".repeat(bytes))], "").answer().status;
    assert_eq!([65_000, 65_500].map(status), [200, 431]);
}

#[test]
fn a_wrong_path_or_method_is_refused_in_the_callers_shape() {
    let rig = Rig::new();
    assert_has(
        &refusal(Route::Chat, rig.post("/v1/moderations", &json!({})), 404)["message"],
        &["/v1/moderations", "help:"],
    );
    assert_eq!(refusal(Route::Messages, rig.get("/v1/messages/batches"), 404)["type"], "not_found_error");
    for base in [rig.get("/v1"), rig.post("/v1/", &json!({}))] {
        assert_has(&refusal(Route::Chat, base, 404)["message"], &["/v1/chat/completions"]);
    }
    let answer = rig.get("/v1/chat/completions");
    assert_eq!(answer.header("allow"), Some("POST"));
    refusal(Route::Chat, answer, 405);
    for path in ["/chat/completions", "/v1/v1/chat/completions", "/v1//chat/completions/"] {
        rig.post(path, &Route::Chat.request(&say("a"))).json(200);
    }
}
