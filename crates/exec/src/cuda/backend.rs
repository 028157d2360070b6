//! CUDA as a back end: its sizes, and what it refuses.

use dwell_circuit::EdgeIdx;
use dwell_circuit::internal::State;
use dwell_formats::Format;
use dwell_kernels::cuda::attention::KvCache;
use dwell_kernels::cuda::convolution::HistoryShape;
use dwell_kernels::cuda::{gemv, sample, strips, write_back};
use dwell_kernels::gpu::offload::Recoding;
use dwell_kernels::gpu::{MAX_PROCESSORS, Target};
use dwell_runtime::{Compiler, Device};

use super::kernels::CudaKernels;
use super::lowering::{Context, unsupported};
use super::{compile, ops};
use crate::gpu::backend::{Backend, Bindings, Kernels};
use crate::gpu::class::StepClass;
use crate::gpu::layout::Layout;
use crate::gpu::sizes::{Sizes, StateBytes};
use crate::step::MAX_ROWS;
use crate::{Capacity, Error, GpuBackend, GpuOptions, Loading, PAGE_TOKENS, Program, Result};

/// The shared memory that kernels declare for themselves, which a block's limit includes.
const STATIC_SHARED_BYTES: usize = 2048;

struct Cuda;

impl GpuBackend {
    /// For NVIDIA's GPUs. It compiles with NVRTC.
    pub const CUDA: Self = Self(&Cuda);
}

impl Sizes for Cuda {
    fn matrix_bytes(&self, format: Format, rows: usize, columns: usize) -> usize {
        strips::matrix_bytes(format, rows, columns)
    }

    fn row_alignment(&self) -> usize {
        strips::STRIP_ROWS
    }

    fn overread_bytes(&self, format: Format, columns: usize) -> usize {
        strips::matrix_bytes(format, gemv::OVERREAD_ROWS, columns)
    }

    fn state_bytes(&self, state: State) -> StateBytes {
        let (page, sequence, row) = match state {
            State::Full { kv_heads, head_dim, value_dim, format } => {
                (KvCache::Pages(format).bytes(kv_heads * (head_dim + value_dim)), 0, 0)
            }
            State::Windowed { kv_heads, head_dim, value_dim, window } => {
                let elements = kv_heads * (head_dim + value_dim);
                (0, KvCache::Window(window).bytes(elements), 2 * elements)
            }
            State::Groups { width, group, format } => {
                (PAGE_TOKENS.div_ceil(group) * width * format.block_bytes(), 0, 0)
            }
            State::Hidden { width } => (2 * PAGE_TOKENS * width, 0, 0),
            // With the spare rows that a ring of them needs.
            State::Recurrent { rows, columns } => (0, HistoryShape { channels: columns, reach: rows }.bytes(), 0),
        };
        StateBytes { page, sequence, row }
    }

    fn scratch_bytes(&self, program: &Program, capacity: Capacity) -> usize {
        ops::scratch(program, capacity).offsets().1
    }

    fn sampler_bytes(&self, vocabulary: usize) -> usize {
        sample::scratch_bytes(vocabulary) + 4
    }
}

impl Backend for Cuda {
    fn check(&self, program: &Program) -> Result<()> {
        check_sizes(program)?;
        // No limit depends on the GPU or on the capacity.
        let capacity = Capacity { rows: 16, outputs: 16, sequences: 2, context: 1, pages: 1 };
        let (layout, target) = (
            &Layout::new(self, program, capacity, false),
            Target { processors: 2, shared_memory: usize::MAX, generation: u32::MAX },
        );
        let context = context(Bindings { program, capacity, layout, base: 0, offload: None }, target);
        StepClass::all(capacity).try_for_each(|class| ops::lower(context, class.stages(program), class).map(drop))
    }

    fn recoding(&self, format: Format) -> Option<Recoding> {
        write_back::recoding(format)
    }

    fn compile(
        &self,
        bindings: Bindings<'_>,
        device: &Device,
        options: GpuOptions,
        progress: &mut dyn FnMut(Loading),
    ) -> Result<Box<dyn Kernels>> {
        let info = device.info();
        let capability =
            info.compute_capability.ok_or_else(|| Error::Unsupported(format!("{} is not a GPU", info.name)))?;
        let limits = options.limits.unwrap_or(Target {
            processors: MAX_PROCESSORS,
            shared_memory: usize::MAX,
            generation: u32::MAX,
        });
        let generation = match std::env::var_os("DWELL_SM") {
            None => limits.generation,
            Some(value) if value == "80" => 80,
            Some(value) if value == "86" => 86,
            Some(value) => return Err(Error::Unsupported(format!("DWELL_SM is {value:?}, but must be 80 or 86"))),
        };
        let target = Target {
            processors: info.processors.min(limits.processors),
            shared_memory: info.shared_memory_per_block.min(limits.shared_memory).saturating_sub(STATIC_SHARED_BYTES),
            generation: (10 * capability.0 + capability.1).min(generation),
        };
        let context = context(bindings, target);
        let compiled = compile::compile(context, options.decoder, &Compiler::find()?, capability, progress)?;
        Ok(Box::new(CudaKernels::load(device, compiled, context)?))
    }
}

fn context(bindings: Bindings<'_>, target: Target) -> Context<'_> {
    Context { bindings, target, scratch: ops::scratch(bindings.program, bindings.capacity).offsets().0, io: [0; 4] }
}

/// Kernels index an edge, a page and a sequence's state with 32-bit integers.
fn check_sizes(Program { circuit, .. }: &Program) -> Result<()> {
    const MAX_ELEMENTS: usize = (1 << 31) / MAX_ROWS;
    if circuit.vocabulary() > sample::MAX_VOCABULARY {
        return Err(unsupported(format_args!("a vocabulary of more than {} tokens", sample::MAX_VOCABULARY)));
    }
    for (index, edge) in circuit.edges().iter().enumerate() {
        if circuit.rows(EdgeIdx(index), 1).saturating_mul(edge.dim_value as usize) > MAX_ELEMENTS {
            return Err(unsupported(format_args!("{}, with more than {MAX_ELEMENTS} numbers for each token", edge.id)));
        }
    }
    let mut sizes = circuit.states().iter().copied().map(|state| Cuda.state_bytes(state));
    match sizes.any(|bytes| i32::try_from(bytes.page.max(bytes.sequence)).is_err()) {
        true => Err(unsupported("a layer whose window, state or page takes 2 GiB or more")),
        false => Ok(()),
    }
}

/// Compiles every kernel that a program needs on such a GPU, which need not be there.
#[cfg(feature = "testing")]
pub fn compile_cuda(
    program: &Program,
    compiler: &Compiler,
    options: GpuOptions,
    target: Target,
    capability: (u32, u32),
) -> Result<Vec<dwell_runtime::Cubin>> {
    let plan = options.offloading.map(|_| crate::gpu::offload::plan::OffloadPlan::new(&Cuda, program)).transpose()?;
    let layout = &Layout::new(&Cuda, program, options.capacity, plan.is_some());
    let bindings = Bindings { program, capacity: options.capacity, layout, base: 0, offload: plan.as_ref() };
    let compiled = compile::compile(context(bindings, target), options.decoder, compiler, capability, &mut |_| ())?;
    Ok(compiled.kernels.into_values().chain(compiled.megakernel).collect())
}
