//! What a tentative step logs for its commit.
//!
//! A stage with a recurrent state then works on a copy of it, and its inputs are logged. The commit puts back those of
//! the rows that are kept, and runs the stage again, on the state itself.

use std::sync::Arc;

use dwell_circuit::Stage;
use dwell_circuit::internal::State;
use dwell_runtime::Device;

use super::command::{Body, TaskContext, body};
use super::memory::Memory;
use super::table::Table;
use crate::{INVARIANT_ROWS, Result};

/// Each edge that one stage reads, and its rows of the last tentative step.
pub(super) struct Log(Vec<[Table<u32>; 2]>);

impl Log {
    /// None for a stage whose states are indexed by position, and so need no commit, or for a drafter's.
    pub(super) fn of(stage: &Stage, memory: &Memory, device: &Device) -> Result<Option<Arc<Self>>> {
        let mut states = stage.states().into_iter().map(|state| memory.program.circuit.states()[state.0]);
        let needs_commit = |state| match state {
            State::Recurrent { .. } => true,
            State::Full { .. } | State::Windowed { .. } | State::Groups { .. } | State::Hidden { .. } => false,
        };
        if memory.program.circuit.is_drafting(stage.nodes[0]) || !states.any(needs_commit) {
            return Ok(None);
        }
        let edges = stage.reads().into_iter().map(|edge| {
            let edge = memory.edge(edge)?;
            Ok([Table::allocate(device, INVARIANT_ROWS, edge.width())?, edge])
        });
        Ok(Some(Arc::new(Self(edges.collect::<Result<_>>()?))))
    }

    /// The command that comes before the stage in a step.
    pub(super) fn writer(self: &Arc<Self>) -> Body {
        body(self, |Self(edges), TaskContext { step, tasks, .. }| {
            for row in tasks.of(if step.is_tentative { step.rows.len() } else { 0 }).map(|task| task.index) {
                for [log, edge] in edges {
                    // SAFETY: an earlier stage wrote the edge, and the row is this task's.
                    unsafe { log.part_mut(row, 0..log.width()).copy_from_slice(edge.rows(row..row + 1)) };
                }
            }
        })
    }

    /// The command that comes before it in a commit.
    pub(super) fn reader(self: &Arc<Self>) -> Body {
        body(self, |Self(edges), TaskContext { step, tasks, .. }| {
            for (row, logged) in tasks.of(step.logged.len()).map(|task| (task.index, step.logged[task.index])) {
                for [log, edge] in edges {
                    // SAFETY: no command of a commit writes the log, and the row is this task's.
                    unsafe { edge.part_mut(row, 0..edge.width()).copy_from_slice(log.rows(logged..logged + 1)) };
                }
            }
        })
    }
}
