//! `dwell serve` as a process: its options, its warnings and its signals. The server's own tests cover the APIs.

#[cfg(unix)]
use std::io::Read;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use dwell_exec::testing::RandomModel;
use dwell_model::testing::ollama_model;
use serde_json::{Value, json};

use crate::helper::{Sandbox, letters, model, tiny_model, without_keys};
use crate::library::stock;
#[cfg(unix)]
use crate::safetensors::write_safetensors;
use crate::watch::{PARROT, Watch, parrot};

struct Served {
    stderr: Watch,
    port: u16,
    /// What it printed between listening and being ready.
    warnings: String,
}

impl Served {
    fn start(sandbox: &Sandbox, options: &str) -> Self {
        let mut child = sandbox.spawn(&format!("serve --port 0 {options}"));
        let stderr = child.stderr.take().unwrap();
        let mut stderr = Watch::new(child, stderr);
        stderr.until("listening on http://");
        let port = stderr.until("\n").rsplit(':').next().unwrap().parse().unwrap();
        Self { warnings: stderr.until("ready: "), stderr, port }
    }

    /// HTTP/1.0, so that the answer is not chunked and ends with its connection.
    fn send(&self, line: &str, headers: &str, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(("127.0.0.1", self.port)).unwrap(), body.to_string());
        write!(socket, "{line} HTTP/1.0\r\n{headers}content-length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket
    }

    fn ask(&self, line: &str, headers: &str, body: &Value) -> String {
        read(self.send(line, headers, body))
    }
}

fn read(mut socket: TcpStream) -> String {
    std::io::read_to_string(&mut socket).unwrap()
}

fn body(answer: &str) -> Value {
    assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
    serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
}

fn chat(max_tokens: usize, stream: bool) -> Value {
    json!({"messages": [{"role": "user", "content": "z"}], "max_tokens": max_tokens, "stream": stream})
}

#[test]
fn the_options_are_the_defaults_of_requests() {
    let sandbox = parrot().variable("DWELL_API_KEY", "sesame\n");
    let options = "--alias bird --ctx 96 --cache-tokens 256 --spill-memory 1M --allow-origin http://page.test";
    let served = Served::start(&sandbox, &format!("{PARROT} {options}"));
    assert!(served.ask("GET /v1/models", "", &Value::Null).starts_with("HTTP/1.0 401"));
    let headers = "x-api-key: sesame\r\norigin: http://page.test\r\n";
    let model = &body(&served.ask("GET /v1/models", headers, &Value::Null))["data"][0];
    assert_eq!((&model["id"], &model["context_length"]), (&json!("bird"), &json!(96)));
    assert!(served.ask("GET /metrics", headers, &Value::Null).contains("\ndwell_cache_capacity_tokens 256\n"));
    let answer = body(&served.ask("POST /v1/chat/completions", headers, &chat(5, false)));
    assert_eq!(
        (&answer["choices"][0]["message"]["content"], &answer["usage"]["prompt_tokens"]),
        (&json!("zzzzz"), &json!(2))
    );
}

fn names(served: &Served, route: &str) -> Vec<String> {
    let models = body(&served.ask(&format!("GET {route}"), "", &Value::Null))["models"].take();
    models.as_array().unwrap().iter().map(|model| model["name"].as_str().unwrap().into()).collect()
}

fn generate(served: &Served, model: &str) -> String {
    served.ask(
        "POST /api/generate",
        "",
        &json!({"model": model, "prompt": "a", "stream": false, "options": {"num_predict": 1}}),
    )
}

