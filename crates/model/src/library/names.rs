//! Matching the name that a user typed with the names of models.

use crate::hub::ModelName;
use crate::{Entry, NameError};

const KNOWN: &str = include_str!("known.txt");
const MAX_CANDIDATES: usize = 8;
/// No model's name is longer, and comparing two takes time in the product of their lengths.
const MAX_NAME_BYTES: usize = 1024;

/// Each well-known name, and the `owner/repo[:QUANT]` that it stands for.
pub fn known_names() -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = KNOWN.lines().filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| line.split_once(' ')).map(|(name, repo)| (name, repo.trim()))
}

pub(super) fn known_repo(name: &str) -> Option<&'static str> {
    let typed = Name::new(name);
    known_names().find(|(known, _)| Name::new(known) == typed).map(|(_, repo)| repo)
}

/// A name in lower case. Ollama's tag `latest` is the same as none.
#[derive(PartialEq)]
struct Name {
    base: String,
    tag: Option<String>,
}

impl Name {
    fn new(name: &str) -> Self {
        let name = name.to_lowercase();
        let (base, tag) = name.split_once(':').unwrap_or((&name, "latest"));
        let tag = tag.strip_suffix(":latest").unwrap_or(tag);
        Self { base: base.into(), tag: (tag != "latest").then(|| tag.into()) }
    }

    /// What `typed` leaves out of this name, if it is short for it: `-GGUF`, the tag, and the owner.
    fn omitted_by(&self, typed: &Self) -> Option<[bool; 3]> {
        let is_end_of =
            |base: &str| base.strip_suffix(&typed.base).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'));
        // `owner/repo` is a repository of its own, and not short for `owner/repo-GGUF`.
        let shorter = self.base.strip_suffix("-gguf").filter(|_| !typed.base.contains('/'));
        let base = [Some(&*self.base), shorter].into_iter().flatten().find(|it| is_end_of(it))?;
        (typed.tag.is_none() || typed.tag == self.tag).then_some([
            base != self.base,
            typed.tag != self.tag,
            base != typed.base,
        ])
    }
}

/// The index of the one of `names` that `name` means. In either case, it may leave out the owner, the tag or
/// quantisation, and with the owner a repository's `-GGUF`: the name that it leaves least out of wins. Failing that, a
/// well-known name means its repository.
pub fn find_name(name: &str, names: &[&str]) -> Result<usize, NameError> {
    let found = match (matches(name, names), known_repo(name)) {
        (found, Some(repo)) if found.is_empty() => matches(repo, names),
        (found, _) => found,
    };
    match found[..] {
        [index] => Ok(index),
        [] => Err(NameError::Unknown { name: name.into(), candidates: nearest(name, names) }),
        _ => Err(NameError::Ambiguous {
            name: name.into(),
            candidates: found.iter().map(|&it| names[it].into()).collect(),
        }),
    }
}

fn matches(name: &str, names: &[&str]) -> Vec<usize> {
    let typed = Name::new(name);
    let ranks: Vec<_> = names.iter().map(|&it| Some((Name::new(it).omitted_by(&typed)?, it != name))).collect();
    let best = ranks.iter().flatten().min();
    (0..names.len()).filter(|&index| best.is_some() && ranks[index].as_ref() == best).collect()
}

/// The index of `name` among `names`, in either case, with nothing left out.
pub(super) fn find_whole(name: &str, names: &[&str]) -> Option<usize> {
    matches(name, names).into_iter().find(|&index| Name::new(names[index]) == Name::new(name))
}

/// `name`, with its repository in the case that the cache has it in. The hub ignores case, and the cache does not.
pub(super) fn respell_repo<'a>(name: &str, cached: impl Iterator<Item = &'a Entry>) -> String {
    let Some(typed) = ModelName::parse(name) else { return name.into() };
    let repos = cached.filter_map(|entry| ModelName::parse(&entry.name)).map(|it| it.repo);
    let same = repos.filter(|repo| repo.eq_ignore_ascii_case(typed.repo)).min_by_key(|repo| *repo != typed.repo);
    same.map_or(name.into(), |repo| name.replacen(typed.repo, repo, 1))
}

/// The `names` that `name` may be a part or a misspelling of, nearest first.
pub(super) fn nearest(name: &str, names: &[&str]) -> Vec<String> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        return Vec::new();
    }
    let typed = name.to_lowercase();
    let typed_base = Name::new(name).base;
    let distance = |name: &str| {
        let name = name.to_lowercase();
        let base = Name::new(&name).base;
        let short = |name: &str| name.rsplit('/').next().unwrap_or_default().replace("-gguf", "");
        let whole = [name.clone(), short(&name)].map(|form| strsim::damerau_levenshtein(&typed, &form));
        let untagged = [base.clone(), short(&base)].map(|form| strsim::damerau_levenshtein(&typed_base, &form));
        let (whole, untagged) = (whole[0].min(whole[1]), untagged[0].min(untagged[1]));
        let is_near = untagged <= (typed_base.len() / 4).clamp(1, 4) || (typed.len() > 2 && name.contains(&typed_base));
        is_near.then_some((untagged, whole))
    };
    let mut near: Vec<_> = names.iter().filter_map(|&name| Some((distance(name)?, name))).collect();
    near.sort();
    near.dedup();
    near.into_iter().take(MAX_CANDIDATES).map(|(_, name)| name.into()).collect()
}
