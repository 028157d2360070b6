//! What a step costs.

use std::fmt::{self, Display, Formatter};

use crate::{Circuit, Format, MemoryPlan, Op, Stage};

/// The stages, the arena and the bytes that a token reads. It displays as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Each stage, in order.
    pub stages: Vec<StageCost>,
    /// The most stages that any layer has.
    pub stages_per_layer: usize,
    /// The rows in a step that the arena was planned for.
    pub rows: usize,
    /// The size of that arena.
    pub arena_bytes: usize,
    /// The size of all weights.
    pub weight_bytes: u64,
    /// The bytes of weights that decoding one token reads.
    pub bytes_per_token: u64,
    /// The bytes of keys and values that each position of the context adds to that.
    pub state_bytes_per_position: u64,
    /// The bytes that windowed and recurrent layers keep for a sequence, whatever its length.
    pub state_bytes_per_sequence: u64,
}

/// One line of a [`Report`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StageCost {
    /// The stage's label.
    pub label: String,
    /// The ops fused into it.
    pub ops: Vec<&'static str>,
    /// The formats of its matrices.
    pub formats: Vec<Format>,
    /// The bytes of weights that it reads for one token.
    pub bytes_per_token: u64,
}

impl Report {
    /// Sums up steps of `rows` rows. `formats` has the format of each of the circuit's weights.
    ///
    /// # Panics
    /// If there are fewer formats than weights.
    pub fn new(circuit: &Circuit, stages: &[Stage], formats: &[Format], rows: usize) -> Self {
        let bytes = |index: usize, rows: usize| {
            let blocks = circuit.weights[index].columns.div_ceil(formats[index].block_len());
            (rows as u64).saturating_mul((formats[index].header_bytes() + blocks * formats[index].block_bytes()) as u64)
        };
        let cost = |stage: &Stage| {
            let (mut ops, mut used, mut read) = (Vec::new(), Vec::new(), Vec::new());
            for node in stage.nodes.iter().map(|&node| circuit.node(node)) {
                ops.push(node.op.name());
                for index in node.op.weights() {
                    let weight = circuit.weight(index);
                    let rows = match node.op {
                        Op::Embed(_) | Op::AddEmbedding(..) => 1,
                        Op::Ngrams(ngrams) => circuit.ngram_hashes[ngrams.hash].sizes.len(),
                        Op::ExpertMatMul(_) => weight.rows * circuit.width(node.inputs[1]),
                        Op::HeadMatMul(_) => circuit.width(node.outputs[0]),
                        Op::ExpertBias(_) => circuit.width(node.inputs[1]),
                        Op::MatMul(_) | Op::RmsNorm(_) | Op::Bias(_) | Op::Gain(_) | Op::Route { .. } => weight.rows,
                        Op::Rope(_) | Op::Attention(_) | Op::AttentionPool(_) | Op::Index(_) => weight.rows,
                        Op::Convolve(_) | Op::Compress(_) | Op::Delta(_) | Op::LayerNorm(_) => weight.rows,
                        // These have no weights.
                        Op::Add | Op::Mul | Op::Scale(_) | Op::Activate(_) | Op::Swiglu(_) | Op::WeightedSum => 0,
                        Op::Concat | Op::Slice { .. } | Op::Repeat { .. } | Op::Fold { .. } | Op::Select => 0,
                        Op::Mix { .. } | Op::Sinkhorn { .. } | Op::BidirectionalAttention { .. } | Op::MeanPool => 0,
                        Op::L2Clip { .. } | Op::LogScale { .. } | Op::StoreHidden(_) | Op::LoadHidden(..) => 0,
                    };
                    if !read.contains(&(index, rows)) {
                        read.push((index, rows));
                    }
                    if !weight.is_vector && !used.contains(&formats[index.0]) {
                        used.push(formats[index.0]);
                    }
                }
            }
            let bytes_per_token = total(read.iter().map(|&(index, rows)| bytes(index.0, rows)));
            StageCost { label: stage.label.clone(), ops, formats: used, bytes_per_token }
        };
        let costs: Vec<_> = stages.iter().map(cost).collect();
        let layers: Vec<_> = stages.iter().filter_map(|stage| circuit.node(*stage.nodes.last()?).layer).collect();
        let sizes = circuit
            .weights
            .iter()
            .enumerate()
            .map(|(index, weight)| bytes(index, weight.rows * weight.experts.unwrap_or(1)));
        Self {
            stages_per_layer: layers.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(0),
            rows,
            arena_bytes: MemoryPlan::new(circuit, stages, rows).size(),
            weight_bytes: total(sizes),
            bytes_per_token: total(costs.iter().map(|cost| cost.bytes_per_token)),
            state_bytes_per_position: total(circuit.states.iter().map(|state| state.bytes_per_position())),
            state_bytes_per_sequence: total(circuit.states.iter().map(|state| state.bytes_per_sequence())),
            stages: costs,
        }
    }
}

fn total(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let width = self.stages.iter().map(|stage| stage.label.len()).max().unwrap_or(0).min(64);
        writeln!(f, "{:width$}  {:>10}  {:10}  ops", "stage", "per token", "weights")?;
        for stage in &self.stages {
            let formats = stage.formats.iter().map(Format::to_string).collect::<Vec<_>>().join("+");
            writeln!(
                f,
                "{:width$}  {:>10}  {formats:10}  {}",
                stage.label,
                size(stage.bytes_per_token),
                stage.ops.join(" ")
            )?;
        }
        writeln!(f, "\nstages: {}, at most {} a layer", self.stages.len(), self.stages_per_layer)?;
        let rows = if self.rows == 1 { "row" } else { "rows" };
        writeln!(f, "arena: {} for steps of {} {rows}", size(self.arena_bytes as u64), self.rows)?;
        writeln!(f, "weights: {}", size(self.weight_bytes))?;
        if self.state_bytes_per_sequence > 0 {
            writeln!(f, "windowed and recurrent state: {} for each sequence", size(self.state_bytes_per_sequence))?;
        }
        writeln!(
            f,
            "bytes read per token: {} of weights, and {} of KV cache for each position",
            size(self.bytes_per_token),
            size(self.state_bytes_per_position)
        )
    }
}

fn size(bytes: u64) -> String {
    match bytes as f64 {
        large @ 1e9.. => format!("{:.3} GB", large / 1e9),
        large @ 1e6.. => format!("{:.2} MB", large / 1e6),
        large @ 1e3.. => format!("{:.1} kB", large / 1e3),
        _ => format!("{bytes} B"),
    }
}
