//! Records which experts a model chooses on real text, and replays that against cache policies.
//!
//! `cargo run --release -p dwell-engine --example replay_routing -- MODEL TEXT...` prints the figures of
//! `docs/internals/offloading.md`. If `SAVE_ROUTING` names a file, it also gets the choices, as tests replay them.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use dwell_circuit::internal::StageKind;
use dwell_exec::{Capacity, CpuExecutor, Executor, PAGE_TOKENS, Program, Row, Step};
use dwell_experts::{Cache, Layer, Misses, Placer};
use dwell_model::Checkpoint;
use dwell_runtime::{Device, Engine};
use dwell_text::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The most tokens taken from each text.
const TOKENS: usize = 512;
const PERCENTS: [usize; 5] = [10, 25, 33, 50, 75];
const HALF_LIVES: [f32; 7] = [2.0, 4.0, 8.0, 16.0, 32.0, 128.0, f32::INFINITY];

/// The size of an expert and the rate of the CPU beside a simulated GPU.
const EXPERT_BYTES: usize = 3_000_000;
const CPU_RATE: f64 = 48e9;

/// A layer, and the experts that one token chose in it.
type Choice = (usize, Vec<u32>);

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [model, texts @ ..] = &arguments[..] else { return Err("usage: replay_routing MODEL TEXT...".into()) };
    let checkpoint = Checkpoint::open(&dwell_model::locate(model, &mut |_| {})?)?;
    let (program, tokenizer) = (Arc::new(Program::load(&checkpoint, None)?), Tokenizer::load(&checkpoint)?);
    let mut trace = Vec::new();
    for text in texts {
        let tokens = tokenizer.encode(&fs::read_to_string(text)?, true)?;
        trace.extend(record(&program, &tokens[..tokens.len().min(TOKENS)])?);
    }
    let top_k = trace.first().ok_or("it takes a mixture of experts, and at least one text")?.1.len();
    let experts = program.weights().iter().map(|weight| weight.matrices.len()).max().unwrap_or(0);
    if let Some(path) = env::var_os("SAVE_ROUTING") {
        let word = |(_, chosen): &Choice| chosen.iter().map(|&expert| 1_u32.checked_shl(expert)).sum::<Option<u32>>();
        let words = trace.iter().map(word).collect::<Option<Vec<_>>>().ok_or("a saved layer has at most 32 experts")?;
        fs::write(path, Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes)))?;
    }
    // Slots are all of one size here, since only then is the optimum known.
    let layers = vec![Layer { experts, top_k, bytes: 1 }; trace.iter().map(|choice| choice.0 + 1).max().unwrap_or(0)];

    println!("{} tokens, {} layers, {top_k} of {experts} experts\n", trace.len() / layers.len(), layers.len());
    println!("| policy |{}", PERCENTS.map(|percent| format!(" {percent}% |")).concat());
    println!("| --- |{}", " --- |".repeat(PERCENTS.len()));
    let row = |name: &str, hits: &dyn Fn(usize) -> usize| {
        let slots = PERCENTS.map(|percent| (layers.len() * experts * percent / 100).max(top_k));
        let rates = slots.map(|slots| 100.0 * hits(slots) as f64 / (trace.len() * top_k) as f64);
        println!("| {name} |{}", rates.map(|rate| format!(" {rate:.1} |")).concat());
    };
    row("LRU", &|slots| replay_ranked(&trace, slots, |time, _| time));
    for half_life in HALF_LIVES {
        row(&format!("frequency, half-life {half_life}"), &|slots| replay(&trace, &layers, slots, half_life));
    }
    let next_use = |time: usize, expert: u32| {
        (time..trace.len()).step_by(layers.len()).skip(1).find(|&later| trace[later].1.contains(&expert))
    };
    let soonest = |time, expert| next_use(time, expert).map_or(0, |later| trace.len() - later);
    row("optimum", &|slots| replay_ranked(&trace, slots, soonest));
    for bus in [CPU_RATE, CPU_RATE / 4.0] {
        let name = format!("a GPU, with a bus of {} GB/s", bus / 1e9);
        row(&name, &|slots| replay_on_gpu(&trace, &layers, slots, bus));
    }
    Ok(())
}

/// The choices for a text, in the order that decoding would make them: token by token, and layer by layer.
fn record(program: &Arc<Program>, tokens: &[u32]) -> Result<Vec<Choice>> {
    let capacity = Capacity { rows: TOKENS, outputs: 1, sequences: 1, context: TOKENS, pages: TOKENS / PAGE_TOKENS };
    let mut executor = CpuExecutor::new(Arc::clone(program), &Device::open(Engine::Cpu, 0)?, capacity)?;
    executor.map_pages(0, 0, &Vec::from_iter(0..capacity.pages as u32))?;
    let rows: Vec<_> = (0..).zip(tokens).map(|(position, &token)| Row { token, position, sequence: 0 }).collect();
    let mut by_token = vec![Vec::new(); tokens.len()];
    for (index, stage) in program.stages().iter().enumerate() {
        executor.run_stages(Step::new(&rows, &[]), index..index + 1)?;
        let StageKind::Gate(gate) = &stage.kind else { continue };
        let Some(route) = gate.route else { continue };
        for (layers, chosen) in
            by_token.iter_mut().zip(executor.read_edge(route.experts, rows.len())?.chunks(route.top_k))
        {
            layers.push((layers.len(), chosen.iter().map(|&expert| expert as u32).collect()));
        }
    }
    Ok(by_token.concat())
}

/// The hits of Dwell's own cache.
fn replay(trace: &[Choice], layers: &[Layer], slots: usize, half_life: f32) -> usize {
    let mut cache = Cache::with_half_life(layers, slots, half_life).expect("there are slots for one token");
    for (layer, experts) in trace {
        cache.observe(*layer, experts);
        cache.request(*layer, experts.iter().copied());
        cache.next_group();
    }
    cache.counts().hits as usize
}

/// The hits of a GPU's cache, which gains only those misses that are fetched.
fn replay_on_gpu(trace: &[Choice], layers: &[Layer], slots: usize, bus: f64) -> usize {
    let layers: Vec<_> = layers.iter().map(|&layer| Layer { bytes: EXPERT_BYTES, ..layer }).collect();
    let mut placer = Placer::new(&layers, slots * EXPERT_BYTES, layers[0].experts * EXPERT_BYTES, Misses::Shared);
    let time = |experts: usize, rate: f64| Duration::from_secs_f64(2e-5 + (experts * EXPERT_BYTES) as f64 / rate);
    for (layer, experts) in trace {
        let assigned = placer.assign(*layer, experts, true);
        let (gpu, cpu) = (time(assigned.fetches.len(), bus), time(assigned.on_cpu.len(), CPU_RATE));
        placer.learn(gpu, cpu);
    }
    placer.counts().hits as usize
}

/// The hits of a cache that ranks an expert each time that it is used, and evicts the lowest that is not in use.
fn replay_ranked(trace: &[Choice], slots: usize, rank: impl Fn(usize, u32) -> usize) -> usize {
    let (mut held, mut hits) = (Vec::<(usize, usize, u32)>::new(), 0);
    for (time, (layer, experts)) in trace.iter().enumerate() {
        let before = held.len();
        held.retain(|(_, of, expert)| of != layer || !experts.contains(expert));
        hits += before - held.len();
        held.sort_by_key(|&(rank, ..)| std::cmp::Reverse(rank));
        held.truncate(slots - experts.len());
        held.extend(experts.iter().map(|&expert| (rank(time, expert), *layer, expert)));
    }
    hits
}
