"""The official `openai` and `anthropic` clients drive every route of one `dwell serve`, on Granite.

Both check each answer and event against their own types. The server's Rust tests cover the rest, on a scripted model.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import anthropic
import openai
import pydantic
import pytest

import dwell

KEY, CONTEXT = "sesame", 2048
QUESTION = "What is the capital of France? Answer in one word."
ASK = [{"role": "user", "content": QUESTION}]
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]
TOOL = {"name": "get_weather", "description": "Get the weather in a city"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FORECAST = '{"degrees": 17}'
TOO_LONG = "one two " * CONTEXT


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@pytest.fixture(scope="module")
def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    if "DWELL_GRANITE_GGUF" not in os.environ:
        pytest.skip("DWELL_GRANITE_GGUF is not set")
    log = tmp_path_factory.mktemp("server") / "log"
    # Pings come so often that the clients meet them at every point of a stream.
    options = ["--alias", "granite", "--api-key", KEY, "--ctx", CONTEXT, "--temp", 0, "--ping-seconds", 0.01]
    with dwell.serve(log, "-m", os.environ["DWELL_GRANITE_GGUF"], *options) as url:
        yield url
    assert "France" not in log.read_text()


@pytest.fixture(scope="module")
def gpt(url: str) -> Iterator[openai.OpenAI]:
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="module")
def claude(url: str) -> Iterator[anthropic.Anthropic]:
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
        yield client


def test_both_clients_list_the_model(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    assert [(model.id, model.to_dict()["context_length"]) for model in gpt.models.list()] == [("granite", CONTEXT)]
    assert [(model.id, model.max_input_tokens) for model in claude.models.list()] == [("granite", CONTEXT)]
    assert gpt.models.retrieve("any").id == claude.models.retrieve("any").id == "granite"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_equals_that_of_dwell_run(gpt: openai.OpenAI, url: str) -> None:
    prompt = "The capital of France is"
    expected = dwell.greedy(os.environ["DWELL_GRANITE_GGUF"], prompt, 3, "--raw")
    whole = gpt.completions.create(model="any", prompt=prompt, max_tokens=3, logprobs=2)
    assert (whole.choices[0].text, whole.usage.prompt_tokens) == (expected["text"], len(expected["prompt_tokens"]))
    logprobs = [step[0][1] for step in expected["top_logprobs"]]
    assert whole.choices[0].logprobs.token_logprobs == pytest.approx(logprobs, abs=0.05)

    # The client's type for a chunk forbids the null `finish_reason` that OpenAI itself sends.
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as lenient:
        chunks = list(lenient.completions.create(model="any", prompt=prompt, max_tokens=3, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected["text"]
    assert chunks[-1].choices[0].finish_reason == "length"


def test_a_chat_completion_is_the_same_streamed_and_is_cached(gpt: openai.OpenAI) -> None:
    request: dict[str, Any] = {"model": "any", "messages": ASK, "max_completion_tokens": 8, "n": 2}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = gpt.chat.completions.create(**request)
    with gpt.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for choice in whole.choices + streamed.choices:
        assert (choice.message.content.rstrip("."), choice.finish_reason) == ("Paris", "stop")
        assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert streamed.usage.prompt_tokens == whole.usage.prompt_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


def test_a_chat_completion_calls_a_tool_and_uses_its_result(gpt: openai.OpenAI) -> None:
    tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
    request: dict[str, Any] = {"model": "any", "tools": tools, "max_tokens": 40}
    with gpt.chat.completions.with_streaming_response.create(**request, messages=WEATHER, stream=True) as response:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in response.parse():
            state.handle_chunk(chunk)
    choice = state.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    history = [*WEATHER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    assert "17" in gpt.chat.completions.create(**request, messages=history).choices[0].message.content


def test_a_response_is_the_same_streamed(gpt: openai.OpenAI) -> None:
    whole = gpt.responses.create(model="any", input=QUESTION, top_logprobs=1)
    with gpt.responses.stream(model="any", input=QUESTION) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == whole.output_text
    assert (whole.output_text.rstrip("."), whole.status) == ("Paris", "completed")
    cut = list(gpt.responses.create(model="any", input=QUESTION, max_output_tokens=1, stream=True))[-1]
    assert (cut.type, cut.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")


def test_a_response_calls_a_tool_and_uses_its_result(gpt: openai.OpenAI) -> None:
    tools = [{"type": "function", "parameters": CITY} | TOOL, {"type": "web_search"}]
    request: dict[str, Any] = {"model": "any", "tools": tools, "max_output_tokens": 40}
    with gpt.responses.stream(**request, input=WEATHER) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    resent = gpt.responses.create(**request, input=[*WEATHER, call, result])
    continued = gpt.responses.create(**request, input=[result], previous_response_id=first.id)
    assert "17" in resent.output_text
    assert "17" in continued.output_text
    assert continued.usage.input_tokens == resent.usage.input_tokens


def test_a_response_calls_a_custom_tool_of_a_namespace(gpt: openai.OpenAI) -> None:
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [{"type": "custom"} | TOOL]}]
    with gpt.responses.stream(model="any", input=WEATHER, tools=tools, tool_choice="required") as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "sky", "get_weather")
    assert "Oslo" in call.input


def test_a_message_is_the_same_streamed_and_its_tokens_are_counted(claude: anthropic.Anthropic) -> None:
    whole = claude.messages.create(model="any", messages=ASK, max_tokens=8)
    with claude.messages.stream(model="any", messages=ASK, max_tokens=8) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    assert (whole.content[0].text.rstrip("."), whole.stop_reason) == ("Paris", "end_turn")
    counted = claude.messages.count_tokens(model="any", messages=ASK).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted
    stopped = claude.messages.create(model="any", messages=ASK, max_tokens=8, stop_sequences=["ris"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Pa", "stop_sequence", "ris")


def test_a_message_calls_a_tool_and_uses_its_result(claude: anthropic.Anthropic) -> None:
    request: dict[str, Any] = {"model": "any", "tools": [TOOL | {"input_schema": CITY}], "max_tokens": 40}
    with claude.messages.stream(**request, messages=WEATHER) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    history = [*WEATHER, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert "17" in claude.messages.create(**request, messages=history).content[0].text


def test_each_api_parses_an_answer_by_its_schema(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    answers = [
        gpt.chat.completions.parse(model="any", messages=ASK, response_format=Capital).choices[0].message.parsed,
        gpt.responses.parse(model="any", input=QUESTION, text_format=Capital).output_parsed,
        claude.messages.parse(model="any", messages=ASK, max_tokens=40, output_format=Capital).parsed_output,
    ]
    assert answers == [Capital(city="Paris")] * 3


def test_errors_become_the_clients_own_exceptions(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    too_long = [{"role": "user", "content": TOO_LONG}]
    with pytest.raises(openai.BadRequestError) as refused:
        gpt.chat.completions.create(model="any", messages=too_long, stream=True)
    assert (refused.value.code, len(refused.value.request_id)) == ("context_length_exceeded", 24)
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: \d+ tokens > {CONTEXT} maximum"):
        claude.messages.create(model="any", messages=too_long, max_tokens=1)
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="computes no embeddings"):
        gpt.embeddings.create(model="any", input="a")


def test_the_load_tool_measures_its_three_figures(url: str) -> None:
    tool = Path(dwell.ROOT, "tools/serve_load.py")
    sizes = ["--tokens", "3", "--streams", "2", "--prefix", "64", "--repeats", "1"]
    line = [sys.executable, tool, url, "--json", "--end-token", "0", *sizes]
    figures = json.loads(subprocess.check_output(line, env=os.environ | {"DWELL_API_KEY": KEY}, timeout=600))
    assert figures["one_stream"]["tokens_per_second"] > 0
    assert figures["many_streams"]["tokens"] == 6
    assert figures["prefix"]["cached_tokens"] >= 32
