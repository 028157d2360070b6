//! A GPU whose experts live on the host, against one that holds them all.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dwell_exec::testing::RandomModel;
use dwell_exec::{
    Capacity, Decoder, Executor, ExpertSizes, GpuBackend, GpuExecutor, GpuOptions, HostMemory, HostStorage, Misses,
    Offloading, Program, Row, Step, Tier,
};
use dwell_formats::Format;
use dwell_model::Checkpoint;
use dwell_runtime::{Device, Engine, HostResidency};

use crate::gpu::SMALL_CARD;
use crate::script::{Script, Wanted, distance, forward, side_by_side};
use crate::{allocations, families};

const PINNED: HostStorage = HostStorage::Banks { pinned: u64::MAX, held: u64::MAX };

/// The CPU rounds its inputs to 8 bits and the GPU to 16, which is what a middling output is apart by. The tiny models'
/// sharp attention magnifies that over a long context. Rounding can also tip a choice between two experts, which changes
/// a few outputs by more.
pub(crate) const TINY_LIMIT: f32 = 0.05;
const REAL_LIMIT: f32 = 0.02;
const FAR: f32 = 0.1;

/// Steps of 1, 8 and 32 rows, between prompts that ask for their experts, that stream them, and that send ahead.
fn script(vocabulary: usize) -> Script {
    let together =
        |script: Script, count| script.batch(&Vec::from_iter((0..count).map(|index| (index, 1))), Wanted::Last);
    let script = Script::new(vocabulary).feed(&[1, 1, 3, 100, 1, 1]);
    [8, 32, 1, 8].into_iter().fold(script, together).batch(&[(1, 600), (2, 1)], Wanted::Last).feed(&[1, 1100, 1, 1, 1])
}

fn load(program: &Arc<Program>, options: GpuOptions) -> GpuExecutor {
    let device = Device::open(Engine::Gpu, 0).unwrap();
    let mut executor = GpuExecutor::new(Arc::clone(program), GpuBackend::CUDA, &device, options, &mut |_| ()).unwrap();
    let Capacity { sequences, .. } = options.capacity;
    let pages = options.capacity.pages_per_sequence() as u32;
    for sequence in 0..sequences as u32 {
        executor.map_pages(sequence as usize, 0, &Vec::from_iter(sequence * pages..(sequence + 1) * pages)).unwrap();
    }
    executor
}

/// With a cache of a third of the experts, and room for a layer in transit.
pub(crate) fn usual(program: &Program) -> Offloading {
    let layers = GpuBackend::CUDA.expert_sizes(program).unwrap();
    let sizes = layers.iter().map(|layer| layer.experts.next_multiple_of(2) * layer.slot);
    let (cache_bytes, transit_bytes) = (sizes.clone().sum::<usize>() / 3, sizes.max().unwrap());
    Offloading { cache_bytes, transit_bytes, storage: PINNED, misses: Misses::Shared, threads: Some(3) }
}

/// The cache is pinned if it holds a layer.
fn files(bytes: usize) -> HostStorage {
    HostStorage::Files { bytes: bytes as u64, may_pin: true }
}

fn written(model: &RandomModel, path: &Path) -> Arc<Program> {
    model.write(path).unwrap();
    Arc::new(Program::load(&Checkpoint::open(path).unwrap(), None).unwrap())
}

