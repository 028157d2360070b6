//! The memory of offloaded experts, on the host and on the GPU.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use dwell_experts::{Misses, Placer};
use dwell_kernels::gpu::GEMV_ROWS;
use dwell_runtime::{Buffer, Device, Engine, GpuKind, HostResidency};

use super::banks;
use super::layers::Layer;
use super::manifest::ManifestWriter;
use super::plan::{Addresses, OffloadPlan};
use super::server::{ExpertServer, lock};
use super::staging::Staging;
use crate::cpu::{CpuShare, Exchange, Shared};
use crate::gpu::backend::Kernels;
use crate::gpu::options::{Loading, Offloading};
use crate::gpu::pinned::pinned;
use crate::gpu::sizes::Sizes;
use crate::{Capacity, Error, ExpertCounts, ExpertStatus, Program, Result};

/// The size of each pinned buffer that unpinned experts pass through, unless an expert is larger.
pub(super) const BOUNCE_BYTES: usize = 48 << 20;

/// The most rows of a step that asks for its experts. Beyond that, the CPU's help is worth less than the overlap.
const ASKING_ROWS: usize = 512;
/// The same, where the CPU would be left with most of the misses.
const CPU_ROWS: usize = 64;

/// About what an executor pins beside its banks and the prefetcher's buffers: staging, and what steps exchange.
const PINNED_BYTES: usize = 128 << 20;

/// The threads that watch while the workers compute: the executor's own, and the IO queue's.
const WATCHERS: usize = 2;

/// Offsets into the GPU's memory for experts, which starts with the manifest.
struct Regions {
    zeros: usize,
    /// The transit area, and then the cache.
    slots: usize,
    size: usize,
}

impl Regions {
    fn new(layers: &[Layer], options: Offloading) -> Self {
        let matrices = layers.iter().flat_map(|layer| layer.starts.array_windows().map(|[start, end]| end - start));
        let (zeros, overread) =
            (matrices.max().unwrap_or(0), layers.iter().map(|layer| layer.overread).max().unwrap_or(0));
        let manifest =
            ManifestWriter::bytes(layers.iter().map(Layer::experts).max().unwrap_or(0)).next_multiple_of(256);
        let slots = options.transit_bytes.saturating_add(options.cache_bytes);
        Self { zeros: manifest, slots: manifest + zeros, size: slots.saturating_add(manifest + zeros + overread) }
    }
}

pub(in crate::gpu) struct Offload {
    pub(in crate::gpu) plan: OffloadPlan,
    server: Arc<Mutex<ExpertServer>>,
    pub(super) cpu: Device,
    transit_bytes: usize,
    pub(super) memory: Buffer,
    pub(super) choices: Buffer,
    /// What else a step that asks exchanges with the host: its inputs, its shares, the CPU's sums and the manifest.
    pub(super) exchange: [Buffer; 4],
    pub(super) staging: Option<Staging>,
}

impl Offload {
    /// The bytes that [`new`](Self::new) allocates on a GPU.
    pub(in crate::gpu) fn memory_needed(sizes: &dyn Sizes, program: &Program, options: Offloading) -> Result<usize> {
        let plan = OffloadPlan::new(sizes, program)?;
        let staging = if sizes.needs_staging() { Staging::bytes(&plan)[1] } else { 0 };
        Ok(sizes.slots_bytes(Regions::new(&plan.layers, options).size, plan.largest_slot()).saturating_add(staging))
    }

    /// The CPU that computes experts beside a GPU.
    pub(in crate::gpu) fn open_cpu(threads: Option<usize>) -> Result<Device> {
        let spare = std::thread::available_parallelism().map_or(1, usize::from).saturating_sub(WATCHERS).max(1);
        let cores = || Device::open(Engine::Cpu, 0).map(|cpu| cpu.info().processors.min(spare));
        Ok(Device::cpu(threads.map_or_else(cores, Ok)?)?)
    }

