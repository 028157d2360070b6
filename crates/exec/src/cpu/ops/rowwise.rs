//! Row-wise ops. A task takes one row through all of them, and what nothing else reads stays in the worker's memory.

use std::ops::Range;
use std::sync::Arc;

use dwell_circuit::EdgeIdx;
use dwell_circuit::internal::{Lookup, Op, RowOp, Rowwise};
use dwell_kernels::cpu::{self, Level};
use dwell_kernels::scalar;

use super::attention::rotate;
use super::compress::Pool;
use super::convolution::{Convolver, run_tasks};
use crate::activation::activation_kernel;
use crate::cpu::command::{Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::Descriptor;
use crate::cpu::inputs::vector;
use crate::cpu::memory::Memory;
use crate::cpu::scratch::ScratchSizes;
use crate::cpu::table::{Table, span};
use crate::{Capacity, Program, Result};

enum Operand {
    Edge(Table<f32>),
    /// Part of the worker's floats. Each lies after those of the ops before its own.
    Inner(Range<usize>),
}

/// What an op that looks back has.
enum History {
    Convolver(Convolver),
    Pool(Pool),
}

impl History {
    /// # Safety
    /// The states of the rows' sequence are this task's alone.
    unsafe fn advance(&self, step: &Descriptor, rows: Range<usize>) {
        // SAFETY: the caller has them to itself.
        unsafe {
            match self {
                Self::Convolver(convolver) => convolver.advance(step, 0, rows),
                Self::Pool(pool) => pool.advance(step, rows),
            }
        }
    }
}

struct Step {
    op: RowOp,
    /// The values of its weight, if it has one.
    gains: Vec<f32>,
    history: Option<History>,
    /// The number of its turns in the descriptor, if it rotates.
    rotations: usize,
    inputs: Vec<Operand>,
    output: Operand,
}

struct Steps {
    level: Level,
    steps: Vec<Step>,
    /// Where the worker's floats are free of inner edges.
    spare: usize,
}

impl CpuOp for Rowwise {
    fn scratch(&self, program: &Program, _: Capacity) -> ScratchSizes {
        let widths = self
            .nodes
            .iter()
            .map(|&node| program.circuit.node(node))
            .map(|node| program.circuit.width(node.outputs[0]) * if let Op::Compress(_) = node.op { 3 } else { 1 });
        ScratchSizes { floats: widths.sum(), ..Default::default() }
    }

    fn commands(&self, memory: &Memory, descriptor: &mut Descriptor) -> Result<Commands> {
        let circuit = &memory.program.circuit;
        let (mut inner, mut steps) = (Vec::<(EdgeIdx, Range<usize>)>::new(), Vec::new());
        for node in self.nodes.iter().map(|&node| circuit.node(node)) {
            let output = node.outputs[0];
            if !self.outputs.contains(&output) {
                let start = inner.last().map_or(0, |(_, last)| last.end);
                inner.push((output, start..start + circuit.edge(output).dim_value as usize));
            }
            let operand = |&edge: &EdgeIdx| match inner.iter().find(|(other, _)| *other == edge) {
                Some((_, place)) => Ok(Operand::Inner(place.clone())),
                None => memory.edge(edge).map(Operand::Edge),
            };
            let gains = node.op.weights().first().map_or(Vec::new(), |&weight| vector(&memory.program, weight));
            let inputs = node.inputs.iter().map(operand).collect::<Result<_>>()?;
            let history = match node.op {
                Op::Convolve(convolution) => {
                    let whole = std::iter::once(0..circuit.width(output)).collect();
                    Some(History::Convolver(Convolver::new(memory, node.inputs[0], convolution, whole)?))
                }
                Op::Compress(compressor) => Some(History::Pool(Pool::new(memory, &node.inputs, compressor)?)),
                _ => None,
            };
            let rotations =
                if let Op::Rope(rope) = node.op { descriptor.add_rotations(gains.clone(), rope.offset)? } else { 0 };
            steps.push(Step {
                history,
                rotations,
                op: RowOp::of(node.op).expect("fusion took it for one"),
                gains,
                inputs,
                output: operand(&output)?,
            });
        }
        let stage = Arc::new(Steps { level: memory.level, steps, spare: inner.last().map_or(0, |(_, last)| last.end) });
        let mut general = vec![("", body(&stage, Steps::run))];
        general.extend((!self.histories.is_empty()).then(|| (".history", body(&stage, Steps::advance))));
        Ok(Commands::of(vec![("", body(&stage, Steps::decode))], general))
    }
}

impl Steps {
    fn histories(&self) -> impl Iterator<Item = &History> {
        self.steps.iter().filter_map(|step| step.history.as_ref())
    }

    fn decode(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        for _ in tasks.of(1) {
            // SAFETY: this is the only task.
            unsafe {
                self.run_row(step, 0, &mut scratch.floats);
                self.histories().for_each(|history| history.advance(step, 0..1));
            }
        }
    }

    fn run(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        for task in tasks.of(step.rows.len()) {
            // SAFETY: the row is this task's, and states move on in the next command.
            unsafe { self.run_row(step, task.index, &mut scratch.floats) };
        }
    }

    /// A task is one op's states of one sequence.
    fn advance(&self, TaskContext { step, tasks, .. }: TaskContext<'_>) {
        for (index, rows) in run_tasks(step, tasks, self.histories().count()) {
            // SAFETY: that state is this task's.
            unsafe { self.histories().nth(index).expect("they were counted").advance(step, rows) };
        }
    }

    /// # Safety
    /// The row is this task's, and nothing moves its sequence's states on meanwhile.
    unsafe fn run_row(&self, descriptor: &Descriptor, row: usize, floats: &mut [f32]) {
        let (floats, spare) = floats.split_at_mut(self.spare);
        for step in &self.steps {
            let (earlier, output) = match &step.output {
                // SAFETY: the caller has the row to itself.
                Operand::Edge(edge) => (&*floats, unsafe { edge.part_mut(row, 0..edge.width()) }),
                Operand::Inner(place) => {
                    let (earlier, output) = floats[..place.end].split_at_mut(place.start);
                    (&*earlier, output)
                }
            };
            let [a, b] = [0, 1].map(|index| match step.inputs.get(index) {
                // SAFETY: an earlier stage wrote the edge, or an earlier op of this task did.
                Some(Operand::Edge(edge)) => unsafe { edge.rows(row..row + 1) },
                Some(Operand::Inner(place)) => &earlier[place.clone()],
                None => &[],
            });
            // SAFETY: the caller vouches for the states.
            unsafe { step.run(self.level, (descriptor, row), [a, b], spare, output) };
        }
    }
}

fn pairwise(out: &mut [f32], a: &[f32], b: &[f32], join: impl Fn(f32, f32) -> f32) {
    out.iter_mut().zip(a).zip(b).for_each(|((out, &a), &b)| *out = join(a, b));
}

impl Step {
    /// # Safety
    /// Nothing moves the row's sequence's states on meanwhile.
    unsafe fn run(
        &self,
        level: Level,
        (step, row): (&Descriptor, usize),
        [a, b]: [&[f32]; 2],
        spare: &mut [f32],
        out: &mut [f32],
    ) {
        let gains = &self.gains[..];
        match self.op {
            RowOp::Add => pairwise(out, a, b, |a, b| a + b),
            RowOp::Mul => pairwise(out, a, b, |a, b| a * b),
            RowOp::Concat => {
                let (first, second) = out.split_at_mut(a.len());
                first.copy_from_slice(a);
                second.copy_from_slice(b);
            }
            RowOp::Scale(factor) => pairwise(out, a, a, |a, _| a * factor),
            RowOp::Bias(_) => pairwise(out, a, gains, |a, bias| a + bias),
            RowOp::Gain(_) if gains.len() == 1 => pairwise(out, a, a, |a, _| a * gains[0]),
            RowOp::Gain(_) => (out.chunks_mut(gains.len()).zip(a.chunks(gains.len())))
                .for_each(|(out, a)| pairwise(out, a, gains, |a, gain| a * gain)),
            RowOp::Activate(activation) => {
                out.copy_from_slice(a);
                cpu::activate(level, activation_kernel(activation), out);
            }
            RowOp::AddEmbedding(_, lookup) => {
                let index = match lookup {
                    Lookup::Position { first } => first + step.rows[row].position as usize,
                    Lookup::TokenType => step.rows[row].token_type(),
                };
                pairwise(out, a, &gains[span(index, a.len())], |a, embedding| a + embedding);
            }
            RowOp::RmsNorm(norm) | RowOp::LayerNorm(norm) => {
                let normalize = if let RowOp::LayerNorm(_) = self.op { cpu::layer_norm } else { cpu::normalize };
                for ((out, a), gains) in
                    out.chunks_mut(norm.run).zip(a.chunks(norm.run)).zip(gains.chunks(norm.run).cycle())
                {
                    normalize(level, a, gains, norm.epsilon, out);
                }
            }
            RowOp::Rope(rope) => {
                out.copy_from_slice(a);
                for head in out.chunks_mut(rope.head_dim) {
                    rotate(head, step.turns(self.rotations, row).iter().copied(), Some(rope), 1.0);
                }
            }
            RowOp::L2Clip { run, limit } => {
                for (out, a) in out.chunks_mut(run).zip(a.chunks(run)) {
                    let factor = scalar::clip_factor(a, limit);
                    pairwise(out, a, a, |a, _| a * factor);
                }
            }
            RowOp::LogScale { floor, alpha } => {
                let factor = scalar::log_scale(step.rows[row].position, floor, alpha);
                pairwise(out, a, a, |a, _| a * factor);
            }
            RowOp::AttentionPool(_) => scalar::attention_pool(a, gains, out),
            RowOp::Convolve(_) | RowOp::Compress(_) => {
                let first = step.run_of(row).start;
                // SAFETY: the caller vouches for the state.
                unsafe {
                    match self.history.as_ref().expect("it has one") {
                        History::Convolver(convolver) => convolver.convolve(step, 0, [first, row], b, out),
                        History::Pool(pool) => pool.pool(step, [first, row], &mut spare[..2 * out.len()], out),
                    }
                }
            }
            RowOp::Mix { run } => {
                let columns = out.len() / run;
                out.fill(0.0);
                for (column, out) in out.chunks_mut(run).enumerate() {
                    cpu::add_weighted(level, b[column..].iter().copied().step_by(columns).zip(a.chunks(run)), out);
                }
            }
            RowOp::Sinkhorn { iterations, epsilon, .. } => {
                out.copy_from_slice(a);
                scalar::sinkhorn(out, iterations, epsilon);
            }
            RowOp::Slice { run, first, len } => {
                out.chunks_mut(len).zip(a.chunks(run)).for_each(|(out, a)| out.copy_from_slice(&a[first..][..len]));
            }
            RowOp::Repeat { run: 1, times } => out.chunks_mut(times).zip(a).for_each(|(out, &a)| out.fill(a)),
            RowOp::Repeat { run, times } => (out.chunks_mut(run * times).zip(a.chunks(run)))
                .for_each(|(out, a)| out.chunks_mut(run).for_each(|out| out.copy_from_slice(a))),
            RowOp::Fold { run: 1, times } => {
                out.iter_mut().zip(a.chunks(times)).for_each(|(out, a)| *out = a.iter().sum())
            }
            RowOp::Fold { run, times } => {
                out.fill(0.0);
                for (out, a) in out.chunks_mut(run).zip(a.chunks(run * times)) {
                    a.chunks(run).for_each(|a| out.iter_mut().zip(a).for_each(|(out, a)| *out += a));
                }
            }
        }
    }
}
