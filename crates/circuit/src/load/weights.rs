//! Finds the tensors behind each weight that a node reads.

use std::collections::{HashMap, HashSet};

use super::rope;
use super::settings::Settings;
use super::tensor_spec::TensorSpec;
use crate::definition::{Each, PairingName, RopeSettings, WeightEntry, pick};
use crate::limits::Allowance;
use crate::{Container, Error, Origin, Pairing, Part, Result, Rope, Selection, Transform, Weight, WeightIdx};

const ROPE: &str = "rope.frequencies";

pub(crate) struct Weights<'a> {
    settings: &'a Settings<'a>,
    all: Vec<Weight>,
    by_id: HashMap<String, WeightIdx>,
    frequencies: Vec<WeightIdx>,
    /// Each that has been made, with the settings that it is of.
    ropes: Vec<(&'a RopeSettings, Rope)>,
    /// The tensors that are accounted for.
    used: HashSet<String>,
    matrices: Allowance,
    numbers: Allowance,
}

impl<'a> Weights<'a> {
    /// `earlier` are another model's, which come first.
    pub(crate) fn new(settings: &'a Settings<'a>, earlier: Vec<Weight>) -> Self {
        Self {
            settings,
            all: earlier,
            by_id: HashMap::new(),
            frequencies: Vec::new(),
            ropes: Vec::new(),
            used: HashSet::new(),
            matrices: Allowance::MATRICES,
            numbers: Allowance::NUMBERS,
        }
    }

    pub(crate) fn get(&self, weight: WeightIdx) -> &Weight {
        &self.all[weight.0]
    }

    /// The weight that a node of `layer` calls `name`.
    pub(crate) fn named(&mut self, name: &str, layer: Option<usize>) -> Result<WeightIdx> {
        match self.settings.weight_entry(name, layer)? {
            (entry, Some(layer)) => {
                self.bind(format!("l{}.{name}", self.settings.stored_number(layer)), entry, Some(layer))
            }
            (WeightEntry { tie: Some(tie), .. }, None) if self.settings.number(&tie.when, None)? != 0.0 => {
                // Some tied models carry a second copy.
                self.excuse(name, None)?;
                self.bind(tie.to.clone(), self.stored_entry(&tie.to)?, None)
            }
            (_, None) => self.bind(name.into(), self.stored_entry(name)?, None),
        }
    }

