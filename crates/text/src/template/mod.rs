//! Chat templates.
//!
//! Messages are parsed (`turn`) and rewritten (`normalise`) to fit the template's capabilities (`caps`). The template
//! runs in the same Jinja environment as in transformers (`jinja`), within limits
//! (`sandbox`, `meter`, `cost`). `prepare` adds the reply's parser and grammar.

mod calls;
mod caps;
mod cost;
mod effort;
mod jinja;
mod meter;
mod normalise;
mod prepare;
mod sandbox;
mod tojson;
mod turn;
mod value;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dwell_model::Checkpoint;
use minijinja::{Environment, Value};
use serde_json::{Map, Value as Json, json};

use caps::TemplateCaps;
pub use prepare::Prepared;
use sandbox::Program;
use turn::Turn;
use value::{Escape, from_json, list, map};

use crate::chat::Chat;
use crate::error::{Error, Result};
use crate::load::ollama::{self, Preset};
use crate::load::{self, TemplateSources, deepseek};
use crate::stack::with_large_stack;

/// A noncharacter that is appended to a continued message, to find where the prompt must end.
const CONTINUE_MARKER: char = '\u{fdd1}';

/// For each chat that probes a template's capabilities. Real templates take a few thousand.
const MAX_PROBE_FUEL: u64 = 300_000;
/// For a chat, and for all the probes together. Fuel does not count all work, such as comparing long strings.
const MAX_TIME: Duration = Duration::from_secs(60);

/// Renders chats byte for byte as transformers' `apply_chat_template` does, after rewriting any that the template would
/// reject or partly drop.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    default: Variant,
    /// Used instead when the chat has tools.
    tool_use: Option<Variant>,
    preset: Option<Preset>,
}

#[derive(Debug)]
struct Variant {
    name: &'static str,
    source: String,
    program: Program,
    caps: OnceLock<TemplateCaps>,
}

impl ChatTemplate {
    /// Compiles the checkpoint's template, or else the one that Ollama keeps beside it, or else the built-in one for
    /// its architecture. A base model has none.
    pub fn load(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let mut templates = load::templates(checkpoint)?;
        let default = match templates.default.take().map_or_else(|| ollama::template(checkpoint), |own| Ok(Some(own))) {
            Ok(Some(source)) => Some(source),
            lacking => deepseek::template(checkpoint)?.map_or(lacking, |built_in| Ok(Some(built_in)))?,
        };
        default.map(|default| Self::compile(checkpoint, default, templates)).transpose()
    }

    /// Compiles `source` in place of the checkpoint's templates. It can use the checkpoint's `bos_token` and the like.
    pub fn with_source(checkpoint: &Checkpoint, source: &str) -> Result<Self> {
        Self::compile(checkpoint, source.to_owned(), TemplateSources { tool_use: None, ..load::templates(checkpoint)? })
    }

    fn compile(checkpoint: &Checkpoint, default: String, templates: TemplateSources) -> Result<Self> {
        let mut environment = jinja::environment()?;
        for (name, token) in templates.tokens {
            environment.add_global(name, token);
        }
        let add = |name, source: String| {
            let program = sandboxed(|| Program::compile(&environment, name, &jinja::preprocess(&source)), || ())?;
            Ok::<_, Error>(Variant { name, source, program, caps: OnceLock::new() })
        };
        let default = add("default", default)?;
        let tool_use = templates.tool_use.map(|source| add("tool_use", source)).transpose()?;
        Ok(Self { environment, default, tool_use, preset: Preset::of(checkpoint) })
    }

