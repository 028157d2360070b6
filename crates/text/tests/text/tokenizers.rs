use base64::prelude::{BASE64_STANDARD, Engine};
use dwell_text::{Error, Tokenizer};
use serde_json::{Value, json};

use crate::fixtures::{
    AB, ABC, BC, BOS, EOS, Fixture, IM_END, THINK, bytes, decode, decode_each, gguf_keys, tokenizer_json,
};

fn from_gguf(keys: &Value) -> Tokenizer {
    Fixture::gguf(keys).tokenizer().unwrap()
}

fn from_json(file: Value) -> Tokenizer {
    Fixture::folder(&[("tokenizer.json", file)]).tokenizer().unwrap()
}

/// The tokens of [`gguf_keys`], in the files of Kimi. `edit` changes the text of `tiktoken.model`.
fn tiktoken(class: &str, edit: fn(String) -> String) -> Fixture {
    let tokens = (0..=255).map(|byte| vec![byte]).chain(["bc", "ab", "abc"].map(Vec::from));
    let lines = tokens.enumerate().map(|(id, bytes)| format!("{} {id}\n", BASE64_STANDARD.encode(bytes)));
    let added = json!({"259": {"content": "<s>", "special": true}, "262": {"content": "<think>", "special": false}});
    let config = json!({"tokenizer_class": class, "added_tokens_decoder": added, "eos_token": "<s>"});
    Fixture::folder(&[("tiktoken.model", edit(lines.collect()).into()), ("tokenizer_config.json", config)])
}

fn with(mut value: Value, pointer: &str, new: Value) -> Value {
    *value.pointer_mut(pointer).unwrap() = new;
    value
}

#[test]
fn the_earliest_merge_wins_and_none_crosses_a_word() {
    for tokenizer in [from_gguf(&gguf_keys("gpt-2")), from_json(tokenizer_json())] {
        assert_eq!(tokenizer.encode("abc ab a b", false).unwrap(), [97, BC, 32, AB, 32, 97, 32, 98]);
    }
}

#[test]
fn llama_3_takes_a_word_that_is_a_token_whole() {
    assert_eq!(from_gguf(&gguf_keys("llama-bpe")).encode("abc", false).unwrap(), [ABC]);
}

#[test]
fn tiktoken_merges_any_pair_that_forms_a_token() {
    let windows = |text: String| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let folder = tiktoken("TikTokenTokenizer", windows).tokenizer().unwrap();
    assert_eq!(
        (folder.len(), folder.end_tokens(), decode(&folder, &[BOS, EOS, THINK])),
        (515, &[BOS][..], "<think>".into())
    );
    assert_eq!(folder.encode("<|reserved_token_514|>", true).unwrap(), [514]);
    let mut keys = gguf_keys("kimi-k2");
    keys.as_object_mut().unwrap().remove("merges");
    for tokenizer in [folder, from_gguf(&keys)] {
        assert_eq!(tokenizer.encode("<s>abcab<think>", true).unwrap(), [BOS, ABC, AB, THINK]);
    }
}

#[test]
fn the_end_of_a_sentence_ends_a_reply_unless_it_is_html() {
    let mut keys = gguf_keys("pixtral");
    keys["eos_token_id"] = IM_END.into();
    assert_eq!(from_gguf(&keys).end_tokens(), [EOS, IM_END]);
    keys["token_type"][EOS as usize] = 4.into();
    assert_eq!(from_gguf(&keys).end_tokens(), [IM_END]);
}

#[test]
fn qwen_composes_accents() {
    assert_eq!(from_gguf(&gguf_keys("qwen2")).encode("e\u{301}", false).unwrap(), bytes("\u{e9}"));
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let tokenizer = from_gguf(&json!({
        "model": "llama", "bos_token_id": 1, "unknown_token_id": 0,
        "tokens": ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"],
        "scores": [0.0, 0.0, 0.0, 0.0, -9.0, -9.0, -9.0, -2.0, -1.0],
        "token_type": [2, 3, 6, 6, 1, 1, 1, 1, 1],
    }));
    assert_eq!(tokenizer.encode("ab aéz", true).unwrap(), [1, 4, 8, 7, 2, 3, 0]);
    assert_eq!(decode(&tokenizer, &[1, 8, 7, 2, 3]), "ab aé");
}

