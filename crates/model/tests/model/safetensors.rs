//! Folders of safetensors, good and bad.

use std::fs;

use dwell_formats::Format;
use dwell_model::{Checkpoint, Container, Result};
use tempfile::{TempDir, tempdir};

use crate::{CONFIG, INDEX, LFS_POINTER, assert_error, one_tensor, safetensors_file, write};

pub(crate) fn sample() -> Vec<u8> {
    let header = r#"{"__metadata__": {"format": "pt"},
        "w": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [8, 12]},
        "steps": {"dtype": "U64", "shape": [], "data_offsets": [0, 8]}}  "#;
    safetensors_file(header, &[0, 0, 0, 0, 0, 0, 0, 0, 0x80, 0x3f, 0x00, 0xc0])
}

fn open(config: &str, weights: impl AsRef<[u8]>) -> Result<Checkpoint> {
    let folder = tempdir().unwrap();
    write(&folder, "config.json", config);
    write(&folder, "model.safetensors", weights);
    Checkpoint::open(folder.path())
}

fn sharded() -> TempDir {
    let folder = tempdir().unwrap();
    write(&folder, "config.json", CONFIG);
    write(&folder, "model.safetensors.index.json", INDEX);
    write(&folder, "model-00001-of-00002.safetensors", one_tensor("a", 1.0));
    write(&folder, "model-00002-of-00002.safetensors", one_tensor("b", 2.0));
    write(&folder, "consolidated.safetensors", one_tensor("a", 9.0));
    folder
}

#[test]
fn a_format_that_dwell_lacks_fails_only_its_own_tensor() {
    let checkpoint = open(CONFIG, sample()).unwrap();
    let tensor = checkpoint.tensor("w").unwrap().unwrap();
    assert_eq!((tensor.format, &tensor.shape[..], tensor.values()), (Format::BF16, &[2, 1][..], vec![1.0, -2.0]));
    assert_error(checkpoint.tensor("steps"), &["tensor steps", "format U64", "BF16"]);
}

#[test]
fn integers_of_64_bits_come_in_32_and_none_wraps_around() {
    let header = r#"{"table": {"dtype": "I64", "shape": [2, 2], "data_offsets": [0, 32]}}"#;
    let data = [255, -1, (1 << 32) + 5, i64::MIN].map(i64::to_le_bytes).concat();
    let table = open(CONFIG, safetensors_file(header, &data)).unwrap().tensor("table").unwrap().unwrap();
    assert_eq!((table.format, &table.shape[..]), (Format::I32, &[2, 2][..]));
    assert_eq!(*table.data, [255, -1, i32::MAX, i32::MIN].map(i32::to_le_bytes).concat());
}

#[test]
fn settings_are_dotted_paths_and_null_is_absent() {
    let config =
        "\u{feff}{\"model_type\": \"qwen3\",\r\n\"rope\": {\"factor\": 8.0}, \"head_dim\": null, \"eos\": [1, 2]}";
    let checkpoint = open(config, sample()).unwrap();
    assert_eq!((checkpoint.container(), checkpoint.architecture()), (Container::Safetensors, "qwen3"));
    assert_eq!(checkpoint.value("rope.factor").unwrap().as_u64(), Some(8));
    assert!(checkpoint.value("eos").unwrap().as_array().unwrap().iter().map(|id| id.as_u64().unwrap()).eq([1, 2]));
    assert!(["head_dim", "rope.type", "model_type.x", ""].iter().all(|key| checkpoint.value(key).is_none()));
}

#[test]
fn shards_open_from_the_folder_or_from_one_of_them_with_or_without_an_index() {
    let folder = sharded();
    let check = || {
        for path in [folder.path(), &folder.path().join("model-00002-of-00002.safetensors")] {
            let checkpoint = Checkpoint::open(path).unwrap();
            assert_eq!(checkpoint.path(), folder.path());
            assert_eq!(["a", "b"].map(|name| checkpoint.tensor(name).unwrap().unwrap().values()[0]), [1.0, 2.0]);
        }
    };
    check();
    fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    check();
}

