//! The files of the disk cache.
//!
//! Each page or state is the file `KEY.kv`. It is written to a temporary file and renamed, so processes can share the
//! folder without a lock. It is not synced, since a torn one fails its checksum. Its time says when it was last used.
//!
//! | bytes | content |
//! | --- | --- |
//! | 8 | `DWELL-KV` |
//! | 4 | the version, 1, in little-endian order |
//! | 4 | the CRC-32 of the saved bytes, likewise |
//! | 32 | its key |
//! | the rest | the saved bytes, in the executor's layout |

use std::fs::{self, DirEntry, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use dwell_exec::{CacheBytes, Saved};

use super::keys::Entry;

const MAGIC: &[u8; 8] = b"DWELL-KV";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 48;
/// A file counts as whole blocks of this size.
const BLOCK_BYTES: u64 = 4096;
/// The folder is listed again whenever this share of its size has been written.
const LISTINGS_PER_FILL: u64 = 16;

/// Checks that a cache can be kept under `dir`.
pub(crate) fn prepare(dir: &Path) -> io::Result<()> {
    let folder = Folder::new(dir, CacheBytes::default());
    folder.create().and_then(|()| tempfile::tempfile_in(folder.path()).map(drop))
}

#[derive(Clone)]
pub(super) struct Folder {
    path: PathBuf,
    sizes: CacheBytes,
}

impl Folder {
    /// In a folder of its own, since `dir` may be one that others use.
    pub(super) fn new(dir: &Path, sizes: CacheBytes) -> Self {
        Self { path: dir.join("prefixes"), sizes }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn sizes(&self) -> CacheBytes {
        self.sizes
    }

    /// It comes before each use, since the folder may have been deleted, and then made by somebody else.
    pub(super) fn create(&self) -> io::Result<()> {
        dwell_sys::fs::create_private_dir(&self.path)
    }

    pub(super) fn has(&self, entry: Entry) -> bool {
        self.open(entry).is_some()
    }

    /// Marks an entry as used, if it is there.
    pub(super) fn touch(&self, entry: Entry, used: SystemTime) -> bool {
        self.open(entry).inspect(|file| drop(file.set_modified(used))).is_some()
    }

    /// One that is damaged is deleted, so that it is written again.
    pub(super) fn read(&self, entry: Entry) -> Option<Saved> {
        let (mut file, mut found, saved) = (self.open(entry)?, [0; HEADER_BYTES], Saved::default());
        let mut bytes = saved.resize(self.saved_bytes(entry));
        let is_read = file.read_exact(&mut found).and_then(|()| file.read_exact(&mut bytes)).is_ok();
        let is_whole = is_read && found[..] == header(entry, &bytes);
        drop((file, bytes));
        if !is_whole {
            let _ = fs::remove_file(self.file(entry));
        }
        is_whole.then_some(saved)
    }

    fn open(&self, entry: Entry) -> Option<File> {
        let file = dwell_sys::fs::open_nonblocking(&self.file(entry)).ok()?;
        let len = (HEADER_BYTES + self.saved_bytes(entry)) as u64;
        file.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() == len).then_some(file)
    }

    fn write(&self, entry: Entry, bytes: &[u8], used: SystemTime) -> io::Result<()> {
        // Only its owner may read it, and an error deletes it.
        let mut file = tempfile::Builder::new().prefix(&hex(entry)).suffix(".tmp").tempfile_in(&self.path)?;
        file.as_file_mut().write_all(&header(entry, bytes))?;
        file.as_file_mut().write_all(bytes)?;
        file.as_file().set_modified(used)?;
        Ok(file.persist(self.file(entry)).map(drop)?)
    }

    /// The time, size and path of each file with our kind of name, which includes what a killed writer left behind.
    fn list(&self) -> io::Result<Vec<(SystemTime, u64, PathBuf)>> {
        // After the clock has been set back, such a file would otherwise stay for ever.
        let future = SystemTime::now() + Duration::from_secs(60);
        let describe = |file: DirEntry| {
            let metadata = file.metadata().ok().filter(|_| file.file_name().to_str().is_some_and(is_ours))?;
            let used = metadata.modified().ok().filter(|&time| time < future).unwrap_or(SystemTime::UNIX_EPOCH);
            Some((used, metadata.len().next_multiple_of(BLOCK_BYTES), file.path()))
        };
        Ok(self.path.read_dir()?.flatten().filter_map(describe).collect())
    }

    fn saved_bytes(&self, entry: Entry) -> usize {
        if entry.is_state { self.sizes.state } else { self.sizes.page }
    }

    fn file(&self, entry: Entry) -> PathBuf {
        self.path.join(hex(entry) + ".kv")
    }
}

/// Adds files to a folder, within a size.
pub(super) struct Writer {
    folder: Folder,
    limit: u64,
    /// What may be written before the folder is listed again.
    room: u64,
}

impl Writer {
    pub(super) fn new(folder: Folder, limit: u64) -> Self {
        Self { folder, limit, room: 0 }
    }

    pub(super) fn folder(&self) -> &Folder {
        &self.folder
    }

    /// False if only files that were used later could make room for it.
    pub(super) fn write(&mut self, entry: Entry, saved: &Saved, used: SystemTime) -> io::Result<bool> {
        // A copy, so that an executor which restores from it never waits for the disk.
        let bytes = saved.read(self.folder.saved_bytes(entry)).map_err(io::Error::other)?.clone();
        let len = ((HEADER_BYTES + bytes.len()) as u64).next_multiple_of(BLOCK_BYTES);
        if self.room < len && !self.make_room(len, used, false)? {
            return Ok(false);
        }
        let mut outcome = self.folder.write(entry, &bytes, used);
        let is_full = |error: &io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        if outcome.as_ref().is_err_and(is_full) && self.make_room(len, used, true)? {
            outcome = self.folder.write(entry, &bytes, used);
        }
        outcome.map(|()| self.room -= len).map(|()| true)
    }

    /// Deletes the least recently used files, and says whether `len` bytes now fit. On a full disk, the folder cannot grow.
    fn make_room(&mut self, len: u64, used: SystemTime, is_full: bool) -> io::Result<bool> {
        let mut files = self.folder.list()?;
        files.sort_unstable();
        let mut total: u64 = files.iter().map(|(_, len, _)| len).sum();
        let limit = if is_full { total.min(self.limit) } else { self.limit };
        // Nothing is given up for a file that could never fit.
        let wanted = if len > limit { 0 } else { len.max(limit / LISTINGS_PER_FILL) };
        for (_, len, path) in files.iter().take_while(|(time, ..)| *time < used) {
            if total + wanted <= limit {
                break;
            }
            // Another process may have been quicker.
            if fs::remove_file(path).err().is_none_or(|error| error.kind() == ErrorKind::NotFound) {
                total -= len;
            }
        }
        self.room = wanted.min(limit.saturating_sub(total));
        Ok(self.room >= len)
    }
}

fn header(entry: Entry, bytes: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &crc32fast::hash(bytes).to_le_bytes(), &entry.key].concat()
}

