//! What can go wrong in loading and running a model.

mod cause;

use dwell_exec::Error as Exec;
use dwell_runtime::Error as Runtime;
use dwell_text::Error as Text;

pub(crate) use self::cause::Cause;

/// The result of loading or running a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded or run.
///
/// It prints as one line for people, then a `help:` line where there is a way out. The words may change: a program
/// should ask for the [`kind`](Self::kind).
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(pub(crate) Box<Cause>);

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model could not be found, downloaded or read, or it is damaged, or of a kind that is not supported.
    Model,
    /// A device or the CUDA compiler is missing, or failed, or cannot run this model.
    Device,
    /// The model does not fit the memory that there is, or that it was allowed.
    Memory,
    /// An option of a builder, a request or a measurement is out of range, or at odds with another.
    InvalidOption,
    /// The text, the tokens, or the chat with its tools and schemas, cannot be made into a prompt.
    InvalidPrompt,
    /// The model takes no chats, only text to continue.
    NoChatTemplate,
    /// The prompt leaves no room in the context for a reply, or an input is longer than the context.
    #[non_exhaustive]
    PromptTooLong {
        /// The prompt's tokens. For one that is far too long, this may be an estimate.
        tokens: usize,
        /// The tokens that the context holds.
        context: usize,
    },
    /// Too many requests are waiting. The same one may succeed later.
    QueueFull,
    /// A reply cannot go on: its logits are not finite, or its bias and its grammar leave no token.
    NoToken,
    /// The engine aborted the request, through no fault of the request. [`Status::failure`](crate::Status::failure)
    /// tells whether later ones can succeed.
    Abandoned,
    /// The caller cancelled the building of a prompt.
    Cancelled,
    /// The model was asked for what is not its [`Task`](crate::Task).
    WrongTask,
}

impl Error {
    /// Its category.
    pub fn kind(&self) -> ErrorKind {
        match *self.0 {
            Cause::Model(_) | Cause::GenerationConfig { .. } | Cause::OwnArchitecture(_) => ErrorKind::Model,
            Cause::Text(Text::Model(_) | Text::Missing { .. } | Text::Corrupt { .. } | Text::Unsupported { .. }) => {
                ErrorKind::Model
            }
            Cause::Text(Text::Constraint(_)) | Cause::NothingAllowed | Cause::NotFinite { .. } => ErrorKind::NoToken,
            Cause::Text(Text::OllamaTemplate { .. }) => ErrorKind::NoChatTemplate,
            Cause::Text(Text::Cancelled) => ErrorKind::Cancelled,
            Cause::Text(_) | Cause::EmptyPrompt | Cause::UnknownToken { .. } | Cause::TextTooShort { .. } => {
                ErrorKind::InvalidPrompt
            }
            Cause::Exec(
                Exec::Circuit(_) | Exec::Model(_) | Exec::Read(_) | Exec::Tensor { .. } | Exec::UnboundOutput(_),
            ) => ErrorKind::Model,
            Cause::Runtime(Runtime::OutOfMemory { .. })
            | Cause::Exec(
                Exec::Runtime(Runtime::OutOfMemory { .. })
                | Exec::HostCacheTooSmall { .. }
                | Exec::OutOfHostMemory { .. },
            )
            | Cause::GpuTooSmall { .. }
            | Cause::HostCacheTooLarge { .. }
            | Cause::HostTooSmall { .. } => ErrorKind::Memory,
            Cause::Exec(Exec::NoExperts | Exec::NoEncoder(_) | Exec::QuantizeGguf(_))
            | Cause::InvalidOption(_)
            | Cause::ContextTooShort { .. }
            | Cause::MegakernelOnCpu
            | Cause::HostMemoryQuantized => ErrorKind::InvalidOption,
            Cause::Exec(_) | Cause::Runtime(_) => ErrorKind::Device,
            Cause::NoChatTemplate(_) => ErrorKind::NoChatTemplate,
            Cause::WrongTask { .. } => ErrorKind::WrongTask,
            Cause::PromptTooLong { tokens, context, .. } | Cause::InputTooLong { tokens, context, .. } => {
                ErrorKind::PromptTooLong { tokens, context }
            }
            Cause::QueueFull => ErrorKind::QueueFull,
            Cause::Failed(_) => ErrorKind::Abandoned,
        }
    }

    pub(crate) fn cause(&self) -> &Cause {
        &self.0
    }

    pub(crate) fn option(message: impl Into<String>) -> Self {
        Cause::InvalidOption(message.into()).into()
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Cause::Failed(message.into()).into()
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self(Box::new(cause))
    }
}

/// Lets `?` take the errors of the crates below, which are no part of this one's interface.
macro_rules! caused_by {
    ($($variant:ident: $error:ty),*) => {$(
        #[doc(hidden)]
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                Cause::$variant(error).into()
            }
        }
    )*};
}

caused_by!(Model: dwell_model::Error, Text: Text, Exec: Exec, Runtime: Runtime);
