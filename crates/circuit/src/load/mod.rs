//! Unrolls an architecture's blocks into one model's graph.

pub(crate) mod drafter;
mod rope;
pub(crate) mod scope;
pub(crate) mod settings;
mod shapes;
pub(crate) mod statement;
mod tensor_spec;
pub(crate) mod weights;

use std::collections::HashMap;

use self::scope::Scope;
use self::settings::Settings;
use self::statement::{Declaration, Statement};
use self::weights::Weights;
use crate::definition::{Block, BufferName, Definition};
use crate::graph::Height;
use crate::limits::{Allowance, MAX_BLOCK_NODES, MAX_CALLS, MAX_DIM, MAX_TEXT_BYTES};
use crate::ops::{self, Arguments};
use crate::{Circuit, DimExpr, Edge, EdgeIdx, Error, Format, Node, NodeIdx, Options, Result, Source};

pub(crate) fn load(definition: &Definition, model: &dyn Source, options: Options) -> Result<Circuit> {
    let settings = read_settings(definition, model, options)?;
    let mut builder = Builder::new(&settings, empty_circuit(&settings)?);
    builder.model()?;
    let unused = builder.weights.refuse_unused();
    let circuit = builder.finish()?;
    unused.map(|()| circuit)
}

fn read_settings<'a>(definition: &'a Definition, model: &'a dyn Source, options: Options) -> Result<Settings<'a>> {
    if ![Format::F16, Format::Q8_0].contains(&options.kv_cache) {
        let format = options.kv_cache;
        return Err(Error::InvalidOption(format!("the KV cache cannot be in {format}\nhelp: use F16 or Q8_0")));
    }
    Settings::read(definition, model, options)
}

fn empty_circuit(settings: &Settings<'_>) -> Result<Circuit> {
    let mut dims = settings.dims.clone();
    if let Some(yarn) = settings.options.yarn {
        dims.insert("context".into(), rope::stretched_context(settings, yarn)?);
    }
    Ok(Circuit {
        architecture: settings.definition.name.clone(),
        dims,
        edges: Vec::new(),
        heights: Vec::new(),
        nodes: Vec::new(),
        weights: Vec::new(),
        states: Vec::new(),
        ngram_hashes: Vec::new(),
        drafter: None,
    })
}

/// The blocks of the first kind of layer whose condition holds.
fn blocks_of<'a>(settings: &Settings<'a>, layer: usize) -> Result<&'a [String]> {
    for kind in &settings.definition.layers {
        if settings.holds(kind.when.as_deref(), Some(layer))? {
            return Ok(&kind.blocks);
        }
    }
    Err(Error::Definition(format!("no kind of layer applies to layer {layer}")))
}

/// How many `else` in a row lead to an edge that `last.NAME` can still read. Every name of every block is tried.
const MAX_LAST_ALIASES: usize = 16;

struct Builder<'a> {
    settings: &'a Settings<'a>,
    weights: Weights<'a>,
    circuit: Circuit,
    by_id: HashMap<String, EdgeIdx>,
    /// For the id of each node that is left out, the id that stands in.
    aliases: HashMap<String, String>,
    blocks: usize,
    nodes: Allowance,
}

/// A block with its calls replaced by what they call, and without the statements whose conditions fail.
#[derive(Default)]
struct Unrolled<'a> {
    scopes: Vec<Scope<'a>>,
    /// Each with the number of its scope.
    statements: Vec<(usize, Statement<'a>)>,
}

impl<'a> Builder<'a> {
    /// One that adds to `circuit`.
    fn new(settings: &'a Settings<'a>, mut circuit: Circuit) -> Self {
        let weights = Weights::new(settings, std::mem::take(&mut circuit.weights));
        let (by_id, aliases) = Default::default();
        Self { settings, weights, circuit, by_id, aliases, blocks: 0, nodes: Allowance::NODES }
    }

    fn model(&mut self) -> Result<()> {
        self.block("embed", None)?;
        for layer in 0..self.settings.layers() {
            for block in blocks_of(self.settings, layer)? {
                self.block(block, Some(layer))?;
            }
        }
        self.block("head", None)
    }

