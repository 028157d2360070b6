//! Runs a circuit's nodes one at a time, through the scalar kernels.

use std::mem::take;

use dwell_circuit::internal::{Lookup, Op, Scoring, Swiglu};
use dwell_circuit::{EdgeIdx, Node, WeightIdx};
use dwell_kernels::scalar::{self, Groups};

use super::sequence::{Place, turn};
use super::states::States;
use crate::activation::activation_kernel;
use crate::{Program, Step, Weight};

/// Every edge's values and every state, all `f32`. Buffers grow to what a step needs and are then reused.
pub(crate) struct Interpreter {
    /// By edge. Numbers of experts and groups are held as floats too.
    pub(crate) values: Vec<Vec<f32>>,
    pub(crate) states: States,
    /// By weight, the values of those that are vectors.
    vectors: Vec<Vec<f32>>,
    chosen: Vec<u32>,
    gathered: Vec<f32>,
    products: Vec<f32>,
}

impl Interpreter {
    pub(crate) fn new(program: &Program, page_tables: Vec<Vec<u32>>) -> Self {
        let weights = program.weights.iter().zip(program.circuit.weights());
        Self {
            values: vec![Vec::new(); program.circuit.edges().len()],
            states: States::new(program.circuit.states(), page_tables),
            vectors: weights
                .map(|(weight, declared)| if declared.is_vector { weight.vector() } else { Vec::new() })
                .collect(),
            chosen: Vec::new(),
            gathered: Vec::new(),
            products: Vec::new(),
        }
    }

