//! Row-wise ops: a run of them is one kernel.

use std::collections::HashMap;

use dwell_circuit::internal::{Lookup, Origin, RowOp, Rowwise};
use dwell_circuit::{EdgeIdx, Node, WeightIdx};
use dwell_kernels::cuda::convolution::store_history;
use dwell_kernels::cuda::rowwise::{MAX_BALANCED, MAX_POOLED, Term, Terms};
use dwell_kernels::gpu::GEMV_ROWS;

use crate::activation::activation_kernel;
use crate::cuda::lowering::{CudaOp, Lowering, Scratch, unsupported};
use crate::{Capacity, Program, Result};

impl CudaOp for Rowwise {
    fn scratch(&self, _: &Program, _: Capacity) -> Scratch {
        Scratch::default()
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        to.rowwise(None, self)
    }
}

impl Lowering<'_> {
    pub(super) fn rowwise(&mut self, part: Option<&str>, rowwise: &Rowwise) -> Result<()> {
        let circuit = &self.bindings.layout.circuit;
        let (mut terms, mut known) = (Terms::default(), HashMap::new());
        for &edge in &rowwise.inputs {
            let (address, width) = (self.float_edge(edge)?, circuit.edge(edge).dim_value as usize);
            known.entry(edge).or_insert_with(|| terms.edge(address, width));
        }
        for node in rowwise.nodes.iter().map(|&node| circuit.node(node)) {
            let term = self.term(&mut terms, &known, node)?;
            known.insert(node.outputs[0], term);
        }
        for &edge in &rowwise.outputs {
            terms.write(known[&edge], self.float_edge(edge)?);
        }
        self.launch_terms(part, terms)?;
        for &(input, state) in if self.has_long_runs() { &rowwise.histories[..] } else { &[] } {
            let kernel = store_history(self.history_shape(state), self.runs());
            self.launch(Some("history"), kernel, &self.history(input, state)?);
        }
        Ok(())
    }

    /// Whether the step's rows could overrun a ring, and so are stored afterwards.
    pub(super) fn has_long_runs(&self) -> bool {
        self.class.has_runs && self.class.rows > GEMV_ROWS
    }

    fn term(&self, terms: &mut Terms, known: &HashMap<EdgeIdx, Term>, node: &Node) -> Result<Term> {
        let (circuit, input) = (&self.bindings.layout.circuit, |index: usize| known[&node.inputs[index]]);
        let vector =
            |terms: &mut Terms, weight: WeightIdx| terms.vector(self.weight(weight), circuit.weight(weight).columns);
        let gain = |terms: &mut Terms, term, gains: WeightIdx| match &circuit.weight(gains).origin {
            Origin::Computed { values, divisors: None } if values.iter().all(|&gain| gain == 1.0) => term,
            _ => {
                let gains = vector(terms, gains);
                terms.mul(term, gains)
            }
        };
        let mode = [self.class.has_runs, !self.has_long_runs()];
        Ok(match RowOp::of(node.op).expect("fusion took it for one") {
            RowOp::Add => terms.add(input(0), input(1)),
            RowOp::Mul => terms.mul(input(0), input(1)),
            RowOp::Concat => terms.concat(input(0), input(1)),
            RowOp::Scale(factor) => terms.scale(input(0), factor),
            RowOp::Bias(bias) => {
                let bias = vector(terms, bias);
                terms.add(input(0), bias)
            }
            RowOp::Rope(rope) => {
                let (frequencies, (head, _)) =
                    (vector(terms, rope.frequencies), self.heads(rope.head_dim, Some(rope), [None; 3]));
                terms.rotate(input(0), frequencies, head, rope.magnitude)
            }
            RowOp::Mix { run } => terms.mix(input(0), input(1), run),
            RowOp::Sinkhorn { size: ..=MAX_BALANCED, iterations, epsilon } => {
                terms.sinkhorn(input(0), iterations, epsilon)
            }
            RowOp::Sinkhorn { .. } => {
                return Err(unsupported(format_args!("more than {MAX_BALANCED} residual streams")));
            }
            RowOp::Compress(compressor) => {
                let [values, gates] = [0, 1].map(|index| self.history(node.inputs[index], compressor.states[index]));
                let rows = (self.history_shape(compressor.states[0]), [values?, gates?]);
                terms.compress(rows, self.weight(compressor.position_bias), compressor.group, mode)
            }
            RowOp::Gain(gains) => gain(terms, input(0), gains),
            RowOp::Activate(function) => terms.activate(input(0), activation_kernel(function)),
            RowOp::RmsNorm(norm) => {
                let unit = terms.normalize(input(0), norm.run, norm.epsilon);
                gain(terms, unit, norm.weight)
            }
            RowOp::LayerNorm(norm) => {
                let centred = terms.centre(input(0), norm.run);
                let unit = terms.normalize(centred, norm.run, norm.epsilon);
                gain(terms, unit, norm.weight)
            }
            RowOp::AddEmbedding(table, lookup) => {
                let (table, width) = (self.weight(table), circuit.weight(table).columns);
                let embedding = match lookup {
                    Lookup::Position { first } => terms.position_row(table + (4 * first * width) as u64, width),
                    Lookup::TokenType => terms.type_row(table, width),
                };
                terms.add(input(0), embedding)
            }
            RowOp::Slice { run, first, len } => terms.slice(input(0), run, first, len),
            RowOp::Repeat { run, times } => terms.repeat(input(0), run, times),
            RowOp::Fold { run, times } => terms.fold(input(0), run, times),
            RowOp::L2Clip { run, limit } => terms.clip(input(0), run, limit),
            RowOp::LogScale { floor, alpha } => terms.log_scale(input(0), floor, alpha),
            RowOp::AttentionPool(query) => {
                let run = circuit.weight(query).columns;
                if circuit.width(node.inputs[0]) > MAX_POOLED * run {
                    return Err(unsupported(format_args!("attention over more than {MAX_POOLED} runs of a row")));
                }
                terms.attention_pool(input(0), self.weight(query), run)
            }
            RowOp::Convolve(convolution) => {
                let rows = (self.convolution(convolution), self.history(node.inputs[0], convolution.state)?);
                let (taps, dynamic) = (self.weight(convolution.taps), (node.inputs.len() > 1).then(|| input(1)));
                let sum = terms.convolve(rows, taps, dynamic, mode);
                convolution.bias.map(|bias| vector(terms, bias)).map_or(sum, |bias| terms.add(sum, bias))
            }
        })
    }

    pub(super) fn launch_terms(&mut self, part: Option<&str>, terms: Terms) -> Result<()> {
        let too_many = || unsupported(format_args!("so many row-wise ops in a row as {} has", self.label));
        let (kernel, args) = terms.finish(self.step(), self.class.rows, self.target).ok_or_else(too_many)?;
        self.launch(part, kernel, &args);
        Ok(())
    }
}
