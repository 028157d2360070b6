//! How a model's settings and tensors are read, and which models are refused.

use dwell_circuit::internal::{Op, Origin, Pairing, Rope};
use dwell_circuit::{Architecture, Circuit, Container, Description, Options, Value};

use crate::models::{assert_refused, gguf, hf_llama, hf_llama_with, load};

fn rope(circuit: &Circuit) -> Rope {
    circuit.nodes().iter().find_map(|node| if let Op::Rope(rope) = node.op { Some(rope) } else { None }).unwrap()
}

#[track_caller]
fn assert_frequencies(model: &Description, expected: &[(usize, f32)]) {
    let circuit = load("llama", model).unwrap();
    let Origin::Computed { values, .. } = &circuit.weight(rope(&circuit).frequencies).origin else { panic!() };
    for &(pair, expected) in expected {
        assert!((values[pair] / expected - 1.0).abs() < 1e-5, "pair {pair} is {}, not {expected}", values[pair]);
    }
}

#[test]
fn llama_3_scaling_gives_the_frequencies_of_transformers_in_both_spellings() {
    for (table, theta) in [("rope_scaling", "rope_theta"), ("rope_parameters", "rope_parameters.rope_theta")] {
        let model = hf_llama()
            .with(theta, 500000)
            .with(format!("{table}.rope_type"), "llama3")
            .with(format!("{table}.factor"), 32)
            .with(format!("{table}.low_freq_factor"), 1)
            .with(format!("{table}.high_freq_factor"), 4)
            .with(format!("{table}.original_max_position_embeddings"), 8192);
        assert_frequencies(
            &model,
            &[
                (1, 6.63601e-01),
                (14, 3.21145e-03),
                (15, 1.29055e-03),
                (16, 4.29557e-04),
                (17, 9.70829e-05),
                (18, 1.94616e-05),
                (31, 9.41831e-08),
            ],
        );
    }
}

#[test]
fn linear_scaling_divides_every_frequency() {
    assert_frequencies(&hf_llama(), &[(0, 1.0), (16, 0.01)]);
    assert_frequencies(&hf_llama().with("rope_scaling.type", "linear").with("rope_scaling.factor", 4), &[(16, 0.0025)]);
    let scaled = gguf("llama", 1).with("llama.rope.scale_linear", 2);
    assert_frequencies(&scaled, &[(0, 0.5), (32, 0.005)]);
    assert_frequencies(&scaled.with("llama.rope.scaling.type", "none"), &[(0, 1.0)]);
}

/// One layer with heads of 4, whose plain frequencies are 1 and 0.01.
fn phi3() -> Description {
    let names = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"];
    let names = names.into_iter().chain(["input_layernorm", "post_attention_layernorm"]);
    let sizes = [("num_hidden_layers", 1), ("vocab_size", 10), ("hidden_size", 8), ("intermediate_size", 8)];
    let model = Description::new(Container::Safetensors)
        .with("num_attention_heads", 2)
        .with("max_position_embeddings", 131072)
        .with("original_max_position_embeddings", 4096)
        .with_tensors(["model.embed_tokens.weight", "model.norm.weight"])
        .with_tensors(names.map(|name| format!("model.layers.0.{name}.weight")));
    sizes.into_iter().fold(model, |model, (key, size)| model.with(key, size))
}

#[test]
fn longrope_has_its_long_factors_only_where_the_context_is_longer_than_the_original() {
    let list = |numbers: &[i32]| Value::List(numbers.iter().map(|&number| number.into()).collect());
    let turns = |model: &Description| {
        let circuit = load("phi3", model).unwrap();
        let Origin::Computed { values, .. } = &circuit.weight(rope(&circuit).frequencies).origin else { panic!() };
        (values.clone(), rope(&circuit).magnitude)
    };
    assert_eq!(turns(&phi3()), (vec![1.0, 0.01], 1.0));
    let short = phi3().with("rope_scaling.type", "su").with("rope_scaling.short_factor", list(&[1, 2]));
    let both = |long| short.clone().with("rope_scaling.long_factor", list(long));
    // The magnitude is the `attn_factor` of Phi-3.5's GGUF files.
    assert_eq!(turns(&both(&[4, 8])), (vec![0.25, 0.00125], 1.1902381));
    assert_eq!(turns(&both(&[4, 8]).with("max_position_embeddings", 4096)), (vec![1.0, 0.005], 1.0));
    assert_refused(load("phi3", &short), "lacks its short or its long factors");
    for long in [&[4][..], &[4, 0]] {
        assert_refused(load("phi3", &both(long)), "long_factor must be a list of 2 positive numbers");
    }
}