fn hex(entry: Entry) -> String {
    entry.key.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_ours(name: &str) -> bool {
    name.split_at_checked(64).is_some_and(|(key, rest)| {
        key.bytes().all(|byte| byte.is_ascii_hexdigit()) && (rest == ".kv" || rest.ends_with(".tmp"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The checksum is the check value that the catalogue of CRCs gives for CRC-32/ISO-HDLC.
    #[test]
    fn a_file_has_the_documented_layout() {
        let (dir, entry) = (tempfile::tempdir().unwrap(), Entry { key: [0xab; 32], is_state: false });
        let folder = Folder::new(dir.path(), CacheBytes { page: 9, state: 0 });
        folder.create().and_then(|()| folder.write(entry, b"123456789", SystemTime::now())).unwrap();
        let file = fs::read(dir.path().join(format!("prefixes/{}.kv", "ab".repeat(32)))).unwrap();
        assert_eq!(file, [&b"DWELL-KV\x01\0\0\0\x26\x39\xf4\xcb"[..], &[0xab; 32], b"123456789"].concat());
    }

    #[test]
    fn on_a_full_disk_the_oldest_file_makes_room_however_far_off_the_limit_is() {
        let (dir, saved) = (tempfile::tempdir().unwrap(), Saved::default());
        let (folder, time) = (Folder::new(dir.path(), CacheBytes::default()), SystemTime::UNIX_EPOCH);
        let [oldest, later, now] = [1, 2, 3].map(|seconds| time + Duration::from_secs(seconds));
        let entries = [1, 2].map(|byte| Entry { key: [byte; 32], is_state: false });
        let mut writer = Writer::new(folder.clone(), 1 << 30);
        folder.create().unwrap();
        assert!(writer.write(entries[0], &saved, later).unwrap() && writer.write(entries[1], &saved, oldest).unwrap());
        assert!(writer.make_room(BLOCK_BYTES, now, true).unwrap());
        assert_eq!(entries.map(|entry| folder.has(entry)), [true, false]);
    }
}
