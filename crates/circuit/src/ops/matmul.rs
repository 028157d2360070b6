//! Dense matrix products.

use super::access::{Accesses, Input};
use super::pattern::{Linear, Match};
use super::shape::{Check, Shape};
use crate::{Activation, Circuit, EdgeIdx, Op, Result, WeightIdx};

/// Products whose inputs are equally wide, and are mostly one and the same.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Project {
    /// The parts of a row that each have a matrix of their own. If there are several, there is one plain product.
    pub heads: usize,
    /// The products, whose matrices may differ in height and format.
    pub products: Vec<Product>,
}

/// `output = residual + scale * soft_cap(weight x + bias)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Product {
    /// What is multiplied.
    pub input: Input,
    /// The matrix.
    pub weight: WeightIdx,
    /// The vector added to the product, if any.
    pub bias: Option<WeightIdx>,
    /// The bound of a [soft cap](Activation::SoftCap), if there is one.
    pub cap: Option<f32>,
    /// The factor on the product.
    pub scale: f32,
    /// The edge added, if any.
    pub residual: Option<EdgeIdx>,
    /// The edge written.
    pub output: EdgeIdx,
}

pub(super) fn shape(check: &Check<'_>, matrix: WeightIdx) -> Result<Shape> {
    let matrix = check.weight(matrix, false, false)?;
    Ok(check.exactly(0, check.input(0).with_width(matrix.columns))?.with_width(matrix.rows))
}

pub(super) fn heads_shape(check: &Check<'_>, matrices: WeightIdx) -> Result<Shape> {
    let matrices = check.weight(matrices, false, true)?;
    let heads = matrices.experts.unwrap_or(1);
    Ok(check.exactly(0, Shape::rows(heads * matrices.columns))?.with_width(heads * matrices.rows))
}

impl Project {
    pub(super) fn fuse(found: &mut Match<'_>, output: EdgeIdx) -> Option<Self> {
        if let (Op::HeadMatMul(weight), &[edge]) = found.peek(output)? {
            found.take(output);
            let (input, heads) = (Input { edge, norm: None, selected: false }, found.circuit.weight(weight).experts?);
            let products = vec![Product { input, weight, bias: None, cap: None, scale: 1.0, residual: None, output }];
            return Some(Self { heads, products });
        }
        let (edge, scale, residual) = found.finished(output);
        let capped = found.attempt(|found| match found.activated(edge)? {
            (Activation::SoftCap(cap), inner) => Some((inner, Some(cap))),
            _ => None,
        });
        let (edge, cap) = capped.unwrap_or((edge, None));
        let Linear { input, experts: None, weight, bias } = found.linear(edge)? else { return None };
        let products = vec![Product { input: found.input(input)?, weight, bias, cap, scale, residual, output }];
        Some(Self { heads: 1, products })
    }

    /// Whether the two can be one stage, if neither needs the other's results.
    pub(crate) fn suits(&self, other: &Self, circuit: &Circuit) -> bool {
        let [a, b] = [self, other].map(|project| project.products[0].input);
        self.heads * other.heads == 1 && a.selected == b.selected && circuit.width(a.edge) == circuit.width(b.edge)
    }

    /// Its products, in runs that have the same input.
    pub fn by_input(&self) -> impl Iterator<Item = (Input, &[Product])> {
        self.products.chunk_by(|a, b| a.input == b.input).map(|products| (products[0].input, products))
    }

    pub(super) fn accesses(&self) -> Accesses {
        let residuals = self.products.iter().filter_map(|product| product.residual);
        let edges = Accesses::new(residuals, self.products.iter().map(|product| product.output));
        self.by_input().fold(edges, |accesses, (input, _)| accesses.with_input(input))
    }

    /// After its weights: Q, K and V make `qkv`.
    pub(crate) fn name(&self, circuit: &Circuit) -> String {
        if self.products[0].input.selected {
            return "head".into();
        }
        let ids = self.products.iter().map(|product| &circuit.weight(product.weight).id);
        let names: Vec<_> = ids.filter_map(|id| id.rsplit('.').next()).collect();
        names.join(if names.iter().all(|name| name.len() == 1) { "" } else { "+" }).to_lowercase()
    }
}
