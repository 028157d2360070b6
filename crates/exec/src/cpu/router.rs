//! Chooses each row's experts.

use dwell_circuit::internal::Route;
use dwell_kernels::cpu;
use dwell_kernels::scalar::{self, Groups};

use super::inputs::vector;
use super::memory::Memory;
use super::table::Table;
use crate::Result;
use crate::activation::activation_kernel;

pub(super) struct Router {
    route: Route,
    logits: Table<f32>,
    given: Option<Table<f32>>,
    /// Zeros where the route has none.
    bias: Vec<f32>,
    /// For each expert, the last factor on its share.
    factors: Vec<f32>,
    pub(super) experts: Table<u32>,
    shares: Table<f32>,
}

impl Router {
    pub(super) fn new(memory: &Memory, route: Route) -> Result<Self> {
        let logits = memory.edge::<f32>(route.logits)?;
        let [bias, mut factors] = [(route.scoring.bias, 0.0), (route.scoring.factors, 1.0)]
            .map(|(weight, none)| weight.map_or(vec![none; logits.width()], |weight| vector(&memory.program, weight)));
        factors.iter_mut().for_each(|factor| *factor *= route.scoring.scale);
        let (experts, shares) = (memory.edge(route.experts)?, memory.edge(route.shares)?);
        let given = route.given.map(|edge| memory.edge(edge)).transpose()?;
        Ok(Router { route, logits, given, bias, factors, experts, shares })
    }

    pub(super) fn top_k(&self) -> usize {
        self.route.top_k
    }

    /// # Safety
    /// The stages that write its edges are over.
    pub(super) unsafe fn choose(&self, row: usize, experts: &mut [u32], shares: &mut [f32]) {
        // SAFETY: the caller rules out writers.
        let logits = unsafe { self.logits.rows(row..row + 1) };
        let groups = Groups { count: self.route.scoring.groups, top: self.route.scoring.top_groups };
        match self.route.scoring.function.map(activation_kernel) {
            Some(function) => {
                // SAFETY: as above.
                match self.given.as_ref().map(|given| unsafe { given.rows(row..row + 1) }) {
                    Some(given) => experts.iter_mut().zip(given).for_each(|(expert, &given)| *expert = given as u32),
                    None => cpu::choose_by_score(logits, function, &self.bias, groups, experts, shares),
                }
                scalar::share_by_score(logits, function, self.route.normalize, experts, shares);
            }
            None => cpu::choose_experts(logits, groups, self.route.normalize, experts, shares),
        }
        shares.iter_mut().zip(&*experts).for_each(|(share, &expert)| *share *= self.factors[expert as usize]);
    }

    /// Writes a row's experts and shares to their edges.
    ///
    /// # Safety
    /// Nothing else in this command uses that row of them.
    pub(super) unsafe fn publish(&self, row: usize) {
        let slots = 0..self.top_k();
        // SAFETY: an earlier stage wrote the logits, and the caller has the row to itself.
        unsafe { self.choose(row, self.experts.part_mut(row, slots.clone()), self.shares.part_mut(row, slots)) };
    }
}
