"""On a GPU, every stage agrees with the reference at a published model's widths, from its safetensors.

These are the families that `synth_gguf.py` has no shape for. Only the layers, the vocabulary, the experts of the
largest, and the positions that DeepSeek's indexer chooses are fewer than published.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

import dwell
from families import FAMILIES, build
from family_files import write_safetensors


def widths(hidden: int, width: int, heads: int, kv_heads: int, head_dim: int | None, **more: object) -> dict[str, Any]:
    names = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
    return dict(zip(names, [hidden, width, heads, kv_heads, head_dim], strict=True)) | more


DEEPSEEK = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
DEEPSEEK |= {"moe_intermediate_size": 2048, "n_routed_experts": 16, "num_experts_per_tok": 8, "n_shared_experts": 1}
DEEPSEEK |= {"n_group": 8, "topk_group": 4, "num_hidden_layers": 1, "first_k_dense_replace": 0}
GLM5 = {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "indexer_types": ["full"]}
QWEN4 = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
QWEN4 |= {"linear_num_value_heads": 32, "hc_count": 4, "hc_lowrank": 320, "indexer_head_dim": 256}
QWEN4 |= {"indexer_budget": 2048, "max_position_embeddings": 4096}
QWEN4_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts_per_tok": 10}
QWEN4_EXPERTS |= {"num_experts": 32, "ple_embed_dim": 2048, "heads_per_ngram": 8}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
PUBLISHED = {
    "deepseek3": widths(7168, 18432, 128, 128, None, **DEEPSEEK),
    "deepseek32": widths(7168, 18432, 128, 128, None, **DEEPSEEK, index_n_heads=64, index_head_dim=128, index_topk=64),
    "glm5": widths(6144, 12288, 64, 64, None, **DEEPSEEK | GLM5, index_n_heads=32, index_head_dim=128, index_topk=64),
    "minimax-m2": widths(3072, 1536, 48, 8, 128, num_local_experts=16, num_experts_per_tok=8, num_hidden_layers=1),
    "lfm2moe": widths(2048, 7168, 32, 8, None, moe_intermediate_size=1792, num_experts=32, num_experts_per_tok=4),
    "qwen4": widths(2048, 12288, 16, 2, 256, indexer_n_heads=16, **QWEN4),
    "qwen4moe": widths(2048, 12288, 16, 2, 256, indexer_n_heads=4, **QWEN4, **QWEN4_EXPERTS),
    "gemma3": widths(2560, 10240, 8, 4, 256, query_pre_attn_scalar=256),
    "granite": widths(4096, 12800, 32, 8, None, num_hidden_layers=1, attention_multiplier=1 / 128),
    "phi3": widths(3072, 8192, 32, 32, None, num_hidden_layers=1, **ROPE),
}


@pytest.mark.skipif(dwell.DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_stage_agrees_with_the_reference(name: str, tmp_path: Path) -> None:
    family = replace(FAMILIES[name], config=FAMILIES[name].config | PUBLISHED[name], wrapper=None, drafts={})
    folder = write_safetensors(family, build(family), tmp_path)
    print(dwell.call("circuit diff", folder, "--rows", 12, "--depth", 70, "--tolerance", 0.005))
