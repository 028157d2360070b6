//! The part of the conformance suite that every architecture goes through, and what they promise besides.

use std::sync::Arc;

use dwell_circuit::{MemoryPlan, Options, Schedule};
use dwell_exec::testing::{RandomModel, decoders, open};
use dwell_exec::{CacheUnit, Capacity, Error, Executor, GpuBackend, Outline, Program, Row, Saved, Step};
use dwell_formats::Format;
use dwell_model::testing::GgufWriter;

use crate::allocations;
use crate::conformance::check_program;
use crate::script::{Make, Script, Wanted, distance, forward, side_by_side};

/// Whether the executor under test runs a program at all.
pub(crate) type Accepts = fn(&Program) -> bool;

pub(crate) fn narrow(architecture: &'static str) -> RandomModel {
    RandomModel { hidden: 64, width: 32, head_dim: 32, ..RandomModel::new(architecture) }
}

/// One of each architecture, a Gemma whose last layers share keys and values, Mixtral, a dense Qwen4, two like
/// DeepSeek V2, a Nemotron with a latent, an Inkling whose loop has a windowed layer too, and a DeepSeek V4 and a GLM-5.3
/// with every kind of layer.
pub(crate) fn models() -> impl Iterator<Item = RandomModel> {
    let small_gemma = RandomModel { layers: 4, experts: 0, ..narrow("gemma4") };
    let others = [("llama", 4), ("qwen4exp", 0), ("deepseek2", 0)]
        .map(|(name, experts)| RandomModel { experts, ..narrow(name) });
    let unnormalized = ["deepseek2", "nemotron_h"].map(|name| RandomModel { normalize: false, ..narrow(name) });
    let long_loop = RandomModel { layers: 3, heads: 6, ..narrow("inkling2_loop") };
    let deep = ["deepseek4", "glm5-next"].map(|name| RandomModel {
        layers: 4,
        normalize: name == "deepseek4",
        ..narrow(name)
    });
    let known = decoders().map(narrow);
    known.chain([small_gemma, long_loop]).chain(unnormalized).chain(others).chain(deep)
}

pub(crate) fn program_with(model: &RandomModel, options: Options) -> Result<Arc<Program>, Error> {
    Ok(Arc::new(Outline::load_with(&open(&model.gguf()), None, options)?.into_program()?))
}

/// The programs of all the models, of four with a quantised KV cache, and of one whose partly rotated heads YaRN scales.
fn programs(accepts: Accepts) -> impl Iterator<Item = Arc<Program>> {
    let quantized =
        program_with(&RandomModel { head_dim: 96, ..narrow("qwen3") }, Options::new().kv_cache(Format::Q8_0));
    let stretched = program_with(&narrow("qwen35"), Options::new().yarn(4.0, Some(64)));
    let latent = [("deepseek2", 1), ("deepseek32", 1), ("glm5-next", 2)].map(|(name, layers)| {
        program_with(&RandomModel { layers, ..narrow(name) }, Options::new().kv_cache(Format::Q8_0))
    });
    let chosen = [quantized, stretched].into_iter().chain(latent).map(Result::unwrap);
    models().map(|model| model.program()).chain(chosen).filter(move |program| accepts(program))
}

fn last_logits(executor: &mut dyn Executor, step: Step<'_>, vocabulary: usize) -> Vec<f32> {
    let mut logits = vec![0.0; vocabulary];
    executor.forward(step).unwrap();
    executor.logits(step.outputs.len() - 1, &mut logits).unwrap();
    logits
}