#[test]
fn several_models_are_loaded_on_demand_each_with_its_own_context() {
    let sandbox = Sandbox::new();
    sandbox.write("long.gguf", RandomModel { context: 8192, ..model() }.gguf().to_bytes());
    let served = Served::start(&sandbox, "-m m.gguf -m long.gguf --ctx 6000");
    let listed = body(&served.ask("GET /v1/models", "", &Value::Null))["data"].take();
    assert_eq!([&listed[0]["context_length"], &listed[1]["context_length"]], [model().context, 6000]);
    assert!(names(&served, "/api/ps").is_empty());
    assert_eq!(["m", "LONG"].map(|name| body(&generate(&served, name))["model"].take()), ["m", "long"]);
    assert_eq!(names(&served, "/api/ps"), ["long", "m"]);
    assert!(generate(&served, "m.gguf").starts_with("HTTP/1.0 404"));
    // Windows may keep a deleted file for as long as it is open.
    drop(served);

    let served = Served::start(&sandbox, "m.gguf long.gguf --alias a --alias b --models-max 1");
    assert_eq!(["a", "b"].map(|name| body(&generate(&served, name))["model"].take()), ["a", "b"]);
    assert_eq!(names(&served, "/api/ps"), ["b"]);
    std::fs::remove_file(sandbox.path("m.gguf")).unwrap();
    assert!(generate(&served, "a").starts_with("HTTP/1.0 500"));
}

#[test]
fn all_serves_the_listed_models_that_can_run_and_those_that_come_later() {
    let sandbox = stock(Sandbox::new());
    let served = Served::start(&sandbox, "--all");
    assert!(served.warnings.contains("not serving embed:latest: "), "{}", served.warnings);
    let listed = sandbox.run("list --json").succeeds().stdout;
    let tags = names(&served, "/api/tags");
    assert!(tags.len() == 3 && tags.iter().all(|name| listed.contains(&format!("\"{name}\""))), "{tags:?}");
    assert_eq!(
        body(&generate(&served, "QWEN3:30b"))["prompt_eval_count"],
        "hi<a".len(),
        "Ollama's template and system prompt"
    );
    let shown = body(&served.ask("POST /api/show", "", &json!({"model": "tiny"})));
    assert_eq!([&shown["details"]["family"], &shown["details"]["format"]], ["qwen3moe", "gguf"]);

    assert!(generate(&served, "late").starts_with("HTTP/1.0 404"));
    sandbox.write(".lmstudio/models/pub/Late-GGUF/Late-F32.gguf", sandbox.read("m.gguf"));
    body(&generate(&served, "late"));
}

