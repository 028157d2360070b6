//! The `tokenizer.*` keys of a GGUF file.

use dwell_model::{Checkpoint, Value};

use super::eos;
use super::named::{KIMI, Pretokenizer};
use super::spec::{TemplateSources, TokenizerSpec};
use crate::added_tokens::StripFlags;
use crate::bpe::{Bpe, Merges};
use crate::charsmap::Charsmap;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::postprocessor::PostProcessor;
use crate::pretokenizer::{BertNormalizer, Step};
use crate::unigram::Unigram;
use crate::vocabulary::{Alphabet, SPACE, TokenType, Vocabulary};
use crate::wordpiece::{MAX_WORD_CHARS, WordPiece};

/// Gemma 4's special tokens that converters type as user-defined or normal.
const GEMMA4_SPECIAL: [&str; 10] = [
    "<eos>",
    "<|turn>",
    "<turn|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

pub(super) fn load(checkpoint: &Checkpoint) -> Result<TokenizerSpec> {
    let keys = Keys(checkpoint);
    let model = keys.get("model").and_then(Value::as_str).ok_or_else(|| Error::Missing {
        path: checkpoint.path().display().to_string(),
        lacks: "the key tokenizer.ggml.model",
        help: "convert the model again, with its tokenizer's files beside it",
    })?;
    let pre = keys.get("pre").and_then(Value::as_str).unwrap_or("default");
    let (model, pre) = match (checkpoint.architecture(), model) {
        // Ollama's files of these two architectures name the wrong tokenizer.
        ("gptoss", _) => (model, "gpt-4o"),
        ("gemma4", "llama") if keys.get("merges").is_some() => ("gemma4", ""),
        // Files from before llama.cpp named its pre-tokenizers.
        ("llama", "gpt2") if pre == "default" && keys.has_token("<|start_header_id|>") => (model, "llama-bpe"),
        ("qwen2" | "qwen2moe", "gpt2") if pre == "default" => (model, "qwen2"),
        _ => (model, pre),
    };
    let (vocabulary, steps, words, adds_bos) = match model {
        "gpt2" => {
            let pretokenizer = Pretokenizer::named(pre)?;
            let vocabulary = keys.vocabulary(Alphabet::ByteLevel)?;
            let merges = match pre {
                // The converter infers a list of merges, which not every file has.
                KIMI => Merges::ById,
                _ => Merges::ranked(&vocabulary, keys.strings("merges")?.map(Merges::parse))?,
            };
            let bpe = Bpe { merges, ignore_merges: pretokenizer.ignore_merges, unknown: None };
            (vocabulary, pretokenizer.steps()?, Model::Bpe(bpe), pretokenizer.adds_bos)
        }
        "llama" => {
            let vocabulary = keys.vocabulary(Alphabet::SentencePiece)?;
            let merges = Merges::Scored(keys.per_token("scores", vocabulary.len(), 0.0)?);
            let prefix = keys.flag("add_space_prefix").unwrap_or(true).then(|| Step::Prepend(SPACE.into()));
            let bpe = Bpe { merges, ignore_merges: false, unknown: keys.id("unknown") };
            (vocabulary, prefix.into_iter().chain([Step::metaspace()]).collect(), Model::Bpe(bpe), true)
        }
        "gemma4" => {
            let vocabulary = keys.vocabulary(Alphabet::SentencePiece)?;
            let merges = Merges::ranked(&vocabulary, keys.strings("merges")?.map(Merges::parse))?;
            let bpe = Bpe { merges, ignore_merges: false, unknown: keys.id("unknown") };
            (vocabulary, vec![Step::metaspace()], Model::Bpe(bpe), true)
        }
        "bert" => {
            let vocabulary = keys.vocabulary(Alphabet::SentencePiece)?;
            let lowercases = keys.flag("normalizer.lowercase").unwrap_or(true);
            let strips_accents = keys.flag("normalizer.strip_accents").unwrap_or(lowercases);
            let mut steps =
                BertNormalizer { cleans: true, splits_ideographs: true, strips_accents, lowercases }.steps()?;
            steps.push(Step::bert_words()?);
            let unknown = keys.id("unknown").or_else(|| vocabulary.id("[UNK]"));
            (vocabulary, steps, Model::WordPiece(WordPiece { unknown, max_chars: MAX_WORD_CHARS }), true)
        }
        "t5" => {
            let vocabulary = keys.vocabulary(Alphabet::SentencePiece)?;
            let scores = keys.per_token("scores", vocabulary.len(), 0.0)?;
            let unigram = Unigram::new(&vocabulary, scores, keys.id("unknown"))?;
            (vocabulary, unigram_steps(&keys)?, Model::Unigram(unigram), false)
        }
        other => {
            let known = "gpt2 (byte-level BPE), llama (SentencePiece), gemma4, bert (WordPiece) and t5 (Unigram)";
            return Err(Error::unsupported("model", other, known));
        }
    };

    // Some Gemma 4 files turn off the BOS token, but the model does not work without it.
    let always_bos = model == "gemma4";
    let bos = keys.id("bos").filter(|_| always_bos || keys.flag("add_bos_token").unwrap_or(adds_bos));
    let post_processor = post_processor(&keys, model, bos, &vocabulary);
    let roles = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
    let declared = roles.into_iter().filter_map(|role| keys.id(role)).chain(keys.ids("eos_token_ids"));
    let end_tokens = declared.chain(eos::dropped_by_conversion(&vocabulary)).collect();
    let suppressed = keys.ids("suppress_tokens");
    let is_phi3 = (checkpoint.architecture(), model) == ("phi3", "llama");
    let strip = if is_phi3 { phi3_strip(&vocabulary) } else { StripFlags::default() };
    Ok(TokenizerSpec { vocabulary, strip, steps, model: words, post_processor, end_tokens, suppressed })
}

fn unigram_steps(keys: &Keys) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    if let Some(numbers) = keys.get("precompiled_charsmap").and_then(Value::as_array) {
        // Old files have signed bytes.
        let bytes = numbers.iter().map(|byte| byte.as_f64().unwrap_or_default() as i32 as u8);
        steps.push(Step::Precompiled(Charsmap::new(&Vec::from_iter(bytes))?));
    }
    if keys.flag("remove_extra_whitespaces") == Some(true) {
        steps.extend([Step::replace_matches(r"\s+", " ")?, Step::replace_matches("^ | $", "")?]);
    }
    let prefix = Step::EnsurePrefix { prefix: SPACE.into(), first_only: false };
    let prefix = keys.flag("add_space_prefix").unwrap_or(true).then_some(prefix);
    steps.extend([Step::metaspace()].into_iter().chain(prefix).chain([Step::metaspace_words()?]));
    Ok(steps)
}

