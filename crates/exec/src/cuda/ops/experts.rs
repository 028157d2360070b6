//! The feed-forward block, dense or routed: gate and up, and then the experts' down projections.

use bytemuck::Zeroable;
use dwell_circuit::EdgeIdx;
use dwell_circuit::internal::{Combine, Gate, Route, SharedDown, StageKind, Swiglu};
use dwell_formats::Format;
use dwell_kernels::cuda::Gating;
use dwell_kernels::cuda::gemm::{self, ExpertTile, GroupArgs, RouteRowsArgs, Routed, Tiling};
use dwell_kernels::cuda::gemv::{self, GateArgs};
use dwell_kernels::cuda::matmul::{CombineArgs, CombineShape, GateShape, ProductArgs, RouteArgs, RouteShape};
use dwell_kernels::cuda::strips::{self, FetchArgs};
use dwell_kernels::gpu::GEMV_ROWS;
use dwell_kernels::gpu::offload::MAX_EXPERTS;

use super::matmul::{Rows, input_scratch};
use crate::activation::activation_kernel;
use crate::cuda::lowering::{CudaOp, Lowering, Region, Scratch, unsupported};
use crate::{Capacity, Program, Result};

impl CudaOp for Gate {
    fn scratch(&self, program: &Program, capacity: Capacity) -> Scratch {
        input_scratch(program, capacity, self.input.edge, Region::Prepared)
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let ((input, _, rows), shape, args) = to.describe_gate(self)?;
        let target = to.target;
        match (rows, &self.shared) {
            (0, _) => {}
            (..=GEMV_ROWS, None) => {
                to.launch(None, gemv::gate(input, shape, rows, target), &args).reads_experts = self.route.is_some();
            }
            (..=GEMV_ROWS, Some(shared)) => {
                let ((its_input, ..), its_shape, its_args) = to.describe_gate(shared)?;
                let [most, rest] = gemv::divide([(input, shape), (its_input, its_shape)], rows, target);
                to.launch(None, gemv::gate(input, shape, rows, most), &args).reads_experts = true;
                to.launch(Some("shared"), gemv::gate(its_input, its_shape, rows, rest), &its_args).waits = false;
            }
            (_, shared) => {
                shared.iter().try_for_each(|shared| to.gate_gemm(Some("shared"), shared))?;
                to.gate_gemm(None, self)?;
            }
        }
        Ok(())
    }
}

impl CudaOp for Combine {
    fn scratch(&self, program: &Program, capacity: Capacity) -> Scratch {
        let (weight, choices) = (program.weight(self.weight), capacity.rows * self.top_k);
        let routed = Routed { rows: capacity.rows, top_k: self.top_k, experts: weight.matrices.len() };
        let shared = self.shared.map(|shared| input_scratch(program, capacity, shared.input, Region::Prepared));
        (input_scratch(program, capacity, self.input, Region::Partial).max(shared.unwrap_or_default()))
            .with(Region::Products, choices * gemm::product_bytes(weight.rows))
            .with(Region::Order, 4 * choices)
            .with(Region::Tiles, routed.most_tiles() * size_of::<ExpertTile>())
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (weight, rows) = (to.bindings.program.weight(self.weight), to.class.rows);
        // A GEMV takes a shared expert of the same format for one more of them, which saves a kernel.
        let is_alike = |shared: &SharedDown| {
            let (format, input) = (to.bindings.program.weight(shared.weight).format, to.format(shared.input));
            rows <= GEMV_ROWS && format == weight.format && input == Format::F32
        };
        let summed = self.shared.filter(is_alike);
        let shape = CombineShape {
            shared_width: summed.map_or(Ok(0), |shared| to.width(shared.input))?,
            format: weight.format,
            height: to.width(self.output)?,
            width: to.width(self.input)?,
            experts: weight.matrices.len(),
            top_k: self.top_k,
            biased: self.bias.is_some(),
        };
        let args = CombineArgs {
            step: to.step(),
            input: to.float_edge(self.input)?,
            table: to.weight(self.weight),
            bias: to.optional_weight(self.bias),
            experts: to.edge(self.experts),
            shares: to.float_edge(self.shares)?,
            residual: to.optional_edge(self.residual)?,
            output: to.float_edge(self.output)?,
            shared_input: to.optional_edge(summed.map(|shared| shared.input))?,
            shared: to.optional_weight(summed.map(|shared| shared.weight)),
            shared_logits: to.optional_edge(summed.and_then(|shared| shared.logit))?,
            scale: self.scale,
            padding: 0,
        };
        if rows <= GEMV_ROWS {
            let target = to.target;
            let kernel = (gemv::combine(shape, rows, target), [target.processors, 1]);
            to.launch(None, kernel, &args).reads_experts = true;
        } else {
            let routed = Routed { rows, top_k: shape.top_k, experts: shape.experts };
            let (tiling, input) = (Tiling::routed(routed, &[shape.format], to.target), to.rows_of(self.input)?);
            if to.group_by_expert(self.experts, routed, tiling) {
                // Where no gate waits for the tiles, a copy of nothing does.
                to.launch(Some("wait"), strips::fetch_step(1), &FetchArgs::zeroed());
            }
            let (first, output) = (to.launches.len(), to.scratch(Region::Products));
            let mut gemm = to.gemm_input(input, tiling, shape.top_k, Region::Partial);
            gemm.products[0] = ProductArgs { output, ..to.dense(self.weight, 1.0, self.output)? };
            to.launch(None, gemm::experts(input.0, shape, tiling, rows), &gemm);
            to.launches[first..].iter_mut().for_each(|launch| launch.reads_experts = true);
            to.launch(Some("sum"), gemm::sum_experts(shape, rows), &CombineArgs { input: output, ..args });
        }
        if let Some(SharedDown { input, weight, logit, .. }) = self.shared.filter(|_| summed.is_none()) {
            let product = to.dense(weight, self.scale, self.output)?;
            let product = ProductArgs { logits: to.optional_edge(logit)?, residual: product.output, ..product };
            to.multiply(Some("shared"), &[(to.rows_of(input)?, weight, product)]);
        }
        Ok(())
    }
}

