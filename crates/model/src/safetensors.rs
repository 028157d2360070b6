//! Folders of safetensors files, as transformers saves them.
//!
//! A file is the length of its header in eight bytes, that header as JSON, and the tensors' bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::Path;

use dwell_formats::Format;
use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::container::{Contents, Header};
use crate::display::{Quoted, over_limit};
use crate::file::{self, WeightFiles};
use crate::names::{ShardName, is_safe_path, strip_extension, text};
use crate::tensor::{MAX_RANK, MAX_TENSORS, TensorInfo, Tensors};
use crate::{Bytes, Container, Error, Result, Value, sentence_transformers};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// ModelOpt may list every expert in it, twice. Parsed, it takes up to a hundred times its size.
const MAX_CONFIG_BYTES: u64 = 16 << 20;
/// Room for as many tensors as a model may have, which NVFP4's four for each matrix come near.
const MAX_INDEX_BYTES: u64 = 96 << 20;

/// Which of a folder's files hold the weights.
pub(crate) enum Layout {
    /// Those that [`INDEX`] names.
    Indexed,
    /// These.
    Files(Vec<OsString>),
}

impl Layout {
    /// The layout of a folder with these `names`, if it has safetensors. Like transformers, it prefers a whole file to
    /// an index, and so it passes over copies of the weights under other names.
    pub(crate) fn among(names: &[impl AsRef<OsStr>]) -> Option<Self> {
        let names = || names.iter().map(AsRef::as_ref);
        if let Some(whole) = names().find(|name| name.eq_ignore_ascii_case(SINGLE_FILE)) {
            return Some(Self::Files(vec![whole.into()]));
        }
        if names().any(|name| name.eq_ignore_ascii_case(INDEX)) {
            return Some(Self::Indexed);
        }
        let is_weights = |name: &str| !name.contains('/') && strip_extension(name, "safetensors").is_some();
        let files: Vec<OsString> = names().filter(|name| is_weights(&text(name))).map(Into::into).collect();
        match files.iter().find_map(ShardName::parse) {
            Some(shard) => Some(Self::Files(shard.siblings(&files))),
            None => (!files.is_empty()).then_some(Self::Files(files)),
        }
    }
}

/// The contents of [`INDEX`].
#[derive(Default, Deserialize)]
pub(crate) struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = file::in_any_case(folder.join(INDEX));
        let index: Self = parse_json(&path, &read_text(&path, "the list of the model's shards", MAX_INDEX_BYTES)?)?;
        match index.weight_map.values().find(|name| !is_safe_path(name)) {
            Some(name) => Err(Error::corrupt(&path, format!("it names {}, which is not in its folder", Quoted(name)))),
            None => Ok(index),
        }
    }

    pub(crate) fn files(&self) -> Vec<String> {
        self.weight_map.values().collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }
}

/// Opens the file at `path`, with the other shards if it is one, and the config.json beside it.
pub(crate) fn open_file(path: &Path) -> Result<Contents> {
    let folder = file::folder_of(path);
    let name = path.file_name();
    if let Some(shard) = name.and_then(ShardName::parse) {
        // The index tells how the shards are numbered even if the first or the last is missing.
        let indexed = Index::read(folder).unwrap_or_default().files().into_iter().map(OsString::from);
        let names: Vec<_> = indexed.chain(file::list(folder).unwrap_or_default()).chain(name.map(Into::into)).collect();
        return open(folder, Layout::Files(shard.siblings(&names)), &WeightFiles::default());
    }
    let mut tensors = Tensors::default();
    read_file(path, &WeightFiles::default(), &mut tensors)?;
    with_config(folder, tensors)
}

pub(crate) fn open(folder: &Path, layout: Layout, files: &WeightFiles) -> Result<Contents> {
    let (names, index) = match layout {
        Layout::Indexed => {
            Index::read(folder).map(|index| (index.files().into_iter().map(Into::into).collect(), index))?
        }
        Layout::Files(names) => (names, Index::default()),
    };
    let mut tensors = Tensors::default();
    for (before, name) in names.iter().enumerate() {
        let path = file::in_any_case(folder.join(name));
        if !files.exists(&path) {
            return Err(Error::MissingFile { path, role: format!("shard {} of {}", before + 1, names.len()) });
        }
        read_file(&path, files, &mut tensors)?;
    }
    if let Some((tensor, name)) = index.weight_map.iter().find(|(tensor, _)| !tensors.contains(tensor)) {
        let reason = format!("it lacks tensor {}, which {INDEX} places in it", Quoted(tensor));
        return Err(Error::corrupt(&folder.join(name), reason));
    }
    with_config(folder, tensors)
}

