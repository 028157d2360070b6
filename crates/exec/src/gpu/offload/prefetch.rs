//! Fetches that the host orders, on a queue of their own, so that they run behind the products.
//!
//! There are two lanes, each with half of the transit area. An expert that is not in pinned memory first goes into the lane's
//! half of a small pinned buffer.

use std::sync::{Arc, PoisonError, RwLock};

use dwell_experts::{Slot, Store};
use dwell_runtime::{Block, Buffer, Completion, Device, Kernel, PreparedGpu, Queue};

use super::manifest::ManifestWriter;
use super::staging::Staging;
use super::tiers::{BOUNCE_BYTES, Offload};
use crate::Result;
use crate::gpu::backend::{Command, Work};
use crate::gpu::model::GpuModel;
use crate::gpu::pinned::pinned;

/// Copies of so many bytes, each from one host address to another.
type Copies = Arc<RwLock<(usize, Vec<(usize, usize)>)>>;

struct Lane {
    manifest: ManifestWriter,
    /// For each layer.
    fetches: Vec<Vec<Command>>,
    bounce: Buffer,
    arrival: Option<Completion>,
}

pub(super) struct Prefetcher {
    lanes: [Lane; 2],
    queue: Queue,
    staging: Option<Staging>,
    cpu: Device,
    /// For each layer: the size of an expert on the host, and the most that a lane can have on their way.
    loads: Vec<(usize, usize)>,
    copies: Copies,
    copy: PreparedGpu,
    reads: Vec<(usize, usize)>,
}

impl Prefetcher {
    pub(super) fn new(model: &GpuModel, offload: &Offload, store: &Store) -> Result<Self> {
        let (Offload { plan, cpu, .. }, gpu) = (offload, model.device());
        let stored = |layer: usize| plan.layers[layer].source.layer().bytes;
        let is_all_pinned = |layer| store.is_in_memory() && store.is_pinned(layer);
        let unpinned = (0..plan.layers.len()).filter(|&layer| !is_all_pinned(layer));
        let bounced = |layer| (BOUNCE_BYTES / stored(layer)).clamp(1, plan.layers[layer].experts());
        let bounce_bytes = unpinned.map(|layer| bounced(layer) * stored(layer)).max().unwrap_or(0);
        let load = |layer: usize| {
            let room = offload.lane_bytes() / plan.layers[layer].slot_bytes();
            (
                stored(layer),
                if is_all_pinned(layer) && offload.staging.is_none() { room } else { room.min(bounced(layer)) },
            )
        };

        let queue = gpu.queue()?;
        let lane = || -> Result<Lane> {
            let (manifest, bounce) = (ManifestWriter::new(gpu, plan.most_experts())?, pinned(gpu, bounce_bytes)?);
            let fetch = |layer| {
                let list = offload.staging.as_ref().map_or(&manifest.buffer, |staging| &staging.buffer);
                let work = Work::Prefetch { layer, manifest: model.address(list)? };
                let mut commands = model.prepare(work, &queue, &[list, &bounce])?;
                if offload.staging.is_some() {
                    let prepared = queue.prepare_copy(list, 0, &manifest.buffer, 0, manifest.buffer.len())?;
                    commands.insert(0, Command { prepared, label: "manifest".into(), waits: true, experts_of: None });
                }
                Ok(commands)
            };
            let fetches = (0..plan.layers.len()).map(fetch).collect::<Result<_>>()?;
            Ok(Lane { manifest, fetches, bounce, arrival: None })
        };
        let copies = Arc::new(RwLock::new((0, Vec::with_capacity(plan.most_experts()))));
        Ok(Self {
            lanes: [lane()?, lane()?],
            queue,
            staging: offload.staging.clone(),
            cpu: cpu.clone(),
            loads: (0..plan.layers.len()).map(load).collect(),
            copy: prepare_copies(cpu, Arc::clone(&copies))?,
            copies,
            reads: Vec::with_capacity(plan.most_experts()),
        })
    }

    /// The most experts of a layer that one [`send`](Self::send) takes.
    pub(super) fn load(&self, layer: usize) -> usize {
        self.loads[layer].1
    }

