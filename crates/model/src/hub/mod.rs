//! Models by name: from the standard hub cache, or else from the hub into that cache.
//!
//! `name` reads what the user typed, `select` picks a model's files from a repository's list, `cache` knows the layout
//! on disk, `client` speaks HTTP, `download` fetches one file, `headers` only the start of one. `list` finds the
//! models in the cache, and `remove` deletes one.
//!
//! The `hf-hub` crate (1.0) would replace little of this: it neither resumes an HTTP download nor verifies its size or
//! hash, and it brings over 200 crates, one of them a second C library for TLS.

mod cache;
mod client;
mod download;
mod error;
mod headers;
mod list;
mod name;
mod proxy;
mod remove;
mod select;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::env::Env;
use crate::head::head_among;
use crate::names::text;
use crate::safetensors::{CONFIG, INDEX, Index, Layout};
use crate::{Checkpoint, Container, Error, Result, sentence_transformers};
use cache::{RepoCache, Snapshot};
use client::Client;
pub(crate) use client::Connection;
pub use error::HubError;
pub(crate) use list::models_among;
pub(crate) use name::ModelName;
pub(crate) use proxy::Proxies;
pub use remove::Removal;
use select::{Selection, select};

/// How far the download of one file has come. The last report of a file that arrives has `done == total`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// The bytes on disk, with those of an earlier try.
    pub done: u64,
    /// The file's size.
    pub total: u64,
}

/// [`Hub::locate`] with this process's environment.
pub fn locate(spec: impl AsRef<Path>, progress: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
    Hub::from_environment().locate(spec, progress)
}

/// A hub, and the cache of what came from it.
pub struct Hub {
    cache: Option<PathBuf>,
    offline: bool,
    connection: Connection,
}

impl Hub {
    /// The hub that this process's environment describes.
    pub fn from_environment() -> Self {
        Self::from_variables(&|name| std::env::var_os(name))
    }

    /// The hub that these environment variables describe. They mean what they do to Python's `huggingface_hub`.
    pub fn from_variables(variable: &dyn Fn(&str) -> Option<OsString>) -> Self {
        let env = Env(variable);
        Self { cache: env.cache(), offline: env.offline(), connection: env.connection() }
    }

    /// The path to give [`Checkpoint::open`] for `spec`: a path, `owner/repo` or
    /// `owner/repo:QUANT`. A path that exists wins. A model that is whole in the cache costs no request.
    pub fn locate(&self, spec: impl AsRef<Path>, progress: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
        self.resolve(spec.as_ref(), Ok, |revision| revision.download(progress))
    }

    /// Opens `spec` without downloading its weights. Unless it is a path or is whole in the cache, the checkpoint
    /// is [header-only](Checkpoint::is_header_only), and only its settings and the index of shards are cached.
    pub fn open_headers(&self, spec: impl AsRef<Path>, progress: &mut dyn FnMut(Download<'_>)) -> Result<Checkpoint> {
        self.resolve(spec.as_ref(), |path| Checkpoint::open(&path), |revision| revision.open_headers(progress))
    }

    /// As [`locate`](Self::locate) for `owner/repo[:QUANT]`, but it asks for the newest revision even if the cache has one.
    pub fn update(&self, name: &str, progress: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
        let Some(parsed) = ModelName::parse(name).filter(|_| !self.offline) else { return self.locate(name, progress) };
        let cache = RepoCache::new(self.cache().ok_or(HubError::NoCache)?, parsed.repo);
        Revision::main(&self.connection, &cache, &parsed)?.download(progress)
    }

    /// Downloads the [side file](crate::head_beside) of the GGUF model `owner/repo[:QUANT]`, if it has one in the revision
    /// that was last downloaded.
    pub fn download_head(&self, name: &str, progress: &mut dyn FnMut(Download<'_>)) -> Result<()> {
        let Some(name) = ModelName::parse(name).filter(|_| !self.offline) else { return Ok(()) };
        let cache = RepoCache::new(self.cache().ok_or(HubError::NoCache)?, name.repo);
        let client = Client::new(&self.connection, name.repo)?;
        let recorded =
            cache.main_commit().and_then(|commit| Some((cache.snapshot(&commit).recorded_listing()?, commit)));
        let listed = recorded.map_or_else(|| client.list(), |(listing, commit)| Ok((commit, listing)))?;
        let revision = Revision::new(client, &cache, &name, listed)?;
        revision.fetch(revision.head(), progress)
    }

    /// Opens that side file in the newest revision, [without downloading](Self::open_headers) its weights.
    pub fn open_head_headers(&self, name: &str) -> Result<Option<Checkpoint>> {
        let Some(name) = ModelName::parse(name).filter(|_| !self.offline) else { return Ok(None) };
        let cache = RepoCache::new(self.cache().ok_or(HubError::NoCache)?, name.repo);
        let revision = Revision::main(&self.connection, &cache, &name)?;
        let (Some(head), folder) = (revision.head(), revision.snapshot.folder()) else { return Ok(None) };
        let files =
            headers::fetch(&revision.client, &revision.commit, std::slice::from_ref(head), folder, Container::Gguf)?;
        Checkpoint::from_headers(&folder.join(head), None, &files).map(Some)
    }

    /// The path of `owner/repo[:QUANT]` in `main`, or else in the newest snapshot that has all of it.
    pub(crate) fn cached(&self, name: &str) -> Option<PathBuf> {
        let name = ModelName::parse(name)?;
        let cache = RepoCache::new(self.cache()?, name.repo);
        cache.main().into_iter().chain(cache.snapshots()).find_map(|snapshot| cached_model(&snapshot, &name))
    }

    pub(crate) fn cache(&self) -> Option<&Path> {
        self.cache.as_deref()
    }

    /// Calls `local` with the path of a model that is on disk, or else `remote`.
    fn resolve<T>(
        &self,
        path: &Path,
        local: fn(PathBuf) -> Result<T>,
        remote: impl FnOnce(Revision) -> Result<T>,
    ) -> Result<T> {
        // Any failure but absence, such as a folder that may not be entered, is for `Checkpoint::open` to report.
        if !matches!(path.try_exists(), Ok(false)) {
            return local(path.into());
        }
        let name = path.to_str().and_then(ModelName::parse).ok_or_else(|| Error::NotFound(path.into()))?;
        let cache = RepoCache::new(self.cache.as_deref().ok_or(HubError::NoCache)?, name.repo);
        if let Some(path) = cache.main().and_then(|snapshot| cached_model(&snapshot, &name)) {
            return local(path);
        }

        let fetched = match self.offline {
            true => Err(HubError::Offline { name: path.display().to_string(), cache: cache.root().into() }.into()),
            false => Revision::main(&self.connection, &cache, &name).and_then(remote),
        };
        match fetched {
            // Fetching one quantisation moves `main` on and leaves the others behind, where they are still good. Not so
            // for safetensors: another snapshot of those may be another branch, under the same file names.
            Err(
                error @ Error::Hub(
                    HubError::Offline { .. } | HubError::Unreachable { .. } | HubError::RateLimited { .. },
                ),
            ) => {
                let mut models = cache.snapshots().into_iter().filter_map(|snapshot| cached_model(&snapshot, &name));
                models.find(|path| path.is_file()).map_or(Err(error), local)
            }
            fetched => fetched,
        }
    }
}

/// A model at one commit of its repository.
struct Revision<'a> {
    client: Client<'a>,
    cache: &'a RepoCache,
    commit: String,
    listing: Vec<String>,
    selection: Selection,
    snapshot: Snapshot,
}

impl<'a> Revision<'a> {
    fn main(connection: &'a Connection, cache: &'a RepoCache, name: &ModelName<'a>) -> Result<Self> {
        let client = Client::new(connection, name.repo)?;
        let listed = client.list()?;
        Self::new(client, cache, name, listed)
    }

