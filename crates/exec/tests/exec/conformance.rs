//! What every executor must do.
//!
//! `conformance!(make, accepts);` makes these tests, and those of `families`, for a `fn(Arc<Program>, Capacity) ->
//! Box<dyn Executor>` and the programs that it accepts. An attribute before `make`, such as `#[ignore]`, goes on each.

use std::sync::Arc;

use dwell_exec::testing::{RandomModel, with_changed_weight};
use dwell_exec::{Choice, DiffReport, Draw, Error, Program, Row, Settings, Step, diff};
use dwell_formats::Format;
use dwell_model::Bytes;

use crate::allocations;
pub(crate) use crate::sampled::*;
use crate::script::{Make, Script, Wanted, distance, forward, side_by_side};
pub(crate) use crate::speculation::*;

macro_rules! conformance {
    // Such steps never run in the megakernel, so one GPU executor is enough for these.
    (@speculation $(#[$attribute:meta])? $make:path) => {
        conformance!(@each [$(#[$attribute])?] $make:
            dropped_rows_leave_no_trace_whatever_came_before
            a_commit_follows_only_a_tentative_step
            a_head_matches_the_reference_and_leaves_the_model_alone
            so_does_an_assistant
            a_draft_model_gives_the_logits_that_it_has_alone
        );
    };
    (@results $(#[$attribute:meta])? $make:path, $accepts:expr) => {
        conformance!(@families [$(#[$attribute])?] $make, $accepts, every_architecture_matches_the_reference);
        conformance!(@families [$(#[$attribute])?] $make, $accepts, wide_windows_match_the_reference);
        conformance!(@families [$(#[$attribute])?] $make, $accepts, a_relative_bias_reaches_as_far_as_its_table);
        conformance!(@families [$(#[$attribute])?] $make, $accepts, heads_of_256_and_512_match_the_reference);
        conformance!(@families [$(#[$attribute])?] $make, $accepts, sparse_attention_chooses_among_many_groups);
        conformance!(@families [$(#[$attribute])?] $make, $accepts, long_lists_of_entries_are_split_for_any_number_of_heads);
        conformance!(@families [$(#[$attribute])?] $make, $accepts, a_saved_sequence_goes_on_in_other_memory);
        conformance!(@each [$(#[$attribute])?] $make:
            every_format_matches_the_reference
            formats_mix_freely
            widths_need_not_be_multiples_of_256
            heads_of_64_and_128_in_groups_of_1_3_and_8
            few_or_many_experts_are_routed
            steps_of_any_height_match_the_reference
            any_rows_can_get_logits
            sequences_share_a_step_and_a_shuffled_cache
            decoding_crosses_page_borders
            a_deep_context_is_attended_to
            sequences_of_different_depths_decode_together
            a_few_rows_a_prompt_and_decoding_meet_deep_contexts
            activations_of_a_million_are_not_saturated
            an_outlier_leaves_its_neighbours_their_precision
            narrow_heads_and_large_groups_match_the_reference
            latent_attention_is_split_and_tiled_for_any_number_of_heads
            a_rewound_sequence_forgets_what_followed
            embeddings_and_scores_match_the_reference
            an_encoder_takes_long_texts_and_heads_of_any_width
            a_text_is_encoded_alike_alone_and_among_others
            an_encoder_refuses_part_of_a_text_and_what_its_tables_lack
            profiling_changes_no_result
            invalid_requests_are_refused_and_do_no_harm
            a_sampled_step_chooses_what_the_host_sampler_does
            a_sampled_step_says_when_it_has_no_token
            a_started_step_excludes_other_calls
            a_cancelled_step_can_be_fed_anew
        );
    };
    ($(#[$attribute:meta])? $make:path, $accepts:expr) => {
        conformance!(@results $(#[$attribute])? $make, $accepts);

        #[test]
        $(#[$attribute])?
        fn decoding_allocates_nothing() {
            let (_, test) = concat!(module_path!(), "::decoding_allocates_nothing").split_once("::").unwrap();
            $crate::allocations::alone(test, || {
                $crate::conformance::decoding_allocates_nothing($make);
                $crate::families::no_architecture_allocates_in_a_step($make, $accepts);
            });
        }
    };
    (@families [$(#[$attribute:meta])?] $make:path, $accepts:expr, $name:ident) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            $crate::families::$name($make, $accepts);
        }
    };
    (@each $attributes:tt $make:path: $($name:ident)+) => { $(conformance!(@one $attributes $make: $name);)+ };
    (@one [$(#[$attribute:meta])?] $make:path: $name:ident) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            $crate::conformance::$name($make);
        }
    };
}

#[track_caller]
fn check(make: Make, model: &RandomModel, script: &Script) {
    // The harness shows this if the test fails.
    println!("{model:?}");
    check_program(make, &model.program(), script);
}

/// Every row must agree with the reference. `--nocapture` shows how far the worst are from it.
#[track_caller]
pub(crate) fn check_report(name: &str, report: DiffReport) {
    assert!(!report.edges().is_empty());
    for (kind, is_quantized) in [("float", false), ("quantised", true)] {
        let edges = report.edges().iter().filter(|edge| edge.is_quantized == is_quantized);
        if let Some(edge) = edges.max_by(|a, b| a.row_error.total_cmp(&b.row_error)) {
            println!("worst {kind} row: {:.5} in {name}, {}", edge.row_error, edge.edge);
        }
    }
    if let Some(edge) = report.by_rows().first_failure() {
        panic!("the first edge that differs is {edge}, in {name}");
    }
}

/// Each stage must agree with the reference, and whole steps, on a fresh executor, with the stages run one by one.
#[track_caller]
pub(crate) fn check_program(make: Make, program: &Arc<Program>, script: &Script) {
    let (name, mut staged) = (program.circuit().architecture(), script.executor(make, program));
    check_report(name, diff(program, &mut *staged, script.passes()).unwrap());
    let by_stages = script.logits(&mut *staged, |executor, step| {
        (0..program.stages().len()).for_each(|stage| executor.run_stages(step, stage..stage + 1).unwrap());
    });
    let whole = script.logits(&mut *script.executor(make, program), forward);
    let differing = whole.iter().zip(&by_stages).position(|(a, b)| a != b);
    assert_eq!(differing, None, "forward and run_stages disagree on this output, in {name}");
}

/// A prompt, a few rows, and decoding: the three sizes of step that have kernels of their own.
fn check_briefly(make: Make, model: &RandomModel) {
    check(make, model, &Script::new(model.vocabulary).feed(&[35, 3, 1, 1]));
}

fn small(architecture: &'static str) -> RandomModel {
    RandomModel { layers: 1, ..RandomModel::new(architecture) }
}

/// A dense model and a routed one, in the formats of a Q4_K_M file.
fn usual() -> [RandomModel; 2] {
    let overrides = vec![("attn_v", Format::Q6K), ("ffn_down", Format::Q6K), ("token_embd", Format::Q6K)];
    ["llama", "qwen3moe"]
        .map(|name| RandomModel { overrides: overrides.clone(), ..small(name).with_format(Format::Q4K) })
}

fn check_usual(make: Make, script: impl Fn(Script) -> Script) {
    usual().iter().for_each(|model| check(make, model, &script(Script::new(model.vocabulary))));
}

/// Of those that every executor has.
pub(crate) fn every_format_matches_the_reference(make: Make) {
    side_by_side(Format::WEIGHTS, |format| {
        check_briefly(make, &RandomModel { hidden: 512, ..small("llama") }.with_format(format));
        check_briefly(make, &RandomModel { width: 512, ..small("granitemoe") }.with_format(format));
    });
}

pub(crate) fn formats_mix_freely(make: Make) {
    let mut formats = Format::WEIGHTS.to_vec();
    check_briefly(make, &RandomModel { formats: formats.clone(), ..RandomModel::new("qwen3") });
    formats.rotate_left(3);
    let overrides = vec![("0.ffn_gate_inp", Format::BF16), ("1.ffn_gate_inp", Format::Q8_0), ("norm", Format::F16)];
    check_briefly(make, &RandomModel { formats, overrides, ..RandomModel::new("qwen3moe") });
}

pub(crate) fn widths_need_not_be_multiples_of_256(make: Make) {
    for format in [Format::BF16, Format::Q4_0, Format::Q8_0, Format::NVFP4, Format::UINT4, Format::UINT4G32] {
        let dense = RandomModel { hidden: 576, heads: 9, kv_heads: 3, width: 96, tied: true, ..small("llama") };
        check_briefly(make, &dense.with_format(format));
        let routed =
            RandomModel { hidden: 96, heads: 3, kv_heads: 1, width: 160, vocabulary: 259, ..small("qwen3moe") };
        check_briefly(make, &routed.with_format(format));
    }
}

pub(crate) fn heads_of_64_and_128_in_groups_of_1_3_and_8(make: Make) {
    for (head_dim, architectures) in [(64, ["llama", "qwen3", "llama"]), (128, ["qwen3", "llama", "qwen3"])] {
        for (architecture, (heads, kv_heads)) in architectures.into_iter().zip([(2, 2), (6, 2), (8, 1)]) {
            let model = RandomModel { hidden: 128, width: 64, heads, kv_heads, head_dim, ..small(architecture) };
            check(make, &model, &Script::new(model.vocabulary).feed(&[70, 3, 1]));
        }
    }
}

pub(crate) fn few_or_many_experts_are_routed(make: Make) {
    for (experts, top_k, normalize) in [(5, 1, false), (3, 3, true), (40, 8, false), (128, 8, true)] {
        let model = RandomModel { hidden: 128, width: 64, experts, top_k, normalize, ..small("qwen3moe") };
        check_briefly(make, &model.with_format(Format::Q8_0));
    }
}

pub(crate) fn steps_of_any_height_match_the_reference(make: Make) {
    check_usual(make, |script| script.feed(&[1, 2, 7, 9, 33, 150, 1]));
}

pub(crate) fn any_rows_can_get_logits(make: Make) {
    check_usual(make, |script| {
        let steps = [
            (20, Wanted::None),
            (1, Wanted::None),
            (37, Wanted::All),
            (5, Wanted::All),
            (12, Wanted::These(&[9, 0, 4])),
        ];
        steps.into_iter().fold(script, |script, (rows, wanted)| script.batch(&[(0, rows)], wanted)).feed(&[1])
    });
}

pub(crate) fn sequences_share_a_step_and_a_shuffled_cache(make: Make) {
    check_usual(make, |script| {
        script
            .batch(&[(2, 70), (0, 5), (1, 63)], Wanted::Last)
            .batch(&[(0, 1), (1, 1), (2, 1)], Wanted::Last)
            .batch(&[(1, 1), (3, 19), (0, 2), (2, 1)], Wanted::Last)
            .batch(&(0..12).rev().map(|sequence| (sequence, 1)).collect::<Vec<_>>(), Wanted::Last)
            .batch(&[(2, 1)], Wanted::Last)
    });
}

pub(crate) fn decoding_crosses_page_borders(make: Make) {
    check_usual(make, |script| script.feed(&[62, 1, 1, 1, 1, 60, 1, 1, 1, 1]));
}

pub(crate) fn a_deep_context_is_attended_to(make: Make) {
    let model = RandomModel { hidden: 64, width: 64, heads: 2, kv_heads: 1, context: 2048, ..small("qwen3") };
    check(make, &model, &Script::new(model.vocabulary).feed(&[220; 5]).unchecked().feed(&[1, 20, 3, 1]));
}

pub(crate) fn sequences_of_different_depths_decode_together(make: Make) {
    let model = RandomModel { hidden: 64, width: 64, heads: 2, kv_heads: 1, context: 2048, ..small("qwen3") };
    let prompts = Script::new(model.vocabulary).batch(&[(0, 40), (1, 300), (2, 900)], Wanted::None).unchecked();
    let together = [(0, 1), (1, 1), (2, 1)];
    check(make, &model, &prompts.batch(&together, Wanted::Last).batch(&together, Wanted::Last));
}

pub(crate) fn a_few_rows_a_prompt_and_decoding_meet_deep_contexts(make: Make) {
    let model = RandomModel { hidden: 64, width: 64, heads: 2, kv_heads: 1, context: 2048, ..small("qwen3") };
    let prompts = Script::new(model.vocabulary).batch(&[(0, 40), (1, 530), (2, 1500)], Wanted::None).unchecked();
    let script = prompts
        .batch(&[(2, 4), (1, 3)], Wanted::All)
        .batch(&[(0, 1), (2, 70), (1, 1)], Wanted::Last)
        .batch(&[(2, 1), (1, 12), (0, 2)], Wanted::Last)
        .batch(&Vec::from_iter((0..10).map(|sequence| (sequence, 1))), Wanted::Last);
    check(make, &model, &script);
}

pub(crate) fn activations_of_a_million_are_not_saturated(make: Make) {
    let magnify = |matrices: &mut [Bytes]| {
        for matrix in matrices {
            let values = bytemuck::pod_collect_to_vec::<_, f32>(matrix).into_iter().map(|value| value * 1024.0);
            *matrix = Vec::from_iter(values.flat_map(f32::to_le_bytes)).into();
        }
    };
    for (architecture, gated) in [("llama", "l0.ffn.gated"), ("qwen3moe", "l0.moe.gated")] {
        let model = RandomModel { hidden: 128, width: 128, ..small(architecture) };
        let program = ["l0.GATE", "l0.UP"]
            .iter()
            .fold(model.program(), |program, name| with_changed_weight(&program, name, magnify));
        let script = Script::new(model.vocabulary).feed(&[35, 3, 1]);
        check_program(make, &program, &script);

        let (mut executor, gated) = (script.executor(make, &program), program.circuit().find_edge(gated).unwrap());
        let stage = program.stages().iter().position(|stage| stage.writes().contains(&gated)).unwrap();
        executor.run_stages(script.steps().next().unwrap(), 0..stage + 1).unwrap();
        assert!(executor.read_edge(gated, 35).unwrap().iter().any(|value| value.abs() > 1e6));
    }
}

/// On the scale of a channel that is 300 times the rest, 8 bits would lose its 31 neighbours: an error of 2% or more.
pub(crate) fn an_outlier_leaves_its_neighbours_their_precision(make: Make) {
    let model = RandomModel { hidden: 512, ..small("qwen3moe") }.with_format(Format::Q4K);
    let program = with_changed_weight(&model.program(), "l0.FFN_NORM", |vectors| {
        let mut gains = bytemuck::pod_collect_to_vec::<_, f32>(&vectors[0]);
        gains.iter_mut().enumerate().for_each(|(channel, gain)| *gain /= if channel == 70 { 10.0 } else { 3000.0 });
        vectors[0] = bytemuck::cast_slice(&gains).to_vec().into();
    });
    let script = Script::new(model.vocabulary).feed(&[200, 1]);
    let report = diff(&program, &mut *script.executor(make, &program), script.passes()).unwrap();
    let gated = report.edges().iter().find(|edge| edge.edge == "l0.moe.gated").unwrap();
    println!("{gated}");
    assert!(gated.error < 0.003, "{gated}");
}

pub(crate) fn narrow_heads_and_large_groups_match_the_reference(make: Make) {
    for (head_dim, heads, kv_heads) in [(32, 24, 2), (96, 16, 1)] {
        let model = RandomModel { hidden: 128, width: 64, heads, kv_heads, head_dim, ..small("qwen3") };
        check(make, &model, &Script::new(model.vocabulary).feed(&[270]).unchecked().feed(&[20, 1, 3, 1]));
    }
}

pub(crate) fn latent_attention_is_split_and_tiled_for_any_number_of_heads(make: Make) {
    // Several rows share a tile of queries, or one row takes several. The first model's latents have the real width.
    for (heads, head_dim, depth) in [(5, 256, 70), (3, 16, 1100), (70, 48, 40)] {
        let model =
            RandomModel { hidden: 64, width: 32, experts: 0, heads, head_dim, context: 2048, ..small("deepseek2") };
        let script = (Script::new(model.vocabulary).batch(&[(0, depth), (1, 30)], Wanted::None).unchecked())
            .feed(&[1])
            .batch(&[(0, 3), (1, 2)], Wanted::All)
            .batch(&[(1, 1), (0, 14)], Wanted::Last)
            .batch(&Vec::from_iter((0..9).map(|sequence| (sequence, 1))), Wanted::Last);
        check(make, &model, &script);
    }
}

pub(crate) fn a_rewound_sequence_forgets_what_followed(make: Make) {
    check_usual(make, |script| script.feed(&[80]).unchecked().rewind(30).feed(&[1, 10]).rewind(0).feed(&[1, 4]));
}

fn encoder(architecture: &'static str, pooling: u32) -> RandomModel {
    RandomModel { hidden: 128, width: 96, pooling, ..small(architecture) }
}

/// A step for each list of texts' lengths.
fn texts(program: &Program, steps: &[&[usize]]) -> Script {
    let (mut script, types) = (Script::new(program.vocabulary()), program.circuit().signature().token_types as u32);
    script.width = program.output_width();
    steps.iter().fold(script, |script, lengths| script.texts(lengths, types, Wanted::Last))
}

pub(crate) fn embeddings_and_scores_match_the_reference(make: Make) {
    let quantized = encoder("bert", 4).with_format(Format::Q8_0);
    side_by_side(
        [encoder("bert", 1), encoder("bert", 2), quantized, encoder("qwen3", 3), encoder("qwen3", 4)],
        |model| {
            let program = model.program();
            check_program(make, &program, &texts(&program, &[&[70, 1, 9, 33], &[1], &[3, 4], &[2; 12], &[1; 10]]));
        },
    );
}

pub(crate) fn an_encoder_takes_long_texts_and_heads_of_any_width(make: Make) {
    for (hidden, heads) in [(144, 2), (128, 1), (48, 2)] {
        let program = RandomModel { hidden, heads, context: 300, ..encoder("bert", 1) }.program();
        check_program(make, &program, &texts(&program, &[&[5, 300, 64, 129]]));
    }
}

pub(crate) fn a_text_is_encoded_alike_alone_and_among_others(make: Make) {
    let program = encoder("bert", 1).program();
    let script = texts(&program, &[&[30, 70, 12]]);
    let mut executor = script.executor(make, &program);
    let together = script.logits(&mut *executor, forward);
    assert!(distance(&together[0], &together[1]) > 0.1);
    for (rows, together) in script.steps().next().unwrap().rows.chunk_by(|a, b| a.sequence == b.sequence).zip(together)
    {
        let mut alone = vec![0.0; program.output_width()];
        forward(&mut *executor, Step::new(rows, &[0]));
        executor.logits(0, &mut alone).unwrap();
        assert!(distance(&alone, &together) < 1e-3, "{} apart", distance(&alone, &together));
    }
}

pub(crate) fn an_encoder_refuses_part_of_a_text_and_what_its_tables_lack(make: Make) {
    let program = RandomModel { context: 2, ..encoder("bert", 1) }.program();
    let mut executor = texts(&program, &[&[3]]).executor(make, &program);
    let [first, second, third] = [0, 1, 2].map(|position| Row { token: 0, position, sequence: 0 });
    for rows in [&[second][..], &[first, second, third], &[Row { token: 2 << 24, ..first }]] {
        assert!(matches!(executor.forward(Step::new(rows, &[0])), Err(Error::InvalidStep(_))), "{rows:?}");
    }
    forward(&mut *executor, Step::new(&[first, Row { token: 1 << 24, ..second }], &[0]));
}

pub(crate) fn profiling_changes_no_result(make: Make) {
    let [_, model] = usual();
    let (program, script) = (model.program(), Script::new(model.vocabulary).feed(&[20, 1]));
    let profiled = script.logits(&mut *script.executor(make, &program), |executor, step| {
        let spans = executor.forward_profiled(step).unwrap().spans;
        for stage in program.stages() {
            assert!(spans.iter().any(|span| span.label.starts_with(&stage.label)), "no span for {}", stage.label);
        }
    });
    assert!(profiled == script.logits(&mut *script.executor(make, &program), forward));
}

pub(crate) fn invalid_requests_are_refused_and_do_no_harm(make: Make) {
    let [model, _] = usual();
    let (program, script) = (model.program(), Script::new(model.vocabulary).batch(&[(0, 2), (1, 2)], Wanted::Last));
    let mut executor = script.executor(make, &program);
    let expected = script.logits(&mut *executor, forward);
    let refused = |result: Result<(), Error>| matches!(result, Err(Error::InvalidStep(_)));

    let row = |token, position, sequence| Row { token, position, sequence };
    let steps: [(&[Row], &[u32]); 9] = [
        (&[], &[]),
        (&[row(0, 0, 0); 5], &[]),
        (&[row(model.vocabulary as u32, 0, 0)], &[0]),
        (&[row(0, 2, 0)], &[0]),
        (&[row(0, 0, 2)], &[0]),
        (&[row(0, 0, 0)], &[1]),
        (&[row(0, 0, 0)], &[0, 0, 0]),
        (&[row(0, 1, 0), row(0, 0, 0)], &[]),
        (&[row(0, 0, 0), row(0, 0, 1), row(0, 1, 0)], &[]),
    ];
    for step in steps.map(|(rows, outputs)| Step::new(rows, outputs)) {
        assert!(refused(executor.forward(step)), "{step:?}");
        assert!(refused(executor.forward_profiled(step).map(drop)), "{step:?}");
        assert!(refused(executor.run_stages(step, 0..1)), "{step:?}");
    }
    let valid = script.steps().next().unwrap();
    assert!(refused(executor.run_stages(valid, 0..program.stages().len() + 1)));
    for (sequence, first, page) in [(2, 0, 0), (0, 1, 0), (0, usize::MAX, 0), (0, 0, script.capacity().pages as u32)] {
        assert!(refused(executor.map_pages(sequence, first, &[page])));
    }
    assert!(refused(executor.logits(2, &mut vec![0.0; model.vocabulary])));
    assert!(refused(executor.logits(0, &mut vec![0.0; model.vocabulary + 1])));
    assert!(script.logits(&mut *executor, forward) == expected);
}

pub(crate) fn decoding_allocates_nothing(make: Make) {
    for model in usual() {
        let script = Script::new(model.vocabulary).feed(&[60]).feed(&[1; 9]);
        let (mut executor, mut logits) = (script.executor(make, &model.program()), vec![0.0; model.vocabulary]);
        let mut run = |step| {
            executor.forward(step).unwrap();
            executor.logits(0, &mut logits).unwrap();
            let settings = Settings { top_k: 40, top_p: 0.9, repeat_penalty: 1.1, ..Settings::default() };
            executor.start(step, Some(&[(settings, Draw { recent: &[1, 2, 1], ..Draw::default() })])).unwrap();
            executor.finish(&mut [Choice::default()]).unwrap();
        };
        script.steps().take(2).for_each(&mut run);
        assert_eq!(allocations::during(|| script.steps().skip(2).for_each(&mut run)), 0);
        assert_eq!(allocations::during(|| drop(std::hint::black_box(logits.clone()))), 1, "the counter counts");
    }
}

/// A row has the logits that it has alone, in any step of up to 8 rows.
pub(crate) fn check_batch_invariance(make: Make, name: &str, program: &Arc<Program>) {
    let prompts = Script::new(program.vocabulary()).batch(&[(0, 505), (1, 250), (2, 9)], Wanted::None);
    let steps: [&[_]; 4] = [&[(0, 8)], &[(1, 3), (0, 4)], &[(0, 1), (2, 1), (1, 1)], &[(2, 1), (1, 5)]];
    let script = steps.iter().fold(prompts, |script, step| script.batch(step, Wanted::All));
    let together = script.logits(&mut *script.executor(make, program), forward);
    let mut executor = script.executor(make, program);
    forward(&mut *executor, script.steps().next().unwrap());
    for (row, together) in script.steps().skip(1).flat_map(|step| step.rows).zip(together) {
        let mut alone = vec![0.0; program.vocabulary()];
        forward(&mut *executor, Step::new(&[*row], &[0]));
        executor.logits(0, &mut alone).unwrap();
        assert!(alone == together, "{row:?} of {name} is {} apart", distance(&together, &alone));
    }
}
