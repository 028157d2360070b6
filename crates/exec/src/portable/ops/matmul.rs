//! Matrix products: what all have in common, and the dense ones.

use dwell_circuit::internal::{Input, Project};
use dwell_circuit::{EdgeIdx, WeightIdx};
use dwell_kernels::gpu::GEMV_ROWS;
use dwell_kernels::portable::matrix::{Matrices, STRIP_ROWS};
use dwell_kernels::portable::wgsl::{BASE, MATMUL, OFFLOAD};
use dwell_kernels::portable::{Kernel, Span};

use crate::Result;
use crate::portable::lowering::{Lowering, PortableOp, Region};

/// The rows and the items of a GEMM's tile.
pub(super) const TILE: usize = 64;
/// The most products of one launch.
const MAX_PRODUCTS: usize = 3;

/// What is multiplied.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub(super) edge: EdgeIdx,
    /// Its gains and its epsilon.
    norm: Option<(WeightIdx, f32)>,
    selected: bool,
    heads: usize,
    routing: Option<Routing>,
    /// Of the slots of offloaded experts.
    part: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Routing {
    /// The edge of choices.
    pub(super) experts: EdgeIdx,
    pub(super) top_k: usize,
    /// How many there are to choose from.
    pub(super) count: usize,
    /// Whether the input has a row for each choice, as a down projection's does.
    pub(super) is_down: bool,
    /// With these, a GEMV sums a row's choices.
    pub(super) shares: Option<EdgeIdx>,
}

impl Routing {
    /// Of a GEMM, however so many rows choose.
    pub(super) fn most_tiles(self, rows: usize) -> usize {
        (rows * self.top_k / TILE + self.count).min(rows * self.top_k)
    }
}

impl Operand {
    pub(super) fn plain(edge: EdgeIdx, routing: Option<Routing>) -> Self {
        Self { edge, norm: None, selected: false, heads: 1, routing, part: 0 }
    }

    pub(super) fn of(Input { edge, norm, selected, .. }: Input, routing: Option<Routing>) -> Self {
        Self { norm: norm.map(|norm| (norm.weight, norm.epsilon)), selected, ..Self::plain(edge, routing) }
    }
}

/// `output = residual + sigmoid(logit) * scale * soft_cap(weight x + bias)`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub(super) weight: WeightIdx,
    pub(super) height: usize,
    pub(super) bias: Option<WeightIdx>,
    pub(super) cap: Option<f32>,
    pub(super) scale: f32,
    pub(super) logit: Option<EdgeIdx>,
    pub(super) residual: Option<Span>,
    pub(super) output: Span,
}

impl PortableOp for Project {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let program = to.bindings.program;
        for (input, products) in self.by_input() {
            let describe = |product: &dwell_circuit::internal::Product| {
                let plain = to.product(product.weight, to.edge(product.output));
                let is_logits = program.circuit.edge(product.output).binds.is_some();
                Product {
                    height: if is_logits { program.logit_count(to.class.kind) } else { plain.height },
                    bias: product.bias,
                    cap: product.cap,
                    scale: product.scale,
                    residual: product.residual.map(|edge| to.edge(edge)),
                    ..plain
                }
            };
            for products in Vec::from_iter(products.iter().map(describe)).chunks(MAX_PRODUCTS) {
                to.project(None, Operand { heads: self.heads, ..Operand::of(input, None) }, products)?;
            }
        }
        Ok(())
    }
}

