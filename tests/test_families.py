"""Each family agrees with transformers, from its safetensors and from the GGUF that llama.cpp's converter makes."""

import copy
import random
import re
import string
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from gguf import GGMLQuantizationType as Format
from gguf.quants import dequantize, quantize
from transformers import DynamicCache

import dwell
from families import FAMILIES, F16Cache, Family, build, changed
from family_files import as_deepseek_publishes_it, as_ollama_has_it, convert, edited, pack_experts, write_safetensors
from limits import Errors
from ties import with_ties_tipped

torch.set_num_threads(1)

# The first is shorter than a convolution, the second outgrows its window and its page while it decodes, and the last
# is fed in more than one step.
PROMPT_LENGTHS = [2, 56, 530]
STEPS = 24

Replies = list[dict[str, Any]]


def run(path: Path, *options: object) -> Replies:
    rng = random.Random(0)
    prompts = ["".join(rng.choices(string.ascii_letters + 10 * " ", k=length)) for length in PROMPT_LENGTHS]
    # Sampled, so that no model settles into repeating one token.
    settings = ["--raw", "--threads", 1, "--temp", 3, "--seed", 1, *options]
    replies = [dwell.continuation(path, prompt, STEPS, *settings) for prompt in prompts]
    assert [reply["prompt_tokens"] for reply in replies] == [list(prompt.encode()) for prompt in prompts]
    assert all(len(reply["tokens"]) == STEPS for reply in replies)
    return replies


def step_errors(network: torch.nn.Module, reply: dict[str, Any], cache: DynamicCache | None = None) -> torch.Tensor:
    """Of the step that prefill yields, and then of each decoded step: the mean over its 8 likeliest tokens."""
    tokens = torch.tensor([reply["prompt_tokens"] + reply["tokens"][:-1]])
    logprobs = network(tokens, use_cache=cache is not None, cache=cache).logits[0, -STEPS:].log_softmax(-1)
    top = torch.tensor(reply["top_logprobs"])
    return (logprobs.gather(1, top[..., 0].long()) - top[..., 1]).abs().mean(1)


def errors(network: torch.nn.Module, replies: Replies) -> Errors:
    """Rounding can tip a near-tie between two experts, or two groups of positions. Leaving out ties means each prompt's
    two worst steps, and the worst of the prompts' first steps.

    With float weights on the CPU, only the F16 KV cache rounds that much. So the worst of all steps is taken against
    transformers with or without such a cache, whichever is nearer."""
    passes = [partial(step_errors, network, reply) for reply in replies]
    steps = torch.stack([forward() if dwell.DEVICE == "cpu" else with_ties_tipped(forward) for forward in passes])
    assert steps.isfinite().all()
    without_ties = max(steps.sort().values[:, -3].max(), steps[:, 0].median())
    with_f16_cache = torch.stack([step_errors(network, reply, F16Cache(config=network.config)) for reply in replies])
    worst = steps.minimum(with_f16_cache).max()
    return Errors(steps.median(1).values.max().item(), worst.item(), without_ties.item())


def check(family: Family, network: torch.nn.Module, replies: Replies, weights: str) -> None:
    """Dwell agrees with the network; and, as a control, would not agree with one that is slightly wrong."""
    errors(network, replies).check(f"family {weights}")
    for name, make in family.mistakes.items():
        make(wrong := copy.deepcopy(network))
        errors(wrong, replies[1:2]).check_control(f"family {weights}", name)


@dataclass
class Published:
    family: Family
    network: torch.nn.Module
    folder: Path

    @classmethod
    def of(cls, name: str, folder: Path) -> "Published":
        network = build(FAMILIES[name])
        return cls(FAMILIES[name], network, write_safetensors(FAMILIES[name], network, folder / "model"))

    def check(self, path: Path, weights: str) -> None:
        """With experts, it also gives the same bits from a cache that holds only some of them."""
        replies = run(path)
        check(self.family, self.network, replies, weights)
        if any("experts" in name for name, _ in self.network.named_parameters()):
            on_cpu = ["--host-memory", "30KiB" if weights == "MXFP4" else "150KiB"]
            on_gpu = ["--expert-cache", "30KiB", "--deterministic", "--executor", "batch"]
            cached = run(path, *(on_cpu if dwell.DEVICE == "cpu" else on_gpu))
            assert [reply["top_logprobs"] for reply in cached] == [reply["top_logprobs"] for reply in replies]


