//! Embedding and reranking. A request is a [`Job`] of [`Input`]s, and the [`Packer`] fills each step with those.

mod input;
mod job;
mod packer;

use std::task::{Context, Poll, Waker};

pub use self::input::{Input, Limit};
pub use self::job::EncodeOptions;
pub(crate) use self::job::Job;
pub(crate) use self::packer::Packer;
use crate::{Engine, Part, Result};

impl Engine {
    /// An embedding of each text, pooled and normalised as the model's files say. A text that is too long is an error.
    pub fn embed(&mut self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let limit = Limit::Refuse(self.context());
        let inputs = texts.iter().map(|text| self.model.embedding_input(text.as_ref(), limit));
        self.encode(inputs.collect::<Result<_>>()?, &EncodeOptions::default())
    }

    /// Each document's relevance to the query, in the documents' order. A higher score is better.
    pub fn rerank(&mut self, query: &str, documents: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        let limit = Limit::Refuse(self.context());
        let inputs = documents.iter().map(|document| self.model.rerank_input(query, document.as_ref(), limit));
        Ok(self.encode(inputs.collect::<Result<_>>()?, &EncodeOptions::default())?.concat())
    }

    /// As [`embed`](Self::embed) or [`rerank`](Self::rerank), with options. A score is a vector of one number.
    pub fn encode(&mut self, inputs: Vec<Input>, options: &EncodeOptions) -> Result<Vec<Vec<f32>>> {
        let (job, mut reply) = Job::new(&self.model, self.context(), inputs, options)?;
        self.packer.enqueue(job);
        let mut outputs = Vec::new();
        loop {
            match reply.poll_part(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(None) => return Ok(outputs),
                Poll::Ready(Some(part)) => match part? {
                    Part::Embedding(vector) => outputs.push(vector),
                    Part::Score(score) => outputs.push(vec![score]),
                    _ => {}
                },
                Poll::Pending => {
                    // An error comes through the reply.
                    let _ = self.encode_step();
                    self.flush();
                }
            }
        }
    }

    /// An error means that the device failed, and every job with it.
    pub(crate) fn encode_step(&mut self) -> Result<()> {
        let rows = self.packer.step(&mut self.runner, &mut self.feeder)?;
        self.scheduler.count_prefill(rows);
        Ok(())
    }
}
