"""Writes a family's model as it is published: safetensors, the GGUF of llama.cpp's converter, and Ollama's."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from families import VOCABULARY, Family
from model_files import add_tokenizer, write_tokenizer


@contextmanager
def edited(folder: Path) -> Iterator[tuple[dict[str, Any], dict[str, torch.Tensor]]]:
    """The configuration and the tensors of a checkpoint, to change."""
    config = json.loads((folder / "config.json").read_text())
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield config, tensors
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def write_safetensors(family: Family, network: torch.nn.Module, folder: Path) -> Path:
    network.save_pretrained(folder)
    write_tokenizer(folder)
    with edited(folder) as (config, tensors):
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if tensor.is_floating_point()}
        tensors |= {name: torch.ones(shape) for name, shape in family.drafts.items()}
        text = config.get("text_config", config)
        # Published checkpoints have the older names.
        if "indexed_attention" in text.get("layer_types", []):
            names = {"qwen4_text": "qwen_sparse", "qwen4_moe_text": "full", "qwen4_exp_text": "full"}
            older = names.get(text["model_type"], "deepseek_sparse")
            text["layer_types"] = [kind.replace("indexed", older) for kind in text["layer_types"]]
        if text["model_type"] == "nemotron_h":
            text["time_step_limit"] = [0.0, float("inf")]
        if config["model_type"] == "inkling2_loop":
            keys = {"core_start": "layer_index_start", "core_end": "layer_index_end"}
            keys |= {"num_passes": "num_passes", "gate_rank": "gate_rank"}
            text["loop_config"] = {key: text.pop(f"loop_{name}") for key, name in keys.items()} | {"is_varloop": False}
        if text["model_type"] == "glm5_next_text" and family.has_converter:
            keys = {"num_heads": "num_heads", "head_dim": "head_dim", "short_conv_kernel_size": "conv_kernel_dim"}
            keys |= {"gate_lower_bound": "lower_bound"}
            text["linear_attn_config"] = {key: text.pop(f"linear_{name}") for key, name in keys.items()}
            text["mla_use_nope"] = True
        if text["model_type"] == "granitemoehybrid":
            text["layer_types"] = [kind.removeprefix("full_") for kind in text["layer_types"]]
    return folder


def pack_experts(network: torch.nn.Module, folder: Path) -> None:
    """Gives gpt-oss random MXFP4 experts, and the network what transformers unpacks from them."""
    with edited(folder) as (config, tensors):
        config["quantization_config"] = {"quant_method": "mxfp4"}
        for name, parameter in network.named_parameters():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                experts, columns, rows = tensors.pop(name).shape
                blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
                exponent = 127 + round((parameter.std() / 3).log2().item())
                scales = torch.randint(exponent, exponent + 2, blocks.shape[:-1], dtype=torch.uint8)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                parameter.copy_(convert_moe_packed_tensors(blocks, scales))


def as_deepseek_publishes_it(folder: Path, networks: dict[str, torch.nn.Module]) -> None:
    """Gives DeepSeek V4 its published names and settings, and random MXFP4 experts. Those also go to the network that
    their names start with: "layers", or "mtp"."""
    with edited(folder) as (config, tensors):
        rates, rope = config.pop("compress_rates"), config.pop("rope_parameters")["compress"]
        config["compress_ratios"] = [rates.get(kind, 0) for kind in config.pop("layer_types")] + [0]
        config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
        config["rope_scaling"] = {"type": "yarn"} | {k: rope[k] for k in ("factor", "original_max_position_embeddings")}
        config |= {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0"}}
        config["quantization_config"] |= {"weight_block_size": [128, 128]}
        del config["partial_rotary_factor"]
        renames = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
        for name in list(tensors):
            tensors[reduce(lambda text, pair: text.replace(*pair), renames.items(), name)] = tensors.pop(name)
        for name in list(tensors):
            if found := re.fullmatch(r"(layers|mtp)\.(\d+)\.ffn\.experts\.(\d+)\.w(\d)\.weight", name):
                rows, columns = tensors[name].shape
                blocks = torch.randint(256, (1, rows, columns // 32, 16), dtype=torch.uint8)
                exponent = 127 + round((tensors[name].float().std() / 4).log2().item())
                scales = torch.randint(exponent, exponent + 2, blocks.shape[:-1], dtype=torch.uint8)
                tensors[name] = blocks.view(rows, -1).view(torch.int8)
                tensors[name.replace("weight", "scale")] = scales[0].view(torch.float8_e8m0fnu)
                experts, number = networks[found[1]].model.layers[int(found[2])].mlp.experts, int(found[3])
                gate, up = experts.gate_up_proj[number].chunk(2)
                matrix = {"1": gate, "2": experts.down_proj[number], "3": up}[found[4]]
                matrix.copy_(convert_moe_packed_tensors(blocks, scales)[0].T)


_converter_modules: dict[str, Any] = {}


@contextmanager
def _converter() -> Iterator[Any]:
    """llama.cpp's converter, in this process. It needs its own version of the gguf package."""
    source = os.environ.get("DWELL_LLAMA_SOURCE") or pytest.skip("DWELL_LLAMA_SOURCE is not set")

    def swap(modules: dict[str, Any]) -> dict[str, Any]:
        removed = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "gguf"}
        sys.modules.update(modules)
        return removed

    path, ours = sys.path[:], swap(_converter_modules)
    sys.path[:0] = [f"{source}/gguf-py", source]
    try:
        import conversion

        # An architecture's own tensor names replace the common ones for good, unless those are put back.
        with patch.dict(sys.modules["gguf"].TensorNameMap.block_mappings_cfg):
            yield conversion
    finally:
        _converter_modules.update(swap(ours))
        sys.path[:] = path