@pytest.mark.parametrize("name", FAMILIES)
def test_safetensors_agree_with_transformers(name: str, tmp_path: Path) -> None:
    model = Published.of(name, tmp_path)
    model.check(model.folder, "BF16")


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.has_converter])
def test_the_converters_gguf_agrees_with_transformers(name: str, tmp_path: Path) -> None:
    model = Published.of(name, tmp_path)
    model.check(convert(model.folder), "F32")


@pytest.mark.parametrize("converted", [False, True])
def test_mxfp4_experts_agree_with_transformers(converted: bool, tmp_path: Path) -> None:
    model = Published.of("gpt-oss", tmp_path)
    pack_experts(model.network, model.folder)
    model.check(convert(model.folder) if converted else model.folder, "MXFP4")


@pytest.mark.parametrize("converted", [False, True])
def test_deepseek_v4_as_published_agrees_with_transformers(converted: bool, tmp_path: Path) -> None:
    model = Published.of("deepseek4", tmp_path)
    as_deepseek_publishes_it(model.folder, {"layers": model.network})
    # The others are too slight to show beside the rounding of activations to 8 bits.
    coarse = {name: model.family.mistakes[name] for name in ("wrong RoPE", "another token's experts")}
    model.family = replace(model.family, mistakes=coarse)
    model.check(convert(model.folder) if converted else model.folder, "MXFP4")


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "gemma3"])
def test_ollamas_blobs_agree_with_transformers(name: str, tmp_path: Path) -> None:
    model = Published.of(name, tmp_path)
    model.check(as_ollama_has_it(convert(model.folder)), "F32")


def test_gemmas_published_config_agrees_with_transformers(tmp_path: Path) -> None:
    model = Published.of("gemma4", tmp_path)
    with edited(model.folder) as (config, _):
        del config["text_config"]["per_layer_config"]
        config["text_config"] |= {"global_head_dim": 64, "num_global_key_value_heads": 1}
    model.check(model.folder, "BF16")


def test_gemma_3s_published_config_and_later_names_agree_with_transformers(tmp_path: Path) -> None:
    model = Published.of("gemma3", tmp_path)
    with edited(model.folder) as (config, tensors):
        text = config["text_config"]
        del text["layer_types"], text["rope_parameters"]
        text |= {"rope_theta": 1e3, "rope_local_base_freq": 1e2, "rope_scaling": {"rope_type": "linear", "factor": 8}}
        for name in list(tensors):
            tensors["model." + name.replace("language_model.model.", "language_model.")] = tensors.pop(name)
    model.check(model.folder, "BF16")


def test_the_architecture_file_of_the_guide_agrees_with_transformers(tmp_path: Path) -> None:
    model, file = Published.of("granite", tmp_path), tmp_path / "granite.toml"
    guide = (dwell.ROOT / "docs/guide/architecture.md").read_text(encoding="utf-8")
    parts = re.findall(r"```toml\n(.*?)```", guide, re.DOTALL)
    file.write_text("\n".join(parts))
    for path in (model.folder, convert(model.folder)):
        errors(model.network, run(path, "--architecture", file)).check("family F32")
    file.write_text("\n".join(parts[:-1]))
    errors(model.network, run(model.folder, "--architecture", file)).check_control(
        "family F32", "the last step left out"
    )


def test_quantising_at_load_agrees_with_transformers(tmp_path: Path) -> None:
    model = Published.of("gemma4-small", tmp_path)
    for path, matrix in model.network.named_parameters():
        if matrix.ndim > 1 and "vision" not in path:
            matrix.copy_(torch.from_numpy(dequantize(quantize(matrix.numpy(), Format.Q8_0), Format.Q8_0)))
    coarse = Family({}, {"wrong norms": changed("input_layernorm", lambda gains: gains.roll(1))})
    check(coarse, model.network, run(model.folder, "--quantize", "q8_0"), "Q8_0")
