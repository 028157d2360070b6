//! Writes models as Ollama and `huggingface_hub` lay them out.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::store::sha256;

fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().expect("a file has a folder")).expect("the test's folder is writable");
    fs::write(path, bytes).expect("the test's folder is writable");
}

/// Adds a blob to Ollama's `store`, and gives the layer that names it.
pub fn ollama_layer(store: &Path, media_type: &str, bytes: &[u8]) -> Value {
    write(&store.join(format!("blobs/sha256-{}", sha256(bytes))), bytes);
    json!({"mediaType": media_type, "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len()})
}

/// Adds a model to Ollama's `store`, and gives the path of its `manifest`, such as
/// `manifests/registry.ollama.ai/library/qwen3/30b`. Each of `layers` is a kind, such as `model`, `template` or
/// `config`, and its contents.
pub fn ollama_model(store: &Path, manifest: &str, layers: &[(&str, &[u8])]) -> PathBuf {
    let config = layers.iter().find(|(kind, _)| *kind == "config").map_or(&b"{}"[..], |(_, bytes)| bytes);
    let layers = layers.iter().filter(|(kind, _)| *kind != "config");
    let layers =
        layers.map(|(kind, bytes)| ollama_layer(store, &format!("application/vnd.ollama.image.{kind}"), bytes));
    let document = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": ollama_layer(store, "application/vnd.docker.container.image.v1+json", config),
        "layers": Value::from_iter(layers),
    });
    write(&store.join(manifest), document.to_string().as_bytes());
    store.join(manifest)
}

/// Adds files of one `commit` of `repo` to the hub's `cache`, makes that `main`, and gives its snapshot.
pub fn hub_snapshot(cache: &Path, repo: &str, commit: &str, files: &[(&str, &[u8])]) -> PathBuf {
    let folder = cache.join(format!("models--{}", repo.replace('/', "--")));
    let snapshot = folder.join("snapshots").join(commit);
    for (name, bytes) in files {
        let (blob, link) = (format!("blobs/{}", sha256(bytes)), snapshot.join(name));
        write(&folder.join(&blob), bytes);
        let target = "../".repeat(2 + name.matches('/').count()) + &blob;
        let linked =
            fs::create_dir_all(link.with_file_name("")).and_then(|()| dwell_sys::fs::symlink(target.as_ref(), &link));
        // As `huggingface_hub` does where it may make no links.
        linked.or_else(|_| fs::rename(folder.join(&blob), &link)).expect("the test's folder is writable");
    }
    write(&folder.join("refs/main"), commit.as_bytes());
    snapshot
}
