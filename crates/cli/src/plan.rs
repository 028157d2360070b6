//! `dwell plan`: where a model would go, and how fast it would decode.

use dwell_engine::{Engine, EngineBuilder, GpuMemory, Home, LayerPlan, Plan, Task};
use serde_json::{Value, json};

use crate::options::{DecodeOptions, ModelOptions, SpeculationOptions, positive, sequences};
use crate::output::{self, Result};
use crate::progress::Progress;
use crate::units::{bytes, count};

const EXAMPLES: &str = "\
Examples:
  dwell plan -m model.gguf
  dwell plan -m ggml-org/gpt-oss-20b-GGUF --gpu-memory 12G --ctx 16384 --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(crate) struct Args {
    /// Context size, in tokens [default: the model's maximum, up to 32768]
    #[arg(short, long, value_name = "N", value_parser = positive)]
    ctx: Option<usize>,
    /// Sequences to generate in parallel, as in `serve`
    #[arg(long, value_name = "N", default_value = "1", value_parser = sequences)]
    parallel: usize,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    device: DecodeOptions,
    #[command(flatten)]
    speculation: SpeculationOptions,
}

pub(crate) fn run(args: &Args) -> Result {
    args.device.check()?;
    let model = args.model.open_headers()?;
    let builder = args.device.apply(Engine::builder(&model).sequences(args.parallel));
    let mut progress = Progress::default();
    let open = |name| args.model.load.for_any_model().builder(name).open_headers(|event| progress.show(event));
    let draft = args.speculation.drafts.draft.as_deref().map(open).transpose()?;
    let builder = args.speculation.apply(builder, draft.as_ref());
    let plan = args.ctx.into_iter().fold(builder, EngineBuilder::context).plan(|event| progress.show(event))?;
    let (name, decodes) = (args.model.name(), model.task() == Task::Generate);
    if args.json {
        return output::line(json(&name, &plan, decodes));
    }
    show(&name, &plan)?;
    if decodes { show_speed(&plan) } else { Ok(()) }
}

/// Each part's key, its name and its size.
fn parts(memory: GpuMemory) -> [(&'static str, &'static str, u64); 7] {
    [
        ("weights", "weights", memory.weights),
        ("experts", "experts", memory.experts),
        ("transit", "experts in transit", memory.transit),
        ("kv_cache", "KV cache", memory.kv_cache),
        ("working", "working memory", memory.working),
        ("driver", "driver and margin", memory.driver),
        ("total", "in all", memory.total()),
    ]
}

/// The share of the experts that the GPU holds.
fn cached(plan: &Plan, memory: GpuMemory) -> f64 {
    match plan.layers.iter().filter(|layer| layer.home != Home::Gpu).map(|layer| layer.bytes).sum::<u64>() {
        0 => 1.0,
        all => (memory.experts as f64 / all as f64).min(1.0),
    }
}

fn json(model: &str, plan: &Plan, decodes: bool) -> Value {
    let memory = |memory| Value::from_iter(parts(memory).map(|(key, _, size)| (key, size)));
    let layer = |&LayerPlan { experts, bytes, home, .. }: &_| json!({"experts": experts, "bytes": bytes, "residency": home.as_str()});
    json!({
        "model": model,
        "device": plan.device,
        "assumed": plan.is_assumed,
        "context": plan.context,
        "step_tokens": plan.step_tokens,
        "gpu_memory": plan.gpu_memory.map(memory),
        "drafter": plan.drafter,
        "share_on_gpu": plan.gpu_memory.map(|memory| cached(plan, memory)),
        "host_memory": plan.host_memory,
        "layers": Value::from_iter(plan.layers.iter().map(layer)),
        "bus_bytes_per_second": plan.bus_rate,
        "cpu_bytes_per_second": plan.cpu_rate,
        "disk_bytes_per_second": plan.disk_rate,
        "tokens_per_second": decodes.then_some(plan.tokens_per_second),
    })
}

fn show(model: &str, plan: &Plan) -> Result {
    let Plan { device, context, step_tokens, .. } = plan;
    output::line(format_args!("{model} on {device}: a context of {context} tokens, read {step_tokens} at a time"))?;
    if let Some(memory) = plan.gpu_memory {
        output::line("\nGPU memory")?;
        for (key, name, size) in parts(memory).into_iter().filter(|&(.., size)| size > 0) {
            let share = if key == "experts" {
                format!("   {:.0}% of them", 100.0 * cached(plan, memory))
            } else {
                String::new()
            };
            output::line(format_args!("  {name:<20} {:>10}{share}", bytes(size as f64)))?;
        }
    }
    if plan.drafter > 0 {
        output::line(format_args!(
            "\nthe MTP head or draft model takes {}, with its KV cache",
            bytes(plan.drafter as f64)
        ))?;
    }
    if !plan.layers.is_empty() {
        output::line("\nexperts")?;
    }
    let mut first = 0;
    for run in plan.layers.chunk_by(|a, b| a.home == b.home) {
        let (size, last) = (bytes(run.iter().map(|layer| layer.bytes as f64).sum()), first + run.len() - 1);
        let layers = if first == last { format!("layer {first}") } else { format!("layers {first} to {last}") };
        output::line(format_args!("  {layers:<20} {size:>10}   {}", run[0].home.as_str()))?;
        first = last + 1;
    }
    if plan.layers.iter().any(|layer| layer.home == Home::Files) {
        output::line(format_args!("  {:<20} {:>10}", "cached on the host", bytes(plan.host_memory as f64)))?;
    }
    Ok(())
}

fn show_speed(plan: &Plan) -> Result {
    let speed = match plan.tokens_per_second {
        slow @ ..10.0 => format!("{slow:.1} tokens"),
        fast => count(fast.round() as usize, "token"),
    };
    output::line(format_args!("\ndecodes about {speed} a second, if tokens choose their experts at random"))?;
    for (rate, what) in
        [(plan.bus_rate, "the bus carries"), (plan.cpu_rate, "the CPU multiplies"), (plan.disk_rate, "the disk reads")]
    {
        rate.map_or(Ok(()), |rate| output::line(format_args!("  {what:<20} {:>10} a second", bytes(rate))))?;
    }
    if plan.is_assumed {
        output::line("there is no GPU here: its speed and its bus are those of a mid-range card")?;
    }
    Ok(())
}
