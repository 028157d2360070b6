//! A model's dims, scalars and flags, read as its architecture directs.

use std::collections::{BTreeMap, BTreeSet};

use crate::definition::{Definition, Fallback, Literal, Loop, Names, Setting, WeightEntry, pick};
use crate::expr::{evaluate, whole};
use crate::limits::{MAX_DIM, MAX_LAYERS};
use crate::{Container, Error, Options, Result, Source, Value};

pub(crate) struct Settings<'a> {
    pub(crate) definition: &'a Definition,
    pub(crate) container: Container,
    pub(crate) tensors: BTreeSet<String>,
    pub(crate) dims: BTreeMap<String, u64>,
    pub(crate) model: &'a dyn Source,
    pub(crate) options: Options,
    /// Scalars, and flags as 0 or 1.
    numbers: BTreeMap<&'a str, f64>,
    /// For each layer in the order in which they run: its number in the model's file, and its pass of the loop.
    order: Vec<(usize, usize)>,
    /// By layer, its own settings, which hide others of the same name.
    by_layer: Vec<BTreeMap<&'a str, f64>>,
    /// What GGUF keys start with.
    family: String,
    /// If the model's tensors are named as in a multimodal model: what their names would start with, and what they do.
    wrapped: Option<(&'a str, &'a str)>,
    /// What comes before that, in the names of all its tensors.
    prefix: &'a str,
}

impl<'a> Settings<'a> {
    pub(crate) fn read(definition: &'a Definition, model: &'a dyn Source, options: Options) -> Result<Self> {
        let tensors: BTreeSet<String> = model.tensor_names().into_iter().collect();
        let starts_some = |start: &str| tensors.iter().any(|name| name.starts_with(start));
        let prefix = definition.wrapper.as_ref().and_then(|wrapper| wrapper.prefix.as_deref());
        let prefix = prefix.filter(|prefix| starts_some(prefix)).unwrap_or_default();
        let wrapped = definition.wrapper.as_ref().and_then(|wrapper| {
            let (alone, others) = wrapper.tensors.split_first()?;
            let inside = others.iter().find(|inside| starts_some(&format!("{prefix}{inside}")))?;
            Some((alone.as_str(), inside.as_str()))
        });
        let mut this = Self {
            definition,
            container: model.container(),
            wrapped,
            prefix,
            tensors,
            dims: BTreeMap::new(),
            model,
            options,
            numbers: BTreeMap::from([("false", 0.0), ("true", 1.0)]),
            order: Vec::new(),
            by_layer: Vec::new(),
            family: match model.value("general.architecture") {
                Some(Value::Text(alias)) if definition.aliases.contains(&alias) => alias,
                _ => definition.name.clone(),
            },
        };
        if let Some(name) = ["layers", "vocabulary", "context"].iter().find(|&&dim| !definition.dims.contains_key(dim))
        {
            return Err(Error::Definition(format!("it lacks the dim {name}")));
        }
        this.settle(&definition.dims, |this, name, setting| {
            this.dim(name, setting).map(|value| _ = this.dims.insert(name.into(), value))
        })?;
        for (name, setting) in &definition.scalars {
            this.numbers.insert(name, this.positive(name, setting)?);
        }
        for (name, setting) in &definition.flags {
            this.numbers.insert(name, this.flag(name, setting)?.into());
        }
        this.check_refusals()?;
        if definition.rope.as_ref().is_some_and(|rope| rope.log_multiplier.is_some()) {
            this.numbers.insert("yarn_scale", super::rope::yarn_scale(&this)?);
        }
        this.order = this.unroll_loop()?;
        (0..this.layers()).try_for_each(|_| this.add_layer().map(drop))?;
        Ok(this)
    }

