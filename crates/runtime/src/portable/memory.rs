//! Buffers. A driver limits the size of an allocation, so a buffer is a run of parts, each an allocation.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use dwell_sys::memory::Mapping;

use super::adapter::max_part_bytes;
use super::transfer::{self, CHUNK_BYTES};
use super::{BINDING_ALIGNMENT, Context, hal};
use crate::sync::lock;
use crate::{Error, Result};

/// One allocation, which holds `range` of its buffer.
#[derive(Clone)]
pub(super) struct Part {
    pub(super) raw: wgpu::Buffer,
    pub(super) range: Range<usize>,
    /// The bytes of the allocation before those.
    skipped: usize,
    /// Where the host has its first byte, if it is host memory.
    host: Option<u64>,
}

/// Bytes within one part, as a kernel is given them.
#[derive(Clone, Copy)]
pub(super) struct Binding<'a> {
    pub(super) part: &'a Part,
    /// From the start of the part.
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl<'a> Binding<'a> {
    /// Rounded up to whole words, for which every part has room.
    pub(super) fn raw(self) -> wgpu::BufferBinding<'a> {
        let size = wgpu::BufferSize::new(self.len.next_multiple_of(4) as u64);
        wgpu::BufferBinding { buffer: &self.part.raw, offset: (self.part.skipped + self.offset) as u64, size }
    }
}

impl Part {
    fn on_gpu(context: &Context, range: Range<usize>) -> Result<Self> {
        let descriptor = descriptor(padded(range.len()), wgpu::BufferUsages::STORAGE);
        let raw = context.capture(|| context.device.create_buffer(&descriptor))?;
        let raw = raw.map_err(|_| Error::OutOfMemory { memory: "GPU", len: range.len() })?;
        Ok(Self { raw, range, skipped: 0, host: None })
    }

    /// Zeroed, cached host memory, which stays mapped.
    pub(super) fn on_host(context: &Context, len: usize) -> Result<Self> {
        let (short, limits) = (Error::OutOfMemory { memory: "shared", len }, &context.adapter.limits);
        if len > max_part_bytes(limits) {
            return Err(short);
        }
        let size = padded(len) + BINDING_ALIGNMENT;
        let (raw, base) = context.call("map memory", || hal::allocate_mapped(&context.device, size))?.ok_or(short)?;
        let skipped = (base.next_multiple_of(BINDING_ALIGNMENT as u64) - base) as usize;
        // SAFETY: the mapping has `size` bytes, and nothing else has it yet.
        unsafe { ptr::write_bytes(base as *mut u8, 0, size) };
        Ok(Self { raw, range: 0..len, skipped, host: Some(base + skipped as u64) })
    }

    pub(super) fn is_on_host(&self) -> bool {
        self.host.is_some()
    }

    pub(super) fn host_address(&self) -> u64 {
        self.host.expect("the part is host memory")
    }

    /// Where the host has the start of the allocation.
    pub(super) fn mapped_address(&self) -> u64 {
        self.host_address() - self.skipped as u64
    }

    pub(super) fn at(&self, offset: usize, len: usize) -> Binding<'_> {
        Binding { part: self, offset, len }
    }
}

pub(super) fn descriptor(size: usize, usage: wgpu::BufferUsages) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor { label: None, size: size as u64, usage, mapped_at_creation: false }
}

fn padded(len: usize) -> usize {
    len.max(1).next_multiple_of(BINDING_ALIGNMENT)
}

/// The ranges between `cuts`, each cut again where it is longer than `most`. An empty buffer has one.
fn ranges(len: usize, cuts: &[usize], most: usize) -> impl Iterator<Item = Range<usize>> {
    let mut ends: Vec<_> = cuts.iter().copied().filter(|&cut| cut > 0).chain([len]).collect();
    ends.dedup();
    let starts = [0].into_iter().chain(ends.clone());
    let split =
        move |(start, end): (usize, usize)| (start..end.max(1)).step_by(most).map(move |at| at..end.min(at + most));
    starts.zip(ends).flat_map(split)
}

pub(crate) struct Memory {
    context: Arc<Context>,
    parts: Vec<Part>,
    /// The host's address, or for the GPU's own memory one that no other buffer has.
    address: u64,
    /// What the parts were imported from, which outlives them.
    imported: Option<Mapping>,
}

