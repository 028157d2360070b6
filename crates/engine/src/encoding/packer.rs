//! Packs many texts into each step, with no padding.
//!
//! Jobs take turns, a text at a time, so that a query is not stuck behind a large batch. Only a causal model takes a text
//! that is longer than a step. That is read in chunks while its job is the first, and leaves half of each step to the others.

use std::collections::VecDeque;
use std::ops::Range;

use dwell_exec::{PAGE_TOKENS, Row, Step};

use super::Job;
use crate::measure::Feeder;
use crate::runner::ModelRunner;
use crate::{Error, Model, Result};

/// Tokens of one input that a step has. The `n`-th of these is the step's sequence `n`.
struct Chunk {
    job: usize,
    input: usize,
    positions: Range<usize>,
}

pub(crate) struct Packer {
    jobs: VecDeque<Job>,
    /// The tokens of the first job's first input that earlier steps have read.
    read: usize,
    /// If so, an input's result is that of its first token, and otherwise that of its last.
    is_bidirectional: bool,
    has_cache: bool,
}

impl Packer {
    pub(crate) fn new(model: &Model) -> Self {
        let is_bidirectional = model.outline().signature().is_bidirectional;
        Self { jobs: VecDeque::new(), read: 0, is_bidirectional, has_cache: !model.circuit().states().is_empty() }
    }

    pub(crate) fn enqueue(&mut self, job: Job) {
        self.jobs.push_back(job);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    pub(crate) fn running(&self) -> usize {
        self.jobs.iter().filter(|job| !job.ended).count()
    }

    /// Sends what is pending, and lets go of the jobs that have ended.
    pub(crate) fn flush(&mut self) {
        self.jobs.iter_mut().for_each(Job::flush);
        self.jobs.retain(|job| !job.ended);
    }

    /// Runs a step, if there is anything to read, and gives its rows. A flush must follow.
    pub(super) fn step(&mut self, runner: &mut ModelRunner, feeder: &mut Feeder) -> Result<usize> {
        // A job can be cancelled at any moment, so the first is asked only once.
        let first = self.jobs.pop_front().filter(|job| !job.is_cancelled());
        self.jobs.retain(|job| !job.is_cancelled());
        match first {
            Some(job) => self.jobs.push_front(job),
            None => self.read = 0,
        }
        self.try_step(runner, feeder).inspect_err(|error| {
            self.read = 0;
            self.jobs.iter_mut().for_each(|job| job.fail(Error::failed(error.to_string())));
        })
    }

    fn try_step(&mut self, runner: &mut ModelRunner, feeder: &mut Feeder) -> Result<usize> {
        let (chunks, mut rows, mut outputs) = (self.pack(runner), Vec::new(), Vec::new());
        if chunks.is_empty() {
            return Ok(0);
        }
        let slots = usize::from(self.read > 0)..runner.inspect().capacity().sequences;
        slots.for_each(|slot| feeder.truncate(slot, 0));
        self.read = 0;
        for (slot, Chunk { job, input, positions }) in chunks.iter().enumerate() {
            self.jobs[*job].start();
            let (tokens, first) = (&self.jobs[*job].inputs[*input].tokens, rows.len());
            if self.has_cache {
                feeder.reserve(runner, slot, tokens.len())?;
            }
            rows.extend(positions.clone().map(|at| Row {
                token: tokens[at],
                position: at as u32,
                sequence: slot as u32,
            }));
            match positions.end == tokens.len() {
                true => outputs.push(if self.is_bidirectional { first } else { rows.len() - 1 } as u32),
                false => self.read = positions.end,
            }
        }
        runner.forward(Step::new(&rows, &outputs))?;
        for (output, chunk) in chunks[usize::from(self.read > 0)..].iter().enumerate() {
            self.jobs[chunk.job].append(runner.logits(output)?);
        }
        self.jobs.rotate_left(usize::from(self.read == 0));
        Ok(rows.len())
    }

    /// The first job's first input always fits, or else part of it does.
    fn pack(&self, runner: &ModelRunner) -> Vec<Chunk> {
        let capacity = runner.inspect().capacity();
        let (mut rows, mut pages, mut chunks) = (capacity.rows, capacity.pages, Vec::new());
        let len = |job: usize, input: usize| Some(self.jobs.get(job)?.inputs.get(input)?.tokens.len());
        let pages_of = |len: usize| if self.has_cache { len.div_ceil(PAGE_TOKENS) } else { 0 };
        let mut turns = VecDeque::from_iter((0..self.jobs.len()).map(|job| (job, 0)));
        if let Some(long) = len(0, 0).filter(|&len| len > rows) {
            turns.pop_front();
            let positions = self.read..long.min(self.read + if turns.is_empty() { rows } else { rows.div_ceil(2) });
            (rows, pages) = (rows - positions.len(), pages - pages_of(long));
            chunks.push(Chunk { job: 0, input: 0, positions });
        }
        while let Some((job, input)) = turns.pop_front().filter(|_| chunks.len() < capacity.sequences) {
            if let Some(len) = len(job, input).filter(|&len| len <= rows && pages_of(len) <= pages) {
                (rows, pages) = (rows - len, pages - pages_of(len));
                chunks.push(Chunk { job, input, positions: 0..len });
                turns.push_back((job, input + 1));
            }
        }
        chunks
    }
}
