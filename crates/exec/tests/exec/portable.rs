//! The executor for Vulkan and Metal against the conformance suite, on the first such device. `DWELL_PORTABLE` can make
//! that act as a lesser one.

use std::collections::BTreeSet;
use std::sync::Arc;

use dwell_circuit::Options;
use dwell_exec::testing::RandomModel;
use dwell_exec::{
    Capacity, Choice, Draw, Error, Executor, GpuBackend, GpuExecutor, GpuOptions, HostStorage, Misses, Offloading,
    Program, Settings, portable_sources,
};
use dwell_formats::Format;
use dwell_kernels::sample::Sampler;
use dwell_model::Checkpoint;
use dwell_runtime::internal::translate_to_metal;
use dwell_runtime::{Device, Engine};

use crate::conformance::{check_batch_invariance, check_program};
use crate::families::{narrow, program_with, programs};
use crate::gpu_offload::TINY_LIMIT;
use crate::script::{Script, Wanted, distance, forward};

/// More than a binding holds on lavapipe.
const BEYOND_A_BINDING: usize = 130 << 20;

fn load(program: Arc<Program>, options: GpuOptions) -> Box<dyn Executor> {
    let device = Device::open(Engine::PORTABLE, 0).unwrap();
    Box::new(GpuExecutor::new(program, GpuBackend::PORTABLE, &device, options, &mut |_| ()).unwrap())
}

fn make(program: Arc<Program>, capacity: Capacity) -> Box<dyn Executor> {
    load(program, GpuOptions::new(capacity))
}

/// On lavapipe these take long, mostly to compile kernels.
mod suite {
    use super::*;

