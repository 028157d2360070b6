//! What a load would do, and how fast the model would then decode.

use dwell_exec::{
    ExpertSizes, GpuExecutor, HostMemory, HostStorage, Offloading, POOL_DIVISOR, Rates, WRITE_BACK_DIVISOR,
    measure_disk, measure_rates,
};
use dwell_formats::Format;
use dwell_runtime::{Device, Engine as DeviceKind, HostResidency};

use super::memory::total;
use super::placement::{BACKEND, GpuInfo, OnGpu, check_host_cache, is_absent};
use super::step_time;
use crate::{DeviceChoice, EngineBuilder, Event, Home, LayerPlan, Plan, Result};

/// Of a card's memory bandwidth, what decoding reaches within a stage; and the seconds that each stage adds.
const BANDWIDTH_SHARE: f64 = 0.9;
const STAGE_SECONDS: f64 = 2.5e-6;
/// What asking the host adds to a layer, even if nothing misses.
const ASKING_SECONDS: f64 = 20e-6;
/// The multiprocessors and the memory bandwidth of a card that is not there to ask: a mid-range one.
const ASSUMED_PROCESSORS: usize = 48;
const ASSUMED_BANDWIDTH: f64 = 500e9;
/// The rate of the disk that a model has yet to be downloaded to.
const ASSUMED_DISK: f64 = 2e9;

