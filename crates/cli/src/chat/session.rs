//! A chat in progress: its model, its conversation, and what each command does to them.

use std::mem;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use dwell_engine::{Engine, EngineBuilder, Model, Service, Task};
use dwell_model::{Library, NameError, Source};

use super::command::{self, HELP, Line};
use super::conversation::Conversation;
use super::input::Input;
use super::set::{self, Change};
use super::{Args, saved};
use crate::output::{Failure, Result};
use crate::settings::Settings;
use crate::units::{bytes, count};
use crate::{progress, text};

pub(super) struct Session<'a> {
    args: &'a Args,
    /// The command line's model, which alone has its template, `--quantize` and `--yarn`.
    first: Model,
    name: String,
    /// Absent only if a model failed to load, and then so did the one before it.
    service: Option<Service>,
    context: Option<usize>,
    chat: Conversation,
    /// The texts of the files that go before the next message.
    attached: Vec<String>,
    /// Where this conversation was last saved or loaded.
    file: Option<PathBuf>,
    pub(super) interrupted: Arc<AtomicBool>,
}

impl<'a> Session<'a> {
    pub(super) fn start(args: &'a Args, settings: Settings) -> Result<Self> {
        let first = args.model.load.open(args.name(), args.template.read()?, args.speculation.speculate)?;
        // A short name may mean another model by the time that a saved chat is loaded.
        let name = find(args.name()).map_or_else(|_| args.name().to_string_lossy().into(), |(whole, _)| whole);
        check(&name, &first, &settings)?;
        let service = Some(load(args, &first, args.ctx)?);
        let chat = Conversation::new(args.system.clone(), settings, Vec::new());
        let (attached, file, interrupted) = Default::default();
        Ok(Self { args, first, name, service, context: args.ctx, chat, attached, file, interrupted })
    }

    /// Whether another message could be answered.
    pub(super) fn is_usable(&self) -> bool {
        self.service.as_ref().is_some_and(|service| service.status().failure.is_none())
    }

    pub(super) fn describe(&self) -> String {
        format!("{} on {}", self.name, self.service().device())
    }

    fn service(&self) -> &Service {
        self.service.as_ref().expect("a chat ends when it has no model")
    }

    /// A command that fails changes nothing.
    pub(super) fn obey(&mut self, line: Line, input: &mut Input) -> Result {
        match line {
            Line::Blank | Line::Exit => {}
            Line::Help => progress::note(HELP),
            Line::Message(message) => {
                let (parts, files) = (mem::take(&mut self.attached), |files| count(files, "attached file"));
                let message = Vec::from_iter(parts.iter().map(String::as_str).chain([message])).join("\n\n");
                let outcome = self.answer(message, self.chat.turns.len());
                if outcome.is_err() && !parts.is_empty() {
                    progress::note(format_args!("dropped {}", files(parts.len())));
                }
                outcome?;
            }
            Line::Retry => match self.chat.turns.last() {
                Some(turn) => self.answer(turn.message.clone(), self.chat.turns.len() - 1)?,
                None => progress::note("there is no reply to regenerate"),
            },
            Line::Clear => {
                (self.chat.turns, self.chat.dropped) = Default::default();
                (self.attached, self.file) = Default::default();
            }
            Line::Model("") => {
                progress::note(self.describe());
                Library::from_environment().list().iter().for_each(|it| progress::note(format_args!("  {}", it.name)));
            }
            Line::Model(name) => self.switch(name)?,
            Line::System("") => progress::note(self.chat.system.as_deref().unwrap_or("there is no system prompt")),
            Line::System(text) => self.change(Change::System(Some(text.into())))?,
            Line::Set("") => self.show_settings(),
            Line::Set(line) => self.change(set::set(&self.chat.settings, line)?)?,
            Line::Unset(name) => self.change(set::unset(&self.chat.settings, name)?)?,
            Line::File(path) => self.attach(path)?,
            Line::Save(name) => self.save(name, input)?,
            Line::Load("") => progress::note(saved_chats()),
            Line::Load(name) => self.restore(name)?,
        }
        Ok(())
    }

    fn answer(&mut self, message: String, kept: usize) -> Result {
        let service = self.service.as_ref().expect("a chat ends when it has no model");
        self.chat.answer(service, message, kept, &self.interrupted, !self.args.no_wrap)
    }

    fn switch(&mut self, typed: &str) -> Result {
        let (name, path) = find(&command::path(typed))?;
        let model = match find(self.args.name()) {
            Ok((_, first)) if first == path => self.first.clone(),
            _ => self.args.model.load.for_any_model().open(&path, None, self.args.speculation.speculate)?,
        };
        check(&name, &model, &self.chat.settings)?;
        self.reload(&model, self.context)?;
        self.name = name;
        progress::note(self.describe());
        Ok(())
    }

    /// The old engine goes first, as the two may not fit together. It comes back if the new one fails.
    fn reload(&mut self, model: &Model, context: Option<usize>) -> Result {
        let old = self.service().model().clone();
        self.service = None;
        match load(self.args, model, context) {
            Ok(service) => (self.service, self.context, self.chat.dropped) = (Some(service), context, 0),
            Err(error) => {
                self.service = load(self.args, &old, self.context).ok();
                return Err(error);
            }
        }
        Ok(())
    }

