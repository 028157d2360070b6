//! Reads weights from a model's files, never through their mapping: a fault there would end the process.
//!
//! A direct read moves whole blocks of the file to an aligned address, and a matrix may start at any byte. So each lands
//! in a small staging buffer, and is copied to its place while the others are in flight. Rows whose codes and scales lie
//! apart are made from there. Only other derived bytes are made through the mapping.

use std::path::PathBuf;
use std::{io, mem, ptr, slice};

use dwell_model::{Bytes, Location};
use dwell_sys::async_io::{AsyncIo, QUEUE_DEPTH};
use dwell_sys::fs::DIRECT_ALIGNMENT;
use dwell_sys::memory::Mapping;

/// The most chunks in flight, and the most reads for each.
const DEPTH: usize = 16;
const PARTS: usize = 3;
const _: () = assert!(DEPTH * PARTS <= QUEUE_DEPTH);
/// The size of a chunk. A direct one is small, so that a single expert makes several.
const CHUNK_BYTES: usize = 16 << 20;
const DIRECT_CHUNK_BYTES: usize = 512 << 10;
/// The same for rows that are made, whose parts may take more, and are each aligned.
const ROWS_BYTES: usize = DIRECT_CHUNK_BYTES / 4 * 3;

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
    /// For direct reads: room for each chunk that is in flight.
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
        let staging = self.staging.as_ref().map(|staging| staging.address() as *mut u8);
        let mut pending = InFlight { io: &mut self.io, chunks: [const { None }; DEPTH], outcome: Ok(()) };
        'reads: for (bytes, address) in reads {
            let mut done = 0;
            while done < bytes.len() {
                let (rest, to) = (bytes.slice(done..), address.wrapping_add(done));
                let entry = pending.free_entry();
                if pending.outcome.is_err() {
                    break 'reads;
                }
                let room = staging.map(|staging| staging.wrapping_add(entry * DIRECT_CHUNK_BYTES));
                let chunk = room.and_then(|room| Chunk::direct(&rest, to, room)).or_else(|| Chunk::buffered(&rest, to));
                let Some(chunk) = chunk else {
                    // SAFETY: the caller vouches for the memory.
                    rest.write_to(unsafe { slice::from_raw_parts_mut(to, rest.len()) });
                    break;
                };
                done += chunk.bytes.len();
                // SAFETY: the entry and its room are free, and the caller vouches for the rest of the memory.
                unsafe { pending.start(entry, chunk) };
            }
        }
        while pending.take_reply() {}
        mem::replace(&mut pending.outcome, Ok(()))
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

/// Some `bytes` on their way `to` an address, and the reads that they wait for.
struct Chunk {
    bytes: Bytes,
    to: *mut u8,
    reads: [Option<Read>; PARTS],
    unanswered: usize,
}

/// The system writes `stored` at `landing`, after `skipped` bytes that nobody wants, and `len` bytes in all.
struct Read {
    stored: Bytes,
    is_direct: bool,
    landing: *mut u8,
    skipped: usize,
    len: usize,
}

impl Chunk {
    /// The start of `bytes`, by direct reads into `room`, if it can be read so.
    fn direct(bytes: &Bytes, to: *mut u8, room: *mut u8) -> Option<Self> {
        let skipped = |bytes: &Bytes| Some((bytes.location()?.position % DIRECT_ALIGNMENT as u64) as usize);
        let (bytes, parts) = bytes.first_rows(ROWS_BYTES).or_else(|| {
            let first = bytes.slice(..bytes.len().min(DIRECT_CHUNK_BYTES - skipped(bytes)?));
            Some((first.clone(), [first, bytes.slice(..0), bytes.slice(..0)]))
        })?;
        let (mut reads, mut used) = ([const { None }; PARTS], 0);
        for (read, stored) in reads.iter_mut().zip(parts).filter(|(_, stored)| !stored.is_empty()) {
            let skipped = stored.direct_file().and(skipped(&stored))?;
            let len = (skipped + stored.len()).next_multiple_of(DIRECT_ALIGNMENT);
            *read = Some(Read { stored, is_direct: true, landing: room.wrapping_add(used), skipped, len });
            used += len;
        }
        (used <= DIRECT_CHUNK_BYTES).then_some(Self { bytes, to, reads, unanswered: 0 })
    }

    /// The same through the page cache, straight to its place, if it is in a file as it is.
    fn buffered(bytes: &Bytes, to: *mut u8) -> Option<Self> {
        let bytes = bytes.location().map(|_| bytes.slice(..bytes.len().min(CHUNK_BYTES)))?;
        let read = Read { stored: bytes.clone(), is_direct: false, landing: to, skipped: 0, len: bytes.len() };
        Some(Self { bytes, to, reads: [Some(read), None, None], unanswered: 0 })
    }

    /// Puts the bytes in their place.
    ///
    /// # Safety
    /// Every read has succeeded, and nothing else uses the room or the place.
    unsafe fn finish(&self) {
        if self.reads.iter().flatten().any(|read| !read.is_direct) {
            return;
        }
        // SAFETY: the caller's promise.
        let (parts, into) = unsafe {
            let landed = |read: &Read| slice::from_raw_parts(read.landing.add(read.skipped), read.stored.len());
            let parts = self.reads.each_ref().map(|read| read.as_ref().map_or(&[][..], landed));
            (parts, slice::from_raw_parts_mut(self.to, self.bytes.len()))
        };
        if self.bytes.is_derived() { self.bytes.write_from(parts, into) } else { into.copy_from_slice(parts[0]) }
    }
}

