//! Finding Ollama's stores, and the models in them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::env::Env;
use crate::ollama::{MANIFESTS, Manifest};
use crate::store::sha256;
use crate::{Container, Entry, Store, file};

/// Ollama's own registry, which names leave out.
const DEFAULT_HOSTS: [&str; 2] = ["registry.ollama.ai/", "ollama.com/"];

/// `OLLAMA_MODELS`, or else the user's store and those that a system service may have.
pub(super) fn stores(env: &Env) -> Vec<PathBuf> {
    if let Some(store) = env.path("OLLAMA_MODELS") {
        return vec![store];
    }
    let own = env.user_home().map(|home| home.join(".ollama/models"));
    own.into_iter().chain(dwell_sys::dirs::OLLAMA_SERVICE_STORES.iter().map(PathBuf::from)).collect()
}

/// Where several stores have a name, the first wins.
pub(super) fn list(stores: &[PathBuf]) -> Vec<Entry> {
    let folders = stores.iter().flat_map(|store| MANIFESTS.map(|name| store.join(name)));
    let manifests = folders.flat_map(|folder| {
        file::walk(&folder, 3).into_iter().filter_map(move |it| Some((name(&it)?, folder.join(it))))
    });
    let mut seen = BTreeSet::new();
    manifests.filter(|(name, _)| seen.insert(name.clone())).filter_map(|(name, path)| entry(name, &path)).collect()
}

/// What `ollama list` calls the manifest `HOST/NAMESPACE/MODEL/TAG`.
fn name(manifest: &str) -> Option<String> {
    let (model, tag) = manifest.rsplit_once('/').filter(|(model, _)| model.split('/').count() == 3)?;
    let hosted = DEFAULT_HOSTS.iter().find_map(|host| model.strip_prefix(host));
    let model = hosted.map_or(model, |rest| rest.strip_prefix("library/").unwrap_or(rest));
    Some(format!("{model}:{tag}"))
}

/// A damaged manifest is listed too, and opening it says what is wrong.
fn entry(name: String, path: &Path) -> Option<Entry> {
    let entry = Entry::new(name, Store::Ollama, Container::Gguf, path.into(), vec![path.into()]);
    let Ok(manifest) = Manifest::read(path) else { return Some(entry) };
    Some(Entry {
        container: manifest.container()?,
        bytes: manifest.bytes(),
        digest: sha256(&fs::read(path).ok()?),
        files: manifest.files(),
        ..entry
    })
}
