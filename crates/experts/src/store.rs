//! The bytes of a GPU's experts on the host: a bank for each layer, or a cache in front of the model's files.
//!
//! Either way an expert is its three matrices, one after the other, in GGUF's layout.

use dwell_model::Bytes;
use dwell_runtime::{Buffer, Device, HostBank, HostResidency, SettledBank};

use crate::{Cache, Layer, Placement, ReadError, Reader};

/// Matrices start at whole requests of the bus.
const ALIGNMENT: usize = 256;

/// An expert's number, and an address on the host.
type Located = (usize, usize);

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

struct Bank {
    settled: SettledBank,
    host: usize,
    /// Only of a bank that is pinned.
    device: Option<u64>,
}

enum Kind {
    Banks(Vec<Bank>),
    Files { cache: Box<Cache>, _memory: Buffer, host: usize, reader: Box<Reader> },
}

/// All experts of a model that a GPU runs. Host addresses are numbers here, valid for as long as each method says.
pub struct Store {
    sources: Vec<Source>,
    kind: Kind,
    /// The request of banks, which is served at once.
    group: Vec<Located>,
    bytes_read: u64,
}

impl Store {
    /// Of banks that were filled from these sources, and settled for `gpu`.
    pub fn of_banks(
        sources: Vec<Source>,
        banks: Vec<SettledBank>,
        cpu: &Device,
        gpu: &Device,
    ) -> dwell_runtime::Result<Self> {
        let locate = |settled: SettledBank| {
            let is_pinned = settled.residency.is_device_addressable();
            let device = is_pinned.then(|| settled.buffer.device_address(gpu)).transpose()?;
            Ok(Bank { host: settled.buffer.device_address(cpu)? as usize, device, settled })
        };
        Ok(Self::new(sources, Kind::Banks(banks.into_iter().map(locate).collect::<dwell_runtime::Result<_>>()?)))
    }

    /// Of the files, behind an empty cache.
    ///
    /// # Panics
    /// Unless the cache was made for these sources' [layers](Source::layer).
    pub fn of_files(sources: Vec<Source>, cache: Cache, cpu: &Device) -> dwell_runtime::Result<Self> {
        let suits = sources.iter().map(Source::layer).eq(cache.layers().iter().copied());
        assert!(suits, "the cache was made for other experts");
        let memory = HostBank::new(cache.bytes())?.settle(HostResidency::Pageable, cpu).buffer;
        let (host, reader) = (memory.device_address(cpu)? as usize, Box::new(Reader::direct()));
        Ok(Self::new(sources, Kind::Files { cache: Box::new(cache), _memory: memory, host, reader }))
    }

    fn new(sources: Vec<Source>, kind: Kind) -> Self {
        let most = sources.iter().map(|source| source.layer().experts).max().unwrap_or(0);
        Self { sources, kind, group: Vec::with_capacity(most), bytes_read: 0 }
    }

    /// The class that each layer's bank has. Files have none.
    pub fn residencies(&self) -> Vec<HostResidency> {
        match &self.kind {
            Kind::Banks(banks) => banks.iter().map(|bank| bank.settled.residency).collect(),
            Kind::Files { .. } => Vec::new(),
        }
    }

    /// Whether every expert is in memory, so that a request never waits for the disk.
    pub fn is_in_memory(&self) -> bool {
        matches!(self.kind, Kind::Banks(_))
    }

    /// What has been read from the files since the banks were filled.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// Where the GPU finds an expert, if its layer is pinned.
    pub fn device_address(&self, layer: usize, expert: usize) -> Option<u64> {
        let Kind::Banks(banks) = &self.kind else { return None };
        Some(banks[layer].device? + (expert * self.sources[layer].layer().bytes) as u64)
    }

    /// Where an expert is in memory, if it is, until the next [group](Self::next_group).
    pub fn host_address(&self, layer: usize, expert: usize) -> Option<usize> {
        match &self.kind {
            Kind::Banks(banks) => Some(banks[layer].host + expert * self.sources[layer].layer().bytes),
            Kind::Files { cache, host, .. } => cache.find(layer, expert).map(|offset| host + offset),
        }
    }

    /// Asks for these `experts`, of all the `choices` that a step made in a layer, for [`next_group`](Self::next_group).
    pub fn request(&mut self, layer: usize, choices: &[u32], experts: &[u32]) {
        self.group.clear();
        if let Kind::Files { cache, .. } = &mut self.kind {
            cache.observe(layer, choices);
            return cache.request(layer, experts);
        }
        for &expert in experts {
            self.group.extend(self.host_address(layer, expert as usize).map(|address| (expert as usize, address)));
        }
    }

    /// Brings as many of the request's experts into memory as fit at once. Gives each with its address, valid until
    /// the next call, and says whether they are the last.
    pub fn next_group(&mut self) -> Result<(&[Located], bool), ReadError> {
        let Kind::Files { cache, host, reader, .. } = &mut self.kind else { return Ok((&self.group, true)) };
        let (source, group) = (&self.sources[cache.requested_layer()], cache.next_group());
        self.group.clear();
        self.group.extend(group.iter().map(|placed| (placed.expert, *host + placed.offset)));
        let misses = group.iter().filter(|placed| placed.is_miss);
        self.bytes_read += (misses.clone().count() * source.layer().bytes) as u64;
        let reads = |&Placement { expert, offset, .. }| source.reads(expert, (*host + offset) as *mut u8);
        // SAFETY: each miss has a slot of the cache's memory to itself, and the last group's addresses have lapsed.
        unsafe { reader.read(misses.flat_map(reads)) }.inspect_err(|_| cache.forget_misses())?;
        Ok((&self.group, cache.is_served()))
    }

    /// Reads experts that have no [host address](Self::host_address) past the cache, each to its own address.
    ///
    /// # Safety
    /// Each address has room for an expert of the layer, which nothing else uses meanwhile.
    pub unsafe fn read(&mut self, layer: usize, experts: &[Located]) -> Result<(), ReadError> {
        let Kind::Files { reader, .. } = &mut self.kind else { return Ok(()) };
        let source = &self.sources[layer];
        self.bytes_read += (experts.len() * source.layer().bytes) as u64;
        // SAFETY: the caller vouches for the room.
        unsafe { reader.read(experts.iter().flat_map(|&(expert, address)| source.reads(expert, address as *mut u8))) }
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

    #[test]
    #[should_panic = "made for other experts"]
    fn a_cache_of_smaller_slots_is_refused() {
        let cache = Cache::new(&[source(&[256]).layer()], 1 << 20).unwrap();
        let _ = Store::of_files(vec![source(&[257])], cache, &Device::cpu(1).unwrap());
    }
}
