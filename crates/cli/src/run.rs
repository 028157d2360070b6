//! `dwell run`: answers a prompt.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use dwell_engine::{
    Engine, EngineBuilder, FinishReason, Generation, Message, Model, Outcome, Part, Prompt, ReplyFormat, Request, Task,
};
use dwell_model::{Library, NameError, Source};
use serde_json::{Value, json};

use crate::options::{
    DEFAULT_MODEL, DecodeOptions, ModelOptions, SpeculationOptions, TemplateOptions, non_negative, positive,
};
use crate::output::{self, Failure, Result};
use crate::profile::Trace;
use crate::reply::PrintedReply;
use crate::sampling::SamplingOptions;
use crate::settings::{ReplyOptions, Settings};
use crate::units::count;
use crate::{experts, progress, text};

const EXAMPLES: &str = "\
Examples:
  dwell run \"Why is the sky blue?\"
  dwell run qwen3:30b --think off \"Why is the sky blue?\"
  git diff | dwell run model.gguf \"Write a commit message.\"
  dwell run -m model.gguf --system \"Answer in French.\" < question.txt
  dwell run --schema person.json \"Invent a person.\"
  dwell run --raw -n 32 --temp 0 \"The capital of France is\"
  dwell run --json --logprobs 5 --seed 1 \"Name a colour.\"";

const USAGE: &str = "dwell run [OPTIONS] [PROMPT]\n       dwell run [OPTIONS] <MODEL> <PROMPT>...";

const ALWAYS_ENDS: &str = "a reply ends with its outcome or an error";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = USAGE, allow_negative_numbers = true)]
pub(crate) struct Args {
    /// The model, as for --model, if a prompt follows. Piped text then goes before the prompt
    #[arg(value_name = "MODEL")]
    first: Option<OsString>,
    /// The prompt. A single argument is always the prompt [default: read from standard input, unless --file is given]
    #[arg(value_name = "PROMPT", conflicts_with = "model")]
    words: Vec<String>,
    /// Put the text of this file before the prompt; - is standard input; may be repeated
    #[arg(short, long, value_name = "FILE")]
    file: Vec<PathBuf>,
    /// System prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Plain text completion: do not apply the chat template
    #[arg(long, conflicts_with_all = ["chat_template_file", "think"])]
    raw: bool,
    /// Maximum tokens to generate [default: no limit]
    #[arg(short = 'n', long, value_name = "N", value_parser = non_negative::<usize>)]
    max_tokens: Option<usize>,
    /// Context size (prompt and reply), in tokens [default: the model's maximum, up to 32768]
    #[arg(short, long, value_name = "N", value_parser = positive)]
    ctx: Option<usize>,
    /// Print the reply, its tokens and timings as one JSON object
    #[arg(long)]
    json: bool,
    /// Add the top K log-probabilities of each generated token to the JSON
    #[arg(long, value_name = "K", requires = "json", value_parser = non_negative::<usize>)]
    logprobs: Option<usize>,
    /// Profile the run: write a Chrome trace to FILE, and print a summary
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    template: TemplateOptions,
    #[command(flatten)]
    device: DecodeOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    speculation: SpeculationOptions,
}

impl Args {
    /// The model that comes before the prompt, if one does.
    fn named_model(&self) -> Option<&Path> {
        self.first.as_ref().filter(|_| !self.words.is_empty()).map(Path::new)
    }

    fn model(&self) -> &Path {
        self.named_model().unwrap_or(&self.model.model)
    }

    fn prompt(&self) -> Result<Option<String>> {
        if !self.words.is_empty() {
            return Ok(Some(self.words.join(" ")));
        }
        let only = self.first.clone().map(OsString::into_string).transpose();
        only.map_err(|_| Failure::Error("the prompt is not UTF-8 text".into()))
    }
}

