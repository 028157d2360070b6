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
use crate::model::Model;
use crate::pretokenizer::Step;
use crate::unigram::Unigram;
use crate::vocabulary::{Alphabet, SPACE, TokenType, Vocabulary};
use crate::wordpiece::{MAX_WORD_CHARS, WordPiece};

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
    model: ModelFields<'a>,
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
struct ModelFields<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: Vocab<'a>,
    #[serde(borrow, default)]
    merges: Vec<Merge<'a>>,
    #[serde(default)]
    ignore_merges: bool,
    #[serde(default)]
    byte_fallback: bool,
    unk_token: Option<String>,
    unk_id: Option<u32>,
    max_input_chars_per_word: Option<usize>,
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
struct Vocab<'a> {
    tokens: Vec<(Text<'a>, u32)>,
    /// Only Unigram has them.
    scores: Vec<f32>,
}

impl<'de: 'a, 'a> Deserialize<'de> for Vocab<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Vocab<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map from tokens to ids, or a list of tokens and their scores")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.tokens.push(entry);
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> std::result::Result<Self, A::Error> {
        while let Some((text, score)) = list.next_element()? {
            self.tokens.push((text, self.scores.len() as u32));
            self.scores.push(score);
        }
        Ok(self)
    }
}

/// Everything except the end tokens and the suppressed tokens, which other files declare.
pub(super) fn load(text: &str) -> Result<TokenizerSpec> {
    let file: File = serde_json::from_str(text).map_err(|error| Error::corrupt(NAME, error))?;
    let steps = pipeline::steps(&file.normalizer, &file.pre_tokenizer)?;
    let byte_level = steps.iter().any(|step| matches!(step, Step::ByteLevel));
    let alphabet = if byte_level { Alphabet::ByteLevel } else { Alphabet::SentencePiece };
    // Old files do not name it.
    let kind = file.model.kind.as_deref().unwrap_or(match file.model {
        ModelFields { max_input_chars_per_word: Some(_), .. } => "WordPiece",
        _ if !file.model.vocab.scores.is_empty() => "Unigram",
        _ => "BPE",
    });
    let (vocabulary, model) = match kind {
        "BPE" => bpe(&file, alphabet)?,
        "Unigram" => unigram(&file, alphabet)?,
        "WordPiece" => wordpiece(&file)?,
        other => return Err(Error::unsupported("model", other, "BPE, Unigram and WordPiece")),
    };
    let those = |flag: fn(&AddedToken) -> bool| file.added_tokens.iter().filter(|t| flag(t)).map(|t| t.id).collect();
    let strip = StripFlags { left: those(|token| token.lstrip), right: those(|token| token.rstrip) };
    let post_processor = pipeline::post_processor(&file.post_processor)?;
    Ok(TokenizerSpec {
        vocabulary,
        strip,
        steps,
        model,
        post_processor,
        end_tokens: Vec::new(),
        suppressed: Vec::new(),
    })
}

fn bpe(file: &File, alphabet: Alphabet) -> Result<(Vocabulary, Model)> {
    let model = &file.model;
    if let Some(affix) = model.continuing_subword_prefix.iter().chain(&model.end_of_word_suffix).find(|a| !a.is_empty())
    {
        return Err(Error::unsupported("word affix", affix, "BPE without affixes"));
    }
    let vocabulary = vocabulary(file, &model.vocab.tokens, alphabet)?;
    let pairs = model.merges.iter().map(|merge| match merge {
        Merge::Pair(left, right) => Ok((&*left.0, &*right.0)),
        Merge::Joined(both) => Merges::parse(&both.0),
    });
    let bpe = Bpe {
        merges: Merges::ranked(&vocabulary, pairs)?,
        ignore_merges: model.ignore_merges,
        unknown: model.unk_token.as_deref().and_then(|token| vocabulary.id(token)),
    };
    Ok((vocabulary, Model::Bpe(bpe)))
}

fn unigram(file: &File, alphabet: Alphabet) -> Result<(Vocabulary, Model)> {
    let ModelFields { vocab: Vocab { tokens, scores }, unk_id, byte_fallback, .. } = &file.model;
    if *byte_fallback {
        return Err(Error::unsupported("setting", "byte_fallback", "Unigram without it"));
    }
    if scores.len() != tokens.len() {
        return Err(Error::corrupt(NAME, "its Unigram model has no scores"));
    }
    let vocabulary = vocabulary(file, tokens, alphabet)?;
    let unigram = Unigram::new(&vocabulary, scores.clone(), *unk_id)?;
    Ok((vocabulary, Model::Unigram(unigram)))
}

/// Marks the tokens that start a word, where the file marks those that do not.
fn wordpiece(file: &File) -> Result<(Vocabulary, Model)> {
    let ModelFields { vocab, continuing_subword_prefix, unk_token, max_input_chars_per_word, .. } = &file.model;
    let prefix = continuing_subword_prefix.as_deref().unwrap_or("##");
    let max_chars = max_input_chars_per_word.unwrap_or(MAX_WORD_CHARS);
    if prefix.is_empty() || max_chars > 10 * MAX_WORD_CHARS {
        let cause =
            format!("its WordPiece model has no prefix, or takes words of over {} characters", 10 * MAX_WORD_CHARS);
        return Err(Error::corrupt(NAME, cause));
    }
    let marked = |text: &str| text.strip_prefix(prefix).map_or_else(|| format!("{SPACE}{text}"), str::to_owned);
    let tokens = Vec::from_iter(vocab.tokens.iter().map(|(text, id)| (Text(marked(&text.0).into()), *id)));
    let unknown = vocab.tokens.iter().find(|(text, _)| Some(&*text.0) == unk_token.as_deref()).map(|&(_, id)| id);
    Ok((vocabulary(file, &tokens, Alphabet::SentencePiece)?, Model::WordPiece(WordPiece { unknown, max_chars })))
}

fn vocabulary(file: &File, tokens: &[(Text, u32)], alphabet: Alphabet) -> Result<Vocabulary> {
    let normal = tokens.iter().map(|(text, id)| (*id, &*text.0, TokenType::Normal));
    let added = file.added_tokens.iter().map(|AddedToken { id, content, special, .. }| {
        // DeepSeek does not flag the markers of its turns, so a message could forge one. Its GGUF files do.
        let is_special = *special || (content.starts_with("<｜") && content.ends_with("｜>"));
        (*id, &**content, if is_special { TokenType::Special } else { TokenType::Added })
    });
    Vocabulary::with_ids(alphabet, normal.chain(added)).map_err(|cause| Error::corrupt(NAME, cause))
}
