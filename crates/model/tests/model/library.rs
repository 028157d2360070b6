//! Listing the models of three stores, and finding them by name.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use dwell_formats::Format;
use dwell_model::testing::{hub_snapshot, ollama_layer, ollama_model};
use dwell_model::{Checkpoint, Container, Library, Source, Store, find_name, known_names};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::mock::{Mock, sha256};
use crate::{CONFIG, INDEX, assert_error, gguf_shard, llama, one_tensor, write};

const QWEN: &str = "manifests/registry.ollama.ai/library/qwen3/30b";

/// A user's home, with the stores in their default places.
pub(crate) struct Home(pub(crate) TempDir);

impl Home {
    pub(crate) fn new() -> Self {
        Self(tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn library(&self) -> Library {
        Library::from_variables(&|name| match name {
            dwell_sys::dirs::HOME => Some(self.0.path().into()),
            // Otherwise a service's models on this machine would be listed too.
            "OLLAMA_MODELS" => Some("~/.ollama/models".into()),
            "HF_HUB_OFFLINE" => Some("1".into()),
            _ => None,
        })
    }

    pub(crate) fn hub(&self, repo: &str, commit: &str, files: &[(&str, &[u8])]) -> PathBuf {
        hub_snapshot(&self.path(".cache/huggingface/hub"), repo, commit, files)
    }

    pub(crate) fn ollama(&self, manifest: &str, layers: &[(&str, &[u8])]) -> PathBuf {
        ollama_model(&self.path(".ollama/models"), manifest, layers)
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.library().list().into_iter().map(|entry| entry.name).collect()
    }
}

/// A model whose tensor `t` is this number.
pub(crate) fn gguf(number: f32) -> Vec<u8> {
    llama().tensor("t", Format::F32, &[1], &[number]).to_bytes()
}

fn number_of(library: &Library, name: &str) -> f32 {
    library.open_headers(name, &mut |_| {}).unwrap().tensor("t").unwrap().unwrap().values()[0]
}

fn stocked() -> Home {
    let home = Home::new();
    let text: [(&str, &[u8]); 3] =
        [("config.json", CONFIG.as_bytes()), ("tokenizer.json", b"{}"), ("tokenizer_config.json", b"{ }")];
    home.hub("Org/Small-Instruct", "a", &[&text[..], &[("model.safetensors", &one_tensor("t", 1.0))]].concat());
    home.hub("Org/Big-GGUF", "old", &[("Big-Q8_0.gguf", &gguf(2.0))]);
    let files = [("Big-Q4_K_M.gguf", &gguf(3.0)[..]), ("UD/Big-UD-Q4_K_M.gguf", &gguf(4.0)), ("mmproj-F16.gguf", b"x")];
    home.hub("Org/Big-GGUF", "new", &files);
    home.ollama(QWEN, &[("model", &gguf(5.0))]);
    home.ollama("manifests/registry.ollama.ai/library/llama3/latest", &[("model", &gguf(6.0))]);
    home.ollama("manifests/registry.ollama.ai/someone/llama3/latest", &[("model", &gguf(7.0))]);
    home.ollama("manifests/hf.co/other/Tiny-GGUF/Q8_0", &[("model", &gguf(8.0))]);
    write(home.path(".lmstudio/models"), "community/Mid-GGUF/Mid-Q6_K.gguf", gguf(9.0));
    write(home.path(".lmstudio/models"), "Org/Big-GGUF/Big-Q8_0.gguf", gguf(10.0));
    home
}

#[test]
fn every_model_of_the_three_stores_is_listed_and_opens_by_its_name() {
    let home = stocked();
    // None of these is a whole model.
    home.hub("Org/Half", "a", &[("m-00001-of-00002.gguf", &gguf_shard(0, 2))]);
    home.hub(
        "Org/Index",
        "a",
        &[("config.json", CONFIG.as_bytes()), ("model.safetensors.index.json", INDEX.as_bytes())],
    );
    home.ollama("manifests/registry.ollama.ai/library/huge/cloud", &[]);
    write(home.path(".lmstudio/models"), "community/Mid-GGUF/downloading_Mid-Q8_0.gguf.part", gguf(0.0));
    write(home.path(".ollama/models/manifests/registry.ollama.ai/library/qwen3"), ".DS_Store", "x");

    let expected = [
        ("community/Mid-GGUF:Q6_K", Store::LmStudio, 9.0),
        ("hf.co/other/Tiny-GGUF:Q8_0", Store::Ollama, 8.0),
        ("llama3:latest", Store::Ollama, 6.0),
        ("lmstudio/Org/Big-GGUF:Q8_0", Store::LmStudio, 10.0),
        ("Org/Big-GGUF:Q4_K_M", Store::Hub, 3.0),
        ("Org/Big-GGUF:Q8_0", Store::Hub, 2.0),
        ("Org/Big-GGUF:UD-Q4_K_M", Store::Hub, 4.0),
        ("Org/Small-Instruct", Store::Hub, 1.0),
        ("qwen3:30b", Store::Ollama, 5.0),
        ("someone/llama3:latest", Store::Ollama, 7.0),
    ];
    let (library, entries) = (home.library(), home.library().list());
    let found = entries.iter().map(|entry| (&*entry.name, entry.store, number_of(&library, &entry.name)));
    assert_eq!(Vec::from_iter(found), expected);
    assert_eq!((entries[0].bytes, entries[0].container), (gguf(9.0).len() as u64, Container::Gguf));
    let small = (one_tensor("t", 1.0).len() + CONFIG.len() + 5) as u64;
    assert_eq!((entries[7].bytes, entries[7].container), (small, Container::Safetensors));
    assert_eq!(entries[8].bytes, gguf(5.0).len() as u64 + 2);
    assert_eq!(entries[8].digest, sha256(&fs::read(home.path(".ollama/models").join(QWEN)).unwrap()));
}

#[test]
fn a_short_name_in_either_case_means_the_model_that_it_leaves_least_out_of() {
    let home = stocked();
    for (name, number) in [
        ("small-instruct", 1.0),
        ("SMALL-INSTRUCT:latest", 1.0),
        ("org/small-instruct", 1.0),
        ("org/big-gguf", 3.0),
        ("big:q4_k_m", 3.0),
        ("Big-GGUF:ud-q4_k_m", 4.0),
        ("QWEN3:30B", 5.0),
        ("qwen3", 5.0),
        ("llama3", 6.0),
        ("someone/llama3", 7.0),
        ("tiny", 8.0),
        ("mid", 9.0),
    ] {
        assert_eq!(number_of(&home.library(), name), number, "{name}");
    }
}

#[test]
fn an_ambiguous_or_misspelt_name_lists_the_candidates() {
    let home = stocked();
    let locate = |name| home.library().locate(name, &mut |_| {});
    assert_error(locate("big"), &["any of 4", "Org/Big-GGUF:Q4_K_M, Org/Big-GGUF:Q8_0"]);
    assert_error(locate("smal-instruct"), &["does not exist", "did you mean Org/Small-Instruct?"]);
    assert_error(locate("small"), &["did you mean Org/Small-Instruct?"]);
    assert_error(locate("qwen3:31b"), &["did you mean qwen3:30b or "]);
    assert_error(locate("gpt-oss"), &["gpt-oss:20b", "gpt-oss:120b"]);
    assert_error(locate("Org/Smal-Instruct"), &["HF_HUB_OFFLINE", "did you mean Org/Small-Instruct?"]);
    assert_error(locate("zzz"), &["zzz does not exist", "help: `dwell list`"]);
    assert_error(locate("small.gguf"), &["small.gguf does not exist\n"]);
    // The hub's default is Q4_K_M, and another quantisation does not stand in for it.
    assert_error(locate("community/Mid-GGUF"), &["HF_HUB_OFFLINE", "did you mean community/Mid-GGUF:Q6_K?"]);
}

#[test]
fn find_takes_no_path_and_no_repository() {
    let home = stocked();
    let path = home.path(".lmstudio/models/community/Mid-GGUF/Mid-Q6_K.gguf");
    for name in [path.to_str().unwrap(), "Org/Absent", "gpt-oss:20b", "", ":", "/"] {
        assert_error(home.library().find(name), &["there is no model named"]);
    }
    assert_eq!(find_name("A", &["a", "A"]).unwrap(), 1);
}

#[test]
fn a_well_known_name_means_its_repository_unless_a_model_here_has_it() {
    let home = Home::new();
    for (name, repo) in known_names() {
        assert!(matches!(home.library().resolve(name.to_uppercase()), Ok(Source::Hub(it)) if it == repo), "{name}");
        assert_error(home.library().locate(name, &mut |_| {}), &[repo, "HF_HUB_OFFLINE"]);
    }
    home.hub("Qwen/Qwen3-30B-A3B-GGUF", "a", &[("Qwen3-30B-A3B-Q4_K_M.gguf", &gguf(1.0))]);
    assert_eq!(home.library().find("qwen3:30b").unwrap().name, "Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M");
    home.ollama(QWEN, &[("model", &gguf(2.0))]);
    assert_eq!(number_of(&home.library(), "qwen3:30b"), 2.0);
}

#[test]
fn lm_studios_folder_is_where_its_settings_say() {
    let home = Home::new();
    let model = |folder: &str, name: &str| write(home.path(folder), format!("p/{name}/m-Q4_0.gguf"), gguf(0.0));
    model(".cache/lm-studio/models", "old");
    assert_eq!(home.names(), ["p/old:Q4_0"]);
    model("moved/models", "moved");
    write(home.0.path(), ".lmstudio-home-pointer", format!("{}\r\n", home.path("moved").display()));
    assert_eq!(home.names(), ["p/moved:Q4_0"]);
    model("disk", "chosen");
    write(home.path("moved"), "settings.json", format!("\u{feff}{}", json!({"downloadsFolder": home.path("disk")})));
    assert_eq!(home.names(), ["p/chosen:Q4_0"]);
}

#[test]
fn ollamas_own_store_is_found_with_no_variable() {
    let home = Home::new();
    home.ollama("manifests/registry.ollama.ai/library/only-in-this-test/1b", &[("model", &gguf(1.0))]);
    let library =
        Library::from_variables(&|name| (name == dwell_sys::dirs::HOME).then(|| OsString::from(home.0.path())));
    assert_eq!(number_of(&library, "only-in-this-test"), 1.0);
}

#[test]
fn a_list_of_manifests_means_its_gguf_and_hides_the_older_manifest() {
    let (home, kind) = (Home::new(), "application/vnd.docker.distribution.manifest.v2+json");
    let store = home.path(".ollama/models");
    home.ollama(QWEN, &[("model", &gguf(1.0))]);
    let child = |runner: &str, layer: (&str, &[u8])| {
        let mut child = ollama_layer(&store, kind, &fs::read(home.ollama("scratch", &[layer])).unwrap());
        child["runner"] = runner.into();
        child
    };
    let absent = json!({"digest": format!("sha256:{}", "0".repeat(64)), "runner": "llamacpp"});
    let children = [child("mlx", ("tensor", b"x")), absent, child("ggml", ("model", &gguf(2.0)))];
    let list = json!({"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children});
    write(&store, "manifests-v2/ollama.com/library/qwen3/30b", list.to_string());
    assert_eq!(home.names(), ["qwen3:30b"]);
    assert_eq!(number_of(&home.library(), "qwen3:30b"), 2.0);
}

#[test]
fn a_manifest_opens_with_its_shards_and_what_its_modelfile_set() {
    let layers: [(&str, &[u8]); 6] = [
        ("model", &gguf_shard(0, 2)),
        ("model", &gguf_shard(1, 2)),
        ("template", b"{{ .Prompt }}!"),
        ("system", b"Be brief."),
        ("params", br#"{"temperature": 0.25, "repeat_last_n": -1, "stop": ["x"]}"#),
        ("config", br#"{"renderer": "qwen3.5"}"#),
    ];
    let home = Home::new();
    let checkpoint = Checkpoint::open(&home.ollama(QWEN, &layers)).unwrap();
    assert_eq!(Vec::from_iter(checkpoint.tensor_names()), ["t0", "t1"]);
    let sampling = |key| checkpoint.value(&format!("general.sampling.{key}")).and_then(|value| value.as_f64());
    assert_eq!(["temp", "penalty_last_n", "top_k"].map(sampling), [Some(0.25), Some(-1.0), None]);
    let modelfile = checkpoint.modelfile().unwrap();
    let texts = [&modelfile.template, &modelfile.system, &modelfile.renderer].map(|text| text.as_deref().unwrap());
    assert_eq!(texts, ["{{ .Prompt }}!", "Be brief.", "qwen3.5"]);
}

#[test]
fn an_ollama_model_that_cannot_open_is_listed_and_says_why() {
    let home = Home::new();
    let refused = |manifest: &Path, phrases: &[&str]| {
        assert_eq!(home.names(), ["qwen3:30b"]);
        assert_error(Checkpoint::open(manifest), phrases);
    };
    refused(&home.ollama(QWEN, &[("model", &gguf(1.0)), ("adapter", b"x")]), &["LoRA adapter"]);
    refused(&home.ollama(QWEN, &[("tensor", b"x")]), &["MLX"]);
    refused(&home.ollama(QWEN, &[("model", &gguf(1.0)), ("params", b"{")]), &["damaged", "ollama pull"]);
    let manifest = home.ollama(QWEN, &[("model", &gguf(1.0))]);
    fs::remove_file(home.path(&format!(".ollama/models/blobs/sha256-{}", sha256(&gguf(1.0))))).unwrap();
    refused(&manifest, &["is missing", "ollama pull"]);
    let text = fs::read_to_string(&manifest).unwrap();
    fs::write(&manifest, text.replace(&sha256(&gguf(1.0)), "../../x")).unwrap();
    refused(&manifest, &["is not a digest"]);
    fs::write(&manifest, &text[..40]).unwrap();
    refused(&manifest, &["its manifest cannot be read"]);
}

#[test]
fn a_quantisation_has_the_name_of_its_mixture_or_of_most_of_its_weights() {
    let folder = tempdir().unwrap();
    for (file_type, name) in [(15u32, "Q4_K_M"), (7, "Q8_0")] {
        let mut file = llama();
        file.key("general.file_type", file_type).tensor("a", Format::Q8_0, &[2, 32], &[0.0; 64]);
        let path = write(&folder, "m.gguf", file.tensor("b", Format::F32, &[32], &[0.0; 32]).to_bytes());
        let checkpoint = Checkpoint::open(&path).unwrap();
        assert_eq!((checkpoint.quantization().unwrap(), checkpoint.parameters()), (name.into(), 96));
    }
}

#[test]
fn an_update_asks_for_the_newest_revision_and_downloads_only_what_changed() {
    let mock = Mock::new(&[("m.gguf", &gguf(1.0))]);
    let first = mock.locate("owner/repo").unwrap();
    mock.set_commit("b");
    assert_eq!(mock.locate("owner/repo").unwrap(), first);
    mock.requests();
    let second = mock.hub(&[]).update("owner/repo", &mut |_| {}).unwrap();
    assert_eq!((&second, mock.locate("owner/repo").unwrap()), (&mock.cached("snapshots/b/m.gguf"), second.clone()));
    // Without links there is no blob to share.
    assert_eq!(mock.requests().iter().any(|request| request.to_storage), cfg!(windows) && !first.is_symlink());
}
