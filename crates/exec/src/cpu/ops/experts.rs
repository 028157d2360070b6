//! The feed-forward block: gate and up, and then down.

use std::ops::Range;
use std::sync::Arc;

use dwell_circuit::internal::{Activation, Combine, Gate, Gating, Swiglu};
use dwell_kernels::cpu::{self, Activations, Level, STRIP_ROWS, Sums};
use dwell_kernels::scalar::sigmoid;

use super::matmul;
use crate::activation::activation_kernel;
use crate::cpu::command::{Body, Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::Descriptor;
use crate::cpu::inputs::Source;
use crate::cpu::memory::Memory;
use crate::cpu::router::Router;
use crate::cpu::scratch::{MatmulScratch, Scratch, ScratchSizes};
use crate::cpu::table::Table;
use crate::cpu::weights::{GEMV_STRIP_ROWS, Matrices, Target};
use crate::cpu::work_steal::Tasks;
use crate::{Capacity, Program, Result};

/// The commands of a shared expert. A host cache repeats a layer's commands for each group of routed experts, and these
/// need run only with the last.
fn shared(memory: &Memory, commands: Commands) -> Commands {
    commands.named(".shared").map(|(part, body)| match memory.slots.clone() {
        Some(slots) => (
            part,
            Box::new(move |turn: TaskContext<'_>| {
                if slots.is_last_group() {
                    body(turn)
                }
            }) as Body,
        ),
        None => (part, body),
    })
}

struct GateUp {
    level: Level,
    source: Source,
    gate: Matrices,
    up: Option<Matrices>,
    gating: Gating,
    router: Option<Router>,
    output: Table<f32>,
}

impl CpuOp for Gate {
    fn scratch(&self, program: &Program, _: Capacity) -> ScratchSizes {
        let own = Source::scratch(program, self.input.edge, self.with_shared().flat_map(Gate::weights));
        ScratchSizes { top_k: self.route.map_or(1, |route| route.top_k), ..own }
    }

    fn commands(&self, memory: &Memory, _: &mut Descriptor) -> Result<Commands> {
        let own = gate_up(memory, self)?;
        Ok(match &self.shared {
            Some(dense) => shared(memory, gate_up(memory, dense)?).then(own),
            None => own,
        })
    }
}

fn gate_up(memory: &Memory, stage: &Gate) -> Result<Commands> {
    let half = Arc::new(GateUp {
        level: memory.level,
        source: Source::of_input(memory, stage.input, &Vec::from_iter(stage.weights()))?,
        gate: Matrices::new(memory, stage.gate, stage.biases[0]),
        up: stage.up.map(|up| Matrices::new(memory, up, stage.biases[1])),
        gating: stage.gating,
        router: stage.route.map(|route| Router::new(memory, route)).transpose()?,
        output: memory.edge(stage.output)?,
    });
    let general = vec![(".prepare", body(&half, GateUp::prepare)), ("", body(&half, GateUp::general))];
    Ok(Commands::of(vec![("", body(&half, GateUp::decode))], general))
}

impl GateUp {
    fn decode(
        &self,
        TaskContext { step, tasks, scratch: Scratch { own, matmul, experts, shares, .. } }: TaskContext<'_>,
    ) {
        match &self.router {
            Some(router) if self.source.rows(step) == 1 => {
                let top_k = router.top_k();
                // SAFETY: an earlier stage wrote the logits.
                unsafe { router.choose(0, &mut experts[..top_k], &mut shares[..top_k]) };
                matmul.batches.group_by_expert(&experts[..top_k], self.gate.experts(), top_k);
                if tasks.is_first() {
                    // SAFETY: the other blocks use their own copies.
                    unsafe { router.publish(0) };
                }
            }
            _ => matmul.batches.group_all(self.source.rows(step), 1, 1),
        }
        self.multiply(tasks, self.source.prepare_local(step, own), GEMV_STRIP_ROWS, matmul);
    }

    /// A task is a row.
    fn prepare(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        for task in tasks.of(self.source.rows(step)) {
            // SAFETY: the row is this task's.
            unsafe {
                self.source.prepare_shared(step, task.index, &mut scratch.own);
                self.router.iter().for_each(|router| router.publish(task.index));
            }
        }
    }

    fn general(&self, TaskContext { step, tasks, scratch: Scratch { matmul, .. } }: TaskContext<'_>) {
        let rows = self.source.rows(step);
        match &self.router {
            Some(router) => {
                // SAFETY: `prepare` ran before this command.
                let choices = unsafe { router.experts.rows(0..rows) };
                matmul.batches.group_by_expert(choices, self.gate.experts(), router.top_k());
                matmul.batches.retain(|expert| self.gate.has(expert));
            }
            None => matmul.batches.group_all(rows, 1, self.gate.rows.div_ceil(STRIP_ROWS)),
        }
        // SAFETY: `prepare` ran before this command.
        self.multiply(tasks, unsafe { self.source.shared(step) }, STRIP_ROWS, matmul);
    }

