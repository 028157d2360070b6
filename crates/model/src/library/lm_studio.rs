//! LM Studio's models, which are only ever read. Each folder `PUBLISHER/MODEL` holds files of that hub repository.

use std::path::{Path, PathBuf};

use crate::env::Env;
use crate::hub::models_among;
use crate::names::text;
use crate::{Entry, Store, file};

const MAX_SETTINGS_BYTES: u64 = 4 << 20;

/// The folder that LM Studio's settings name, or else `models` in its home.
pub(super) fn store(env: &Env) -> Option<PathBuf> {
    let read = |path: PathBuf| file::read_text(&path, MAX_SETTINGS_BYTES).ok().flatten();
    let user = env.user_home()?;
    let pointed = read(user.join(".lmstudio-home-pointer")).filter(|text| !text.trim().is_empty());
    let old_home = Some(user.join(".cache/lm-studio")).filter(|home| home.exists());
    let home = pointed.map(|text| user.join(text.trim())).or(old_home).unwrap_or_else(|| user.join(".lmstudio"));
    let settings = read(home.join("settings.json")).and_then(|it| serde_json::from_str::<serde_json::Value>(&it).ok());
    let chosen = settings.as_ref().and_then(|it| it["downloadsFolder"].as_str()).filter(|folder| !folder.is_empty());
    Some(home.join(chosen.unwrap_or("models")))
}

pub(super) fn list(store: &Path) -> Vec<Entry> {
    let inside = |folder: &Path| file::list(folder).unwrap_or_default();
    let mut entries = Vec::new();
    for publisher in inside(store) {
        for model in inside(&store.join(&publisher)) {
            let (repo, folder) = (format!("{}/{}", text(&publisher), text(&model)), store.join(&publisher).join(model));
            entries.extend(models_among(Store::LmStudio, &repo, &folder, None));
        }
    }
    entries
}
