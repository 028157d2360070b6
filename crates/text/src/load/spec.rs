//! What is loaded from a checkpoint, in the same form for both containers.

use crate::added_tokens::StripFlags;
use crate::model::Model;
use crate::postprocessor::PostProcessor;
use crate::pretokenizer::Step;
use crate::vocabulary::Vocabulary;

pub(crate) struct TokenizerSpec {
    pub(crate) vocabulary: Vocabulary,
    pub(crate) strip: StripFlags,
    pub(crate) steps: Vec<Step>,
    pub(crate) model: Model,
    pub(crate) post_processor: PostProcessor,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) suppressed: Vec<u32>,
}

/// The Jinja source of a model's chat templates.
pub(crate) struct TemplateSources {
    pub(crate) default: Option<String>,
    /// Used instead when the chat has tools.
    pub(crate) tool_use: Option<String>,
    /// Variables such as `bos_token`, each with the token's text.
    pub(crate) tokens: Vec<(&'static str, String)>,
}
