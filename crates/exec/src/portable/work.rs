//! Turns the executor's work into launches.

use dwell_circuit::WeightIdx;
use dwell_kernels::gpu::{Address, GEMV_ROWS};
use dwell_kernels::portable::Span;
use dwell_runtime::{Buffer, Device};

use super::lowering::{Context, Launch, Lowering};
use super::ops;
use crate::Result;
use crate::gpu::backend::{Bindings, Work};
use crate::gpu::class::StepClass;

/// Stands for any memory outside the layout, in launches that are not run.
pub(super) const ELSEWHERE: Address = 1 << 60;

/// `rest` gives a buffer from an address on.
pub(super) fn lower(
    context: Context<'_>,
    work: Work<'_>,
    device: &Device,
    rest: impl Fn(Address) -> Span,
) -> Result<Vec<Launch>> {
    let for_experts = |lower: &dyn Fn(&mut Lowering<'_>) -> Result<()>| {
        let mut to = Lowering::new(context, StepClass::DECODE, "experts");
        lower(&mut to).map(|()| to.launches)
    };
    match work {
        Work::Stages { stages, class } => ops::lower(context, stages, class),
        Work::Commit(class) => ops::commit(context, class),
        Work::Sample { sampler, next_step } => {
            let whole = |buffer: &Buffer| buffer.device_address(device).map(&rest);
            ops::sample(context, sampler.class, [whole(&sampler.scratch)?, whole(&sampler.exchange)?], next_step)
        }
        Work::Repack { source, weight, matrices, rows } => repack(context, source, weight, [matrices, rows]),
        Work::FetchStep { .. } => unreachable!("it is a copy"),
        Work::Prefetch { layer, manifest } => for_experts(&|to| to.fetch_experts(layer, rest(manifest))),
        Work::MapExperts { layer } => for_experts(&|to| to.map_experts(layer)),
        Work::CacheExperts { layer } => for_experts(&|to| to.cache_experts(layer)),
        Work::WriteBack { .. } => unreachable!("experts that need staging are not written back"),
    }
}

fn repack(
    context: Context<'_>,
    source: Address,
    weight: WeightIdx,
    [matrices, rows]: [std::ops::Range<usize>; 2],
) -> Result<Vec<Launch>> {
    let mut to = Lowering::new(context, StepClass::DECODE, "repack");
    let mut kernel = to.kernel();
    to.matrices(weight)?.repack(&mut kernel, source, matrices, rows);
    to.launch(None, kernel)?;
    Ok(to.launches)
}

/// Launches that have every kernel and every binding that the program can need, and its largest grids.
pub(super) fn every_launch(context: Context<'_>) -> Result<Vec<Launch>> {
    let Bindings { program, capacity, layout, .. } = context.bindings;
    let (largest, mut all) = (StepClass::largest(capacity), Vec::new());
    for class in StepClass::all(capacity).filter(|class| class.rows <= GEMV_ROWS || class.rows == largest.rows) {
        if class.rows == 1 || class.has_runs {
            all.extend(ops::lower(context, class.stages(program), class)?);
        }
    }
    let elsewhere = Span { address: ELSEWHERE, bytes: 4 };
    all.extend(ops::sample(context, StepClass::DECODE, [elsewhere; 2], ELSEWHERE)?);
    let mut to = Lowering::new(context, StepClass::DECODE, "experts");
    for layer in 0..context.bindings.offload.map_or(0, |plan| plan.layers.len()) {
        to.fetch_experts(layer, elsewhere).and(to.map_experts(layer)).and(to.cache_experts(layer))?;
    }
    all.extend(to.launches);
    for weight in (0..program.weights.len()).map(WeightIdx) {
        if layout.weight(weight).is_here && !program.circuit.weight(weight).is_vector {
            all.extend(repack(context, ELSEWHERE, weight, [0..1, 0..1])?);
        }
    }
    Ok(all)
}
