//! Steps to feed an executor.

use std::sync::{Arc, Mutex};
use std::{iter, thread};

use dwell_exec::testing::Random;
use dwell_exec::{Capacity, Executor, PAGE_TOKENS, Pass, Program, Row, Step};
use dwell_kernels::layout::TOKEN_TYPE_SHIFT;

/// Checks a case for every four cores at once. On a GPU, compiling a model's kernels takes nearly all the time.
pub(crate) fn side_by_side<Case: Send>(cases: impl IntoIterator<Item = Case>, check: impl Fn(Case) + Sync) {
    let cases = Mutex::new(Vec::from_iter(cases).into_iter());
    let work = || iter::from_fn(|| cases.lock().unwrap().next()).for_each(&check);
    let threads = thread::available_parallelism().unwrap().get().div_ceil(4);
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
}

/// Which of a step's rows get logits.
#[derive(Clone, Copy)]
pub(crate) enum Wanted {
    None,
    /// Each sequence's last.
    Last,
    All,
    These(&'static [u32]),
}

/// Steps of random tokens, in which each sequence goes on from where it was.
pub(crate) struct Script {
    /// Rows, outputs, and whether to check the step.
    steps: Vec<(Vec<Row>, Vec<u32>, bool)>,
    lengths: Vec<u32>,
    vocabulary: usize,
    /// The numbers of an output.
    pub(crate) width: usize,
    random: Random,
}

impl Script {
    pub(crate) fn new(vocabulary: usize) -> Self {
        Self { steps: Vec::new(), lengths: Vec::new(), vocabulary, width: vocabulary, random: Random(7) }
    }

    /// One step, with so many rows of each of these sequences.
    pub(crate) fn batch(mut self, parts: &[(usize, usize)], wanted: Wanted) -> Self {
        let (mut rows, mut lasts) = (Vec::new(), Vec::new());
        for &(sequence, count) in parts {
            self.lengths.resize(self.lengths.len().max(sequence + 1), 0);
            for _ in 0..count {
                // The table's last row is where an overrun would be.
                let token = if rows.len() == 1 { self.vocabulary - 1 } else { self.random.below(self.vocabulary) };
                rows.push(Row { token: token as u32, position: self.lengths[sequence], sequence: sequence as u32 });
                self.lengths[sequence] += 1;
            }
            lasts.push(rows.len() as u32 - 1);
        }
        let outputs = match wanted {
            Wanted::None => Vec::new(),
            Wanted::Last => lasts,
            Wanted::All => (0..rows.len() as u32).collect(),
            Wanted::These(outputs) => outputs.into(),
        };
        self.steps.push((rows, outputs, true));
        self
    }

    /// A step of sequence 0 for each count.
    pub(crate) fn feed(self, counts: &[usize]) -> Self {
        counts.iter().fold(self, |script, &count| script.batch(&[(0, count)], Wanted::Last))
    }

    /// A step of whole texts of these lengths, whose second halves have the last of so many token types.
    pub(crate) fn texts(mut self, lengths: &[usize], token_types: u32, wanted: Wanted) -> Self {
        self.lengths.fill(0);
        self = self.batch(&Vec::from_iter(lengths.iter().copied().enumerate()), wanted);
        for row in &mut self.steps.last_mut().unwrap().0 {
            if 2 * row.position as usize > lengths[row.sequence as usize] {
                row.token |= (token_types - 1) << TOKEN_TYPE_SHIFT;
            }
        }
        self
    }

    /// Leaves the steps so far unchecked.
    pub(crate) fn unchecked(mut self) -> Self {
        self.steps.iter_mut().for_each(|step| step.2 = false);
        self
    }

    /// Takes sequence 0 back to a position, as the start of a new prompt does.
    pub(crate) fn rewind(mut self, position: u32) -> Self {
        self.lengths[0] = position;
        self
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = Step<'_>> {
        self.steps.iter().map(|(rows, outputs, _)| Step::new(rows, outputs))
    }

    pub(crate) fn passes(&self) -> impl Iterator<Item = Pass<'_>> {
        self.steps()
            .zip(&self.steps)
            .map(|(step, (.., check))| if *check { Pass::Check(step) } else { Pass::Record(step) })
    }

    /// Just enough for the steps, and one page to spare.
    pub(crate) fn capacity(&self) -> Capacity {
        let most = |size: fn(Step<'_>) -> usize| self.steps().map(size).max().unwrap_or(0).max(1);
        let context = most(|step| step.rows.iter().map(|row| row.position as usize + 1).max().unwrap_or(0));
        let sequences = self.lengths.len();
        let pages = sequences * context.div_ceil(PAGE_TOKENS) + 1;
        Capacity {
            rows: most(|step| step.rows.len()),
            outputs: most(|step| step.outputs.len()),
            sequences,
            context,
            pages,
        }
    }

    /// An executor for the steps, with its pages dealt out in a shuffled order.
    pub(crate) fn executor(&self, make: Make, program: &Arc<Program>) -> Box<dyn Executor> {
        let capacity = self.capacity();
        let mut executor = make(Arc::clone(program), capacity);
        let (mut pages, mut random) = ((0..capacity.pages as u32).rev().collect::<Vec<_>>(), Random(3));
        (1..pages.len()).for_each(|index| pages.swap(index, 1 + random.below(index)));
        for (sequence, table) in pages.chunks(capacity.pages_per_sequence()).take(capacity.sequences).enumerate() {
            for (first, &page) in table.iter().enumerate() {
                executor.map_pages(sequence, first, &[page]).unwrap();
            }
        }
        executor
    }

    /// The logits of every output of every step, with each step performed by `run`.
    pub(crate) fn logits(
        &self,
        executor: &mut dyn Executor,
        run: impl Fn(&mut dyn Executor, Step<'_>),
    ) -> Vec<Vec<f32>> {
        let mut all = Vec::new();
        for step in self.steps() {
            run(executor, step);
            for output in 0..step.outputs.len() {
                let mut logits = vec![f32::NAN; self.width];
                executor.logits(output, &mut logits).unwrap();
                all.push(logits);
            }
        }
        all
    }
}

/// Makes the executor under test.
pub(crate) type Make = fn(Arc<Program>, Capacity) -> Box<dyn Executor>;

pub(crate) fn forward(executor: &mut dyn Executor, step: Step<'_>) {
    executor.forward(step).unwrap();
}

/// The L2 norm of the difference over that of `expected`.
pub(crate) fn distance(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let apart: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
    (apart / expected.iter().map(|b| b * b).sum::<f32>()).sqrt()
}
