//! Binding weights, from both containers, and quantising them.

use std::fs;

use dwell_circuit::{Architecture, Options};
use dwell_exec::testing::{RandomModel, RandomTensor, open};
use dwell_exec::{Outline, Program, Weight};
use dwell_formats::Format;
use dwell_model::Checkpoint;
use serde_json::json;

use crate::script::distance;

/// What transformers calls each part of a GGUF name.
const RENAMES: [(&str, &str); 14] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("attn_output", "self_attn.o_proj"),
    ("output", "lm_head"),
    ("blk", "model.layers"),
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_", ""),
];

/// A `qwen3moe` model as safetensors, with a tensor for each expert or with `fused` ones.
fn safetensors(model: &RandomModel, fused: bool) -> Checkpoint {
    let (mut header, mut data) = (serde_json::Map::new(), Vec::new());
    let mut add = |name: String, shape: &[usize], values: &[f32]| {
        let offsets = [data.len(), data.len() + 4 * values.len()];
        header.insert(name, json!({ "dtype": "F32", "shape": shape, "data_offsets": offsets }));
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    };
    let tensors = model.tensors();
    for (index, RandomTensor { name, shape, values }) in tensors.iter().enumerate() {
        let name = RENAMES.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
        let Some((layer, role)) = name.strip_suffix("_exps.weight").and_then(|name| name.rsplit_once('.')) else {
            add(name, shape, values);
            continue;
        };
        let experts = values.chunks(shape[1] * shape[2]);
        match (fused, role) {
            (false, _) => experts.enumerate().for_each(|(expert, values)| {
                add(format!("{layer}.mlp.experts.{expert}.{role}_proj.weight"), &shape[1..], values);
            }),
            (true, "gate") => {
                let ups = tensors[index + 1].values.chunks(shape[1] * shape[2]);
                let both: Vec<f32> = experts.zip(ups).flat_map(|(gate, up)| [gate, up].concat()).collect();
                add(format!("{layer}.mlp.experts.gate_up_proj"), &[shape[0], 2 * shape[1], shape[2]], &both);
            }
            (true, "down") => add(format!("{layer}.mlp.experts.down_proj"), shape, values),
            (true, _) => {}
        }
    }
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": model.layers, "max_position_embeddings": model.context,
        "vocab_size": model.vocabulary, "hidden_size": model.hidden, "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads, "head_dim": model.head_dim, "moe_intermediate_size": model.width,
        "num_experts": model.experts, "num_experts_per_tok": model.top_k, "rope_theta": 5000, "rope_scaling": null,
        "tie_word_embeddings": model.tied, "mlp_only_layers": [], "hidden_act": "silu", "use_sliding_window": false,
    });
    let (folder, header) = (tempfile::tempdir().unwrap(), json!(header).to_string());
    let file = [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &data].concat();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Checkpoint::open(folder.path()).unwrap()
}

fn model() -> RandomModel {
    RandomModel { layers: 1, width: 96, ..RandomModel::new("qwen3moe") }
}

fn named<'a>(program: &'a Program, name: &str) -> &'a Weight {
    program.weights().iter().find(|weight| weight.name == name).unwrap()
}

fn values(weight: &Weight) -> Vec<f32> {
    let bytes: Vec<u8> = weight.matrices.iter().flat_map(|matrix| matrix.iter().copied()).collect();
    weight.format.decode_rows(weight.columns, &bytes)
}

fn refusal(checkpoint: &Checkpoint, quantize: Option<Format>) -> String {
    Program::load(checkpoint, quantize).unwrap_err().to_string()
}

#[test]
fn experts_are_found_stacked_apart_or_fused() {
    let tensors = model().tensors();
    for checkpoint in [open(&model().gguf()), safetensors(&model(), false), safetensors(&model(), true)] {
        let program = Program::load(&checkpoint, None).unwrap();
        for (name, tensor) in [("l0.GATE", "gate_exps"), ("l0.UP", "up_exps"), ("l0.DOWN", "down_exps")] {
            assert_eq!(named(&program, name).matrices.len(), model().experts);
            assert!(values(named(&program, name)) == tensors.iter().find(|t| t.name.contains(tensor)).unwrap().values);
        }
    }
}

#[test]
fn a_fused_tensor_is_sliced_where_it_is_mapped() {
    let checkpoint = safetensors(&model(), true);
    let fused = checkpoint.tensor("model.layers.0.mlp.experts.gate_up_proj").unwrap().unwrap().data;
    let program = Program::load(&checkpoint, None).unwrap();
    assert_eq!(named(&program, "l0.UP").matrices[1].as_ptr(), fused[3 * 96 * 256 * 4..].as_ptr());
}

