//! The CUDA kernels compile, which takes no GPU.

use std::collections::BTreeSet;

use dwell_circuit::Options;
use dwell_exec::testing::{RandomModel, open};
use dwell_exec::{Capacity, Decoder, GpuOptions, Outline, compile_cuda};
use dwell_formats::Format;
use dwell_kernels::gpu::Target;
use dwell_runtime::Compiler;

use crate::gpu::SMALL_CARD;
use crate::gpu_offload::{mixed, usual};

/// Only Hopper's kernels count on more shared memory than the smallest card has.
fn small_card((major, minor): (u32, u32)) -> Target {
    let shared_memory = if major == 9 { 227 << 10 } else { SMALL_CARD.shared_memory };
    Target { shared_memory, generation: 10 * major + minor, ..SMALL_CARD }
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_without_warnings_for_each_generation_of_card() {
    // Between them the two models have the eight usual formats, and both kinds of each stage.
    let (floats, blocks) = Format::TARGETS.into_iter().partition(|format| format.block_len() == 1);
    let dense = RandomModel { layers: 1, formats: floats, ..RandomModel::new("llama") };
    let routed = RandomModel { layers: 1, head_dim: 128, formats: blocks, ..RandomModel::new("qwen3moe") };
    let capacity = Capacity { rows: 128, outputs: 1, sequences: 2, context: 128, pages: 4 };
    let compiler = Compiler::find().unwrap();
    for capability in [(8, 0), (9, 0), (12, 0)] {
        let (mut names, target) = (BTreeSet::new(), small_card(capability));
        for model in [&dense, &routed] {
            for cubin in
                compile_cuda(&model.program(), &compiler, GpuOptions::new(capacity), target, capability).unwrap()
            {
                assert_eq!(cubin.log().trim(), "", "in {}", cubin.name());
                names.insert(cubin.name().to_owned());
            }
        }
        let all = "combine_gemv embed fetch_step flash_decode flash_prefill gate_gemv gemm group_by_expert \
                   megakernel.cu plan_attention prepare_heads prepare_rows project_gemv repack route_rows sample \
                   store_heads sum_experts";
        assert_eq!(Vec::from_iter(names).join(" "), all);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_newer_families_compile_without_warnings() {
    // Between them they use every other kernel and every feature of one. Each takes a generation of card, and only two
    // the megakernel, to save time.
    let cases = [
        ("qwen4exp", 64, Format::F16, (8, 0), Decoder::Megakernel),
        ("gemma4", 256, Format::Q8_0, (9, 0), Decoder::Batch),
        ("gpt-oss", 64, Format::F16, (12, 0), Decoder::Batch),
        ("glm4moe", 64, Format::F16, (12, 0), Decoder::Batch),
        ("deepseek2", 256, Format::F16, (9, 0), Decoder::Batch),
        ("deepseek32", 256, Format::Q8_0, (12, 0), Decoder::Batch),
        ("deepseek4", 512, Format::F16, (9, 0), Decoder::Megakernel),
        ("glm5-next", 256, Format::F16, (8, 0), Decoder::Batch),
        ("inkling2_loop", 128, Format::F16, (9, 0), Decoder::Batch),
        ("lfm2", 64, Format::F16, (8, 0), Decoder::Batch),
        ("minimax-m2", 128, Format::F16, (8, 0), Decoder::Batch),
        ("nemotron_h", 128, Format::F16, (9, 0), Decoder::Batch),
        ("phi3", 96, Format::F16, (8, 0), Decoder::Batch),
        ("gemma3", 256, Format::F16, (8, 0), Decoder::Batch),
        ("bert", 64, Format::F16, (8, 0), Decoder::Batch),
    ];
    let (compiler, mut names) = (Compiler::find().unwrap(), BTreeSet::new());
    for (architecture, head_dim, cache, capability, decoder) in cases {
        // GEMMs are slow to compile, and differ most in gpt-oss.
        let rows = if architecture == "gpt-oss" { 64 } else { 16 };
        let capacity = Capacity { rows, outputs: 1, sequences: 1, context: 128, pages: 2 };
        let file = open(
            &RandomModel { head_dim, has_mtp: architecture == "glm4moe", ..RandomModel::new(architecture) }.gguf(),
        );
        let outline = Outline::load_with(&file, None, Options::new().kv_cache(cache)).unwrap();
        let program = outline.with_head(&file, None).unwrap().unwrap_or(outline).into_program().unwrap();
        let options = GpuOptions { decoder, ..GpuOptions::new(capacity) };
        let card = small_card(capability);
        let target = Target { shared_memory: card.shared_memory - 2048, ..card };
        for cubin in compile_cuda(&program, &compiler, options, target, capability).unwrap() {
            assert_eq!(cubin.log().trim(), "", "in {} of {architecture}", cubin.name());
            names.insert(cubin.name().to_owned());
        }
    }
    let newer = "bidirectional_attention copy_hidden delta_chunks delta_decode delta_inputs delta_outputs delta_prefill \
                 delta_rows delta_scan index_groups index_keys latent_attention merge_latents pool rowwise \
                 store_history store_latents store_window";
    assert_eq!(Vec::from_iter(newer.split(' ').filter(|&name| !names.contains(name))), [""; 0]);
}

#[test]
#[ignore = "needs NVRTC"]
fn the_kernels_of_offloading_compile_without_warnings() {
    let (program, capacity) =
        (mixed().program(), Capacity { rows: 1, outputs: 1, sequences: 1, context: 64, pages: 1 });
    let options = GpuOptions { offloading: Some(usual(&program)), ..GpuOptions::new(capacity) };
    let cubins = compile_cuda(&program, &Compiler::find().unwrap(), options, SMALL_CARD, (8, 0)).unwrap();
    cubins.iter().for_each(|cubin| assert_eq!(cubin.log().trim(), "", "in {}", cubin.name()));
    let names =
        "post_rows ask_for_experts fetch_experts await_cpu add_cpu_sums map_experts cache_experts write_back_experts";
    for name in names.split(' ') {
        assert!(cubins.iter().any(|cubin| cubin.name() == name), "{name}");
    }
}
