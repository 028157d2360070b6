//! Launches that are prepared to run as one batch.

use dwell_runtime::{Buffer, Completion, PreparedGpu, Profile, Queue};

use super::card::Card;
use super::lower::Launch;
use crate::Result;

pub(super) struct Piece {
    queue: Queue,
    /// Each with whether it waits for those before it.
    commands: Vec<(PreparedGpu, bool)>,
    labels: Vec<String>,
    batch: PreparedGpu,
}

impl Piece {
    /// `buffers` are those that the launches use, beside the card's own.
    pub(super) fn new(card: &Card, launches: Vec<Launch>, buffers: &[&Buffer]) -> Result<Self> {
        let buffers = [&[&card.memory], buffers].concat();
        let prepare = |launch: Launch| {
            // SAFETY: every address comes from the layout, which sized its region for the capacity, or from the
            // offloaded experts' memory, which the card holds. What a kernel indexes with at run time is a checked
            // step, a checked page table, an expert that it chose itself, or a slot that the host gave it.
            let command = unsafe { card.library.prepare(&card.queue, &launch, &buffers) }?;
            Ok(((command, launch.waits), launch.label))
        };
        let (commands, labels): (Vec<_>, _) = launches.into_iter().map(prepare).collect::<Result<_>>()?;
        Ok(Self { queue: card.queue.clone(), batch: join(&card.queue, &commands)?, commands, labels })
    }

    /// Adds a command that waits for all the others.
    pub(super) fn push(&mut self, label: &str, command: PreparedGpu) -> Result<()> {
        self.commands.push((command, true));
        self.labels.push(label.into());
        self.batch = join(&self.queue, &self.commands)?;
        Ok(())
    }

    pub(super) fn first_label(&self) -> &str {
        &self.labels[0]
    }

    pub(super) fn dispatch(&self) -> Result<Completion> {
        // SAFETY: the executor has one queue for steps, and waits for each batch before anything else touches the
        // batch's memory.
        Ok(unsafe { self.batch.dispatch() }?)
    }

    /// Runs to the end. With a profile, each command is timed on its own.
    pub(super) fn run(&self, profile: Option<&mut Profile>) -> Result<()> {
        let Some(profile) = profile else { return Ok(self.dispatch()?.wait()?) };
        // SAFETY: as for `join` and `dispatch`, and `run` waits.
        profile.append(unsafe { self.queue.prepare_profiled_batch(&self.commands, &self.labels)?.run() }?);
        Ok(())
    }
}

fn join(queue: &Queue, commands: &[(PreparedGpu, bool)]) -> Result<PreparedGpu> {
    // SAFETY: a launch skips waiting only beside others of its stage whose memory it does not write or depend on.
    Ok(unsafe { queue.prepare_batch(commands) }?)
}
