"""Print, as JSON, what tokenizers, tiktoken and transformers make of llama.cpp's vocabularies and templates.

oracle.py tokens|inputs|chats MODELS
"""

import base64
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import tiktoken
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers import (
    AutoTokenizer,
    GemmaTokenizer,
    GPTNeoXTokenizer,
    PreTrainedTokenizerBase,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import render_jinja_template

# Each with what Dwell would mend in a chat, so that such a chat is not compared.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "",
    "Qwen-Qwen3-0.6B": "",
    "Qwen3-Coder": "",
    "Qwen3.5-4B": "late-system",
    "openai-gpt-oss-120b": "late-system two-calls",
    "google-gemma-4-31B-it": "",
    "GLM-4.6": "",
    "GLM-4.7-Flash": "",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "call two-calls",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "tools call two-calls two-users",
    "ibm-granite-granite-3.3-2B-Instruct": "call two-calls",
    "ibm-granite-granite-4.0": "",
    "meta-llama-Llama-3.1-8B-Instruct": "two-calls",
    "meta-llama-Llama-3.2-3B-Instruct": "two-calls",
    "mistralai-Mistral-Nemo-Instruct-2407": "late-system two-users",
    "Mistral-Small-3.2-24B-Instruct-2506": "late-system two-users",
    "Mistral-7B-Instruct-v0.2 (mistralai 'v1'": "late-system tools call two-calls two-users",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "plain history late-system prefill",
    "MiniMax-M2": "late-system",
    "LFM2-8B-A1B": "call two-calls",
    "LFM2.5-8B-A1B": "",
    "microsoft-Phi-3.5-mini-instruct": "tools call two-calls two-users",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "late-system tools call two-calls two-users",
    "DeepSeek-V2": "tools call two-calls two-users",
    "deepseek-ai-DeepSeek-V3.1": "late-system",
    "deepseek-ai-DeepSeek-V3.2": "late-system",
    "deepseek-ai-DeepSeek-V4-Flash-0731": "late-system",
    "moonshotai-Kimi-K2": "",
    # These two change a list at each call, which transformers forbids.
    "Kimi-K2-Instruct": "call two-calls",
    "Kimi-K2-Thinking": "call two-calls",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "",
    "thinkingmachines-Inkling-2-Small": "",
}
# As in Kimi's tokenization_kimi.py. llama.cpp has code in its place.
KIMI_UPPER, KIMI_LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = [
    r"[\p{Han}]+",
    rf"[^\r\n\p{{L}}\p{{N}}]?{KIMI_UPPER}*{KIMI_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    rf"[^\r\n\p{{L}}\p{{N}}]?{KIMI_UPPER}+{KIMI_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
FRAGMENTS = [
    *"aZ7 \n\t\r.'é中あ🚆²٣▁\u0301\u00a0\u200d\u3000\x85\x1f\0ﬁ",
    *["  ", "the", " The", "'ll", "'S", "2026", "<s>", "<think>", "<strip>", "/", "कि", *"，。々カ한Ж_"],
]


def pipeline(family: type) -> tuple[Any, Any]:
    backend = family().backend_tokenizer
    return backend.normalizer, backend.pre_tokenizer


def tokens(models: Path) -> Iterator[dict[str, Any]]:
    yield from shapes(models)
    yield from families(models)


def families(models: Path) -> Iterator[dict[str, Any]]:
    """GGUF's names for pre-tokenizers, over merges that were learnt across the borders of words and so show each."""
    source = (models.parent / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")

    def quoted(case: str) -> tuple[Any, Any]:
        """The first pattern in llama.cpp's case for a pre-tokenizer. Where there are two, it is the model's own."""
        found = re.search(rf'case LLAMA_VOCAB_PRE_TYPE_{case}:[^"]*(".*")', source)
        assert found
        return splits([found[1]])

    def listed(case: str) -> tuple[Any, Any]:
        """All the patterns in such a case."""
        lines = source.split(f"case LLAMA_VOCAB_PRE_TYPE_{case}:")[1].split("break;")[0]
        return splits(re.findall('".*"', lines))

    def splits(literals: list[str]) -> tuple[Any, Any]:
        return None, pre.Sequence([*(pre.Split(Regex(json.loads(text)), "isolated") for text in literals), unsplit])

    rng = random.Random(0)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randrange(24))) for _ in range(1000)]
    unsplit = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = unsplit
    trainer = BpeTrainer(vocab_size=3000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    pieces, merges = sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]
    for name, (normalizer, pre_tokenizer) in {
        "qwen2": pipeline(Qwen2Tokenizer),
        "qwen35": pipeline(Qwen3_5Tokenizer),
        "olmo": pipeline(GPTNeoXTokenizer),
        "gpt-4o": quoted("GPT4O"),
        "glm4": quoted("CHATGLM4"),
        "glm5": quoted("CHATGLM4"),
        "minimax-m2": quoted("MINIMAX_M2"),
        "lfm2": quoted("LLAMA3"),
        "inkling2": quoted("GPT4O"),
        "pixtral": quoted("TEKKEN"),
        "deepseek-llm": listed("DEEPSEEK_LLM"),
        "deepseek-v3": listed("DEEPSEEK3_LLM"),
        "joyai-llm": listed("JOYAI_LLM"),
    }.items():
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
        tokenizer.model.ignore_merges = name in ("gpt-4o", "glm4", "glm5", "lfm2", "inkling2", "pixtral")
        keys = {"model": "gpt2", "pre": name, "tokens": pieces, "merges": merges}
        expected = {text: tokenizer.encode(text).ids for text in texts}
        yield {"name": name, "files": {"tokenizer.json": tokenizer.to_str()}, "gguf": keys, "tokens": expected}
    yield kimi(pieces, texts)