    /// A task is the same strip of both matrices, for one batch of rows.
    fn multiply<'s>(&'s self, tasks: Tasks<'_>, inputs: Activations<'_>, height: usize, with: &mut MatmulScratch) {
        let MatmulScratch { batches, workspace, sums: [gates, ups] } = with;
        let strips = self.gate.rows.div_ceil(height);
        let locate = |task: usize| (batches.get(task / strips), self.gate.rows_of(task % strips, height));
        for task in tasks.of(batches.len() * strips) {
            let (batch, columns) = locate(task.index);
            let (strip, count) = (|of: &'s Matrices| of.strip(batch.expert, columns.clone()), batch.inputs.len());
            let next = task.next.map(locate).map(|(batch, rows)| self.gate.strip(batch.expert, rows));
            let after = self.up.as_ref().map(strip).or(next);
            cpu::multiply(self.level, strip(&self.gate), after, inputs, batch.inputs, gates, workspace);
            self.output.claim(batch.outputs, columns.clone());
            let gates = &mut gates[..count];
            self.gate.add_bias(batch.expert, columns.clone(), gates);
            if let Some(up) = &self.up {
                cpu::multiply(self.level, strip(up), next, inputs, batch.inputs, ups, workspace);
                up.add_bias(batch.expert, columns.clone(), &mut ups[..count]);
            }
            join(self.level, self.gating, gates, self.up.as_ref().map(|_| &ups[..count]));
            for (&row, gated) in batch.outputs.iter().zip(&*gates) {
                // SAFETY: these columns of the batch's rows are this task's.
                unsafe { self.output.part_mut(row as usize, columns.clone()) }.copy_from_slice(&gated[..columns.len()]);
            }
        }
    }
}

/// Turns products with the gate matrix into the activations of the block.
pub(in crate::cpu) fn join(level: Level, gating: Gating, gates: &mut [Sums], ups: Option<&[Sums]>) {
    match (gating, ups) {
        (Gating::Plain(Activation::Silu), Some(ups)) => cpu::gate(level, gates, ups),
        (Gating::Plain(activation), _) => {
            cpu::activate(level, activation_kernel(activation), gates.as_flattened_mut());
            let ups = ups.unwrap_or_default().as_flattened();
            gates.as_flattened_mut().iter_mut().zip(ups).for_each(|(gate, up)| *gate *= up);
        }
        (Gating::Swiglu(swiglu), ups) => match (swiglu, ups.expect("the op has two inputs")) {
            (Swiglu::Clamped { alpha, limit, offset }, ups) => {
                cpu::gate_clamped(level, gates, ups, [alpha, limit, offset])
            }
            (Swiglu::Capped { gate, up }, ups) => cpu::gate_capped(level, gates, ups, [gate, up]),
        },
    }
}

struct Down {
    level: Level,
    source: Source,
    down: Matrices,
    experts: Table<u32>,
    shares: Table<f32>,
    /// Each routed row's product, kept so that the sum can follow the order of the slots.
    products: Table<f32>,
    /// Each row's product with the shared expert, and the logit of its share.
    shared: Option<(Table<f32>, Option<Table<f32>>)>,
    target: Target,
}

impl CpuOp for Combine {
    fn scratch(&self, program: &Program, capacity: Capacity) -> ScratchSizes {
        let width = (self.top_k + usize::from(self.shared.is_some())) * program.weight(self.weight).rows;
        let shared = self.shared.map(|shared| Source::scratch(program, shared.input, [shared.weight]));
        let own = Source::scratch(program, self.input, [self.weight]).max(shared.unwrap_or_default());
        ScratchSizes { partials: width.saturating_mul(capacity.rows), ..own }
    }

    fn commands(&self, memory: &Memory, _: &mut Descriptor) -> Result<Commands> {
        let (down, rows) = (Matrices::new(memory, self.weight, self.bias), memory.capacity.rows);
        let (mut commands, mut shared_product) = (Commands::alike(Vec::new), None);
        if let Some(dense) = self.shared {
            let products = || memory.partials.view(rows * self.top_k * down.rows, rows, down.rows);
            let source = Source::of_edge(memory, dense.input, &[dense.weight])?;
            let product = (Matrices::new(memory, dense.weight, None), Target::plain(products()));
            commands = shared(memory, matmul::multiply(memory, source, vec![product]));
            shared_product = Some((products(), dense.logit.map(|logit| memory.edge(logit)).transpose()?));
        }
        let stage = Arc::new(Down {
            level: memory.level,
            source: Source::of_edge(memory, self.input, &[self.weight])?,
            experts: memory.edge(self.experts)?,
            shares: memory.edge(self.shares)?,
            products: memory.partials.view(0, rows * self.top_k, down.rows),
            shared: shared_product,
            target: Target::new(memory, self.scale, self.residual, self.output)?,
            down,
        });
        // The host cache repeats all but the last of these for each group of experts.
        let general = vec![
            (".prepare", body(&stage, Down::prepare)),
            ("", body(&stage, Down::multiply)),
            (".sum", body(&stage, Down::sum)),
        ];
        Ok(commands.then(Commands::of(vec![("", body(&stage, Down::decode))], general)))
    }
}

