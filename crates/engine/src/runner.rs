//! The model runner: runs steps on an executor, and profiles them if asked.

use dwell_exec::{Choice, Drafter, Draw, Executor, INVARIANT_ROWS, Program, Row, Settings, Step, StepKind};
use dwell_kernels::sample::Sampler;
use dwell_runtime::Profile;

use crate::Result;

/// What a step's memory traffic depends on.
#[derive(Clone, Copy)]
pub(crate) struct StepSize {
    pub(crate) rows: usize,
    pub(crate) has_outputs: bool,
    pub(crate) sequences: usize,
    /// The positions attended over, summed over the step's sequences.
    pub(crate) positions: usize,
}

impl StepSize {
    pub(crate) fn of(step: Step<'_>) -> Self {
        let runs = step.rows.chunk_by(|a, b| a.sequence == b.sequence);
        let (sequences, positions) = (runs.clone().count(), runs.map(|run| run[0].position as usize + run.len()).sum());
        Self { rows: step.rows.len(), has_outputs: !step.outputs.is_empty(), sequences, positions }
    }
}

/// The tokens of one sequence that the drafter has not taken for good. They end with its draft so far.
pub(crate) struct DraftRun<'a> {
    pub(crate) slot: usize,
    /// The position of the first.
    pub(crate) start: usize,
    pub(crate) tokens: &'a [u32],
    /// The positions that the model has computed.
    pub(crate) computed: usize,
}

/// A draft model, or a head for multi-token prediction.
#[derive(Clone, Copy)]
pub(crate) struct DrafterInfo {
    kind: Drafter,
    vocabulary: u32,
    /// Drafts from only so many of the first tokens cost less.
    pub(crate) common_tokens: u32,
}

impl DrafterInfo {
    pub(crate) fn of(program: &Program) -> Option<Self> {
        let [vocabulary, common_tokens] =
            [program.draft_vocabulary(), program.common_tokens()].map(|count| count as u32);
        Some(Self { kind: program.drafter()?, vocabulary, common_tokens })
    }

    /// A token that is only padding to the drafter is replaced.
    fn rows(self, slot: usize, start: usize, tokens: &[u32]) -> impl Iterator<Item = Row> {
        let known = tokens.iter().map(move |&token| if token < self.vocabulary { token } else { 0 });
        known.zip(start as u32..).map(move |(token, position)| Row { token, position, sequence: slot as u32 })
    }
}

pub(crate) struct ModelRunner {
    executor: Box<dyn Executor>,
    pub(crate) drafter: Option<DrafterInfo>,
    choices: Vec<Choice>,
    logits: Vec<f32>,
    /// While this is `Some`, steps are profiled into it, and sampling runs on the host.
    pub(crate) profiles: Option<Vec<(StepSize, Profile)>>,
}

impl ModelRunner {
    pub(crate) fn new(executor: Box<dyn Executor>, output_width: usize, drafter: Option<DrafterInfo>) -> Self {
        let choices = Vec::with_capacity(executor.capacity().draws());
        Self { executor, drafter, choices, logits: vec![0.0; output_width], profiles: None }
    }

    pub(crate) fn executor(&mut self) -> &mut dyn Executor {
        &mut *self.executor
    }

    pub(crate) fn inspect(&self) -> &dyn Executor {
        &*self.executor
    }

    /// Runs one token through the model, to see whether the device works. The KV cache must be empty.
    pub(crate) fn self_test(&mut self) -> Result<()> {
        self.forward(Step::new(&[Row { token: 0, position: 0, sequence: 0 }], &[0]))
    }

    /// Runs a step without sampling.
    pub(crate) fn forward(&mut self, step: Step<'_>) -> Result<()> {
        match &mut self.profiles {
            Some(profiles) => profiles.push((StepSize::of(step), self.executor.forward_profiled(step)?)),
            None => self.executor.forward(step)?,
        }
        Ok(())
    }

