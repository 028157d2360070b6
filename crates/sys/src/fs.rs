//! Files and their names, beyond what `std::fs` offers on every system.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;

#[cfg_attr(unix, path = "fs/unix.rs")]
#[cfg_attr(windows, path = "fs/windows.rs")]
mod os;

/// Positional reads and writes: `read_at`, `read_exact_at`, `write_at` and `write_all_at`. On Windows they move the
/// file's cursor.
pub use os::FileExt;
pub(crate) use os::RawFile;

/// Whether the system's usual file system takes names that differ only in case for one.
pub const IGNORES_CASE: bool = cfg!(any(windows, target_os = "macos"));

/// What the position, the length and the address of a [direct](reopen_direct) read must be multiples of.
pub const DIRECT_ALIGNMENT: usize = 4096;

/// Another handle to `file`, whose reads bypass the page cache. There is none on Windows, or if its file system has no
/// such reads. It allocates nothing.
pub fn reopen_direct(file: &File) -> Option<File> {
    #[repr(align(4096))]
    struct Block([u8; DIRECT_ALIGNMENT]);
    // Some file systems take the flag, and then refuse the reads.
    os::reopen_direct(file).ok().filter(|direct| direct.read_at(&mut Block([0; _]).0, 0).is_ok())
}

/// Opens a file to read it and to set its times. Unlike [`File::open`], it does not wait for a writer if the file is a
/// pipe.
pub fn open_nonblocking(path: &Path) -> io::Result<File> {
    os::open_nonblocking(path)
}

/// A temporary file of `len` zeros, which takes space only where it is written.
pub fn sparse_file(len: u64) -> io::Result<File> {
    let file = os::sparse_file()?;
    file.set_len(len).map(|()| file)
}

/// Whether `file` is a regular file or a block device, and so has positions.
pub fn is_seekable(file: &File) -> bool {
    os::is_seekable(file)
}

/// Lets the owner's group write `file`, and everyone read it. On Windows it keeps its folder's rights.
pub fn share_with_group(file: &File) -> io::Result<()> {
    os::share_with_group(file)
}

/// Makes a folder, with its parents, that only this user may enter. It fails if the folder is another user's. On Windows
/// it has its parent's rights.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    os::create_private_dir(path)
}

/// Makes `link` a symbolic link to the file `target`. Windows allows that only to administrators and in Developer Mode.
pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    os::symlink(target, link)
}

/// The inverse of [`OsString::into_encoded_bytes`], for names that were split or joined at ASCII characters. On Windows,
/// half of a surrogate pair is replaced.
pub fn name_from_bytes(bytes: Vec<u8>) -> OsString {
    os::name_from_bytes(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparse_file_is_read_and_written_beyond_four_gibibytes_and_ends_where_it_should() {
        let (file, mut bytes) = (sparse_file(5 << 30).unwrap(), [1; 4]);
        file.write_all_at(b"ab", (5 << 30) - 3).unwrap();
        file.read_exact_at(&mut bytes, (5 << 30) - 4).unwrap();
        assert_eq!(&bytes, b"\0ab\0");
        assert_eq!(file.read_at(&mut bytes, 5 << 30).unwrap(), 0);
        assert_eq!(file.read_exact_at(&mut bytes, (5 << 30) - 1).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