    // That leaves out the test that a step allocates nothing, since wgpu does as it records commands.
    conformance!(@results #[ignore = "needs Vulkan or Metal"] make, |_| true);
    conformance!(@speculation #[ignore = "needs Vulkan or Metal"] make);

    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn a_row_has_the_logits_that_it_has_alone_in_any_step_of_up_to_8_rows() {
        for architecture in ["qwen3moe", "gpt-oss", "gemma4", "qwen4exp", "deepseek32", "deepseek4", "nemotron_h"] {
            check_batch_invariance(make, architecture, &narrow(architecture).with_format(Format::Q8_0).program());
        }
        let program = program_with(&narrow("qwen35"), Options::new().kv_cache(Format::Q8_0)).unwrap();
        check_batch_invariance(make, "qwen35", &program);
    }
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn queued_steps_choose_what_steps_from_the_host_do() {
    crate::gpu::check_queued_steps(make);
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn a_vocabulary_beyond_one_binding_is_embedded_multiplied_and_sampled() {
    let model =
        RandomModel { layers: 1, hidden: 256, vocabulary: BEYOND_A_BINDING / 1024, tied: true, ..narrow("llama") };
    let (program, script) = (model.program(), Script::new(model.vocabulary).feed(&[2]));
    check_program(make, &program, &script);
    let (mut executor, mut logits) = (script.executor(make, &program), vec![0.0; model.vocabulary]);
    for (top_k, top_p, min_p) in [(1, 1.0, 0.0), (40, 0.9, 0.0), (0, 0.1, 0.0), (0, 1.0, 0.3), (700, 1.0, 0.0)] {
        let (settings, mut choice) = (Settings { top_k, top_p, min_p, ..Settings::default() }, [Choice::default()]);
        executor.start(script.steps().next().unwrap(), Some(&[(settings, Draw::default())])).unwrap();
        executor.finish(&mut choice).and_then(|()| executor.logits(0, &mut logits)).unwrap();
        assert_eq!(choice[0], Sampler::default().choose(&logits, &settings, &Draw::default()), "{settings:?}");
    }
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn pages_beyond_one_binding_hold_what_the_first_do() {
    let program = RandomModel { layers: 1, ..narrow("llama") }.program();
    let script = Script::new(program.vocabulary()).feed(&[70, 1]);
    let mut small = script.executor(make, &program);
    let pages = BEYOND_A_BINDING / small.cache_bytes().page;
    let mut large = make(program, Capacity { pages, ..script.capacity() });
    large.map_pages(0, 0, &[pages as u32 - 1, 0]).unwrap();
    assert!(script.logits(&mut *large, forward) == script.logits(&mut *small, forward));
}

/// Against a device that holds all experts. The CPU rounds its inputs to 8 bits, and the device does not.
fn check_offloading(model: &RandomModel, wanted: fn(&str) -> bool) {
    let folder = tempfile::tempdir().unwrap();
    model.write(folder.path().join("m.gguf")).unwrap();
    let program = Arc::new(Program::load(&Checkpoint::open(&folder.path().join("m.gguf")).unwrap(), None).unwrap());
    let script = Script::new(model.vocabulary).feed(&[1, 3, 1, 12, 70, 1]).batch(&[(0, 1), (1, 2)], Wanted::All);
    let expected = script.logits(&mut *script.executor(make, &program), forward);
    let layers = GpuBackend::PORTABLE.expert_sizes(&program).unwrap();
    let sizes = layers.iter().map(|layer| layer.experts.next_multiple_of(2) * layer.slot);
    let (cache_bytes, transit_bytes) = (sizes.clone().sum::<usize>() / 3, sizes.max().unwrap());
    let storage = HostStorage::Banks { pinned: u64::MAX, held: u64::MAX };
    let shared = Offloading { cache_bytes, transit_bytes, storage, misses: Misses::Shared, threads: Some(2) };
    let fetched = Offloading { misses: Misses::Fetched, ..shared };
    let files = |experts: usize| HostStorage::Files { bytes: (experts * layers[0].stored) as u64, may_pin: true };
    let mut first_fetched = None;
    let cases = [
        ("fetched", fetched),
        ("fetched, no cache", Offloading { cache_bytes: 0, ..fetched }),
        ("fetched, slots in several parts", Offloading { transit_bytes: 2 * BEYOND_A_BINDING, ..fetched }),
        ("fetched, from pinned files", Offloading { storage: files(2 * model.experts), ..fetched }),
        ("on the CPU", Offloading { misses: Misses::OnCpu, ..shared }),
        ("shared", shared),
        ("pageable", Offloading { storage: HostStorage::Banks { pinned: 0, held: 0 }, ..shared }),
        ("files", Offloading { storage: files(2 * model.top_k), ..shared }),
    ];
    for (name, offloading) in cases.into_iter().filter(|(name, _)| wanted(name)) {
        let options = GpuOptions { offloading: Some(offloading), ..GpuOptions::new(script.capacity()) };
        let mut executor = load(program.clone(), options);
        (0..2)
            .for_each(|sequence| executor.map_pages(sequence as usize, 0, &[2 * sequence, 2 * sequence + 1]).unwrap());
        let (logits, counts) = (script.logits(&mut *executor, forward), executor.expert_counts().unwrap());
        let mut apart = Vec::from_iter(logits.iter().zip(&expected).map(|(a, b)| distance(a, b)));
        apart.sort_by(f32::total_cmp);
        println!("{}, {name}: {apart:.4?}; {counts:?}", model.architecture);
        assert!(counts.fetches > 0 && (counts.hits > 0) == (offloading.cache_bytes > 0), "{name}");
        if offloading.misses == Misses::Fetched {
            // Only the order of a sum differs, which can tip the rounding of a key or a value.
            assert!(apart[apart.len() - 1] < 0.005 && counts.cpu_experts == 0, "{name}");
            assert!(*first_fetched.get_or_insert(logits.clone()) == logits, "{name}");
        } else {
            assert!(apart[apart.len() / 2] < TINY_LIMIT && counts.cpu_experts > 0, "{name}");
        }
    }
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn logits_agree_wherever_experts_live() {
    let model = RandomModel { layers: 3, experts: 12, top_k: 3, ..narrow("qwen3moe") }.with_format(Format::Q8_0);
    check_offloading(&RandomModel { overrides: vec![("1.ffn_down", Format::MXFP4)], ..model }, |_| true);
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn experts_with_biases_a_shared_one_or_no_gate_are_offloaded() {
    for architecture in ["gpt-oss", "qwen2moe", "nemotron_h"] {
        check_offloading(&RandomModel { experts: 9, ..narrow(architecture) }, |name| {
            matches!(name, "fetched" | "on the CPU")
        });
    }
}

#[test]
#[ignore = "is slow"]
fn every_kernel_translates_to_metal() {
    let formats =
        Format::WEIGHTS.map(|format| RandomModel { layers: 1, ..RandomModel::new("llama") }.with_format(format));
    let others = [RandomModel { has_mtp: true, ..narrow("glm4moe") }, narrow("bert")];
    let all = programs(|_| true).chain(formats.iter().chain(&others).map(RandomModel::program));
    let sources = BTreeSet::from_iter(all.flat_map(|program| portable_sources(&program).unwrap()));
    println!("{} kernels", sources.len());
    for source in sources {
        assert!(translate_to_metal("kernel.wgsl", &source).unwrap()[0].contains("kernel void"));
    }
}

#[test]
fn every_architecture_is_taken_and_a_shape_with_no_kernel_is_refused_by_name() {
    for program in programs(|_| true) {
        GpuBackend::PORTABLE.check(&program).unwrap();
    }
    for (model, expected) in [
        (RandomModel { width: 34, ..narrow("qwen2") }, "whose width of 34 is no multiple of 4"),
        (RandomModel { head_dim: 30, ..narrow("qwen2") }, "l0.attend, whose width of 30"),
    ] {
        let Err(Error::Unsupported(text)) = GpuBackend::PORTABLE.check(&model.program()) else { panic!("{model:?}") };
        assert!(text.contains(expected) && text.ends_with("help: use --device cpu"), "{text}");
    }
}
