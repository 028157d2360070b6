//! The routes that embed and rerank. The values come from an engine that is called directly.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use dwell_engine::{DeviceChoice, Engine};
use serde_json::{Value, json};

use crate::rig::{Rig, Setup, assert_has, with};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

fn setup(pooling: u32, context: usize) -> Setup {
    Setup { scripted: false, pooling, context, ..Setup::default() }
}

fn with_engine(pooling: u32, context: usize) -> (Rig, Engine) {
    let rig = Rig::with(setup(pooling, context));
    let engine =
        Engine::builder(rig.service.model()).device(DeviceChoice::Cpu).threads(1).context(context).load(|_| {});
    (rig, engine.unwrap())
}

fn floats(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|x| x * x).sum::<f32>().sqrt()
}

#[test]
fn texts_and_token_ids_are_embedded_as_floats_or_base64() {
    let (rig, mut engine) = with_engine(3, 16);
    let expected = engine.embed(&["ab", "cde"]).unwrap();
    for input in [json!(["ab", "cde"]), json!([[97, 98], [99, 100, 101]])] {
        let mut answer = rig.post(EMBEDDINGS, &json!({"input": input, "user": "u"})).json(200);
        assert_eq!([0, 1].map(|index| floats(&answer["data"][index]["embedding"].take())), expected[..]);
        let data = [0, 1].map(|index| json!({"object": "embedding", "index": index, "embedding": null}));
        let usage = json!({"prompt_tokens": 5, "total_tokens": 5});
        assert_eq!(answer, json!({"object": "list", "data": data, "model": "tiny", "usage": usage}));
    }
    for input in [json!("ab"), json!([97, 98])] {
        let answer = rig.post("/embeddings", &json!({"input": input, "encoding_format": "base64"})).json(200);
        let bytes = STANDARD.decode(answer["data"][0]["embedding"].as_str().unwrap()).unwrap();
        assert_eq!(Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)), expected[0]);
    }
    let short =
        floats(&rig.post(EMBEDDINGS, &json!({"input": "ab", "dimensions": 3})).json(200)["data"][0]["embedding"]);
    assert!(short.len() == 3 && (short[1] - expected[0][1] / length(&expected[0][..3])).abs() < 1e-6, "{short:?}");
    assert_has(&rig.log(1)[0], &["POST /v1/embeddings 200", "prompt=5"]);
}

#[test]
fn bad_input_is_a_400_that_names_its_field() {
    let (embedder, reranker) = (Rig::with(setup(3, 16)), Rig::with(setup(4, 400)));
    let embed = |body| (&embedder, EMBEDDINGS, body);
    let rerank = |more| (&reranker, RERANK, with(&json!({"query": "q", "documents": ["a"]}), more));
    for ((rig, path, body), param, code) in [
        (embed(json!({})), "input", "invalid_value"),
        (embed(json!({"input": []})), "input", "invalid_value"),
        (embed(json!({"input": ["a", {}]})), "input[1]", "invalid_value"),
        (embed(json!({"input": ["a", ""]})), "input[1]", "invalid_value"),
        (embed(json!({"input": [1, 258]})), "input[1]", "invalid_value"),
        (embed(json!({"input": ["a", "a".repeat(17)]})), "input[1]", "context_length_exceeded"),
        (embed(json!({"input": vec![1; 17]})), "input", "context_length_exceeded"),
        (embed(json!({"input": vec!["a"; (1 << 18) + 1]})), "input", "invalid_value"),
        (embed(json!({"input": "a", "dimensions": 65})), "dimensions", "invalid_value"),
        (embed(json!({"input": "a", "encoding_format": "int8"})), "encoding_format", "invalid_value"),
        (rerank(json!({"query": null})), "query", "invalid_value"),
        (rerank(json!({"documents": []})), "documents", "invalid_value"),
        (rerank(json!({"documents": [{"title": "a"}]})), "documents[0].text", "invalid_value"),
        (rerank(json!({"documents": ["a", "a".repeat(400)]})), "documents[1]", "context_length_exceeded"),
        (rerank(json!({"top_n": -1})), "top_n", "invalid_value"),
    ] {
        let error = rig.post(path, &body).json(400)["error"].take();
        assert_eq!([&error["param"], &error["code"]], [param, code], "{error}");
    }
    let cut = reranker.post(RERANK, &json!({"query": "q", "documents": ["a".repeat(400)], "truncate": true}));
    assert_eq!(cut.json(200)["usage"]["total_tokens"], 400);
    for input in [json!("a".repeat(17)), json!(vec![1; 17])] {
        let cut = embedder.post(EMBEDDINGS, &json!({"input": input, "truncate": true}));
        assert_eq!(cut.json(200)["usage"]["total_tokens"], 16);
    }
}

