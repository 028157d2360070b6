//! The launches of each kind of stage. Up to [`GEMV_ROWS`](dwell_kernels::gpu::GEMV_ROWS) rows, every step runs the
//! same kernels, and no row's result depends on another's. Beyond that, products are GEMMs.

mod attention;
mod delta;
mod embedding;
mod encoder;
mod experts;
mod matmul;
mod rowwise;
mod select;

use std::ops::Range;

use dwell_circuit::internal::StageKind;

pub(super) use self::select::{keys_bytes, sample};
use super::lowering::{Context, Launch, Lowering, PortableOp, Scratch};
use crate::gpu::class::StepClass;
use crate::{Capacity, Program, Result, StepKind};

fn op(kind: &StageKind) -> &dyn PortableOp {
    match kind {
        StageKind::Embed(stage) => stage,
        StageKind::Ngrams(stage) => stage,
        StageKind::Project(stage) => stage,
        StageKind::Attend(stage) => stage,
        StageKind::Bidirectional(stage) => stage,
        StageKind::Pool(stage) => stage,
        StageKind::Index(stage) => stage,
        StageKind::DeltaNet(stage) => stage,
        StageKind::Hidden(stage) => stage,
        StageKind::Gate(stage) => stage,
        StageKind::Combine(stage) => stage,
        StageKind::Rowwise(stage) => stage,
    }
}

/// The most that any stage needs.
pub(super) fn scratch(program: &Program, capacity: Capacity) -> Scratch {
    program.stages.iter().map(|stage| op(&stage.kind).scratch(program, capacity)).fold(Scratch::default(), Scratch::max)
}

pub(super) fn lower(context: Context<'_>, stages: Range<usize>, class: StepClass) -> Result<Vec<Launch>> {
    let (mut to, program) = (Lowering::new(context, class, ""), context.bindings.program);
    let all = &program.stages[..program.stages_of(class.kind, true).end];
    for index in stages {
        (to.label, to.later, to.stage) = (&all[index].label, &all[index + 1..], index);
        all[index].prelude.iter().try_for_each(|prelude| to.rowwise(Some("rowwise"), prelude))?;
        op(&all[index].kind).lower(&mut to)?;
    }
    Ok(to.launches)
}

/// What the commit of a step of `class` launches. Every state but a delta net's is indexed by position.
pub(super) fn commit(context: Context<'_>, class: StepClass) -> Result<Vec<Launch>> {
    let (mut to, program) = (Lowering::new(context, class, ""), context.bindings.program);
    for stage in program.stages[class.stages(program)].iter().filter(|_| class.kind == StepKind::Tentative) {
        if let StageKind::DeltaNet(net) = &stage.kind {
            to.label = &stage.label;
            to.scan(net, true)?;
        }
    }
    Ok(to.launches)
}
