//! The bytes of a GPU's experts on the host: a bank for each layer, or a cache in front of the model's files.
//!
//! Either way an expert is its three matrices, one after the other, in GGUF's layout.

use dwell_model::Bytes;
use dwell_runtime::{Buffer, Device, HostBank, HostResidency, SettledBank};

use crate::{Cache, Layer, Placement, ReadError, Reader};

/// Matrices start at whole requests of the bus.
const ALIGNMENT: usize = 256;

/// An expert's number, and an address on the host.
pub type Located = (usize, usize);

/// One layer's experts, as the model has them.
#[derive(Clone, Debug)]
pub struct Source {
    /// Each expert's gate matrix, up matrix and down matrix.
    pub matrices: [Vec<Bytes>; 3],
    /// How many experts a token uses.
    pub top_k: usize,
}

impl Source {
    /// Where each matrix starts in an expert, and where the next expert does.
    pub fn starts(&self) -> [usize; 4] {
        let [gate, up, down] = self.matrices.each_ref().map(|experts| experts[0].len().next_multiple_of(ALIGNMENT));
        [0, gate, gate + up, gate + up + down]
    }

    /// Its sizes on the host.
    pub fn layer(&self) -> Layer {
        Layer { experts: self.matrices[0].len(), top_k: self.top_k, bytes: self.starts()[3] }
    }

    /// The size of its bank.
    pub fn bank_bytes(&self) -> usize {
        self.layer().experts * self.layer().bytes
    }

    /// Fills a bank of [that size](Self::bank_bytes). The files are read, not mapped, so there is no second copy.
    pub fn fill(&self, bank: &mut HostBank) -> Result<(), ReadError> {
        let experts = bank.bytes_mut()[..self.bank_bytes()].chunks_mut(self.layer().bytes);
        let reads = experts.enumerate().flat_map(|(expert, bytes)| self.reads(expert, bytes.as_mut_ptr()));
        // SAFETY: each expert has a chunk of the borrowed bank to itself.
        unsafe { Reader::new(false).read(reads) }
    }

    fn reads(&self, expert: usize, address: *mut u8) -> impl Iterator<Item = (&Bytes, *mut u8)> {
        let part =
            move |(experts, start): (_, usize)| (&<Vec<Bytes>>::as_slice(experts)[expert], address.wrapping_add(start));
        self.matrices.iter().zip(self.starts()).map(part)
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
    layer: usize,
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

    /// Of the files, with an empty cache that was made for these sources' [layers](Source::layer).
    pub fn of_files(sources: Vec<Source>, cache: Cache, cpu: &Device) -> dwell_runtime::Result<Self> {
        let memory = HostBank::new(cache.bytes())?.settle(HostResidency::Pageable, cpu).buffer;
        let (host, reader) = (memory.device_address(cpu)? as usize, Box::new(Reader::new(true)));
        Ok(Self::new(sources, Kind::Files { cache: Box::new(cache), _memory: memory, host, reader }))
    }

    fn new(sources: Vec<Source>, kind: Kind) -> Self {
        let most = sources.iter().map(|source| source.layer().experts).max().unwrap_or(0);
        Self { sources, kind, group: Vec::with_capacity(most), layer: 0, bytes_read: 0 }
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
        self.layer = layer;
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
        let (source, group) = (&self.sources[self.layer], cache.next_group());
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
