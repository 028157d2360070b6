//! The launches of each kind of stage.
//!
//! Up to [`GEMV_ROWS`](dwell_kernels::gpu::GEMV_ROWS) rows, most stages are one kernel. Beyond that a product stage is
//! GEMMs, with small kernels before and after.

mod attention;
mod convolution;
mod delta;
mod embedding;
mod encoder;
mod experts;
mod hidden;
mod indexer;
mod matmul;
mod rowwise;

use std::ops::Range;

use dwell_circuit::internal::StageKind;

use super::launch::Launch;
use super::lowering::{Context, CudaOp, Lowering, Scratch};
use crate::gpu::class::StepClass;
use crate::{Capacity, Program, Result, StepKind};

fn op(kind: &StageKind) -> &dyn CudaOp {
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
    let (mut to, program) = (Lowering::new(context, class), context.bindings.program);
    let all = &program.stages[..program.stages_of(class.kind, true).end];
    for index in stages {
        let (first, stage) = (to.launches.len(), &all[index]);
        (to.label, to.later) = (&stage.label, &all[index + 1..]);
        // A router leaves its input to the experts. Any other stage may have the region for itself. A prelude's edge
        // may take the place of the one that was prepared, and would then be mistaken for it.
        let is_new = |edge| stage.prelude.as_ref().is_some_and(|prelude| prelude.outputs.contains(edge));
        to.prepared =
            to.prepared.take().filter(|_| matches!(&stage.kind, StageKind::Gate(gate) if !is_new(&gate.input.edge)));
        stage.prelude.iter().try_for_each(|prelude| to.rowwise(Some("rowwise"), prelude))?;
        op(&stage.kind).lower(&mut to)?;
        to.launches[first..].iter_mut().for_each(|launch| launch.stage = index);
    }
    Ok(to.launches)
}

/// What the commit of a step of `class` launches.
pub(super) fn commit(context: Context<'_>, class: StepClass) -> Result<Vec<Launch>> {
    let (mut to, program) = (Lowering::new(context, class), context.bindings.program);
    for stage in program.stages[class.stages(program)].iter().filter(|_| class.kind == StepKind::Tentative) {
        to.label = &stage.label;
        match &stage.kind {
            StageKind::DeltaNet(net) => to.commit_delta(net)?,
            // Their states are indexed by position, and have room for the rows that are dropped.
            StageKind::Attend(_) | StageKind::Index(_) | StageKind::Rowwise(_) | StageKind::Hidden(_) => {}
            // These keep nothing on the GPU.
            StageKind::Embed(_) | StageKind::Ngrams(_) | StageKind::Bidirectional(_) | StageKind::Pool(_) => {}
            StageKind::Project(_) | StageKind::Gate(_) | StageKind::Combine(_) => {}
        }
    }
    to.launches.iter_mut().skip(1).for_each(|launch| launch.waits = false);
    Ok(to.launches)
}