pub(crate) fn run(args: &Args) -> Result {
    // Whatever can be refused without the model is refused before it is downloaded or loaded.
    let settings = Settings::new(&args.reply, &args.sampling, args.max_tokens)?;
    args.device.check()?;
    check_arguments(args)?;
    let text = read_prompt(args)?;
    let mut trace = args.profile.as_deref().map(Trace::create).transpose()?;

    let model = args.model.load.open(args.model(), args.template.read()?, args.speculation.speculate)?;
    model.task().check(Task::Generate)?;
    let prompt = encode(args, &settings, &model, &text)?;
    let request = args.logprobs.into_iter().fold(settings.request(&model)?, Request::logprobs);

    // No later prompt could use a saved prefix.
    let draft = args.speculation.drafts.open(&args.model.load)?;
    let builder = args.speculation.apply(Engine::builder(&model).spill_memory(0), draft.as_ref());
    let mut engine = args.device.load(args.ctx.into_iter().fold(builder, EngineBuilder::context))?;
    if let Some(trace) = &mut trace {
        trace.measure_bandwidth(&engine);
        engine.start_profiling();
    }
    let has_warned = warn_of_unread_input();
    let outcome = if args.json {
        let (mut json, outcome) = collect(engine.generate(&prompt, &request)?)?;
        json["prompt_tokens"] = prompt.tokens().into();
        json["experts"] = experts::json(&engine, engine.expert_counts());
        json["device"] = engine.device().into();
        json["executor"] = engine.executor().to_string().into();
        output::line(json)?;
        outcome
    } else {
        let outcome = PrintedReply::print(engine.generate(&prompt, &request)?, false)?.outcome.expect(ALWAYS_ENDS);
        progress::note(format_args!("{} on {}", summary(outcome), engine.device()));
        if let Some(counts) = engine.expert_counts() {
            progress::note(experts::summary(counts));
        }
        outcome
    };
    if !has_warned {
        // The program before it in a pipeline may be slower than the model is to load.
        warn_of_unread_input();
    }
    if outcome.reason == FinishReason::ContextFull {
        progress::warning(&format!(
            "the reply was cut off: the context of {} tokens is full\nhelp: raise --ctx",
            engine.context()
        ));
    }
    if let Some(mut trace) = trace {
        let mut unread = prompt.tokens().len();
        let (prefill, decode) = engine.finish_profiling().into_iter().partition(|step| {
            let reads_prompt = unread > 0;
            unread = unread.saturating_sub(step.rows);
            reads_prompt
        });
        trace.add("prefill", prefill);
        trace.add("decode", decode);
        trace.finish()?;
    }
    Ok(())
}

/// Whether an argument is one word that names a model.
pub(crate) fn is_model(word: &OsStr) -> bool {
    if word.to_string_lossy().contains(char::is_whitespace) {
        return false;
    }
    match Library::from_environment().resolve(word) {
        Ok(Source::Path(path)) => path.extension().is_some_and(|it| it == "gguf") || path.join("config.json").exists(),
        Ok(_) | Err(dwell_model::Error::Name(NameError::Ambiguous { .. })) => true,
        Err(_) => false,
    }
}

/// Points out a model's name that stands where the prompt does, and words of a prompt that stand where the model does.
fn check_arguments(args: &Args) -> Result {
    let Some(first) = &args.first else { return Ok(()) };
    let name = first.display();
    if args.named_model().is_some() {
        // Now, and not after waiting for piped text.
        return Library::from_environment().resolve(first).map(drop).map_err(|error| match error {
            dwell_model::Error::UnknownName { ref candidates, .. } if candidates.is_empty() => {
                Failure::Error(format!("{error}; if it starts your prompt, put the whole prompt in quotes"))
            }
            error => error.into(),
        });
    }
    if args.model() == Path::new(DEFAULT_MODEL) && is_model(first) {
        progress::warning(&format!(
            "{name} is taken as the prompt, not as the model\n\
             help: use `dwell chat {name}`, `dwell run {name} \"PROMPT\"`, or `dwell run -m {name}` for piped text"
        ));
    }
    Ok(())
}

/// The files in order, and then the prompt.
fn read_prompt(args: &Args) -> Result<String> {
    const HELP: &str = "help: pass one as an argument or on standard input: dwell run \"Why is the sky blue?\"";
    let (mut paths, stdin) = (args.file.clone(), PathBuf::from("-"));
    let prompt = args.prompt()?;
    let argument = match prompt.as_deref() {
        None if !paths.is_empty() => "",
        None if io::stdin().is_terminal() => return Err(Failure::Error(format!("there is no prompt\n{HELP}"))),
        None | Some("-") => {
            paths.extend(Some(stdin.clone()).filter(|stdin| !paths.contains(stdin)));
            ""
        }
        Some(text) => text.trim_start_matches('\u{feff}'),
    };
    // After a model's name a pipe is read unasked, as Ollama does, and may be empty.
    let asked_for = paths.len();
    if args.named_model().is_some() && !io::stdin().is_terminal() && !paths.contains(&stdin) {
        paths.push(stdin);
    }
    let mut parts = Vec::new();
    for path in &paths {
        let text = text::read(path)?;
        // A raw prompt is taken to the byte.
        parts.push(if args.raw { text } else { text::as_message(&text) });
    }
    parts.push(argument.into());
    if parts.iter().all(String::is_empty) {
        return Err(Failure::Error(format!("the prompt is empty\n{HELP}")));
    }
    for (path, _) in paths[..asked_for].iter().zip(&parts).filter(|(_, text)| text.is_empty()) {
        progress::warning(&format!("{} is empty", text::name(path)));
    }
    parts.retain(|part| !part.is_empty());
    Ok(parts.join(if args.raw { "" } else { "\n\n" }))
}

