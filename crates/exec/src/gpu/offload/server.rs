//! The host's side of a step that asks for its experts.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use dwell_experts::{Assignment, Placer, Slot, Store};
use dwell_runtime::Buffer;

use super::manifest::ManifestWriter;
use crate::cpu::CpuShare;
use crate::gpu::backend::ExpertHost;
use crate::{Error, Result};

pub(super) struct ExpertServer {
    // First, so that its workers have ended before the store is freed.
    pub(super) share: CpuShare,
    pub(super) store: Store,
    pub(super) placer: Placer,
    pub(super) offered: ManifestWriter,
    /// The address on the GPU that the placer's offsets count from.
    pub(super) slots: u64,
    /// For each layer, the experts that a row uses.
    pub(super) top_k: Vec<usize>,
    /// Where the GPU leaves each row's experts, and a copy of them.
    pub(super) posted: Buffer,
    pub(super) choices: Vec<u32>,
    /// The experts that the last request has to fetch.
    pub(super) fetches: Vec<Slot>,
    /// When the layer at work asked, and whether the CPU has a share of it that is yet to be read.
    pub(super) asked: Instant,
    pub(super) is_waiting_for_disk: bool,
    /// The first thing that went wrong in this step. The step goes on without, since the GPU cannot stop.
    pub(super) error: Option<Error>,
}

pub(super) fn lock(server: &Mutex<ExpertServer>) -> MutexGuard<'_, ExpertServer> {
    server.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ExpertHost for Mutex<ExpertServer> {
    fn place(&self, layer: usize, rows: usize) -> Option<u32> {
        let server = &mut *lock(self);
        server.place(layer, rows).map_err(|error| server.error = Some(error)).ok()
    }

    fn await_cpu(&self, layer: usize) -> Option<()> {
        let server = &mut *lock(self);
        server.await_cpu(layer).map_err(|error| server.error = Some(error)).ok()
    }
}

impl ExpertServer {
    /// Copies a layer's choices for so many rows out of the GPU's reach, and tells the store of them.
    pub(super) fn read_choices(&mut self, layer: usize, rows: usize) -> Result<()> {
        self.choices.resize(rows * self.top_k[layer], 0);
        self.posted.read(0, bytemuck::cast_slice_mut(&mut self.choices))?;
        self.store.observe(layer, &self.choices);
        Ok(())
    }

    pub(super) fn place(&mut self, layer: usize, rows: usize) -> Result<u32> {
        self.read_choices(layer, rows)?;
        // Once read into pinned slots, misses are like any others. The split does not count the wait for that.
        let is_reachable = self.error.is_none()
            && (self.store.gather(&self.placer, layer, &self.choices)).map_err(|error| self.error = Some(error.into()))
                == Ok(true);
        self.asked = Instant::now();
        let Assignment { hits, fetches, on_cpu } = self.placer.assign(layer, &self.choices, is_reachable);
        self.fetches.clone_from(fetches);
        for slot in fetches {
            let source = self.store.device_address(layer, slot.expert).expect("only gathered experts are fetched");
            self.offered.push(slot.expert, self.slots + slot.offset as u64, source, 0);
        }
        hits.iter().for_each(|slot| self.offered.push(slot.expert, self.slots + slot.offset as u64, 0, 0));
        on_cpu.iter().for_each(|&expert| self.offered.push(expert as usize, 0, 0, 0));
        let summary = self.offered.publish()?;

        self.store.request(layer, on_cpu.iter().copied());
        let has_share = !on_cpu.is_empty() && self.error.is_none();
        // The model is not kept waiting for the disk until it has done its own share.
        self.is_waiting_for_disk = has_share && !is_reachable && !self.store.is_in_memory();
        if has_share && !self.is_waiting_for_disk {
            self.start_group(layer, false)?;
        }
        Ok(summary)
    }

    pub(super) fn await_cpu(&mut self, layer: usize) -> Result<()> {
        if !std::mem::take(&mut self.is_waiting_for_disk) {
            let on_gpu = self.asked.elapsed();
            let ended = self.share.finish()?.unwrap_or(self.asked);
            self.placer.learn(on_gpu, ended.saturating_duration_since(self.asked));
            return Ok(());
        }
        for group in 0.. {
            match self.start_group(layer, group > 0) {
                Ok(is_last) => {
                    self.share.finish()?;
                    if is_last {
                        break;
                    }
                }
                Err(error @ Error::Read(_)) => {
                    self.error = Some(error);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Says whether it is the request's last.
    fn start_group(&mut self, layer: usize, adds: bool) -> Result<bool> {
        let (experts, is_last) = self.store.next_group()?;
        // SAFETY: the addresses hold until the next group, which comes after `finish`. The model has posted its rows,
        // and touches the exchange again only when it has been told that the share is finished.
        unsafe { self.share.start(layer, &self.choices, experts, adds) }?;
        Ok(is_last)
    }
}