#[test]
fn a_users_yarn_stretches_the_context_and_is_refused_where_it_would_be_wrong() {
    let with = |model: &Description, factor, original| {
        Architecture::named("llama")?.load_with(model, Options::new().yarn(factor, original))
    };
    let own = hf_llama()
        .with("rope_scaling.type", "yarn")
        .with("rope_scaling.factor", 4)
        .with("rope_scaling.original_max_position_embeddings", 32768);
    let stretched = with(&hf_llama(), 4.0, Some(32768)).unwrap();
    assert_eq!(stretched, load("llama", &own).unwrap());
    assert_eq!(rope(&stretched).magnitude, 1.1386294);
    assert_eq!(with(&own, 8.0, None).unwrap().context_length(), 262144);
    assert_eq!(with(&gguf("llama", 1), 2.0, None).unwrap().context_length(), 81920);
    for factor in [0.5, f64::NAN, 1e9] {
        assert_refused(with(&own, factor, None), "YaRN cannot stretch a context of 32768");
    }
    assert_refused(with(&own.with("rope_scaling.type", "linear"), 2.0, None), "scaled in another way");
    assert_refused(with(&gguf("llama", 1).with_tensors(["rope_freqs.weight"]), 2.0, None), "scaled in another way");
}

#[test]
fn pairs_are_adjacent_only_where_the_converter_reorders_them() {
    let pairing = |name| rope(&load(name, &gguf(name, 1)).unwrap()).pairing;
    assert_eq!(["llama", "granitemoe"].map(pairing), [Pairing::Adjacent; 2]);
    assert_eq!(["qwen3", "qwen3moe"].map(pairing), [Pairing::Halves; 2]);
    assert_eq!(rope(&load("llama", &hf_llama()).unwrap()).pairing, Pairing::Halves);
}

#[test]
fn the_head_is_the_embedding_where_the_model_ties_them() {
    let tied =
        |model: Description| load("llama", &model).map(|circuit| circuit.weights().iter().all(|w| w.id != "HEAD"));
    let with_head = || hf_llama().with_tensors(["lm_head.weight"]);
    assert_eq!(tied(gguf("llama", 1)), Ok(true));
    assert_eq!(tied(gguf("llama", 1).with_tensors(["output.weight"])), Ok(false));
    assert_eq!(tied(with_head()), Ok(false));
    assert_eq!(tied(with_head().with("tie_word_embeddings", true)), Ok(true));
    assert_refused(tied(hf_llama().with("tie_word_embeddings", false)), "no tensor lm_head.weight");
}

#[test]
fn tied_weights_may_be_stored_under_the_heads_name_alone() {
    let tensors = |tied: bool| {
        let circuit = load("llama", &hf_llama_with("lm_head.weight").with("tie_word_embeddings", tied))?;
        let tables = circuit.weights().iter().filter(|weight| ["EMBEDDING", "HEAD"].contains(&weight.id.as_str()));
        Ok(Vec::from_iter(tables.map(|weight| format!("{} {}", weight.id, weight.tensors().join(" ")))))
    };
    assert_eq!(tensors(true), Ok(vec!["EMBEDDING lm_head.weight".into()]));
    assert_refused(tensors(false), "no tensor model.embed_tokens.weight");
}

#[test]
fn mistral_has_a_window_unless_that_spans_its_context() {
    let window = |name: &str, window: i32| {
        let model = hf_llama().with("model_type", name).with("sliding_window", window);
        load(name, &model).map(|circuit| match circuit.states()[0] {
            dwell_circuit::internal::State::Windowed { window, .. } => Some(window),
            _ => None,
        })
    };
    assert_eq!([0, 4096, 131_072].map(|size| window("mistral", size)), [Ok(None), Ok(Some(4096)), Ok(None)]);
    assert_refused(window("llama", 4096), "sliding windows");
}

