//! What ops are lowered with. Nothing here touches a device.

use dwell_circuit::internal::{State, StateIdx};
use dwell_circuit::{EdgeIdx, Stage, WeightIdx};
use dwell_kernels::gpu::{Address, GEMV_ROWS};
use dwell_kernels::portable::cache::{Cache, Placing};
use dwell_kernels::portable::matrix::{self, Matrices};
use dwell_kernels::portable::{Array, Kernel, Span};
use dwell_runtime::PortableInfo;

use super::backend::{Portable, entries};
use super::ops;
use crate::gpu::backend::Bindings;
use crate::gpu::class::StepClass;
use crate::gpu::sizes::{Sizes, StateBytes};
use crate::{Capacity, Error, Program, Result};

/// How Vulkan and Metal run one kind of stage.
pub(super) trait PortableOp {
    fn scratch(&self, _: &Program, _: Capacity) -> Scratch {
        Scratch::default()
    }

    /// Adds its launches. The error names a shape that no kernel takes.
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()>;
}

/// The regions of scratch memory.
#[derive(Clone, Copy)]
pub(super) enum Region {
    /// What a stage's first kernel prepares for the next.
    Prepared,
    /// What that leaves for the last.
    Partial,
    /// Choices sorted by expert, and their tiles.
    Order,
    Tiles,
    /// Each delta net's inputs of the last tentative step.
    Logs,
}

/// The bytes of each [`Region`].
#[derive(Clone, Copy, Default)]
pub(super) struct Scratch([usize; Region::Logs as usize + 1]);

impl Scratch {
    pub(super) fn with(mut self, region: Region, bytes: usize) -> Self {
        self.0[region as usize] = bytes.next_multiple_of(256);
        self
    }

    pub(super) fn max(self, other: Self) -> Self {
        Self(std::array::from_fn(|region| self.0[region].max(other.0[region])))
    }

    pub(super) fn bytes(self) -> usize {
        self.0.iter().sum()
    }
}

/// What one launch may have.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) binding_bytes: usize,
    bindings: usize,
    grid: usize,
}

impl Limits {
    /// The least of Apple's, AMD's and NVIDIA's. No device is asked for more.
    pub(super) const USUAL: Self = Self { binding_bytes: 2047 << 20, bindings: 29, grid: 65_535 };

    pub(super) fn of(device: &PortableInfo) -> Self {
        Self {
            binding_bytes: Self::USUAL.binding_bytes.min(device.max_binding_bytes),
            bindings: Self::USUAL.bindings.min(device.max_bindings as usize),
            grid: Self::USUAL.grid.min(device.max_grid as usize),
        }
    }
}

/// A program's place on one device.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) bindings: Bindings<'a>,
    limits: Limits,
    /// The points of the formats' grids.
    grids: Address,
}

impl<'a> Context<'a> {
    pub(super) fn new(bindings: Bindings<'a>, limits: Limits, grids: Address) -> Self {
        Self { bindings, limits, grids }
    }
}

pub(super) fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("the kernels for Vulkan and Metal do not handle {what}\nhelp: use --device cpu"))
}

pub(super) struct Launch {
    pub(super) label: String,
    pub(super) kernel: Kernel,
    /// The stage whose offloaded experts it multiplies by, if it does.
    pub(super) experts_of: Option<usize>,
}

/// The launches of a class of step, as far as they have been made.
pub(super) struct Lowering<'a> {
    pub(super) bindings: Bindings<'a>,
    pub(super) class: StepClass,
    /// The stage at hand, and those after it.
    pub(super) label: &'a str,
    pub(super) later: &'a [Stage],
    pub(super) stage: usize,
    pub(super) launches: Vec<Launch>,
    pub(super) limits: Limits,
    grids: Address,
    scratch: std::cell::OnceCell<Scratch>,
}

impl<'a> Lowering<'a> {
    pub(super) fn new(Context { bindings, limits, grids }: Context<'a>, class: StepClass, label: &'a str) -> Self {
        Self {
            bindings,
            class,
            label,
            later: &[],
            stage: 0,
            launches: Vec::new(),
            limits,
            grids,
            scratch: Default::default(),
        }
    }

    pub(super) fn kernel(&self) -> Kernel {
        Kernel::new(self.descriptor(), self.limits.binding_bytes)
    }

    /// Adds the stage's main kernel or, with a `part`, one beside it.
    pub(super) fn launch(&mut self, part: Option<&str>, kernel: Kernel) -> Result<()> {
        let label = part.map_or_else(|| self.label.to_owned(), |part| format!("{}.{part}", self.label));
        let Limits { binding_bytes, bindings, grid } = self.limits;
        let longest = kernel.bindings.iter().map(|span| span.bytes).max().unwrap_or(0);
        for (what, wanted, most) in [
            ("bytes in one binding", longest, binding_bytes),
            ("bindings", kernel.bindings.len(), bindings),
            ("blocks along an axis", kernel.grid.into_iter().max().unwrap_or(0), grid),
        ] {
            if wanted > most {
                return Err(Error::Unsupported(format!(
                    "{label} needs {wanted} {what}, but a launch on Vulkan or Metal has at most {most} here\nhelp: try \
                     a smaller --ctx or --parallel, or use --device cpu"
                )));
            }
        }
        if !kernel.grid.contains(&0) {
            self.launches.push(Launch { label, kernel, experts_of: None });
        }
        Ok(())
    }

