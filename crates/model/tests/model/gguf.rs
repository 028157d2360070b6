//! GGUF files, good and bad.

use dwell_formats::Format;
use dwell_model::{Checkpoint, Container, Result, Value};
use tempfile::tempdir;

use crate::{LFS_POINTER, assert_error, gguf_shard, llama, write};

/// Written by make_sample.py.
pub(crate) const SAMPLE: &[u8] = include_bytes!("sample.gguf");

fn open(bytes: impl AsRef<[u8]>) -> Result<Checkpoint> {
    // The name has no extension: a file is known by its contents.
    Checkpoint::open(&write(tempdir().unwrap().path(), "modèle 1", bytes))
}

/// The sample, with `bytes` written at `skip` bytes after the first `marker`.
fn patched(marker: &str, skip: usize, bytes: &[u8]) -> Vec<u8> {
    let at = SAMPLE.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap() + marker.len() + skip;
    [&SAMPLE[..at], bytes, &SAMPLE[at + bytes.len()..]].concat()
}

#[test]
fn keys_of_every_type_read_as_the_gguf_package_wrote_them() {
    let checkpoint = open(SAMPLE).unwrap();
    let value = |key| checkpoint.value(key).unwrap();
    assert_eq!((checkpoint.container(), checkpoint.architecture()), (Container::Gguf, "llama"));
    assert_eq!(["u8", "u16", "u32", "u64"].map(|key| value(key).as_u64().unwrap()), [200, 60_000, 4_000_000_000, !0]);
    let signed = ["i8", "i16", "i32", "i64"].map(|key| value(key).to_string());
    assert_eq!(signed, ["-100", "-30000", "-2000000000", "-9223372036854775808"]);
    assert_eq!(["f32", "f64", "u8"].map(|key| value(key).as_f64().unwrap()), [0.25, 0.1, 200.0]);
    assert_eq!((value("i8").as_u64(), value("f32").as_u64(), value("bool").as_bool()), (None, None, Some(true)));

    let numbers = |value: &Value| value.as_array().unwrap().iter().map(|n| n.as_f64().unwrap()).collect::<Vec<_>>();
    assert!(value("words").as_array().unwrap().strings().unwrap().eq(["a", "", "naïve"]));
    assert!(value("scores").as_array().unwrap().strings().is_none());
    assert_eq!(numbers(value("scores")), [0.5, -1.5]);
    assert!(value("nested").as_array().unwrap().iter().map(|row| numbers(&row)).eq([vec![1.0, 2.0], vec![3.0]]));
}

#[test]
fn tensors_read_outermost_first_in_versions_2_and_3() {
    for version in [2, 3] {
        let checkpoint = open(patched("GGUF", 0, &[version])).unwrap();
        let matrix = checkpoint.tensor("matrix").unwrap().unwrap();
        assert_eq!((&matrix.shape[..], matrix.values()), (&[2, 3][..], vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0]));
        assert_eq!(checkpoint.tensor("halves").unwrap().unwrap().values(), [1.5, -2.0]);
        assert!(checkpoint.tensor_names().eq(["halves", "matrix"]));
        assert!(checkpoint.tensor("absent").unwrap().is_none());
    }
}

#[test]
fn bytes_outlive_their_checkpoint_and_their_release() {
    let row = open(SAMPLE).unwrap().tensor("matrix").unwrap().unwrap().data.slice(12..).slice(4..8);
    row.release();
    assert_eq!(*row, 4f32.to_le_bytes());
}

#[test]
fn a_file_cut_anywhere_before_its_last_tensor_ends_is_cut_short() {
    let end = SAMPLE.len() - 256 + 4;
    for len in 4..end {
        assert_error(open(&SAMPLE[..len]), &["modèle 1 is cut short"]);
    }
    assert_error(open(&SAMPLE[..end - 1]), &["tensor halves ends at byte 1,028, but the file has 1,027"]);
    assert!(open(&SAMPLE[..end]).is_ok());
}

#[test]
fn absurd_sizes_are_refused_with_the_limit() {
    for (marker, skip, claim) in [
        ("GGUF", 4, "tensors"),
        ("GGUF", 12, "keys"),
        ("GGUF", 20, "the name of a key claims"),
        ("general.architecture", 4, "key general.architecture claims"),
        ("words", 8, "key words claims 18,446,744,073,709,551,615 items"),
        ("matrix", 0, "dimensions"),
        ("matrix", 4, "tensor matrix claims the shape"),
    ] {
        assert_error(open(patched(marker, skip, &[0xff; 8])), &["is corrupt", claim, "the limit is"]);
    }
    assert_error(open(llama().key("deep", [[[[[1u8]]]]]).to_bytes()), &["key deep claims 5 levels of arrays"]);
}

