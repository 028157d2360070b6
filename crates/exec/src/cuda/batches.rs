//! Steps as prepared batches: one for each class of step, which replays unchanged and reads the step's descriptor.

use std::ops::Range;

use dwell_kernels::cuda::args::FetchArgs;
use dwell_kernels::cuda::strips;
use dwell_runtime::{Buffer, Completion, Fabric, Profile};

use super::Loading;
use super::card::Card;
use super::choosing::Choosing;
use super::lower::Launch;
use super::offload::stream::{self, Pause, Streamer};
use super::piece::Piece;
use super::step::{Descriptor, StepClass};
use crate::{Choice, Draw, Result, Settings, Step};

struct Batch {
    class: StepClass,
    /// There are none unless the host streams experts to such a step.
    pauses: Vec<Pause>,
    /// All after the last pause.
    rest: Piece,
    choosing: Option<Choosing>,
}

/// A batch that is under way.
pub(super) struct Running {
    batch: usize,
    completion: Completion,
}

pub(super) struct Batches {
    /// In the host's memory: where each batch's first kernel fetches the descriptor from.
    mailbox: Buffer,
    known: Vec<Batch>,
    streamer: Option<Streamer>,
}

impl Batches {
    pub(super) fn new(card: &Card, progress: &mut dyn FnMut(Loading)) -> Result<Self> {
        let bytes = StepClass::largest(card.capacity).descriptor_bytes();
        let streamer = card.offload.as_ref().map(|offload| {
            let (mut done, total) = (0, offload.cached_bytes());
            Streamer::new(card, offload, &mut |bytes| {
                done += bytes;
                progress(Loading::Uploading { done, total });
            })
        });
        Ok(Self {
            mailbox: Fabric::resolve()?.allocate(bytes, std::slice::from_ref(card.device()))?,
            known: Vec::new(),
            streamer: streamer.transpose()?,
        })
    }

    /// Starts a checked step, which chooses tokens if it has draws. The batch before must have ended.
    pub(super) fn start(
        &mut self,
        card: &Card,
        descriptor: &mut Descriptor,
        step: Step<'_>,
        draws: &[(Settings, Draw<'_>)],
    ) -> Result<Running> {
        let (class, chooses) = (StepClass::of(step, card.capacity), !draws.is_empty());
        let found = self.known.iter().position(|batch| batch.class == class && batch.choosing.is_some() == chooses);
        let index = found.unwrap_or(self.known.len());
        if found.is_none() {
            let choosing = chooses.then(|| Choosing::new(card, class)).transpose()?;
            self.known.push(self.prepare(card, 0..card.program.stages.len(), class, choosing)?);
        }
        let batch = &self.known[index];
        self.mailbox.write(0, descriptor.describe(step, class, draws, batch.choosing.as_ref())?)?;
        batch.run_pauses(card, self.streamer.as_mut(), step, None)?;
        Ok(Running { batch: index, completion: batch.rest.dispatch()? })
    }

    /// Waits for the step, and gives as many of its choices as `tokens` holds.
    pub(super) fn finish(&self, running: &Running, tokens: &mut [Choice]) -> Result<()> {
        running.completion.wait()?;
        if let Some(choosing) = &self.known[running.batch].choosing {
            for (output, token) in tokens.iter_mut().enumerate() {
                *token = choosing.read(output)?;
            }
        }
        Ok(())
    }

    /// Runs stages of a step that chooses no token, in a batch that is used once.
    pub(super) fn run_stages(
        &mut self,
        card: &Card,
        descriptor: &mut Descriptor,
        step: Step<'_>,
        stages: Range<usize>,
        mut profile: Option<&mut Profile>,
    ) -> Result<()> {
        let class = StepClass::of(step, card.capacity);
        let batch = self.prepare(card, stages, class, None)?;
        self.mailbox.write(0, descriptor.describe(step, class, &[], None)?)?;
        batch.run_pauses(card, self.streamer.as_mut(), step, profile.as_deref_mut())?;
        batch.rest.run(profile)
    }

    fn prepare(
        &self,
        card: &Card,
        stages: Range<usize>,
        class: StepClass,
        choosing: Option<Choosing>,
    ) -> Result<Batch> {
        let words = class.descriptor_bytes() / 4;
        let (source, destination) = (card.address(&self.mailbox)?, card.address(&card.memory)?);
        let fetch = FetchArgs { source, destination, words: words as u64 };
        let mut launches = vec![Launch::new("step", strips::fetch_step(words), &fetch)];
        launches.extend(card.placed()?.lower(stages, class)?);
        let mut buffers = vec![&self.mailbox];
        if let Some(choosing) = &choosing {
            launches.push(choosing.launch(card, None)?);
            buffers.extend([&choosing.scratch, &choosing.exchange]);
        }
        let piece = |launches| Piece::new(card, launches, &buffers);
        let (pauses, rest) = stream::cut(card, class, launches, piece)?;
        Ok(Batch { class, pauses, rest: piece(rest)?, choosing })
    }
}

impl Batch {
    fn run_pauses(
        &self,
        card: &Card,
        streamer: Option<&mut Streamer>,
        step: Step<'_>,
        profile: Option<&mut Profile>,
    ) -> Result<()> {
        match streamer.zip(card.offload.as_ref()).filter(|_| !self.pauses.is_empty()) {
            Some((streamer, offload)) => streamer.run(offload, &self.pauses, step.rows.len(), profile),
            None => Ok(()),
        }
    }
}