impl Lowering<'_> {
    pub(in crate::cuda) fn route(&self, route: Route, experts: usize) -> Result<(RouteShape, RouteArgs)> {
        let Route { top_k, normalize, scoring, .. } = route;
        if top_k > RouteShape::MAX_TOP_K || experts > MAX_EXPERTS {
            return Err(unsupported(format_args!("a choice of {top_k} from {experts} experts")));
        }
        let args = RouteArgs {
            logits: self.float_edge(route.logits)?,
            experts: self.edge(route.experts),
            shares: self.float_edge(route.shares)?,
            bias: route.given.map_or(Ok(self.optional_weight(scoring.bias)), |given| self.float_edge(given))?,
            factors: self.optional_weight(scoring.factors),
            scale: scoring.scale,
            padding: 0,
        };
        let scaled = scoring.factors.is_some() || scoring.scale != 1.0;
        let groups = [scoring.groups, scoring.top_groups];
        let (function, given) = (scoring.function.map(activation_kernel), route.given.is_some());
        Ok((RouteShape { experts, top_k, groups, normalize, function, given, scaled }, args))
    }

    /// False if the rows are grouped already.
    fn group_by_expert(&mut self, edge: EdgeIdx, routed: Routed, tiling: Tiling) -> bool {
        let is_new = self.grouped.replace(edge) != Some(edge);
        if is_new {
            let (kernel, tile_count) = gemm::group_by_expert(routed, tiling);
            let [order, tiles] = [Region::Order, Region::Tiles].map(|region| self.scratch(region));
            let args =
                GroupArgs { step: self.step(), experts: self.edge(edge), order, tiles, tile_count: tile_count as u64 };
            self.launch(Some("group"), kernel, &args);
        }
        is_new
    }

    fn describe_gate(&self, gate: &Gate) -> Result<(Rows, GateShape, GateArgs)> {
        let input = self.input(gate.input)?;
        let weight = self.bindings.program.weight(gate.gate);
        let route = gate.route.map(|route| self.route(route, weight.matrices.len())).transpose()?;
        if route.is_some() && gate.input.selected {
            return Err(unsupported("experts on selected rows"));
        }
        let shape = GateShape {
            gate: weight.format,
            up: gate.up.map(|up| self.bindings.program.weight(up).format),
            height: weight.rows,
            biased: gate.biases.iter().any(Option::is_some),
            gating: match gate.gating {
                dwell_circuit::internal::Gating::Plain(plain) if gate.up.is_none() => {
                    Gating::Ungated(activation_kernel(plain))
                }
                dwell_circuit::internal::Gating::Plain(plain) => Gating::Plain(activation_kernel(plain)),
                dwell_circuit::internal::Gating::Swiglu(Swiglu::Clamped { alpha, limit, offset }) => {
                    Gating::Clamped([alpha, limit, offset])
                }
                dwell_circuit::internal::Gating::Swiglu(Swiglu::Capped { gate, up }) => Gating::Capped(gate, up),
            },
            route: route.map(|(shape, _)| shape),
        };
        let next = match self.later.first().map(|stage| &stage.kind) {
            Some(StageKind::Combine(combine)) => combine.weight,
            _ => gate.gate,
        };
        let args = GateArgs {
            input: input.1,
            route: route.map_or(Zeroable::zeroed(), |(_, args)| args),
            gate: self.weight(gate.gate),
            up: self.weight(gate.up.unwrap_or(gate.gate)),
            biases: gate.biases.map(|bias| self.optional_weight(bias)),
            next: self.weight(next),
            output: self.float_edge(gate.output)?,
        };
        Ok((input, shape, args))
    }

    fn gate_gemm(&mut self, part: Option<&str>, gate: &Gate) -> Result<()> {
        let (input @ (input_shape, _, rows), shape, args) = self.describe_gate(gate)?;
        let routed = shape.route.map(|route| Routed { rows, top_k: route.top_k, experts: route.experts });
        let tiling = match routed {
            Some(routed) => Tiling::routed(routed, &shape.formats(), self.target),
            None => {
                let products = Vec::from_iter(shape.formats().into_iter().map(|format| (format, shape.height)));
                Tiling::dense(input_shape, &products, gate.up.is_some(), rows, self.target)
            }
        };
        let mut gemm = self.gemm_input(input, tiling, 1, Region::Prepared);
        if let (Some(route), Some(edges), Some(routed)) = (shape.route, gate.route, routed) {
            let args = RouteRowsArgs { step: self.step(), route: args.route };
            self.launch(Some("route"), gemm::route_rows(route, rows), &args);
            self.group_by_expert(edges.experts, routed, tiling);
        }
        for ((product, weight), bias) in gemm.products.iter_mut().zip(gate.weights()).zip(args.biases) {
            *product = ProductArgs { bias, ..self.dense(weight, 1.0, gate.output)? };
        }
        self.launch(part, gemm::gate(input_shape, shape, tiling, rows), &gemm).reads_experts = routed.is_some();
        Ok(())
    }
}
