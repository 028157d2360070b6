//! Which of a repository's files make the model that was asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{HubError, ModelName};
use crate::names::{ShardName, is_draft, is_model_entry, strip_extension, text};
use crate::safetensors::{CONFIG, INDEX, Layout};
use crate::sentence_transformers;

const DEFAULT_QUANT: &str = "Q4_K_M";

/// The files beside safetensors that a model cannot do without.
const REQUIRED_SIDECARS: [&str; 2] = [CONFIG, "tokenizer_config.json"];
/// It needs one of these too.
const TOKENIZERS: [&str; 2] = ["tokenizer.json", "tiktoken.model"];
const OPTIONAL_SIDECARS: [&str; 5] = [
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    // It says which prompts DeepSeek V4 takes.
    "encoding/encoding_dsv4.py",
];

fn optional_sidecars() -> impl Iterator<Item = &'static str> {
    OPTIONAL_SIDECARS.into_iter().chain(sentence_transformers::FILES)
}

/// The files of one model, but for those that an index among them names.
pub(super) struct Selection {
    pub(super) files: Vec<String>,
    pub(super) gguf: bool,
}

impl Selection {
    pub(super) fn is_indexed(&self) -> bool {
        self.files.iter().any(|file| file == INDEX)
    }

    /// What to open, once the files are in `folder`.
    pub(super) fn path_in(&self, folder: &Path) -> PathBuf {
        if self.gguf { folder.join(&self.files[0]) } else { folder.into() }
    }
}

/// Picks from the `listing` of a whole repository.
pub(super) fn select(name: &ModelName, listing: &[String]) -> Result<Selection, HubError> {
    let repo = || name.repo.to_owned();
    let listed = |file: &str| listing.iter().any(|listed| listed == file);
    let is_model = |file: &&str| strip_extension(file, "gguf").is_some() && is_model_entry(file);
    let mut ggufs: Vec<_> = listing.iter().map(String::as_str).filter(is_model).collect();
    let layout = Layout::among(listing).filter(|_| listed(CONFIG));
    if layout.is_some() || !ggufs.iter().all(|file| is_draft(file)) {
        ggufs.retain(|&file| !is_draft(file) || name.quant == Some(file));
    }

    let selection = match (name.quant, layout, ggufs.as_slice()) {
        (None, Some(layout), _) => {
            let tokenizer = TOKENIZERS.into_iter().find(|file| listed(file));
            let sidecars =
                REQUIRED_SIDECARS.into_iter().chain(tokenizer).chain(optional_sidecars()).filter(|file| listed(file));
            let weights = match layout {
                Layout::Indexed => vec![INDEX.into()],
                Layout::Files(files) => files.iter().map(text).collect(),
            };
            Selection { files: sidecars.map(String::from).chain(weights).collect(), gguf: false }
        }
        (_, None, []) => return Err(HubError::NoWeights { repo: repo() }),
        (Some(quant), Some(_), []) => return Err(HubError::NoGguf { repo: repo(), quant: quant.into() }),
        (None, None, [only]) => with_shards(only),
        (quant, ..) => with_shards(choose(name.repo, quant.unwrap_or(DEFAULT_QUANT), &ggufs)?),
    };
    match selection.files.iter().find(|file| !listed(file)) {
        Some(file) => Err(HubError::NoShard { repo: repo(), file: file.clone() }),
        None => Ok(selection),
    }
}

/// Picks from the `files` that another program has cached, which may be any part of the repository. So a lone GGUF file
/// need not be the default one, and a tokenizer that is not here may yet be on the hub.
pub(super) fn select_cached(name: &ModelName, files: &[String]) -> Option<Selection> {
    let files = &Vec::from_iter(files.iter().filter(|file| !is_draft(file) || name.quant == Some(file)).cloned());
    let selection = select(name, files).ok()?;
    if selection.gguf {
        select(&ModelName { quant: name.quant.or(Some(DEFAULT_QUANT)), ..*name }, files).ok()
    } else {
        let has = |sidecar: &&str| files.iter().any(|file| file == sidecar);
        (REQUIRED_SIDECARS.iter().all(has) && TOKENIZERS.iter().any(has)).then_some(selection)
    }
}

