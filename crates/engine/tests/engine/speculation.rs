//! Speculation changes nothing of a reply, whatever becomes of its drafts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dwell_engine::serde_json::json;
use dwell_engine::{
    DeviceChoice, Engine, EngineBuilder, ErrorKind, FinishReason, Format, Model, Outcome, Part, Prompt, ReplyFormat,
    Request, Sampling, Service, Speculation, Test,
};
use dwell_exec::testing::RandomModel;

use crate::rig::*;

/// Mostly what the last three tokens decide, so that drafts are right. But all tokens together decide where it strays:
/// to a letter that sends a draft wrong, or to a capital that leaves nothing to draft from.
fn habit(tokens: &[u32]) -> u32 {
    match next(tokens) - u32::from(b'a') {
        stray @ 0..3 => u32::from(b'a') + stray,
        3 => next(&tokens[1..]) - 32,
        _ => u32::from(b'a') + next(&tokens[tokens.len().saturating_sub(3)..]) % 3,
    }
}

fn with_habit(kind: Kind, engine: EngineBuilder) -> EngineBuilder {
    script(kind, engine, |tokens| Some(habit(tokens)))
}

/// A reply's parts but the last, which has timings.
pub(crate) fn reply(engine: &mut Engine, prompt: &Prompt, request: &Request) -> (Vec<Part>, Outcome) {
    let mut parts: Vec<_> = engine.generate(prompt, request).unwrap().map(Result::unwrap).collect();
    let Some(Part::Done(outcome)) = parts.pop() else { panic!("the reply has no outcome") };
    (parts, outcome)
}

/// Checks each request with these lengths of draft against plain decoding. Gives the outcomes of the last length.
pub(crate) fn check(plain: EngineBuilder, lengths: &[Option<usize>], cases: &[(Prompt, Request)]) -> Vec<Outcome> {
    let replies = |engine: EngineBuilder| {
        let mut engine = engine.load(|_| {}).unwrap();
        Vec::from_iter(cases.iter().map(|(prompt, request)| reply(&mut engine, prompt, request)))
    };
    let (expected, mut outcomes) = (replies(plain.clone().speculate(Speculation::Off)), Vec::new());
    for length in lengths {
        let engine =
            length.iter().copied().fold(plain.clone().speculate(Speculation::Auto), EngineBuilder::draft_tokens);
        outcomes.clear();
        for (case, ((parts, outcome), (plain_parts, plain))) in replies(engine).into_iter().zip(&expected).enumerate() {
            assert!(parts == *plain_parts, "case {case} with drafts of {length:?}");
            assert_eq!((outcome.reason, plain.drafted_tokens), (plain.reason, 0));
            outcomes.push(outcome);
        }
    }
    outcomes
}

pub(crate) fn some_but_not_all_were_accepted(outcome: &Outcome) -> bool {
    (1..outcome.drafted_tokens).contains(&outcome.accepted_tokens)
}

#[test]
fn every_way_of_sampling_and_of_ending_gives_the_plain_reply() {
    KINDS.into_iter().for_each(check_sampling_and_endings);
}

fn check_sampling_and_endings(kind: Kind) {
    let engine = with_habit(kind, builder().context(400));
    let model = engine.clone().load(|_| {}).unwrap().model().clone();
    let prompt = |seed| model.token_prompt(letters(seed, 20 + seed as usize)).unwrap();
    let request = || Request::default().seed(7).ignore_eos(true);
    // The scripted token leads by 50, so these settings give the others a chance.
    let hot = Sampling::default().temperature(7.0).top_k(0).top_p(1.0);
    let penalised = Sampling::default().temperature(0.0).frequency_penalty(12.0).penalty_window(8);
    let requests = [
        request(),
        request().sampling(hot).logprobs(2),
        request().sampling(penalised),
        request().sampling(hot).logit_bias([(b'b'.into(), 30.0)]),
        request().min_tokens(150).stop_tokens([b'c'.into()]),
        request().min_tokens(150).stop(["ab", "cc"]),
        request().prompt_logprobs(1).max_tokens(300),
    ];
    let cases = Vec::from_iter((0..).map(prompt).zip(requests));
    let outcomes = check(engine.clone(), &[None, Some(1), Some(3), Some(7)], &cases);
    assert!(outcomes.iter().all(some_but_not_all_were_accepted), "{outcomes:#?}");
    assert_eq!([0, 4].map(|case| outcomes[case].reason), [FinishReason::ContextFull, FinishReason::Stop]);
    assert!(matches!(outcomes[5].reason, FinishReason::StopString(_)));

    let limits = (100..116).map(|most| (prompt(0), request().max_tokens(most)));
    let outcomes = check(engine, &[Some(7)], &Vec::from_iter(limits));
    assert!(outcomes.iter().map(|outcome| outcome.completion_tokens).eq(100..116));
}

