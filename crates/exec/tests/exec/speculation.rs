//! The part of the conformance suite about tentative steps, and those of a drafter.

use std::sync::Arc;

use dwell_circuit::internal::State;
use dwell_exec::testing::{Random, RandomModel, open};
use dwell_exec::{CacheUnit, Error, Executor, Outline, Row, Saved, Step, StepKind, diff};

use crate::conformance::check_report;
use crate::families::models;
use crate::script::{Make, Script, Wanted, forward};

/// A draft's length, and how much of it is right: all, none, some, and no draft.
const FATES: [(usize, usize); 4] = [(3, 3), (3, 0), (3, 2), (0, 0)];
/// Every ordered pair of those stands here side by side.
const ORDER: [usize; 17] = [0, 0, 1, 0, 2, 0, 3, 1, 1, 2, 1, 3, 2, 2, 3, 3, 0];
const EVERY_ROW: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

fn logits(executor: &dyn Executor, output: usize, vocabulary: usize) -> Vec<f32> {
    let mut logits = vec![f32::NAN; vocabulary];
    executor.logits(output, &mut logits).unwrap();
    logits
}

/// Each kept row must have the logits that it has alone, in an executor that never saw the dropped ones.
pub(crate) fn check_rollback(make: Make, model: &RandomModel) {
    let (program, mut random) = (model.program(), Random(5));
    let sizes = Script::new(model.vocabulary).batch(&[(0, 50), (1, 8)], Wanted::These(&EVERY_ROW));
    let prompt = sizes.steps().next().unwrap().rows[..50].to_vec();
    let sizes = sizes.feed(&[50, 50]);
    let [mut trying, mut plain] = [(); 2].map(|()| sizes.executor(make, &program));
    forward(&mut *trying, Step::new(&prompt, &[]));
    forward(&mut *plain, Step::new(&prompt, &[]));

    // The second sequence starts in a tentative step, and goes through the fates backwards. Then each has the longest drafts.
    let pairs = ORDER.iter().zip(ORDER.iter().rev()).map(|(&a, &b)| vec![(0, FATES[a]), (1, FATES[b])]);
    let longest =
        [(0, 0), (0, 7), (1, 0), (1, 4), (0, 1), (1, 0)].map(|(sequence, right)| vec![(sequence, (7, right))]);
    let mut lengths = [50, 0];
    for (index, runs) in pairs.chain(longest).chain([vec![(0, FATES[3])], vec![(1, FATES[3])]]).enumerate() {
        let (mut rows, mut kept) = (Vec::new(), Vec::new());
        for &(sequence, (drafted, right)) in &runs {
            kept.extend(rows.len()..=rows.len() + right);
            for position in (lengths[sequence]..).take(1 + drafted) {
                rows.push(Row { token: random.below(model.vocabulary) as u32, position, sequence: sequence as u32 });
            }
            lengths[sequence] += 1 + right as u32;
        }
        let kind = if rows.len() > 1 { StepKind::Tentative } else { StepKind::Plain };
        forward(&mut *trying, Step { rows: &rows, outputs: &EVERY_ROW[..rows.len()], kind });
        for row in kept {
            forward(&mut *plain, Step::new(&rows[row..=row], &[0]));
            let are_equal = logits(&*trying, row, model.vocabulary) == logits(&*plain, 0, model.vocabulary);
            assert!(are_equal, "{:?} differs in step {index} of {}", rows[row], model.architecture);
        }
        if kind == StepKind::Tentative {
            trying.commit(&Vec::from_iter(runs.iter().map(|(_, (_, right))| 1 + right))).unwrap();
        }
        // What is saved after a commit is all that a sequence needs.
        if index % 3 == 2 {
            let (unit, saved) = (CacheUnit::State(runs[0].0), Saved::default());
            trying.save(unit, &saved).and_then(|()| trying.restore(unit, &saved)).unwrap();
            trying.pending_copies(0).unwrap();
        }
    }
}

fn small(architecture: &'static str) -> RandomModel {
    RandomModel { hidden: 64, width: 64, heads: 2, kv_heads: 1, ..RandomModel::new(architecture) }
}

pub(crate) fn dropped_rows_leave_no_trace_whatever_came_before(make: Make) {
    // Its windows are shared by later layers.
    let gemma = RandomModel { layers: 4, experts: 0, window: 10, ..small("gemma4") };
    let is_recurrent = |model: &RandomModel| {
        model.program().circuit().states().iter().any(|state| matches!(state, State::Recurrent { .. }))
    };
    models().filter(is_recurrent).chain([gemma]).for_each(|model| check_rollback(make, &model));
}

pub(crate) fn a_commit_follows_only_a_tentative_step(make: Make) {
    let model = small("lfm2");
    let script = Script::new(model.vocabulary).batch(&[(0, 3), (1, 2)], Wanted::Last).feed(&[9]);
    let (mut executor, steps) = (script.executor(make, &model.program()), Vec::from_iter(script.steps()));
    let refused = |result: Result<(), Error>| matches!(result, Err(Error::InvalidStep(_)));
    assert!(refused(executor.commit(&[])));
    assert!(refused(executor.forward(Step { kind: StepKind::Tentative, ..steps[1] })));
    assert!(refused(executor.forward(Step { kind: StepKind::DRAFT, ..steps[0] })));
    forward(&mut *executor, steps[0]);
    assert!(refused(executor.commit(&[1, 1])));
    forward(&mut *executor, Step { kind: StepKind::Tentative, ..steps[0] });
    for kept in [&[1][..], &[1, 1, 1], &[0, 1], &[1, 3]] {
        assert!(refused(executor.commit(kept)), "{kept:?}");
    }
    executor.commit(&[3, 1]).unwrap();
    assert!(refused(executor.commit(&[3, 1])));
}

