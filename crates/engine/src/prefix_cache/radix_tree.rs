//! The pool of KV pages, as a radix tree over their tokens.
//!
//! A node is one page. Its parent holds the positions before it, so a path from the root is a sequence, and sequences
//! with a common prefix share nodes. Tokens are only ever appended to a node, by the one sequence that ends in it. A
//! node with no references is idle: it stays until its page is needed, then is swapped out to host memory, and is
//! evicted when that is full too. Both go in LRU order, from the leaves up.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use dwell_exec::{CacheUnit, Executor, PAGE_TOKENS, Result, Saved};

use super::common_prefix_len;

type NodeId = usize;
/// Orders idle nodes. A parent is used whenever its child is, so the first has no child in the same place.
type LruKey = (u64, Reverse<usize>, NodeId);

/// Stands for the empty sequence, and has no page.
const ROOT: NodeId = 0;

#[derive(Default)]
struct Node {
    parent: NodeId,
    children: Vec<NodeId>,
    depth: usize,
    tokens: Vec<u32>,
    /// Its page on the device. If it has none, `spilled` has its bytes.
    page: Option<u32>,
    spilled: Saved,
    ref_count: usize,
    last_used: u64,
}

/// The pages that a running sequence references. Return it with [`RadixTree::release`].
#[derive(Default)]
pub(crate) struct PageTable {
    nodes: Vec<NodeId>,
    len: usize,
}

impl PageTable {
    /// The number of tokens whose keys and values are computed.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn pages(&self) -> usize {
        self.nodes.len()
    }
}

/// The longest cached prefix of some tokens. It is valid until the tree next changes.
pub(crate) struct Match {
    nodes: Vec<NodeId>,
    pub(crate) len: usize,
}

pub(crate) struct RadixTree {
    nodes: Vec<Node>,
    unused_ids: Vec<NodeId>,
    /// A stack, so that pages which were never needed are never touched, and take no memory on the CPU.
    free: Vec<u32>,
    idle_on_device: BTreeSet<LruKey>,
    idle_on_host: BTreeSet<LruKey>,
    page_bytes: usize,
    /// The number of pages in host memory, and its limit.
    spilled: usize,
    spill_limit: usize,
    clock: u64,
}

impl RadixTree {
    pub(crate) fn new(pages: usize, page_bytes: usize, spill_bytes: u64) -> Self {
        Self {
            nodes: vec![Node::default()],
            unused_ids: Vec::new(),
            free: (0..pages as u32).rev().collect(),
            idle_on_device: BTreeSet::new(),
            idle_on_host: BTreeSet::new(),
            page_bytes,
            spilled: 0,
            spill_limit: spill_bytes.checked_div(page_bytes as u64).unwrap_or(0) as usize,
            clock: 0,
        }
    }

    /// The pages on the device that hold idle nodes.
    pub(crate) fn idle(&self) -> usize {
        self.idle_on_device.len()
    }

    /// The pages that can be allocated: free or idle.
    pub(crate) fn available(&self) -> usize {
        self.free.len() + self.idle()
    }

    pub(crate) fn spilled_bytes(&self) -> u64 {
        (self.spilled * self.page_bytes) as u64
    }

    pub(crate) fn match_prefix(&self, tokens: &[u32]) -> Match {
        // Sequences that ran side by side can leave equal siblings, so several branches may have to be followed.
        let (mut branches, mut last, mut len) = (vec![ROOT], ROOT, 0);
        for (index, wanted) in tokens.chunks(PAGE_TOKENS).enumerate() {
            let parents = std::mem::take(&mut branches);
            for &child in parents.iter().flat_map(|&parent| &self.nodes[parent].children) {
                let common = common_prefix_len(&self.nodes[child].tokens, wanted);
                if common > 0 && index * PAGE_TOKENS + common > len {
                    (last, len) = (child, index * PAGE_TOKENS + common);
                }
                branches.extend((common == PAGE_TOKENS).then_some(child));
            }
        }
        let upwards = std::iter::successors(Some(last), |&node| Some(self.nodes[node].parent));
        let mut nodes: Vec<_> = upwards.take_while(|&node| node != ROOT).collect();
        nodes.reverse();
        Match { nodes, len }
    }

