//! Rewords the errors of llguidance and of the regex parser.

/// llguidance's message, without its place in a grammar that the user never saw.
pub(super) fn summarize(error: &dyn std::fmt::Display) -> String {
    let message = error.to_string().replace("NoExtensionBias", "no token can come next");
    if ["too many expressions constructed", "lexer precomputation failed"].iter().any(|text| message.contains(text)) {
        return "a pattern is too complex: it has too many optional parts or alternatives".into();
    }
    let mut lines = message.lines();
    let first = lines.next().and_then(|line| line.rsplit("failed to compile JSON schema: ").next()).unwrap_or_default();
    // A regular expression's error gives its cause on a later line.
    let cause = lines.find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
    first.chars().chain(cause.chars()).take(300).collect()
}
