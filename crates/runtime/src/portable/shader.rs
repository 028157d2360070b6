//! WGSL: parsing it, and finding what each of its kernels takes.

use std::ops::Range;
use std::sync::Arc;

use naga::back::{msl, pipeline_constants};
use naga::front::wgsl;
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Expression, GlobalVariable, Handle, ShaderStage, StorageAccess, TypeInner};

use super::{Context, Function, MAX_VALUE_BYTES};
use crate::{DeviceInfo, Error, Result};

pub(crate) struct Shader {
    pub(crate) name: String,
    /// The id of the context that it was checked for.
    pub(super) context: u64,
    pub(super) ir: naga::Module,
    uses: ModuleInfo,
    device: DeviceInfo,
}

/// What a kernel takes.
pub(super) struct Signature {
    pub(super) block: [u32; 3],
    /// The buffers that it uses.
    pub(super) buffers: Vec<BufferParameter>,
    /// Where each value goes in its `var<immediate>`, and the size of that.
    pub(super) values: Vec<Range<usize>>,
    pub(super) value_bytes: u32,
}

pub(super) struct BufferParameter {
    pub(super) variable: Handle<GlobalVariable>,
    pub(super) binding: u32,
    pub(super) writes: bool,
    /// Its type's size, with one element if it ends in an array of no fixed length.
    pub(super) least_bytes: u32,
}

impl Shader {
    pub(crate) fn new(context: &Context, name: &str, text: &str) -> Result<Arc<Self>> {
        context.check()?;
        let (adapter, sides) = (&context.adapter, &context.limits().matrix_sides);
        let downlevel = adapter.raw.get_downlevel_capabilities().flags;
        let (ir, uses) =
            parse(name, text, wgpu_naga_bridge::features_to_naga_capabilities(adapter.features, downlevel))?;
        // Neither wgpu nor a driver checks this.
        let functions = ir.functions.iter().map(|(_, it)| it).chain(ir.entry_points.iter().map(|it| &it.function));
        let is_unlisted = |(_, expression): (_, &Expression)| matches!(*expression, Expression::CooperativeLoad { rows, .. } if !sides.contains(&(rows as u32)));
        if functions.flat_map(|function| function.expressions.iter()).any(is_unlisted) {
            let log = format!("error: {} has cooperative matrices of sides {sides:?} only", context.info().name);
            return Err(Error::Compile { name: name.into(), log });
        }
        Ok(Arc::new(Self { name: name.into(), context: context.id, ir, uses, device: context.info().clone() }))
    }

    pub(crate) fn function(self: &Arc<Self>, name: &str) -> Result<Function> {
        let is_kernel = |entry: &naga::EntryPoint| entry.name == name && entry.stage == ShaderStage::Compute;
        let index = self.ir.entry_points.iter().position(is_kernel);
        let index = index.ok_or_else(|| Error::NoKernel { module: self.name.clone(), name: name.into() })?;
        let signature = self.signature(index).map_err(|fault| Error::Invalid(format!("kernel {name} {fault}")))?;
        Ok(Function::new(self, name, signature))
    }

