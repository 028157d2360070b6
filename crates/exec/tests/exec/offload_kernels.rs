//! The kernels of offloading compile, which takes no GPU.

use dwell_exec::{Capacity, CudaExecutor, CudaOptions};
use dwell_runtime::Compiler;

use crate::gpu::SMALL_CARD;
use crate::gpu_offload::{mixed, usual};

#[test]
#[ignore = "needs NVRTC"]
fn the_kernels_compile_without_warnings() {
    let (program, capacity) =
        (mixed().program(), Capacity { rows: 1, outputs: 1, sequences: 1, context: 64, pages: 1 });
    let options = CudaOptions { offloading: Some(usual(&program)), ..CudaOptions::new(capacity) };
    let cubins = CudaExecutor::compile(&program, &Compiler::find().unwrap(), options, SMALL_CARD, (8, 0)).unwrap();
    cubins.iter().for_each(|cubin| assert_eq!(cubin.log().trim(), "", "in {}", cubin.name()));
    for name in
        "post_rows ask_for_experts fetch_experts await_cpu add_cpu_sums point_at_experts keep_experts".split(' ')
    {
        assert!(cubins.iter().any(|cubin| cubin.name() == name), "{name}");
    }
}
