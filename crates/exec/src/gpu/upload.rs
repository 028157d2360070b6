//! Brings weights to the GPU. Several threads each fill a pinned buffer, copy it over and repack it there, so that
//! reading the file, the bus and the GPU all work at once.

use std::ops::Range;

use dwell_circuit::WeightIdx;
use dwell_runtime::{Buffer, Queue};

use super::backend::Work;
use super::model::GpuModel;
use super::options::Loading;
use super::pinned::pinned;
use crate::{Result, Weight, parallel};

const THREADS: usize = 8;
const CHUNK_BYTES: usize = 8 << 20;

/// The memory on the GPU that uploading takes for a while.
pub(super) const STAGING_BYTES: usize = THREADS * CHUNK_BYTES;

/// Some whole matrices of a weight, or some aligned rows of one.
struct Chunk {
    weight: WeightIdx,
    matrices: Range<usize>,
    rows: Range<usize>,
    row_bytes: usize,
}

impl Chunk {
    fn bytes(&self) -> usize {
        self.matrices.len() * self.rows.len() * self.row_bytes
    }
}

fn cut(index: WeightIdx, weight: &Weight, row_alignment: usize, chunks: &mut Vec<Chunk>) {
    let (count, row_bytes) = (weight.matrices.len(), weight.matrices[0].len() / weight.rows);
    let matrices = (CHUNK_BYTES / (weight.rows * row_bytes)).max(1);
    let rows = match weight.rows * row_bytes <= CHUNK_BYTES {
        true => weight.rows,
        false => (CHUNK_BYTES / row_bytes / row_alignment).max(1) * row_alignment,
    };
    for matrix in (0..count).step_by(matrices) {
        chunks.extend((0..weight.rows).step_by(rows).map(|row| Chunk {
            weight: index,
            matrices: matrix..count.min(matrix + matrices),
            rows: row..weight.rows.min(row + rows),
            row_bytes,
        }));
    }
}

struct Staging {
    queue: Queue,
    host: Buffer,
    device: Buffer,
}

pub(super) fn upload(model: &GpuModel, progress: &mut dyn FnMut(Loading)) -> Result<()> {
    let base = model.memory.device_address(model.device())?;
    let mut chunks = Vec::new();
    for (index, weight) in model.program.weights.iter().enumerate() {
        let place = model.layout.weight(WeightIdx(index));
        if !place.is_here {
            continue;
        }
        if model.program.circuit.weight(WeightIdx(index)).is_vector {
            model.memory.write(place.data, &weight.matrices[0])?;
            continue;
        }
        cut(WeightIdx(index), weight, model.backend.row_alignment(), &mut chunks);
        if let Some(table) = place.table {
            let address = |expert: usize| base + (place.data + expert * place.matrix_bytes) as u64;
            let addresses: Vec<u64> = (0..weight.matrices.len()).map(address).collect();
            model.memory.write(table, bytemuck::cast_slice(&addresses))?;
        }
    }

    let largest = chunks.iter().map(Chunk::bytes).max().unwrap_or(1);
    let staging = |_| {
        Ok(Staging {
            queue: model.device().queue()?,
            host: pinned(model.device(), largest)?,
            device: model.device().allocate(largest)?,
        })
    };
    let stagings = (0..THREADS).map(staging).collect::<Result<Vec<_>>>()?;
    let (mut done, total) = (0, chunks.iter().map(|chunk| chunk.bytes() as u64).sum());
    let report = |chunk: &Chunk, ()| {
        done += chunk.bytes() as u64;
        progress(Loading::Uploading { done, total });
    };
    parallel::for_each(&chunks, THREADS, |thread, chunk| send(model, &stagings[thread], chunk), report)
}

fn send(model: &GpuModel, staging: &Staging, chunk: &Chunk) -> Result<()> {
    let weight = model.program.weight(chunk.weight);
    for (index, matrix) in weight.matrices[chunk.matrices.clone()].iter().enumerate() {
        let bytes = matrix.slice(chunk.rows.start * chunk.row_bytes..chunk.rows.end * chunk.row_bytes);
        staging.host.write(index * bytes.len(), &bytes.read_once())?;
        bytes.release();
    }
    let (matrices, rows) = (chunk.matrices.clone(), chunk.rows.clone());
    let work = Work::Repack { source: model.address(&staging.device)?, weight: chunk.weight, matrices, rows };
    let repack = model.prepare(work, &staging.queue, &[&staging.device])?;
    let copy = staging.queue.prepare_copy(&staging.device, 0, &staging.host, 0, chunk.bytes())?;
    // SAFETY: the kernel reads the chunk that the copy before it on this queue brought, and writes that chunk's
    // rows, which no other thread touches. The staging buffers are not reused before the wait.
    let last = unsafe { repack.iter().try_fold(copy.dispatch()?, |_, command| command.prepared.dispatch()) }?;
    Ok(last.wait()?)
}