#[test]
fn a_model_whose_template_is_ollamas_own_code_is_shown_and_its_chat_says_what_to_give() {
    let (sandbox, plain) = (Sandbox::new(), without_keys("tokenizer.chat_template").read("m.gguf"));
    let layers = [("model", &plain[..]), ("config", br#"{"renderer": "gemma4"}"#)];
    ollama_model(&sandbox.path(".ollama/models"), "manifests/registry.ollama.ai/library/gemma4/latest", &layers);
    let served = Served::start(&sandbox, "--all");
    assert_eq!(body(&served.ask("POST /api/show", "", &json!({})))["capabilities"], json!(["completion"]));
    let refusal = generate(&served, "gemma4");
    assert!(refusal.starts_with("HTTP/1.0 400") && refusal.contains("/raw/main/chat_template.jinja"), "{refusal}");
}

#[test]
fn a_model_with_a_broken_template_or_tokenizer_unloads_no_other_and_its_error_has_no_path() {
    let sandbox = stock(Sandbox::new());
    let mut broken = model().gguf();
    broken.key("tokenizer.chat_template", "{% if %}");
    sandbox.write(".lmstudio/models/pub/Broken-GGUF/Broken-F32.gguf", Sandbox::with(&broken).read("m.gguf"));
    sandbox.write(".lmstudio/models/pub/Mute-GGUF/Mute-F32.gguf", without_keys("tokenizer.ggml.model").read("m.gguf"));
    let served = Served::start(&sandbox, "--all --models-max 1");
    body(&generate(&served, "qwen3:30b"));
    for (name, cause) in [("broken", "syntax error"), ("mute", "the server's log says why")] {
        let answer = generate(&served, name);
        assert!(
            answer.starts_with("HTTP/1.0 500") && answer.contains(cause) && !answer.contains(".lmstudio"),
            "{answer}"
        );
        assert_eq!(names(&served, "/api/ps"), ["qwen3:30b"]);
    }
}

#[test]
fn an_only_model_answers_to_any_name_and_comes_back_after_a_client_unloads_it() {
    let sandbox = stock(Sandbox::new());
    let mut served = Served::start(&sandbox, "qwen3:30b");
    body(&served.ask("POST /api/generate", "", &json!({"model": "any", "keep_alive": 0})));
    served.stderr.until("unloaded qwen3:30b");
    assert_eq!(body(&generate(&served, "any"))["prompt_eval_count"], "hi<a".len());
}

#[test]
fn a_prompt_of_22_000_tokens_works_with_default_settings() {
    let sandbox = Sandbox::with(&RandomModel { context: 131_072, ..tiny_model() }.gguf());
    let served = Served::start(&sandbox, "-m m.gguf");
    let request = json!({"messages": [{"role": "user", "content": letters(22_000)}], "max_tokens": 1});
    let answer = body(&served.ask("POST /v1/chat/completions", "", &request));
    assert_eq!((&answer["model"], &answer["usage"]["completion_tokens"]), (&json!("m"), &json!(1)));
    assert!(answer["usage"]["prompt_tokens"].as_u64().unwrap() > 22_000);
}

#[test]
fn metrics_count_drafted_and_accepted_tokens() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, "-m m.gguf --draft m.gguf --draft-tokens 3");
    let prompt = json!({"prompt": "a", "max_tokens": 5, "logit_bias": {"98": 100}, "temperature": 0});
    body(&served.ask("POST /v1/completions", "", &prompt));
    // The first token is prefill's, and the last needs no row.
    let counts = ["\ndwell_drafted_tokens_total 3\n", "\ndwell_accepted_tokens_total 3\n"];
    let metrics = served.ask("GET /metrics", "", &Value::Null);
    assert!(counts.iter().all(|count| metrics.contains(count)), "{metrics}");
}

#[test]
fn metrics_keep_their_names() {
    let sandbox = parrot();
    let served = Served::start(&sandbox, &format!("{PARROT} --host-memory 3MiB"));
    let metrics = served.ask("GET /metrics", "", &Value::Null);
    let names = metrics.lines().filter_map(|line| line.strip_prefix("# TYPE dwell_")?.split(' ').next());
    let expected = "ready upload_bytes lost_log_lines_total asleep requests_queued requests_running cache_capacity_tokens \
        cache_used_tokens cache_idle_tokens cache_spilled_bytes prefilled_tokens_total cached_tokens_total \
        restored_tokens_total generated_tokens_total drafted_tokens_total accepted_tokens_total \
        steps_total preemptions_total reloads_total expert_hits_total expert_misses_total \
        expert_fetches_total expert_cpu_total requests_total queue_seconds first_token_seconds \
        decode_tokens_per_second";
    assert_eq!(Vec::from_iter(names).join(" "), expected);
}

