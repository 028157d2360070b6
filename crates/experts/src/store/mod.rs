//! The bytes of a GPU's experts on the host: a bank for each layer, or a cache in front of the model's files.

use dwell_runtime::{Device, HostResidency, SettledBank};

use crate::filler::Filler;
use crate::write_back::Exclusion;
use crate::{Cache, Placer, ReadError, Reader, Source, WriteBack};

/// An expert's number, and an address on the host.
type Located = (usize, usize);

struct Bank {
    settled: SettledBank,
    host: usize,
    /// Only of a bank that is pinned.
    device: Option<u64>,
}

impl Bank {
    fn new(settled: SettledBank, cpu: &Device, gpu: &Device) -> dwell_runtime::Result<Self> {
        let is_pinned = settled.residency.is_device_addressable();
        let device = is_pinned.then(|| settled.buffer.device_address(gpu)).transpose()?;
        Ok(Self { host: settled.buffer.device_address(cpu)? as usize, device, settled })
    }
}

struct Files {
    // First, so that its thread has ended before the bank is freed.
    filler: Filler,
    bank: Bank,
    cache: Cache,
    exclusion: Exclusion,
    reader: Reader,
    /// The experts that have slots, and are about to be read into them.
    unread: Vec<Located>,
    bytes_read: u64,
}

impl Files {
    /// # Safety
    /// Each address has room for an expert of the layer, which nothing else uses meanwhile.
    unsafe fn read(reader: &mut Reader, source: &Source, experts: &[Located]) -> Result<u64, ReadError> {
        // SAFETY: the caller vouches for the room.
        unsafe { reader.read(experts.iter().flat_map(|&(expert, address)| source.reads(expert, address as *mut u8))) }?;
        Ok((experts.len() * source.layer().bytes) as u64)
    }

    /// After an error, none of them is in the cache.
    fn read_unread(&mut self, layer: usize, source: &Source) -> Result<(), ReadError> {
        // SAFETY: each has a claimed slot of the bank to itself, whose address nobody has yet.
        let outcome = unsafe { Self::read(&mut self.reader, source, &self.unread) };
        self.unread.drain(..).filter(|_| outcome.is_err()).for_each(|(expert, _)| self.cache.forget(layer, expert));
        outcome.map(|bytes| self.bytes_read += bytes)
    }
}

enum Kind {
    Banks(Vec<Bank>),
    Files(Box<Files>),
}

/// All experts of a model that a GPU runs. Addresses are numbers here, valid for as long as each method says.
pub struct Store {
    sources: Vec<Source>,
    kind: Kind,
    /// The last group, or the request of banks, which is served at once.
    group: Vec<Located>,
}

impl Store {
    /// Of banks that were filled from these sources, and settled for `gpu`.
    pub fn of_banks(
        sources: Vec<Source>,
        banks: Vec<SettledBank>,
        cpu: &Device,
        gpu: &Device,
    ) -> dwell_runtime::Result<Self> {
        let banks = banks.into_iter().map(|bank| Bank::new(bank, cpu, gpu)).collect::<dwell_runtime::Result<_>>()?;
        Ok(Self::new(sources, Kind::Banks(banks)))
    }

    /// Of the files, behind an empty cache in `memory`. Its slots go to what `placer` lacks, and are read when they are
    /// needed or [filled](Self::start_filling).
    ///
    /// # Panics
    /// Unless the cache was made for these sources' [layers](Source::layer), and `memory` holds it.
    pub fn of_files(
        sources: Vec<Source>,
        cache: Cache,
        memory: SettledBank,
        placer: &Placer,
        [cpu, gpu]: [&Device; 2],
    ) -> dwell_runtime::Result<Self> {
        Ok(Self::of_cache(sources, cache, Bank::new(memory, cpu, gpu)?, placer))
    }

