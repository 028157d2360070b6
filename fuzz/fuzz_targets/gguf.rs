//! A model's header, through all that a load does before it reads a weight.
//!
//! An input that starts with `{` is a config.json, a zero byte, and the header of safetensors. Any other is a GGUF
//! file. Zeros follow either as the tensors' bytes, unless its last byte is 255.

#![no_main]

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use dwell_exec::Outline;
use dwell_model::{Checkpoint, Value};

const PADDED_LEN: u64 = 4 << 20;

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::temp_dir().join(format!("dwell-fuzz-gguf-{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder
});

fn write(data: &[u8]) -> PathBuf {
    let path = FOLDER.join("model");
    let mut file = File::create(&path).unwrap();
    match data.iter().position(|&byte| byte == 0).filter(|_| data[0] == b'{') {
        Some(end) => {
            let header = &data[end + 1..];
            fs::write(FOLDER.join("config.json"), &data[..end]).unwrap();
            file.write_all(&[&(header.len() as u64).to_le_bytes(), header].concat()).unwrap();
        }
        None => file.write_all(data).unwrap(),
    }
    if data.last() != Some(&255) {
        file.set_len(PADDED_LEN).unwrap();
    }
    path
}

fn assert_readable(value: &Value) {
    let Some(array) = value.as_array().filter(|array| array.len() < 4096) else { return };
    let items = array.iter().inspect(assert_readable).filter(|item| !matches!(item, Value::Null));
    assert_eq!(items.count(), array.len());
    assert!(array.strings().is_none_or(|strings| strings.count() == array.len()));
}

fn assert_tensors_lie_apart(checkpoint: &Checkpoint, path: &Path) {
    let mut places = Vec::new();
    for tensor in checkpoint.tensor_names().filter_map(|name| checkpoint.tensor(name).ok()?) {
        assert_eq!(tensor.format.array_bytes(&tensor.shape), Some(tensor.data.len()));
        let start = tensor.data.location().unwrap().position;
        places.push((start, start + tensor.data.len() as u64));
    }
    places.push((path.metadata().unwrap().len(), u64::MAX));
    places.sort();
    assert!(places.windows(2).all(|pair| pair[0].1 <= pair[1].0));
}

/// A file must not be able to flood the terminal, or to steer it.
fn assert_plain(error: impl ToString) {
    let message = error.to_string();
    assert!(message.len() < 8192 && message.lines().count() <= 2, "{message}");
    assert!(!message.contains(|c: char| c.is_control() && c != '\n'), "{message:?}");
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let path = write(data);
    let checkpoint = match Checkpoint::open(&path) {
        Ok(checkpoint) => checkpoint,
        Err(error) => return assert_plain(error),
    };
    assert_tensors_lie_apart(&checkpoint, &path);
    if data.starts_with(b"GGUF") {
        ["tokenizer.ggml.tokens", "nested"].iter().filter_map(|key| checkpoint.value(key)).for_each(assert_readable);
    }
    let outline = match Outline::load(&checkpoint, None) {
        Ok(outline) => outline,
        Err(error) => return assert_plain(error),
    };
    assert!(outline.report(512).weight_bytes > 0);
    // Kernels trust these sizes.
    for weight in outline.into_program().unwrap().weights() {
        let bytes = weight.format.row_bytes(weight.columns).unwrap() * weight.rows;
        let lens = || weight.matrices.iter().map(|matrix| matrix.len());
        assert!(lens().all(|len| len == bytes) || lens().sum::<usize>() == bytes, "{weight:?}");
    }
});
