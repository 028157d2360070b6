//! The `dwell` program: arguments, progress and printing over `dwell-engine`.
//!
//! Each command is a module with its `Args` and a `run`. Results go to standard output through [`output`], and all
//! else to standard error through [`progress`]. Ctrl-C keeps its default action, except in `chat` and `serve`: no other
//! command has anything to finish.

mod bench;
mod chat;
mod circuit;
mod completions;
mod doctor;
mod embed;
mod experts;
mod foreign_flags;
mod library;
mod options;
mod output;
mod perplexity;
mod plan;
mod profile;
mod progress;
mod reply;
mod run;
mod sampling;
mod serve;
mod settings;
mod text;
mod units;
mod wrap;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand};
use dwell_sys::terminal::escape_for;

use crate::output::Failure;

const EXAMPLES: &str = "\
Examples:
  dwell run \"Why is the sky blue?\"
  dwell list
  dwell pull Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M
  dwell chat qwen3-30b-a3b
  dwell serve --port 8080
  dwell plan -m model.gguf --gpu-memory 12G
  dwell bench -m model.gguf -d 0,8192
  dwell doctor";

/// Runs mixture-of-experts language models, fast, on an NVIDIA GPU or on the CPU.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model on a prompt and print its reply
    Run(run::Args),
    /// Chat with a model in the terminal
    Chat(chat::Args),
    /// Start an HTTP server with OpenAI's, Anthropic's and Ollama's APIs
    Serve(serve::Args),
    /// Compute embeddings of texts, or rerank them for a query
    Embed(embed::Args),
    /// List the models on this machine, with Ollama's and LM Studio's
    #[command(visible_alias = "ls")]
    List(library::list::Args),
    /// Describe a model, and say whether Dwell can run it
    Show(library::show::Args),
    /// Download a model from Hugging Face, or update it
    Pull(library::pull::Args),
    /// Remove a downloaded model
    Rm(library::remove::Args),
    /// Estimate a model's memory use and speed, without loading it
    Plan(plan::Args),
    /// Benchmark prefill and decode speed, like llama-bench
    Bench(bench::Args),
    /// Measure perplexity on a text file, like llama-perplexity
    Perplexity(perplexity::Args),
    /// Check the CPU, GPU, driver and NVRTC, and say how to fix what is missing
    Doctor,
    /// Inspect a model's compute graph and check its kernels (for developers)
    #[command(subcommand)]
    Circuit(circuit::Command),
    /// Print a shell completion script
    Completions(completions::Args),
}

fn parse() -> Cli {
    if let Ok(cli) = Cli::try_parse() {
        return cli;
    }
    // Only a line that was refused: in any other, these words are values, such as a system prompt.
    let words = foreign_flags::translate(std::env::args_os().collect()).unwrap_or_else(|message| {
        progress::error(&message);
        std::process::exit(2)
    });
    Cli::try_parse_from(&words).unwrap_or_else(|error| {
        // clap's errors quote the arguments, which may be file names from a shell's `*`, so it gets those escaped.
        let escaped = words.iter().map(|word| escape_for(&std::io::stderr(), word.display()));
        let mut error = Cli::try_parse_from(escaped).err().unwrap_or(error);
        let sides = [ContextKind::InvalidArg, ContextKind::PriorArg].map(|side| error.get(side));
        if sides.contains(&Some(&ContextValue::String("[PROMPT]...".into()))) {
            let tip = "after --model the prompt is one argument, so put it in quotes";
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error.exit()
    })
}

/// Runs the program on the arguments of this process.
pub fn main() -> ExitCode {
    let outcome = match parse().command {
        Command::Run(args) => run::run(&args),
        Command::Chat(args) => chat::run(&args),
        Command::Serve(args) => serve::run(args),
        Command::Embed(args) => embed::run(&args),
        Command::List(args) => library::list::run(&args),
        Command::Show(args) => library::show::run(&args),
        Command::Pull(args) => library::pull::run(&args),
        Command::Rm(args) => library::remove::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Perplexity(args) => perplexity::run(&args),
        Command::Doctor => doctor::run(),
        Command::Circuit(command) => circuit::run(&command),
        Command::Completions(args) => completions::run(&args, Cli::command()),
    };
    match outcome {
        Ok(()) | Err(Failure::BrokenPipe) => ExitCode::SUCCESS,
        Err(Failure::Error(message)) => {
            progress::error(&message);
            ExitCode::FAILURE
        }
    }
}