def kimi(pieces: list[str], texts: list[str]) -> dict[str, Any]:
    byte = {character: value for value, character in bytes_to_unicode().items()}
    ranks = {bytes(map(byte.__getitem__, piece)): rank for rank, piece in enumerate(pieces)}
    added = {"<s>": len(ranks), "<think>": len(ranks) + 1}
    encoding = tiktoken.Encoding("kimi", pat_str="|".join(KIMI_PATTERN), mergeable_ranks=ranks, special_tokens=added)
    named = {rank: {"content": text, "special": text == "<s>"} for text, rank in added.items()}
    files = {
        "tiktoken.model": "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()),
        "tokenizer_config.json": {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": named},
    }
    keys = {"model": "gpt2", "pre": "kimi-k2", "tokens": [*pieces, *added], "token_type": [1] * len(pieces) + [3, 3]}
    expected = {text: encoding.encode(text, allowed_special="all") for text in texts}
    return {"name": "kimi-k2", "files": files, "gguf": keys, "tokens": expected}


def shapes(models: Path) -> Iterator[dict[str, Any]]:
    """Each shape of pipeline that tokenizer.json files have, over a SentencePiece vocabulary's merges."""
    pieces = gguf.GGUFReader(models / "ggml-vocab-llama-spm.gguf").fields["tokenizer.ggml.tokens"].contents()
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys(pieces + sorted(pre.ByteLevel.alphabet())))}
    merges = [(p[:i], p[i:]) for p in pieces for i in range(1, len(p)) if p[:i] in vocab and p[i:] in vocab]
    split = pre.Split(Regex(r"(?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    pipelines = {
        "llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
        "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False)),
        "metaspace": (normalizers.NFKC(), pre.Metaspace()),
        "gemma": pipeline(GemmaTokenizer),
        "gpt-2": (None, pre.ByteLevel(add_prefix_space=True)),
        "granite": (None, pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)])),
        "qwen": (normalizers.NFC(), pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])),
    }
    rng = random.Random(0)
    # With no added token in it, some pipelines take it as one word, which Dwell merges in windows.
    long = (models.parent / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")[:70_000].replace("<", "")
    for name, (normalizer, pre_tokenizer) in pipelines.items():
        tokenizer = Tokenizer(BPE(vocab, merges, byte_fallback=True, ignore_merges=name == "qwen"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
        tokenizer.add_special_tokens(["<s>", AddedToken("<strip>", lstrip=True, rstrip=True, normalized=False)])
        tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
        texts = ["".join(rng.choices(FRAGMENTS, k=rng.randrange(24))) for _ in range(2000)] + [long]
        expected = {text: tokenizer.encode(text).ids for text in texts}
        yield {"name": name, "files": {"tokenizer.json": tokenizer.to_str()}, "tokens": expected}


def inputs(_models: Path) -> Iterator[dict[str, Any]]:
    """Real encoders' tokenizers, each with llama.cpp's file of the same vocabulary if it has one."""
    rng = random.Random(0)
    words = [
        "unaffable",
        "Ünïcödé",
        "İstanbul",
        "ΟΔΟΣ",
        "Việt",
        "привет",
        "مرحبا",
        "한국어",
        "ｶﾞ",
        "①½",
        "$5^",
        "x" * 99,
    ]
    fragments = [*(it for it in FRAGMENTS if it != "<s>"), *words, *"\ufffd\u00ad\u2028\U00020000"]

    def texts(fragments: list[str]) -> Iterator[str]:
        while True:
            yield "".join(rng.choices(fragments, k=rng.randrange(24)))

    def answer(name: str, vocabulary: str | None, file: str, cases: list[dict[str, Any]]) -> dict[str, Any]:
        return {"name": name, "tokenizer.json": file, "vocabulary": vocabulary, "cases": cases}

    def ask(tokenizer: PreTrainedTokenizerBase, fragments: list[str]) -> list[dict[str, Any]]:
        cases = []
        for first, second, _ in zip(texts(fragments), texts(fragments), range(1000), strict=False):
            # An even number of tokens is left for a pair.
            pair, most = (
                rng.choice([[], [second or "a"]]),
                rng.choice([8, 30, 9998]) + tokenizer.num_special_tokens_to_add(True),
            )
            found = tokenizer(first, *pair, truncation=True, max_length=most, return_token_type_ids=True)
            cases.append(
                {"texts": [first, *pair], "max": most, "tokens": found.input_ids, "types": found.token_type_ids}
            )
        return cases

    # Within a grapheme of several characters, tokenizers does not normalise as SentencePiece does.
    unjoined = [it for it in fragments if it not in "\u0301\u200d" and it != "ｶﾞ"]
    for name, vocabulary, known in [
        ("sentence-transformers/all-MiniLM-L6-v2", "bert-bge", fragments),
        ("google-bert/bert-base-multilingual-cased", None, fragments),
        ("FacebookAI/roberta-base", None, fragments),
        ("FacebookAI/xlm-roberta-base", "nomic-bert-moe", unjoined),
    ]:
        tokenizer = AutoTokenizer.from_pretrained(name)
        file = Path(hf_hub_download(name, "tokenizer.json")).read_text(encoding="utf-8")
        yield answer(name, vocabulary, file, ask(tokenizer, known))

    # The rest have the last one's vocabulary, in which SentencePiece's ids are moved up by one.
    original = SentencePieceProcessor(hf_hub_download(name, "sentencepiece.bpe.model"))
    cases = []
    for text, _ in zip(texts([it for it in fragments if it != "\x85"]), range(1000), strict=False):
        ids = [0, *(token + 1 if token else 3 for token in original.encode(text)), 2]
        cases.append({"texts": [text], "max": 9999, "tokens": ids, "types": [0] * len(ids)})
    yield answer("SentencePiece", vocabulary, file, cases)

    backend = tokenizer.backend_tokenizer
    spaces = [normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), "▁")]
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence([backend.normalizer, *spaces]), pre.Metaspace()
    yield answer("a later pipeline", None, backend.to_str(), ask(tokenizer, unjoined))


def read_template(models: Path, name: str) -> str:
    """A name with a slash is a repository's. Those of Mistral 7B (and Mixtral) and DeepSeek V2 are only in a test."""
    if "/" in name:
        config = Path(hf_hub_download(name, "tokenizer_config.json")).read_text(encoding="utf-8")
        return str(json.loads(config)["chat_template"])
    if (path := models / "templates" / f"{name}.jinja").exists():
        return path.read_text(encoding="utf-8")
    source = (models.parent / "tests" / "test-chat-template.cpp").read_text(encoding="utf-8")
    line = source.split(name)[1].splitlines()[1]
    return str(json.loads(line[line.index('"') : line.rindex('"') + 1]))


def chats(models: Path) -> Iterator[dict[str, Any]]:
    properties = {
        "city": {"type": "string", "description": "<b>Zürich</b> & 'co'", "enum": ["Zürich", "東京"]},
        "days": {"type": "number", "description": "How many", "default": 1.5},
        "units": {"type": "array", "description": "Which", "items": {"type": "string"}},
        "near": {"type": "object", "description": "Where", "properties": {"x": {"type": "integer"}}, "required": ["x"]},
        "exact": {"type": "boolean", "description": "Whether", "default": False},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Free", "default": None},
        "limit": {"type": ["integer", "null"], "description": "Most"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "description": "Look", "parameters": parameters}}]
    call = {"name": "weather", "arguments": {"city": "東京", "days": 2.0, "more": [None, True, {}], "exact": True}}
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": " Why 🚆?\n"}
    reply = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nBecause."}
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    for name, mended in TEMPLATES.items():
        template = read_template(models, name)
        ids = [f"functions.weather:{number}" if "Kimi" in name else str(number) * 9 for number in range(2)]
        calls = [{"id": each, "type": "function", "function": call} for each in ids]
        results = [{"role": "tool", "tool_call_id": each, "content": '{"sky": "<clear>"}'} for each in ids]
        reasoning = "thinking" if "oss" in name or "LFM" in name else "reasoning_content"
        calling = {"role": "assistant", "content": "", reasoning: "Hm."}
        # Hermes's template recurses for ever on most types.
        offered = json.loads(json.dumps(tools))
        if "Hermes" in name:
            offered[0]["function"]["parameters"]["properties"] = {key: properties[key] for key in ("city", "days")}
        # Dwell describes the tools itself, because this template does not.
        if "V3.1" in name:
            offered = None
        cases = []
        for case, messages, given, variables in [
            ("plain", [user], None, {"enable_thinking": False}),
            ("history", [system, user, reply, user, reply], None, {"add_generation_prompt": False}),
            ("late-system", [user, reply, system, user], None, {}),
            ("prefill", [user, {"role": "assistant", "content": "Because "}], None, {"add_generation_prompt": False}),
            ("tools", [system, user], offered, {"enable_thinking": True, "reasoning_effort": "high"}),
            ("call", [user, {**calling, "tool_calls": calls[:1]}, results[0]], offered, {}),
            ("two-calls", [user, {**calling, "tool_calls": calls}, *results, reply, user], offered, {}),
            ("two-users", [user, user], offered, {}),
        ]:
            if case in mended.split():
                continue
            variables, continues = {"add_generation_prompt": True, **variables}, case == "prefill"
            options = {"chat_template": template, "continue_final_message": continues, **variables, **special}
            text = render_jinja_template([messages], given, **options)[0][0]
            chat = {"messages": messages, "tools": given, "variables": variables, "continues": continues}
            cases.append({**chat, "text": text})
        yield {"name": name, "config": {"chat_template": template, **special}, "cases": cases}


if __name__ == "__main__":
    json.dump(list({"tokens": tokens, "inputs": inputs, "chats": chats}[sys.argv[1]](Path(sys.argv[2]))), sys.stdout)