    fn new(
        client: Client<'a>,
        cache: &'a RepoCache,
        name: &ModelName<'a>,
        (commit, listing): (String, Vec<String>),
    ) -> Result<Self> {
        Ok(Self {
            selection: select(name, &listing)?,
            snapshot: cache.snapshot(&commit),
            client,
            cache,
            commit,
            listing,
        })
    }

    fn head(&self) -> Option<&String> {
        head_among(&self.selection.files[0], &self.listing)
    }

    fn download(&self, progress: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
        self.fetch(&self.selection.files, progress)?;
        self.fetch(&indexed_shards(&self.selection, self.snapshot.folder())?, progress)?;
        self.snapshot.record_listing(&self.listing)?;
        self.cache.set_main(&self.commit)?;
        Ok(self.selection.path_in(self.snapshot.folder()))
    }

    fn open_headers(&self, progress: &mut dyn FnMut(Download<'_>)) -> Result<Checkpoint> {
        let Self { client, commit, selection, snapshot, .. } = self;
        let layout = Layout::among(&selection.files);
        let is_settings = |file: &str| [CONFIG, INDEX].contains(&file) || sentence_transformers::FILES.contains(&file);
        self.fetch(selection.files.iter().filter(|file| is_settings(file)), progress)?;
        let (container, mut weights) = match &layout {
            None => (Container::Gguf, selection.files.clone()),
            Some(Layout::Indexed) => (Container::Safetensors, indexed_shards(selection, snapshot.folder())?),
            Some(Layout::Files(files)) => (Container::Safetensors, files.iter().map(text).collect()),
        };
        weights.retain(|file| !snapshot.has(file));
        let files = headers::fetch(client, commit, &weights, snapshot.folder(), container)?;
        Checkpoint::from_headers(&selection.path_in(snapshot.folder()), layout, &files)
    }

    /// Downloads those of `files` that the snapshot lacks.
    fn fetch<'f>(
        &self,
        files: impl IntoIterator<Item = &'f String>,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<()> {
        for file in files.into_iter().filter(|file| !self.snapshot.has(file)) {
            let remote = self.client.metadata(&self.commit, file)?;
            download::fetch(&self.client, &remote, &self.cache.blob(&remote.etag)?, &self.snapshot, progress)?;
        }
        Ok(())
    }
}

/// The path of the model that `name` means, if all of it is in `snapshot`.
fn cached_model(snapshot: &Snapshot, name: &ModelName) -> Option<PathBuf> {
    let selection = match snapshot.recorded_listing() {
        Some(listing) => select(name, &listing).ok()?,
        None => select::select_cached(name, &snapshot.files())?,
    };
    let shards = indexed_shards(&selection, snapshot.folder()).ok()?;
    selection.files.iter().chain(&shards).all(|file| snapshot.has(file)).then(|| selection.path_in(snapshot.folder()))
}

fn indexed_shards(selection: &Selection, folder: &Path) -> Result<Vec<String>> {
    Ok(if selection.is_indexed() { Index::read(folder)?.files() } else { Vec::new() })
}
