"""Embedding models and rerankers against sentence-transformers, and retrieval through its usual clients."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import ollama
import openai
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

import dwell
from families import VOCABULARY
from family_files import convert
from model_files import write_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
E5 = "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"

LEAST_COSINE = 0.9995
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "A cat sleeps on the warm windowsill.",
    "Die Straßenbahn fährt über die Brücke, während es regnet.",
    "L'été, nous mangeons des crêpes à Noël.",
    "Москва — столица России.",
    "东京是日本的首都,人口很多。",
    "القطة نائمة على السرير",
    "नमस्ते दुनिया 🙂",
    'fn main() { println!("{}", 1 + 2); }',
    "a",
    # Longer than any of the models takes.
    "The committee met again, and again it could not agree on the budget. " * 60,
]


def embed(model: str | Path, *options: object, texts: list[str] = TEXTS) -> np.ndarray:
    return np.array([json.loads(line) for line in dwell.call("embed", model, *options, "--", *texts).splitlines()])


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def check_embeddings(name: str, actual: np.ndarray, expected: np.ndarray, least: float = LEAST_COSINE) -> None:
    cosine = (unit(actual) * unit(expected.astype(np.float64))).sum(axis=1).min()
    print(f"{name}: the least cosine is {cosine:.7f}")
    assert cosine >= least
    np.testing.assert_allclose(np.linalg.norm(actual, axis=1), np.linalg.norm(expected, axis=1), rtol=0.005)


def check_scores(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    print(f"{name}: scores are within {np.abs(actual - expected).max():.5f}, over a range of {np.ptp(expected):.2f}")
    np.testing.assert_allclose(actual, expected, atol=0.005 * np.ptp(expected))


def download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]))


def linked(name: str, folder: Path) -> Path:
    """A model's files in a folder of the test's, beside which the converter can write."""
    shutil.copytree(download(name), folder, copy_function=lambda source, link: Path(link).symlink_to(source))
    return folder


@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL, E5])
def test_a_real_model_embeds_as_in_sentence_transformers(name: str) -> None:
    actual = embed(name, "--truncate")
    check_embeddings(name, actual, SentenceTransformer(str(download(name)), device="cpu").encode(TEXTS))


def test_so_it_does_from_the_converters_gguf_and_nearly_so_when_quantised(tmp_path: Path) -> None:
    folder = linked(MINILM, tmp_path / "minilm")
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    check_embeddings("GGUF", embed(convert(folder, published_vocabulary=True), "--truncate", "--ctx", 256), expected)
    check_embeddings("Q8_0", embed(folder, "--truncate", "--quantize", "q8_0"), expected, least=0.998)


def test_a_real_cross_encoder_gives_its_scores(tmp_path: Path) -> None:
    actual, folder = embed(MARCO, "--truncate", "--query", QUERY), linked(MARCO, tmp_path / "marco")
    check_scores(MARCO, actual, CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in TEXTS]))
    with pytest.raises(AssertionError, match="pooler was lost in conversion"):
        embed(convert(folder, published_vocabulary=True), "--query", QUERY)


def randomised(kind: Any, folder: Path, **settings: object) -> Any:  # noqa: ANN401
    """Saves a small model with sharp attention, in which no gain is one and no bias zero."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(1)
    network = kind(kind.config_class(**sizes, **settings)).eval()
    for name, tensor in network.named_parameters():
        mean, deviation = (1, 0.2) if "norm.weight" in name.lower() else (0, 0.15)
        tensor.data.normal_(mean, deviation)
    network.save_pretrained(folder)
    return network


def write_modules(folder: Path, modules: dict[str, dict[str, Any]]) -> None:
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, settings) in enumerate(modules.items(), 1):
        path = f"{index}_{name}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"})
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(listed))


def xlm_roberta(kind: Any, folder: Path, **settings: object) -> None:  # noqa: ANN401
    sizes = {"vocab_size": 250_002, "max_position_embeddings": 66, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    randomised(kind, folder, **sizes, **settings)
    for name in "tokenizer.json", "sentencepiece.bpe.model":
        (folder / name).symlink_to(download(MULTILINGUAL) / name)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer", "model_max_length": 64}')


def test_xlm_roberta_embeds_by_its_first_token(tmp_path: Path) -> None:
    xlm_roberta(transformers.XLMRobertaModel, folder := tmp_path / "bge")
    write_modules(folder, {"Pooling": {"embedding_dimension": 64, "pooling_mode": "cls"}, "Normalize": {}})
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    for model in folder, convert(folder, published_vocabulary=True):
        check_embeddings(model.name, embed(model, "--truncate"), expected, least=0.99999)

    write_modules(folder, {"Pooling": {"pooling_mode_max_tokens": True}})
    with pytest.raises(AssertionError, match='other kinds of pooling.*"max"'):
        embed(folder)
    write_modules(folder, {"Pooling": {}, "Dense": {}})
    with pytest.raises(AssertionError, match='modules after pooling.*"Dense"'):
        embed(folder)


def test_xlm_roberta_reranks(tmp_path: Path) -> None:
    xlm_roberta(transformers.XLMRobertaForSequenceClassification, folder := tmp_path / "reranker", num_labels=1)
    expected = CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in TEXTS])
    for model in folder, convert(folder, published_vocabulary=True):
        check_scores(model.name, embed(model, "--truncate", "--query", QUERY), expected)


