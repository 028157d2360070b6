//! What a row of sparse or compressed latent attention sees, as a list: its groups' entries, and then its last
//! positions. The list is copied into a page, 64 entries at a time, so the cost follows its length and not the context's.

use std::ops::Range;

use dwell_circuit::internal::Attend;
use dwell_kernels::cpu::HeadLayout;
use dwell_kernels::layout::PAGE_TOKENS;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::Result;
use crate::cpu::descriptor::Descriptor;
use crate::cpu::memory::Memory;
use crate::cpu::states::GroupKeys;
use crate::cpu::table::Table;

pub(super) struct Gather {
    /// The positions in a group.
    group: usize,
    /// The groups that each row sees, if not all.
    chosen: Option<Table<u32>>,
    /// If a group is one entry and not its positions: the edge that gives it, and where it is kept.
    compressed: Option<(Table<f32>, GroupKeys)>,
}

impl Gather {
    pub(super) fn of(stage: &Attend, memory: &Memory) -> Result<Option<Self>> {
        let group = stage.compressed.map(|it| it.group).or(stage.sparse.map(|it| it.group));
        let Some(group) = group.filter(|_| stage.gathers()) else { return Ok(None) };
        let compressed =
            stage.compressed.map(|it| memory.edge(it.keys).map(|edge| (edge, memory.states.group_keys(it.state))));
        let chosen = stage.sparse.map(|sparse| memory.edge(sparse.groups));
        Ok(Some(Gather { group, chosen: chosen.transpose()?, compressed: compressed.transpose()? }))
    }

    /// Of a row with this reach: the number of its groups' entries, and the positions after them.
    fn parts(&self, reach: Range<usize>) -> (usize, Range<usize>) {
        let whole = reach.end / self.group;
        let groups = self.chosen.as_ref().map_or(whole, |chosen| whole.min(chosen.width()));
        if self.compressed.is_some() { (groups, reach) } else { (groups * self.group, whole * self.group..reach.end) }
    }

    pub(super) fn len(&self, reach: Range<usize>) -> usize {
        let (grouped, last) = self.parts(reach);
        grouped + last.len()
    }

    /// Stores the compressed keys that a step's rows complete.
    ///
    /// # Safety
    /// No other task of this command uses any.
    pub(super) unsafe fn store(&self, step: &Descriptor) {
        let Some((edge, keys)) = &self.compressed else { return };
        for row in 0..step.rows.len() {
            // SAFETY: an earlier stage wrote the edge, and the caller has the keys to itself.
            if let (key, Some(stored)) = unsafe { (edge.rows(row..row + 1), keys.completed::<f16>(step, row)) } {
                stored.convert_from_f32_slice(key);
            }
        }
    }

    /// Fills a page with the `index`-th 64 entries of a row's list. `page` finds those of the layer's own KV cache.
    ///
    /// # Safety
    /// No task of this command stores a compressed key.
    pub(super) unsafe fn fill<'a>(
        &self,
        (step, row, reach): (&Descriptor, usize, Range<usize>),
        index: usize,
        layout: HeadLayout,
        page: impl Fn(usize) -> &'a [f16],
        into: &mut [f16],
    ) {
        let (grouped, last) = self.parts(reach);
        // SAFETY: an earlier stage wrote the edge.
        let chosen = self.chosen.as_ref().map(|chosen| unsafe { chosen.rows(row..row + 1) });
        let number = |at: usize| chosen.map_or(at, |chosen| chosen[at] as usize);
        for (slot, entry) in (index * PAGE_TOKENS..grouped + last.len()).take(PAGE_TOKENS).enumerate() {
            let position = match &self.compressed {
                _ if entry >= grouped => last.start + entry - grouped,
                None => number(entry / self.group) * self.group + entry % self.group,
                Some((_, keys)) => {
                    // SAFETY: the caller rules out writers.
                    let key = unsafe { keys.keys(step.pages(row), number(entry)..number(entry) + 1) };
                    layout.value_mut(into, slot).copy_from_slice(key);
                    continue;
                }
            };
            layout.copy((page(position / PAGE_TOKENS), position % PAGE_TOKENS), (into, slot));
        }
    }
}
