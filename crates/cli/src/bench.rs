//! `dwell bench`: prefill and decode speed.

use std::path::PathBuf;

use dwell_engine::{Engine, ExecutorChoice, Speculation, Task, Test};
use serde_json::json;

use crate::options::{DecodeOptions, DraftOptions, ModelOptions, non_negative, positive, sequences};
use crate::output::{self, Failure, Result};
use crate::profile::Trace;
use crate::units::count;
use crate::{experts, progress};

const EXAMPLES: &str = "\
Examples:
  dwell bench -m model.gguf
  dwell bench -m model.gguf -p 512,4096 -n 0 --json
  dwell bench -m model.gguf -p 0 --sequences 8
  dwell bench -m model.gguf -p 0 --accept 0.8
  dwell bench -m model.gguf -p 0 -d 0,8192 --profile trace.json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(mut_arg("draft", |arg| arg.requires("accept")), mut_arg("draft_tokens", |arg| arg.requires("accept")))]
pub(crate) struct Args {
    /// Prompt lengths for the prefill test (pp); 0 skips it
    #[arg(short, long, value_name = "N,..", default_value = "512")]
    #[arg(value_delimiter = ',', value_parser = non_negative::<usize>)]
    prompt: Vec<usize>,
    /// Tokens to generate in the decode test (tg); 0 skips it
    #[arg(short = 'n', long, value_name = "N,..", default_value = "128")]
    #[arg(value_delimiter = ',', value_parser = non_negative::<usize>)]
    decode: Vec<usize>,
    /// Tokens already in the context when a test starts
    #[arg(short, long, value_name = "N,..", default_value = "0")]
    #[arg(value_delimiter = ',', value_parser = non_negative::<usize>)]
    depth: Vec<usize>,
    /// Sequences to decode in parallel; tokens/s is their total
    #[arg(long, value_name = "N", default_value = "1", value_parser = sequences)]
    sequences: usize,
    /// Repetitions of each test
    #[arg(short, long, value_name = "N", default_value = "5", value_parser = positive)]
    runs: usize,
    /// Print one line of JSON per test
    #[arg(long)]
    json: bool,
    /// Also profile each test: write a Chrome trace to FILE, and print a summary
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Simulate speculative decoding: accept each drafted token with probability P, until the first miss
    #[arg(long, value_name = "P", value_parser = probability, conflicts_with = "profile")]
    accept: Option<f64>,
    #[command(flatten)]
    drafts: DraftOptions,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    device: DecodeOptions,
}

fn probability(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a number from 0 to 1")
}

pub(crate) fn run(args: &Args) -> Result {
    let tests = args.prompt.iter().copied().map(Test::Prefill).chain(args.decode.iter().copied().map(Test::Decode));
    let tests: Vec<Test> = tests.filter(|test| test.tokens() > 0).collect();
    let Some(longest) = tests.iter().map(|test| test.tokens()).max() else {
        return Err(Failure::Error("there is nothing to measure: -p and -n are both 0".into()));
    };
    args.device.check()?;
    let mut trace = args.profile.as_deref().map(Trace::create).transpose()?;
    let model = args.model.open()?;
    model.task().check(Task::Generate)?;
    let context = longest.saturating_add(args.depth.iter().copied().max().unwrap_or(0));
    let builder = Engine::builder(&model).context(context).sequences(args.sequences);
    let builder = builder.speculate(args.accept.map_or(Speculation::Off, |_| Speculation::Auto));
    let mut engine = args.device.load(args.drafts.apply(builder, args.drafts.open(&args.model.load)?.as_ref()))?;
    let engine_executor = engine.executor();
    // The megakernel decodes only a single sequence.
    let executor = |test| match test {
        Test::Decode(_) if args.sequences == 1 => engine_executor,
        _ => ExecutorChoice::Batch,
    };
    trace.iter_mut().for_each(|trace| trace.measure_bandwidth(&engine));

    if !args.json {
        progress::note(format_args!(
            "{} on {}, {}",
            args.model.name(),
            engine.device(),
            count(args.sequences, "sequence")
        ));
        output::line(format_args!(
            "{:<8} {:>7} {:>11}   {:<8} {:>8}  executor",
            "test", "depth", "tokens/s", "spread", "GB/s"
        ))?;
    }
    let cases = || args.depth.iter().flat_map(|&depth| tests.iter().map(move |&test| (test, depth)));
    for (test, depth) in cases() {
        let speed = match args.accept {
            Some(acceptance) => engine.benchmark_speculation(test, depth, args.runs, acceptance)?,
            None => engine.benchmark(test, depth, args.runs)?,
        };
        if args.json {
            output::line(json!({
                "test": test.to_string(),
                "depth": depth,
                "sequences": args.sequences,
                "tokens_per_second": speed.tokens_per_second,
                "stddev": speed.deviation,
                "samples": speed.samples,
                "bytes_per_second": speed.bytes_per_second,
                "simulated_acceptance": args.accept,
                "tokens_per_step": speed.tokens_per_step,
                "experts": experts::json(&engine, speed.experts),
                "model": args.model.name(),
                "device": engine.device(),
                "executor": executor(test).to_string(),
            }))?;
        } else {
            let (mean, deviation, gigabytes) = (speed.tokens_per_second, speed.deviation, speed.bytes_per_second / 1e9);
            let experts = speed.experts.map(|counts| format!("     {}", experts::summary(counts))).unwrap_or_default();
            let simulated = args.accept.filter(|_| matches!(test, Test::Decode(_)));
            let simulated = simulated.map(|_| format!("     simulated: {:.2} tokens a step", speed.tokens_per_step));
            let experts = experts + &simulated.unwrap_or_default();
            output::line(format_args!(
                "{test:<8} {depth:>7} {mean:>11.2} ± {deviation:<8.2} {gigabytes:>8.2}  {}{experts}",
                executor(test)
            ))?;
        }
    }
    if let Some(trace) = &mut trace {
        for (test, depth) in cases() {
            trace.add(&format!("{test} at depth {depth}"), engine.profile(test, depth)?);
        }
    }
    trace.map_or(Ok(()), Trace::finish)
}
