//! What drafts beside the model: another model that the user names, or else its own head for multi-token prediction.
//!
//! Either way the drafter's stages follow the model's in one program, and its keys and values share the model's pages.

use std::sync::Arc;

use dwell_circuit::Report;
use dwell_exec::{Outline, Program};
use dwell_text::Tokenizer;

use super::expert_bytes;
use super::placement::GpuInfo;
use crate::model::convert;
use crate::{EngineBuilder, Error, Event, Model, Result, Task};

impl EngineBuilder {
    /// With the drafter that it is to have on this card, or else on the CPU. A head is left out rather than have
    /// experts offloaded, or prefill in smaller steps.
    pub(super) fn with_drafter(
        &self,
        card: Option<&GpuInfo>,
        context: usize,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let with = |outline: Option<Outline>| Self { with_drafter: outline.map(Arc::new), ..self.clone() };
        // Whether experts would be offloaded, and the rows of a step.
        let place = |builder: &Self| match card {
            Some(card) => builder.place_on_gpu(card, context).map(|it| (it.offloading.is_some(), it.capacity.rows)),
            None => Ok((self.host_memory.is_some_and(|bytes| bytes < expert_bytes(&builder.unconverted_program())), 0)),
        };
        match &self.draft_model {
            _ if !self.speculates() => Ok(with(None)),
            Some(draft) => {
                let builder = with(Some(self.with_draft_model(draft)?));
                if !draft.unconverted_program().routed_weights().is_empty() && place(&builder)?.0 {
                    return Err(Error::option(
                        "a draft model with experts cannot be used while experts are offloaded\nhelp: use a dense one",
                    ));
                }
                Ok(builder)
            }
            None => {
                let builder = with(self.model.with_head().unwrap_or_else(|error| {
                    let error = error.to_string();
                    let why = error.lines().next().unwrap_or_default();
                    report(Event::Warning(&format!("the model's MTP head is not used: {why}")));
                    None
                }));
                let is_free =
                    || matches!([&builder, &with(None)].map(place), [Ok((false, rows)), Ok((_, most))] if rows >= most);
                Ok(if builder.with_drafter.is_none() || is_free() { builder } else { with(None) })
            }
        }
    }

    /// The model followed by one that drafts for it, or why that cannot.
    pub(super) fn with_draft_model(&self, draft: &Model) -> Result<Outline> {
        let refuse = |why: String| {
            Error::option(format!(
                "{} cannot be the draft model: {why}\nhelp: use a small model of the same family, or leave out --draft",
                draft.checkpoint().path().display()
            ))
        };
        [&self.model, draft].iter().try_for_each(|model| model.task().check(Task::Generate))?;
        if [&self.model, draft].iter().all(|model| model.check_downloaded().is_ok()) {
            let tokenizers = [self.model.tokenizer()?, draft.tokenizer()?];
            if let Some((token, [ours, theirs])) = first_difference(tokenizers) {
                return Err(refuse(format!("its token {token} is {theirs:?}, and the model's is {ours:?}")));
            }
            let [ours, theirs] = [&self.model, draft].map(Model::vocabulary);
            let is_text = |token| tokenizers.iter().any(|it| !it.is_special(token) && !it.bytes(token).is_empty());
            if (ours.min(theirs) as u32..ours.max(theirs) as u32).any(is_text) {
                return Err(refuse(format!("its vocabulary has {theirs} tokens, and the model's has {ours}")));
            }
        }
        let outline = self.model.outline().with_draft_model(draft.outline(), draft.checkpoint());
        outline.map_err(|error| refuse(error.to_string()))
    }

    /// As [`Model::costs`], with the drafter's memory.
    pub(super) fn costs(&self, rows: usize) -> Report {
        self.with_drafter.as_deref().unwrap_or(self.model.outline()).report(rows)
    }

    /// As [`Model::unconverted_program`], with the drafter.
    pub(super) fn unconverted_program(&self) -> Arc<Program> {
        (self.with_drafter.as_ref())
            .map_or_else(|| self.model.unconverted_program(), |both| Arc::new(both.unconverted()))
    }

    /// As [`Model::program`], with the drafter.
    pub(super) fn program(&self, report: &mut dyn FnMut(Event<'_>)) -> Result<Arc<Program>> {
        let model = self.model.program(self.threads, report)?;
        let Some(mut both) = self.with_drafter.as_deref().cloned() else { return Ok(model) };
        both.share_weights(&model);
        convert(both, self.threads)
    }
}

/// The first token that is another text in each. Models of one family differ in their special and their spare tokens.
fn first_difference(tokenizers: [&Tokenizer; 2]) -> Option<(u32, [String; 2])> {
    let tokens = 0..tokenizers[0].len().min(tokenizers[1].len()) as u32;
    let tokens = tokens.filter(|&token| !tokenizers.iter().any(|tokenizer| tokenizer.is_special(token)));
    let mut texts = tokens.map(|token| (token, tokenizers.map(|tokenizer| tokenizer.bytes(token))));
    let (token, texts) = texts.find(|(_, [a, b])| a != b && !a.is_empty() && !b.is_empty())?;
    Some((token, texts.map(|text| String::from_utf8_lossy(&text).into())))
}
