//! Kernel arguments, and the copy of them that a prepared command owns.

use std::ops::Range;

use crate::{Buffer, Device, Result};

/// One argument of a kernel. Values are copied, and buffers retained, when the command is prepared.
///
/// A WGSL kernel gets the `n`th buffer as `@group(0) @binding(n)`, and the values as the members of its
/// `var<immediate>`, in order. An offset must then be a multiple of 256.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// A pointer to a buffer's first byte.
    Buffer(&'a Buffer),
    /// A pointer this many bytes into a buffer.
    BufferAt(&'a Buffer, usize),
    /// An `unsigned int`.
    U32(u32),
    /// An `int`.
    I32(i32),
    /// An `unsigned long long`.
    U64(u64),
    /// A `float`.
    F32(f32),
    /// A struct passed by value.
    Bytes(&'a [u8]),
    /// Keeps alive a buffer that the kernel reaches through a stored address. It is not passed and takes no position.
    Retain(&'a Buffer),
    /// As [`Argument::BufferAt`], with the number of bytes that the kernel uses. A WGSL kernel is bound to only those,
    /// rather than to the rest of the buffer.
    BufferRange(&'a Buffer, usize, usize),
}

/// The bytes of each passed argument, and the buffers that must outlive the command.
pub(crate) struct Arguments {
    pub(crate) values: Vec<Box<[u8]>>,
    /// Which of those are addresses, and of what.
    pub(crate) buffers: Vec<BufferArgument>,
    _retained: Vec<Buffer>,
}

pub(crate) struct BufferArgument {
    pub(crate) position: usize,
    pub(crate) buffer: Buffer,
    pub(crate) range: Range<usize>,
}

impl Arguments {
    pub(crate) fn new(values: Vec<Box<[u8]>>, retained: Vec<Buffer>) -> Self {
        Self { values, buffers: Vec::new(), _retained: retained }
    }

    pub(crate) fn capture(device: &Device, arguments: &[Argument<'_>]) -> Result<Self> {
        let (mut values, mut buffers, mut retained) = (Vec::with_capacity(arguments.len()), Vec::new(), Vec::new());
        for argument in arguments {
            let position = values.len();
            let mut pass = |buffer: &Buffer, offset, len: Option<usize>| -> Result<Box<[u8]>> {
                let address = buffer.range_address(device, offset, len.unwrap_or(0))?;
                let range = offset..len.map_or(buffer.len(), |len| offset + len);
                buffers.push(BufferArgument { position, buffer: buffer.clone(), range });
                Ok(address.to_ne_bytes().into())
            };
            values.push(match *argument {
                Argument::Buffer(buffer) => pass(buffer, 0, None)?,
                Argument::BufferAt(buffer, offset) => pass(buffer, offset, None)?,
                Argument::BufferRange(buffer, offset, len) => pass(buffer, offset, Some(len))?,
                Argument::U32(value) => value.to_ne_bytes().into(),
                Argument::I32(value) => value.to_ne_bytes().into(),
                Argument::U64(value) => value.to_ne_bytes().into(),
                Argument::F32(value) => value.to_ne_bytes().into(),
                Argument::Bytes(bytes) => bytes.into(),
                Argument::Retain(buffer) => {
                    buffer.device_address(device)?;
                    retained.push(buffer.clone());
                    continue;
                }
            });
        }
        Ok(Self { values, buffers, _retained: retained })
    }
}
