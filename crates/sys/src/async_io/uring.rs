//! Linux: transfers go through an io_uring.

use std::io;

use io_uring::{IoUring, Probe, opcode, types};

use super::{QUEUE_DEPTH, Queue, Transfer};

struct Ring(IoUring);

/// None where the system forbids io_uring, or has one too old to read and write.
pub(super) fn open() -> Option<Box<dyn Queue>> {
    let (ring, mut probe) = (IoUring::new(QUEUE_DEPTH as u32).ok()?, Probe::new());
    ring.submitter().register_probe(&mut probe).ok()?;
    let usable = probe.is_supported(opcode::Read::CODE) && probe.is_supported(opcode::Write::CODE);
    (usable && ring.submit().is_ok()).then(|| Box::new(Ring(ring)) as _)
}

impl Queue for Ring {
    unsafe fn push(&mut self, entry: usize, transfer: Transfer) {
        let (file, (position, address, len)) = (types::Fd(transfer.file.0), transfer.rest());
        let request = match transfer.is_write {
            true => opcode::Write::new(file, address, len as u32).offset(position).build(),
            false => opcode::Read::new(file, address, len as u32).offset(position).build(),
        };
        // SAFETY: the caller's promise.
        let pushed = unsafe { self.0.submission().push(&request.user_data(entry as u64)) };
        debug_assert!(pushed.is_ok(), "the ring has a slot for each entry");
    }

    fn poll(&mut self) -> Option<(usize, io::Result<usize>)> {
        if !self.0.submission().is_empty() {
            // What the system does not take now stays queued for the next try.
            let _ = self.0.submit();
        }
        let completion = self.0.completion().next()?;
        let (entry, result) = (completion.user_data() as usize, completion.result());
        Some((entry, usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))))
    }

    fn wait(&mut self) {
        // A signal, or a passing shortage in the system, only means another try.
        let _ = self.0.submit_and_wait(1);
    }
}
