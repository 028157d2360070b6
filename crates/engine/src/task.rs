//! What a model is for.

use dwell_circuit::ModelBuffer;

use crate::error::Cause;
use crate::{Model, Result};

/// What a model can be asked for. Each model has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// It writes text.
    Generate,
    /// It turns a text into a vector.
    Embed,
    /// It scores a document's relevance to a query.
    Rerank,
}

impl Task {
    /// `generate`, `embed` or `rerank`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Rerank => "rerank",
        }
    }

    /// Refuses to have a model of this task do another.
    pub fn check(self, wanted: Self) -> Result<()> {
        if self == wanted { Ok(()) } else { Err(Cause::WrongTask { has: self, wanted }.into()) }
    }
}

impl Model {
    /// What it can be asked for.
    pub fn task(&self) -> Task {
        match self.outline().signature().output {
            ModelBuffer::Embeddings => Task::Embed,
            ModelBuffer::Scores => Task::Rerank,
            _ => Task::Generate,
        }
    }

    /// The length of its embeddings, if it makes any.
    pub fn embedding_length(&self) -> Option<usize> {
        (self.task() == Task::Embed).then(|| self.outline().signature().width)
    }
}
