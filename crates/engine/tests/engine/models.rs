//! Batching and caching on the real kernels: they must change nothing but rounding.

use dwell_engine::{DeviceChoice, Engine, EngineBuilder, Model, Part, Request, Result, Service, Test};
use dwell_exec::testing::{RandomModel, decoders};

use crate::rig::*;

const TOKENS: usize = 12;

/// How far a served log-probability, of about -14, may be from that of the CPU on its own. A GPU keeps weights as halves.
const ON_CPU: f32 = 0.02;
const ON_GPU: f32 = 0.05;

/// The log-probabilities of a reply that a bias holds to one token, so that no near-tie can send two replies apart.
fn request() -> Request {
    Request::default().max_tokens(TOKENS).logprobs(0).logit_bias(vec![(b'e'.into(), 1000.0)])
}

fn logprobs(reply: impl Iterator<Item = Result<Part>>) -> (Vec<f32>, usize) {
    let (mut all, mut cached) = (Vec::new(), 0);
    for part in reply {
        match part.unwrap() {
            Part::Token(token) => all.extend(token.logprob),
            Part::Started { cached_tokens, .. } => cached = cached_tokens,
            _ => {}
        }
    }
    assert_eq!(all.len(), TOKENS);
    (all, cached)
}

fn alone(model: &Model, prompt: &[u32]) -> Vec<f32> {
    let mut engine = Engine::builder(model).device(DeviceChoice::Cpu).threads(1).context(256).load(|_| {}).unwrap();
    logprobs(engine.generate(&model.token_prompt(prompt.to_vec()).unwrap(), &request()).unwrap()).0
}

/// The median, since rounding may tip a near-tie between experts in a step or two.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    let mut apart: Vec<f32> = a.iter().zip(b).map(|(a, b)| (a - b).abs()).collect();
    apart.sort_by(f32::total_cmp);
    apart[apart.len() / 2]
}

/// Three chats share a cache that is too small for them, so each one's second turn comes back from the spill store.
fn check(name: &'static str, limit: f32, options: impl Fn(EngineBuilder) -> EngineBuilder) {
    let (model, _file) = open(&RandomModel::new(name));
    let engine = Engine::builder(&model).threads(1).sequences(3).context(256).cache_tokens(320);
    let service = Service::builder(options(engine)).start(|_| {}).unwrap();
    let turn = |chat: u64, turns: u64| -> Vec<u32> {
        let more = (0..turns).flat_map(|turn| [letters(10 * chat + turn, 5 + 15 * chat as usize), vec![TURN, 1]]);
        letters(chat, 70).into_iter().chain(more.flatten()).collect()
    };
    for turns in [1, 2] {
        let prompts = [1, 2, 3].map(|chat| turn(chat, turns));
        let submit = |prompt: &Vec<u32>| service.submit(&model.token_prompt(prompt.clone()).unwrap(), &request());
        for (prompt, reply) in prompts.iter().zip(prompts.each_ref().map(submit)) {
            let ((served, cached), expected) = (logprobs(reply.unwrap()), alone(&model, prompt));
            assert_eq!(cached >= 90, turns == 2, "{name}: {cached} cached");
            assert!(distance(&served, &expected) < limit, "{name}: {served:?} is not {expected:?}");
        }
    }
    assert!(service.status().spilled_bytes > 0);
    assert!(distance(&alone(&model, &turn(1, 1)), &alone(&model, &turn(2, 1))) > limit, "{name} ignores its context");
}

#[test]
fn every_architecture_answers_the_same_when_served() {
    decoders().for_each(|name| check(name, ON_CPU, |engine| engine.device(DeviceChoice::Cpu)));
}

#[test]
fn so_does_one_whose_experts_are_read_from_disk() {
    // Three of its eight experts.
    check("qwen3moe", ON_CPU, |engine| engine.device(DeviceChoice::Cpu).host_memory(3 * 3 * 256 * 256 * 4));
}