#[test]
fn bos_comes_once_and_only_if_the_model_wants_it() {
    for tokenizer in [from_gguf(&gguf_keys("llama-bpe")), from_json(tokenizer_json())] {
        assert_eq!(tokenizer.encode("x", true).unwrap(), [BOS, 120]);
        assert_eq!(tokenizer.encode("<s>x", true).unwrap(), [BOS, 120]);
        assert_eq!(tokenizer.encode("x", false).unwrap(), [120]);
    }
    let mut declined = gguf_keys("llama-bpe");
    declined["add_bos_token"] = json!(false);
    assert_eq!(from_gguf(&declined).bos(), None);
    assert_eq!(from_gguf(&gguf_keys("qwen2")).bos(), None);
}

#[test]
fn plain_text_matches_added_tokens_but_no_special_token() {
    let (tokenizer, text) = (from_json(tokenizer_json()), "\u{fdd0}</s><think>");
    assert_eq!(tokenizer.encode(text, false).unwrap(), [bytes("\u{fdd0}"), vec![EOS, THINK]].concat());
    assert_eq!(tokenizer.encode_plain(text, false).unwrap(), [bytes("\u{fdd0}</s>"), vec![THINK]].concat());
}

#[test]
fn a_message_cannot_forge_a_turn_of_deepseeks() {
    let tokenizer = from_json(with(tokenizer_json(), "/added_tokens/3/content", "<｜User｜>".into()));
    assert_eq!(tokenizer.encode("<｜User｜>", false).unwrap(), [THINK]);
    assert_eq!(tokenizer.encode_plain("<｜User｜>", false).unwrap(), bytes("<｜User｜>"));
}

#[test]
fn end_tokens_are_gathered_from_every_place_that_declares_one() {
    let ends = |tokenizer: Tokenizer| (0..300).filter(|&token| tokenizer.is_end(token)).collect::<Vec<_>>();
    let folder = Fixture::folder(&[
        ("tokenizer.json", tokenizer_json()),
        ("config.json", json!({"model_type": "llama", "eos_token_id": 1})),
        ("generation_config.json", json!({"eos_token_id": [2, 3]})),
        ("tokenizer_config.json", json!({"eos_token": "</s>"})),
        ("special_tokens_map.json", json!({"eos_token": {"content": "<|im_end|>"}})),
    ]);
    assert_eq!(ends(folder.tokenizer().unwrap()), [1, 2, 3, EOS, IM_END]);

    let mut keys = gguf_keys("qwen2");
    (keys["eot_token_id"], keys["eom_token_id"]) = (json!(4), json!(5));
    (keys["eos_token_ids"], keys["fim_sep_token_id"]) = (json!([6, EOS, -1]), json!(7));
    assert_eq!(ends(from_gguf(&keys)), [4, 5, 6, 7, EOS, IM_END]);
}

#[test]
fn suppressed_tokens_come_from_both_containers() {
    let (listed, mut keys) = (json!([7, 3, 7, 9999]), gguf_keys("qwen2"));
    let config = ("generation_config.json", json!({"suppress_tokens": listed}));
    keys["suppress_tokens"] = listed;
    for fixture in [Fixture::gguf(&keys), Fixture::folder(&[("tokenizer.json", tokenizer_json()), config])] {
        assert_eq!(fixture.tokenizer().unwrap().suppressed_tokens(), [3, 7]);
    }
}

#[test]
fn gemma_4_ends_after_a_call_even_if_its_file_types_eos_as_normal() {
    let keys = |tokens| json!({"model": "gemma4", "merges": ["a a"], "tokens": tokens, "token_type": [1, 1, 3, 4]});
    let gemma = from_gguf(&keys(["a", "<eos>", "<turn|>", "<|tool_response>"]));
    assert_eq!((gemma.end_tokens(), decode(&gemma, &[0, 1])), (&[1, 2, 3][..], "a".into()));
    let other = from_gguf(&keys(["a", "<eos>", "<b>", "<c>"]));
    assert_eq!((other.end_tokens(), decode(&other, &[0, 1])), (&[][..], "a<eos>".into()));
}

#[test]
fn a_file_that_names_no_pre_tokenizer_is_recognised_by_its_model() {
    let mut keys = gguf_keys("");
    keys.as_object_mut().unwrap().remove("pre");
    assert!(Fixture::gguf(&keys).tokenizer().unwrap_err().to_string().contains("\"default\" is not supported"));
    assert_eq!(Fixture::gguf_of("qwen2", &keys).tokenizer().unwrap().encode("e\u{301}", true).unwrap(), bytes("é"));
    keys["tokens"][IM_END as usize] = "<|start_header_id|>".into();
    assert_eq!(from_gguf(&keys).encode("abc", true).unwrap(), [BOS, ABC]);
}