    /// The chat as text. For tokens use [`Self::prepare`], which escapes special tokens in the messages.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.render_with(chat, &str::to_owned)
    }

    fn variant(&self, chat: &Chat) -> Result<(&Variant, &TemplateCaps)> {
        let variant = self.tool_use.as_ref().filter(|_| !chat.tools.is_empty()).unwrap_or(&self.default);
        if let Some(caps) = variant.caps.get() {
            return Ok((variant, caps));
        }
        let watch = Watch::new(chat, MAX_TIME);
        let caps = self.probe(variant, &watch);
        watch.check().map(|()| (variant, variant.caps.get_or_init(|| caps)))
    }

    fn probe(&self, variant: &Variant, watch: &Watch) -> TemplateCaps {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(MAX_PROBE_FUEL));
        TemplateCaps::probe(&variant.source, &|messages, tools, effort| {
            let messages = messages.iter().map(|message| from_json(message, &str::to_owned)).collect();
            // A template that is only for chats with tools need not run without them.
            let tools = (!tools.is_empty() || variant.name != self.default.name).then_some(tools);
            let tools = tools.map(|tools| tools.iter().map(|tool| from_json(tool, &str::to_owned)).collect());
            let mut variables = Chat::new(&[]).variables;
            variables.extend(effort.into_iter().flat_map(|level| effort::variables(true, level)));
            variant.run(&environment, messages, tools, &variables, &str::to_owned, watch).ok()
        })
    }

    fn render_with(&self, chat: &Chat, escape: Escape) -> Result<String> {
        let (variant, caps) = self.variant(chat)?;
        let messages = self.preset.as_ref().map(|preset| preset.apply(chat.messages));
        let mut chat: Chat = chat.clone();
        chat.messages = messages.as_deref().unwrap_or(chat.messages);
        let (mut turns, tools) = normalise::normalise(&chat, caps, escape)?;
        let mut variables = effort::nearest(chat.reasoning_effort.as_deref(), &caps.efforts)?;
        variables.extend(chat.variables.clone());
        let continued = turns.last_mut().filter(|_| chat.continues());
        let cuts = continued.is_some();
        if let Some(last) = continued {
            if !last.calls.is_empty() {
                return Err(Error::chat("a message with tool calls cannot be continued", "send the calls' results"));
            }
            last.text.extend([CONTINUE_MARKER, ' ']);
            variables.insert("add_generation_prompt".into(), false.into());
        }
        let messages = turns.into_iter().map(|turn| message(turn, caps, escape)).collect();
        let tools = tools.map(|tools| tools.map(|tool| from_json(&tool, escape)).collect());
        let text = variant.run(&self.environment, messages, tools, &variables, escape, &Watch::new(&chat, MAX_TIME))?;
        match text.rsplit_once(CONTINUE_MARKER) {
            _ if !cuts => Ok(text),
            // If the template trims messages, the model was never trained to continue after white space.
            Some((before, after)) => Ok(if after.starts_with(' ') { before } else { before.trim_end() }.to_owned()),
            None => Err(Error::Refused("it drops the last message, which is to be continued".into())),
        }
    }
}

impl Variant {
    fn run(
        &self,
        environment: &Environment,
        messages: Vec<Value>,
        tools: Option<Vec<Value>>,
        variables: &Map<String, Json>,
        escape: Escape,
        watch: &Watch,
    ) -> Result<String> {
        let variables = variables.iter().map(|(name, json)| (name.as_str(), from_json(json, escape)));
        let chat = [("messages", list(messages)), ("tools", tools.map(list).into())];
        let context = [("documents", Value::from(()))].into_iter().chain(variables).chain(chat);
        let context = context.map(|(name, value)| (name.into(), value)).collect();
        let stop = Arc::clone(&watch.stop);
        let text = sandboxed(|| self.program.render(environment, context, stop), || watch.poll());
        watch.check().and(text)
    }
}

/// Stops a render whose chat is cancelled, or whose time is up.
struct Watch<'a> {
    chat: &'a Chat<'a>,
    deadline: Instant,
    stop: Arc<AtomicBool>,
}

impl<'a> Watch<'a> {
    fn new(chat: &'a Chat, time: Duration) -> Self {
        Self { chat, deadline: Instant::now() + time, stop: Arc::default() }
    }

    fn poll(&self) {
        self.stop.fetch_or(self.chat.is_cancelled() || Instant::now() > self.deadline, Ordering::Relaxed);
    }

    fn check(&self) -> Result<()> {
        match self.stop.load(Ordering::Relaxed) {
            false => Ok(()),
            true if self.chat.is_cancelled() => Err(Error::Cancelled),
            true => Err(Error::Template(format!("it took more than {} s", MAX_TIME.as_secs()))),
        }
    }
}

fn sandboxed<T: Send>(
    work: impl FnOnce() -> std::result::Result<T, minijinja::Error> + Send,
    poll: impl Fn(),
) -> Result<T> {
    with_large_stack(work, poll).map_err(|error| Error::Template(error.to_string()))?.map_err(jinja::convert_error)
}

fn message(mut turn: Turn, caps: &TemplateCaps, escape: Escape) -> Value {
    if !turn.calls.is_empty() {
        if caps.needs_string_arguments {
            turn.calls.iter_mut().for_each(|call| call.arguments = tojson::dumps(&call.arguments).into());
        }
        let calls =
            turn.calls.iter().map(|call| json!({"id": call.id, "type": "function", "function": call.function()}));
        turn.fields.insert("tool_calls".into(), calls.collect());
    }
    let escaped = [("role", escape(&turn.role)), ("content", turn.text)].into_iter();
    let escaped = escaped.chain(turn.reasoning.map(|reasoning| (caps.reasoning_key, reasoning)));
    let others = turn.fields.iter().map(|(key, field)| (escape(key).into(), from_json(field, escape)));
    map(escaped.map(|(key, text)| (key.into(), text.into())).chain(others).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_render_stops_when_its_time_is_up() {
        let mut environment = jinja::environment().unwrap();
        environment.set_fuel(Some(u64::MAX));
        let source = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}";
        let program = Program::compile(&environment, "", source).unwrap();
        let variant = Variant { name: "", source: source.into(), program, caps: OnceLock::new() };
        let chat = Chat::new(&[]);
        let watch = Watch::new(&chat, Duration::ZERO);
        let error = variant.run(&environment, Vec::new(), None, &Map::new(), &str::to_owned, &watch).unwrap_err();
        assert!(error.to_string().contains("took more than"), "{error}");
    }
}
