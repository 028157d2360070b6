//! Checking an engine's kernels against the scalar reference.

use dwell_exec::{DiffReport, Pass, Row, Step};

use crate::{DeviceChoice, Engine, Error, Result};

impl Engine {
    /// Compares every edge that a stage writes with what the unfused, scalar reference makes of the same inputs.
    ///
    /// The tokens are random: `depth` that only fill the context, a prefill of `rows`, then `steps` decode steps. An
    /// encoder takes only the `rows`, as one text.
    pub fn diff(&mut self, depth: usize, rows: usize, steps: usize) -> Result<DiffReport> {
        let (depth, steps) = if self.model.outline().signature().is_bidirectional { (0, 0) } else { (depth, steps) };
        if rows == 0 && steps == 0 {
            return Err(Error::option("there is nothing to compare: no prefill rows and no decode steps"));
        }
        if self.device_choice != DeviceChoice::Cpu && self.expert_counts().is_some() {
            return Err(Error::option(
                "stages can be compared only where the GPU holds every expert\nhelp: use a smaller model, or --device cpu",
            ));
        }
        let (len, step_rows) = (depth.saturating_add(rows).saturating_add(steps), self.capacity().rows);
        self.reset_prefix_cache();
        self.feeder.truncate(0, 0);
        self.feeder.reserve(&mut self.runner, 0, len)?;
        let tokens = self.random_tokens(len, 0, 0);
        let all: Vec<_> = (0..).zip(tokens).map(|(position, token)| Row { token, position, sequence: 0 }).collect();
        let (filler, checked) = all.split_at(depth);
        let (prefill, decode) = checked.split_at(rows);

        let indices: Vec<u32> = (0..step_rows as u32).collect();
        let record = filler.chunks(step_rows).map(|rows| Pass::Record(Step::new(rows, &[])));
        let check = prefill.chunks(step_rows).chain(decode.chunks(1));
        let check = check.map(|rows| Pass::Check(Step::new(rows, &indices[rows.len() - 1..rows.len()])));
        let program = self.model.program(None, &mut |_| {})?;
        Ok(dwell_exec::diff(&program, self.runner.executor(), record.chain(check))?)
    }
}
