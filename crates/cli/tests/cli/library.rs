//! `dwell list`, `show`, `pull` and `rm`, and models by their short names.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::SystemTime;

use dwell_model::testing::{GgufWriter, hub_server, hub_snapshot, ollama_model};
use serde_json::json;

use crate::helper::{Sandbox, bytes_as_ids, ids, without_keys};

pub(crate) const CACHE: &str = ".cache/huggingface/hub";
const LIBRARY: &str = "manifests/registry.ollama.ai/library";

fn unsupported() -> Vec<u8> {
    GgufWriter::new().key("general.architecture", "t5").to_bytes()
}

/// One model in each store, of which Ollama's has only a Go template, and one that cannot run.
pub(crate) fn stock(sandbox: Sandbox) -> Sandbox {
    let (model, plain) = (sandbox.read("m.gguf"), without_keys("tokenizer.chat_template").read("m.gguf"));
    hub_snapshot(&sandbox.path(CACHE), "Org/Tiny-GGUF", "a", &[("Tiny-Q8_0.gguf", &model)]);
    let layers = [
        ("model", &plain[..]),
        ("template", b"{{ .System }}<{{ .Prompt }}"),
        ("system", b"hi"),
        ("params", br#"{"top_k":1}"#),
    ];
    ollama_model(&sandbox.path(".ollama/models"), &format!("{LIBRARY}/qwen3/30b"), &layers);
    ollama_model(&sandbox.path(".ollama/models"), &format!("{LIBRARY}/embed/latest"), &[("model", &unsupported())]);
    sandbox.write(".lmstudio/models/pub/Base-GGUF/Base-F32.gguf", plain);
    sandbox
}

fn files(path: &Path) -> BTreeMap<PathBuf, (u64, SystemTime)> {
    let metadata = path.metadata().unwrap();
    let inside = fs::read_dir(path).into_iter().flatten().flat_map(|entry| files(&entry.unwrap().path()));
    inside.chain([(path.into(), (metadata.len(), metadata.modified().unwrap()))]).collect()
}

/// A sandbox whose hub has one GGUF file in every repository.
fn with_hub(gguf: Vec<u8>) -> Sandbox {
    with_files_on_hub(vec![("m-Q4_K_M.gguf", gguf)]).0
}

/// The same for several files. The receiver gets each request's first line.
pub(crate) fn with_files_on_hub(files: Vec<(&'static str, Vec<u8>)>) -> (Sandbox, Receiver<String>) {
    let (url, requests) = hub_server(files);
    (Sandbox::new().variable("HF_ENDPOINT", &url).variable("HF_HUB_OFFLINE", "0"), requests)
}

#[test]
fn list_gives_each_models_size_and_format_and_whether_it_runs() {
    let empty = Sandbox::new().run("list").succeeds();
    assert!(empty.stdout.is_empty() && empty.stderr.contains("dwell pull") && empty.stderr.contains("qwen3:30b"));
    assert_eq!(Sandbox::new().run("list --json").json(), json!([]));

    let sandbox = stock(Sandbox::new());
    let list = sandbox.run("list --json").json();
    let fields = |name: &str| json!(Vec::from_iter(list.as_array().unwrap().iter().map(|model| &model[name])));
    assert_eq!(fields("name"), json!(["embed:latest", "Org/Tiny-GGUF:Q8_0", "pub/Base-GGUF:F32", "qwen3:30b"]));
    assert_eq!(fields("store"), json!(["ollama", "hub", "lmstudio", "ollama"]));
    assert_eq!(fields("architecture"), json!(["t5", "qwen3moe", "qwen3moe", "qwen3moe"]));
    assert_eq!((fields("runs"), fields("chats")), (json!([false, true, true, true]), json!([null, true, false, true])));
    assert_eq!((&list[1]["bytes"], &list[1]["format"]), (&json!(sandbox.read("m.gguf").len()), &json!("gguf")));
    assert!(list[0]["problem"].as_str().unwrap().contains("t5"));
    let names = "name store path bytes modified format quantization architecture parameters context_length chats task runs problem";
    assert!(list[1].as_object().unwrap().keys().eq(names.split(' ')));
    assert_eq!(sandbox.run("show --json tiny").json(), list[1]);

    let table = sandbox.run("ls").succeeds().stdout;
    let ends =
        ["RUNS", "Ollama        no", "Hugging Face  yes", "LM Studio     yes, without chat", "Ollama        yes"];
    assert!(table.lines().count() == 5 && table.lines().zip(ends).all(|(line, end)| line.ends_with(end)), "{table}");
}

#[test]
fn show_describes_a_model_and_says_why_it_does_not_run() {
    let sandbox = stock(Sandbox::new());
    let shown = sandbox.run("show QWEN3:30b").succeeds().stdout;
    for line in ["name          qwen3:30b", "system        hi", "settings      top_k 1", "runs          yes"] {
        assert!(shown.lines().any(|it| it == line), "{shown}");
    }
    assert!(sandbox.run("show embed").succeeds().stdout.split_once("runs          no: ").unwrap().1.contains("t5"));
    assert_eq!(sandbox.run("show m.gguf --json").json()["path"], "m.gguf");
    sandbox.run("show qwen3:31b").fails(&["did you mean qwen3:30b"]);
}

#[test]
fn an_ollama_model_chats_by_its_go_template_and_no_command_changes_another_programs_files() {
    let sandbox = stock(Sandbox::new());
    let stores = || [".ollama", ".lmstudio"].map(|store| files(&sandbox.path(store)));
    let before = stores();
    let reply = sandbox.run("run qwen3:30b there --json -n 8").json();
    assert_eq!(ids(&reply["prompt_tokens"]), bytes_as_ids("hi<there"));
    // Its own top_k makes it greedy.
    assert_eq!(reply["tokens"], sandbox.run("run -m m.gguf --raw --temp 0 --json -n 8 hi<there").json()["tokens"]);
    sandbox.pipe("chat qwen3 -n 1", "a").succeeds();
    sandbox.run("plan -m base --gpu-memory 8G").succeeds();
    assert!(sandbox.run("pull qwen3:30b").succeeds().stdout.contains("Ollama's copy"));
    sandbox.run("rm --yes qwen3:30b").fails(&["ollama rm qwen3:30b"]);
    sandbox.run("rm --yes base").fails(&["belongs to LM Studio"]);
    assert_eq!(stores(), before);
}

#[test]
fn an_ollama_models_own_stop_strings_end_its_replies() {
    let sandbox = without_keys("tokenizer.chat_template");
    // It repeats its prompt's last byte.
    let params = br#"{"stop": ["", "aaa"], "presence_penalty": -1000, "repeat_last_n": 1}"#;
    let layers = [("model", &sandbox.read("m.gguf")[..]), ("template", b"Q: {{ .Prompt }}"), ("params", params)];
    ollama_model(&sandbox.path(".ollama/models"), &format!("{LIBRARY}/parrot/latest"), &layers);
    let reply = sandbox.run("run parrot a --json -n 9").json();
    assert_eq!((&reply["text"], &reply["finish_reason"], ids(&reply["tokens"]).len()), (&json!(""), &json!("stop"), 3));
    assert_eq!(sandbox.pipe("chat parrot -n 4 --stop bb", "a\nb\nc").succeeds().stdout, "cccc\n");
}

#[test]
fn a_name_alone_that_fits_several_models_is_pointed_out_as_no_prompt() {
    let sandbox = stock(Sandbox::new());
    ollama_model(&sandbox.path(".ollama/models"), &format!("{LIBRARY}/qwen3/8b"), &[("model", &unsupported())]);
    assert!(sandbox.run("run qwen3").stderr.contains("`dwell chat qwen3`"));
    sandbox.run("chat qwen3").fails(&["qwen3:30b, qwen3:8b"]);
}

#[test]
fn a_model_that_ollama_formats_by_code_runs_once_it_is_given_a_template() {
    let sandbox = without_keys("tokenizer.chat_template");
    let layers = [("model", &sandbox.read("m.gguf")[..]), ("config", br#"{"renderer": "gemma4"}"#)];
    ollama_model(&sandbox.path(".ollama/models"), &format!("{LIBRARY}/gemma4/26b"), &layers);
    for line in ["run gemma4 hello", "chat gemma4"] {
        sandbox.run(line).fails(&["google/gemma-4-26B-A4B-it/raw/main/chat_template.jinja", "--chat-template-file"]);
    }
    sandbox.write("t.jinja", "{{ messages[0].content }}");
    sandbox.run("run gemma4 hello -n 1 --chat-template-file t.jinja").succeeds();
    sandbox.run("run gemma4 hello -n 1 --raw").succeeds();
}

#[test]
fn rm_says_what_it_frees_and_removes_only_after_a_yes() {
    let sandbox = stock(Sandbox::new());
    let (is_there, len) =
        (|| sandbox.path(CACHE).join("models--Org--Tiny-GGUF").exists(), sandbox.read("m.gguf").len());
    let question = format!("Removing Org/Tiny-GGUF:Q8_0 frees {:.2} MB. Remove it? [y/N] ", (len + 1) as f64 / 1e6);
    for answer in ["n\n", "\n", "yellow\n"] {
        assert_eq!(sandbox.pipe("rm tiny", answer).succeeds().stderr, format!("{question}kept Org/Tiny-GGUF:Q8_0\n"));
    }
    let unanswered = sandbox.run("rm tiny");
    assert!(unanswered.code == Some(1) && unanswered.stderr.contains("--yes"));
    sandbox.run("rm --yes tiny absent").fails(&["no model named absent"]);
    assert!(is_there());
    assert!(sandbox.pipe("rm tiny TINY:q8_0", "Y\r\n").succeeds().stdout.starts_with("removed Org/Tiny-GGUF:Q8_0"));
    assert!(!is_there());
}

#[test]
fn pull_downloads_a_well_known_name_which_then_runs_offline() {
    let sandbox = with_hub(Sandbox::new().read("m.gguf"));
    let absent = sandbox.run("show --json qwen3:30b").json();
    assert!(absent["runs"] == true && absent["path"].is_null() && absent["architecture"] == "qwen3moe", "{absent}");
    let pulled = sandbox.run("pull qwen3:30b").succeeds();
    assert!(
        pulled.stdout.starts_with("Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M is ready") && pulled.stderr.contains("downloading")
    );
    let again = sandbox.run("pull qwen3-30b-a3b").succeeds();
    assert!(again.stdout.contains("is already here") && again.stderr.is_empty());
    sandbox.run("pull m.gguf").fails(&["is a path"]);
    sandbox.run("pull llama3.2:1b").fails(&["owner/repo", "`ollama pull`"]);

    let sandbox = sandbox.variable("HF_HUB_OFFLINE", "1");
    sandbox.run("run qwen3:30b hello -n 1").succeeds();
    sandbox.run("run -hf Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M hello -n 1").succeeds();
    sandbox.run("rm -y qwen3:30b").succeeds();
    assert_eq!(sandbox.run("list --json").json(), json!([]));
}

#[test]
fn pull_refuses_a_model_that_cannot_run_before_it_is_downloaded() {
    let sandbox = with_hub(unsupported());
    sandbox.run("pull o/r").fails(&["t5"]);
    assert!(!sandbox.path(CACHE).join("models--o--r/blobs/a").exists());
}

#[test]
fn llama_cpps_and_ollamas_flags_get_an_answer_unless_they_are_values() {
    let sandbox = Sandbox::new();
    for line in ["run -ngl 99 hello", "serve -m m.gguf --n-gpu-layers=99", "chat -hf o/r -ngl 0", "bench -ngl 99"] {
        sandbox.run(line).fails(&["llama.cpp", "--gpu-memory", "--device cpu"]);
    }
    sandbox.run("run m.gguf hello --format json").fails(&["a flag of Ollama", "--schema"]);
    sandbox.run("serve -ctk q8_0").fails(&["--kv-cache q8_0"]);
    sandbox.run("chat -hf o/r:Q8_0").fails(&["o/r:Q8_0", "HF_HUB_OFFLINE"]);
    let prompt = ids(&sandbox.run("run -m m.gguf --json -n 1 --system -ngl -- -hf").json()["prompt_tokens"]);
    assert!(["-ngl", "-hf"].iter().all(|word| prompt.windows(word.len()).any(|it| it == bytes_as_ids(word))));
}
