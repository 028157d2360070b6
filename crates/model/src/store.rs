//! The programs that keep models, and a model that one keeps.

use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

use ring::digest::{SHA256, digest};

use crate::Container;

/// The program that keeps a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// Hugging Face's cache, which Dwell downloads into.
    Hub,
    /// Ollama's models, which Dwell only reads.
    Ollama,
    /// LM Studio's models, which Dwell only reads.
    LmStudio,
}

impl Store {
    /// One lower-case word for it.
    pub fn id(self) -> &'static str {
        match self {
            Self::Hub => "hub",
            Self::Ollama => "ollama",
            Self::LmStudio => "lmstudio",
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hub => "Hugging Face",
            Self::Ollama => "Ollama",
            Self::LmStudio => "LM Studio",
        })
    }
}

/// A model on this machine. Its files have not been opened, so it may yet be damaged or unsupported.
#[derive(Clone, Debug)]
pub struct Entry {
    /// `owner/repo`, `owner/repo:QUANT`, or Ollama's `model:tag`. No other entry has it.
    pub name: String,
    /// Who keeps it.
    pub store: Store,
    /// What to give [`Checkpoint::open`](crate::Checkpoint::open).
    pub path: PathBuf,
    /// The kind of its files.
    pub container: Container,
    /// The size of its files.
    pub bytes: u64,
    /// When it arrived.
    pub modified: SystemTime,
    /// 64 hexadecimal digits that change when the model does. For Ollama's models it is Ollama's own.
    pub digest: String,
    pub(crate) files: Vec<PathBuf>,
}

impl Entry {
    pub(crate) fn new(name: String, store: Store, container: Container, path: PathBuf, files: Vec<PathBuf>) -> Self {
        let found: Vec<_> = files.iter().filter_map(|file| file.metadata().ok()).collect();
        let bytes = found.iter().map(|file| file.len()).sum();
        let modified = found.iter().filter_map(|file| file.modified().ok()).max().unwrap_or(SystemTime::UNIX_EPOCH);
        let digest = sha256(format!("{path:?} {bytes} {modified:?}").as_bytes());
        Self { name, store, path, container, bytes, modified, digest, files }
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