#[test]
fn with_experts_on_disk_a_prompt_may_arrive_in_mid_decode() {
    let sandbox = parrot();
    let prompt = json!({"prompt": letters(100), "max_tokens": 6, "temperature": 0, "presence_penalty": 0});
    let text = |served: &Served| body(&served.ask("POST /v1/completions", "", &prompt))["choices"][0]["text"].take();
    let expected = text(&Served::start(&sandbox, PARROT));

    // The cache has room for half of the experts.
    let served = Served::start(&sandbox, &format!("{PARROT} --ctx 500000 --cache-tokens 500000 --host-memory 3MiB"));
    let mut endless = BufReader::new(served.send("POST /v1/chat/completions", "", &chat(500_000, true))).lines();
    assert!(endless.any(|line| line.unwrap().contains(r#""content":"z""#)));
    assert_eq!(text(&served), expected);
    let metrics = served.ask("GET /metrics", "", &Value::Null);
    assert!(metrics.contains("\ndwell_requests_running 1\n"), "{metrics}");
    assert!(metrics.contains("\ndwell_expert_misses_total ") && !metrics.contains("\ndwell_expert_misses_total 0\n"));
}

#[test]
#[cfg(target_os = "linux")]
fn memory_stays_flat_under_overload() {
    let sandbox = parrot();
    let options = "--parallel 1 --queue 1 --ctx 500000 --cache-tokens 500000";
    let (served, endless) = (Served::start(&sandbox, &format!("{PARROT} {options}")), chat(500_000, true));
    let mut taken = [(); 2].map(|()| served.send("POST /v1/chat/completions", "", &endless));
    taken.iter_mut().for_each(|socket| socket.read_exact(&mut [0]).unwrap());
    // Each round sends 64 MB, so the bound is a quarter of what keeping the second one would take.
    let request = json!({"prompt": "a".repeat(1000), "user": "a".repeat(500_000)});
    let [before, after] = [(); 2].map(|()| {
        for _ in 0..32 {
            let refused = [(); 4].map(|()| served.send("POST /v1/completions", "", &request));
            refused.into_iter().for_each(|socket| assert!(read(socket).starts_with("HTTP/1.0 429")));
        }
        served.stderr.peak_memory()
    });
    assert!(after < before + 16_000_000, "from {before} to {after}");
}

#[test]
#[cfg(target_os = "linux")]
fn log_probabilities_take_little_more_memory_than_their_text() {
    let sandbox = parrot();
    let (served, mut request) = (Served::start(&sandbox, PARROT), chat(250, false));
    request["n"] = 8.into();
    served.ask("POST /v1/chat/completions", "", &request);
    let before = served.stderr.peak_memory();
    (request["logprobs"], request["top_logprobs"]) = (true.into(), 20.into());
    let answer = served.ask("POST /v1/chat/completions", "", &request);
    assert_eq!(body(&answer)["choices"][7]["logprobs"]["content"][249]["token"], "z");
    let grown = served.stderr.peak_memory() - before;
    assert!(grown < 8 * answer.len() as u64, "{grown} bytes for an answer of {}", answer.len());
}

#[test]
fn an_idle_server_sleeps_and_the_next_request_wakes_it() {
    let sandbox = parrot();
    let served = Served::start(&sandbox, &format!("{PARROT} --sleep-idle-seconds 0.01"));
    let deadline = Instant::now() + Duration::from_secs(120);
    while !served.ask("GET /metrics", "", &Value::Null).contains("\ndwell_asleep 1\n") {
        assert!(Instant::now() < deadline, "it never slept");
        thread::sleep(Duration::from_millis(10));
    }
    body(&served.ask("GET /health", "", &Value::Null));
    assert_eq!(
        body(&served.ask("POST /v1/chat/completions", "", &chat(2, false)))["choices"][0]["message"]["content"],
        "zz"
    );
}

#[cfg(unix)]
#[test]
fn sigterm_lets_a_request_finish_and_a_second_signal_does_not() {
    let sandbox = parrot();
    let mut served = Served::start(&sandbox, PARROT);
    // The server asks for the body once it has the head, so the request is in flight for as long as the test likes.
    let (mut socket, request) = (TcpStream::connect(("127.0.0.1", served.port)).unwrap(), chat(9, true).to_string());
    let head = format!("host: a\r\nexpect: 100-continue\r\ncontent-length: {}", request.len());
    write!(socket, "POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    socket.read_exact(&mut [0]).unwrap();
    served.stderr.signal(libc::SIGTERM);
    served.stderr.until("finishing the requests in flight");
    socket.write_all(request.as_bytes()).unwrap();
    assert_eq!(read(socket).matches(r#""content":"z""#).count(), 9);
    served.stderr.until("generated=9");
    assert_eq!(served.stderr.exit_code(), Some(0));

    let mut served = Served::start(&sandbox, &format!("{PARROT} --ctx 500000 --cache-tokens 500000"));
    let mut endless = served.send("POST /v1/chat/completions", "", &chat(500_000, true));
    endless.read_exact(&mut [0]).unwrap();
    served.stderr.signal(libc::SIGTERM);
    served.stderr.until("finishing the requests in flight");
    served.stderr.signal(libc::SIGINT);
    assert_eq!(served.stderr.exit_code(), Some(130));
}

/// The cached tokens of a prompt of 100.
fn cached_tokens(served: &Served, model: &str) -> Value {
    let request = json!({"model": model, "prompt": letters(100), "max_tokens": 1});
    body(&served.ask("POST /v1/completions", "", &request))["usage"]["prompt_tokens_details"]["cached_tokens"].take()
}

#[cfg(unix)]
#[test]
fn a_prefix_survives_sigterm_for_each_quantisation_of_a_model() {
    let sandbox = Sandbox::new();
    write_safetensors(&sandbox, "tiny");
    let cached = ["", "--quantize q8_0", "", "--quantize q8_0"].map(|options| {
        let served = Served::start(&sandbox, &format!("-m tiny --cache-dir new/cache {options}"));
        let cached = cached_tokens(&served, "tiny");
        served.stderr.signal(libc::SIGTERM);
        assert_eq!(served.stderr.exit_code(), Some(0));
        cached
    });
    assert_eq!(cached, [0, 0, 64, 64]);
}

#[test]
fn a_prefix_survives_a_change_of_model() {
    let sandbox = Sandbox::with(&tiny_model().gguf());
    sandbox.write("other.gguf", RandomModel { seed: 99, ..tiny_model() }.gguf().to_bytes());
    let served = Served::start(&sandbox, "m.gguf other.gguf --models-max 1 --cache-dir cache --cache-dir-size 1MiB");
    assert_eq!(["m", "other", "m", "other"].map(|model| cached_tokens(&served, model)), [0, 0, 64, 64]);
    assert!(served.ask("GET /metrics", "", &Value::Null).contains("\ndwell_restored_tokens_total 128\n"));
}

#[test]
fn listening_beyond_loopback_warns_unless_there_is_a_key() {
    let sandbox = Sandbox::new();
    let warnings = |options: &str| Served::start(&sandbox, &format!("-m m.gguf {options}")).warnings;
    assert!(warnings("--host 0.0.0.0").starts_with("warning: there is no API key"));
    assert_eq!([warnings("--host 0.0.0.0 --api-key sesame"), warnings("")], ["", ""]);
}

#[test]
fn bad_options_are_refused_before_the_model_is_looked_for() {
    let (sandbox, taken) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port_in_use = format!("--port {}", taken.local_addr().unwrap().port());
    for (options, complaint) in [
        (&*port_in_use, "choose another with --port"),
        ("--allow-origin page.test", "a scheme and a host"),
        ("--chat-template-file absent.jinja", "cannot read absent.jinja"),
        ("-m absent.gguf", "two models would be named absent.gguf"),
        ("-m other.gguf --alias a", "one --alias for each model"),
        ("--all", "cannot be used with"),
        ("--parallel 0", "from 1 to 256"),
        ("--cache-dir m.gguf", "cannot keep prefixes in m.gguf"),
        ("--cache-dir-size 1G", "--cache-dir <DIR>"),
        ("--ping-seconds 0", "a number of seconds"),
        ("--api-key=", "--api-key is empty"),
        ("--temp -1", "the temperature"),
    ] {
        sandbox.run(&format!("serve -m absent.gguf {options}")).fails(&[complaint]);
    }
    sandbox.variable("DWELL_API_KEY", "").run("serve -m absent.gguf").fails(&["DWELL_API_KEY is empty"]);
}

#[test]
fn a_template_that_does_not_compile_stops_the_start() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jinja", "{% if %}");
    let outcome = sandbox.run("serve -m m.gguf --port 0 --chat-template-file t.jinja");
    assert!(outcome.code == Some(1) && outcome.stderr.contains("chat template"), "{}", outcome.stderr);
}
