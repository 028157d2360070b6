//! `--host-memory`: experts read from the file into a bounded cache.

use dwell_exec::testing::RandomModel;

use crate::helper::{Sandbox, letters};
use crate::safetensors::write_safetensors;

/// Three `F32` matrices. The model has two layers of four experts, and a token uses two in each.
const EXPERT_BYTES: u64 = 3 * 256 * 256 * 4;

#[test]
fn a_reply_is_the_same_in_a_cache_of_half_the_experts() {
    let (sandbox, line) = (Sandbox::new(), "run -m m.gguf --raw --json --logprobs 5 --temp 0 -n 12 Hello");
    let (mapped, cached) = (sandbox.run(line).json(), sandbox.run(&format!("{line} --host-memory 3MiB")).json());
    assert_eq!((&cached["tokens"], &cached["top_logprobs"]), (&mapped["tokens"], &mapped["top_logprobs"]));
    let [hits, misses, bytes] = ["hits", "misses", "bytes_read"].map(|key| cached["experts"][key].as_u64().unwrap());
    assert!(hits > 0 && misses > 4 && bytes == misses * EXPERT_BYTES, "{cached}");
    assert!(mapped["experts"].is_null() && cached["experts"]["residency"][1] == "files");
}

#[test]
fn perplexity_is_the_same_in_the_smallest_cache() {
    let (sandbox, line) = (Sandbox::new(), "perplexity -m m.gguf --json --ctx 32 text");
    sandbox.write("text", letters(70));
    assert_eq!(sandbox.run(&format!("{line} --host-memory 1.5M")).json(), sandbox.run(line).json());
}

#[test]
fn bench_counts_the_experts_of_its_timed_runs() {
    let (sandbox, line) = (Sandbox::new(), "bench -m m.gguf -p 0 -n 5 -r 3 --host-memory 1.5M");
    let experts = &sandbox.run(&format!("{line} --json")).json()["experts"];
    assert_eq!(experts["hits"].as_u64().unwrap() + experts["misses"].as_u64().unwrap(), 3 * 5 * 2 * 2);
    assert!(sandbox.run(line).succeeds().stdout.contains("missed"));
}

#[test]
fn a_profile_shows_the_reads() {
    let outcome = Sandbox::new().run("bench -m m.gguf -p 8 -n 2 -r 1 --host-memory 2M --profile t.json").succeeds();
    assert!(outcome.stderr.contains("read"), "{}", outcome.stderr);
}

#[test]
fn what_cannot_be_cached_is_refused_with_a_way_out() {
    let sandbox = Sandbox::new();
    sandbox.write("dense.gguf", RandomModel::new("llama").gguf().to_bytes());
    write_safetensors(&sandbox, "folder");
    let fails = |options: &str, parts: &[&str]| sandbox.run(&format!("bench -p 2 -n 0 {options}")).fails(parts);
    fails("-m m.gguf --host-memory 1M", &["1048576 bytes", "1572864", "at least 2MiB"]);
    fails("-m m.gguf --host-memory lots", &["--host-memory", "8GiB"]);
    fails("-m m.gguf --host-memory -1G", &["--host-memory", "8GiB"]);
    fails("-m dense.gguf --host-memory 1G", &["no experts", "help:"]);
    fails("-m folder --host-memory 1G --quantize q8_0", &["--quantize", "help:"]);
}
