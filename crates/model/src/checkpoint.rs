//! A model's files, opened, behind one interface.

use std::path::Path;

use crate::container::{Container, Contents};
use crate::file::{self, WeightFiles};
use crate::names::{is_draft, is_model_entry, strip_extension, text};
use crate::{
    Bytes, Error, Location, Modelfile, Result, Tensor, Value, gguf, ollama, packed, quantization, safetensors,
};

/// The largest tokenizers are about a quarter of this.
const MAX_SIDECAR_BYTES: u64 = 128 << 20;

/// A model's settings and tensors. Its files are mapped, not read.
///
/// They must not be changed in place while it, an array or a tensor lives. Truncating one kills the process with
/// SIGBUS, and rewriting one is undefined behaviour. They may be removed, or replaced by renaming.
#[derive(Debug)]
pub struct Checkpoint {
    container: Container,
    architecture: String,
    contents: Contents,
    is_header_only: bool,
    modelfile: Option<Modelfile>,
}

impl Checkpoint {
    /// Opens a GGUF or safetensors file (any shard stands for them all), a folder that holds one model, or a
    /// manifest in Ollama's store.
    ///
    /// Every header is checked, and every tensor is known to lie within its file.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Self::open_folder(path);
        }
        if ollama::is_manifest(path) {
            let (contents, modelfile) = ollama::Manifest::read(path)?.open()?;
            return Ok(Self { modelfile: Some(modelfile), ..Self::new(Container::Gguf, contents)? });
        }
        match file::identify(path)? {
            Container::Gguf => Self::new(Container::Gguf, gguf::open(path, &WeightFiles::default())?),
            Container::Safetensors => Self::new(Container::Safetensors, safetensors::open_file(path)?),
        }
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let mut names = file::list(folder)?;
        if let Some(layout) = safetensors::Layout::among(&names) {
            return Self::new(Container::Safetensors, safetensors::open(folder, layout, &WeightFiles::default())?);
        }
        let pickled = names.iter().any(|name| text(name).starts_with("pytorch_model"));
        names.retain(|name| {
            strip_extension(&text(name), "gguf").is_some()
                || matches!(file::identify(&folder.join(name)), Ok(Container::Gguf))
        });
        if names.iter().any(|name| is_model_entry(&text(name)) && !is_draft(&text(name))) {
            names.retain(|name| !is_draft(&text(name)));
        }
        // A later shard stands in for a missing first one, so that the error names what is missing.
        if names.iter().any(|name| is_model_entry(&text(name))) {
            names.retain(|name| is_model_entry(&text(name)));
        } else {
            names.truncate(1);
        }
        let reason = match names.as_slice() {
            [name] => return Self::new(Container::Gguf, gguf::open(&folder.join(name), &WeightFiles::default())?),
            [_, ..] => {
                return Err(Error::SeveralModels { path: folder.into(), names: names.iter().map(text).collect() });
            }
            [] if pickled => "its weights are PyTorch pickles",
            [] => "it holds no GGUF or safetensors file",
        };
        Err(Error::NotAModel { path: folder.into(), reason })
    }

    /// A model that is not yet downloaded: a GGUF file, or with a `layout`, a folder of safetensors.
    pub(crate) fn from_headers(path: &Path, layout: Option<safetensors::Layout>, files: &WeightFiles) -> Result<Self> {
        let checkpoint = match layout {
            Some(layout) => Self::new(Container::Safetensors, safetensors::open(path, layout, files)?),
            None => Self::new(Container::Gguf, gguf::open(path, files)?),
        };
        Ok(Self { is_header_only: true, ..checkpoint? })
    }

    fn new(container: Container, mut contents: Contents) -> Result<Self> {
        let (key, reason) = match container {
            Container::Gguf => ("general.architecture", "it has no key general.architecture"),
            Container::Safetensors => ("model_type", "its config.json has no model_type"),
        };
        let Some(architecture) = contents.values.get(key).and_then(Value::as_str).map(String::from) else {
            return Err(Error::NotAModel { path: contents.path, reason });
        };
        packed::fold(container, &architecture, &mut contents);
        Ok(Self { container, architecture, contents, is_header_only: false, modelfile: None })
    }

    /// Where some tensor starts in each of its files of weights.
    pub fn files(&self) -> Vec<Location<'_>> {
        self.contents.tensors.files()
    }

    /// Whether only the headers have been [fetched](crate::Hub::open_headers). Weights may then read as zeros.
    pub fn is_header_only(&self) -> bool {
        self.is_header_only
    }

    /// The kind of files.
    pub fn container(&self) -> Container {
        self.container
    }

    /// The GGUF file (the first, if it is split) or the safetensors folder.
    pub fn path(&self) -> &Path {
        &self.contents.path
    }

    /// GGUF's `general.architecture`, or `model_type` in config.json.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// What Ollama keeps beside the weights, if it was opened by a manifest.
    pub fn modelfile(&self) -> Option<&Modelfile> {
        self.modelfile.as_ref()
    }

    /// The number of weights in its files.
    pub fn parameters(&self) -> u64 {
        quantization::weights_by_format(&self.contents.tensors).values().sum()
    }

    /// What its quantisation is called, such as `Q4_K_M`, or else the format of most of its weights.
    pub fn quantization(&self) -> Option<String> {
        quantization::name(self.value("general.file_type").and_then(Value::as_u64), &self.contents.tensors)
    }

    /// A GGUF key, or a dotted path into config.json such as `rope_scaling.factor`. A JSON `null` is absent.
    /// The settings of sentence-transformers are under `modules`.
    pub fn value(&self, key: &str) -> Option<&Value> {
        let (mut values, mut key) = (&self.contents.values, key);
        loop {
            if let Some(value) = values.get(key) {
                return Some(value);
            }
            let (outer, inner) = key.split_once('.')?;
            let Value::Object(fields) = values.get(outer)? else { return None };
            (values, key) = (fields, inner);
        }
    }

    /// The tensor of this name, if there is one. It is an error if it is empty or in a format that Dwell lacks.
    /// Safetensors' I64 comes as I32, which is what GGUF has in its place.
    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.contents.tensors.get(name)
    }

    /// The dimensions of a tensor of any format, outermost first.
    pub fn tensor_shape(&self, name: &str) -> Option<&[usize]> {
        self.contents.tensors.shape(name)
    }

    /// The bytes of a safetensors tensor, if it is of this type that is no [`Format`](dwell_formats::Format), such as
    /// `U8`, and holds `size` of them for each element.
    pub fn raw_tensor(&self, name: &str, dtype: &str, size: usize) -> Option<Bytes> {
        self.contents.tensors.raw(name, dtype, size)
    }

    /// The names of all the tensors, sorted. The parts of a quantised weight count as one.
    pub fn tensor_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.contents.tensors.names()
    }

    /// The text of a file in the safetensors folder, such as tokenizer.json, if it is there, without any
    /// byte-order mark.
    ///
    /// A GGUF file has none: it is whole by itself, and what lies beside it may belong to another model.
    pub fn sidecar(&self, name: &str) -> Result<Option<String>> {
        match self.container {
            Container::Gguf => Ok(None),
            Container::Safetensors if self.is_header_only => Err(Error::NotDownloaded(self.path().into())),
            Container::Safetensors => file::read_text(&file::in_any_case(self.path().join(name)), MAX_SIDECAR_BYTES),
        }
    }
}
