//! Windows.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::os::windows::fs::{FileExt as _, OpenOptionsExt, symlink_file};
use std::os::windows::io::{AsRawHandle, FromRawHandle, RawHandle};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use windows_sys::Win32::Foundation::{GENERIC_READ, INVALID_HANDLE_VALUE};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_SHARE_WRITE, FILE_TYPE_DISK, FILE_WRITE_ATTRIBUTES, GetFileType,
    ReOpenFile,
};
use windows_sys::Win32::System::IO::DeviceIoControl;
use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;

/// The standard library's trait of this name for Unix.
pub trait FileExt {
    /// Reads some bytes, and none only at the end of the file.
    fn read_at(&self, bytes: &mut [u8], position: u64) -> io::Result<usize>;

    /// Writes some bytes.
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<usize>;

    /// Fills `bytes`.
    fn read_exact_at(&self, bytes: &mut [u8], position: u64) -> io::Result<()> {
        repeat(bytes.len(), ErrorKind::UnexpectedEof, |done| self.read_at(&mut bytes[done..], position + done as u64))
    }

    /// Writes all of `bytes`.
    fn write_all_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        repeat(bytes.len(), ErrorKind::WriteZero, |done| self.write_at(&bytes[done..], position + done as u64))
    }
}

impl FileExt for File {
    fn read_at(&self, bytes: &mut [u8], position: u64) -> io::Result<usize> {
        self.seek_read(bytes, position)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<usize> {
        self.seek_write(bytes, position)
    }
}

fn repeat(len: usize, stalled: ErrorKind, mut transfer: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        done += Some(transfer(done)?).filter(|&count| count > 0).ok_or(stalled)?;
    }
    Ok(())
}

/// An open file that something else owns.
#[derive(Clone, Copy)]
pub(crate) struct RawFile(usize);

impl RawFile {
    pub(crate) fn of(file: &File) -> Self {
        Self(file.as_raw_handle() as usize)
    }

    /// Lends it for one transfer. Calls on one handle run one after another, so a read gets its own if it can.
    ///
    /// # Safety
    /// It is still open.
    pub(crate) unsafe fn with<T>(self, is_write: bool, transfer: impl FnOnce(&File) -> T) -> T {
        let (handle, sharing) = (self.0 as RawHandle, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE);
        // SAFETY: the caller's promise. Only the new handle is closed here.
        unsafe {
            match if is_write { INVALID_HANDLE_VALUE } else { ReOpenFile(handle, GENERIC_READ, sharing, 0) } {
                INVALID_HANDLE_VALUE => transfer(&ManuallyDrop::new(File::from_raw_handle(handle))),
                own => transfer(&File::from_raw_handle(own)),
            }
        }
    }
}

/// No folder holds a pipe here, but setting times takes a right of its own.
pub(super) fn open_nonblocking(path: &Path) -> io::Result<File> {
    File::options().access_mode(GENERIC_READ | FILE_WRITE_ATTRIBUTES).open(path).or_else(|_| File::open(path))
}

pub(super) fn reopen_direct(_: &File) -> io::Result<File> {
    Err(ErrorKind::Unsupported.into())
}

pub(super) fn sparse_file() -> io::Result<File> {
    let file = tempfile::tempfile()?;
    // SAFETY: the handle is open, and the call writes one integer. Where it fails, the file takes its whole length.
    unsafe { DeviceIoControl(file.as_raw_handle(), FSCTL_SET_SPARSE, null(), 0, null_mut(), 0, &mut 0, null_mut()) };
    Ok(file)
}

pub(super) fn is_seekable(file: &File) -> bool {
    // SAFETY: the handle is open.
    unsafe { GetFileType(file.as_raw_handle()) == FILE_TYPE_DISK }
}

pub(super) fn share_with_group(_: &File) -> io::Result<()> {
    Ok(())
}

pub(super) fn create_private_dir(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)
}

pub(super) fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    // A relative target is stored as it is, and only backslashes part it.
    symlink_file(target.components().collect::<PathBuf>(), link)?;
    // A link on a network share can often be made, but not followed.
    link.metadata().map(drop).inspect_err(|_| drop(fs::remove_file(link)))
}

pub(super) fn name_from_bytes(bytes: Vec<u8>) -> OsString {
    String::from_utf8_lossy(&bytes).into_owned().into()
}
