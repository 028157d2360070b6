use std::collections::HashMap;

use dwell_text::{Chat, Prepared, ReplyFormat, ToolChoice};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::fixtures::Random;
use crate::models::{
    DEEPSEEK_V3, DEEPSEEK_V31, DSML, END, FAMILIES, HERMES, INKLING, KIMI, Model, PYTHONIC, Reply, arguments, is_set,
    question, tools,
};

const WALKS: usize = 8;

/// A reply of tokens drawn from the masks. It leans towards the next byte of a mark, or it would seldom end.
fn walk(model: &Model, prepared: &Prepared, samples: &[Vec<u32>], random: &mut Random) -> Option<Reply> {
    let (mut constraint, mut tokens, mut plan) = (prepared.constraint.clone().unwrap(), Vec::new(), &[][..]);
    for _ in 0..600 {
        let mask = constraint.mask().unwrap();
        if plan.first().is_none_or(|&token| !is_set(mask, token)) || random.below(60) == 0 {
            let sample = &samples[random.below(samples.len())];
            plan = &sample[random.below(sample.len()) * random.below(2)..];
        }
        let len = model.tokenizer.len();
        let token = match plan.first() {
            _ if is_set(mask, END) && random.below(200) < tokens.len() => END,
            Some(&token) if is_set(mask, token) && random.below(30) > 0 => *plan.split_off_first().unwrap(),
            _ => (random.below(len)..).map(|token| (token % len) as u32).find(|&token| is_set(mask, token)).unwrap(),
        };
        constraint.accept(token).unwrap();
        if model.tokenizer.is_end(token) {
            return Some(Model::read(&prepared.parser, &tokens));
        }
        tokens.push(token);
    }
    None
}

