//! Brings weights to the card. Several threads each fill a pinned buffer, copy it over and repack it there, so that
//! reading the file, the bus and the card all work at once.

use std::ops::Range;

use dwell_circuit::WeightIdx;
use dwell_kernels::cuda::args::RepackArgs;
use dwell_kernels::cuda::strips::{self, STRIP_ROWS};
use dwell_runtime::{Buffer, Fabric, Queue};

use super::card::Card;
use super::lower::Launch;
use super::{Loading, parallel};
use crate::{Result, Weight};

const THREADS: usize = 8;
const PIECE_BYTES: usize = 8 << 20;

/// The memory on the card that uploading takes for a while.
pub(super) const STAGING_BYTES: usize = THREADS * PIECE_BYTES;

/// Some whole matrices of a weight, or some whole strips of one.
struct Piece {
    weight: WeightIdx,
    matrices: Range<usize>,
    rows: Range<usize>,
    row_bytes: usize,
}

impl Piece {
    fn bytes(&self) -> usize {
        self.matrices.len() * self.rows.len() * self.row_bytes
    }
}

fn cut(index: WeightIdx, weight: &Weight, pieces: &mut Vec<Piece>) {
    let (count, row_bytes) = (weight.matrices.len(), weight.matrices[0].len() / weight.rows);
    let matrices = (PIECE_BYTES / (weight.rows * row_bytes)).max(1);
    let rows = match weight.rows * row_bytes <= PIECE_BYTES {
        true => weight.rows,
        false => (PIECE_BYTES / row_bytes / STRIP_ROWS).max(1) * STRIP_ROWS,
    };
    for matrix in (0..count).step_by(matrices) {
        pieces.extend((0..weight.rows).step_by(rows).map(|row| Piece {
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
    card: Buffer,
}

pub(super) fn upload(card: &Card, progress: &mut dyn FnMut(Loading)) -> Result<()> {
    let base = card.memory.device_address(card.device())?;
    let mut pieces = Vec::new();
    for (index, weight) in card.program.weights.iter().enumerate() {
        let place = card.layout.weight(WeightIdx(index));
        if !place.is_here {
            continue;
        }
        if card.program.circuit.weight(WeightIdx(index)).is_vector {
            card.memory.write(place.data, &weight.matrices[0])?;
            continue;
        }
        cut(WeightIdx(index), weight, &mut pieces);
        if let Some(table) = place.table {
            let address = |expert: usize| base + (place.data + expert * place.matrix_bytes) as u64;
            let addresses: Vec<u64> = (0..weight.matrices.len()).map(address).collect();
            card.memory.write(table, bytemuck::cast_slice(&addresses))?;
        }
    }

    let largest = pieces.iter().map(Piece::bytes).max().unwrap_or(1);
    let start = || {
        let host = Fabric::resolve()?.allocate(largest, std::slice::from_ref(card.device()))?;
        Ok(Staging { queue: card.device().queue()?, host, card: card.device().allocate(largest)? })
    };
    let (mut done, total) = (0, pieces.iter().map(|piece| piece.bytes() as u64).sum());
    let report = |piece: &Piece, ()| {
        done += piece.bytes() as u64;
        progress(Loading::Uploading { done, total });
    };
    parallel::for_each(&pieces, THREADS, start, |staging, piece| send(card, staging, piece, base), report)
}

fn send(card: &Card, staging: &Staging, piece: &Piece, base: u64) -> Result<()> {
    let (weight, place) = (card.program.weight(piece.weight), card.layout.weight(piece.weight));
    for (index, matrix) in weight.matrices[piece.matrices.clone()].iter().enumerate() {
        let bytes = matrix.slice(piece.rows.start * piece.row_bytes..piece.rows.end * piece.row_bytes);
        staging.host.write(index * bytes.len(), &bytes)?;
        bytes.release();
    }
    let earlier_strips = strips::matrix_bytes(weight.format, piece.rows.start, weight.columns);
    let args = RepackArgs {
        source: staging.card.device_address(card.device())?,
        destination: base + (place.data + piece.matrices.start * place.matrix_bytes + earlier_strips) as u64,
        rows: piece.rows.len() as i32,
        columns: weight.columns as i32,
        row_bytes: piece.row_bytes as u64,
    };
    let grid = strips::repack_grid(piece.matrices.len(), piece.rows.len(), weight.columns);
    let launch = Launch::new("repack", (strips::repack(weight.format), grid), &args);
    let copy = staging.queue.prepare_copy(&staging.card, 0, &staging.host, 0, piece.bytes())?;
    // SAFETY: the kernel reads the piece that the copy before it on this queue brought, and writes that piece's
    // strips, which no other thread touches. The staging buffers are not reused before the wait.
    let repacked = unsafe {
        let repack = card.library.prepare(&staging.queue, &launch, &[&staging.card, &card.memory])?;
        copy.dispatch()?;
        repack.dispatch()?
    };
    Ok(repacked.wait()?)
}
