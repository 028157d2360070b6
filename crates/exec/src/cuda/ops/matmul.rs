//! Dense matrix products.

use bytemuck::Zeroable;
use dwell_circuit::internal::{Input, Project};
use dwell_circuit::{EdgeIdx, WeightIdx};
use dwell_kernels::cuda::gemm::{self, GemmArgs, PrepareRowsArgs, Tiling};
use dwell_kernels::cuda::gemv::{self, ProjectArgs};
use dwell_kernels::cuda::matmul::{Epilogue, InputArgs, InputShape, MAX_PRODUCTS, ProductArgs, Share};
use dwell_kernels::gpu::GEMV_ROWS;

use crate::cuda::launch::Launch;
use crate::cuda::lowering::{CudaOp, Lowering, Region, Scratch, unsupported};
use crate::{Capacity, Program, Result};

/// A stage's input, and the most rows that it has.
pub(super) type Rows = (InputShape, InputArgs, usize);

/// A product with a dense matrix. Its arguments lack only its share of the blocks.
type Dense = (Rows, WeightIdx, ProductArgs);

fn epilogue(products: &[Dense]) -> Epilogue {
    let any = |has: fn(&ProductArgs) -> bool| products.iter().any(|(.., args)| has(args));
    Epilogue {
        biased: any(|args| args.bias != 0),
        capped: any(|args| args.cap != 0.0),
        weighted: any(|args| args.logits != 0),
        residual: any(|args| args.residual != 0),
    }
}

/// The arguments of some products that have these shares of a grid, and the width of that grid.
fn place(products: &[Dense], shares: Vec<Share>) -> ([ProductArgs; MAX_PRODUCTS], usize) {
    let (mut all, mut blocks) = ([ProductArgs { first_block: u32::MAX, ..Zeroable::zeroed() }; MAX_PRODUCTS], 0);
    for ((slot, &(.., product)), share) in all.iter_mut().zip(products).zip(shares) {
        let (format, first_block, waves) = (share.format as u32, blocks as u32, share.waves as u32);
        *slot = ProductArgs { format, first_block, waves, ..product };
        blocks += share.blocks;
    }
    (all, blocks)
}

/// For an edge as a GEMM takes it.
pub(super) fn input_scratch(program: &Program, capacity: Capacity, edge: EdgeIdx, region: Region) -> Scratch {
    let bytes = gemm::prepared_bytes(program.circuit.width(edge), program.circuit.rows(edge, capacity.rows));
    Scratch::default().with(region, bytes.iter().sum())
}

impl CudaOp for Project {
    fn scratch(&self, program: &Program, capacity: Capacity) -> Scratch {
        let bytes = gemm::prepared_bytes(
            program.circuit.width(self.products[0].input.edge) / self.heads,
            capacity.rows * self.heads,
        );
        Scratch::default().with(Region::Prepared, bytes.iter().sum())
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let mut products = Vec::new();
        for product in &self.products {
            let args = ProductArgs {
                bias: to.optional_weight(product.bias),
                cap: product.cap.unwrap_or(0.0),
                residual: to.optional_edge(product.residual)?,
                ..to.dense(product.weight, product.scale, product.output)?
            };
            let (shape, input, rows) = to.input(product.input)?;
            let shape = InputShape { width: shape.width / self.heads, heads: self.heads, ..shape };
            if !shape.width.is_multiple_of(8) {
                return Err(unsupported(format_args!("heads whose width of {} is no multiple of 8", shape.width)));
            }
            products.push(((shape, input, rows), product.weight, args));
        }
        to.multiply(None, &products);
        Ok(())
    }
}