    fn change(&mut self, change: Change) -> Result {
        match change {
            Change::System(system) => {
                progress::note(if system.is_some() { "set the system prompt" } else { "removed the system prompt" });
                self.chat.system = system;
                return Ok(());
            }
            Change::Context(context) => self.reload(&self.service().model().clone(), context)?,
            Change::Settings(settings) => {
                check(&self.name, self.service().model(), &settings)?;
                self.chat.settings = *settings;
            }
        }
        progress::note(self.settings());
        Ok(())
    }

    fn settings(&self) -> String {
        let fields = set::fields(&self.chat.settings);
        let context = format!("ctx {}", self.service().context());
        fields.iter().fold(context, |all, (name, value)| match value.as_str() {
            Some(word) => format!("{all}, {name} {word}"),
            None => format!("{all}, {name} {value}"),
        })
    }

    fn show_settings(&self) {
        progress::note(format_args!("{}\n/set takes {}", self.settings(), set::names()));
    }

    fn attach(&mut self, typed: &str) -> Result {
        let path = command::path(typed);
        // A device or a pipe might never end.
        if typed.is_empty() || (path.exists() && !path.is_file()) {
            return Err(Failure::Error("/file takes the path of a text file, such as /file notes.txt".into()));
        }
        let text = text::as_message(&text::read(&path)?);
        if text.is_empty() {
            return Err(Failure::Error(format!("{} is empty", path.display())));
        }
        progress::note(format_args!("{} ({}) goes before your next message", path.display(), bytes(text.len() as f64)));
        self.attached.push(text);
        Ok(())
    }

    fn save(&mut self, name: &str, input: &mut Input) -> Result {
        let path = match (name, &self.file) {
            ("", Some(path)) => path.clone(),
            ("", None) => return Err(Failure::Error("/save needs a name the first time, such as /save trip".into())),
            _ => saved::path(name)?,
        };
        let is_another = self.file.as_ref() != Some(&path) && path.is_file();
        if is_another && !input.confirm(&format!("{} exists. Replace it?", path.display()))? {
            progress::note("not saved");
            return Ok(());
        }
        saved::write(&path, &self.name, &self.chat)?;
        progress::note(format_args!("saved {} in {}", count(self.chat.turns.len(), "turn"), path.display()));
        self.file = Some(path);
        Ok(())
    }

    fn restore(&mut self, name: &str) -> Result {
        let path = saved::path(name)?;
        if !path.is_file() {
            let help = format!("{}; /model switches to another model", saved_chats());
            return Err(Failure::Error(format!("there is no saved chat {name}\nhelp: {help}")));
        }
        let (chat, model) = saved::read(&path)?;
        check(&self.name, self.service().model(), &chat.settings)?;
        if let Some(last) = chat.turns.last() {
            progress::note(format_args!("> {}\n{}", excerpt(&last.message), excerpt(&last.reply)));
        }
        let other = match model.is_empty() || model == self.name {
            true => String::new(),
            false => format!("; it was saved with another model: /model {model}"),
        };
        progress::note(format_args!("loaded {}{other}", count(chat.turns.len(), "turn")));
        (self.chat, self.attached, self.file) = (chat, Vec::new(), Some(path));
        Ok(())
    }
}

/// The whole name and the path of a model on this machine.
fn find(name: &Path) -> Result<(String, PathBuf)> {
    let library = Library::from_environment();
    let entry = match library.resolve(name)? {
        Source::Path(path) => return Ok((path.to_string_lossy().into_owned(), path)),
        Source::Listed(entry) => entry,
        // Ctrl-C could not stop a download here.
        Source::Hub(name) => library.find(&name).map_err(|error| match error {
            dwell_model::Error::Name(NameError::Unknown { .. }) => {
                Failure::Error(format!("{name} is not on this machine\nhelp: download it with `dwell pull {name}`"))
            }
            error => error.into(),
        })?,
    };
    Ok((entry.name, entry.path))
}

/// Refuses a model that cannot chat, and a schema that it cannot follow, before either gets in the way of a message.
fn check(name: &str, model: &Model, settings: &Settings) -> Result {
    model.task().check(Task::Generate)?;
    if !model.has_chat_template()? {
        return Err(Failure::Error(format!(
            "{name} has no chat template, so it cannot chat\n\
             help: pass one with --chat-template-file, or use `dwell run --raw` for plain text completion"
        )));
    }
    let _ = settings.request(model)?;
    Ok(model.constrain(&mut [], &settings.format(), None)?)
}

fn load(args: &Args, model: &Model, context: Option<usize>) -> Result<Service> {
    let engine = context.into_iter().fold(args.device.apply(Engine::builder(model)), EngineBuilder::context);
    let draft = args.speculation.drafts.open(&args.model.load)?;
    Ok(progress::start(Service::builder(args.speculation.apply(engine, draft.as_ref()).sequences(1)))?)
}

fn saved_chats() -> String {
    match saved::names() {
        names if names.is_empty() => "no chat has been saved under a name".into(),
        names => format!("the saved chats are {}", names.join(", ")),
    }
}

/// The end of a text, to recall where a chat stopped.
fn excerpt(text: &str) -> String {
    text.char_indices().nth_back(300).map_or(text.into(), |(at, _)| format!("...{}", &text[at..]))
}
