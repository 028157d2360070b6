//! How a GPU queue waits for the CPU.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use super::free::DeferGuard;
use super::{Context, PinnedMemory};
use crate::Result;
use crate::cpu::{Fence, Listener};
use crate::sync::lock;

/// A word of pinned memory that a GPU queue waits on, and that a CPU fence sets to [`HostFlag::SET`].
pub(crate) struct HostFlag {
    word: PinnedMemory,
    guard: Mutex<Option<DeferGuard>>,
}

impl HostFlag {
    pub(super) const SET: u32 = 1;

    pub(crate) fn set_by(context: &Arc<Context>, fence: &Fence) -> Result<Arc<Self>> {
        let word = PinnedMemory::new(context, size_of::<u32>())?;
        let flag = Arc::new(Self { word, guard: Mutex::new(Some(DeferGuard::new())) });
        fence.subscribe(flag.clone());
        Ok(flag)
    }

    pub(super) fn address(&self) -> u64 {
        self.word.address()
    }
}

impl Listener for HostFlag {
    fn release(&self) {
        // SAFETY: the word is aligned and alive, and the GPU only reads it.
        unsafe { AtomicU32::from_ptr(self.address() as *mut u32) }.store(Self::SET, Ordering::SeqCst);
        lock(&self.guard).take();
    }
}
