//! Extends a model's circuit by a drafter: its head for multi-token prediction, or another model.

use super::{Builder, empty_circuit, read_settings};
use crate::definition::Definition;
use crate::{Circuit, EdgeIdx, Error, Options, Result, Source};

/// The model's circuit followed by its head's, if it has one: among its own tensors, or those of a `side` file. That
/// file is a model of its own if there is an `assistant`.
pub(crate) fn load_with_head(
    definition: &Definition,
    assistant: Option<&Definition>,
    model: &dyn Source,
    side: Option<&dyn Source>,
    options: Options,
) -> Result<Option<Circuit>> {
    let Some(head) = definition.mtp.as_ref().filter(|_| assistant.is_none() || side.is_some()) else { return Ok(None) };
    let mut settings = read_settings(definition, model, options)?;
    if let Some(side) = side.filter(|_| assistant.is_none()) {
        let prefix = settings.tensor_name("", Some(settings.layers()));
        settings.tensors.extend(side.tensor_names().into_iter().filter(|name| name.starts_with(&prefix)));
    }
    // The layer's settings may ask which tensors it has.
    let layer = assistant.is_none().then(|| settings.add_layer()).transpose()?;
    if !settings.holds(head.when.as_deref(), layer)? {
        return Ok(None);
    }
    let mut builder = Builder::new(&settings, empty_circuit(&settings)?);
    builder.model()?;
    // It reads what the block `head` has read.
    builder.blocks -= 1;
    builder.block("mtp_hidden", None)?;
    builder.circuit.begin_drafter(builder.circuit.vocabulary());
    builder.block("mtp_embed", layer)?;
    if let Some((assistant, side)) = assistant.zip(side) {
        let input = builder.by_id.get(&format!("stream.{}", builder.blocks - 1)).copied();
        let circuit = Circuit { weights: builder.weights.into_vec(), ..builder.circuit };
        return append(circuit, input, assistant, side, options).map(Some);
    }
    for block in head.blocks.iter().map(String::as_str).chain(["mtp_head"]) {
        builder.block(block, layer)?;
    }
    builder.finish().and_then(check).map(Some)
}

/// The circuit of `target` followed by this model's, which drafts for it.
pub(crate) fn load_as_drafter(
    definition: &Definition,
    model: &dyn Source,
    options: Options,
    target: &Circuit,
) -> Result<Circuit> {
    let mut circuit = target.clone();
    circuit.begin_drafter(read_settings(definition, model, options)?.dims["vocabulary"] as usize);
    append(circuit, None, definition, model, options)
}

/// Adds another model's nodes. An `input` is the `in` of its block `embed`.
fn append(
    circuit: Circuit,
    input: Option<EdgeIdx>,
    definition: &Definition,
    model: &dyn Source,
    options: Options,
) -> Result<Circuit> {
    let settings = read_settings(definition, model, options)?;
    let (edges, weights) = (circuit.edges.len(), circuit.weights.len());
    let mut builder = Builder::new(&settings, circuit);
    builder.by_id.extend(input.map(|input| ("stream.0".into(), input)));
    builder.blocks = builder.by_id.len();
    builder.model()?;
    let mut circuit = builder.finish()?;
    let edges = circuit.edges[edges..].iter_mut().map(|edge| &mut edge.id);
    edges
        .chain(circuit.weights[weights..].iter_mut().map(|weight| &mut weight.id))
        .for_each(|id| id.insert_str(0, "draft."));
    check(circuit)
}

/// A drafter runs in steps of its own, so it can read none of the model's edges.
fn check(circuit: Circuit) -> Result<Circuit> {
    for node in &circuit.nodes[circuit.drafter.map_or(circuit.nodes.len(), |drafter| drafter.first_node.0)..] {
        let mut inputs = node.inputs.iter().map(|&edge| circuit.edge(edge));
        if let Some(edge) = inputs.find(|edge| edge.producer.is_some_and(|by| !circuit.is_drafting(by))) {
            return Err(Error::edge(&edge.id, "the head for multi-token prediction cannot read it"));
        }
    }
    Ok(circuit)
}
