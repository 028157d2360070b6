"""Quantised safetensors agree with transformers, which is given the weights that compressed-tensors unpacks from them.

The bits of each writer's tensors are checked in dwell-model. Here they run as whole models.
"""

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


def published(name: str, scheme: str, method: str, folder: Path) -> torch.nn.Module:
    """Writes a family's model with its projections quantised, and returns what that should compute."""
    widths = {"moe_intermediate_size": 64, "intermediate_size": 128, "shared_expert_intermediate_size": 192}
    family = FAMILIES[name]
    family = replace(family, config=family.config | widths)
    network = build(family)
    plain = shutil.copytree(write_safetensors(family, network, folder), folder.with_name("plain"))
    with edited(folder) as (config, tensors), edited(plain) as (_, unpacked):
        for tensor in list(tensors):
            if tensor.endswith("experts.gate_up_proj"):
                stem = tensor.removesuffix("gate_up_proj")
                stacks = [*tensors.pop(tensor).chunk(2, 1), tensors.pop(f"{stem}down_proj")]
                for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                    tensors |= {f"{stem}{index}.{part}_proj.weight": it for index, it in enumerate(stack)}
        for tensor in [it for it in tensors if re.search(r"_(proj|qkv|z|qkvz)\.weight$", it)]:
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
    ],
)
def test_safetensors_agree_and_give_the_same_bits_from_disk(
    name: str, scheme: str, method: str, tmp_path: Path
) -> None:
    network = published(name, scheme, method, folder := tmp_path / "model")
    replies = run(folder)
    check(CONTROLLED, network, replies, "BF16" if "FP8" in scheme else "Q8_0")
    if dwell.DEVICE == "cpu":
        cached = run(folder, "--host-memory", "40KiB")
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
