//! The GPU executor against the conformance suite, with each decoder, and within a small card's limits.

use std::path::PathBuf;
use std::sync::Arc;

use dwell_circuit::Options;
use dwell_exec::testing::RandomModel;
use dwell_exec::{
    Capacity, Choice, Decoder, DiffReport, Draw, Executor, GpuBackend, GpuExecutor, GpuOptions, Pass, Program, Row,
    Settings, Step, diff,
};
use dwell_formats::Format;
use dwell_kernels::gpu::Target;
use dwell_model::Checkpoint;
use dwell_runtime::{Device, Engine};

use crate::conformance::{check_batch_invariance, check_program, check_report};
use crate::families::{narrow, program_with};
use crate::script::{Make, Script, Wanted, distance, forward};

/// An RTX 3060's.
pub(crate) const SMALL_CARD: Target = Target { processors: 28, shared_memory: 99 << 10, generation: 86 };

/// Decodes at depths 0, 1, 127, 128, 129 and 8192, and checks steps of 2 to 70 rows too, with each of the files that
/// `DWELL_SHARP_MODELS` lists. `synth_gguf.py --layers 4 --sharp` makes them.
fn at_real_widths(make: Make, tamper: fn(&mut dyn Executor)) -> Vec<DiffReport> {
    let paths = std::env::var_os("DWELL_SHARP_MODELS").expect("DWELL_SHARP_MODELS is set");
    let check = |path: PathBuf| {
        let program = Arc::new(Program::load(&Checkpoint::open(&path).unwrap(), None).unwrap());
        let steps = [1, 1, 3, 9, 17, 33, 63, 1, 1, 1, 70, 3961, 4029, 2, 1];
        let script = Script::new(program.vocabulary()).feed(&steps);
        let passes =
            script.steps().map(|step| if step.rows.len() < 1000 { Pass::Check(step) } else { Pass::Record(step) });
        let mut executor = script.executor(make, &program);
        tamper(&mut *executor);
        diff(&program, &mut *executor, passes).unwrap()
    };
    std::env::split_paths(&paths).map(check).collect()
}

fn executor(program: Arc<Program>, options: GpuOptions) -> Box<dyn Executor> {
    let device = Device::open(Engine::Gpu, 0).unwrap();
    let decodes = program.circuit().signature().decodes();
    let executor = GpuExecutor::new(program, GpuBackend::CUDA, &device, options, &mut |_| ()).unwrap();
    assert_eq!(executor.decoder(), if decodes { options.decoder } else { Decoder::Batch });
    Box::new(executor)
}

macro_rules! suite {
    ($name:ident, $decoder:ident, $limits:expr) => {
        mod $name {
            use super::*;

            pub(super) fn make(program: Arc<Program>, capacity: Capacity) -> Box<dyn Executor> {
                executor(
                    program,
                    GpuOptions { decoder: Decoder::$decoder, limits: $limits, ..GpuOptions::new(capacity) },
                )
            }

            conformance!(
                #[ignore = "needs a GPU"]
                make,
                |program| GpuBackend::CUDA.check(program).is_ok()
            );

            #[test]
            #[ignore = "needs a GPU, and DWELL_SHARP_MODELS"]
            fn every_stage_is_right_at_real_widths() {
                for report in at_real_widths(make, |_| ()) {
                    check_report("real widths", report);
                }
            }
        }
    };
}

