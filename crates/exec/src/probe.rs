//! Measures how fast this machine takes weights in, for a prediction. A loaded model measures as it runs instead.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dwell_circuit::WeightIdx;
use dwell_circuit::internal::Op;
use dwell_experts::{Rates, Reader};
use dwell_formats::Format;
use dwell_kernels::cpu::{self, Activations, Level, Matrix, Quantized, STRIP_ROWS, Workspace};
use dwell_model::Bytes;
use dwell_runtime::{Block, Device, HostBank, HostResidency, Kernel};

use crate::gpu::offload::layers::Layer;
use crate::{GpuBackend, Program, Result};

/// Larger than any processor's caches.
const BANK_BYTES: usize = 512 << 20;
const COPY_BYTES: usize = 32 << 20;
const COLUMNS: usize = 2048;
const BLOCK_STRIPS: usize = 32;
const DURATION: Duration = Duration::from_millis(200);
const DISK_DURATION: Duration = Duration::from_millis(500);
/// What a kernel that reads the host's memory reaches of the copy engine's rate.
const KERNEL_SHARE: f64 = 0.92;
/// In every format, bytes of this are ordinary numbers.
const DUMMY_BYTE: u8 = 0x31;

impl Program {
    /// The same stages over meaningless matrices, to be timed without reading the model's. They all lie in one buffer,
    /// of at most a quarter of the `free` bytes. Tables of n-grams, and any matrix too large for that, stay as they are.
    pub fn with_dummy_weights(&self, free: u64) -> Self {
        let tables = self.circuit.nodes().iter().filter(|node| matches!(node.op, Op::Ngrams(_)));
        let (tables, mut program) = (Vec::from_iter(tables.flat_map(|node| node.op.weights())), self.clone());
        let is_replaced = |weight| !self.circuit.weight(weight).is_vector && !tables.contains(&weight);
        let weights = program.weights.iter_mut().enumerate().filter(|&(index, _)| is_replaced(WeightIdx(index)));
        let most = usize::try_from(free / 4).unwrap_or(usize::MAX);
        let matrices = Vec::from_iter(weights.flat_map(|(_, it)| &mut it.matrices).filter(|it| it.len() <= most));
        let lens = || matrices.iter().map(|matrix| matrix.len());
        let len = lens().fold(lens().sum::<usize>().min(BANK_BYTES).min(most), usize::max);
        let buffer = Bytes::from(vec![DUMMY_BYTE; len]);
        for (index, matrix) in matrices.into_iter().enumerate() {
            // Steps of the golden ratio spread any of them evenly, such as the few experts that each layer will choose.
            let start = ((index as f64 * 0.618_033_988_749_895).fract() * (len - matrix.len()) as f64) as usize & !63;
            *matrix = buffer.slice(start..start + matrix.len());
        }
        program
    }
}

