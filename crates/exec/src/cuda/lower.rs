//! Turns stages into kernel launches, for one class of step. Nothing here touches a device.
//!
//! Up to [`narrow::MAX_ROWS`] rows, a stage is one kernel. Beyond that it is tensor-core products, with small kernels
//! before and after.

use std::collections::BTreeSet;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use dwell_circuit::{
    Attend, Combine, EdgeIdx, Embed, Feature, Gate, Input, Norm, Pairing, Product, Project, Route, Stage, StageKind,
    WeightIdx,
};
use dwell_formats::Format;
use dwell_kernels::cuda::args::{
    Address, AttendArgs, CombineArgs, EmbedArgs, GateArgs, GemmArgs, GroupArgs, InputArgs, MAX_PRODUCTS,
    NarrowRowsArgs, ProductArgs, ProjectArgs, RouteArgs, RouteRowsArgs,
};
use dwell_kernels::cuda::attention::{self, AttentionShape};
use dwell_kernels::cuda::{CombineShape, Function, GateShape, InputShape, RouteShape, Target, narrow, strips, wide};

use super::layout::Layout;
use super::offload::Weave;
use super::step::StepClass;
use crate::{Capacity, Error, Program, Result};

/// One kernel, with what it is given.
#[derive(Clone, Debug)]
pub(super) struct Launch {
    pub(super) label: String,
    pub(super) function: Function,
    pub(super) grid: [usize; 2],
    pub(super) args: Vec<u8>,
    /// Whether it waits for the launches before it.
    pub(super) waits: bool,
    /// Whether, for a lone row, it waits only for what its own block did in the launch before.
    pub(super) stays_in_block: bool,
    /// The index of the stage that it is part of.
    pub(super) stage: usize,
    /// Whether it multiplies by routed experts.
    pub(super) reads_experts: bool,
}

impl Launch {
    pub(super) fn new(label: &str, (function, grid): (Function, [usize; 2]), args: &impl Pod) -> Self {
        let (label, args) = (label.to_owned(), bytemuck::bytes_of(args).to_vec());
        Self { label, function, grid, args, waits: true, stays_in_block: false, stage: 0, reads_experts: false }
    }
}

/// A program and its place on a card.
pub(super) struct Placed<'a> {
    pub(super) program: &'a Program,
    pub(super) layout: &'a Layout,
    pub(super) base: Address,
    pub(super) capacity: Capacity,
    pub(super) target: Target,
    /// Present if experts live on the host.
    pub(super) weave: Option<&'a Weave>,
}

impl Placed<'_> {
    pub(super) fn lower(&self, stages: Range<usize>, class: StepClass) -> Result<Vec<Launch>> {
        let mut lowering = self.lowering(class);
        for index in stages {
            let first = lowering.launches.len();
            lowering.next = self.program.stages.get(index + 1).map(|stage| &stage.kind);
            lowering.stage(&self.program.stages[index])?;
            lowering.launches[first..].iter_mut().for_each(|launch| launch.stage = index);
        }
        match self.weave {
            Some(weave) => weave.around(self, lowering.launches, class),
            None => Ok(lowering.launches),
        }
    }

    /// What a gate reads, for a kernel outside its stage.
    pub(super) fn input(&self, input: Input) -> Result<(InputShape, InputArgs)> {
        self.lowering(StepClass::LONE).input(input).map(|(shape, args, _)| (shape, args))
    }

    /// How a gate chooses among so many experts, for a kernel outside its stage.
    pub(super) fn route(&self, route: Route, experts: usize) -> Result<(RouteShape, RouteArgs)> {
        self.lowering(StepClass::LONE).route(route, experts)
    }

    fn lowering(&self, class: StepClass) -> Lowering<'_> {
        Lowering { placed: self, class, label: "", next: None, grouped: None, launches: Vec::new() }
    }
}

/// Refuses a program that uses any [`Feature`], by their names. The lowering below follows none of them.
pub(super) fn check(program: &Program) -> Result<()> {
    let features: BTreeSet<_> = program.stages.iter().flat_map(|stage| stage.features(&program.circuit)).collect();
    match features.iter().map(Feature::to_string).collect::<Vec<_>>().join(", ") {
        names if names.is_empty() => Ok(()),
        names => Err(unsupported(format_args!("{names}\nhelp: use --device cpu"))),
    }
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("the GPU kernels do not handle {what}"))
}

