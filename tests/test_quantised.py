"""Quantised safetensors agree with transformers, which is given the weights that compressed-tensors unpacks from them.

The bits of each writer's tensors are checked in dwell-model. Here they run as whole models.
"""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gguf import GGMLQuantizationType as Format
from gguf.quants import dequantize, quantize
from safetensors.torch import load_file, save_file

import dwell
from families import FAMILIES, Family, build, swapped
from family_files import convert, edited, write_safetensors
from test_families import check, run

Parts = dict[str, torch.Tensor]

_FP8, _INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
SCHEMES = {
    "FP8": ("float-quantized", _FP8 | {"strategy": "block", "block_structure": [128, 128]}),
    "MXFP8": ("mxfp8-quantized", _FP8 | {"group_size": 32, "scale_dtype": torch.uint8}),
    "MXFP4": ("mxfp4-pack-quantized", _FP8 | {"num_bits": 4, "group_size": 32, "scale_dtype": torch.uint8}),
    "NVFP4": ("nvfp4-pack-quantized", _NVFP4 | {"scale_dtype": torch.float8_e4m3fn}),
    "symmetric": ("pack-quantized", _INT4 | {"group_size": 32}),
    "asymmetric": ("pack-quantized", _INT4 | {"group_size": 64, "symmetric": False}),
    "by rows": ("pack-quantized", _INT4 | {"strategy": "channel", "symmetric": False}),
}


