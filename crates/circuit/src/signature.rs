//! What a circuit takes and gives.

use crate::{Circuit, Lookup, ModelBuffer, Op};

/// The rows that a circuit can take, and what it gives for each that a step wants results for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    /// What it gives.
    pub output: ModelBuffer,
    /// The numbers in that.
    pub width: usize,
    /// The positions that it has embeddings for. Without a table of them, there is no limit.
    pub positions: usize,
    /// The types that a token may have.
    pub token_types: usize,
    /// Whether a row's result depends on later rows, so that a step must hold each of its sequences whole.
    pub is_bidirectional: bool,
}

impl Signature {
    /// Whether it can write a text, one token after another.
    pub fn decodes(self) -> bool {
        self.output == ModelBuffer::Logits && !self.is_bidirectional
    }
}

impl Circuit {
    /// What it takes and gives.
    #[doc(hidden)]
    pub fn signature(&self) -> Signature {
        let (output, width) = match self.edges.iter().find_map(|edge| Some((edge.binds?, edge.dim_value as usize))) {
            Some((ModelBuffer::Logits, _)) | None => (ModelBuffer::Logits, self.vocabulary()),
            Some(other) => other,
        };
        let (mut positions, mut token_types, mut is_bidirectional) = (usize::MAX, Vec::new(), false);
        for node in &self.nodes {
            match node.op {
                Op::AddEmbedding(table, Lookup::Position { first }) => {
                    positions = positions.min(self.weight(table).rows - first);
                }
                Op::AddEmbedding(table, Lookup::TokenType) => token_types.push(self.weight(table).rows),
                Op::BidirectionalAttention { .. } | Op::MeanPool => is_bidirectional = true,
                _ => {}
            }
        }
        Signature {
            output,
            width,
            positions,
            token_types: token_types.into_iter().min().unwrap_or(1),
            is_bidirectional,
        }
    }
}
