//! Runs a step whose experts are read from the model's files into a cache of bounded size.
//!
//! The step pauses before each layer's experts. The host makes the router's choice for itself, reads the misses, and
//! tells the kernels where each expert is. If they do not all fit, the layer's commands run once for each group that
//! does, and pass over the rows of other experts. No product depends on its group, so no bit of a result changes.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dwell_circuit::WeightIdx;
use dwell_circuit::internal::{Op, Route, StageKind};
use dwell_experts::{Cache, ExpertCounts, ExpertStatus, Layer, Reader, Tier};
use dwell_runtime::{Device, Profile, Span};

use super::memory::Memory;
use super::router::Router;
use super::schedule::Schedule;
use super::slots::{self, Slots};
use crate::{Error, Program, Result};

/// One layer's experts, and the stages that use them.
struct Bank {
    /// One for each time that the layer runs.
    uses: Vec<Use>,
    top_k: usize,
    /// The matrices of an expert, in their order in a slot.
    weights: Vec<WeightIdx>,
}

#[derive(Clone, Copy)]
struct Use {
    gate: usize,
    combine: usize,
    route: Route,
}

fn banks(program: &Program) -> Result<Vec<Bank>> {
    let mut banks = Vec::<Bank>::new();
    for (index, stage) in program.stages.iter().enumerate() {
        let StageKind::Gate(gate) = &stage.kind else { continue };
        let Some(route) = gate.route else { continue };
        let mut combines = program.stages.iter().enumerate().filter_map(|(index, stage)| match &stage.kind {
            StageKind::Combine(combine) if combine.experts == route.experts => Some((index, combine.weight)),
            _ => None,
        });
        let (Some((combine, down)), None) = (combines.next(), combines.next()) else {
            return Err(Error::Unsupported(format!(
                "the experts of stage {} cannot be cached: they are not summed once\nhelp: leave out --host-memory",
                stage.label
            )));
        };
        let (own, weights) = (Use { gate: index, combine, route }, Vec::from_iter(gate.weights().chain([down])));
        match banks.iter_mut().find(|bank| bank.weights == weights && bank.top_k == route.top_k) {
            Some(bank) => bank.uses.push(own),
            None => banks.push(Bank { uses: vec![own], top_k: route.top_k, weights }),
        }
    }
    Ok(banks)
}

/// The experts in memory, and the means to replace them.
pub(super) struct HostCache {
    banks: Vec<Bank>,
    cache: Cache,
    reader: Reader,
    pub(super) slots: Arc<Slots>,
    /// The experts of each row of a step, and the shares of one.
    choices: Vec<u32>,
    shares: Vec<f32>,
}

/// A place where a step waits for experts.
pub(super) struct Pause {
    pub(super) stage: usize,
    bank: usize,
    within: Use,
    router: Router,
}

impl HostCache {
    /// An empty cache of at most `bytes`, for steps of up to `rows` rows.
    pub(super) fn new(program: &Program, device: &Device, rows: usize, bytes: u64) -> Result<Self> {
        let banks = banks(program)?;
        let layer = |bank: &Bank| Layer {
            experts: program.weight(bank.weights[0]).matrices.len(),
            top_k: bank.top_k,
            bytes: bank.weights.iter().map(|&weight| slots::slot_bytes(program.weight(weight))).sum(),
        };
        let layers: Vec<Layer> = banks.iter().map(layer).collect();
        let top_k = layers.iter().map(|layer| layer.top_k).max().ok_or(Error::NoExperts)?;
        let cache = Cache::new(&layers, usize::try_from(bytes).unwrap_or(usize::MAX))
            .map_err(|small| Error::HostCacheTooSmall { bytes, needed: small.needed as u64 })?;
        let slots = Slots::new(program, device, cache.bytes(), banks.iter().map(|bank| &bank.weights[..]))?;
        let (choices, shares) = (vec![0; rows * top_k], vec![0.0; top_k]);
        Ok(HostCache { banks, cache, reader: Reader::direct(), slots: Arc::new(slots), choices, shares })
    }

    /// The program, with every weight but the experts copied into memory. Every token needs those, and the system
    /// would evict mapped ones as the cache grows. Tables of n-grams stay in their
    /// files: a token reads a few rows of them.
    pub(super) fn load_the_rest(&mut self, program: &Program) -> Result<Program> {
        let tables = program.circuit.nodes().iter().filter(|node| matches!(node.op, Op::Ngrams(_)));
        let (tables, mut program) = (Vec::from_iter(tables.flat_map(|node| node.op.weights())), program.clone());
        for (index, weight) in program.weights.iter_mut().enumerate() {
            if self.slots.start_of(WeightIdx(index)).is_none() && !tables.contains(&WeightIdx(index)) {
                for matrix in &mut weight.matrices {
                    match matrix.is_derived() {
                        true => _ = std::hint::black_box(&matrix[..]),
                        false => *matrix = self.reader.load(matrix)?,
                    }
                }
            }
        }
        Ok(program)
    }

