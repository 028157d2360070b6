//! The feed-forward block, dense or a mixture of experts: the router, gate and up, and down.

use super::access::{Accesses, Input};
use super::arguments::Arguments;
use super::pattern::{Linear, Match};
use super::shape::{Check, Shape};
use crate::limits::MAX_EXPERT_GROUPS;
use crate::{Activation, EdgeIdx, Error, Op, Result, Scoring, Swiglu, WeightIdx};

/// How a [`Gate`] joins its two products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// `activation(gate) * up`, or the activation alone where there is no up.
    Plain(Activation),
    /// With bounds on both.
    Swiglu(Swiglu),
}

/// `output = gating(gate x + bias, up x + bias)`: once for each row, or once for each of its chosen experts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gate {
    /// The input of both products.
    pub input: Input,
    /// The matrix whose product passes through the activation.
    pub gate: WeightIdx,
    /// The other matrix, unless the block is ungated.
    pub up: Option<WeightIdx>,
    /// Added to the products with `gate` and `up`. Where there are experts, they have a row for each.
    pub biases: [Option<WeightIdx>; 2],
    /// How the products are joined.
    pub gating: Gating,
    /// How experts are chosen, where the matrices hold several.
    pub route: Option<Route>,
    /// With experts, the first half of one that every row uses. It reads the same edge, perhaps through another norm.
    pub shared: Option<Box<Gate>>,
    /// The edge written.
    pub output: EdgeIdx,
}

/// Chooses each row's experts: the `top_k` best scores in falling order, the lower index first among equals.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Route {
    /// The edge read: one logit for each expert.
    pub logits: EdgeIdx,
    /// An edge of `top_k` distinct numbers a row, from a table of tokens. They are its experts, whatever their scores.
    pub given: Option<EdgeIdx>,
    /// The number of experts that each row uses.
    pub top_k: usize,
    /// Whether the chosen experts' scores are made to sum to one, to be their shares.
    pub normalize: bool,
    /// How logits become scores and shares.
    pub scoring: Scoring,
    /// Written: `n` rows of `top_k` expert numbers, as `I32`.
    pub experts: EdgeIdx,
    /// Written: `n` rows of `top_k` shares.
    pub shares: EdgeIdx,
}

/// `output = residual + scale * sum(share * (weight[expert] x + bias[expert]))`, summed over a row's experts in slot
/// order, and then the shared one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Combine {
    /// The routed edge read.
    pub input: EdgeIdx,
    /// The experts' matrices.
    pub weight: WeightIdx,
    /// A row for each expert, added to its product.
    pub bias: Option<WeightIdx>,
    /// The number of experts that each row uses.
    pub top_k: usize,
    /// Each row's experts, as a [`Route`] wrote them.
    pub experts: EdgeIdx,
    /// Each row's shares, as a [`Route`] wrote them.
    pub shares: EdgeIdx,
    /// The expert that every row uses, if there is one.
    pub shared: Option<SharedDown>,
    /// The factor on the sum.
    pub scale: f32,
    /// The edge added, if any.
    pub residual: Option<EdgeIdx>,
    /// The edge written.
    pub output: EdgeIdx,
}

/// The second half of a shared expert.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SharedDown {
    /// The edge read, of one row a token.
    pub input: EdgeIdx,
    /// The matrix.
    pub weight: WeightIdx,
    /// An edge of one number a row, whose sigmoid is the expert's share. Without it, the share is 1.
    pub logit: Option<EdgeIdx>,
}

