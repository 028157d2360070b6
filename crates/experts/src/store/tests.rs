//! A store of files beside a GPU that is played by a vector, and that does what an executor's would.

use std::path::Path;
use std::{fs, slice, thread};

use dwell_formats::Format;
use dwell_model::Checkpoint;
use dwell_model::testing::GgufWriter;
use dwell_runtime::HostBank;
use tempfile::TempDir;

use super::*;
use crate::{Misses, Slot};

const EXPERTS: usize = 16;
/// The floats of a matrix in each layer. An expert has two matrices, which need no padding.
const WIDTHS: [usize; 8] = [64, 128, 64, 128, 64, 128, 64, 128];
const ALL_BYTES: usize = EXPERTS * 8 * 4 * (64 + 128);
const TRANSIT_BYTES: usize = EXPERTS * 8 * 128;

/// Every number of an expert is its own.
fn bytes_of(layer: usize, expert: usize) -> Vec<u8> {
    ((100 * layer + expert) as f32).to_le_bytes().repeat(2 * WIDTHS[layer])
}

fn sources(path: &Path) -> Vec<Source> {
    let mut file = GgufWriter::new();
    file.key("general.architecture", "llama");
    for (layer, width) in WIDTHS.into_iter().enumerate() {
        let values = Vec::from_iter((0..EXPERTS * width).map(|index| (100 * layer + index / width) as f32));
        file.tensor(&layer.to_string(), Format::F32, &[values.len()], &values);
    }
    file.write(path).unwrap();
    let checkpoint = Checkpoint::open(path).unwrap();
    let source = |(layer, width): (usize, usize)| {
        let all = checkpoint.tensor(&layer.to_string()).unwrap().unwrap().data;
        let matrices =
            Vec::from_iter((0..EXPERTS).map(|expert| all.slice(4 * width * expert..4 * width * (expert + 1))));
        Source::new([matrices.clone(), Vec::new(), matrices], 2)
    };
    WIDTHS.into_iter().enumerate().map(source).collect()
}

/// A bank that the played GPU reaches by the host's own addresses, if it is to be pinned.
fn bank(bytes: usize, is_pinned: bool) -> Bank {
    let cpu = Device::cpu(1).unwrap();
    let bank = Bank::new(HostBank::new(bytes).unwrap().settle(HostResidency::Pageable, &cpu), &cpu, &cpu).unwrap();
    Bank { device: is_pinned.then_some(bank.host as u64), ..bank }
}

struct Machine {
    store: Store,
    placer: Placer,
    gpu: Vec<u8>,
    can_write_back: bool,
    folder: TempDir,
}

impl Machine {
    /// With so many sixteenths of the experts on the GPU, and on the host.
    fn new(on_gpu: usize, on_host: usize, policy: Misses, is_pinned: bool) -> Self {
        let (folder, [on_gpu, on_host]) = (TempDir::new().unwrap(), [on_gpu, on_host].map(|it| it * ALL_BYTES / 16));
        let sources = sources(&folder.path().join("m.gguf"));
        let layers = Vec::from_iter(sources.iter().map(Source::layer));
        let (placer, mut gpu) = (Placer::new(&layers, on_gpu, TRANSIT_BYTES, policy), vec![0; TRANSIT_BYTES + on_gpu]);
        for (layer, sizes) in layers.iter().enumerate() {
            for Slot { expert, offset } in placer.residents(layer) {
                gpu[offset..][..sizes.bytes].copy_from_slice(&bytes_of(layer, expert));
            }
        }
        let store = Store::of_cache(
            sources,
            Cache::beside(&placer, &layers, on_host).unwrap(),
            bank(on_host, is_pinned),
            &placer,
        );
        Self { store, placer, gpu, can_write_back: true, folder }
    }

    /// Checks the bytes of every expert that either side would multiply by. Favourites change every 50 steps.
    fn step(&mut self, step: usize, rows: usize) -> Result<(), ReadError> {
        let Self { store, placer, gpu, can_write_back, .. } = self;
        // SAFETY: the store gave the address for an expert of this layer, and the slice is used at once.
        let host = |layer: usize, address| unsafe { slice::from_raw_parts_mut(address as *mut u8, 8 * WIDTHS[layer]) };
        store.rebalance(
            placer,
            rows,
            |_| *can_write_back,
            |WriteBack { layer, slot }, address| {
                host(layer, address).copy_from_slice(&gpu[slot.offset..][..8 * WIDTHS[layer]]);
            },
        );
        for (layer, bytes) in WIDTHS.map(|width| 8 * width).into_iter().enumerate() {
            let choose = |at: usize| (((step + at + layer).pow(3) % 101 % 7 + step / 50 * 5) % EXPERTS) as u32;
            let mut choices = Vec::from_iter((0..2 * rows).map(choose));
            store.observe(layer, &choices);
            let is_reachable = store.gather(placer, layer, &choices)?;
            let assigned = placer.assign(layer, &choices, is_reachable);
            let sources =
                Vec::from_iter(assigned.fetches.iter().map(|it| store.device_address(layer, it.expert).unwrap()));
            store.request(layer, assigned.on_cpu.iter().copied());
            let mut is_last = false;
            while !is_last {
                let group;
                (group, is_last) = store.next_group()?;
                for &(expert, address) in group {
                    assert!(*host(layer, address as u64) == *bytes_of(layer, expert));
                    choices.retain(|&other| other != expert as u32);
                }
            }
            // Only now, since the GPU fetches while the CPU has its share.
            for (slot, source) in assigned.fetches.iter().zip(sources) {
                gpu[slot.offset..][..bytes].copy_from_slice(host(layer, source));
            }
            for &Slot { expert, offset } in assigned.hits.iter().chain(&assigned.fetches) {
                assert!(gpu[offset..][..bytes] == *bytes_of(layer, expert));
                choices.retain(|&other| other != expert as u32);
            }
            assert!(choices.is_empty());
        }
        Ok(())
    }

