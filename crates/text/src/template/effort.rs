//! Maps a request's reasoning effort to a level that the template supports.

use serde_json::{Map, Value};

use crate::error::{Error, Result};

const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The levels of gpt-oss, which any template is assumed to know.
const USUAL: [&str; 3] = ["low", "medium", "high"];

/// `render` gives a prompt if the template accepts a level. One that accepts anything may just print it, so it gets an
/// unusual level only if its source names that level.
pub(super) fn supported(source: &str, render: impl Fn(&str) -> Option<String>) -> Vec<&'static str> {
    if !source.contains("reasoning_effort") {
        return USUAL.into();
    }
    let unknown = render("_effort_");
    let is_named =
        |level| level != "none" && ['\'', '"'].iter().any(|quote| source.contains(&format!("{quote}{level}{quote}")));
    let tried = LEVELS.into_iter().filter(|&level| unknown.is_none() || USUAL.contains(&level) || is_named(level));
    let prompts = tried.filter_map(|level| Some((level, render(level)?)));
    let mut levels = Vec::from_iter(prompts.map(|(level, prompt)| (level, Some(prompt) == unknown)));
    // GLM-5 takes any level that it does not name for one that it does, and that is its highest.
    let has_fallback = levels.iter().any(|&(level, is_as_unknown)| is_as_unknown && is_named(level));
    if has_fallback && levels.iter().any(|&(_, is_as_unknown)| !is_as_unknown) {
        levels.retain(|&(level, is_as_unknown)| !is_as_unknown || is_named(level));
    }
    levels.into_iter().map(|(level, _)| level).collect()
}

/// The variables for the supported level that is nearest to `effort`, or the higher of two.
pub(super) fn nearest(effort: Option<&str>, supported: &[&str]) -> Result<Map<String, Value>> {
    let Some(effort) = effort else { return Ok(Map::new()) };
    let rank = |level: &str| LEVELS.iter().position(|known| *known == level);
    let wanted = rank(effort).ok_or_else(|| {
        Error::chat(
            format!("the reasoning effort {effort:?} is not known"),
            "use none, minimal, low, medium, high, xhigh or max",
        )
    })?;
    let thinks = Some(wanted) >= rank("low");
    let candidates = supported.iter().rev().filter(|&&level| !thinks || level != "none");
    let level = candidates.min_by_key(|level| rank(level).map(|rank| rank.abs_diff(wanted)));
    Ok(variables(thinks, level.copied().unwrap_or(effort)))
}

/// The effort, under each name that some template reads.
pub(super) fn variables(thinks: bool, level: &str) -> Map<String, Value> {
    let flags = ["enable_thinking", "thinking"].map(|name| (name.into(), thinks.into()));
    flags.into_iter().chain([("reasoning_effort".into(), level.into())]).collect()
}
