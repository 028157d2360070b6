//! What can go wrong. Messages do not name the input: the caller knows what it is called.

/// Why a JPEG was not transcoded.
///
/// A variant may come to say more, so match it as `Error::Corrupt { .. }`. The words of a message may change.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes do not begin as a JPEG does.
    #[error("not a JPEG: it does not begin with the bytes FF D8")]
    NotJpeg,
    /// The JPEG ends before its image does.
    #[error("the JPEG is cut short: {0}\nhelp: copy or download it again")]
    #[non_exhaustive]
    CutShort(&'static str),
    /// The JPEG breaks the rules of its format.
    #[error("the JPEG is corrupt: {0}\nhelp: restore it from another copy")]
    #[non_exhaustive]
    Corrupt(&'static str),
    /// An abbreviated JPEG came without the tables that it was coded with.
    #[error("the JPEG uses {0}\nhelp: if it is a tile whose tables are kept apart, give those tables too")]
    #[non_exhaustive]
    MissingTable(&'static str),
    /// The JPEG is valid, but of a kind that is not read.
    #[error("the JPEG {0}, which is not supported")]
    #[non_exhaustive]
    Unsupported(&'static str),
    /// The header declares more pixels than [`Options::max_pixels`](crate::Options::max_pixels).
    #[error(
        "the JPEG is {width}x{height}, past the limit of {} megapixels\nhelp: raise the limit if that size is right",
        *limit as f64 / 1e6
    )]
    #[non_exhaustive]
    TooLarge {
        /// The declared width.
        width: u32,
        /// The declared height.
        height: u32,
        /// The limit, in pixels.
        limit: u64,
    },
    /// A setting is out of range, or cannot be applied to this image.
    #[error("{problem}\nhelp: {help}")]
    #[non_exhaustive]
    Setting {
        /// The setting, and what is wrong with it.
        problem: String,
        /// What to choose instead.
        help: &'static str,
    },
    /// The machine has no driver for that kind of GPU, or no such GPU.
    #[error("{0}")]
    #[non_exhaustive]
    NoGpu(String),
    /// The GPU cannot be used, or has failed. The JPEG is not at fault.
    #[error("{0}")]
    #[non_exhaustive]
    Gpu(String),
}

impl Error {
    pub(crate) fn from_runtime(error: dwell_runtime::Error) -> Self {
        use dwell_runtime::Error::{DriverMissing, NoDevice};
        match error {
            DriverMissing { .. } | NoDevice { .. } => Self::NoGpu(error.to_string()),
            _ => Self::Gpu(error.to_string()),
        }
    }
}

/// The result of this crate's functions.
pub type Result<T> = std::result::Result<T, Error>;