pub(crate) fn a_head_matches_the_reference_and_leaves_the_model_alone(make: Make) {
    for model in ["qwen35moe", "glm4moe", "deepseek2", "deepseek32", "nemotron_h"].map(small) {
        let program = RandomModel { has_mtp: true, ..model.clone() }.program();
        let script = Script::new(model.vocabulary).batch(&[(0, 62), (1, 3)], Wanted::Last).feed(&[1, 1, 1, 1]);
        let steps = Vec::from_iter(script.steps());
        let draft = |index: usize| Step { kind: StepKind::DRAFT, ..steps[index] };
        let rows = [steps[2].rows, steps[3].rows, steps[4].rows].concat();
        // It follows the prompts, drafts three tokens, and takes two of them again after the model has.
        let again = Step { rows: &rows, outputs: &[2], kind: StepKind::DRAFT };
        let follow = Step { outputs: &[], ..draft(0) };
        let all = [steps[0], follow, draft(1), draft(2), draft(3), steps[1], steps[2], steps[3], again, steps[4]];
        check_report(model.architecture, diff(&program, &mut *script.executor(make, &program), all).unwrap());

        let mut executor = script.executor(make, &program);
        all.into_iter().for_each(|step| forward(&mut *executor, step));
        let without = script.logits(&mut *script.executor(make, &model.program()), forward);
        assert!(without.last() == Some(&logits(&*executor, 0, model.vocabulary)), "{}", model.architecture);
    }
}

pub(crate) fn so_does_an_assistant(make: Make) {
    let model = RandomModel { has_mtp: true, ..small("gemma4") };
    let (program, script) =
        (model.program(), Script::new(model.vocabulary).batch(&[(0, 64), (1, 3)], Wanted::Last).feed(&[1]));
    let steps = Vec::from_iter(script.steps());
    let rows = [Row { token: 1, position: 63, sequence: 0 }, Row { token: 2, position: 2, sequence: 1 }];
    let draft = |count: usize| Step { rows: &rows[..count], outputs: &EVERY_ROW[..count], kind: StepKind::DRAFT };
    let all = [steps[0], draft(2), draft(1), steps[1]];
    check_report("gemma4-assistant", diff(&program, &mut *script.executor(make, &program), all).unwrap());

    let mut executor = script.executor(make, &program);
    all.into_iter().for_each(|step| forward(&mut *executor, step));
    let without = script.logits(&mut *script.executor(make, &small("gemma4").program()), forward);
    assert!(without.last() == Some(&logits(&*executor, 0, model.vocabulary)));
    assert!(executor.forward(Step { kind: StepKind::DRAFT, ..steps[0] }).is_err());
}

/// It runs ahead of the model, whose windows must stay where they are. Its vocabulary is the longer or the shorter.
pub(crate) fn a_draft_model_gives_the_logits_that_it_has_alone(make: Make) {
    let model = RandomModel { window: 10, ..small("gemma3") };
    let gemma = RandomModel { layers: 4, experts: 0, window: 6, vocabulary: 290, ..small("gemma4") };
    for draft in [RandomModel { vocabulary: 333, ..small("qwen4exp") }, gemma] {
        let [(outline, _), (its_outline, file)] =
            [&model, &draft].map(|it| open(&it.gguf())).map(|file| (Outline::load(&file, None).unwrap(), file));
        let program = Arc::new(outline.with_draft_model(&its_outline, &file).unwrap().into_program().unwrap());
        let known = model.vocabulary.min(draft.vocabulary);
        assert_eq!((program.draft_vocabulary(), program.common_tokens()), (known, 128));
        let script = Script::new(known).batch(&[(0, 58), (1, 8)], Wanted::These(&EVERY_ROW)).feed(&[1; 24]);
        let ([mut both, mut alone], mut random) =
            ([program, draft.program()].map(|it| script.executor(make, &it)), Random(5));
        let first = script.steps().next().unwrap();
        forward(&mut *alone, Step { outputs: &[], ..first });
        forward(&mut *both, first);
        forward(&mut *both, Step { outputs: &[], kind: StepKind::DRAFT, ..first });
        for (round, real) in script.steps().skip(1).take(16).map(|step| step.rows[0]).enumerate() {
            let drafted = |ahead| Row { token: random.below(known) as u32, position: real.position + ahead, ..real };
            let rows = Vec::from_iter([real].into_iter().chain((1..=round as u32 % 7 + 1).map(drafted)));
            forward(&mut *alone, Step { rows: &rows, outputs: &EVERY_ROW[..rows.len()], kind: StepKind::Tentative });
            for depth in 0..rows.len() {
                let (rows, is_common) = (&rows[depth.min(1)..=depth], round % 2 == 0);
                let kind = StepKind::Draft { is_tentative: depth > 0, is_common };
                forward(&mut *both, Step { rows, outputs: &[rows.len() as u32 - 1], kind });
                let mut expected = logits(&*alone, depth, draft.vocabulary);
                expected.truncate(if is_common { 128 } else { known });
                expected.resize(model.vocabulary, f32::MIN);
                assert!(logits(&*both, 0, model.vocabulary) == expected, "{} in round {round}", draft.architecture);
            }
            alone.commit(&[1]).unwrap();
        }
        let mut without = script.executor(make, &model.program());
        script.steps().for_each(|step| forward(&mut *without, step));
        script.steps().skip(1).for_each(|step| forward(&mut *both, step));
        assert!(logits(&*without, 0, model.vocabulary) == logits(&*both, 0, model.vocabulary));
    }
}
