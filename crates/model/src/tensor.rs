//! Tensors, and the checks that both containers make of what a header says about them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use dwell_formats::Format;

use crate::display::{Grouped, Quoted, over_limit};
use crate::packed::Packed;
use crate::{Bytes, Error, Location, Result};

pub(crate) const MAX_RANK: u64 = 8;
/// In all of a model's files.
pub(crate) const MAX_TENSORS: u64 = 1 << 19;
pub(crate) const MAX_TENSOR_NAME_BYTES: u64 = 256;
const MAX_ELEMENTS: u64 = 1 << 40;
/// DeepSeek V4's experts for each token take 6 MB a layer.
const MAX_SETTINGS_BYTES: u64 = 16 << 20;

/// A named array of weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tensor {
    /// Its name in the file.
    pub name: String,
    /// How its numbers are stored.
    pub format: Format,
    /// Its dimensions, outermost first. None is zero, and the last is a whole number of blocks.
    pub shape: Vec<usize>,
    /// Its rows, one after another: exactly as many bytes as `shape` and `format` make.
    pub data: Bytes,
    packed: Option<Arc<Packed>>,
}

impl Tensor {
    /// All its numbers, expanded.
    pub fn values(&self) -> Vec<f32> {
        self.format.decode_rows(self.shape.last().copied().unwrap_or(1), &self.data)
    }

    /// Some of its rows, counted through all its outer dimensions: in place if they can be, or else made on demand,
    /// which allocates nothing. `None` unless `columns`, the length of a row, is whole blocks.
    pub fn rows(&self, columns: usize, runs: impl Iterator<Item = Range<usize>>) -> Option<Bytes> {
        let (row_bytes, runs) = (self.format.row_bytes(columns)?, Vec::from_iter(runs));
        let (first, count) = (runs.first().map_or(0, |run| run.start), runs.iter().map(Range::len).sum::<usize>());
        if (self.packed.is_some() || self.format.header_bytes() > 0) && self.shape.last() != Some(&columns) {
            return None;
        }
        let is_one_run = runs.is_sorted_by(|run, next| run.end == next.start);
        if let Some(packed) = self.packed.clone() {
            let source = is_one_run.then(|| (Arc::clone(&packed), first));
            return Some(Bytes::derived_rows(count, row_bytes, source, move |first, into| {
                packed.write(within(&runs, first, into.len() / row_bytes), into);
            }));
        }
        if is_one_run {
            return Some(self.data.slice(first * row_bytes..(first + count) * row_bytes));
        }
        let data = self.data.clone();
        Some(Bytes::derived_rows(count, row_bytes, None, move |first, mut into| {
            let runs = within(&runs, first, into.len() / row_bytes);
            let runs = runs.map(|run| data.slice(run.start * row_bytes..run.end * row_bytes));
            for run in runs.clone() {
                into.split_off_mut(..run.len()).expect("there is room for every run").copy_from_slice(&run);
            }
            runs.for_each(|run| run.release());
        }))
    }
}

/// What is left of `runs` if `count` of their rows are taken, after skipping `skipped`.
fn within(runs: &[Range<usize>], skipped: usize, count: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let cut = move |before: &mut usize, run: &Range<usize>| {
        let [start, end] = [skipped, skipped + count].map(|at| run.start + at.saturating_sub(*before).min(run.len()));
        *before += run.len();
        Some(start..end)
    };
    runs.iter().scan(0, cut).filter(|run| !run.is_empty())
}

/// Integers of 64 bits in 32. One that does not fit becomes the nearest that does, and so stays out of any valid range.
fn narrowed(wide: Bytes) -> Bytes {
    Bytes::derived(wide.len() / 2, move |into| {
        for (into, &bytes) in into.as_chunks_mut().0.iter_mut().zip(wide.as_chunks().0) {
            *into = (i64::from_le_bytes(bytes).clamp(i32::MIN.into(), i32::MAX.into()) as i32).to_le_bytes();
        }
        wide.release();
    })
}

/// What a header says of one tensor.
pub(crate) struct TensorInfo {
    pub(crate) name: String,
    /// The format, or the name of one that Dwell lacks. That is an error only if the tensor is asked for.
    pub(crate) format: Result<Format, String>,
    /// Outermost first, and at most [`MAX_RANK`].
    pub(crate) shape: Vec<u64>,
    /// From the end of the header.
    pub(crate) offset: u64,
    /// Where the header states it.
    pub(crate) len: Option<u64>,
}

impl TensorInfo {
    /// Its bytes after the header, if it holds settings that a circuit is built from: RoPE's factors, or integers.
    pub(crate) fn settings_range(&self) -> Option<Range<u64>> {
        let is_integers = self.format.as_ref().is_err_and(|name| name == "I64") && !self.name.ends_with("weight_shape");
        let is_settings = self.name == "rope_freqs.weight" || self.name.contains("tid2eid") || is_integers;
        let len = self.checked_len().ok().filter(|&len| is_settings && len <= MAX_SETTINGS_BYTES)?;
        Some(self.offset..self.offset.checked_add(len)?)
    }

