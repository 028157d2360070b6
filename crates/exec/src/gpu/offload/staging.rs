//! Experts on their way to a GPU whose kernels cannot follow an address into the host's memory. The host, which knows
//! where each is, has it copied to a buffer on the GPU, behind a copy of the manifest.

use dwell_kernels::gpu::Address;
use dwell_runtime::{Buffer, Device, Queue};

use super::manifest::ManifestWriter;
use super::plan::OffloadPlan;
use super::tiers::BOUNCE_BYTES;
use crate::Result;

#[derive(Clone)]
pub(super) struct Staging {
    pub(super) buffer: Buffer,
    /// Where the experts start.
    front: usize,
    /// The host's experts that the GPU can copy from, each with its address.
    banks: Vec<(Address, Buffer)>,
}

impl Staging {
    /// Those of the manifest, and those in all. It holds any load that a bounce buffer does.
    pub(super) fn bytes(plan: &OffloadPlan) -> [usize; 2] {
        let front = ManifestWriter::bytes(plan.most_experts()).next_multiple_of(256);
        let loads = plan.layers.iter().map(|layer| layer.source.layer());
        let loads = loads.map(|layer| BOUNCE_BYTES.clamp(layer.bytes, layer.experts * layer.bytes));
        [front, front + loads.max().unwrap_or(0)]
    }

    pub(super) fn new(plan: &OffloadPlan, gpu: &Device, banks: Vec<Buffer>) -> Result<Self> {
        let [front, bytes] = Self::bytes(plan);
        let banks = banks.into_iter().filter_map(|bank| Some((bank.device_address(gpu).ok()?, bank))).collect();
        Ok(Self { buffer: gpu.allocate(bytes)?, front, banks })
    }

    /// Starts to copy a load's expert, of so many `bytes`, from a bank or from `bounce`. It gives the copy's address.
    ///
    /// # Safety
    /// The source stays as it is until the queue has done that, and only that queue uses the staging buffer.
    pub(super) unsafe fn send(
        &self,
        queue: &Queue,
        index: usize,
        (source, bytes): (Address, usize),
        bounce: &Buffer,
    ) -> Result<Address> {
        let bank = self.banks.iter().find(|(start, bank)| (*start..start + bank.len() as u64).contains(&source));
        let (from, offset) = bank.map_or((bounce, index * bytes), |(start, bank)| (bank, (source - start) as usize));
        let to = self.front + index * bytes;
        // SAFETY: the caller vouches for both ends.
        unsafe { queue.prepare_copy(&self.buffer, to, from, offset, bytes)?.dispatch() }?;
        Ok(self.buffer.device_address(queue.device())? + to as u64)
    }
}
