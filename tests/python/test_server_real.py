"""OpenAI's client against a small published model."""

import json
from typing import Literal

import pytest

from fixtures.command import report_of
from fixtures.published import MODEL, download
from fixtures.server import serving

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
streaming = pytest.importorskip("openai.lib.streaming.chat")

CAPITAL = {"model": "m", "messages": [{"role": "user", "content": "What is France's capital?"}]}


class Place(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@pytest.fixture(scope="module")
def client():
    flags = ["--served-model-name", "m", "--device", "cpu", "--max-model-len", 512]
    with (
        serving(download(MODEL), *flags, "--api-key", "key") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client,
    ):
        yield client


def test_a_streamed_answer_equals_the_whole_one(client):
    request = CAPITAL | {"temperature": 0, "max_tokens": 10}
    whole = client.chat.completions.create(**request).choices[0].message.content
    chunks = client.chat.completions.create(**request, stream=True)
    assert "Paris" in whole
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def test_the_benchmarks_words_from_a_tokenizer_are_one_token_each(client):
    command = ["bench", "serve", "--base-url", client.base_url, "--api-key", "key"]
    sizes = ["--num-prompts", 1, "--random-input-len", 40, "--random-output-len", 1]
    assert report_of(*command, *sizes, "--tokenizer", download(MODEL))["input_tokens"] == 40


def test_an_answer_is_parsed_into_its_class(client):
    result = client.chat.completions.parse(**CAPITAL, response_format=Place, temperature=0)
    assert result.choices[0].message.parsed == Place(city="Paris")


def test_a_streamed_call_can_be_answered(client):
    tools = [openai.pydantic_function_tool(Place, name="show_map")]
    request = CAPITAL | {"tools": tools, "temperature": 0, "parallel_tool_calls": False}
    state = streaming.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, tool_choice="required", stream=True):
        state.handle_chunk(chunk)
    (choice,) = state.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "show_map")
    Place(**json.loads(call.function.arguments))

    result = {"role": "tool", "tool_call_id": call.id, "content": "Shown."}
    request["messages"] = [*CAPITAL["messages"], choice.message, result]
    assert client.chat.completions.create(**request, max_tokens=2).usage.completion_tokens > 0
