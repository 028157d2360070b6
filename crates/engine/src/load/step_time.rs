//! Times a model's decode step on the CPU, without loading its weights.
//!
//! A rate for matmuls alone would not do: a step's are of several formats and widths, and it has barriers and other ops.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dwell_exec::{Capacity, CpuExecutor, Executor, Program, Row, Step};
use dwell_runtime::Device;

use crate::Result;

const DURATION: Duration = Duration::from_millis(300);

/// The median seconds of a step at an empty context, with every weight in memory.
pub(super) fn measure(program: &Program, cpu: &Device) -> Result<f64> {
    let capacity = Capacity { rows: 1, outputs: 1, sequences: 1, context: 1, pages: 1 };
    let mut executor = CpuExecutor::new(Arc::new(program.with_dummy_weights(cpu.free_memory()?)), cpu, capacity)?;
    executor.map_pages(0, 0, &[0])?;
    let (mut times, began) = (Vec::new(), Instant::now());
    while times.is_empty() || began.elapsed() < DURATION {
        let started = Instant::now();
        executor.forward(Step::new(&[Row { token: 0, position: 0, sequence: 0 }], &[0]))?;
        times.push(started.elapsed());
    }
    times.sort_unstable();
    Ok(times[(times.len() - 1) / 2].as_secs_f64())
}