    fn of_cache(sources: Vec<Source>, mut cache: Cache, bank: Bank, placer: &Placer) -> Self {
        let suits = sources.iter().map(Source::layer).eq(cache.layers().iter().copied());
        assert!(suits && cache.bytes() <= bank.settled.buffer.len(), "the cache was made for other experts");
        let exclusion = Exclusion::new(placer, &mut cache, bank.device.is_some());
        let held = cache.sizes().flat_map(|(_, slots)| slots.flatten());
        let address = |(layer, expert)| Some((bank.host + cache.find(layer, expert)?, (layer, expert)));
        let (filler, unread) = (Filler::new(held.filter_map(address).collect()), Vec::with_capacity(most(&sources)));
        let files = Files { filler, bank, cache, exclusion, reader: Reader::direct(), unread, bytes_read: 0 };
        Self::new(sources, Kind::Files(Box::new(files)))
    }

    fn new(sources: Vec<Source>, kind: Kind) -> Self {
        Self { group: Vec::with_capacity(most(&sources)), sources, kind }
    }

    /// Has a thread read the cache's unread slots.
    pub fn start_filling(&mut self) {
        if let Kind::Files(files) = &mut self.kind {
            // SAFETY: the addresses are slots of the bank, and every method claims a slot before it is used.
            unsafe { files.filler.start(self.sources.clone()) };
        }
    }

    /// The class that each layer's bank has. Files have none.
    pub fn residencies(&self) -> Vec<HostResidency> {
        match &self.kind {
            Kind::Banks(banks) => banks.iter().map(|bank| bank.settled.residency).collect(),
            Kind::Files(_) => Vec::new(),
        }
    }

    /// Whether every expert is in memory, so that a request never waits for the disk.
    pub fn is_in_memory(&self) -> bool {
        matches!(self.kind, Kind::Banks(_))
    }

    /// Whether the GPU can reach those of a layer's experts that are in memory.
    pub fn is_pinned(&self, layer: usize) -> bool {
        self.bank(layer).device.is_some()
    }

    /// What has been read from the files because it was needed.
    pub fn bytes_read(&self) -> u64 {
        match &self.kind {
            Kind::Banks(_) => 0,
            Kind::Files(files) => files.bytes_read,
        }
    }

    /// Whether an expert is in memory.
    pub fn holds(&self, layer: usize, expert: usize) -> bool {
        self.host_address(layer, expert)
            .is_some_and(|address| !matches!(&self.kind, Kind::Files(files) if files.filler.is_unread(address)))
    }

    /// Where an expert's slot is, if it has one, until the next [group](Self::next_group) or
    /// [rebalancing](Self::rebalance). It holds the expert once that has been in a group, or been [readied](Self::ready).
    pub fn host_address(&self, layer: usize, expert: usize) -> Option<usize> {
        Some(self.bank(layer).host + self.offset(layer, expert)?)
    }

    /// The same for the GPU, if the slot is pinned.
    pub fn device_address(&self, layer: usize, expert: usize) -> Option<u64> {
        Some(self.bank(layer).device? + self.offset(layer, expert)? as u64)
    }

    fn bank(&self, layer: usize) -> &Bank {
        match &self.kind {
            Kind::Banks(banks) => &banks[layer],
            Kind::Files(files) => &files.bank,
        }
    }

    fn offset(&self, layer: usize, expert: usize) -> Option<usize> {
        match &self.kind {
            Kind::Banks(_) => Some(expert * self.sources[layer].layer().bytes),
            Kind::Files(files) => files.cache.find(layer, expert),
        }
    }

