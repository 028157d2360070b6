//! The models on this machine, and the names that they go by.
//!
//! The hub's cache lists its own models. `ollama` and `lm_studio` find those programs' stores, `names` matches what the
//! user typed, and `known.txt` has the names that stand for repositories.

mod lm_studio;
mod names;
mod ollama;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::env::Env;
use crate::hub::{ModelName, Removal};
use crate::names::strip_extension;
use crate::{Checkpoint, Download, Error, Hub, HubError, Result};
use crate::{Entry, NameError, Store};
pub use names::{find_name, known_names};

/// What a user's name for a model means.
#[derive(Clone, Debug)]
pub enum Source {
    /// A file or a folder.
    Path(PathBuf),
    /// A model in the [list](Library::list).
    Listed(Entry),
    /// `owner/repo[:QUANT]`, which the hub's cache may or may not hold.
    Hub(String),
}

/// The hub's cache, and the stores of Ollama and LM Studio.
pub struct Library {
    hub: Hub,
    ollama: Vec<PathBuf>,
    lm_studio: Option<PathBuf>,
}

impl Library {
    /// The library that this process's environment describes.
    pub fn from_environment() -> Self {
        Self::from_variables(&|name| std::env::var_os(name))
    }

    /// The library that these environment variables describe.
    pub fn from_variables(variable: &dyn Fn(&str) -> Option<OsString>) -> Self {
        let env = Env(variable);
        Self { hub: Hub::from_variables(variable), ollama: ollama::stores(&env), lm_studio: lm_studio::store(&env) }
    }

    /// Every model whose download has finished, sorted by name. It opens no weights.
    pub fn list(&self) -> Vec<Entry> {
        let mut entries = self.hub.list();
        entries.extend(ollama::list(&self.ollama));
        entries.extend(self.lm_studio.iter().flat_map(|store| lm_studio::list(store)));
        let mut taken = BTreeSet::new();
        for entry in &mut entries {
            while !taken.insert(entry.name.clone()) {
                entry.name = format!("{}/{}", entry.store.id(), entry.name);
            }
        }
        entries.sort_by_cached_key(|entry| entry.name.to_lowercase());
        entries
    }

    /// The folders that [`list`](Self::list) has to leave out, because this user may not read them.
    pub fn forbidden(&self) -> Vec<(Store, &Path)> {
        let hub = self.hub.cache().map(|folder| (Store::Hub, folder));
        let ollama = self.ollama.iter().map(|folder| (Store::Ollama, folder.as_path()));
        let lm_studio = self.lm_studio.as_deref().map(|folder| (Store::LmStudio, folder));
        let is_forbidden = |folder: &Path| folder.read_dir().is_err_and(|it| it.kind() == ErrorKind::PermissionDenied);
        hub.into_iter().chain(ollama).chain(lm_studio).filter(|(_, folder)| is_forbidden(folder)).collect()
    }

    /// The listed model that `name` means. The name is never taken as a path, and nothing is downloaded.
    pub fn find(&self, name: &str) -> Result<Entry> {
        let mut entries = self.list();
        let index = match find_name(name, &names_of(&entries)) {
            // The hub has other names for a file, such as its own, and it may have been pulled by one of those.
            Err(error @ NameError::Unknown { .. }) => {
                let path = self.hub.cached(name);
                entries.iter().position(|entry| Some(&entry.path) == path.as_ref()).ok_or(error)?
            }
            found => found?,
        };
        Ok(entries.swap_remove(index))
    }

