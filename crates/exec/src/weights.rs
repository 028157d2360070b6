//! Binds each of a circuit's weights to its bytes.

use dwell_circuit::Circuit;
use dwell_circuit::internal::{Op, Origin, Part, Transform};
use dwell_formats::Format;
use dwell_kernels::scalar::Matrix;
use dwell_model::{Bytes, Checkpoint, Tensor};

use crate::rearrange::{self, MXFP4_CODES};
use crate::{Error, Result};

/// Several times that of any published table of n-grams.
const MAX_DERIVED_ROW_BYTES: usize = 2048;

/// A matrix, one matrix for each expert, or vectors, which are the rows of an `F32` matrix.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weight {
    /// Its id in the circuit, such as `l3.Q`.
    pub name: String,
    /// How its numbers are stored.
    pub format: Format,
    /// The height of a matrix.
    pub rows: usize,
    /// The length of a row: a whole number of blocks.
    pub columns: usize,
    /// Each matrix, row by row in GGUF's block layout, at any alignment. A table of n-grams has its shards here,
    /// whose heights add up to `rows`.
    pub matrices: Vec<Bytes>,
}

impl Weight {
    /// The size of one row.
    pub(crate) fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns).expect("a row is whole blocks")
    }

    /// Its first matrix, expanded: all of a vector.
    pub fn vector(&self) -> Vec<f32> {
        self.format.decode_rows(self.columns, &self.matrices[0])
    }

    /// Expands a row of a table, in whichever shard it is.
    pub(crate) fn read_row(&self, row: usize, into: &mut [f32]) {
        let mut start = row * self.row_bytes();
        let shard =
            self.matrices.iter().find(|shard| start.checked_sub(shard.len()).map(|rest| start = rest).is_none());
        let stored = shard.expect("the loader checks a hash's rows").slice(start..start + self.row_bytes());
        // A table may be larger than memory, so a derived one is made row by row.
        match [0; MAX_DERIVED_ROW_BYTES].get_mut(..stored.len()).filter(|_| stored.is_derived()) {
            Some(made) => {
                stored.write_to(made);
                self.format.decode(made, into);
            }
            None => self.format.decode(&stored, into),
        }
    }

    pub(crate) fn matrix(&self, index: usize) -> Matrix<'_> {
        Matrix { format: self.format, columns: self.columns, bytes: &self.matrices[index] }
    }

    fn with_vector(self, values: &[f32]) -> Self {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { format: Format::F32, matrices: vec![bytes.into()], ..self }
    }
}

pub(crate) fn bind(wanted: &dwell_circuit::Weight, checkpoint: &Checkpoint) -> Result<Weight> {
    let (rows, columns) = (wanted.rows, wanted.columns);
    let mut weight = Weight { name: wanted.id.clone(), format: Format::F32, rows, columns, matrices: Vec::new() };
    match &wanted.origin {
        Origin::Tensors(parts) if wanted.is_vector => {
            let parts = parts.iter().map(|part| vectors(part, checkpoint)).collect::<Result<Vec<_>>>()?;
            Ok(weight.with_vector(&parts.concat()))
        }
        Origin::Tensors(parts) => {
            for part in parts {
                let (format, matrix) = matrix(part, checkpoint)?;
                if !weight.matrices.is_empty() && format != weight.format {
                    let problem = format!("is {format}, but the experts or shards before it are {}", weight.format);
                    return Err(refuse(&part.tensor, problem));
                }
                weight.format = format;
                weight.matrices.push(matrix);
            }
            Ok(weight)
        }
        Origin::Computed { values, divisors } => {
            let mut by = vec![1.0; columns];
            if let Some(name) = divisors {
                by = tensor(checkpoint, name, &[columns])?.values();
                if let Some(bad) = by.iter().find(|by| !by.is_normal() || by.is_sign_negative()) {
                    return Err(refuse(name, format!("holds {bad}, but its divisors must be positive")));
                }
            }
            Ok(weight.with_vector(&values.iter().zip(by).map(|(value, by)| value / by).collect::<Vec<_>>()))
        }
    }
}

/// Executors rely on a row's experts being distinct, and in range.
pub(crate) fn check_given_experts(circuit: &Circuit, weights: &[Weight]) -> Result<()> {
    for node in circuit.nodes() {
        let (Op::Route { top_k, .. }, &[logits, given]) = (node.op, &node.inputs[..]) else { continue };
        let (table, experts) =
            (circuit.edge(given).producer.map(|by| circuit.node(by).weights()[0]), circuit.width(logits));
        let table = table.expect("the loader has found an embedding");
        for (token, row) in weights[table.0].vector().chunks(top_k).enumerate() {
            let is_valid =
                |at: usize| (row[at] as usize).min(experts - 1) as f32 == row[at] && !row[..at].contains(&row[at]);
            if !(0..top_k).all(is_valid) {
                let problem =
                    format!("gives token {token} the experts {row:?}, which must be distinct and below {experts}");
                return Err(refuse(&circuit.weight(table).tensors().concat(), problem));
            }
        }
    }
    Ok(())
}

