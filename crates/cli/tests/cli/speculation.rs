//! Heads for multi-token prediction, `--draft` and `bench --accept`.

use dwell_exec::testing::RandomModel;
use dwell_model::testing::hub_snapshot;
use serde_json::json;

use crate::helper::Sandbox;
use crate::library::{CACHE, with_files_on_hub};

fn hybrid(has_mtp: bool) -> RandomModel {
    RandomModel { has_mtp, context: 256, ..RandomModel::new("qwen35moe") }
}

/// A short reply has nothing to look up, so only a drafter drafts.
fn drafts(sandbox: &Sandbox, model: &str) -> bool {
    sandbox.run(&format!("run -m {model} --raw --json --seed 1 --temp 9 -n 4 --draft-tokens 1 a")).json()["drafted_tokens"]
        != 0
}

#[test]
fn a_side_file_comes_with_a_new_download_or_a_pull_and_goes_with_the_last_model() {
    let [model, head] = [false, true].map(|has_mtp| hybrid(has_mtp).gguf().to_bytes());
    let files = vec![("m-Q4_K_M.gguf", model.clone()), ("m-Q8_0.gguf", model.clone()), ("mtp-m-Q8_0.gguf", head)];
    let (sandbox, requests) = with_files_on_hub(files);
    assert!(drafts(&sandbox, "o/new"));
    hub_snapshot(&sandbox.path(CACHE), "o/old", "a", &[("m-Q4_K_M.gguf", &model)]);
    assert!(requests.try_iter().count() > 0);
    assert!(drafts(&sandbox, "o/new") && !drafts(&sandbox, "o/old"));
    assert_eq!(requests.try_iter().count(), 0);
    sandbox.run("pull o/old").succeeds();
    assert!(drafts(&sandbox, "o/old"));

    sandbox.run("pull o/new:Q8_0").succeeds();
    sandbox.run("rm --yes o/new:Q4_K_M").succeeds();
    assert!(drafts(&sandbox, "o/new:Q8_0"));
    sandbox.run("rm --yes o/new:Q8_0").succeeds();
    assert!(!sandbox.path(CACHE).join("models--o--new").exists());
}

#[test]
fn a_plan_counts_a_side_file_before_it_is_downloaded_and_speculate_off_leaves_it_on_the_hub() {
    let [model, head] = [false, true].map(|has_mtp| hybrid(has_mtp).gguf().to_bytes());
    let (sandbox, requests) = with_files_on_hub(vec![("m.gguf", model), ("mtp-m.gguf", head)]);
    let planned = || sandbox.run("plan -m o/with --json").json()["drafter"].as_u64().unwrap();
    let before = planned();
    assert!(before > 0 && !sandbox.path(CACHE).join("models--o--with/blobs").exists());
    // The listings of the repository, and whether the side file was asked for.
    let download = |options: &str| {
        requests.try_iter().for_each(drop);
        sandbox.run(&format!("run {options} -n 1 a")).succeeds();
        let all = Vec::from_iter(requests.try_iter());
        (all.iter().filter(|it| it.contains("/api/")).count(), all.iter().any(|it| it.contains("mtp-")))
    };
    let [with, without] = ["-m o/with", "-m o/without --speculate off"].map(download);
    assert!(with.0 > 0 && with.0 == without.0 && with.1 && !without.1, "{with:?} and {without:?}");
    assert_eq!(planned(), before);
}

#[test]
fn a_side_file_that_would_not_be_used_is_not_downloaded() {
    for model in [hybrid(true), RandomModel::new("qwen3moe")] {
        let (sandbox, requests) = with_files_on_hub(vec![("m.gguf", model.gguf().to_bytes()), ("mtp-m.gguf", vec![0])]);
        sandbox.run("run -m o/r -n 1 a").succeeds();
        sandbox.run("pull o/r").succeeds();
        assert!(requests.try_iter().all(|request| !request.contains("mtp-")));
    }
}

