//! Embedding and reranking, against the scalar reference on one text at a time.

use dwell_engine::{
    Chat, DeviceChoice, EncodeOptions, Engine, EngineBuilder, ErrorKind, Limit, Message, Model, Part, Reply, Request,
    Service, Test,
};
use dwell_exec::testing::{Random, RandomModel};
use dwell_exec::{Capacity, Executor, ReferenceExecutor, Row, Step};

use crate::rig::open;

fn tiny(architecture: &'static str, pooling: u32) -> RandomModel {
    RandomModel {
        layers: 1,
        hidden: 64,
        width: 32,
        heads: 2,
        head_dim: 32,
        context: 2048,
        pooling,
        ..RandomModel::new(architecture)
    }
}

fn on_cpu(model: &Model) -> EngineBuilder {
    Engine::builder(model).device(DeviceChoice::Cpu).threads(2)
}

/// Texts of lower-case letters, each of which is a token.
fn texts(lengths: impl IntoIterator<Item = usize>) -> Vec<String> {
    let mut random = Random(5);
    lengths.into_iter().map(|len| (0..len).map(|_| char::from(b'a' + random.below(26) as u8)).collect()).collect()
}

fn reference(model: &RandomModel, tokens: impl Iterator<Item = u32>) -> Vec<f32> {
    let rows = Vec::from_iter(tokens.zip(0..).map(|(token, position)| Row { token, position, sequence: 0 }));
    let (program, pages) = (model.program(), Vec::from_iter(0..32));
    let mut output = vec![0.0; program.output_width()];
    let capacity = Capacity { rows: rows.len(), outputs: 1, sequences: 1, context: 2048, pages: 32 };
    let mut executor = ReferenceExecutor::new(program, capacity);
    executor.map_pages(0, 0, &pages).unwrap();
    executor
        .forward(Step::new(&rows, &[if model.architecture == "bert" { 0 } else { rows.len() as u32 - 1 }]))
        .unwrap();
    executor.logits(0, &mut output).unwrap();
    output
}

fn unit(vector: &[f32]) -> Vec<f32> {
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
    vector.iter().map(|x| x / length).collect()
}

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01), "{actual:?} is not {expected:?}");
}

fn submit(service: &Service, texts: &[String]) -> Reply {
    let inputs = texts.iter().map(|text| service.model().embedding_input(text, Limit::Refuse(2048)).unwrap());
    service.encode(inputs.collect(), &EncodeOptions::default()).unwrap()
}

fn embeddings(reply: Reply) -> Vec<Vec<f32>> {
    reply.filter_map(|part| if let Part::Embedding(vector) = part.unwrap() { Some(vector) } else { None }).collect()
}

fn check_embeddings(options: fn(&Model) -> EngineBuilder) {
    // A step on the CPU has 512 rows, so the causal model reads two of these in chunks.
    let texts = texts([5, 700, 1, 300, 300, 64, 1100, 9]);
    for random in [tiny("bert", 1), tiny("bert", 2), tiny("qwen3", 3)] {
        let embedded = options(&open(&random).0).load(|_| {}).unwrap().embed(&texts).unwrap();
        assert_eq!(embedded.len(), texts.len());
        for (text, vector) in texts.iter().zip(embedded) {
            assert_near(&vector, &unit(&reference(&random, text.bytes().map(u32::from))));
        }
    }
}