def qwen3(kind: Any, folder: Path, **settings: object) -> tuple[Any, Any]:  # noqa: ANN401
    """The model, and its tokenizer."""
    network = randomised(kind, folder, vocab_size=VOCABULARY, num_key_value_heads=1, head_dim=32, **settings)
    write_tokenizer(folder)
    return network, transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


@torch.no_grad()
def test_qwen3_embeds_by_its_last_token(tmp_path: Path) -> None:
    network, tokenizer = qwen3(transformers.Qwen3Model, folder := tmp_path / "qwen", tie_word_embeddings=True)
    write_modules(folder, {"Pooling": {"pooling_mode_lasttoken": True}, "Normalize": {}})
    states = [network(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0, -1].numpy() for text in TEXTS]
    # As it is published.
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Qwen3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    for model in folder, convert(folder):
        check_embeddings(model.name, embed(model), unit(np.array(states)), least=0.99999)


def rerank_prompt(document: str) -> str:
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a '
        f"web search query, retrieve relevant passages that answer the query\n<Query>: {QUERY}\n<Document>: {document}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_qwen3_reranks_by_its_odds_of_yes(tmp_path: Path, tied: bool) -> None:
    (yes, no), folder = (121, 110), tmp_path / "qwen"
    network, tokenizer = qwen3(transformers.Qwen3ForCausalLM, folder, tie_word_embeddings=tied)
    write_modules(folder, {"LogitScore": {"true_token_id": yes, "false_token_id": no}})
    logits = [network(torch.tensor([tokenizer.encode(rerank_prompt(text))])).logits[0, -1] for text in TEXTS]
    expected = np.array([row[[yes, no]].softmax(0)[0] for row in logits])
    gguf = convert(folder, is_rerank=True, is_tied_embeddings=tied, token_true_id=yes, token_false_id=no)
    for model in folder, gguf:
        check_scores(model.name, embed(model, "--query", QUERY), expected)


@torch.no_grad()
def test_so_does_one_that_was_made_a_classifier(tmp_path: Path) -> None:
    network, tokenizer = qwen3(transformers.Qwen3ForSequenceClassification, tmp_path, num_labels=1)
    logits = [network(torch.tensor([tokenizer.encode(rerank_prompt(text))])).logits.item() for text in TEXTS]
    check_scores("classifier", embed(tmp_path, "--query", QUERY, "--normalize", "false"), np.array(logits))


@pytest.fixture(scope="module")
def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with dwell.serve(tmp_path_factory.mktemp("server") / "log", CHAT, MINILM, MARCO, "--ctx", 512) as url:
        yield url


def test_the_sdks_get_the_same_embeddings(url: str) -> None:
    texts, client = TEXTS[:-1], openai.OpenAI(base_url=f"{url}/v1", api_key="any")
    expected = embed(MINILM, texts=texts)
    answer = client.embeddings.create(model=MINILM, input=texts)
    np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-6)
    np.testing.assert_allclose(ollama.Client(url).embed(MINILM, texts).embeddings, expected, atol=1e-6)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.embeddings.create(model=MINILM, input=TEXTS)


def test_the_chat_models_context_is_not_the_embedders(url: str) -> None:
    answer = ollama.Client(url).embed(MINILM, "word " * 400)
    assert answer.prompt_eval_count == 256


def test_langchain_retrieves_reranks_and_answers_on_one_server(url: str) -> None:
    settings = {"base_url": f"{url}/v1", "api_key": "any"}
    for embeddings in (
        OpenAIEmbeddings(model=MINILM, check_embedding_ctx_length=False, **settings),
        OllamaEmbeddings(model=MINILM, base_url=url),
    ):
        retriever = InMemoryVectorStore.from_texts(TEXTS[:-1], embeddings).as_retriever(search_kwargs={"k": 3})
        found = [document.page_content for document in retriever.invoke(QUERY)]
        assert found[0] == TEXTS[0]
    request = {"model": MARCO, "query": QUERY, "documents": found[::-1], "top_n": 1, "return_documents": True}
    [best] = httpx.post(f"{url}/v1/rerank", json=request, timeout=600).json()["results"]
    chat = ChatOpenAI(model=CHAT, temperature=0, max_completion_tokens=24, **settings)
    prompt = f"Answer the question from the context.\n\nContext: {best['document']['text']}\n\nQuestion: {QUERY}"
    assert "3.7 million" in chat.invoke(prompt).content
    assert {model.model for model in ollama.Client(url).ps().models} == {CHAT, MINILM, MARCO}
