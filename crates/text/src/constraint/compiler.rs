//! Compiles a request's grammar, relaxing the schemas of non-strict tools where they cannot be enforced.

use super::budget::Budget;
use super::normalise::Relax;
use super::spec::{GrammarSpec, ToolSpec, is_strict};
use super::stages::{Compiled, Stages};
use super::{grammar, schema};
use crate::chat::ReplyFormat;
use crate::error::{Error, Result};
use crate::syntax::{PromptEnd, ReplySyntax};
use crate::tokenizer::Tokenizer;

/// If the tools fail to compile together, they are compiled one by one to find the cause, up to this much work.
const MAX_WORK_ALONE: usize = 2_000_000;
/// The work of compiling even the smallest grammar, and its first mask.
const BASE_WORK: usize = 2000;

type Attempt<T> = std::result::Result<T, String>;

pub(super) struct Compiler<'a> {
    pub(super) spec: &'a GrammarSpec<'a>,
    pub(super) syntax: &'a ReplySyntax,
    pub(super) prompt_end: PromptEnd,
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) stages: &'a Stages<'a>,
    /// The work of all attempts so far.
    pub(super) spent: usize,
}

impl Compiler<'_> {
    pub(super) fn compile(mut self) -> Result<Compiled> {
        let spec = self.spec;
        let mut tools: Vec<_> = spec.tools.iter().map(|&function| ToolSpec { function, schema: None }).collect();
        let is_enforced = |tool: &ToolSpec| spec.must_call || is_strict(tool.function);
        for tool in tools.iter_mut().filter(|tool| is_enforced(tool)) {
            self.set_schema(tool, Relax::Nothing).or_else(|cause| self.relax(tool, cause))?;
        }
        let mut outcome = self.matcher(spec, &tools);
        if outcome.is_err() && tools.iter().any(|tool| tool.schema.is_some()) {
            let limit = self.spent + MAX_WORK_ALONE;
            for tool in tools.iter_mut().filter(|tool| tool.schema.is_some()) {
                if self.spent < limit {
                    self.compile_alone(tool).or_else(|cause| self.relax(tool, cause))?;
                }
            }
            outcome = self.matcher(spec, &tools).or_else(|_| {
                tools.iter_mut().filter(|tool| !is_strict(tool.function)).for_each(|tool| tool.schema = None);
                self.matcher(spec, &tools)
            });
        }
        let what = match spec.answer {
            ReplyFormat::Schema(_) if !spec.must_call => "the reply's schema",
            ReplyFormat::Grammar(_) if !spec.must_call => "the grammar",
            ReplyFormat::Regex(_) if !spec.must_call => "the regex",
            ReplyFormat::Choice(_) if !spec.must_call => "the list of choices",
            _ => "the set of tools",
        };
        outcome.map_err(|cause| Error::Schema { what: what.into(), cause })
    }

    /// Drops the parts of the tool's schema that cannot be enforced, or all of it if that does not help.
    fn relax(&mut self, tool: &mut ToolSpec, cause: String) -> Result<()> {
        if is_strict(tool.function) {
            return Err(Error::Schema {
                what: format!("the schema of the strict tool {}", tool.function["name"]),
                cause,
            });
        }
        let compiles = |relax| {
            self.spent <= MAX_WORK_ALONE && self.set_schema(tool, relax).and_then(|()| self.compile_alone(tool)).is_ok()
        };
        if ![Relax::Keywords, Relax::Properties].into_iter().any(compiles) {
            tool.schema = None;
        }
        Ok(())
    }

    fn set_schema(&mut self, tool: &mut ToolSpec, relax: Relax) -> Attempt<()> {
        if self.spent > 2 * MAX_WORK_ALONE {
            return Err("the tools would take too long to compile".into());
        }
        let parameters = &tool.function["parameters"];
        tool.schema = Some(self.attempt(|budget| schema::prepare(parameters, relax, budget))?);
        Ok(())
    }

    fn compile_alone(&mut self, tool: &ToolSpec) -> Attempt<()> {
        let call = GrammarSpec { answer: &ReplyFormat::Text, tools: Vec::new(), must_call: true, ..*self.spec };
        self.matcher(&call, std::slice::from_ref(tool)).map(drop)
    }

    fn matcher(&mut self, spec: &GrammarSpec, tools: &[ToolSpec]) -> Attempt<Compiled> {
        let Self { syntax, prompt_end, tokenizer, stages, .. } = *self;
        self.attempt(|budget| {
            budget.spend(BASE_WORK)?;
            stages.matcher(grammar::write(spec, tools, syntax, prompt_end, tokenizer, budget)?, budget)
        })
    }

    fn attempt<T>(&mut self, work: impl FnOnce(&Budget) -> Attempt<T>) -> Attempt<T> {
        let budget = Budget::new(self.spec.cancel);
        let outcome = work(&budget);
        self.spent += budget.spent();
        outcome
    }
}
