//! Copies what outlives a step to and from the host. Requests are checked, and no step is under way.

use super::card::Card;
use super::ngrams::Lookups;
use crate::{Kept, KeptBytes, Result};

pub(super) fn bytes(card: &Card, lookups: &Lookups) -> KeptBytes {
    let on_card = |kept| card.layout.states.parts(kept).map(|(_, len)| len).sum::<usize>();
    KeptBytes { page: on_card(Kept::Page(0)), state: on_card(Kept::State(0)) + lookups.past(0).len() }
}

pub(super) fn save(card: &Card, lookups: &Lookups, kept: Kept, mut into: &mut [u8]) -> Result<()> {
    for (offset, len) in card.layout.states.parts(kept) {
        card.memory.read(offset, into.split_off_mut(..len).expect("the length is checked"))?;
    }
    if let Kept::State(sequence) = kept {
        into.copy_from_slice(lookups.past(sequence));
    }
    Ok(())
}

pub(super) fn restore(card: &Card, lookups: &mut Lookups, kept: Kept, mut from: &[u8]) -> Result<()> {
    for (offset, len) in card.layout.states.parts(kept) {
        card.memory.write(offset, from.split_off(..len).expect("the length is checked"))?;
    }
    if let Kept::State(sequence) = kept {
        lookups.past_mut(sequence).copy_from_slice(from);
    }
    Ok(())
}
