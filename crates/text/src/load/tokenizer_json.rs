//! `tokenizer.json`. Its long lists borrow from the file's text: a tree of values would take many times its size.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::pipeline;
use super::spec::TokenizerSpec;
use crate::added_tokens::StripFlags;
use crate::bpe::{Bpe, Merges};
use crate::error::{Error, Result};
use crate::pretokenizer::Step;
use crate::vocabulary::{Alphabet, TokenType, Vocabulary};

pub(super) const NAME: &str = "tokenizer.json";

#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    id: u32,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: Vocab<'a>,
    #[serde(borrow, default)]
    merges: Vec<Merge<'a>>,
    #[serde(default)]
    ignore_merges: bool,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge is neither \"left right\" nor [\"left\", \"right\"]")]
enum Merge<'a> {
    Pair(#[serde(borrow)] Text<'a>, #[serde(borrow)] Text<'a>),
    Joined(#[serde(borrow)] Text<'a>),
}

#[derive(Default)]
struct Vocab<'a>(Vec<(Text<'a>, u32)>);

impl<'de: 'a, 'a> Deserialize<'de> for Vocab<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Vocab<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }

    /// A Unigram model has a list here. It is skipped, so that the error can name the model type.
    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> std::result::Result<Self, A::Error> {
        serde::de::IgnoredAny.visit_seq(list).map(|_| self)
    }
}

/// Everything except the end tokens and the suppressed tokens, which other files declare.
pub(super) fn load(text: &str) -> Result<TokenizerSpec> {
    let file: File = serde_json::from_str(text).map_err(|error| Error::corrupt(NAME, error))?;
    let model = &file.model;
    if let Some(kind) = model.kind.as_deref().filter(|&kind| kind != "BPE") {
        return Err(Error::unsupported("model", kind, "BPE"));
    }
    if let Some(affix) = model.continuing_subword_prefix.iter().chain(&model.end_of_word_suffix).find(|a| !a.is_empty())
    {
        return Err(Error::unsupported("word affix", affix, "BPE without affixes"));
    }

    let steps = pipeline::steps(&file.normalizer, &file.pre_tokenizer)?;
    let byte_level = steps.iter().any(|step| matches!(step, Step::ByteLevel));
    let vocabulary = vocabulary(&file, if byte_level { Alphabet::ByteLevel } else { Alphabet::SentencePiece })?;
    let pairs = model.merges.iter().map(|merge| match merge {
        Merge::Pair(left, right) => Ok((&*left.0, &*right.0)),
        Merge::Joined(both) => Merges::parse(&both.0),
    });
    let bpe = Bpe {
        merges: Merges::ranked(&vocabulary, pairs)?,
        ignore_merges: model.ignore_merges,
        unknown: model.unk_token.as_deref().and_then(|token| vocabulary.id(token)),
    };
    let those = |flag: fn(&AddedToken) -> bool| file.added_tokens.iter().filter(|t| flag(t)).map(|t| t.id).collect();
    let strip = StripFlags { left: those(|token| token.lstrip), right: those(|token| token.rstrip) };
    let bos = pipeline::first_token(&file.post_processor);
    Ok(TokenizerSpec { vocabulary, strip, steps, bpe, bos, end_tokens: Vec::new(), suppressed: Vec::new() })
}

fn vocabulary(file: &File, alphabet: Alphabet) -> Result<Vocabulary> {
    let normal = file.model.vocab.0.iter().map(|(text, id)| (*id, &*text.0, TokenType::Normal));
    let added = file.added_tokens.iter().map(|AddedToken { id, content, special, .. }| {
        // DeepSeek does not flag the markers of its turns, so a message could forge one. Its GGUF files do.
        let is_special = *special || (content.starts_with("<｜") && content.ends_with("｜>"));
        (*id, &**content, if is_special { TokenType::Special } else { TokenType::Added })
    });
    Vocabulary::with_ids(alphabet, normal.chain(added)).map_err(|cause| Error::corrupt(NAME, cause))
}
