//! The reference as an executor, for tests.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use dwell_circuit::{Edge, EdgeIdx, NodeIdx};
use dwell_runtime::{Profile, Span};

use super::{Interpreter, height};
use crate::sampling::HostSampling;
use crate::tentative::Tentative;
use crate::{
    CacheBytes, CacheUnit, Capacity, Choice, Draw, Error, Executor, Program, Result, Saved, Settings, Step, StepKind,
};

/// Runs a program unfused, on one thread, in `f32`. It keeps every edge, so its memory grows with the rows of a step.
pub struct ReferenceExecutor {
    program: Arc<Program>,
    capacity: Capacity,
    interpreter: Interpreter,
    sampling: HostSampling,
    tentative: Tentative,
    /// Each sequence of a tentative step, and its state before that.
    before: Vec<(CacheUnit, Saved)>,
    /// Where the last step left its logits.
    logits: Option<EdgeIdx>,
    kind: StepKind,
}

impl ReferenceExecutor {
    /// Allocates the KV cache.
    pub fn new(program: Arc<Program>, capacity: Capacity) -> Self {
        let page_tables = vec![vec![0; capacity.pages_per_sequence()]; capacity.sequences];
        let mut interpreter = Interpreter::new(&program, page_tables);
        interpreter.states.reserve(capacity.pages.max(1), capacity.context).expect("there is memory for the cache");
        let (sampling, (tentative, before)) = (HostSampling::new(program.output_width()), Default::default());
        Self { program, capacity, interpreter, sampling, tentative, before, logits: None, kind: StepKind::Plain }
    }

    fn begin(&mut self, step: Step<'_>) -> Result<()> {
        self.sampling.check_idle()?;
        self.capacity.check_step(step, &self.program)?;
        let circuit = &self.program.circuit;
        let is_own = |by| circuit.is_drafting(by) == step.kind.is_draft();
        let is_logits = |edge: &Edge| edge.binds.is_some() && edge.producer.is_some_and(is_own);
        self.logits = circuit.edges().iter().position(is_logits).map(EdgeIdx);
        self.tentative.begin(step);
        self.kind = step.kind;
        Ok(())
    }

    fn roll_back(&mut self) -> Result<()> {
        std::mem::take(&mut self.before).iter().try_for_each(|(unit, state)| self.restore(*unit, state))
    }

    fn rows(&self, edge: EdgeIdx, rows: Range<usize>) -> Option<&[f32]> {
        let width = self.program.circuit.edges().get(edge.0)?.dim_value as usize;
        self.interpreter.values[edge.0].get(rows.start.checked_mul(width)?..rows.end.checked_mul(width)?)
    }
}

impl Executor for ReferenceExecutor {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn map_pages(&mut self, sequence: usize, first: usize, pages: &[u32]) -> Result<()> {
        self.sampling.check_idle()?;
        self.capacity.check_pages(sequence, first, pages)?;
        self.interpreter.states.page_tables[sequence][first..][..pages.len()].copy_from_slice(pages);
        Ok(())
    }

    fn cache_bytes(&self) -> CacheBytes {
        self.interpreter.states.cache_bytes()
    }

    fn save(&mut self, unit: CacheUnit, into: &Saved) -> Result<()> {
        self.sampling.check_idle()?;
        let into = &mut into.resize(self.capacity().check_unit(unit, self.cache_bytes())?)[..];
        self.interpreter.states.save(unit, into);
        Ok(())
    }

    fn restore(&mut self, unit: CacheUnit, from: &Saved) -> Result<()> {
        self.sampling.check_idle()?;
        let from = &from.read(self.capacity().check_unit(unit, self.cache_bytes())?)?[..];
        self.interpreter.states.restore(unit, from, self.capacity.context)
    }

    fn forward(&mut self, step: Step<'_>) -> Result<()> {
        self.begin(step)?;
        self.before.clear();
        for run in step.rows.chunk_by(|a, b| a.sequence == b.sequence).filter(|_| step.kind.is_tentative()) {
            let (unit, state) = (CacheUnit::State(run[0].sequence as usize), Saved::default());
            self.save(unit, &state)?;
            self.before.push((unit, state));
        }
        for (index, node) in self.program.circuit.nodes().iter().enumerate() {
            if self.program.circuit.is_drafting(NodeIdx(index)) == step.kind.is_draft() {
                self.interpreter.run(&self.program, node, step);
            }
        }
        if step.kind.is_draft() { self.roll_back() } else { Ok(()) }
    }

    fn start(&mut self, step: Step<'_>, draws: Option<&[(Settings, Draw<'_>)]>) -> Result<()> {
        draws.map_or(Ok(()), |draws| self.capacity().check_draws(step.outputs.len(), draws))?;
        self.forward(step)?;
        self.sampling.start(step.outputs.len(), None);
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
        let rows = self.tentative.commit(kept)?.rows.clone();
        self.roll_back()?;
        self.forward(Step::new(&rows, &[]))
    }

    fn cancel(&mut self) {
        self.sampling.cancel();
    }

    fn logits(&self, output: usize, into: &mut [f32]) -> Result<()> {
        self.sampling.check_idle()?;
        let logits = self.logits.and_then(|edge| self.rows(edge, output..output.saturating_add(1)));
        let logits = logits.filter(|_| into.len() == self.program.output_width());
        let logits = logits.ok_or(Error::InvalidStep("it has no such output, or not of that length"))?;
        let (computed, rest) = into.split_at_mut(self.program.logit_count(self.kind));
        computed.copy_from_slice(&logits[..computed.len()]);
        rest.fill(f32::MIN);
        Ok(())
    }

    fn forward_profiled(&mut self, step: Step<'_>) -> Result<Profile> {
        let (began, mut profile) = (Instant::now(), Profile::default());
        for index in self.program.stages_of(step.kind, true) {
            let start = began.elapsed();
            self.run_stages(step, index..index + 1)?;
            let label = self.program.stages[index].label.clone();
            profile.spans.push(Span::new(label, start, began.elapsed() - start));
        }
        Ok(profile)
    }

    fn run_stages(&mut self, step: Step<'_>, stages: Range<usize>) -> Result<()> {
        self.begin(step)?;
        let program = &*self.program;
        for stage in program.stages.get(stages).ok_or(Error::InvalidStep("the program has no such stages"))? {
            // Edges that no stage has written for this step read as zeros.
            for edge in stage.reads() {
                let len = height(program, edge, step) * program.circuit.edge(edge).dim_value as usize;
                self.interpreter.values[edge.0].resize(len, 0.0);
            }
            stage.nodes.iter().for_each(|&node| self.interpreter.run(program, program.circuit.node(node), step));
        }
        Ok(())
    }

    fn read_edge(&self, edge: EdgeIdx, rows: usize) -> Result<Vec<f32>> {
        self.sampling.check_idle()?;
        self.rows(edge, 0..rows)
            .map(<[f32]>::to_vec)
            .ok_or(Error::InvalidStep("it did not write so many rows of that edge"))
    }
}