#[test]
fn a_plan_counts_the_head_and_drops_it_before_it_offloads_experts() {
    let sandbox = Sandbox::with(&RandomModel { experts: 32, ..hybrid(true) }.gguf());
    let plan = |options: &str| sandbox.run(&format!("plan -m m.gguf --json {options}")).json();
    let [with, without] = ["auto", "off"].map(|mode| plan(&format!("--gpu-memory 8G --speculate {mode}")));
    let [total, plain] = [&with, &without].map(|plan| plan["gpu_memory"]["total"].as_u64().unwrap());
    let (head, experts) = (with["drafter"].as_u64().unwrap(), 32 * 3 * 256 * 256 * 4);
    assert!(without["drafter"] == 0 && (experts..experts + (4 << 20)).contains(&head), "{with}");
    assert!(total > plain + head / 2, "{total} and {plain}");
    let tight = plan(&format!("--gpu-memory {}", total - 1));
    assert_eq!((&tight["drafter"], &tight["share_on_gpu"]), (&json!(0), &json!(1.0)));
    assert!(plan("--host-memory 1G")["drafter"] != 0 && plan("--host-memory 10M")["drafter"] == 0);
    assert!(sandbox.run("plan -m m.gguf").succeeds().stdout.contains("MTP head"));
    assert!(!drafts(&sandbox, "m.gguf --speculate off"));
    sandbox.run("run -m m.gguf -n 3 --profile trace.json a").succeeds();
}

#[test]
fn nor_may_a_head_shorten_the_steps_of_prefill() {
    let sandbox = Sandbox::with(&RandomModel { context: 4096, ..hybrid(true) }.gguf());
    let plan = |cap: u64| sandbox.run(&format!("plan -m m.gguf --json --gpu-memory {cap}")).json();
    let tight = plan(plan(8 << 30)["gpu_memory"]["total"].as_u64().unwrap() - 1);
    assert_eq!((&tight["drafter"], &tight["step_tokens"]), (&json!(0), &json!(4096)));
}

#[test]
fn nor_may_the_logits_of_drafts() {
    let sandbox = Sandbox::with(&RandomModel { context: 4096, ..hybrid(false) }.gguf());
    let plan = |options: String| sandbox.run(&format!("plan -m m.gguf --json --gpu-memory {options}")).json();
    let least = &plan("8G --speculate off".into())["gpu_memory"]["total"];
    let tight = plan(least.to_string());
    assert_eq!((&tight["gpu_memory"]["total"], &tight["step_tokens"]), (least, &json!(4096)));
}

#[test]
fn a_draft_model_changes_no_token_and_one_that_does_not_suit_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("small.gguf", RandomModel { layers: 1, ..RandomModel::new("llama") }.gguf().to_bytes());
    sandbox.write("other.gguf", RandomModel { vocabulary: 400, ..RandomModel::new("llama") }.gguf().to_bytes());
    let run = |options| sandbox.run(&format!("run -m m.gguf --json --seed 1 -n 20 {options} hello")).json();
    let (plain, drafted) = (run("--speculate off"), run("--draft small.gguf --draft-tokens 2"));
    assert!(plain["tokens"] == drafted["tokens"] && drafted["drafted_tokens"].as_u64() > Some(10), "{drafted}");
    for command in ["run hello", "chat", "plan", "bench --accept 1"] {
        sandbox.run(&format!("{command} -m m.gguf --draft other.gguf")).fails(&["other.gguf", "400 tokens", "301"]);
    }
    sandbox.run("run -m m.gguf --draft absent.gguf hello").fails(&["absent.gguf"]);
    let refusal = |models| sandbox.run(&format!("serve --port 0 {models} --draft other.gguf")).stderr;
    assert!(refusal("-m m.gguf").contains("400 tokens"));
    assert!(refusal("-m m.gguf -m small.gguf").contains("--draft is for one model"));
}

#[test]
fn bench_speculates_only_at_a_given_rate_and_says_that_it_is_simulated() {
    let sandbox = Sandbox::with(&hybrid(true).gguf());
    let bench = |options| sandbox.run(&format!("bench -m m.gguf -p 0 -n 12 -r 1 {options}"));
    let [plain, simulated] = ["--json", "--json --accept 1 --draft-tokens 3"].map(|options| bench(options).json());
    assert_eq!((&plain["simulated_acceptance"], &plain["tokens_per_step"]), (&json!(null), &json!(1.0)));
    assert_eq!((&simulated["simulated_acceptance"], &simulated["tokens_per_step"]), (&json!(1.0), &json!(4.0)));
    assert!(bench("--accept 0").succeeds().stdout.contains("simulated: 1.00 tokens a step"));
    bench("--accept 80").fails(&["from 0 to 1"]);
    bench("--draft-tokens 3").fails(&["--accept"]);
}
