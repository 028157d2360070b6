//! Experts that live on the host, behind a cache on the card.
//!
//! A step of few rows runs as ever, in the megakernel or as one batch, with requests to the host [woven](weave) around
//! each layer's experts. The [`Desk`] answers them: it shares the misses out between the bus and the CPU. A step of
//! many rows is [led by the host](stream). Where each expert goes is policy, and is `dwell-experts`'s to say.

mod banks;
mod courier;
mod desk;
mod layers;
mod manifest;
pub(super) mod stream;
mod weave;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dwell_experts::{Misses, Placer};
use dwell_kernels::cuda::narrow;
use dwell_kernels::cuda::offload::{ASK_SERVICE, AWAIT_SERVICE};
use dwell_megakernel::layout::io_error;
use dwell_megakernel::{IoArguments, IoQueue, Serving};
use dwell_runtime::{Argument, Buffer, Device, Engine, Fabric, HostResidency};

use self::desk::Desk;
pub use self::layers::ExpertSizes;
use self::layers::Layer;
use self::manifest::ManifestWriter;
use self::weave::Addresses;
pub(super) use self::weave::Weave;
use super::{Loading, Offloading};
use crate::cpu::{CpuShare, Exchange, Shared};
use crate::{Capacity, Error, ExpertCounts, Program, Result};

/// How long a kernel waits for the host, which may be reading a slow disk.
pub(super) const DEADLINE: Duration = Duration::from_secs(60);

/// The most rows of a step that asks for its experts. Beyond that, the CPU's help is worth less than the overlap.
const ASKING_ROWS: usize = 512;
/// The same, where the CPU would be left with most of the misses.
const CPU_ROWS: usize = 64;

/// About what an executor pins beside its banks and the courier's buffers: staging, and what steps exchange.
const PINNED_BYTES: usize = 128 << 20;

/// The threads that watch while the workers compute: the executor's own, and the IO queue's.
const WATCHERS: usize = 2;

/// Offsets into the card's memory for experts, which starts with the manifest.
struct Room {
    zeros: usize,
    /// The transit area, and then the cache.
    slots: usize,
    size: usize,
}

impl Room {
    fn new(program: &Program, layers: &[Layer], options: Offloading) -> Self {
        let [zeros, overread] =
            [0, 1].map(|part| layers.iter().map(|layer| layer.padding(program)[part]).max().unwrap_or(0));
        let manifest =
            ManifestWriter::bytes(layers.iter().map(Layer::experts).max().unwrap_or(0)).next_multiple_of(256);
        let slots = options.transit_bytes.saturating_add(options.cache_bytes);
        Self { zeros: manifest, slots: manifest + zeros, size: slots.saturating_add(manifest + zeros + overread) }
    }
}

pub(super) struct Offload {
    pub(super) weave: Weave,
    io: IoQueue,
    desk: Arc<Mutex<Desk>>,
    cpu: Device,
    transit_bytes: usize,
    memory: Buffer,
    choices: Buffer,
}

impl Offload {
    /// The bytes that [`new`](Self::new) allocates on a card.
    pub(super) fn memory_needed(program: &Program, options: Offloading) -> Result<usize> {
        Ok(Room::new(program, &Layer::all(program)?, options).size)
    }

    /// The CPU that computes experts beside a GPU.
    pub(super) fn open_cpu(threads: Option<usize>) -> Result<Device> {
        let spare = std::thread::available_parallelism().map_or(1, usize::from).saturating_sub(WATCHERS).max(1);
        let cores = || Device::open(Engine::Cpu, 0).map(|cpu| cpu.info().processors.min(spare));
        Ok(Device::cpu(threads.map_or_else(cores, Ok)?)?)
    }

