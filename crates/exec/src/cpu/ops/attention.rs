//! The attention stage. Every task is about one KV head, and serves all the query heads that share it.

use std::iter::successors;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dwell_circuit::internal::{Attend, Pairing, Relative, Rope, Sinks, State};
use dwell_kernels::Activation;
use dwell_kernels::cpu::{self, HeadLayout, Level};
use dwell_kernels::layout::{INVARIANT_ROWS, PAGE_TOKENS};
use half::f16;

use super::gather::Gather;
use crate::cpu::command::{Commands, CpuOp, TaskContext, body};
use crate::cpu::descriptor::Descriptor;
use crate::cpu::inputs::{Gains, vector};
use crate::cpu::memory::Memory;
use crate::cpu::scratch::{Scratch, ScratchSizes};
use crate::cpu::states::head_layout;
use crate::cpu::table::{Table, span};
use crate::{Capacity, Program, Result};

/// The most parts that a context is split into, in a step of few rows. The split follows only the length of the context, so that
/// results do not depend on the number of threads.
const MAX_SPLITS: usize = 32;

/// The fewest pages that are worth a split.
const SPLIT_PAGES: usize = 2;

/// Storing is shared out by the page's number modulo this, so that no two tasks write one page.
const PAGE_CLASSES: usize = 8;

struct Layer {
    level: Level,
    stage: Attend,
    layout: HeadLayout,
    /// The query heads for each KV head.
    group: usize,
    query: Table<f32>,
    query_norm: Option<Gains>,
    /// The queries for the values.
    latent: Option<Table<f32>>,
    stored: Option<NewKv>,
    /// The groups that each row sees, and the positions in one.
    sparse: Option<(Table<u32>, usize)>,
    /// With this, each row attends alone, and its pages are those of its list.
    gather: Option<Gather>,
    window: Option<usize>,
    /// Of its state: 0 for the model, and 1 for a drafter.
    owner: usize,
    /// Empty if there are none.
    sinks: Vec<f32>,
    row_sinks: Option<Table<f32>>,
    relative: Option<RelativeBias>,
    gates: Option<Table<f32>>,
    output: Table<f32>,
    rotations: usize,
    cache: Table<f16>,
    /// Where the layer's heads start in a page.
    offset: usize,
    /// For each query head of each of a few rows, the state of each split.
    partials: Table<f32>,
    /// For each KV head of each of a few tiles, the splits that have finished.
    finished: Vec<AtomicUsize>,
}

/// The keys and then the values, each with its norm.
type NewKv = [(Table<f32>, Option<Gains>); 2];

struct RelativeBias {
    queries: Table<f32>,
    /// A row for each element of the distances' vectors, the furthest first, so that keys meet them in their order.
    distances: Vec<f32>,
    extent: usize,
}

impl RelativeBias {
    fn new(memory: &Memory, Relative { queries, distances, .. }: Relative) -> Result<Self> {
        let (weight, vectors) = (memory.program.weight(distances), vector(&memory.program, distances));
        let places = (0..weight.columns).flat_map(|at| (at..vectors.len()).step_by(weight.columns).rev());
        Ok(Self {
            queries: memory.edge(queries)?,
            distances: places.map(|place| vectors[place]).collect(),
            extent: weight.rows,
        })
    }

    /// Adds a head's bias to its scores for the `page`-th page. The row is at position `end - 1`.
    fn add(&self, level: Level, (row, head): (usize, usize), end: usize, page: usize, scores: &mut [f32]) {
        let first = page * PAGE_TOKENS;
        let keys = end.saturating_sub(self.extent).max(first)..end.min(first + PAGE_TOKENS);
        if !keys.is_empty() {
            // SAFETY: an earlier stage wrote the edge.
            let query = unsafe { self.queries.part(row, span(head, self.distances.len() / self.extent)) };
            let rows = self.distances.chunks(self.extent).map(|row| &row[keys.start + self.extent - end..]);
            cpu::add_weighted(
                level,
                query.iter().copied().zip(rows),
                &mut scores[keys.start - first..keys.end - first],
            );
        }
    }
}