/// Standard input is left alone unless it is asked for, as loops in scripts rely on that. Returns whether it warned.
fn warn_of_unread_input() -> bool {
    let is_unread = dwell_sys::terminal::stdin_has_data();
    if is_unread {
        progress::warning(
            "standard input is not read when a prompt or a file is given\n\
             help: add `-f -` to attach it, or `< /dev/null` to silence this warning",
        );
    }
    is_unread
}

fn encode(args: &Args, settings: &Settings, model: &Model, text: &str) -> Result<Prompt> {
    let context = args.ctx.unwrap_or_else(|| model.default_context());
    let completion = || -> Result<Prompt> {
        let mut prompt = model.text_prompt_within(text, context)?;
        if settings.format() != ReplyFormat::Text {
            model.constrain(std::slice::from_mut(&mut prompt), &settings.format(), None)?;
        }
        Ok(prompt)
    };
    if args.raw {
        return completion();
    }
    if args.system.is_none() && !model.has_chat_template()? {
        let prompt = completion()?;
        progress::warning(&format!(
            "{} has no chat template, so it will continue the prompt and not answer it\n\
             help: pass --raw if that is what you want, or pass a template with --chat-template-file",
            args.model().display()
        ));
        return Ok(prompt);
    }
    let system = args.system.as_deref().map(|text| Message::new("system", text));
    let messages: Vec<_> = system.into_iter().chain([Message::new("user", text)]).collect();
    Ok(model.chat_prompt_within(&settings.chat(&messages), context)?)
}

fn collect(reply: Generation<'_>) -> Result<(Value, Outcome)> {
    let (mut text, mut reasoning, mut tokens, mut top_logprobs) =
        (String::new(), String::new(), Vec::new(), Vec::new());
    for part in reply {
        match part? {
            Part::Text(more) => text.push_str(&more),
            Part::Reasoning(more) => reasoning.push_str(&more),
            Part::Token(token) => {
                tokens.push(token.id);
                top_logprobs.extend(token.logprob.map(|_| token.top_logprobs));
            }
            Part::Done(outcome) => {
                let (prefill_tokens, decode_tokens) = timed_tokens(outcome);
                let json = json!({
                    "text": text,
                    "reasoning": reasoning,
                    "tokens": tokens,
                    "top_logprobs": top_logprobs,
                    "finish_reason": if matches!(outcome.reason, FinishReason::Stop | FinishReason::StopString(_)) { "stop" } else { "length" },
                    "timings": {
                        "prefill_tokens": prefill_tokens,
                        "prefill_seconds": outcome.prefill.as_secs_f64(),
                        "prefill_tokens_per_second": rate(prefill_tokens, outcome.prefill),
                        "decode_tokens": decode_tokens,
                        "decode_seconds": outcome.decode.as_secs_f64(),
                        "decode_tokens_per_second": rate(decode_tokens, outcome.decode),
                    },
                    "seed": outcome.seed,
                    "drafted_tokens": outcome.drafted_tokens,
                    "accepted_tokens": outcome.accepted_tokens,
                });
                return Ok((json, outcome));
            }
            _ => {}
        }
    }
    unreachable!("{ALWAYS_ENDS}")
}

/// The tokens read before the first was chosen, and the steps after it.
fn timed_tokens(outcome: Outcome) -> (usize, usize) {
    outcome.completion_tokens.checked_sub(1).map_or((0, 0), |steps| (outcome.prompt_tokens, steps))
}

fn summary(outcome: Outcome) -> String {
    let part = |name: &str, tokens: usize, time: Duration| {
        let speed = rate(tokens, time).map(|rate| format!(" at {rate:.1}/s")).unwrap_or_default();
        format!("{name} {}{speed}", count(tokens, "token"))
    };
    let (read, steps) = timed_tokens(outcome);
    format!("{}, {}", part("prefill", read, outcome.prefill), part("decode", steps, outcome.decode))
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    (tokens > 0).then(|| tokens as f64 / time.as_secs_f64())
}