impl Lowering<'_> {
    pub(super) fn product(&self, weight: WeightIdx, output: Span) -> Product {
        let height = self.bindings.program.weight(weight).rows;
        Product { weight, height, bias: None, cap: None, scale: 1.0, logit: None, residual: None, output }
    }

    /// A GEMV or a GEMM by these weights, which still lacks its stage. It also gives the rows of a tile, whose count
    /// belongs in the grid's y.
    pub(super) fn matmul(&self, operand: Operand, weights: &[WeightIdx], paired: bool) -> Result<(Kernel, usize)> {
        let Operand { edge, norm, selected, heads, routing, part } = operand;
        let (rows, width) = (if selected { self.class.outputs } else { self.class.rows }, self.width(edge) / heads);
        let (top_k, shares) = (routing.map_or(1, |it| it.top_k), routing.and_then(|it| it.shares));
        let mut kernel = self.kernel();
        let slots = self.slots(weights[0]);
        for (number, &weight) in weights.iter().enumerate() {
            Matrices { slots: slots.map(|slots| slots.part(part, weight)), ..self.matrices(weight)? }
                .add_to(&mut kernel, number);
        }
        match slots {
            Some(slots) => slots
                .add_to(&mut kernel)
                .include(OFFLOAD, "in slots")
                .read("table", "vec2u", slots.table)
                .value("part", part),
            None => kernel.include(MATMUL, "in place"),
        };
        kernel.include(BASE, "activations").include(MATMUL, "").read("input", "vec4f", self.edge(edge));
        kernel.optional("gains", "vec4f", norm.map(|norm| self.vector(norm.0)));
        kernel
            .constant("EPSILON", norm.map_or(0.0, |norm| norm.1))
            .constants([("SELECTED", selected), ("PAIRED", paired)]);
        kernel.constants([("WIDTH", self.in_quads(width)?), ("HEADS", heads), ("TOP_K", top_k)]);
        kernel.constant("ITEMS_PER_INPUT", if routing.is_some_and(|it| it.is_down) { 1 } else { top_k });
        if rows > GEMV_ROWS {
            let [order, tiles] = [Region::Order, Region::Tiles].map(|region| routing.map(|_| self.scratch(region)));
            kernel.include(MATMUL, "gemm").optional("order", "u32", order).optional("tiles", "vec4u", tiles);
            kernel.shape([routing.map_or(rows.div_ceil(TILE), |it| it.most_tiles(rows)), 0, heads], 256);
            return Ok((kernel, TILE));
        }
        let slots = if shares.is_some() { top_k } else { 1 };
        kernel.include(MATMUL, "gemv").constant("SLOTS", slots);
        kernel.optional("experts", "u32", routing.map(|it| self.edge(it.experts)));
        kernel.optional("shares", "f32", shares.map(|edge| self.edge(edge)));
        let slices = (slots * width).div_ceil(128).next_power_of_two().clamp(2, 16);
        kernel.shape([rows * top_k / slots, 0, heads], slices * STRIP_ROWS);
        Ok((kernel, STRIP_ROWS))
    }

    /// Calls `multiply` once or, if a weight's experts are offloaded, for each part of their slots.
    pub(super) fn for_each_part(
        &mut self,
        weight: WeightIdx,
        operand: Operand,
        multiply: impl Fn(&mut Self, Operand) -> Result<()>,
    ) -> Result<()> {
        let Some(slots) = self.slots(weight) else { return multiply(self, operand) };
        let first = self.launches.len();
        (0..slots.parts.count).try_for_each(|part| multiply(self, Operand { part, ..operand }))?;
        self.launches[first..].iter_mut().for_each(|launch| launch.experts_of = Some(self.stage));
        Ok(())
    }

    pub(super) fn project(&mut self, part: Option<&str>, operand: Operand, products: &[Product]) -> Result<()> {
        let (mut kernel, tile) = self.matmul(operand, &Vec::from_iter(products.iter().map(|it| it.weight)), false)?;
        let mut firsts = [usize::MAX; MAX_PRODUCTS];
        for (number, product) in products.iter().enumerate() {
            firsts[number] = kernel.grid[1];
            kernel.grid[1] += product.height.div_ceil(tile);
            let (name, adds) = (|name: &str| format!("{name}{number}"), product.residual == Some(product.output));
            kernel.instance(MATMUL, "product", &[("#", &name(""))]).write(&name("output"), "f32", product.output);
            kernel.constant(&name("HEIGHT"), product.height).constant(&name("ADDS"), adds);
            kernel.constant(&name("CAP"), product.cap.unwrap_or(0.0)).constant(&name("SCALE"), product.scale);
            kernel.optional(&name("bias"), "f32", product.bias.map(|bias| self.vector(bias)));
            kernel.optional(&name("logits"), "f32", product.logit.map(|edge| self.edge(edge)));
            kernel.optional(&name("residual"), "f32", product.residual.filter(|_| !adds));
        }
        let [second, last] = [1, 2].map(|number| (products.len() - 1).min(number).to_string());
        kernel.instance(MATMUL, "project", &[("$second", &second), ("$last", &last)]);
        kernel.constants([("PRODUCTS", products.len()), ("FIRST_TILE1", firsts[1]), ("FIRST_TILE2", firsts[2])]);
        self.launch(part, kernel)
    }
}