#[test]
fn what_would_be_computed_wrongly_is_refused_by_name() {
    let cases = [
        (hf_llama().with("hidden_act", "gelu"), "activations other than SiLU (hidden_act is \"gelu\")"),
        (hf_llama().with("attention_bias", false).with("mlp_bias", true), "biases (mlp_bias is true)"),
        (hf_llama().with("sliding_window", 4096), "sliding windows"),
        (
            hf_llama().with("layer_types", Value::List(vec!["full_attention".into(), "x".into()])),
            "layer_types holds \"x\"",
        ),
        (hf_llama().with("quantization_config.quant_method", "bitsandbytes"), "quant_method is \"bitsandbytes\""),
        (hf_llama().with("quantization.bits", 4), "quantised safetensors (quantization.bits is 4)"),
        (hf_llama().with("rope_parameters.rope_type", "dynamic"), "rope_parameters.rope_type is \"dynamic\""),
        (gguf("llama", 1).with("llama.rope.scaling.type", "longrope"), "\"longrope\""),
        (gguf("llama", 1).with("llama.rope.dimension_count", 64), "partly rotated heads"),
        (gguf("llama", 1).with("llama.expert_group_count", 8), "groups of experts"),
        (gguf("llama", 1).with_tensors(["blk.0.attn_q.bias"]), "biases (no node reads blk.0.attn_q.bias)"),
        (gguf("llama", 2).with("llama.block_count", 1), "extra tensors (no node reads blk.1."),
        (gguf("llama", 1).with("llama.block_count", 2), "no tensor blk.1.attn_norm.weight"),
    ];
    cases.into_iter().for_each(|(model, expected)| assert_refused(load("llama", &model), expected));

    let routed = hf_llama().with("moe_intermediate_size", 64).with("num_experts", 8).with("num_experts_per_tok", 2);
    assert_refused(
        load("qwen3_moe", &routed.clone().with("mlp_only_layers", Value::List(vec![0.into()]))),
        "dense layers",
    );
    assert_refused(load("qwen3_moe", &routed.with("decoder_sparse_step", 2)), "dense layers");
    assert_refused(
        load("mamba", &hf_llama()),
        "\"mamba\"\nhelp: the known ones are bert, deepseek2, deepseek32, deepseek4, gemma3",
    );
}

#[test]
fn harmless_settings_and_tensors_are_accepted() {
    let old = hf_llama().with("hidden_act", "silu").with_tensors(["model.layers.0.self_attn.rotary_emb.inv_freq"]);
    assert_eq!(load("llama", &old).unwrap().dim("head_dim"), Some(64));
    assert!(load("llama", &gguf("llama", 1).with("llama.rope.dimension_count", 128)).is_ok());
}

#[test]
fn senseless_sizes_are_refused_by_their_key() {
    let cases: [(_, Value, _); 10] = [
        ("embedding_length", 0.into(), "qwen3moe.embedding_length is 0, but must be a whole number from 1"),
        ("block_count", 4e9.into(), "qwen3moe.block_count is 4000000000, but must be a whole number from 1 to 1024"),
        ("vocab_size", 1e30.into(), "qwen3moe.vocab_size"),
        ("expert_count", (-1).into(), "qwen3moe.expert_count is -1"),
        ("attention.head_count", "many".into(), "head_count is \"many\""),
        ("attention.key_length", 63.into(), "RoPE needs it even"),
        ("attention.head_count_kv", 5.into(), "for each of its 5 KV heads"),
        ("expert_count", 4.into(), "at least 8 experts"),
        ("rope.freq_base", 0.into(), "freq_base is 0, but must be a positive number"),
        ("attention.layer_norm_rms_epsilon", f64::NAN.into(), "epsilon is NaN"),
    ];
    for (key, value, expected) in cases {
        assert_refused(load("qwen3moe", &gguf("qwen3moe", 1).with(format!("qwen3moe.{key}"), value)), expected);
    }
    let tiny = hf_llama().with("rope_theta", 1e-37).with("rope_scaling.factor", 1e-37);
    assert_refused(load("llama", &tiny), "frequencies that are not finite");
    assert_refused(load("llama", &hf_llama().with("num_attention_heads", 48)), "(by default hidden/heads) is 42.6");
    assert_refused(load("llama", &Description::new(Container::Gguf)), "llama.context_length is missing");
}
