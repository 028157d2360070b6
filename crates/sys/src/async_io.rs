//! Reads and writes of files: many at once, through io_uring where Linux allows it and else on threads, or one at a time.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::slice;

use crate::fs::{FileExt, RawFile};

mod threads;
#[cfg(target_os = "linux")]
mod uring;

/// The most transfers in flight.
pub const QUEUE_DEPTH: usize = 64;

const EIO: i32 = 5;

#[derive(Clone, Copy)]
struct Transfer {
    is_write: bool,
    file: RawFile,
    position: u64,
    address: usize,
    len: usize,
    done: usize,
}

impl Transfer {
    /// Takes the outcome of one attempt, and gives the reply unless there is more to do.
    fn advance(&mut self, outcome: io::Result<usize>) -> Option<i32> {
        match outcome {
            Ok(count) => {
                self.done += count;
                (count == 0 || self.done == self.len).then_some(self.done as i32)
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => None,
            // With O_DIRECT, a read that stopped at the end of its file cannot be resumed: the rest is not aligned.
            Err(error) if error.kind() == ErrorKind::InvalidInput && !self.is_write && self.done > 0 => {
                Some(self.done as i32)
            }
            Err(error) => Some(-error.raw_os_error().unwrap_or(EIO)),
        }
    }

    /// The position, address and length of what is left.
    fn rest(&self) -> (u64, *mut u8, usize) {
        (self.position + self.done as u64, (self.address + self.done) as *mut u8, self.len - self.done)
    }

    /// Tries what is left, on this thread.
    ///
    /// # Safety
    /// The memory is valid, and this transfer's alone.
    unsafe fn attempt(&self, file: &File) -> io::Result<usize> {
        let (position, address, len) = self.rest();
        // SAFETY: the caller's promise.
        unsafe {
            match self.is_write {
                true => file.write_at(slice::from_raw_parts(address, len), position),
                false => file.read_at(slice::from_raw_parts_mut(address, len), position),
            }
        }
    }
}

/// A way to overlap transfers.
trait Queue: Send + Sync {
    /// # Safety
    /// The file and the memory are kept until `poll` gives the entry.
    unsafe fn push(&mut self, entry: usize, transfer: Transfer);

    /// An entry whose attempt has ended, and its outcome.
    fn poll(&mut self) -> Option<(usize, io::Result<usize>)>;

    /// Sleeps until there may be one.
    fn wait(&mut self);
}

/// Transfers in flight, each under an entry number below [`QUEUE_DEPTH`].
///
/// A reply is a count of bytes, which falls short only at the end of a file, or the system's error code, negated.
/// Dropping this neither waits for the transfers nor stops them.
pub struct AsyncIo {
    queue: Option<Box<dyn Queue>>,
    uses_io_uring: bool,
    in_flight: [Option<Transfer>; QUEUE_DEPTH],
    count: usize,
}

impl AsyncIo {
    /// Overlaps transfers if asked to, and if the system allows it.
    pub fn new(overlap: bool) -> Self {
        let ring = cfg_select! {
            target_os = "linux" => { overlap.then(uring::open).flatten() }
            _ => { None::<Box<dyn Queue>> }
        };
        let (uses_io_uring, queue) = (ring.is_some(), ring.or_else(|| overlap.then(threads::open).flatten()));
        Self { queue, uses_io_uring, in_flight: [None; QUEUE_DEPTH], count: 0 }
    }

    /// Whether transfers overlap by means of io_uring.
    pub fn uses_io_uring(&self) -> bool {
        self.uses_io_uring
    }

    /// Whether any transfer is in flight.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.count > 0
    }