#[test]
fn a_path_to_a_whole_file_opens_that_file_with_the_sidecars_beside_it() {
    let folder = sharded();
    write(&folder, "chat_template.jinja", "hello");
    write(&folder, "tokenizer.json", LFS_POINTER);
    let checkpoint = Checkpoint::open(&folder.path().join("consolidated.safetensors")).unwrap();
    assert_eq!(checkpoint.tensor("a").unwrap().unwrap().values(), [9.0]);
    assert_eq!(checkpoint.sidecar("chat_template.jinja").unwrap().as_deref(), Some("hello"));
    assert_eq!(checkpoint.sidecar("absent/file.json").unwrap(), None);
    assert_error(checkpoint.sidecar("tokenizer.json"), &["tokenizer.json is a Git LFS pointer"]);
}

#[test]
fn a_missing_file_or_tensor_is_named() {
    let folder = sharded();
    fs::remove_file(folder.path().join("config.json")).unwrap();
    assert_error(Checkpoint::open(folder.path()), &["config.json is missing"]);
    let second = write(&folder, "model-00002-of-00002.safetensors", one_tensor("c", 0.0));
    assert_error(Checkpoint::open(folder.path()), &["00002.safetensors is corrupt: it lacks tensor b"]);
    fs::remove_file(second).unwrap();
    assert_error(Checkpoint::open(folder.path()), &["model-00002-of-00002.safetensors is missing", "shard 2 of 2"]);
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    let folder = sharded();
    for name in ["../x.safetensors", "/x.safetensors", "a/../../x"] {
        write(&folder, "model.safetensors.index.json", format!(r#"{{"weight_map": {{"a": "{name}"}}}}"#));
        assert_error(Checkpoint::open(folder.path()), &[name, "not in its folder"]);
    }
}

#[test]
fn bad_files_are_refused_with_the_cause() {
    let whole = sample();
    let entry = |fields: &str| safetensors_file(&format!(r#"{{"w\n": {{"dtype": "F32", {fields}}}}}"#), &[0; 8]);
    assert_error(open(CONFIG, LFS_POINTER), &["model.safetensors is a Git LFS pointer"]);
    assert_error(open(CONFIG, &whole[..20]), &["cut short: its header ends"]);
    assert_error(open(CONFIG, &whole[..whole.len() - 1]), &["cut short: tensor w ends"]);
    assert_error(open(CONFIG, [&[0xff; 8], &whole[8..]].concat()), &["its header claims", "limit is 100,000,000"]);
    assert_error(open(CONFIG, entry(r#""shape": [1]"#)), &["header is not valid", "data_offsets"]);
    assert_error(open(CONFIG, entry(r#""shape": [1], "data_offsets": [0, 8]"#)), &[r"tensor w\n claims 8 bytes"]);
    let absurd = entry(r#""shape": [4294967296, 4294967296], "data_offsets": [0, 0]"#);
    assert_error(open(CONFIG, absurd), &["claims the shape"]);
    assert_error(open("{", &whole), &["config.json is corrupt"]);
    assert_error(open("{}", &whole), &["no model_type"]);
}

#[test]
fn shards_may_count_from_zero_or_have_no_padding() {
    // As gpt-oss has them, then with the true count, then as Kimi K2 has them.
    for (numbers, width, count) in [(0..=2, 5, 2), (0..=2, 5, 3), (0..=0, 5, 0), (1..=11, 1, 11)] {
        let folder = tempdir().unwrap();
        write(&folder, "config.json", CONFIG);
        let name = |number| format!("model-{number:0width$}-of-{count:0width$}.safetensors");
        let shards = numbers.clone().map(|number| write(&folder, name(number), one_tensor(&format!("t{number}"), 0.0)));
        for path in shards.chain([folder.path().into()]).collect::<Vec<_>>() {
            assert_eq!(Checkpoint::open(&path).unwrap().tensor_names().len(), numbers.clone().count(), "{path:?}");
        }
    }
}

#[test]
fn a_missing_shard_zero_is_named_if_the_index_has_it() {
    let folder = sharded();
    write(
        &folder,
        "model.safetensors.index.json",
        INDEX.replace("}}", r#", "z": "model-00000-of-00002.safetensors"}}"#),
    );
    let opened = Checkpoint::open(&folder.path().join("model-00001-of-00002.safetensors"));
    assert_error(opened, &["model-00000-of-00002.safetensors is missing", "shard 1 of 3"]);
}
