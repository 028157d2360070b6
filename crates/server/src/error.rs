//! Errors, in each API's own format.

use axum::http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use tokio::task::JoinError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A message may quote any part of the request, and is held until the client reads it.
const MAX_MESSAGE_BYTES: usize = 4096;

/// Whose API conventions a response follows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Vendor {
    OpenAi,
    Anthropic,
    Ollama,
    LlamaCpp,
}

impl Vendor {
    pub(crate) fn of(path: &str, headers: &HeaderMap) -> Self {
        match path {
            "/completion" | "/infill" | "/tokenize" | "/detokenize" | "/apply-template" | "/props" => Self::LlamaCpp,
            _ if path.starts_with("/api/") => Self::Ollama,
            _ if path.contains("/messages") || headers.contains_key("anthropic-version") => Self::Anthropic,
            _ => Self::OpenAi,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Invalid,
    Unsupported,
    WrongTask,
    PromptTooLong {
        tokens: usize,
        context: usize,
    },
    Unauthorized,
    Forbidden,
    NotFound,
    UnknownModel,
    UnknownResponse,
    NotImplemented,
    Method,
    Timeout,
    TooLarge,
    Busy,
    Loading,
    /// The engine failed while it served this request.
    Internal,
    /// The engine failed earlier.
    EngineFailed,
    /// Its work was stopped, to start again in the slow lane or because the client has gone. No client sees this.
    Cancelled,
    /// Its work needs the model that the message names, and is to start again once that is loaded. No client sees this.
    NotLoaded,
    /// It is to start again once the other open requests leave it this much memory. No client sees this.
    NoMemory {
        bytes: usize,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub(crate) kind: Kind,
    /// It may quote the request, so it is never logged.
    pub(crate) message: String,
    /// The path of the field at fault.
    pub(crate) param: Option<String>,
}

impl Kind {
    /// The status, OpenAI's `code` and `type`, and Anthropic's `type`.
    fn names(self) -> (StatusCode, &'static str, &'static str, &'static str) {
        const INVALID: &str = "invalid_request_error";
        match self {
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_value", INVALID, INVALID),
            Self::Unsupported => (StatusCode::BAD_REQUEST, "unsupported_parameter", INVALID, INVALID),
            Self::WrongTask => (StatusCode::BAD_REQUEST, "model_not_supported", INVALID, INVALID),
            Self::PromptTooLong { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded", INVALID, INVALID),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key", INVALID, "authentication_error"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "origin_not_allowed", INVALID, "permission_error"),
            Self::NotFound => (StatusCode::NOT_FOUND, "unknown_url", INVALID, "not_found_error"),
            Self::UnknownModel => (StatusCode::NOT_FOUND, "model_not_found", INVALID, "not_found_error"),
            Self::UnknownResponse => (StatusCode::BAD_REQUEST, "previous_response_not_found", INVALID, INVALID),
            Self::NotImplemented => (StatusCode::NOT_IMPLEMENTED, "not_implemented", INVALID, INVALID),
            Self::Method => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", INVALID, INVALID),
            Self::Timeout => (StatusCode::REQUEST_TIMEOUT, "request_timeout", INVALID, "timeout_error"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", INVALID, "request_too_large"),
            Self::Busy => {
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", "rate_limit_error", "rate_limit_error")
            }
            Self::Loading => (StatusCode::SERVICE_UNAVAILABLE, "model_loading", "server_error", "overloaded_error"),
            Self::Internal | Self::Cancelled | Self::NotLoaded | Self::NoMemory { .. } => {
                (StatusCode::INTERNAL_SERVER_ERROR, "server_error", "server_error", "api_error")
            }
            Self::EngineFailed => (StatusCode::SERVICE_UNAVAILABLE, "server_error", "server_error", "api_error"),
        }
    }

    pub(crate) fn status(self) -> StatusCode {
        self.names().0
    }

    pub(crate) fn code(self) -> &'static str {
        self.names().1
    }

    pub(crate) fn with_message(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: truncate_middle(message.into()), param: None }
    }
}

/// Keeps both ends of a text that is too long, since the last line is the help.
pub(crate) fn truncate_middle(text: String) -> String {
    if text.len() <= MAX_MESSAGE_BYTES {
        return text;
    }
    let [head, tail] =
        [MAX_MESSAGE_BYTES / 2, text.len() - MAX_MESSAGE_BYTES / 2].map(|at| text.floor_char_boundary(at));
    format!("{}...{}", &text[..head], &text[tail..])
}

impl Error {
    pub(crate) fn json(&self, vendor: Vendor, request_id: &str) -> Value {
        let (_, code, openai_type, anthropic_type) = self.kind.names();
        match (vendor, self.kind) {
            (Vendor::OpenAi, _) => {
                json!({"error": {"message": self.message, "type": openai_type, "param": self.param, "code": code}})
            }
            // Apps look for these words.
            (Vendor::Ollama, Kind::UnknownModel) => json!({"error": format!("model not found: {}", self.message)}),
            (Vendor::Ollama, _) => json!({"error": self.message}),
            (Vendor::LlamaCpp, kind) => {
                let mut error =
                    json!({"code": kind.status().as_u16(), "message": self.message, "type": anthropic_type});
                if let Kind::PromptTooLong { tokens, context } = kind {
                    // Clients match these words too.
                    error["message"] =
                        format!("the request exceeds the available context size. {}", self.message).into();
                    error["type"] = "exceed_context_size_error".into();
                    (error["n_prompt_tokens"], error["n_ctx"]) = (tokens.into(), context.into());
                }
                json!({"error": error})
            }
            (Vendor::Anthropic, kind) => {
                let message = match kind {
                    // Claude Code parses both numbers from this exact wording, to learn how much history to drop.
                    Kind::PromptTooLong { tokens, context } => {
                        format!("prompt is too long: {tokens} tokens > {context} maximum")
                    }
                    _ => self.message.clone(),
                };
                json!({"type": "error", "error": {"type": anthropic_type, "message": message}, "request_id": request_id})
            }
        }
    }

    pub(crate) fn too_long(tokens: usize, context: usize) -> Self {
        // Agents that do not look at the code match the words up to the first number.
        Kind::PromptTooLong { tokens, context }.with_message(format!(
            "This model's maximum context length is {context} tokens, but the prompt has {tokens} tokens\n\
             help: shorten it, or start the server with a larger --ctx"
        ))
    }
}

/// For an error in making or submitting a prompt.
impl From<dwell_engine::Error> for Error {
    fn from(error: dwell_engine::Error) -> Self {
        use dwell_engine::ErrorKind as Engine;
        let message = error.to_string();
        match error.kind() {
            Engine::PromptTooLong { tokens, context, .. } => Self::too_long(tokens, context),
            Engine::QueueFull => Kind::Busy.with_message("the queue is full\nhelp: try again shortly"),
            Engine::WrongTask => Error { param: Some("model".into()), ..Kind::WrongTask.with_message(message) },
            Engine::Abandoned => Kind::EngineFailed.with_message(message),
            Engine::Cancelled => Kind::Cancelled.with_message(message),
            _ if dwell_engine::internal::is_ollama_template(&error) => Kind::Invalid.with_message(message),
            Engine::NoChatTemplate => Kind::Invalid.with_message(
                "the model has no chat template, so it takes no messages\n\
                 help: use /v1/completions, or start the server with --chat-template-file",
            ),
            Engine::InvalidPrompt | Engine::InvalidOption => Kind::Invalid.with_message(message),
            _ => Kind::Internal.with_message(message),
        }
    }
}

/// For a panic on another thread.
impl From<JoinError> for Error {
    fn from(_: JoinError) -> Self {
        Kind::Internal.with_message("the server failed on this request\nhelp: see its standard error")
    }
}
