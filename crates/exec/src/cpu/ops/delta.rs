//! The gated delta net, KDA and Mamba-2. A task takes one head through all of one sequence's rows in a step.

use std::ops::Range;
use std::sync::Arc;

use dwell_circuit::internal::{DeltaNet, DeltaRule};
use dwell_kernels::Activation;
use dwell_kernels::cpu::{self, DELTA_COLUMNS, DeltaRows, Level};
use dwell_kernels::scalar::{sigmoid, softplus};

use super::convolution::{Convolver, run_tasks};
use crate::activation::activation_kernel;
use crate::cpu::command::{Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::Descriptor;
use crate::cpu::inputs::{Gains, vector};
use crate::cpu::memory::Memory;
use crate::cpu::scratch::ScratchSizes;
use crate::cpu::states::Recurrent;
use crate::cpu::table::{Table, span};
use crate::{Capacity, Program, Result};

/// A matrix that fades by more than this is cleared. Its elements would otherwise be subnormal, and slow.
const FAINTEST: f32 = 1e-20;

/// The floats that a row of a delta net takes between its two commands.
fn mixed_len(rule: &DeltaRule) -> usize {
    2 * rule.key_heads * rule.key_dim + rule.value_heads * rule.value_dim.next_multiple_of(DELTA_COLUMNS)
}

/// The floats that a row's decays of one head take, in KDA.
fn decays_len(rule: &DeltaRule) -> usize {
    if rule.per_channel { rule.key_dim.next_multiple_of(DELTA_COLUMNS) } else { 0 }
}

struct Layer {
    level: Level,
    rule: DeltaRule,
    /// Its parts are the heads: of the queries, the keys, and the values.
    convolver: Convolver,
    /// What it makes: all of a step's rows for one head, and then for the next.
    mixed: Table<f32>,
    /// The width of a value there.
    padded: usize,
    rates: Table<f32>,
    strengths: Option<Table<f32>>,
    rate_bias: Vec<f32>,
    decay: Vec<f32>,
    skip: Option<Vec<f32>>,
    matrices: Recurrent,
    norm: Option<Gains>,
    gate: Table<f32>,
    activation_kernel: Activation,
    output: Table<f32>,
}

impl CpuOp for DeltaNet {
    fn scratch(&self, _: &Program, capacity: Capacity) -> ScratchSizes {
        let partials = mixed_len(&self.rule).saturating_mul(capacity.rows);
        ScratchSizes {
            partials,
            floats: capacity.rows.saturating_mul(2 + decays_len(&self.rule)),
            ..Default::default()
        }
    }

    fn commands(&self, memory: &Memory, _: &mut Descriptor) -> Result<Commands> {
        let rule @ DeltaRule { key_heads, key_dim, value_heads, value_dim, .. } = self.rule;
        let sizes = [(key_heads, key_dim), (key_heads, key_dim), (value_heads, value_dim)];
        let heads =
            rule.starts().into_iter().zip(sizes).flat_map(|(start, (heads, dim))| {
                (0..heads).map(move |head| start + head * dim..start + (head + 1) * dim)
            });
        let stage = Arc::new(Layer {
            level: memory.level,
            rule,
            convolver: Convolver::new(memory, self.input, self.convolution, heads.collect())?,
            mixed: memory.partials.view(0, 1, memory.capacity.rows * mixed_len(&rule)),
            padded: value_dim.next_multiple_of(DELTA_COLUMNS),
            rates: memory.edge(self.rates)?,
            strengths: self.strengths.map(|edge| memory.edge(edge)).transpose()?,
            rate_bias: vector(&memory.program, rule.rate_bias),
            decay: vector(&memory.program, rule.decay),
            skip: rule.skip.map(|skip| vector(&memory.program, skip)),
            matrices: memory.states.recurrent(rule.state),
            norm: Gains::new(&memory.program, self.norm),
            gate: memory.edge(self.gate)?,
            activation_kernel: activation_kernel(self.activation),
            output: memory.edge(self.output)?,
        });
        Ok(Commands::alike(|| vec![(".convolve", body(&stage, Layer::convolve)), ("", body(&stage, Layer::advance))]))
    }
}

impl Layer {
    /// Where some rows of one of the convolver's heads are in `mixed`.
    fn place(&self, step: &Descriptor, head: usize, rows: Range<usize>) -> Range<usize> {
        let (keys, key_dim) = (2 * self.rule.key_heads, self.rule.key_dim);
        let before = head.min(keys) * key_dim + head.saturating_sub(keys) * self.padded;
        let (start, width) = (before * step.rows.len(), if head < keys { key_dim } else { self.padded });
        start + rows.start * width..start + rows.end * width
    }

    fn convolve(&self, TaskContext { step, tasks, .. }: TaskContext<'_>) {
        let DeltaRule { key_heads, key_dim, .. } = self.rule;
        for (head, rows) in run_tasks(step, tasks, self.convolver.parts.len()) {
            let width = self.convolver.parts[head].len();
            for row in rows.clone() {
                // SAFETY: this head of these rows is this task's.
                let mixed = unsafe { self.mixed.part_mut(0, self.place(step, head, row..row + 1)) };
                // SAFETY: so is this head of their sequence's state.
                unsafe { self.convolver.convolve(step, head, [rows.start, row], &[], &mut mixed[..width]) };
                cpu::activate(self.level, Activation::Silu, &mut mixed[..width]);
                match head / key_heads {
                    0 | 1 if self.skip.is_some() => {}
                    0 => cpu::scale_to(self.level, mixed, 1.0 / (key_dim as f32).sqrt()),
                    1 => cpu::scale_to(self.level, mixed, 1.0),
                    _ => mixed[width..].fill(0.0),
                }
            }
            // SAFETY: as above.
            unsafe { self.convolver.advance(step, head, rows) };
        }
    }

    fn channel_decays(&self, head: usize, rows: Range<usize>, into: &mut [f32]) {
        let channels = span(head, self.rule.key_dim);
        for (row, into) in rows.zip(into.chunks_exact_mut(decays_len(&self.rule))) {
            // SAFETY: an earlier stage wrote the edge.
            let rates = unsafe { self.rates.part(row, channels.clone()) }.iter().zip(&self.rate_bias[channels.clone()]);
            into.iter_mut().zip(rates).for_each(|(into, (rate, bias))| *into = rate + bias);
        }
        cpu::channel_decays(self.level, into, self.decay[head], self.rule.bound);
    }

    fn advance(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        let DeltaRule { key_heads, key_dim, value_heads, value_dim, .. } = self.rule;
        for (head, rows) in run_tasks(step, tasks, value_heads) {
            let (gates, decays) = scratch.floats.split_at_mut(2 * rows.len());
            let (gates, decays) = (gates.as_chunks_mut().0, &mut decays[..rows.len() * decays_len(&self.rule)]);
            if self.rule.per_channel {
                self.channel_decays(head, rows.clone(), decays);
            }
            for (gates, row) in gates.iter_mut().zip(rows.clone()) {
                // SAFETY: an earlier stage wrote the edges.
                let own = |edge: &Table<f32>| unsafe { edge.rows(row..row + 1)[head] };
                let step = softplus(own(&self.rates) + self.rate_bias[head]);
                let decay = if self.rule.per_channel { 1.0 } else { (self.decay[head] * step).exp() };
                let strength = self.strengths.as_ref().map_or(step, |edge| sigmoid(own(edge)));
                *gates = [if decay < FAINTEST { 0.0 } else { decay }, strength];
            }
            let place = |head| self.place(step, head, rows.clone());
            // SAFETY: `convolve` ran before this command, which writes only values. This head of them is this task's,
            // as is this head of the sequence's state.
            let ([queries, keys], values, matrix) = unsafe {
                (
                    [0, key_heads].map(|first| self.mixed.part(0, place(first + self.rule.key_head(head)))),
                    self.mixed.part_mut(0, place(2 * key_heads + head)),
                    self.matrices.before(step, rows.start, span(head, key_dim * self.padded)),
                )
            };
            let skip = self.skip.as_ref().map(|skip| skip[head]);
            cpu::delta(self.level, matrix, DeltaRows { queries, keys, gates, decays, skip, values });
            for (row, read) in rows.clone().zip(values.chunks_exact_mut(self.padded)) {
                let (read, columns) = (&mut read[..value_dim], span(head, value_dim));
                // SAFETY: an earlier stage wrote the gate, and this head of the row is this task's.
                let (gate, output) =
                    unsafe { (self.gate.part(row, columns.clone()), self.output.part_mut(row, columns)) };
                Gains::apply(self.norm.as_ref(), self.level, read, output);
                read.copy_from_slice(gate);
                cpu::activate(self.level, self.activation_kernel, read);
                output.iter_mut().zip(read).for_each(|(output, opened)| *output *= *opened);
            }
        }
    }
}
