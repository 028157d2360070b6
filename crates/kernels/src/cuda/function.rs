//! A device function with its constants, and the source of the thin kernel that calls it.

use std::fmt::Display;

use dwell_formats::Format;

use super::{Finish, InputShape, RouteShape, args, tables};

/// The text of a file in `cu/`.
macro_rules! cuda_file {
    ($name:literal) => {
        concat!("#line 1 \"", $name, "\"\n", include_str!(concat!("cu/", $name)))
    };
}
pub(super) use cuda_file;

macro_rules! files {
    ($($name:literal),*) => { &[$(cuda_file!($name)),*] };
}

/// Each file needs only those before it.
const FILES: &[&str] = files![
    "base.cuh",
    "activations.cuh",
    "formats.cuh",
    "slab.cuh",
    "repack.cuh",
    "embed.cuh",
    "route.cuh",
    "stream.cuh",
    "narrow.cuh",
    "gemm.cuh",
    "wide.cuh",
    "heads.cuh",
    "cache.cuh",
    "attend_split.cuh",
    "attend_tiled.cuh",
    "sample.cuh"
];

/// The other formats, with their tables, are left out of programs that do not name them: every constant in a program
/// takes room in its cubin, used or not.
const USUAL_FORMATS: [Format; 8] =
    [Format::F32, Format::F16, Format::BF16, Format::Q4_0, Format::Q8_0, Format::Q4K, Format::Q5K, Format::Q6K];
const OTHER_FORMATS: &[&str] = files!["rarer.cuh", "lookups.cuh"];

/// A device function, specialised.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    name: &'static str,
    args: &'static str,
    /// The members of the struct that the function takes as its template argument.
    members: String,
    warps: usize,
    shared_bytes: usize,
    /// What it needs besides [`FILES`].
    files: Vec<&'static str>,
    uses_io: bool,
}

impl Function {
    /// The function `name`, which takes an `Args`, for blocks of `warps` warps.
    pub(super) fn new<Args>(name: &'static str, warps: usize) -> Self {
        let args = std::any::type_name::<Args>().rsplit("::").next().unwrap_or_default();
        Self { name, args, members: String::new(), warps, shared_bytes: 0, files: Vec::new(), uses_io: false }
            .int("WARPS", warps)
    }

    /// Adds a text that only programs with such a function contain.
    pub(super) fn with_file(mut self, text: &'static str) -> Self {
        self.files.push(text);
        self
    }

    pub(super) fn with_io(self) -> Self {
        Self { uses_io: true, ..self }
    }

    /// Whether its [source](Self::source) must come after the text that defines `mk::Io`.
    pub fn uses_io(&self) -> bool {
        self.uses_io
    }

    pub(super) fn int(mut self, name: &str, value: usize) -> Self {
        self.members += &format!("  static constexpr int {name} = {value};\n");
        self
    }

    pub(super) fn flag(mut self, name: &str, value: bool) -> Self {
        self.members += &format!("  static constexpr bool {name} = {value};\n");
        self
    }

    /// A weight format's CUDA description has the name that the format displays.
    pub(super) fn alias(mut self, name: &str, value: impl Display) -> Self {
        self.members += &format!("  using {name} = {value};\n");
        self
    }

    /// The element type of an edge.
    pub(super) fn element(self, name: &str, format: Format) -> Self {
        self.alias(name, Self::element_type(format))
    }

    pub(super) fn element_type(format: Format) -> &'static str {
        if format == Format::F16 { "Half" } else { "float" }
    }

    pub(super) fn input(self, input: InputShape) -> Self {
        self.element("Input", input.format)
            .int("WIDTH", input.width)
            .flag("NORMED", input.normed)
            .flag("SELECTED", input.selected)
    }

    pub(super) fn route(self, route: RouteShape) -> Self {
        self.int("EXPERTS", route.experts)
            .int("TOP_K", route.top_k)
            .flag("NORMALIZE", route.normalize)
            .flag("SIGMOID", route.sigmoid)
            .flag("SCALED", route.scaled)
    }

    pub(super) fn finish(self, finish: Finish) -> Self {
        self.flag("BIASED", finish.biased).flag("CAPPED", finish.capped).flag("WEIGHTED", finish.weighted)
    }

    /// The compiler checks that this is enough.
    pub(super) fn shared(mut self, bytes: usize) -> Self {
        self.shared_bytes = bytes;
        self.int("SHARED_BYTES", bytes)
    }

    /// The name of the function and of its kernel.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The threads in a block.
    pub fn threads(&self) -> usize {
        self.warps * 32
    }

    /// The dynamic shared memory of a block, in bytes.
    pub fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    /// The name of the struct that it takes.
    pub(super) fn args(&self) -> &'static str {
        self.args
    }

    /// The struct that it takes as its template argument, under `name`.
    pub(super) fn constants(&self, name: &str) -> String {
        format!("struct {name} {{\n{}}};\n", self.members)
    }

    /// The text of every function, and of what these need.
    pub(super) fn library(functions: &[Function]) -> String {
        let mut files = FILES.to_vec();
        for file in functions.iter().flat_map(|function| &function.files) {
            if !files.contains(file) {
                files.push(file);
            }
        }
        let text = args::declarations() + &files.concat();
        let is_named = |format: &Format| functions.iter().any(|function| function.members.contains(format.name()));
        match Format::WEIGHTS.iter().filter(|format| !USUAL_FORMATS.contains(format)).any(is_named) {
            true => text + "#line 1 \"tables\"\n" + &tables::declarations() + &OTHER_FORMATS.concat(),
            false => text,
        }
    }

    /// A whole CUDA program, whose one kernel calls the function.
    pub fn source(&self) -> String {
        let Self { name, args, .. } = self;
        format!(
            "namespace dwell {{\n{}#line 1 \"constants\"\n{}}}\n\
             extern \"C\" __global__ __launch_bounds__({}, 1)\n\
             void {name}(const __grid_constant__ dwell::{args} args) {{ dwell::{name}<dwell::Constants>(args); }}\n",
            Self::library(std::slice::from_ref(self)),
            self.constants("Constants"),
            self.threads(),
        )
    }
}
