"""Granite and SmolLM2 against recorded answers of transformers, and Granite's GGUF against llama.cpp."""

import hashlib
import json
import os
import statistics
from pathlib import Path

import pytest

import dwell
from limits import Errors

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEAR_TIE = 0.1

# llama.cpp f5e6915c2: `llama-perplexity -c 512 -b 512 --chunks 4` on this text, with llama_fixtures.sh's file.
LLAMA_CPP_PERPLEXITY = 3.378
# The same weights after `llama-quantize --allow-requantize ... F16`, with which llama.cpp does not round activations to
# 8 bits. That rounding costs it 4% on this model and Dwell far less, so it is this figure that bounds Dwell from below.
LLAMA_CPP_UNROUNDED_PERPLEXITY = 3.2355
GPL_3, GPL_3_SHA256 = Path("/usr/share/common-licenses/GPL-3"), "3972dc97"


def path_from(variable: str) -> Path:
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.mark.parametrize("name", ["granite", "granite4", "smollm2"])
def test_a_real_model_answers_as_in_transformers(name: str) -> None:
    reference = json.loads((Path(__file__).parent / f"reference/{name}.json").read_text(encoding="utf-8"))
    errors, near_ties = [], 0
    for case in reference["cases"]:
        options = ["--system", case["system"]] if case["chat"] else ["--raw"]
        reply = dwell.greedy(reference["model"], case["prompt"], len(case["steps"]), *options)
        assert reply["prompt_tokens"] == case["prompt_tokens"]
        for step, expected in enumerate(case["steps"]):
            token, (likeliest, logprob) = reply["tokens"][step], expected[0]
            errors.append(abs(dict(reply["top_logprobs"][step])[likeliest] - logprob))
            if token != likeliest:
                # From here on the two continue different texts.
                gap = logprob - dict(expected).get(token, -float("inf"))
                assert gap < NEAR_TIE, f"step {step} of {case['prompt']!r}: token {token}, not {likeliest}"
                near_ties += 1
                break
        else:
            assert reply["text"] == case["reply"]
    print(f"{name}: {len(errors)} steps, {near_ties} near-ties tipped")
    Errors(statistics.mean(errors), max(errors), max(errors)).check(f"real {name}")


def test_granite_q4_k_m_has_the_perplexity_of_its_weights_and_no_worse_than_in_llama_cpp() -> None:
    model = path_from("DWELL_GRANITE_GGUF")
    assert hashlib.sha256(GPL_3.read_bytes()).hexdigest().startswith(GPL_3_SHA256)
    # Any change of rounding tips other ties between experts, and moves one run's figure by about 1%. So this is the
    # mean of six, with RoPE scaled by too little to matter otherwise.
    nudges = [[], *(["--yarn", 1 + 2**power / 100_000] for power in range(5))]
    runs = [json.loads(dwell.call("perplexity", model, GPL_3, "--chunks", 4, "--json", *nudge)) for nudge in nudges]
    perplexity = statistics.mean(run["perplexity"] for run in runs)
    ratio, unrounded_ratio = perplexity / LLAMA_CPP_PERPLEXITY, perplexity / LLAMA_CPP_UNROUNDED_PERPLEXITY
    print(f"perplexity {perplexity:.4f}: {ratio - 1:+.2%} from llama.cpp, {unrounded_ratio - 1:+.2%} from it unrounded")
    assert ratio < 1.01
    assert [run["perplexity"] for run in runs] == pytest.approx([LLAMA_CPP_UNROUNDED_PERPLEXITY] * len(runs), rel=0.03)
    assert unrounded_ratio == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("options", [["--raw"], ["--system", "Be brief."]], ids=["raw", "chat"])
def test_granite_has_the_same_tokens_from_gguf_as_from_tokenizer_json(options: list[str]) -> None:
    # Two spaces before a digit are left out: docs/reference/tokenizers.md says why the two files disagree there.
    text = "3.14159 1000000 ٣² 東京は日本の首都です。한국어 🚆👨‍👩‍👧"
    text += " e\u0301  two   three\t\t\r\n\n \u00a0it's I'LL <|end_of_text|> \n"
    from_gguf, from_json = (
        dwell.greedy(model, text, 1, *options)["prompt_tokens"] for model in (path_from("DWELL_GRANITE_GGUF"), GRANITE)
    )
    assert from_gguf == from_json