    /// Puts the experts into the host's memory. The cache on the GPU is the [streamer](super::stream::Streamer)'s to fill.
    pub(in crate::gpu) fn new(
        program: &Program,
        mut plan: OffloadPlan,
        (sizes, kernels): (&dyn Sizes, &mut dyn Kernels),
        gpu: &Device,
        capacity: Capacity,
        options: Offloading,
        progress: &mut dyn FnMut(Loading),
    ) -> Result<Self> {
        // Each half of the transit area starts at a slot's alignment.
        let options = Offloading { transit_bytes: options.transit_bytes / 512 * 512, ..options };
        let Offloading { cache_bytes, transit_bytes, misses, threads, .. } = options;
        if plan.layers.iter().any(|layer| layer.sizes().least_transit(misses == Misses::Fetched) > transit_bytes) {
            return Err(Error::Unsupported(format!("{transit_bytes} bytes are too few for experts in transit")));
        }
        let (layers, regions) = (&plan.layers, Regions::new(&plan.layers, options));
        let (memory, cpu) = (kernels.allocate_slots(gpu, regions.size, plan.largest_slot())?, Self::open_cpu(threads)?);
        // Where pinning has a quota, the banks must not use up what the executor itself is about to need.
        let largest = layers.iter().map(|layer| layer.source.layer().bytes).max().unwrap_or(0);
        let reserved = pinned(gpu, PINNED_BYTES + 2 * largest.max(BOUNCE_BYTES));
        let placer = Placer::new(&Vec::from_iter(layers.iter().map(Layer::on_gpu)), cache_bytes, transit_bytes, misses);
        let (store, banks) = banks::store(layers, options, &placer, [&cpu, gpu], progress)?;
        drop(reserved);
        let staging = sizes.needs_staging().then(|| Staging::new(&plan, gpu, banks)).transpose()?;

        let layer_bytes = |layer: &Layer| (layer.experts() * layer.slot_bytes()) as f64;
        let missed = 1.0 - cache_bytes as f64 / layers.iter().map(layer_bytes).sum::<f64>();
        let can_fetch_all = layers
            .iter()
            .enumerate()
            .all(|(index, layer)| store.is_pinned(index) && missed * layer_bytes(layer) <= transit_bytes as f64);
        let request_rows = match misses {
            Misses::Fetched => GEMV_ROWS,
            // A kernel would wait for all of a layer's reads.
            _ if gpu.info().watchdog && !store.is_in_memory() => GEMV_ROWS,
            Misses::Shared if !can_fetch_all => CPU_ROWS,
            _ if staging.is_some() => CPU_ROWS,
            _ => ASKING_ROWS,
        };
        let most = |size: &dyn Fn(&Layer) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let (rows, top_k) = (capacity.rows.min(request_rows), most(&|layer| layer.route.top_k));
        let choices = pinned(gpu, 4 * capacity.rows.max(GEMV_ROWS) * top_k)?;
        let inputs = pinned(gpu, 4 * rows * most(&|layer| program.weight(layer.gate.gate).columns))?;
        let sums = pinned(gpu, 4 * rows * most(&|layer| program.weight(layer.combine.weight).rows))?;
        let (shares, offered) = (pinned(gpu, 4 * rows * top_k)?, ManifestWriter::new(gpu, plan.most_experts())?);

        let base = memory.device_address(gpu)?;
        let addresses = Addresses {
            manifest: base,
            zeros: base + regions.zeros as u64,
            end: base + regions.size as u64,
            offered: offered.buffer.device_address(gpu)?,
            inputs: inputs.device_address(gpu)?,
            choices: choices.device_address(gpu)?,
            shares: shares.device_address(gpu)?,
            sums: sums.device_address(gpu)?,
        };
        let store_is_in_memory = store.is_in_memory();
        let exchange = [&inputs, &shares, &sums, &offered.buffer].map(Buffer::clone);
        let stages: Vec<_> = layers.iter().map(shared).collect();
        let server = Arc::new(Mutex::new(ExpertServer {
            share: CpuShare::new(
                program,
                &stages,
                &cpu,
                &Exchange { rows, inputs: &inputs, shares: &shares, sums: &sums },
            )?,
            store,
            placer,
            offered,
            slots: base + regions.slots as u64,
            top_k: layers.iter().map(|layer| layer.route.top_k).collect(),
            posted: choices.clone(),
            choices: Vec::with_capacity(capacity.rows * top_k),
            fetches: Vec::with_capacity(plan.most_experts()),
            asked: Instant::now(),
            is_waiting_for_disk: false,
            error: None,
        }));
        // On unified memory the GPU's cache is the only one worth having, so every miss is read into it.
        let is_unified = gpu.info().portable.as_ref().is_some_and(|info| info.kind == GpuKind::Integrated);
        plan.request_rows = if is_unified && !store_is_in_memory { 0 } else { request_rows };
        (plan.addresses, plan.pauses_to_ask) = (addresses, !kernels.connect(gpu, server.clone())?);
        Ok(Self { plan, server, cpu, transit_bytes, memory, choices, exchange, staging })
    }

    /// Says what went wrong on the host in the step that has just ended. A failed read leaves everything usable.
    pub(in crate::gpu) fn check(&self) -> Result<()> {
        let mut server = self.server();
        match (server.error.take(), server.offered.failure()?) {
            (Some(error), _) => Err(error),
            (None, Some(errno)) => Err(Error::Unanswered(std::io::Error::from_raw_os_error(errno))),
            (None, None) => Ok(()),
        }
    }

    pub(in crate::gpu) fn counts(&self) -> ExpertCounts {
        let server = self.server();
        let mut counts = server.placer.counts();
        counts.bytes_read = server.store.bytes_read();
        counts
    }

    pub(in crate::gpu) fn map(&self) -> Vec<Vec<ExpertStatus>> {
        let server = self.server();
        server.placer.map(|layer, expert| server.store.holds(layer, expert))
    }

    pub(in crate::gpu) fn residencies(&self) -> Vec<HostResidency> {
        self.server().store.residencies()
    }

    /// The bytes that fill the cache at first.
    pub(in crate::gpu) fn cached_bytes(&self) -> u64 {
        let (server, layers) = (self.server(), self.plan.layers.iter().enumerate());
        layers.map(|(index, layer)| (server.placer.residents(index).count() * layer.slot_bytes()) as u64).sum()
    }

    /// Those that the plan has the addresses of.
    pub(in crate::gpu) fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        [&self.memory].into_iter().chain(&self.exchange)
    }

    pub(super) fn lane_bytes(&self) -> usize {
        self.transit_bytes / 2
    }

    pub(super) fn server(&self) -> MutexGuard<'_, ExpertServer> {
        lock(&self.server)
    }
}

fn shared(layer: &Layer) -> Shared<'_> {
    let [gate, up, down, _] = layer.source.starts();
    Shared { gate: &layer.gate, down: layer.combine.weight, top_k: layer.route.top_k, starts: [gate, up, down] }
}