impl Memory {
    /// A part begins at each of `cuts`, which ascend.
    pub(crate) fn on_gpu(context: &Arc<Context>, len: usize, cuts: &[usize]) -> Result<Self> {
        static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(1 << 62);
        // A driver may grant more, and then page, or lose the device when the memory is used.
        if len as u64 > context.free_memory()? {
            return Err(Error::OutOfMemory { memory: "GPU", len });
        }
        let parts =
            ranges(len, cuts, max_part_bytes(&context.adapter.limits)).map(|range| Part::on_gpu(context, range));
        let parts = parts.collect::<Result<_>>()?;
        let address = NEXT_ADDRESS.fetch_add(padded(len) as u64, Relaxed);
        Ok(Self { context: context.clone(), parts, address, imported: None })
    }

    pub(crate) fn on_host(context: &Arc<Context>, len: usize) -> Result<Self> {
        let part = Part::on_host(context, len)?;
        Ok(Self { context: context.clone(), address: part.host_address(), parts: vec![part], imported: None })
    }

    /// Lets the GPU address a mapping in place. The error gives it back.
    pub(crate) fn import(context: &Arc<Context>, mapping: Mapping) -> Result<Self, (Mapping, Error)> {
        let (action, address) = ("pin memory", mapping.address());
        let import = |range: Range<usize>| {
            let host = address + range.start as u64;
            // SAFETY: the range begins on a page of the mapping, which `drop` keeps until the GPU is done with it.
            let raw = context.call(action, || unsafe { hal::import(&context.device, host, range.len()) })?;
            let raw = raw.map_err(|reason| Error::System { action, reason })?;
            Ok(Part { raw, range, skipped: 0, host: Some(host) })
        };
        match ranges(mapping.size(), &[], max_part_bytes(&context.adapter.limits)).map(import).collect() {
            Ok(parts) => Ok(Self { context: context.clone(), parts, address, imported: Some(mapping) }),
            Err(error) => Err((mapping, error)),
        }
    }

    pub(crate) fn is_on(&self, context: &Context) -> bool {
        self.context.id == context.id
    }

    pub(crate) fn is_on_host(&self) -> bool {
        self.parts[0].is_on_host()
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    /// As many of `len` bytes from `offset` as lie in one part.
    pub(super) fn binding(&self, offset: usize, len: usize) -> Binding<'_> {
        let part = &self.parts[self.parts.partition_point(|part| part.range.start <= offset) - 1];
        part.at(offset - part.range.start, len.min(part.range.end - offset))
    }

    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.through_staging(offset, bytes.len(), |own, staged, done| {
            transfer::copy_now(&self.context, staged, own)?;
            // SAFETY: the staging memory is locked and has that many bytes, which the GPU has finished writing.
            unsafe { ptr::copy(staged.part.host_address() as *const u8, bytes[done..].as_mut_ptr(), own.len) };
            Ok(())
        })
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.through_staging(offset, bytes.len(), |own, staged, done| {
            // SAFETY: the staging memory is locked and has that many bytes, and the GPU is done with it.
            unsafe { ptr::copy(bytes[done..].as_ptr(), staged.part.host_address() as *mut u8, own.len) };
            transfer::copy_now(&self.context, own, staged)
        })
    }

    /// Calls `copy` with each chunk of a range, as much staging memory, and the bytes before that chunk.
    fn through_staging(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(Binding<'_>, Binding<'_>, usize) -> Result<()>,
    ) -> Result<()> {
        let (mut staging, mut done) = (lock(&self.context.staging), 0);
        let staging = match &mut *staging {
            Some(part) => part,
            none => none.insert(Part::on_host(&self.context, CHUNK_BYTES)?),
        };
        while done < len {
            let own = self.binding(offset + done, CHUNK_BYTES.min(len - done));
            copy(own, staging.at(0, own.len), done)?;
            done += own.len;
        }
        Ok(())
    }
}

impl Drop for Memory {
    /// wgpu keeps its own allocations until the GPU is done with them, but knows nothing of a mapping.
    fn drop(&mut self) {
        if self.imported.is_some() {
            self.parts.iter().for_each(|part| part.raw.destroy());
            if self.context.wait(self.context.latest()).is_err() {
                // Nothing tells when a lost device stops.
                std::mem::forget(self.imported.take());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_end_at_the_cuts_and_at_the_limit() {
        let parts = |len, cuts: &[usize]| ranges(len, cuts, 10).map(|it| (it.start, it.end)).collect::<Vec<_>>();
        assert_eq!(parts(0, &[0]), [(0, 0)]);
        assert_eq!(parts(20, &[]), [(0, 10), (10, 20)]);
        assert_eq!(parts(30, &[0, 4, 4, 27, 30]), [(0, 4), (4, 14), (14, 24), (24, 27), (27, 30)]);
    }
}
