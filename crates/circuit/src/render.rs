//! A circuit as text and as a Graphviz graph.

use std::fmt::{self, Display, Formatter};

use crate::{Activation, Circuit, EdgeIdx, Lookup, Node, Op, Pairing, Stage, Swiglu};

/// The dims, then one line a node, much as an architecture's file has them.
impl Display for Circuit {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {} nodes, {} edges, {} weights",
            self.architecture,
            self.nodes.len(),
            self.edges.len(),
            self.weights.len()
        )?;
        let dims: Vec<_> = self.dims.iter().map(|(name, value)| format!("{name}={value}")).collect();
        writeln!(f, "{}\n", dims.join(" "))?;
        let written = |node: &Node| {
            let edges = node.outputs.iter().map(|&edge| format!("{}{}", self.edge(edge).id, self.shape(edge)));
            edges.collect::<Vec<_>>().join(", ")
        };
        let width = self.nodes.iter().filter(|node| node.outputs.len() == 1).map(|node| written(node).len()).max();
        let mut layer = None;
        for node in &self.nodes {
            if std::mem::replace(&mut layer, node.layer) != node.layer {
                writeln!(f)?;
            }
            let inputs = node.inputs.iter().map(|&edge| self.edge(edge).id.clone());
            let arguments = inputs.chain(self.constants(node.op)).collect::<Vec<_>>().join(", ");
            let note = if node.outputs.iter().any(|&edge| self.edge(edge).is_output) { "  # output" } else { "" };
            writeln!(f, "{:1$} = {2}({arguments}){note}", written(node), width.unwrap_or(0), node.op.name())?;
        }
        Ok(())
    }
}

impl Circuit {
    /// The graph in Graphviz's DOT language, with a box round each of `stages`. A node that several stages redo is
    /// drawn in the first.
    pub fn to_dot(&self, stages: &[Stage]) -> String {
        Dot { circuit: self, stages }.to_string()
    }

    fn shape(&self, edge: EdgeIdx) -> String {
        format!("[{}, {}]", self.edge(edge).rows, self.edge(edge).dim_value)
    }

    /// An op's arguments that are not edges.
    fn constants(&self, op: Op) -> Vec<String> {
        let weights = op.weights().into_iter().map(|weight| self.weight(weight).id.clone());
        let others = match op {
            Op::RmsNorm(norm) | Op::LayerNorm(norm) => vec![format!("{:e}", norm.epsilon)],
            Op::Rope(rope) => vec![if rope.pairing == Pairing::Adjacent { "adjacent" } else { "halves" }.into()],
            Op::Attention(attention) => vec![attention.scale.to_string()],
            Op::BidirectionalAttention { head_dim, scale } => vec![head_dim.to_string(), scale.to_string()],
            Op::AddEmbedding(_, Lookup::Position { first }) => vec![first.to_string()],
            Op::Scale(number) | Op::Activate(Activation::SoftCap(number)) => vec![number.to_string()],
            Op::Swiglu(Swiglu::Clamped { alpha: a, limit: b, .. } | Swiglu::Capped { gate: a, up: b })
            | Op::LogScale { floor: a, alpha: b } => vec![a.to_string(), b.to_string()],
            Op::L2Clip { run, limit } => vec![run.to_string(), limit.to_string()],
            Op::Route { top_k, normalize, .. } => vec![top_k.to_string(), normalize.to_string()],
            Op::Index(indexer) => vec![indexer.group.to_string(), indexer.top.to_string()],
            Op::Compress(compressor) => vec![compressor.spans.to_string()],
            Op::Mix { run } => vec![run.to_string()],
            Op::Sinkhorn { size, iterations, epsilon } => vec![format!("{size}, {iterations}, {epsilon:e}")],
            Op::LoadHidden(_, back) => vec![back.to_string()],
            Op::Convolve(convolution) => vec![convolution.dilation.to_string()],
            Op::Slice { run, first, len } => [run, first, len].map(|size| size.to_string()).into(),
            Op::Repeat { run, times } | Op::Fold { run, times } => vec![run.to_string(), times.to_string()],
            Op::Embed(_)
            | Op::AddEmbedding(_, Lookup::TokenType)
            | Op::Ngrams(_)
            | Op::MatMul(_)
            | Op::HeadMatMul(_)
            | Op::Delta(_)
            | Op::StoreHidden(_)
            | Op::Concat
            | Op::Add
            | Op::Mul
            | Op::Bias(_)
            | Op::Gain(_)
            | Op::AttentionPool(_)
            | Op::Activate(_) => Vec::new(),
            Op::ExpertMatMul(_) | Op::ExpertBias(_) | Op::WeightedSum | Op::Select | Op::MeanPool => Vec::new(),
        };
        weights.chain(others).collect()
    }
}

struct Dot<'a> {
    circuit: &'a Circuit,
    stages: &'a [Stage],
}

impl Display for Dot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let circuit = self.circuit;
        writeln!(f, "digraph {:?} {{\n  node [shape=box, style=rounded];", circuit.architecture)?;
        for (index, node) in circuit.nodes.iter().enumerate() {
            let label = format!("{}\n{}", node.op.name(), circuit.constants(node.op).join(", "));
            writeln!(f, "  n{index} [label={:?}];", label.trim_end())?;
        }
        let mut drawn = vec![false; circuit.nodes.len()];
        for (index, stage) in self.stages.iter().enumerate() {
            write!(f, "  subgraph cluster_{index} {{ label={:?};", stage.label)?;
            for node in stage.nodes.iter().filter(|node| !std::mem::replace(&mut drawn[node.0], true)) {
                write!(f, " n{};", node.0)?;
            }
            writeln!(f, " }}")?;
        }
        for (index, edge) in circuit.edges.iter().enumerate() {
            let Some(producer) = edge.producer else { continue };
            let label = format!("{} {}", edge.id, circuit.shape(EdgeIdx(index)));
            for consumer in &edge.consumers {
                writeln!(f, "  n{} -> n{} [label={label:?}];", producer.0, consumer.0)?;
            }
            if edge.is_output {
                writeln!(f, "  out{index} [label={label:?}, shape=plain];\n  n{} -> out{index};", producer.0)?;
            }
        }
        writeln!(f, "}}")
    }
}
