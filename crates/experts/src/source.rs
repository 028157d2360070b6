//! A layer's experts in the model's files, and their layout on the host: three matrices in a row, each as in GGUF.

use dwell_model::Bytes;
use dwell_runtime::HostBank;

use crate::{Layer, ReadError, Reader};

/// Matrices start at whole requests of the bus.
const ALIGNMENT: usize = 256;

/// One layer's experts, as the model has them.
#[derive(Clone, Debug)]
pub struct Source {
    matrices: [Vec<Bytes>; 3],
    top_k: usize,
    starts: [usize; 4],
}

impl Source {
    /// From each expert's gate matrix, up matrix and down matrix, of which experts a token uses `top_k`. Ungated
    /// experts have no up matrices.
    ///
    /// # Panics
    /// Unless there are experts, and they are all of one size: each is read into the room that the first would need.
    pub fn new(matrices: [Vec<Bytes>; 3], top_k: usize) -> Self {
        let mut starts = [0_usize; 4];
        for (part, experts) in matrices.iter().enumerate() {
            let (len, is_missing) = (experts.first().map_or(0, Bytes::len), part == 1 && experts.is_empty());
            let are_all = is_missing || experts.len() == matrices[0].len().max(1);
            let are_alike = are_all && experts.iter().all(|matrix| matrix.len() == len);
            assert!(are_alike, "a layer's experts differ in size");
            starts[part + 1] = starts[part].strict_add(len.div_ceil(ALIGNMENT).strict_mul(ALIGNMENT));
        }
        Self { matrices, top_k, starts }
    }

    /// Where each matrix starts in an expert, and where the next expert does.
    pub fn starts(&self) -> [usize; 4] {
        self.starts
    }

    /// Its sizes on the host.
    pub fn layer(&self) -> Layer {
        Layer { experts: self.matrices[0].len(), top_k: self.top_k, bytes: self.starts[3] }
    }

    /// The size of its bank.
    pub fn bank_bytes(&self) -> usize {
        self.layer().experts.strict_mul(self.layer().bytes)
    }

    /// Fills a bank of [that size](Self::bank_bytes). The files are read, not mapped, so there is no second copy.
    pub fn fill(&self, bank: &mut HostBank) -> Result<(), ReadError> {
        let experts = bank.bytes_mut()[..self.bank_bytes()].chunks_mut(self.layer().bytes);
        let reads = experts.enumerate().flat_map(|(expert, bytes)| self.reads(expert, bytes.as_mut_ptr()));
        // SAFETY: each expert has a chunk of the borrowed bank to itself.
        unsafe { Reader::buffered().read(reads) }
    }

    /// Each matrix of an expert, and where it goes if the expert starts at `address`.
    pub fn reads(&self, expert: usize, address: *mut u8) -> impl Iterator<Item = (&Bytes, *mut u8)> {
        let parts = self.matrices.iter().zip(self.starts).filter(|(experts, _)| !experts.is_empty());
        parts.map(move |(experts, start)| (&experts[expert], address.wrapping_add(start)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every byte of a matrix is its expert's number, plus 10 for the up matrix and 20 for the down matrix.
    fn source(lens: &[usize]) -> Source {
        let experts = |base: u8| Vec::from_iter(lens.iter().zip(base..).map(|(&len, byte)| vec![byte; len].into()));
        Source::new([0, 10, 20].map(experts), 1)
    }

    #[test]
    fn a_bank_has_each_matrix_at_a_multiple_of_256_bytes() {
        let source = source(&[300, 300]);
        let mut bank = HostBank::new(source.bank_bytes()).unwrap();
        source.fill(&mut bank).unwrap();
        let expected = [0, 10, 20, 1, 11, 21].map(|byte| [vec![byte; 300], vec![0; 212]].concat());
        assert!(*bank.bytes_mut() == *expected.concat());
    }

    #[test]
    #[should_panic = "differ in size"]
    fn an_expert_that_would_overrun_its_room_is_refused() {
        source(&[256, 257]);
    }
}
