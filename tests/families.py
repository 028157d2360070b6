"""A small random model of each family, as transformers builds it, and the mistakes that its test must notice.

Attention is sharp, each branch adds about as much as the residual holds, and no gain is 1. Windows, and what sparse
attention may see, are far shorter than the prompts.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache

VOCABULARY, WIDTH = 257, 64

Mistake = Callable[[torch.nn.Module], None]


def changed(pattern: str, change: Callable[[torch.Tensor], Any]) -> Mistake:
    """Changes each tensor whose name matches."""

    def make(network: torch.nn.Module) -> None:
        tensors = [*network.named_parameters(), *network.named_buffers()]
        found = [tensor for name, tensor in tensors if re.search(pattern, name)]
        assert found, pattern
        for tensor in found:
            tensor.copy_(change(tensor.clone()))

    return make


def setting(name: str, value: object) -> Mistake:
    """Changes an attribute of each module, and of each module's configuration, that has it."""

    def make(network: torch.nn.Module) -> None:
        holders = [holder for module in network.modules() for holder in (module, getattr(module, "config", None))]
        found = [holder for holder in holders if vars(holder or object).get(name) is not None]
        assert found, name
        for holder in found:
            setattr(holder, name, value)

    return make


def swapped(pattern: str) -> Mistake:
    return changed(pattern, lambda tensor: tensor.roll(1, 0))


