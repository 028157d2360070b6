//! Brings experts into the host's memory.

use std::sync::{Mutex, PoisonError};

use dwell_experts::{Cache, HostStorage, Placer, Source, Store};
use dwell_runtime::HostResidency::{Locked, Pageable, Pinned};
use dwell_runtime::{Buffer, Device, HostBank, HostResidency, SettledBank};

use super::layers::Layer;
use crate::gpu::options::{Loading, Offloading};
use crate::{Error, Result, parallel};

const THREADS: usize = 16;
/// The smallest page, and the part of a cache that a thread faults in at a time.
const PAGE_BYTES: usize = 4096;
const PART_BYTES: usize = 64 << 20;

/// It also gives the store's buffers.
pub(super) fn store(
    layers: &[Layer],
    options @ Offloading { storage, threads, .. }: Offloading,
    placer: &Placer,
    [cpu, gpu]: [&Device; 2],
    progress: &mut dyn FnMut(Loading),
) -> Result<(Store, Vec<Buffer>)> {
    let sources = Vec::from_iter(layers.iter().map(|layer| layer.source.clone()));
    if let HostStorage::Files { bytes, .. } = storage {
        let sizes = Vec::from_iter(sources.iter().map(Source::layer));
        let cache = Cache::beside(placer, &sizes, usize::try_from(bytes).unwrap_or(usize::MAX))
            .map_err(|small| Error::HostCacheTooSmall { bytes, needed: small.needed as u64 })?;
        let bank = HostBank::new(cache.bytes()).map_err(|error| match error {
            dwell_runtime::Error::OutOfMemory { len, .. } => {
                Error::OutOfHostMemory { len, help: "lower --host-memory" }
            }
            error => error.into(),
        })?;
        let memory = match options.pins_cache(&Vec::from_iter(layers.iter().map(Layer::sizes))) {
            true => pin(bank, gpu, threads, progress)?,
            false => bank.settle(Pageable, cpu),
        };
        let buffers = vec![memory.buffer.clone()];
        return Ok((Store::of_files(sources, cache, memory, placer, [cpu, gpu])?, buffers));
    }
    let sizes = || sources.iter().map(|source| source.bank_bytes() as u64);
    let classes = storage.classes(sizes());
    let jobs: Vec<_> = sources.iter().zip(classes.iter().copied()).enumerate().collect();
    let (mut banks, mut done, total) = (Vec::new(), 0, sizes().sum());
    let fill = |_, (_, (source, _)): &(_, (&Source, _))| {
        let mut bank = HostBank::new(source.bank_bytes())?;
        source.fill(&mut bank)?;
        Ok(bank)
    };
    let settle = |&(index, (source, wanted)): &(usize, (&Source, _)), bank: HostBank| {
        banks.push((index, bank.settle(wanted, gpu)));
        done += source.bank_bytes() as u64;
        progress(Loading::Banking { done, total });
    };
    parallel::for_each(&jobs, threads.unwrap_or(THREADS), fill, settle)?;
    banks.sort_by_key(|&(index, _)| index);
    let banks: Vec<_> = banks.into_iter().map(|(_, bank)| bank).collect();
    if let Some(warning) = warning(&banks, &classes) {
        progress(Loading::Warning(&warning));
    }
    let buffers = banks.iter().map(|bank| bank.buffer.clone()).collect();
    Ok((Store::of_banks(sources, banks, cpu, gpu)?, buffers))
}

/// Pins an empty cache. The driver would fault all its pages in on one thread.
fn pin(
    mut bank: HostBank,
    gpu: &Device,
    threads: Option<usize>,
    progress: &mut dyn FnMut(Loading),
) -> Result<SettledBank> {
    let parts = Vec::from_iter(bank.bytes_mut().chunks_mut(PART_BYTES).map(Mutex::new));
    let touch = |_, part: &Mutex<&mut [u8]>| {
        part.lock().unwrap_or_else(PoisonError::into_inner).chunks_mut(PAGE_BYTES).for_each(|page| page[0] = 0);
        Ok(())
    };
    parallel::for_each(&parts, threads.unwrap_or(THREADS), touch, |_, ()| ())?;
    let settled = bank.settle(Pinned, gpu);
    if settled.residency != Pinned {
        progress(Loading::Warning(
            "the driver would not pin the cache of experts, so the CPU computes all of decode's misses\n\
             help: close programs that pin memory, or lower --host-memory",
        ));
    }
    Ok(settled)
}

/// One warning for all banks that are held less firmly than was `wanted`.
fn warning(banks: &[SettledBank], wanted: &[HostResidency]) -> Option<String> {
    let of = |class| banks.iter().filter(move |bank| bank.residency == class);
    let (mut limits, mut help) = (Vec::new(), String::new());
    if of(Pinned).count() < wanted.iter().filter(|&&class| class == Pinned).count() {
        let most = of(Pinned).map(|bank| bank.buffer.len()).sum::<usize>() >> 20;
        limits.push(format!("the driver pinned only {most} MiB"));
        help = format!("\nhelp: close programs that pin memory, or give --pin-budget {most}MiB");
    }
    // Such a refusal ends in its own advice.
    if let Some(refusal) = of(Pageable).find_map(|bank| bank.refusals.last()) {
        limits.push(refusal.to_string());
        help.clear();
    }
    let [pinned, locked, pageable] = [Pinned, Locked, Pageable].map(|class| of(class).count());
    let classes = format!("of the layers' experts, {pinned} are pinned, {locked} locked and {pageable} pageable");
    (!limits.is_empty()).then(|| format!("{classes}: {}{help}", limits.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banks_that_cannot_be_pinned_share_one_warning_with_their_true_classes() {
        let cpu = Device::cpu(1).unwrap();
        let warn = |wanted: &[HostResidency]| {
            warning(&Vec::from_iter(wanted.iter().map(|&class| HostBank::new(1).unwrap().settle(class, &cpu))), wanted)
        };
        assert_eq!(warn(&[Locked, Pageable]), None);
        let text = warn(&[Pinned, Pinned, Pageable]).unwrap();
        assert!(text.contains("0 are pinned, 2 locked and 1 pageable: the driver pinned only 0 MiB\nhelp:"), "{text}");
    }
}