pub(in crate::cpu) fn add_share(total: &mut Sums, share: f32, product: &[f32]) {
    total.iter_mut().zip(product).for_each(|(total, product)| *total += share * product);
}

impl Down {
    /// Adds the shared expert to the sum of the routed ones, and writes part of a row.
    ///
    /// # Safety
    /// That part is this task's alone.
    unsafe fn write(&self, row: usize, columns: Range<usize>, total: &mut Sums) {
        // SAFETY: an earlier command wrote the product, an earlier stage the logit, and the caller has the part.
        unsafe {
            if let Some((products, logit)) = &self.shared {
                let share = logit.as_ref().map_or(1.0, |logit| sigmoid(logit.rows(row..row + 1)[0]));
                add_share(total, share, products.part(row, columns.clone()));
            }
            self.target.write(row, columns, total);
        }
    }

    /// A task is the same strip of every chosen expert.
    fn decode(&self, TaskContext { step, tasks, scratch: Scratch { own, matmul, .. } }: TaskContext<'_>) {
        let MatmulScratch { workspace, sums: [sums, _], .. } = matmul;
        let inputs = self.source.prepare_local(step, own);
        // SAFETY: an earlier stage wrote the edges.
        let (experts, shares) = unsafe { (self.experts.rows(0..1), self.shares.rows(0..1)) };
        let rows = |task: usize| self.down.rows_of(task, GEMV_STRIP_ROWS);
        let strip = |task: usize, slot: usize| self.down.strip(experts[slot] as usize, rows(task));
        for task in tasks.of(self.down.rows.div_ceil(GEMV_STRIP_ROWS)) {
            let mut total = [0.0; STRIP_ROWS];
            self.target.claim(&[0], rows(task.index));
            for (slot, &share) in shares.iter().enumerate() {
                let last = slot + 1 == shares.len();
                let next = if last { task.next.map(|next| strip(next, 0)) } else { Some(strip(task.index, slot + 1)) };
                cpu::multiply(self.level, strip(task.index, slot), next, inputs, &[slot as u32], sums, workspace);
                self.down.add_bias(experts[slot] as usize, rows(task.index), &mut sums[..1]);
                add_share(&mut total, share, &sums[0][..GEMV_STRIP_ROWS]);
            }
            // SAFETY: these columns are this task's.
            unsafe { self.write(0, rows(task.index), &mut total) };
        }
    }

    /// A task is a routed row.
    fn prepare(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        for task in tasks.of(self.source.rows(step)) {
            // SAFETY: the row is this task's.
            unsafe { self.source.prepare_shared(step, task.index, &mut scratch.own) };
        }
    }

    /// A task is one strip of one expert, for one batch of its rows.
    fn multiply(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        let MatmulScratch { batches, workspace, sums: [sums, _] } = &mut scratch.matmul;
        // SAFETY: `prepare` ran before this command, and an earlier stage wrote the edge.
        let (inputs, choices) = unsafe { (self.source.shared(step), self.experts.rows(0..step.rows.len())) };
        batches.group_by_expert(choices, self.down.experts(), 1);
        batches.retain(|expert| self.down.has(expert));
        let strips = self.down.rows.div_ceil(STRIP_ROWS);
        let locate = |task: usize| (batches.get(task / strips), self.down.rows_of(task % strips, STRIP_ROWS));
        for task in tasks.of(batches.len() * strips) {
            let (batch, columns) = locate(task.index);
            let strip = self.down.strip(batch.expert, columns.clone());
            let next = task.next.map(locate).map(|(batch, rows)| self.down.strip(batch.expert, rows));
            self.products.claim(batch.outputs, columns.clone());
            cpu::multiply(self.level, strip, next, inputs, batch.inputs, sums, workspace);
            self.down.add_bias(batch.expert, columns.clone(), &mut sums[..batch.inputs.len()]);
            for (&row, sums) in batch.outputs.iter().zip(&*sums) {
                // SAFETY: these columns of the batch's rows are this task's.
                unsafe { self.products.part_mut(row as usize, columns.clone()) }
                    .copy_from_slice(&sums[..columns.len()]);
            }
        }
    }

    /// A task is a row.
    fn sum(&self, TaskContext { step, tasks, .. }: TaskContext<'_>) {
        for row in tasks.of(step.rows.len()).map(|task| task.index) {
            // SAFETY: an earlier stage wrote the edge.
            let shares = unsafe { self.shares.rows(row..row + 1) };
            for strip in 0..self.down.rows.div_ceil(STRIP_ROWS) {
                let (columns, mut total) = (self.down.rows_of(strip, STRIP_ROWS), [0.0; STRIP_ROWS]);
                for (slot, &share) in shares.iter().enumerate() {
                    // SAFETY: `multiply` ran before this command.
                    let product = unsafe { self.products.part(row * shares.len() + slot, columns.clone()) };
                    add_share(&mut total, share, product);
                }
                // SAFETY: the row is this task's.
                unsafe { self.write(row, columns, &mut total) };
            }
        }
    }
}