    /// Comes before each step, while nothing uses either cache. The GPU must then copy each expert that this gives, to
    /// the address beside it, in the host's layout. It is asked to only in layers where it `can_write_back`.
    pub fn rebalance(
        &mut self,
        placer: &mut Placer,
        rows: usize,
        can_write_back: impl Fn(usize) -> bool,
        mut write_back: impl FnMut(WriteBack, u64),
    ) {
        let Kind::Files(files) = &mut self.kind else { return };
        let Files { filler, bank, cache, exclusion, .. } = &mut **files;
        for &leaving in exclusion.rebalance(placer, cache, rows, can_write_back) {
            let offset = cache.find(leaving.layer, leaving.slot.expert).expect("it was given a slot");
            filler.claim(bank.host + offset);
            write_back(leaving, bank.device.expect("only a pinned cache is written to") + offset as u64);
        }
    }

    /// Learns from all the choices that a step made in a layer.
    pub fn observe(&mut self, layer: usize, choices: &[u32]) {
        if let Kind::Files(files) = &mut self.kind {
            files.cache.observe(layer, choices);
        }
    }

    /// Gives a [device address](Self::device_address) to each of a step's `choices` that `placer` lacks, and says whether
    /// it could: the layer must be pinned, and they must all fit.
    pub fn gather(&mut self, placer: &Placer, layer: usize, choices: &[u32]) -> Result<bool, ReadError> {
        if self.is_in_memory() || !self.is_pinned(layer) {
            return Ok(self.is_pinned(layer));
        }
        self.request(layer, choices.iter().copied().filter(|&expert| !placer.holds(layer, expert as usize)));
        Ok(self.next_group()?.1)
    }

    /// Asks for these experts of a layer, for [`next_group`](Self::next_group).
    pub fn request(&mut self, layer: usize, experts: impl IntoIterator<Item = u32>) {
        self.group.clear();
        if let Kind::Files(files) = &mut self.kind {
            return files.cache.request(layer, experts);
        }
        for expert in experts {
            self.group.extend(self.host_address(layer, expert as usize).map(|address| (expert as usize, address)));
        }
    }

    /// Brings as many of the request's experts into memory as fit at once. Gives each with its address, valid until
    /// the next call, and says whether they are the last. A group that is all in memory evicts nothing.
    pub fn next_group(&mut self) -> Result<(&[Located], bool), ReadError> {
        let Kind::Files(files) = &mut self.kind else { return Ok((&self.group, true)) };
        let layer = files.cache.requested_layer();
        self.group.clear();
        for placed in files.cache.next_group() {
            let address = files.bank.host + placed.offset;
            self.group.push((placed.expert, address));
            if files.filler.claim(address) || placed.is_miss {
                files.unread.push((placed.expert, address));
            }
        }
        files.read_unread(layer, &self.sources[layer])?;
        Ok((&self.group, files.cache.is_served()))
    }

    /// Reads those of these distinct experts that have an unread slot. It evicts nothing.
    pub fn ready(&mut self, layer: usize, experts: impl IntoIterator<Item = usize>) -> Result<(), ReadError> {
        let Kind::Files(files) = &mut self.kind else { return Ok(()) };
        let Files { filler, bank, cache, unread, .. } = &mut **files;
        let located = experts.into_iter().filter_map(|expert| Some((expert, bank.host + cache.find(layer, expert)?)));
        unread.extend(located.filter(|&(_, address)| filler.claim(address)));
        files.read_unread(layer, &self.sources[layer])
    }

    /// Reads experts that have no [host address](Self::host_address) past the cache, each to its own address.
    ///
    /// # Safety
    /// Each address has room for an expert of the layer, which nothing else uses meanwhile.
    pub unsafe fn read(&mut self, layer: usize, experts: &[Located]) -> Result<(), ReadError> {
        if let Kind::Files(files) = &mut self.kind {
            // SAFETY: the caller vouches for the room.
            files.bytes_read += unsafe { Files::read(&mut files.reader, &self.sources[layer], experts) }?;
        }
        Ok(())
    }
}

/// The most experts in a layer.
fn most(sources: &[Source]) -> usize {
    sources.iter().map(|source| source.layer().experts).max().unwrap_or(0)
}

#[cfg(test)]
mod tests;
