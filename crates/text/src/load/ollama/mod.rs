//! What Ollama keeps beside a model's weights: its template, its first messages and its stop tokens.
//!
//! The template is in Go's language. It is translated to Jinja (`lexer`, `translate`), and so gets the same limits,
//! capability probes and reply parsers as any other.

mod lexer;
mod translate;

use dwell_model::{Checkpoint, Modelfile};

use super::eos;
use crate::chat::Message;
use crate::error::{Error, Result};
use crate::vocabulary::Vocabulary;

/// For the start of a renderer's name, a repository whose template does the same.
const RENDERERS: [(&str, &str); 3] = [
    ("gemma4", "google/gemma-4-26B-A4B-it"),
    ("qwen3-coder", "Qwen/Qwen3-Coder-30B-A3B-Instruct"),
    ("qwen3.5", "Qwen/Qwen3.5-35B-A3B"),
];

/// The model's Go template as Jinja. A base model has none, or one that is the prompt alone.
pub(crate) fn template(checkpoint: &Checkpoint) -> Result<Option<String>> {
    let Some(modelfile) = checkpoint.modelfile() else { return Ok(None) };
    let renderer = modelfile.renderer.as_deref();
    let refuse = |cause: String| {
        let repo = RENDERERS.iter().find(|(start, _)| renderer.is_some_and(|name| name.starts_with(start)));
        let example =
            repo.map(|(_, repo)| format!(", such as https://huggingface.co/{repo}/raw/main/chat_template.jinja"));
        Error::OllamaTemplate { cause, example: example.unwrap_or_default() }
    };
    let is_trivial = |source: &&str| matches!(&*source.replace(char::is_whitespace, ""), "" | "{{.Prompt}}");
    match (modelfile.template.as_deref().filter(|source| !is_trivial(source)), renderer) {
        (Some(source), _) => {
            // Ollama leaves this to the tokenizer, and Dwell to the template.
            let tokenizer = super::tokenizer(checkpoint)?;
            let bos = tokenizer.post_processor.first_token().map_or("", |bos| tokenizer.vocabulary.text(bos));
            let jinja = translate::to_jinja(source, bos);
            jinja.map(Some).map_err(|why| refuse(format!("its Go template cannot be used: {why}")))
        }
        (None, Some(name)) => {
            Err(refuse(format!("Ollama formats its chats with built-in code, the renderer {name:?}")))
        }
        (None, None) => Ok(None),
    }
}

/// The stop strings that are special tokens.
pub(super) fn end_tokens(checkpoint: &Checkpoint, vocabulary: &Vocabulary) -> Vec<u32> {
    eos::lookup(&Vec::from_iter(checkpoint.modelfile().into_iter().flat_map(Modelfile::stop)), vocabulary)
}

/// The messages that a Modelfile puts before a chat's.
#[derive(Debug)]
pub(crate) struct Preset {
    system: Option<Message>,
    examples: Vec<Message>,
}

impl Preset {
    pub(crate) fn of(checkpoint: &Checkpoint) -> Option<Self> {
        let modelfile = checkpoint.modelfile().filter(|it| it.system.is_some() || !it.messages.is_empty())?;
        Some(Self {
            system: modelfile.system.as_deref().map(|text| Message::new("system", text)),
            examples: modelfile.messages.iter().cloned().map(Message::from).collect(),
        })
    }

    /// The chat's own system prompt replaces the Modelfile's, and stays first.
    pub(crate) fn apply(&self, messages: &[Message]) -> Vec<Message> {
        let is_system =
            |message: &&Message| message.0.get("role").is_some_and(|it| it == "system" || it == "developer");
        let (own, rest) = messages.split_at(messages.iter().take_while(is_system).count());
        let system = self.system.iter().filter(|_| own.is_empty());
        system.chain(own).chain(&self.examples).chain(rest).cloned().collect()
    }
}
