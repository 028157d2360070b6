//! A list of experts' places, which the host writes for the GPU to read.

use std::mem::offset_of;

use dwell_kernels::gpu::offload::{self, ExpertPlace, Manifest};
use dwell_runtime::{Buffer, Device};

use crate::Result;
use crate::gpu::pinned::pinned;

pub(super) struct ManifestWriter {
    pub(super) buffer: Buffer,
    /// The moves first.
    places: Vec<ExpertPlace>,
}

impl ManifestWriter {
    pub(super) fn bytes(experts: usize) -> usize {
        size_of::<Manifest>() + experts * size_of::<ExpertPlace>()
    }

    /// In the host's memory.
    pub(super) fn new(gpu: &Device, experts: usize) -> Result<Self> {
        Ok(Self::over(pinned(gpu, Self::bytes(experts))?, experts))
    }

    pub(super) fn over(buffer: Buffer, experts: usize) -> Self {
        Self { buffer, places: Vec::with_capacity(experts) }
    }

    /// Adds a place. Zero stands for a slot, a source or a place to keep it that the expert does not have.
    pub(super) fn push(&mut self, expert: usize, slot: u64, source: u64, keep: u64) {
        self.places.push(ExpertPlace { slot, source, keep, expert: expert as u64 });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Writes the places that were added since the last time, and gives their summary.
    pub(super) fn publish(&mut self) -> Result<u32> {
        let moves = self.places.iter().take_while(|place| place.source != 0).count();
        let summary = offload::summary(self.places.len(), moves, self.places.iter().any(|place| place.slot == 0));
        self.buffer.write(size_of::<Manifest>(), bytemuck::cast_slice(&self.places))?;
        self.buffer.write(offset_of!(Manifest, summary), &summary.to_ne_bytes())?;
        self.places.clear();
        Ok(summary)
    }

    /// The `errno` of a request that the GPU saw fail.
    pub(super) fn failure(&self) -> Result<Option<i32>> {
        let mut word = [0; 4];
        self.buffer.read(offset_of!(Manifest, failure), &mut word)?;
        Ok(Some(i32::from_ne_bytes(word)).filter(|&errno| errno != 0))
    }
}