/// The rates of the CPU's products with a single row and weights of `format`, and of uploads to `gpu` meanwhile. Without
/// a GPU, the bus's is zero.
pub fn measure_rates(host: &Device, gpu: Option<&Device>, format: Format) -> Result<Rates> {
    let strip_bytes = STRIP_ROWS * format.row_bytes(COLUMNS).expect("a row is whole blocks of any format");
    let block_bytes = BLOCK_STRIPS * strip_bytes;
    let blocks = (BANK_BYTES.min(host.free_memory()? as usize / 4) / block_bytes).max(COPY_BYTES.div_ceil(block_bytes));
    let mut bank = HostBank::new(blocks * block_bytes)?;
    // In every format, these bytes are ordinary numbers.
    bank.bytes_mut().fill(0x31);
    let bank =
        Arc::new(bank.settle(gpu.map_or(HostResidency::Pageable, |_| HostResidency::Pinned), gpu.unwrap_or(host)));

    let (level, floats) = (Level::detect()?, vec![1.0; Activations::stride(COLUMNS)]);
    let mut quantized = vec![Quantized::default(); Quantized::row_len(COLUMNS)];
    cpu::quantize(level, &floats[..COLUMNS], &mut quantized);
    let (start, owner) = (bank.buffer.device_address(host)? as usize, Arc::clone(&bank));
    let kernel = Kernel::host("probe", move |block: &Block| {
        let (_alive, address) = (&owner, start + block.index()[0] as usize * block_bytes);
        // SAFETY: the block's part lies in the bank, which the kernel holds and nothing writes.
        let matrix =
            Matrix::new(format, COLUMNS, unsafe { std::slice::from_raw_parts(address as *const u8, block_bytes) });
        let strip = |index| (index < BLOCK_STRIPS).then(|| matrix.strip(index * STRIP_ROWS..(index + 1) * STRIP_ROWS));
        let (inputs, mut workspace) = (Activations { floats: &floats, blocks: &quantized }, Workspace::new(0));
        for (own, next) in (0..).map_while(|index| Some((strip(index)?, strip(index + 1)))) {
            cpu::multiply(
                level,
                own,
                next,
                inputs,
                &[0],
                std::hint::black_box(&mut [[0.0; STRIP_ROWS]]),
                &mut workspace,
            );
        }
    });
    // SAFETY: the kernel takes no arguments, and only reads.
    let products = unsafe { host.queue()?.prepare(&kernel, [blocks as u32, 1, 1], [1, 1, 1], &[]) }?;
    let upload = |gpu: &Device| gpu.queue()?.prepare_copy(&gpu.allocate(COPY_BYTES)?, 0, &bank.buffer, 0, COPY_BYTES);
    let upload = gpu.filter(|_| bank.residency.is_device_addressable()).map(upload).transpose()?;

    let (mut rates, began) = (Rates { bus: 0.0, cpu: 0.0 }, Instant::now());
    while began.elapsed() < DURATION {
        // SAFETY: both only read the bank, and each upload is waited for before the next.
        let (started, running, mut uploaded) = (Instant::now(), unsafe { products.dispatch() }?, 0);
        while let Some(upload) = upload.as_ref().filter(|_| running.poll().is_ok_and(|is_done| !is_done)) {
            // SAFETY: as above.
            unsafe { upload.dispatch() }?.wait()?;
            uploaded += COPY_BYTES;
        }
        running.wait()?;
        let seconds = started.elapsed().as_secs_f64();
        rates.bus = rates.bus.max(KERNEL_SHARE * uploaded as f64 / seconds);
        rates.cpu = rates.cpu.max((blocks * block_bytes) as f64 / seconds);
    }
    Ok(rates)
}

/// The bytes a second at which a program's experts come from its files, if a token misses this `share` of those that it
/// uses. As in decoding, a layer's misses are read together, and the disk is idle between layers.
pub fn measure_disk(program: &Program, GpuBackend(backend): GpuBackend, share: f64) -> Result<f64> {
    let (layers, mut reader) = (Layer::all(backend, program)?, Reader::direct());
    let misses = |layer: &Layer| ((share * layer.route.top_k as f64).round() as usize).max(1);
    let mut memory = vec![1; layers.iter().map(|it| misses(it) * it.source.layer().bytes).max().unwrap_or(0)];
    let (mut bytes, began) = (0, Instant::now());
    // A small model ends early: a drive may have a cache, so the probe reads no more than there is.
    let rounds = layers.iter().map(|layer| layer.experts() / misses(layer)).min().unwrap_or(0);
    for (round, layer) in (0..rounds).flat_map(|round| layers.iter().map(move |layer| (round, layer))) {
        let (count, size) = (misses(layer), layer.source.layer().bytes);
        let experts = (round..).step_by(rounds).zip(memory.chunks_mut(size)).take(count);
        // SAFETY: each expert has a chunk of the vector to itself.
        unsafe { reader.read(experts.flat_map(|(expert, room)| layer.source.reads(expert, room.as_mut_ptr()))) }?;
        bytes += count * size;
        if began.elapsed() > DISK_DURATION {
            break;
        }
    }
    Ok(bytes as f64 / began.elapsed().as_secs_f64())
}
