//! Files that really are as large as they claim, and too large. Most are holes, which take no room.

use std::fs::File;

use dwell_formats::Format;
use dwell_model::Checkpoint;
use dwell_sys::fs::FileExt;
use tempfile::tempdir;

use crate::{CONFIG, assert_error, llama, one_tensor, safetensors_file, write};

#[test]
fn a_gguf_header_is_limited_as_a_whole() {
    let folder = tempdir().unwrap();
    let path = write(&folder, "m.gguf", llama().key("strings", ["", "", ""]).to_bytes());
    let first = std::fs::read(&path).unwrap().windows(7).position(|it| it == b"strings").unwrap() as u64 + 7 + 16;
    let file = File::options().write(true).open(&path).unwrap();
    file.set_len(1 << 30).unwrap();
    (0..3).for_each(|index| file.write_all_at(&(50u64 << 20).to_le_bytes(), first + index * (8 + (50 << 20))).unwrap());
    assert_error(Checkpoint::open(&path), &["key strings brings the header to", "the limit is 134,217,728"]);
}

#[test]
fn the_items_of_nested_arrays_count_together() {
    let folder = tempdir().unwrap();
    let half = vec![0u64; 1 << 18];
    let mut bytes = llama().key("nested", [&half, &half]).to_bytes();
    // The same bytes, as eight times as many items of one byte.
    let first = bytes.windows(6).position(|it| it == b"nested").unwrap() + 6 + 16;
    for at in [first, first + 12 + (1 << 21)] {
        bytes[at..at + 12].copy_from_slice(&[&[0; 4][..], &(1u64 << 21).to_le_bytes()].concat());
    }
    assert_error(Checkpoint::open(&write(&folder, "m", bytes)), &["claims 4,194,306 items", "limit is 4,194,304"]);
}

#[test]
fn a_tensors_name_and_rank_are_limited_in_both_containers() {
    let folder = tempdir().unwrap();
    write(&folder, "config.json", CONFIG);
    let (name, open) = ("w".repeat(257), |bytes| Checkpoint::open(&write(&folder, "m", bytes)));
    assert_error(open(llama().tensor(&name, Format::F32, &[1], &[0.0]).to_bytes()), &["257 bytes", "limit is 256"]);
    assert_error(open(one_tensor(&name, 0.0)), &["257 bytes", "limit is 256"]);
    assert!(open(one_tensor(&name[1..], 0.0)).is_ok());
    let deep = safetensors_file(r#"{"w": {"shape": [1, 1, 1, 1, 1, 1, 1, 1, 1, "never read"]}}"#, &[]);
    assert_error(open(deep), &["9 dimensions", "limit is 8"]);
}

#[test]
fn each_text_file_is_limited() {
    let folder = tempdir().unwrap();
    let grow = |name: &str, len: u64| File::create(folder.path().join(name)).unwrap().set_len(len + 1).unwrap();
    write(&folder, "config.json", CONFIG);
    write(&folder, "m.safetensors", one_tensor("w", 0.0));
    grow("tokenizer.json", 128 << 20);
    assert_error(Checkpoint::open(folder.path()).unwrap().sidecar("tokenizer.json"), &["limit is 134,217,728"]);
    grow("config.json", 16 << 20);
    assert_error(Checkpoint::open(folder.path()), &["config.json", "limit is 16,777,216"]);
    grow("model.safetensors.index.json", 96 << 20);
    assert_error(Checkpoint::open(folder.path()), &["index.json", "limit is 100,663,296"]);
}
