//! Every error, with its message.

use std::path::PathBuf;

use crate::Task;
use crate::prompt::COUNTED_EXCESS;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    /// The model's files could not be found, downloaded or read.
    #[error(transparent)]
    Model(dwell_model::Error),

    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Text(dwell_text::Error),

    /// The model does not match its architecture, or an executor could not run it.
    #[error(transparent)]
    Exec(dwell_exec::Error),

    /// The model does not match the user's architecture file, which is likelier to be at fault than the model.
    #[error(
        "{}\nhelp: check the architecture file against the model's settings and tensors",
        .0.to_string().lines().next().unwrap_or_default()
    )]
    OwnArchitecture(dwell_exec::Error),

    /// A device or the CUDA compiler is missing, or failed.
    #[error(transparent)]
    Runtime(dwell_runtime::Error),

    #[error("{0}")]
    InvalidOption(String),

    #[error("{path} is corrupt: {why}\nhelp: download it again, or remove it")]
    GenerationConfig { path: PathBuf, why: String },

    #[error("{0} has no chat template, so it takes no messages\nhelp: give it plain text to continue, with --raw")]
    NoChatTemplate(PathBuf),

    #[error("{}", wrong_task(*.has, *.wanted))]
    WrongTask { has: Task, wanted: Task },

    #[error(
        "the text has {}{tokens} tokens, but the context holds {context}\nhelp: split it, or cut it with \
         --truncate or \"truncate\": true{}",
        if *.tokens >= .context.saturating_add(COUNTED_EXCESS) { "at least " } else { "" },
        or_raise_context(*.tokens - 1, *.trained)
    )]
    InputTooLong { tokens: usize, context: usize, trained: usize },

    #[error("the prompt has no tokens")]
    EmptyPrompt,

    #[error(
        "the prompt has {tokens} tokens, but the context holds {context}, the reply's included\nhelp: shorten the \
         prompt{}",
        or_raise_context(*.tokens, *.trained)
    )]
    PromptTooLong { tokens: usize, context: usize, trained: usize },

    #[error(
        "the prompt has token {token}, but the model knows only {vocabulary} tokens\nhelp: check that the tokenizer \
         belongs to this model"
    )]
    UnknownToken { token: u32, vocabulary: usize },

    #[error("the logit bias and the constraints together forbid every token")]
    NothingAllowed,

    #[error("too many requests are waiting\nhelp: try again shortly")]
    QueueFull,

    /// The engine could not go on with a request. The text is the whole message.
    #[error("{0}")]
    Failed(String),

    #[error("the work needs a context of {needed} tokens, but the engine was loaded with {context}")]
    ContextTooShort { needed: usize, context: usize },

    #[error("the text has {tokens} tokens, but one chunk takes {chunk}\nhelp: give a longer text, or lower --ctx")]
    TextTooShort { tokens: usize, chunk: usize },

    #[error(
        "the model's logits after {tokens} tokens are not all finite numbers\nhelp: its weights may be corrupt: \
         download them again; `dwell circuit diff` tells whether a kernel is at fault"
    )]
    NotFinite { tokens: usize },

    #[error(
        "the megakernel runs only on a GPU\nhelp: leave out --executor; `dwell doctor` shows whether a GPU can be used"
    )]
    MegakernelOnCpu,

    #[error(
        "experts that --host-memory or the free memory cannot hold are read as the model's files have them, which \
         rules out --quantize\nhelp: use a GGUF file that is already quantised"
    )]
    HostMemoryQuantized,

    #[error(
        "cannot allocate {} MiB of memory for a context of {context} tokens\nhelp: lower --ctx{}{}, or close programs \
         that hold some",
        .len.div_ceil(1 << 20),
        if *.sequences > 1 { " or --parallel" } else { "" },
        if *.has_cache { " or --host-memory" } else { "" }
    )]
    HostTooSmall { len: usize, context: usize, sequences: usize, has_cache: bool },

    #[error(
        "there is not enough memory for an expert cache of {} MiB\nhelp: lower --host-memory, or close programs that \
         hold some",
        .bytes.div_ceil(1 << 20)
    )]
    HostCacheTooLarge { bytes: u64 },

    /// `name` is the card's, unless the budget is what the user allowed. A context of `fitting` tokens would
    /// fit, and so would so many `sequences`.
    #[error(
        "the model needs {} MiB of GPU memory with a context of {context} tokens{}, but {}\nhelp: {}",
        .needed.div_ceil(1 << 20),
        .expert_cache.map_or(String::new(), |bytes| format!(" and {} MiB of experts", bytes >> 20)),
        limit(.name.as_deref(), *.budget),
        ways_to_fit(.name.is_none(), *.needed, *.fitting, *.sequences, .expert_cache.is_some())
    )]
    GpuTooSmall {
        name: Option<String>,
        needed: u64,
        budget: u64,
        context: usize,
        fitting: Option<usize>,
        sequences: Option<usize>,
        expert_cache: Option<u64>,
    },
}

fn wrong_task(has: Task, wanted: Task) -> String {
    let (kind, usage) = match has {
        Task::Generate => ("generates text", "`dwell run` or /v1/chat/completions"),
        Task::Embed => ("is an embedding model", "`dwell embed` or /v1/embeddings"),
        Task::Rerank => ("is a reranker", "`dwell embed --query` or /v1/rerank"),
    };
    let (lack, other) = match wanted {
        Task::Generate => ("cannot generate text", "a chat model"),
        Task::Embed => ("computes no embeddings", "an embedding model, such as sentence-transformers/all-MiniLM-L6-v2"),
        Task::Rerank => ("cannot rerank", "a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2"),
    };
    format!("this model {kind}, and {lack}\nhelp: choose {other}; this one is for {usage}")
}

fn limit(card: Option<&str>, bytes: u64) -> String {
    card.map_or_else(
        || format!("--gpu-memory allows {} MiB", bytes >> 20),
        |name| format!("{name} has {} MiB free", bytes >> 20),
    )
}

fn ways_to_fit(
    is_capped: bool,
    needed: u64,
    fitting: Option<usize>,
    sequences: Option<usize>,
    has_cache: bool,
) -> String {
    let flags = [fitting.map(|tokens| format!("--ctx {tokens}")), sequences.map(|count| format!("--parallel {count}"))];
    let context = match Vec::from_iter(flags.into_iter().flatten()).join(" or ") {
        flags if flags.is_empty() => "use a smaller quantisation".into(),
        flags => format!("{flags} would fit; or try --kv-cache q8_0"),
    };
    let cache = if has_cache { ", lower --expert-cache" } else { "" };
    let advice = match is_capped {
        true => format!("allow --gpu-memory {}MiB", needed.div_ceil(1 << 20)),
        false => "close other programs that use the GPU".into(),
    };
    format!("{context}{cache}, {advice}, or use --device cpu")
}

fn or_raise_context(tokens: usize, trained: usize) -> String {
    if tokens < trained { format!(", or raise --ctx: the model takes up to {trained}") } else { String::new() }
}