    fn signature(&self, index: usize) -> Result<Signature, String> {
        let (entry, uses) = (&self.ir.entry_points[index], self.uses.get_entry_point(index));
        if entry.workgroup_size_overrides.is_some() {
            return Err("has an override in its workgroup size\nhelp: use a constant".into());
        }
        let size = |ty| self.ir.types[ty].inner.size(self.ir.to_ctx());
        let (mut buffers, mut values, mut value_bytes, mut shared) = (Vec::new(), Vec::new(), 0, 0);
        for (variable, global) in self.ir.global_variables.iter().filter(|&(variable, _)| !uses[variable].is_empty()) {
            match (global.space, &global.binding, &self.ir.types[global.ty].inner) {
                (AddressSpace::Storage { access }, &Some(naga::ResourceBinding { group: 0, binding }), _) => {
                    let writes = access.contains(StorageAccess::STORE);
                    buffers.push(BufferParameter { variable, binding, writes, least_bytes: size(global.ty) });
                }
                (AddressSpace::Immediate, _, inner) => {
                    let places = match inner {
                        TypeInner::Struct { members, .. } => members.iter().map(|it| (it.offset, it.ty)).collect(),
                        _ => vec![(0, global.ty)],
                    };
                    values = places.into_iter().map(|(at, ty)| at as usize..(at + size(ty)) as usize).collect();
                    value_bytes = size(global.ty);
                }
                (AddressSpace::WorkGroup, ..) => shared += u64::from(size(global.ty)).next_multiple_of(16),
                (AddressSpace::Private, ..) => {}
                _ => {
                    let name = global.name.as_deref().unwrap_or_default();
                    return Err(format!("uses {name}, which is not a storage buffer of group 0"));
                }
            }
        }

        let limits = self.device.portable.as_ref().expect("a portable device has them");
        let threads = entry.workgroup_size.map(u64::from).iter().product();
        for (what, wanted, most) in [
            ("threads in a block", threads, limits.max_block_threads),
            ("bytes of workgroup memory", shared, self.device.shared_memory_per_block as u32),
            ("buffers", buffers.len() as u64, limits.max_bindings),
            ("bytes of values", value_bytes.into(), MAX_VALUE_BYTES),
        ] {
            if wanted > most.into() {
                return Err(format!("has {wanted} {what}, but {} allows {most}", self.device.name));
            }
        }
        Ok(Signature { block: entry.workgroup_size, buffers, values, value_bytes })
    }
}

/// An error's log begins with a line in the form of NVRTC's, and goes on with naga's excerpt of the text.
fn parse(name: &str, text: &str, capabilities: Capabilities) -> Result<(naga::Module, ModuleInfo)> {
    let refuse = |place: Option<naga::SourceLocation>, message: &str, excerpt: String| {
        let line = place.map_or(0, |place| place.line_number);
        Error::Compile { name: name.into(), log: format!("{name}({line}): error: {message}\n{excerpt}") }
    };
    let ir = wgsl::Frontend::new_with_options(wgsl::Options { capabilities, ..wgsl::Options::new() })
        .parse(text)
        .map_err(|error| refuse(error.location(text), error.message(), error.emit_to_string_with_path(text, name)))?;
    let uses = Validator::new(ValidationFlags::all(), capabilities).validate(&ir).map_err(|error| {
        let causes = std::iter::successors(Some(error.as_inner() as &dyn std::error::Error), |cause| cause.source());
        let message = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
        refuse(error.location(text), &message, error.emit_to_string_with_path(text, name))
    })?;
    Ok((ir, uses))
}

/// Each kernel of a WGSL text in Metal's language, as wgpu would translate it on a Mac. It needs no device.
pub fn translate_to_metal(name: &str, text: &str) -> Result<Vec<String>> {
    let (ir, uses) = parse(name, text, msl::supported_capabilities())?;
    let refuse = |error: &dyn std::error::Error| Error::Compile { name: name.into(), log: format!("error: {error}") };
    let translate = |entry: &naga::EntryPoint| {
        let only = Some((entry.stage, entry.name.as_str()));
        let (ir, uses) =
            pipeline_constants::process_overrides(&ir, &uses, only, &Default::default()).map_err(|it| refuse(&it))?;
        let options = msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..Default::default() };
        let pipeline =
            msl::PipelineOptions { entry_point: Some((entry.stage, entry.name.clone())), ..Default::default() };
        let (metal, info) = msl::write_string(&ir, &uses, &options, &pipeline).map_err(|error| refuse(&error))?;
        info.entry_point_names.into_iter().try_for_each(|name| name.map(drop)).map_err(|error| refuse(&error))?;
        Ok(metal)
    };
    ir.entry_points.iter().map(translate).collect()
}