struct Lowering<'a> {
    placed: &'a Placed<'a>,
    class: StepClass,
    label: &'a str,
    /// The stage after this one.
    next: Option<&'a StageKind>,
    /// The edge of experts by which routed rows are sorted now.
    grouped: Option<EdgeIdx>,
    launches: Vec<Launch>,
}

impl<'a> Lowering<'a> {
    fn stage(&mut self, stage: &'a Stage) -> Result<()> {
        self.label = &stage.label;
        match &stage.kind {
            StageKind::Embed(embed) => self.embed(embed),
            StageKind::Project(project) => self.project(project),
            StageKind::Attend(attend) => self.attend(attend),
            StageKind::Gate(gate) => self.gate(gate),
            StageKind::Combine(combine) => self.combine(combine),
            _ => Err(unsupported(format_args!("the stage {}", stage.label))),
        }
    }

    /// Adds the stage's main kernel or, with a `part`, one beside it.
    fn launch(&mut self, part: Option<&str>, kernel: (Function, [usize; 2]), args: &impl Pod) -> &mut Launch {
        let label = part.map_or_else(|| self.label.to_owned(), |part| format!("{}.{part}", self.label));
        self.launches.push_mut(Launch::new(&label, kernel, args))
    }

    fn address(&self, offset: usize) -> Address {
        self.placed.base + offset as u64
    }

    fn step(&self) -> Address {
        self.placed.base
    }

    fn scratch(&self) -> Address {
        self.address(self.placed.layout.scratch)
    }

    fn edge(&self, edge: EdgeIdx) -> Address {
        self.address(self.placed.layout.edge(edge).expect("the plan places every edge that a stage names"))
    }

    fn format(&self, edge: EdgeIdx) -> Format {
        self.placed.layout.circuit.edge(edge).format
    }

    /// An edge that the kernel can only read or write as `f32`.
    fn float_edge(&self, edge: EdgeIdx) -> Result<Address> {
        let id = &self.placed.layout.circuit.edge(edge).id;
        match self.format(edge) {
            Format::F32 => Ok(self.edge(edge)),
            format => Err(unsupported(format_args!("the edge {id} as {format}"))),
        }
    }

    fn residual(&self, edge: Option<EdgeIdx>) -> Result<Address> {
        edge.map_or(Ok(0), |edge| self.float_edge(edge))
    }

    /// A weight's data or, where it has experts, their table.
    fn weight(&self, weight: WeightIdx) -> Address {
        let place = self.placed.layout.weight(weight);
        self.address(place.table.unwrap_or(place.data))
    }

    fn norm(&self, norm: Option<Norm>) -> (Address, f32) {
        norm.map_or((0, 0.0), |norm| (self.weight(norm.weight), norm.epsilon))
    }

    /// The width of an edge that is read in 16-byte pieces.
    fn width(&self, edge: EdgeIdx) -> Result<usize> {
        let edge = self.placed.layout.circuit.edge(edge);
        match edge.dim_value as usize {
            width if width.is_multiple_of(8) => Ok(width),
            width => Err(unsupported(format_args!("{}, whose width of {width} is no multiple of 8", edge.id))),
        }
    }

    fn input(&self, input: Input) -> Result<(InputShape, InputArgs, usize)> {
        let Input { edge, norm, selected, .. } = input;
        let shape =
            InputShape { format: self.format(edge), width: self.width(edge)?, normed: norm.is_some(), selected };
        let (gains, epsilon) = self.norm(norm);
        let args = InputArgs { step: self.step(), edge: self.edge(edge), gains, epsilon, padding: 0 };
        Ok((shape, args, if selected { self.class.outputs } else { self.class.rows }))
    }

    /// The arguments that a wide stage's products share, after the kernel that makes their input ready, if one must.
    fn wide_input(&mut self, shape: InputShape, input: InputArgs, rows: usize) -> GemmArgs {
        let ready = shape.format == Format::F16 && !shape.normed && !shape.selected;
        if !ready {
            self.launch(
                Some("input"),
                wide::narrow_rows(shape, rows),
                &NarrowRowsArgs { input, output: self.scratch() },
            );
        }
        self.gemm_args(if ready { input.edge } else { self.scratch() })
    }

    fn gemm_args(&self, input: Address) -> GemmArgs {
        let (order, tiles) = (self.address(self.placed.layout.order), self.address(self.placed.layout.tiles));
        GemmArgs { step: self.step(), input, order, tiles, scale: 1.0, ..Zeroable::zeroed() }
    }

