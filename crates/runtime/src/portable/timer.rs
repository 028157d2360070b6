//! The GPU's timestamps around each submission of a profiled batch. Apple's GPUs take them only at a pass's ends.

use std::sync::Arc;
use std::time::Duration;

use super::context::show_to_host;
use super::memory::Part;
use super::{Context, Dispatch};
use crate::{Error, Result};

/// Each step's two timestamps are resolved to a place of their own.
const STRIDE: usize = wgpu::QUERY_RESOLVE_BUFFER_ALIGNMENT as usize;

pub(crate) struct Timer {
    context: Arc<Context>,
    /// How many steps each command has.
    steps: Vec<usize>,
    /// Steps take turns at them, if there are more than one set holds.
    queries: wgpu::QuerySet,
    pairs: usize,
    results: Part,
}

impl Timer {
    pub(super) fn new(context: &Arc<Context>, steps: Vec<usize>) -> Result<Self> {
        if !context.adapter.features.contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Invalid(format!("{} cannot profile: it has no timestamps", context.info().name)));
        }
        let all: usize = steps.iter().sum();
        let pairs = all.clamp(1, wgpu::QUERY_SET_MAX_QUERIES as usize / 2);
        let descriptor =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 * pairs as u32 };
        let queries = context.call("make timestamps", || context.device.create_query_set(&descriptor))?;
        Ok(Self { context: context.clone(), steps, queries, pairs, results: Part::on_host(context, all * STRIDE)? })
    }

    pub(super) fn submit(&self, step: usize, dispatches: &[Arc<Dispatch>]) -> Result<u64> {
        let first = 2 * (step % self.pairs) as u32;
        let writes = wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        };
        self.context.submit(dispatches, Some(writes), |encoder| {
            encoder.resolve_query_set(&self.queries, first..first + 2, &self.results.raw, (step * STRIDE) as u64);
            show_to_host(encoder, [&self.results.raw].into_iter());
        })
    }

    /// Of each command, once the batch has finished. A wait takes no time on the GPU.
    pub(crate) fn durations(&self) -> Vec<Duration> {
        let (period, mut next) = (f64::from(self.context.queue.get_timestamp_period()), 0..);
        let ticks = |step: usize| {
            let address = self.results.mapped_address() + (step * STRIDE) as u64;
            // SAFETY: the memory has a place for each step, and the GPU is done with it.
            let [start, end] = unsafe { (address as *const [u64; 2]).read_unaligned() };
            end.saturating_sub(start) as f64
        };
        let duration =
            |&count| Duration::from_nanos((period * next.by_ref().take(count).map(ticks).sum::<f64>()) as u64);
        self.steps.iter().map(duration).collect()
    }
}