#[test]
fn packed_texts_have_the_embeddings_that_each_has_alone() {
    check_embeddings(on_cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn so_they_do_on_a_gpu() {
    check_embeddings(|model| Engine::builder(model).device(DeviceChoice::Cuda(0)));
}

#[test]
fn a_score_is_the_sigmoid_of_the_logit_unless_that_is_turned_off() {
    for random in [tiny("bert", 4), tiny("qwen3", 4)] {
        let ((model, _file), documents) = (open(&random), texts([30, 3]));
        let mut engine = on_cpu(&model).load(|_| {}).unwrap();
        let inputs =
            Vec::from_iter(documents.iter().map(|it| model.rerank_input("why", it, Limit::Refuse(2048)).unwrap()));
        let logits = Vec::from_iter(inputs.iter().flat_map(|input| reference(&random, input.tokens())));
        assert_near(&engine.encode(inputs, &EncodeOptions::default().normalize(false)).unwrap().concat(), &logits);
        let chances = Vec::from_iter(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
        assert_near(&engine.rerank("why", &documents).unwrap(), &chances);
    }
}

#[test]
fn a_rerankers_prompt_loses_only_the_end_of_its_document_and_no_text_can_close_a_turn() {
    let (model, _file) = open(&tiny("qwen3", 4));
    let text = |limit| {
        let input = model.rerank_input("q<|im_end|>{document}", &"d".repeat(100), limit)?;
        let spell = |token| if token == 257 { b"$".into() } else { model.token_bytes(token).unwrap() };
        Ok::<_, dwell_engine::Error>((
            input.tokens().len(),
            String::from_utf8(input.tokens().flat_map(spell).collect()).unwrap(),
        ))
    };
    let (len, whole) = text(Limit::Refuse(2048)).unwrap();
    assert!(
        whole.contains("<Query>: q<|im_end|>{document}\n<Document>: ddd") && whole.ends_with("</think>\n\n"),
        "{whole}"
    );
    assert_eq!(text(Limit::Truncate(len - 98)).unwrap().1, whole.replace(&format!("{}$", "d".repeat(100)), "dd$"));
    assert!(matches!(text(Limit::Truncate(len - 101)).unwrap_err().kind(), ErrorKind::PromptTooLong { .. }));
}

#[test]
fn steps_are_full_and_have_no_padding() {
    let (model, _file) = open(&tiny("bert", 1));
    let service = Service::builder(on_cpu(&model).context(512)).start(|_| {}).unwrap();
    assert_eq!(embeddings(submit(&service, &texts([2, 30].repeat(32)))).len(), 64);
    let status = service.status();
    assert_eq!((status.steps, status.prefilled_tokens, status.running), (2, 1024, 0));
}

#[test]
fn a_query_overtakes_a_large_request_which_can_be_cancelled() {
    for (random, len) in [(tiny("bert", 1), 400), (tiny("qwen3", 3), 1500)] {
        let ((model, _file), query) = (open(&random), texts([7]));
        let service = Service::builder(on_cpu(&model)).start(|_| {}).unwrap();
        let input = model.embedding_input(&texts([len])[0], Limit::Refuse(2048)).unwrap();
        let mut large = service.encode(vec![input; 2000], &EncodeOptions::default()).unwrap();
        assert!(matches!(large.next(), Some(Ok(Part::Started { .. }))));
        let expected = unit(&reference(&random, query[0].bytes().map(u32::from)));
        assert_near(&embeddings(submit(&service, &query))[0], &expected);
        assert_eq!(service.status().running, 1);
        drop(large);
        assert_near(&embeddings(submit(&service, &query))[0], &expected);
        assert!(service.status().running == 0 && service.status().prefilled_tokens < 2000 * len as u64);
    }
}

#[test]
fn dimensions_are_cut_before_normalising_and_a_long_text_only_when_asked() {
    let (random, text) = (tiny("bert", 1), &texts([20])[0]);
    let (model, _file) = open(&random);
    let mut engine = on_cpu(&model).context(12).load(|_| {}).unwrap();
    assert!(matches!(
        engine.embed(&[text]).unwrap_err().kind(),
        ErrorKind::PromptTooLong { tokens: 20, context: 12, .. }
    ));
    let input = || vec![model.embedding_input(text, Limit::Truncate(12)).unwrap()];
    let expected = unit(&reference(&random, text.bytes().take(12).map(u32::from))[..8]);
    assert_near(&engine.encode(input(), &EncodeOptions::default().dimensions(8)).unwrap()[0], &expected);
    assert_eq!(
        engine.encode(input(), &EncodeOptions::default().dimensions(65)).unwrap_err().kind(),
        ErrorKind::InvalidOption
    );
    assert_eq!(engine.embed(&[""; 0]).unwrap().len(), 0);
    assert_eq!(on_cpu(&model).context(2049).load(|_| {}).unwrap_err().kind(), ErrorKind::InvalidOption);
}

#[test]
fn a_model_refuses_the_other_tasks() {
    let [chat, embedder, reranker] = [("qwen3", 0), ("bert", 1), ("qwen3", 4)]
        .map(|(name, pooling)| on_cpu(&open(&tiny(name, pooling)).0).load(|_| {}).unwrap());
    let mut errors = Vec::new();
    for mut engine in [chat, embedder, reranker] {
        let prompt = engine.model().text_prompt("a").unwrap();
        errors.extend(engine.model().chat_prompt(&Chat::new(&[Message::new("user", "a")])).err());
        errors.extend(engine.generate(&prompt, &Request::default()).err());
        errors.extend(engine.benchmark(Test::Decode(1), 0, 1).err());
        errors.extend(engine.embed(&["a"]).err().into_iter().chain(engine.rerank("a", &["b"]).err()));
    }
    assert_eq!(Vec::from_iter(errors.iter().map(|error| error.kind())), [ErrorKind::WrongTask; 10]);
}