fn layout_of(attend: &Attend, program: &Program) -> HeadLayout {
    let layout = head_layout(program.circuit.states()[attend.state.0]);
    if attend.latent.is_some() { layout.latent() } else { layout }
}

impl CpuOp for Attend {
    fn scratch(&self, program: &Program, _: Capacity) -> ScratchSizes {
        let layout = layout_of(self, program);
        let partials = INVARIANT_ROWS * self.heads * MAX_SPLITS * layout.partial_len();
        let (group, floats) = (self.heads / self.kv_heads, self.head_dim + self.value_dim);
        ScratchSizes {
            partials,
            group,
            head_dim: layout.query_dim(),
            floats,
            page: if self.gathers() { layout.page_len() } else { 0 },
            ..Default::default()
        }
    }

    fn commands(&self, memory: &Memory, descriptor: &mut Descriptor) -> Result<Commands> {
        let (state, (cache, offset)) = (memory.program.circuit.states()[self.state.0], memory.states.pages(self.state));
        let layout = layout_of(self, &memory.program);
        let normed = |edge, norm| memory.edge(edge).map(|edge| (edge, Gains::new(&memory.program, norm)));
        let stored =
            self.stored.map(|kv| Result::<_>::Ok([normed(kv.key, kv.key_norm)?, normed(kv.value, kv.value_norm)?]));
        let layer = Arc::new(Layer {
            level: memory.level,
            stage: self.clone(),
            layout,
            group: self.heads / self.kv_heads,
            query: memory.edge(self.query)?,
            query_norm: Gains::new(&memory.program, self.query_norm),
            latent: self.latent.map(|edge| memory.edge(edge)).transpose()?,
            stored: stored.transpose()?,
            sparse: self
                .sparse
                .map(|sparse| memory.edge(sparse.groups).map(|groups| (groups, sparse.group)))
                .transpose()?,
            gather: Gather::of(self, memory)?,
            window: if let State::Windowed { window, .. } = state { Some(window) } else { None },
            owner: memory.states.owner(self.state),
            sinks: if let Some(Sinks::Weight(sinks)) = self.sinks {
                vector(&memory.program, sinks)
            } else {
                Vec::new()
            },
            row_sinks: if let Some(Sinks::Edge(sinks)) = self.sinks { Some(memory.edge(sinks)?) } else { None },
            relative: self.relative.map(|relative| RelativeBias::new(memory, relative)).transpose()?,
            gates: self.gate.map(|edge| memory.edge(edge)).transpose()?,
            output: memory.edge(self.output)?,
            rotations: match self.rope {
                Some(rope) => descriptor.add_rotations(vector(&memory.program, rope.frequencies), rope.offset)?,
                None => descriptor.add_rotations(Vec::new(), 0)?,
            },
            cache,
            offset,
            partials: memory.partials.view(0, INVARIANT_ROWS * self.heads, MAX_SPLITS * layout.partial_len()),
            finished: (0..INVARIANT_ROWS * self.kv_heads).map(|_| AtomicUsize::new(0)).collect(),
        });
        let general = || vec![(".store", body(&layer, Layer::store_rows)), ("", body(&layer, Layer::attend_rows))];
        Ok(Commands::of(if self.gathers() { general() } else { vec![("", body(&layer, Layer::decode))] }, general()))
    }
}

/// Turns a head's pairs by these sines and cosines, and multiplies all of it by `scale`.
pub(super) fn rotate(
    head: &mut [f32],
    turns: impl ExactSizeIterator<Item = (f32, f32)>,
    rope: Option<Rope>,
    scale: f32,
) {
    let Some(rope) = rope else { return head.iter_mut().for_each(|value| *value *= scale) };
    let (factor, (pairs, rest)) = (scale * rope.magnitude, head.split_at_mut(2 * turns.len()));
    let turn = |first: &mut f32, second: &mut f32, (sin, cos): (f32, f32)| {
        (*first, *second) = ((*first * cos - *second * sin) * factor, (*first * sin + *second * cos) * factor);
    };
    match rope.pairing {
        Pairing::Adjacent => pairs.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([a, b], by)| turn(a, b, by)),
        Pairing::Halves => {
            let (low, high) = pairs.split_at_mut(turns.len());
            low.iter_mut().zip(high).zip(turns).for_each(|((a, b), by)| turn(a, b, by));
        }
    }
    rest.iter_mut().for_each(|value| *value *= scale);
}