fn cases(program: &Program) -> Vec<(&'static str, Offloading)> {
    let (usual, layers) = (usual(program), GpuBackend::CUDA.expert_sizes(program).unwrap());
    let most = |size: fn(&ExpertSizes) -> usize| layers.iter().map(size).max().unwrap();
    let (fetched, first) =
        (Offloading { misses: Misses::Fetched, ..usual }, (layers[0].experts * layers[0].stored) as u64);
    let storage = |storage| Offloading { storage, ..usual };
    let all: usize = layers.iter().map(|layer| layer.experts * layer.stored).sum();
    let half = files((all / 2).max(most(|layer| layer.experts) * most(|layer| layer.stored)));
    vec![
        ("shared", usual),
        ("all fetched", fetched),
        ("all fetched, from pinned files", Offloading { storage: half, ..fetched }),
        ("all fetched, no cache", Offloading { cache_bytes: 0, ..fetched }),
        ("all on the CPU", Offloading { misses: Misses::OnCpu, ..usual }),
        ("no cache", Offloading { cache_bytes: 0, ..usual }),
        ("a cache of top-k", Offloading { cache_bytes: most(|layer| layer.top_k * layer.slot), ..usual }),
        ("least transit", Offloading { transit_bytes: most(|layer| layer.least_transit(false)), ..usual }),
        ("one layer pinned", storage(HostStorage::Banks { pinned: first, held: u64::MAX })),
        ("pageable", storage(HostStorage::Banks { pinned: 0, held: 0 })),
        ("pinned files", storage(half)),
        ("files", storage(files(2 * most(|layer| layer.top_k * layer.stored)))),
    ]
}

fn check(program: &Arc<Program>, cases: &[(&str, Offloading)], base: impl Fn(Capacity) -> GpuOptions) {
    let script = script(program.vocabulary());
    let options = |offloading| GpuOptions { offloading, ..base(script.capacity()) };
    let expected = script.logits(&mut load(program, GpuOptions { decoder: Decoder::Batch, ..options(None) }), forward);
    let limit = if program.vocabulary() < 1000 { TINY_LIMIT } else { REAL_LIMIT };
    let mut beyond = Vec::new();
    for &(name, offloading) in cases {
        let mut executor = load(program, options(Some(offloading)));
        let logits = script.logits(&mut executor, forward);
        let (counts, name) =
            (executor.expert_counts().unwrap(), format!("{}, {name}", program.circuit().architecture()));
        let heights = script.steps().flat_map(|step| step.outputs.iter().map(move |_| step.rows.len()));
        let apart: Vec<_> = heights.zip(&logits).zip(&expected).map(|((rows, a), b)| (rows, distance(a, b))).collect();
        let medians = [1, 8, 32].map(|rows| {
            let mut of_these = Vec::from_iter(apart.iter().filter(|step| step.0 == rows).map(|step| step.1));
            of_these.sort_by(f32::total_cmp);
            of_these[of_these.len() / 2]
        });
        let far = apart.iter().filter(|step| step.1 > FAR).count();
        println!("{name}: medians {medians:.4?}, {far} of {} far; {counts:?}", apart.len());
        if medians.iter().any(|&median| median >= limit) || far > apart.len() / 8 {
            beyond.push(name.clone());
        }
        assert!(apart.iter().all(|step| step.1.is_finite()), "{name}");
        assert!(counts.fetches > 0 && (counts.hits > 0) == (offloading.cache_bytes > 0), "{name}");
        match offloading.misses {
            Misses::Fetched => assert!(logits == expected && counts.cpu_experts == 0, "{name}"),
            _ => assert!(counts.cpu_experts > 0, "{name}"),
        }
        let banks = GpuBackend::CUDA
            .expert_sizes(program)
            .unwrap()
            .into_iter()
            .map(|layer| (layer.experts * layer.stored) as u64);
        let wanted = offloading.storage.classes(banks.clone());
        if !wanted.contains(&HostResidency::Locked) || HostMemory::measure().unwrap().lockable >= banks.sum() {
            assert_eq!(executor.residencies(), wanted, "{name}");
        }
    }
    assert!(beyond.is_empty(), "{beyond:?}");
}

/// Layers differ in the size of their slots, and Q6_K's rows are aligned to two bytes only.
pub(crate) fn mixed() -> RandomModel {
    let model = RandomModel { layers: 3, experts: 16, top_k: 4, context: 2048, ..RandomModel::new("qwen3moe") };
    RandomModel { overrides: vec![("1.ffn_down", Format::Q6K)], ..model.with_format(Format::Q4K) }
}

