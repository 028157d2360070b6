//! The memory that stages work in: what they ask for, and each worker's own.

use dwell_kernels::cpu::{Attention, Quantized, STRIP_ROWS, Sums, Workspace};
use half::f16;

use super::batches::{BATCH_ROWS, Batches};
use super::descriptor::TILE_ROWS;
use crate::Result;
use crate::try_alloc::reserve;

/// What a stage needs, or the most that any needs.
#[derive(Clone, Copy, Default)]
pub(super) struct ScratchSizes {
    /// Prepared floats for one row of a step.
    pub(super) input: usize,
    /// Floats that one command of a stage leaves for the next.
    pub(super) partials: usize,
    /// Floats that a task works in.
    pub(super) floats: usize,
    /// The bytes of a matrix's row.
    pub(super) row_bytes: usize,
    pub(super) experts: usize,
    /// The most rows that a product has for one row of a step.
    pub(super) top_k: usize,
    /// The query heads of a KV head.
    pub(super) group: usize,
    pub(super) head_dim: usize,
    /// Groups that an indexer chooses from.
    pub(super) groups: usize,
    /// The elements of a page that attention gathers entries into.
    pub(super) page: usize,
}

impl ScratchSizes {
    pub(super) fn max(self, other: Self) -> Self {
        Self {
            input: self.input.max(other.input),
            partials: self.partials.max(other.partials),
            floats: self.floats.max(other.floats),
            row_bytes: self.row_bytes.max(other.row_bytes),
            experts: self.experts.max(other.experts),
            top_k: self.top_k.max(other.top_k),
            group: self.group.max(other.group),
            head_dim: self.head_dim.max(other.head_dim),
            groups: self.groups.max(other.groups),
            page: self.page.max(other.page),
        }
    }
}

/// One worker's own memory.
pub(super) struct Scratch {
    pub(super) own: LocalRows,
    pub(super) matmul: MatmulScratch,
    pub(super) experts: Vec<u32>,
    pub(super) shares: Vec<f32>,
    pub(super) attention: Attention,
    pub(super) floats: Vec<f32>,
    pub(super) ranks: Vec<u64>,
    pub(super) page: Vec<f16>,
}

/// The part of a worker's memory that products work in.
pub(super) struct MatmulScratch {
    pub(super) batches: Batches,
    pub(super) workspace: Workspace,
    /// A batch's products with two strips.
    pub(super) sums: [Vec<Sums>; 2],
}

/// One worker's own prepared rows.
pub(super) struct LocalRows {
    pub(super) floats: Vec<f32>,
    pub(super) blocks: Vec<Quantized>,
}

impl Scratch {
    /// For steps of up to `rows` rows.
    pub(super) fn new(sizes: ScratchSizes, rows: usize) -> Result<Scratch> {
        let ScratchSizes { input, row_bytes, experts, top_k, group, head_dim, floats, groups, page, .. } = sizes;
        Ok(Scratch {
            own: LocalRows { floats: vec![0.0; input], blocks: vec![Quantized::default(); Quantized::row_len(input)] },
            matmul: MatmulScratch {
                batches: Batches::new(rows * top_k.max(1), experts)?,
                workspace: Workspace::new(row_bytes),
                sums: [(); 2].map(|()| vec![[0.0; STRIP_ROWS]; BATCH_ROWS]),
            },
            experts: vec![0; top_k],
            shares: vec![0.0; top_k],
            attention: Attention::new(TILE_ROWS * group, head_dim),
            floats: vec![0.0; floats],
            ranks: reserve(groups)?,
            page: vec![f16::ZERO; page],
        })
    }
}