def convert(folder: Path, published_vocabulary: bool = False, **options: object) -> Path:
    """Everything is the converter's own but a made-up vocabulary: it knows only those of published models."""
    path, config = folder.with_suffix(".gguf"), json.loads((folder / "config.json").read_text())
    with _converter() as conversion:
        kind = conversion.get_model_class(config["architectures"][0])
        kind = type(kind.__name__, (kind,), {"model_arch": kind.model_arch, **options})
        model = kind(folder, sys.modules["gguf"].LlamaFileType.ALL_F32, path, hparams=config, eager=True)
        if not published_vocabulary:
            model.set_vocab = lambda: add_tokenizer(model.gguf_writer, VOCABULARY)
        model.write()
    return path


def as_ollama_has_it(path: Path) -> Path:
    """A Qwen3.5, Gemma 3 or gpt-oss file with the differences that Ollama's are reported to have, and no extension."""
    reader = gguf.GGUFReader(path)
    fields = {name: (field.contents(), field.types) for name, field in reader.fields.items() if name[:5] != "GGUF."}
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    family = fields.pop("general.architecture")[0]
    integers = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]
    if family == "gpt-oss":
        family, renames = "gptoss", {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
        absent = ("expert_feed_forward_length", "scaling.type", "yarn_truncate")
        fields = {key.replace("gpt-oss", family): value for key, value in fields.items() if not key.endswith(absent)}
    elif family == "gemma3":
        renames = {}
        fields["gemma3.rope.global.freq_base"] = fields.pop("gemma3.rope.freq_base")
        fields["gemma3.rope.local.freq_base"] = fields.pop("gemma3.rope.freq_base_swa")
        # One more token than the embedding has rows.
        fields["tokenizer.ggml.tokens"][0].append("<image_soft_token>")
        fields.pop("tokenizer.ggml.token_type", None)
        tensors["mm.mm_soft_emb_norm.weight"] = np.ones(4, np.float32)
    else:
        renames, layers = {"ssm_dt.bias": "ssm_dt"}, 3
        del fields[f"{family}.nextn_predict_layers"], fields[f"{family}.attention.recurrent_layers"]
        fields[f"{family}.block_count"] = (layers, [gguf.GGUFValueType.UINT32])
        fields[f"{family}.rope.dimension_sections"] = ([2, 1, 1], integers)
        fields[f"{family}.attention.head_count_kv"] = ([0, 2, 0], integers)
        tensors = {name.replace(f"blk.{layers}.", "mtp."): data for name, data in tensors.items()}
        tensors["v.blk.0.attn_q.weight"] = np.ones((4, 4), np.float32)

    writer = gguf.GGUFWriter(path.with_name("sha256-0123"), family)
    for key, (value, types) in fields.items():
        writer.add_key_value(key, value, types[0], types[-1] if len(types) > 1 else None)
    for name, data in tensors.items():
        for old, new in renames.items():
            name = name.replace(old, new)
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("sha256-0123")