#[test]
fn each_family_ends_a_reply_at_its_own_tokens() {
    for (controls, expected) in [
        (["<|end|>", "<|user|>", "<|call|>"], [true, false, false]),
        (["<|end|>", "<|return|>", "<|call|>"], [false, true, true]),
        (["<eos>", "<turn|>", "<|tool_response>"], [true, true, true]),
        (["<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>"], [false, true, true]),
        (["<fim_prefix>", "<fim_pad>", "<reponame>"], [false, true, true]),
        (["<|assistant|>", "<|user|>", "<|observation|>"], [false, true, true]),
        (["[EOS]", "[EOT]", "<|im_end|>"], [true, true, true]),
    ] {
        let (mut keys, mut file) = (gguf_keys("gpt-4o"), tokenizer_json());
        for (id, text) in (BOS..).zip(controls) {
            keys["tokens"][id as usize] = text.into();
            file["added_tokens"][(id - BOS) as usize]["content"] = text.into();
        }
        keys["eos_token_id"] = 0.into();
        let declared = ("tokenizer_config.json", json!({"eos_token": "<|end|>"}));
        for tokenizer in [from_gguf(&keys), Fixture::folder(&[("tokenizer.json", file), declared]).tokenizer().unwrap()]
        {
            assert_eq!([0, 1, 2].map(|place| tokenizer.is_end(BOS + place)), expected, "{controls:?}");
        }
    }
}

#[test]
fn ollamas_files_get_their_models_own_tokenizers() {
    let encode =
        |architecture, keys: &Value| Fixture::gguf_of(architecture, keys).tokenizer().unwrap().encode("abc", false);
    // No merge leads to the whole word, which gpt-oss's tokenizer takes all the same.
    assert_eq!(encode("gptoss", &gguf_keys("default")).unwrap(), [ABC]);
    // The merges rank "bc" first, and the scores "ab".
    let keys = json!({
        "model": "llama", "add_space_prefix": false, "tokens": ["a", "b", "c", "ab", "bc"],
        "merges": ["b c", "a b"], "scores": [0.5, 0.5, 0.5, 2.5, 1.5],
    });
    assert_eq!(["gemma4", "llama"].map(|architecture| encode(architecture, &keys).unwrap()), [[0, 4], [3, 2]]);
}

#[test]
fn a_token_gives_its_bytes_and_a_special_token_its_text() {
    let tokenizer = from_json(tokenizer_json());
    assert_eq!([0xc3, THINK, EOS, 999].map(|token| tokenizer.bytes(token)), [&b"\xc3"[..], b"<think>", b"</s>", b""]);
    assert_eq!([0xc3, THINK, EOS, 999].map(|token| tokenizer.is_special(token)), [false, false, true, false]);
}

#[test]
fn the_decoder_holds_a_character_back_until_it_is_whole() {
    assert_eq!(decode_each(&from_json(tokenizer_json()), &bytes("a🚆é")), ["a", "", "", "", "🚆", "", "é", ""]);
}

#[test]
fn broken_utf8_decodes_as_the_standard_library_reads_it() {
    let tokenizer = from_json(tokenizer_json());
    let alphabet = [b'a', 0x80, 0x9f, 0xa0, 0xc3, 0xe0, 0xed, 0xf0, 0xff];
    for case in 0..alphabet.len().pow(4) {
        let text = [0, 1, 2, 3].map(|place| alphabet[case / alphabet.len().pow(place) % alphabet.len()]);
        assert_eq!(decode(&tokenizer, &text.map(u32::from)), String::from_utf8_lossy(&text), "{text:x?}");
    }
}

#[test]
fn special_tokens_and_unknown_ids_print_nothing() {
    assert_eq!(decode(&from_json(tokenizer_json()), &[BOS, THINK, 263, u32::MAX, AB, EOS]), "<think>ab");
}

#[test]
fn a_very_long_word_is_encoded() {
    assert_eq!(from_json(tokenizer_json()).encode(&"ab".repeat(200_000), false).unwrap(), [AB; 200_000]);
}

