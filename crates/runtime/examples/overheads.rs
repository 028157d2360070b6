//! Measures what the runtime adds to a kernel's own time, on the CPU and on the first GPU of each API.

use std::time::{Duration, Instant};

use dwell_runtime::{Argument, Compiler, Device, Engine, Kernel, PreparedGpu, Result, Source};

const CHAIN: usize = 300;
const BUSY: &str = r#"
__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}
extern "C" __global__ void busy(unsigned microseconds) {
    if (microseconds) for (auto start = now(); now() - start < 1000ull * microseconds;) {}
}"#;
/// WGSL has no clock. Its launches wait for each other only if they can write the same memory.
const IDLE: &str = "
@group(0) @binding(0) var<storage, read_write> word: u32;
var<immediate> microseconds: u32;
@compute @workgroup_size(32) fn idle() { if microseconds > 0 { word = 1; } }";

fn main() -> Result<()> {
    let busy = Kernel::host("busy", |block| {
        if let microseconds @ 1.. = block.u32(0) {
            let end = Instant::now() + Duration::from_micros(microseconds.into());
            while Instant::now() < end {}
        }
    });
    measure(&Device::open(Engine::Cpu, 0)?, &busy, &[0, 5, 20])?;
    match Device::open(Engine::Gpu, 0) {
        Ok(gpu) => {
            let (compiler, target) = (Compiler::find()?, gpu.info().compute_capability.unwrap_or_default());
            println!("NVRTC {:?} at {}", compiler.version(), compiler.path().display());
            let busy = gpu.load(&compiler.compile(&Source::new("busy.cu", BUSY), target)?)?.kernel("busy")?;
            measure(&gpu, &busy, &[0, 5, 20])?;
        }
        Err(error) => eprintln!("skipping CUDA: {error}"),
    }
    match Device::open(Engine::PORTABLE, 0) {
        Ok(gpu) => measure(&gpu, &gpu.load_wgsl("idle.wgsl", IDLE)?.kernel("idle")?, &[0])?,
        Err(error) => eprintln!("skipping Vulkan or Metal: {error}"),
    }
    Ok(())
}

fn measure(device: &Device, busy: &Kernel, durations: &[u32]) -> Result<()> {
    let (queue, blocks) = (device.queue()?, device.info().processors as u32);
    let word = device.allocate(4)?;
    println!("{device:?}, {blocks} blocks a kernel");
    let report = |what: &str, time: Duration| println!("  {what:<44}{:>8.2} us", time.as_secs_f64() * 1e6);
    for &microseconds in durations {
        let mut arguments = vec![Argument::U32(microseconds)];
        arguments.extend(device.info().portable.is_some().then_some(Argument::Buffer(&word)));
        // SAFETY: the kernel uses no memory.
        let (kernel, chain, profiled) = unsafe {
            let kernel = queue.prepare(busy, [blocks, 1, 1], [32, 1, 1], &arguments)?;
            let (links, labels) = (vec![(kernel.clone(), true); CHAIN], vec![String::new(); CHAIN]);
            (kernel, queue.prepare_batch(&links)?, queue.prepare_profiled_batch(&links, &labels)?)
        };
        if microseconds == 0 {
            report("empty kernel, dispatch and wait", round_trip(&kernel)?);
        }
        report(&format!("{microseconds} us kernel, in a chain of {CHAIN}"), round_trip(&chain)? / CHAIN as u32);
        // SAFETY: the kernel uses no memory.
        let profile = unsafe { profiled.run().and_then(|_| profiled.run()) }?;
        let spans = profile.spans.iter().map(|span| span.duration).collect();
        report(&format!("{microseconds} us kernel, as a profile reports it"), median(spans));
    }
    Ok(())
}

fn round_trip(command: &PreparedGpu) -> Result<Duration> {
    let once = |_| {
        let start = Instant::now();
        // SAFETY: the command uses no memory.
        unsafe { command.dispatch() }?.wait().map(|()| start.elapsed())
    };
    (0..51).map(once).collect::<Result<_>>().map(median)
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
