//! Speed, measured as llama-bench measures it.

use std::fmt;
use std::time::Instant;

use dwell_kernels::sample::{Draw, Settings, uniform};

use super::traffic::Traffic;
use crate::error::Cause;
use crate::runner::{DraftRun, StepSize};
use crate::{Engine, Error, ExpertCounts, Result, StepProfile, Task};

/// Speculation decodes so many tokens before it is timed, to meet each kind of step and learn its cost.
const WARM_UP_TOKENS: usize = 64;

/// A timed piece of work on random tokens. Its display is llama-bench's name for it, such as `pp512` or `tg128`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Test {
    /// Prefills this many tokens, and copies the last one's logits to the host.
    Prefill(usize),
    /// Decodes this many tokens. Each is sampled greedily and copied to the host before the next step.
    Decode(usize),
}

impl Test {
    /// The number of tokens that it feeds to a sequence.
    pub fn tokens(self) -> usize {
        let (Self::Prefill(tokens) | Self::Decode(tokens)) = self;
        tokens
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Prefill(tokens) => f.pad(&format!("pp{tokens}")),
            Self::Decode(tokens) => f.pad(&format!("tg{tokens}")),
        }
    }
}

/// The speed of a [`Test`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// Each run's tokens per second, of all sequences together.
    pub samples: Vec<f64>,
    /// Their mean.
    pub tokens_per_second: f64,
    /// Their sample standard deviation; 0 for a single run.
    pub deviation: f64,
    /// The rate of reading weights and the KV cache that the mean implies, if a step reads each of them once.
    pub bytes_per_second: f64,
    /// The [expert cache](crate::EngineBuilder::host_memory)'s counters over the timed runs, if there is one.
    pub experts: Option<ExpertCounts>,
    /// The tokens that a sequence gained in a step of [speculative](Engine::benchmark_speculation) decoding, or else 1.
    pub tokens_per_step: f64,
}

impl Engine {
    /// Times `runs` runs of a test, each after `depth` tokens of context.
    ///
    /// Filling that context is not timed, and is done once for all runs. A warm-up comes first: the whole prompt, or
    /// one decode step. An engine's [sequences](crate::EngineBuilder::sequences) each get tokens of their own: their
    /// prompts are read one after another, and they are decoded together.
    pub fn benchmark(&mut self, test: Test, depth: usize, runs: usize) -> Result<Measurement> {
        self.measure(test, depth, runs, None)
    }

    /// The same with speculative decoding, whose outcome is simulated: each drafted token is accepted with this
    /// probability, until one is not. The drafter's work is timed too, in prefill as in decoding. Without one, drafts
    /// cost nothing to make.
    pub fn benchmark_speculation(
        &mut self,
        test: Test,
        depth: usize,
        runs: usize,
        acceptance: f64,
    ) -> Result<Measurement> {
        if !(0.0..=1.0).contains(&acceptance) {
            return Err(Error::option(format!("an acceptance rate is from 0 to 1, not {acceptance}")));
        }
        self.measure(test, depth, runs, Some(acceptance))
    }

    fn measure(&mut self, test: Test, depth: usize, runs: usize, acceptance: Option<f64>) -> Result<Measurement> {
        if runs == 0 {
            return Err(Error::option("a benchmark needs at least one run"));
        }
        self.warm_up(test, depth)?;
        if let Some(acceptance) = acceptance {
            let count = if matches!(test, Test::Decode(_)) { test.tokens().min(WARM_UP_TOKENS) } else { test.tokens() };
            let tokens = self.prepare_run(count, 1, depth)?;
            self.run_speculating(test, &tokens, acceptance, 1)?;
        }
        let (mut samples, mut steps, earlier) = (Vec::new(), 0, self.expert_counts());
        for run in 0..runs {
            let tokens = self.prepare_run(test.tokens(), run as u64 + 2, depth)?;
            let started = Instant::now();
            steps += match acceptance {
                Some(acceptance) => self.run_speculating(test, &tokens, acceptance, run as u64 + 2)?,
                None => self.run_test(test, &tokens).map(|()| tokens.len() * test.tokens())?,
            };
            samples.push((tokens.len() * test.tokens()) as f64 / started.elapsed().as_secs_f64());
        }
        let mean = samples.iter().sum::<f64>() / runs as f64;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        let tokens_per_step = (runs * self.capacity().sequences * test.tokens()) as f64 / steps as f64;
        Ok(Measurement {
            tokens_per_step,
            samples,
            tokens_per_second: mean,
            deviation: (squares / (runs - 1).max(1) as f64).sqrt(),
            bytes_per_second: self.bytes_per_token(test, depth) * mean / tokens_per_step,
            experts: self.expert_counts().zip(earlier).map(|(counts, earlier)| counts.since(earlier)),
        })
    }