    fn on_disk(&self) -> usize {
        all()
            .filter(|&(layer, expert)| {
                !self.placer.holds(layer, expert) && self.store.host_address(layer, expert).is_none()
            })
            .count()
    }
}

fn all() -> impl Iterator<Item = (usize, usize)> {
    (0..WIDTHS.len() * EXPERTS).map(|index| (index / EXPERTS, index % EXPERTS))
}

#[test]
fn every_expert_is_whole_where_it_is_used_at_any_size_and_while_the_cache_fills() {
    for (on_gpu, on_host) in [0, 1, 6, 15].into_iter().flat_map(|gpu| [1, 6, 10, 15].map(|host| (gpu, host))) {
        for (policy, is_pinned, can_write_back) in [
            (Misses::Shared, true, true),
            (Misses::Fetched, true, true),
            (Misses::Shared, true, false),
            (Misses::Shared, false, true),
            (Misses::Fetched, false, true),
        ] {
            let mut machine = Machine { can_write_back, ..Machine::new(on_gpu, on_host, policy, is_pinned) };
            machine.store.start_filling();
            (0..60).for_each(|step| machine.step(step, [1, 1, 5][step % 3]).unwrap());
            assert!(machine.placer.counts().write_backs == 0 || (is_pinned && can_write_back));
        }
    }
}

#[test]
fn a_gpu_and_a_host_that_hold_all_between_them_read_nothing_however_the_text_changes() {
    // So small a cache on the GPU has mostly slots of the larger size.
    let mut machine = Machine::new(3, 15, Misses::Fetched, true);
    machine.store.start_filling();
    let is_unread =
        |store: &Store, (layer, expert)| store.host_address(layer, expert).is_some() && !store.holds(layer, expert);
    while all().any(|expert| is_unread(&machine.store, expert)) {
        thread::yield_now();
    }
    let first = Vec::from_iter(machine.placer.residents(1).map(|slot| slot.expert));
    let mut left = 0;
    for step in 0..400 {
        machine.step(step, 1).unwrap();
        assert_eq!(machine.on_disk(), 0);
        left = first.iter().filter(|&&expert| !machine.placer.holds(1, expert)).count().max(left);
    }
    assert!(left == first.len() && machine.placer.counts().write_backs > 0, "{left}");
    assert_eq!(machine.store.bytes_read(), 0);
}

#[test]
fn beyond_that_only_the_pool_is_held_twice() {
    let mut machine = Machine::new(6, 6, Misses::Fetched, true);
    (0..400).for_each(|step| machine.step(step, 1).unwrap());
    // A quarter of the 128 does not fit, and each of the two sizes has a pool of one.
    assert_eq!(machine.on_disk(), 32 + 2);
}

#[test]
fn a_long_step_reads_each_unread_slot_once_and_evicts_nothing() {
    let Machine { mut store, .. } = Machine::new(6, 6, Misses::Shared, true);
    (0..2).for_each(|_| store.ready(1, 0..EXPERTS).unwrap());
    assert_eq!(Vec::from_iter((0..EXPERTS).filter(|&expert| store.holds(1, expert))), Vec::from_iter(6..12));
    assert_eq!(store.bytes_read(), 6 * 8 * 128);
}

#[test]
#[cfg_attr(windows, ignore = "Windows does not let a mapped file be cut short")]
fn slots_that_could_not_be_filled_are_never_used() {
    let mut machine = Machine::new(4, 8, Misses::Shared, true);
    let path = machine.folder.path().join("m.gguf");
    let whole = fs::read(&path).unwrap();
    fs::write(&path, []).unwrap();
    machine.store.start_filling();
    assert!(machine.store.ready(1, 0..EXPERTS).is_err());
    (0..20).for_each(|step| assert!(machine.step(step, 5).is_err()));
    fs::write(&path, whole).unwrap();
    (0..200).for_each(|step| machine.step(step, 1).unwrap());
}

#[test]
#[should_panic = "made for other experts"]
fn a_cache_of_smaller_slots_is_refused() {
    let source = |len| Source::new([(); 3].map(|()| vec![vec![0; len].into()]), 1);
    let (layers, larger) = ([source(256).layer()], vec![source(257)]);
    let placer = Placer::new(&layers, 0, 0, Misses::Shared);
    Store::of_cache(larger, Cache::new(&layers, 1 << 20).unwrap(), bank(1 << 20, false), &placer);
}
