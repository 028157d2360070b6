//! Byte-level tokenizers' patterns, by llama.cpp's names for them. Neither GGUF nor a tiktoken file stores any.

use crate::error::{Error, Result};
use crate::pretokenizer::{GPT2_REGEX, Step};

/// As in the own tokenizers of the models that go by these names.
pub(super) struct Pretokenizer {
    names: &'static [&'static str],
    patterns: &'static [&'static str],
    nfc: bool,
    pub(super) ignore_merges: bool,
    /// The default for `add_bos_token`.
    pub(super) adds_bos: bool,
}

const PLAIN: Pretokenizer =
    Pretokenizer { names: &[], patterns: &[], nfc: false, ignore_merges: false, adds_bos: false };

const LLAMA3_REGEX: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_REGEX: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35_REGEX: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K_REGEX: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN_REGEX: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const KIMI_REGEX: &str = concat!(
    r"\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&\P{Han}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&\P{Han}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&\P{Han}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&\P{Han}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_V3_REGEXES: [&str; 3] = [
    r"\p{N}{1,3}",
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];
const DEEPSEEK_LLM_REGEXES: [&str; 6] = [
    r"[\r\n]",
    // The letters that had a case in the Unicode of its day.
    concat!(
        r"\s?[A-Za-zµÀ-ÖØ-öø-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}\x{295}-\x{2AF}\x{370}-\x{373}\x{376}\x{377}",
        r"\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}\x{3F7}-\x{481}",
        r"\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}",
        r"\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D}",
        r"\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}",
        r"\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}",
        r"\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}",
        r"\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}",
        r"\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}",
        r"\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}",
        r"\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}",
        r"\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}",
        r"\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+",
    ),
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+$",
    r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+",
    r"\p{N}+",
];

/// Its vocabulary is a tiktoken file.
pub(super) const KIMI: &str = "kimi-k2";

const PRETOKENIZERS: &[Pretokenizer] = &[
    Pretokenizer { names: &["gpt-2", "phi-2"], patterns: &[GPT2_REGEX], ..PLAIN },
    Pretokenizer { names: &["olmo", "mpt"], patterns: &[GPT2_REGEX], nfc: true, ..PLAIN },
    Pretokenizer { names: &["refact", "starcoder", "smollm", "command-r"], patterns: &[r"\p{N}", GPT2_REGEX], ..PLAIN },
    Pretokenizer { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3_REGEX], ..PLAIN },
    Pretokenizer { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2_REGEX], nfc: true, ..PLAIN },
    Pretokenizer { names: &["qwen35"], patterns: &[QWEN35_REGEX], nfc: true, ..PLAIN },
    Pretokenizer { names: &["gpt-4o", "inkling2"], patterns: &[O200K_REGEX], ignore_merges: true, ..PLAIN },
    Pretokenizer { names: &["minimax-m2"], patterns: &[O200K_REGEX], ..PLAIN },
    Pretokenizer { names: &["glm4", "glm5"], patterns: &[LLAMA3_REGEX], ignore_merges: true, ..PLAIN },
    Pretokenizer {
        names: &["llama-bpe", "llama3", "lfm2"],
        patterns: &[LLAMA3_REGEX],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    Pretokenizer {
        names: &["tekken", "pixtral"],
        patterns: &[TEKKEN_REGEX],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    Pretokenizer { names: &["deepseek-llm"], patterns: &DEEPSEEK_LLM_REGEXES, ..PLAIN },
    Pretokenizer { names: &["deepseek-v3", "joyai-llm"], patterns: &DEEPSEEK_V3_REGEXES, ..PLAIN },
    Pretokenizer { names: &[KIMI], patterns: &[KIMI_REGEX], ignore_merges: true, ..PLAIN },
];

impl Pretokenizer {
    pub(super) fn named(name: &str) -> Result<&'static Self> {
        PRETOKENIZERS.iter().find(|pretokenizer| pretokenizer.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = PRETOKENIZERS.iter().flat_map(|pretokenizer| pretokenizer.names).copied().collect();
            Error::unsupported("pre-tokenizer", name, &format!("{}; or run the model's safetensors", known.join(", ")))
        })
    }

    pub(super) fn steps(&self) -> Result<Vec<Step>> {
        let splits = self.patterns.iter().map(|pattern| Step::split(pattern));
        self.nfc.then_some(Ok(Step::Nfc)).into_iter().chain(splits).chain([Ok(Step::ByteLevel)]).collect()
    }
}
