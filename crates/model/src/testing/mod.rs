//! A GGUF writer, a hub and stores of models, for the tests of this crate and of others.

mod hub;
mod stores;

use std::path::Path;
use std::{fs, io};

use dwell_formats::Format;

use crate::gguf::{DEFAULT_ALIGNMENT, ValueType};
pub use hub::hub_server;
pub use stores::{hub_snapshot, ollama_layer, ollama_model};

/// Builds a GGUF file of version 3 in memory. It checks nothing, so that tests can write broken files too.
///
/// ```
/// use dwell_formats::Format;
/// use dwell_model::testing::GgufWriter;
///
/// let mut writer = GgufWriter::new();
/// writer.key("general.architecture", "llama").key("llama.block_count", 2u32);
/// writer.key("tokenizer.ggml.tokens", ["a", "b"]);
/// writer.tensor("token_embd.weight", Format::Q8_0, &[2, 32], &[0.5; 64]);
/// assert!(writer.to_bytes().starts_with(b"GGUF"));
/// ```
#[derive(Clone, Debug, Default)]
pub struct GgufWriter {
    /// Each key, with its type and value as they go in the file.
    keys: Vec<(String, Vec<u8>)>,
    tensor_count: u64,
    table: Vec<u8>,
    data: Vec<u8>,
}

impl GgufWriter {
    /// A file with no keys and no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a key, in place of any of that name. Its type in the file is that of `value`.
    pub fn key<T: GgufValue>(&mut self, key: &str, value: T) -> &mut Self {
        let mut bytes = T::KIND.to_le_bytes().to_vec();
        value.put(&mut bytes);
        self.keys.retain(|(other, _)| other != key);
        self.keys.push((key.into(), bytes));
        self
    }

    /// Adds a tensor of `values`, encoded as `format`. `shape` is outermost first.
    pub fn tensor(&mut self, name: &str, format: Format, shape: &[usize], values: &[f32]) -> &mut Self {
        let bytes = format.encode_rows(shape.last().map_or(1, |&columns| columns.max(format.block_len())), values);
        self.raw_tensor(name, format.gguf_type(), shape, &bytes)
    }

    /// Adds a tensor of any type number, from its bytes.
    pub fn raw_tensor(&mut self, name: &str, gguf_type: u32, shape: &[usize], bytes: &[u8]) -> &mut Self {
        pad(&mut self.data);
        name.put(&mut self.table);
        (shape.len() as u32).put(&mut self.table);
        shape.iter().rev().for_each(|&dimension| (dimension as u64).put(&mut self.table));
        gguf_type.put(&mut self.table);
        (self.data.len() as u64).put(&mut self.table);
        self.data.extend(bytes);
        self.tensor_count += 1;
        self
    }

    /// The whole file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut file = b"GGUF".to_vec();
        3u32.put(&mut file);
        self.tensor_count.put(&mut file);
        (self.keys.len() as u64).put(&mut file);
        for (key, value) in &self.keys {
            key.put(&mut file);
            file.extend(value);
        }
        file.extend(&self.table);
        pad(&mut file);
        file.extend(&self.data);
        file
    }

    /// Writes the file to `path`.
    pub fn write(&self, path: impl AsRef<Path>) -> io::Result<()> {
        fs::write(path, self.to_bytes())
    }
}

fn pad(bytes: &mut Vec<u8>) {
    bytes.resize(bytes.len().next_multiple_of(DEFAULT_ALIGNMENT as usize), 0);
}

/// What a key can hold: a number, a `bool`, a string, or a slice, array or vector of these.
pub trait GgufValue {
    /// Its type number in the file.
    const KIND: u32;

    /// Appends it to `file`.
    fn put(&self, file: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($type:ty = $kind:ident),+) => {$(
        impl GgufValue for $type {
            const KIND: u32 = ValueType::$kind as u32;
            fn put(&self, file: &mut Vec<u8>) {
                file.extend(self.to_le_bytes());
            }
        }
    )+};
}
numbers!(u8 = U8, i8 = I8, u16 = U16, i16 = I16, u32 = U32, i32 = I32, u64 = U64, i64 = I64, f32 = F32, f64 = F64);

impl GgufValue for bool {
    const KIND: u32 = ValueType::Bool as u32;
    fn put(&self, file: &mut Vec<u8>) {
        file.push(u8::from(*self));
    }
}

impl GgufValue for str {
    const KIND: u32 = ValueType::String as u32;
    fn put(&self, file: &mut Vec<u8>) {
        (self.len() as u64).put(file);
        file.extend(self.as_bytes());
    }
}

impl GgufValue for String {
    const KIND: u32 = str::KIND;
    fn put(&self, file: &mut Vec<u8>) {
        self.as_str().put(file);
    }
}

impl<T: GgufValue> GgufValue for [T] {
    const KIND: u32 = ValueType::Array as u32;
    fn put(&self, file: &mut Vec<u8>) {
        T::KIND.put(file);
        (self.len() as u64).put(file);
        self.iter().for_each(|item| item.put(file));
    }
}

impl<T: GgufValue, const LEN: usize> GgufValue for [T; LEN] {
    const KIND: u32 = <[T]>::KIND;
    fn put(&self, file: &mut Vec<u8>) {
        self.as_slice().put(file);
    }
}

impl<T: GgufValue> GgufValue for Vec<T> {
    const KIND: u32 = <[T]>::KIND;
    fn put(&self, file: &mut Vec<u8>) {
        self.as_slice().put(file);
    }
}

impl<T: GgufValue + ?Sized> GgufValue for &T {
    const KIND: u32 = T::KIND;
    fn put(&self, file: &mut Vec<u8>) {
        T::put(self, file);
    }
}
