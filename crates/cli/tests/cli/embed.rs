//! `dwell embed`, and the other commands on a model that generates no text.

use dwell_engine::{DeviceChoice, Engine, Model};
use dwell_exec::testing::RandomModel;

use crate::helper::Sandbox;

fn sandbox(pooling: u32) -> (Sandbox, Engine) {
    let sandbox = Sandbox::with(&RandomModel { hidden: 64, width: 32, pooling, ..RandomModel::new("bert") }.gguf());
    let engine = Engine::builder(&Model::open(sandbox.path("m.gguf")).unwrap()).device(DeviceChoice::Cpu).load(|_| {});
    (sandbox, engine.unwrap())
}

fn vectors(text: &str) -> Vec<Vec<f32>> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_argument_or_line_gives_a_line_of_json() {
    let (sandbox, mut engine) = self::sandbox(1);
    let expected = engine.embed(&["ab", "cde"]).unwrap();
    sandbox.write("texts", "ab\r\ncde\n");
    for outcome in [
        sandbox.run("embed -m m.gguf ab cde"),
        sandbox.run("embed -m m.gguf -f texts"),
        sandbox.pipe("embed -m m.gguf --ctx 3 --truncate", "ab\ncdefg"),
    ] {
        let outcome = outcome.succeeds();
        assert_eq!(vectors(&outcome.stdout), expected);
        assert!(outcome.stderr.starts_with("2 texts, 5 tokens in "), "{}", outcome.stderr);
    }
    let (sandbox, mut engine) = self::sandbox(4);
    let scores = sandbox.run("embed -m m.gguf --query q ab cde").succeeds().stdout;
    assert_eq!(
        Vec::from_iter(scores.lines().map(|line| line.parse::<f32>().unwrap())),
        engine.rerank("q", &["ab", "cde"]).unwrap()
    );
}

#[test]
fn what_cannot_be_done_is_refused_with_a_way_out() {
    let (sandbox, _) = sandbox(1);
    sandbox.run("embed -m m.gguf --ctx 3 ab cdefg").fails(&["text 2: ", "5 tokens", "holds 3", "help:"]);
    sandbox.run("embed -m m.gguf --yarn 2 a").fails(&["no RoPE", "help: leave out --yarn"]);
    sandbox.pipe("embed -m m.gguf", "").fails(&["no text", "help:"]);
    assert!(sandbox.run("embed m.gguf a").stderr.contains("m.gguf is taken as a text"));
    sandbox.run("embed -m m.gguf --query q a").fails(&["cannot rerank", "help:"]);
    Sandbox::new().run("embed -m m.gguf a").fails(&["computes no embeddings", "help:"]);
    for line in
        ["run -m m.gguf a", "run -m m.gguf --raw a", "chat -m m.gguf", "bench -m m.gguf", "perplexity -m m.gguf -"]
    {
        sandbox.run(line).fails(&["is an embedding model", "`dwell embed`"]);
    }
}

#[test]
fn an_encoder_can_be_shown_planned_and_compared_with_the_reference() {
    let (sandbox, _) = sandbox(4);
    assert_eq!(sandbox.run("show m.gguf --json").json()["task"], "rerank");
    assert!(sandbox.run("plan -m m.gguf --json").json()["tokens_per_second"].is_null());
    assert!(!sandbox.run("plan -m m.gguf").succeeds().stdout.contains("decodes"));
    assert!(sandbox.run("circuit diff -m m.gguf").succeeds().stdout.contains("all edges agree"));
}
