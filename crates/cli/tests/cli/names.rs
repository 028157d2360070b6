//! The names in the commands' JSON, which later releases must keep.

use serde_json::Value;

use crate::helper::{Sandbox, letters};

const EXPERTS: &str = "experts.hits experts.misses experts.fetches experts.cpu_experts experts.bytes_fetched \
    experts.bytes_on_cpu experts.bytes_read experts.residency";

/// The path of every field, where a list of objects stands for its first.
fn fields(json: &Value, above: &str) -> Vec<String> {
    match json {
        Value::Object(object) => {
            object.iter().flat_map(|(key, value)| fields(value, &format!("{above}.{key}"))).collect()
        }
        Value::Array(list) if list.first().is_some_and(Value::is_object) => fields(&list[0], above),
        _ => vec![above[1..].to_owned()],
    }
}

#[test]
fn each_command_prints_the_fields_that_its_page_lists() {
    let sandbox = Sandbox::new();
    sandbox.write("text", letters(8));
    let cases = [
        (
            "run -n 2 --host-memory 3M a",
            format!(
                "text reasoning tokens top_logprobs finish_reason timings.prefill_tokens timings.prefill_seconds \
                 timings.prefill_tokens_per_second timings.decode_tokens timings.decode_seconds \
                 timings.decode_tokens_per_second seed drafted_tokens accepted_tokens prompt_tokens \
                 {EXPERTS} device executor"
            ),
        ),
        (
            "bench -p 0 -n 1 -r 1 --host-memory 3M",
            format!(
                "test depth sequences tokens_per_second stddev samples bytes_per_second simulated_acceptance \
                 tokens_per_step {EXPERTS} model device executor"
            ),
        ),
        ("perplexity --ctx 8 text", "perplexity error chunks scored_tokens running".into()),
        (
            "plan --gpu-memory 8G",
            "model device assumed context step_tokens gpu_memory.weights gpu_memory.experts gpu_memory.transit \
             gpu_memory.kv_cache gpu_memory.working gpu_memory.driver gpu_memory.total drafter share_on_gpu \
             host_memory layers.experts layers.bytes layers.residency bus_bytes_per_second cpu_bytes_per_second \
             disk_bytes_per_second tokens_per_second"
                .into(),
        ),
    ];
    for (line, expected) in cases {
        assert_eq!(fields(&sandbox.run(&format!("{line} -m m.gguf --json")).json(), "").join(" "), expected, "{line}");
    }
}