#[test]
fn vectors_are_widened_and_matrices_are_not() {
    let program = RandomModel { overrides: vec![("norm", Format::BF16)], ..model().with_format(Format::Q4K) }.program();
    assert_eq!(named(&program, "l0.Q").matrices[0].len(), 256 * 144);
    let norm = named(&program, "FINAL_NORM");
    assert_eq!(norm.format, Format::F32);
    assert!(distance(&norm.vector(), &model().tensors()[1].values) < 0.004);
}

#[test]
fn a_ggufs_rope_divisors_slow_the_frequencies() {
    let model = RandomModel { layers: 1, ..RandomModel::new("llama") };
    let divisors = model.tensors().into_iter().find(|tensor| tensor.name == "rope_freqs.weight").unwrap().values;
    let frequencies = named(&model.program(), "rope.frequencies").vector();
    assert!(
        distance(&[frequencies[0], frequencies[16]], &[1.0 / divisors[0], 5000f32.powf(-0.5) / divisors[16]]) < 1e-6
    );
}

#[test]
fn quantising_spares_what_is_sensitive_and_falls_back_on_odd_rows() {
    let checkpoint = safetensors(&model(), true);
    let (plain, outline) =
        (Program::load(&checkpoint, None).unwrap(), Outline::load(&checkpoint, Some(Format::Q4K)).unwrap());
    let program = outline.clone().into_program().unwrap();
    let expected = [
        ("EMBEDDING", Format::Q6K, 0.025),
        ("HEAD", Format::Q6K, 0.025),
        ("l0.Q", Format::Q4K, 0.09),
        ("l0.UP", Format::Q4K, 0.09),
        ("l0.DOWN", Format::Q8_0, 0.008),
        ("l0.ROUTER", Format::F32, 0.0),
        ("l0.ATTN_NORM", Format::F32, 0.0),
    ];
    for (name, format, error) in expected {
        assert_eq!(named(&program, name).format, format, "{name}");
        assert!(distance(&values(named(&program, name)), &values(named(&plain, name))) <= error, "{name}");
    }
    assert_eq!(outline.report(1), program.report(1));

    let odd = Program::load(&safetensors(&RandomModel { width: 40, ..model() }, false), Some(Format::Q8_0)).unwrap();
    assert_eq!(
        ["l0.UP", "l0.DOWN", "HEAD"].map(|name| named(&odd, name).format),
        [Format::Q8_0, Format::F32, Format::Q8_0]
    );
}

#[test]
fn a_gguf_is_not_quantised_again() {
    assert!(refusal(&open(&model().gguf()), Some(Format::Q8_0)).starts_with("only safetensors can be quantised"));
}

#[test]
fn a_tensor_of_the_wrong_shape_or_type_is_named() {
    let mut file = model().gguf();
    file.key("qwen3moe.expert_feed_forward_length", 64u32);
    let expected =
        "tensor blk.0.ffn_gate_exps.weight has the shape [4, 96, 256], but the model's settings make it [4, 64, 256]";
    assert!(refusal(&open(&file), None).starts_with(expected));

    let integers = RandomModel { overrides: vec![("attn_k.", Format::I32)], ..model() };
    assert!(refusal(&open(&integers.gguf()), None).starts_with("tensor blk.0.attn_k.weight is I32"));

    let mut file = model().gguf();
    file.tensor("rope_freqs.weight", Format::F32, &[32], &[0.0; 32]);
    assert!(refusal(&open(&file), None).starts_with("tensor rope_freqs.weight holds 0"));
}

#[test]
fn an_output_that_binds_no_model_buffer_is_refused() {
    let text = r#"
        name = "qwen3"
        include = ["common"]
        layers = [{ blocks = ["project"] }]
        ignored_tensors = { gguf = "blk.*" }

        [blocks.project]
        nodes = ["out[n, hidden] = matmul(in, OUTPUT)"]

        [blocks.head]
        outputs = [{ edge = "logits" }]
        nodes = [
          "wanted[n, hidden]     = select(in)",
          "normed[n, hidden]     = rms_norm(wanted, FINAL_NORM, epsilon)",
          "logits[n, vocabulary] = matmul(normed, HEAD)",
        ]
    "#;
    let checkpoint = open(&RandomModel { layers: 1, ..RandomModel::new("qwen3") }.gguf());
    let error = Outline::load_as(&Architecture::parse(text).unwrap(), &checkpoint, None, Options::new()).unwrap_err();
    assert!(error.to_string().starts_with("edge head.logits is an output, but binds no model buffer"), "{error}");
}