pub(crate) fn every_architecture_matches_the_reference(make: Make, accepts: Accepts) {
    side_by_side(programs(accepts), |program| {
        // A prompt in chunks beside decoding rows, past the window and over page borders; then a new prompt in its place.
        let script = Script::new(program.vocabulary())
            .feed(&[35])
            .unchecked()
            .batch(&[(1, 2), (0, 100)], Wanted::Last)
            .batch(&[(0, 1), (2, 62), (1, 1)], Wanted::Last)
            .feed(&[1])
            .batch(&[(2, 1)], Wanted::Last)
            .batch(&[(2, 1), (0, 1)], Wanted::Last)
            .batch(&[(2, 1)], Wanted::Last)
            .batch(&Vec::from_iter((0..9).rev().map(|sequence| (sequence, 1))), Wanted::Last)
            .rewind(0)
            .feed(&[1, 3, 1]);
        check_program(make, &program, &script);
    });
}

pub(crate) fn wide_windows_match_the_reference(make: Make, accepts: Accepts) {
    // The second is split for a single row.
    for window in [1, 65, 200] {
        let program = RandomModel { window, layers: 1, ..narrow("gpt-oss") }.program();
        if accepts(&program) {
            let script = Script::new(program.vocabulary()).feed(&[255]).unchecked().feed(&[1, 1, 70, 3, 1]);
            check_program(make, &program, &script);
        }
    }
}

pub(crate) fn a_relative_bias_reaches_as_far_as_its_table(make: Make, accepts: Accepts) {
    // Groups of 1, 3 and 8 heads put different numbers of rows in a warp, and heads of 256 take two warps.
    for (heads, head_dim, window) in [(1, 64, 200), (3, 128, 65), (8, 32, 7), (2, 256, 100)] {
        let program = RandomModel { heads, kv_heads: 1, head_dim, window, ..narrow("inkling2_loop") }.program();
        if accepts(&program) {
            let script = Script::new(program.vocabulary()).feed(&[250]).unchecked().feed(&[1, 70, 3, 1]);
            check_program(make, &program, &script);
        }
    }
}

pub(crate) fn heads_of_256_and_512_match_the_reference(make: Make, accepts: Accepts) {
    // Gemma's second layer has heads twice as wide.
    for (architecture, cache) in [("qwen35", Format::F16), ("gemma4", Format::F16), ("gemma4", Format::Q8_0)] {
        let model = RandomModel { heads: 2, kv_heads: 1, head_dim: 256, window: 150, ..narrow(architecture) };
        let program = program_with(&model, Options::new().kv_cache(cache)).unwrap();
        if accepts(&program) {
            let script = Script::new(program.vocabulary()).feed(&[300]).unchecked().feed(&[1, 20, 5, 1]);
            check_program(make, &program, &script);
        }
    }
}

pub(crate) fn sparse_attention_chooses_among_many_groups(make: Make, accepts: Accepts) {
    for architecture in ["qwen4exp", "deepseek32", "deepseek4"] {
        let program = RandomModel { hidden: 32, context: 2048, ..narrow(architecture) }.program();
        if accepts(&program) {
            let script = Script::new(program.vocabulary()).feed(&[400; 4]).unchecked().feed(&[1, 1, 10, 3, 1]);
            check_program(make, &program, &script);
        }
    }
}

pub(crate) fn long_lists_of_entries_are_split_for_any_number_of_heads(make: Make, accepts: Accepts) {
    for (architecture, heads, head_dim) in [("deepseek32", 70, 32), ("glm5-next", 3, 256), ("deepseek4", 64, 512)] {
        let mut file = RandomModel { heads, head_dim, window: 128, hidden: 32, ..narrow(architecture) }.gguf();
        file.key(&format!("{architecture}.attention.indexer.top_k"), if head_dim == 512 { 70_u32 } else { 210 });
        let program = Arc::new(Program::load(&open(&file), None).unwrap());
        if accepts(&program) {
            let script = Script::new(program.vocabulary()).feed(&[190]).unchecked().feed(&[1, 25, 5, 1]);
            check_program(make, &program, &script.batch(&[(1, 2), (0, 1)], Wanted::Last));
        }
    }
}

