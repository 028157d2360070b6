//! One launch, as it is put together: its text, its bindings, its values and its grid.

use super::wgsl::BASE;
use crate::Activation;
use crate::gpu::{self, Address};
use crate::layout::TOKEN_TYPE_SHIFT;

/// A file of WGSL. A line `//# name` starts a section, and the section before the first has the empty name.
#[derive(Clone, Copy, Debug)]
pub struct Source(pub(super) &'static str);

impl Source {
    fn section(self, name: &str) -> &'static str {
        let mut sections = self.0.split("\n//# ");
        let first = sections.next().filter(|_| name.is_empty());
        let named = || sections.find_map(|section| section.strip_prefix(name)?.strip_prefix('\n'));
        first.or_else(named).unwrap_or_else(|| panic!("there is no section {name:?}"))
    }
}

/// Memory that is bound as a whole. It starts at a multiple of 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Its start.
    pub address: Address,
    /// Its length.
    pub bytes: usize,
}

/// Equal units, such as pages or strips, that together may be too many for one binding.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    /// The first unit.
    pub first: Span,
    /// From one to the next: a multiple of 256.
    pub stride: usize,
    /// How many there are.
    pub count: usize,
}

/// A value that WGSL has a literal for.
pub trait Constant {
    /// That literal.
    fn literal(&self) -> String;
}

impl Constant for usize {
    fn literal(&self) -> String {
        format!("{}u", u32::try_from(*self).unwrap_or(u32::MAX))
    }
}

impl Constant for bool {
    fn literal(&self) -> String {
        self.to_string()
    }
}

impl Constant for f32 {
    fn literal(&self) -> String {
        format!("({:e}f)", self.clamp(f32::MIN, f32::MAX))
    }
}

/// A function of the expression `x`, for a kernel that has the section `activations` of [`BASE`].
pub fn activate(function: Activation, x: &str) -> String {
    let name = match function {
        Activation::Silu => "silu",
        Activation::Gelu => "gelu",
        Activation::GeluErf => "gelu_erf",
        Activation::Sigmoid => "sigmoid",
        Activation::SquaredRelu => "squared_relu",
        Activation::SignedRoot => "signed_root",
        Activation::SqrtSoftplus => "sqrt_softplus",
        Activation::SoftCap(cap) => return format!("soft_cap({x}, {})", cap.literal()),
    };
    format!("{name}({x})")
}

/// A launch. Those with the same [text](Self::text) are of the same kernel, whose entry point is `main`.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// In the order of their numbers.
    pub bindings: Vec<Span>,
    /// The members of its `args`.
    pub values: Vec<(&'static str, u32)>,
    /// Its blocks.
    pub grid: [usize; 3],
    /// The threads of each.
    pub threads: usize,
    max_binding_bytes: usize,
    text: String,
    sections: Vec<&'static str>,
}

impl Kernel {
    /// One that has the step's `descriptor`, for a device with this limit.
    pub fn new(descriptor: Span, max_binding_bytes: usize) -> Self {
        let (bindings, values, text, sections) = Default::default();
        let mut kernel = Self { bindings, values, grid: [1; 3], threads: 64, max_binding_bytes, text, sections };
        kernel.declare(&gpu::HEADER).include(BASE, "").bind("descriptor", "read", "Descriptor", descriptor);
        kernel.constant("TOKEN_TYPE_SHIFT", TOKEN_TYPE_SHIFT as usize);
        kernel
    }

    /// Adds what the host declares for the sampler.
    pub fn declare_sampling(&mut self) -> &mut Self {
        self.declare(&gpu::sample::HEADER)
    }

    /// Adds the constants of a manifest's summary.
    pub fn declare_manifest(&mut self) -> &mut Self {
        self.declare(&gpu::header::Header { structs: &[], ..gpu::offload::HEADER })
    }

    fn declare(&mut self, header: &gpu::header::Header) -> &mut Self {
        for &(name, _, value) in header.constants {
            self.constant(name, value as usize);
        }
        for declared in header.structs {
            let fields = Vec::from_iter(declared.fields.iter().map(|(name, kind, _)| format!("{name}: {kind}")));
            self.line(format!("struct {} {{ {} }}", declared.name, fields.join(", ")));
        }
        self
    }

    pub(super) fn line(&mut self, line: impl AsRef<str>) -> &mut Self {
        self.text.extend([line.as_ref(), "\n"]);
        self
    }

    /// Adds a section, unless it has that.
    pub fn include(&mut self, source: Source, section: &str) -> &mut Self {
        let text = source.section(section);
        if self.sections.contains(&text) {
            return self;
        }
        self.sections.push(text);
        self.line(text)
    }