#[test]
#[ignore = "needs a GPU"]
fn and_so_does_a_gpu() {
    // Side by side, since compiling takes nearly all the time.
    std::thread::scope(|scope| {
        for name in decoders() {
            scope.spawn(move || check(name, ON_GPU, |engine| engine.device(DeviceChoice::Cuda(0))));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn and_a_gpu_whose_experts_live_on_the_host_or_on_disk() {
    // Three of its eight experts, which are halves on the card.
    let offloaded = |engine: EngineBuilder| engine.device(DeviceChoice::Cuda(0)).expert_cache(3 * 3 * 256 * 256 * 2);
    check("qwen3moe", ON_GPU, offloaded);
    check("qwen3moe", ON_GPU, |engine| offloaded(engine).host_memory(3 * 3 * 256 * 256 * 4));
}

#[test]
fn a_plan_for_the_cpu_can_time_a_step_of_every_architecture() {
    for name in decoders() {
        let (model, _file) = open(&RandomModel::new(name));
        let plan = Engine::builder(&model).device(DeviceChoice::Cpu).threads(1).plan(|_| {}).unwrap();
        assert!(plan.tokens_per_second.is_normal(), "{name}");
    }
}

#[test]
fn dummy_weights_have_the_sizes_of_the_real_ones_and_share_a_quarter_of_the_free_memory() {
    const FREE: usize = 4 << 20;
    let real = RandomModel::new("qwen3moe").program();
    let (dummy, mut addresses) = (real.with_dummy_weights(FREE as u64), Vec::new());
    assert!(real.report(1).weight_bytes > FREE as u64);
    let pairs = real.weights().iter().zip(dummy.weights()).flat_map(|(a, b)| a.matrices.iter().zip(&b.matrices));
    for (real, dummy) in pairs.filter(|(real, _)| real.location().is_some()) {
        assert!(dummy.len() == real.len() && dummy.location().is_none());
        addresses.extend([dummy.as_ptr_range().start, dummy.as_ptr_range().end].map(<*const u8>::addr));
    }
    assert!(addresses.iter().max().unwrap() - addresses.iter().min().unwrap() <= FREE / 4);
}

#[test]
fn a_benchmark_between_two_replies_spoils_neither() {
    let (model, _file) = open(&RandomModel::new("llama"));
    let mut engine = Engine::builder(&model).device(DeviceChoice::Cpu).threads(1).context(256).load(|_| {}).unwrap();
    let prompt = model.token_prompt(letters(1, 100)).unwrap();
    let before = logprobs(engine.generate(&prompt, &request()).unwrap());
    engine.benchmark(Test::Prefill(100), 0, 1).unwrap();
    assert_eq!(logprobs(engine.generate(&prompt, &request()).unwrap()), before);
}

#[test]
fn benchmarks_reuse_the_pages_of_earlier_ones_and_reject_sequences_that_do_not_fit() {
    let engine = script(Kind::Attention, builder().sequences(2).context(256).cache_tokens(256), |_| Some(1));
    let mut engine = engine.load(|_| {}).unwrap();
    engine.benchmark(Test::Prefill(128), 0, 3).unwrap();
    let error = engine.benchmark(Test::Prefill(129), 0, 1).unwrap_err();
    assert!(error.to_string().starts_with("2 sequences of 129 tokens do not fit the 256"), "{error}");
    engine.benchmark(Test::Decode(64), 64, 3).unwrap();
}

#[test]
fn a_scored_prompt_has_the_log_probabilities_that_generating_it_had() {
    for name in ["llama", "qwen3next"] {
        let (model, _file) = open(&RandomModel::new(name));
        let engine = Engine::builder(&model).device(DeviceChoice::Cpu).threads(1).sequences(4).context(256);
        let service = Service::builder(engine).start(|_| {}).unwrap();
        let generated = alone(&model, &letters(1, 70));
        let prompt = model.token_prompt([letters(1, 70), vec![b'e'.into(); TOKENS]].concat()).unwrap();
        // The second round finds the prompt in the cache, and must score it all the same.
        for count in [1, 2] {
            let request = request().prompt_logprobs(0);
            for reply in service.submit_group(vec![(&prompt, &request); count]).unwrap() {
                let scored = reply.filter_map(|part| match part.unwrap() {
                    Part::PromptToken(token) => Some((token.id, token.logprob.unwrap_or(f32::NAN))),
                    _ => None,
                });
                let (ids, scores): (Vec<_>, Vec<_>) = scored.unzip();
                assert!(ids == prompt.tokens() && scores[0].is_nan());
                assert!(distance(&scores[70..], &generated) < ON_CPU, "{name}: {scores:?} is not {generated:?}");
            }
        }
    }
}
