//! The CUDA kernels' text. It is the same for every image and setting, so it is compiled once for each kind of GPU.

use std::fmt::Display;

use dwell_runtime::Source;

use super::abi;
use crate::block::{CODEBOOKS, MEL_BETWEEN_RUNS, MEL_STEPS, U_CODES};
use crate::jpeg::ZIGZAG;
use crate::transform::{IDCT_FACTORS, LIFTING, Sample};

macro_rules! files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("cuda/", $name))),*)
    };
}

const FILES: &str = files!(
    "common.cu",
    "huffman.cu",
    "idct.cu",
    "upsample.cu",
    "picture.cu",
    "wavelet.cu",
    "quantize.cu",
    "psnr.cu",
    "streams.cu",
    "cleanup.cu",
    "compact.cu"
);

const OPTIONS: [&str; 5] = [
    "--std=c++17",
    "--device-as-default-execution-space",
    // The CPU fuses nothing.
    "--fmad=false",
    // NVVM's default way of inferring address spaces does not always finish, in NVRTC 12.8 and 13.0.
    "-Xnvvm=-Xopt",
    "-Xnvvm=-mem-space-alg=1",
];

/// The text of one kernel, so that all can be compiled side by side. The others are templates in it, and unused.
pub(crate) fn source(kernel: &str) -> Source {
    let signature = format!(" {kernel}(");
    let line = |line: &str| match line.strip_prefix("extern \"C\"") {
        Some(rest) if !rest.contains(&signature) => format!("template <int>{rest}\n"),
        _ => format!("{line}\n"),
    };
    let lifting = list(LIFTING.map(|factor| format!("{factor:?}f")));
    let [low, high] = f32::GAINS;
    let parts = [
        abi::CONSTANTS.map(|(name, value)| format!("[[maybe_unused]] constexpr int {name} = {value};\n")).concat(),
        format!("constexpr unsigned long long MEL_BETWEEN_RUNS = {MEL_BETWEEN_RUNS};\n"),
        format!("[[maybe_unused]] constexpr float LOW_GAIN = {low:?}f, HIGH_GAIN = {high:?}f;\n"),
        format!("inline float lifting_factor(int step) {{ const float all[] = {lifting}; return all[step]; }}\n"),
        table("float IDCT_FACTORS", IDCT_FACTORS.map(|factor| format!("{factor:?}f"))),
        table("unsigned char ZIGZAG", ZIGZAG),
        table("unsigned short CODEBOOKS", CODEBOOKS.iter().flat_map(|book| &book[..2048])),
        table("unsigned U_CODES", U_CODES),
        table("unsigned MEL_STEPS", MEL_STEPS.as_flattened()),
        abi::declarations(),
        FILES.lines().map(line).collect(),
    ];
    OPTIONS.into_iter().fold(Source::new(format!("{kernel}.cu"), parts.concat()), Source::option)
}

fn list(values: impl IntoIterator<Item: Display>) -> String {
    format!("{{{}}}", values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(","))
}

fn table(declaration: &str, values: impl IntoIterator<Item: Display>) -> String {
    format!("[[maybe_unused]] __device__ const {declaration}[] = {};\n", list(values))
}