    /// Starts a step that samples a token for each output. If it has no draws yet, [`Self::sample`] must follow.
    pub(crate) fn start(&mut self, step: Step<'_>, draws: Option<&[(Settings, Draw<'_>)]>) -> Result<()> {
        self.choices.resize(step.outputs.len(), Choice::default());
        if self.profiles.is_none() {
            return Ok(self.executor.start(step, draws)?);
        }
        self.forward(step)?;
        self.sample(draws.unwrap_or_default())
    }

    pub(crate) fn sample(&mut self, draws: &[(Settings, Draw<'_>)]) -> Result<()> {
        if self.profiles.is_none() {
            return Ok(self.executor.sample(draws)?);
        }
        for (output, (settings, draw)) in draws.iter().enumerate() {
            self.choices[output] = Sampler::default().choose(self.logits(output)?, settings, draw);
        }
        Ok(())
    }

    /// Waits for the started step.
    pub(crate) fn finish(&mut self) -> Result<()> {
        if self.profiles.is_some() { Ok(()) } else { Ok(self.executor.finish(&mut self.choices)?) }
    }

    /// Feeds the drafter tokens that the model has computed, if it needs them.
    pub(crate) fn follow<'a>(&mut self, runs: impl IntoIterator<Item = DraftRun<'a>>) -> Result<()> {
        let Some(drafter) = self.drafter.filter(|drafter| drafter.kind != Drafter::Assistant) else { return Ok(()) };
        let rows = Vec::from_iter(runs.into_iter().flat_map(|run| drafter.rows(run.slot, run.start, run.tokens)));
        let mut chunks = rows.chunks(self.executor.capacity().rows);
        Ok(chunks.try_for_each(|rows| self.executor.forward(Step { rows, outputs: &[], kind: StepKind::DRAFT }))?)
    }

    /// Has the drafter [choose](Self::choice) the token after each run. The runs have few tokens in all: either none that
    /// is drafted, which it then takes for good, or only such.
    pub(crate) fn draft<'a>(
        &mut self,
        runs: impl IntoIterator<Item = DraftRun<'a>>,
        draws: &[(Settings, Draw<'_>)],
        is_common: bool,
    ) -> Result<()> {
        let drafter = self.drafter.expect("only a drafter is asked for drafts");
        let (mut rows, mut outputs, mut is_tentative) = (Vec::new(), Vec::new(), false);
        for DraftRun { slot, start, tokens, computed } in runs {
            let (last, is_drafted) = (tokens.len() - 1, start > computed);
            rows.extend(match drafter.kind {
                // At position 0 it has nothing to go by, and guesses.
                Drafter::Assistant => drafter.rows(slot, computed.saturating_sub(1), &tokens[last..]),
                Drafter::WithCache if is_drafted => drafter.rows(slot, start + last, &tokens[last..]),
                Drafter::WithCache | Drafter::WithState => drafter.rows(slot, start, tokens),
            });
            outputs.push(rows.len() as u32 - 1);
            is_tentative = is_drafted && drafter.kind == Drafter::WithState;
        }
        self.choices.resize(draws.len(), Choice::default());
        let kind = StepKind::Draft { is_tentative, is_common };
        self.executor.start(Step { rows: &rows, outputs: &outputs, kind }, Some(draws))?;
        Ok(self.executor.finish(&mut self.choices)?)
    }

    /// Runs the steps that drafts take. A GPU prepares each kind when it first meets it, which would cost a short reply
    /// more than its drafts can gain. The KV cache must be empty.
    pub(crate) fn warm_up_drafts(&mut self) -> Result<()> {
        let capacity = self.executor.capacity();
        if self.drafter.is_none() || capacity.draws() < INVARIANT_ROWS || capacity.context < 3 {
            return Ok(());
        }
        let draws = [(Settings::default(), Draw::default()); 2];
        let rows = [0, 1].map(|position| Row { token: 0, position, sequence: 0 });
        self.start(Step { rows: &rows, outputs: &[0, 1], kind: StepKind::Tentative }, Some(&draws))?;
        self.finish()?;
        self.executor.commit(&[2])?;
        let run = |start, tokens| [DraftRun { slot: 0, start, tokens, computed: 1 }];
        self.follow(run(0, &[0, 0]))?;
        for is_common in [false, true] {
            [run(0, &[0, 0]), run(1, &[0]), run(2, &[0])]
                .into_iter()
                .try_for_each(|run| self.draft(run, &draws[..1], is_common))?;
        }
        Ok(())
    }

    /// Abandons the started step, if there is one, and waits for all copies. A failed device fails the next step too.
    pub(crate) fn cancel(&mut self) {
        self.executor.cancel();
        let _ = self.executor.pending_copies(0);
    }

    /// The token sampled for an output of the finished step.
    pub(crate) fn choice(&self, output: usize) -> Choice {
        self.choices[output]
    }

    /// The same, with token 0 where none could be.
    pub(crate) fn token(&self, output: usize) -> u32 {
        if let Choice::Token(token) = self.choices[output] { token } else { 0 }
    }

    /// Copies an output's logits of the last step to the host.
    pub(crate) fn logits(&mut self, output: usize) -> Result<&[f32]> {
        self.executor.logits(output, &mut self.logits)?;
        Ok(&self.logits)
    }
}
