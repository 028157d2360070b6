//! How much of the host's memory holds a GPU's experts, and how firmly.

use dwell_runtime::{Device, HostResidency};
use dwell_sys::host;

/// The system keeps this part of the memory, and at least this much, to page as it likes.
const SYSTEM_DIVISOR: u64 = 8;
const SYSTEM_BYTES: u64 = 2 << 30;
/// Windows lets a GPU pin only about half of the memory, under WSL too, and fails badly beyond that.
const WDDM_PERCENT: u64 = 40;
/// Of the free memory, what is left for the rest of this process.
const PROCESS_BYTES: u64 = 1 << 30;

/// What the host has to offer, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    /// Its memory, within this process's cgroup.
    pub total: u64,
    /// What is free of that.
    pub free: u64,
    /// The most that this process can `mlock`.
    pub lockable: u64,
    /// Whether it is Windows, or Linux under Windows.
    pub has_wddm: bool,
}

impl HostMemory {
    /// Asks the system.
    pub fn measure() -> dwell_runtime::Result<Self> {
        let free = Device::cpu(1)?.free_memory()?;
        Ok(Self { total: host::total_memory(), free, lockable: host::lockable_memory(), has_wddm: host::has_wddm() })
    }
}

/// Where the host keeps experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostStorage {
    /// In a bank for each layer. Layers are pinned, and then locked, while they are within these totals.
    Banks {
        /// The most bytes that are pinned.
        pinned: u64,
        /// The most that are pinned or locked.
        held: u64,
    },
    /// In the model's files, behind a cache of those that the GPU lacks.
    Files {
        /// The size of the cache.
        bytes: u64,
        /// Whether so much may be pinned.
        may_pin: bool,
    },
}

impl HostStorage {
    /// For experts of `bytes` in all, with the user's limits on pinned memory and on all memory for experts.
    pub fn choose(bytes: u64, memory: HostMemory, pin_budget: Option<u64>, host_memory: Option<u64>) -> Self {
        let system = (memory.total / SYSTEM_DIVISOR).max(SYSTEM_BYTES);
        let holdable = memory.total.saturating_sub(system);
        let spare = memory.free.saturating_sub(PROCESS_BYTES);
        let most = if memory.has_wddm { memory.total / 100 * WDDM_PERCENT } else { u64::MAX };
        let pinned = pin_budget.unwrap_or(holdable).min(most);
        // A cap is no promise that there is so much.
        let host_memory = host_memory.filter(|&cap| cap <= spare);
        if bytes > host_memory.unwrap_or(spare) {
            // The system cannot page out a pinned cache when something else needs the memory.
            let bytes = host_memory.unwrap_or(spare.saturating_sub(system).max(spare / 2));
            return Self::Files { bytes, may_pin: bytes <= pinned };
        }
        Self::Banks { pinned, held: holdable.max(pinned) }
    }

    /// The class to ask for, for each of the banks with these sizes. There are none for [`HostStorage::Files`].
    pub fn classes(self, banks: impl IntoIterator<Item = u64>) -> Vec<HostResidency> {
        let Self::Banks { pinned, held } = self else { return Vec::new() };
        let class = |total: &mut u64, bytes| {
            *total += bytes;
            Some(match *total {
                total if total <= pinned => HostResidency::Pinned,
                total if total <= held => HostResidency::Locked,
                _ => HostResidency::Pageable,
            })
        };
        banks.into_iter().scan(0, class).collect()
    }
}

#[cfg(test)]
mod tests {
    use HostResidency::{Locked, Pageable, Pinned};

    use super::*;

    const GIB: u64 = 1 << 30;
    const ROOM: HostMemory = HostMemory { total: 32 * GIB, free: 31 * GIB, lockable: 0, has_wddm: false };

    fn classes(bank: u64, memory: HostMemory, budget: Option<u64>) -> Vec<HostResidency> {
        HostStorage::choose(3 * bank * GIB, memory, budget, None).classes([bank * GIB; 3])
    }

    #[test]
    fn pinning_stops_at_the_budget_and_locking_where_the_system_needs_room() {
        assert_eq!(classes(9, ROOM, None), [Pinned; 3]);
        assert_eq!(classes(10, ROOM, None), [Pinned, Pinned, Pageable]);
        assert_eq!(classes(10, ROOM, Some(15 * GIB)), [Pinned, Locked, Pageable]);
        assert_eq!(classes(9, ROOM, Some(0)), [Locked; 3]);
        assert_eq!(classes(10, ROOM, Some(30 * GIB)), [Pinned; 3]);
    }

    #[test]
    fn windows_pins_two_fifths_at_most() {
        for budget in [None, Some(30 * GIB)] {
            assert_eq!(classes(6, HostMemory { has_wddm: true, ..ROOM }, budget), [Pinned, Pinned, Locked]);
        }
    }

    #[test]
    fn experts_beyond_the_memory_or_the_cap_stay_in_their_files() {
        let files = |gib, may_pin| HostStorage::Files { bytes: gib * GIB, may_pin };
        assert_eq!(HostStorage::choose(60 * GIB, ROOM, None, None), files(26, true));
        assert_eq!(HostStorage::choose(60 * GIB, ROOM, Some(25 * GIB), None), files(26, false));
        assert_eq!(HostStorage::choose(60 * GIB, ROOM, None, Some(100 * GIB)), files(26, true));
        assert_eq!(HostStorage::choose(9 * GIB, ROOM, None, Some(8 * GIB)), files(8, true));
        assert!(matches!(HostStorage::choose(8 * GIB, ROOM, None, Some(8 * GIB)), HostStorage::Banks { .. }));
    }
}
