//! Cuts a cache's bytes into slots.

use std::collections::BTreeMap;

/// One layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    /// How many it has.
    pub experts: usize,
    /// How many a token uses.
    pub top_k: usize,
    /// The size of one, which is not zero. Slots are as aligned as all layers' sizes are.
    pub bytes: usize,
}

/// A cache cannot hold the experts that one token uses in a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooSmall {
    /// The smallest size that can.
    pub needed: usize,
}

/// Refuses a size that [`cut`] cannot make one token's slots of.
pub(crate) fn check(layers: &[Layer], bytes: usize) -> Result<(), TooSmall> {
    let needed = most(layers, |layer| layer.top_k) * most(layers, |layer| layer.bytes);
    if bytes < needed { Err(TooSmall { needed }) } else { Ok(()) }
}

fn most(layers: &[Layer], size: fn(&Layer) -> usize) -> usize {
    layers.iter().map(size).max().unwrap_or(0)
}

/// Each size of slot, largest first, and how many have it, within `bytes` in all.
///
/// An expert can borrow a larger slot, so the largest size is served first, with room for a whole layer if there is
/// that much. Beyond that, every size has slots for the same share of its experts: first of those that are not held
/// `elsewhere`, which gives a number for each layer, and then of those that are.
pub(crate) fn cut(layers: &[Layer], bytes: usize, elsewhere: impl Fn(usize) -> usize) -> Vec<(usize, usize)> {
    let mut classes = BTreeMap::<usize, [usize; 2]>::new();
    for (index, layer) in layers.iter().enumerate() {
        let ([lacking, held], count) = (classes.entry(layer.bytes).or_default(), elsewhere(index));
        (*lacking, *held) = (*lacking + layer.experts - count, *held + count);
    }
    let mut wanted = [0, 1].map(|kind| classes.iter().map(|(size, experts)| size * experts[kind]).sum::<usize>());
    let (mut sizes, mut slots, mut left) = (Vec::new(), 0, bytes);
    for (size, experts) in classes.into_iter().rev() {
        let share = |kind: usize, room: usize| {
            (experts[kind] as u128 * room.min(wanted[kind]) as u128 / wanted[kind].max(1) as u128) as usize
        };
        let share = share(0, left) + share(1, left.saturating_sub(wanted[0]));
        let least = most(layers, |layer| layer.experts).saturating_sub(slots);
        let count = share.max(least).min(left / size);
        sizes.push((size, count));
        slots += count;
        left -= count * size;
        wanted = [0, 1].map(|kind| wanted[kind] - experts[kind] * size);
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(bytes: usize) -> Result<[usize; 2], TooSmall> {
        let layers = [10, 30, 10, 30, 10, 30].map(|bytes| Layer { experts: 4, top_k: 2, bytes });
        let [(30, large), (10, small)] = cut(&layers, bytes, |_| 0)[..] else { panic!("the sizes are the layers'") };
        check(&layers, bytes).map(|()| [large, small])
    }

    #[test]
    fn each_size_gets_the_same_share_and_no_more_than_it_can_use() {
        assert_eq!(counts(240), Ok([6, 6]));
        assert_eq!(counts(480), Ok([12, 12]));
        assert_eq!(counts(usize::MAX), Ok([12, 12]));
    }

    #[test]
    fn experts_that_are_held_elsewhere_get_only_what_the_others_leave() {
        let layers = [10, 30, 10, 30, 10, 30].map(|bytes| Layer { experts: 4, top_k: 2, bytes });
        let cut = |bytes| cut(&layers, bytes, |layer| 2 * (layer % 2));
        assert_eq!(cut(300), [(30, 6), (10, 12)]);
        assert_eq!(cut(390), [(30, 9), (10, 12)]);
        assert_eq!(cut(200), [(30, 4), (10, 8)]);
    }

    #[test]
    fn a_small_cache_serves_the_largest_experts_first() {
        assert_eq!(counts(130), Ok([4, 1]));
        assert_eq!(counts(60), Ok([2, 0]));
        assert_eq!(counts(59), Err(TooSmall { needed: 60 }));
    }
}
