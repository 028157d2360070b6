//! Brings experts into the host's memory.

use dwell_experts::{Cache, Keeping, Source, Store};
use dwell_runtime::{Device, HostBank, HostResidency, SettledBank};

use crate::cuda::{Loading, parallel};
use crate::{Error, Result};

const THREADS: usize = 16;

pub(super) fn store(
    sources: Vec<Source>,
    keeping: Keeping,
    [cpu, gpu]: [&Device; 2],
    progress: &mut dyn FnMut(Loading),
) -> Result<Store> {
    if let Keeping::Files(bytes) = keeping {
        let layers: Vec<_> = sources.iter().map(Source::layer).collect();
        let cache = Cache::new(&layers, usize::try_from(bytes).unwrap_or(usize::MAX))
            .map_err(|small| Error::HostCacheTooSmall { bytes, needed: small.needed as u64 })?;
        return Ok(Store::of_files(sources, cache, cpu)?);
    }
    let sizes = || sources.iter().map(|source| source.bank_bytes() as u64);
    let jobs: Vec<_> = sources.iter().zip(keeping.classes(sizes())).enumerate().collect();
    let (mut banks, mut done, total) = (Vec::new(), 0, sizes().sum());
    let fill = |(): &mut (), (_, (source, _)): &(_, (&Source, _))| {
        let mut bank = HostBank::new(source.bank_bytes())?;
        source.fill(&mut bank)?;
        Ok(bank)
    };
    let settle = |&(index, (source, wanted)): &(usize, (&Source, _)), bank: HostBank| {
        banks.push((index, bank.settle(wanted, gpu)));
        done += source.bank_bytes() as u64;
        progress(Loading::Banking { done, total });
    };
    parallel::for_each(&jobs, THREADS, || Ok(()), fill, settle)?;
    banks.sort_by_key(|&(index, _)| index);
    let banks: Vec<_> = banks.into_iter().map(|(_, bank)| bank).collect();
    if let Some(warning) = warning(&banks) {
        progress(Loading::Warning(&warning));
    }
    Ok(Store::of_banks(sources, banks, cpu, gpu)?)
}

/// One warning for all banks that are held less firmly than was asked.
fn warning(banks: &[SettledBank]) -> Option<String> {
    let refusals = &banks.iter().map(|bank| &bank.refusals).max_by_key(|refusals| refusals.len())?;
    let reasons: Vec<_> = refusals.iter().map(ToString::to_string).collect();
    let (last, earlier) = reasons.split_last()?;
    let earlier: String =
        earlier.iter().map(|reason| format!("{}; ", reason.lines().next().unwrap_or_default())).collect();
    let [pinned, locked, pageable] = [HostResidency::Pinned, HostResidency::Locked, HostResidency::Pageable]
        .map(|class| banks.iter().filter(|bank| bank.residency == class).count());
    Some(format!(
        "of the layers' experts, {pinned} are pinned, {locked} locked and {pageable} pageable: {earlier}{last}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banks_that_cannot_be_pinned_share_one_warning_with_their_true_classes() {
        let cpu = Device::cpu(1).unwrap();
        let settle = |class| HostBank::new(1).unwrap().settle(class, &cpu);
        assert_eq!(warning(&[settle(HostResidency::Pageable)]), None);
        let banks = [HostResidency::Pinned, HostResidency::Pinned, HostResidency::Pageable].map(settle);
        let text = warning(&banks).unwrap();
        assert!(text.contains("0 are pinned, 2 locked and 1 pageable"), "{text}");
        assert_eq!(text.matches("cannot pin memory").count(), 1, "{text}");
    }
}
