//! Row-wise ops: a run of them is one kernel.

use std::collections::HashMap;

use dwell_circuit::internal::{Convolution, Lookup, Norm, Origin, Pairing, Rope, RowOp, Rowwise, StateIdx};
use dwell_circuit::{EdgeIdx, Node, WeightIdx};
use dwell_kernels::portable::rowwise::{Rotation, Term, Terms};

use crate::Result;
use crate::activation::activation_kernel;
use crate::portable::lowering::{Lowering, PortableOp, unsupported};

/// The workgroup memory for the results of passes, of the 32 KiB that a kernel has.
const PASS_BYTES: usize = 30 << 10;
/// The side of the largest matrix that Sinkhorn's iteration balances.
const MAX_BALANCED: usize = 8;

impl PortableOp for Rowwise {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        to.rowwise(None, self)
    }
}

impl Lowering<'_> {
    pub(super) fn terms(&self) -> Terms {
        Terms::new(self.kernel())
    }

    pub(super) fn launch_terms(&mut self, part: Option<&str>, terms: Terms) -> Result<()> {
        if terms.shared_bytes() > PASS_BYTES {
            return Err(unsupported(format_args!("so many norms in a row as {} has", self.label)));
        }
        self.launch(part, terms.finish(self.class.rows, false))
    }

    pub(super) fn row(&self, terms: &mut Terms, edge: EdgeIdx) -> Term {
        terms.edge(self.edge(edge), self.width(edge))
    }

    /// [`Self::store_histories`] must follow the kernel.
    pub(super) fn history(&self, terms: &mut Terms, edge: EdgeIdx, state: StateIdx) -> Term {
        terms.history(self.edge(edge), self.cache(state), !self.has_long_runs())
    }

    pub(super) fn store_histories(&mut self, histories: &[(EdgeIdx, StateIdx)]) -> Result<()> {
        if histories.is_empty() || !self.has_long_runs() {
            return Ok(());
        }
        let mut terms = self.terms();
        for &(edge, state) in histories {
            let row = self.row(&mut terms, edge);
            terms.store(row, self.cache(state));
        }
        self.launch_terms(Some("history"), terms)
    }

    fn gain(&self, terms: &mut Terms, term: Term, gains: WeightIdx) -> Term {
        match &self.bindings.layout.circuit.weight(gains).origin {
            Origin::Computed { values, divisors: None } if values.iter().all(|&gain| gain == 1.0) => term,
            _ => {
                let gains = terms.vector(self.vector(gains));
                terms.mul(term, gains)
            }
        }
    }

    pub(super) fn bias(&self, terms: &mut Terms, term: Term, bias: WeightIdx) -> Term {
        let bias = terms.vector(self.vector(bias));
        terms.add(term, bias)
    }

    /// A term after any norm, and then any rotation.
    pub(super) fn heads(&self, terms: &mut Terms, mut term: Term, norm: Option<Norm>, rope: Option<Rope>) -> Term {
        if let Some(norm) = norm {
            let unit = terms.normalize(term, norm.run, norm.epsilon);
            term = self.gain(terms, unit, norm.weight);
        }
        let Some(Rope { frequencies, pairing, head_dim: dim, magnitude, offset, .. }) = rope else { return term };
        let (frequencies, adjacent) = (terms.vector(self.vector(frequencies)), pairing == Pairing::Adjacent);
        terms.rotate(term, Rotation { frequencies, dim, adjacent, offset, magnitude })
    }

    pub(super) fn convolve(&self, terms: &mut Terms, edge: EdgeIdx, op: Convolution, dynamic: Option<Term>) -> Term {
        let (past, taps) = (self.history(terms, edge, op.state), terms.vector(self.vector(op.taps)));
        let sum = terms.convolve(past, taps, dynamic, op.dilation);
        op.bias.map_or(sum, |bias| self.bias(terms, sum, bias))
    }

    pub(super) fn rowwise(&mut self, part: Option<&str>, rowwise: &Rowwise) -> Result<()> {
        let (mut terms, mut known) = (self.terms(), HashMap::new());
        for &edge in &rowwise.inputs {
            known.entry(edge).or_insert_with(|| self.row(&mut terms, edge));
        }
        for node in rowwise.nodes.iter().map(|&node| self.bindings.layout.circuit.node(node)) {
            let term = self.term(&mut terms, &known, node)?;
            known.insert(node.outputs[0], term);
        }
        rowwise.outputs.iter().for_each(|edge| terms.write(known[edge], self.edge(*edge)));
        self.launch_terms(part, terms)?;
        self.store_histories(&rowwise.histories)
    }

    fn term(&self, terms: &mut Terms, known: &HashMap<EdgeIdx, Term>, node: &Node) -> Result<Term> {
        let input = |index: usize| known[&node.inputs[index]];
        Ok(match RowOp::of(node.op).expect("fusion took it for one") {
            RowOp::Add => terms.add(input(0), input(1)),
            RowOp::Mul => terms.mul(input(0), input(1)),
            RowOp::Concat => terms.concat(input(0), input(1)),
            RowOp::Scale(factor) => terms.scale(input(0), factor),
            RowOp::Bias(bias) => self.bias(terms, input(0), bias),
            RowOp::Gain(gains) => self.gain(terms, input(0), gains),
            RowOp::Activate(function) => terms.activate(input(0), activation_kernel(function)),
            RowOp::RmsNorm(norm) => self.heads(terms, input(0), Some(norm), None),
            RowOp::LayerNorm(norm) => {
                let centred = terms.centre(input(0), norm.run);
                self.heads(terms, centred, Some(norm), None)
            }
            RowOp::AddEmbedding(table, lookup) => {
                let embedding = match lookup {
                    Lookup::Position { first } => terms.position_row(self.vector(table), input(0).width, first),
                    Lookup::TokenType => terms.type_row(self.vector(table), input(0).width),
                };
                terms.add(input(0), embedding)
            }
            RowOp::Rope(rope) => self.heads(terms, input(0), None, Some(rope)),
            RowOp::L2Clip { run, limit } => terms.clip(input(0), run, limit),
            RowOp::LogScale { floor, alpha } => terms.log_scale(input(0), floor, alpha),
            RowOp::Mix { run } => terms.mix(input(0), input(1), run),
            RowOp::Slice { run, first, len } => terms.slice(input(0), run, first, len),
            RowOp::Repeat { run, times } => terms.repeat(input(0), run, times),
            RowOp::Fold { run, times } => terms.fold(input(0), run, times),
            RowOp::Sinkhorn { size: ..=MAX_BALANCED, iterations, epsilon } => {
                terms.sinkhorn(input(0), iterations, epsilon)
            }
            RowOp::Sinkhorn { .. } => {
                return Err(unsupported(format_args!("more than {MAX_BALANCED} residual streams")));
            }
            RowOp::AttentionPool(query) => {
                let query = terms.vector(self.vector(query));
                terms.attention_pool(input(0), query)
            }
            RowOp::Convolve(op) => self.convolve(terms, node.inputs[0], op, (node.inputs.len() > 1).then(|| input(1))),
            RowOp::Compress(op) => {
                let pasts = [0, 1].map(|index| self.history(terms, node.inputs[index], op.states[index]));
                let biases = terms.vector(self.vector(op.position_bias));
                terms.compress(pasts, biases, op.group, op.spans)
            }
        })
    }
}