#[test]
fn documents_come_back_best_first() {
    let (rig, mut engine) = with_engine(4, 512);
    let documents = ["one", "two", "three", "four"];
    let mut expected = Vec::from_iter(engine.rerank("q", &documents).unwrap().into_iter().enumerate());
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    let request = json!({"query": "q", "documents": ["one", {"text": "two"}, "three", "four"]});
    let all = Vec::from_iter(expected.iter().map(|(index, score)| json!({"index": index, "relevance_score": score})));
    let results = |request| rig.post(RERANK, &request).json(200)["results"].take();
    let reparsed = |value: Value| serde_json::from_str::<Value>(&value.to_string()).unwrap();
    assert_eq!(results(request.clone()), reparsed(json!(all)));
    let best = with(&all[0], json!({"document": {"text": documents[expected[0].0]}}));
    assert_eq!(results(with(&request, json!({"top_n": 1, "return_documents": true}))), reparsed(json!([best])));
}

#[test]
fn ollamas_newer_route_truncates_and_normalises_and_its_older_does_neither() {
    let ((rig, mut engine), long) = (with_engine(3, 16), "a".repeat(17));
    let expected = engine.embed(&[&long[..16]]).unwrap().remove(0);
    let answer = rig.post("/api/embed", &json!({"input": [long]})).json(200);
    assert_eq!((floats(&answer["embeddings"][0]), &answer["prompt_eval_count"]), (expected.clone(), &json!(16)));
    assert_has(&rig.post("/api/embed", &json!({"input": long, "truncate": false})).json(400)["error"], &["17 tokens"]);
    assert_has(&rig.post("/api/embeddings", &json!({"prompt": long})).json(400)["error"], &["17 tokens"]);
    let raw = floats(&rig.post("/api/embeddings", &json!({"prompt": long[..16]})).json(200)["embedding"]);
    assert!(length(&raw) > 2.0 && (raw[0] / length(&raw) - expected[0]).abs() < 1e-6);
    assert_eq!(rig.post("/api/embed", &json!({"input": ""})).json(200)["embeddings"], json!([]));
    let shown = rig.post("/api/show", &json!({"model": "tiny"})).json(200);
    assert_eq!(
        (&shown["capabilities"], &shown["model_info"]["qwen3.embedding_length"]),
        (&json!(["embedding"]), &json!(64))
    );
}

#[test]
fn a_model_for_another_task_is_refused_before_it_is_loaded() {
    let request = json!({
        "model": "a", "input": "a", "prompt": "a", "query": "a", "documents": ["a"], "max_tokens": 1,
        "messages": [{"role": "user", "content": "a"}],
    });
    for (pooling, paths, words) in [
        (0, &[EMBEDDINGS, RERANK][..], "generates text"),
        (3, &[RERANK, "/v1/chat/completions", "/v1/messages", "/api/generate", "/completion"], "is an embedding model"),
        (4, &[EMBEDDINGS, "/v1/responses", "/api/chat"], "is a reranker"),
    ] {
        let rig = Rig::several(setup(pooling, 64), &["a", "b"], 2);
        paths.iter().for_each(|path| assert_has(rig.post(path, &request).json(400), &[words, "help:"]));
        assert_eq!(rig.get("/api/ps").json(200)["models"], json!([]));
    }
}
