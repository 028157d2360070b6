//! Which JSON a schema allows. `tests/test_schemas.py` checks many more schemas against a validator.

use std::sync::atomic::AtomicBool;

use dwell_text::{Chat, Error, Prepared, ReplyFormat, ToolChoice};
use serde_json::{Value, json};

use crate::models::{FAMILIES, HERMES, Model, QWEN, question, tools};

fn prepare(model: &Model, schema: &Value) -> Result<Prepared, Error> {
    model.template.prepare(&Chat::new(&question()).format(ReplyFormat::Schema(schema.clone())), &model.tokenizer)
}

/// The same schema, with a union that changes nothing but looks slow to compile. So Dwell writes its grammar itself.
fn padded(mut schema: Value) -> Value {
    let never = json!({"allOf": [false], "required": vec!["a"; 2300]});
    let parts = schema["allOf"].as_array().into_iter().flatten().cloned();
    schema["allOf"] = parts.chain([json!({"anyOf": [true, never]})]).collect();
    schema
}

/// `valid` and `invalid` are texts of JSON.
#[track_caller]
fn check(schema: Value, valid: &[&str], invalid: &[&str]) {
    check_once(schema.clone(), valid, invalid);
    check_once(padded(schema), valid, invalid);
}

#[track_caller]
fn check_once(schema: Value, valid: &[&str], invalid: &[&str]) {
    let model = Model::new("");
    let prepared = prepare(&model, &schema).unwrap();
    for (texts, expected) in [(valid, true), (invalid, false)] {
        texts.iter().for_each(|text| assert_eq!(model.allows(&prepared, &model.tokens(text)), expected, "{text}"));
    }
}

#[track_caller]
fn check_pattern(pattern: &str, valid: &[&str], invalid: &[&str]) {
    let [valid, invalid] =
        [valid, invalid].map(|texts| texts.iter().map(|text| json!(text).to_string()).collect::<Vec<_>>());
    let [valid, invalid] = [&valid, &invalid].map(|texts| texts.iter().map(String::as_str).collect::<Vec<_>>());
    check(json!({"type": "string", "pattern": pattern}), &valid, &invalid);
}

fn forced(model: &Model, tools: &[Value]) -> Prepared {
    model.prepare(&Chat::new(&question()).tools(tools).tool_choice(ToolChoice::Required))
}

#[test]
fn a_pattern_that_is_not_anchored_may_have_a_long_min_length() {
    for (pattern, end, min) in [(r"\S", "a", 50), (r"\d{3}", "123", 200), (r"\.json$", ".json", 1000)] {
        let text = |len: usize, end: &str| json!(format!("{end:>len$}")).to_string();
        let schema = json!({"type": "string", "pattern": pattern, "minLength": min, "maxLength": 2000});
        check_once(schema, &[&text(min, end)], &[&text(min - 1, end), &text(min, "")]);
    }
}

#[test]
fn a_number_never_equals_an_exclusive_bound() {
    check(json!({"exclusiveMinimum": 0, "maximum": 0.5}), &["0.5", "0.001"], &["0", "0.0", "-0", "0.6"]);
    check(json!({"minimum": 3, "exclusiveMinimum": true, "maximum": 3.5}), &["3.1"], &["3", "3.0"]);
    check(json!({"minimum": -0.5, "exclusiveMaximum": 0}), &["-0.5", "-0.01"], &["0", "-0", "-0.0"]);
    check(json!({"allOf": [{"exclusiveMaximum": -2}, {"minimum": -2.5}]}), &["-2.25"], &["-2"]);
    check(json!({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 3}), &["1", "2"], &["0", "3"]);
    check(json!({"type": "integer", "exclusiveMinimum": 1u64 << 52}), &["4503599627370497"], &["4503599627370496"]);
    check(json!({"minimum": 1, "exclusiveMinimum": 0, "maximum": 2}), &["1"], &["0.5"]);
}

#[test]
fn bounds_may_be_the_range_of_a_machine_type() {
    let integer = |min: Value, max: Value| json!({"type": "integer", "minimum": min, "maximum": max});
    let beyond = ["9223372036854775808", "-9223372036854775809"];
    check(integer(i64::MIN.into(), i64::MAX.into()), &["0", "-9000000000000000001"], &beyond);
    check(integer(0.into(), u64::MAX.into()), &["9000000000000000001"], &["-1", "18446744073709551616"]);
    check(integer(0.into(), json!((1u64 << 60) - 1)), &["1000000000000000000"], &["1152921504606846976"]);
    check(json!({"type": "integer", "minimum": 1.7e18}), &["1700000000000000000"], &["1699999999999999999"]);
    check(json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}), &["-1.5", "123456"], &["1e999"]);
    check(json!({"type": "number", "exclusiveMinimum": -3.4e38}), &["-1.5", "7"], &["-1e39"]);
    check(json!({"type": "string", "maxLength": (1u64 << 53) - 1}), &["\"a\""], &["1"]);
}

