//! The runtime's errors.

use crate::Engine;

/// The result of a runtime call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

fn driver_help() -> &'static str {
    match std::env::consts::OS {
        "windows" => "install NVIDIA's driver, 528 or later; then check that `nvidia-smi` works",
        "macos" => "macOS has no CUDA, so use the CPU",
        _ => {
            "install driver 525 or later (on Ubuntu, `sudo ubuntu-drivers install`), or give a container `--gpus all`; \
             then check that `nvidia-smi` works"
        }
    }
}

/// An error of the runtime. It displays as one line, followed by a `help:` line where the user can act.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields mean")]
pub enum Error {
    /// The NVIDIA driver is not installed, or does not start.
    #[error("no usable NVIDIA driver: {reason}\nhelp: {}", driver_help())]
    #[non_exhaustive]
    DriverMissing { reason: String },

    /// The NVIDIA driver predates CUDA 12.
    #[error(
        "the NVIDIA driver supports CUDA {}.{}, but 12.0 is needed\nhelp: {}",
        version.0, version.1, driver_help()
    )]
    #[non_exhaustive]
    DriverTooOld { version: (u32, u32) },

    /// No device has this ordinal.
    #[error("there is no {engine} {ordinal}: {count} found\nhelp: {}", no_device_help(*engine, *count))]
    #[non_exhaustive]
    NoDevice { engine: Engine, ordinal: usize, count: usize },

    /// The GPU is older than sm_80.
    #[error(
        "{name} is an sm_{}{} card, but sm_80 (Ampere) or later is needed\nhelp: use the CPU or a newer card",
        compute_capability.0, compute_capability.1
    )]
    #[non_exhaustive]
    UnsupportedDevice { name: String, compute_capability: (u32, u32) },

    /// NVRTC 12 or 13 was not found, or does not load.
    #[error("no usable NVRTC, the compiler of GPU kernels: {reason}\nhelp: {help}")]
    #[non_exhaustive]
    CompilerMissing { reason: String, help: String },

    /// NVRTC is too new for the driver, or does not know the GPU.
    #[error("NVRTC {}.{} {reason}\nhelp: {help}", version.0, version.1)]
    #[non_exhaustive]
    CompilerIncompatible { version: (u32, u32), reason: String, help: String },

    /// NVRTC, or a Vulkan or Metal device, refused a source. The message shows the first error, and `log` holds all of them.
    #[error("{name} does not compile: {}", first_error(log))]
    #[non_exhaustive]
    Compile { name: String, log: String },

    /// A module has no kernel of this name.
    #[error("{module} has no kernel named {name}\nhelp: declare it `extern \"C\" __global__`, or `@compute` in WGSL")]
    #[non_exhaustive]
    NoKernel { module: String, name: String },

    /// An allocation failed. A library that keeps a budget of its own may give this too.
    #[error("cannot allocate {len} bytes of {memory} memory\nhelp: ask for less, or close programs that hold some")]
    OutOfMemory { memory: &'static str, len: usize },

    /// A range does not lie inside its buffer.
    #[error("{len} bytes at offset {offset} do not fit in a buffer of {buffer_len} bytes")]
    #[non_exhaustive]
    OutOfRange { offset: usize, len: usize, buffer_len: usize },

    /// A copy or fill has no bytes.
    #[error("a copy or fill must cover at least one byte")]
    EmptyRange,

    /// A copy's source and destination share bytes.
    #[error("a copy of {len} bytes from offset {source_offset} to offset {destination_offset} overlaps itself")]
    #[non_exhaustive]
    Overlap { destination_offset: usize, source_offset: usize, len: usize },

    /// A buffer, kernel or command was given to a device that cannot use it.
    #[error("{what} does not belong to {device}\nhelp: make it on that device; `Fabric::allocate` shares a buffer")]
    #[non_exhaustive]
    WrongDevice { what: String, device: String },

    /// A launch shape, an argument list or another parameter is not valid.
    #[error("{0}")]
    Invalid(String),

    /// A host kernel panicked. The rest of its batch was skipped.
    #[error("kernel {kernel} panicked: {message}")]
    #[non_exhaustive]
    KernelPanicked { kernel: String, message: String },

    /// A driver call failed, or reported an earlier kernel's fault.
    #[error("{call} failed with CUDA error {code}: {description}")]
    #[non_exhaustive]
    Cuda { call: &'static str, code: i32, description: &'static str },

    /// A Vulkan or Metal device was reset, removed or ran out of memory as it worked. All that was made on it is useless.
    #[error("{device} was lost: {reason}\nhelp: start again; if it recurs, update the driver or use the CPU")]
    #[non_exhaustive]
    DeviceLost { device: String, reason: String },

    /// The operating system refused something.
    #[error("cannot {action}: {reason}")]
    #[non_exhaustive]
    System { action: &'static str, reason: String },
}

fn no_device_help(engine: Engine, count: usize) -> &'static str {
    match (engine, count) {
        (Engine::Gpu, 0) => "check that `nvidia-smi` lists a card, and that CUDA_VISIBLE_DEVICES does not hide it",
        (Engine::Vulkan, 0) if Engine::PORTABLE == Engine::Metal => "macOS has no Vulkan, so use Metal",
        (Engine::Metal, 0) if Engine::PORTABLE == Engine::Vulkan => "only macOS has Metal, so use Vulkan",
        (Engine::Vulkan, 0) => {
            "install the GPU's Vulkan driver (on Debian or Ubuntu, mesa-vulkan-drivers for AMD and Intel); then check \
             that `vulkaninfo --summary` lists it"
        }
        _ => "devices are numbered from 0",
    }
}

fn first_error(log: &str) -> &str {
    log.lines().find(|line| line.contains("error")).or_else(|| log.lines().next()).unwrap_or("no reason given")
}