    fn unroll_loop(&self) -> Result<Vec<(usize, usize)>> {
        let layers = self.dims["layers"] as usize;
        let (start, end, passes) = match &self.definition.r#loop {
            Some(Loop { start, end, passes }) => {
                (self.count(start, None)?, self.size(end, None)?, self.size(passes, None)?)
            }
            None => (0, layers, 1),
        };
        if start >= end || end > layers || (passes - 1).saturating_mul(end - start) + layers > MAX_LAYERS as usize {
            let problem = format!(
                "runs layers {start} to {} of {layers} in {passes} passes, but needs layers that exist, and at most \
                 {MAX_LAYERS} in all",
                end - 1
            );
            return Err(Error::Setting { key: "loop".into(), problem });
        }
        let looped = (0..passes).flat_map(|pass| (start..end).map(move |layer| (layer, pass)));
        let once = |layer| (layer, 0);
        Ok((0..start).map(once).chain(looped).chain((end..layers).map(once)).collect())
    }

    /// The layers that a token goes through. Here a layer is numbered by its place among those.
    pub(crate) fn layers(&self) -> usize {
        self.order.len()
    }

    /// A layer's number in the model's file.
    pub(crate) fn stored_number(&self, layer: usize) -> usize {
        self.order
            .get(layer)
            .map_or_else(|| layer - self.layers() + self.dims["layers"] as usize, |&(number, _)| number)
    }

    /// Reads the settings of one more layer, and gives its number.
    pub(crate) fn add_layer(&mut self) -> Result<usize> {
        let layer = self.by_layer.len();
        self.by_layer.push(BTreeMap::new());
        self.settle(&self.definition.layer_settings, |this, name, setting| {
            this.of_layer(name, setting, layer).map(|value| _ = this.by_layer[layer].insert(name, value))
        })?;
        Ok(layer)
    }

    /// A default may read other settings, so each pass settles those that it can.
    fn settle(
        &mut self,
        settings: &'a BTreeMap<String, Setting>,
        read: impl Fn(&mut Self, &'a str, &Setting) -> Result<()>,
    ) -> Result<()> {
        let mut pending: Vec<_> = settings.iter().collect();
        while !pending.is_empty() {
            let (mut waiting, mut reason) = (Vec::new(), None);
            for &(name, setting) in &pending {
                match read(self, name, setting) {
                    Err(error @ Error::Expression { .. }) => {
                        waiting.push((name, setting));
                        reason = Some(error);
                    }
                    outcome => outcome?,
                }
            }
            match reason {
                Some(error) if waiting.len() == pending.len() => return Err(error),
                _ => pending = waiting,
            }
        }
        Ok(())
    }

    fn dim(&self, name: &str, setting: &Setting) -> Result<u64> {
        let limit = if matches!(name, "layers" | "draft_layers") { MAX_LAYERS } else { MAX_DIM };
        let (min, max) = (u64::from(!setting.optional), setting.max.map_or(limit, |max| max.min(limit)));
        let (key, value) = self.get(name, setting, None)?;
        let number = match value {
            Value::Number(number) => whole(number),
            Value::Flag(flag) if setting.is.is_some() => Some(flag.into()),
            _ => None,
        };
        number.filter(|number| (min..=max).contains(number)).ok_or_else(|| Error::Setting {
            key,
            problem: format!("is {value}, but must be a whole number from {min} to {max}"),
        })
    }

    pub(crate) fn positive(&self, name: &str, setting: &Setting) -> Result<f64> {
        match self.get(name, setting, None)? {
            (_, Value::Number(number)) if number > 0.0 && (number as f32).is_normal() => Ok(number),
            (_, Value::Number(0.0)) if setting.optional => Ok(0.0),
            (key, other) => Err(Error::Setting { key, problem: format!("is {other}, but must be a positive number") }),
        }
    }

    pub(crate) fn flag(&self, name: &str, setting: &Setting) -> Result<bool> {
        match self.get(name, setting, None)? {
            (_, Value::Flag(flag)) => Ok(flag),
            (key, other) => Err(Error::Setting { key, problem: format!("is {other}, not true or false") }),
        }
    }

    fn of_layer(&self, name: &str, setting: &Setting, layer: usize) -> Result<f64> {
        let max = setting.max.map_or(MAX_DIM, |max| max.min(MAX_DIM));
        match self.get(name, setting, Some(layer))? {
            (_, Value::Flag(flag)) => Ok(flag.into()),
            (_, Value::Number(number)) if whole(number).is_some_and(|number| number <= max) => Ok(number),
            (key, other) => {
                let problem = format!("is {other} for layer {layer}, but must be a whole number up to {max}");
                Err(Error::Setting { key, problem })
            }
        }
    }

    /// A setting's key and its value, or else its default. For a layer, a list gives that layer's item.
    fn get(&self, name: &str, setting: &Setting, layer: Option<usize>) -> Result<(String, Value)> {
        // A list may end with the model's own layers, and leave a head's to the default.
        let ends_early = |value: &Value| matches!(value, Value::List(items) if items.len() == self.layers() && layer == Some(items.len()));
        let stated = self.present(&setting.gguf, &setting.hf, layer).next();
        if let Some((key, mut value)) = stated.filter(|(_, value)| setting.default.is_none() || !ends_early(value)) {
            if let (Value::List(items), Some(layer)) = (&value, layer.map(|layer| self.stored_number(layer))) {
                // It is read anew for each layer, and needs only an item for each layer and each draft layer.
                if items.len() as u64 > 2 * MAX_LAYERS {
                    let problem = format!("has {} items, and the limit is {}", items.len(), 2 * MAX_LAYERS);
                    return Err(Error::Setting { key, problem });
                }
                let short = || Error::Setting { key: key.clone(), problem: format!("has no item for layer {layer}") };
                value = items.get(layer).ok_or_else(short)?.clone();
            }
            return Ok(match (value, &setting.is) {
                (Value::Text(text), Some(wanted)) => (key, Value::Flag(text == *wanted)),
                (value, _) => (key, value),
            });
        }
        let key = pick(self.container, &setting.gguf, &setting.hf).all().first();
        let key = key.map_or(name.into(), |key| self.key(key, layer));
        let literal = match &setting.default {
            Some(Fallback::Same(literal)) => literal,
            Some(Fallback::Each(each)) => each.of(self.container),
            None if setting.optional => &Literal::Number(0.0),
            None => return Err(Error::Setting { key, problem: "is missing".into() }),
        };
        Ok(match literal {
            Literal::Flag(flag) => (key, Value::Flag(*flag)),
            Literal::Number(number) => (key, Value::Number(*number)),
            Literal::Text(text) => (format!("{key} (by default {text})"), Value::Number(self.number(text, layer)?)),
        })
    }

    /// A key as the model spells it.
    pub(crate) fn key(&self, key: &str, layer: Option<usize>) -> String {
        self.numbered(&key.replace('*', &self.family), layer)
    }

    fn numbered(&self, name: &str, layer: Option<usize>) -> String {
        let number = layer.map_or(0, |layer| self.stored_number(layer)) as i64;
        name.replace("{layer}", &number.to_string()).replace("{layer-1}", &(number - 1).to_string())
    }

    /// A tensor's whole name. That of a layer's follows the layer's prefix, unless it starts with `/`.
    pub(crate) fn tensor_name(&self, name: &str, layer: Option<usize>) -> String {
        let name = match (name.strip_prefix('/'), layer) {
            (None, Some(number)) => {
                let head = self.definition.mtp.as_ref().filter(|_| number == self.layers());
                let prefix = head.and_then(|head| head.layer_prefix.as_ref()).unwrap_or(&self.definition.layer_prefix);
                self.key(prefix.of(self.container), layer) + name
            }
            (whole, _) => self.numbered(whole.unwrap_or(name), layer),
        };
        let wrapped = self.wrapped.and_then(|(alone, inside)| Some((inside, name.strip_prefix(alone)?)));
        let (start, rest) = wrapped.unwrap_or(("", &name));
        [self.prefix, start, rest].concat()
    }

    /// The entry that a node of `layer` calls `name`, and the layer again if the weight is that layer's own.
    pub(crate) fn weight_entry(&self, name: &str, layer: Option<usize>) -> Result<(&'a WeightEntry, Option<usize>)> {
        let own = layer.and_then(|_| Some((self.definition.layer_weights.get(name)?, layer)));
        let entry = own.or_else(|| Some((self.definition.weights.get(name)?, None)));
        entry.ok_or_else(|| Error::Definition(format!("it declares no weight {name}")))
    }

    /// A language model's own setting, or else that of the multimodal model around it.
    fn value(&self, key: &str) -> Option<Value> {
        let wrapper = self.definition.wrapper.as_ref().filter(|_| self.container == Container::Safetensors);
        let mut starts = wrapper.into_iter().flat_map(|wrapper| wrapper.settings.all());
        let inner = starts.find_map(|start| self.model.value(&format!("{start}{key}")));
        inner.or_else(|| self.model.value(key))
    }

    /// Those of the keys that the model has, with their values.
    pub(crate) fn present<'s>(
        &'s self,
        gguf: &'s Names,
        hf: &'s Names,
        layer: Option<usize>,
    ) -> impl Iterator<Item = (String, Value)> + 's {
        pick(self.container, gguf, hf).all().iter().filter_map(move |key| {
            let key = self.key(key, layer);
            let items =
                |key| self.value(key).map(|value| if let Value::List(items) = value { items } else { vec![value] });
            let value = match key.strip_suffix(')').and_then(|call| call.split_once('(')) {
                Some(("absent", tensor)) => Value::Flag(!self.tensors.contains(tensor)),
                Some(("width", tensor)) => Value::Number(*self.model.tensor_shape(tensor)?.last()? as f64),
                Some(("height", tensor)) => Value::Number(*self.model.tensor_shape(tensor)?.first()? as f64),
                Some(("count", end)) => {
                    Value::Number(self.tensors.iter().filter(|name| name.ends_with(end)).count() as f64)
                }
                Some(("len", list)) => Value::Number(items(list)?.len() as f64),
                Some(("first", list)) => items(list)?.into_iter().next()?,
                Some(("minus", inner)) => match self.value(inner)? {
                    Value::Number(number) => Value::Number(0.0 - number),
                    other => other,
                },
                Some(("max", list)) => items(list)?.into_iter().reduce(|most, item| match (&most, &item) {
                    (Value::Number(a), Value::Number(b)) if b > a => item,
                    _ => most,
                })?,
                _ => self.value(&key)?,
            };
            Some((key, value))
        })
    }

    fn check_refusals(&self) -> Result<()> {
        for (feature, refusal) in &self.definition.refuse {
            for (key, value) in self.present(&refusal.gguf, &refusal.hf, None) {
                let (verb, items) = match &value {
                    Value::List(items) => ("holds", items.as_slice()),
                    single => ("is", std::slice::from_ref(single)),
                };
                if let Some(item) = items.iter().find(|item| !refusal.unless.iter().any(|fine| self.equal(fine, item)))
                {
                    return Err(self.unsupported(feature, format!("{key} {verb} {item}")));
                }
            }
        }
        Ok(())
    }

    fn equal(&self, literal: &Literal, value: &Value) -> bool {
        match (literal, value) {
            (Literal::Flag(a), Value::Flag(b)) => a == b,
            (Literal::Number(a), Value::Number(b)) => a == b,
            (Literal::Text(a), Value::Text(b)) => a == b,
            (Literal::Text(expression), Value::Number(b)) => self.number(expression, None) == Ok(*b),
            _ => false,
        }
    }

    pub(crate) fn unsupported(&self, feature: &str, evidence: String) -> Error {
        Error::Unsupported { architecture: self.definition.name.clone(), feature: feature.into(), evidence }
    }

    /// Evaluates an expression over the dims, scalars and flags and, in a layer, its settings, `layer` and `pass`.
    pub(crate) fn number(&self, text: &str, layer: Option<usize>) -> Result<f64> {
        evaluate(text, &|name| {
            if let Some(weight) = name.strip_prefix("has(").and_then(|call| call.strip_suffix(')')) {
                let (entry, layer) = self.weight_entry(weight, layer).ok()?;
                return Some(self.spellings(entry, layer).any(|spelling| spelling.is_present(self)).into());
            }
            let own = layer.and_then(|layer| self.by_layer[layer].get(name).copied());
            let own = own.or(layer.filter(|_| name == "layer").map(|layer| self.stored_number(layer) as f64));
            let pass = layer.filter(|_| name == "pass").map(|layer| self.order.get(layer).map_or(0, |it| it.1) as f64);
            own.or_else(|| self.dims.get(name).map(|&dim| dim as f64))
                .or_else(|| self.numbers.get(name).copied())
                .or(pass)
        })
    }

    /// The value of a number, a flag or an expression.
    pub(crate) fn literal(&self, literal: &Literal, layer: Option<usize>) -> Result<f64> {
        match *literal {
            Literal::Flag(flag) => Ok(flag.into()),
            Literal::Number(number) => Ok(number),
            Literal::Text(ref text) => self.number(text, layer),
        }
    }

    /// Whether a condition is absent or true.
    pub(crate) fn holds(&self, condition: Option<&str>, layer: Option<usize>) -> Result<bool> {
        condition.map_or(Ok(true), |condition| Ok(self.number(condition, layer)? != 0.0))
    }

    /// Evaluates an expression to a size from 1 to [`MAX_DIM`].
    pub(crate) fn size(&self, text: &str, layer: Option<usize>) -> Result<usize> {
        self.at_least(1, text, layer)
    }

    /// The same, or 0.
    pub(crate) fn count(&self, text: &str, layer: Option<usize>) -> Result<usize> {
        self.at_least(0, text, layer)
    }

    fn at_least(&self, min: u64, text: &str, layer: Option<usize>) -> Result<usize> {
        let number = self.number(text.trim(), layer)?;
        whole(number).filter(|size| (min..=MAX_DIM).contains(size)).map(|size| size as usize).ok_or_else(|| {
            let problem = format!("is {number}, but must be a whole number from {min} to {MAX_DIM}");
            Error::Expression { text: text.trim().into(), problem }
        })
    }
}