/// zod bounds every integer by `safe`.
#[test]
fn a_multiple_may_be_of_a_large_number() {
    let safe = (1i64 << 53) - 1;
    for (step, max) in [
        (3600, Some(safe)),
        (86_400_000, None),
        (86_400_000, Some(safe)),
        (2_000_003, None),
        (2_000_003, Some(1_000_000_000)),
        (99_999_989, None),
        (1_000_000_000, None),
        (1 << 30, Some(1 << 40)),
    ] {
        let multiples = [0, 1, -1, 499, max.unwrap_or(safe) / step].map(|times| times * step);
        let others =
            [1, step - 1, -step - 10, step + step / 2].into_iter().chain(max.map(|max| (max / step + 1) * step));
        let valid = Vec::from_iter(multiples.iter().map(i64::to_string));
        let invalid = Vec::from_iter(others.map(|other| other.to_string()).chain([format!("0{step}")]));
        let [valid, invalid] = [&valid, &invalid].map(|texts| Vec::from_iter(texts.iter().map(String::as_str)));
        let schema = json!({"type": "integer", "multipleOf": step, "minimum": max.map(|max| -max), "maximum": max});
        check_once(schema, &valid, &invalid);
    }
    let timestamp = json!({"multipleOf": 2_000_003, "minimum": 1_000_000_000_000u64});
    check_once(timestamp, &["1000001500000", "10000015000000", "null"], &["999999499997", "0", "1000001500001"]);
}

/// A model that repeats a digit leads the search through many remainders.
#[test]
fn a_multiple_within_wide_bounds_may_begin_with_any_digits() {
    for (step, max) in [(9973, (1 << 53) - 1), (9999, i64::MAX), (19_997, (1 << 53) - 1)] {
        let sevens = 7_777_777_777_777_777_i64 / step * step;
        let schema = json!({"type": "integer", "multipleOf": step, "minimum": -max, "maximum": max});
        check_once(schema, &[&sevens.to_string()], &[]);
    }
}

/// Listing all of these would take too long.
#[test]
fn a_multiple_with_many_remainders_in_a_wide_range_is_one_near_zero() {
    let safe = (1i64 << 53) - 1;
    let integer = |step: i64, min: i64, max: i64| json!({"multipleOf": step, "minimum": min, "maximum": max});
    check_once(integer(100_003, -safe, safe), &["0", "-100003", "1000030000"], &["100004", "1000030001"]);
    check_once(integer(100_003, -safe, -10_000_300_001), &["-10000400003"], &["-10000300000", "0", "10000400003"]);
    check_once(json!({"multipleOf": 1 << 30, "minimum": 1}), &["1073741824", "1099511627776"], &["0", "1073741825"]);
    check_once(json!({"multipleOf": 1.0 / 3.0}), &["0", "-0.6666666666666666"], &["0.3", "1"]);
    // The cheap one keeps its whole range.
    let pair = json!({"prefixItems": [integer(86_400_000, 0, safe), integer(20_011, 0, safe)]});
    check_once(pair, &["[8640000000000000,200110]"], &["[0,200111]"]);
}

