//! What a model's headers say of it, and whether Dwell can run it.

use std::path::Path;

use dwell_engine::{Model, Task};
use dwell_model::{Checkpoint, Entry};
use serde_json::{Value, json};

/// Each field is absent if the files are too damaged, or too foreign, to tell.
#[derive(Clone, Debug, Default)]
pub(crate) struct Details {
    pub(crate) architecture: Option<String>,
    /// Such as `Q4_K_M` or `BF16`.
    pub(crate) quantization: Option<String>,
    pub(crate) parameters: Option<u64>,
    pub(crate) context_length: Option<usize>,
    /// Whether it has a chat template that works.
    pub(crate) chats: Option<bool>,
    pub(crate) task: Option<Task>,
    /// The error that running it would give.
    pub(crate) problem: Option<String>,
}

impl Details {
    /// Reads the headers and the tokenizer of a model on this machine.
    pub(crate) fn read(path: &Path) -> Self {
        match Checkpoint::open(path) {
            Ok(checkpoint) => Self::of(&checkpoint, path),
            Err(error) => Self { problem: Some(error.to_string()), ..Self::default() },
        }
    }

    /// `checkpoint` is what `name` opens.
    pub(super) fn of(checkpoint: &Checkpoint, name: &Path) -> Self {
        let mut details = Self {
            architecture: Some(checkpoint.architecture().into()),
            quantization: checkpoint.quantization(),
            parameters: Some(checkpoint.parameters()),
            ..Self::default()
        };
        let mut check = || {
            let model = Model::builder(name).open_headers(|_| {})?;
            details.context_length = Some(model.context_length());
            details.task = Some(model.task());
            if !checkpoint.is_header_only() {
                model.text_prompt("")?;
                let _ = model.sampling()?;
                details.chats = Some(model.has_chat_template()?);
            }
            Ok::<_, dwell_engine::Error>(())
        };
        let problem = check().err().map(|error| error.to_string());
        Self { problem, ..details }
    }

    /// The object that `list` and `show` print. A model that is not in the list has no `entry`.
    pub(super) fn json(&self, name: &str, entry: Option<&Entry>) -> Value {
        json!({
            "name": name,
            "store": entry.map(|entry| entry.store.id()),
            "path": entry.map(|entry| entry.path.to_string_lossy()),
            "bytes": entry.map(|entry| entry.bytes),
            "modified": entry.and_then(|entry| entry.modified.duration_since(std::time::UNIX_EPOCH).ok()).map(|it| it.as_secs()),
            "format": entry.map(|entry| entry.container.to_string().to_lowercase()),
            "quantization": self.quantization,
            "architecture": self.architecture,
            "parameters": self.parameters,
            "context_length": self.context_length,
            "chats": self.chats,
            "task": self.task.map(Task::name),
            "runs": self.problem.is_none(),
            "problem": self.problem,
        })
    }
}