    pub(super) fn span(&self, offset: usize, bytes: usize) -> Span {
        Span { address: self.bindings.base + offset as u64, bytes }
    }

    pub(super) fn descriptor(&self) -> Span {
        self.span(0, StepClass::largest(self.bindings.capacity).descriptor_bytes())
    }

    pub(super) fn scratch(&self, region: Region) -> Span {
        let Bindings { program, capacity, layout, .. } = self.bindings;
        let Scratch(sizes) = self.scratch.get_or_init(|| ops::scratch(program, capacity));
        self.span(layout.scratch + sizes[..region as usize].iter().sum::<usize>(), sizes[region as usize])
    }

    /// All that the capacity gives an edge. Its numbers have 32 bits.
    pub(super) fn edge(&self, edge: EdgeIdx) -> Span {
        let Bindings { layout, capacity, program, .. } = self.bindings;
        let numbers = match layout.circuit.edge(edge).binds {
            Some(_) => capacity.outputs * program.output_width(),
            None => layout.circuit.rows(edge, capacity.rows) * self.width(edge),
        };
        self.span(layout.edge(edge).expect("the plan places every edge that a stage names"), 4 * numbers)
    }

    pub(super) fn width(&self, edge: EdgeIdx) -> usize {
        self.bindings.layout.circuit.edge(edge).dim_value as usize
    }

    /// Checks a width that kernels read four numbers at a time.
    pub(super) fn in_quads(&self, width: usize) -> Result<usize> {
        let ragged = || unsupported(format_args!("{}, whose width of {width} is no multiple of 4", self.label));
        width.is_multiple_of(4).then_some(width).ok_or_else(ragged)
    }

    /// A weight that is kept as floats.
    pub(super) fn vector(&self, weight: WeightIdx) -> Span {
        let place = self.bindings.layout.weight(weight);
        self.span(place.data, place.matrix_bytes)
    }

    pub(super) fn matrices(&self, index: WeightIdx) -> Result<Matrices> {
        let weight = self.bindings.program.weight(index);
        if !matrix::is_known(weight.format) {
            return Err(unsupported(format_args!("{}, a matrix in {}", weight.name, weight.format)));
        }
        let (address, shape) = (self.vector(index).address, [weight.matrices.len(), weight.rows, weight.columns]);
        Ok(Matrices { address, format: weight.format, shape, grids: self.grids, slots: None })
    }

    pub(super) fn cache(&self, index: StateIdx) -> Cache {
        let Bindings { layout, capacity, .. } = self.bindings;
        let state = layout.circuit.states()[index.0];
        let ((format, width, count), StateBytes { page, sequence, .. }) = (entries(state), Portable.state_bytes(state));
        if page == 0 {
            let (first, stride) = (self.span(layout.states.own(index), sequence), layout.states.sequence_bytes);
            let units = Array { first, stride, count: capacity.sequences };
            return Cache { units, placing: Placing::Ring(count), format, width };
        }
        let units = Array { first: self.span(layout.states.pages(index), page), stride: page, count: capacity.pages };
        let (group, per_sequence) =
            (if let State::Groups { group, .. } = state { group } else { 1 }, capacity.pages_per_sequence());
        let tables = self.span(layout.page_tables, 4 * capacity.sequences * per_sequence);
        Cache { units, placing: Placing::Pages { group, tables, per_sequence }, format, width }
    }

    /// Where a window's new entries wait in a step with [long runs](Self::has_long_runs).
    pub(super) fn fresh(&self, index: StateIdx) -> Cache {
        let Bindings { layout, capacity, .. } = self.bindings;
        let bytes = capacity.rows * Portable.state_bytes(layout.circuit.states()[index.0]).row;
        let units = Array { first: self.span(layout.states.fresh(index), bytes), stride: 0, count: 1 };
        Cache { units, placing: Placing::Rows, ..self.cache(index) }
    }

    /// Whether the step's rows could overrun a ring, and so are stored afterwards.
    pub(super) fn has_long_runs(&self) -> bool {
        self.class.has_runs && self.class.rows > GEMV_ROWS
    }
}

/// Consecutive parts of some memory, of these lengths.
pub(super) fn divide<const N: usize>(mut address: Address, lengths: [usize; N]) -> [Span; N] {
    lengths.map(|bytes| {
        let span = Span { address, bytes };
        address += bytes.next_multiple_of(256) as u64;
        span
    })
}

/// What they take together.
pub(super) fn divided_bytes<const N: usize>(lengths: [usize; N]) -> usize {
    lengths.iter().map(|bytes| bytes.next_multiple_of(256)).sum()
}