#[test]
fn hundreds_of_properties_may_each_have_a_large_divisor() {
    let field = |n| (format!("a{n}"), json!({"multipleOf": 19_000 + n, "minimum": 1, "maximum": 1u64 << 53}));
    let schema = json!({"properties": (0..200).map(field).collect::<Value>()});
    check_once(schema, &[r#"{"a0":190000,"a199":38398}"#], &[r#"{"a1":19000}"#, r#"{"a1":0}"#]);
}

#[test]
fn many_properties_may_be_bounded_multiples() {
    let field = |n| (format!("a{n}"), json!({"multipleOf": 1009, "minimum": n, "maximum": (1u64 << 53) - 1}));
    let schema = json!({"properties": (0..300).map(field).collect::<Value>(), "additionalProperties": false});
    check_once(schema, &[r#"{"a0":0,"a299":2018}"#], &[r#"{"a1":0}"#]);
}

#[test]
fn a_multiple_meets_its_bounds_and_the_other_divisors() {
    let model = Model::new("");
    for (schema, step, min, max) in [
        (json!({"multipleOf": 0.07}), 7, -1300, 1300),
        (json!({"multipleOf": 0.01, "exclusiveMinimum": 0, "exclusiveMaximum": 10}), 1, 1, 999),
        (json!({"multipleOf": 1e-25f64.next_down(), "minimum": -0.5, "maximum": 10.015}), 1, -50, 1001),
        (json!({"multipleOf": 1.5, "type": "integer", "maximum": -3, "exclusiveMaximum": true}), 300, -1300, -301),
        (json!({"multipleOf": -2.5, "exclusiveMinimum": -10}), 250, -999, 1300),
        (json!({"allOf": [{"multipleOf": 0.04, "minimum": 0.125}, {"multipleOf": 0.06, "minimum": -1}]}), 12, 13, 1300),
    ] {
        let prepared = prepare(&model, &schema).unwrap();
        for hundredths in
            (-1300..=1300).filter(|n: &i32| [0, 1, 7, 12, 50].contains(&(n.abs() % 250)) || n.abs() == 999)
        {
            let (short, long) = (f64::from(hundredths) / 100.0, format!("{:.2}", f64::from(hundredths) / 100.0));
            let allowed = [short.to_string(), long].iter().any(|text| model.allows(&prepared, &model.tokens(text)));
            assert_eq!(allowed, hundredths % step == 0 && (min..=max).contains(&hundredths), "{short} in {schema}");
        }
    }
    check(
        json!({"multipleOf": 0.01}),
        &["12", "12.5", "-0.25", r#""a""#, "[]"],
        &["12.", "1.", "012", ".5", "1.001", "-"],
    );
    check(json!({"multipleOf": 1e9, "enum": [5e9, 7, "a"]}), &["5000000000", r#""a""#], &["7", "0"]);
    check(json!({"anyOf": [{"multipleOf": 2, "const": 3}, {"multipleOf": 2, "const": 4}]}), &["4"], &["3", "2"]);
    let twice = json!({"multipleOf": 5, "type": "integer"});
    let pair = json!({"type": "array", "prefixItems": [twice, {"allOf": [twice]}, {"multipleOf": 7, "minimum": 1, "maximum": 6}]});
    check(pair, &["[5,10]", "[5, 10, null]"], &["[5,11]", "[5,10,7]"]);
}

#[test]
fn keywords_are_read_as_generators_write_them() {
    check(json!({"anyOf": [{"not": {}}, {"type": "boolean"}]}), &["true"], &["1"]);
    let never = json!({"not": {"$ref": "#/definitions/OpenAiAnyType"}});
    check(json!({"anyOf": [never, {"type": "boolean"}]}), &["true"], &["1"]);
    check(json!({"properties": {"a": {"not": {}}}}), &["{}"], &[r#"{"a":1}"#]);
    check(json!({"type": "string", "format": "path"}), &["\"a b\""], &["1"]);
    check(json!({"type": "string", "format": "date"}), &[r#""2024-02-29""#, r#""2023-02-28""#], &[r#""2100-02-29""#]);
    check(json!({"type": "array", "items": {"const": null}, "minItems": null}), &["[null]"], &["[1]"]);
    check(json!({"properties": {"a": {"not": {}}, "b": {"$ref": "#/properties/a"}}}), &["{}"], &[r#"{"b":1}"#]);
    check(json!({"type": "array", "minItems": 1.0, "maxItems": 2.0}), &["[1]", "[1,2]"], &["[]", "[1,2,3]"]);
    check(json!({"type": "object", "properties": []}), &["{}"], &["1"]);
    let branch = json!({"discriminator": {"propertyName": "k"}, "oneOf": [{"$ref": "#"}, {"type": "null"}]});
    check(json!({"type": "array", "items": branch}), &["[[null]]"], &["[[1]]"]);
}

#[test]
fn recursion_that_copies_nothing_is_not_refused() {
    let (root, list) = (json!({"$ref": "#"}), json!({"$ref": "#/$defs/list"}));
    let record = json!({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": root});
    let any = json!({"anyOf": [{"type": "null"}, {"type": "array", "items": root}, record]});
    check(any, &[r#"[{"a":[null]}]"#], &[r#"[{"a":[1]}]"#]);
    let definitions = json!({"list": {"type": "array", "items": list, "additionalProperties": list}});
    let keyed = json!({
        "type": "object", "properties": {"a": root}, "patternProperties": {"^x": list}, "additionalProperties": root,
        "$defs": definitions,
    });
    check(keyed, &[r#"{"a":{"b":{}},"x":[[]]}"#], &[r#"{"x":{}}"#]);
}

#[test]
fn property_names_are_enforced() {
    let record = |names| {
        let colours = json!({"colour": {"title": "Colour", "type": "string", "enum": ["red", "blue"]}});
        json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}, "$defs": colours})
    };
    let (valid, invalid) = (["{}", r#"{"red":true,"blue":false}"#], [r#"{"red":1}"#, r#"{"green":true}"#]);
    check(record(json!({"$ref": "#/$defs/colour"})), &valid, &invalid);
    check(record(json!({"anyOf": [{"type": "string", "const": "red"}, {"enum": ["blue"]}]})), &valid, &invalid);
    check(record(json!({"pattern": "^(red|blue)$"})), &valid, &invalid);
    check(record(json!({"type": "string", "minLength": 1, "maxLength": 4})), &valid, &invalid);
    check(record(json!({"format": "uuid"})), &[r#"{"01234567-89ab-cdef-0123-456789abcdef":true}"#], &invalid);
    check(record(json!({"format": "email"})), &[r#"{"a.b+c@d-e.org":true}"#], &[r#"{"a..b@d.org":true}"#, invalid[1]]);
    check(record(json!({"format": "uri"})), &[r#"{"https://a.org:80/b?c=%20#d":true}"#], &[r#"{"a://b c":true}"#]);
    let dates = [r#"{"2023-02-29":true}"#, r#"{"2024-04-31":true}"#, r#"{"2024-01-011":true}"#];
    check(record(json!({"format": "date"})), &[r#"{"2024-02-29":true,"1999-12-31":false}"#], &dates);
}

#[test]
fn a_date_is_one_that_the_calendar_has() {
    let dates = (1..=12).flat_map(|month| [29, 30, 31].map(|day| format!("2023-{month:02}-{day}")));
    let dates = dates.chain([1900, 1996, 2000, 2008, 2010, 2024].map(|year| format!("{year}-02-29")));
    let (valid, invalid): (Vec<_>, Vec<_>) = dates.partition(|date| date.parse::<jiff::civil::Date>().is_ok());
    let [valid, invalid] = [valid, invalid].map(|dates| Vec::from_iter(dates.iter().map(|date| format!("{date:?}"))));
    let [valid, invalid] = [&valid, &invalid].map(|texts| Vec::from_iter(texts.iter().map(String::as_str)));
    check(json!({"type": "string", "format": "date"}), &valid, &invalid);
    check(json!({"type": "string", "format": "date", "pattern": "^[12]"}), &valid, &invalid);
}

#[test]
fn a_reference_is_a_uri_fragment() {
    for (name, reference) in [("Page<Item>", "Page%3CItem%3E"), ("a/b~", "a~1b~0"), ("é", "%C3%A9"), ("5%20", "5%20")]
    {
        check(json!({"$ref": format!("#/$defs/{reference}"), "$defs": {name: {"type": "boolean"}}}), &["true"], &["1"]);
    }
}

/// The expected matches are those of JavaScript's `RegExp`.
#[test]
fn a_pattern_is_read_as_ecma_262() {
    check_pattern(r"^[^[\]]{2}$", &["ab"], &["a[", "]a"]);
    check_pattern(r"^[a&&b~~\w-.]+$", &["&~-.z"], &["!"]);
    check_pattern(r"^[+--][^][]?$", &[",\n"], &[".a"]);
    check_pattern(r"^{\d{2}}{,}\<\_\e]\/$", &["{12}{,}<_e]/"], &["{1}{,}<_e]/"]);
    check_pattern(r"^[\b]\cJ\x41\u00e9\ud83d\ude86$", &["\u{8}\nAé🚆"], &["b\nAé🚆"]);
    check_pattern(r"^(?<stop>.)\s[^\ud800-\udfff\S]$", &["a\u{feff} "], &["\r  ", "a\u{85} "]);
}

#[test]
fn a_class_may_leave_out_the_characters_that_json_escapes() {
    check_pattern(r"^[^\\/:*?]+$", &["a\"\t\n"], &["a\\", "a/"]);
    check_pattern(r#"^[^"\n]+$"#, &["a\\\t"], &["\"", "\n"]);
    check_pattern(r"^[\0- ]$", &["\t", " "], &["\"", "\\"]);
    check_pattern(r"^[^\p{P}]$", &["\n", "a"], &["\"", "\\"]);
    for pattern in [r"^\P{P}$", r"^(\p{Cc}|a)$", "^[[:cntrl:]]$", r#"^([^"\\\r\n]|\r|\n)*$"#] {
        check_pattern(pattern, &["\n"], &["\"", "\\"]);
        let object = json!({"patternProperties": {pattern: true}, "additionalProperties": false});
        check(object, &[r#"{"\n":1}"#], &[r#"{"\"":1}"#, r#"{"\\":1}"#]);
    }
    check_pattern(r"^(?!.*[\x00-\x1f]).*$", &["a\"\\"], &["\u{1}", "a\u{2}", "\t"]);
    check_pattern(r"^[\x01]$", &["\u{1}"], &["\u{2}"]);
    check_pattern(r#"^(?!")[^]$"#, &["\n", "\\"], &["\""]);
}

#[test]
fn a_pattern_may_use_the_syntax_of_pydantic() {
    check_pattern(r"(?i)\A[[:alpha:]]\p{Lu}[^]]\x{e9}\z", &["aÜ[é"], &["1Ü[é", "aÜ]é"]);
    check_pattern(r"(?i)^[\pN-]\PN$", &["1a", "-a"], &["Na", "11"]);
    check_pattern(r"^[]\[]+[^]\\]$", &["][a"], &["a", "[]", "]\\"]);
    for pattern in ["(?s)^a.$", "(?is)^a.$", "^a(?s:.)$"] {
        check_pattern(pattern, &["a\n"], &["a"]);
    }
    check_pattern(r"^\(?s.$", &["(sa"], &["s\r"]);
}

#[test]
fn lookaheads_at_the_start_of_a_pattern_are_enforced() {
    let email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    let (valid, invalid) = ([r#""a.b@c.de""#], [r#"".a@c.de""#, r#""a..b@c.de""#, r#""a@c""#]);
    check(json!({"type": "string", "pattern": email}), &valid, &invalid);
    check(json!({"type": "string", "format": "email", "pattern": email}), &valid, &invalid);
    check_pattern(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", &["-1.5", ".5"], &["", "-", "+."]);
    check_pattern(r"^(?!\s*$|admin$).+", &["я", " a", "admins", "adm"], &[" ", "\u{a0}", "admin"]);
    check_pattern(r"^(?=.*\d)(?=.*[A-Z]).{4,}$", &["a1Bc"], &["a1bc", "aBcd", "1B"]);
}

#[test]
fn a_reference_into_a_tools_own_properties_holds_in_every_format() {
    let mut tools = tools(true);
    let parameters = &mut tools[0]["function"]["parameters"];
    parameters["properties"]["limit"] = parameters["$defs"]["count"].take();
    parameters["properties"]["count"] = json!({"$ref": "#/properties/limit"});
    parameters["properties"]["mode"] = json!({"anyOf": [{"not": {}}, {"enum": ["new"]}, {"type": "null"}]});
    for family in FAMILIES {
        let model = family.model(&[]);
        let calls = [family.call.to_owned(), family.call.replace('3', "99"), family.call.replace("new", "old")];
        let prepared = forced(&model, &tools);
        assert_eq!(
            calls.map(|call| model.allows(&prepared, &model.tokens(&call))),
            [true, false, false],
            "{}",
            family.call
        );
    }
}

#[test]
fn an_optional_string_between_tags_stays_a_string() {
    let optional = json!({"anyOf": [{"not": {}}, {"type": "string"}]});
    let (model, tools) = (QWEN.model(&[]), [json!({"name": "f", "parameters": {"properties": {"a": optional}}})]);
    let tokens = model.tokens("<function=f><parameter=a>1</parameter></function>");
    assert_eq!(Model::read(&forced(&model, &tools).parser, &tokens).parsed_calls(), [("f", json!({"a": "1"}))]);
}

#[test]
fn a_forced_call_loses_only_what_cannot_be_enforced() {
    let model = HERMES.model(&[]);
    for (field, valid, invalid) in [
        (json!({"type": "string", "pattern": "a(?!b)", "maxLength": 2}), r#""ab""#, r#""abc""#),
        (json!({"type": "string", "pattern": r"^(?=(a)\1)", "maxLength": 2}), r#""b""#, "1"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "5", "true"),
        (json!({"type": "array", "items": {"type": "float"}, "uniqueItems": true}), "[1.5]", "1.5"),
        (json!({"type": "array", "items": {"$ref": "other.json"}, "required": true}), "[1]", "1"),
        (json!({"type": "object", "patternProperties": {"a": {}, "b": false}}), r#"{"b":1}"#, "1"),
    ] {
        let parameters = json!({"properties": {"a": field, "b": {"type": "boolean"}}, "required": ["a", "b"]});
        let prepared = forced(&model, &[json!({"name": "f", "parameters": parameters})]);
        let allows = |(a, b)| {
            let call = format!(r#"<tool_call>{{"name":"f","arguments":{{"a":{a},"b":{b}}}}}</tool_call>"#);
            model.allows(&prepared, &model.tokens(&call))
        };
        assert_eq!([(valid, "true"), (valid, "1"), (invalid, "true")].map(allows), [true, false, false], "{field}");
    }
}

#[test]
fn a_field_that_fails_only_as_a_whole_is_the_only_one_to_lose_its_schema() {
    let model = HERMES.model(&[]);
    // A type that extends one which holds it, as schemas from OpenAPI have.
    let definitions = json!({
        "folder": {"allOf": [{"$ref": "#/$defs/entry"}, {"properties": {"size": {"type": "integer"}}}]},
        "entry": {"properties": {"parent": {"$ref": "#/$defs/folder"}}},
    });
    for field in [
        json!({"$ref": "#/$defs/entry"}),
        json!({"type": "object", "$ref": "#"}),
        json!({"type": "object", "required": ["x"], "additionalProperties": false}),
        json!({"allOf": [{"type": "string"}, {"type": "integer"}]}),
        json!({"not": {}}),
    ] {
        let properties = json!({"a": field, "b": {"type": "boolean"}, "never": false});
        let parameters = json!({"properties": properties, "required": ["a", "b"], "$defs": definitions});
        let prepared = forced(&model, &[json!({"name": "f", "parameters": parameters})]);
        let allows = |rest| {
            let call = format!(r#"<tool_call>{{"name":"f","arguments":{{"a":{{}}{rest}}}}}</tool_call>"#);
            model.allows(&prepared, &model.tokens(&call))
        };
        let rests = [r#","b":true"#, r#","b":1"#, "", r#","b":true,"never":1"#];
        assert_eq!(rests.map(allows), [true, false, false, false], "{field}");
    }
}

#[test]
fn an_object_may_have_a_thousand_optional_properties() {
    let properties: Value = (0..1000).map(|n| (format!("p{n}"), json!({"type": "integer"}))).collect();
    check(json!({"type": "object", "properties": properties}), &[r#"{"p1":1,"p998":2}"#], &[r#"{"p5":"a"}"#]);
}

#[test]
fn an_enum_may_have_thousands_of_objects() {
    let objects: Value = (0..3300).map(|n| json!({"id": n, "name": format!("n{n}")})).collect();
    check_once(json!({"enum": objects}), &[r#"{"id":2999,"name":"n2999"}"#], &[r#"{"id":7,"name":"n8"}"#]);
}

#[test]
fn a_thousand_key_patterns_may_share_a_schema() {
    let patterns: Value = (0..1000).map(|n| (format!("^p{n}_"), json!({"type": "integer"}))).collect();
    check(json!({"type": "object", "patternProperties": patterns}), &[r#"{"p999_a":1}"#], &[r#"{"p5_":"a"}"#]);
}

#[test]
fn a_thousand_key_patterns_may_each_have_a_schema() {
    let patterns: Value = (0..1000).map(|n| (format!("^p{n}_"), json!({"const": n}))).collect();
    let list =
        json!({"type": "array", "items": {"patternProperties": patterns, "additionalProperties": {"type": "null"}}});
    let valid = [r#"[{"p999_a": 999, "q": null, "p5_": 5}, {}]"#];
    check_once(list, &valid, &[r#"[{"p5_":6}]"#, r#"[{"p5_":null}]"#, r#"[{"q":5}]"#]);
}

#[test]
fn an_array_may_list_thousands_of_dates() {
    let dates = vec![json!({"type": "string", "format": "date"}); 3000];
    check_once(json!({"prefixItems": dates}), &[r#"["2024-02-29","2024-03-01"]"#], &[r#"["2024-02-29",1]"#]);
}

#[test]
fn hundreds_of_patterns_may_each_name_a_suffix() {
    let suffixes = || (0..500).map(|n| format!("_s{n}$"));
    let strings: Value = suffixes().map(|pattern| json!({"type": "string", "pattern": pattern})).collect();
    check_once(json!({"anyOf": strings}), &[r#""a_s1_s499""#], &[r#""a_s500""#]);
    let mixed = ["^a$|^b", "(?i)^c$", "d$", "e"].map(|pattern| json!({"type": "string", "pattern": pattern}));
    let [valid, invalid] = [[r#""bx""#, r#""C""#, r#""xd""#, r#""xex""#], [r#""ax""#, r#""xb""#, r#""D""#, "1"]];
    check(json!({"anyOf": mixed}), &valid, &invalid);
    let keys: Value = suffixes().zip(0..).map(|(pattern, n)| (pattern, json!({"const": n}))).collect();
    check_once(
        json!({"patternProperties": keys, "additionalProperties": false}),
        &[r#"{"a_s1_s499":499}"#],
        &[r#"{"a_s1_s499":1}"#],
    );
}

#[test]
fn key_patterns_that_overlap_are_named() {
    let patterns: Value = (0..100)
        .map(|n| format!("^p{n}_"))
        .chain(["^p73_b".into()])
        .zip(0..)
        .map(|(key, n)| (key, json!({"const": n})))
        .collect();
    let message = prepare(&Model::new(""), &json!({"patternProperties": patterns})).unwrap_err().to_string();
    assert!(message.contains("/(?:^p73_)/ and /(?:^p73_b)/"), "{message}");
}

#[test]
fn a_key_has_the_schemas_of_its_name_and_its_pattern() {
    let patterns = json!({r#"^(a|"\n/.)$|^b.*\\$"#: {"type": "integer"}, "^c.?x": {"type": "boolean"}, "^d": false});
    let object = json!({"properties": {"a": {"minimum": 2}}, "patternProperties": patterns, "additionalProperties": {"type": "null"}});
    let valid = [r#"{"a":2,"\"\n/é":1,"b\t\\":0,"cxx":true,"aa":null}"#, "{ }", "{\n  \"a\" : 2 }"];
    let invalid = [r#"{"a":1}"#, r#"{"a":2.5}"#, r#"{"b\\":null}"#, r#"{"c-xy":1}"#, r#"{"d":null}"#, "{  }", "{} "];
    check(object, &valid, &invalid);
    let closed = json!({"patternProperties": {"z$": {"type": "integer"}}, "additionalProperties": false});
    check(
        json!({"allOf": [closed, {"enum": [{"az": 1}, {"az": "1"}, {"a": 1}, [{}], 3]}]}),
        &[r#"{"az":1}"#, "[{}]", "3"],
        &[r#"{"az":"1"}"#, r#"{"a":1}"#, "{}", "[]"],
    );
}

#[test]
fn the_members_of_objects_and_arrays_are_counted() {
    let pair =
        json!({"prefixItems": [{"const": 1}, {"const": 2}], "items": {"const": 3}, "minItems": 1, "maxItems": 4});
    check(pair, &["[1]", "[1,2]", "[1,2,3,3]"], &["[]", "[2]", "[1,3]", "[1,2,3,3,3]", "[1,]"]);
    check(json!({"type": "array", "prefixItems": [true, false, true]}), &["[]", "[1]"], &["[1,2]"]);
    let few = json!({"required": ["a"], "minProperties": 2, "maxProperties": 3});
    let invalid = [r#"{"a":1}"#, r#"{"b":1,"c":1}"#, r#"{"a":1,"b":1,"c":1,"d":1}"#];
    check(few, &[r#"{"a":1,"b":1}"#, r#"{"a":1,"b":1,"c":1}"#], &invalid);
    let some = json!({"properties": {"a": true, "b": true}, "minProperties": 1, "additionalProperties": false});
    check(some, &[r#"{"b":1}"#, r#"{"a":1,"b":1}"#], &["{}", r#"{,"b":1}"#]);
}

#[test]
fn an_object_may_require_as_many_properties_as_a_schema_has_values() {
    let names = Vec::from_iter((0..9990).map(|n| n.to_string()));
    check_once(json!({"required": names}), &["1"], &[r#"{"0":1}"#]);
}

#[test]
fn a_class_may_be_wide_or_long() {
    check_pattern(r"(?i)^[\u00e0-\uff3a][^\u0430-\u{10428}]$", &["À1", "ａ1", "一1"], &["11", "ÀЯ", "À𐐀"]);
    check_pattern(r"(?i)^[k\s]\p{Any}$", &["K\n", " é"], &["aa"]);
    check_once(
        json!({"pattern": format!("(?i)^{}$", r"\W".repeat(2000))}),
        &[&format!("{:?}", "-".repeat(2000))],
        &[r#""-""#],
    );
    check_once(json!({"pattern": format!("(?i)^a(b{})?$", r"\p{Greek}".repeat(2000))}), &[r#""A""#], &[r#""Abω""#]);
    let members: String = (0..2000).rev().filter_map(|n| char::from_u32(0x4e00 + 2 * n)).collect();
    check_pattern(&format!("^[{members}][^{members}]$"), &["一丁"], &["一一", "丁丁"]);
}

#[test]
fn a_pattern_may_have_tens_of_thousands_of_unicode_properties() {
    let pattern = format!(r"(?i)^\p{{Lu}}(-{})?$", r"\p{L}".repeat(20_000));
    check_once(json!({"pattern": pattern}), &[r#""я""#, "1"], &[r#""1""#, r#""中""#, r#""a-bc""#]);
    check_once(json!({"allOf": [{"pattern": pattern}, {"enum": ["я", "1"]}]}), &[r#""я""#], &[r#""1""#, r#""a""#]);
    let keyed = json!({"properties": {"a": {"maximum": 1}}, "patternProperties": {pattern: {"type": "integer"}}});
    check_once(keyed, &[r#"{"a":1,"я":2,"1":null}"#], &[r#"{"я":null}"#, r#"{"a":null}"#, r#"{"a":2}"#]);
}

#[test]
fn thousands_of_classes_may_differ_and_have_unicode_properties() {
    let class = |n| format!(r"[\p{{Greek}}\u{:x}]", 0x4e00 + n);
    let pattern = format!("^{}{}(-{})?$", class(0), class(1), (2..8000).map(class).collect::<String>());
    check_once(json!({"pattern": pattern}), &[r#""一丁""#, r#""ωω""#], &[r#""丁丁""#, r#""一一""#]);
}

#[test]
fn many_tools_may_each_have_hundreds_of_unicode_properties() {
    let tool = |n| {
        let text = json!({"type": "string", "pattern": format!(r"^{n}\p{{L}}(-{})?$", r"\p{L}".repeat(200))});
        json!({"name": format!("f{n}"), "strict": true, "parameters": {"properties": {"a": text}}})
    };
    let model = HERMES.model(&[]);
    let prepared = forced(&model, &Vec::from_iter((0..60).map(tool)));
    let call = |text| format!(r#"<tool_call>{{"name":"f59","arguments":{{"a":"{text}"}}}}</tool_call>"#);
    assert_eq!(
        ["59я", "591", "58я"].map(|text| model.allows(&prepared, &model.tokens(&call(text)))),
        [true, false, false]
    );
}

#[test]
fn a_string_meets_all_its_patterns_and_lengths() {
    let both = json!({"allOf": [{"pattern": "^a", "maxLength": 3}, {"pattern": "b$", "minLength": 3}]});
    check(both, &[r#""aяb""#, r#""a\u0000b""#, "1"], &[r#""ab""#, r#""axxb""#, r#""xab""#, r#""abx""#]);
    let never = json!({"type": "string", "pattern": "^ab$", "maxLength": 1});
    let model = Model::new("");
    let prepared = prepare(&model, &padded(json!({"type": "array", "items": never}))).unwrap();
    assert!(model.allows(&prepared, &model.tokens("[]")) && !model.allows(&prepared, &model.tokens(r#"["ab"]"#)));
    assert!(prepare(&model, &padded(never)).unwrap_err().to_string().contains("no value matches it"));
}

#[test]
fn a_key_cannot_pass_for_another_by_an_escape() {
    let patterns = json!({"^\n": {"type": "integer"}});
    let object = json!({"properties": {"\n": {"const": 1}}, "patternProperties": patterns});
    let invalid = [r#"{"\u000a":2}"#, r#"{"\u000Aa":null}"#, r#"{"\na":null}"#];
    check_once(padded(object), &[r#"{"\n":1,"\na":2,"a":null}"#], &invalid);
}

#[test]
fn an_object_may_be_one_of_a_thousand_properties() {
    let properties: Value = (0..1000).map(|n| (n.to_string(), true)).collect();
    let union =
        json!({"properties": properties, "minProperties": 1, "maxProperties": 1, "additionalProperties": false});
    check(union, &[r#"{"999":1}"#], &["{}", r#"{"1":1,"2":2}"#]);
}

#[test]
fn a_long_pattern_or_one_beside_a_long_enum_is_not_refused() {
    let words: Vec<_> = (0..9000).map(|n| format!("w{n}")).collect();
    check_once(json!({"type": "string", "enum": words, "pattern": "^w1"}), &[r#""w17""#], &[r#""w27""#]);
    let hosts: Vec<_> = words[..2000].iter().map(|word| format!("{word}.org")).collect();
    check(json!({"type": "string", "format": "hostname", "enum": hosts}), &[r#""w17.org""#], &[r#""a.org""#]);
    check(json!({"enum": ["aé", "b", 1], "pattern": "é"}), &[r#""aé""#, "1"], &[r#""b""#]);
    check_pattern(&format!("(?i)^({})$", words[..4500].join("|")), &["W17"], &["w4500"]);
}

/// llguidance alone would take seconds or minutes for each of these, or more memory than there is.
#[test]
fn a_schema_may_intersect_a_part_of_itself_many_times() {
    let chain = |link: &dyn Fn(Value) -> Value| {
        let links = (1..40).map(|n| (n.to_string(), link(format!("#/$defs/{}", n - 1).into())));
        json!({"$ref": "#/$defs/39", "$defs": links.chain([("0".into(), json!({}))]).collect::<Value>()})
    };
    let both = |schema: Value| json!({"type": "object", "properties": {"a": schema, "b": schema}});
    let optional: Value = (0..500).map(|n| (n.to_string(), true)).collect();
    for schema in [
        chain(&|target| both(json!({"$ref": target, "title": "A"}))),
        chain(&|target| both(json!({"type": "object", "$ref": target}))),
        chain(&|target| json!({"allOf": [both(json!({"$ref": target})), both(json!({"type": "object"}))]})),
        chain(
            &|target| json!({"allOf": [both(json!({"type": "object"}))], "patternProperties": {".": {"$ref": target}}}),
        ),
    ] {
        check_once(schema, &[r#"{"a":{"b":{}}}"#], &[r#"{"a":1}"#]);
    }
    let some = json!({"minProperties": 1, "properties": optional, "additionalProperties": false});
    check_once(some, &[r#"{"7":1,"499":2}"#], &["{}"]);
}

/// Compiled, each of these would take seconds or minutes, or more memory than there is.
#[test]
fn a_small_schema_that_expands_too_far_is_refused() {
    let names = json!({"enum": (0..5000).map(|n| n.to_string()).collect::<Value>()});
    let either = |n| json!({"anyOf": [{"required": [format!("a{n}")]}, {"required": [format!("b{n}")]}]});
    let classes: String = (0..2000).map(|n| format!(r"[\p{{L}}\u{:x}]", 0xe000 + n)).collect();
    for schema in [
        json!({"allOf": (0..40).map(either).collect::<Value>(), "const": "a".repeat(100_000)}),
        json!({"anyOf": vec![json!({"propertyNames": {"$ref": "#/$defs/a"}}); 1000], "$defs": {"a": names}}),
        json!({"type": "string", "format": "uri", "pattern": format!("^{}$", "a?".repeat(10_000))}),
        json!({"properties": {"a": true}, "patternProperties": {format!("^{}$", "(a|)".repeat(10_000)): true}}),
        json!({"enum": ["a".repeat(500)], "pattern": format!("^{}$", "a?".repeat(500))}),
        json!({"format": "email", "pattern": format!("(?i){}", r"\p{L}".repeat(10_000))}),
        json!({"format": "email", "pattern": classes}),
    ] {
        let message = prepare(&Model::new(""), &schema).unwrap_err().to_string();
        assert!(message.contains("too long to compile") || message.contains("its grammar has more than"), "{message}");
    }
}

#[test]
fn compiling_stops_when_it_is_cancelled() {
    let (model, asked, tools) = (HERMES.model(&[]), question(), tools(false));
    for chat in
        [Chat::new(&asked).format(ReplyFormat::Json), Chat::new(&asked).tools(&tools).tool_choice(ToolChoice::Required)]
    {
        let prepare =
            |flag| model.template.prepare(&chat.clone().cancel_flag(&AtomicBool::new(flag)), &model.tokenizer);
        assert!(matches!((prepare(false), prepare(true)), (Ok(_), Err(Error::Cancelled))));
    }
}
