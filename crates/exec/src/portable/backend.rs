//! Vulkan and Metal as a back end: its sizes, and what it refuses.

use dwell_circuit::internal::State;
use dwell_formats::Format;
use dwell_kernels::gpu::GEMV_ROWS;
use dwell_kernels::gpu::offload::Recoding;
use dwell_kernels::portable::cache::entry_bytes;
use dwell_kernels::portable::matrix;
use dwell_runtime::Device;

use super::kernels::PortableKernels;
use super::lowering::{Context, Launch, Limits};
use super::offload::Parts;
use super::{ops, work};
use crate::gpu::backend::{Backend, Bindings, Kernels};
use crate::gpu::layout::Layout;
use crate::gpu::offload::plan::OffloadPlan;
use crate::gpu::sizes::{Sizes, StateBytes};
use crate::{Capacity, Decoder, Error, GpuBackend, GpuOptions, Loading, PAGE_TOKENS, Program, Result};

pub(super) struct Portable;

impl GpuBackend {
    /// For the GPUs of any maker, through Vulkan or Metal.
    pub const PORTABLE: Self = Self(&Portable);
}

/// The format and the width of a state's entries, and how many a page or a sequence has. A ring has spare slots, so
/// that a step of few rows overwrites nothing that is needed, even if it is tentative.
pub(super) fn entries(state: State) -> (Format, usize, usize) {
    match state {
        State::Full { kv_heads, head_dim, value_dim, format } => {
            (format, kv_heads * (head_dim + value_dim), PAGE_TOKENS)
        }
        State::Windowed { kv_heads, head_dim, value_dim, window } => {
            (Format::F16, kv_heads * (head_dim + value_dim), window + GEMV_ROWS)
        }
        State::Groups { width, group, format } => (format, width, PAGE_TOKENS.div_ceil(group)),
        State::Hidden { width } => (Format::F16, width, PAGE_TOKENS),
        State::Recurrent { rows, columns } => (Format::F32, columns, rows + GEMV_ROWS),
    }
}

impl Sizes for Portable {
    fn matrix_bytes(&self, format: Format, rows: usize, columns: usize) -> usize {
        matrix::matrix_bytes(format, rows, columns)
    }

    fn row_alignment(&self) -> usize {
        matrix::STRIP_ROWS
    }

    fn overread_bytes(&self, _: Format, _: usize) -> usize {
        0
    }

    fn has_f16_edges(&self) -> bool {
        false
    }

    fn needs_staging(&self) -> bool {
        true
    }

    fn slots_bytes(&self, bytes: usize, slot: usize) -> usize {
        let parts = Parts::new(bytes, slot, Limits::USUAL);
        parts.count.saturating_mul(parts.bytes)
    }

    fn state_bytes(&self, state: State) -> StateBytes {
        let (format, width, count) = entries(state);
        let entry = entry_bytes(format, width);
        let (all, none) = ((count * entry).next_multiple_of(256), StateBytes::default());
        match state {
            State::Full { .. } | State::Groups { .. } | State::Hidden { .. } => StateBytes { page: all, ..none },
            State::Windowed { .. } => StateBytes { sequence: all, row: entry, ..none },
            State::Recurrent { .. } => StateBytes { sequence: all, ..none },
        }
    }

    fn scratch_bytes(&self, program: &Program, capacity: Capacity) -> usize {
        ops::scratch(program, capacity).bytes()
    }

    fn sampler_bytes(&self, vocabulary: usize) -> usize {
        ops::keys_bytes(vocabulary)
    }
}

impl Backend for Portable {
    fn check(&self, program: &Program) -> Result<()> {
        launches_without_a_device(program, None).map(drop)
    }

    fn recoding(&self, _: Format) -> Option<Recoding> {
        None
    }

    fn compile(
        &self,
        bindings: Bindings<'_>,
        device: &Device,
        options: GpuOptions,
        _: &mut dyn FnMut(Loading),
    ) -> Result<Box<dyn Kernels>> {
        if options.decoder == Decoder::Megakernel {
            return Err(Error::Unsupported("the megakernel needs CUDA\nhelp: use --executor batch".into()));
        }
        Ok(Box::new(PortableKernels::new(bindings, device)?))
    }
}

/// Within the limits that a real GPU can be expected to have.
fn launches_without_a_device(program: &Program, offload: Option<&OffloadPlan>) -> Result<Vec<Launch>> {
    let capacity = Capacity { rows: 16, outputs: 16, sequences: 2, context: 1, pages: 1 };
    let bindings = Bindings {
        program,
        capacity,
        layout: &Layout::new(&Portable, program, capacity, offload.is_some()),
        base: 0,
        offload,
    };
    work::every_launch(Context::new(bindings, Limits::USUAL, work::ELSEWHERE))
}

/// The WGSL of every kernel that a program needs, with its experts offloaded or not.
#[cfg(feature = "testing")]
pub fn portable_sources(program: &Program) -> Result<std::collections::BTreeSet<String>> {
    let mut launches = launches_without_a_device(program, None)?;
    if let Ok(plan) = OffloadPlan::new(&Portable, program) {
        launches.extend(launches_without_a_device(program, Some(&plan.at(work::ELSEWHERE)))?);
    }
    Ok(launches.iter().map(|launch| launch.kernel.text()).collect())
}