    fn embed(&mut self, embed: &Embed) -> Result<()> {
        let format = self.placed.program.weight(embed.table).format;
        let (table, output) = (self.weight(embed.table), self.float_edge(embed.output)?);
        let args = EmbedArgs { step: self.step(), table, output, scale: embed.scale, padding: 0 };
        self.launch(None, strips::embed(format, self.width(embed.output)?, self.class.rows), &args);
        Ok(())
    }

    fn project(&mut self, project: &Project) -> Result<()> {
        let (shape, input, rows) = self.input(project.input)?;
        match rows {
            0 => Ok(()),
            1..=narrow::MAX_ROWS => (project.products.chunks(MAX_PRODUCTS))
                .try_for_each(|products| self.project_narrow(shape, input, products, rows)),
            _ => {
                let shared = self.wide_input(shape, input, rows);
                for (index, product) in project.products.iter().enumerate() {
                    let (weight, first) = (self.placed.program.weight(product.weight), self.weight(product.weight));
                    let (residual, output) = (self.residual(product.residual)?, self.float_edge(product.output)?);
                    let args = GemmArgs { first, second: first, residual, output, scale: product.scale, ..shared };
                    let kernel = wide::product(shape, weight.format, weight.rows, product.residual.is_some(), rows);
                    self.launch(None, kernel, &args).waits = index == 0;
                }
                Ok(())
            }
        }
    }

    fn project_narrow(&mut self, shape: InputShape, input: InputArgs, products: &[Product], rows: usize) -> Result<()> {
        let weights = products.iter().map(|product| self.placed.program.weight(product.weight));
        let matrices: Vec<_> = weights.map(|weight| (weight.format, weight.rows)).collect();
        let (function, shares) = narrow::project(shape, &matrices, rows, self.placed.target);
        let mut args = ProjectArgs { input, ..Zeroable::zeroed() };
        let mut blocks = 0;
        for (index, (product, share)) in products.iter().zip(shares).enumerate() {
            args.products[index] = ProductArgs {
                weights: self.weight(product.weight),
                residual: self.residual(product.residual)?,
                output: self.float_edge(product.output)?,
                scale: product.scale,
                height: matrices[index].1 as i32,
                format: share.format as u32,
                first_block: blocks as u32,
                waves: share.waves as u32,
                padding: 0,
            };
            blocks += share.blocks;
        }
        self.launch(None, (function, [blocks, 1]), &args);
        Ok(())
    }

    fn attend(&mut self, attend: &Attend) -> Result<()> {
        let Placed { layout, capacity, target, .. } = *self.placed;
        let stored = attend.stored.ok_or_else(|| unsupported(Feature::SharedCache))?;
        let shape = AttentionShape {
            heads: attend.heads,
            kv_heads: attend.kv_heads,
            head_dim: attend.head_dim,
            query_norm: attend.query_norm.is_some(),
            key_norm: stored.key_norm.is_some(),
            adjacent: attend.rope.pairing == Pairing::Adjacent,
            output: self.format(attend.output),
        };
        if let Some(what) = shape.unsupported() {
            return Err(unsupported(what));
        }
        let ((query_gains, query_epsilon), (key_gains, key_epsilon)) =
            (self.norm(attend.query_norm), self.norm(stored.key_norm));
        let args = AttendArgs {
            step: self.step(),
            query: self.float_edge(attend.query)?,
            key: self.float_edge(stored.key)?,
            value: self.float_edge(stored.value)?,
            query_gains,
            key_gains,
            frequencies: self.weight(attend.rope.frequencies),
            cache: self.address(layout.state(attend.state)),
            pages: self.address(layout.page_tables),
            scratch: self.scratch(),
            counters: self.address(layout.counters),
            output: self.edge(attend.output),
            pages_per_sequence: capacity.pages_per_sequence() as u32,
            scale: attend.scale,
            query_epsilon,
            key_epsilon,
        };
        let rows = self.class.rows;
        if self.class.has_runs {
            self.launch(Some("heads"), attention::prepare_heads(shape, rows), &args);
            self.launch(None, attention::tiled(shape, rows, capacity.sequences), &args);
        } else {
            self.launch(None, attention::split(shape, rows == 1, target), &args);
        }
        Ok(())
    }

