//! Opening a model on the hub from its headers alone.

use dwell_formats::Format;
use dwell_model::{Checkpoint, Result};

use crate::mock::{COMMIT, Mock, Reply};
use crate::{CONFIG, INDEX, LFS_POINTER, assert_error, gguf_shard, llama, one_tensor, safetensors_file};

const WEIGHTS: usize = 1 << 20;

fn open(mock: &Mock) -> Result<Checkpoint> {
    mock.hub(&[]).open_headers("owner/repo", &mut |_| {})
}

/// The bytes that were asked of the storage. Each request must be for a closed range.
fn fetched(mock: &Mock) -> usize {
    let requests = mock.requests().into_iter().filter(|request| request.to_storage);
    requests.map(|request| request.range_end().unwrap() - request.range_start().unwrap()).sum()
}

/// A header of 600 kB, 4 MiB of weights, and then RoPE's factors.
fn gguf() -> Vec<u8> {
    let mut file = llama();
    file.key("notes", vec!["a".repeat(992).as_str(); 600]).tensor("w", Format::F32, &[WEIGHTS], &vec![1.0; WEIGHTS]);
    file.tensor("rope_freqs.weight", Format::F32, &[2], &[1.0, 8.0]).to_bytes()
}

#[test]
fn a_ggufs_keys_shapes_and_rope_factors_come_without_its_weights() {
    let mock = Mock::new(&[("m.gguf", &gguf())]);
    let checkpoint = open(&mock).unwrap();
    assert!(checkpoint.is_header_only());
    assert_eq!(checkpoint.value("notes").unwrap().as_array().unwrap().len(), 600);
    assert_eq!(checkpoint.tensor_shape("w"), Some(&[WEIGHTS][..]));
    assert_eq!(checkpoint.tensor("rope_freqs.weight").unwrap().unwrap().values(), [1.0, 8.0]);
    assert_eq!(fetched(&mock), (1 << 20) + 8);
    assert!(!mock.cached("").exists());

    mock.locate("owner/repo").unwrap();
    mock.requests();
    assert!(!open(&mock).unwrap().is_header_only() && mock.requests().is_empty());
}

#[test]
fn a_table_of_experts_for_each_token_comes_with_the_headers() {
    for (dtype, size) in [("I64", 8), ("I32", 4)] {
        let len = 129_280 * 6 * size;
        let header = format!(r#"{{"gate.tid2eid":{{"dtype":"{dtype}","shape":[129280,6],"data_offsets":[0,{len}]}}}}"#);
        let file = safetensors_file(&header, &[5, 0, 0, 0, 0, 0, 0, 0][..size].repeat(len / size));
        let mock = Mock::new(&[("config.json", CONFIG.as_bytes()), ("model.safetensors", &file)]);
        assert_eq!(open(&mock).unwrap().tensor("gate.tid2eid").unwrap().unwrap().values().last(), Some(&5.0));
    }
}

#[test]
fn every_shard_is_described_and_only_the_configuration_is_cached() {
    let header = r#"{"a":{"dtype":"F32","shape":[1048576],"data_offsets":[0,4194304]},
        "sizes":{"dtype":"I64","shape":[1],"data_offsets":[4194304,4194312]}}"#;
    let (large, small) = (safetensors_file(header, &vec![7; 4 * WEIGHTS + 8]), one_tensor("b", 2.0));
    let mock = Mock::new(&[
        ("config.json", CONFIG.as_bytes()),
        ("tokenizer.json", b"{}"),
        ("model.safetensors.index.json", INDEX.as_bytes()),
        ("model-00001-of-00002.safetensors", &large),
        ("model-00002-of-00002.safetensors", &small),
    ]);
    let checkpoint = open(&mock).unwrap();
    assert!(checkpoint.tensor_names().eq(["a", "b", "sizes"]));
    assert_eq!(*checkpoint.raw_tensor("sizes", "I64", 8).unwrap(), [7; 8]);
    assert_error(checkpoint.sidecar("tokenizer.json"), &["only the headers"]);
    assert_eq!(fetched(&mock), (256 << 10) + 8 + small.len());
    assert_eq!(mock.cached("snapshots").join(COMMIT).read_dir().unwrap().count(), 2);
    assert_error(mock.hub(&[("HF_HUB_OFFLINE", "1")]).locate("owner/repo", &mut |_| {}), &["nor whole in the cache"]);

    let shards = [gguf_shard(0, 2), gguf_shard(1, 2)];
    let mock = Mock::new(&[("q/m-00001-of-00002.gguf", &shards[0]), ("q/m-00002-of-00002.gguf", &shards[1])]);
    assert!(open(&mock).unwrap().tensor_names().eq(["t0", "t1"]));
}

#[test]
fn headers_come_from_a_server_that_ignores_ranges_and_drops_a_connection() {
    let (file, mut is_first) = (gguf(), true);
    let mock = Mock::new(&[("m.gguf", &file)]);
    mock.fault(move |request, reply| match request.to_storage {
        true if std::mem::take(&mut is_first) => Reply { body: Vec::new(), ..reply },
        true => Reply::new(200, &file[..]),
        false => reply,
    });
    assert_eq!(open(&mock).unwrap().tensor("rope_freqs.weight").unwrap().unwrap().values(), [1.0, 8.0]);
}

#[test]
fn a_bad_file_is_refused_as_it_would_be_on_disk() {
    let file = gguf();
    for (bytes, phrase) in [
        (&file[..0], "it is empty"),
        (&file[..400_000], "is cut short: key notes"),
        (&file[..2_000_000], "is cut short: tensor w"),
        (LFS_POINTER.as_bytes(), "Git LFS pointer"),
        (&one_tensor("a", 1.0), "not a GGUF file"),
    ] {
        assert_error(open(&Mock::new(&[("m.gguf", bytes)])), &["m.gguf", phrase]);
    }
}
