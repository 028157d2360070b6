//! Code that a device runs.

use std::fmt;
use std::sync::Arc;

use crate::{Block, Error, Result, cpu, cuda, portable};

const NOT_RESIDENT: &str = "its blocks are not all resident at once";

/// Code on a GPU, from [`Device::load`](crate::Device::load) or [`Device::load_wgsl`](crate::Device::load_wgsl). Its
/// kernels keep it loaded.
#[derive(Clone)]
pub struct Module(pub(crate) Loaded);

#[derive(Clone)]
pub(crate) enum Loaded {
    Cuda(Arc<cuda::Module>),
    Wgsl(Arc<portable::Shader>),
}

impl Module {
    /// Finds an `extern "C" __global__` function, or a `@compute` entry point. One of those that is beyond its
    /// device's limits is [`Error::Invalid`].
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        Ok(Kernel(match &self.0 {
            Loaded::Cuda(module) => Code::Cuda(Arc::new(module.function(name)?)),
            Loaded::Wgsl(shader) => Code::Wgsl(Arc::new(shader.function(name)?)),
        }))
    }
}

/// A function that runs once for each block of a grid: a closure on the CPU, a CUDA or WGSL kernel on a GPU.
#[derive(Clone)]
pub struct Kernel(pub(crate) Code);

#[derive(Clone)]
pub(crate) enum Code {
    Host(Arc<cpu::Function>),
    Cuda(Arc<cuda::Function>),
    Wgsl(Arc<portable::Function>),
}

impl Kernel {
    /// A kernel for the CPU. Blocks are handed out to whichever worker is free, so they must not wait for
    /// each other. A panic fails the dispatch's [`Completion`](crate::Completion).
    pub fn host(name: impl Into<String>, body: impl Fn(&Block<'_>) + Send + Sync + 'static) -> Self {
        Self(Code::Host(Arc::new(cpu::Function { name: name.into(), body: Box::new(body) })))
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        match &self.0 {
            Code::Host(function) => &function.name,
            Code::Cuda(function) => &function.name,
            Code::Wgsl(function) => &function.name,
        }
    }

    /// The same GPU kernel, with `bytes` of dynamic shared memory for each block, up to the GPU's limit.
    pub fn with_shared_memory(&self, bytes: usize) -> Result<Self> {
        if bytes == 0 && !matches!(self.0, Code::Cuda(_)) {
            return Ok(self.clone());
        }
        let function = self.cuda_function("it has no dynamic shared memory")?;
        Ok(Self(Code::Cuda(Arc::new(function.with_shared_memory(bytes)?))))
    }

    /// The same GPU kernel, launched so that all its blocks are on the GPU at once and may wait for each other.
    ///
    /// Preparing it with more than [`Kernel::resident_blocks`] blocks is an error.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a host or WGSL kernel, or where the driver has no cooperative launches.
    pub fn cooperative(&self) -> Result<Self> {
        Ok(Self(Code::Cuda(Arc::new(self.cuda_function(NOT_RESIDENT)?.cooperative()?))))
    }

    /// The same GPU kernel, with programmatic dependent launch. In a batch, it may start once the kernels that it
    /// depends on have run `griddepcontrol.launch_dependents`, if they all have this too. Every thread must then run
    /// `griddepcontrol.wait` before it touches what those write, and before it ends.
    ///
    /// Those instructions need compute capability 9.0. With a driver before CUDA 12.4, the kernel starts as any other.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a host or WGSL kernel.
    pub fn with_dependent_launch(&self) -> Result<Self> {
        Ok(Self(Code::Cuda(Arc::new(self.cuda_function("it cannot start early")?.with_dependent_launch()))))
    }

    /// The same kernel, whose blocks start before those that other queues have waiting, when it runs in a batch on
    /// CUDA. That suits one that leaves most of the GPU idle. The order within a queue stays as it is.
    #[must_use]
    pub fn with_high_priority(&self) -> Self {
        match &self.0 {
            Code::Cuda(function) => Self(Code::Cuda(Arc::new(function.with_high_priority()))),
            Code::Host(_) | Code::Wgsl(_) => self.clone(),
        }
    }

    /// How many blocks of this kernel, of `threads` threads each, its GPU holds at once.
    pub fn resident_blocks(&self, threads: usize) -> Result<usize> {
        self.cuda_function(NOT_RESIDENT)?.resident_blocks(threads)
    }

    /// `lack` says why another kind of kernel will not do.
    fn cuda_function(&self, lack: &str) -> Result<&cuda::Function> {
        let kind = match &self.0 {
            Code::Cuda(function) => return Ok(function),
            Code::Host(_) => "host",
            Code::Wgsl(_) => "WGSL",
        };
        Err(Error::Invalid(format!("{} is a {kind} kernel: {lack}", self.name())))
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Loaded::Cuda(module) => write!(f, "Module({})", module.name),
            Loaded::Wgsl(shader) => write!(f, "Module({})", shader.name),
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.name())
    }
}
