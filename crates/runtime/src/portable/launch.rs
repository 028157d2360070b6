//! Kernels, and their launches with arguments bound.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use naga::{AddressSpace, StorageAccess};

use super::context::one_line;
use super::memory::Binding;
use super::shader::{BufferParameter, Signature};
use super::{BINDING_ALIGNMENT, Context, Shader};
use crate::argument::Arguments;
use crate::sync::lock;
use crate::{Buffer, Error, Result};

pub(crate) struct Function {
    pub(crate) name: String,
    shader: Arc<Shader>,
    signature: Signature,
    /// By which of its buffers are writable. Each is compiled when a launch first needs it.
    pipelines: Mutex<HashMap<Vec<bool>, (wgpu::ComputePipeline, wgpu::BindGroupLayout)>>,
}

/// A launch, ready to be recorded.
pub(crate) struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    values: Vec<u8>,
    grid: [u32; 3],
    pub(super) threads: u64,
    /// The host memory that it may write.
    pub(super) host_outputs: Vec<wgpu::Buffer>,
    pub(super) retained: Vec<Buffer>,
}

impl Function {
    pub(super) fn new(shader: &Arc<Shader>, name: &str, signature: Signature) -> Self {
        Self { name: name.into(), shader: shader.clone(), signature, pipelines: Mutex::default() }
    }

    pub(crate) fn is_on(&self, context: &Context) -> bool {
        self.shader.context == context.id
    }

    /// Checks a launch against the kernel. The `n`th buffer is `@binding(n)`, and the values fill its immediates.
    pub(crate) fn launch(
        &self,
        context: &Context,
        grid: [u32; 3],
        block: [u16; 3],
        arguments: Arguments,
    ) -> Result<Dispatch> {
        let invalid = |fault: String| Error::Invalid(format!("kernel {}: {fault}", self.name));
        let (Signature { block: size, values: places, value_bytes, .. }, limits) = (&self.signature, context.limits());
        if block.map(u32::from) != *size {
            return Err(invalid(format!("block {block:?} is not its workgroup size, {size:?}")));
        }
        if grid.iter().any(|&side| side > limits.max_grid) {
            return Err(invalid(format!("grid {grid:?} has more than {} blocks along an axis", limits.max_grid)));
        }

        let is_value = |position: &usize| arguments.buffers.iter().all(|buffer| buffer.position != *position);
        let given: Vec<_> = (0..arguments.values.len()).filter(is_value).map(|it| &*arguments.values[it]).collect();
        let sizes: Vec<_> = given.iter().map(|value| value.len()).collect();
        let wanted: Vec<_> = places.iter().map(|place| place.len()).collect();
        if sizes != wanted {
            return Err(invalid(format!("it takes values of {wanted:?} bytes, but got {sizes:?}")));
        }
        let mut values = vec![0; value_bytes.next_multiple_of(4) as usize];
        places.iter().zip(given).for_each(|(place, value)| values[place.clone()].copy_from_slice(value));

        let bind = |&BufferParameter { binding: number, least_bytes, .. }: &BufferParameter| {
            let argument = arguments.buffers.get(number as usize);
            let argument = argument.ok_or_else(|| invalid(format!("no buffer is given for binding {number}")))?;
            let (offset, len) = (argument.range.start, argument.range.len());
            let binding = argument.buffer.portable().binding(offset, len);
            let fault = if offset % BINDING_ALIGNMENT != 0 {
                format!("begins at offset {offset}, which is not a multiple of {BINDING_ALIGNMENT}")
            } else if len.next_multiple_of(4) < least_bytes as usize {
                format!("has {len} bytes, but its type takes {least_bytes}")
            } else if len > limits.max_binding_bytes {
                let most = limits.max_binding_bytes;
                format!("has {len} bytes, but a binding holds {most}\nhelp: pass less with `Argument::BufferRange`")
            } else if binding.len < len {
                let end = offset + binding.len;
                format!("crosses the end of an allocation at offset {end}\nhelp: see `Device::allocate_split`")
            } else {
                return Ok(binding);
            };
            Err(invalid(format!("binding {number} {fault}")))
        };
        let bindings = self.signature.buffers.iter().map(bind).collect::<Result<Vec<_>>>()?;
        let dispatch = self.bind(context, grid, &bindings, values)?;
        Ok(Dispatch { retained: arguments.buffers.into_iter().map(|argument| argument.buffer).collect(), ..dispatch })
    }