/// Whether a repository's `file` is part of a model's configuration or tokenizer.
pub(super) fn is_sidecar(file: &Path) -> bool {
    REQUIRED_SIDECARS.into_iter().chain(TOKENIZERS).chain(optional_sidecars()).any(|sidecar| file == Path::new(sidecar))
}

/// The shortest end of the name of `file` that picks it from `listing` as a QUANT, if it is a GGUF model.
pub(super) fn label<'a>(repo: &str, file: &'a str, listing: &[String]) -> Option<&'a str> {
    strip_extension(file, "gguf").filter(|_| is_model_entry(file) && !is_draft(file))?;
    let (stem, picks) = (stem(file), |quant| {
        select(&ModelName { repo, quant: Some(quant) }, listing).is_ok_and(|selection| selection.files[0] == file)
    });
    // Unsloth's UD-Q4_K_M is another quantisation than Q4_K_M.
    let breaks = stem.rmatch_indices(['-', '.', '/']).filter(|&(at, _)| !stem[..at].ends_with("-UD"));
    let ends = breaks.map(|(at, _)| &stem[at + 1..]);
    Some(ends.chain([stem]).find(|end| !end.is_empty() && picks(*end)).unwrap_or(file))
}

fn with_shards(first: &str) -> Selection {
    let files = ShardName::parse_gguf(first)
        .map_or_else(|| vec![first.into()], |shard| shard.gguf_siblings().iter().map(text).collect());
    Selection { files, gguf: true }
}

/// The one of `ggufs` that is named `quant`, or has it as a word of its name.
fn choose<'a>(repo: &str, quant: &str, ggufs: &[&'a str]) -> Result<&'a str, HubError> {
    if let Some(file) = ggufs.iter().find(|file| **file == quant) {
        return Ok(file);
    }
    let wanted = quant.to_ascii_lowercase();
    let mut matches: Vec<_> = ggufs.iter().filter_map(|&file| Some((other_words(file, &wanted)?, file))).collect();
    // The plainest name wins if the others only add to it: Q4_K_M beats UD-Q4_K_M, and a whole file beats its shards.
    matches.sort_by_key(|(words, file)| (words.len(), file.len()));
    let (problem, choices) = match matches.first() {
        Some((plainest, file)) if matches.iter().all(|(words, _)| plainest.is_subset(words)) => return Ok(file),
        Some(_) => ("more than one", matches.iter().map(|&(_, file)| file.into()).collect()),
        None => ("no", labels(ggufs)),
    };
    Err(HubError::Choose { repo: repo.into(), problem, quant: quant.into(), choices })
}

/// A GGUF file's path without its shard numbers and extension.
fn stem(file: &str) -> &str {
    ShardName::parse(file)
        .and_then(|shard| str::from_utf8(shard.stem).ok())
        .or(strip_extension(file, "gguf"))
        .unwrap_or(file)
}

/// The rest of the words in `file`, if `quant` is among them. An underscore can start a quantisation's name but not end
/// it, or Q4_K would be found in Q4_K_S.
fn other_words(file: &str, quant: &str) -> Option<BTreeSet<String>> {
    const BREAKS: [char; 3] = ['-', '.', '/'];
    let stem = format!("/{}/", stem(file).to_ascii_lowercase());
    let is_word = |at: usize| {
        (stem[..at].ends_with(BREAKS) || stem[..at].ends_with('_')) && stem[at + quant.len()..].starts_with(BREAKS)
    };
    stem.match_indices(quant).find(|&(at, _)| is_word(at))?;
    Some(stem.replace(quant, "").split(BREAKS).filter(|word| !word.is_empty()).map(String::from).collect())
}

/// What to type for each of `ggufs`: the last word of its name, or all of it where that word is shared.
fn labels(ggufs: &[&str]) -> Vec<String> {
    let last_word = |file| stem(file).rsplit(['-', '.', '/']).next().unwrap_or_default();
    let mut uses = BTreeMap::new();
    ggufs.iter().for_each(|file| *uses.entry(last_word(file)).or_insert(0) += 1);
    ggufs.iter().map(|&file| if uses[last_word(file)] == 1 { last_word(file) } else { file }.into()).collect()
}
