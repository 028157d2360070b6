//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use dwell_engine::Status;

const SECONDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];
const TOKENS_PER_SECOND: &[f64] =
    &[1.0, 2.0, 5.0, 10.0, 20.0, 35.0, 50.0, 75.0, 100.0, 200.0, 350.0, 500.0, 750.0, 1000.0];

pub(crate) struct Metrics(Mutex<Totals>);

/// What the server counts. The engine keeps counts of its own.
pub(crate) struct Totals {
    /// By route and status.
    pub(crate) requests: BTreeMap<(String, u16), u64>,
    pub(crate) queued: Histogram,
    pub(crate) first_token: Histogram,
    pub(crate) speed: Histogram,
    pub(crate) lost_log_lines: u64,
}

pub(crate) struct Histogram {
    /// Each bound, and the number of values up to it.
    buckets: Vec<(f64, u64)>,
    sum: f64,
    count: u64,
}

impl Default for Metrics {
    fn default() -> Self {
        let [queued, first_token, speed] = [SECONDS, SECONDS, TOKENS_PER_SECOND].map(|bounds| Histogram {
            buckets: bounds.iter().map(|&bound| (bound, 0)).collect(),
            sum: 0.0,
            count: 0,
        });
        Self(Mutex::new(Totals { requests: BTreeMap::new(), queued, first_token, speed, lost_log_lines: 0 }))
    }
}

impl Metrics {
    pub(crate) fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `engine` is the sum over all engines, and is absent until the server is ready.
    pub(crate) fn page(&self, engine: Option<&Status>, upload_bytes: usize) -> String {
        let mut page = String::new();
        self.write(&mut page, engine, upload_bytes).expect("a string takes any text");
        page
    }

    fn write(&self, page: &mut String, engine: Option<&Status>, upload_bytes: usize) -> fmt::Result {
        let totals = self.totals();
        let is_ready = engine.is_some_and(|engine| engine.failure.is_none());
        let mut values = vec![
            ("ready", "1 if the model is loaded and has not failed", u64::from(is_ready)),
            ("upload_bytes", "Bodies that are arriving, or wait to be parsed", upload_bytes as u64),
            ("lost_log_lines_total", "Lines dropped because the log was not read", totals.lost_log_lines),
        ];
        if let Some(engine) = engine {
            values.extend([
                ("asleep", "1 while the model is unloaded for being idle", u64::from(engine.asleep)),
                ("requests_queued", "Replies that wait for a slot", engine.queued as u64),
                ("requests_running", "Replies in prefill or being decoded", engine.running as u64),
                ("cache_capacity_tokens", "The size of the KV cache", engine.cache_tokens as u64),
                ("cache_used_tokens", "The part of it that running replies hold", engine.cache_tokens_in_use as u64),
                ("cache_idle_tokens", "The part of it that idle prefixes hold", engine.cache_tokens_idle as u64),
                ("cache_spilled_bytes", "Idle prefixes in RAM", engine.spilled_bytes),
                ("prefilled_tokens_total", "Prompt tokens that were computed", engine.prefilled_tokens),
                ("cached_tokens_total", "Prompt tokens that were found in the cache", engine.cached_tokens),
                ("restored_tokens_total", "Tokens that were read from the cache on disk", engine.restored_tokens),
                ("generated_tokens_total", "Tokens generated", engine.generated_tokens),
                ("drafted_tokens_total", "Tokens that speculation drafted and verified", engine.drafted_tokens),
                ("accepted_tokens_total", "Drafted tokens that were accepted", engine.accepted_tokens),
                ("steps_total", "Forward passes", engine.steps),
                ("preemptions_total", "Replies sent back to the queue", engine.preemptions),
                ("reloads_total", "Reloads of the model after a failure", engine.reloads),
            ]);
        }
        if let Some(experts) = engine.and_then(|engine| engine.experts) {
            values.extend([
                ("expert_hits_total", "Experts found in their cache", experts.hits),
                ("expert_misses_total", "Experts that were not", experts.misses),
                ("expert_fetches_total", "Experts fetched to the GPU", experts.fetches),
                ("expert_cpu_total", "Experts that the CPU computed beside the GPU", experts.cpu_experts),
            ]);
        }
        for (name, help, value) in values {
            describe(page, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            writeln!(page, "dwell_{name} {value}")?;
        }
        describe(page, "requests_total", "counter", "Requests that have ended")?;
        for ((route, status), count) in &totals.requests {
            writeln!(page, "dwell_requests_total{{route=\"{route}\",status=\"{status}\"}} {count}")?;
        }
        totals.queued.write(page, "queue_seconds", "A reply's wait for a slot")?;
        totals.first_token.write(page, "first_token_seconds", "From a request's arrival to its first token")?;
        totals.speed.write(page, "decode_tokens_per_second", "A reply's speed after its first token")
    }
}

impl Histogram {
    pub(crate) fn add(&mut self, value: f64) {
        for (bound, count) in &mut self.buckets {
            *count += u64::from(value <= *bound);
        }
        self.sum += value;
        self.count += 1;
    }

    fn write(&self, page: &mut String, name: &str, help: &str) -> fmt::Result {
        describe(page, name, "histogram", help)?;
        for (bound, count) in &self.buckets {
            writeln!(page, "dwell_{name}_bucket{{le=\"{bound}\"}} {count}")?;
        }
        let Self { sum, count, .. } = self;
        writeln!(page, "dwell_{name}_bucket{{le=\"+Inf\"}} {count}\ndwell_{name}_sum {sum}\ndwell_{name}_count {count}")
    }
}

fn describe(page: &mut String, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(page, "# HELP dwell_{name} {help}.\n# TYPE dwell_{name} {kind}")
}