    fn route(&self, route: Route, experts: usize) -> Result<(RouteShape, RouteArgs)> {
        if route.top_k > RouteShape::MAX_TOP_K || experts > RouteShape::MAX_EXPERTS {
            return Err(unsupported(format_args!("a choice of {} from {experts} experts", route.top_k)));
        }
        let (logits, shares) = (self.float_edge(route.logits)?, self.float_edge(route.shares)?);
        let args = RouteArgs { logits, experts: self.edge(route.experts), shares };
        Ok((RouteShape { experts, top_k: route.top_k, normalize: route.normalize }, args))
    }

    fn group_by_expert(&mut self, edge: EdgeIdx, experts: usize, top_k: usize) {
        if self.grouped.replace(edge) != Some(edge) {
            let GemmArgs { step, order, tiles, .. } = self.gemm_args(0);
            let tile_count = wide::most_tiles(self.class.rows * top_k, experts) as u64;
            let args = GroupArgs { step, experts: self.edge(edge), order, tiles, tile_count };
            self.launch(Some("group"), wide::group_by_expert(experts, top_k), &args);
        }
    }

    fn gate(&mut self, gate: &Gate) -> Result<()> {
        let Placed { program, target, .. } = *self.placed;
        let (input_shape, input, rows) = self.input(gate.input)?;
        let weights = [gate.gate, gate.up].map(|weight| program.weight(weight));
        let route = gate.route.map(|route| self.route(route, weights[0].matrices.len())).transpose()?;
        if route.is_some() && input_shape.selected {
            return Err(unsupported("experts on selected rows"));
        }
        let shape = GateShape {
            formats: weights.map(|weight| weight.format),
            height: weights[0].rows,
            output: self.format(gate.output),
            route: route.map(|(shape, _)| shape),
        };
        let (first, second, output) = (self.weight(gate.gate), self.weight(gate.up), self.edge(gate.output));
        if rows > narrow::MAX_ROWS {
            let shared = self.wide_input(input_shape, input, rows);
            if let (Some((shape, route)), Some(edges)) = (route, gate.route) {
                self.launch(Some("route"), wide::route_rows(shape, rows), &RouteRowsArgs { step: self.step(), route });
                self.group_by_expert(edges.experts, shape.experts, shape.top_k);
            }
            let args = GemmArgs { first, second, output, ..shared };
            self.launch(None, wide::gate(input_shape, shape, rows), &args).reads_experts = route.is_some();
        } else if rows > 0 {
            let route = route.map_or(Zeroable::zeroed(), |(_, args)| args);
            let kernel = (narrow::gate(input_shape, shape, rows, target), [target.processors, 1]);
            let next =
                if let Some(StageKind::Combine(combine)) = self.next { self.weight(combine.weight) } else { first };
            let args = GateArgs { input, route, gate: first, up: second, next, output };
            self.launch(None, kernel, &args).reads_experts = gate.route.is_some();
        }
        Ok(())
    }

    fn combine(&mut self, combine: &Combine) -> Result<()> {
        let Placed { program, target, .. } = *self.placed;
        let (weight, rows) = (program.weight(combine.weight), self.class.rows);
        let shape = CombineShape {
            input: self.format(combine.input),
            format: weight.format,
            height: self.width(combine.output)?,
            width: self.width(combine.input)?,
            experts: weight.matrices.len(),
            top_k: combine.top_k,
        };
        let args = CombineArgs {
            step: self.step(),
            input: self.edge(combine.input),
            table: self.weight(combine.weight),
            experts: self.edge(combine.experts),
            shares: self.float_edge(combine.shares)?,
            residual: self.residual(combine.residual)?,
            output: self.float_edge(combine.output)?,
            scale: combine.scale,
            padding: 0,
        };
        if rows <= narrow::MAX_ROWS {
            self.launch(None, (narrow::combine(shape, rows, target), [target.processors, 1]), &args).reads_experts =
                true;
            return Ok(());
        }
        if shape.input != Format::F16 {
            return Err(unsupported("experts' activations that something else reads too"));
        }
        self.group_by_expert(combine.experts, shape.experts, shape.top_k);
        let products = self.address(self.placed.layout.products);
        let gemm = GemmArgs { first: args.table, second: args.table, output: products, ..self.gemm_args(args.input) };
        self.launch(None, wide::experts(shape, rows), &gemm).reads_experts = true;
        self.launch(Some("sum"), wide::sum_experts(shape, rows), &CombineArgs { input: products, ..args });
        Ok(())
    }
}
