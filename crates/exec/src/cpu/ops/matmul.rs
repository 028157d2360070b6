//! Dense matrix products.

use std::sync::Arc;

use dwell_circuit::internal::Project;
use dwell_kernels::cpu::{self, Activations, Level, STRIP_ROWS};

use crate::cpu::command::{Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::Descriptor;
use crate::cpu::inputs::Source;
use crate::cpu::memory::Memory;
use crate::cpu::scratch::{MatmulScratch, Scratch, ScratchSizes};
use crate::cpu::weights::{GEMV_STRIP_ROWS, Matrices, Target};
use crate::cpu::work_steal::Tasks;
use crate::{Capacity, Program, Result};

/// Float rows are long, and a router has few of them, so a single input row takes them a few at a time.
const GEMV_FLOAT_STRIP_ROWS: usize = 4;

struct Projection {
    level: Level,
    source: Source,
    products: Vec<(Matrices, Target)>,
}

impl CpuOp for Project {
    fn scratch(&self, program: &Program, _: Capacity) -> ScratchSizes {
        let edge = self.products[0].input.edge;
        let sizes = Source::scratch(program, edge, self.products.iter().map(|product| product.weight));
        let input = self.heads * Activations::stride(program.circuit.width(edge) / self.heads);
        ScratchSizes { input, top_k: self.heads, ..sizes }
    }

    fn commands(&self, memory: &Memory, _: &mut Descriptor) -> Result<Commands> {
        self.by_input().try_fold(Commands::alike(Vec::new), |earlier, (input, products)| {
            let weights = Vec::from_iter(products.iter().map(|product| product.weight));
            let products = products.iter().map(|product| {
                let target = Target::new(memory, product.scale, product.residual, product.output)?.in_heads(self.heads);
                Ok((Matrices::new(memory, product.weight, product.bias), target.capped(memory.level, product.cap)))
            });
            let source = Source::of_input(memory, input, &weights)?.in_heads(memory, self.heads);
            Ok(earlier.then(multiply(memory, source, products.collect::<Result<_>>()?)))
        })
    }
}

/// The commands that multiply one input by each of some matrices.
pub(super) fn multiply(memory: &Memory, source: Source, products: Vec<(Matrices, Target)>) -> Commands {
    let stage = Arc::new(Projection { level: memory.level, source, products });
    let general = vec![(".prepare", body(&stage, Projection::prepare)), ("", body(&stage, Projection::general))];
    Commands::of(vec![("", body(&stage, Projection::decode))], general)
}

impl Projection {
    fn decode(&self, TaskContext { step, tasks, scratch: Scratch { own, matmul, .. } }: TaskContext<'_>) {
        let floats = self.products.iter().all(|(matrices, _)| !matrices.format.has_integer_codes());
        let height = if floats { GEMV_FLOAT_STRIP_ROWS } else { GEMV_STRIP_ROWS };
        self.multiply(step, tasks, self.source.prepare_local(step, own), height, matmul);
    }

    /// A task is a row.
    fn prepare(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        for task in tasks.of(self.source.rows(step)) {
            // SAFETY: the row is this task's.
            unsafe { self.source.prepare_shared(step, task.index, &mut scratch.own) };
        }
    }

    fn general(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        // SAFETY: `prepare` ran before this command.
        self.multiply(step, tasks, unsafe { self.source.shared(step) }, STRIP_ROWS, &mut scratch.matmul);
    }

    /// A task is one strip of one matrix, for one batch of rows.
    fn multiply(
        &self,
        step: &Descriptor,
        tasks: Tasks<'_>,
        inputs: Activations<'_>,
        height: usize,
        with: &mut MatmulScratch,
    ) {
        let MatmulScratch { batches, workspace, sums: [sums, _] } = with;
        let wanted =
            |(matrices, target): &(Matrices, Target)| if target.is_logits { step.logits } else { matrices.rows };
        let strips: usize = self.products.iter().map(|product| wanted(product).div_ceil(height)).sum();
        batches.group_all(self.source.rows(step), self.products[0].0.experts(), strips);
        let locate = |task: usize| {
            let (mut product, mut strip) = (0, task % strips);
            while let Some(later) = strip.checked_sub(wanted(&self.products[product]).div_ceil(height)) {
                (product, strip) = (product + 1, later);
            }
            let (matrices, target) = &self.products[product];
            let rows = strip * height..wanted(&self.products[product]).min((strip + 1) * height);
            (matrices.strip(batches.get(task / strips).expert, rows.clone()), rows, matrices, target)
        };
        for task in tasks.of(batches.len() * strips) {
            let (batch, (strip, columns, matrices, target)) = (batches.get(task.index / strips), locate(task.index));
            let next = task.next.map(|next| locate(next).0);
            target.claim(batch.outputs, columns.clone());
            cpu::multiply(self.level, strip, next, inputs, batch.inputs, sums, workspace);
            matrices.add_bias(0, columns.clone(), &mut sums[..batch.inputs.len()]);
            for (&row, sums) in batch.outputs.iter().zip(&mut *sums) {
                // SAFETY: these columns of the batch's rows are this task's.
                unsafe { target.write(row as usize, columns.clone(), sums) };
            }
        }
    }
}
