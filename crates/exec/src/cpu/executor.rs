//! The executor for a CPU device.

use std::ops::Range;
use std::sync::Arc;

use dwell_circuit::EdgeIdx;
use dwell_formats::Format;
use dwell_kernels::cpu::Level;
use dwell_runtime::{Device, Engine, Profile};

use super::command::Context;
use super::descriptor::Descriptor;
use super::host_cache::{HostCache, Job, Pause};
use super::log::Log;
use super::memory::Memory;
use super::schedule::Schedule;
use super::{ops, page_in};
use crate::cursor::Cursor;
use crate::sampling::HostSampling;
use crate::tentative::Tentative;
use crate::{
    CacheBytes, CacheUnit, Capacity, Choice, Draw, Error, Executor, ExpertCounts, ExpertStatus, Program, Result,
    RowTolerance, Saved, Settings, Step, StepKind,
};

/// The executor for a CPU device. Its results do not depend on the number of threads.
pub struct CpuExecutor {
    memory: Memory,
    context: Arc<Context>,
    decode: Schedule,
    general: Schedule,
    /// All of it counts as one stage.
    commit: Schedule,
    host_cache: Option<(HostCache, Vec<Pause>)>,
    /// Of the last step.
    outputs: usize,
    kind: StepKind,
    sampling: HostSampling,
    cursor: Cursor,
    tentative: Tentative,
}

impl CpuExecutor {
    /// Reserves all memory and prepares all commands, for the fastest SIMD level that `DWELL_SIMD` allows.
    pub fn new(program: Arc<Program>, device: &Device, capacity: Capacity) -> Result<Self> {
        Self::with_level(program, device, capacity, Level::detect()?)
    }

    /// The same, with experts read from the model's files into a cache of at most `bytes`, and all other weights copied
    /// into memory. Its results have the same bits.
    pub fn with_host_cache(program: &Program, device: &Device, capacity: Capacity, bytes: u64) -> Result<Self> {
        check_device(device)?;
        capacity.check()?;
        let mut cache = HostCache::new(program, device, capacity.rows, bytes)?;
        let (sizes, program) = (ops::scratch(program, capacity), Arc::new(cache.load_the_rest(program)?));
        let mut memory = Memory::new(program, device, capacity, Level::detect()?, sizes)?;
        memory.slots = Some(Arc::clone(&cache.slots));
        let pauses = cache.pauses(&memory)?;
        Self::prepare(memory, device, Some((cache, pauses)))
    }

    /// As [`new`](Self::new), for a given level.
    pub fn with_level(program: Arc<Program>, device: &Device, capacity: Capacity, level: Level) -> Result<Self> {
        check_device(device)?;
        capacity.check()?;
        let sizes = ops::scratch(&program, capacity);
        let memory = Memory::new(program, device, capacity, level, sizes)?;
        let executor = Self::prepare(memory, device, None)?;
        page_in::page_in(&executor.memory.program, &device.queue()?)?;
        Ok(executor)
    }

    fn prepare(memory: Memory, device: &Device, host_cache: Option<(HostCache, Vec<Pause>)>) -> Result<Self> {
        let mut descriptor = Descriptor::new(memory.capacity, &memory.program)?;
        let (mut decode, mut general, mut commit) = (Vec::new(), Vec::new(), Vec::new());
        for stage in &memory.program.stages {
            let mut commands = ops::commands(&memory, &mut descriptor, stage)?;
            let labelled =
                |parts: Vec<(String, _)>| parts.into_iter().map(|(part, body)| (stage.label.clone() + &part, body));
            if let Some(log) = Log::of(stage, &memory, device)? {
                commands.general.insert(0, (".log".into(), log.writer()));
                commit.extend(labelled(vec![(".log".into(), log.reader())]));
                commit.extend(labelled(ops::commands(&memory, &mut descriptor, stage)?.general));
            }
            decode.push(labelled(commands.decode).collect());
            general.push(labelled(commands.general).collect());
        }
        let context = Context::new(&memory, descriptor, device.info().processors)?;
        let queue = device.queue()?;
        // The model's stages run from each pause, at which the host has work to do, to the next.
        let all = memory.program.stages_of(StepKind::Plain, true);
        let waits = host_cache.iter().flat_map(|(cache, pauses)| pauses.iter().filter(|at| cache.waits_at(at, &all)));
        let ends = Vec::from_iter([0].into_iter().chain(waits.map(|pause| pause.stage)).chain([all.end]));
        let drafting = [false, true].map(|has_outputs| memory.program.stages_of(StepKind::DRAFT, has_outputs));
        let together = Vec::from_iter(ends.windows(2).map(|pair| pair[0]..pair[1]).chain(drafting));
        let [decode, general] = [decode, general].map(|stages| Schedule::new(&queue, &context, stages, &together));
        Ok(CpuExecutor {
            decode: decode?,
            general: general?,
            commit: Schedule::new(&queue, &context, vec![commit], std::slice::from_ref(&(0..1)))?,
            sampling: HostSampling::new(memory.program.output_width()),
            memory,
            context,
            host_cache,
            outputs: 0,
            kind: StepKind::Plain,
            cursor: Cursor::default(),
            tentative: Tentative::default(),
        })
    }

