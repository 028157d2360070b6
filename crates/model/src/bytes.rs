//! Shared, immutable bytes: part of a mapped file or of a vector, or made from others on demand.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::ops::{Bound, Deref, Range, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use dwell_sys::fs;
use dwell_sys::memory::FileMapping;

use crate::packed::Packed;

/// A range of a mapped file or of a vector, which it keeps alive. Clones and slices copy nothing.
///
/// No alignment is promised: a safetensors file may put a tensor at any byte.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<Storage>,
    start: usize,
    len: usize,
}

enum Storage {
    Mapped { map: FileMapping, file: File, direct: OnceLock<Option<File>>, path: PathBuf },
    Owned(Vec<u8>),
    Derived { len: usize, row_bytes: usize, source: Option<Source>, make: Make, made: OnceLock<Vec<u8>> },
}

/// Writes whole rows, from the given one on.
type Make = Box<dyn Fn(usize, &mut [u8]) + Send + Sync>;

/// The quantised weight that derived rows are a run of, and its row that is their first.
type Source = (Arc<Packed>, usize);

/// Where mapped [`Bytes`] start in their file.
#[derive(Clone, Copy, Debug)]
pub struct Location<'a> {
    /// The file that was mapped, even if its name has since passed to another.
    pub file: &'a File,
    /// The name that it was opened by.
    pub path: &'a Path,
    /// The offset of the first byte.
    pub position: u64,
}

impl Bytes {
    pub(crate) fn mapped(map: FileMapping, file: File, path: &Path) -> Self {
        let (len, direct) = (map.len(), OnceLock::new());
        Self { start: 0, len, storage: Arc::new(Storage::Mapped { map, file, direct, path: path.into() }) }
    }

    /// `len` bytes that `make` writes. They take memory from when they are first read as a slice.
    pub fn derived(len: usize, make: impl Fn(&mut [u8]) + Send + Sync + 'static) -> Self {
        Self::derived_rows(1, len, None, move |_, into| make(into))
    }

    /// The same, for rows that can be made alone. `make` is given the first of those that it is to write.
    pub(crate) fn derived_rows(
        rows: usize,
        row_bytes: usize,
        source: Option<Source>,
        make: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        let (len, make, made) = (rows * row_bytes, Box::new(make), OnceLock::new());
        Self {
            start: 0,
            len,
            storage: Arc::new(Storage::Derived { len, row_bytes: row_bytes.max(1), source, make, made }),
        }
    }

    /// Whether they are [derived](Self::derived).
    pub fn is_derived(&self) -> bool {
        matches!(*self.storage, Storage::Derived { .. })
    }

    /// Their length, for which derived bytes need not be made.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies them into a slice of their length. Derived bytes are not kept, and whole rows of them are made in place.
    pub fn write_to(&self, into: &mut [u8]) {
        assert_eq!(self.len, into.len());
        match &*self.storage {
            Storage::Derived { row_bytes, make, made, .. } if made.get().is_none() => {
                let (first, skipped) = (self.start / row_bytes, self.start % row_bytes);
                if skipped == 0 && self.len.is_multiple_of(*row_bytes) {
                    return make(first, into);
                }
                let mut rows = vec![0; (skipped + self.len).next_multiple_of(*row_bytes)];
                make(first, &mut rows);
                into.copy_from_slice(&rows[skipped..][..self.len]);
            }
            _ => into.copy_from_slice(self),
        }
    }

    /// If they are rows of a quantised weight that are yet to be made: the first of those, in `len` bytes or else one row,
    /// and the stored bytes that they are made from. Some of those may be empty. It allocates nothing.
    pub fn first_rows(&self, len: usize) -> Option<(Self, [Self; 3])> {
        let (packed, rows) = self.packed_rows()?;
        let row_bytes = self.len / rows.len();
        let count = (len / row_bytes).clamp(1, rows.len());
        Some((self.slice(..count * row_bytes), packed.parts(rows.start..rows.start + count)))
    }

