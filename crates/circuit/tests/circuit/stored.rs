//! Architecture files that users have stored must mean the same in every later release.

use dwell_circuit::{Architecture, Circuit, Container, Description, Result, fuse};

use crate::models::assert_refused;

const STORED: &str = include_str!("stored.toml");

fn load(text: &str) -> Result<Circuit> {
    let sizes = [
        ("block_count", 2),
        ("context_length", 64),
        ("vocab_size", 10),
        ("embedding_length", 8),
        ("attention.head_count", 2),
        ("feed_forward_length", 12),
        ("expert_feed_forward_length", 4),
        ("expert_count", 3),
        ("expert_used_count", 2),
    ];
    let in_both = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm"];
    let routed = ["ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "old"];
    let model = Description::new(Container::Gguf)
        .with("mine.ending", "capped")
        .with("mine.gates", "none")
        .with_tensors(["token_embd.weight", "output_norm.weight", "vision.patches"])
        .with_tensors(in_both.iter().chain(&["ffn_both", "ffn_down"]).map(|name| format!("blk.0.{name}.weight")))
        .with_tensors(in_both.iter().chain(&routed).map(|name| format!("blk.1.{name}.weight")));
    let model = sizes.into_iter().fold(model, |model, (key, size)| model.with(format!("mine.{key}"), size));
    Architecture::parse(text)?.load(&model)
}

#[test]
fn a_file_of_version_1_makes_the_circuit_that_it_always_did() {
    let circuit = load(STORED).unwrap();
    let attention = "rms_norm matmul matmul matmul rope rope attention matmul add";
    let dense = "rms_norm matmul matmul silu mul matmul add";
    let routed = "rms_norm matmul route expert_matmul expert_matmul silu mul expert_matmul weighted_sum add";
    assert_eq!(
        circuit.nodes().iter().map(|node| node.op_name()).collect::<Vec<_>>().join(" "),
        format!("embed {attention} {dense} {attention} {routed} rms_norm soft_cap select rms_norm matmul")
    );
    let tensors = |edge: &str| {
        let node = circuit.node(circuit.edge(circuit.find_edge(edge).unwrap()).producer.unwrap());
        circuit.weight(node.weights()[0]).tensors().join(" ")
    };
    assert_eq!(
        ["l0.ffn.up", "l1.moe.summed.routed.up", "l1.end.normed", "head.logits"].map(tensors),
        ["blk.0.ffn_both.weight", "blk.1.ffn_up_exps.weight", "", "token_embd.weight"]
    );
    assert_eq!(circuit.weights().iter().filter(|weight| weight.id.starts_with("rope")).count(), 2);
    fuse(&circuit).unwrap();
}

/// A stored file takes all that its parts hold, and replaces their entries by name. So add a new part, or make a change
/// that leaves every file that loads today as it is, before you change a figure here.
#[test]
fn the_parts_that_a_file_may_include_are_as_they_were() {
    let parts = [
        include_str!("../../architectures/parts/attention.toml"),
        include_str!("../../architectures/parts/common.toml"),
        include_str!("../../architectures/parts/dense.toml"),
        include_str!("../../architectures/parts/experts.toml"),
        include_str!("../../architectures/parts/hybrid.toml"),
        include_str!("../../architectures/parts/mtp.toml"),
        include_str!("../../architectures/parts/mtp_streams.toml"),
        include_str!("../../architectures/parts/latent.toml"),
        include_str!("../../architectures/parts/indexer.toml"),
        include_str!("../../architectures/parts/mhc.toml"),
        include_str!("../../architectures/parts/clamped.toml"),
    ];
    let digest = |text: &str| {
        let words = text.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
        words.flat_map(str::bytes).fold(0u32, |digest, byte| digest.wrapping_mul(31).wrapping_add(byte.into()))
    };
    assert_eq!(
        parts.map(digest),
        [
            3980281458, 1528338859, 1204875371, 3087873501, 3894149733, 4151024539, 289609109, 490485803, 53281733,
            2272155495, 2466561038
        ]
    );
}

#[test]
fn a_file_without_a_version_is_of_the_first_and_a_later_one_says_so() {
    assert_eq!(load(&STORED.replace("version = 1", "")).unwrap(), load(STORED).unwrap());
    assert_refused(load("version = 2\n[unheard_of]"), "is of version 2, which this release does not read");
    assert_refused(load("version = '1'"), "its version is not a whole number");
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    assert_eq!(load(&format!("\u{feff}{}", STORED.replace('\n', "\r\n"))).unwrap(), load(STORED).unwrap());
}
