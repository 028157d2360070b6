//! The CUDA kernels compile, which takes no GPU.

use std::collections::BTreeSet;

use dwell_exec::testing::RandomModel;
use dwell_exec::{Capacity, CudaExecutor, CudaOptions};
use dwell_formats::Format;
use dwell_runtime::Compiler;

use crate::gpu::SMALL_CARD;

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
        let mut names = BTreeSet::new();
        for model in [&dense, &routed] {
            for cubin in
                CudaExecutor::compile(&model.program(), &compiler, CudaOptions::new(capacity), SMALL_CARD, capability)
                    .unwrap()
            {
                assert_eq!(cubin.log().trim(), "", "in {}", cubin.name());
                names.insert(cubin.name().to_owned());
            }
        }
        let all = "attend_split attend_tiled combine_narrow embed fetch_step gate_narrow gemm group_by_expert \
                   megakernel.cu narrow_rows prepare_heads project_narrow repack route_rows sample sum_experts";
        assert_eq!(Vec::from_iter(names).join(" "), all);
    }
}