pub(crate) fn a_saved_sequence_goes_on_in_other_memory(make: Make, accepts: Accepts) {
    let check = |program: &Arc<Program>, length| {
        let script = Script::new(program.vocabulary()).feed(&[length, 5]).batch(&[(1, 100)], Wanted::Last);
        let [prompt, next, other] = [0, 1, 2].map(|index| script.steps().nth(index).unwrap());
        let mut executor = make(program.clone(), Capacity { pages: 4, ..script.capacity() });
        executor.map_pages(0, 0, &[0, 1]).unwrap();
        executor.map_pages(1, 0, &[3, 2]).unwrap();
        executor.forward(prompt).unwrap();
        // The copy takes the place of another sequence, after the original has moved on.
        executor.forward(other).unwrap();

        let pages = [(0, 3), (1, 2)].map(|(from, to)| (CacheUnit::Page(from), CacheUnit::Page(to)));
        let mut saved = Vec::new();
        for (from, to) in pages.into_iter().chain([(CacheUnit::State(0), CacheUnit::State(1))]) {
            executor.save(from, &saved.push_mut((to, Saved::default())).1).unwrap();
        }
        assert!(executor.save(CacheUnit::Page(4), &Saved::default()).is_err());
        // A step that uses other memory may run beside the copies.
        executor.forward(Step::new(&other.rows[..1], &[0])).unwrap();
        assert_eq!(executor.pending_copies(0).unwrap(), []);
        let original = last_logits(&mut *executor, next, program.vocabulary());
        saved.iter().for_each(|(to, bytes)| executor.restore(*to, bytes).unwrap());
        executor.pending_copies(0).unwrap();
        let rows: Vec<_> = next.rows.iter().map(|&row| Row { sequence: 1, ..row }).collect();
        let copy = last_logits(&mut *executor, Step { rows: &rows, ..next }, program.vocabulary());
        assert!(original == copy, "{} after {length}", program.circuit().architecture());
    };
    side_by_side(programs(accepts), |program| [7, 70].into_iter().for_each(|length| check(&program, length)));
}

pub(crate) fn no_architecture_allocates_in_a_step(make: Make, accepts: Accepts) {
    // The longest steps come first, for the reference's buffers to grow in.
    let script =
        |program: &Program| Script::new(program.vocabulary()).feed(&[70, 70, 1, 1]).rewind(0).feed(&[70, 70, 1, 1]);
    // This fills the kernel cache. Allocations are counted for the whole process, so the checks take turns.
    side_by_side(programs(accepts), |program| drop(script(&program).executor(make, &program)));
    for program in programs(accepts) {
        let script = script(&program);
        let mut executor = script.executor(make, &program);
        script.steps().take(4).for_each(|step| forward(&mut *executor, step));
        let count = allocations::during(|| script.steps().skip(4).for_each(|step| forward(&mut *executor, step)));
        assert_eq!(count, 0, "{}", program.circuit().architecture());
    }
}

#[test]
fn a_layer_is_at_most_seven_stages_but_for_hyper_connections_message_gates_and_latent_attention() {
    for model in models() {
        let program = model.program();
        let expected = match model.architecture {
            "gemma4" => 7,
            "inkling2_loop" => 13,
            "nemotron_h" if model.normalize => 3,
            "qwen4exp" if model.experts == 0 => 12,
            "qwen4exp" => 13,
            "deepseek2" if model.experts == 0 => 7,
            "deepseek2" => 9,
            "deepseek32" => 10,
            "glm5-next" | "deepseek4" => 13,
            _ if model.experts == 0 => 5,
            _ => 6,
        };
        assert_eq!(program.report(1).stages_per_layer, expected, "{}", program.report(1));
        let plan = MemoryPlan::new(program.circuit(), program.stages(), 7);
        assert_eq!(Schedule::new(program.circuit(), program.stages(), &plan, 7).check(), Ok(()));
    }
}