fn post_processor(keys: &Keys, model: &str, bos: Option<u32>, vocabulary: &Vocabulary) -> PostProcessor {
    // GGUF spells it so.
    let separator = keys.id("seperator");
    if model == "bert" {
        let cls = keys.id("cls").or(bos).or_else(|| vocabulary.id("[CLS]"));
        let sep = separator.or_else(|| vocabulary.id("[SEP]"));
        return PostProcessor::new(cls, sep.as_slice(), sep, 1);
    }
    let added = |token: Option<u32>, key| token.filter(|_| keys.flag(key).unwrap_or(model == "t5"));
    let (eos, separator) = (added(keys.id("eos"), "add_eos_token"), added(separator, "add_sep_token"));
    PostProcessor::new(bos, &Vec::from_iter(eos.into_iter().chain(separator)), eos, 0)
}

/// Phi-3's markers absorb the line break that its template puts after them, which GGUF has no key to say.
fn phi3_strip(vocabulary: &Vocabulary) -> StripFlags {
    let strips = |&id: &u32| {
        matches!(vocabulary.kind(id), TokenType::Special | TokenType::Added)
            && !["<unk>", "<s>", "<|endoftext|>"].contains(&vocabulary.text(id))
    };
    StripFlags { left: Vec::new(), right: (0..vocabulary.len() as u32).filter(strips).collect() }
}

pub(super) fn templates(checkpoint: &Checkpoint) -> TemplateSources {
    let keys = Keys(checkpoint);
    let text = |key| Some(checkpoint.value(key)?.as_str()?.to_owned());
    let token = |role| Some(keys.strings("tokens").ok()?.nth(keys.id(role)? as usize)?.to_owned());
    let roles = [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")];
    TemplateSources {
        default: text("tokenizer.chat_template"),
        tool_use: text("tokenizer.chat_template.tool_use"),
        tokens: roles.into_iter().filter_map(|(variable, role)| Some((variable, token(role)?))).collect(),
    }
}

/// The keys under `tokenizer.ggml`.
struct Keys<'a>(&'a Checkpoint);

impl<'a> Keys<'a> {
    fn get(&self, name: &str) -> Option<&'a Value> {
        self.0.value(&format!("tokenizer.ggml.{name}"))
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.get(name)?.as_bool()
    }

    /// Files write "none" as -1, signed or not.
    fn id(&self, role: &str) -> Option<u32> {
        u32::try_from(self.get(&format!("{role}_token_id"))?.as_u64()?).ok().filter(|&id| id != u32::MAX)
    }

    fn ids(&self, name: &str) -> Vec<u32> {
        let ids = self.get(name).and_then(Value::as_array).into_iter().flat_map(|array| array.iter());
        ids.filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
    }

    fn has_token(&self, text: &str) -> bool {
        self.strings("tokens").is_ok_and(|mut tokens| tokens.any(|token| token == text))
    }

    fn strings(&self, name: &str) -> Result<impl Iterator<Item = &'a str> + use<'a>> {
        let strings = self.get(name).and_then(Value::as_array).and_then(|array| array.strings());
        strings.ok_or_else(|| self.corrupt(name, "is not a list of strings"))
    }

    /// A number for each of `len` tokens, or `default` for all if the key is absent.
    fn per_token(&self, name: &str, len: usize, default: f32) -> Result<Vec<f32>> {
        let Some(value) = self.get(name) else { return Ok(vec![default; len]) };
        let array = value.as_array().filter(|array| array.len() == len);
        let numbers = array.and_then(|array| array.iter().map(|number| Some(number.as_f64()? as f32)).collect());
        numbers.ok_or_else(|| self.corrupt(name, &format!("is not a list of {len} numbers, one for each token")))
    }

    fn vocabulary(&self, alphabet: Alphabet) -> Result<Vocabulary> {
        let tokens = self.strings("tokens")?;
        let len = self.get("tokens").and_then(Value::as_array).map_or(0, |array| array.len());
        let is_gemma4 = self.has_token("<turn|>");
        let kind = |token, code: f32| match code as i32 {
            2 | 3 => TokenType::Special,
            1 | 4 if is_gemma4 && GEMMA4_SPECIAL.contains(&token) => TokenType::Special,
            4 => TokenType::Added,
            5 => TokenType::Unused,
            _ => TokenType::Normal,
        };
        let tokens = tokens.zip(self.per_token("token_type", len, 1.0)?);
        Ok(Vocabulary::new(alphabet, tokens.map(|(token, code)| (token, kind(token, code)))))
    }

    fn corrupt(&self, name: &str, cause: &str) -> Error {
        Error::corrupt(&self.0.path().display().to_string(), format!("tokenizer.ggml.{name} {cause}"))
    }
}