suite!(batch, Batch, None);
suite!(megakernel, Megakernel, None);
suite!(small_card_batch, Batch, Some(SMALL_CARD));
suite!(small_card_megakernel, Megakernel, Some(SMALL_CARD));
conformance!(@speculation #[ignore = "needs a GPU"] batch::make);

#[test]
#[ignore = "needs a GPU, and DWELL_SHARP_MODELS"]
fn losing_one_split_of_attention_fails_the_check_at_real_widths() {
    // The 256 positions from 256 on get the pages of later ones, which overwrite them before the last steps.
    let lose_a_split = |executor: &mut dyn Executor| {
        executor.map_pages(0, 0, &Vec::from_iter(0..executor.capacity().pages_per_sequence() as u32)).unwrap();
        executor.map_pages(0, 4, &[80, 81, 82, 83]).unwrap();
    };
    for report in at_real_widths(batch::make, lose_a_split) {
        let failure = report.first_failure().expect("the defect shows");
        assert!(
            [".attend", ".index"].iter().any(|name| failure.stage.ends_with(name)) && failure.step == 13,
            "{failure}"
        );
        println!("without one split, the first edge that differs is {failure}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_has_the_logits_that_it_has_alone_in_any_step_of_up_to_8_rows() {
    let usual = [("qwen3moe", Format::Q4K), ("llama", Format::BF16)];
    let newer = [("gpt-oss", Format::MXFP4), ("gemma4", Format::Q8_0), ("qwen4exp", Format::Q8_0)];
    for (architecture, format) in usual.into_iter().chain(newer) {
        check_batch_invariance(
            batch::make,
            architecture,
            &RandomModel::new(architecture).with_format(format).program(),
        );
    }
    for architecture in ["deepseek2", "deepseek32", "deepseek4", "glm5-next", "inkling2_loop", "nemotron_h"] {
        check_batch_invariance(batch::make, architecture, &narrow(architecture).program());
    }
    // Gated heads that take two warps each, with a quantised KV cache.
    let model = RandomModel { heads: 2, kv_heads: 1, head_dim: 256, ..narrow("qwen35") };
    let program = program_with(&model, Options::new().kv_cache(Format::Q8_0)).unwrap();
    check_batch_invariance(small_card_batch::make, model.architecture, &program);
}

#[test]
#[ignore = "needs a GPU"]
fn queued_steps_choose_what_steps_from_the_host_do() {
    check_queued_steps(batch::make);
}

pub(crate) fn check_queued_steps(make: Make) {
    let program = narrow("qwen35moe").program();
    for sequences in [1, 3, 11] {
        let (prompts, ends) = (Vec::from_iter((0..sequences).map(|slot| (slot, 50 + slot))), [(sequences - 1, 20)]);
        let script = Script::new(program.vocabulary()).batch(&prompts, Wanted::Last).batch(&ends, Wanted::Last);
        let run = |queues: bool| {
            let (mut executor, mut chosen) = (script.executor(make, &program), Vec::new());
            executor.forward(script.steps().next().unwrap()).unwrap();
            let row = |&(slot, len): &(usize, usize)| Row { token: 7, position: len as u32, sequence: slot as u32 };
            let (mut rows, outputs) =
                (Vec::from_iter(prompts.iter().rev().map(row)), Vec::from_iter(0..sequences as u32));
            for step in 0..20 {
                if step == 0 || !queues {
                    executor.start(Step::new(&rows, &outputs), None).unwrap();
                }
                assert!(executor.queue_next().is_err(), "it has no draws");
                // Once, the first row may choose nothing.
                let draw = |row: &Row| {
                    let allowed = (step == 5 && *row == rows[0]).then_some(&[][..]);
                    (Settings::default(), Draw { position: row.position, allowed, ..Draw::default() })
                };
                executor.sample(&Vec::from_iter(rows.iter().map(draw))).unwrap();
                assert_eq!(executor.can_queue_next(), step < 19, "the context ends");
                if queues && step < 19 {
                    executor.queue_next().unwrap();
                }
                let mut choices = vec![Choice::default(); sequences];
                executor.finish(&mut choices).unwrap();
                for (row, &choice) in rows.iter_mut().zip(&choices) {
                    (row.token, row.position) =
                        (if let Choice::Token(token) = choice { token } else { 0 }, row.position + 1);
                }
                chosen.push(choices);
            }
            let mut logits = vec![0.0; program.vocabulary()];
            executor.logits(0, &mut logits).unwrap();
            (chosen, logits)
        };
        assert!(run(true) == run(false), "with {sequences} sequences");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_largest_tiles_match_the_reference() {
    // With so few multiprocessors, even these small matrices get them.
    fn make<const GENERATION: u32, const PROCESSORS: usize>(
        program: Arc<Program>,
        capacity: Capacity,
    ) -> Box<dyn Executor> {
        let limits = Some(Target { processors: PROCESSORS, shared_memory: usize::MAX, generation: GENERATION });
        executor(program, GpuOptions { decoder: Decoder::Batch, limits, ..GpuOptions::new(capacity) })
    }
    for (architecture, format) in [("qwen3moe", Format::Q4K), ("llama", Format::BF16), ("qwen2", Format::Q6K)] {
        let model = RandomModel { layers: 1, hidden: 768, head_dim: 128, ..RandomModel::new(architecture) };
        let script = Script::new(model.vocabulary).batch(&[(0, 300)], Wanted::All);
        let program = model.with_format(format).program();
        let mut makers: Vec<Make> = vec![make::<80, 1>, make::<86, 1>, make::<{ u32::MAX }, 1>];
        if architecture == "qwen3moe" {
            // These get tiles whose warps share the slabs.
            makers.extend::<[Make; 2]>([make::<86, 64>, make::<{ u32::MAX }, 8>]);
        }
        for make in makers {
            check_program(make, &program, &script);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn both_decoders_give_the_same_logits_bit_for_bit() {
    let usual = [("qwen3moe", Format::Q4K), ("llama", Format::BF16)];
    let newer = [("gpt-oss", Format::MXFP4), ("gemma4", Format::Q8_0), ("qwen4exp", Format::Q8_0)];
    let sparse = [("deepseek4", Format::MXFP4), ("glm5-next", Format::Q8_0)];
    for (architecture, format) in usual.into_iter().chain(newer).chain(sparse) {
        let model = RandomModel::new(architecture).with_format(format);
        let (program, script) = (model.program(), Script::new(model.vocabulary).feed(&[250]).feed(&[1; 40]));
        let logits = |make| script.logits(&mut *script.executor(make, &program), forward);
        for (step, (a, b)) in logits(batch::make).iter().zip(logits(megakernel::make)).enumerate() {
            assert!(*a == b, "step {step} of {architecture} is {} apart", distance(a, &b));
        }
    }
}