    /// How many available pages a sequence of `positions` needs, if it reuses the first `len` of a match.
    pub(crate) fn pages_needed(&self, found: &Match, len: usize, positions: usize) -> usize {
        let held = found.nodes[..len / PAGE_TOKENS].iter().filter(|&&node| self.nodes[node].ref_count > 0);
        positions.div_ceil(PAGE_TOKENS) - held.count()
    }

    /// Fills an empty table with the first `len` positions of a match, and maps it to a slot. The pages that this
    /// [needs](Self::pages_needed) must be available.
    pub(crate) fn attach(
        &mut self,
        executor: &mut dyn Executor,
        slot: usize,
        table: &mut PageTable,
        found: &Match,
        len: usize,
    ) -> Result<()> {
        let (whole, rest) = (len / PAGE_TOKENS, len % PAGE_TOKENS);
        let last = found.nodes.get(whole).copied().filter(|_| rest > 0);
        let can_append = |node: &NodeId| self.nodes[*node].tokens.len() == rest && self.nodes[*node].ref_count == 0;
        let taken_over = last.filter(can_append);
        // Read first, since allocating the copy may evict the original.
        let copy = match last.filter(|_| taken_over.is_none()) {
            Some(node) => Some((self.nodes[node].tokens[..rest].to_vec(), self.read(executor, node)?)),
            None => None,
        };
        for &node in found.nodes[..whole].iter().chain(&taken_over) {
            self.acquire(node);
            table.nodes.push(node);
        }
        for index in 0..table.nodes.len() {
            self.swap_in(executor, table.nodes[index])?;
        }
        if let Some((tokens, bytes)) = copy {
            let (node, page) = self.add_page(executor, table)?;
            executor.restore(CacheUnit::Page(page), &bytes)?;
            self.nodes[node].tokens = tokens;
        }
        table.len = len;
        self.map(executor, slot, table, 0)
    }

    /// Extends a table to hold `positions`. The pages must be available.
    pub(crate) fn grow(
        &mut self,
        executor: &mut dyn Executor,
        slot: usize,
        table: &mut PageTable,
        positions: usize,
    ) -> Result<()> {
        let mapped = table.pages();
        for _ in mapped..positions.div_ceil(PAGE_TOKENS) {
            self.add_page(executor, table)?;
        }
        self.map(executor, slot, table, mapped)
    }

    /// The pages that a table has on the device.
    pub(crate) fn pages_of(&self, table: &PageTable) -> impl Iterator<Item = u32> {
        table.nodes.iter().filter_map(|&node| self.nodes[node].page)
    }

    /// The page at `index` of a table.
    pub(crate) fn page_at(&self, table: &PageTable, index: usize) -> u32 {
        self.nodes[table.nodes[index]].page.expect("a table's pages are on the device")
    }

    /// The bytes of the page in which the first `len` tokens of a match end. None if a sequence uses it, which would have
    /// to wait for the copy.
    pub(crate) fn read_idle(&self, executor: &mut dyn Executor, found: &Match, len: usize) -> Result<Option<Saved>> {
        let node = (len <= found.len).then(|| found.nodes[(len - 1) / PAGE_TOKENS]);
        node.filter(|&node| self.nodes[node].ref_count == 0).map(|node| self.read(executor, node)).transpose()
    }

    /// Records that a step has computed these tokens.
    pub(crate) fn append(&mut self, table: &mut PageTable, tokens: &[u32]) {
        for &token in tokens {
            self.nodes[table.nodes[table.len / PAGE_TOKENS]].tokens.push(token);
            table.len += 1;
        }
    }

    /// Drops a table's references. Its pages stay cached.
    pub(crate) fn release(&mut self, table: PageTable) {
        self.clock += 1;
        for id in table.nodes.into_iter().rev() {
            let node = &mut self.nodes[id];
            (node.ref_count, node.last_used) = (node.ref_count - 1, self.clock);
            if node.tokens.is_empty() {
                self.evict(id);
            } else if node.ref_count == 0 {
                let lru_key = self.lru_key(id);
                self.idle_set(id).insert(lru_key);
            }
        }
    }

    fn lru_key(&self, id: NodeId) -> LruKey {
        (self.nodes[id].last_used, Reverse(self.nodes[id].depth), id)
    }

