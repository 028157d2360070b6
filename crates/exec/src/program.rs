//! A circuit bound to a checkpoint's weights.

use std::collections::HashSet;
use std::ops::Range;

use dwell_circuit::internal::{Ngrams, Op, Signature, StageKind, State};
use dwell_circuit::{Architecture, Circuit, EdgeIdx, Node, NodeIdx, Options, Report, Source, Stage, WeightIdx, fuse};
use dwell_formats::Format;
use dwell_model::{Checkpoint, Container, Value};

use crate::{Error, Result, StepKind, Weight, quantize, weights};

/// The most tokens that count as common. They are at most half of a vocabulary, too.
const COMMON_TOKENS: usize = 1 << 16;

/// All that an executor needs of a model. Kernels trust its parts to agree, so they are not open to change.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) circuit: Circuit,
    pub(crate) stages: Vec<Stage>,
    pub(crate) weights: Vec<Weight>,
    /// The tokens that both it and its drafter know, and those of them that are common.
    draft_tokens: [usize; 2],
    pub(crate) signature: Signature,
}

/// How a program's drafter is to be fed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drafter {
    /// It has keys and values of its own, so it takes every token at its position. A head for multi-token prediction
    /// needs the position before each row to have been taken by the model, or by the head as an output.
    WithCache,
    /// The same, but it also has windows or recurrent states, which cannot go back. So it takes drafted tokens only in
    /// tentative steps, each of which has all of the draft so far.
    WithState,
    /// It reads the model's. Its steps have a few rows: each the token to go on from, at the last position that the model
    /// has taken.
    Assistant,
}

impl Program {
    /// Builds a checkpoint's circuit and binds its weights, which stay mapped in their own formats unless `quantize`
    /// names one to convert the matrices of safetensors to.
    pub fn load(checkpoint: &Checkpoint, quantize: Option<Format>) -> Result<Self> {
        Outline::load(checkpoint, quantize)?.into_program()
    }

    /// The graph.
    pub fn circuit(&self) -> &Circuit {
        &self.circuit
    }

    /// The graph's nodes, fused, in the order to run them.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// The stages that a step runs. A drafter's follow the model's.
    pub(crate) fn stages_of(&self, kind: StepKind, has_outputs: bool) -> Range<usize> {
        let first = self.stages.partition_point(|stage| !self.circuit.is_drafting(stage.nodes[0]));
        match kind {
            StepKind::Plain | StepKind::Tentative => 0..first,
            StepKind::Draft { .. } if has_outputs => first..self.stages.len(),
            // Only its states are wanted. The hidden states that it stores are those of outputs.
            StepKind::Draft { .. } => {
                let has_state =
                    |stage: &Stage| !matches!(stage.kind, StageKind::Hidden(_)) && !stage.states().is_empty();
                first
                    ..self.stages[first..]
                        .iter()
                        .rposition(has_state)
                        .map_or(self.stages.len(), |last| first + last + 1)
            }
        }
    }

    /// What takes its steps that [draft](StepKind::Draft), if anything does.
    pub fn drafter(&self) -> Option<Drafter> {
        let drafter = match self.circuit.states_by_owner()[1] {
            [] => Drafter::Assistant,
            own if own.iter().all(|state| matches!(state, State::Full { .. } | State::Groups { .. })) => {
                Drafter::WithCache
            }
            _ => Drafter::WithState,
        };
        (!self.stages_of(StepKind::DRAFT, true).is_empty()).then_some(drafter)
    }

    /// The number of tokens that its drafter takes and gives logits for. A draft model may have less padding.
    pub fn draft_vocabulary(&self) -> usize {
        self.draft_tokens[0]
    }

    /// How many of the first tokens count as common. A tokenizer numbers its tokens roughly by falling frequency, and the
    /// product that gives their logits is most of a drafter's work.
    pub fn common_tokens(&self) -> usize {
        self.draft_tokens[1]
    }

    /// The logits that a step computes for an output. An embedding or a score takes their place.
    pub(crate) fn logit_count(&self, kind: StepKind) -> usize {
        match kind {
            StepKind::Plain | StepKind::Tentative => self.output_width(),
            StepKind::Draft { is_common, .. } => self.draft_tokens[usize::from(is_common)],
        }
    }

    /// The circuit's weights, by [`WeightIdx`].
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// The number of tokens that the model knows.
    pub fn vocabulary(&self) -> usize {
        self.circuit.vocabulary()
    }

    /// The numbers that [`Executor::logits`](crate::Executor::logits) gives for an output.
    pub fn output_width(&self) -> usize {
        self.signature.width
    }

    /// One weight.
    pub fn weight(&self, weight: WeightIdx) -> &Weight {
        &self.weights[weight.0]
    }

