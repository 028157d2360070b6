//! Opening checkpoints and fetching them, through the public interface.

mod gguf;
mod hub;
mod hub_headers;
mod hub_network;
mod library;
mod limits;
mod mock;
mod mutation;
mod names;
mod packed;
mod removal;
mod safetensors;

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use dwell_formats::Format;
use dwell_model::testing::GgufWriter;

/// Asserts that `result` is an error that says all of `phrases`, on one line and a line of help.
#[track_caller]
fn assert_error<T: Debug>(result: dwell_model::Result<T>, phrases: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message:?} lacks one of {phrases:?}");
    assert!(matches!(message.lines().collect::<Vec<_>>()[..], [_, help] if help.starts_with("help: ")), "{message}");
}

fn write(folder: impl AsRef<Path>, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.as_ref().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

fn llama() -> GgufWriter {
    let mut writer = GgufWriter::new();
    writer.key("general.architecture", "llama");
    writer
}

/// Shard `index` of a GGUF file in `count` shards. It holds one tensor, `t{index}`, whose value is `index`.
fn gguf_shard(index: u16, count: u16) -> Vec<u8> {
    let mut writer = if index == 0 { llama() } else { GgufWriter::new() };
    writer.key("split.no", index).key("split.count", count).key("split.tensors.count", i32::from(count));
    writer.tensor(&format!("t{index}"), Format::F32, &[1], &[index.into()]).to_bytes()
}

fn safetensors_file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// A safetensors file of one number.
fn one_tensor(name: &str, value: f32) -> Vec<u8> {
    let header = format!(r#"{{"{name}":{{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}}}"#);
    safetensors_file(&header, &value.to_le_bytes())
}

const CONFIG: &str = r#"{"model_type": "llama"}"#;
const INDEX: &str =
    r#"{"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}}"#;
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n";