    fn idle_set(&mut self, id: NodeId) -> &mut BTreeSet<LruKey> {
        if self.nodes[id].page.is_some() { &mut self.idle_on_device } else { &mut self.idle_on_host }
    }

    fn acquire(&mut self, id: NodeId) {
        let lru_key = self.lru_key(id);
        self.idle_set(id).remove(&lru_key);
        self.nodes[id].ref_count += 1;
    }

    fn map(&self, executor: &mut dyn Executor, slot: usize, table: &PageTable, first: usize) -> Result<()> {
        let pages: Vec<u32> = table.nodes[first..].iter().filter_map(|&node| self.nodes[node].page).collect();
        if pages.is_empty() { Ok(()) } else { executor.map_pages(slot, first, &pages) }
    }

    fn read(&self, executor: &mut dyn Executor, id: NodeId) -> Result<Saved> {
        let Some(page) = self.nodes[id].page else { return Ok(self.nodes[id].spilled.clone()) };
        let bytes = Saved::default();
        executor.save(CacheUnit::Page(page), &bytes)?;
        Ok(bytes)
    }

    fn add_page(&mut self, executor: &mut dyn Executor, table: &mut PageTable) -> Result<(NodeId, u32)> {
        let page = self.allocate(executor)?;
        let (parent, depth) = (table.nodes.last().copied().unwrap_or(ROOT), table.nodes.len());
        let tokens = Vec::with_capacity(PAGE_TOKENS);
        let id = self.unused_ids.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        });
        self.nodes[id] = Node { parent, depth, tokens, page: Some(page), ref_count: 1, ..Node::default() };
        self.nodes[parent].children.push(id);
        table.nodes.push(id);
        Ok((id, page))
    }

    fn swap_in(&mut self, executor: &mut dyn Executor, id: NodeId) -> Result<()> {
        if self.nodes[id].page.is_some() {
            return Ok(());
        }
        // Its bytes stop counting now, so that the page swapped out for it can take their place.
        self.spilled -= 1;
        let page = self.allocate(executor).inspect_err(|_| self.spilled += 1)?;
        self.nodes[id].page = Some(page);
        executor.restore(CacheUnit::Page(page), &std::mem::take(&mut self.nodes[id].spilled))
    }

    fn allocate(&mut self, executor: &mut dyn Executor) -> Result<u32> {
        if self.free.is_empty() {
            let &(.., oldest) = self.idle_on_device.first().expect("the caller has checked that a page is available");
            self.swap_out(executor, oldest)?;
        }
        Ok(self.free.pop().expect("swapping out frees a page"))
    }

    /// Frees an idle node's page. The node is swapped out if host memory has room, or room can be made.
    fn swap_out(&mut self, executor: &mut dyn Executor, id: NodeId) -> Result<()> {
        let mut bytes = Saved::default();
        if self.spilled == self.spill_limit {
            let Some(&(.., oldest)) = self.idle_on_host.first() else {
                self.evict(id);
                return Ok(());
            };
            // Memory that is already paged in is several times quicker to fill.
            bytes = self.evict(oldest).recycle();
        }
        let (lru_key, page) = (self.lru_key(id), self.nodes[id].page.expect("it is on the device"));
        executor.save(CacheUnit::Page(page), &bytes)?;
        self.idle_on_device.remove(&lru_key);
        self.idle_on_host.insert(lru_key);
        (self.nodes[id].page, self.nodes[id].spilled) = (None, bytes);
        self.spilled += 1;
        self.free.push(page);
        Ok(())
    }

    /// Evicts an idle leaf, and returns its host buffer.
    fn evict(&mut self, id: NodeId) -> Saved {
        let lru_key = self.lru_key(id);
        self.idle_set(id).remove(&lru_key);
        let node = std::mem::take(&mut self.nodes[id]);
        assert!(node.children.is_empty() && node.ref_count == 0, "only an idle leaf may be dropped");
        self.nodes[node.parent].children.retain(|&child| child != id);
        match node.page {
            Some(page) => self.free.push(page),
            None => self.spilled -= 1,
        }
        self.unused_ids.push(id);
        node.spilled
    }
}
