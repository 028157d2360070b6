//! The commands of each kind of stage.

mod attention;
mod bidirectional;
mod compress;
mod convolution;
mod delta;
mod embedding;
mod experts;
mod gather;
mod hidden;
mod indexer;
mod matmul;
mod ngrams;
mod pool;
mod rowwise;

use dwell_circuit::Stage;
use dwell_circuit::internal::StageKind;

pub(super) use self::experts::{add_share, join};
use super::command::{Commands, CpuOp};
use super::descriptor::Descriptor;
use super::memory::Memory;
use super::scratch::ScratchSizes;
use crate::{Capacity, Program, Result};

fn op(kind: &StageKind) -> &dyn CpuOp {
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
pub(super) fn scratch(program: &Program, capacity: Capacity) -> ScratchSizes {
    let preludes = program.stages.iter().filter_map(|stage| Some(stage.prelude.as_ref()? as &dyn CpuOp));
    let ops = program.stages.iter().map(|stage| op(&stage.kind)).chain(preludes);
    ops.map(|op| op.scratch(program, capacity)).fold(ScratchSizes::default(), ScratchSizes::max)
}

pub(super) fn commands(memory: &Memory, descriptor: &mut Descriptor, stage: &Stage) -> Result<Commands> {
    let main = op(&stage.kind).commands(memory, descriptor)?;
    Ok(match &stage.prelude {
        Some(prelude) => prelude.commands(memory, descriptor)?.named(".prelude").then(main),
        None => main,
    })
}