    /// Runs a test once, after a warm-up, with each command timed on its own.
    pub fn profile(&mut self, test: Test, depth: usize) -> Result<Vec<StepProfile>> {
        self.warm_up(test, depth)?;
        let tokens = self.prepare_run(test.tokens(), 2, depth)?;
        self.start_profiling();
        let outcome = self.run_test(test, &tokens);
        let profiles = self.finish_profiling();
        outcome.map(|()| profiles)
    }

    /// Leaves at least `depth` positions in the KV cache. Whatever is there already serves as well as random tokens.
    fn warm_up(&mut self, test: Test, depth: usize) -> Result<()> {
        self.model.task().check(Task::Generate)?;
        if test.tokens() == 0 {
            return Err(Error::option("a benchmark needs at least one token"));
        }
        let needed = depth.saturating_add(test.tokens());
        if needed > self.context() {
            return Err(Cause::ContextTooShort { needed, context: self.context() }.into());
        }
        self.reset_prefix_cache();
        for sequence in 0..self.capacity().sequences {
            let held = self.feeder.len(sequence);
            let filler = self.random_tokens(depth.saturating_sub(held), seed(0, sequence), held);
            self.feeder.feed(&mut self.runner, sequence, &filler, 0, |_, _| ())?;
        }
        let count = if matches!(test, Test::Decode(_)) { 1 } else { test.tokens() };
        let tokens = self.prepare_run(count, 1, depth)?;
        self.run_test(test, &tokens)
    }

    /// Truncates each sequence to `depth`, and returns `count` tokens for each, whose pages are mapped.
    fn prepare_run(&mut self, count: usize, run: u64, depth: usize) -> Result<Vec<Vec<u32>>> {
        let sequences = self.capacity().sequences;
        let prepare_run = |sequence| {
            self.feeder.truncate(sequence, depth);
            self.feeder.reserve(&mut self.runner, sequence, depth + count)?;
            Ok(self.random_tokens(count, seed(run, sequence), depth))
        };
        (0..sequences).map(prepare_run).collect()
    }

    /// Gives the steps that the sequences took, of which prefill counts one for each token.
    fn run_speculating(&mut self, test: Test, tokens: &[Vec<u32>], acceptance: f64, run: u64) -> Result<usize> {
        if let Test::Decode(_) = test {
            return self.speculate(tokens[0].len(), acceptance, seed(run, tokens.len()));
        }
        let start = self.feeder.len(0);
        self.run_test(test, tokens)?;
        let runs = tokens.iter().enumerate().map(|(slot, tokens)| DraftRun {
            slot,
            start,
            tokens,
            computed: start + tokens.len(),
        });
        self.runner.follow(runs).map(|()| tokens.len() * test.tokens())
    }

    fn run_test(&mut self, test: Test, tokens: &[Vec<u32>]) -> Result<()> {
        if let Test::Prefill(_) = test {
            let read =
                |(sequence, prompt): (_, &Vec<_>)| self.feeder.feed(&mut self.runner, sequence, prompt, 1, |_, _| ());
            return tokens.iter().enumerate().try_for_each(read);
        }
        let draws = vec![(Settings { temperature: 0.0, ..Settings::default() }, Draw::default()); tokens.len()];
        let kept = vec![1; tokens.len()];
        for step in 0..tokens[0].len() {
            self.feeder.decode(
                &mut self.runner,
                tokens.iter().map(|own| &own[step..=step]).enumerate(),
                &draws,
                &kept,
            )?;
        }
        Ok(())
    }

    fn bytes_per_token(&self, test: Test, depth: usize) -> f64 {
        let (capacity, count) = (self.capacity(), test.tokens());
        let (stride, together) = if let Test::Decode(_) = test { (1, capacity.sequences) } else { (capacity.rows, 1) };
        let steps = (0..count).step_by(stride).map(|done| {
            let end = count.min(done + stride);
            let has_outputs = end == count || matches!(test, Test::Decode(_));
            StepSize {
                rows: together * (end - done),
                has_outputs,
                sequences: together,
                positions: together * (depth + end),
            }
        });
        let stages = Traffic::of(&self.model);
        let bytes: f64 = steps.flat_map(|step| stages.iter().filter_map(move |stage| stage.bytes(step))).sum();
        bytes / (together * count) as f64
    }

    pub(crate) fn random_tokens(&self, count: usize, seed: u64, first_position: usize) -> Vec<u32> {
        let vocabulary = self.model.vocabulary() as f64;
        (first_position as u32..).take(count).map(|position| (uniform(seed, position) * vocabulary) as u32).collect()
    }
}

/// Differs for each run of each sequence.
fn seed(run: u64, sequence: usize) -> u64 {
    (sequence as u64) << 32 | run
}
