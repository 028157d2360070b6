//! Turns the executor's work into launches.

use std::ops::Range;

use dwell_circuit::WeightIdx;
use dwell_kernels::cuda::sample::{self, SampleArgs};
use dwell_kernels::cuda::strips::{self, FetchArgs, RepackArgs};
use dwell_kernels::gpu::Address;
use dwell_runtime::Device;

use super::launch::Launch;
use super::lowering::Context;
use super::offload_pass::{self, OffloadedLayer};
use super::ops;
use crate::Result;
use crate::gpu::backend::{Bindings, Work};
use crate::gpu::class::StepClass;
use crate::gpu::sampling::GpuSampler;

pub(super) fn lower(context: Context<'_>, work: Work<'_>, device: &Device) -> Result<Vec<Launch>> {
    Ok(vec![match work {
        Work::Stages { stages: range, class } => return stages(context, range, class),
        Work::Commit(class) => return ops::commit(context, class),
        Work::FetchStep { source, class } => {
            let words = class.descriptor_bytes() / 4;
            let args = FetchArgs { source, destination: context.bindings.base, words: words as u64 };
            Launch::new("step", strips::fetch_step(words), &args)
        }
        Work::Sample { sampler, next_step } => sample(context, sampler, device, None, next_step)?,
        Work::Repack { source, weight, matrices, rows } => repack(context.bindings, source, weight, matrices, rows),
        Work::Prefetch { layer, manifest } => OffloadedLayer::new(context, layer).prefetch(manifest),
        Work::MapExperts { layer } => OffloadedLayer::new(context, layer).map(),
        Work::CacheExperts { layer } => OffloadedLayer::new(context, layer).cache(),
        Work::WriteBack { layer, manifest, terms } => OffloadedLayer::new(context, layer).write_back(manifest, terms),
    }])
}

pub(super) fn stages(context: Context<'_>, stages: Range<usize>, class: StepClass) -> Result<Vec<Launch>> {
    offload_pass::add_requests(context, ops::lower(context, stages, class)?, class)
}

/// The tokens go to `choices`, or else to where the sampler reads them.
pub(super) fn sample(
    context: Context<'_>,
    sampler: &GpuSampler,
    device: &Device,
    choices: Option<Address>,
    next_step: Address,
) -> Result<Launch> {
    let (Bindings { layout, base, .. }, class) = (context.bindings, sampler.class);
    let (scratch, extras) = (sampler.scratch.device_address(device)?, sampler.exchange.device_address(device)?);
    let args = SampleArgs {
        step: base,
        logits: base + layout.logits as u64,
        requests: base + class.requests_offset() as u64,
        extras,
        scratch,
        counters: scratch + (class.outputs * sample::scratch_bytes(sampler.vocabulary)) as u64,
        choices: choices.unwrap_or(extras + sampler.tokens_offset() as u64),
        next_step,
    };
    Ok(Launch::new("sample", sample::sample(sampler.vocabulary, class.outputs == 1, context.target), &args))
}

fn repack(
    bindings: Bindings<'_>,
    source: Address,
    weight: WeightIdx,
    matrices: Range<usize>,
    rows: Range<usize>,
) -> Launch {
    let (place, weight) = (bindings.layout.weight(weight), bindings.program.weight(weight));
    let earlier = matrices.start * place.matrix_bytes + strips::matrix_bytes(weight.format, rows.start, weight.columns);
    let args = RepackArgs {
        source,
        destination: bindings.base + (place.data + earlier) as u64,
        rows: rows.len() as i32,
        columns: weight.columns as i32,
        row_bytes: weight.row_bytes() as u64,
    };
    let grid = strips::repack_grid(matrices.len(), rows.len(), weight.columns);
    Launch::new("repack", (strips::repack(weight.format), grid), &args)
}
