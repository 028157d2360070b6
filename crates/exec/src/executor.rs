//! What every executor offers.

use std::ops::Range;

use dwell_circuit::EdgeIdx;
use dwell_runtime::Profile;

use crate::{
    CacheBytes, CacheUnit, Capacity, Choice, Draw, Error, ExpertCounts, ExpertStatus, Result, Saved, Settings, Step,
};

/// The largest relative error that an executor's rounding may leave in one row of one stage's output.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowTolerance {
    /// In a stage with no quantised weights.
    pub float: f64,
    /// In any other.
    pub quantized: f64,
}

/// Runs a [`Program`](crate::Program), one step at a time.
///
/// A method returns when its work is done, unless it says otherwise. From [`start`](Self::start) to
/// [`finish`](Self::finish) or [`cancel`](Self::cancel), every other method that can fail gives
/// [`InvalidStep`](Error::InvalidStep), and the step goes on. The exceptions are [`sample`](Self::sample),
/// [`pending_copies`](Self::pending_copies), and what [`can_queue_next`](Self::can_queue_next) allows.
pub trait Executor: Send {
    /// What it was made for.
    fn capacity(&self) -> Capacity;

    /// Sets the entries of a sequence's page table from `first` on. Entry `i` holds the positions from
    /// `i * PAGE_TOKENS`. Every entry starts as page 0.
    fn map_pages(&mut self, sequence: usize, first: usize, pages: &[u32]) -> Result<()>;

    /// The memory that a saved page and a saved state take.
    fn cache_bytes(&self) -> CacheBytes;

    /// Copies out a page or a state. It may return while the copy is [pending](Self::pending_copies).
    fn save(&mut self, unit: CacheUnit, into: &Saved) -> Result<()>;

    /// Copies in what an executor of the same program and device saved, from any page or sequence. It too may return
    /// while the copy is pending.
    fn restore(&mut self, unit: CacheUnit, from: &Saved) -> Result<()>;

    /// Waits until at most `most` copies are pending, and gives their units. Copies take effect in order. Steps may run
    /// meanwhile, if they use none of these units.
    fn pending_copies(&mut self, _most: usize) -> Result<&[CacheUnit]> {
        Ok(&[])
    }

    /// Runs a step. After the first step of its kind, this allocates nothing.
    fn forward(&mut self, step: Step<'_>) -> Result<()>;

    /// Starts a step that chooses a token for each output, and may return before it is done. It takes one draw for
    /// each output, up to [`Capacity::draws`], here or through [`sample`](Self::sample). Once they have seen their kind
    /// of step and their largest draws, these and `finish` allocate nothing.
    fn start(&mut self, step: Step<'_>, draws: Option<&[(Settings, Draw<'_>)]>) -> Result<()>;

    /// Gives draws to a step that was started without, so that the host can make them while the model runs.
    fn sample(&mut self, draws: &[(Settings, Draw<'_>)]) -> Result<()>;

    /// Whether the next step can be [queued](Self::queue_next) now. If so, pages that the started step does not use may
    /// be mapped and saved.
    fn can_queue_next(&self) -> bool {
        false
    }

    /// Queues, behind a plain step that has its draws, and one row and one output for each sequence, the step that feeds
    /// each its chosen token, or else token 0. [`finish`](Self::finish) leaves that one started, with no draws. The
    /// logits of the first are lost.
    fn queue_next(&mut self) -> Result<()> {
        Err(Error::InvalidStep("none can be queued"))
    }

    /// Waits for the started step, and gives each output's choice. Its logits can then be read, with no adjustment in
    /// them. A step with no draws yet, or a slice of another length, is refused, and the step stays started.
    fn finish(&mut self, tokens: &mut [Choice]) -> Result<()>;

    /// Ends a [tentative](crate::StepKind::Tentative) step that has run. Each of its sequences in turn keeps so many
    /// of its rows, at least one, and is then as if a plain step had had only those. The logits then hold anything.
    /// It may return early, and later calls then wait for it.
    fn commit(&mut self, kept: &[usize]) -> Result<()>;

    /// Abandons the started and queued steps, if any. The logits, the KV cache at their positions, and their sequences'
    /// [states](CacheUnit::State) then hold anything.
    fn cancel(&mut self);

    /// Copies out the logits of the last step's `output`-th output, or the embedding or score that it has instead.
    fn logits(&self, output: usize, into: &mut [f32]) -> Result<()>;

    /// What its cache of experts has done so far, if it has one.
    fn expert_counts(&self) -> Option<ExpertCounts> {
        None
    }

    /// The experts of each layer that has any, if there is such a cache.
    fn expert_map(&self) -> Option<Vec<Vec<ExpertStatus>>> {
        None
    }

    /// How far it may be from the reference, in a step of so many rows.
    fn row_tolerance(&self, _rows: usize) -> RowTolerance {
        RowTolerance::default()
    }

    /// Runs a step with each command timed on its own, which is slower.
    fn forward_profiled(&mut self, step: Step<'_>) -> Result<Profile>;

    /// Runs only these stages of a step, so that their edges can be inspected. They start with the first, or else
    /// where the last run of this same step ended.
    fn run_stages(&mut self, step: Step<'_>, stages: Range<usize>) -> Result<()>;

    /// The first `rows` rows of an edge that a stage wrote and whose memory is not yet reused, widened to `f32`.
    fn read_edge(&self, edge: EdgeIdx, rows: usize) -> Result<Vec<f32>>;
}