    /// What `spec` means: a path that exists, else a listed model, else a repository. It makes no request.
    pub fn resolve(&self, spec: impl AsRef<Path>) -> Result<Source> {
        let path = spec.as_ref();
        // Any failure but absence, such as a folder that may not be entered, is for `Checkpoint::open` to report.
        if !matches!(path.try_exists(), Ok(false)) {
            return Ok(Source::Path(path.into()));
        }
        let name = path.to_str().ok_or_else(|| Error::NotFound(path.into()))?;
        let mut entries = self.list();
        let names = names_of(&entries);
        if ModelName::parse(name).is_some() {
            // Only the whole name will do: `owner/repo` is the hub's default file, not whichever happens to be here.
            return Ok(match names::find_whole(name, &names).map(|index| entries.swap_remove(index)) {
                Some(entry) if entry.store != Store::Hub => Source::Listed(entry),
                Some(entry) => Source::Hub(entry.name),
                None => Source::Hub(names::respell_repo(name, entries.iter().filter(|it| it.store == Store::Hub))),
            });
        }
        match find_name(name, &names) {
            Ok(index) => Ok(Source::Listed(entries.swap_remove(index))),
            Err(error @ NameError::Ambiguous { .. }) => Err(error.into()),
            Err(NameError::Unknown { .. }) if is_like_a_path(name) => Err(Error::NotFound(path.into())),
            Err(NameError::Unknown { .. }) => match names::known_repo(name) {
                Some(repo) => Ok(Source::Hub(repo.into())),
                None => {
                    let all = Vec::from_iter(names.into_iter().chain(known_names().map(|(name, _)| name)));
                    Err(Error::UnknownName { name: name.into(), candidates: names::nearest(name, &all) })
                }
            },
        }
    }

    /// As [`Hub::locate`], for any name that [resolves](Self::resolve).
    pub fn locate(&self, spec: impl AsRef<Path>, progress: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
        match self.resolve(spec)? {
            Source::Path(path) | Source::Listed(Entry { path, .. }) => Ok(path),
            Source::Hub(name) => self.hub.locate(&name, progress).map_err(|error| self.suggest(&name, error)),
        }
    }

    /// As [`Hub::open_headers`], for any name that [resolves](Self::resolve).
    pub fn open_headers(&self, spec: impl AsRef<Path>, progress: &mut dyn FnMut(Download<'_>)) -> Result<Checkpoint> {
        match self.resolve(spec)? {
            Source::Path(path) | Source::Listed(Entry { path, .. }) => Checkpoint::open(&path),
            Source::Hub(name) => self.hub.open_headers(&name, progress).map_err(|error| self.suggest(&name, error)),
        }
    }

    /// The hub that it downloads from.
    pub fn hub(&self) -> &Hub {
        &self.hub
    }

    /// Works out what removing a model from the hub's cache would delete. Other programs' models are refused.
    pub fn plan_removal(&self, name: &str) -> Result<Removal> {
        let removal = match self.find(name) {
            Ok(Entry { store: Store::Hub, name, path, .. }) => self.hub.plan_removal(&name, &path)?,
            Ok(Entry { store, name, .. }) => return Err(Error::NotOurs { name, store }),
            Err(error @ Error::Name(NameError::Unknown { .. })) => {
                self.hub.plan_unfinished_removal(names::known_repo(name).unwrap_or(name))?.ok_or(error)?
            }
            Err(error) => return Err(error),
        };
        let others = self.list().into_iter().filter(|entry| entry.store != Store::Hub);
        match others.into_iter().find(|other| other.files.iter().any(|file| removal.deletes(file))) {
            Some(other) => Err(Error::Linked { name: removal.name, user: other.name, store: other.store }),
            None => Ok(removal),
        }
    }

    /// A repository that cannot be had may be a listed model, misspelt.
    fn suggest(&self, name: &str, error: Error) -> Error {
        let Error::Hub(cause @ (HubError::NoRepo { .. } | HubError::Offline { .. })) = error else { return error };
        match names::nearest(name, &names_of(&self.list())) {
            candidates if candidates.is_empty() => cause.into(),
            candidates => Error::NearMiss { cause: Box::new(cause), candidates },
        }
    }
}

fn names_of(entries: &[Entry]) -> Vec<&str> {
    entries.iter().map(|entry| entry.name.as_str()).collect()
}

fn is_like_a_path(name: &str) -> bool {
    name.contains(['/', '\\'])
        || name.starts_with(['.', '~'])
        || ["gguf", "safetensors"].iter().any(|extension| strip_extension(name, extension).is_some())
}
