//! Compiles the kernels that one program needs, side by side.

use std::collections::{HashMap, HashSet};

use dwell_kernels::cuda::write_back::write_back_experts;
use dwell_kernels::cuda::{Function, OPTIONS, sample, strips};
use dwell_kernels::gpu::Target;
use dwell_megakernel::IoQueue;
use dwell_runtime::{Compiler, Cubin, Source};

use super::lowering::Context;
use super::offload_pass::OffloadedLayer;
use super::{megakernel, ops, work};
use crate::gpu::backend::Bindings;
use crate::gpu::class::StepClass;
use crate::{Decoder, Error, Loading, Result, parallel};

/// Every function that loading the program, and any step within its capacity, can launch.
fn functions(context: Context<'_>) -> Result<HashSet<Function>> {
    let Context { bindings: Bindings { program, capacity, offload, .. }, target, .. } = context;
    let mut functions = HashSet::from([strips::fetch_step(0).0]);
    for class in StepClass::all(capacity) {
        let mut launches = work::stages(context, class.stages(program), class)?;
        launches.extend(ops::commit(context, class)?);
        functions.extend(launches.into_iter().map(|launch| launch.function));
        functions.insert(sample::sample(program.logit_count(class.kind), class.outputs == 1, target).0);
    }
    let layer = offload.map(|_| OffloadedLayer::new(context, 0));
    functions
        .extend(layer.iter().flat_map(|layer| [layer.map().function, layer.cache().function, write_back_experts()]));
    let matrices = program.weights.iter().zip(program.circuit.weights()).filter(|(_, declared)| !declared.is_vector);
    functions.extend(matrices.map(|(weight, _)| strips::repack(weight.format)));
    match functions.iter().find(|function| function.shared_bytes() > target.shared_memory) {
        Some(function) => Err(Error::Unsupported(format!(
            "the kernel {} needs {} bytes of shared memory for this model, and the GPU has {}",
            function.name(),
            function.shared_bytes(),
            target.shared_memory
        ))),
        None => Ok(functions),
    }
}

fn source(function: &Function, target: Target) -> Source {
    let io = if function.uses_io() { IoQueue::cuda_source() } else { String::new() };
    let source = OPTIONS.into_iter().fold(Source::new(function.name(), io + &function.source(target)), Source::option);
    if function.is_architecture_specific() { source.architecture_specific() } else { source }
}

#[derive(Default)]
pub(super) struct Compiled {
    pub(super) kernels: HashMap<Function, Cubin>,
    pub(super) megakernel: Option<Cubin>,
}

/// Compiles for a compute capability. This needs no GPU.
pub(super) fn compile(
    context: Context<'_>,
    decoder: Decoder,
    compiler: &Compiler,
    capability: (u32, u32),
    progress: &mut dyn FnMut(Loading),
) -> Result<Compiled> {
    // The megakernel takes longest, so it goes first.
    let mut jobs = Vec::new();
    let decodes = context.bindings.program.signature.decodes();
    if decoder != Decoder::Batch && decodes && context.bindings.capacity.outputs > 0 {
        jobs.push((None, megakernel::builder(context)?.source()?));
    }
    for function in functions(context)? {
        let source = source(&function, context.target);
        jobs.push((Some(function), source));
    }
    if !jobs.iter().all(|(_, source)| compiler.is_cached(source, capability)) {
        progress(Loading::Compiling);
    }
    let mut compiled = Compiled::default();
    let compile = |_, (_, source): &(_, Source)| Ok(compiler.compile(source, capability)?);
    let keep = |(function, _): &(Option<Function>, _), cubin| match function {
        Some(function) => drop(compiled.kernels.insert(function.clone(), cubin)),
        None => compiled.megakernel = Some(cubin),
    };
    parallel::for_each(&jobs, 16, compile, keep)?;
    Ok(compiled)
}

#[cfg(test)]
mod tests {
    use dwell_formats::Format;
    use dwell_kernels::cuda::gemv;
    use dwell_kernels::cuda::matmul::InputShape;

    use super::*;

    /// These three use all of a description. Whole models of these formats would take minutes.
    #[test]
    #[ignore = "needs NVRTC"]
    fn each_extra_format_compiles_for_repacking_and_for_both_ways_of_multiplying() {
        let compiler = Compiler::find().unwrap();
        let input = InputShape { format: Format::F32, width: 256, heads: 1, normed: false, selected: false };
        for format in Format::WEIGHTS.into_iter().filter(|format| !Format::TARGETS.contains(format)) {
            let target = Target { processors: 1, shared_memory: 99 << 10, generation: 80 };
            let by_codes = gemv::project(input, &[(format, 16)], Default::default(), 1, target);
            for function in [strips::repack(format), strips::embed(format, 256, false, 1).0, by_codes.0] {
                let source = source(&function, target);
                for capability in [(8, 0), (9, 0), (12, 0)] {
                    assert_eq!(compiler.compile(&source, capability).unwrap().log().trim(), "", "{format}");
                }
            }
        }
    }
}