    /// Computes a node's outputs from the values of its inputs.
    pub(crate) fn run(&mut self, program: &Program, node: &Node, step: Step<'_>) {
        let output = node.outputs[0];
        let width = program.circuit.edge(output).dim_value as usize;
        let mut out = take(&mut self.values[output.0]);
        out.clear();
        out.resize(height(program, output, step) * width, 0.0);

        let input = |index: usize| self.values[node.inputs[index].0].as_slice();
        let vector = |weight: WeightIdx| self.vectors[weight.0].as_slice();
        let pairs = || input(0).iter().zip(input(1));
        match node.op {
            Op::Embed(table) => {
                for (row, out) in step.rows.iter().zip(out.chunks_exact_mut(width)) {
                    program.weight(table).read_row(row.token_id(), out);
                }
            }
            Op::RmsNorm(norm) => {
                out.copy_from_slice(input(0));
                scalar::rms_norm(&mut out, vector(norm.weight), norm.run, norm.epsilon);
            }
            Op::LayerNorm(norm) => {
                out.copy_from_slice(input(0));
                scalar::layer_norm(&mut out, vector(norm.weight), norm.run, norm.epsilon);
            }
            Op::AddEmbedding(table, lookup) => {
                out.copy_from_slice(input(0));
                for (row, out) in step.rows.iter().zip(out.chunks_exact_mut(width)) {
                    let index = match lookup {
                        Lookup::Position { first } => first + row.position as usize,
                        Lookup::TokenType => row.token_type(),
                    };
                    scalar::add_scaled(out, &vector(table)[index * width..], 1.0);
                }
            }
            Op::MatMul(weight) => scalar::matmul(program.weight(weight).matrix(0), input(0), &mut out),
            Op::HeadMatMul(weight) => {
                let weight = program.weight(weight);
                for (index, (x, out)) in input(0).chunks(weight.columns).zip(out.chunks_mut(weight.rows)).enumerate() {
                    scalar::matmul(weight.matrix(index % weight.matrices.len()), x, out);
                }
            }
            Op::Rope(rope) => {
                out.copy_from_slice(input(0));
                for (row, out) in step.rows.iter().zip(out.chunks_exact_mut(width)) {
                    turn(out, row.position as usize, rope, vector(rope.frequencies));
                }
            }
            Op::Attention(attention) => {
                let last = node.inputs.len() - 1;
                let group = match program.circuit.edge(node.inputs[last]).producer.map(|by| program.circuit.node(by).op)
                {
                    Some(Op::Index(indexer)) if attention.sparse => Some(indexer.group),
                    _ => None,
                };
                self.store(program, node, step);
                self.each_row(program, node, step, &mut out, |place, inputs, out| {
                    place.attend(attention, inputs[0], attention.optional_edges(inputs), group, out);
                });
            }
            Op::BidirectionalAttention { head_dim, scale } => {
                for (index, out) in out.chunks_exact_mut(head_dim).enumerate() {
                    let (row, column) = (index * head_dim / width, index * head_dim % width);
                    let head = |edge: usize, row: usize| &input(edge)[row * width + column..][..head_dim];
                    let seen =
                        sequence_of(step, row).map(|at| (scale * scalar::dot(head(0, row), head(1, at)), head(2, at)));
                    scalar::attend(seen, f32::NEG_INFINITY, out);
                }
            }
            Op::Index(indexer) => {
                self.store(program, node, step);
                let mut gathered = take(&mut self.gathered);
                self.each_row(program, node, step, &mut out, |place, inputs, out| {
                    place.index(indexer, inputs[0], inputs[2], &mut gathered, out)
                });
                self.gathered = gathered;
            }
            Op::Compress(compressor) => {
                self.each_row(program, node, step, &mut out, |mut place, [values, gates, ..], out| {
                    place.compress(compressor, [values, gates], out)
                });
            }
            Op::Convolve(convolution) => {
                self.each_row(program, node, step, &mut out, |mut place, inputs, out| {
                    place.convolve(convolution, inputs[0], inputs[1], out)
                });
            }
            Op::Delta(rule) => {
                self.each_row(program, node, step, &mut out, |mut place, [a, b, c, ..], out| {
                    place.delta(rule, [a, b, c], out)
                });
            }
            Op::Ngrams(ngrams) => {
                self.each_row(program, node, step, &mut out, |mut place, _, out| place.ngrams(ngrams, out))
            }
            Op::StoreHidden(state) => {
                out.copy_from_slice(input(0));
                for (index, hidden) in out.chunks_exact(width).enumerate() {
                    let row = if program.circuit.is_selected(output) { step.outputs[index] as usize } else { index };
                    self.states.entry_mut(state, &step.rows[row]).copy_from_slice(hidden);
                }
            }
            Op::LoadHidden(state, back) => {
                for (row, out) in step.rows.iter().zip(out.chunks_exact_mut(width)) {
                    if let Some(position) = row.position.checked_sub(back) {
                        out.copy_from_slice(self.states.entry(state, row, position as usize));
                    }
                }
            }
            Op::Concat => {
                let [a, b] = [0, 1].map(|index| input(index).chunks(program.circuit.width(node.inputs[index])));
                fill(&mut out, a.zip(b).flat_map(|(a, b)| a.iter().chain(b)).copied());
            }
            Op::Add => fill(&mut out, pairs().map(|(a, b)| a + b)),
            Op::Mul => fill(&mut out, pairs().map(|(a, b)| a * b)),
            Op::Scale(factor) => fill(&mut out, input(0).iter().map(|x| x * factor)),
            Op::Bias(bias) => fill(&mut out, input(0).iter().zip(vector(bias).iter().cycle()).map(|(x, b)| x + b)),
            Op::Gain(gains) => fill(&mut out, input(0).iter().zip(vector(gains).iter().cycle()).map(|(x, g)| x * g)),
            Op::Activate(function) => {
                fill(&mut out, input(0).iter().map(|&x| scalar::activate(activation_kernel(function), x)))
            }
            Op::Swiglu(Swiglu::Clamped { alpha, limit, offset }) => {
                fill(&mut out, pairs().map(|(&gate, &up)| scalar::clamped_swiglu(gate, up, [alpha, limit, offset])));
            }
            Op::Swiglu(Swiglu::Capped { gate, up }) => {
                let join = |(&g, &u)| scalar::soft_cap(g, gate) * scalar::sigmoid(g) * scalar::soft_cap(u, up);
                fill(&mut out, pairs().map(join));
            }
            Op::L2Clip { run, limit } => {
                for (x, out) in input(0).chunks(run).zip(out.chunks_mut(run)) {
                    scalar::add_scaled(out, x, scalar::clip_factor(x, limit));
                }
            }
            Op::LogScale { floor, alpha } => {
                for ((x, out), row) in input(0).chunks(width).zip(out.chunks_mut(width)).zip(step.rows) {
                    scalar::add_scaled(out, x, scalar::log_scale(row.position, floor, alpha));
                }
            }
            Op::AttentionPool(query) => {
                for (x, out) in input(0).chunks(program.circuit.width(node.inputs[0])).zip(out.chunks_mut(width)) {
                    scalar::attention_pool(x, vector(query), out);
                }
            }
            Op::Mix { run } => {
                let [rows, matrices] =
                    [0, 1].map(|index| input(index).chunks(program.circuit.width(node.inputs[index])));
                for ((x, matrix), out) in rows.zip(matrices).zip(out.chunks_mut(width)) {
                    for (x, weights) in x.chunks(run).zip(matrix.chunks(width / run)) {
                        out.chunks_mut(run).zip(weights).for_each(|(out, &weight)| scalar::add_scaled(out, x, weight));
                    }
                }
            }
            Op::Sinkhorn { iterations, epsilon, .. } => {
                out.copy_from_slice(input(0));
                out.chunks_mut(width).for_each(|matrix| scalar::sinkhorn(matrix, iterations, epsilon));
            }
            Op::Slice { run, first, len } => {
                fill(&mut out, input(0).chunks(run).flat_map(|x| &x[first..][..len]).copied())
            }
            Op::Repeat { run, times } => {
                fill(&mut out, input(0).chunks(run).flat_map(|x| x.iter().cycle().take(run * times)).copied());
            }
            Op::Fold { run, times } => {
                for (index, x) in input(0).chunks(run).enumerate() {
                    scalar::add_scaled(&mut out[index / times * run..][..run], x, 1.0);
                }
            }
            Op::Route { top_k, normalize, scoring } => self.route(program, node, top_k, normalize, scoring, &mut out),
            Op::ExpertMatMul(weight) => self.multiply_by_experts(program.weight(weight), node, &mut out),
            Op::ExpertBias(biases) => {
                out.copy_from_slice(input(0));
                for (out, &expert) in out.chunks_exact_mut(width).zip(input(1)) {
                    scalar::add_scaled(out, vector(biases).chunks(width).nth(expert as usize).unwrap_or(&[]), 1.0);
                }
            }
            Op::WeightedSum => {
                let top_k = program.circuit.rows(node.inputs[0], 1);
                for (index, (product, &share)) in input(0).chunks_exact(width).zip(input(1)).enumerate() {
                    scalar::add_scaled(&mut out[index / top_k * width..][..width], product, share);
                }
            }
            Op::Select => {
                fill(
                    &mut out,
                    step.outputs.iter().flat_map(|&row| &input(0)[row as usize * width..][..width]).copied(),
                );
            }
            Op::MeanPool => {
                for (&row, out) in step.outputs.iter().zip(out.chunks_exact_mut(width)) {
                    let rows = sequence_of(step, row as usize);
                    let share = 1.0 / rows.clone().count() as f32;
                    rows.for_each(|at| scalar::add_scaled(out, &input(0)[at * width..], share));
                }
            }
        }
        self.values[output.0] = out;
    }

