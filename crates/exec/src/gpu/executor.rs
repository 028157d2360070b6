//! The executor for a GPU. It gives each step to a prepared batch or, for single-sequence decoding, to the megakernel.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dwell_circuit::EdgeIdx;
use dwell_experts::HostStorage;
use dwell_kernels::gpu::GEMV_ROWS;
use dwell_kernels::gpu::sample::decode;
use dwell_runtime::{Device, HostResidency, Profile};

use super::backend::{Backend, Bindings, Megakernel};
use super::batch::{Batches, Running};
use super::class::StepClass;
use super::copier::{Copier, Direction};
use super::descriptor::Descriptor;
use super::layout::Layout;
use super::model::GpuModel;
use super::ngrams::NgramLookup;
use super::offload::Offload;
use super::offload::layers::ExpertSizes;
use super::offload::plan::OffloadPlan;
use super::offload::write_back::Writer;
use super::options::{Decoder, GpuOptions, Loading, Offloading};
use super::sampling::GpuSampler;
use super::upload;
use crate::cursor::Cursor;
use crate::tentative::Tentative;
use crate::{
    CacheBytes, CacheUnit, Capacity, Choice, Draw, Error, Executor, ExpertCounts, ExpertStatus, Program, Result, Row,
    RowTolerance, Saved, Settings, Step, StepKind,
};