pub(super) fn read_scoring(args: &mut Arguments<'_, '_>) -> Result<Scoring> {
    let function = match [args.optional_flag("sigmoid")?, args.optional_flag("sqrt_softplus")?] {
        [true, true] => return Err(Error::Definition("route takes `sigmoid` or `sqrt_softplus`, not both".into())),
        [true, false] => Some(Activation::Sigmoid),
        [false, other] => other.then_some(Activation::SqrtSoftplus),
    };
    let scale = args.option("scale").map_or(Ok(1.0), |scale| args.number(scale))?;
    let bias = if function.is_some() { args.optional_weight("bias")? } else { None };
    let [groups, top_groups] =
        ["groups", "top_groups"].map(|name| args.option(name).map_or(Ok(1), |count| args.count(count)));
    // Files say 0 or 1 where there are none, and may still give the second number.
    let (groups, top_groups) = match (groups?, top_groups?) {
        (..=1, _) => (1, 1),
        counts => counts,
    };
    Ok(Scoring { function, bias, groups, top_groups, factors: args.optional_weight("factors")?, scale })
}

/// Of the experts, and of their shares.
pub(super) fn route_shapes(check: &Check<'_>, top_k: usize, scoring: Scoring) -> Result<Vec<Shape>> {
    let logits = check.input(0);
    scoring.bias.into_iter().chain(scoring.factors).try_for_each(|vector| check.vectors(vector, 1, logits.width))?;
    let fits = logits.height.per_row == 1 && logits.width >= top_k;
    check.need(0, fits, format_args!("n rows of at least {top_k} experts"))?;
    let Scoring { groups, top_groups, .. } = scoring;
    let fits = groups <= MAX_EXPERT_GROUPS.min(logits.width.div_ceil(2))
        && logits.width.is_multiple_of(groups)
        && (top_k..=logits.width).contains(&(logits.width / groups * top_groups));
    let wanted = format_args!(
        "{groups} groups (at most {MAX_EXPERT_GROUPS}) of several experts, of which {top_groups} hold at least {top_k}"
    );
    check.need(0, fits, wanted)?;
    if check.node.inputs.len() > 1 {
        let is_table = matches!(check.producer_op(1), Some(Op::Embed(table)) if check.circuit.weight(table).is_vector);
        let is_plain = scoring.function.is_some() && scoring.bias.is_none() && groups == 1;
        check.need(1, is_table && is_plain, "a table of vectors, and scores with no softmax, bias or groups")?;
        check.exactly(1, logits.with_width(top_k))?;
    }
    Ok(vec![logits.with_width(top_k).integers(), logits.with_width(top_k)])
}

pub(super) fn matmul_shape(check: &Check<'_>, matrices: WeightIdx) -> Result<Shape> {
    let (matrices, x, top_k) = (check.weight(matrices, false, true)?, check.input(0), check.input(1).width);
    check.exactly(1, x.sized(1, top_k).integers())?;
    check.exactly(0, x.sized(if x.height.per_row == 1 { 1 } else { top_k }, matrices.columns))?;
    check.need(1, experts(check) == matrices.experts, format_args!("a choice among the experts of {}", matrices.id))?;
    Ok(x.sized(top_k, matrices.rows))
}

pub(super) fn bias_shape(check: &Check<'_>, biases: WeightIdx) -> Result<Shape> {
    let x = check.input(0);
    check.exactly(1, x.sized(1, x.height.per_row).integers())?;
    check.vectors(biases, experts(check).unwrap_or(0), x.width).map(|()| x)
}

pub(super) fn sum_shape(check: &Check<'_>) -> Result<Shape> {
    let x = check.input(0);
    check.exactly(1, x.sized(1, x.height.per_row)).map(|_| x.sized(1, x.width))
}

/// The number of experts that a route chose the second input from.
fn experts(check: &Check<'_>) -> Option<usize> {
    let route = check.producer(1)?;
    matches!(route.op, Op::Route { .. }).then(|| check.circuit.width(route.inputs[0]))
}

impl Gate {
    /// It, and then the shared expert's half that rides with it, if there is one.
    pub fn with_shared(&self) -> impl Iterator<Item = &Gate> {
        std::iter::once(self).chain(self.shared.as_deref())
    }