    fn descriptor(&mut self) -> &mut Descriptor {
        // SAFETY: no command is running: callers have checked that no step is started, and all other commands
        // are waited for by the method that dispatches them.
        unsafe { &mut *self.context.descriptor.get() }
    }

    /// Checks and describes a step, and says whether it is a single row.
    fn begin(&mut self, step: Step<'_>) -> Result<bool> {
        self.sampling.check_idle()?;
        self.memory.capacity.check_step(step, &self.memory.program)?;
        self.cursor.reset();
        self.tentative.begin(step);
        // SAFETY: as for `descriptor`.
        unsafe { &mut *self.context.descriptor.get() }.describe(step, &self.memory.program);
        self.context.queues.reset();
        (self.outputs, self.kind) = (step.outputs.len(), step.kind);
        Ok(self.descriptor().is_decode())
    }

    /// Runs stages of a step to their end.
    fn run(&mut self, step: Step<'_>, stages: Range<usize>, profile: Option<&mut Profile>) -> Result<()> {
        let schedule = if self.begin(step)? { &self.decode } else { &self.general };
        let (program, rows) = (&*self.memory.program, step.rows.len());
        // SAFETY: no step is started, and nothing else uses the executor's memory until this returns.
        unsafe {
            match &mut self.host_cache {
                Some((cache, pauses)) => cache.run(Job { program, pauses, schedule, rows, stages }, profile),
                None => schedule.run(schedule.commands(stages), profile),
            }
        }
        .inspect_err(|_| self.outputs = 0)
    }

    fn all_stages(&self, step: Step<'_>) -> Range<usize> {
        self.memory.program.stages_of(step.kind, !step.outputs.is_empty())
    }
}

fn check_device(device: &Device) -> Result<()> {
    match device.engine() {
        Engine::Cpu => Ok(()),
        _ => Err(Error::Unsupported(format!("the CPU kernels cannot run on {}", device.info().name))),
    }
}

impl Executor for CpuExecutor {
    fn capacity(&self) -> Capacity {
        self.memory.capacity
    }

    fn map_pages(&mut self, sequence: usize, first: usize, pages: &[u32]) -> Result<()> {
        self.sampling.check_idle()?;
        self.memory.capacity.check_pages(sequence, first, pages)?;
        self.descriptor().map_pages(sequence, first, pages);
        Ok(())
    }

    fn cache_bytes(&self) -> CacheBytes {
        self.memory.states.cache_bytes()
    }

    fn save(&mut self, unit: CacheUnit, into: &Saved) -> Result<()> {
        self.sampling.check_idle()?;
        let into = &mut into.resize(self.capacity().check_unit(unit, self.cache_bytes())?)[..];
        // SAFETY: no command is running, and the request is checked.
        unsafe { self.memory.states.save(unit, &(*self.context.descriptor.get()).windows, into) };
        Ok(())
    }

    fn restore(&mut self, unit: CacheUnit, from: &Saved) -> Result<()> {
        self.sampling.check_idle()?;
        let from = &from.read(self.capacity().check_unit(unit, self.cache_bytes())?)?[..];
        // SAFETY: no command is running, and the request is checked.
        unsafe {
            let windows = &mut (*self.context.descriptor.get()).windows;
            self.memory.states.restore(unit, windows, from, self.memory.capacity.context)
        }
    }

