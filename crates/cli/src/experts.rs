//! What the cache of experts did, for programs and for people.

use dwell_engine::{Engine, ExpertCounts};
use serde_json::{Value, json};

use crate::units;

/// `null` where there is no cache.
pub(crate) fn json(engine: &Engine, counts: Option<ExpertCounts>) -> Value {
    let object = |counts: ExpertCounts| {
        json!({
            "hits": counts.hits,
            "misses": counts.misses,
            "fetches": counts.fetches,
            "cpu_experts": counts.cpu_experts,
            "bytes_fetched": counts.bytes_fetched,
            "bytes_on_cpu": counts.bytes_on_cpu,
            "bytes_read": counts.bytes_read,
            "residency": Value::from_iter(engine.homes().iter().map(|home| home.as_str())),
        })
    };
    counts.map(object).into()
}

pub(crate) fn summary(counts: ExpertCounts) -> String {
    let ExpertCounts { hits, misses, fetches, cpu_experts, .. } = counts;
    let rate = 100.0 * hits as f64 / (hits + misses).max(1) as f64;
    let mut text = format!("experts: {hits} hit ({rate:.1}%), {misses} missed");
    for (count, what, bytes) in
        [(fetches, "fetched", counts.bytes_fetched), (cpu_experts, "on the CPU", counts.bytes_on_cpu)]
    {
        if count > 0 {
            text += &format!(", {count} {what} ({})", units::bytes(bytes as f64));
        }
    }
    if counts.bytes_read > 0 {
        text += &format!(", {} read", units::bytes(counts.bytes_read as f64));
    }
    text
}