    /// The entry under which the model stores its weight `name`. Tied weights may be stored under either's name.
    fn stored_entry(&self, name: &str) -> Result<&'a WeightEntry> {
        let settings = self.settings;
        let is_stored = |entry| settings.spellings(entry, None).any(|spelling| spelling.is_present(settings));
        let own = settings.weight_entry(name, None)?.0;
        for entry in settings.definition.weights.values().filter(|&entry| !is_stored(own) && is_stored(entry)) {
            if let Some(tie) = entry.tie.as_ref().filter(|tie| tie.to == name)
                && settings.holds(Some(&tie.when), None)?
            {
                return Ok(entry);
            }
        }
        Ok(own)
    }

    /// Lets the model have a weight that no node reads.
    pub(crate) fn excuse(&mut self, name: &str, layer: Option<usize>) -> Result<()> {
        let (entry, layer) = self.settings.weight_entry(name, layer)?;
        self.used.extend(self.settings.spellings(entry, layer).map(|spelling| spelling.tensor(0)));
        Ok(())
    }

    /// A list of whole numbers, from a GGUF key or a layer's safetensors tensor, and its name.
    pub(crate) fn integers(&mut self, names: &Each<String>, layer: Option<usize>) -> Result<(String, Vec<u64>)> {
        let (settings, name) = (self.settings, names.of(self.settings.container));
        let key = match settings.container {
            Container::Gguf => settings.key(name, layer),
            Container::Safetensors => settings.tensor_name(name, layer),
        };
        self.used.insert(key.clone());
        match settings.model.integers(&key) {
            Some(integers) => self.numbers.take(integers.len()).map(|()| (key, integers)),
            None => Err(Error::Setting { key, problem: "is missing, or is not a list of whole numbers".into() }),
        }
    }

    /// A layer's rotary embedding. Layers with the same frequencies share one weight.
    pub(crate) fn rope(&mut self, layer: Option<usize>) -> Result<Rope> {
        let settings = self.settings;
        let entry = rope::entry(settings, layer)?;
        let head_dim = settings.size(&entry.dim, layer)?;
        let made = self.ropes.iter().find(|(other, rope)| std::ptr::eq(*other, entry) && rope.head_dim == head_dim);
        if let Some(&(_, rope)) = made {
            return Ok(rope);
        }
        self.numbers.take(head_dim / 2)?;
        let pairing = match entry.pairing.of(settings.container) {
            PairingName::Adjacent => Pairing::Adjacent,
            PairingName::Halves => Pairing::Halves,
        };
        let rope::Turns { frequencies: values, magnitude, divisors } = rope::turns(settings, entry, head_dim)?;
        let frequencies = self.frequencies(values, divisors)?;
        let rope = Rope { frequencies, pairing, head_dim, magnitude, offset: 0 };
        self.ropes.push((entry, rope));
        Ok(rope)
    }

    /// The weight with these frequencies.
    pub(crate) fn frequencies(&mut self, values: Vec<f32>, divisors: Option<String>) -> Result<WeightIdx> {
        self.used.extend(divisors.clone());
        let (columns, origin) = (values.len(), Origin::Computed { values, divisors });
        if let Some(known) = self.frequencies.iter().copied().find(|&known| self.get(known).origin == origin) {
            return Ok(known);
        }
        self.numbers.take(columns)?;
        let id = if self.frequencies.is_empty() { ROPE.into() } else { format!("{ROPE}.{}", self.frequencies.len()) };
        let weight = self.push(Weight { id, experts: None, rows: 1, columns, is_vector: true, exact: true, origin });
        self.frequencies.push(weight);
        Ok(weight)
    }

    fn bind(&mut self, id: String, entry: &WeightEntry, layer: Option<usize>) -> Result<WeightIdx> {
        if let Some(&known) = self.by_id.get(&id) {
            return Ok(known);
        }
        let settings = self.settings;
        let spelling = || {
            let found = settings.spellings(entry, layer).find(|spelling| spelling.is_present(settings));
            found.or_else(|| settings.spellings(entry, layer).next()).ok_or(Error::MissingTensor(format!("for {id}")))
        };
        if let Some(columns) = entry.shape.strip_prefix("any,") {
            let (spelling, columns) = (spelling()?, settings.size(columns, layer)?);
            return self.bind_table(id, &spelling, columns);
        }
        let shape = entry.shape.split(',').map(|size| settings.size(size, layer)).collect::<Result<Vec<_>>>()?;
        let is_vector = shape.len() == 1 || entry.vectors;
        let (experts, rows, columns) = match shape[..] {
            [columns] => (None, 1, columns),
            [rows, columns] => (None, rows, columns),
            [experts, rows, columns] if !is_vector => (Some(experts), rows, columns),
            _ => return Err(Error::Definition(format!("weight {id} has too many dimensions"))),
        };
        self.matrices.take(experts.unwrap_or(1))?;
        let fill = entry.fill.as_ref().map(|fill| settings.literal(fill, layer)).transpose()?;
        let origin = match fill.map(|fill| fill as f32) {
            Some(fill) if shape.len() == 1 && fill.is_finite() => {
                self.numbers.take(columns)?;
                Origin::Computed { values: vec![fill; columns], divisors: None }
            }
            Some(_) => {
                return Err(Error::Definition(format!("weight {id} must be a vector, filled with a finite number")));
            }
            None => {
                let (spelling, axis) = (spelling()?, shape.len() - if is_vector { 1 } else { 2 });
                let (mut shape, mut count) = (spelling.picked_shape(&shape), experts.unwrap_or(1));
                if let Some(stacked) = spelling.stacked() {
                    if !is_vector || !shape[0].is_multiple_of(stacked.len()) {
                        return Err(Error::Definition(format!("weight {id} must be vectors, in equal parts")));
                    }
                    (shape[0], count) = (shape[0] / stacked.len(), stacked.len());
                }
                let pick = spelling.pick(settings, shape[axis], layer)?;
                let parts = (0..count).map(|index| self.found(spelling.part(index, &shape, axis, &pick)));
                Origin::Tensors(parts.collect::<Result<_>>()?)
            }
        };
        Ok(self.push(Weight { id, experts, rows, columns, is_vector, exact: entry.exact || is_vector, origin }))
    }

    /// A table whose height only its tensors tell, and which may be in shards.
    fn bind_table(&mut self, id: String, spelling: &TensorSpec<'_>, columns: usize) -> Result<WeightIdx> {
        let mut parts = Vec::new();
        while parts.is_empty() || spelling.is_sharded() && self.settings.tensors.contains(&spelling.tensor(parts.len()))
        {
            self.matrices.take(1)?;
            let tensor = spelling.tensor(parts.len());
            let rows = self.settings.model.tensor_shape(&tensor).and_then(|shape| shape.first().copied()).unwrap_or(1);
            let (shape, pick) = (vec![rows, columns], Selection::all(rows));
            parts.push(self.found(Part { tensor, shape, first_row: 0, pick, reading: Transform::Plain })?);
        }
        let (rows, origin) =
            (parts.iter().map(|part| part.shape[0]).fold(0, usize::saturating_add), Origin::Tensors(parts));
        Ok(self.push(Weight { id, experts: None, rows, columns, is_vector: false, exact: true, origin }))
    }

    fn found(&mut self, part: Part) -> Result<Part> {
        for tensor in part.reading.tensors(&part.tensor) {
            if !self.settings.tensors.contains(&tensor) {
                return Err(Error::MissingTensor(tensor));
            }
            self.used.insert(tensor);
        }
        Ok(part)
    }

    fn push(&mut self, weight: Weight) -> WeightIdx {
        let index = WeightIdx(self.all.len());
        self.by_id.insert(weight.id.clone(), index);
        self.all.push(weight);
        index
    }

    /// A tensor that no node reads is a part of the model that the circuit would leave out.
    pub(crate) fn refuse_unused(&self) -> Result<()> {
        let Settings { definition, container, dims, .. } = self.settings;
        // Layers after the last predict further tokens, for speculative decoding.
        let drafts = 0..dims.get("draft_layers").map_or(0, |&count| count as usize);
        let drafts = drafts.map(|draft| self.settings.tensor_name("*", Some(self.settings.layers() + draft)));
        let listed = pick(*container, &definition.ignored_tensors.gguf, &definition.ignored_tensors.hf).all();
        let ignored: Vec<_> = listed.iter().cloned().chain(drafts).collect();
        let matches = |name: &str, pattern: &str| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => name == pattern,
        };
        let unused = |name: &&String| !self.used.contains(*name) && !ignored.iter().any(|other| matches(name, other));
        match self.settings.tensors.iter().filter(unused).find(|name| !self.settings.model.is_neutral(name)) {
            Some(name) => {
                let feature = if name.ends_with("bias") { "biases" } else { "extra tensors" };
                Err(self.settings.unsupported(feature, format!("no node reads {}", name.escape_debug())))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn into_vec(self) -> Vec<Weight> {
        self.all
    }
}