    /// Keeps the keys and values of attention, or the keys of an index. Their queries are not needed for it.
    pub(crate) fn store(&mut self, program: &Program, node: &Node, step: Step<'_>) {
        for (at, row) in step.rows.iter().enumerate() {
            let input = |index: usize| row_of(program, &self.values, node.inputs[index], at);
            let mut place = Place { program, states: &mut self.states, vectors: &self.vectors, row };
            match node.op {
                Op::Attention(attention) if attention.stores => {
                    let [.., compressed, _] = attention.optional_edges(0..);
                    let key = if attention.shared_kv { &[] } else { input(1) };
                    place.store(attention, key, input(attention.value_input()), compressed.map(input));
                }
                Op::Index(indexer) => place.store_index_key(indexer, input(1)),
                Op::Attention(_) => {}
                other => unreachable!("{} stores nothing apart from its results", other.name()),
            }
        }
    }

    /// For an op with a state: calls `run` with each row's place in its sequence, its inputs and its output.
    fn each_row(
        &mut self,
        program: &Program,
        node: &Node,
        step: Step<'_>,
        out: &mut [f32],
        mut run: impl FnMut(Place<'_>, [&[f32]; 5], &mut [f32]),
    ) {
        for (at, (row, out)) in step.rows.iter().zip(out.chunks_exact_mut(out.len() / step.rows.len())).enumerate() {
            let input = |index| node.inputs.get(index).map_or(&[][..], |&edge| row_of(program, &self.values, edge, at));
            run(
                Place { program, states: &mut self.states, vectors: &self.vectors, row },
                std::array::from_fn(input),
                out,
            );
        }
    }

    fn route(
        &mut self,
        program: &Program,
        node: &Node,
        top_k: usize,
        normalize: bool,
        scoring: Scoring,
        experts: &mut [f32],
    ) {
        let [bias, factors] =
            [scoring.bias, scoring.factors].map(|weight| weight.map_or(&[][..], |weight| &self.vectors[weight.0]));
        let mut shares = take(&mut self.values[node.outputs[1].0]);
        shares.resize(experts.len(), 0.0);
        self.chosen.resize(experts.len(), 0);
        let logits =
            self.values[node.inputs[0].0].chunks_exact(program.circuit.edge(node.inputs[0]).dim_value as usize);
        let groups = Groups { count: scoring.groups, top: scoring.top_groups };
        let given = node.inputs.get(1).map(|edge| &self.values[edge.0]);
        self.chosen.iter_mut().zip(given.into_iter().flatten()).for_each(|(chosen, &given)| *chosen = given as u32);
        for (logits, (chosen, shares)) in logits.zip(self.chosen.chunks_mut(top_k).zip(shares.chunks_mut(top_k))) {
            match scoring.function.map(activation_kernel) {
                Some(function) => {
                    if given.is_none() {
                        scalar::route_by_score(logits, function, bias, groups, chosen);
                    }
                    scalar::share_by_score(logits, function, normalize, chosen, shares);
                }
                None => scalar::route(logits, groups, normalize, chosen, shares),
            }
            for (share, &expert) in shares.iter_mut().zip(&*chosen) {
                *share *= scoring.scale * factors.get(expert as usize).unwrap_or(&1.0);
            }
        }
        fill(experts, self.chosen.iter().map(|&expert| expert as f32));
        self.values[node.outputs[1].0] = shares;
    }

    /// Gathers each expert's rows, so that its matrix is expanded once. A row whose expert does not exist gets NaN.
    fn multiply_by_experts(&mut self, weight: &Weight, node: &Node, out: &mut [f32]) {
        let (x, experts) = (&self.values[node.inputs[0].0], &self.values[node.inputs[1].0]);
        out.fill(f32::NAN);
        // Room for every slot, so that whether a step allocates does not depend on its routing.
        for (buffer, width) in [(&mut self.gathered, weight.columns), (&mut self.products, weight.rows)] {
            buffer.clear();
            buffer.reserve(experts.len() * width);
        }
        for expert in 0..weight.matrices.len() {
            let slots = (0..experts.len()).filter(|&slot| experts[slot] == expert as f32);
            // `x` has a row for each slot, or one for all of a token's slots.
            let source = |slot: usize| &x[slot * (x.len() / weight.columns) / experts.len() * weight.columns..];
            self.gathered.clear();
            self.gathered.extend(slots.clone().flat_map(|slot| &source(slot)[..weight.columns]));
            self.products.resize(slots.clone().count() * weight.rows, 0.0);
            scalar::matmul(weight.matrix(expert), &self.gathered, &mut self.products);
            for (slot, product) in slots.zip(self.products.chunks_exact(weight.rows)) {
                out[slot * weight.rows..][..weight.rows].copy_from_slice(product);
            }
        }
    }
}

/// The rows that an edge has in a step.
pub(crate) fn height(program: &Program, edge: EdgeIdx, step: Step<'_>) -> usize {
    let circuit = &program.circuit;
    circuit.rows(edge, if circuit.is_selected(edge) { step.outputs.len() } else { step.rows.len() })
}

/// The rows of a step that have the same sequence as this one.
fn sequence_of(step: Step<'_>, row: usize) -> impl Iterator<Item = usize> + Clone {
    (0..step.rows.len()).filter(move |&other| step.rows[other].sequence == step.rows[row].sequence)
}

fn row_of<'a>(program: &Program, values: &'a [Vec<f32>], edge: EdgeIdx, row: usize) -> &'a [f32] {
    let width = program.circuit.edge(edge).dim_value as usize;
    &values[edge.0][row * width..][..width]
}

fn fill(out: &mut [f32], values: impl Iterator<Item = f32>) {
    out.iter_mut().zip(values).for_each(|(out, value)| *out = value);
}