    /// Starts fetching experts to their spots, whose offsets count from `slots`.
    ///
    /// # Safety
    /// The spots are slots for this layer, which nothing else uses before the lane's [arrival](Self::arrive).
    pub(super) unsafe fn send(
        &mut self,
        lane: usize,
        store: &mut Store,
        layer: usize,
        places: &[Slot],
        slots: u64,
    ) -> Result<()> {
        assert!(places.len() <= self.load(layer));
        self.arrive(lane)?;
        store.ready(layer, places.iter().map(|slot| slot.expert))?;
        if places.iter().any(|slot| store.device_address(layer, slot.expert).is_none()) {
            self.bounce(lane, store, layer, places)?;
        }
        // SAFETY: the experts are pinned or bounced, and the caller vouches for the rest.
        unsafe { self.fetch(lane, store, layer, places, slots) }
    }

    /// The same, for experts that are pinned, or in the lane's pinned buffer.
    ///
    /// # Safety
    /// As for [`send`](Self::send), and the lane has nothing on its way.
    pub(super) unsafe fn fetch(
        &mut self,
        lane: usize,
        store: &Store,
        layer: usize,
        places: &[Slot],
        slots: u64,
    ) -> Result<()> {
        let (lane, bytes) = (&mut self.lanes[lane], self.loads[layer].0);
        let bounce = lane.bounce.device_address(self.queue.device())?;
        for (index, slot) in places.iter().enumerate() {
            let source = store.device_address(layer, slot.expert).unwrap_or(bounce + (index * bytes) as u64);
            // SAFETY: both lanes have this queue, and the source is in use until the lane's arrival.
            let staged = |staging: &Staging| unsafe { staging.send(&self.queue, index, (source, bytes), &lane.bounce) };
            let source = self.staging.as_ref().map_or(Ok(source), staged)?;
            lane.manifest.push(slot.expert, slots + slot.offset as u64, source, 0);
        }
        lane.manifest.publish()?;
        for command in &lane.fetches[layer] {
            // SAFETY: the lane's last fetch has ended, the experts are in pinned memory that the executor holds until
            // they have arrived, and the caller keeps others from the slots.
            lane.arrival = Some(unsafe { command.prepared.dispatch() }?);
        }
        Ok(())
    }

    /// Waits until a lane has nothing on its way.
    pub(super) fn arrive(&mut self, lane: usize) -> Result<()> {
        Ok(self.lanes[lane].arrival.take().map_or(Ok(()), |arrival| arrival.wait())?)
    }

    /// Puts the experts that are not pinned into an idle lane's pinned buffer, from memory or else from their files.
    fn bounce(&mut self, lane: usize, store: &mut Store, layer: usize, places: &[Slot]) -> Result<()> {
        let (start, bytes) = (self.lanes[lane].bounce.device_address(&self.cpu)? as usize, self.loads[layer].0);
        let mut copies = self.copies.write().unwrap_or_else(PoisonError::into_inner);
        copies.0 = bytes;
        copies.1.clear();
        self.reads.clear();
        for (index, slot) in places.iter().enumerate() {
            match store.host_address(layer, slot.expert) {
                Some(_) if store.is_pinned(layer) => {}
                Some(from) => copies.1.push((from, start + index * bytes)),
                None => self.reads.push((slot.expert, start + index * bytes)),
            }
        }
        drop(copies);
        // SAFETY: the buffer holds a load, each expert has its own part of it, and the store does not change meanwhile.
        let (copied, read) = unsafe { (self.copy.dispatch()?, store.read(layer, &self.reads)) };
        copied.wait()?;
        Ok(read?)
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        // The banks may be freed next.
        let _ = [0, 1].map(|lane| self.arrive(lane));
    }
}

/// One thread cannot copy as fast as the bus, so each worker takes a part of every expert.
fn prepare_copies(cpu: &Device, copies: Copies) -> Result<PreparedGpu> {
    let kernel = Kernel::host("bounce", move |block: &Block| {
        let (bytes, pairs) = &*copies.read().unwrap_or_else(PoisonError::into_inner);
        let [start, end] = [0, 1].map(|edge| (block.index()[0] as usize + edge) * bytes / block.grid()[0] as usize);
        for &(from, to) in pairs {
            // SAFETY: whoever dispatches vouches for both ranges, and this part of them is this block's.
            unsafe { ((to + start) as *mut u8).copy_from_nonoverlapping((from + start) as *const u8, end - start) };
        }
    });
    // SAFETY: the kernel takes no arguments, and its blocks write parts of their own.
    Ok(unsafe { cpu.queue()?.prepare(&kernel, [cpu.info().processors as u32, 1, 1], [1, 1, 1], &[]) }?)
}
