//! The feed-forward block, dense or routed: the router, gate and up, and the experts' down projections.

use dwell_circuit::internal::{Combine, Gate, Gating, Route, SharedDown, Swiglu};
use dwell_kernels::gpu::GEMV_ROWS;
use dwell_kernels::gpu::offload::MAX_EXPERTS;
use dwell_kernels::portable::wgsl::{BASE, MATMUL, OFFLOAD, ROUTE};
use dwell_kernels::portable::{Constant, Span, activate};

use super::matmul::{Operand, Product, Routing};
use crate::activation::activation_kernel;
use crate::portable::lowering::{Lowering, PortableOp, Region, Scratch, unsupported};
use crate::{Capacity, Program, Result};

/// The router has a thread for each choice.
const MAX_TOP_K: usize = 64;

fn routing(gate: &Gate, program: &Program) -> Option<Routing> {
    let count = program.weight(gate.gate).matrices.len();
    gate.route.map(|route| Routing { experts: route.experts, top_k: route.top_k, count, is_down: false, shares: None })
}

fn down_routing(combine: &Combine, program: &Program) -> Routing {
    let count = program.weight(combine.weight).matrices.len();
    Routing { experts: combine.experts, top_k: combine.top_k, count, is_down: true, shares: None }
}

fn grouping_scratch(routing: Routing, rows: usize) -> Scratch {
    Scratch::default().with(Region::Order, 4 * rows * routing.top_k).with(Region::Tiles, 16 * routing.most_tiles(rows))
}

impl PortableOp for Gate {
    fn scratch(&self, program: &Program, capacity: Capacity) -> Scratch {
        routing(self, program).map(|routing| grouping_scratch(routing, capacity.rows)).unwrap_or_default()
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        if let Some((route, routing)) = self.route.zip(routing(self, to.bindings.program)) {
            if self.input.selected {
                return Err(unsupported("experts on selected rows"));
            }
            to.route(route, routing.count)?;
            to.group_by_expert(routing)?;
        }
        self.shared.iter().try_for_each(|shared| to.gate(Some("shared"), shared, Operand::of(shared.input, None)))?;
        let operand = Operand::of(self.input, routing(self, to.bindings.program));
        to.for_each_part(self.gate, operand, |to, operand| to.gate(None, self, operand))
    }
}

impl PortableOp for Combine {
    fn scratch(&self, program: &Program, Capacity { rows, .. }: Capacity) -> Scratch {
        let products = 4 * rows * self.top_k * program.weight(self.weight).rows;
        grouping_scratch(down_routing(self, program), rows).with(Region::Partial, products)
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (routing, height, output) =
            (down_routing(self, to.bindings.program), to.width(self.output), to.edge(self.output));
        let slots = to.slots(self.weight);
        let (part, mut kernel) = if to.class.rows <= GEMV_ROWS && slots.is_none() {
            let operand = Operand::plain(self.input, Some(Routing { shares: Some(self.shares), ..routing }));
            let (mut kernel, tile) = to.matmul(operand, &[self.weight], false)?;
            kernel.instance(MATMUL, "one product", &[("$last", "0")]).grid[1] = height.div_ceil(tile);
            (None, kernel)
        } else {
            let (products, mut kernel) = (to.scratch(Region::Partial), to.kernel());
            // The gate of offloaded experts is the stage before, and its order still stands.
            if slots.is_none() {
                to.group_by_expert(routing)?;
            }
            let (operand, product) = (Operand::plain(self.input, Some(routing)), to.product(self.weight, products));
            to.for_each_part(self.weight, operand, |to, operand| to.project(None, operand, &[product]))?;
            // Only a step that asks has any.
            let rows = to
                .bindings
                .offload
                .filter(|plan| !plan.is_streamed(to.class))
                .map(|_| to.class.rows.min(to.bindings.capacity.rows));
            let sums = slots.zip(rows).map(|(slots, rows)| Span { address: slots.sums(), bytes: 4 * rows * height });
            kernel.include(OFFLOAD, "").optional("cpu_sums", "f32", sums).optional(
                "table",
                "vec2u",
                sums.and(slots).map(|it| it.table),
            );
            kernel.include(MATMUL, "sum").constant("TOP_K", self.top_k).read("products", "f32", products);
            kernel.read("experts", "u32", to.edge(self.experts)).read("shares", "f32", to.edge(self.shares));
            kernel.shape([to.class.rows, height.div_ceil(128), 1], 128);
            (Some("sum"), kernel)
        };
        kernel.include(MATMUL, "combine").constant("HEIGHT", height).constant("SCALE", self.scale);
        kernel.optional("bias", "f32", self.bias.map(|bias| to.vector(bias))).write("output", "f32", output);
        kernel.optional("residual", "f32", self.residual.map(|edge| to.edge(edge)));
        to.launch(part, kernel)?;
        let Some(SharedDown { input, weight, logit, .. }) = self.shared else { return Ok(()) };
        let product = Product { scale: self.scale, logit, residual: Some(output), ..to.product(weight, output) };
        to.project(Some("shared"), Operand::plain(input, None), &[product])
    }
}

