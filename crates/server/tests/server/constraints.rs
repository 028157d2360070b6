//! The fields by which other servers' clients constrain a reply.

use serde_json::{Value, json};

use crate::bad_input::refusal;
use crate::rig::{Rig, assert_has, say, with};
use crate::routes::{ALL, Route};

/// The reply of a model that would say "prose". Where a grammar forbids that, the bias keeps it from padding.
fn reply(rig: &Rig, route: Route, fields: &Value) -> String {
    let bias = json!({"logit_bias": {"32": -20, "9": -20, "10": -20, "13": -20, "60": -20, "125": 9}});
    route.ask(rig, &with(&with(&route.limited(&say("prose"), 40), bias), fields.clone())).text.replace(' ', "")
}

fn schema() -> Value {
    json!({"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": false})
}

#[test]
fn every_spelling_of_a_constraint_is_enforced_on_every_route() {
    let (rig, grammar) = (Rig::new(), "root ::= \"x\" digit\ndigit ::= [7]");
    let cases = [
        (json!({"json_schema": schema()}), r#"{"a":7}"#),
        (json!({"json_schema": {"name": "n", "schema": schema()}}), r#"{"a":7}"#),
        (json!({"guided_json": schema().to_string()}), r#"{"a":7}"#),
        (json!({"structured_outputs": {"json": schema(), "regex": null, "disable_fallback": true}}), r#"{"a":7}"#),
        (json!({"json_schema": schema(), "guided_json": schema()}), r#"{"a":7}"#),
        (json!({"json_schema": schema(), "response_format": {"type": "json_object"}}), r#"{"a":7}"#),
        (json!({"structured_outputs": {"json_object": true}}), "{}"),
        (json!({"grammar": grammar}), "x7"),
        (json!({"guided_grammar": grammar}), "x7"),
        (json!({"ebnf": grammar}), "x7"),
        (json!({"structured_outputs": {"grammar": grammar}}), "x7"),
        (json!({"regex": "x7{2}"}), "x77"),
        (json!({"guided_regex": "x7{2}"}), "x77"),
        (json!({"structured_outputs": {"regex": "x7{2}"}}), "x77"),
        (json!({"guided_choice": ["no", "pro"]}), "pro"),
        (json!({"structured_outputs": {"choice": ["no", "pro"]}}), "pro"),
        // A complete grammar ends the reply, even one that was to be longer.
        (json!({"grammar": grammar, "ignore_eos": true, "min_tokens": 9}), "x7"),
    ];
    for (fields, expected) in cases {
        for route in ALL {
            assert_eq!(reply(&rig, route, &fields), expected, "{route:?} {fields}");
        }
    }
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema()}}});
    assert_eq!(reply(&rig, Route::Completions, &format), r#"{"a":7}"#);
}

#[test]
fn an_empty_constraint_means_none() {
    let rig = Rig::new();
    for fields in [
        json!({"json_schema": {}, "grammar": "", "grammar_lazy": true, "guided_choice": [], "structured_outputs": {}}),
        json!({"json_schema": "", "guided_json": "{}", "grammar": " \n", "structured_outputs": true}),
        json!({"structured_outputs": {"json": null, "json_object": false, "whitespace_pattern": ""}}),
    ] {
        ALL.into_iter().for_each(|route| assert_eq!(reply(&rig, route, &fields), "prose", "{fields}"));
    }
}

#[test]
fn a_constraint_that_cannot_be_enforced_is_refused() {
    let rig = Rig::new();
    for (fields, named) in [
        (json!({"json_schema": 5}), "`json_schema`"),
        (json!({"guided_json": "{oops"}), "`guided_json`"),
        (json!({"json_schema": {"type": "colour"}}), "schema"),
        (json!({"grammar": "root ::= absent"}), "absent"),
        (json!({"grammar": "root ::= \"a\"", "grammar_lazy": true}), "`grammar_lazy`"),
        (json!({"grammar": "root ::= \"a\"", "json_schema": schema()}), "`grammar`"),
        (json!({"guided_choice": ["a", 1]}), "`guided_choice[1]`"),
        (json!({"allowed_token_ids": [1, 99_999]}), "`allowed_token_ids[1]`"),
        (json!({"structured_outputs": "json"}), "`structured_outputs`"),
        (json!({"structured_outputs": {"structural_tag": "{}"}}), "`structured_outputs.structural_tag`"),
    ] {
        for route in [Route::Completions, Route::Messages] {
            let answer = rig.post(route.path(), &with(&route.request("a"), fields.clone()));
            assert_has(&refusal(route, answer, 400)["message"], &[named]);
        }
    }
}

#[test]
fn bad_words_and_allowed_token_ids_are_enforced_on_every_route() {
    let rig = Rig::new();
    for (fields, expected) in [
        (json!({"bad_words": [], "allowed_token_ids": []}), "abcbc"),
        (json!({"bad_words": ["abc", " x", ""]}), "abzbc"),
        (json!({"bad_words": ["c"]}), "abzbz"),
        (json!({"allowed_token_ids": [97, 99, 122]}), "azczc"),
        (json!({"allowed_token_ids": [97, 98, 122], "bad_words": ["ab"]}), "azzbz"),
        (json!({"regex": "[b-z]+", "bad_words": ["cb"]}), "zbczc"),
    ] {
        for route in ALL {
            // Where the model's own choice is forbidden, the bias decides.
            let request = with(&route.limited(&say("abcbc"), 5), json!({"logit_bias": {"122": 10}}));
            assert_eq!(route.ask(&rig, &with(&request, fields.clone())).text, expected, "{route:?} {fields}");
        }
    }
}

#[test]
fn a_bad_word_may_have_any_length() {
    let (rig, text) = (Rig::new(), format!("a{}c", "b".repeat(70)));
    let request = with(&Route::Completions.limited(&say(&text), 72), json!({"logit_bias": {"122": 10}}));
    for (word, expected) in [
        (text.clone(), text.replace('c', "z")),
        (text.replace('a', "x"), text.clone()),
        ("b".repeat(100_000), text.clone()),
    ] {
        assert_eq!(Route::Completions.ask(&rig, &with(&request, json!({"bad_words": [word]}))).text, expected);
    }
}

#[test]
fn a_constraint_that_fails_in_mid_reply_is_the_requests_error() {
    let rig = Rig::new();
    let optional = json!({"type": "string", "pattern": format!("^{}$", "a?".repeat(3000))});
    for (fields, cause) in [
        (json!({"json_schema": optional}), "a pattern is too complex"),
        (json!({"regex": "ab", "bad_words": ["ab"]}), "forbid every token"),
    ] {
        let answer = rig.post(Route::Completions.path(), &with(&Route::Completions.request(&say("\"aaaa\"")), fields));
        assert_has(&refusal(Route::Completions, answer, 400)["message"], &[cause]);
    }
}
