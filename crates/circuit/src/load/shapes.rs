//! Checks each edge's declared shape against what its producer makes.

use crate::ops::{self, Shape};
use crate::{Circuit, EdgeIdx, Error, ModelBuffer, Result};

/// Also fills in what files do not declare: each edge's format, and whether it is selected.
pub(super) fn check(circuit: &mut Circuit) -> Result<()> {
    for index in 0..circuit.nodes.len() {
        let node = circuit.nodes[index].clone();
        let made = ops::shapes(circuit, &node)?;
        if made.len() != node.outputs.len() {
            let problem = format!("{} writes {} edges, not {}", node.op.name(), made.len(), node.outputs.len());
            return Err(Error::edge(&circuit.edge(node.outputs[0]).id, problem));
        }
        for (&edge, made) in node.outputs.iter().zip(made) {
            circuit.edges[edge.0].format = made.format;
            circuit.heights[edge.0].selected = made.height.selected;
            let declared = Shape::of(circuit, edge);
            if declared != made {
                let problem = format!("shape mismatch: it is declared {declared}, but {} makes {made}", node.op.name());
                return Err(Error::edge(&circuit.edge(edge).id, problem));
            }
        }
    }
    let signature = circuit.signature();
    for (index, edge) in circuit.edges.iter().enumerate() {
        let shape = Shape::of(circuit, EdgeIdx(index));
        if edge.consumers.is_empty() && !circuit.is_wanted(EdgeIdx(index)) {
            return Err(Error::edge(&edge.id, "nothing reads it, and it is not an output"));
        }
        let (name, width) = match edge.binds {
            None => continue,
            Some(ModelBuffer::Logits) => ("logits", edge.producer.map_or(0, |node| circuit.vocabulary_at(node))),
            Some(ModelBuffer::Embeddings) => ("embeddings", signature.width),
            Some(ModelBuffer::Scores) => ("scores", 1),
        };
        let wanted = Shape::rows(width).selected();
        if shape != wanted {
            return Err(Error::edge(&edge.id, format!("shape mismatch: it is {shape}, but the {name} are {wanted}")));
        }
        if edge.binds != Some(signature.output) {
            return Err(Error::edge(&edge.id, "an earlier output binds another buffer"));
        }
    }
    Ok(())
}