#[test]
fn drafts_that_are_right_wrong_partly_right_and_absent_come_in_every_order() {
    for kind in KINDS {
        let rows = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&rows);
        let engine = script(kind, builder().context(400), move |tokens| {
            counted.fetch_add(1, Ordering::Relaxed);
            Some(habit(tokens))
        });
        let mut engine = engine.speculate(Speculation::Auto).draft_tokens(3).load(|_| {}).unwrap();
        let mut orders = BTreeSet::new();
        for seed in 0..8 {
            // Each step's rows, and the tokens that it gave.
            let (mut tokens, mut steps) = (letters(seed, 20), Vec::new());
            let prompt = engine.model().token_prompt(tokens.clone()).unwrap();
            for part in engine.generate(&prompt, &Request::default().ignore_eos(true)).unwrap() {
                steps.extend(Some((rows.swap(0, Ordering::Relaxed), 0)).filter(|&(rows, _)| rows > 0));
                if let Part::Token(token) = part.unwrap() {
                    assert_eq!(token.id, habit(&tokens));
                    tokens.push(token.id);
                    steps.last_mut().unwrap().1 += 1;
                }
            }
            let fates = Vec::from_iter(steps.into_iter().map(|step| match step {
                (1, _) => "absent",
                (_, 1) => "wrong",
                (rows, given) if rows == given => "right",
                _ => "partly right",
            }));
            orders.extend(fates.windows(2).map(|pair| (pair[0], pair[1])));
        }
        assert_eq!(orders.len(), 16, "{orders:?}");
    }
}

#[test]
fn a_grammar_masks_each_drafted_row_and_what_it_forces_is_a_draft() {
    let engine = with_habit(Kind::Recurrent, builder().context(600));
    let model = engine.clone().load(|_| {}).unwrap().model().clone();
    let case = |seed, schema| {
        let mut prompts = [model.token_prompt(letters(seed, 30)).unwrap()];
        model.constrain(&mut prompts, &ReplyFormat::Schema(schema), None).unwrap();
        let sampling = Sampling::default().temperature(1.0).top_k(0).top_p(1.0);
        (prompts[0].clone(), Request::default().seed(seed).sampling(sampling))
    };
    let words = json!({"type": "array", "minItems": 12, "maxItems": 12, "items": {"type": "string", "maxLength": 17}});
    let mut cases = Vec::from_iter((0..4).map(|seed| case(seed, words.clone())));
    cases.push(case(4, json!({"const": "QUICK BROWN FOX, LAZY DOG"})));
    let outcomes = check(engine, &[None, Some(2), Some(7)], &cases);
    assert!(outcomes.iter().all(|outcome| outcome.reason == FinishReason::Stop));
    assert!(outcomes[..4].iter().all(some_but_not_all_were_accepted), "{outcomes:#?}");
    assert!(outcomes[4].accepted_tokens >= 20, "{:?}", outcomes[4]);
}

#[test]
fn streams_that_draft_share_steps_are_preempted_and_leave_only_their_replies_in_the_cache() {
    KINDS.into_iter().for_each(check_streams);
}

fn check_streams(kind: Kind) {
    let engine = with_habit(kind, builder().sequences(3).context(512).cache_tokens(640));
    let service = Service::builder(engine.speculate(Speculation::Auto).draft_tokens(4)).start(|_| {}).unwrap();
    let mut chats = [1, 2, 3, 4].map(|seed| letters(seed, 40));
    let (mut drafted, mut accepted) = (0, 0);
    for turn in 0..2 {
        let prompts = chats.each_ref().map(|chat| service.model().token_prompt(chat.clone()).unwrap());
        let request = Request::default().max_tokens(220);
        let replies = service.submit_group(prompts.iter().map(|prompt| (prompt, &request))).unwrap();
        for (chat, reply) in chats.iter_mut().zip(replies) {
            let (tokens, _, outcome) = read(reply);
            assert_eq!(outcome.cached_tokens >= 259, turn == 1, "{outcome:?}");
            for token in tokens {
                assert_eq!(token, habit(chat));
                chat.push(token);
            }
            (drafted, accepted) = (drafted + outcome.drafted_tokens as u64, accepted + outcome.accepted_tokens as u64);
        }
    }
    wait_until(&service, |status| status.running == 0);
    let status = service.status();
    assert_eq!((status.drafted_tokens, status.accepted_tokens, status.generated_tokens), (drafted, accepted, 8 * 220));
    assert!(status.preemptions > 0 && accepted > 200 && status.cache_tokens_in_use == 0, "{status:?}");
}