def pack(weight: torch.Tensor, scheme: str) -> tuple[Parts, torch.Tensor]:
    """Its parts, with BF16 scales as in most published models, and what they unpack to."""
    kind, settings = SCHEMES[scheme][0], QuantizationArgs(**SCHEMES[scheme][1])
    down, across = settings.block_structure or [1, settings.group_size or weight.shape[1]]
    tiles = torch.nn.functional.pad(weight, [0, -weight.shape[1] % across, 0, -weight.shape[0] % down])
    tiles = tiles.unflatten(1, (-1, across)).unflatten(0, (-1, down))
    parts = {"weight_global_scale": generate_gparam(weight.min(), weight.max())} if scheme == "NVFP4" else {}
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), settings, *parts.values())
    parts |= {"weight": weight, "weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
    compressor, whole = BaseCompressor.get_value_from_registry(kind), QuantizationScheme(targets=[], weights=settings)
    parts = compressor.compress(parts, whole)
    return parts, compressor.decompress(parts, whole)["weight"].float()


def as_written_by(method: str, parts: Parts) -> Parts:
    if method == "fp8" and "weight_packed" in parts:  # As DeepSeek V4's experts.
        scales = parts["weight_scale"].view(torch.float8_e8m0fnu)
        return {"weight": parts["weight_packed"].view(torch.int8), "scale": scales}
    if method == "fp8":
        return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"].bfloat16()}
    if method == "modelopt":
        scales = {"weight_scale": parts["weight_scale"], "weight_scale_2": 1 / parts["weight_global_scale"][0]}
        return {"weight": parts["weight_packed"], "input_scale": torch.tensor(0.5)} | scales
    if method == "compressed-tensors":
        return parts
    scales, codes = parts["weight_scale"].T.half(), parts["weight_packed"]
    zeros = unpack_from_int32(parts["weight_zero_point"].T.contiguous(), 4, scales.shape)
    if method == "gptq":
        return {"qweight": codes.T, "qzeros": pack_to_int32((zeros + 7) % 16 - 8, 4), "scales": scales}

    def shuffled(values: torch.Tensor) -> torch.Tensor:
        return pack_to_int32(values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes = unpack_from_int32(codes, 4, parts["weight_shape"]).T
    return {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales}


# Multiples of the schemes' groups.
WIDTHS = {"moe_intermediate_size": 64, "intermediate_size": 128, "shared_expert_intermediate_size": 192}
BY_FAMILY = {
    "glm4-flash": {"kv_lora_rank": 128, "q_lora_rank": 64, "v_head_dim": 32},
    # Rounding tips a tie between experts in these two, and later steps carry that on. So they use every expert.
    "nemotron": {"moe_shared_expert_intermediate_size": 192, "n_routed_experts": 3},
    "minimax-m2": {"num_local_experts": 2},
}
PROJECTION = r"(_(proj|proj_with_mqa|qkv|z|qkvz)|\.w[123])\.weight$"


def published(name: str, scheme: str, method: str, folder: Path) -> torch.nn.Module:
    """Writes a family's model with its projections quantised, and returns what that should compute."""
    family = FAMILIES[name]
    family = replace(family, config=family.config | WIDTHS | BY_FAMILY.get(name, {}))
    network = build(family)
    plain = shutil.copytree(write_safetensors(family, network, folder), folder.with_name("plain"))
    with edited(folder) as (config, tensors), edited(plain) as (_, unpacked):
        for tensor in list(tensors):
            if tensor.endswith("experts.gate_up_proj"):
                stem = tensor.removesuffix("gate_up_proj")
                stacks = [*tensors.pop(tensor).chunk(2, 1), tensors.pop(f"{stem}down_proj")]
                for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                    tensors |= {f"{stem}{index}.{part}_proj.weight": it for index, it in enumerate(stack)}
        for tensor in [it for it in tensors if re.search(PROJECTION, it)]:
            if not re.search("vis(ual|ion)|mtp", tensor):
                parts, weight = pack(tensors.pop(tensor).float(), scheme)
                for part, value in as_written_by(method, parts).items():
                    tensors[tensor.removesuffix("weight") + part] = value.contiguous()
                if tensor in unpacked:
                    unpacked[tensor] = weight.contiguous()
                else:
                    stem, expert, part = re.fullmatch(r"(.*\.)(\d+)\.(\w+)_proj.weight", tensor).groups()
                    stack = stem + ("down_proj" if part == "down" else "gate_up_proj")
                    unpacked[stack] = unpacked[stack].float()
                    unpacked[stack][int(expert), len(weight) * (part == "up") :][: len(weight)] = weight
        settings: dict[str, Any] = {"modelopt": {"quant_algo": "NVFP4"}, "gptq": {"bits": 4, "sym": False}}
        config["quantization_config"] = {"quant_method": method} | settings.get(method, {})
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return type(network).from_pretrained(plain, **options).eval().requires_grad_(False)


CONTROLLED = Family({}, {"experts swapped": swapped(r"experts\.down_proj$")})


@pytest.mark.parametrize(
    ("name", "scheme", "method"),
    [
        ("qwen35moe", "FP8", "fp8"),
        ("qwen3next", "MXFP8", "compressed-tensors"),
        ("gemma4", "NVFP4", "compressed-tensors"),
        ("gemma4", "symmetric", "compressed-tensors"),
        ("gemma4", "asymmetric", "awq"),
        ("glm4moe", "by rows", "gptq"),
        ("glm4-flash", "FP8", "fp8"),
        ("glm4moe", "MXFP4", "fp8"),
        ("minimax-m2", "FP8", "fp8"),
        ("nemotron", "NVFP4", "modelopt"),
        ("lfm2moe", "NVFP4", "compressed-tensors"),
    ],
)
def test_safetensors_agree_and_give_the_same_bits_from_disk(
    name: str, scheme: str, method: str, tmp_path: Path
) -> None:
    network = published(name, scheme, method, folder := tmp_path / "model")
    replies = run(folder)
    check(CONTROLLED, network, replies, "BF16" if "FP8" in scheme else "Q8_0")
    if dwell.DEVICE == "cpu":
        cached = run(folder, "--host-memory", {"minimax-m2": "80KiB", "nemotron": "24KiB"}.get(name, "40KiB"))
        assert [reply["top_logprobs"] for reply in cached] == [reply["top_logprobs"] for reply in replies]


@pytest.mark.parametrize("name", ["glm4moe", "gemma4"])
def test_the_converters_nvfp4_agrees(name: str, tmp_path: Path) -> None:
    network = published(name, "NVFP4", "modelopt", folder := tmp_path / "model")
    check(CONTROLLED, network, run(convert(folder)), "Q8_0")


def test_fp8_can_be_quantised_at_load(tmp_path: Path) -> None:
    network = published("gemma4", "FP8", "fp8", folder := tmp_path / "model")
    for path, matrix in network.named_parameters():
        if matrix.ndim > 1 and not re.search("vision|router", path):
            matrix.copy_(torch.from_numpy(dequantize(quantize(matrix.numpy(), Format.Q8_0), Format.Q8_0)))
    check(CONTROLLED, network, run(folder, "--quantize", "q8_0"), "Q8_0")
    plan = [dwell.BINARY, "circuit", "plan", "-m", folder]
    assert [b"FP8" in subprocess.check_output(plan + more) for more in ([], ["--quantize", "q8_0"])] == [True, False]


def logprobs(folder: Path) -> list[Any]:
    return dwell.greedy(folder, "a few words", 8, "--raw", "--threads", 1)["top_logprobs"]


def test_scales_may_lie_in_other_shards_and_the_config_may_list_every_expert(tmp_path: Path) -> None:
    published("nemotron", "NVFP4", "modelopt", folder := tmp_path / "model")
    expected = logprobs(folder)
    with edited(folder) as (config, _):
        names = [
            f"backbone.layers.{layer}.mixer.experts.{expert}.up_proj" for layer in range(80) for expert in range(512)
        ]
        config["quantization_config"]["quantized_layers"] = dict.fromkeys(
            names, {"quant_algo": "NVFP4", "group_size": 16}
        )
        config["quantization_config"]["config_groups"] = {"group_0": {"targets": names}}
    assert (folder / "config.json").stat().st_size > 5e6
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}) + " " * (41 << 20))
    (folder / "model.safetensors").unlink()
    assert logprobs(folder) == expected