    /// There is a binding for each buffer that the kernel uses, in the order of their declarations.
    pub(super) fn bind(
        &self,
        context: &Context,
        grid: [u32; 3],
        bindings: &[Binding<'_>],
        values: Vec<u8>,
    ) -> Result<Dispatch> {
        let pairs = || self.signature.buffers.iter().zip(bindings);
        let written: Vec<_> = pairs().filter(|(parameter, _)| parameter.writes).map(|(_, it)| it.part).collect();
        // wgpu refuses an allocation that is bound both read-only and writable, even if the ranges differ.
        let writable = bindings.iter().map(|it| written.iter().any(|part| part.raw == it.part.raw)).collect();
        let (pipeline, layout) = self.pipeline(context, writable)?;
        let entry = |(parameter, binding): (&BufferParameter, _)| wgpu::BindGroupEntry {
            binding: parameter.binding,
            resource: wgpu::BindingResource::Buffer(Binding::raw(binding)),
        };
        let entries: Vec<_> = self.signature.buffers.iter().zip(bindings.iter().copied()).map(entry).collect();
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &layout, entries: &entries };
        let group = context.capture(|| context.device.create_bind_group(&descriptor))?;
        Ok(Dispatch {
            pipeline,
            bindings: group.map_err(|error| Error::Invalid(format!("kernel {}: {}", self.name, one_line(&error))))?,
            values,
            grid,
            threads: grid.iter().chain(&self.signature.block).fold(1, |all, &side| all.saturating_mul(side.into())),
            host_outputs: written.iter().filter(|part| part.is_on_host()).map(|part| part.raw.clone()).collect(),
            retained: Vec::new(),
        })
    }

    fn pipeline(
        &self,
        context: &Context,
        writable: Vec<bool>,
    ) -> Result<(wgpu::ComputePipeline, wgpu::BindGroupLayout)> {
        let mut pipelines = lock(&self.pipelines);
        if let Some(known) = pipelines.get(&writable) {
            return Ok(known.clone());
        }
        let (mut ir, mut entries) = (self.shader.ir.clone(), Vec::new());
        for (parameter, &is_writable) in self.signature.buffers.iter().zip(&writable) {
            if is_writable {
                let access = StorageAccess::LOAD | StorageAccess::STORE;
                ir.global_variables[parameter.variable].space = AddressSpace::Storage { access };
            }
            let ty = wgpu::BufferBindingType::Storage { read_only: !is_writable };
            let min_binding_size = wgpu::BufferSize::new(parameter.least_bytes.into());
            entries.push(wgpu::BindGroupLayoutEntry {
                binding: parameter.binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size },
                count: None,
            });
        }
        let (device, name, bounds_checks) = (&context.device, &self.shader.name, context.options.bounds_checks);
        let compiled = context.capture(|| {
            let source =
                wgpu::ShaderModuleDescriptor { label: Some(name), source: wgpu::ShaderSource::Naga(Cow::Owned(ir)) };
            let checks = wgpu::ShaderRuntimeChecks { bounds_checks, ..wgpu::ShaderRuntimeChecks::unchecked() };
            // SAFETY: whoever prepares a launch vouches for what its kernel does.
            let module = unsafe { device.create_shader_module_trusted(source, checks) };
            let group =
                device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
            let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&group)],
                immediate_size: self.signature.value_bytes.next_multiple_of(4),
            });
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(&self.name),
                layout: Some(&layout),
                module: &module,
                entry_point: Some(&self.name),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            (pipeline, group)
        })?;
        let compiled = compiled.map_err(|error| Error::Compile {
            name: name.clone(),
            log: format!("error on {}: {}", context.info().name, one_line(&error)),
        })?;
        Ok(pipelines.entry(writable).or_insert(compiled).clone())
    }
}

impl Dispatch {
    pub(super) fn record(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        if !self.values.is_empty() {
            pass.set_immediates(0, &self.values);
        }
        pass.dispatch_workgroups(self.grid[0], self.grid[1], self.grid[2]);
    }
}
