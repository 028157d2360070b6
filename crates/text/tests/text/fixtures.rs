//! Checkpoints that hold a tokenizer and no weights to speak of.

use std::fs;

use dwell_model::Checkpoint;
use dwell_model::testing::{GgufValue, GgufWriter, ollama_model};
use dwell_text::{ChatTemplate, Delta, Error, Message, ReplyParser, Tokenizer};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) struct Fixture {
    checkpoint: Checkpoint,
    _folder: TempDir,
}

impl Fixture {
    /// A safetensors folder with these files. A string is written as it is, anything else as JSON.
    pub(crate) fn folder(files: &[(&str, Value)]) -> Self {
        let folder = TempDir::new().unwrap();
        let header = br#"{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
        let weights = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 4]].concat();
        fs::write(folder.path().join("model.safetensors"), weights).unwrap();
        fs::write(folder.path().join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
        for (name, content) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content.as_str().map_or(content.to_string(), str::to_owned)).unwrap();
        }
        Self { checkpoint: Checkpoint::open(folder.path()).unwrap(), _folder: folder }
    }

    /// A GGUF file with these keys under `tokenizer.ggml`, and `chat_template` under `tokenizer`.
    pub(crate) fn gguf(keys: &Value) -> Self {
        Self::gguf_of("llama", keys)
    }

    pub(crate) fn gguf_of(architecture: &str, keys: &Value) -> Self {
        let mut writer = GgufWriter::new();
        writer.key("general.architecture", architecture);
        for (name, value) in keys.as_object().unwrap() {
            let key = &format!("tokenizer.{}{name}", if name == "chat_template" { "" } else { "ggml." });
            let written = put::<bool>(&mut writer, key, value)
                || put::<i32>(&mut writer, key, value)
                || put::<String>(&mut writer, key, value)
                || put::<Vec<i32>>(&mut writer, key, value)
                || put::<Vec<f32>>(&mut writer, key, value)
                || put::<Vec<String>>(&mut writer, key, value);
            assert!(written, "GGUF cannot hold {value}");
        }
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.gguf");
        writer.write(&path).unwrap();
        Self { checkpoint: Checkpoint::open(&path).unwrap(), _folder: folder }
    }

    /// Such a GGUF file in Ollama's store, with these other layers.
    pub(crate) fn ollama(keys: &Value, layers: &[(&str, &str)]) -> Self {
        let Self { checkpoint, _folder } = Self::gguf(keys);
        let gguf = fs::read(checkpoint.path()).unwrap();
        let layers = layers.iter().map(|(kind, text)| (*kind, text.as_bytes())).chain([("model", &gguf[..])]);
        let manifest = ollama_model(_folder.path(), "manifests/host/library/m/latest", &Vec::from_iter(layers));
        Self { checkpoint: Checkpoint::open(&manifest).unwrap(), _folder }
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer, Error> {
        Tokenizer::load(&self.checkpoint)
    }

    pub(crate) fn template(&self) -> Result<Option<ChatTemplate>, Error> {
        ChatTemplate::load(&self.checkpoint)
    }
}

/// Writes the key if its value is a `T`.
fn put<T: GgufValue + DeserializeOwned>(writer: &mut GgufWriter, key: &str, value: &Value) -> bool {
    T::deserialize(value).map(|value| writer.key(key, value)).is_ok()
}

pub(crate) const BC: u32 = 256;
pub(crate) const AB: u32 = 257;
pub(crate) const ABC: u32 = 258;
pub(crate) const BOS: u32 = 259;
pub(crate) const EOS: u32 = 260;
pub(crate) const IM_END: u32 = 261;
pub(crate) const THINK: u32 = 262;

/// GPT-2's character for each byte.
pub(crate) fn byte_characters() -> Vec<char> {
    let mut spare = '\u{100}'..;
    let printable = |c: &char| c.is_ascii_graphic() || (*c > '\u{a0}' && *c != '\u{ad}');
    ('\0'..='\u{ff}').map(|c| Some(c).filter(printable).or_else(|| spare.next()).unwrap()).collect()
}

/// Token `b` is byte `b`; the constants above follow. No merge leads to "abc".
fn byte_level_tokens() -> Vec<String> {
    let bytes = byte_characters().into_iter().map(String::from);
    bytes.chain(["bc", "ab", "abc", "<s>", "</s>", "<|im_end|>", "<think>"].map(String::from)).collect()
}

pub(crate) fn gguf_keys(pre: &str) -> Value {
    json!({
        "model": "gpt2", "pre": pre, "tokens": byte_level_tokens(), "merges": ["b c", "a b"],
        "token_type": ([vec![1; 259], vec![3, 3, 3, 4]].concat()), "bos_token_id": BOS, "eos_token_id": EOS,
    })
}

pub(crate) fn tokenizer_json() -> Value {
    let tokens = byte_level_tokens();
    let vocab: Value = tokens.iter().zip(0..BOS).collect();
    let added = (BOS..=THINK).map(|id| json!({"id": id, "content": tokens[id as usize], "special": id != THINK}));
    json!({
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"<s>": {"ids": [BOS]}},
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": [["b", "c"], ["a", "b"]]},
    })
}

pub(crate) fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// The text that each token completes, and then what the end of them does.
pub(crate) fn decode_each(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
    let mut parser = ReplyParser::plain(tokenizer);
    let read = |token: Option<&u32>| {
        let mut deltas = Vec::new();
        match token {
            Some(&token) => parser.push(token, &mut deltas),
            None => parser.finish(&mut deltas),
        };
        deltas.iter().map(|delta| if let Delta::Text(text) = delta { text } else { "?" }).collect()
    };
    tokens.iter().map(Some).chain([None]).map(read).collect()
}

pub(crate) fn decode(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    decode_each(tokenizer, tokens).concat()
}

pub(crate) fn messages(list: &Value) -> Vec<Message> {
    list.as_array().unwrap().iter().map(|message| message.as_object().unwrap().clone().into()).collect()
}

/// SplitMix64, so that a seed gives the same cases everywhere.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound
    }

    pub(crate) fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}