    /// Its one or two matrices.
    pub fn weights(&self) -> impl Iterator<Item = WeightIdx> + use<> {
        std::iter::once(self.gate).chain(self.up)
    }

    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        let (gating, gate, up) = match found.take(output)? {
            (Op::Swiglu(swiglu), &[gate, up]) => (Gating::Swiglu(swiglu), gate, Some(up)),
            (Op::Activate(alone @ (Activation::SquaredRelu | Activation::GeluErf)), &[gate]) => {
                (Gating::Plain(alone), gate, None)
            }
            _ => found.either_way(output, Op::Mul, |found, opened, up| {
                found.activated(opened).map(|(activation, gate)| (Gating::Plain(activation), gate, Some(up)))
            })?,
        };
        let (gate, up) = (found.linear(gate)?, up.map_or(Some(None), |up| found.linear(up).map(Some))?);
        if up.is_some_and(|up| (gate.input, gate.experts) != (up.input, up.experts)) {
            return None;
        }
        let mut route = None;
        if let Some(experts) = gate.experts {
            let (Op::Route { top_k, normalize, scoring }, &[logits, ref rest @ ..]) = found.take(experts)? else {
                return None;
            };
            let shares = found.circuit.node(found.circuit.edge(experts).producer?).outputs[1];
            route = Some(Route { logits, given: rest.first().copied(), top_k, normalize, scoring, experts, shares });
        }
        let (input, biases) = (found.input(gate.input)?, [gate.bias, up.and_then(|up| up.bias)]);
        Some(Self { input, gate: gate.weight, up: up.map(|up| up.weight), biases, gating, route, shared: None, output })
    }

    pub(super) fn accesses(&self) -> Accesses {
        let routing = self.route.iter().flat_map(|route| [route.experts, route.shares]);
        let edges = Accesses::new(
            self.route.iter().flat_map(|route| [route.logits].into_iter().chain(route.given)),
            routing.chain(self.with_shared().map(|gate| gate.output)),
        );
        self.with_shared().fold(edges, |accesses, gate| accesses.with_input(gate.input))
    }
}

impl Combine {
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        all_experts(found, output, output).or_else(|| {
            let (edge, scale, residual) = found.finished(output);
            Some(Self { scale, residual, ..all_experts(found, edge, output)? })
        })
    }

    pub(super) fn accesses(&self) -> Accesses {
        let multiplies = [self.input].into_iter().chain(self.shared.map(|shared| shared.input)).collect();
        let optional = self.shared.and_then(|shared| shared.logit).into_iter().chain(self.residual);
        Accesses { multiplies, ..Accesses::new([self.experts, self.shares].into_iter().chain(optional), [self.output]) }
    }
}

/// `weighted_sum(expert_bias?(expert_matmul(x)))`.
fn routed_sum(found: &mut Match<'_>, edge: EdgeIdx, output: EdgeIdx) -> Option<Combine> {
    let (Op::WeightedSum, &[products, shares]) = found.take(edge)? else { return None };
    let Linear { input, experts, weight, bias } = found.linear(products)?;
    let (experts, top_k) = (experts?, found.circuit.width(experts?));
    let combine =
        Combine { input, weight, bias, top_k, experts, shares, shared: None, scale: 1.0, residual: None, output };
    (found.circuit.rows(input, 1) == top_k && !found.circuit.is_selected(input)).then_some(combine)
}

/// A routed sum, alone or plus `matmul(x)` or `weighted_sum(matmul(x), sigmoid(logit))`.
fn all_experts(found: &mut Match<'_>, edge: EdgeIdx, output: EdgeIdx) -> Option<Combine> {
    let with_shared = found.either_way(edge, Op::Add, |found, routed, shared| {
        let (product, logit) = match found.take(shared)? {
            (Op::WeightedSum, &[product, share]) => match found.activated(share)? {
                (Activation::Sigmoid, logit) => (found.take(product)?, Some(logit)),
                _ => return None,
            },
            product => (product, None),
        };
        let (Op::MatMul(weight), &[input]) = product else { return None };
        let shared = Some(SharedDown { input, weight, logit });
        Some(Combine { shared, ..routed_sum(found, routed, output)? }).filter(|_| found.is_whole(input))
    });
    with_shared.or_else(|| found.attempt(|found| routed_sum(found, edge, output)))
}
