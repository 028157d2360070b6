//! The normalizer, pre-tokenizer and post-processor of a `tokenizer.json`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::charsmap::Charsmap;
use crate::error::{Error, Result};
use crate::postprocessor::{Piece, PostProcessor};
use crate::pretokenizer::{BertNormalizer, GPT2_REGEX, Step};
use crate::vocabulary::SPACE;

/// Bounds the recursion through the steps. Real tokenizers have five at most.
const MAX_PARTS: usize = 64;

pub(super) fn steps(normalizer: &Value, pre_tokenizer: &Value) -> Result<Vec<Step>> {
    let (normalizers, pre_tokenizers) = (flatten(normalizer, "normalizers"), flatten(pre_tokenizer, "pretokenizers"));
    if normalizers.len() + pre_tokenizers.len() > MAX_PARTS {
        return Err(Error::corrupt("tokenizer.json", format!("its pipeline has more than {MAX_PARTS} parts")));
    }
    let mut steps = Vec::new();
    for part in normalizers {
        push_normalizer(part, &mut steps)?;
    }
    for part in pre_tokenizers {
        push_pre_tokenizer(part, &mut steps)?;
    }
    Ok(steps)
}

pub(super) fn post_processor(post_processor: &Value) -> Result<PostProcessor> {
    let id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    let plain = PostProcessor::new(None, &[], None, 1);
    for part in flatten(post_processor, "processors") {
        let item = |item: &Value| match (&item["SpecialToken"], &item["Sequence"]) {
            (Value::Null, text) => {
                let index = ["A", "B"].iter().position(|name| text["id"] == *name)?;
                Some(vec![(Piece::Text(index), id(&text["type_id"]).unwrap_or(0))])
            }
            (token, _) => {
                let tokens = part["special_tokens"][token["id"].as_str()?]["ids"].as_array()?.iter();
                tokens.map(|each| Some((Piece::Token(id(each)?), id(&token["type_id"]).unwrap_or(0)))).collect()
            }
        };
        let template = |key: &str| {
            let items = part[key].as_array().into_iter().flatten().map(item).collect::<Option<Vec<_>>>();
            let items = items.map(|items| items.concat()).filter(|items| items.len() <= MAX_PARTS);
            items.ok_or_else(|| Error::corrupt("tokenizer.json", format!("its template \"{key}\" is not valid")))
        };
        // RoBERTa's has two separators, and one type.
        match (id(&part["cls"][1]), id(&part["sep"][1])) {
            (cls, Some(sep)) if part["type"] == "BertProcessing" => {
                return Ok(PostProcessor::new(cls, &[sep], Some(sep), 1));
            }
            (cls, Some(sep)) => return Ok(PostProcessor::new(cls, &[sep; 2], Some(sep), 0)),
            _ if part["single"].is_array() => {
                let pair = if part["pair"].is_array() { template("pair")? } else { plain.pair };
                return Ok(PostProcessor { single: template("single")?, pair });
            }
            _ => {}
        }
    }
    Ok(plain)
}

/// The components of a `Sequence`, whose list is under `key`, or else the single component.
fn flatten<'a>(part: &'a Value, key: &str) -> Vec<&'a Value> {
    match part[key].as_array() {
        Some(parts) => parts.iter().flat_map(|part| flatten(part, key)).collect(),
        None if part.is_null() => Vec::new(),
        None => vec![part],
    }
}

fn push_normalizer(part: &Value, steps: &mut Vec<Step>) -> Result<()> {
    let is_on = |key: &str| part[key] != false;
    match field(part, "type")? {
        "NFC" => steps.push(Step::Nfc),
        "NFKC" => steps.push(Step::Nfkc),
        "Prepend" => steps.push(Step::Prepend(field(part, "prepend")?.into())),
        "Replace" => steps.push(match (part["pattern"]["String"].as_str(), field(part, "content")?) {
            (Some(from), to) => Step::Replace { from: from.into(), to: to.into() },
            (None, to) => Step::replace_matches(field(&part["pattern"], "Regex")?, &to.replace('$', "$$"))?,
        }),
        "Strip" => {
            for (_, pattern) in [("strip_left", r"^\s+"), ("strip_right", r"\s+$")].iter().filter(|it| is_on(it.0)) {
                steps.push(Step::replace_matches(pattern, "")?);
            }
        }
        "Precompiled" => {
            let bytes = BASE64_STANDARD.decode(field(part, "precompiled_charsmap")?);
            let bytes = bytes.map_err(|error| Error::corrupt("the tokenizer's precompiled_charsmap", error))?;
            steps.push(Step::Precompiled(Charsmap::new(&bytes)?));
        }
        "BertNormalizer" => {
            let [cleans, splits_ideographs, lowercases] =
                ["clean_text", "handle_chinese_chars", "lowercase"].map(is_on);
            let strips_accents = part["strip_accents"].as_bool().unwrap_or(lowercases);
            steps.extend(BertNormalizer { cleans, splits_ideographs, strips_accents, lowercases }.steps()?);
        }
        other => {
            let known = "BertNormalizer, NFC, NFKC, Precompiled, Prepend, Replace and Strip";
            return Err(Error::unsupported("normalizer", other, known));
        }
    }
    Ok(())
}

fn push_pre_tokenizer(part: &Value, steps: &mut Vec<Step>) -> Result<()> {
    match field(part, "type")? {
        "ByteLevel" => {
            if part["add_prefix_space"] == true {
                steps.push(Step::EnsurePrefix { prefix: " ".into(), first_only: false });
            }
            if part["use_regex"] != false {
                steps.push(Step::split(GPT2_REGEX)?);
            }
            steps.push(Step::ByteLevel);
        }
        "BertPreTokenizer" => steps.push(Step::bert_words()?),
        "WhitespaceSplit" => steps.push(Step::matches(r"\S+")?),
        "Digits" => steps.push(Step::split(if part["individual_digits"] == true { r"\p{N}" } else { r"\p{N}+" })?),
        "Metaspace" => {
            steps.push(Step::metaspace());
            if part["prepend_scheme"] != "never" && part["add_prefix_space"] != false {
                steps.push(Step::EnsurePrefix { prefix: SPACE.into(), first_only: part["prepend_scheme"] == "first" });
            }
            if part["split"] != false {
                steps.push(Step::metaspace_words()?);
            }
        }
        "Split" => {
            let pattern = match part["pattern"]["String"].as_str() {
                Some(literal) => fancy_regex::escape(literal),
                None => field(&part["pattern"], "Regex")?.into(),
            };
            match (field(part, "behavior")?, part["invert"] == true) {
                ("Isolated", _) => steps.push(Step::split(&pattern)?),
                ("Removed", true) => steps.push(Step::matches(&pattern)?),
                ("MergedWithPrevious", false) if part["pattern"]["String"].is_string() => {
                    steps.push(Step::split(&format!("(?s:.*?){pattern}"))?);
                }
                (other, _) => {
                    let known = "Isolated, Removed inverted, and MergedWithPrevious at a string";
                    return Err(Error::unsupported("Split behavior", other, known));
                }
            }
        }
        other => {
            let known = "BertPreTokenizer, ByteLevel, Digits, Metaspace, Split and WhitespaceSplit";
            return Err(Error::unsupported("pre-tokenizer", other, known));
        }
    }
    Ok(())
}

fn field<'a>(part: &'a Value, name: &str) -> Result<&'a str> {
    part[name].as_str().ok_or_else(|| Error::corrupt("tokenizer.json", format!("{part} lacks the string \"{name}\"")))
}
