//! `dwell doctor`: checks the CPU, the GPUs, their drivers and NVRTC.

use std::env;
use std::fmt::Display;

use dwell_engine::DeviceChoice;
use dwell_kernels::cpu::Level;
use dwell_model::Hub;
use dwell_runtime::{Compiler, Device, Engine, Error, Fabric};

use crate::options::DEFAULT_MODEL;
use crate::output::{self, Result};
use crate::units::{bytes, count};

/// What was found, or else what is wrong, with its `help:` line.
type Check = std::result::Result<String, String>;

pub(crate) fn run() -> Result {
    row("dwell", Ok(env!("CARGO_PKG_VERSION").into()))?;
    row("CPU", describe(Device::open(Engine::Cpu, 0)))?;
    row("CPU kernels", Level::detect().map(|level| level.name().into()).map_err(text))?;

    let driver = Fabric::resolve().and_then(|fabric| Ok((fabric.driver_version()?, fabric.gpus()?.len())));
    row("driver", driver.as_ref().map(|((major, minor), _)| format!("CUDA {major}.{minor}")).map_err(text))?;
    let mut first_gpu = None;
    // With a driver but no GPU, opening the first one says why.
    for ordinal in 0..driver.map_or(0, |(_, cards)| cards.max(1)) {
        let device = Device::open(Engine::Gpu, ordinal);
        if ordinal == 0 {
            first_gpu = device.as_ref().ok().map(|device| device.info().name.clone());
        }
        row(&format!("cuda:{ordinal}"), describe(device))?;
    }

    let compiler = Compiler::find();
    let version =
        |found: &Compiler| format!("{}.{} at {}", found.version().0, found.version().1, found.path().display());
    row("NVRTC", compiler.as_ref().map(version).map_err(text))?;
    if let Ok(compiler) = &compiler {
        let folder = compiler.cache_directory().map(|folder| folder.display().to_string());
        row(
            "kernel cache",
            folder.ok_or_else(|| "there is no home folder\nhelp: export DWELL_CACHE=/some/folder".into()),
        )?;
    }
    let api = if Engine::PORTABLE == Engine::Metal { "metal" } else { "vulkan" };
    match Fabric::resolve().and_then(|fabric| fabric.portable_gpus(Engine::PORTABLE)) {
        // With none, opening the first one says why.
        Ok(gpus) => (0..gpus.len().max(1)).try_for_each(|ordinal| {
            row(&format!("{api}:{ordinal}"), describe(Device::open(Engine::PORTABLE, ordinal)))
        })?,
        Err(error) => row(api, Err(text(error)))?,
    }
    row("default model", default_model())?;

    let instead = || DeviceChoice::instead_of_cuda().map(|gpu| format!("{} as {api}:0", gpu.info().name));
    output::line(match first_gpu.filter(|_| compiler.is_ok()).or_else(instead) {
        Some(name) => format!("\n`dwell run` will use {name}; `dwell plan` shows how a model fits it."),
        None => "\n`dwell run` will use the CPU.".into(),
    })
}

fn row(name: &str, check: Check) -> Result {
    let (mark, detail) = check.map_or_else(|problem| ("missing", problem), |found| ("ok", found));
    output::line(format_args!("{mark:<8} {name:<14} {}", detail.replace('\n', &format!("\n{:24}", ""))))
}

fn describe(device: std::result::Result<Device, Error>) -> Check {
    let device = device.map_err(text)?;
    let info = device.info();
    let processors = match (info.compute_capability, &info.portable) {
        (Some((major, minor)), _) => format!("sm_{major}{minor}, {}", count(info.processors, "SM")),
        (_, Some(gpu)) => format!("{} {}", format!("{:?}", gpu.kind).to_lowercase(), gpu.driver).trim_end().into(),
        _ => count(info.processors, "thread"),
    };
    let free = device.free_memory().map_err(text)?;
    Ok(format!("{}, {processors}, {} free of {}", info.name, bytes(free as f64), bytes(info.total_memory as f64)))
}

fn default_model() -> Check {
    let offline =
        Hub::from_variables(&|name| if name == "HF_HUB_OFFLINE" { Some("1".into()) } else { env::var_os(name) });
    match offline.locate(DEFAULT_MODEL, &mut |_| {}) {
        Ok(path) => Ok(path.display().to_string()),
        Err(_) => Err(format!("{DEFAULT_MODEL} is not in the cache\nhelp: `dwell run \"Hello\"` downloads it")),
    }
}

fn text(error: impl Display) -> String {
    error.to_string()
}
