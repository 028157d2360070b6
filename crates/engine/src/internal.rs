//! What Dwell's other crates need. It is outside this crate's promise of compatibility, and may change in any release.

use std::io;
use std::path::Path;
use std::sync::Arc;

use dwell_model::Checkpoint;
use dwell_text::Constraint;
pub use dwell_text::{Bans, ChatTemplate, Error as TextError, Infill, Tokenizer};

use crate::error::Cause;
use crate::prompt::COUNTED_EXCESS;
use crate::{Chat, EngineBuilder, Error, Model, Prompt, Result, Sampling, Status};

/// The options for an engine that shares its process with others, or `None` if it does not fit beside those that are
/// loaded. `host_budget` is the memory that was free before any of them was.
pub fn beside(engine: EngineBuilder, others: &[Status], host_budget: u64) -> Result<Option<EngineBuilder>> {
    engine.beside(others, host_budget)
}

/// Makes the folder for a service's [cache](crate::ServiceBuilder::cache_dir), and checks that it can be written.
pub fn prepare_cache_dir(path: &Path) -> io::Result<()> {
    crate::prefix_cache::disk::prepare(path)
}

/// The model's files.
pub fn checkpoint(model: &Model) -> &Checkpoint {
    model.checkpoint()
}

/// Whether a side file could give the model a head for multi-token prediction.
pub fn lacks_its_head(model: &Model) -> bool {
    model.lacks_its_head()
}

/// The model's tokenizer.
pub fn tokenizer(model: &Model) -> Result<&Tokenizer> {
    model.tokenizer()
}

/// The model's chat template, if it has one that Dwell can use.
pub fn chat_template(model: &Model) -> Result<Option<&ChatTemplate>> {
    model.template().or_else(|error| if is_ollama_template(&error) { Ok(None) } else { Err(error) })
}

/// Whether the error says which file to give in place of a template of Ollama's. Its message then has no path.
pub fn is_ollama_template(error: &Error) -> bool {
    matches!(*error.0, Cause::Text(TextError::OllamaTemplate { .. }))
}

/// Whether a reply failed for what its request allows, and not for the model or the device.
pub fn is_constraint(error: &Error) -> bool {
    matches!(*error.0, Cause::Text(TextError::Constraint(_)) | Cause::NothingAllowed)
}

/// A chat's prompt, as text.
pub fn render(model: &Model, chat: &Chat<'_>) -> Result<String> {
    Ok(model.chat_template()?.render(chat)?)
}

/// The tokens of a text that is part of a prompt. One that is far too long for `context` is refused.
pub fn encode_piece(model: &Model, text: &str, context: usize) -> Result<Vec<u32>> {
    let tokens = model.tokenizer()?.encode_without_bos(text, context.saturating_add(COUNTED_EXCESS));
    tokens.map_err(|error| model.tokenize_error(error, context))
}

/// A prompt for fill-in-the-middle, whose other files leave `reply` tokens of the context free.
pub fn infill_prompt(model: &Model, infill: &Infill, context: usize, reply: usize) -> Result<Prompt> {
    let (room, max) = (context.saturating_sub(reply), context.saturating_add(COUNTED_EXCESS));
    let tokens = model.tokenizer()?.encode_infill(infill, room, max);
    model.token_prompt(tokens.map_err(|error| model.tokenize_error(error, context))?)
}

/// Puts the tokens of an earlier prompt and its reply before a prompt, which then needs no BOS token of its own.
pub fn prepend(model: &Model, earlier: &[u32], prompt: &mut Prompt) -> Result<()> {
    let has_bos =
        model.tokenizer()?.bos().is_some_and(|bos| [earlier, &prompt.tokens].map(<[_]>::first) == [Some(&bos); 2]);
    prompt.tokens.splice(..usize::from(has_bos), earlier.iter().copied());
    Ok(())
}

/// Holds the replies to these prompts to `bans`, as well as to any grammar that they have.
pub fn ban(model: &Model, prompts: &mut [Prompt], bans: Bans) -> Result<()> {
    let (tokenizer, bans) = (model.tokenizer()?, Arc::new(bans));
    for Prompt { constraint, .. } in prompts {
        *constraint = Some(Arc::new(Constraint::with_bans(constraint.as_deref(), Arc::clone(&bans), tokenizer)));
    }
    Ok(())
}

/// How many of the last tokens the penalties look at.
pub fn penalty_window(sampling: &Sampling) -> usize {
    sampling.penalty_window
}

/// The memory that the regexes of a prompt's grammar take.
pub fn regex_bytes(prompt: &Prompt) -> usize {
    prompt.constraint.as_deref().map_or(0, Constraint::regex_bytes)
}