@dataclass
class Family:
    config: dict[str, Any]
    mistakes: dict[str, Mistake]
    wrapper: dict[str, Any] | None = None
    """The configuration of the multimodal model that it is published in."""
    drafts: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Tensors for multi-token prediction, which published checkpoints have and transformers passes over."""
    has_converter: bool = True
    """Whether llama.cpp makes a GGUF file of it."""


class F16Cache(DynamicCache):
    def update(self, keys: torch.Tensor, values: torch.Tensor, *rest: object, **more: object) -> object:
        return super().update(keys.half().float(), values.half().float(), *rest, **more)


def _rope(theta: float = 1e3, **more: object) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


_WRONG_ROPE = changed("inv_freq", lambda frequencies: frequencies**1.1)
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 96}
_HYBRID = _rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1]) | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_HYBRID_MISTAKES = {
    "wrong RoPE": _WRONG_ROPE,
    "another head's decay": swapped("A_log"),
    "the oldest tap missing": changed(r"attn\.conv1d", lambda taps: taps * torch.tensor([0, 1, 1, 1])),
}
_SHARED_MISTAKES = {
    "experts swapped": swapped(r"experts\.down_proj$"),
    "an ungated shared expert": changed("shared_expert_gate", torch.zeros_like),
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
_QWEN_DRAFTS = {"mtp.fc.weight": (WIDTH, 2 * WIDTH), "mtp.layers.0.input_layernorm.weight": (WIDTH,)}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
_NO_YARN_MAGNITUDE = setting("attention_scaling", 1.0)

_GEMMA = {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e4},
    },
}
_GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "patch_size": 2}
_GEMMA_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
_UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
_GEMMA_MISTAKES = {
    "a window one too long": setting("sliding_window", 21),
    "all pairs turn": changed("full_attention_inv_freq", lambda frequencies: frequencies.clamp_min(0.01)),
}

_QWEN4 = _HYBRID | {"hc_count": 3, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
_QWEN4 |= {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 |= {"indexer_budget": 24, "indexer_compress_ratio": 4}
_QWEN4_MISTAKES = _HYBRID_MISTAKES | {
    "one more group seen": setting("token_budget", 28),
    "another stream's share": swapped("block_inject_weight"),
}
_QWEN4_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
# Prompts have this token, which starts n-grams afresh.
_QWEN4_NGRAMS |= {"split_ngram_parts": 4, "eos_token_id": ord(" ")}

_GEMMA3 = {
    "model_type": "gemma3_text",
    # GGUF has no key for the period of the windows, or for the scale of the scores.
    "num_hidden_layers": 6,
    "query_pre_attn_scalar": 32,
    "sliding_window": 20,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
    },
}
_GEMMA3_MISTAKES = {
    "a window one too long": setting("sliding_window", 21),
    "no linear scaling": changed("full_attention_inv_freq", lambda frequencies: 8 * frequencies),
    "another gain after a branch": swapped("post_feedforward_layernorm"),
}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 4, "patch_size": 2}

# These models take their heads' width from the residual's.
_NARROW_HEADS = {"head_dim": None, "num_attention_heads": 2, "num_key_value_heads": 1}
_GRANITE = _NARROW_HEADS | _rope() | {"embedding_multiplier": 6.0, "attention_multiplier": 0.25}
_GRANITE |= {"residual_multiplier": 0.7, "logits_scaling": 1.5}
_GRANITE_MISTAKES = {
    "wrong RoPE": _WRONG_ROPE,
    "no scale on the branches": setting("residual_multiplier", 1.0),
    "the usual scale on the scores": setting("scaling", 32**-0.5),
}
# Every sequence is longer than the original context, so transformers takes the long factors too.
_LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 16, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1 + i / 10 for i in range(12)], "long_factor": [1.5 + i for i in range(12)]}

_LFM2 = _NARROW_HEADS | _rope() | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LFM2_MISTAKES = {
    "wrong RoPE": _WRONG_ROPE,
    "the oldest tap missing": changed(r"conv\.conv", lambda taps: taps * torch.tensor([0, 1, 1])),
    "the gates exchanged": changed(r"conv\.in_proj", lambda rows: rows.roll(WIDTH, 0)),
}

_LATENT = {"head_dim": None, "num_key_value_heads": 4, "kv_lora_rank": 96, "q_lora_rank": 32}
_LATENT |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 24, "routed_scaling_factor": 1.5}
_LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_shared_experts": 2}
_LATENT |= {"first_k_dense_replace": 1}
_LATENT_MISTAKES = {
    "wrong RoPE": _WRONG_ROPE,
    "another head's up-projection": changed("kv_b_proj", lambda rows: rows.roll(40, 0)),
    "another gain on the latent": swapped("kv_a_layernorm"),
}
_DEEPSEEK = _LATENT | _rope(**_YARN, mscale=0.7, mscale_all_dim=0.7) | {"n_group": 4, "topk_group": 2}
_DEEPSEEK_MISTAKES = _LATENT_MISTAKES | {
    "all groups open": setting("topk_group", 4),
    "no YaRN on the scores": setting("scaling", 48**-0.5),
}

_INDEXER = {"index_n_heads": 16, "index_head_dim": 48, "index_topk": 24}
_INDEXER_MISTAKES = {
    "more positions seen": setting("index_topk", 28),
    "another head's weight in the index": swapped("weights_proj"),
}
_DSA_MISTAKES = _INDEXER_MISTAKES | {"no bias on the index's key": changed(r"k_norm\.bias", torch.zeros_like)}
_STREAMS = {"hc_mult": 3, "hc_sinkhorn_iters": 3, "hc_eps": 0.02, "swiglu_limit": 1.5}
_STREAMS_MISTAKES = {
    "an iteration fewer": setting("hc_sinkhorn_iters", 1),
    "no epsilon": setting("hc_eps", 0.0),
    "another coefficient's scale": swapped(r"_hc\.scale"),
}
_GLM5 = _LATENT | _INDEXER | _STREAMS | {"model_type": "glm5_next_text", "qk_rope_head_dim": 0, "index_kpool": 4}
_GLM5 |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"]}
_GLM5 |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "indexer_types": ["full", "full", "shared"]}
_GLM5 |= {"linear_num_heads": 4, "linear_head_dim": 24, "linear_lower_bound": -3.0}
_GLM5_MISTAKES = _DSA_MISTAKES | {
    "another channel's decay": swapped("dt_bias"),
    "the taps of queries and keys exchanged": changed("attn.conv1d", lambda taps: taps.roll(96, 0)),
    "another position's bias in a group": swapped("compress_ape"),
}
_GLM5_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
_GLM5_VISION |= {"patch_size": 2, "projection_intermediate_size": 16}
_DEEPSEEK4 = _INDEXER | _STREAMS | {"model_type": "deepseek_v4", "num_key_value_heads": 1, "index_topk": 6}
_DEEPSEEK4 |= {"num_hidden_layers": 3, "compress_ratios": [4, 128, 0], "compress_rate_hca": 24, "num_hash_layers": 1}
_DEEPSEEK4 |= {"sliding_window": 20, "qk_rope_head_dim": 8, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32}
_DEEPSEEK4 |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 32}
_DEEPSEEK4 |= {"rope_theta": 1e2, "compress_rope_theta": 1e3, "rope_parameters": _YARN}
_DEEPSEEK4_MISTAKES = {
    "wrong RoPE": _WRONG_ROPE,
    "another token's experts": swapped("tid2eid"),
    "another position's bias in a group": swapped(r"compressor\.position_bias"),
    "another head's sink": swapped("sinks"),
    "no clamp": setting("limit", 1e3),
}

_MAMBA = {"model_type": "nemotron_h", "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 20, "n_groups": 2}
_NEMOTRON = _MAMBA | {"n_routed_experts": 12, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5}
_NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 96}
_NEMOTRON_MISTAKES = {
    "no skip": changed(r"mixer\.D$", torch.zeros_like),
    "a shorter memory": changed("A_log", lambda logs: logs + 1),
    "taps reversed": changed(r"conv1d\.weight", lambda taps: taps.flip(-1)),
}

_INKLING = {"model_type": "inkling2_loop_text", "vocab_size": 272, "unpadded_vocab_size": VOCABULARY}
_INKLING |= {"swa_num_attention_heads": 3, "swa_num_key_value_heads": 1, "swa_head_dim": 64, "sliding_window_size": 20}
_INKLING |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32, "route_scale": 1.5}
_INKLING |= {"d_rel": 8, "rel_extent": 30, "log_scaling_n_floor": 16, "log_scaling_alpha": 0.3, "loop_gate_rank": 16}
_INKLING |= {"qk_l2_clip_threshold": 7.0, "rel_l2_clip_threshold": 2.5, "final_logit_softcapping": 9.0}
_INKLING |= {"mlp_gate_softcap": 1.0, "mlp_up_softcap": 1.5}
_INKLING_VISION = {"text_hidden_size": WIDTH, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
_INKLING_VISION |= {"num_attention_heads": 2, "patch_size": 2, "posemb_grid_size": 2, "projection_hidden_dim": 16}
_INKLING_MISTAKES = {
    "a bias one position late": changed(r"relative_position_bias\.proj", lambda table: table.roll(1, 1)),
    "another head's sink": swapped("sink_proj"),
    "no dynamic taps": changed("weight_proj", torch.zeros_like),
    "static taps reversed": changed("static_weight", lambda taps: taps.flip(0)),
    "no clip": setting("threshold", 1e3),
    "no log scaling": setting("log_scaling_alpha", 0.0),
    "no caps": setting("softcap", 1e3),
    "another block's query": changed(r"mlp_input\.query", lambda query: -query),
    "a pass fewer": setting("loop_num_passes", 1),
}

FAMILIES = {
    "qwen35moe": Family(
        _HYBRID | _SHARED | {"model_type": "qwen3_5_moe_text"},
        _HYBRID_MISTAKES | _SHARED_MISTAKES,
        {"model_type": "qwen3_5_moe", "vision_config": _VISION},
        _QWEN_DRAFTS,
    ),
    "qwen35": Family(
        _HYBRID | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
        _HYBRID_MISTAKES,
        {"model_type": "qwen3_5", "vision_config": _VISION, "tie_word_embeddings": True},
        _QWEN_DRAFTS,
    ),
    "qwen3next": Family(
        _HYBRID | _SHARED | _rope(partial_rotary_factor=0.25, **_YARN) | {"model_type": "qwen3_next"},
        _HYBRID_MISTAKES | _SHARED_MISTAKES | {"no YaRN magnitude": _NO_YARN_MAGNITUDE},
        drafts=_QWEN_DRAFTS,
    ),
    "gpt-oss": Family(
        _rope(**_YARN, truncate=False)
        | {"model_type": "gpt_oss", "sliding_window": 20, "num_local_experts": 6, "num_experts_per_tok": 2},
        {
            "a window one too long": setting("sliding_window", 21),
            "another head's sink": swapped("sinks"),
            "another expert's bias": swapped("gate_up_proj_bias"),
            "no clamp": setting("limit", 1e3),
            "no YaRN magnitude": _NO_YARN_MAGNITUDE,
        },
    ),
    "gemma4": Family(
        _GEMMA
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        _GEMMA_MISTAKES | {"another expert's scale": swapped("per_expert_scale")},
        {"model_type": "gemma4", "vision_config": _GEMMA_VISION},
    ),
    "gemma4-dense": Family(
        _GEMMA | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        _GEMMA_MISTAKES | {"no cap": setting("final_logit_softcapping", 1e3)},
        {"model_type": "gemma4_unified", "vision_config": _UNIFIED_VISION},
    ),
    "gemma4-small": Family(
        _GEMMA
        | {"num_hidden_layers": 4, "layer_types": 2 * _GEMMA["layer_types"], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "use_double_wide_mlp": True},
        _GEMMA_MISTAKES | {"another token's embeddings": swapped("embed_tokens_per_layer.weight")},
        {"model_type": "gemma4", "vision_config": _GEMMA_VISION},
    ),
    "qwen4": Family(
        _QWEN4 | {"model_type": "qwen4_text"},
        _QWEN4_MISTAKES,
        {"model_type": "qwen4", "vision_config": _VISION},
        has_converter=False,
    ),
    "qwen4moe": Family(
        _QWEN4 | _SHARED | _QWEN4_NGRAMS | {"model_type": "qwen4_moe_text", "output_gate_type": "silu"},
        _QWEN4_MISTAKES | _SHARED_MISTAKES,
        {"model_type": "qwen4_moe", "vision_config": _VISION},
        {"mtp.layers.0.attn_hyper_connection.hc_norm.weight": (3 * WIDTH,)},
        has_converter=False,
    ),
    "qwen4exp": Family(
        _QWEN4 | _SHARED | _QWEN4_NGRAMS | {"model_type": "qwen4_exp_text"},
        _QWEN4_MISTAKES
        | {"another hash": swapped("layer_multipliers"), "no boundary between n-grams": setting("eos_token_id", 0)},
        {"model_type": "qwen4_exp", "vision_config": _VISION},
        {"mtp.layers.0.attn_hyper_connection.hc_norm.weight": (3 * WIDTH,)},
    ),
    "glm4moe": Family(
        _rope(partial_rotary_factor=0.5)
        | {"model_type": "glm4_moe", "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"n_shared_experts": 2, "routed_scaling_factor": 1.5, "attention_bias": True, "use_qk_norm": True}
        | {"n_group": 3, "topk_group": 1},
        {
            "no bias in the choice": changed("correction_bias", torch.zeros_like),
            "all groups open": setting("topk_group", 3),
            "wrong RoPE": _WRONG_ROPE,
        },
        drafts={"model.layers.2.eh_proj.weight": (WIDTH, 2 * WIDTH)},
    ),
    "glm4-flash": Family(
        _LATENT | _rope() | {"model_type": "glm4_moe_lite"},
        _LATENT_MISTAKES | {"no bias in the choice": changed("correction_bias", torch.zeros_like)},
    ),
    "deepseek2": Family(
        _DEEPSEEK | {"model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "group_limited_greedy"},
        _DEEPSEEK_MISTAKES,
    ),
    "deepseek3": Family(
        _DEEPSEEK | {"model_type": "deepseek_v3"},
        _DEEPSEEK_MISTAKES,
        drafts={"model.layers.2.eh_proj.weight": (WIDTH, 2 * WIDTH)},
    ),
    "deepseek32": Family(
        _DEEPSEEK | _INDEXER | {"model_type": "deepseek_v32", "num_nextn_predict_layers": 1},
        _DEEPSEEK_MISTAKES | _DSA_MISTAKES,
        drafts={"model.layers.2.eh_proj.weight": (WIDTH, 2 * WIDTH)},
    ),
    "glm5": Family(
        _LATENT | _INDEXER | _rope() | {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"]},
        _LATENT_MISTAKES | _DSA_MISTAKES,
    ),
    "glm5-flash": Family(
        _GLM5,
        _GLM5_MISTAKES | _STREAMS_MISTAKES | {"no clamp": setting("swiglu_limit", 1e3)},
        {"model_type": "glm5_next", "vision_config": _GLM5_VISION},
    ),
    "glm5-flash-unbounded": Family(
        _GLM5 | {"linear_lower_bound": None, "linear_num_heads": 3},
        {"another channel's decay": swapped("dt_bias")},
        {"model_type": "glm5_next", "vision_config": _GLM5_VISION},
        has_converter=False,
    ),
    # The converter takes only the published form, whose experts are MXFP4.
    "deepseek4": Family(
        _DEEPSEEK4,
        _DEEPSEEK4_MISTAKES
        | _STREAMS_MISTAKES
        | {
            "a window one too long": setting("sliding_window", 21),
            "one more group seen": setting("index_topk", 7),
            "another head's weight in the index": swapped("weights_proj"),
            "another position's bias in the index": swapped(r"indexer\.position_bias"),
            "no bias in the choice": changed("correction_bias", torch.zeros_like),
        },
        drafts={"mtp.0.e_proj.weight": (WIDTH, WIDTH)},
        has_converter=False,
    ),
    "nemotron": Family(
        _NEMOTRON | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
        _NEMOTRON_MISTAKES | {"no bias in the choice": changed("correction_bias", torch.zeros_like)},
    ),
    "nemotron-latent": Family(
        _NEMOTRON | {"hybrid_override_pattern": "*EMM", "moe_latent_size": 32, "n_groups": 1},
        _NEMOTRON_MISTAKES | {"experts swapped": swapped(r"experts\.down_proj")},
    ),
    "nemotron-dense": Family(
        _MAMBA | {"hybrid_override_pattern": "M-*-", "use_conv_bias": False},
        _NEMOTRON_MISTAKES,
        drafts={"mtp.layers.0.eh_proj.weight": (WIDTH, 2 * WIDTH)},
        has_converter=False,
    ),
    # Blocks of two layers, of which two run twice. The last block is not whole. So many layers would have too many
    # near-ties, so every expert is used.
    "inkling": Family(
        _INKLING
        | {"num_hidden_layers": 7, "layer_types": [*2 * ["hybrid_sliding", "hybrid", "hybrid"], "hybrid_sliding"]}
        | {"n_layers_per_attn_res_block": 2, "loop_layer_index_start": 2, "loop_layer_index_end": 6}
        | {"loop_num_passes": 2, "n_routed_experts": 3, "num_experts_per_tok": 3},
        _INKLING_MISTAKES | {"another input's message": changed(r"message_input\.query", lambda it: it.roll(1, 1))},
        {"model_type": "inkling2_loop", "vision_config": _INKLING_VISION},
    ),
    "inkling-text": Family(
        _INKLING
        | {"layer_types": ["hybrid", "hybrid_sliding"], "vocab_size": VOCABULARY, "conv_kernel_size": 3}
        | {"n_routed_experts": 5}
        | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 2},
        _INKLING_MISTAKES,
        has_converter=False,
    ),
    "mixtral": Family(
        _rope() | {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2},
        {"experts swapped": swapped(r"experts\.down_proj"), "wrong RoPE": _WRONG_ROPE},
    ),
    "olmoe": Family(
        _rope() | {"model_type": "olmoe", "num_experts": 6, "num_experts_per_tok": 2, "num_attention_heads": 2},
        {"normalised shares": setting("norm_topk_prob", True), "wrong RoPE": _WRONG_ROPE},
    ),
    "qwen2": Family(
        _rope(**_YARN) | {"model_type": "qwen2"},
        {"no bias": changed(r"q_proj\.bias", torch.zeros_like), "no YaRN magnitude": _NO_YARN_MAGNITUDE},
    ),
    "qwen2moe": Family(_rope() | _SHARED | {"model_type": "qwen2_moe"}, _SHARED_MISTAKES),
    "gemma3": Family(_GEMMA3, _GEMMA3_MISTAKES, {"model_type": "gemma3", "vision_config": _SIGLIP}),
    "gemma3-text": Family(
        _GEMMA3
        | {"num_hidden_layers": 2, "sliding_window_pattern": 2}
        | {"query_pre_attn_scalar": 20, "final_logit_softcapping": 6.0},
        {
            "the usual scale on the scores": setting("scaling", 32**-0.5),
            "no cap": setting("final_logit_softcapping", 1e3),
        },
        has_converter=False,
    ),
    "granite": Family(_GRANITE | {"model_type": "granite"}, _GRANITE_MISTAKES),
    "granite4": Family(
        _GRANITE
        | {"model_type": "granitemoehybrid", "layer_types": 2 * ["attention"], "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96, "mamba_n_heads": 2},
        _GRANITE_MISTAKES,
    ),
    "phi3": Family(
        _NARROW_HEADS | _rope(**_LONGROPE) | {"model_type": "phi3", "original_max_position_embeddings": 16},
        {
            "the short factors": lambda network: network.config.rope_parameters.update(
                original_max_position_embeddings=1024
            ),
            "no magnitude": _NO_YARN_MAGNITUDE,
        },
    ),
    "phi3-window": Family(
        _NARROW_HEADS | _rope() | {"model_type": "phi3", "sliding_window": 20},
        {"a window one too long": setting("sliding_window", 21), "wrong RoPE": _WRONG_ROPE},
    ),
    "minimax-m2": Family(
        {"model_type": "minimax_m2", "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
        | {"rope_theta": 1e3, "rotary_dim": 16, "scoring_func": "sigmoid"},
        {
            "no bias in the choice": changed("correction_bias", torch.zeros_like),
            "another head's gains": changed("q_norm", lambda gains: gains.roll(32)),
            "wrong RoPE": _WRONG_ROPE,
        },
    ),
    "lfm2": Family(_LFM2 | {"model_type": "lfm2", "intermediate_size": 100, "block_multiple_of": 32}, _LFM2_MISTAKES),
    "lfm2moe": Family(
        _LFM2 | _EXPERTS | {"model_type": "lfm2_moe", "num_dense_layers": 1},
        _LFM2_MISTAKES | {"no bias in the choice": changed("expert_bias", torch.zeros_like)},
    ),
}


def _values(name: str, tensor: torch.Tensor, model_type: str) -> torch.Tensor:
    noise, spread = torch.randn(tensor.shape), torch.rand(tensor.shape)
    gemma = model_type.startswith("gemma4")
    if "forget_gate" in name and tensor.ndim == 1:
        # From channels that remember hundreds of rows to those that forget in a few.
        return 1.5 * noise - 3 if name.endswith("dt_bias") else 0.3 * noise
    if name.endswith(("compress_ape", "position_bias")):
        return noise
    if name.endswith("A_log"):
        # From heads that remember hundreds of rows to those that forget in a few.
        return torch.linspace(-6, 0, len(tensor))
    if name.endswith("sinks"):
        return 4 + 2 * noise
    if name.endswith(("input.query", "position_bias.proj")):
        return noise / 2
    if name.endswith("norm.scale"):
        return 0.5 + spread
    if name.endswith("static_weight"):
        return noise / 2
    if name.endswith("bias"):
        return noise * (0.2 if re.search("correction|expert_bias", name) else 0.5)
    if tensor.ndim == 1:
        gain = 1.0
        if re.search(r"[qk]_norm|self_attn\.[qk]_layernorm", name):
            gain = 0.6 if gemma else 1.5
        elif re.search(r"model\.(embedding_)?norm", name):
            gain = 2.0
        elif name.endswith("router.scale"):
            gain = WIDTH**0.5
        # A norm that starts at zero adds one to its weights.
        return gain * (0.5 + spread) - (0 if tensor.any() else 1)
    if re.search(r"embed_tokens|embeddings|ngram_embedding", name):
        return noise * (1 if "ngram" in name else WIDTH**-0.5)
    if name == "lm_head.weight" and model_type.startswith("qwen4"):
        # It has no norm before its head. Its end token is never among the likeliest.
        return noise.index_fill(0, torch.tensor(ord(" ")), 0) * 4 / WIDTH**0.5
    # gpt-oss stores its experts transposed.
    inputs = tensor.shape[-2 if model_type == "gpt_oss" and tensor.ndim == 3 else -1]
    gains = {
        r"([qk]|attn\.qkv)_proj": 1.4,
        r"gate_up_proj": 4 if model_type == "gpt_oss" else 1,
        r"inject|mix_weight": 3,
    }
    if model_type.startswith("inkling"):
        # Every block is normed anew, so the usual gains would make a few layers magnify any rounding a hundredfold.
        gains = {r"weight_proj|(forget|message)_gate_proj": 0.3, r"[qk]_proj": 0.8, r"o_proj|down_proj": 1}
    gains |= {r"down_proj": 0.2 if model_type == "gpt_oss" else 2, r"o_proj|out_proj|shared_expert_gate": 1.5}
    return noise * next((gain for pattern, gain in gains.items() if re.search(pattern, name)), 1) / inputs**0.5


def build(family: Family) -> torch.nn.Module:
    """In float32, with values that bfloat16 holds exactly."""
    common = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}
    common |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024}
    common |= {"rms_norm_eps": 1e-5, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    settings = {key: value for key, value in (common | family.config).items() if key != "head_dim" or value}
    config, maker = AutoConfig.for_model(**settings), AutoModelForCausalLM
    if family.wrapper:
        config, maker = AutoConfig.for_model(**family.wrapper, text_config=config), AutoModelForImageTextToText
    torch.manual_seed(0)
    network = maker.from_config(config, attn_implementation="eager", experts_implementation="eager")
    randomise(network, family.config["model_type"])
    return network


def randomise(network: torch.nn.Module, model_type: str) -> None:
    network.eval().requires_grad_(False)
    for name, tensor in network.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), network.config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif tensor.is_floating_point() and not re.search("vis(ual|ion)", name):
            tied = name == "lm_head.weight" and getattr(network.config, "tie_word_embeddings", False)
            if not tied:
                tensor.copy_(_values(name, tensor, model_type).bfloat16())