def test_autogptqs_biases_of_zero_are_ignored_and_others_are_not(tmp_path: Path) -> None:
    published("qwen2", "asymmetric", "gptq", folder := tmp_path / "model")
    expected = logprobs(folder)
    with edited(folder) as (_, tensors):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors.setdefault(name.removesuffix("scales") + "bias", torch.zeros_like(tensors[name][0]))
    assert logprobs(folder) == expected
    with edited(folder) as (_, tensors):
        tensors["model.layers.1.mlp.down_proj.bias"][5] = 1
    with pytest.raises(AssertionError, match=r"no node reads model\.layers\.1\.mlp\.down_proj\.bias"):
        logprobs(folder)


def test_the_shards_of_a_table_of_ngrams_may_share_a_scale(tmp_path: Path) -> None:
    family = FAMILIES["qwen4exp"]
    folder = write_safetensors(family, build(family), tmp_path / "model")
    plain = shutil.copytree(folder, tmp_path / "plain")
    with edited(folder) as (config, tensors), edited(plain) as (_, unpacked):
        config["quantization_config"] = {"quant_method": "fp8"}
        shards = [name for name in tensors if "ngram_embedding.shard_" in name]
        for name in shards:
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
            unpacked[name] = tensors[name].bfloat16() / 64
        tensors[shards[0].partition("shard_")[0] + "weight_scale"] = torch.tensor([1 / 64]).bfloat16()
    assert len(shards) > 1
    assert logprobs(folder) == logprobs(plain)


def test_integers_of_8_bits_are_refused_by_name(tmp_path: Path) -> None:
    folder = write_safetensors(FAMILIES["qwen2"], build(FAMILIES["qwen2"]), tmp_path / "model")
    with edited(folder) as (_, tensors):
        weight = tensors[name := "model.layers.0.mlp.up_proj.weight"]
        tensors |= {name: weight.to(torch.int8), f"{name}_scale": torch.ones(len(weight), 1)}
    with pytest.raises(AssertionError, match="integers of 8 bits"):
        logprobs(folder)
