//! Linux and macOS.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
pub use std::os::unix::fs::FileExt;
pub(super) use std::os::unix::fs::symlink;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
// A file's holes need no flag on APFS.
#[cfg(not(target_os = "linux"))]
pub(super) use tempfile::tempfile as sparse_file;

/// An open file that something else owns.
#[derive(Clone, Copy)]
pub(crate) struct RawFile(pub(crate) RawFd);

impl RawFile {
    pub(crate) fn of(file: &File) -> Self {
        Self(file.as_raw_fd())
    }

    /// Lends it for one transfer.
    ///
    /// # Safety
    /// It is still open.
    pub(crate) unsafe fn with<T>(self, _is_write: bool, transfer: impl FnOnce(&File) -> T) -> T {
        // SAFETY: the caller's promise, and it is not closed here.
        transfer(&std::mem::ManuallyDrop::new(unsafe { <File as std::os::fd::FromRawFd>::from_raw_fd(self.0) }))
    }
}

pub(super) fn open_nonblocking(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// By its descriptor, since its name may have passed to another file.
#[cfg(target_os = "linux")]
pub(super) fn reopen_direct(file: &File) -> io::Result<File> {
    let mut path = io::Cursor::new([0; 32]);
    io::Write::write_fmt(&mut path, format_args!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let path = &path.get_ref()[..path.position() as usize];
    Ok(rustix::fs::open(path, OFlags::RDONLY | OFlags::DIRECT | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// The two handles share the flag, which changes only the speed of the first one's reads.
#[cfg(not(target_os = "linux"))]
pub(super) fn reopen_direct(file: &File) -> io::Result<File> {
    rustix::fs::fcntl_nocache(file, true)?;
    file.try_clone()
}

#[cfg(target_os = "linux")]
pub(super) fn sparse_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("dwell", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

pub(super) fn is_seekable(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.is_file() || metadata.file_type().is_block_device())
}

pub(super) fn share_with_group(file: &File) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o664))
}

pub(super) fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    // Of a link too, which its owner could point elsewhere.
    let (link, folder) = (path.symlink_metadata()?, path.metadata()?);
    if [link.uid(), folder.uid()] != [rustix::process::geteuid().as_raw(); 2] {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"));
    }
    if folder.mode() & 0o077 == 0 { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(0o700)) }
}

pub(super) fn name_from_bytes(bytes: Vec<u8>) -> OsString {
    OsString::from_vec(bytes)
}
