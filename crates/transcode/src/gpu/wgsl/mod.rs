//! The kernels for Vulkan and Metal: their text, their tables, and how they take the arguments of CUDA's.

use bytemuck::cast_slice;
use dwell_runtime::Argument::{Buffer as Whole, BufferAt, BufferRange, Bytes, U32};
use dwell_runtime::{Argument, Buffer, Device, Module, PortableInfo, Result};

use super::abi;
use crate::block::{CODEBOOKS, MEL_BETWEEN_RUNS, MEL_STEPS, U_CODES};
use crate::jpeg::ZIGZAG;
use crate::transform::{IDCT_FACTORS, LIFTING, Sample};

const FILES: [&str; 11] = [
    include_str!("common.wgsl"),
    include_str!("huffman.wgsl"),
    include_str!("idct.wgsl"),
    include_str!("upsample.wgsl"),
    include_str!("picture.wgsl"),
    include_str!("wavelet.wgsl"),
    include_str!("quantize.wgsl"),
    include_str!("psnr.wgsl"),
    include_str!("streams.wgsl"),
    include_str!("cleanup.wgsl"),
    include_str!("compact.wgsl"),
];

/// In a workgroup. Every driver allows this many, whatever registers a kernel takes.
pub(super) const MAX_THREADS: u32 = 256;
/// The bits that one thread may decode as it guesses, before the picture is left to the CPU. It is an eighth of
/// CUDA's, for a slow GPU's watchdog.
const PATIENCE: u32 = 1 << 21;
/// Added to a pointer into host memory.
const HOST: u32 = 1 << 31;

/// Each table's name and words. WGSL would copy a constant array into each thread that indexes it.
fn tables() -> [(&'static str, Vec<u32>); 5] {
    [
        ("IDCT_FACTORS", IDCT_FACTORS.map(f32::to_bits).into()),
        ("ZIGZAG", ZIGZAG.iter().map(|&at| at as u32).collect()),
        ("CODEBOOKS", CODEBOOKS.iter().flat_map(|book| &book[..2048]).map(|&entry| entry.into()).collect()),
        ("U_CODES", U_CODES.into()),
        ("MEL_STEPS", MEL_STEPS.as_flattened().into()),
    ]
}

/// The text of all the kernels.
pub(crate) fn source() -> String {
    let own = [("MAX_THREADS", MAX_THREADS), ("PATIENCE", PATIENCE), ("HOST", HOST)];
    let mut end = 0;
    let places = tables().map(|(name, words)| {
        end += words.len() as u32;
        (name, end - words.len() as u32)
    });
    let constants = abi::CONSTANTS.into_iter().chain(own).chain(places).chain(abi::word_offsets());
    let ([low, high], [a, b, c, d]) = (f32::GAINS, LIFTING);
    [
        constants.map(|(name, value)| format!("const {name} = {value}u;\n")).collect(),
        format!("const MEL_BETWEEN_RUNS = vec2({}u, {}u);\n", MEL_BETWEEN_RUNS as u32, MEL_BETWEEN_RUNS >> 32),
        format!("const LOW_GAIN = {low:?}f;\nconst HIGH_GAIN = {high:?}f;\n"),
        format!("const LIFTING = vec4f({a:?}f, {b:?}f, {c:?}f, {d:?}f);\n"),
        FILES.concat(),
    ]
    .concat()
}

pub(super) struct Wgsl {
    pub(super) module: Module,
    tables: Buffer,
    max_binding_bytes: usize,
}

impl Wgsl {
    pub(super) fn load(device: &Device, info: &PortableInfo) -> Result<Self> {
        let words = tables().map(|(_, words)| words).concat();
        let tables = device.allocate(4 * words.len())?;
        tables.write(0, cast_slice(&words))?;
        let module = device.load_wgsl("transcode.wgsl", &source())?;
        Ok(Self { module, tables, max_binding_bytes: info.max_binding_bytes })
    }

    /// The bindings of `common.wgsl`, and then each of a CUDA kernel's arguments as a word. Its pointers are into
    /// `memory` and at most one other buffer, and its only structure is the Shape, which is at `shape` in `memory`.
    pub(super) fn arguments<'a>(
        &'a self,
        memory: &'a Buffer,
        shape: usize,
        arguments: &[Argument<'a>],
    ) -> Vec<Argument<'a>> {
        let mut host = memory;
        let mut pointer = |buffer: &'a Buffer, offset: usize| {
            let is_host = !std::ptr::eq(buffer, memory);
            if is_host {
                host = buffer;
            }
            U32((offset / 4) as u32 + if is_host { HOST } else { 0 })
        };
        let word = |&argument| match argument {
            Whole(buffer) => pointer(buffer, 0),
            BufferAt(buffer, offset) => pointer(buffer, offset),
            Bytes(_) => pointer(memory, shape),
            value => value,
        };
        let words: Vec<_> = arguments.iter().map(word).collect();
        let bind = |buffer: &'a Buffer| BufferRange(buffer, 0, buffer.len().min(self.max_binding_bytes));
        [memory, memory, host, &self.tables].map(bind).into_iter().chain(words).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::gpu::commands::KERNELS;

    #[test]
    fn every_kernel_translates_to_metal() {
        let translated = dwell_runtime::internal::translate_to_metal("transcode.wgsl", &super::source());
        let translated = translated.unwrap_or_else(|error| panic!("{error:?}"));
        assert_eq!(translated.len(), KERNELS.len());
        for kernel in KERNELS {
            assert!(translated.iter().any(|text| text.contains(&format!("kernel void {kernel}("))), "{kernel}");
        }
    }
}
