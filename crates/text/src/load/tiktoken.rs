//! `tiktoken.model`: a line for each token, with its bytes in Base64 and its id.
//!
//! The rest of such a tokenizer is Python code in the model's repository. This follows the class of Moonshot's models.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::named::{KIMI, Pretokenizer};
use super::spec::TokenizerSpec;
use crate::added_tokens::StripFlags;
use crate::bpe::{Bpe, Merges};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::postprocessor::PostProcessor;
use crate::vocabulary::{Alphabet, BYTE_CHARS, TokenType, Vocabulary};

pub(super) const NAME: &str = "tiktoken.model";
const CLASS: &str = "TikTokenTokenizer";

/// The added tokens, which follow the file's own.
const RESERVED: u32 = 256;

/// Everything except the end tokens and the suppressed tokens. `config` is `tokenizer_config.json`.
pub(super) fn load(text: &str, config: &Value) -> Result<TokenizerSpec> {
    let class = config["tokenizer_class"].as_str().unwrap_or_default();
    if class != CLASS {
        let known = format!("{CLASS}, as tokenizer_class in the tokenizer_config.json beside {NAME}");
        return Err(Error::unsupported("class", class, &known));
    }
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let corrupt = |number: usize| Error::corrupt(NAME, format!("line {number} is not a token in Base64 and its id"));
    let mut tokens =
        lines.map(|(number, line)| token(line).ok_or_else(|| corrupt(number))).collect::<Result<Vec<_>>>()?;

    // A file that is cut short at the end of a line would move the added tokens.
    let (named, first) = (&config["added_tokens_decoder"], tokens.len() as u32);
    if named.get(first.to_string()).is_none() {
        let cause = format!("it has {first} tokens, but tokenizer_config.json names no added token with the next id");
        return Err(Error::corrupt(NAME, cause));
    }
    tokens.extend((first..first + RESERVED).map(|id| {
        let token = &named[id.to_string()];
        let text = token["content"].as_str().map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned);
        (id, text, if token["special"] == false { TokenType::Added } else { TokenType::Special })
    }));

    let tokens = tokens.iter().map(|(id, text, kind)| (*id, text.as_str(), *kind));
    let pretokenizer = Pretokenizer::named(KIMI)?;
    Ok(TokenizerSpec {
        vocabulary: Vocabulary::with_ids(Alphabet::ByteLevel, tokens).map_err(|cause| Error::corrupt(NAME, cause))?,
        strip: StripFlags::default(),
        steps: pretokenizer.steps()?,
        model: Model::Bpe(Bpe { merges: Merges::ById, ignore_merges: pretokenizer.ignore_merges, unknown: None }),
        post_processor: PostProcessor::new(None, &[], None, 0),
        end_tokens: Vec::new(),
        suppressed: Vec::new(),
    })
}

fn token(line: &str) -> Option<(u32, String, TokenType)> {
    let (bytes, id) = line.trim().split_once(' ')?;
    let text = BASE64_STANDARD.decode(bytes).ok()?.into_iter().map(|byte| BYTE_CHARS[usize::from(byte)]).collect();
    Some((id.parse().ok()?, text, TokenType::Normal))
}