    /// Starts a transfer, and gives its reply, or none if it comes later. Transfers are batched until the next poll or wait.
    ///
    /// # Safety
    ///
    /// Until the reply, `entry` is not used again, `file` stays open, and `memory` is valid and this transfer's alone.
    /// Its length fits an `i32`, and `position` an `i64`. The calling thread lives until then too, since the system
    /// cancels the transfers of one that ends.
    pub unsafe fn submit(
        &mut self,
        entry: usize,
        is_write: bool,
        file: &File,
        position: u64,
        memory: *mut [u8],
    ) -> Option<i32> {
        let (address, len) = (memory.cast::<u8>() as usize, memory.len());
        let mut transfer = Transfer { is_write, file: RawFile::of(file), position, address, len, done: 0 };
        if self.queue.is_some() {
            self.push(entry, transfer);
            return None;
        }
        loop {
            // SAFETY: the caller vouches for the memory.
            let outcome = unsafe { transfer.attempt(file) };
            if let Some(reply) = transfer.advance(outcome) {
                return Some(reply);
            }
        }
    }

    fn push(&mut self, entry: usize, transfer: Transfer) {
        let Some(queue) = &mut self.queue else { return };
        // SAFETY: the caller of `submit` keeps the file and the memory while the transfer is in flight.
        unsafe { queue.push(entry, transfer) };
        self.in_flight[entry] = Some(transfer);
        self.count += 1;
    }

    /// An entry whose transfer has ended, and its reply.
    pub fn poll(&mut self) -> Option<(usize, i32)> {
        while self.is_busy() {
            let (entry, outcome) = self.queue.as_mut()?.poll()?;
            let mut transfer = self.in_flight[entry].take()?;
            self.count -= 1;
            match transfer.advance(outcome) {
                Some(reply) => return Some((entry, reply)),
                None => self.push(entry, transfer),
            }
        }
        None
    }

    /// Sleeps until a transfer has ended, and gives its entry and reply; or none, if no transfer is in flight.
    pub fn wait(&mut self) -> Option<(usize, i32)> {
        loop {
            let reply = self.poll();
            if reply.is_some() || !self.is_busy() {
                return reply;
            }
            self.queue.as_mut()?.wait();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reply after each attempt of a transfer of ten bytes. A failure has no code, and so replies as `EIO`.
    fn replies<const N: usize>(is_write: bool, attempts: [Result<usize, ErrorKind>; N]) -> [Option<i32>; N] {
        let file = RawFile::of(&tempfile::tempfile().unwrap());
        let mut transfer = Transfer { is_write, file, position: 0, address: 0, len: 10, done: 0 };
        attempts.map(|outcome| transfer.advance(outcome.map_err(Into::into)))
    }

    #[test]
    fn threads_have_a_full_queue_of_reads_in_flight() {
        let (file, mut bytes) = (tempfile::tempfile().unwrap(), [0; QUEUE_DEPTH]);
        file.write_all_at(&Vec::from_iter((0..QUEUE_DEPTH as u8).rev()), 0).unwrap();
        let mut io = AsyncIo { queue: threads::open(), ..AsyncIo::new(false) };
        for (entry, byte) in bytes.chunks_mut(1).enumerate() {
            // SAFETY: each read has an entry and a byte to itself, and is awaited below.
            assert_eq!(unsafe { io.submit(entry, false, &file, entry as u64, byte) }, None);
        }
        assert_eq!(std::iter::from_fn(|| io.wait()).filter(|&(_, reply)| reply == 1).count(), QUEUE_DEPTH);
        assert!(bytes.into_iter().eq((0..QUEUE_DEPTH as u8).rev()));
    }

    #[test]
    fn a_transfer_goes_on_after_a_signal_or_a_part_and_stops_at_the_end_or_an_error() {
        let (signal, invalid) = (Err(ErrorKind::Interrupted), Err(ErrorKind::InvalidInput));
        assert_eq!(replies(false, [signal, Ok(3), Ok(7)]), [None, None, Some(10)]);
        assert_eq!(replies(false, [Ok(3), Ok(0)]), [None, Some(3)]);
        assert_eq!(replies(false, [Ok(3), invalid]), [None, Some(3)]);
        assert_eq!(replies(false, [invalid]), [Some(-EIO)]);
        assert_eq!(replies(true, [Ok(3), invalid]), [None, Some(-EIO)]);
    }
}