/// A back end. It answers what placing a model needs to know, with no device at hand.
#[derive(Clone, Copy)]
pub struct GpuBackend(pub(crate) &'static dyn Backend);

impl GpuBackend {
    /// Refuses, by name, all that a program uses and no kernel does.
    pub fn check(self, program: &Program) -> Result<()> {
        self.0.check(program)
    }

    /// The bytes that an executor allocates on the GPU.
    pub fn memory_needed(self, program: &Program, capacity: Capacity, offloading: Option<Offloading>) -> Result<u64> {
        let experts = offloading.map_or(Ok(0), |options| Offload::memory_needed(self.0, program, options))?;
        let layout = Layout::new(self.0, program, capacity, offloading.is_some());
        Ok(layout.size.saturating_add(upload::STAGING_BYTES).saturating_add(experts) as u64)
    }

    /// Of each layer that has experts. The error says why they cannot be offloaded.
    pub fn expert_sizes(self, program: &Program) -> Result<Vec<ExpertSizes>> {
        Ok(OffloadPlan::new(self.0, program)?.layers.iter().map(|layer| layer.sizes()).collect())
    }
}

struct Started {
    /// None if the megakernel has the step.
    batch: Option<Running>,
    outputs: usize,
    has_draws: bool,
    /// The most steps that can follow it with no new descriptor.
    steps_ahead: usize,
}

/// Runs a program on a GPU, which holds all of it or all but its experts.
pub struct GpuExecutor {
    started: Option<Started>,
    queued: Option<Started>,
    /// A step that fails part-way may leave its kernels' counters in any state, so no other may follow it.
    failed: bool,
    /// Before the model, so that the kernel is off the GPU before any buffer is freed.
    megakernel: Option<(Box<dyn Megakernel>, GpuSampler)>,
    batches: Batches,
    /// Present if the host cannot hold every offloaded expert.
    writer: Option<Writer>,
    descriptor: Descriptor,
    lookups: NgramLookup,
    copier: Copier,
    cursor: Cursor,
    tentative: Tentative,
    /// Of the last step.
    class: StepClass,
    model: GpuModel,
}

impl GpuExecutor {
    /// Compiles the program's kernels for `device`, or finds them in the cache, and uploads its weights.
    pub fn new(
        program: Arc<Program>,
        GpuBackend(backend): GpuBackend,
        device: &Device,
        options: GpuOptions,
        progress: &mut dyn FnMut(Loading),
    ) -> Result<Self> {
        let GpuOptions { capacity, decoder, offloading, .. } = options;
        capacity.check()?;
        // A resident kernel cannot wait long under a display's watchdog, nor for a disk with the whole model in hand.
        let waits_long =
            |offloading: Offloading| device.info().watchdog || matches!(offloading.storage, HostStorage::Files { .. });
        let options = match decoder {
            Decoder::Auto if offloading.is_some_and(waits_long) => GpuOptions { decoder: Decoder::Batch, ..options },
            _ => options,
        };
        backend.check(&program)?;
        let layout = Layout::new(backend, &program, capacity, offloading.is_some());
        let plan = offloading.map(|_| OffloadPlan::new(backend, &program)).transpose()?;
        let unbound = Bindings { program: &program, capacity, layout: &layout, base: 0, offload: plan.as_ref() };
        let mut kernels = backend.compile(unbound, device, options, progress)?;
        let memory = device.allocate_split(layout.size, kernels.cuts())?;
        let offload = plan.zip(offloading).map(|(plan, options)| {
            Offload::new(&program, plan, (backend, &mut *kernels), device, capacity, options, progress)
        });
        let (offload, queue) = (offload.transpose()?, device.queue()?);
        let model = GpuModel { backend, program, capacity, layout, kernels, queue, memory, offload };
        upload::upload(&model, progress)?;
        let (batches, writer) = (Batches::new(&model, progress)?, Writer::new(&model)?);

        let megakernel = match start_megakernel(&model) {
            Err(error) if decoder == Decoder::Auto => {
                let why = error.to_string();
                progress(Loading::Warning(&format!("decoding in batches: {}", why.lines().next().unwrap_or_default())));
                None
            }
            other => other?,
        };
        let descriptor = Descriptor::new(capacity);
        let mut executor = Self {
            started: None,
            queued: None,
            failed: false,
            megakernel,
            batches,
            writer,
            descriptor,
            lookups: NgramLookup::new(&model.program, capacity),
            copier: Copier::default(),
            cursor: Cursor::default(),
            tentative: Tentative::default(),
            class: StepClass::DECODE,
            model,
        };
        // With offloading, a step's time depends on its misses far more than on what runs it.
        if decoder == Decoder::Auto && executor.megakernel.is_some() && offloading.is_none() {
            executor.keep_the_faster_decoder()?;
        }
        Ok(executor)
    }

    /// What runs the steps of a single row. Never [`Decoder::Auto`].
    pub fn decoder(&self) -> Decoder {
        if self.megakernel.is_some() { Decoder::Megakernel } else { Decoder::Batch }
    }

    /// The class that each layer's bank of experts has. There are none if experts are on the GPU, or in their files.
    pub fn residencies(&self) -> Vec<HostResidency> {
        self.model.offload.as_ref().map_or(Vec::new(), Offload::residencies)
    }

    /// The CPU that would compute offloaded experts, with these [threads](Offloading::threads).
    pub fn open_cpu(threads: Option<usize>) -> Result<Device> {
        Offload::open_cpu(threads)
    }

    fn keep_the_faster_decoder(&mut self) -> Result<()> {
        let in_megakernel = self.time_a_step()?;
        self.leave_megakernel()?;
        let megakernel = self.megakernel.take();
        if in_megakernel <= self.time_a_step()? {
            self.megakernel = megakernel;
        }
        Ok(())
    }

    fn leave_megakernel(&self) -> Result<()> {
        self.megakernel.as_ref().map_or(Ok(()), |(kernel, _)| kernel.leave())
    }

    /// The best of a few, at position 0, which every sequence writes before it reads.
    fn time_a_step(&mut self) -> Result<Duration> {
        let mut best = Duration::MAX;
        for token in (0..self.model.program.vocabulary() as u32).cycle().take(8) {
            let began = Instant::now();
            self.forward(Step::new(&[Row { token, position: 0, sequence: 0 }], &[0]))?;
            best = best.min(began.elapsed());
        }
        Ok(best)
    }

    fn check_idle(&self) -> Result<()> {
        self.started
            .as_ref()
            .map_or(Ok(()), |_| Err(Error::InvalidStep("a started step must end before any other call")))
    }

    fn check_paging(&self) -> Result<()> {
        if self.can_queue_next() { Ok(()) } else { self.check_idle() }
    }

    fn check_ready(&self) -> Result<()> {
        self.check_idle()?;
        match self.failed {
            true => Err(Error::InvalidStep("an earlier one failed on the GPU\nhelp: load the model again")),
            false => Ok(()),
        }
    }

    /// Moves experts from the GPU to the host, for which the megakernel has to leave.
    fn rebalance(&mut self, rows: usize) -> Result<()> {
        let Some((writer, offload)) = self.writer.as_mut().zip(self.model.offload.as_ref()) else { return Ok(()) };
        let leave = || self.megakernel.as_ref().map_or(Ok(()), |(kernel, _)| kernel.leave());
        writer.rebalance(offload, rows, leave).or_else(|error| self.conclude(Err(error)))
    }

    /// Checks a step, and says whether the megakernel may take it. If not, that leaves the GPU, since it holds all
    /// of it, and the driver may queue a copy behind it.
    fn admit(&mut self, step: Step<'_>, stages: Option<Range<usize>>) -> Result<bool> {
        self.check_ready()?;
        self.model.capacity.check_step(step, &self.model.program)?;
        self.rebalance(step.rows.len())?;
        self.cursor.reset();
        self.tentative.begin(step);
        let class = StepClass::of(step, self.model.capacity);
        self.class = class;
        self.lookups.send(&self.model, step, stages.unwrap_or_else(|| class.stages(&self.model.program)))?;
        let is_resident = class == StepClass::DECODE && !self.copier.is_busy();
        if !is_resident {
            self.leave_megakernel()?;
        } else if self.megakernel.is_some() {
            self.batches.await_commit()?;
        }
        self.descriptor.set_rows(step, class);
        let asks = self.model.offload.as_ref().is_some_and(|offload| !offload.plan.is_streamed(class));
        self.model.kernels.serve(asks);
        Ok(is_resident)
    }

    /// The megakernel takes draws along, if there are any yet.
    fn begin(&mut self, step: Step<'_>, draws: Option<&[(Settings, Draw<'_>)]>) -> Result<Started> {
        let started = Started { batch: None, outputs: step.outputs.len(), has_draws: false, steps_ahead: 0 };
        let outcome = match (self.admit(step, None)?, &mut self.megakernel) {
            (true, Some((kernel, sampler))) => {
                let (has_draws, draws) = (draws.is_some(), draws.unwrap_or_default());
                let stages = 0..self.class.stages(&self.model.program).end + draws.len();
                (self.descriptor.set_draws(draws, sampler))
                    .and_then(|()| kernel.start(self.descriptor.bytes(StepClass::DECODE), stages))
                    .map(|()| Started { has_draws, ..started })
            }
            _ => (self.batches.start(&self.model, &self.descriptor, step)).map(|running| Started {
                batch: Some(running),
                steps_ahead: self.steps_ahead(step),
                ..started
            }),
        };
        outcome.or_else(|error| self.conclude(Err(error)))
    }

    /// The decode steps that can follow an admitted step without the host, which looks up n-grams and places experts.
    fn steps_ahead(&self, step: Step<'_>) -> usize {
        let GpuModel { program, capacity, offload, .. } = &self.model;
        let decodes = step.kind == StepKind::Plain
            && !self.class.has_runs
            && step.outputs.iter().copied().eq(0..step.rows.len() as u32);
        // A lone row runs as a batch only while a copy keeps the megakernel off the GPU.
        let is_standing_in = self.class == StepClass::DECODE && self.megakernel.is_some();
        let needs_host = is_standing_in || offload.is_some() || program.ngram_stages().next().is_some();
        let left = step.rows.iter().map(|row| capacity.context - 1 - row.position as usize);
        left.min().filter(|_| decodes && !needs_host).unwrap_or(0)
    }

    /// After an error, nothing of the step is running.
    fn add_draws(&mut self, batch: Option<&mut Running>, draws: &[(Settings, Draw<'_>)]) -> Result<()> {
        if let Some(running) = batch {
            let outcome = self.batches.sample(&self.model, &mut self.descriptor, running, draws);
            return outcome.inspect_err(|_| drop(self.batches.finish(running, &mut [])));
        }
        let ((kernel, sampler), last) =
            (self.megakernel.as_mut().expect("it took the step"), self.class.stages(&self.model.program).end);
        kernel.finish()?;
        self.descriptor.set_draws(draws, sampler)?;
        kernel.start(self.descriptor.bytes(StepClass::DECODE), last..last + 1)
    }

    fn end(&mut self, started: Started, tokens: &mut [Choice]) -> Result<()> {
        let outcome = match (started.batch, &mut self.megakernel) {
            (Some(running), _) => self.batches.finish(&running, tokens),
            (None, kernel) => {
                kernel.as_mut().expect("it took the step").0.finish().map(|word| tokens.fill(decode(word)))
            }
        };
        self.conclude(outcome)
    }

    fn copy(&mut self, unit: CacheUnit, direction: Direction, saved: &Saved) -> Result<()> {
        self.check_paging()?;
        self.model.capacity.check_unit(unit, CacheBytes::default())?;
        self.batches.await_commit()?;
        let past =
            if let CacheUnit::State(sequence) = unit { Some(self.lookups.pasts[sequence].clone()) } else { None };
        self.copier.start(&self.model, unit, past, direction, saved)
    }

    /// Ends a step with what went wrong on either side. Neither a failed read nor a refusal harms the GPU's state.
    fn conclude<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.model.kernels.serve(false);
        let outcome = self.model.offload.as_ref().map_or(Ok(()), Offload::check).and(outcome);
        self.failed |= !matches!(outcome, Ok(_) | Err(Error::Read(_) | Error::InvalidStep(_)));
        outcome
    }
}