fn decoding(decoder: Decoder) -> impl Fn(Capacity) -> GpuOptions {
    move |capacity| GpuOptions { decoder, ..GpuOptions::new(capacity) }
}

#[test]
#[ignore = "needs a GPU"]
fn batches_agree_wherever_experts_live() {
    let program = mixed().program();
    check(&program, &cases(&program), decoding(Decoder::Batch));
}

#[test]
#[ignore = "needs a GPU"]
fn the_megakernel_agrees_wherever_experts_live_even_on_a_small_card() {
    let program = mixed().program();
    check(&program, &cases(&program), |capacity| GpuOptions {
        limits: Some(SMALL_CARD),
        ..decoding(Decoder::Megakernel)(capacity)
    });
}

#[test]
#[ignore = "needs a GPU, and DWELL_SHARP_MODELS"]
fn logits_agree_at_real_widths() {
    let paths = std::env::var_os("DWELL_SHARP_MODELS").expect("DWELL_SHARP_MODELS is set");
    let load = |path: PathBuf| Arc::new(Program::load(&Checkpoint::open(&path).unwrap(), None).unwrap());
    let routed: Vec<_> = std::env::split_paths(&paths)
        .map(load)
        .filter(|program| GpuBackend::CUDA.expert_sizes(program).is_ok())
        .collect();
    assert!(!routed.is_empty(), "one of the models has experts");
    routed.iter().for_each(|program| check(program, &cases(program), decoding(Decoder::Megakernel)));
}