/// Calls `check` with random replies to `chat`, in every family.
fn for_each_reply(chat: &Chat, check: impl Fn(&Reply) -> bool) {
    for family in FAMILIES {
        let model = family.model(&[]);
        let (prepared, mut random) = (model.prepare(chat), Random(3));
        let samples = [family.reasoning, family.call, &family.answer(r#"{"count": 3, "path": "a"}"#)];
        let samples = samples.map(|sample| model.tokens(sample));
        let replies: Vec<_> =
            (0..60).filter_map(|_| walk(&model, &prepared, &samples, &mut random)).take(WALKS).collect();
        assert!(replies.len() == WALKS, "{}: only {} replies ended", family.markers, replies.len());
        replies.iter().for_each(|reply| assert!(check(reply), "{}: {reply:?}", family.markers));
    }
}

/// The schema of `write`, stated again.
fn fits_write(value: &Value) -> bool {
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "count" => value.as_u64().is_some_and(|count| (1..=20).contains(&count)),
        "mode" => value == "new" || value == "newer",
        "path" => value.is_string(),
        "tags" => value.as_array().is_some_and(|tags| tags.len() <= 2 && tags.iter().all(Value::is_string)),
        _ => false,
    };
    value.as_object().is_some_and(|all| all.iter().all(fits) && all.contains_key("count") && all.contains_key("path"))
}

fn calls_fit(reply: &Reply) -> bool {
    let fits = |(name, value): &(&str, Value)| {
        (*name == "write" && fits_write(value)) || (*name, value) == ("list", &json!({}))
    };
    reply.parsed_calls().iter().all(fits)
}

fn write_schema() -> ReplyFormat {
    ReplyFormat::Schema(tools(false)[0]["function"]["parameters"].clone())
}

#[test]
fn json_mode_gives_an_object() {
    let is_object = |reply: &Reply| serde_json::from_str::<HashMap<String, IgnoredAny>>(&reply.text).is_ok();
    for_each_reply(&Chat::new(&question()).format(ReplyFormat::Json), is_object);
}

#[test]
fn a_schema_holds_the_answer_unless_a_tool_is_called() {
    let fits = |reply: &Reply| serde_json::from_str(&reply.text).is_ok_and(|value| fits_write(&value));
    for_each_reply(&Chat::new(&question()).format(write_schema()).tools(&tools(true)), |reply| {
        if reply.calls.is_empty() { fits(reply) } else { calls_fit(reply) && reply.text.is_empty() }
    });
}

#[test]
fn a_required_call_is_made_and_fits_its_schema() {
    for_each_reply(&Chat::new(&question()).tools(&tools(false)).tool_choice(ToolChoice::Required), |reply| {
        !reply.calls.is_empty() && calls_fit(reply) && reply.text.is_empty()
    });
}

#[test]
fn a_named_tool_is_called_once() {
    for_each_reply(
        &Chat::new(&question()).tools(&tools(false)).tool_choice(ToolChoice::Named("write".into())),
        |reply| reply.calls.len() == 1 && reply.calls[0].0 == "write" && calls_fit(reply),
    );
}

#[test]
fn a_strict_tool_is_held_to_its_schema_whenever_it_is_called() {
    for_each_reply(&Chat::new(&question()).tools(&tools(true)), calls_fit);
}

#[test]
fn without_parallel_calls_there_is_at_most_one() {
    for_each_reply(&Chat::new(&question()).tools(&tools(false)).parallel_tool_calls(false), |r| {
        r.parsed_calls().len() < 2
    });
}

#[test]
fn each_choice_allows_what_a_model_would_write_and_no_more() {
    let (asked, loose, strict) = (question(), tools(false), tools(true));
    let chat = Chat::new(&asked).tools(&loose);
    for family in FAMILIES {
        let model = family.model(&[]);
        let replies = [
            Some(family.answer("A < b, {and} so.")),
            Some(family.answer("{\n  \"count\": 3,\n  \"path\": \"a\"\n}")).filter(|_| !family.call.starts_with('{')),
            Some(family.call.to_owned()),
            Some(family.call.replace('3', "99")),
            family.two_calls(),
        ];
        for (chat, expected) in [
            (chat.clone().tools(&strict), [true, true, true, false, true]),
            (chat.clone().parallel_tool_calls(false), [true, true, true, true, false]),
            (chat.clone().tool_choice(ToolChoice::None), [true, true, false, false, false]),
            (chat.clone().tool_choice(ToolChoice::Required), [false, false, true, false, false]),
            (chat.clone().tool_choice(ToolChoice::Named("list".into())), [false; 5]),
            (chat.clone().tools(&[]).format(write_schema()), [false, true, false, false, false]),
        ] {
            let prepared = model.prepare(&chat);
            for (reply, expected) in replies.iter().zip(expected).filter_map(|(reply, ok)| Some((reply.as_ref()?, ok)))
            {
                for reasoning in ["", family.reasoning] {
                    let tokens = model.regroup(&model.tokens(&[reasoning, reply].concat()), &mut Random(4));
                    assert_eq!(model.allows(&prepared, &tokens), expected, "{reasoning}{reply}\n{chat:?}");
                }
            }
        }
    }
}

/// GGUF makes special tokens of markers that the same model's other files do not. Each family here is the other way
/// round from how the other tests have it.
#[test]
fn a_marker_may_be_a_special_token_or_text() {
    let special = "</s> <s> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> \
        <｜tool▁call▁end｜> <｜tool▁calls▁end｜>";
    let (asked, tools) = (question(), tools(true));
    for family in [DEEPSEEK_V3, DEEPSEEK_V31, DSML, KIMI, INKLING] {
        let model = family.model_with(special, &[]);
        let replies =
            [(ToolChoice::Required, family.call.into(), 1), (ToolChoice::Auto, family.two_calls().unwrap(), 2)];
        for (choice, reply, calls) in replies {
            let prepared = model.prepare(&Chat::new(&asked).tools(&tools).tool_choice(choice));
            let tokens = |reply: &str| model.tokens(&[family.reasoning, reply].concat());
            assert!(model.allows(&prepared, &tokens(&reply)), "{reply}");
            assert!(!model.allows(&prepared, &tokens(&reply.replace('3', "99"))), "{reply}");
            let read = Model::read(&prepared.parser, &tokens(&reply));
            assert_eq!((read.reasoning.as_str(), read.calls.len()), ("Hm, да.", calls), "{reply}");
            assert_eq!(read.parsed_calls()[0], ("write", arguments()));
        }
    }
}

#[test]
fn dsml_says_whether_a_value_is_a_string_and_may_not_contradict_a_strict_schema() {
    let properties =
        json!({"text": {"type": "string"}, "either": {"type": ["string", "null"]}, "n": {"type": "integer"}});
    let parameters = json!({"type": "object", "properties": properties});
    let (model, asked) = (DSML.model(&[]), question());
    let tools = [json!({"type": "function", "function": {"name": "f", "parameters": parameters, "strict": true}})];
    let prepared = model.prepare(&Chat::new(&asked).tools(&tools).tool_choice(ToolChoice::Required));
    for (key, is_string, value, expected, is_allowed) in [
        ("either", true, "null", json!("null"), true),
        ("either", false, "null", json!(null), true),
        ("either", false, "7", json!("7"), false),
        ("text", true, "a </b> </", json!("a </b> </"), true),
        ("text", false, "7", json!("7"), false),
        ("n", true, "7", json!(7), false),
        ("unlisted", true, "7", json!("7"), false),
        ("unlisted", false, "7", json!(7), false),
    ] {
        let reply = format!(
            "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">{value}\
            </｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
        );
        let tokens = model.tokens(&reply);
        assert_eq!(model.allows(&prepared, &tokens), is_allowed, "{reply}");
        assert_eq!(Model::read(&prepared.parser, &tokens).parsed_calls(), [("f", json!({key: expected}))], "{reply}");
    }
}

#[test]
fn inklings_arguments_are_sorted_as_its_template_shows_them() {
    let inner = json!({"properties": {"d": {}, "c": {}}, "additionalProperties": false});
    let parameters = json!({"properties": {"b": inner, "a": {}}, "additionalProperties": false});
    let (model, asked, tools) = (INKLING.model(&[]), question(), [json!({"name": "f", "parameters": parameters})]);
    let required = model.prepare(&Chat::new(&asked).tools(&tools).tool_choice(ToolChoice::Required));
    let call =
        |json| model.tokens(&format!(r#"f<|content_invoke_tool_json|>{{"name":"f","args":{json}}}<|end_message|>"#));
    let allowed =
        [r#"{"a":1,"b":{"c":1,"d":1}}"#, r#"{"b":{},"a":1}"#].map(|json| model.allows(&required, &call(json)));
    assert_eq!(allowed, [true, false]);
}

#[test]
fn reasoning_that_the_prompt_opened_must_close_before_the_json() {
    let model = HERMES.model(&[]);
    let prepared = model.prepare(&Chat::new(&question()).variable("opening", "<think>\n").format(ReplyFormat::Json));
    assert_eq!(["{}", "{ x</think>\n\n{}"].map(|reply| model.allows(&prepared, &model.tokens(reply))), [false, true]);
}

#[test]
fn white_space_in_json_is_bounded() {
    let model = HERMES.model(&[]);
    let prepared = model.prepare(&Chat::new(&question()).format(ReplyFormat::Json));
    for (before, after) in [("", "{}"), ("{", "}"), ("{\"a\"", ":1}"), ("{\"a\":[1,", "2]}"), ("{}", "")] {
        assert!(model.allows(&prepared, &model.tokens(&[before, after].concat())));
        for blank in [" ", "\n", "\t", " \n"] {
            assert!(!model.allows(&prepared, &model.tokens(&[before, &blank.repeat(50), after].concat())));
        }
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_fails_only_a_strict_tool() {
    let asked = question();
    for family in FAMILIES {
        let model = family.model(&[]);
        let (mut loose, mut strict) = (tools(false), tools(true));
        for tools in [&mut loose, &mut strict] {
            tools[0]["function"]["parameters"]["$defs"]["count"]["minimum"] = 30.into();
        }
        assert!(model.prepare(&Chat::new(&asked).tools(&loose)).constraint.is_none());
        let required = model.prepare(&Chat::new(&asked).tools(&loose).tool_choice(ToolChoice::Required));
        assert!(model.allows(&required, &model.tokens(family.call)), "{}", family.call);
        let error = model.template.prepare(&Chat::new(&asked).tools(&strict), &model.tokenizer).unwrap_err();
        assert!(error.to_string().starts_with("the schema of the strict tool \"write\" cannot be enforced"), "{error}");
    }
}

#[test]
fn a_tool_that_lists_no_properties_takes_any() {
    let (asked, tools) = (question(), [json!({"name": "write", "parameters": {"type": "object"}})]);
    for family in FAMILIES {
        let model = family.model(&[]);
        let required = model.prepare(&Chat::new(&asked).tools(&tools).tool_choice(ToolChoice::Required));
        assert!(model.allows(&required, &model.tokens(family.call)), "{}", family.call);
    }
}

#[test]
fn a_keyword_argument_is_a_python_boolean_only_where_its_schema_allows_both() {
    let properties = json!({"a": {"type": "boolean"}, "b": {"type": "boolean", "const": true}});
    let (asked, tools) = (question(), [json!({"name": "f", "parameters": {"properties": properties}})]);
    let model = PYTHONIC.model(&[]);
    let required = model.prepare(&Chat::new(&asked).tools(&tools).tool_choice(ToolChoice::Required));
    let call = |arguments| model.tokens(&format!("<|tool_call_start|>[f({arguments})]<|tool_call_end|>"));
    let allowed = ["a=False, b=true", "b=true", "b=False", "a=1"].map(|text| model.allows(&required, &call(text)));
    assert_eq!(allowed, [true, true, false, false]);
}

#[test]
fn keywords_that_rule_nothing_out_are_no_obstacle() {
    let (model, asked, text) = (HERMES.model(&[]), question(), json!({"type": "string"}));
    let record = json!({"type": "object", "propertyNames": text, "additionalProperties": {"type": "number"}});
    let list = json!({"type": "array", "uniqueItems": false, "items": record});
    let schema = json!({"type": "object", "properties": {"list": list, "propertyNames": text}});
    let prepared = model.prepare(&Chat::new(&asked).format(ReplyFormat::Schema(schema)));
    let replies = [r#"{"list": [{"a": 1}]}"#, r#"{"list": [{"a": "b"}]}"#, r#"{"propertyNames": 1}"#];
    assert_eq!(replies.map(|reply| model.allows(&prepared, &model.tokens(reply))), [true, false, false]);
}

#[test]
fn a_request_that_cannot_be_met_is_refused_with_the_reason() {
    let (model, asked, tools) = (HERMES.model(&[]), question(), tools(false));
    let chat = Chat::new(&asked);
    let schema = |schema| chat.clone().format(ReplyFormat::Schema(schema));
    for (chat, expected) in [
        (schema((0..64).fold(json!({}), |inner, _| json!({"items": inner}))), "nested more than 64 deep"),
        (schema(json!({"enum": (0..10_000).collect::<Vec<_>>()})), "more than 10000 values"),
        (schema(json!({"properties": (0..1001).map(|n| (n.to_string(), true)).collect::<Value>()})), "1000 keys"),
        (schema(json!({"type": "string", "pattern": "(?!a)"})), "look-around"),
        (schema(json!({"const": "a".repeat(300_000)})), "more than 262144 bytes"),
        (schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (schema(json!({"enum": [9_007_199_254_740_993u64]})), "9007199254740993 has too many digits"),
        (schema(json!({"$ref": "other.json"})), "leads to no schema"),
        (schema(json!({"$ref": "#"})), "leads to no schema"),
        (schema(json!(false)), "the reply's schema cannot be enforced"),
        (schema(json!("text")), "it is not an object"),
        (chat.clone().tool_choice(ToolChoice::Required), "there are no tools"),
        (chat.clone().tools(&tools).tool_choice(ToolChoice::Named("read".into())), "\"read\", which is not among"),
        (chat.clone().tools(&[json!({"function": {}})]), "a tool has no name"),
    ] {
        let message = model.template.prepare(&chat, &model.tokenizer).expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_token_outside_the_mask_is_an_error_and_a_clone_is_unharmed() {
    let model = HERMES.model(&[]);
    let prepared = model.prepare(&Chat::new(&question()).format(ReplyFormat::Json));
    for token in [u32::from(b'x'), END, 1 << 20] {
        assert!(prepared.constraint.clone().unwrap().accept(token).is_err());
    }
    assert!(model.allows(&prepared, &model.tokens("{}")));
}