    /// The weights that hold a matrix for each routed expert.
    pub fn routed_weights(&self) -> Vec<WeightIdx> {
        let routed = |node: &Node| if let Op::ExpertMatMul(weight) = node.op { Some(weight) } else { None };
        let mut seen = HashSet::new();
        self.circuit.nodes().iter().filter_map(routed).filter(|&weight| seen.insert(weight)).collect()
    }

    /// The stages that look n-grams up, with their indices.
    pub(crate) fn ngram_stages(&self) -> impl Iterator<Item = (usize, &Ngrams)> {
        let stages = self.stages.iter().enumerate();
        stages.filter_map(
            |(index, stage)| if let StageKind::Ngrams(ngrams) = &stage.kind { Some((index, ngrams)) } else { None },
        )
    }

    /// What a step costs, with an arena for `rows` rows.
    pub fn report(&self, rows: usize) -> Report {
        let formats: Vec<_> = self.weights.iter().map(|weight| weight.format).collect();
        Report::new(&self.circuit, &self.stages, &formats, rows)
    }
}

/// A [`Program`] that is checked but not yet quantised: enough to show and plan it, at no cost.
#[derive(Clone, Debug)]
pub struct Outline {
    program: Program,
    /// The format that each weight is to have.
    formats: Vec<Format>,
    architecture: Architecture,
    quantize: Option<Format>,
    options: Options,
}

impl Outline {
    /// Does all that [`Program::load`] does, but the conversion.
    pub fn load(checkpoint: &Checkpoint, quantize: Option<Format>) -> Result<Self> {
        Self::load_with(checkpoint, quantize, Options::new())
    }

    /// The same, with the user's choices of the KV cache's format and of YaRN.
    pub fn load_with(checkpoint: &Checkpoint, quantize: Option<Format>, options: Options) -> Result<Self> {
        Self::load_as(&Architecture::named(checkpoint.architecture())?, checkpoint, quantize, options)
    }

    /// The same, under an architecture of the caller's.
    pub fn load_as(
        architecture: &Architecture,
        checkpoint: &Checkpoint,
        quantize: Option<Format>,
        options: Options,
    ) -> Result<Self> {
        match quantize {
            Some(format) if checkpoint.container() == Container::Gguf => return Err(Error::QuantizeGguf(format)),
            Some(format) if !Format::TARGETS.contains(&format) => return Err(Error::NoEncoder(format)),
            _ => {}
        }
        let circuit = architecture.load_with(&Metadata(checkpoint), options)?;
        let (program, formats) = bind(circuit, Vec::new(), checkpoint, quantize)?;
        Ok(Self { program, formats, architecture: architecture.clone(), quantize, options })
    }

    /// Whether a model of its architecture can have a head for multi-token prediction.
    pub fn takes_a_head(&self) -> bool {
        self.architecture.describes_a_head()
    }

    /// With such a head as its drafter, if there is one in its own `checkpoint`, or else in a `side` file.
    pub fn with_head(&self, checkpoint: &Checkpoint, side: Option<&Checkpoint>) -> Result<Option<Self>> {
        let source = side.map(Metadata);
        let circuit =
            self.architecture.load_with_head(&Metadata(checkpoint), source.as_ref().map(|it| it as _), self.options)?;
        circuit.map(|circuit| self.with_drafter(circuit, side.unwrap_or(checkpoint), self.quantize)).transpose()
    }

    /// With another model as its drafter. Their vocabularies may differ in length.
    pub fn with_draft_model(&self, draft: &Self, checkpoint: &Checkpoint) -> Result<Self> {
        let circuit = draft.architecture.load_as_drafter(&Metadata(checkpoint), draft.options, self.circuit())?;
        self.with_drafter(circuit, checkpoint, draft.quantize)
    }

    fn with_drafter(&self, circuit: Circuit, checkpoint: &Checkpoint, quantize: Option<Format>) -> Result<Self> {
        let (program, mut formats) = bind(circuit, self.program.weights.clone(), checkpoint, quantize)?;
        formats[..self.formats.len()].copy_from_slice(&self.formats);
        Ok(Self { program, formats, architecture: self.architecture.clone(), ..*self })
    }

    /// Takes the weights of the model that it is a drafter beside, so that those are not converted twice.
    pub fn share_weights(&mut self, model: &Program) {
        self.program.weights[..model.weights.len()].clone_from_slice(&model.weights);
    }

    /// The graph.
    pub fn circuit(&self) -> &Circuit {
        &self.program.circuit
    }

    /// What the graph takes and gives.
    pub fn signature(&self) -> Signature {
        self.program.signature
    }

    /// The graph's nodes, fused.
    pub fn stages(&self) -> &[Stage] {
        &self.program.stages
    }

    /// What a step will cost, with an arena for `rows` rows.
    pub fn report(&self, rows: usize) -> Report {
        Report::new(self.circuit(), self.stages(), &self.formats, rows)
    }

