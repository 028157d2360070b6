//! Real vocabularies and templates, from llama.cpp's source tree at `DWELL_LLAMA_SOURCE`.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use dwell_model::Checkpoint;
use dwell_text::{Chat, Constraint, ReplyFormat, Tokenizer, ToolChoice};
use serde_json::{Value, json};
use unicode_normalization::is_nfc;

use crate::deepseek::{PREVIEW, built_in};
use crate::fixtures::{Fixture, decode, messages};
use crate::grammars;
use crate::models::{Model, arguments, is_set, tools};

fn models() -> PathBuf {
    PathBuf::from(env::var_os("DWELL_LLAMA_SOURCE").expect("DWELL_LLAMA_SOURCE is not set")).join("models")
}

/// What `oracle.py` answers to `question`.
fn ask_python(question: &str) -> Vec<Value> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/text/oracle.py");
    let output = Command::new("python3").args([script, question]).arg(models()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let answers: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert!(!answers.is_empty());
    answers
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn gguf_vocabularies_give_the_tokens_that_llama_cpp_expects() {
    let byte_level =
        ["gpt-2", "llama-bpe", "qwen2", "qwen35", "refact", "starcoder", "mpt", "command-r", "deepseek-llm"];
    for name in byte_level.into_iter().chain(["llama-spm", "phi-3", "gemma-4"]) {
        let path = |suffix: &str| models().join(format!("ggml-vocab-{name}.gguf{suffix}"));
        let tokenizer = Tokenizer::load(&Checkpoint::open(&path("")).unwrap()).unwrap();
        let (texts, answers) = (fs::read_to_string(path(".inp")).unwrap(), fs::read_to_string(path(".out")).unwrap());
        let cases: Vec<_> = texts.split("\n__ggml_vocab_test__\n").zip(answers.lines()).collect();
        assert!(cases.len() > 40);
        // Qwen's own tokenizer composes accents first, and these answers were made without that.
        for (text, answer) in cases.into_iter().filter(|(text, _)| name != "qwen35" || is_nfc(text)) {
            let expected: Vec<u32> = answer.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text, false).unwrap(), expected, "{name}: {text:?}");
            let prefix = if ["llama-spm", "phi-3"].contains(&name) && !text.is_empty() { " " } else { "" };
            assert_eq!(decode(&tokenizer, &expected), format!("{prefix}{text}"), "{name}");
        }
    }
}

/// As llama.cpp has it, and the `rstrip` of Phi-3's own tokenizer.
#[test]
#[ignore = "needs llama.cpp's source"]
fn the_markers_of_phi_3_absorb_the_line_break_after_them() {
    let tokenizer = Tokenizer::load(&Checkpoint::open(&models().join("ggml-vocab-phi-3.gguf")).unwrap()).unwrap();
    let encode = |text| tokenizer.encode(text, false).unwrap();
    assert_eq!(encode("<|user|>\nHello<|end|>\n<|assistant|>\n"), [32010, 15043, 32007, 32001]);
    assert_ne!(encode("<|endoftext|>\n"), [32000]);
}