    pub(super) fn counts(&self) -> ExpertCounts {
        self.cache.counts()
    }

    pub(super) fn map(&self) -> Vec<Vec<ExpertStatus>> {
        self.cache.map(Tier::Host, |_, _| Tier::Disk)
    }

    /// Every stage that uses experts, in order.
    pub(super) fn pauses(&self, memory: &Memory) -> Result<Vec<Pause>> {
        let mut pauses = Vec::new();
        for (bank, Bank { uses, .. }) in self.banks.iter().enumerate() {
            for (stage, &within) in uses.iter().flat_map(|it| [(it.gate, it), (it.combine, it)]) {
                pauses.push(Pause { stage, bank, within, router: Router::new(memory, within.route)? });
            }
        }
        pauses.sort_by_key(|pause| pause.stage);
        Ok(pauses)
    }

    /// Whether a run of `stages` has to wait here. The second half of a layer shares the wait of the first, if it
    /// follows at once.
    pub(super) fn waits_at(&self, pause: &Pause, stages: &Range<usize>) -> bool {
        let gate = pause.within.gate;
        stages.contains(&pause.stage) && !(pause.stage == gate + 1 && stages.contains(&gate))
    }

    /// Runs stages of a step of `rows` rows.
    ///
    /// # Safety
    /// Nothing else uses the executor's memory meanwhile.
    pub(super) unsafe fn run(
        &mut self,
        Job { program, pauses, schedule, rows, stages }: Job<'_>,
        mut profile: Option<&mut Profile>,
    ) -> Result<()> {
        let mut next = stages.start;
        for pause in pauses {
            if !self.waits_at(pause, &stages) {
                continue;
            }
            // SAFETY: the caller keeps others away, and each run of commands is over before the host goes on.
            unsafe {
                schedule.run(schedule.commands(next..pause.stage), profile.as_deref_mut())?;
                next = pause.stage;
                self.request(pause, rows);
                loop {
                    let started = Instant::now();
                    self.load_group(program, pause.bank)?;
                    if let Some(profile) = &mut profile {
                        let mut read = Profile::default();
                        let label = format!("{}.read", program.stages[next].label);
                        read.spans.push(Span::new(label, Duration::ZERO, started.elapsed()));
                        profile.append(read);
                    }
                    self.slots.set_last_group(self.cache.is_served());
                    if self.cache.is_served() {
                        break;
                    }
                    schedule.run(self.products(pause, schedule, stages.end), profile.as_deref_mut())?;
                }
            }
        }
        // SAFETY: as above.
        unsafe { schedule.run(schedule.commands(next..stages.end), profile) }
    }

    /// The commands for every group but the last. They leave out the sum, which ends a layer: it needs all products,
    /// and may overwrite the input that they are made from.
    fn products(&self, pause: &Pause, schedule: &Schedule, end: usize) -> Range<usize> {
        let (stage, combine) = (pause.stage, pause.within.combine);
        if combine <= stage + 1 && combine < end {
            let commands = schedule.commands(stage..combine + 1);
            commands.start..commands.end - 1
        } else {
            schedule.commands(stage..stage + 1)
        }
    }

    /// Asks the cache for the experts that a stage is about to use.
    ///
    /// # Safety
    /// No command is running.
    unsafe fn request(&mut self, pause: &Pause, rows: usize) {
        let top_k = pause.router.top_k();
        let choices = &mut self.choices[..rows * top_k];
        if pause.stage == pause.within.gate {
            for (row, experts) in choices.chunks_mut(top_k).enumerate() {
                // SAFETY: the caller rules out writers.
                unsafe { pause.router.choose(row, experts, &mut self.shares[..top_k]) };
            }
            self.cache.observe(pause.bank, choices);
        } else {
            // SAFETY: the caller rules out writers.
            choices.copy_from_slice(unsafe { pause.router.experts.rows(0..rows) });
        }
        self.cache.request(pause.bank, choices.iter().copied());
    }

    /// Brings the request's next group into memory, with all its reads in flight together.
    ///
    /// # Safety
    /// No command is running.
    unsafe fn load_group(&mut self, program: &Program, bank: usize) -> Result<()> {
        let (group, slots, weights) = (self.cache.next_group(), &self.slots, &self.banks[bank].weights);
        slots.publish(group);
        let reads = group.iter().filter(|placed| placed.is_miss).flat_map(|placed| {
            weights.iter().map(|&weight| {
                let matrix = &program.weight(weight).matrices[placed.expert];
                (matrix, slots.address(placed, weight, matrix.len()))
            })
        });
        // SAFETY: each matrix has a part of its expert's slot to itself, and the caller rules out readers.
        Ok(unsafe { self.reader.read(reads) }.inspect_err(|_| self.cache.forget_misses())?)
    }
}

/// What [`HostCache::run`] is to run.
pub(super) struct Job<'a> {
    pub(super) program: &'a Program,
    pub(super) pauses: &'a [Pause],
    pub(super) schedule: &'a Schedule,
    pub(super) rows: usize,
    pub(super) stages: Range<usize>,
}
