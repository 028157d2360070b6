//! The stages that the rules make.

use dwell_circuit::internal::StageKind;
use dwell_circuit::{Circuit, Format, MemoryPlan, fuse};

use crate::models::{PLAIN, assert_refused, edited, gguf, load};

fn labels(circuit: &Circuit) -> String {
    fuse(circuit).unwrap().iter().map(|stage| &*stage.label).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_routed_layer_is_six_stages_and_a_dense_one_five() {
    for name in PLAIN {
        let circuit = load(name, &gguf(name, 1)).unwrap();
        let ffn = if name.ends_with("moe") { "l0.router l0.gate l0.combine" } else { "l0.gate l0.down" };
        assert_eq!(labels(&circuit), format!("embed l0.qkv l0.attend l0.output {ffn} head"));

        let stages = fuse(&circuit).unwrap();
        let uses = |node| stages.iter().filter(|stage| stage.nodes.iter().any(|other| other.0 == node)).count();
        for (index, node) in circuit.nodes().iter().enumerate() {
            let redone = circuit.edge(node.outputs[0]).id == "l0.moe.normed";
            assert_eq!(uses(index), if redone { 2 } else { 1 }, "{node:?}");
        }
    }
}

#[test]
fn granites_multipliers_fold_into_their_stages() {
    let scales =
        [("embedding_scale", 12.0), ("attention.scale", 0.015625), ("residual_scale", 0.22), ("logit_scale", 8.0)];
    let model =
        scales.into_iter().fold(gguf("granitemoe", 1), |model, (key, x)| model.with(format!("granitemoe.{key}"), x));
    let stages = fuse(&load("granitemoe", &model).unwrap()).unwrap();
    let scales = stages.iter().filter_map(|stage| match &stage.kind {
        StageKind::Embed(embed) => Some(embed.scale),
        StageKind::Project(project) => Some(project.products[0].scale),
        StageKind::Attend(attend) => Some(attend.scale),
        StageKind::Combine(combine) => Some(combine.scale),
        _ => None,
    });
    assert_eq!(scales.collect::<Vec<_>>(), [12.0, 1.0, 0.015625, 0.22, 1.0, 0.22, 0.125]);
}

#[test]
fn stages_name_the_operands_of_their_nodes() {
    let circuit = load("qwen3moe", &gguf("qwen3moe", 1)).unwrap();
    let stages = fuse(&circuit).unwrap();
    let (edge, weight) = (|index| &*circuit.edge(index).id, |index| &*circuit.weight(index).id);
    let kinds: Vec<_> = stages.iter().map(|stage| &stage.kind).collect();
    let [
        _,
        _,
        StageKind::Attend(attend),
        _,
        _,
        StageKind::Gate(gate),
        StageKind::Combine(combine),
        StageKind::Project(head),
    ] = kinds[..]
    else {
        panic!("{kinds:?}")
    };
    let stored = attend.stored.unwrap();
    assert_eq!([attend.query, stored.key, stored.value].map(edge), ["l0.attn.q", "l0.attn.k", "l0.attn.v"]);
    assert_eq!(
        [attend.query_norm, stored.key_norm].map(|norm| weight(norm.unwrap().weight)),
        ["l0.Q_NORM", "l0.K_NORM"]
    );
    assert_eq!((attend.heads, attend.kv_heads, attend.head_dim), (32, 4, 128));
    assert_eq!(
        [gate.input.norm.unwrap().weight, gate.gate, gate.up.unwrap()].map(weight),
        ["l0.FFN_NORM", "l0.GATE", "l0.UP"]
    );
    let route = gate.route.unwrap();
    assert_eq!((edge(route.logits), route.top_k, route.normalize), ("l0.moe.scores", 8, true));
    assert_eq!((combine.experts, combine.shares), (route.experts, route.shares));
    assert_eq!(
        [combine.input, combine.residual.unwrap(), head.products[0].input.edge].map(edge),
        ["l0.moe.gated", "stream.1", "stream.2"]
    );
    assert!(head.products[0].input.selected && head.products[0].input.norm.is_some());
}

#[test]
fn the_order_of_commuting_operands_does_not_matter() {
    let swapped = edited(&[("add(in, down)", "add(down, in)"), ("mul(opened, up)", "mul(up, opened)")]).unwrap();
    assert_eq!(fuse(&swapped), fuse(&edited(&[]).unwrap()));
}

#[test]
fn an_output_is_never_fused_away() {
    let with_output =
        |edge| edited(&[("[blocks.ffn]", &format!("[blocks.ffn]\noutputs = [{{ edge = \"{edge}\" }}]"))]).unwrap();
    let placed = |circuit: &Circuit| {
        MemoryPlan::new(circuit, &fuse(circuit).unwrap(), 1).offset(circuit.find_edge("l0.ffn.up").unwrap())
    };
    assert_eq!(placed(&edited(&[]).unwrap()), None);
    assert!(placed(&with_output("up")).is_some());
    assert!(placed(&with_output("opened")).is_none());
    assert!(fuse(&with_output("opened")).unwrap().iter().any(|stage| stage.prelude.is_some()));
}

#[test]
fn a_node_that_no_rule_covers_is_named() {
    let circuit = edited(&[("rope(k)", "silu(k)")]).unwrap();
    assert_refused(fuse(&circuit), "no fusion rule covers the attention node that writes edge l1.attn.mixed");
}

#[test]
fn a_node_that_keeps_a_state_is_never_redone() {
    let gated_and_not = |query: &str, gate: &str| {
        let nodes = [
            "matmul(both, OUTPUT)",
            "twice[n, 2*heads*head_dim] = repeat(q, head_dim, 2)",
            &format!("first[n, heads*head_dim] = {query}"),
            &format!("second[n, heads*head_dim] = {gate}"),
            "opened[n, heads*head_dim] = sigmoid(second)",
            "gated[n, heads*head_dim] = mul(mixed, opened)",
            "both[n, heads*head_dim] = add(gated, mixed)",
        ];
        fuse(&edited(&[("rope(q)", "rope(first)"), ("matmul(mixed, OUTPUT)", &nodes.join("\", \""))]).unwrap())
    };
    let second = "slice(twice, 2*head_dim, head_dim, head_dim)";
    let interleaved = gated_and_not("slice(twice, 2*head_dim, 0, head_dim)", second);
    assert_refused(interleaved, "the attention node that writes edge l0.attn.mixed");
    gated_and_not("scale(q, 2)", second).unwrap();
}

#[test]
fn row_wise_ops_ride_with_the_next_stage_and_keep_their_inner_edges_to_themselves() {
    let sandwich = "rms_norm(projected, ATTN_NORM, epsilon)\", \"out[n, hidden] = add(in, branch)";
    let circuit =
        edited(&[("out[n, hidden]                 = add(in, projected)", &format!("branch[n, hidden] = {sandwich}"))])
            .unwrap();
    assert_eq!(labels(&circuit), labels(&edited(&[]).unwrap()));
    let gate = fuse(&circuit).unwrap().into_iter().find(|stage| stage.label == "l0.gate").unwrap();
    let ids = |edges: Vec<_>| edges.into_iter().map(|edge| circuit.edge(edge).id.clone()).collect::<Vec<_>>();
    assert_eq!(ids(gate.reads()), ["l0.attn.projected", "stream.0"]);
    assert_eq!(ids(gate.writes()), ["stream.1", "l0.ffn.gated"]);
}

#[test]
fn only_the_results_of_attention_become_halves() {
    for name in ["llama", "qwen3moe"] {
        let mut circuit = load(name, &gguf(name, 1)).unwrap();
        circuit.use_f16_product_inputs(&fuse(&circuit).unwrap());
        let narrow: Vec<_> =
            circuit.edges().iter().filter(|edge| edge.format == Format::F16).map(|edge| &edge.id).collect();
        assert_eq!(narrow, ["l0.attn.mixed"]);
    }
}
