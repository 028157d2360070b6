//! Device times of the commands in a batch.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::sync::lock;
use crate::{PreparedGpu, Result, cuda, portable};

/// A batch that times each of its commands, from
/// [`Queue::prepare_profiled_batch`](crate::Queue::prepare_profiled_batch).
pub struct ProfiledGpu {
    batch: PreparedGpu,
    labels: Vec<String>,
    /// Locked for a whole run, since every run overwrites the same timestamps.
    timestamps: Mutex<Timestamps>,
}

/// The moments between commands: timestamp `i` precedes command `i`, and the last one ends the batch.
pub(crate) enum Timestamps {
    Cpu(Vec<Arc<Mutex<Instant>>>),
    /// The first commands are probes, which measure the timestamps themselves.
    Cuda(Vec<Arc<cuda::Event>>),
    /// Each command has its own, at its start and at its end.
    Portable(Arc<portable::Timer>),
}

impl Timestamps {
    fn durations(&self) -> Result<Vec<Duration>> {
        match self {
            Self::Cpu(times) => Ok(times.windows(2).map(|pair| *lock(&pair[1]) - *lock(&pair[0])).collect()),
            Self::Cuda(events) => {
                let spans = events.windows(2).map(|pair| pair[1].since(&pair[0])).collect::<Result<Vec<_>>>()?;
                let (probes, commands) = spans.split_at(cuda::PROBES);
                let cost = cuda::timestamp_cost(probes);
                Ok(commands.iter().map(|span| span.saturating_sub(cost)).collect())
            }
            Self::Portable(timer) => Ok(timer.durations()),
        }
    }
}

impl ProfiledGpu {
    pub(crate) fn new(batch: PreparedGpu, labels: &[String], timestamps: Timestamps) -> Self {
        Self { batch, labels: labels.to_vec(), timestamps: Mutex::new(timestamps) }
    }

    /// Runs the batch, waits for it, and gives one span for each command.
    ///
    /// # Safety
    ///
    /// As for [`PreparedGpu::dispatch`].
    pub unsafe fn run(&self) -> Result<Profile> {
        let timestamps = lock(&self.timestamps);
        // SAFETY: the caller's contract is that of `dispatch`.
        unsafe { self.batch.dispatch() }?.wait()?;
        let (mut spans, mut start) = (Vec::with_capacity(self.labels.len()), Duration::ZERO);
        for (label, duration) in self.labels.iter().zip(timestamps.durations()?) {
            spans.push(Span::new(label, start, duration));
            start += duration;
        }
        Ok(Profile { spans })
    }
}

impl fmt::Debug for ProfiledGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProfiledGpu").field("labels", &self.labels).finish_non_exhaustive()
    }
}

/// Labelled device times.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// In the order in which they ran.
    pub spans: Vec<Span>,
}

/// The time that one command took.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// The command's label.
    pub label: String,
    /// When it began, from the start of the profile.
    pub start: Duration,
    /// How long it ran, with the gap that a dependency costs.
    pub duration: Duration,
}

impl Span {
    /// A span that was measured elsewhere.
    pub fn new(label: impl Into<String>, start: Duration, duration: Duration) -> Self {
        Self { label: label.into(), start, duration }
    }
}

impl Profile {
    /// Adds another profile's spans, shifted to begin where the last of these ends.
    pub fn append(&mut self, other: Profile) {
        let end = self.spans.last().map_or(Duration::ZERO, |span| span.start + span.duration);
        self.spans.extend(other.spans.into_iter().map(|span| Span { start: end + span.start, ..span }));
    }

    /// The profile in the Trace Event JSON format, which Perfetto and `chrome://tracing` open.
    pub fn to_chrome_trace(&self) -> String {
        let micros = |time: Duration| format!("{}.{:03}", time.as_micros(), time.as_nanos() % 1000);
        let event = |span: &Span| {
            let (name, start, duration) = (escape(&span.label), micros(span.start), micros(span.duration));
            format!(r#"{{"name":"{name}","ph":"X","pid":1,"tid":1,"ts":{start},"dur":{duration}}}"#)
        };
        let events: Vec<_> = self.spans.iter().map(event).collect();
        format!("{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{}\n]}}\n", events.join(",\n"))
    }
}

fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\\' | '\0'..='\x1f' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}
