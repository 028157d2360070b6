//! A device function with its constants, and the source of the thin kernel that calls it.

use std::fmt::{Display, Write};
use std::hash::{Hash, Hasher};

use dwell_formats::Format;

use super::tables;
use crate::gpu::header::Header;
use crate::gpu::{self, Target};

/// What every program is compiled with.
pub const OPTIONS: [&str; 5] = [
    "--std=c++17",
    "--device-as-default-execution-space",
    // A stage then rounds alike in a kernel of its own and in the megakernel.
    "--fmad=false",
    // NVVM's default way of inferring address spaces never finishes on some of these kernels, in NVRTC 12.8 and 13.0.
    // These two choose its other way. NVVM ignores a switch that it lacks.
    "-Xnvvm=-Xopt",
    "-Xnvvm=-mem-space-alg=1",
];

/// The warps in a block of the megakernel, and so of every function that it can call.
pub const WARPS: usize = 16;

/// The texts of files in `cu/`.
macro_rules! files {
    ($($name:literal),*) => { &[$(concat!("#line 1 \"", $name, "\"\n", include_str!(concat!("cu/", $name)))),*] };
}
pub(super) use files;

/// The source of some functions. A program holds only the modules that its functions need.
#[derive(Debug)]
pub(super) struct Module {
    pub(super) needs: &'static [&'static Module],
    pub(super) headers: &'static [Header],
    /// Each needs only those before it.
    pub(super) files: &'static [&'static str],
}

const TYPES: &str = "using u8 = unsigned char;\nusing u16 = unsigned short;\nusing u32 = unsigned;\nusing i32 = int;\n\
                     using u64 = unsigned long long;\nusing f32 = float;\nusing Address = u64;\n";

static BASE: Module =
    Module { needs: &[], headers: &[gpu::HEADER], files: files!["base.cuh", "activations.cuh", "wgmma.cuh"] };

impl PartialEq for Module {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Module {}

impl Hash for Module {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

impl Module {
    /// Its function `name`, which takes an `Args`, for blocks of `warps` warps.
    pub(super) fn function<Args>(&'static self, name: &'static str, warps: usize) -> Function {
        let args = std::any::type_name::<Args>().rsplit("::").next().unwrap_or_default();
        Function {
            module: self,
            name,
            args,
            members: String::new(),
            warps,
            shared_bytes: 0,
            blocks: 1,
            start: Start::AfterWait,
            triggers_first: false,
            uses_io: false,
        }
        .int("WARPS", warps)
    }

    /// Appends what it needs and then itself, unless they are `written`.
    fn write(&'static self, written: &mut Vec<&'static Self>, text: &mut String) -> std::fmt::Result {
        if written.contains(&self) {
            return Ok(());
        }
        written.push(self);
        self.needs.iter().try_for_each(|module| module.write(written, text))?;
        for Header { constants, structs } in self.headers {
            for (name, kind, value) in *constants {
                writeln!(text, "[[maybe_unused]] constexpr {kind} {name} = {value}u;")?;
            }
            for declared in *structs {
                writeln!(text, "struct {} {{", declared.name)?;
                for (field, kind, len) in declared.fields {
                    writeln!(text, "  {kind} {field}{};", len.map_or(String::new(), |len| format!("[{len}]")))?;
                }
                writeln!(text, "}};\nstatic_assert(sizeof({}) == {});", declared.name, declared.size)?;
            }
        }
        self.files.iter().try_for_each(|file| text.write_str(file))
    }
}

/// The other formats, with their tables, are left out of programs that do not name them: every constant in a program
/// takes room in its cubin, used or not.
const USUAL_FORMATS: [Format; 8] =
    [Format::F32, Format::F16, Format::BF16, Format::Q4_0, Format::Q8_0, Format::Q4K, Format::Q5K, Format::Q6K];
const OTHER_FORMATS: &[&str] = files!["extra_quants.cuh", "lut_quants.cuh", "minifloats.cuh", "int4.cuh"];

/// A device function, specialised.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    name: &'static str,
    args: &'static str,
    /// The members of the struct that the function takes as its template argument.
    members: String,
    warps: usize,
    shared_bytes: usize,
    /// The blocks that a multiprocessor must have registers for.
    blocks: usize,
    start: Start,
    triggers_first: bool,
    module: &'static Module,
    uses_io: bool,
}

/// How a kernel follows the one before it, where there is programmatic dependent launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Start {
    /// It overlaps neither that one nor the next, so any later kernel may read its results from the start.
    Alone,
    /// It is launched early, and waits before the function is called.
    AfterWait,
    /// The function itself waits, once it has done all that needs no edge.
    Early,
}

