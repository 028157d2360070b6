//! The policy on the routing of Granite 3.1 1B-A400M, which `docs/internals/offloading.md` says how to record.

use std::time::Duration;

use super::*;
use crate::Layer;

/// For each token and each of its layers, a little-endian word with a bit for each expert that it chose.
const ROUTING: &[u8] = include_bytes!("granite_routing.bin");
const LAYERS: [Layer; 24] = [Layer { experts: 32, top_k: 8, bytes: BYTES }; 24];
const BYTES: usize = 3_000_000;

/// Percentages of all the experts that tokens chose.
#[derive(Clone, Copy, Debug)]
struct Outcome {
    hits: f64,
    reads: f64,
    write_backs: f64,
}

/// Decodes with so many of the 768 experts on the GPU and on the host, if that does not hold them all. The bus is as
/// fast as the CPU.
fn replay(on_gpu: usize, on_host: Option<usize>) -> Outcome {
    let mut placer = Placer::new(&LAYERS, on_gpu * BYTES, 32 * BYTES, Misses::Shared);
    let mut host = on_host.map(|slots| Cache::new(&LAYERS, slots * BYTES).unwrap());
    let mut tiers = host.as_mut().map(|host| (Exclusion::new(&placer, host, true), host));
    let time = |experts: usize| Duration::from_secs_f64(2e-5 + (experts * BYTES) as f64 / 48e9);
    for (index, &word) in ROUTING.as_chunks().0.iter().enumerate() {
        let layer = index % LAYERS.len();
        let choices = Vec::from_iter((0..32).filter(|expert| u32::from_le_bytes(word) >> expert & 1 == 1));
        if let Some((exclusion, host)) = &mut tiers {
            if layer == 0 {
                exclusion.rebalance(&mut placer, host, 1, |_| true);
            }
            host.observe(layer, &choices);
            host.request(layer, choices.iter().copied().filter(|&expert| !placer.holds(layer, expert as usize)));
            host.next_group();
        }
        let assigned = placer.assign(layer, &choices, true);
        let (gpu, cpu) = (time(assigned.fetches.len()), time(assigned.on_cpu.len()));
        placer.learn(gpu, cpu);
    }
    let (counts, reads) = (placer.counts(), host.map_or(0, |host| host.counts().misses));
    let [hits, reads, write_backs] = [counts.hits, reads, counts.write_backs]
        .map(|count| 100.0 * count as f64 / (counts.hits + counts.misses) as f64);
    let outcome = Outcome { hits, reads, write_backs };
    println!("| {on_gpu} | {} | {hits:.1} | {reads:.1} | {write_backs:.1} |", on_host.unwrap_or(768));
    outcome
}

#[test]
fn the_gpus_hits_stay_within_two_points_of_those_beside_a_host_that_holds_all() {
    // A third on the GPU. Beside it, the disk has none of the experts, then 18%, and then half.
    let (best, outcomes) = (replay(256, None).hits, [528, 374, 128].map(|on_host| replay(256, Some(on_host))));
    for Outcome { hits, write_backs, .. } in outcomes {
        assert!(hits > best - 2.0 && write_backs > 0.0 && write_backs < 1.1, "{outcomes:?} against {best}");
    }
    // Those on the disk are used less than half as much as the average.
    assert!(outcomes[0].reads == 0.0 && outcomes[1].reads < 9.0 && outcomes[2].reads < 25.0, "{outcomes:?}");
}
