//! Reads weights from a model's files, never through their mapping: a fault there would end the process.
//!
//! A direct read moves whole blocks of the file to an aligned address, and a matrix may start at any byte. So each lands
//! in a small staging buffer, and is copied to its place while the others are in flight.

use std::io;
use std::path::PathBuf;

use dwell_model::{Bytes, Location};
use dwell_sys::async_io::AsyncIo;
use dwell_sys::fs::DIRECT_ALIGNMENT;
use dwell_sys::memory::Mapping;

/// The most reads in flight.
const DEPTH: usize = 16;
/// The most that one read asks for. A direct one is small, so that a single expert makes several.
const CHUNK_BYTES: usize = 16 << 20;
const DIRECT_CHUNK_BYTES: usize = 512 << 10;

/// Why weights could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum ReadError {
    #[error("cannot read {path} at byte {position}: {cause}\nhelp: check the disk that it is on")]
    Failed { path: PathBuf, position: u64, cause: io::Error },

    #[error(
        "{path} was cut short while in use: it has no byte {position}\nhelp: download it again, and leave it alone \
         while the model runs"
    )]
    CutShort { path: PathBuf, position: u64 },

    #[error("there is no memory left to copy {len} bytes of weights into\nhelp: lower --host-memory, or leave it out")]
    OutOfHostMemory { len: usize },
}

/// Fills memory from files.
pub struct Reader {
    io: AsyncIo,
    /// For direct reads: a chunk for each that is in flight.
    staging: Option<Mapping>,
}

impl Reader {
    /// For what is read once: one read at a time, through the page cache.
    pub fn buffered() -> Self {
        Self { io: AsyncIo::new(false), staging: None }
    }

    /// For what there is no memory to hold twice: many reads at once, past the page cache where the system allows it.
    pub fn direct() -> Self {
        let staging = Mapping::new(DEPTH * DIRECT_CHUNK_BYTES).ok().inspect(Mapping::prefer_huge_pages);
        Self { io: AsyncIo::new(true), staging }
    }

    /// Copies each of the bytes to its address. No read is in flight when this returns or unwinds, and after an error the
    /// memory holds anything. It allocates nothing but an error.
    ///
    /// # Safety
    /// Each address is valid for its length, and nothing else uses it meanwhile.
    pub unsafe fn read<'a>(&mut self, reads: impl Iterator<Item = (&'a Bytes, *mut u8)>) -> Result<(), ReadError> {
        let (mut pending, mut outcome) = (InFlight { io: &mut self.io, reads: [None; DEPTH] }, Ok(()));
        'reads: for (bytes, address) in reads {
            let Some(location) = bytes.location() else {
                // SAFETY: the caller vouches for the memory.
                bytes.write_to(unsafe { std::slice::from_raw_parts_mut(address, bytes.len()) });
                continue;
            };
            let direct = self.staging.as_ref().and_then(|staging| Some((bytes.direct_file()?, staging.address())));
            let (file, chunk, alignment) = direct
                .map_or((location.file, CHUNK_BYTES, 1), |(file, _)| (file, DIRECT_CHUNK_BYTES, DIRECT_ALIGNMENT));
            let mut done = 0;
            while done < bytes.len() {
                let entry = pending.reads.iter().position(Option::is_none);
                let entry = entry.or_else(|| pending.finish_one(&mut outcome));
                let entry = entry.expect("with no entry free, a read is in flight");
                if outcome.is_err() {
                    break 'reads;
                }
                let (from, to) =
                    (Location { position: location.position + done as u64, ..location }, address.wrapping_add(done));
                let skipped = (from.position % alignment as u64) as usize;
                let landing = direct.map_or(to, |(_, staging)| (staging as usize + entry * chunk) as *mut u8);
                let read = Read { from, to, len: (chunk - skipped).min(bytes.len() - done), landing, skipped };
                let memory =
                    std::ptr::slice_from_raw_parts_mut(landing, (skipped + read.len).next_multiple_of(alignment));
                // SAFETY: the entry and its chunk are free, the bytes keep their file open, and `pending` awaits every reply.
                match unsafe { pending.io.submit(entry, false, file, from.position - skipped as u64, memory) } {
                    Some(reply) => outcome = read.finish(reply),
                    None => pending.reads[entry] = Some(read),
                }
                done += read.len;
            }
        }
        while pending.finish_one(&mut outcome).is_some() {}
        outcome
    }

    /// A copy of `bytes` that no longer depends on their file.
    pub fn load(&mut self, bytes: &Bytes) -> Result<Bytes, ReadError> {
        let (mut copy, len) = (Vec::new(), bytes.len());
        copy.try_reserve_exact(len).map_err(|_| ReadError::OutOfHostMemory { len })?;
        copy.resize(len, 0);
        // SAFETY: the vector is of that length, and is not yet shared.
        unsafe { self.read(std::iter::once((bytes, copy.as_mut_ptr()))) }?;
        Ok(copy.into())
    }
}

