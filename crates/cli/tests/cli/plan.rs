//! `dwell plan`, and the flags that size a model for a GPU.

use dwell_exec::testing::RandomModel;
use serde_json::Value;

use crate::helper::Sandbox;

const MIB: u64 = 1 << 20;
/// Four experts of three `F32` matrices. The model has two such layers.
const LAYER_BYTES: u64 = 4 * 3 * 256 * 256 * 4;

fn residencies(plan: &Value) -> Vec<&str> {
    plan["layers"].as_array().unwrap().iter().map(|layer| layer["residency"].as_str().unwrap()).collect()
}

fn plan(sandbox: &Sandbox, options: &str) -> Value {
    sandbox.run(&format!("plan -m m.gguf --json {options}")).json()
}

#[test]
fn experts_leave_a_card_that_is_a_little_too_small_and_the_cap_holds() {
    let sandbox = Sandbox::with(&RandomModel { experts: 32, layers: 3, context: 256, ..crate::helper::model() }.gguf());
    let whole = plan(&sandbox, "--gpu-memory 8G");
    assert_eq!(residencies(&whole), ["gpu"; 3]);

    let cap = whole["gpu_memory"]["total"].as_u64().unwrap() - MIB;
    let tight = plan(&sandbox, &format!("--gpu-memory {cap}"));
    assert_eq!((residencies(&tight), tight["host_memory"].as_u64()), (vec!["pinned"; 3], Some(3 * 8 * LAYER_BYTES)));
    assert!((cap - MIB..=cap).contains(&tight["gpu_memory"]["total"].as_u64().unwrap()), "{tight}");
    assert!(tight["tokens_per_second"].as_f64() < whole["tokens_per_second"].as_f64());
}

#[test]
fn only_experts_that_neither_the_gpu_nor_the_host_holds_are_read_from_a_measured_disk() {
    let sandbox = Sandbox::new();
    // Of the eight experts, the GPU holds four. They take 384 KiB each there, and twice that on the host.
    let with = |options: &str| plan(&sandbox, &format!("--gpu-memory 8G --expert-cache 1536K {options}"));
    assert!(with("--host-memory 3840K")["disk_bytes_per_second"].is_null());
    assert!(with("--host-memory 2304K")["disk_bytes_per_second"].as_f64() > Some(0.0));
    assert!(plan(&sandbox, "--device cpu")["disk_bytes_per_second"].is_null());
    assert!(plan(&sandbox, "--device cpu --host-memory 3840K")["disk_bytes_per_second"].as_f64() > Some(0.0));
}

#[test]
fn a_refusal_names_a_context_that_then_fits() {
    let sandbox = Sandbox::with(&RandomModel { context: 32_768, ..crate::helper::model() }.gguf());
    let least = plan(&sandbox, "--gpu-memory 8G --ctx 256")["gpu_memory"]["total"].as_u64().unwrap();
    let options = format!("--gpu-memory {}", least + 8 * MIB);
    let refusal = sandbox.run(&format!("plan -m m.gguf {options}"));
    let context: u64 = refusal.stderr.split("--ctx ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    refusal.fails(&["a context of 32768 tokens", "--gpu-memory allows", "would fit"]);
    assert_eq!(plan(&sandbox, &format!("{options} --ctx {context}"))["context"], context);
    sandbox.run(&format!("plan -m m.gguf {options} --ctx {}", context + 1024)).fails(&["would fit"]);
}

/// As a user without privileges under `ulimit -l 64`, whose one warning must name that limit.
#[cfg(target_os = "linux")]
fn run_under_a_low_limit(sandbox: &Sandbox, line: &str) -> Value {
    use std::os::unix::process::CommandExt;

    const CAP_IPC_LOCK: libc::c_ulong = 14;
    let mut command = sandbox.command(line);
    // SAFETY: both calls are safe between `fork` and `exec`. The second fails for a user who lacks the right anyway.
    unsafe {
        command.pre_exec(|| {
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &libc::rlimit { rlim_cur: 64 << 10, rlim_max: 64 << 10 });
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK);
            Ok(())
        })
    };
    let outcome = crate::helper::Outcome::of(command.spawn().unwrap());
    assert!(outcome.stderr.contains("64 KiB") && outcome.stderr.matches("warning:").count() == 1, "{}", outcome.stderr);
    outcome.json()
}

#[cfg(target_os = "linux")]
#[test]
fn layers_over_the_pin_budget_are_planned_with_true_labels_under_a_low_limit() {
    let line = format!("plan -m m.gguf --json --gpu-memory 8G --expert-cache 1M --pin-budget {LAYER_BYTES}");
    assert_eq!(residencies(&run_under_a_low_limit(&Sandbox::new(), &line)), ["pinned", "pageable"]);
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs a GPU"]
fn a_gpu_runs_with_nothing_pinned_or_locked_and_repeats_itself_when_asked() {
    let sandbox = ["DWELL_NVRTC", "DWELL_CACHE"]
        .into_iter()
        .filter_map(|name| Some((name, std::env::var(name).ok()?)))
        .fold(Sandbox::new().with_gpu(), |sandbox, (name, value)| sandbox.variable(name, &value));
    let line = "run -m m.gguf --device cuda --executor batch --raw --json --logprobs 5 --seed 1 -n 20 Hello";
    let unpinned = run_under_a_low_limit(&sandbox, &format!("{line} --expert-cache 1M --pin-budget 0"));
    assert_eq!(unpinned["experts"]["residency"], serde_json::json!(["pageable", "pageable"]));
    assert!(unpinned["experts"]["cpu_experts"].as_u64() > Some(0) && unpinned["experts"]["fetches"] == 0);

    let logprobs = |options| sandbox.run(&format!("{line} {options}")).json()["top_logprobs"].take();
    assert_eq!(logprobs("--expert-cache 1M --deterministic"), logprobs(""));
}

#[test]
fn the_table_says_where_each_layer_is() {
    let table =
        Sandbox::new().run("plan -m m.gguf --gpu-memory 8G --expert-cache 0 --host-memory 2M").succeeds().stdout;
    for part in ["layers 0 to 1", "files", "cached on the host", "a second", "no GPU here"] {
        assert!(table.contains(part), "{table}");
    }
}

#[test]
fn flags_that_cannot_apply_are_named() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.run("plan -m m.gguf --json --expert-cache 1G");
    assert!(outcome.stderr.contains("--expert-cache has no effect"), "{}", outcome.stderr);
    assert!(outcome.json()["gpu_memory"].is_null());
    sandbox.write("dense.gguf", RandomModel::new("llama").gguf().to_bytes());
    sandbox
        .run("plan -m dense.gguf --gpu-memory 8G --expert-cache 1G")
        .fails(&["it has none", "leave out --expert-cache"]);
    sandbox.run("plan -m m.gguf --gpu-memory 8G --expert-cache 0 --host-memory 1M").fails(&["at least 2MiB"]);
    sandbox.run("plan -m m.gguf --gpu-memory 8X").fails(&["--gpu-memory", "8GiB"]);
}