#[test]
fn a_window_is_saved_without_the_positions_behind_it_and_takes_no_pages() {
    let model = RandomModel { layers: 3, window: 128, ..narrow("gpt-oss") };
    let sizes = Script::new(1).feed(&[500]).executor(crate::cpu::on_threads::<1>, &model.program()).cache_bytes();
    // Two windowed layers and a full one, each of two heads of 32, with keys and values in halves.
    assert_eq!((sizes.state, sizes.page), (4 + 2 * 127 * 2 * 32 * 4, 64 * 2 * 32 * 4));
}

#[test]
fn a_state_of_a_sequence_beyond_the_context_is_refused() {
    let program = narrow("gpt-oss").program();
    for make in [crate::cpu::on_threads::<1>, crate::reference::make] {
        let long = Script::new(program.vocabulary()).feed(&[100]);
        let mut executor = long.executor(make, &program);
        long.logits(&mut *executor, forward);
        let saved = Saved::default();
        executor.save(CacheUnit::State(0), &saved).unwrap();
        let mut short = Script::new(1).feed(&[99]).executor(make, &program);
        assert!(matches!(short.restore(CacheUnit::State(0), &saved), Err(Error::InvalidStep(_))));
    }
}

#[test]
fn a_quantised_cache_takes_about_half_the_memory_and_changes_little() {
    let (model, script) = (narrow("qwen3"), Script::new(301).feed(&[100, 1]));
    let [(plain_bytes, plain), (bytes, logits)] = [Format::F16, Format::Q8_0].map(|format| {
        let program = program_with(&model, Options::new().kv_cache(format)).unwrap();
        let mut executor = script.executor(crate::cpu::on_threads::<2>, &program);
        assert_eq!(executor.cache_bytes().page as u64, 64 * program.report(1).state_bytes_per_position);
        (executor.cache_bytes().page, script.logits(&mut *executor, forward).concat())
    });
    assert_eq!(bytes * 64, plain_bytes * 34);
    assert!((1e-3..0.05).contains(&distance(&logits, &plain)), "{}", distance(&logits, &plain));

    let odd = program_with(&RandomModel { head_dim: 48, ..model }, Options::new().kv_cache(Format::Q8_0));
    assert!(odd.unwrap_err().to_string().contains("needs heads of a multiple of 32"));
}

#[test]
fn a_damaged_or_foreign_file_is_refused_by_what_is_wrong_with_it() {
    let refused = |architecture, change: &dyn Fn(&mut GgufWriter) -> &mut GgufWriter, expected: &str| {
        let error = Program::load(&open(change(&mut narrow(architecture).gguf())), None).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    };
    refused("qwen4exp", &|file| file.key("qwen4exp.ple.head_offsets", [0_u64, 53, 112, 200]), "the table's 256 rows");
    refused("qwen4exp", &|file| file.key("qwen4exp.ple.head_vocab_sizes", [0_u64; 4]), "the table's 256 rows");
    refused("qwen4exp", &|file| file.key("qwen4exp.ple.layer_multipliers", [1_u64]), "does not suit 4 heads");
    refused("gemma4", &|file| file.key("gemma4.attention.sliding_window_pattern", [true]), "no item for layer 1");
    refused("gemma4", &|file| file.key("gemma4.attention.shared_kv_layers", 1_u32), "no earlier layer stores");
    refused("qwen35", &|file| file.key("qwen35.ssm.group_count", 3_u32), "for each of its 3 key heads");
    refused("qwen35", &|file| file.key("qwen35.rope.dimension_count", 64_u32), "within the head");
    refused("qwen35", &|file| file.tensor("blk.0.ssm_d", Format::F32, &[1], &[0.0]), "no node reads blk.0.ssm_d)");
    refused("glm4moe", &|file| file.key("glm4moe.expert_group_count", 8_u32), "8 groups (at most 32)");
    refused("deepseek4", &|file| file.key("deepseek4.expert_gating_func", 2_u32), "other scores of experts");
    refused("inkling2_loop", &|file| file.key("inkling2_loop.loop.end", 3_u32), "runs layers 1 to 2 of 2");
    refused("inkling2_loop", &|file| file.key("inkling2_loop.loop.count", 9999_u32), "at most 1024 in all");
}

