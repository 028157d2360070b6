//! The bytes that a step must read.

use dwell_circuit::Stage;
use dwell_circuit::internal::{Attend, Gate, StageKind, State};

use crate::Model;
use crate::runner::StepSize;

/// A stage's cost in memory traffic, if each weight and each cached position is read once in a step.
pub(crate) struct Traffic {
    one_token: f64,
    /// For each state: the bytes of a position, and the most positions of a sequence that it reads.
    cached: Vec<(f64, usize)>,
    /// The recurrent state that it reads for each sequence.
    per_sequence: f64,
    /// For each routed matrix: the bytes of all its experts, and the share of them that one token uses.
    routed: Vec<(f64, f64)>,
    /// Whether only a step with outputs runs the stage.
    selected: bool,
}

impl Traffic {
    /// For each of a model's stages.
    pub(crate) fn of(model: &Model) -> Vec<Self> {
        let program = model.unconverted_program();
        let routed = |weight, top_k: usize| {
            let experts = &program.weight(weight).matrices;
            (experts.iter().map(|matrix| matrix.len() as f64).sum(), top_k as f64 / experts.len() as f64)
        };
        let cached = |stage: &Stage, state: State| match (state, &stage.kind) {
            // A key and a value, in halves.
            (State::Windowed { kv_heads, head_dim, value_dim, window }, _) => {
                ((kv_heads * (head_dim + value_dim) * 2) as f64, window)
            }
            (_, StageKind::Attend(Attend { sparse: Some(sparse), .. })) => {
                let groups = model.circuit().edge(sparse.groups).dim_value as usize + 1;
                (state.bytes_per_position() as f64, sparse.group * groups)
            }
            _ => (state.bytes_per_position() as f64, usize::MAX),
        };
        let stages = model.stages().iter().zip(model.costs(1).stages);
        let states =
            |stage: &Stage| Vec::from_iter(stage.states().iter().map(|state| model.circuit().states()[state.0]));
        let traffic = stages.map(|(stage, cost)| (stage, cost, states(stage))).map(|(stage, cost, states)| Self {
            one_token: cost.bytes_per_token as f64,
            cached: states.iter().map(|&state| cached(stage, state)).collect(),
            per_sequence: states
                .iter()
                .filter(|state| state.heads().is_none())
                .map(|state| state.bytes_per_sequence() as f64)
                .sum(),
            routed: match &stage.kind {
                StageKind::Gate(gate @ Gate { route: Some(route), .. }) => {
                    gate.weights().map(|weight| routed(weight, route.top_k)).collect()
                }
                StageKind::Combine(combine) => vec![routed(combine.weight, combine.top_k)],
                _ => Vec::new(),
            },
            selected: stage.writes().into_iter().any(|edge| model.circuit().is_selected(edge)),
        });
        traffic.collect()
    }

    /// The bytes of a step, if tokens choose their experts at random. None if the step skips the stage.
    pub(crate) fn bytes(&self, step: StepSize) -> Option<f64> {
        let more_experts = |&(bytes, share): &(f64, f64)| bytes * (1.0 - (1.0 - share).powf(step.rows as f64) - share);
        let weights = self.one_token + self.routed.iter().map(more_experts).sum::<f64>();
        // Each row after a sequence's first brings one more position into reach.
        let in_reach = |&(per_position, reach): &(f64, usize)| {
            let most = reach.saturating_sub(1).saturating_mul(step.sequences).saturating_add(step.rows);
            per_position * step.positions.min(most) as f64
        };
        let states = self.cached.iter().map(in_reach).sum::<f64>() + self.per_sequence * step.sequences as f64;
        (step.has_outputs || !self.selected).then_some(weights + states)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_rows_read_more_experts_but_never_more_than_all() {
        let traffic = Traffic {
            one_token: 100.0 + 200.0,
            cached: vec![(1.0, usize::MAX)],
            per_sequence: 0.0,
            routed: vec![(800.0, 0.25)],
            selected: false,
        };
        let bytes =
            |rows, positions| traffic.bytes(StepSize { rows, has_outputs: false, sequences: 1, positions }).unwrap();
        assert_eq!(bytes(1, 10), 100.0 + 200.0 + 10.0);
        assert_eq!(bytes(2, 2), 100.0 + 350.0 + 2.0);
        assert_eq!(bytes(1000, 1000), 100.0 + 800.0 + 1000.0);
    }

    #[test]
    fn a_window_and_a_recurrent_state_cost_the_same_at_any_depth() {
        let traffic = Traffic {
            one_token: 0.0,
            cached: vec![(1.0, 128)],
            per_sequence: 5.0,
            routed: Vec::new(),
            selected: false,
        };
        let bytes =
            |positions| traffic.bytes(StepSize { rows: 2, has_outputs: true, sequences: 2, positions }).unwrap();
        assert_eq!([20, 1000, 100_000].map(bytes), [20.0 + 10.0, 256.0 + 10.0, 256.0 + 10.0]);
    }
}