impl Read {
    fn location(&self) -> Location<'_> {
        self.stored.location().expect("only what is in a file is read")
    }
}

/// The chunks in flight, by entry. The system writes their memory until they end, so even a panic waits for them.
struct InFlight<'a> {
    io: &'a mut AsyncIo,
    chunks: [Option<Chunk>; DEPTH],
    /// The first error.
    outcome: Result<(), ReadError>,
}

impl InFlight<'_> {
    fn free_entry(&mut self) -> usize {
        loop {
            match self.chunks.iter().position(Option::is_none) {
                Some(entry) => return entry,
                None => assert!(self.take_reply(), "with no entry free, a read is in flight"),
            }
        }
    }

    /// # Safety
    /// The entry is free, and the chunk's memory is valid and its own until it is finished.
    unsafe fn start(&mut self, entry: usize, chunk: Chunk) {
        let chunk = self.chunks[entry].insert(Chunk { unanswered: chunk.reads.iter().flatten().count(), ..chunk });
        let replies: [_; PARTS] = std::array::from_fn(|part| {
            let read = chunk.reads[part].as_ref()?;
            let (from, memory) = (read.location(), ptr::slice_from_raw_parts_mut(read.landing, read.len));
            let file = read.is_direct.then(|| read.stored.direct_file()).flatten().unwrap_or(from.file);
            // SAFETY: the caller's promise. The chunk keeps its files open, and every reply is waited for.
            unsafe { self.io.submit(PARTS * entry + part, false, file, from.position - read.skipped as u64, memory) }
        });
        for (part, reply) in replies.into_iter().enumerate() {
            reply.into_iter().for_each(|reply| self.accept(entry, part, reply));
        }
    }

    /// Waits for the reply to any read. False if none is in flight.
    fn take_reply(&mut self) -> bool {
        self.io.wait().map(|(number, reply)| self.accept(number / PARTS, number % PARTS, reply)).is_some()
    }

    fn accept(&mut self, entry: usize, part: usize, reply: i32) {
        let Some(chunk) = &mut self.chunks[entry] else { return };
        chunk.unanswered -= 1;
        if let Some(read) = chunk.reads[part].as_ref().filter(|_| self.outcome.is_ok()) {
            let count = if reply < 0 { reply } else { (reply - read.skipped as i32).max(0) };
            self.outcome = check(read.location(), read.stored.len(), count);
        }
        if let Some(chunk) = self.chunks[entry].take_if(|chunk| chunk.unanswered == 0).filter(|_| self.outcome.is_ok())
        {
            // SAFETY: the system is done with its reads, and none failed. The caller of `start` vouches for its memory.
            unsafe { chunk.finish() };
        }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        while self.take_reply() {}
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

    /// An expert as DeepSeek V4 has them, of several chunks, and its rows as they are made through the mapping.
    fn quantised() -> (TempDir, Bytes, Vec<u8>) {
        let header = r#"{"w.scale": {"dtype": "F8_E8M0", "shape": [1000, 128], "data_offsets": [0, 128000]},
            "w.weight": {"dtype": "I8", "shape": [1000, 2048], "data_offsets": [128000, 2176000]}}"#;
        let data = (0..2_176_000_u32).map(|index| (index.wrapping_mul(0x9e37_79b9) >> 24) as u8);
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &Vec::from_iter(data)].concat();
        let (folder, config) =
            (TempDir::new().unwrap(), r#"{"model_type": "m", "quantization_config": {"quant_method": "fp8"}}"#);
        std::fs::write(folder.path().join("model.safetensors"), file).unwrap();
        std::fs::write(folder.path().join("config.json"), config).unwrap();
        let bytes = Checkpoint::open(folder.path()).unwrap().tensor("w.weight").unwrap().unwrap().data;
        let expected = bytes.read_once().into_owned();
        (folder, bytes, expected)
    }

    #[test]
    fn rows_are_made_from_their_parts_and_other_slices_as_ever() {
        let (_folder, bytes, expected) = quantised();
        for (mut reader, part) in [(Reader::direct(), bytes.len()), (Reader::direct(), 2176), (Reader::direct(), 1000)]
        {
            assert!(read_in_parts(&mut reader, &bytes, part).unwrap() == expected, "{part}");
        }
        assert!(*Reader::buffered().load(&bytes).unwrap() == *expected);
    }

    /// Through the mapping, this would end the process.
    #[test]
    #[cfg_attr(windows, ignore = "Windows does not let a mapped file be cut short")]
    fn rows_whose_parts_are_cut_short_are_an_error() {
        let (folder, bytes, _) = quantised();
        if bytes.first_rows(1).unwrap().1[0].direct_file().is_none() {
            return eprintln!("skipped: the temporary folder has no direct reads");
        }
        let file = std::fs::File::options().write(true).open(folder.path().join("model.safetensors"));
        file.unwrap().set_len(1_000_000).unwrap();
        let error = Reader::direct().load(&bytes).unwrap_err().to_string();
        assert!(error.contains("model.safetensors was cut short"), "{error}");
    }

    #[test]
    fn a_panic_leaves_no_read_in_flight() {
        let ((_folder, bytes, expected), mut reader) = (tensor(1000), Reader::direct());
        let (mut memory, faulty) = (vec![0; bytes.len()], Bytes::derived(1, |_| panic!("it cannot be made")));
        let start = memory.as_mut_ptr();
        let mut spare = [0];
        // SAFETY: each has room of its own.
        let read = || unsafe { reader.read([(&bytes, start), (&faulty, spare.as_mut_ptr())].into_iter()) };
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
