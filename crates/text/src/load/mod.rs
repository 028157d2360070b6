//! Loads the tokenizer and the chat templates from GGUF or from a safetensors folder.

mod config;
pub(crate) mod deepseek;
mod eos;
mod gguf;
mod named;
pub(crate) mod ollama;
mod pipeline;
mod spec;
mod tiktoken;
mod tokenizer_json;

use dwell_model::{Checkpoint, Container};
pub(crate) use spec::{TemplateSources, TokenizerSpec};

use crate::error::{Error, Result};

pub(crate) fn tokenizer(checkpoint: &Checkpoint) -> Result<TokenizerSpec> {
    let mut spec = match checkpoint.container() {
        Container::Gguf => gguf::load(checkpoint)?,
        Container::Safetensors => {
            let mut spec = if let Some(text) = checkpoint.sidecar(tokenizer_json::NAME)? {
                tokenizer_json::load(&text)?
            } else if let Some(text) = checkpoint.sidecar(tiktoken::NAME)? {
                tiktoken::load(&text, &config::read(checkpoint, "tokenizer_config.json")?)?
            } else {
                return Err(Error::Missing {
                    path: checkpoint.path().display().to_string(),
                    lacks: tokenizer_json::NAME,
                    help: "copy it (or tiktoken.model) from the model's repository, or write it with transformers' \
                           `tokenizer.save_pretrained`",
                });
            };
            config::add_token_lists(checkpoint, &mut spec)?;
            spec
        }
    };
    eos::add_known(&mut spec.end_tokens, &spec.vocabulary);
    spec.end_tokens.extend(ollama::end_tokens(checkpoint, &spec.vocabulary));
    let len = spec.vocabulary.len();
    spec.suppressed.retain(|&token| (token as usize) < len);
    for tokens in [&mut spec.end_tokens, &mut spec.suppressed] {
        tokens.sort_unstable();
        tokens.dedup();
    }
    if len == 0 {
        return Err(Error::corrupt("the tokenizer", "it has no tokens"));
    }
    let beyond = spec.post_processor.tokens().chain(spec.model.unknown()).find(|&token| token as usize >= len);
    match beyond {
        Some(token) => Err(Error::corrupt("the tokenizer", format!("it names token {token}, but has only {len}"))),
        None => Ok(spec),
    }
}

pub(crate) fn templates(checkpoint: &Checkpoint) -> Result<TemplateSources> {
    match checkpoint.container() {
        Container::Gguf => Ok(gguf::templates(checkpoint)),
        Container::Safetensors => config::templates(checkpoint),
    }
}
