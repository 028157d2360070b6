//! The graph that a file makes, and the files that make none.

use dwell_circuit::{Architecture, DimExpr, Format, ModelBuffer};

use crate::models::{assert_refused, edited, gguf, load};

#[test]
fn edges_know_their_shape_their_writer_and_their_readers() {
    let circuit = load("qwen3moe", &gguf("qwen3moe", 4)).unwrap();
    let edge = |id| circuit.edge(circuit.find_edge(id).unwrap());
    let gated = edge("l3.moe.gated");
    assert_eq!(
        (gated.rows.to_string(), gated.dim.to_string(), gated.dim_value),
        ("n*top_k".into(), "width".into(), 768)
    );
    assert_eq!(circuit.rows(circuit.find_edge("l3.moe.gated").unwrap(), 5), 40);
    assert_eq!((gated.format, edge("l3.moe.chosen").format), (Format::F32, Format::I32));

    let stream = edge("stream.4");
    assert_eq!(circuit.node(stream.producer.unwrap()).layer, Some(1));
    assert_eq!(
        stream.consumers.iter().map(|&node| circuit.node(node).op.name()).collect::<Vec<_>>(),
        ["rms_norm", "add"]
    );

    let outputs: Vec<_> =
        circuit.edges().iter().filter(|edge| edge.is_output).map(|edge| (&*edge.id, edge.binds)).collect();
    assert_eq!(outputs, [("head.logits", Some(ModelBuffer::Logits))]);
}

#[test]
fn last_reads_the_latest_block_that_has_the_name_also_as_an_alias() {
    let alias = "\"kept[n, hidden] = silu(in) if 0 else normed\", \"q[n,";
    let edits =
        [("\"q[n,", alias), ("add(in, down)", "add(last.kept, down)"), ("rms_norm(in, FFN", "rms_norm(last.out, FFN")];
    let circuit = edited(&edits).unwrap();
    let readers = |id| {
        let consumers = &circuit.edge(circuit.find_edge(id).unwrap()).consumers;
        Vec::from_iter(consumers.iter().map(|&node| circuit.node(node).op.name()))
    };
    assert_eq!(readers("l0.attn.normed"), ["matmul", "matmul", "matmul", "add"]);
    assert_eq!(readers("stream.1"), ["rms_norm"]);
}

#[test]
fn a_broken_graph_is_refused_by_its_edge() {
    let cases = [
        ("matmul(mixed,", "matmul(blended,", "edge l0.attn.blended: it has no producer"),
        ("\"v[n,", "\"k[n,", "edge l0.attn.k: it has two producers"),
        ("rope(k)", "rope(k_turned)", "edge l0.attn.k_turned: it is part of a cycle"),
        ("up[n, width]", "up[n, girth]", "edge l0.ffn.up: `girth` reads the unknown dim girth"),
        ("up[n, width]", "up[n*slots, width]", "edge l0.ffn.up: `n*slots` reads the unknown dim slots"),
        ("up[n, width]", "up[n+1, width]", "edge l0.ffn.up: its rows, `n+1`, are not a multiple of n"),
        (
            "up[n, width]",
            "up[n, hidden]",
            "edge l0.ffn.up: shape mismatch: it is declared F32[n, 2048], but matmul makes F32[n, 768]",
        ),
        (
            "add(in, down)",
            "add(in, gated)",
            "edge l0.ffn.gated: shape mismatch: it is F32[n, 768], but add needs F32[n, 2048]",
        ),
        ("matmul(gated, DOWN)", "matmul(normed, DOWN)", "edge l0.ffn.normed: shape mismatch"),
        (
            "matmul(normed, UP)",
            "matmul(normed, FFN_NORM)",
            "edge l0.ffn.up: shape mismatch: l0.FFN_NORM has the wrong rank",
        ),
        ("mul(opened, up)", "mul(opened, gate)", "edge l0.ffn.up: nothing reads it"),
        ("silu(gate)", "relu(gate)", "edge l0.ffn.opened: there is no op relu"),
        ("silu(gate)", "silu(gate, run = 2)", "edge l0.ffn.opened: silu takes no argument run"),
        ("silu(gate)", "silu(gate) if 0", "edge l0.ffn.opened: it has no producer"),
        ("silu(gate)", "silu(gate) if 0 else opened", "edge l0.ffn.opened: it has no producer"),
        ("silu(gate)", "silu(gate) if has(SIDE)", "edge l0.ffn.opened: `has(SIDE)` reads the unknown"),
        ("silu(gate)", "@shared(gate, up)", "edge l0.ffn.opened: shared makes one edge of in"),
        ("silu(gate)", "@ffn(gate)", "block ffn is called without end"),
        ("silu(gate)", "slice(gate, width, 1, width)", "but slice needs runs that hold the slice"),
        ("silu(gate)", "bias(gate, FFN_NORM)", "bias needs l0.FFN_NORM to be 1 by 768"),
        ("normed, UP)", "normed, SIDE)", "edge l0.ffn.up: it declares no weight SIDE"),
    ];
    for (from, to, expected) in cases {
        assert_refused(edited(&[(from, to)]), expected);
    }
}