    /// The program, with each matrix that is to change format converted only when it is read. So it costs nothing
    /// to look at, and a matrix that is copied elsewhere is not also kept.
    pub fn unconverted(&self) -> Program {
        let mut program = self.program.clone();
        for (weight, &format) in program.weights.iter_mut().zip(&self.formats) {
            if weight.format != format {
                quantize::convert_when_read(weight, format);
            }
        }
        program
    }

    /// Converts the weights that are to change format, on all cores.
    pub fn into_program(mut self) -> Result<Program> {
        for (weight, format) in self.program.weights.iter_mut().zip(self.formats) {
            if weight.format != format {
                quantize::convert(weight, format)?;
            }
        }
        Ok(self.program)
    }
}

/// Fuses a circuit, and binds those of its weights that follow the ones given. Also gives the format that each is to have.
fn bind(
    circuit: Circuit,
    mut weights: Vec<Weight>,
    checkpoint: &Checkpoint,
    quantize: Option<Format>,
) -> Result<(Program, Vec<Format>)> {
    if let Some(edge) = circuit.edges().iter().find(|edge| edge.is_output && edge.binds.is_none()) {
        return Err(Error::UnboundOutput(edge.id.clone()));
    }
    let stages = fuse(&circuit)?;
    for weight in &circuit.weights()[weights.len()..] {
        weights.push(weights::bind(weight, checkpoint)?);
    }
    weights::check_given_experts(&circuit, &weights)?;
    let formats = quantize::formats(&circuit, &stages, &weights, quantize);
    let draft_tokens = draft_tokens(&circuit, &stages)?;
    Ok((Program { signature: circuit.signature(), circuit, stages, weights, draft_tokens }, formats))
}

/// Executors can leave out the last logits of a plain product, and of nothing else.
fn draft_tokens(circuit: &Circuit, stages: &[Stage]) -> Result<[usize; 2]> {
    let drafts_logits = |edge: EdgeIdx| {
        let edge = circuit.edge(edge);
        edge.binds.is_some() && edge.consumers.is_empty() && edge.producer.is_some_and(|node| circuit.is_drafting(node))
    };
    let can_cut = stages.iter().any(|stage| match &stage.kind {
        StageKind::Project(project) => {
            project.products.iter().any(|it| drafts_logits(it.output) && it.residual.is_none())
        }
        _ => false,
    });
    let [ours, theirs] = [0, circuit.nodes().len() - 1].map(|node| circuit.vocabulary_at(NodeIdx(node)));
    if ours != theirs && !can_cut {
        return Err(Error::Unsupported(
            "its vocabulary has another size, and no plain product makes its logits".into(),
        ));
    }
    let known = ours.min(theirs);
    let common = COMMON_TOKENS.min(known / 256 * 128);
    Ok([known, if can_cut && common > 0 { common } else { known }])
}

/// A checkpoint, as the circuit loader sees it.
struct Metadata<'a>(&'a Checkpoint);

impl Source for Metadata<'_> {
    fn container(&self) -> dwell_circuit::Container {
        match self.0.container() {
            Container::Gguf => dwell_circuit::Container::Gguf,
            Container::Safetensors => dwell_circuit::Container::Safetensors,
        }
    }

    fn value(&self, key: &str) -> Option<dwell_circuit::Value> {
        self.0.value(key).map(setting)
    }

    fn tensor_names(&self) -> Vec<String> {
        self.0.tensor_names().map(String::from).collect()
    }

    fn tensor_shape(&self, name: &str) -> Option<Vec<usize>> {
        self.0.tensor_shape(name).map(Vec::from)
    }

    fn integers(&self, name: &str) -> Option<Vec<u64>> {
        match self.0.value(name) {
            Some(list) => list.as_array()?.iter().map(|item| item.as_u64()).collect(),
            None => {
                let bytes = self.0.raw_tensor(name, "I64", 8)?;
                bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes).try_into().ok()).collect()
            }
        }
    }

    /// AutoGPTQ gave a bias to every layer that it quantised. Before a download all tensors read as zeros, so other
    /// models' biases are not looked at.
    fn is_neutral(&self, name: &str) -> bool {
        let is_zeros = |tensor: dwell_model::Tensor| tensor.values().iter().all(|&value| value == 0.0);
        name.ends_with(".bias")
            && self.0.value("quantization_config").is_some()
            && self.0.tensor(name).ok().flatten().is_some_and(is_zeros)
    }
}

fn setting(value: &Value) -> dwell_circuit::Value {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => dwell_circuit::Value::List(items.iter().map(|item| setting(&item)).collect()),
        other => other.as_f64().map_or(dwell_circuit::Value::Table, Into::into),
    }
}