fn start_megakernel(model: &GpuModel) -> Result<Option<(Box<dyn Megakernel>, GpuSampler)>> {
    let sampler = model.sampler(StepClass::DECODE)?;
    Ok(model.kernels.megakernel(model.bindings()?, model.device(), &model.memory, &sampler)?.zip(Some(sampler)))
}

impl Drop for GpuExecutor {
    fn drop(&mut self) {
        self.cancel();
        drop(self.batches.await_commit());
    }
}

impl Executor for GpuExecutor {
    fn capacity(&self) -> Capacity {
        self.model.capacity
    }

    fn map_pages(&mut self, sequence: usize, first: usize, pages: &[u32]) -> Result<()> {
        self.check_paging()?;
        self.model.capacity.check_pages(sequence, first, pages)?;
        let entry = sequence * self.model.capacity.pages_per_sequence() + first;
        Ok(self.model.memory.write(self.model.layout.page_tables + 4 * entry, bytemuck::cast_slice(pages))?)
    }

    fn cache_bytes(&self) -> CacheBytes {
        let on_gpu = |unit| self.model.layout.states.parts(unit).map(|(_, len)| len).sum::<usize>();
        CacheBytes {
            page: on_gpu(CacheUnit::Page(0)),
            state: on_gpu(CacheUnit::State(0)) + self.lookups.pasts[0].bytes(),
        }
    }