    /// Puts the experts into the host's memory. The cache on the card is the [streamer](stream::Streamer)'s to fill.
    pub(super) fn new(
        program: &Program,
        gpu: &Device,
        capacity: Capacity,
        options: Offloading,
        progress: &mut dyn FnMut(Loading),
    ) -> Result<Self> {
        let mut weave = Weave::unplaced(program)?;
        // Each half of the transit area starts at a slot's alignment.
        let options = Offloading { transit_bytes: options.transit_bytes / 512 * 512, ..options };
        let Offloading { cache_bytes, transit_bytes, keeping, misses, threads } = options;
        if ExpertSizes::of(program)?.iter().any(|sizes| sizes.least_transit(misses == Misses::Fetched) > transit_bytes)
        {
            return Err(Error::Unsupported(format!("{transit_bytes} bytes are too few for experts in transit")));
        }
        let (layers, room) = (&weave.layers, Room::new(program, &weave.layers, options));
        let (memory, cpu) = (gpu.allocate(room.size)?, Self::open_cpu(threads)?);
        // Where pinning has a quota, the banks must not use up what the executor itself is about to need.
        let largest = layers.iter().map(|layer| layer.source.layer().bytes).max().unwrap_or(0);
        let reserved = pinned(gpu, PINNED_BYTES + 2 * largest.max(courier::BOUNCE_BYTES));
        let sources = layers.iter().map(|layer| layer.source.clone()).collect();
        let store = banks::store(sources, keeping, [&cpu, gpu], progress)?;
        drop(reserved);

        let layer_bytes = |layer: &Layer| (layer.experts() * layer.slot_bytes()) as f64;
        let missed = 1.0 - cache_bytes as f64 / layers.iter().map(layer_bytes).sum::<f64>();
        let can_fetch_all = layers.iter().enumerate().all(|(index, layer)| {
            store.device_address(index, 0).is_some() && missed * layer_bytes(layer) <= transit_bytes as f64
        });
        let asking_rows = match misses {
            Misses::Fetched => narrow::MAX_ROWS,
            // A kernel would wait for all of a layer's reads.
            _ if gpu.info().watchdog && !store.is_in_memory() => narrow::MAX_ROWS,
            Misses::Shared if !can_fetch_all => CPU_ROWS,
            _ => ASKING_ROWS,
        };
        let most = |size: &dyn Fn(&Layer) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let (rows, top_k) = (capacity.rows.min(asking_rows), most(&|layer| layer.route.top_k));
        let choices = pinned(gpu, 4 * capacity.rows.max(narrow::MAX_ROWS) * top_k)?;
        let inputs = pinned(gpu, 4 * rows * most(&|layer| program.weight(layer.gate.gate).columns))?;
        let sums = pinned(gpu, 4 * rows * most(&|layer| program.weight(layer.combine.weight).rows))?;
        let (shares, offered) = (pinned(gpu, 4 * rows * top_k)?, ManifestWriter::new(gpu, weave.most_experts())?);

        let base = memory.device_address(gpu)?;
        let addresses = Addresses {
            io: [0; 4],
            manifest: base,
            zeros: base + room.zeros as u64,
            offered: offered.buffer.device_address(gpu)?,
            inputs: inputs.device_address(gpu)?,
            choices: choices.device_address(gpu)?,
            shares: shares.device_address(gpu)?,
            sums: sums.device_address(gpu)?,
        };
        let stages: Vec<_> = layers.iter().map(shared).collect();
        let desk = Arc::new(Mutex::new(Desk {
            share: CpuShare::new(
                program,
                &stages,
                &cpu,
                &Exchange { rows, inputs: &inputs, shares: &shares, sums: &sums },
            )?,
            store,
            placer: Placer::new(&Vec::from_iter(layers.iter().map(Layer::on_card)), cache_bytes, transit_bytes, misses),
            offered,
            slots: base + room.slots as u64,
            top_k: layers.iter().map(|layer| layer.route.top_k).collect(),
            posted: choices.clone(),
            choices: Vec::with_capacity(capacity.rows * top_k),
            asked: Instant::now(),
            is_waiting_for_disk: false,
            error: None,
        }));
        let io = serve(gpu, &desk)?;
        let [Argument::Bytes(handle), ..] = io.arguments() else { unreachable!("a queue's handle comes first") };
        (weave.addresses, weave.asking_rows) =
            (Addresses { io: bytemuck::pod_read_unaligned(handle), ..addresses }, asking_rows);
        Ok(Self { weave, io, desk, cpu, transit_bytes, memory, choices })
    }

    /// Has the host answer the card until the result is dropped.
    pub(super) fn serve(&self) -> Serving {
        self.io.serve()
    }

    /// Says what went wrong on the host in the step that has just ended. A failed read leaves everything usable.
    pub(super) fn check(&self) -> Result<()> {
        let mut desk = self.desk();
        match (desk.error.take(), desk.offered.failure()?) {
            (Some(error), _) => Err(error),
            (None, Some(errno)) => Err(Error::Unanswered(std::io::Error::from_raw_os_error(errno))),
            (None, None) => Ok(()),
        }
    }

    pub(super) fn counts(&self) -> ExpertCounts {
        let desk = self.desk();
        let mut counts = desk.placer.counts();
        counts.bytes_read = desk.store.bytes_read();
        counts
    }

    pub(super) fn residencies(&self) -> Vec<HostResidency> {
        self.desk().store.residencies()
    }

    /// The bytes that fill the cache at first.
    pub(super) fn cached_bytes(&self) -> u64 {
        let (desk, layers) = (self.desk(), self.weave.layers.iter().enumerate());
        layers.map(|(index, layer)| (desk.placer.residents(index).count() * layer.slot_bytes()) as u64).sum()
    }

    fn lane_bytes(&self) -> usize {
        self.transit_bytes / 2
    }

    fn desk(&self) -> MutexGuard<'_, Desk> {
        lock(&self.desk)
    }
}

fn shared(layer: &Layer) -> Shared<'_> {
    let [gate, up, down, _] = layer.source.starts();
    Shared { gate: &layer.gate, down: layer.combine.weight, top_k: layer.route.top_k, starts: [gate, up, down] }
}

fn lock(desk: &Mutex<Desk>) -> MutexGuard<'_, Desk> {
    desk.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Host memory that the card can address.
fn pinned(gpu: &Device, bytes: usize) -> Result<Buffer> {
    Ok(Fabric::resolve()?.allocate(bytes.max(1), std::slice::from_ref(gpu))?)
}

fn serve(gpu: &Device, desk: &Arc<Mutex<Desk>>) -> Result<IoQueue> {
    let service = |work: fn(&mut Desk, usize, usize) -> Result<u32>| {
        let desk = Arc::clone(desk);
        move |&[layer, rows, ..]: &IoArguments| {
            let desk = &mut *lock(&desk);
            work(desk, layer as usize, rows as usize).map_or_else(
                |error| {
                    desk.error = Some(error);
                    -(io_error::IO as i32)
                },
                |reply| reply as i32,
            )
        }
    };
    const { assert!(ASK_SERVICE == 0 && AWAIT_SERVICE == 1) };
    let builder = IoQueue::builder()
        .service(service(Desk::ask))
        .service(service(|desk, layer, _| desk.finish(layer).map(|()| 0)));
    // SAFETY: the queue has no files.
    Ok(unsafe { builder.deadline(DEADLINE).start(gpu) }?)
}
