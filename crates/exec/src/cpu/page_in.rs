//! Brings mapped weights into the process before the first step, or puts dummy ones in their place.

use dwell_circuit::WeightIdx;
use dwell_circuit::internal::Op;
use dwell_model::Bytes;
use dwell_runtime::{Block, Kernel, Queue};

use crate::{Program, Result};

/// No system that Dwell runs on has smaller pages.
const PAGE_BYTES: usize = 4096;
/// Larger than any processor's caches.
const DUMMY_BYTES: usize = 512 << 20;
/// In every format, bytes of this are ordinary numbers.
const DUMMY_BYTE: u8 = 0x31;

impl Program {
    /// The same stages over meaningless matrices, to be timed without reading the model's. They all lie in one buffer,
    /// of at most a quarter of the `free` bytes. Tables of n-grams, and any matrix too large for that, stay as they are.
    pub fn with_dummy_weights(&self, free: u64) -> Self {
        let tables = self.circuit.nodes().iter().filter(|node| matches!(node.op, Op::Ngrams(_)));
        let (tables, mut program) = (Vec::from_iter(tables.flat_map(|node| node.op.weights())), self.clone());
        let is_replaced = |weight| !self.circuit.weight(weight).is_vector && !tables.contains(&weight);
        let weights = program.weights.iter_mut().enumerate().filter(|&(index, _)| is_replaced(WeightIdx(index)));
        let most = usize::try_from(free / 4).unwrap_or(usize::MAX);
        let matrices = Vec::from_iter(weights.flat_map(|(_, it)| &mut it.matrices).filter(|it| it.len() <= most));
        let lens = || matrices.iter().map(|matrix| matrix.len());
        let len = lens().fold(lens().sum::<usize>().min(DUMMY_BYTES).min(most), usize::max);
        let buffer = Bytes::from(vec![DUMMY_BYTE; len]);
        for (index, matrix) in matrices.into_iter().enumerate() {
            // Steps of the golden ratio spread any of them evenly, such as the few experts that each layer will choose.
            let start = ((index as f64 * 0.618_033_988_749_895).fract() * (len - matrix.len()) as f64) as usize & !63;
            *matrix = buffer.slice(start..start + matrix.len());
        }
        program
    }
}

/// Touches every page of every matrix that is multiplied, unless they would not all stay in memory. Otherwise each
/// expert would stall the first step that chose it, and a cold file would be read in no order. Derived matrices
/// are made in any case, since a step allocates nothing.
pub(super) fn page_in(program: &Program, queue: &Queue) -> Result<()> {
    // A step reads only a few rows of a table.
    let nodes = program.circuit.nodes().iter().filter(|node| !matches!(node.op, Op::Embed(_) | Op::Ngrams(_)));
    let multiplied =
        nodes.flat_map(|node| node.op.weights()).filter(|&weight| !program.circuit.weight(weight).is_vector);
    let mut matrices: Vec<Bytes> = multiplied.flat_map(|weight| &program.weight(weight).matrices).cloned().collect();
    let bytes: u64 = matrices.iter().map(|matrix| matrix.len() as u64).sum();
    let fits = queue.device().free_memory().is_ok_and(|free| bytes <= free);
    matrices.retain(|matrix| fits || matrix.is_derived());
    if matrices.is_empty() {
        return Ok(());
    }
    let grid = [matrices.len() as u32, 1, 1];
    let kernel = Kernel::host("page in", move |block: &Block| {
        let pages = matrices[block.index()[0] as usize].iter().step_by(PAGE_BYTES);
        std::hint::black_box(pages.fold(0, |all, byte| all ^ byte));
    });
    // SAFETY: the kernel takes no arguments, and only reads what it owns.
    Ok(unsafe { queue.dispatch(&kernel, grid, [1, 1, 1], &[]) }?.wait()?)
}