/// The expression that joins `gate` and `up`.
fn gating(gate: &Gate) -> String {
    match gate.gating {
        Gating::Plain(function) => activate(activation_kernel(function), "gate") + gate.up.map_or("", |_| " * up"),
        Gating::Swiglu(Swiglu::Clamped { alpha, limit, offset }) => {
            let [alpha, limit, offset] = [alpha, limit, offset].map(|value| value.literal());
            format!(
                "min(gate, {limit}) * sigmoid({alpha} * min(gate, {limit})) * (clamp(up, -{limit}, {limit}) + {offset})"
            )
        }
        Gating::Swiglu(Swiglu::Capped { gate, up }) => {
            format!("soft_cap(gate, {}) * sigmoid(gate) * soft_cap(up, {})", gate.literal(), up.literal())
        }
    }
}

impl Lowering<'_> {
    fn route(&mut self, route: Route, experts: usize) -> Result<()> {
        let Route { top_k, normalize, scoring, .. } = route;
        if top_k > MAX_TOP_K || experts > MAX_EXPERTS {
            return Err(unsupported(format_args!("a choice of {top_k} from {experts} experts")));
        }
        let score = scoring.function.map_or("logit".into(), |function| activate(activation_kernel(function), "logit"));
        let mut kernel = self.kernel();
        kernel.include(BASE, "activations").include(BASE, "ordered").instance(ROUTE, "route", &[("$score", &score)]);
        kernel.constants([
            ("EXPERTS", experts),
            ("TOP_K", top_k),
            ("GROUPS", scoring.groups),
            ("TOP_GROUPS", scoring.top_groups),
        ]);
        kernel
            .constants([("NORMALIZE", normalize), ("SOFTMAX", scoring.function.is_none())])
            .constant("SCALE", scoring.scale);
        kernel.read("logits", "f32", self.edge(route.logits)).optional(
            "given",
            "f32",
            route.given.map(|edge| self.edge(edge)),
        );
        kernel.optional("bias", "f32", scoring.bias.map(|bias| self.vector(bias)));
        kernel.optional("factors", "f32", scoring.factors.map(|factors| self.vector(factors)));
        kernel.write("experts", "u32", self.edge(route.experts)).write("shares", "f32", self.edge(route.shares));
        kernel.shape([self.class.rows, 1, 1], experts.next_power_of_two().clamp(MAX_TOP_K, 256));
        self.launch(Some("route"), kernel)
    }

    /// For a GEMM.
    fn group_by_expert(&mut self, routing: Routing) -> Result<()> {
        if self.class.rows <= GEMV_ROWS {
            return Ok(());
        }
        let mut kernel = self.kernel();
        kernel.include(ROUTE, "group").constants([("EXPERTS", routing.count), ("TOP_K", routing.top_k)]);
        kernel
            .read("experts", "u32", self.edge(routing.experts))
            .value("tile_count", routing.most_tiles(self.class.rows));
        kernel.write("order", "u32", self.scratch(Region::Order)).write("tiles", "vec4u", self.scratch(Region::Tiles));
        kernel.shape([1; 3], 256);
        self.launch(Some("group"), kernel)
    }

    fn gate(&mut self, part: Option<&str>, gate: &Gate, operand: Operand) -> Result<()> {
        let (weights, height) = (Vec::from_iter(gate.weights()), self.width(gate.output));
        let (mut kernel, tile) = self.matmul(operand, &weights, gate.up.is_some())?;
        kernel.instance(MATMUL, "one product", &[("$last", &(weights.len() - 1).to_string())]);
        kernel.instance(MATMUL, "gate", &[("$gating", &gating(gate))]).constant("HEIGHT", height);
        for (name, bias) in ["gate_bias", "up_bias"].into_iter().zip(gate.biases) {
            kernel.optional(name, "f32", bias.map(|bias| self.vector(bias)));
        }
        kernel.write("output", "f32", self.edge(gate.output)).grid[1] = height.div_ceil(tile);
        self.launch(part, kernel)
    }
}
