//! Groups nodes into stages.
//!
//! Fusion works back from the outputs. Each edge that must be in memory is the root of a pattern; the pattern's leaves
//! must be in memory in their turn, and its inner edges need not. An inner edge that is also an output, or the leaf of
//! another pattern, is a root too, so it is never lost. Neighbouring stages then merge where one can ride with another.

use std::collections::{HashMap, HashSet};

use crate::{Circuit, EdgeIdx, Error, Gate, NodeIdx, Result, RowOp, Rowwise, Stage, StageKind};

/// The stages that perform a circuit, in the order to run them.
///
/// # Errors
/// If an edge is the root of no pattern that executors can run.
pub fn fuse(circuit: &Circuit) -> Result<Vec<Stage>> {
    let unfused = |edge: EdgeIdx| {
        let edge = circuit.edge(edge);
        Error::Unfused { op: edge.producer.map_or("", |node| circuit.node(node).op.name()), edge: edge.id.clone() }
    };
    let mut needed: Vec<bool> = (0..circuit.edges.len()).map(|edge| circuit.is_wanted(EdgeIdx(edge))).collect();
    let mut backwards = Vec::new();
    for &root in circuit.nodes.iter().rev().flat_map(|node| &node.outputs) {
        if needed[root.0] {
            let (kind, nodes) = StageKind::fuse(circuit, root).ok_or_else(|| unfused(root))?;
            let mut stage = Stage { label: String::new(), nodes: Vec::new(), prelude: None, kind };
            join(&mut stage.nodes, &nodes);
            stage.reads().iter().for_each(|edge| needed[edge.0] = true);
            stage.writes().iter().for_each(|edge| needed[edge.0] = false);
            backwards.push(stage);
        }
    }

    let mut stages: Vec<Stage> = Vec::new();
    let (mut written, mut advanced) = (HashSet::new(), HashMap::new());
    for stage in backwards.into_iter().rev() {
        // Other nodes may be redone, but one that keeps a state would move it on twice.
        for state in stage.accesses().updates {
            let earlier = advanced.insert(state, stage.nodes.clone()).unwrap_or_default();
            if let Some(redone) = stage.nodes.iter().rfind(|node| earlier.contains(node)) {
                return Err(unfused(circuit.node(*redone).outputs[0]));
            }
        }
        // A route's edges are written by the one gate that contains it, so they can come too late, or twice.
        let early = stage.reads().into_iter().find(|edge| !written.contains(edge));
        if let Some(edge) = early.or_else(|| stage.writes().into_iter().find(|&edge| !written.insert(edge))) {
            return Err(unfused(edge));
        }
        if !stages.last_mut().is_some_and(|last| absorb(circuit, last, &stage)) {
            stages.push(stage);
        }
    }
    hide_inner_edges(circuit, &mut stages);
    let mut stages = attach_preludes(stages);
    label(circuit, &mut stages);
    Ok(stages)
}

/// Merges row-wise ops; products that do not depend on each other; and a dense gate with the routed one of its input.
fn absorb(circuit: &Circuit, first: &mut Stage, second: &Stage) -> bool {
    let independent = !first.writes().iter().any(|edge| second.reads().contains(edge));
    match (&mut first.kind, &second.kind) {
        (StageKind::Rowwise(a), StageKind::Rowwise(b))
            if b.histories.iter().all(|(input, _)| !a.outputs.contains(input)) =>
        {
            a.histories.extend(&b.histories);
            a.inputs.extend(b.inputs.iter().filter(|edge| !a.outputs.contains(edge)));
            a.nodes.extend(&b.nodes);
            a.outputs.extend(&b.outputs);
        }
        (StageKind::Project(a), StageKind::Project(b)) if independent && a.suits(b, circuit) => {
            a.products.extend(&b.products);
        }
        (
            StageKind::Gate(routed @ Gate { route: Some(_), shared: None, .. }),
            StageKind::Gate(dense @ Gate { route: None, .. }),
        ) if (routed.input.edge, routed.input.selected) == (dense.input.edge, dense.input.selected) => {
            routed.shared = Some(Box::new(dense.clone()));
        }
        _ => return false,
    }
    join(&mut first.nodes, &second.nodes);
    true
}

fn join(nodes: &mut Vec<NodeIdx>, more: &[NodeIdx]) {
    nodes.extend(more);
    nodes.sort();
    nodes.dedup();
}

/// Keeps out of memory the edges that only their own run of row-wise ops reads.
fn hide_inner_edges(circuit: &Circuit, stages: &mut [Stage]) {
    let read: HashSet<_> = stages.iter().flat_map(Stage::reads).collect();
    for stage in stages {
        if let StageKind::Rowwise(rowwise) = &mut stage.kind {
            rowwise.outputs.retain(|edge| read.contains(edge) || circuit.edge(*edge).is_output);
        }
    }
}

/// Makes row-wise ops the prelude of the stage after them, which saves a barrier.
fn attach_preludes(stages: Vec<Stage>) -> Vec<Stage> {
    let mut attached: Vec<Stage> = Vec::new();
    for mut stage in stages {
        // Experts may have to be fetched between their choice and their use, so nothing may come into that span.
        let suits = |rowwise: &Rowwise| match &stage.kind {
            _ if !rowwise.histories.is_empty() => false,
            StageKind::Gate(Gate { route: Some(route), .. }) => !rowwise.outputs.contains(&route.logits),
            kind => !matches!(kind, StageKind::Combine(_)),
        };
        let last = attached.pop_if(|last| matches!(&last.kind, StageKind::Rowwise(rowwise) if suits(rowwise)));
        if let Some(Stage { kind: StageKind::Rowwise(prelude), .. }) = last {
            join(&mut stage.nodes, &prelude.nodes);
            stage.prelude = Some(prelude);
        }
        attached.push(stage);
    }
    attached
}

/// Gives each stage a unique name.
fn label(circuit: &Circuit, stages: &mut [Stage]) {
    let mut taken = HashSet::new();
    for stage in stages {
        let layer = stage.nodes.last().and_then(|&node| circuit.node(node).layer);
        let name = match &stage.kind {
            StageKind::Project(project) => project.name(circuit),
            StageKind::Rowwise(rowwise) if !rowwise.histories.is_empty() => {
                let reader =
                    |node: &&NodeIdx| RowOp::of(circuit.node(**node).op).is_some_and(|op| !op.histories().is_empty());
                rowwise.nodes.iter().find(reader).map_or("", |&node| circuit.node(node).op.name()).into()
            }
            kind => kind.name().into(),
        };
        let name = layer.map_or(name.clone(), |layer| format!("l{layer}.{name}"));
        let name = if circuit.is_drafting(stage.nodes[0]) { format!("draft.{name}") } else { name };
        stage.label = name.clone();
        for repeat in 2.. {
            if taken.insert(stage.label.clone()) {
                break;
            }
            stage.label = format!("{name}.{repeat}");
        }
    }
}
