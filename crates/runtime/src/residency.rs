//! Pinned, locked and pageable host memory.

use std::fmt;

/// What keeps a [`HostBank`](crate::HostBank)'s bytes in memory, from the strongest guarantee to none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HostResidency {
    /// Registered with a GPU's driver: never swapped out, and a GPU can address it.
    #[default]
    Pinned,
    /// Locked with `mlock`: never swapped out, but for the CPU alone.
    Locked,
    /// May be swapped out.
    Pageable,
}

impl HostResidency {
    /// Its label: `pinned`, `locked` or `pageable`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pinned => "pinned",
            Self::Locked => "locked",
            Self::Pageable => "pageable",
        }
    }

    /// The class with exactly this label. Other text gives `None`, since the default would claim a device address.
    pub fn from_label(label: &str) -> Option<Self> {
        [Self::Pinned, Self::Locked, Self::Pageable].into_iter().find(|class| class.as_str() == label)
    }

    /// Whether a GPU can read such memory in place.
    pub fn is_device_addressable(self) -> bool {
        self == Self::Pinned
    }
}

impl fmt::Display for HostResidency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
