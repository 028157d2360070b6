//! Quantises matrices at load.

use dwell_circuit::internal::StageKind;
use dwell_circuit::{Circuit, Stage};
use dwell_formats::Format;
use dwell_model::Bytes;
use rayon::prelude::*;

use crate::{Result, Weight, try_alloc};

/// The source bytes that a thread converts, and then releases, at a time.
const PIECE_BYTES: usize = 1 << 18;

/// The format for each weight, when `target` is asked for.
pub(crate) fn formats(circuit: &Circuit, stages: &[Stage], weights: &[Weight], target: Option<Format>) -> Vec<Format> {
    // Errors in the embedding and the head cost the most quality for each byte saved.
    let mut sensitive = vec![false; weights.len()];
    for stage in stages {
        match &stage.kind {
            StageKind::Embed(embed) => sensitive[embed.table.0] = true,
            StageKind::Project(head) if head.products[0].input.selected => {
                head.products.iter().for_each(|product| sensitive[product.weight.0] = true);
            }
            _ => {}
        }
    }
    let choose = |index: usize, weight: &Weight| {
        let is_floats = !weight.format.has_integer_codes() || weight.format == Format::NVFP4;
        let wanted = match target.filter(|_| !circuit.weights()[index].exact && is_floats)? {
            Format::Q4_0 | Format::Q4K | Format::Q5K if sensitive[index] => Format::Q6K,
            wanted => wanted,
        };
        [wanted, Format::Q8_0].into_iter().find(|format| format.row_bytes(weight.columns).is_some())
    };
    weights.iter().enumerate().map(|(index, weight)| choose(index, weight).unwrap_or(weight.format)).collect()
}

/// As [`convert`], but each matrix is made by whoever reads it.
pub(crate) fn convert_when_read(weight: &mut Weight, format: Format) {
    let (source, columns, source_row) = (weight.format, weight.columns, weight.row_bytes());
    weight.format = format;
    let row_bytes = weight.row_bytes();
    for matrix in &mut weight.matrices {
        let original = matrix.clone();
        *matrix = Bytes::derived(original.len() / source_row * row_bytes, move |into| {
            convert_rows([source, format], columns, &original.read_once(), into);
            original.release();
        });
    }
}

fn convert_rows([source, format]: [Format; 2], columns: usize, from: &[u8], into: &mut [u8]) {
    let [source_row, row_bytes] = [source, format].map(|format| format.row_bytes(columns).expect("blocks are whole"));
    let mut values = vec![0.0; columns];
    for (from, into) in from.chunks(source_row).zip(into.chunks_mut(row_bytes)) {
        source.decode(from, &mut values);
        format.encode(&values, into);
    }
}

/// Stores a weight as `format`, which must suit its rows, and lets go of the pages that it was mapped from. It runs
/// on the caller's rayon pool.
pub(crate) fn convert(weight: &mut Weight, format: Format) -> Result<()> {
    let (source, columns, source_row) = (weight.format, weight.columns, weight.row_bytes());
    weight.format = format;
    let (row_bytes, rows) = (weight.row_bytes(), PIECE_BYTES.div_ceil(source_row));
    let matrix_bytes = weight.rows * row_bytes;
    let mut converted = try_alloc::for_weights(matrix_bytes * weight.matrices.len())?;

    let pieces = converted.chunks_mut(matrix_bytes).zip(&weight.matrices).flat_map(|(into, from)| {
        into.chunks_mut(rows * row_bytes).enumerate().map(move |(piece, into)| {
            let start = piece * rows * source_row;
            (from.slice(start..start + into.len() / row_bytes * source_row), into)
        })
    });
    pieces.collect::<Vec<_>>().into_par_iter().for_each(|(from, into)| {
        convert_rows([source, format], columns, &from, into);
        from.release();
    });

    let converted = Bytes::from(converted);
    for (index, matrix) in weight.matrices.iter_mut().enumerate() {
        // A fault maps its neighbouring pages too, so some come back after their piece is done.
        matrix.release();
        *matrix = converted.slice(index * matrix_bytes..(index + 1) * matrix_bytes);
    }
    Ok(())
}