#[test]
#[ignore = "needs llama.cpp's source and Python"]
fn both_containers_give_the_tokens_of_tokenizers_and_tiktoken() {
    for answer in ask_python("tokens") {
        let gguf = answer.get("gguf").map(Fixture::gguf);
        let files = answer["files"].as_object().unwrap().iter().map(|(name, file)| (name.as_str(), file.clone()));
        for fixture in [Fixture::folder(&Vec::from_iter(files))].into_iter().chain(gguf) {
            let (tokenizer, name) = (fixture.tokenizer().unwrap(), &answer["name"]);
            for (text, expected) in answer["tokens"].as_object().unwrap() {
                assert_eq!(Value::from(tokenizer.encode(text, false).unwrap()), *expected, "{name}: {text:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs llama.cpp's source, Python and the hub"]
fn encoders_get_the_inputs_that_transformers_gives_them() {
    for answer in ask_python("inputs") {
        let open = |name| Checkpoint::open(&models().join(format!("ggml-vocab-{name}.gguf"))).unwrap();
        let gguf = answer["vocabulary"].as_str().map(|name| Tokenizer::load(&open(name)));
        let json = Fixture::folder(&[("tokenizer.json", answer["tokenizer.json"].clone())]).tokenizer();
        for tokenizer in [json].into_iter().chain(gguf).map(Result::unwrap) {
            for case in answer["cases"].as_array().unwrap() {
                let (texts, max) = (&case["texts"], case["max"].as_u64().unwrap() as usize);
                let input = tokenizer.encode_input(texts[0].as_str().unwrap(), texts[1].as_str(), max).unwrap();
                let expected = json!([case["tokens"], case["types"]]);
                assert_eq!(json!([input.tokens, input.type_ids]), expected, "{}: {texts}", answer["name"]);
            }
        }
    }
}

#[test]
#[ignore = "needs llama.cpp's source and Python"]
fn real_templates_render_as_in_transformers() {
    for answer in ask_python("chats") {
        let template = Fixture::folder(&[("tokenizer_config.json", answer["config"].clone())]).template();
        let template = template.unwrap().unwrap();
        for case in answer["cases"].as_array().unwrap() {
            let (messages, tools) =
                (messages(&case["messages"]), case["tools"].as_array().cloned().unwrap_or_default());
            let mut chat = Chat::new(&messages).tools(&tools).continue_final_message(case["continues"] == true);
            for (name, value) in case["variables"].as_object().unwrap() {
                chat = chat.variable(name, value.clone());
            }
            assert_eq!(template.render(&chat).unwrap(), case["text"].as_str().unwrap(), "{}", answer["name"]);
        }
    }
}

/// Templates that write calls into the history as the model is to write them.
const CALLING: [&str; 25] = [
    "deepseek_v32",
    "deepseek_v4",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "ibm-granite-granite-3.3-2B-Instruct",
    "ibm-granite-granite-4.0",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "MiniMax-M2",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai-DeepSeek-V4-Flash-0731",
    "moonshotai-Kimi-K2",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "thinkingmachines-Inkling-2-Small",
];

/// With one of llama.cpp's templates, or the built-in one of a model type.
fn real_model(name: &str) -> Model {
    match name.starts_with("deepseek_") {
        true => Model::new(built_in(name, None).source()),
        false => Model::new(&fs::read_to_string(models().join(format!("templates/{name}.jinja"))).unwrap()),
    }
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn the_built_in_templates_agree_with_llama_cpps() {
    let say = |role, text| json!({"role": role, "content": text, "reasoning_content": "Hm."});
    let call = |id| json!({"id": id, "function": {"name": "write", "arguments": arguments()}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": id});
    let history = messages(&json!([
        say("system", "Be brief."), say("user", " Why 🚆?\n"), say("assistant", "Because."), say("user", "Go."),
        {"role": "assistant", "content": "Ok.", "reasoning_content": "So.", "tool_calls": [call("a"), call("b")]},
        result("a"), result("b"), say("assistant", "Done."), say("user", "More."),
    ]));
    let tools =
        ["write", "list"].map(|name| json!({"name": name, "description": "É", "parameters": {"type": "object"}}));
    // Its template for V3.2 departs from DeepSeek's encoder when it is not to think.
    for (ours, name, efforts) in [
        (built_in("deepseek_v4", None), "V4-Flash-0731", &["none", "low", "high", "max"][..]),
        (built_in("deepseek_v4", PREVIEW), "V4", &["none", "high", "max"]),
        (built_in("deepseek_v32", None), "V3.2", &["high"]),
    ] {
        let theirs = real_model(&format!("deepseek-ai-DeepSeek-{name}")).template;
        for (len, tools) in [(2, &[][..]), (4, &[]), (2, &tools), (4, &tools), (7, &tools), (9, &tools)] {
            for effort in efforts {
                let chat = Chat::new(&history[..len]).tools(tools).reasoning_effort(effort);
                let expected = theirs.render(&chat).unwrap().replace("<s>", "<｜begin▁of▁sentence｜>");
                assert_eq!(ours.render(&chat).unwrap(), expected, "{name}");
            }
        }
    }
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn a_call_that_a_real_template_writes_is_allowed_and_read_back() {
    let (tools, user) = (tools(true), json!({"role": "user", "content": "Go."}));
    let call = json!({"id": "abcdefghi", "function": {"name": "write", "arguments": arguments()}});
    let asked = messages(&json!([user]));
    let answered = messages(&json!([user, {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}]));
    for name in CALLING {
        let model = real_model(name);
        let chat = |messages| Chat::new(messages).tools(&tools).reasoning_effort("high");
        let prompt = model.template.render(&chat(&asked)).unwrap();
        let whole = model.template.render(&chat(&answered).variable("add_generation_prompt", false)).unwrap();
        // Nemo is taught to add an id, which is read but never asked for.
        let reply = whole.strip_prefix(&prompt).expect(name).replace(r#", "id": "abcdefghi""#, "");
        // These end tokens are not in this vocabulary.
        let ends = ["[e~[\n", "<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>"];
        let mut tokens = model.tokens(ends.iter().find_map(|end| reply.strip_suffix(end)).unwrap_or(&reply));
        tokens.truncate(tokens.iter().position(|&token| model.tokenizer.is_end(token)).unwrap_or(tokens.len()));
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let prepared = model.prepare(&chat(&asked).tool_choice(choice));
            assert!(model.allows(&prepared, &tokens), "{name}: {reply}");
            let read = Model::read(&prepared.parser, &tokens);
            assert_eq!((read.text.as_str(), read.parsed_calls()), ("", vec![("write", arguments())]), "{name}");
            assert_eq!(read.reasoning, if reply.contains("Hm.") { "Hm." } else { "" }, "{name}");
        }
    }
}

/// Only llama.cpp's own template for R1 both lists tools and writes calls in a code block.
#[test]
#[ignore = "needs llama.cpp's source"]
fn the_calls_that_a_template_for_r1_writes_are_allowed_and_read_back() {
    let (model, tools) = (real_model("llama-cpp-deepseek-r1"), tools(true));
    let call = json!({"function": {"name": "write", "arguments": arguments()}});
    let chat =
        messages(&json!([{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call, call]}]));
    let whole = model.template.render(&Chat::new(&chat)).unwrap();
    let calls = whole.split("<｜Assistant｜>").nth(1).unwrap().trim_end_matches("<｜end▁of▁sentence｜>");
    let prepared = model.prepare(&Chat::new(&chat[..1]).tools(&tools).tool_choice(ToolChoice::Required));
    let tokens = model.tokens(&format!("Hm.\n</think>\n\n{calls}"));
    assert!(model.allows(&prepared, &tokens), "{calls}");
    assert_eq!(Model::read(&prepared.parser, &tokens).parsed_calls(), vec![("write", arguments()); 2]);
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn every_real_template_shows_all_of_an_agents_history() {
    let call = |id, arguments| json!({"id": id, "function": {"name": "write", "arguments": arguments}});
    let history = messages(&json!([
        {"role": "developer", "content": "_0_"},
        {"role": "system", "content": [{"type": "text", "text": "_1_"}]},
        {"role": "assistant", "content": "_2_"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "_url_"}}, {"text": "_3_"}]},
        {"role": "user", "content": "_4_"},
        {"role": "assistant", "content": null, "tool_calls": [call("a", r#"{"path": "_5_"}"#), call("b", "{_6_")]},
        {"role": "tool", "tool_call_id": "b", "content": "_7_"},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "_8_"}]},
        {"role": "developer", "content": "_9_"},
        {"role": "assistant", "content": "Next.", "reasoning": "Hm.", "tool_calls": [call("c", "")]},
        {"role": "tool", "tool_call_id": "c", "content": "_10_"},
        {"role": "user", "content": "_11_"},
        {"role": "assistant", "content": "_12_", "tool_calls": []},
        {"role": "system", "content": "_13_"},
        {"role": "user", "content": "_14_"},
    ]));
    let mut tools = tools(false);
    tools.push(json!({"name": "_15_", "parameters": {"properties": {"x": {"enum": [1, 2], "default": 1}}}}));
    tools.push(json!({"name": "nullable", "parameters": {"properties": {"x": {"type": ["string", "null"]}}}}));
    let others = [
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "google-gemma-2-2b-it",
        "microsoft-Phi-3.5-mini-instruct",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "Kimi-K2-Instruct",
        "Kimi-K2-Thinking",
        "LFM2.5-8B-A1B",
    ];
    for name in CALLING.into_iter().chain(others) {
        let template = real_model(name).template;
        for tools in [&tools[..], &[]].into_iter().filter(|tools| !tools.is_empty() || !name.ends_with("tool_use")) {
            assert!(template.render(&Chat::new(&history[..1]).tools(tools)).expect(name).contains("_0_"), "{name}");
        }
        let prompt = template.render(&Chat::new(&history).tools(&tools)).expect(name);
        let missing: Vec<_> = (0..16).filter(|number| !prompt.contains(&format!("_{number}_"))).collect();
        assert!(missing.is_empty() && !prompt.contains("_url_"), "{name} lacks {missing:?}: {prompt}");
    }
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn llama_cpps_own_grammars_are_enforced() {
    for (name, valid, invalid) in [
        ("json", "{\"a\\n\": [1.5, {\"b\": null}],\n  \"é\": true}", "{\"a\": 01}"),
        ("json_arr", "[\n1,\n\"a\"]", "[1]"),
        ("arithmetic", "a1+(2*b)= c\n", "a+= c\n"),
        ("c", "int main(){int intx = f(1);return intx;}", "int main(){return}"),
        ("chess", "1. e4 e5\n2. Nf3 O-O\n", "1. e9 e5\n"),
        ("list", "- a\n- b\n", "- a"),
        ("english", "Hello, world!", "Привет"),
        ("japanese", "こんにちは 世界", "hello"),
    ] {
        let grammar = fs::read_to_string(models().join(format!("../grammars/{name}.gbnf"))).unwrap();
        grammars::check(&grammar, &[valid], &[invalid]);
    }
}

/// Its words may run together, so each letter of each token is a step of the parser.
#[test]
#[ignore = "needs llama.cpp's source"]
fn a_grammar_with_optional_white_space_has_masks_over_a_real_vocabulary() {
    let grammar = r#"
        root  ::= "SELECT" ws expr (ws "," ws expr)* ws "FROM" ws (name | "(" root ")") (ws "WHERE" ws expr)?
        expr  ::= term (ws ("=" | "<" | "+" | "AND" | "OR") ws term)*
        term  ::= name | [0-9]+ | "'" [^']* "'" | name? "(" expr ")"
        name  ::= [a-zA-Z_] [a-zA-Z0-9_]*
        ws    ::= [ \t\n]*"#;
    let tokenizer = Tokenizer::load(&Checkpoint::open(&models().join("ggml-vocab-gemma-4.gguf")).unwrap()).unwrap();
    let mut constraint =
        Constraint::for_format(&ReplyFormat::Grammar(grammar.into()), &tokenizer, None).unwrap().unwrap();
    for token in tokenizer.encode("SELECT name FROM users", false).unwrap() {
        assert!(is_set(constraint.mask().unwrap(), token));
        constraint.accept(token).unwrap();
    }
    assert!(is_set(constraint.mask().unwrap(), tokenizer.end_tokens()[0]));
}