#[test]
fn a_cycle_is_named_by_an_edge_inside_it() {
    let tail = "nodes = [\"tail[n, hidden] = silu(out)\",";
    let edits = [("[blocks.ffn]\nnodes = [", &*format!("[blocks.ffn]\n{tail}")), ("silu(gate)", "silu(opened)")];
    assert_refused(edited(&edits), "edge l0.ffn.opened: it is part of a cycle");
}

#[test]
fn a_malformed_file_is_refused() {
    assert_refused(Architecture::parse("name = \"x\"\nlayers = ["), "line 2");
    assert_refused(edited(&[("[dims]", "[dimensions]")]), "unknown field `dimensions`");
    assert_refused(edited(&[("silu(gate)", "silu gate")]), "is not of the form");
    assert_refused(edited(&[("\"ffn\"]", "\"mlp\"]")]), "it has no block mlp");
}

#[test]
fn nodes_may_be_listed_in_any_order() {
    let last = "\"out[n, hidden]    = add(in, down)\",";
    let circuit =
        edited(&[(last, ""), ("[blocks.ffn]\nnodes = [", &format!("[blocks.ffn]\nnodes = [{last}"))]).unwrap();
    let ops = |circuit: &dwell_circuit::Circuit| circuit.nodes().iter().map(|node| node.op).collect::<Vec<_>>();
    assert_eq!(ops(&circuit), ops(&edited(&[]).unwrap()));
}

#[test]
fn layers_may_be_of_several_kinds() {
    let kinds = "{ when = \"layer % 2 == 1\", blocks = [\"attn\", \"ffn\"] }, { blocks = [\"ffn\", \"attn\"] }";
    let circuit = edited(&[("{ blocks = [\"attn\", \"ffn\"] }", kinds)]).unwrap();
    let at = |id| circuit.find_edge(id).unwrap();
    assert!(at("l0.ffn.up") < at("l0.attn.q") && at("l1.attn.q") < at("l1.ffn.up"));
    assert_refused(edited(&[("{ blocks", "{ when = \"layer < 1\", blocks")]), "no kind of layer applies to layer 1");
}

#[test]
fn expressions_follow_the_rules_of_arithmetic() {
    let eval = |text: &str| text.parse::<DimExpr>()?.eval(|name| (name == "n").then_some(6));
    for (text, value) in
        [("2 + n*4", 26), ("(2+n) * 4", 32), ("n - 2 - 1", 3), ("n/2/3", 1), ("n % 4", 2), ("sqrt(n*n)", 6)]
    {
        assert_eq!(eval(text), Ok(value), "{text}");
    }
    for text in ["", "n +", "(n", "n n", "n/4", "n/0", "1-n", "m", "2x", "é", "1e300*n", &"(".repeat(100_000)] {
        assert!(eval(text).is_err(), "{text:.20}");
    }
}

#[test]
fn both_renderings_show_every_edge() {
    let circuit = load("granitemoe", &gguf("granitemoe", 2)).unwrap();
    let (text, dot) = (circuit.to_string(), circuit.to_dot(&dwell_circuit::fuse(&circuit).unwrap()));
    assert!(circuit.edges().iter().all(|edge| text.contains(&edge.id) && dot.contains(&format!("\"{} [", edge.id))));
    let line = text.lines().find(|line| line.starts_with("l1.moe.up[n*top_k, 768]")).unwrap();
    assert!(line.ends_with("= expert_matmul(l1.moe.normed, l1.moe.chosen, l1.UP)"), "{line}");
    assert!(dot.starts_with("digraph \"granitemoe\" {") && dot.contains("{ label=\"embed\"; n0; n1; }"), "{dot}");
    assert_eq!(dot.matches('{').count(), dot.matches('}').count());
}