    /// Adds a section with some texts replaced. By custom `#` stands for a number that tells its copies apart.
    pub fn instance(&mut self, source: Source, section: &str, replacements: &[(&str, &str)]) -> &mut Self {
        self.line(
            replacements.iter().fold(source.section(section).to_owned(), |text, (old, new)| text.replace(old, new)),
        )
    }

    /// Declares a constant.
    pub fn constant(&mut self, name: &str, value: impl Constant) -> &mut Self {
        self.line(format!("const {name} = {};", value.literal()))
    }

    /// Declares several.
    pub fn constants<T: Constant, const N: usize>(&mut self, all: [(&str, T); N]) -> &mut Self {
        all.into_iter().fold(self, |kernel, (name, value)| kernel.constant(name, value))
    }

    /// Gives it `args.name`, which can change with no new kernel.
    pub fn value(&mut self, name: &'static str, value: usize) -> &mut Self {
        self.values.retain(|(other, _)| *other != name);
        self.values.push((name, value as u32));
        self
    }

    /// Binds memory as a value of this type. `access` is `read` or `read_write`.
    pub fn bind(&mut self, name: &str, access: &str, kind: &str, span: Span) -> &mut Self {
        self.bindings.push(span);
        self.line(format!("@group(0) @binding({}) var<storage, {access}> {name}: {kind};", self.bindings.len() - 1))
    }

    /// Binds an array of `element` to read.
    pub fn read(&mut self, name: &str, element: &str, span: Span) -> &mut Self {
        self.bind(name, "read", &format!("array<{element}>"), span)
    }

    /// Binds one to write as well.
    pub fn write(&mut self, name: &str, element: &str, span: Span) -> &mut Self {
        self.bind(name, "read_write", &format!("array<{element}>"), span)
    }

    /// As [`read`](Self::read), with a constant `HAS_NAME`. Without the memory, the name is there for dead code.
    pub fn optional(&mut self, name: &str, element: &str, span: Option<Span>) -> &mut Self {
        self.constant(&format!("HAS_{}", name.to_uppercase()), span.is_some());
        match span {
            Some(span) => self.read(name, element, span),
            None => self.line(format!("var<private> {name}: array<{element}, 1>;")),
        }
    }

    /// Binds the table of each sequence's pages, unless it has that.
    pub(super) fn pages(&mut self, tables: Span, per_sequence: usize) -> &mut Self {
        match self.values.iter().any(|(name, _)| *name == "pages_per_sequence") {
            true => self,
            false => self.read("pages", "u32", tables).value("pages_per_sequence", per_sequence),
        }
    }

    /// Gives it `name(unit, at)`, which reads an element of a unit, and `set_name(unit, at, value)` if it `writes`. For
    /// `vec4u` there is also `name_word(unit, at, component)`. The units take as many bindings as the limit calls for.
    pub fn array(
        &mut self,
        name: &str,
        element: &str,
        Array { first, stride, count }: Array,
        writes: bool,
    ) -> &mut Self {
        let each = (self.max_binding_bytes.saturating_sub(first.bytes) / stride.max(1) + 1).min(count);
        let parts = count.div_ceil(each);
        for part in 0..parts {
            let address = first.address + (part * each * stride) as u64;
            let span = Span { address, bytes: (each.min(count - part * each) - 1) * stride + first.bytes };
            (if writes { Self::write } else { Self::read })(self, &format!("{name}_{part}"), element, span);
        }
        let length = stride / element.strip_prefix("vec").map_or(4, |size| if size.starts_with('2') { 8 } else { 16 });
        let body = |before: &str, after: &str| {
            let case = |part: usize| {
                let access = format!("{before}{name}_{part}[(unit - {}u) * {length}u + at]{after};", part * each);
                if part + 1 < parts { format!("if unit < {}u {{ {access} }} ", (part + 1) * each) } else { access }
            };
            String::from_iter((0..parts).map(case))
        };
        self.line(format!("fn {name}(unit: u32, at: u32) -> {element} {{ {} }}", body("return ", "")));
        if element == "vec4u" {
            self.line(format!("fn {name}_word(unit: u32, at: u32, i: u32) -> u32 {{ {} }}", body("return ", "[i]")));
        }
        if writes {
            self.line(format!("fn set_{name}(unit: u32, at: u32, x: {element}) {{ {} }}", body("", " = x; return")));
        }
        self
    }

    /// Sets its blocks, and the threads of each.
    pub fn shape(&mut self, grid: [usize; 3], threads: usize) -> &mut Self {
        (self.grid, self.threads) = (grid, threads);
        self
    }

    /// All of its WGSL.
    pub fn text(&self) -> String {
        let mut text = format!("{}const THREADS = {}u;\n", self.text, self.threads);
        if !self.values.is_empty() {
            let members = String::from_iter(self.values.iter().map(|(name, _)| format!("{name}: u32, ")));
            text += &format!("struct Args {{ {members}}}\nvar<immediate> args: Args;\n");
        }
        text
    }
}