fn vectors(Part { tensor: name, shape, pick, reading, .. }: &Part, checkpoint: &Checkpoint) -> Result<Vec<f32>> {
    let by_columns = matches!(reading, Transform::Transposed | Transform::Flipped);
    let stored = if by_columns { shape.iter().rev().copied().collect() } else { shape.clone() };
    let formats = if *reading == Transform::Integers { &[Format::I32] } else { &Format::WEIGHTS[..] };
    let all = tensor_in(formats, checkpoint, name, &stored)?.values();
    let (columns, rows) = (shape[shape.len() - 1], all.len() / shape[shape.len() - 1]);
    let element = |row: usize, column: usize| match reading {
        Transform::Transposed => all[column * rows + row],
        Transform::Flipped => all[(columns - 1 - column) * rows + row],
        _ => all[row * columns + column],
    };
    let picked = (0..rows).flat_map(|row| pick.runs().flatten().map(move |column| element(row, column)));
    match reading {
        Transform::Plain | Transform::Integers | Transform::Transposed | Transform::Flipped => Ok(picked.collect()),
        Transform::PlusOne => Ok(picked.map(|value| 1.0 + value).collect()),
        Transform::MinusExp => Ok(picked.map(|value| -value.exp()).collect()),
        Transform::TransposedPick | Transform::Mxfp4 => {
            Err(refuse(name, "is a vector, but is to be read as a matrix".into()))
        }
    }
}

fn matrix(part: &Part, checkpoint: &Checkpoint) -> Result<(Format, Bytes)> {
    let Part { tensor: name, shape, first_row, pick, reading, .. } = part;
    let (outer, &[height, columns]) = shape.split_last_chunk().expect("a matrix has two extents");
    // The rows to pick from, where each takes so many bytes.
    let own = |data: Bytes, row_bytes: usize| data.slice(first_row * row_bytes..(first_row + height) * row_bytes);
    match reading {
        Transform::Plain => {
            let tensor = tensor(checkpoint, name, shape)?;
            let rows = tensor.rows(columns, pick.runs().map(|run| first_row + run.start..first_row + run.end));
            Ok((tensor.format, rows.ok_or_else(|| refuse(name, "has rows of part blocks".into()))?))
        }
        Transform::Transposed => {
            let Tensor { format, data, .. } = tensor(checkpoint, name, &[outer, &[columns, height]].concat())?;
            match format.row_bytes(1) {
                Some(2) => Ok((format, rearrange::transposed::<2>(own(data, 2 * columns), pick, columns))),
                Some(4) => Ok((format, rearrange::transposed::<4>(own(data, 4 * columns), pick, columns))),
                _ => Err(refuse(name, format!("is {format}, which cannot be transposed"))),
            }
        }
        Transform::TransposedPick => {
            let mut plain = part.clone();
            plain.reading = Transform::Plain;
            let (format, stored) = matrix(&plain, checkpoint)?;
            Ok(rearrange::transposed_whole(format, stored, columns))
        }
        Transform::Mxfp4 => {
            let (names, format) = (reading.tensors(name), Format::MXFP4);
            let blocks = format.row_bytes(columns).map(|_| columns / format.block_len());
            let blocks = blocks.ok_or_else(|| refuse(&names[0], "has rows of part blocks".into()))?;
            let bytes = |name: &str, each: usize| {
                check_shape(
                    name,
                    checkpoint.tensor_shape(name).unwrap_or(&[]),
                    &[outer, &[height, blocks, each]].concat(),
                )?;
                let data =
                    checkpoint.raw_tensor(name, "U8", 1).ok_or_else(|| refuse(name, "is not of bytes".into()))?;
                Ok::<_, Error>(own(data, blocks * each))
            };
            Ok((format, rearrange::mxfp4(bytes(&names[0], MXFP4_CODES)?, bytes(&names[1], 1)?, pick, blocks)))
        }
        Transform::PlusOne | Transform::MinusExp | Transform::Flipped | Transform::Integers => {
            Err(refuse(name, "is a matrix, but is to be read as a vector".into()))
        }
    }
}

fn check_shape(name: &str, actual: &[usize], wanted: &[usize]) -> Result<()> {
    // Writers differ on whether they keep extents of one.
    let significant = |shape: &[usize]| shape.iter().copied().filter(|&extent| extent != 1).collect::<Vec<_>>();
    // Several matrices may lie one below the other.
    let is_stacked = matches!((actual, wanted), (&[a, b], &[count, c, d]) if (a, b) == (count.saturating_mul(c), d));
    // And a vector may be cut into the groups that are normed together.
    let is_grouped = matches!((actual, wanted), (&[groups, each], &[len]) if groups.checked_mul(each) == Some(len));
    if is_stacked || is_grouped || significant(actual) == significant(wanted) {
        return Ok(());
    }
    Err(refuse(name, format!("has the shape {actual:?}, but the model's settings make it {wanted:?}")))
}

fn tensor(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Tensor> {
    tensor_in(&Format::WEIGHTS, checkpoint, name, shape)
}

fn tensor_in(formats: &[Format], checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Tensor> {
    let tensor = checkpoint.tensor(name)?.ok_or_else(|| dwell_circuit::Error::MissingTensor(name.into()))?;
    check_shape(name, &tensor.shape, shape)?;
    if !formats.contains(&tensor.format) {
        let what = if formats == [Format::I32] { "integers" } else { "weights" };
        return Err(refuse(name, format!("is {}, which is not a format for {what}", tensor.format)));
    }
    Ok(tensor)
}

fn refuse(name: &str, problem: String) -> Error {
    Error::Tensor { name: name.into(), problem }
}
