//! Copies what outlives a step to and from the host. Requests are checked, and no step is under way.

use super::card::Card;
use crate::{Kept, KeptBytes, Result};

pub(super) fn bytes(card: &Card) -> KeptBytes {
    KeptBytes { page: card.layout.page(0).map(|(_, len)| len).sum(), state: 0 }
}

pub(super) fn save(card: &Card, kept: Kept, mut into: &mut [u8]) -> Result<()> {
    let Kept::Page(page) = kept else { return Ok(()) };
    for (offset, len) in card.layout.page(page) {
        card.memory.read(offset, into.split_off_mut(..len).expect("the length is checked"))?;
    }
    Ok(())
}

pub(super) fn restore(card: &Card, kept: Kept, mut from: &[u8]) -> Result<()> {
    let Kept::Page(page) = kept else { return Ok(()) };
    for (offset, len) in card.layout.page(page) {
        card.memory.write(offset, from.split_off(..len).expect("the length is checked"))?;
    }
    Ok(())
}
