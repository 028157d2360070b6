//! Copies and fills, as kernels: wgpu's own take only whole words, fill only with zeros, and need two buffers.

use std::sync::Arc;

use super::memory::{Binding, Part};
use super::{BINDING_ALIGNMENT, Context, Dispatch, Function, Op, Shader};
use crate::Result;
use crate::transfer::{Content, Transfer};

const SOURCE: &str = include_str!("builtin.wgsl");
/// The most bytes of one dispatch, and those of one of its workgroups.
pub(super) const CHUNK_BYTES: usize = 16 << 20;
const GROUP_BYTES: usize = 4096;

pub(super) struct Builtins {
    copy: Function,
    fill: Function,
    /// Adds one to the word in `counter`.
    pub(super) count: Dispatch,
    pub(super) counter: Part,
}

impl Builtins {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let (shader, counter) = (Shader::new(context, "builtin.wgsl", SOURCE)?, Part::on_host(context, 4)?);
        let count = shader.function("count")?.bind(context, [1; 3], &[counter.at(0, 4)], Vec::new())?;
        Ok(Self { copy: shader.function("copy")?, fill: shader.function("fill")?, count, counter })
    }
}

/// A dispatch for each chunk. A chunk lies within one part of each buffer.
pub(crate) fn transfer(context: &Context, transfer: Transfer) -> Result<Op> {
    let (whole, buffers) = transfer.into_parts();
    let binding = |index: usize, address: u64, len| {
        let memory = buffers[index].portable();
        memory.binding((address - memory.address()) as usize, len)
    };
    let (mut dispatches, mut done) = (Vec::new(), 0);
    while done < whole.len {
        let mut to = binding(0, whole.destination + done as u64, CHUNK_BYTES.min(whole.len - done));
        let mut dispatch = match whole.content {
            Content::From(source) => {
                let from = binding(1, source + done as u64, to.len);
                to.len = from.len;
                copy(context, to, from)?
            }
            Content::Byte(value) => launch(context, &context.builtins().fill, &[to], u32::from_ne_bytes([value; 4]))?,
        };
        dispatch.retained.clone_from(&buffers);
        dispatches.push(Arc::new(dispatch));
        done += to.len;
    }
    Ok(Op::Run(dispatches))
}

/// Copies one chunk, behind all that has been submitted, and waits for it.
pub(super) fn copy_now(context: &Context, to: Binding<'_>, from: Binding<'_>) -> Result<()> {
    context.wait(context.submit(&[Arc::new(copy(context, to, from)?)], None, |_| {})?)
}

fn copy(context: &Context, to: Binding<'_>, from: Binding<'_>) -> Result<Dispatch> {
    launch(context, &context.builtins().copy, &[to, from], (from.offset % BINDING_ALIGNMENT) as u32)
}

/// The first of `ranges` is the destination. Each is bound from the aligned offset before it.
fn launch(context: &Context, kernel: &Function, ranges: &[Binding<'_>], source: u32) -> Result<Dispatch> {
    let lead = |range: &Binding<'_>| range.offset % BINDING_ALIGNMENT;
    let bindings: Vec<_> = ranges.iter().map(|it| it.part.at(it.offset - lead(it), it.len + lead(it))).collect();
    let (offset, len) = (lead(&ranges[0]), ranges[0].len);
    let values = [offset as u32, source, len as u32].map(u32::to_ne_bytes).concat();
    kernel.bind(context, [(offset % 4 + len).div_ceil(GROUP_BYTES) as u32, 1, 1], &bindings, values)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_builtin_kernels_translate_to_metal() {
        let kernels = crate::portable::translate_to_metal("builtin.wgsl", super::SOURCE).unwrap();
        assert_eq!(kernels.iter().filter(|text| text.contains("kernel void")).count(), 3);
    }
}
