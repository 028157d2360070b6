//! Reads the arguments of one statement of an architecture file.

use crate::load::scope::Scope;
use crate::load::settings::Settings;
use crate::load::weights::Weights;
use crate::{Circuit, Error, Norm, Result, Rope, State, StateIdx, WeightIdx};

/// Turns arguments into an op's constants, and adds the state that the op keeps.
pub(crate) struct Arguments<'a, 'b> {
    pub(crate) settings: &'a Settings<'a>,
    pub(crate) weights: &'b mut Weights<'a>,
    pub(crate) circuit: &'b mut Circuit,
    pub(crate) scope: &'b Scope<'a>,
    /// The named arguments that have not been asked for.
    pub(crate) named: Vec<(&'a str, &'a str)>,
}

impl<'a> Arguments<'a, '_> {
    pub(super) fn option(&mut self, name: &str) -> Option<&'a str> {
        self.named.iter().position(|(other, _)| *other == name).map(|at| self.named.remove(at).1)
    }

    pub(super) fn number(&self, text: &'a str) -> Result<f32> {
        match self.settings.number(self.scope.text(text), self.scope.layer)? as f32 {
            number if number.is_finite() => Ok(number),
            number => Err(Error::Expression { text: text.into(), problem: format!("is {number}") }),
        }
    }

    pub(super) fn flag(&self, text: &'a str) -> Result<bool> {
        Ok(self.number(text)? != 0.0)
    }

    pub(super) fn optional_flag(&mut self, name: &str) -> Result<bool> {
        self.option(name).map_or(Ok(false), |flag| self.flag(flag))
    }

    pub(super) fn size(&self, text: &'a str) -> Result<usize> {
        self.settings.size(self.scope.text(text), self.scope.layer)
    }

    /// The same, or 0.
    pub(super) fn count(&self, text: &'a str) -> Result<usize> {
        self.settings.count(self.scope.text(text), self.scope.layer)
    }

    pub(super) fn weight(&mut self, name: &'a str) -> Result<WeightIdx> {
        self.weights.named(self.scope.text(name), self.scope.layer)
    }

    pub(super) fn optional_weight(&mut self, name: &str) -> Result<Option<WeightIdx>> {
        self.option(name).map(|weight| self.weight(weight)).transpose()
    }

    pub(super) fn add_state(&mut self, state: State) -> StateIdx {
        self.circuit.states.push(state);
        StateIdx(self.circuit.states.len() - 1)
    }

    pub(super) fn norm(&mut self, gains: &'a str, epsilon: &'a str) -> Result<Norm> {
        let weight = self.weight(gains)?;
        let run = self.option("run").map_or(Ok(self.weights.get(weight).columns), |run| self.size(run))?;
        Ok(Norm { weight, epsilon: self.number(epsilon)?, run })
    }

    pub(super) fn rope(&mut self) -> Result<Rope> {
        let rope = self.weights.rope(self.scope.layer)?;
        Ok(Rope { head_dim: self.option("head_dim").map_or(Ok(rope.head_dim), |dim| self.size(dim))?, ..rope })
    }
}
