//! The gated delta net, KDA and Mamba-2. The state is a matrix for each value head, one below the other.

use super::access::Accesses;
use super::arguments::Arguments;
use super::pattern::Match;
use super::shape::{Check, Shape};
use crate::{Activation, Convolution, DeltaRule, EdgeIdx, Norm, Op, Result, State};

/// `output = norm?(delta(silu(convolve(input)), rates, strengths)) * activation(gate)`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeltaNet {
    /// All heads of the queries, keys and values, from their [starts](DeltaRule::starts).
    pub input: EdgeIdx,
    /// Applied to it first.
    pub convolution: Convolution,
    /// One for each value head or, in KDA, for each element of its key.
    pub rates: EdgeIdx,
    /// One for each value head, unless it is Mamba-2.
    pub strengths: Option<EdgeIdx>,
    /// The recurrence.
    pub rule: DeltaRule,
    /// Applied to each head of its result.
    pub norm: Option<Norm>,
    /// As wide as the values.
    pub gate: EdgeIdx,
    /// Applied to the gate.
    pub activation: Activation,
    /// The edge written, as wide as the values.
    pub output: EdgeIdx,
}

pub(super) fn read<'a>(args: &mut Arguments<'a, '_>, texts: [&'a str; 5]) -> Result<DeltaRule> {
    let [rate_bias, decay, key_heads, key_dim, value_dim] = texts;
    let (rate_bias, decay) = (args.weight(rate_bias)?, args.weight(decay)?);
    let (key_heads, key_dim, value_dim) = (args.size(key_heads)?, args.size(key_dim)?, args.size(value_dim)?);
    let value_heads = args.weights.get(decay).columns;
    let state = args.add_state(State::Recurrent { rows: value_heads * key_dim, columns: value_dim });
    Ok(DeltaRule {
        state,
        rate_bias,
        decay,
        skip: None,
        key_heads,
        key_dim,
        value_heads,
        value_dim,
        tiled: false,
        per_channel: false,
        bound: 0.0,
    })
}

pub(super) fn shape(check: &Check<'_>, rule: DeltaRule) -> Result<Shape> {
    let values = rule.value_heads * rule.value_dim;
    check.exactly(0, Shape::rows(2 * rule.key_heads * rule.key_dim + values))?;
    let wanted = format_args!("as many value heads for each of its {} key heads", rule.key_heads);
    check.need(0, rule.value_heads.is_multiple_of(rule.key_heads), wanted)?;
    for (index, width) in (1..check.node.inputs.len()).zip([rule.rates(), rule.value_heads]) {
        check.exactly(index, Shape::rows(width))?;
    }
    check.vectors(rule.rate_bias, 1, rule.rates())?;
    [rule.decay].into_iter().chain(rule.skip).try_for_each(|vector| check.vectors(vector, 1, rule.value_heads))?;
    Ok(Shape::rows(values))
}

impl DeltaNet {
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        found.either_way(output, Op::Mul, |found, normed, opened| {
            let read = if let (Op::RmsNorm(_), &[inner]) = found.peek(normed)? { inner } else { normed };
            let (Op::Delta(rule), &[mixed, rates, ref rest @ ..]) = found.take(read)? else { return None };
            let norm = if read == normed { None } else { Some(found.normed(normed, rule.value_dim).1?) };
            let (Activation::Silu, convolved) = found.activated(mixed)? else { return None };
            let (Op::Convolve(convolution), &[input]) = found.take(convolved)? else { return None };
            let strengths = rest.first().copied();
            let (activation, gate) = found.activated(opened)?;
            Some(Self { input, convolution, rates, strengths, rule, norm, gate, activation, output })
        })
    }

    pub(super) fn accesses(&self) -> Accesses {
        let edges =
            Accesses::new([self.input, self.rates].into_iter().chain(self.strengths).chain([self.gate]), [self.output]);
        Accesses { updates: vec![self.convolution.state, self.rule.state], ..edges }
    }
}