/// A bias keeps the model to three letters, so that its text repeats.
pub(crate) fn repetitive(model: &Model) -> [(Prompt, Request); 1] {
    let bias = (b'a'..=b'c').map(|letter| (letter.into(), 1000.0));
    let request = Request::default().seed(3).max_tokens(100).logprobs(3).logit_bias(bias);
    [(model.token_prompt(letters(1, 100)).unwrap(), request)]
}

fn check_real_kernels(device: DeviceChoice) {
    let models = [
        ("qwen3moe", Format::Q4K, false),
        ("llama", Format::BF16, false),
        ("gpt-oss", Format::Q8_0, false),
        ("qwen35moe", Format::Q4K, false),
        ("qwen35moe", Format::Q4K, true),
        ("deepseek2", Format::Q8_0, true),
        ("nemotron_h", Format::Q8_0, true),
        ("inkling2_loop", Format::Q8_0, false),
    ];
    let check_one = |(name, format, has_mtp)| {
        let (model, _file) = open(&RandomModel { has_mtp, ..RandomModel::new(name).with_format(format) });
        let engine = Engine::builder(&model).device(device).threads(2).context(256);
        let outcomes = check(engine, &[None, Some(7)], &repetitive(&model));
        assert!(some_but_not_all_were_accepted(&outcomes[0]), "{name}: {outcomes:?}");
    };
    std::thread::scope(|scope| drop(models.map(|model| scope.spawn(move || check_one(model)))));
}

#[test]
fn the_cpu_gives_the_same_log_probabilities_bit_for_bit() {
    check_real_kernels(DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn and_so_does_a_gpu() {
    check_real_kernels(DeviceChoice::Cuda(0));
}

/// With lookups alone, and with a draft model.
fn check_offloaded(offload: impl Fn(EngineBuilder) -> EngineBuilder) {
    let (model, _file) = open(&RandomModel { experts: 8, has_mtp: true, ..RandomModel::new("qwen35moe") });
    let (draft, _file) = open(&RandomModel { layers: 1, hidden: 64, ..RandomModel::new("llama") });
    let engine = offload(Engine::builder(&model).threads(2).context(256).deterministic(true));
    assert_eq!(engine.plan(|_| {}).unwrap().drafter, 0);
    for engine in [engine.clone(), engine.clone().draft_model(&draft)] {
        assert!(some_but_not_all_were_accepted(&check(engine, &[Some(4)], &repetitive(&model))[0]));
    }
    let (routed, _file) = open(&RandomModel::new("qwen3moe"));
    let error = engine.draft_model(&routed).load(|_| {}).unwrap_err().to_string();
    assert!(error.contains("a draft model with experts cannot be used"), "{error}");
}

#[test]
fn a_cache_of_experts_changes_nothing_either() {
    check_offloaded(|engine| engine.device(DeviceChoice::Cpu).host_memory(4 << 20));
}

#[test]
#[ignore = "needs a GPU"]
fn nor_does_one_on_a_gpu() {
    check_offloaded(|engine| engine.device(DeviceChoice::Cuda(0)).expert_cache(2 << 20));
}

#[test]
fn a_benchmark_accepts_drafts_at_the_rate_that_it_is_given() {
    for has_mtp in [false, true] {
        let (model, _file) = open(&RandomModel { has_mtp, hidden: 64, width: 64, ..RandomModel::new("qwen35") });
        let engine = Engine::builder(&model).device(DeviceChoice::Cpu).threads(1).context(300).sequences(2);
        let mut engine = engine.draft_tokens(3).load(|_| {}).unwrap();
        let mut yielded = |test, rate| engine.benchmark_speculation(test, 20, 2, rate).map(|it| it.tokens_per_step);
        assert_eq!([0.0, 1.0].map(|rate| yielded(Test::Decode(200), rate).unwrap()), [1.0, 4.0]);
        assert!((yielded(Test::Decode(200), 0.5).unwrap() - 1.875).abs() < 0.15);
        assert_eq!(yielded(Test::Prefill(100), 0.5).unwrap(), 1.0);
        assert_eq!(yielded(Test::Decode(200), 1.1).unwrap_err().kind(), ErrorKind::InvalidOption);
    }
}