#[test]
#[ignore = "needs a GPU"]
fn every_architecture_with_experts_is_offloaded() {
    let programs = families::models().map(|model| RandomModel { context: 2048, ..model }.program());
    side_by_side(programs.filter(|program| !program.routed_weights().is_empty()), |program| {
        let cases = cases(&program).into_iter().filter(|(name, _)| name.starts_with("all ") && !name.contains(','));
        check(&program, &Vec::from_iter(cases), decoding(Decoder::Megakernel));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn experts_of_any_format_and_ragged_shape_are_fetched_bit_for_bit() {
    let ragged = RandomModel { layers: 2, hidden: 96, heads: 3, kv_heads: 1, width: 1312, ..mixed() };
    let overrides = vec![("ffn_gate_exps", Format::F32), ("ffn_up_exps", Format::MXFP4), ("ffn_down", Format::BF16)];
    let overrides = [vec![("1.ffn_down", Format::Q8_0)], overrides].concat();
    let program = RandomModel { overrides, ..ragged.with_format(Format::F16) }.program();
    check(&program, &cases(&program)[1..3], decoding(Decoder::Batch));
    let overrides = vec![("gate_exps", Format::FP8), ("up_exps", Format::NVFP4), ("down_exps", Format::IQ1M)];
    let program = RandomModel { layers: 2, overrides, ..mixed() }.program();
    check(&program, &cases(&program)[1..3], decoding(Decoder::Batch));
    // These rows take two segments, of which only the first has the header.
    let overrides = vec![("gate_exps", Format::UINT4G128), ("0.ffn_down", Format::FP8), ("1.ffn_down", Format::UINT4)];
    let program = RandomModel { layers: 2, width: 2080, overrides, ..mixed() }.program();
    check(&program, &cases(&program)[1..3], decoding(Decoder::Batch));
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_and_a_host_that_hold_all_between_them_trade_experts_and_read_none_again() {
    let overrides = ["1.ffn_down", "3.ffn_down", "5.ffn_down"].map(|name| (name, Format::Q6K)).into();
    check_trading(&RandomModel { layers: 6, overrides, ..mixed() });
}

#[test]
#[ignore = "needs a GPU"]
fn experts_whose_codes_the_gpu_changes_are_traded_too() {
    check_trading(&RandomModel { layers: 4, overrides: vec![("_exps", Format::MXFP4)], ..mixed() });
}

/// With half of the experts on the GPU, and a little more on the host.
fn check_trading(model: &RandomModel) {
    let folder = tempfile::tempdir().unwrap();
    let (program, script) = (written(model, &folder.path().join("m.gguf")), script(model.vocabulary));
    let options = |offloading| GpuOptions { offloading, ..decoding(Decoder::Batch)(script.capacity()) };
    let expected = script.logits(&mut load(&program, options(None)), forward);

    let layers = GpuBackend::CUDA.expert_sizes(&program).unwrap();
    let all = |size: fn(&ExpertSizes) -> usize| layers.iter().map(|layer| layer.experts * size(layer)).sum::<usize>();
    let (cache_bytes, storage) = (all(|layer| layer.slot) / 2, files(all(|layer| layer.stored) * 9 / 16));
    for misses in [Misses::Fetched, Misses::Shared] {
        let mut executor =
            load(&program, options(Some(Offloading { cache_bytes, storage, misses, ..usual(&program) })));
        // The longest prompt needs every slot, so the host's cache is full after it.
        let [before, after] = [(); 2].map(|()| {
            let logits = script.logits(&mut executor, forward);
            assert!(misses == Misses::Shared || logits == expected);
            executor.expert_counts().unwrap()
        });
        let counts = after.since(before);
        println!("{misses:?}: {before:?}, and then {counts:?}");
        assert!(counts.bytes_read == 0 && after.write_backs > 0 && counts.fetches > 0, "{misses:?}");
        assert!(executor.expert_map().unwrap().concat().iter().all(|expert| expert.tier != Tier::Disk), "{misses:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_file_that_is_cut_short_fails_the_step_and_poisons_nothing() {
    let (model, folder) = (mixed(), tempfile::tempdir().unwrap());
    let path = folder.path().join("m.gguf");
    let (program, script) = (written(&model, &path), script(model.vocabulary));
    let (whole, (_, unpinned)) = (fs::read(&path).unwrap(), cases(&program).pop().unwrap());
    let largest = GpuBackend::CUDA.expert_sizes(&program).unwrap()[1];
    let pinned = Offloading { cache_bytes: 0, storage: files(largest.experts * largest.stored), ..unpinned };
    // The larger cache may hold all that a single row needs.
    for (offloading, least) in [(unpinned, 1), (pinned, 8)] {
        let offloading = Some(Offloading { misses: Misses::Fetched, ..offloading });
        let mut executor = load(&program, GpuOptions { offloading, ..decoding(Decoder::Batch)(script.capacity()) });
        let expected = script.logits(&mut executor, forward);

        File::options().write(true).open(&path).unwrap().set_len(0).unwrap();
        let rows = Vec::from_iter((0..1100).map(|position| Row { token: position % 200, position, sequence: 0 }));
        for count in [least, 5, 100, 1100] {
            let error = executor.forward(Step::new(&rows[..count], &[0])).unwrap_err().to_string();
            assert!(error.contains("m.gguf was cut short"), "{error}");
        }
        fs::write(&path, &whole).unwrap();
        assert!(script.logits(&mut executor, forward) == expected, "the cache's state and the failures change no bit");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn decoding_allocates_nothing() {
    allocations::alone("gpu_offload::decoding_allocates_nothing", || {
        let (program, script) = (mixed().program(), script(mixed().vocabulary));
        let offloading = Some(usual(&program));
        let mut executor = load(&program, GpuOptions { offloading, ..decoding(Decoder::Batch)(script.capacity()) });
        let rows = Vec::from_iter((0..60).map(|position| Row { token: 3 * position, position, sequence: 0 }));
        let mut decode = |rows: &[Row]| rows.chunks(1).for_each(|rows| forward(&mut executor, Step::new(rows, &[0])));
        decode(&rows[..30]);
        assert_eq!(allocations::during(|| decode(&rows[30..])), 0);
    });
}