impl Lowering<'_> {
    pub(super) fn rows_of(&self, edge: EdgeIdx) -> Result<Rows> {
        let shape = InputShape {
            format: self.format(edge),
            width: self.width(edge)?,
            heads: 1,
            normed: false,
            selected: false,
        };
        Ok((shape, InputArgs { step: self.step(), edge: self.edge(edge), ..Zeroable::zeroed() }, self.class.rows))
    }

    pub(in crate::cuda) fn input(&self, input: Input) -> Result<Rows> {
        let Input { edge, norm, selected, .. } = input;
        let ((shape, args, rows), (gains, epsilon)) = (self.rows_of(edge)?, self.norm(norm));
        let shape = InputShape { normed: norm.is_some(), selected, ..shape };
        Ok((shape, InputArgs { gains, epsilon, ..args }, if selected { self.class.outputs } else { rows }))
    }

    /// A GEMM's arguments, but for its products, after the kernel that prepares its input if one must. The input has
    /// `per_token` rows for each token.
    pub(super) fn gemm_input(
        &mut self,
        (shape, input, rows): Rows,
        tiling: Tiling,
        per_token: usize,
        region: Region,
    ) -> GemmArgs {
        let (order, tiles) = (self.scratch(Region::Order), self.scratch(Region::Tiles));
        let args = GemmArgs { step: self.step(), input: input.edge, order, tiles, ..Zeroable::zeroed() };
        if gemm::is_prepared(shape, tiling) {
            return args;
        }
        let output = self.scratch(region);
        let factors = output + gemm::prepared_bytes(shape.width, rows * per_token)[0] as u64;
        let (kernel, prepare) =
            (gemm::prepare_rows(shape, tiling, rows, per_token), PrepareRowsArgs { input, output, factors });
        let is_done = |last: &Launch| last.function == kernel.0 && last.args == bytemuck::bytes_of(&prepare);
        if !self.prepared.as_ref().is_some_and(is_done) {
            self.prepared = Some(self.launch(Some("input"), kernel, &prepare).clone());
        }
        GemmArgs { input: output, factors, ..args }
    }

    pub(super) fn dense(&self, weight: WeightIdx, scale: f32, output: EdgeIdx) -> Result<ProductArgs> {
        let (program, is_logits) = (self.bindings.program, self.bindings.program.circuit.edge(output).binds.is_some());
        let height = if is_logits { program.logit_count(self.class.kind) } else { program.weight(weight).rows } as i32;
        let output = self.float_edge(output)?;
        Ok(ProductArgs { weights: self.weight(weight), output, scale, height, ..Zeroable::zeroed() })
    }

    /// The products have equally many rows. One GEMV takes any inputs of one shape, and a GEMM only one input.
    pub(super) fn multiply(&mut self, part: Option<&str>, products: &[Dense]) {
        let together = |((shape, input, rows), ..): &Dense, ((other_shape, other, _), ..): &Dense| {
            shape == other_shape && (*rows <= GEMV_ROWS || bytemuck::bytes_of(input) == bytemuck::bytes_of(other))
        };
        for (index, products) in products.chunk_by(together).flat_map(|run| run.chunks(MAX_PRODUCTS)).enumerate() {
            let all @ (shape, _, rows @ 1..) = products[0].0 else { return };
            let format = |weight| self.bindings.program.weight(weight).format;
            let matrices =
                Vec::from_iter(products.iter().map(|&(_, weight, args)| (format(weight), args.height as usize)));
            if rows <= GEMV_ROWS {
                let (function, shares) = gemv::project(shape, &matrices, epilogue(products), rows, self.target);
                let inputs = std::array::from_fn(|index| products.get(index).map_or(Zeroable::zeroed(), |it| it.0.1));
                let (products, blocks) = place(products, shares);
                self.launch(part, (function, [blocks, 1]), &ProjectArgs { inputs, products }).waits = index == 0;
            } else {
                let tiling = Tiling::dense(shape, &matrices, false, rows, self.target);
                let args = self.gemm_input(all, tiling, shape.heads, Region::Prepared);
                let (function, shares, tiles) = gemm::project(shape, &matrices, epilogue(products), tiling, rows);
                let (products, blocks) = place(products, shares);
                self.launch(part, (function, [blocks, tiles]), &GemmArgs { products, ..args });
            }
        }
    }
}
