"""Each head for multi-token prediction agrees with transformers, from safetensors, from GGUF and from a side file.

A head that is fed the wrong state only runs slower, so its logits are compared. They come through the real scheduler:
after drafts that were accepted and rejected, and after a cached prefix.
"""

import copy
import json
import re
import subprocess
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpModel

import dwell
from families import FAMILIES, WIDTH, F16Cache, Family, build, randomise
from family_files import as_deepseek_publishes_it, convert, edited, write_safetensors
from limits import Errors
from ties import with_ties_tipped

torch.set_num_threads(1)

EXAMPLE = Path(dwell.BINARY).parent / "examples/draft_logits"
QWEN = ["mtp.layers.0.", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
GLM = [f"model.layers.2.{name}" for name in ("", "eh_proj", "enorm", "hnorm", "shared_head.norm")]
NAMES = {"qwen35moe": QWEN, "qwen35": QWEN, "qwen3next": QWEN, "glm4moe": GLM, "glm4-flash": GLM}

Draft = dict[str, Any]
Hidden = Callable[[torch.Tensor], torch.Tensor]


def publish(name: str, folder: Path) -> tuple[torch.nn.Module, MtpModel]:
    """Writes a model with a head, whose layer is layer 1 turned over. Transformers reads the head back by itself."""
    # Transformers takes the kind of a head's norms from the last layer, and misses its experts in a multimodal model.
    family = FAMILIES[name]
    if "layer_types" in family.config:
        config = family.config | {"num_hidden_layers": 2, "layer_types": family.config["layer_types"][:2]}
        family = replace(family, config=config, wrapper=family.wrapper if name == "qwen35" else None)
    network = build(family)
    layer, mix, *norms = NAMES[name]
    with edited(write_safetensors(family, network, folder)) as (settings, tensors):
        if name == "glm4-flash":
            settings["num_nextn_predict_layers"] = 1
        for path, tensor in list(tensors.items()):
            if found := re.fullmatch(r"model\.(?:language_model\.)?layers\.1\.(.*)", path):
                tensors[layer + found[1]] = tensor.flip(-1).contiguous()
        tensors[f"{mix}.weight"] = (torch.randn(WIDTH, 2 * WIDTH) / WIDTH**0.5).bfloat16()
        tensors |= {f"{norm}.weight": (0.2 + 1.5 * torch.rand(WIDTH)).bfloat16() for norm in norms}
    config = network.config.get_text_config()
    config.num_mtp_layers, config.mtp_layer_types, network.config.name_or_path = 1, ["full_attention"], str(folder)
    config.mtp_mlp_layer_types, network.config.dtype = ["sparse"], torch.float32
    network._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."][: 1 + (NAMES[name] == GLM)]
    return network, MtpModel.from_pretrained(network).eval().requires_grad_(False)


def drafts_of(path: Path) -> list[Draft]:
    done = subprocess.run([EXAMPLE, path, dwell.DEVICE], capture_output=True, encoding="utf-8", timeout=900)
    assert (done.returncode, done.stderr) == (0, "")
    drafts = [json.loads(line) for line in done.stdout.splitlines()]
    starts = torch.tensor([len(draft["tokens"]) for draft in drafts if draft["depth"] == 0]).diff()
    assert {draft["depth"] for draft in drafts} == {0, 1, 2}
    assert len({len(draft["logits"]) for draft in drafts}) == 2
    assert 1 in starts, "a draft is wrong"
    assert 2 in starts or 3 in starts, "and another partly right"
    return drafts


def step_error(draft: Draft, expected: torch.Tensor) -> torch.Tensor:
    """The mean over its 8 likeliest tokens."""
    logprobs = torch.tensor(draft["logits"]).log_softmax(-1)
    top = logprobs.argsort(descending=True)[:8]
    return (expected.flatten()[: len(logprobs)].log_softmax(-1)[top] - logprobs[top]).abs().mean()


def summary(steps: list[torch.Tensor]) -> Errors:
    ordered = torch.stack(steps).sort().values
    return Errors(ordered.median().item(), ordered[-1].item(), ordered[-len(ordered) // 10].item())


def errors(head: torch.nn.Module, hidden: Hidden, drafts: list[Draft], chained: Hidden = lambda own: own) -> Errors:
    """Position 0 has no state before it, and gets zeros."""

    def chain_errors(states: torch.Tensor, chain: list[Draft]) -> torch.Tensor:
        steps, before = [], torch.cat([torch.zeros_like(states[:, :1]), states[:, : len(chain[0]["tokens"]) - 1]], 1)
        for draft in chain:
            tokens = torch.tensor([draft["tokens"]])
            own = head.forward_layer(0, before, torch.arange(tokens.shape[1])[None], None, input_ids=tokens)[:, -1:]
            before = torch.cat([before, chained(own)], 1)
            steps.append(step_error(draft, head.shared_head(own)))
        return torch.stack(steps)

    def step_errors(states: torch.Tensor) -> torch.Tensor:
        """The head has near-ties of its own, each of which shows only in the rest of its draft."""
        starts = [index for index, draft in enumerate(drafts) if draft["depth"] == 0]
        chains = [drafts[start:end] for start, end in pairwise([*starts, len(drafts)])]
        return torch.cat([with_ties_tipped(partial(chain_errors, states, chain)) for chain in chains])

    # Every draft starts from a prefix of the last one's.
    return summary(list(with_ties_tipped(lambda: hidden(torch.tensor([drafts[-1]["tokens"]])), step_errors)))


@pytest.mark.parametrize("name", NAMES)
def test_a_heads_logits_agree_with_transformers(name: str, tmp_path: Path) -> None:
    network, head = publish(name, folder := tmp_path / "model")
    decoder = network.get_decoder()

    def after_the_norm(tokens: torch.Tensor) -> torch.Tensor:
        return decoder(tokens, use_cache=False).last_hidden_state

    def before_the_norm(tokens: torch.Tensor) -> torch.Tensor:
        with decoder.norm.register_forward_hook(lambda _, inputs, __: inputs[0]):
            return after_the_norm(tokens)

    drafts = drafts_of(folder)
    errors(head, after_the_norm, drafts).check("family BF16")
    errors(head, before_the_norm, drafts[:6]).check_control("family BF16", "the state before the final norm")
    late = errors(head, lambda tokens: after_the_norm(tokens).roll(1, 1), drafts[:6])
    late.check_control("family BF16", "the state of an earlier position")
    errors(head, after_the_norm, drafts[:6], torch.zeros_like).check_control("family BF16", "no state after a draft")

    whole = drafts_of(convert(folder))
    errors(head, after_the_norm, whole).check("family F32")
    convert(folder, mtp_only=True).rename(tmp_path / "mtp-model-F32.gguf")
    assert drafts_of(convert(folder, no_mtp=True)) == whole


@pytest.mark.parametrize("name", ["qwen4", "qwen4moe", "qwen4exp"])
def test_qwen4s_head_reads_every_stream(name: str, tmp_path: Path) -> None:
    family = FAMILIES[name]
    config = {"hc_count": 4, "num_hidden_layers": 2, "layer_types": family.config["layer_types"][:2]}
    family = replace(family, config=family.config | config, wrapper=None)
    network = build(family)
    with edited(folder := write_safetensors(family, network, tmp_path / "model")) as (settings, tensors):
        settings["mtp_num_hidden_layers"] = 1
        for path, tensor in list(tensors.items()):
            if found := re.fullmatch(r"model\.(?:layers\.1\.(.*)|(hyper_connection_mixer\..*))", path):
                tensors["mtp." + (found[2] or f"layers.0.{found[1]}")] = tensor.flip(-1).contiguous()
        for part, width in ("embedding", WIDTH), ("hidden", 4 * WIDTH):
            tensors[f"mtp.fc_{part}.weight"] = (torch.randn(WIDTH, WIDTH) / WIDTH**0.5).bfloat16()
            tensors[f"mtp.pre_fc_norm_{part}.weight"] = (1.5 * torch.rand(width) - 0.8).bfloat16()
    network.config.num_mtp_layers, network.config.mtp_layer_types = 1, ["indexed_attention"]
    network.config.name_or_path, network.config.dtype = str(folder), torch.float32
    head = MtpModel.from_pretrained(network).eval().requires_grad_(False)
    # What each mixer was last given: the streams.
    given: dict[torch.nn.Module, torch.Tensor] = {}
    mixers = network.get_decoder().hyper_connection_mixer, head.layers[0].hyper_connection_mixer
    for mixer in mixers:
        mixer.register_forward_pre_hook(lambda module, inputs: given.update({module: inputs[0]}))

    def hidden(tokens: torch.Tensor) -> torch.Tensor:
        network.get_decoder()(tokens, use_cache=False)
        return given[mixers[0]]

    def chained(_: torch.Tensor) -> torch.Tensor:
        return given[mixers[1]][:, -1:]

    drafts = drafts_of(folder)
    errors(head, hidden, drafts, chained).check("family BF16")
    turned = errors(head, lambda tokens: hidden(tokens).roll(WIDTH, -1), drafts[:6], chained)
    turned.check_control("family BF16", "another stream's state")
    mixed = errors(head, hidden, drafts[:6], lambda own: own.repeat(1, 1, 4))
    mixed.check_control("family BF16", "the mixed state after a draft")
    if family.has_converter:
        errors(head, hidden, drafts_of(convert(folder)), chained).check("family F32")


class NemotronHead(torch.nn.Module):
    """transformers has none, so this one is put together from the model's own blocks, as llama.cpp does it."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        decoder, kinds = network.get_decoder(), network.config.layers_block_type
        self.layers = torch.nn.ModuleList(
            copy.deepcopy(decoder.layers[kinds.index(kind)]) for kind in ("full_attention", "moe")
        )
        first, second = self.layers
        first.enorm, first.hnorm = copy.deepcopy(first.norm), copy.deepcopy(first.norm)
        first.eh_proj = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
        second.final_layernorm = torch.nn.LayerNorm(WIDTH, 1e-5, bias=False)
        randomise(self, "nemotron_h")
        self.embed, self.shared_head = decoder.embeddings.forward, network.lm_head.forward

    def forward_layer(self, _layer: int, before: torch.Tensor, *_: object, input_ids: torch.Tensor) -> torch.Tensor:
        first, second = self.layers
        mixed = first.eh_proj(torch.cat([first.enorm(self.embed(input_ids)), first.hnorm(before)], -1))
        mask = torch.full((1, 1, *2 * [input_ids.shape[1]]), -torch.inf).triu(1)
        return second.final_layernorm(second(first(mixed, attention_mask=mask)))


@pytest.mark.parametrize("name", ["nemotron", "nemotron-latent"])
def test_nemotrons_head_agrees_with_one_made_of_transformers_blocks(name: str, tmp_path: Path) -> None:
    network = build(FAMILIES[name])
    head = NemotronHead(network)
    with edited(folder := write_safetensors(FAMILIES[name], network, tmp_path / "model")) as (settings, tensors):
        settings["num_nextn_predict_layers"] = 1
        for path, tensor in head.state_dict().items():
            stacked = re.fullmatch(r"(.*\.experts)\.(\w+)", path)
            parts = (
                {f"{stacked[1]}.{i}.{stacked[2]}.weight": it for i, it in enumerate(tensor)}
                if stacked
                else {path: tensor}
            )
            tensors |= {f"mtp.{key}": part.bfloat16() for key, part in parts.items()}

    def hidden(tokens: torch.Tensor) -> torch.Tensor:
        return network.get_decoder()(tokens, cache=F16Cache(config=network.config)).last_hidden_state

    drafts = drafts_of(folder)
    errors(head, hidden, drafts).check("family BF16")
    errors(head, hidden, drafts[:6], torch.zeros_like).check_control("family BF16", "no state after a draft")
    errors(head, hidden, drafts_of(convert(folder))).check("family F32")

    with edited(folder) as (settings, tensors):
        text = {key: settings.pop(key) for key in list(settings)}
        settings |= {"model_type": "nemotron_h_omni", "llm_config": text}
        tensors |= {f"language_model.{path}": tensors.pop(path) for path in list(tensors)}
        tensors |= {path: torch.ones(2) for path in ("vision_model.summary_idxs", "mlp1.0.weight")}
    assert drafts_of(folder) == drafts, "as part of a multimodal model"


class SparseHead(torch.nn.Module):
    """The same for the families with sparse attention. `model` is one of a single layer, which becomes the head's."""

    def __init__(self, network: torch.nn.Module, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.enorm, self.hnorm = model, torch.nn.RMSNorm(WIDTH, 1e-5), torch.nn.RMSNorm(WIDTH, 1e-5)
        self.eh_proj = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
        randomise(self, "deepseek")
        self.embed, self.shared_head = network.get_input_embeddings().forward, network.lm_head.forward

    def forward_layer(self, _layer: int, before: torch.Tensor, *_: object, input_ids: torch.Tensor) -> torch.Tensor:
        """DeepSeek V4's states have a dimension for the streams."""
        tokens = self.enorm(self.embed(input_ids)).view(*input_ids.shape, *[1] * (before.ndim - 3), WIDTH)
        mixed = self.eh_proj(torch.cat([tokens.expand_as(before), self.hnorm(before)], -1))
        decoder = self.model.get_decoder()
        (layer,) = decoder.layers
        with layer.register_forward_pre_hook(lambda _, inputs: (mixed, *inputs[1:])):
            return decoder(input_ids, use_cache=False).last_hidden_state

    def tensors(self, folder: Path, prefix: str) -> dict[str, torch.Tensor]:
        """Those of its layer and its own, as a checkpoint names them."""
        saved = load_file(write_safetensors(Family({}, {}), self.model, folder) / "model.safetensors")
        layer = {path.partition("layers.0.")[2]: tensor for path, tensor in saved.items() if "layers.0." in path}
        own = {f"{name}.weight": getattr(self, name).weight for name in ("enorm", "hnorm", "eh_proj")}
        return {prefix + path: tensor.bfloat16() for path, tensor in (layer | own).items()}


class PlainResidual(torch.nn.Module):
    """A layer of GLM-5.3-Flash without its hyper-connections."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        del layer.attn_hc, layer.ffn_hc
        for name, module in layer.named_children():
            self.add_module(name, module)

    def forward(self, x: torch.Tensor, attention_mask: torch.Tensor, **_: object) -> tuple[torch.Tensor, None]:
        x = x + self.self_attn(self.input_layernorm(x), attention_mask)[0]
        return (x + self.mlp(self.post_attention_layernorm(x)))[:, :, None], None


@pytest.mark.parametrize("name", ["glm5", "glm5-flash"])
def test_glm_5s_head_agrees_with_one_made_of_transformers_blocks(name: str, tmp_path: Path) -> None:
    family = FAMILIES[name]
    single = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "indexer_types": ["full"]}
    network, model = (
        build(family),
        build(replace(family, config=family.config | single | {"mlp_layer_types": ["sparse"]})),
    )
    decoder, layers = network.get_decoder(), model.get_decoder().layers
    if family.wrapper:
        layers[0] = PlainResidual(layers[0])
    head = SparseHead(network, model)
    prefix = f"model.{'language_model.' if family.wrapper else ''}layers.{len(decoder.layers)}."
    with edited(folder := write_safetensors(family, network, tmp_path / "model")) as (settings, tensors):
        settings.get("text_config", settings)["num_nextn_predict_layers"] = 1
        tensors |= head.tensors(tmp_path / "head", prefix)
        tensors[f"{prefix}shared_head.norm.weight"] = model.get_decoder().norm.weight.bfloat16()

    def hidden(tokens: torch.Tensor) -> torch.Tensor:
        return decoder(tokens, cache=F16Cache(config=network.config)).last_hidden_state

    drafts = drafts_of(folder)
    errors(head, hidden, drafts).check("family BF16")
    errors(head, hidden, drafts[:6], torch.zeros_like).check_control("family BF16", "no state after a draft")
    errors(head, hidden, drafts_of(convert(folder))).check("family F32")


def test_deepseek_v4s_head_agrees_with_one_made_of_transformers_blocks(tmp_path: Path) -> None:
    family = replace(FAMILIES["deepseek4"], config=FAMILIES["deepseek4"].config | {"hc_mult": 4}, drafts={})
    single = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    network, model = build(family), build(replace(family, config=family.config | single))
    head = SparseHead(network, model)
    with edited(folder := write_safetensors(family, network, tmp_path / "model")) as (_, tensors):
        tensors |= head.tensors(tmp_path / "head", "mtp.0.")
        halves = tensors.pop("mtp.0.eh_proj.weight").chunk(2, 1)
        own = dict(zip(["e_proj.weight", "h_proj.weight"], halves, strict=True)) | {
            "norm.weight": model.model.norm.weight
        }
        own |= {path.replace("hc_", "hc_head_"): tensor for path, tensor in model.model.hc_head.named_parameters()}
        tensors |= {f"mtp.0.{path}": tensor.bfloat16().contiguous() for path, tensor in own.items()}
    # What each last hyper-connection was last given: the streams.
    given: dict[torch.nn.Module, torch.Tensor] = {}
    for it in network, model:
        it.model.hc_head.register_forward_pre_hook(lambda module, inputs: given.update({module: inputs[0]}))

    def hidden(tokens: torch.Tensor) -> torch.Tensor:
        network.model(tokens, use_cache=False)
        return given[network.model.hc_head]

    def chained(_: torch.Tensor) -> torch.Tensor:
        return given[model.model.hc_head][:, -1:]

    drafts = drafts_of(folder)
    errors(head, hidden, drafts, chained).check("family BF16")
    turned = errors(head, lambda tokens: hidden(tokens).roll(1, -2), drafts[:6], chained)
    turned.check_control("family BF16", "another stream's state")

    as_deepseek_publishes_it(folder, {"layers": network, "mtp": model})
    convert(folder, mtp_only=True).rename(tmp_path / "mtp-model-F32.gguf")
    # The converter makes the head's first matrix Q8_0.
    drafts = drafts_of(convert(folder))
    errors(head, hidden, drafts, chained).check("family Q8_0")
    stateless = errors(head, hidden, drafts[:6], lambda own: 0 * chained(own))
    stateless.check_control("family Q8_0", "no state after a draft")


@pytest.mark.parametrize("name", ["gemma4", "gemma4-small"])
def test_gemmas_assistant_agrees_with_transformers(name: str, tmp_path: Path) -> None:
    network = build(FAMILIES[name])
    decoder, path = network.get_decoder(), convert(write_safetensors(FAMILIES[name], network, tmp_path / "model"))
    text = copy.deepcopy(decoder.config)
    text.hidden_size, text.num_kv_shared_layers = 32, text.num_hidden_layers
    text.hidden_size_per_layer_input = text.vocab_size_per_layer_input = 0
    text.enable_moe_block = text.use_double_wide_mlp = False
    assistant = Gemma4AssistantForCausalLM(Gemma4AssistantConfig(text_config=text, backbone_hidden_size=WIDTH))
    randomise(assistant, "gemma4")
    # Its state is fed back as F16, and at full size each token of a draft can magnify that rounding tenfold.
    assistant.post_projection.weight /= 4
    convert(write_safetensors(Family({}, {}), assistant, tmp_path / "mtp-model"))

    drafts = drafts_of(path)
    # The assistant attends over the model's own F16 cache, and its sharp attention would magnify that rounding.
    model = decoder(torch.tensor([drafts[-1]["tokens"]]), cache=F16Cache(), return_shared_kv_states=True)

    def assistant_errors(
        drafts: list[Draft], offset: int = 0, back: int = 0, chained: Hidden = lambda own: own
    ) -> Errors:
        steps = []
        for draft in drafts:
            seen = len(draft["tokens"]) - draft["depth"] - 1
            first = {"full_attention": 0, "sliding_attention": max(seen - text.sliding_window, 0)}
            shared = {kind: [it[:, :, first[kind] : seen] for it in kv] for kind, kv in model.shared_kv_states.items()}
            if draft["depth"] == 0:
                state = model.last_hidden_state[:, seen - 1 - back, None]
            both = torch.cat([decoder.embed_tokens(torch.tensor([draft["tokens"][-1:]])), state], -1)
            output = assistant(
                inputs_embeds=both, position_ids=torch.tensor([[seen + offset]]), shared_kv_states=shared
            )
            state = chained(output.last_hidden_state)
            steps.append(step_error(draft, output.logits))
        return summary(steps)

    assistant_errors(drafts).check("family F32")
    assistant_errors(drafts[:6], offset=-1).check_control("family F32", "the position of the last key")
    assistant_errors(drafts[:6], back=1).check_control("family F32", "the state of an earlier position")
    assistant_errors(drafts[:6], chained=torch.zeros_like).check_control("family F32", "no state after a draft")