    fn forward(&mut self, step: Step<'_>) -> Result<()> {
        self.run(step, self.all_stages(step), None)
    }

    fn start(&mut self, step: Step<'_>, draws: Option<&[(Settings, Draw<'_>)]>) -> Result<()> {
        draws.map_or(Ok(()), |draws| self.capacity().check_draws(step.outputs.len(), draws))?;
        let schedule = if self.begin(step)? { &self.decode } else { &self.general };
        let batch = schedule.batch(schedule.commands(self.all_stages(step))).filter(|_| self.host_cache.is_none());
        // SAFETY: until the step is finished or cancelled, which both wait, every other method is refused.
        let completion = batch.map(|batch| unsafe { batch.dispatch() }).transpose()?;
        if completion.is_none() {
            // This thread reads the experts, so the step cannot go on without it.
            self.forward(step)?;
        }
        self.sampling.start(step.outputs.len(), completion);
        draws.map_or(Ok(()), |draws| self.sample(draws))
    }

    fn sample(&mut self, draws: &[(Settings, Draw<'_>)]) -> Result<()> {
        self.sampling.sample(self.capacity(), draws)
    }

    fn finish(&mut self, tokens: &mut [Choice]) -> Result<()> {
        HostSampling::finish(self, |executor| &mut executor.sampling, tokens)
    }

    fn commit(&mut self, kept: &[usize]) -> Result<()> {
        self.sampling.check_idle()?;
        let kept = self.tentative.commit(kept)?;
        self.cursor.reset();
        // SAFETY: no step is started, and nothing else uses the executor's memory until this returns.
        unsafe {
            let descriptor = &mut *self.context.descriptor.get();
            // That also adds the kept rows to the windows.
            descriptor.describe(Step::new(&kept.rows, &[]), &self.memory.program);
            descriptor.logged.clone_from(&kept.indices);
            self.commit.run(self.commit.commands(0..1), None)
        }
    }

    fn cancel(&mut self) {
        self.sampling.cancel();
    }

    fn logits(&self, output: usize, into: &mut [f32]) -> Result<()> {
        self.sampling.check_idle()?;
        if output >= self.outputs || into.len() != self.memory.logits.width() {
            return Err(Error::InvalidStep("it had no such output, or the logits need a slice of another length"));
        }
        let (computed, rest) = into.split_at_mut(self.memory.program.logit_count(self.kind));
        // SAFETY: no command is running.
        computed.copy_from_slice(unsafe { self.memory.logits.part(output, 0..computed.len()) });
        rest.fill(f32::MIN);
        Ok(())
    }

    fn expert_counts(&self) -> Option<ExpertCounts> {
        self.host_cache.as_ref().map(|(cache, _)| cache.counts())
    }

    fn expert_map(&self) -> Option<Vec<Vec<ExpertStatus>>> {
        self.host_cache.as_ref().map(|(cache, _)| cache.map())
    }

    /// The KV cache is F16, and the input of a quantised matrix has 8 bits.
    fn row_tolerance(&self, _: usize) -> RowTolerance {
        RowTolerance { float: 0.005, quantized: 0.06 }
    }

    fn forward_profiled(&mut self, step: Step<'_>) -> Result<Profile> {
        let mut profile = Profile::default();
        self.run(step, self.all_stages(step), Some(&mut profile))?;
        Ok(profile)
    }

    fn run_stages(&mut self, step: Step<'_>, stages: Range<usize>) -> Result<()> {
        self.cursor.check(&self.memory.program, step, &stages)?;
        self.run(step, stages.clone(), None).inspect(|()| self.cursor.set(step, stages.end))
    }

    fn read_edge(&self, edge: EdgeIdx, rows: usize) -> Result<Vec<f32>> {
        self.sampling.check_idle()?;
        let format = self.memory.program.circuit.edges().get(edge.0).map(|edge| edge.format);
        let format = format.ok_or(Error::InvalidStep("the circuit has no such edge"))?;
        let table = self.memory.edge::<f32>(edge)?;
        if rows > table.height() {
            return Err(Error::InvalidStep("the edge has fewer rows"));
        }
        // SAFETY: no command is running.
        let values = unsafe { table.rows(0..rows) };
        Ok(values.iter().map(|&value| if format == Format::I32 { value.to_bits() as f32 } else { value }).collect())
    }
}