/// A bit for each of these positions that is in a sequence's `page`-th page.
pub(super) fn bits(positions: Range<usize>, page: usize) -> u64 {
    let below = |position: usize| !u64::MAX.unbounded_shl(position.saturating_sub(page * PAGE_TOKENS) as u32);
    below(positions.end) & !below(positions.start)
}

impl Layer {
    /// A KV head's part of a page.
    fn place(&self, kv_head: usize) -> Range<usize> {
        let within = span(kv_head, self.layout.page_len());
        self.offset + within.start..self.offset + within.end
    }

    fn table<'a>(&self, step: &'a Descriptor, row: usize) -> &'a [u32] {
        if self.window.is_some() { step.window_pages(self.owner, row) } else { step.pages(row) }
    }

    /// The positions within a row's reach.
    fn reach(&self, step: &Descriptor, row: usize) -> Range<usize> {
        let end = step.rows[row].position as usize + 1;
        self.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    /// The entries of their table that consecutive rows of one sequence reach.
    fn pages(&self, step: &Descriptor, rows: Range<usize>) -> Range<usize> {
        match &self.gather {
            Some(gather) => 0..gather.len(self.reach(step, rows.start)).div_ceil(PAGE_TOKENS),
            None => self.reach(step, rows.start).start / PAGE_TOKENS..self.table(step, rows.end - 1).len(),
        }
    }

    /// The positions that a row sees of its `page`-th page.
    fn visible(&self, step: &Descriptor, row: usize, page: usize) -> u64 {
        let reach = self.reach(step, row);
        let Some((groups, size)) = &self.sparse else { return bits(reach, page) };
        let whole = reach.end / size;
        // SAFETY: an earlier stage wrote the edge.
        let groups = unsafe { groups.part(row, 0..whole.min(groups.width())) };
        let groups = &groups[groups.partition_point(|&group| (group as usize + 1) * size <= page * PAGE_TOKENS)..];
        let near = groups.iter().map(|&group| bits(span(group as usize, *size), page)).take_while(|&bits| bits != 0);
        near.fold(bits(whole * size..reach.end, page), |all, bits| all | bits) & bits(reach, page)
    }

    /// Stores one head of a row's key and value.
    ///
    /// # Safety
    /// No other task of this command uses that head of the row's page.
    unsafe fn store(&self, step: &Descriptor, row: usize, kv_head: usize, scratch: &mut [f32]) {
        let Some(stored) = &self.stored else { return };
        let (position, Attend { head_dim, value_dim, .. }) = (step.rows[row].position as usize, &self.stage);
        let (key, value) = scratch[..head_dim + value_dim].split_at_mut(*head_dim);
        for ((edge, norm), into) in stored.iter().zip([&mut *key, &mut *value]) {
            // SAFETY: an earlier stage wrote the edge.
            Gains::apply(norm.as_ref(), self.level, unsafe { edge.part(row, span(kv_head, into.len())) }, into);
        }
        rotate(key, step.turns(self.rotations, row).iter().copied(), self.stage.rope, 1.0);
        let page = self.table(step, row)[position / PAGE_TOKENS] as usize;
        // SAFETY: the caller has it to itself.
        self.layout.store(
            unsafe { self.cache.part_mut(page, self.place(kv_head)) },
            position % PAGE_TOKENS,
            key,
            value,
        );
    }

    /// Each row and query head of a KV head, in the order that [`Attention`] numbers them.
    fn queries(&self, rows: Range<usize>, kv_head: usize) -> impl Iterator<Item = (usize, usize)> {
        rows.flat_map(move |row| span(kv_head, self.group).map(move |head| (row, head)))
    }

    /// One head of the queries or of the gates.
    fn head<'a>(&self, edge: &'a Table<f32>, row: usize, head: usize, is_gate: bool) -> &'a [f32] {
        let index = if self.stage.has_interleaved_gates() { 2 * head + usize::from(is_gate) } else { head };
        // SAFETY: an earlier stage wrote the edge.
        unsafe { edge.part(row, span(index, self.stage.head_dim)) }
    }

    /// Writes one head of a row's result, which `result` gives, through its gate.
    ///
    /// # Safety
    /// That head of the row is this task's.
    unsafe fn write(&self, row: usize, head: usize, scratch: &mut [f32], result: impl FnOnce(&mut [f32])) {
        // SAFETY: the caller has it to itself.
        let output = unsafe { self.output.part_mut(row, span(head, self.stage.value_dim)) };
        result(output);
        if let Some(gates) = &self.gates {
            let opened = &mut scratch[..output.len()];
            opened.copy_from_slice(self.head(gates, row, head, true));
            cpu::activate(self.level, Activation::Sigmoid, opened);
            output.iter_mut().zip(opened).for_each(|(output, opened)| *output *= *opened);
        }
    }

    /// Has consecutive rows of one sequence attend over some of its pages. The sinks go with the first page.
    ///
    /// # Safety
    /// No other task of this command writes that head of those pages.
    unsafe fn attend(
        &self,
        step: &Descriptor,
        rows: Range<usize>,
        kv_head: usize,
        pages: Range<usize>,
        Scratch { attention: with, page: gathered, .. }: &mut Scratch,
    ) {
        let queries = with.begin(self.layout, rows.len() * self.group).chunks_exact_mut(self.layout.query_dim());
        for (query, (row, head)) in queries.zip(self.queries(rows.clone(), kv_head)) {
            let (query, for_value) = query.split_at_mut(self.stage.head_dim);
            if let Some(latent) = &self.latent {
                // SAFETY: an earlier stage wrote the edge.
                let from = unsafe { latent.part(row, span(head, for_value.len())) };
                for_value.iter_mut().zip(from).for_each(|(into, from)| *into = from * self.stage.scale);
            }
            Gains::apply(self.query_norm.as_ref(), self.level, self.head(&self.query, row, head, false), query);
            rotate(query, step.turns(self.rotations, row).iter().copied(), self.stage.rope, self.stage.scale);
        }
        if self.stage.sinks.is_some() && pages.start == self.pages(step, rows.clone()).start {
            for (query, (row, head)) in self.queries(rows.clone(), kv_head).enumerate() {
                // SAFETY: an earlier stage wrote the edge.
                let sinks = self.row_sinks.as_ref().map_or(&self.sinks[..], |edge| unsafe { edge.rows(row..row + 1) });
                with.sink(query, sinks[head]);
            }
        }
        let table = self.table(step, rows.end - 1);
        // SAFETY: the caller rules out writers.
        let page = |index: usize| unsafe { self.cache.part(table[index] as usize, self.place(kv_head)) };
        if let Some(gather) = &self.gather {
            let (reach, gathered) = (self.reach(step, rows.start), &mut gathered[..self.layout.page_len()]);
            for index in pages {
                // SAFETY: as above.
                unsafe { gather.fill((step, rows.start, reach.clone()), index, self.layout, page, gathered) };
                let visible = bits(0..gather.len(reach.clone()), index);
                with.attend(self.level, self.group, 0..1, |_| gathered, |_, _| visible, |_, _, _| ());
            }
            return;
        }
        let bias = |query: usize, page: usize, scores: &mut [f32]| {
            if let Some(relative) = &self.relative {
                let (row, head) = (rows.start + query / self.group, kv_head * self.group + query % self.group);
                relative.add(self.level, (row, head), self.reach(step, row).end, page, scores);
            }
        };
        with.attend(self.level, self.group, pages, page, |row, page| self.visible(step, rows.start + row, page), bias);
    }

    fn decode(&self, context: TaskContext<'_>) {
        self.attend_splits(context, true);
    }

    fn attend_rows(&self, context: TaskContext<'_>) {
        if context.step.rows.len() <= INVARIANT_ROWS {
            self.attend_splits(context, false);
        } else {
            self.attend_tiles(context);
        }
    }

    /// A task is one split of the context of a tile, and the last to finish merges them all. A tile's rows reach the
    /// same pages, so each is split as it would be alone. If it `stores` a single row, the last split does that.
    fn attend_splits(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>, stores: bool) {
        let (Attend { heads, kv_heads, .. }, partial_len) = (&self.stage, self.layout.partial_len());
        let owner = |row: usize| if self.gather.is_some() { row } else { step.rows[row].sequence as usize };
        let reached = |row: usize| (owner(row), self.pages(step, row..row + 1));
        let tile_from =
            |first| first..(first..step.rows.len()).take_while(|&row| reached(row) == reached(first)).count() + first;
        let tiles = successors(Some(tile_from(0)), |tile| Some(tile_from(tile.end)).filter(|tile| !tile.is_empty()));
        let splits_of = |tile: &Range<usize>| reached(tile.start).1.len().div_ceil(SPLIT_PAGES).min(MAX_SPLITS);
        let most = tiles.clone().map(|tile| splits_of(&tile)).max().unwrap_or(0);
        for task in tasks.of(tiles.clone().count() * kv_heads * most) {
            let (unit, split) = (task.index / most, task.index % most);
            let (rows, kv_head) = (tiles.clone().nth(unit / kv_heads).expect("tiles were counted"), unit % kv_heads);
            let ((_, pages), splits) = (reached(rows.start), splits_of(&rows));
            if split >= splits {
                continue;
            }
            let own_pages =
                pages.start + split * pages.len() / splits..pages.start + (split + 1) * pages.len() / splits;
            // SAFETY: a single row's page is none of the earlier ones, so only its last split touches it. Otherwise
            // `store_rows` ran before this command.
            unsafe {
                if stores && split + 1 == splits {
                    self.store(step, 0, kv_head, &mut scratch.floats);
                }
                self.attend(step, rows.clone(), kv_head, own_pages, scratch);
            }
            for (query, (row, head)) in self.queries(rows.clone(), kv_head).enumerate() {
                // SAFETY: this split of the head is this task's.
                let partial = unsafe { self.partials.part_mut(row * heads + head, span(split, partial_len)) };
                scratch.attention.save(query, partial);
            }
            if self.finished[unit].fetch_add(1, Ordering::AcqRel) + 1 == splits {
                self.finished[unit].store(0, Ordering::Relaxed);
                for (row, head) in self.queries(rows, kv_head) {
                    // SAFETY: the counter orders every split's writes before this, and one task alone gets here.
                    unsafe {
                        let partials = self.partials.part(row * heads + head, 0..splits * partial_len);
                        self.write(row, head, &mut scratch.floats, |output| cpu::merge(partials, output));
                    }
                }
            }
        }
    }

    /// A task is one class of pages.
    fn store_rows(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        for task in tasks.of(self.stage.kv_heads * PAGE_CLASSES) {
            let (kv_head, class) = (task.index / PAGE_CLASSES, task.index % PAGE_CLASSES);
            if let (Some(gather), 0) = (&self.gather, task.index) {
                // SAFETY: no other task stores compressed keys.
                unsafe { gather.store(step) };
            }
            let in_class =
                |&row: &usize| self.table(step, row).last().is_some_and(|&page| page as usize % PAGE_CLASSES == class);
            for row in (0..step.rows.len()).filter(in_class) {
                // SAFETY: this head of the pages of this class is this task's.
                unsafe { self.store(step, row, kv_head, &mut scratch.floats) };
            }
        }
    }

    /// A task is one tile of rows.
    fn attend_tiles(&self, TaskContext { step, tasks, scratch }: TaskContext<'_>) {
        let tiles = if self.gather.is_some() { step.rows.len() } else { step.tiles.len() };
        for task in tasks.of(self.stage.kv_heads * tiles) {
            let (kv_head, tile) = (task.index / tiles, task.index % tiles);
            let rows = if self.gather.is_some() { tile..tile + 1 } else { step.tiles[tile].clone() };
            let pages = self.pages(step, rows.clone());
            // SAFETY: `store_rows` ran before this command, which writes no page.
            unsafe { self.attend(step, rows.clone(), kv_head, pages, scratch) };
            for (query, (row, head)) in self.queries(rows.clone(), kv_head).enumerate() {
                // SAFETY: these heads of the tile's rows are this task's.
                unsafe { self.write(row, head, &mut scratch.floats, |output| scratch.attention.finish(query, output)) };
            }
        }
    }
}