    /// The bytes that the tensor takes (0 if that cannot be known), or what is wrong with it.
    fn checked_len(&self) -> Result<u64, String> {
        if self.name.len() as u64 > MAX_TENSOR_NAME_BYTES {
            return Err(over_limit("has a name of", self.name.len() as u64, "bytes", MAX_TENSOR_NAME_BYTES));
        }
        let bound = self.shape.iter().try_fold(1u64, |product, &dimension| product.checked_mul(dimension.max(1)));
        if bound.is_none_or(|elements| elements > MAX_ELEMENTS) {
            return Err(format!(
                "claims the shape {:?}, and the limit is {} numbers",
                self.shape,
                Grouped(MAX_ELEMENTS)
            ));
        }
        let Ok(format) = self.format else { return Ok(self.len.unwrap_or(0)) };
        let (block_len, row) = (format.block_len() as u64, self.shape.last().copied().unwrap_or(1));
        if !row.is_multiple_of(block_len) {
            return Err(format!("has rows of {row}, which are not whole {format} blocks of {block_len}"));
        }
        let count = self.shape.iter().product::<u64>();
        let len = count / block_len * format.block_bytes() as u64 + count / row.max(1) * format.header_bytes() as u64;
        match self.len {
            Some(stated) if stated != len => {
                Err(format!("claims {} bytes, but {:?} of {format} take {}", Grouped(stated), self.shape, Grouped(len)))
            }
            _ => Ok(len),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) file: Arc<Path>,
    pub(crate) format: Result<Format, String>,
    pub(crate) shape: Vec<usize>,
    pub(crate) data: Bytes,
    /// If it stands for several tensors, of which `data` is only the codes.
    pub(crate) packed: Option<Arc<Packed>>,
}

impl Entry {
    /// The name of its format, which need not be one that Dwell has.
    pub(crate) fn dtype(&self) -> &str {
        self.format.as_ref().map_or_else(String::as_str, |format| format.name())
    }
}

/// The tensors of all of a checkpoint's files.
#[derive(Debug, Default)]
pub(crate) struct Tensors(BTreeMap<String, Entry>);

impl Tensors {
    /// Adds the tensors of one file, whose header ends at `data_start`, if they lie inside it and apart.
    pub(crate) fn add(
        &mut self,
        path: &Path,
        bytes: &Bytes,
        data_start: u64,
        mut infos: Vec<TensorInfo>,
    ) -> Result<()> {
        let count = (self.0.len() + infos.len()) as u64;
        if count > MAX_TENSORS {
            return Err(Error::corrupt(path, over_limit("it brings the model to", count, "tensors", MAX_TENSORS)));
        }
        infos.sort_by_key(|info| info.offset);
        let file = Arc::from(path);
        let mut taken = data_start;
        for info in infos {
            let part = || format!("tensor {}", Quoted(&info.name));
            let corrupt = |reason: &str| Error::corrupt(path, format!("{} {reason}", part()));
            let len = info.checked_len().map_err(|reason| corrupt(&reason))?;
            let end = data_start.checked_add(info.offset).and_then(|start| start.checked_add(len));
            let end = end.ok_or_else(|| corrupt("lies beyond the end of any file"))?;
            if end > bytes.len() as u64 {
                return Err(Error::CutShort { path: path.into(), part: part(), end, len: bytes.len() as u64 });
            }
            if len > 0 && end - len < taken {
                return Err(corrupt("overlaps the one before it"));
            }
            if self.0.contains_key(&info.name) {
                return Err(corrupt("appears twice"));
            }
            taken = taken.max(end);
            let shape = info.shape.iter().map(|&dimension| dimension as usize).collect();
            let data = bytes.slice((end - len) as usize..end as usize);
            self.0.insert(info.name, Entry { file: Arc::clone(&file), format: info.format, shape, data, packed: None });
        }
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(Entry { file, format, shape, data, packed }) = self.0.get(name) else { return Ok(None) };
        let unknown = |format| Error::UnknownFormat { path: file.to_path_buf(), tensor: name.into(), format };
        let (format, data) = match self.raw(name, "I64", 8) {
            Some(wide) => (Format::I32, narrowed(wide)),
            None => (format.clone().map_err(unknown)?, data.clone()),
        };
        if data.is_empty() {
            return Err(Error::corrupt(file, format!("tensor {} is empty", Quoted(name))));
        }
        let mut tensor = Tensor { name: name.into(), format, shape: shape.clone(), data, packed: packed.clone() };
        if let (Some(_), Some((&columns, outer))) = (packed, shape.split_last()) {
            tensor.data =
                tensor.rows(columns, std::iter::once(0..outer.iter().product())).expect("it has been checked");
        }
        Ok(Some(tensor))
    }

    pub(crate) fn files(&self) -> Vec<Location<'_>> {
        let locations = self.0.values().filter_map(|entry| entry.data.location());
        BTreeMap::from_iter(locations.map(|location| (location.path, location))).into_values().collect()
    }

    pub(crate) fn entries(&mut self) -> &mut BTreeMap<String, Entry> {
        &mut self.0
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.0.get(name).map(|entry| &entry.shape[..])
    }

    pub(crate) fn raw(&self, name: &str, dtype: &str, size: usize) -> Option<Bytes> {
        let Entry { format, shape, data, .. } = self.0.get(name)?;
        let suits =
            format.as_ref().is_err_and(|other| other == dtype) && data.len() == size * shape.iter().product::<usize>();
        suits.then(|| data.clone())
    }

    /// Each tensor's name, the name of its format, and its number of elements.
    pub(crate) fn sizes(&self) -> impl Iterator<Item = (&str, &str, u64)> {
        self.0.iter().map(|(name, entry)| {
            let format = entry.packed.as_ref().map_or(entry.dtype(), |packed| packed.name);
            (name.as_str(), format, entry.shape.iter().product::<usize>() as u64)
        })
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}
