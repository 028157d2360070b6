"""Writes a random model as transformers saves it, and as llama.cpp's converter would. Token `b` is byte `b`."""

import copy
import json
from pathlib import Path

import gguf
import torch

from random_models import EXPERTS, LAYERS, VOCABULARY, WIDTH, RandomModel

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_SPARE = iter(range(0x100, 0x200))
_TOKENS = [chr(b if 0x20 < b < 0x7F or (b > 0xA0 and b != 0xAD) else next(_SPARE)) for b in range(256)] + ["ĀĀ"]
_MERGES = ["Ā Ā"]


def write_safetensors(model: RandomModel, folder: Path, dtype: str, *, sharded: bool = False) -> Path:
    """Rounds the model's routers to `dtype` too. As is common, the tokenizer lacks the model's last outputs."""
    for tensor in model.parameters.values():
        tensor.copy_(tensor.to(DTYPES[dtype]))
    network = copy.deepcopy(model.network).to(DTYPES[dtype])
    network.save_pretrained(folder, max_shard_size="1MB" if sharded else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == sharded
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder: Path) -> None:
    tokenizer = {
        "added_tokens": [],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(_TOKENS)}, "merges": _MERGES},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def respell_rope_as_in_transformers_4(folder: Path) -> None:
    """Most published models have a config.json of this older form."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (folder / "config.json").write_text(json.dumps(config))


def write_gguf(model: RandomModel, path: Path) -> Path:
    architecture = model.config.model_type.replace("_", "")
    writer = gguf.GGUFWriter(path, architecture)
    _add_keys(writer, model)
    if model.config.rope_parameters["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", (model.unscaled_frequencies / model.frequencies).numpy())
    for name, stored in model.stored.items():
        raw = stored.raw
        if architecture in ("llama", "granitemoe") and name.endswith(("attn_q", "attn_k")):
            # In these files RoPE turns neighbouring rows of a head, where transformers turns rows half a head apart.
            raw = raw.reshape(-1, 2, model.head_dim // 2, raw.shape[-1]).swapaxes(1, 2).reshape(raw.shape)
        writer.add_tensor(f"{name}.weight", raw, raw_dtype=stored.format)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_keys(writer: gguf.GGUFWriter, model: RandomModel) -> None:
    config = model.config
    writer.add_block_count(LAYERS)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if model.top_k:
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(model.top_k)
    if config.model_type in ("llama", "granitemoe"):
        writer.add_vocab_size(VOCABULARY)
        writer.add_rope_dimension_count(model.head_dim)
    if config.model_type == "granitemoe":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    else:
        writer.add_key_length(model.head_dim)
        writer.add_value_length(model.head_dim)
    if config.model_type == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    add_tokenizer(writer, VOCABULARY)


def add_tokenizer(writer: gguf.GGUFWriter, vocabulary: int) -> None:
    padding = range(len(_TOKENS), vocabulary)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(_TOKENS + [f"[PAD{id}]" for id in padding])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(_TOKENS) + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges(_MERGES)