    fn finish(self) -> Result<Circuit> {
        let mut circuit = Circuit { weights: self.weights.into_vec(), ..self.circuit };
        shapes::check(&mut circuit).map(|()| circuit)
    }

    fn named(&self, name: &str) -> Result<&'a Block> {
        self.settings.definition.blocks.get(name).ok_or_else(|| Error::Definition(format!("it has no block {name}")))
    }

    fn block(&mut self, name: &str, layer: Option<usize>) -> Result<()> {
        let mut unrolled = Unrolled::default();
        self.unroll(Scope::outermost(name, self.named(name)?, layer, self.blocks), &mut unrolled)?;
        self.blocks += 1;
        let Unrolled { scopes, statements } = unrolled;

        // Every edge is declared before any is read, so that nodes may be listed in any order.
        for (scope, statement) in &statements {
            statement.outputs.iter().try_for_each(|output| self.declare(&scopes[*scope], output))?;
        }
        let nodes = statements.iter().map(|(scope, statement)| self.node(&scopes[*scope], statement));
        let nodes = nodes.collect::<Result<_>>()?;
        self.append_in_order(nodes)?;

        for scope in &scopes {
            scope.block.spare.iter().try_for_each(|weight| self.weights.excuse(weight, layer))?;
            for output in &scope.block.outputs {
                let edge = self.edge(scope, &output.edge)?;
                let edge = &mut self.circuit.edges[edge.0];
                (edge.is_output, edge.binds) = (true, output.binds.map(BufferName::buffer));
            }
        }
        for (index, scope) in scopes.iter().enumerate() {
            let start = if index == 0 { "last" } else { "last.called" };
            let outputs = scope.block.nodes.iter().flat_map(|text| Statement::parse(text)).flat_map(|it| it.outputs);
            let found = |name| self.resolve(&scope.id(name), MAX_LAST_ALIASES);
            let named =
                Vec::from_iter(outputs.filter_map(|it| Some((format!("{start}.{}", it.name), found(it.name)?))));
            self.by_id.extend(named);
        }
        Ok(())
    }

    fn unroll(&mut self, scope: Scope<'a>, into: &mut Unrolled<'a>) -> Result<()> {
        let (number, block) = (into.scopes.len(), scope.block);
        into.scopes.push(scope);
        self.nodes.take(1 + block.nodes.len())?;
        for text in &block.nodes {
            let (statement, scope) = (Statement::parse(text)?, &into.scopes[number]);
            let (output, arguments) = (statement.outputs[0].name, &statement.arguments);
            let blame = |problem: &dyn std::fmt::Display| Error::edge(&scope.id(output), problem);
            if scope.id(output).len() > MAX_TEXT_BYTES {
                return Err(blame(&format_args!("its id is longer than {MAX_TEXT_BYTES} bytes")));
            }
            if !self.settings.holds(statement.condition, scope.layer).map_err(|error| blame(&error))? {
                self.aliases.extend(statement.otherwise.map(|other| (scope.id(output), scope.id(other))));
            } else if let Some(name) = statement.op.strip_prefix('@') {
                let callee = self.named(name)?;
                if callee.takes.len() != arguments.len() || statement.outputs.len() > 1 || !statement.named.is_empty() {
                    return Err(blame(&format_args!("{name} makes one edge of {}", callee.takes.join(", "))));
                }
                if into.scopes.len() == MAX_CALLS {
                    return Err(Error::Definition(format!(
                        "block {name} is called without end, or after {MAX_CALLS} others"
                    )));
                }
                self.unroll(scope.call(callee, arguments, output), into)?;
            } else if into.statements.len() == MAX_BLOCK_NODES {
                return Err(blame(&format_args!("its block comes to more than {MAX_BLOCK_NODES} nodes")));
            } else {
                into.statements.push((number, statement));
            }
        }
        Ok(())
    }

    fn declare(&mut self, scope: &Scope<'_>, declared: &Declaration<'_>) -> Result<()> {
        let id = scope.id(declared.name);
        if self.by_id.insert(id.clone(), EdgeIdx(self.circuit.edges.len())).is_some() {
            return Err(Error::edge(&id, "it has two producers"));
        }
        let blame = |error| Error::edge(&id, error);
        let rows: DimExpr = declared.rows.parse().map_err(blame)?;
        let dim: DimExpr = declared.dim.parse().map_err(blame)?;
        let dim_value = self.settings.size(declared.dim, scope.layer).map_err(blame)? as u64;
        let rows_at = |n| rows.eval(|name| if name == "n" { Some(n) } else { self.settings.dims.get(name).copied() });
        let per_row = rows_at(1).map_err(blame)?;
        if !(1..=MAX_DIM).contains(&per_row) || [2, 3, 1009].iter().any(|&n| rows_at(n) != Ok(n * per_row)) {
            return Err(Error::edge(&id, format!("its rows, `{rows}`, are not a multiple of n")));
        }
        self.circuit.heights.push(Height { per_row: per_row as usize, selected: false });
        self.circuit.edges.push(Edge {
            id,
            format: Format::F32,
            rows,
            dim,
            dim_value,
            producer: None,
            consumers: Vec::new(),
            is_output: false,
            binds: None,
        });
        Ok(())
    }

    fn edge(&self, scope: &Scope<'_>, name: &str) -> Result<EdgeIdx> {
        let id = scope.id(name);
        self.resolve(&id, self.aliases.len()).ok_or_else(|| Error::edge(&id, "it has no producer"))
    }

    /// Through at most so many aliases, since they may form a cycle.
    fn resolve(&self, id: &str, aliases: usize) -> Option<EdgeIdx> {
        let names = std::iter::successors(Some(id), |id| self.aliases.get(*id).map(String::as_str));
        names.take(aliases + 1).find_map(|id| self.by_id.get(id).copied())
    }

    fn node(&mut self, scope: &Scope<'a>, statement: &Statement<'a>) -> Result<Node> {
        let id = scope.id(statement.outputs[0].name);
        let Self { settings, weights, circuit, .. } = self;
        let args = Arguments { settings, weights, circuit, scope, named: statement.named.clone() };
        let (op, inputs) = ops::read(args, statement).map_err(|error| match error {
            Error::Definition(problem) => Error::edge(&id, problem),
            Error::Expression { .. } => Error::edge(&id, error),
            other => other,
        })?;
        let inputs = inputs.iter().map(|name| self.edge(scope, name));
        let outputs = statement.outputs.iter().map(|output| self.edge(scope, output.name));
        Ok(Node {
            op,
            inputs: inputs.collect::<Result<_>>()?,
            outputs: outputs.collect::<Result<_>>()?,
            layer: scope.layer,
        })
    }

    /// Appends a block's nodes, each after its inputs' producers and otherwise as listed.
    fn append_in_order(&mut self, mut waiting: Vec<Node>) -> Result<()> {
        let Circuit { edges, nodes, .. } = &mut self.circuit;
        while !waiting.is_empty() {
            let blocker = |node: &Node| node.inputs.iter().copied().find(|input| edges[input.0].producer.is_none());
            let Some(ready) = waiting.iter().position(|node| blocker(node).is_none()) else {
                // Walking back for as many steps as there are nodes ends inside the cycle, not merely after it.
                let back = |edge| waiting.iter().find(|node| node.outputs.contains(&edge)).and_then(blocker);
                let edge = waiting.iter().fold(waiting[0].outputs[0], |edge, _| back(edge).unwrap_or(edge));
                return Err(Error::edge(&edges[edge.0].id, "it is part of a cycle"));
            };
            let (node, index) = (waiting.remove(ready), NodeIdx(nodes.len()));
            for input in &node.inputs {
                if edges[input.0].consumers.last() != Some(&index) {
                    edges[input.0].consumers.push(index);
                }
            }
            for output in &node.outputs {
                edges[output.0].producer = Some(index);
            }
            nodes.push(node);
        }
        Ok(())
    }
}