pub(super) fn has_wgmma(target: Target) -> bool {
    target.generation == 90
}

/// Whether GEMMs round activations to int8. On a GeForce card, int8 `mma` is four times as fast as that of halves with
/// F32 sums. On a data-centre card it is twice as fast, which the scaling of its results uses up.
pub fn prefers_int8(target: Target) -> bool {
    matches!(target.generation, 86..=89 | 120..)
}

impl Function {
    pub(super) fn with_io(self) -> Self {
        Self { uses_io: true, ..self }
    }

    pub(super) fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// For a short kernel: it lets the next one launch at once, and not only after its own wait. So the next must wait
    /// before it reads what the kernel before this one writes.
    pub(super) fn triggers_first(self) -> Self {
        Self { triggers_first: true, ..self }
    }

    pub(super) fn blocks_per_processor(self, blocks: usize) -> Self {
        Self { blocks, ..self }
    }

    /// Whether its kernel is to have programmatic dependent launch.
    pub fn has_dependent_launch(&self, target: Target) -> bool {
        target.generation >= 90 && self.start != Start::Alone
    }

    /// Whether it must be compiled for an architecture-specific target, such as `sm_90a`.
    pub fn is_architecture_specific(&self) -> bool {
        self.members.contains("WGMMA = true")
    }

    /// Whether its [source](Self::source) must come after the text that defines `mk::Io`.
    pub fn uses_io(&self) -> bool {
        self.uses_io
    }

    pub(super) fn int(mut self, name: &str, value: impl Display) -> Self {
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

    /// The text of every function, of what these need, and of one more module.
    pub(super) fn library(functions: &[Function], last: Option<&'static Module>, start: Start) -> String {
        let (overlaps, early) = (start != Start::Alone, start == Start::Early);
        let mut text =
            format!("{TYPES}[[maybe_unused]] constexpr bool DEPENDENT_LAUNCH = {overlaps}, STARTS_EARLY = {early};\n");
        text += &format!("constexpr bool OPAQUE = {};\n", functions.iter().all(|function| function.warps == WARPS));
        let mut written = Vec::new();
        for module in [&BASE].into_iter().chain(functions.iter().map(|function| function.module)).chain(last) {
            module.write(&mut written, &mut text).expect("a string takes any text");
        }
        let is_named = |format: Format| functions.iter().any(|function| function.members.contains(format.name()));
        match Format::WEIGHTS.into_iter().filter(|format| !USUAL_FORMATS.contains(format)).any(is_named) {
            true => text + "#line 1 \"tables\"\n" + &tables::declarations() + &OTHER_FORMATS.concat(),
            false => text,
        }
    }

    /// A whole CUDA program, whose one kernel calls the function.
    pub fn source(&self, target: Target) -> String {
        let Self { name, args, blocks, .. } = self;
        let start = if self.has_dependent_launch(target) { self.start } else { Start::Alone };
        let (call, wait) = (format!("dwell::{name}<dwell::Constants>(args);"), "dwell::Launched().wait();");
        let trigger = if self.triggers_first { "dwell::Launched().trigger();" } else { "" };
        format!(
            "namespace dwell {{\n{}#line 1 \"constants\"\n{}}}\n\
             extern \"C\" __global__ __launch_bounds__({}, {blocks})\n\
             void {name}(const __grid_constant__ dwell::{args} args) {{ {trigger}{} }}\n",
            Self::library(std::slice::from_ref(self), None, start),
            self.constants("Constants"),
            self.threads(),
            if start == Start::Early { call + wait } else { wait.to_owned() + &call },
        )
    }
}
