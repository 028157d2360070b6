//! Learns how to undo a GPU's repacking of a strip, by watching where it puts each bit.
//!
//! So no format needs a second description, which could disagree with its first.

use std::array::from_fn;

use dwell_kernels::gpu::offload::Recoding;

use crate::Result;

/// The unpacking of a strip, as a sum of terms for each of its 32-bit words.
pub(super) struct Unpacking {
    /// Term by term, and within each word by word: the number of a bit in the packed strip, and a mask. A term is that
    /// bit's word, rotated so that the bit is the lowest, under the mask. The first is two masks instead: of the
    /// nibbles of the sum that are recoded, and of the bits that are flipped.
    pub(super) terms: Vec<[u32; 2]>,
    pub(super) term_count: usize,
}

impl Unpacking {
    /// For strips of `words`, in blocks of `block_bytes`, unless `repack` loses some bit. That it does no more than recode
    /// nibbles, and move and flip bits, is for the caller to check.
    pub(super) fn learn(
        words: usize,
        block_bytes: usize,
        recoding: Option<Recoding>,
        mut repack: impl FnMut(&[u32]) -> Result<Vec<u32>>,
    ) -> Result<Option<Self>> {
        let Recoding { first_byte, codes } = recoding.unwrap_or(Recoding { first_byte: block_bytes, codes: 0 });
        let is_recoded = |byte: usize| if byte % block_bytes < first_byte { 0 } else { u8::MAX };
        let recoded =
            Vec::from_iter((0..words).map(|word| u32::from_le_bytes(from_fn(|at| is_recoded(4 * word + at)))));
        // Recoding turns this into the probe itself, of which the rest of the repacking only moves and flips bits.
        let mut repack = |probe: &dyn Fn(usize) -> u32| {
            let restore = |(word, &mask): (u32, &u32)| restore(word, codes) & mask | word & !mask;
            repack(&Vec::from_iter((0..words).map(probe).zip(&recoded).map(restore)))
        };
        let bit = |words: &[u32], index: usize| words[index / 32] >> (index % 32) & 1;
        let (bits, of_zeros) = (32 * words, repack(&|_| 0)?);
        // Bits count from 1. Each probe sets those whose number has one binary digit, which spells out every number.
        // It sets the even bits and the odd ones apart, so that no nibble is 15.
        let mut numbers = vec![0; 32 * of_zeros.len()];
        for (digit, half) in (0..=bits.ilog2()).flat_map(|digit| [(digit, 0), (digit, 1)]) {
            let word = |word: usize| {
                (half..32).step_by(2).map(|bit| (((32 * word + bit + 1) >> digit & 1) as u32) << bit).sum()
            };
            let packed = repack(&word)?;
            for (index, number) in numbers.iter_mut().enumerate() {
                *number |= ((bit(&packed, index) ^ bit(&of_zeros, index)) as usize) << digit;
            }
        }
        let mut places = vec![None; bits];
        for (index, number) in numbers.into_iter().enumerate().filter(|(_, number)| (1..=bits).contains(number)) {
            places[number - 1] = Some(index);
        }

        let mut sums = Vec::from_iter(recoded.iter().map(|&mask| vec![[mask, 0]]));
        for (index, place) in places.into_iter().enumerate() {
            let Some(place) = place else { return Ok(None) };
            let (sum, shift) = (&mut sums[index / 32], index % 32);
            let (lowest, mask) = ((place / 32 * 32 + (place + 32 - shift) % 32) as u32, 1 << shift);
            sum[0][1] |= bit(&of_zeros, place) << shift;
            match sum[1..].iter_mut().find(|term| term[0] == lowest) {
                Some(term) => term[1] |= mask,
                None => sum.push([lowest, mask]),
            }
        }
        let term_count = sums.iter().map(Vec::len).max().unwrap_or(0);
        let terms =
            (0..term_count).flat_map(|term| sums.iter().map(move |sum| sum.get(term).copied().unwrap_or([0, 0])));
        Ok(Some(Self { terms: terms.collect(), term_count }))
    }
}

/// Looks each nibble up in `codes`.
fn restore(word: u32, codes: u64) -> u32 {
    (0..32).step_by(4).map(|shift| ((codes >> (4 * (word >> shift & 15)) & 15) as u32) << shift).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds 1 to each nibble of the last two bytes, interleaves those of two words, flips signs, pads, and repeats a word.
    fn repack(strip: &[u32]) -> Vec<u32> {
        let &[a, b, c, d] = strip else { panic!("a strip has four words") };
        let d =
            [16, 20, 24, 28].into_iter().fold(d & 0xffff, |sum, at| sum | (((d >> at) + 1) % 16) << at).swap_bytes();
        let [low, high] = [0x0f0f_0f0f, 0xf0f0_f0f0];
        vec![d, a & low | (b & low) << 4, 0x1234, (a & high) >> 4 | b & high, c ^ 0x8080_8080, d]
    }

    #[test]
    fn the_terms_add_up_to_the_strip_that_was_repacked() {
        let recoding = Recoding { first_byte: 14, codes: 0xedcb_a987_6543_210f };
        let Unpacking { terms, term_count } =
            Unpacking::learn(4, 16, Some(recoding), |strip| Ok(repack(strip))).unwrap().unwrap();
        assert_eq!(terms.len(), 4 * term_count);
        for strip in [[0; 4], [u32::MAX; 4], [0x0123_4567, 0x89ab_cdef, 0xdead_beef, 0x1357_9bdf]] {
            let packed = repack(&strip);
            let term = |&[bit, mask]: &[u32; 2]| packed[bit as usize / 32].rotate_right(bit % 32) & mask;
            let unpack = |word: usize| {
                let [recoded, flipped] = terms[word];
                let sum = terms[4 + word..].iter().step_by(4).fold(flipped, |sum, it| sum ^ term(it));
                restore(sum, recoding.codes) & recoded | sum & !recoded
            };
            assert_eq!([0, 1, 2, 3].map(unpack), strip);
        }
    }

    #[test]
    fn a_repacking_that_drops_a_bit_cannot_be_undone() {
        assert!(Unpacking::learn(2, 8, None, |strip| Ok(vec![strip[0], strip[1] >> 1])).unwrap().is_none());
    }
}