    fn save(&mut self, unit: CacheUnit, into: &Saved) -> Result<()> {
        self.copy(unit, Direction::Save, into)
    }

    fn restore(&mut self, unit: CacheUnit, from: &Saved) -> Result<()> {
        self.copy(unit, Direction::Restore, from)
    }

    fn pending_copies(&mut self, most: usize) -> Result<&[CacheUnit]> {
        self.copier.pending(most)
    }

    fn forward(&mut self, step: Step<'_>) -> Result<()> {
        let started = self.begin(step, None)?;
        self.end(started, &mut [])
    }

    fn start(&mut self, step: Step<'_>, draws: Option<&[(Settings, Draw<'_>)]>) -> Result<()> {
        draws.map_or(Ok(()), |draws| self.model.capacity.check_draws(step.outputs.len(), draws))?;
        let started = self.begin(step, draws)?;
        let draws = draws.filter(|_| !started.has_draws);
        self.started = Some(started);
        draws.map_or(Ok(()), |draws| self.sample(draws))
    }

    fn sample(&mut self, draws: &[(Settings, Draw<'_>)]) -> Result<()> {
        let waiting = self.started.as_ref().filter(|started| !started.has_draws);
        let outputs = waiting.ok_or(Error::InvalidStep("none is waiting for its draws"))?.outputs;
        self.model.capacity.check_draws(outputs, draws)?;
        let mut started = self.started.take().expect("it is waiting");
        if outputs > 0 {
            self.add_draws(started.batch.as_mut(), draws).or_else(|error| self.conclude(Err(error)))?;
        }
        self.started = Some(Started { has_draws: true, ..started });
        Ok(())
    }

    fn can_queue_next(&self) -> bool {
        self.queued.is_none()
            && self.started.as_ref().is_some_and(|started| started.has_draws && started.steps_ahead > 0)
    }

    fn queue_next(&mut self) -> Result<()> {
        let started = self.started.as_ref().filter(|_| self.can_queue_next());
        let Some(&Started { batch: Some(ref running), outputs, steps_ahead, .. }) = started else {
            return Err(Error::InvalidStep("none can be queued"));
        };
        let batch = Some(self.batches.queue_next(running).or_else(|error| self.conclude(Err(error)))?);
        self.queued = Some(Started { batch, outputs, has_draws: false, steps_ahead: steps_ahead - 1 });
        Ok(())
    }

    fn finish(&mut self, tokens: &mut [Choice]) -> Result<()> {
        let started = self.started.take_if(|started| started.has_draws && started.outputs == tokens.len());
        let started = started.ok_or(Error::InvalidStep("none has its draws, or it has another number of outputs"))?;
        self.started = self.queued.take();
        self.end(started, tokens)
    }

    fn commit(&mut self, kept: &[usize]) -> Result<()> {
        self.check_ready()?;
        self.lookups.commit(&self.model.program, &self.tentative.commit(kept)?.rows);
        if self.class.kind != StepKind::Tentative {
            return Ok(());
        }
        self.cursor.reset();
        self.descriptor.set_kept(kept, self.class);
        let outcome = self.batches.commit(&self.model, &self.descriptor, self.class);
        self.conclude(outcome)
    }

    fn cancel(&mut self) {
        let started = self.started.take();
        match (self.queued.take().or(started), &mut self.megakernel) {
            (Some(Started { batch: None, .. }), Some((kernel, _))) => {
                let outcome = kernel.cancel();
                drop(self.conclude(outcome));
            }
            // A batch cannot be stopped, and its memory is in use until it ends.
            (Some(started), _) => drop(self.end(started, &mut [])),
            (None, _) => {}
        }
    }

    fn logits(&self, output: usize, into: &mut [f32]) -> Result<()> {
        self.check_idle()?;
        let GpuModel { capacity, program, layout, memory, .. } = &self.model;
        if output >= capacity.outputs || into.len() != program.output_width() {
            return Err(Error::InvalidStep("there is no such output, or its logits have another length"));
        }
        let (computed, rest) = into.split_at_mut(program.logit_count(self.class.kind));
        rest.fill(f32::MIN);
        Ok(memory.read(layout.logits + output * size_of_val(computed), bytemuck::cast_slice_mut(computed))?)
    }

    fn expert_counts(&self) -> Option<ExpertCounts> {
        self.model.offload.as_ref().map(Offload::counts)
    }

    fn expert_map(&self) -> Option<Vec<Vec<ExpertStatus>>> {
        self.model.offload.as_ref().map(Offload::map)
    }

    /// Activations have 16 bits, and so have weights once they are unpacked. With int8, the limit is the CPU's.
    fn row_tolerance(&self, rows: usize) -> RowTolerance {
        let may_be_int8 = rows > GEMV_ROWS && self.model.kernels.uses_int8();
        RowTolerance { float: 0.008, quantized: if may_be_int8 { 0.06 } else { 0.006 } }
    }

    fn forward_profiled(&mut self, step: Step<'_>) -> Result<Profile> {
        let outcome = match (self.admit(step, None)?, &mut self.megakernel) {
            (true, Some((kernel, _))) => kernel.profile(self.descriptor.bytes(StepClass::DECODE)),
            _ => {
                let (stages, mut profile) = (self.model.program.stages_of(step.kind, true), Profile::default());
                self.batches
                    .run_stages(&self.model, &self.descriptor, step, stages, Some(&mut profile))
                    .map(|()| profile)
            }
        };
        self.conclude(outcome)
    }

    fn run_stages(&mut self, step: Step<'_>, stages: Range<usize>) -> Result<()> {
        self.cursor.check(&self.model.program, step, &stages)?;
        let end = stages.end;
        let outcome = match (self.admit(step, Some(stages.clone()))?, &mut self.megakernel) {
            (true, Some(_)) if stages.is_empty() => Ok(()),
            (true, Some((kernel, _))) => {
                kernel.start(self.descriptor.bytes(StepClass::DECODE), stages).and_then(|()| kernel.finish().map(drop))
            }
            _ => self.batches.run_stages(&self.model, &self.descriptor, step, stages, None),
        };
        self.conclude(outcome).inspect(|()| self.cursor.set(step, end))
    }

    fn read_edge(&self, edge: EdgeIdx, rows: usize) -> Result<Vec<f32>> {
        self.check_idle()?;
        let GpuModel { layout, capacity, .. } = &self.model;
        if edge.0 >= layout.circuit.edges().len() || rows > layout.circuit.rows(edge, capacity.rows) {
            return Err(Error::InvalidStep("the circuit has no such edge, or it has fewer rows"));
        }
        let offset = layout.edge(edge).ok_or(Error::InvalidStep("the edge is fused away"))?;
        let edge = layout.circuit.edge(edge);
        let mut values = vec![0.0; rows * edge.dim_value as usize];
        let mut bytes = vec![0; values.len() * edge.format.block_bytes()];
        self.model.memory.read(offset, &mut bytes)?;
        edge.format.decode(&bytes, &mut values);
        Ok(values)
    }
}
