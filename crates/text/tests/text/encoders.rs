//! WordPiece, Unigram, and the inputs of encoders. `oracles.rs` has real vocabularies.

use dwell_text::{Encoding, Tokenizer};
use serde_json::{Value, json};

use crate::fixtures::{Fixture, decode};

const UNK: u32 = 0;
const CLS: u32 = 1;
const SEP: u32 = 2;

fn bert() -> [Tokenizer; 2] {
    let pieces = ["[UNK]", "[CLS]", "[SEP]", "a", "ab", "##c", "##b", "[", "]", "中", "sep"];
    let added = Vec::from_iter((0..3).map(|id| json!({"id": id, "content": pieces[id], "special": true})));
    let file = json!({
        "added_tokens": added,
        "normalizer": {"type": "BertNormalizer", "lowercase": true, "strip_accents": null},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", CLS], "sep": ["[SEP]", SEP]},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "vocab": pieces.into_iter().zip(0..).collect::<Value>()},
    });
    let keys = json!({
        "model": "bert", "tokens": ["[UNK]", "[CLS]", "[SEP]", "▁a", "▁ab", "c", "b", "▁[", "▁]", "▁中", "▁sep"],
        "token_type": [3, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1],
    });
    [Fixture::folder(&[("tokenizer.json", file)]), Fixture::gguf(&keys)].map(|fixture| fixture.tokenizer().unwrap())
}

fn unigram(more: Value) -> Fixture {
    let mut keys = json!({
        "model": "t5", "tokens": ["<unk>", "<s>", "</s>", "▁", "▁a", "▁ab", "bc", "c", "a"],
        "scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0, -3.5, -3.0, -4.0], "token_type": [2, 3, 3, 1, 1, 1, 1, 1, 1],
        "unknown_token_id": UNK, "bos_token_id": CLS, "eos_token_id": SEP, "seperator_token_id": SEP,
        "add_bos_token": true, "remove_extra_whitespaces": true,
    });
    keys.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    Fixture::gguf(&keys)
}

#[test]
fn wordpiece_takes_the_longest_start_and_gives_a_whole_word_up() {
    for tokenizer in bert() {
        let encode = |text: &str| tokenizer.encode(text, false).unwrap();
        assert_eq!(encode("ÁBc\u{200b}b\tabx a中a a▁a"), [4, 5, 6, UNK, 3, 9, 3, UNK]);
        assert_eq!([99, 100].map(|len| encode(&format!("a{}", "c".repeat(len))).len()), [100, 1]);
        assert_eq!(decode(&tokenizer, &[CLS, 4, 5, 3]), " abc a");
    }
}

#[test]
fn unigram_takes_the_highest_sum_and_joins_unknown_characters() {
    let tokenizer = unigram(json!({})).tokenizer().unwrap();
    assert_eq!(tokenizer.encode("  abc  ab\nxyzc ", false).unwrap(), [4, 6, 5, 3, UNK, 7]);
}

#[test]
fn unigram_gives_a_long_word_the_tokens_of_its_parts() {
    let tokenizer = unigram(json!({})).tokenizer().unwrap();
    let word = "abc".repeat(30_000) + &"x".repeat(70_000);
    assert!(tokenizer.encode(&word, false).unwrap() == [&[4, 6], &[8, 6].repeat(29_999)[..], &[UNK]].concat());
}

#[test]
fn a_pair_is_framed_as_its_model_expects_and_cannot_forge_a_separator() {
    for tokenizer in bert() {
        let Encoding { tokens, type_ids, is_truncated } = tokenizer.encode_input("a", Some("[SEP]"), 7).unwrap();
        assert_eq!((tokens, is_truncated), (vec![CLS, 3, SEP, 7, 10, 8, SEP], false));
        assert_eq!(type_ids, [0, 0, 0, 1, 1, 1, 1]);
    }
    let encoding = unigram(json!({})).tokenizer().unwrap().encode_input("a", Some(""), 9).unwrap();
    assert_eq!((encoding.tokens, encoding.type_ids), (vec![CLS, 4, SEP, SEP, SEP], vec![0; 5]));
}

#[test]
fn the_longer_text_is_cut_first_and_no_special_token_is() {
    let [tokenizer, _] = bert();
    let long = "ab ".repeat(10_000);
    for (first, second, max, expected) in [
        (&*long, None, 4, &[CLS, 4, 4, SEP][..]),
        ("a", Some(&*long), 6, &[CLS, 3, SEP, 4, 4, SEP]),
        ("a a a", Some("ab ab"), 6, &[CLS, 3, 3, SEP, 4, SEP]),
        ("a", Some("a"), 0, &[CLS, SEP, SEP]),
    ] {
        let encoding = tokenizer.encode_input(first, second, max).unwrap();
        assert_eq!((&encoding.tokens[..], encoding.is_truncated), (expected, true));
    }
}

#[test]
fn a_damaged_table_of_replacements_is_refused_or_replaces_nothing() {
    let load = |bytes: &[i32]| unigram(json!({"precompiled_charsmap": bytes})).tokenizer();
    for bytes in [&[1][..], &[8, 0, 0, 0, 0, 0, 0, 0], &[0, 0, 0, 0, -1]] {
        assert!(load(bytes).unwrap_err().to_string().contains("precompiled_charsmap is corrupt"));
    }
    for bytes in [&[0, 0, 0, 0][..], &[4, 0, 0, 0, -1, -1, -1, -1]] {
        assert_eq!(load(bytes).unwrap().encode("a", false).unwrap(), [4]);
    }
}