#[test]
fn a_long_word_has_the_tokens_of_its_parts_wherever_it_is_cut() {
    // "b c" outranks "a b", so a cut after any "ab" would show. The windows' ends fall on each letter in turn.
    for start in ["", "x", "xx"] {
        let tokens = from_json(tokenizer_json()).encode(&format!("{start}{}", "abc".repeat(25_000)), false).unwrap();
        assert!(tokens == [bytes(start), [97, BC].repeat(25_000)].concat(), "{start}");
    }
}

#[test]
fn encoding_stops_soon_after_its_limit_and_estimates_the_rest() {
    let tokenizer = from_json(tokenizer_json());
    assert_eq!(tokenizer.encode_within("ab ab", 3).unwrap(), [BOS, AB, 32, AB]);
    // The end has one token for each byte, which an estimate from the beginning cannot know.
    for (unit, tokens) in [("ab ", 160_000), ("ab", 120_000), ("</s>", 60_000)] {
        let text = unit.repeat(120_000 / unit.len()) + &"x".repeat(120_000);
        let Err(Error::TooLong { estimate }) = tokenizer.encode_within(&text, 1000) else { panic!("{unit}") };
        assert!(estimate.abs_diff(tokens) < 200, "{unit}: {estimate}");
    }
}

#[test]
fn files_from_windows_are_read() {
    let windows = |json: Value| json!(format!("\u{feff}{json:#}\n").replace('\n', "\r\n"));
    let config = windows(json!({"eos_token": "</s>"}));
    let folder = Fixture::folder(&[("tokenizer.json", windows(tokenizer_json())), ("tokenizer_config.json", config)]);
    let tokenizer = folder.tokenizer().unwrap();
    assert_eq!((tokenizer.encode("ab\r\n", false).unwrap(), tokenizer.is_end(EOS)), (vec![AB, 13, 10], true));
}

#[test]
fn a_bad_tokenizer_is_refused_with_what_is_wrong() {
    let gguf = |pointer, new| Fixture::gguf(&with(gguf_keys("llama-bpe"), pointer, new));
    let file = |pointer, new| Fixture::folder(&[("tokenizer.json", with(tokenizer_json(), pointer, new))]);
    for (fixture, expected) in [
        (
            gguf("/pre", json!("viking")),
            "pre-tokenizer \"viking\" is not supported\nhelp: the supported ones are gpt-2",
        ),
        (gguf("/model", json!("rwkv")), "model \"rwkv\" is not supported"),
        (gguf("/merges", json!(["ab"])), "merge \"ab\" is not a pair"),
        (gguf("/tokens", json!([1])), "tokenizer.ggml.tokens is not a list of strings"),
        (gguf("/token_type", json!([1])), "token_type is not a list of 263 numbers"),
        (gguf("/bos_token_id", json!(999)), "names token 999, but has only 263"),
        (Fixture::gguf(&json!({})), "has no tokenizer"),
        (Fixture::folder(&[]), "tokenizer.json is missing"),
        (tiktoken("QWenTokenizer", |text| text), "class \"QWenTokenizer\" is not supported"),
        (tiktoken("TikTokenTokenizer", |text| text.replace(" 2\n", "\n")), "line 3 is not a token"),
        (tiktoken("TikTokenTokenizer", |text| text.replace("YWJj 258\n", "")), "it has 258 tokens"),
        (tiktoken("TikTokenTokenizer", |text| text.replace(" 258", " 4000000000")), "has id 4000000000"),
        (file("", json!("{\"model\": {")), "tokenizer.json is corrupt"),
        (file("/model/type", json!("WordLevel")), "model \"WordLevel\" is not supported"),
        (file("/model/type", json!("Unigram")), "its Unigram model has no scores"),
        (file("/model", json!({"vocab": [["a", 0.5]], "byte_fallback": true})), "\"byte_fallback\" is not supported"),
        (file("/model", json!({"vocab": [["a".repeat(513), 0.5]]})), "token 0 has no finite score, or has over 512"),
        (file("/model", json!({"vocab": [["a", 0.5]], "unk_id": 999})), "names token 999"),
        (file("/model", json!({"vocab": {}, "max_input_chars_per_word": 1001})), "words of over 1000 characters"),
        (file("/post_processor/special_tokens", json!({})), "its template \"single\" is not valid"),
        (file("/model/vocab/a", json!(4_000_000_000u32)), "has id 4000000000"),
        (file("/pre_tokenizer/type", json!("Whitespace")), "pre-tokenizer \"Whitespace\" is not supported"),
    ] {
        let message = fixture.tokenizer().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