    /// Like [`Self::write_to`], for what [`Self::first_rows`] gave and copies of its `parts`. It reads no mapping.
    pub fn write_from(&self, parts: [&[u8]; 3], into: &mut [u8]) {
        match self.packed_rows() {
            Some((packed, rows)) => packed.write_from(rows, parts, into),
            None => self.write_to(into),
        }
    }

    fn packed_rows(&self) -> Option<(&Packed, Range<usize>)> {
        let Storage::Derived { row_bytes, source: Some((packed, first)), made, .. } = &*self.storage else {
            return None;
        };
        let are_rows = self.len > 0 && self.start.is_multiple_of(*row_bytes) && self.len.is_multiple_of(*row_bytes);
        let start = first + self.start / row_bytes;
        (are_rows && made.get().is_none()).then(|| (&**packed, start..start + self.len / row_bytes))
    }

    /// The bytes, for one use: derived ones are not kept.
    pub fn read_once(&self) -> Cow<'_, [u8]> {
        if !self.is_derived() {
            return Cow::Borrowed(self);
        }
        let mut bytes = vec![0; self.len];
        self.write_to(&mut bytes);
        bytes.into()
    }

    /// Where to read these bytes without the mapping. A vector's bytes are in no file.
    pub fn location(&self) -> Option<Location<'_>> {
        let Storage::Mapped { file, path, .. } = &*self.storage else { return None };
        Some(Location { file, path, position: self.start as u64 })
    }

    /// The file of their [location](Self::location), [opened for direct reads](fs::reopen_direct), if it can be.
    pub fn direct_file(&self) -> Option<&File> {
        let Storage::Mapped { file, direct, .. } = &*self.storage else { return None };
        direct.get_or_init(|| fs::reopen_direct(file)).as_ref()
    }

    /// A part of these bytes. Derived ones are not made for it.
    ///
    /// # Panics
    /// If `range` is not within them.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end + 1,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        assert!(start <= end && end <= self.len, "{start}..{end} is not within {} bytes", self.len);
        Self { storage: Arc::clone(&self.storage), start: self.start + start, len: end - start }
    }

    /// Drops the mapped pages that these bytes touch from this process's resident set. The bytes stay readable: a later
    /// read brings them back from the page cache. It does nothing to a vector's bytes.
    pub fn release(&self) {
        if let Storage::Mapped { map, .. } = &*self.storage {
            map.release(self.start, self.len);
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let whole: &[u8] = match &*self.storage {
            Storage::Mapped { map, .. } => map,
            Storage::Owned(vector) => vector,
            Storage::Derived { len, make, made, .. } => made.get_or_init(|| {
                let mut bytes = vec![0; *len];
                make(0, &mut bytes);
                bytes
            }),
        };
        &whole[self.start..][..self.len]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(vector: Vec<u8>) -> Self {
        Self { start: 0, len: vector.len(), storage: Arc::new(Storage::Owned(vector)) }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({} long)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn reading_a_part_once_makes_only_its_rows_and_keeps_none() {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let bytes = Bytes::derived_rows(50, 4, None, |first, into| {
            MADE.fetch_add(into.len() / 4, Ordering::Relaxed);
            into.iter_mut().zip(4 * first as u8..).for_each(|(byte, value)| *byte = value);
        });
        let rows_made_for = |part: std::ops::Range<u8>| {
            let read = bytes.slice(usize::from(part.start)..usize::from(part.end)).read_once().into_owned();
            assert_eq!(read, Vec::from_iter(part));
            MADE.swap(0, Ordering::Relaxed)
        };
        assert_eq!([8..16, 8..16, 7..9, 0..200].map(rows_made_for), [2, 2, 2, 50]);
        assert_eq!((bytes[9], MADE.swap(0, Ordering::Relaxed), rows_made_for(8..16)), (9, 50, 0));
    }
}