fn with_config(folder: &Path, tensors: Tensors) -> Result<Contents> {
    let path = file::in_any_case(folder.join(CONFIG));
    let text = read_text(&path, "the description of the model that the weights belong to", MAX_CONFIG_BYTES)?;
    // Python writes a word that JSON lacks, as in Nemotron's limit on the time step.
    match Value::from_json(parse_json(&path, &text.replace(" Infinity", " 1e308"))?) {
        Value::Object(mut values) => {
            values.extend(sentence_transformers::read(folder)?.map(|all| ("modules".into(), Value::from_json(all))));
            Ok(Contents { path: folder.into(), values, tensors })
        }
        _ => Err(Error::corrupt(&path, "it is not a JSON object")),
    }
}

pub(crate) fn read_text(path: &Path, role: &str, limit: u64) -> Result<String> {
    file::read_text(path, limit)?.ok_or_else(|| Error::MissingFile { path: path.into(), role: role.into() })
}

pub(crate) fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| invalid_json(path, "JSON", &error))
}

fn invalid_json(path: &Path, part: &str, error: &serde_json::Error) -> Error {
    Error::corrupt(path, format!("its {part} is not valid: {}", Quoted(&error.to_string())))
}

fn read_file(path: &Path, files: &WeightFiles, tensors: &mut Tensors) -> Result<()> {
    let bytes = files.map(path, Container::Safetensors)?;
    let header = read_header(path, &bytes)?;
    tensors.add(path, &bytes, header.data_start, header.tensors)
}

pub(crate) fn read_header(path: &Path, bytes: &Bytes) -> Result<Header> {
    let header_len = bytes.first_chunk().map_or(0, |len| u64::from_le_bytes(*len));
    if header_len > MAX_HEADER_BYTES {
        return Err(Error::corrupt(path, over_limit("its header claims", header_len, "bytes", MAX_HEADER_BYTES)));
    }
    let end = 8 + header_len;
    let Some(header) = bytes.get(8..end as usize) else {
        return Err(Error::CutShort { path: path.into(), part: "its header".into(), end, len: bytes.len() as u64 });
    };
    let mut json = serde_json::Deserializer::from_slice(header);
    let infos = json.deserialize_map(HeaderVisitor).and_then(|infos| json.end().map(|()| infos));
    let tensors = infos.map_err(|error| invalid_json(path, "header", &error))?;
    Ok(Header { values: BTreeMap::new(), tensors, data_start: end })
}

/// Reads a header entry by entry: a map would hide a name that appears twice.
struct HeaderVisitor;

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = Vec<TensorInfo>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Vec<TensorInfo>, A::Error> {
        #[derive(Deserialize)]
        struct Entry {
            dtype: String,
            #[serde(deserialize_with = "shape")]
            shape: Vec<u64>,
            data_offsets: (u64, u64),
        }

        let mut infos = Vec::new();
        while let Some(name) = entries.next_key::<String>()? {
            if name == "__metadata__" {
                entries.next_value::<IgnoredAny>()?;
                continue;
            }
            if infos.len() as u64 == MAX_TENSORS {
                return Err(A::Error::custom(over_limit("it has at least", MAX_TENSORS + 1, "tensors", MAX_TENSORS)));
            }
            let Entry { dtype, shape, data_offsets: (offset, end) } = entries.next_value()?;
            let format = Format::from_name(&dtype)
                .filter(|format| format.block_len() == 1)
                .ok_or_else(|| dtype.chars().take(32).collect());
            infos.push(TensorInfo { name, format, shape, offset, len: Some(end.saturating_sub(offset)) });
        }
        Ok(infos)
    }
}

fn shape<'de, D: Deserializer<'de>>(json: D) -> Result<Vec<u64>, D::Error> {
    json.deserialize_seq(ShapeVisitor)
}

/// Stops at the first dimension too many, where a vector would take them all.
struct ShapeVisitor;

impl<'de> Visitor<'de> for ShapeVisitor {
    type Value = Vec<u64>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of dimensions")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut dimensions: A) -> Result<Vec<u64>, A::Error> {
        let mut shape = Vec::new();
        while let Some(dimension) = dimensions.next_element()? {
            if shape.len() as u64 == MAX_RANK {
                return Err(A::Error::custom(over_limit("a shape has at least", MAX_RANK + 1, "dimensions", MAX_RANK)));
            }
            shape.push(dimension);
        }
        Ok(shape)
    }
}