#[test]
fn a_header_that_contradicts_itself_is_corrupt() {
    assert_error(open(patched("u16", 0, &[99])), &["key u16 has the unknown type 99"]);
    assert_error(open(patched("general.alignment", 4, &[0; 4])), &["alignment is 0"]);
    assert_error(open(patched("halves", 16, &[4])), &["tensor halves is not aligned to 256"]);
    assert_error(open(patched("halves", 16, &[0; 8])), &["overlaps"]);
    assert_error(open(patched("halves", 17, &[0xff; 7])), &["tensor halves lies beyond the end of any file"]);
    assert_error(open(patched("matrix", 20, &[12])), &["rows of 3, which are not whole Q4_K blocks of 256"]);
    let twice = llama().tensor("w", Format::F32, &[1], &[0.0]).tensor("w", Format::F32, &[1], &[0.0]).to_bytes();
    assert_error(open(twice), &["tensor w appears twice"]);
    assert_error(open(patched("matrix", 4, &[0])).unwrap().tensor("matrix"), &["tensor matrix is empty"]);
}

#[test]
fn other_versions_and_byte_orders_are_named() {
    assert_error(open(patched("GGUF", 0, &[1])), &["is GGUF version 1"]);
    assert_error(open(patched("GGUF", 0, &[0, 0, 0, 3])), &["is big-endian GGUF"]);
}

#[test]
fn an_unknown_format_is_named_with_the_known_ones() {
    let file = llama().raw_tensor("w", 34, &[256], &[0; 54]).raw_tensor("x", 999, &[1], &[0]).to_bytes();
    let checkpoint = open(file).unwrap();
    assert_error(checkpoint.tensor("w"), &["tensor w", "TQ1_0", "F32, F16, BF16, Q4_0, Q8_0, Q4_K, Q5_K, Q6_K"]);
    assert_error(checkpoint.tensor("x"), &["format number 999"]);
}

#[test]
fn a_file_that_is_no_model_is_called_what_it_is() {
    assert_error(open(LFS_POINTER), &["is a Git LFS pointer", "git lfs pull"]);
    assert_error(open(""), &["it is empty"]);
    assert_error(open("\n<!DOCTYPE html>"), &["web page"]);
    assert_error(open(b"PK\x03\x04"), &["PyTorch"]);
    assert_error(open(b"tjgg\x03\0\0\0"), &["before GGUF"]);
    assert_error(open("Some notes of mine"), &["neither GGUF nor safetensors"]);
    assert_error(open(gguf_shard(1, 1)), &["no key general.architecture"]);
    assert_error(Checkpoint::open("no/such/file".as_ref()), &["no/such/file does not exist"]);
}

#[test]
fn any_shard_or_their_folder_opens_them_all() {
    let folder = tempdir().unwrap();
    let shards = [0, 1, 2].map(|i| write(&folder, format!("m-0000{}-of-00003.GGUF", i + 1), gguf_shard(i, 3)));
    for path in [&shards[0], &shards[2], folder.path()] {
        let checkpoint = Checkpoint::open(path).unwrap();
        assert_eq!(checkpoint.path(), shards[0]);
        assert!(checkpoint.tensor_names().eq(["t0", "t1", "t2"]));
        assert_eq!(checkpoint.tensor("t2").unwrap().unwrap().values(), [2.0]);
    }
}

#[test]
fn a_missing_foreign_or_renamed_shard_is_named() {
    let folder = tempdir().unwrap();
    let first = write(&folder, "m-00001-of-00002.gguf", gguf_shard(0, 2));
    assert_error(Checkpoint::open(&first), &["m-00002-of-00002.gguf is missing", "shard 2 of 2"]);
    write(&folder, "m-00002-of-00002.gguf", LFS_POINTER);
    assert_error(Checkpoint::open(&first), &["m-00002-of-00002.gguf is a Git LFS pointer"]);
    write(&folder, "m-00002-of-00002.gguf", gguf_shard(1, 3));
    assert_error(Checkpoint::open(&first), &["its name says that it is shard 2 of 2"]);
    assert_error(open(gguf_shard(0, 2)), &["one of 2 shards", "-00001-of-00002.gguf"]);
}

#[test]
fn a_folder_opens_only_if_it_holds_one_model() {
    let folder = tempdir().unwrap();
    assert_error(Checkpoint::open(folder.path()), &["holds no GGUF or safetensors file"]);
    write(&folder, "mmproj-f16.gguf", SAMPLE);
    write(&folder, "tokenizer.json", "{}");
    let path = write(&folder, "a.bin", SAMPLE);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_eq!((checkpoint.path(), checkpoint.sidecar("tokenizer.json").unwrap()), (&*path, None));
    write(&folder, "b.gguf", SAMPLE);
    assert_error(Checkpoint::open(folder.path()), &["several models: a.bin, b.gguf"]);
}
