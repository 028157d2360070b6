//! Brings mapped weights into the process before the first step.

use dwell_circuit::internal::Op;
use dwell_model::Bytes;
use dwell_runtime::{Block, Kernel, Queue};

use crate::{Program, Result};

/// No system that Dwell runs on has smaller pages.
const PAGE_BYTES: usize = 4096;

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