#[test]
fn deepseek_v4_keeps_its_last_layer_where_a_file_declares_a_head_that_it_lacks() {
    for has_mtp in [false, true] {
        let mut file = RandomModel { has_mtp, ..narrow("deepseek4") }.gguf();
        let outline = Outline::load(&open(file.key("deepseek4.nextn_predict_layers", 1_u32)), None).unwrap();
        assert_eq!(outline.circuit().nodes().iter().filter_map(|node| node.layer).max(), Some(1));
    }
}

#[test]
fn early_files_of_glm_5_2_use_only_every_fourth_of_their_copies_of_an_indexer() {
    let indexing = |context: usize| {
        let model = RandomModel { layers: 8, context, ..narrow("glm-dsa") };
        let program = model.program();
        let nodes = program.circuit().nodes().iter().filter(|node| node.op_name() == "index");
        Vec::from_iter(nodes.filter_map(|node| node.layer))
    };
    assert_eq!(indexing(1 << 20), [0, 1, 2, 6]);
    assert_eq!(indexing(202_752), [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_table_that_gives_a_token_one_expert_twice_or_one_that_is_missing_is_refused() {
    let model = RandomModel { layers: 1, ..narrow("deepseek4") };
    for experts in [[1.0, 4.0], [2.0, 2.0], [-1.0, 2.0]] {
        let mut tensors = model.tensors();
        let table = tensors.iter_mut().find(|tensor| tensor.name.contains("tid2eid")).unwrap();
        table.values[6..8].copy_from_slice(&experts);
        let error = Program::load(&open(&model.gguf_of(tensors)), None).unwrap_err().to_string();
        assert!(error.contains(&format!("tid2eid.weight gives token 3 the experts {experts:?}")), "{error}");
    }
}

#[test]
fn the_gpu_takes_every_architecture_and_refuses_by_name_a_shape_that_it_has_no_kernel_for() {
    for program in programs(|_| true) {
        assert!(GpuBackend::CUDA.check(&program).is_ok(), "{}", program.circuit().architecture());
    }
    // The heads and the experts of published models.
    for (architecture, heads, kv_heads, head_dim, experts, top_k) in [
        ("gemma3", 4, 1, 256, 0, 0),
        ("gemma3", 32, 16, 128, 0, 0),
        ("phi3", 32, 32, 96, 0, 0),
        ("phi3", 24, 8, 128, 0, 0),
        ("minimax-m2", 48, 8, 128, 256, 8),
        ("lfm2", 32, 8, 64, 32, 4),
    ] {
        let model = RandomModel { heads, kv_heads, head_dim, experts, top_k, ..narrow(architecture) };
        GpuBackend::CUDA.check(&model.program()).expect(architecture);
    }
    for (model, expected) in [
        (RandomModel { head_dim: 160, ..narrow("qwen35") }, "heads of 160 elements"),
        (RandomModel { heads: 130, kv_heads: 1, ..narrow("qwen3") }, "130 query heads to one KV head"),
        (RandomModel { experts: 40, top_k: 33, ..narrow("gpt-oss") }, "a choice of 33 from 40 experts"),
        (RandomModel { vocabulary: 524_289, hidden: 2, tied: true, ..narrow("qwen2") }, "more than 524288 tokens"),
        (RandomModel { width: 524_296, hidden: 2, layers: 1, ..narrow("qwen2") }, "524288 numbers for each token"),
        (RandomModel { window: 1 << 24, ..narrow("gpt-oss") }, "takes 2 GiB or more"),
        (RandomModel { width: 36, ..narrow("qwen2") }, "whose width of 36 is no multiple of 8"),
    ] {
        let Err(Error::Unsupported(text)) = GpuBackend::CUDA.check(&model.program()) else { panic!("{model:?}") };
        assert!(text.contains(expected) && text.ends_with("help: use --device cpu"), "{text}");
    }
}