impl EngineBuilder {
    /// Says what [`load`](Self::load) would do, or why it would refuse. It loads nothing, and takes a moment to measure
    /// the machine, with its disk if experts would stay there. Where there is no GPU, a
    /// [`gpu_memory`](Self::gpu_memory) stands for a card of that size.
    pub fn plan(&self, mut report: impl FnMut(Event<'_>)) -> Result<Plan> {
        let context = self.check(&mut report)?;
        if let (Some(bytes), DeviceChoice::Auto) = (self.gpu_memory, self.device)
            && Device::open(DeviceKind::Gpu, 0).is_err_and(|error| is_absent(&error.into()))
        {
            let taken = GpuInfo::driver_bytes(ASSUMED_PROCESSORS);
            return self.plan_gpu(
                &GpuInfo { name: "an assumed GPU".into(), free: bytes, taken },
                None,
                context,
                &mut report,
            );
        }
        let planned = self
            .try_gpu(&mut report, |gpu, _, report| self.plan_gpu(&GpuInfo::of(&gpu)?, Some(&gpu), context, report))?;
        planned.map_or_else(|| self.plan_cpu(context, &mut report), Ok)
    }

    fn plan_gpu(
        &self,
        card: &GpuInfo,
        gpu: Option<&Device>,
        context: usize,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Result<Plan> {
        let builder = self.with_drafter(Some(card), context, report)?;
        let placed = builder.place_on_gpu(card, context)?;
        let (costs, (gpu_memory, _)) = (self.model.costs(1), builder.parts_on_gpu(&placed));
        let OnGpu { capacity, offloading, experts, .. } = placed;
        let bandwidth = gpu.and_then(|gpu| gpu.info().memory_bandwidth).map_or(ASSUMED_BANDWIDTH, |rate| rate as f64);
        let seconds =
            costs.bytes_per_token as f64 / (BANDWIDTH_SHARE * bandwidth) + costs.stages.len() as f64 * STAGE_SECONDS;
        let plan = Plan {
            device: card.name.clone(),
            context,
            step_tokens: capacity.rows,
            gpu_memory: Some(gpu_memory),
            drafter: builder.drafter_bytes(capacity),
            layers: layers(&experts, std::iter::repeat(Home::Gpu)),
            host_memory: 0,
            bus_rate: None,
            cpu_rate: None,
            disk_rate: None,
            is_assumed: gpu.is_none(),
            tokens_per_second: seconds.recip(),
        };
        offloading.map_or(Ok(plan.clone()), |offloading| self.offloaded(plan, &experts, offloading, gpu, report))
    }

    /// Moves the experts of a plan for a GPU to the host.
    fn offloaded(
        &self,
        plan: Plan,
        experts: &[ExpertSizes],
        offloading: Offloading,
        gpu: Option<&Device>,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Result<Plan> {
        let stored = total(experts, |layer| layer.stored);
        let (homes, host_memory) = match offloading.storage {
            HostStorage::Files { bytes, .. } => (vec![Home::Files; experts.len()], bytes),
            banks => (homes_in(banks, experts, HostMemory::measure()?.lockable, report), stored),
        };
        let measured = measure_rates(&GpuExecutor::open_cpu(self.threads)?, gpu, self.main_format())?;
        let rates = Rates { bus: if gpu.is_some() { measured.bus } else { Rates::TYPICAL.bus }, ..measured };
        let missed = 1.0 - offloading.cache_bytes as f64 / total(experts, |layer| layer.slot) as f64;
        let has_pinned_cache = offloading.pins_cache(experts);
        // The host's cache leaves out what the GPU has, but for those that are about to be evicted there.
        let on_gpu_alone = match (has_pinned_cache, self.is_deterministic) {
            (true, _) => (1.0 - missed) * (1.0 - 1.0 / POOL_DIVISOR as f64),
            (false, false) => 1.0 - missed,
            (false, true) => 0.0,
        };
        let (reading, disk_rate) = self.reading(experts, 1.0 - on_gpu_alone - host_memory as f64 / stored as f64)?;
        let written =
            if has_pinned_cache && missed < 1.0 { used_bytes(experts) / WRITE_BACK_DIVISOR as f64 } else { 0.0 };
        let wait = |(layer, &home): (&ExpertSizes, &Home)| {
            let is_pinned = has_pinned_cache || home == Home::Host(HostResidency::Pinned);
            let (rates, missed) = match (is_pinned, self.is_deterministic) {
                (true, false) => (rates, missed),
                (true, true) => (Rates { cpu: 0.0, ..rates }, missed),
                (false, _) => (Rates { bus: 0.0, ..rates }, if self.is_deterministic { 1.0 } else { missed }),
            };
            ASKING_SECONDS + rates.wait(layer.top_k, layer.stored, missed)
        };
        let waiting = experts.iter().zip(&homes).map(wait).sum::<f64>();
        let writing = if rates.bus > 0.0 { written / rates.bus } else { 0.0 };
        let seconds = plan.tokens_per_second.recip() + waiting + reading + writing;
        let (layers, bus_rate, cpu_rate) = (layers(experts, homes), Some(rates.bus), Some(rates.cpu));
        Ok(Plan { layers, host_memory, bus_rate, cpu_rate, disk_rate, tokens_per_second: seconds.recip(), ..plan })
    }

    fn plan_cpu(&self, context: usize, report: &mut dyn FnMut(Event<'_>)) -> Result<Plan> {
        let (builder, context) = self.for_cpu(HostMemory::measure()?, context, report)?;
        let (cpu, capacity) = builder.place_on_cpu(context, report)?;
        let experts = BACKEND.expert_sizes(&builder.unconverted_program()).unwrap_or_default();
        let stored = total(&experts, |layer| layer.stored);
        let (free, wanted) = (cpu.free_memory()?, builder.host_memory.unwrap_or(stored).min(stored));
        if wanted > free {
            report(Event::Warning(&format!(
                "the experts can take {} MiB, but only {} MiB of memory are free\nhelp: give a --host-memory below that",
                wanted >> 20,
                free >> 20
            )));
        }
        let host_memory = wanted.min(free);
        self.host_memory.map_or(Ok(()), |bytes| check_host_cache(&experts, bytes))?;
        let (reading, disk_rate) = self.reading(&experts, (stored - host_memory) as f64 / stored.max(1) as f64)?;
        let seconds = step_time::measure(&self.model.unconverted_program(), &cpu)?;
        Ok(Plan {
            device: super::describe(&cpu),
            context,
            step_tokens: capacity.rows,
            gpu_memory: None,
            drafter: builder.drafter_bytes(capacity),
            layers: layers(&experts, std::iter::repeat(builder.home_on_cpu())),
            host_memory,
            bus_rate: None,
            cpu_rate: Some(self.model.costs(1).bytes_per_token as f64 / seconds),
            disk_rate,
            is_assumed: false,
            tokens_per_second: (seconds + reading).recip(),
        })
    }

    /// The seconds that a token waits for the disk, if that alone has this `share` of the experts, and the disk's rate.
    fn reading(&self, experts: &[ExpertSizes], share: f64) -> Result<(f64, Option<f64>)> {
        if share <= 0.0 {
            return Ok((0.0, None));
        }
        let rate = match self.model.check_downloaded() {
            Ok(()) => measure_disk(&self.model.unconverted_program(), BACKEND, share)?,
            Err(_) => ASSUMED_DISK,
        };
        Ok((share * used_bytes(experts) / rate, Some(rate)))
    }

    pub(super) fn home_on_cpu(&self) -> Home {
        self.host_memory.map_or(Home::Host(HostResidency::Pageable), |_| Home::Files)
    }

    /// The format that holds the most weights.
    fn main_format(&self) -> Format {
        let program = self.model.unconverted_program();
        let bytes = |format: &Format| -> usize {
            program
                .weights()
                .iter()
                .filter(|weight| weight.format == *format)
                .flat_map(|weight| &weight.matrices)
                .map(|matrix| matrix.len())
                .sum()
        };
        Format::WEIGHTS.into_iter().max_by_key(bytes).unwrap_or(Format::F32)
    }
}

/// Of the experts that one token uses.
fn used_bytes(experts: &[ExpertSizes]) -> f64 {
    experts.iter().map(|layer| (layer.top_k * layer.stored) as f64).sum()
}

fn layers(experts: &[ExpertSizes], homes: impl IntoIterator<Item = Home>) -> Vec<LayerPlan> {
    let layer = |(&sizes, home): (&ExpertSizes, _)| LayerPlan {
        experts: sizes.experts,
        bytes: total(&[sizes], |layer| layer.stored),
        home,
    };
    experts.iter().zip(homes).map(layer).collect()
}

/// The classes that banks would get, where a process can lock only so many bytes.
fn homes_in(
    banks: HostStorage,
    experts: &[ExpertSizes],
    lockable: u64,
    report: &mut dyn FnMut(Event<'_>),
) -> Vec<Home> {
    let sizes = || experts.iter().map(|&layer| total(&[layer], |layer| layer.stored));
    let (mut left, mut refused) = (lockable, 0);
    let achieved = |(class, bytes)| match (class, left.checked_sub(bytes)) {
        (HostResidency::Locked, Some(rest)) => {
            left = rest;
            class
        }
        (HostResidency::Locked, None) => {
            refused += 1;
            HostResidency::Pageable
        }
        _ => class,
    };
    let homes = banks.classes(sizes()).into_iter().zip(sizes()).map(achieved).map(Home::Host).collect();
    if refused > 0 {
        report(Event::Warning(&format!(
            "the experts of {refused} layers cannot be locked, and stay pageable: a process may lock {} KiB in all\n\
             help: raise `ulimit -l` (RLIMIT_MEMLOCK)",
            lockable >> 10
        )));
    }
    homes
}