/// `len` bytes on their way. The system writes them at `landing`, after `skipped` bytes that nobody wants.
#[derive(Clone, Copy)]
struct Read<'a> {
    from: Location<'a>,
    to: *mut u8,
    len: usize,
    landing: *mut u8,
    skipped: usize,
}

impl Read<'_> {
    /// Takes the system's reply, and puts the bytes in their place.
    fn finish(self, reply: i32) -> Result<(), ReadError> {
        check(self.from, self.len, if reply < 0 { reply } else { (reply - self.skipped as i32).max(0) })?;
        if self.landing != self.to {
            // SAFETY: the system is done with this chunk of the staging buffer, and the caller of `read` vouches for `to`.
            unsafe { self.to.copy_from_nonoverlapping(self.landing.add(self.skipped), self.len) };
        }
        Ok(())
    }
}

/// The reads in flight, by entry. The system writes their memory until they end, so even a panic waits for them.
struct InFlight<'t, 'a> {
    io: &'t mut AsyncIo,
    reads: [Option<Read<'a>>; DEPTH],
}

impl InFlight<'_, '_> {
    /// Waits for any read, and gives its entry. The first error is kept.
    fn finish_one(&mut self, outcome: &mut Result<(), ReadError>) -> Option<usize> {
        let (entry, reply) = self.io.wait()?;
        if let Some(read) = self.reads[entry].take().filter(|_| outcome.is_ok()) {
            *outcome = read.finish(reply);
        }
        Some(entry)
    }
}

impl Drop for InFlight<'_, '_> {
    fn drop(&mut self) {
        while self.finish_one(&mut Ok(())).is_some() {}
    }
}

fn check(Location { path, position, .. }: Location<'_>, len: usize, reply: i32) -> Result<(), ReadError> {
    match usize::try_from(reply) {
        Ok(count) if count >= len => Ok(()),
        Ok(count) => Err(ReadError::CutShort { path: path.into(), position: position + count as u64 }),
        Err(_) => Err(ReadError::Failed { path: path.into(), position, cause: io::Error::from_raw_os_error(-reply) }),
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use dwell_formats::Format;
    use dwell_model::Checkpoint;
    use dwell_model::testing::GgufWriter;
    use tempfile::TempDir;

    use super::*;

    /// A folder with `m.gguf`, a tensor that is mapped from it, and what that holds.
    fn tensor(words: usize) -> (TempDir, Bytes, Vec<u8>) {
        let (folder, values) = (TempDir::new().unwrap(), Vec::from_iter((0..words).map(|word| word as f32)));
        let (path, mut file) = (folder.path().join("m.gguf"), GgufWriter::new());
        file.key("general.architecture", "llama").tensor("t", Format::F32, &[words], &values).write(&path).unwrap();
        let bytes = Checkpoint::open(&path).unwrap().tensor("t").unwrap().unwrap().data;
        (folder, bytes, values.into_iter().flat_map(f32::to_le_bytes).collect())
    }

    fn read_in_parts(reader: &mut Reader, bytes: &Bytes, part: usize) -> Result<Vec<u8>, ReadError> {
        let parts: Vec<_> = (0..bytes.len()).step_by(part).map(|start| bytes.slice(start..start + part)).collect();
        let mut memory = vec![0; bytes.len()];
        // SAFETY: each part has a chunk of its own.
        unsafe { reader.read(parts.iter().zip(memory.chunks_mut(part).map(<[u8]>::as_mut_ptr))) }?;
        Ok(memory)
    }

    #[test]
    fn reads_may_be_many_or_large() {
        let (_folder, bytes, expected) = tensor(5_000_000);
        for mut reader in [Reader::direct(), Reader::buffered()] {
            assert!(read_in_parts(&mut reader, &bytes, 10_000).unwrap() == expected);
            assert!(*reader.load(&bytes).unwrap() == *expected);
        }
    }

    #[test]
    fn a_direct_read_may_start_and_end_at_any_byte_and_writes_no_other() {
        let ((_folder, bytes, expected), mut reader) = (tensor(300_001), Reader::direct());
        let block = DIRECT_ALIGNMENT - bytes.location().unwrap().position as usize % DIRECT_ALIGNMENT;
        let edges = [0, 1, block, block + 1, block + DIRECT_CHUNK_BYTES - 1, block + DIRECT_CHUNK_BYTES, bytes.len()];
        for (start, end) in edges.into_iter().flat_map(|a| edges.map(|b| (a, b))).filter(|(a, b)| a <= b) {
            let mut memory = vec![7; end - start + 2];
            // SAFETY: the vector has a byte to spare at each end.
            unsafe { reader.read([(&bytes.slice(start..end), memory[1..].as_mut_ptr())].into_iter()) }.unwrap();
            assert!(memory == [&[7], &expected[start..end], &[7]].concat(), "{start}..{end}");
        }
    }

    #[test]
    #[cfg_attr(windows, ignore = "Windows does not let a mapped file be cut short")]
    fn a_short_read_names_the_file_and_leaves_the_reader_usable() {
        let (folder, bytes, expected) = tensor(100_000);
        let end = bytes.location().unwrap().position + 200_050;
        std::fs::File::options().write(true).open(folder.path().join("m.gguf")).unwrap().set_len(end).unwrap();
        for mut reader in [Reader::direct(), Reader::buffered()] {
            let error = read_in_parts(&mut reader, &bytes, 100).unwrap_err().to_string();
            assert!(error.contains("m.gguf was cut short"), "{error}");
            assert!(read_in_parts(&mut reader, &bytes.slice(..200_000), 100).unwrap() == expected[..200_000]);
        }
    }

    #[test]
    fn a_panic_leaves_no_read_in_flight() {
        let ((_folder, bytes, expected), mut reader) = (tensor(1000), Reader::direct());
        let (mut memory, faulty) = (vec![0; bytes.len()], Bytes::derived(0, |_| panic!("it cannot be made")));
        let start = memory.as_mut_ptr();
        // SAFETY: the vector has room for the first, and the second is empty.
        let read = || unsafe { reader.read([(&bytes, start), (&faulty, start)].into_iter()) };
        assert!(catch_unwind(AssertUnwindSafe(read)).is_err());
        assert!(memory == expected);
        assert!(*reader.load(&bytes).unwrap() == *expected);
    }

    #[test]
    fn a_copy_beyond_any_memory_is_an_error() {
        let error = Reader::buffered().load(&Bytes::derived(1 << 62, |_| ())).unwrap_err();
        assert!(matches!(error, ReadError::OutOfHostMemory { .. }), "{error}");
    }

    #[test]
    fn a_failed_read_names_the_file_and_the_cause() {
        let (_folder, bytes, _) = tensor(8);
        let error = check(bytes.location().unwrap(), 32, -5).unwrap_err().to_string();
        assert!(error.contains("m.gguf at byte") && error.contains("os error 5"), "{error}");
    }
}
