"""The HTTP interface, mostly through OpenAI's own client, on a model whose answers are known."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.command import error_of, output_of, report_of
from fixtures.scripted import ANSWER, BOS, END_OF_TURN, VOCABULARY
from fixtures.server import CONTEXT, events_of, serving, write_served_model
from nybble.server import limits

openai = pytest.importorskip("openai")
streaming = pytest.importorskip("openai.lib.streaming.chat")

# The client warns of /v1/completions, which evaluation harnesses need.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [2, 3]}},
    "required": ["n"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]


def asking(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_served_model(tmp_path_factory.mktemp("model"))
    flags = ["--trust-remote-code", "--enable-auto-tool-choice", "-tp", 1, "--device", "cpu"]
    flags += ["--async-scheduling", "--max-model-len", f"{CONTEXT // 1024}K"]
    with serving(model, "--served_model_name", "m", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def whole_and_streamed(client, **request):
    whole = client.chat.completions.create(model="m", **request)
    with client.chat.completions.stream(model="m", **request) as stream:
        streamed = stream.get_final_completion()
    return whole.choices[0], streamed.choices[0]


def test_a_chat_has_one_bos_and_whole_characters(client):
    for choice in whole_and_streamed(client, messages=asking(":")):
        assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
        assert choice.finish_reason == "stop"
    usage = client.chat.completions.create(model="m", messages=asking(":")).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (8, len(ANSWER.encode()) + 1)


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"max_tokens": 8}, "[b]Hi \ufffd", "length"),
        ({"stop": ["i 😀"]}, "[b]H", "stop"),
        ({"stop": "!?"}, ANSWER, "stop"),
        ({"prompt": "x"}, "", "stop"),  # The config's end, where the others meet the tokenizer's.
        ({"echo": True, "max_tokens": 1}, ":[", "length"),
        ({"echo": True, "max_tokens": 0}, ":", "length"),
        ({"suffix": None, "best_of": 1, "user": "u", "new_field": 1}, ANSWER, "stop"),
    ],
)
def test_streamed_text_equals_whole(server, fields, text, reason):
    request = {"prompt": ":"} | fields
    (whole,) = server.json(COMPLETIONS, request)["choices"]
    assert (whole["text"], whole["finish_reason"]) == (text, reason)
    events = events_of(server.request(COMPLETIONS, request | {"stream": True}))
    chunks = [event["choices"][0] for event in events]
    assert "".join(chunk["text"] for chunk in chunks) == text
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]


def test_a_stream_gives_the_role_once_and_ends_with_its_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    parts = [{"type": "text", "text": "~"}]
    request = {"messages": asking(parts), "max_completion_tokens": 50, "stream_options": options}
    response = server.request(CHAT, request | {"stream": True})
    assert response.getheader("Content-Type") == "text/event-stream"
    *chunks, last = events_of(response)
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert ["role" in delta for delta in deltas] == [True] + [False] * (len(deltas) - 1)
    assert chunks[0]["usage"]["completion_tokens"] == len(deltas[0]["content"]) > 0
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 50)


def test_each_prompt_gets_n_choices_in_order(client):
    result = client.completions.create(
        model="m", prompt=[[ord("H")], [ord("]")]], n=2, max_tokens=1
    )
    assert [(c.index, c.text) for c in result.choices] == list(enumerate("iiHH"))
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (2, 4)


def test_reasoning_and_calls_are_split_off(client):
    tools = [{"type": "function", "function": {"name": "add"}}]
    whole = client.chat.completions.create(model="m", messages=asking("@"), tools=tools)
    with client.chat.completions.stream(model="m", messages=asking("@"), tools=[]) as stream:
        assert "<tool_call>" in stream.get_final_completion().choices[0].message.content
    state = streaming.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        model="m", messages=asking("@"), tools=tools, stream=True
    ):
        state.handle_chunk(chunk)
    for choice in (whole.choices[0], state.get_final_completion().choices[0]):
        message = choice.message
        assert (message.reasoning, message.content) == ("Add them.", "Sure.")
        (call,) = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("add", '{"n": 2}')
        assert (choice.finish_reason, len(call.id)) == ("tool_calls", 29)


def test_a_calls_arguments_reach_the_template_as_an_object(server):
    def history(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
        return {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]}

    assert server.json("/tokenize", history('{"n":2}'))["tokens"] == [
        *(BOS, *b"assistant=n is 2", END_OF_TURN)
    ]
    assert "chat template" in server.json(CHAT, history('{"n'), status=400)["error"]["message"]


def test_the_tokenizer_is_served(server):
    assert server.json("/tokenize", {"prompt": "a<|end|>"})["tokens"] == [BOS, 97, END_OF_TURN]
    assert server.json("/tokenize", {"prompt": "a", "add_special_tokens": False})["count"] == 1
    as_text = server.json("/tokenize", {"messages": asking("<s>")})["tokens"]
    assert as_text == [BOS, *b"user=", END_OF_TURN, *b"<s>"]
    assert server.json("/detokenize", {"tokens": [BOS, 97]}) == {"prompt": "<s>a"}
    assert server.json("/tokenizer_info")["eos_token"] == "<|end|>"
    (card,) = server.json("/v1/models")["data"]
    assert (card["id"], card["max_model_len"]) == ("m", CONTEXT)
    assert server.json("/version")["version"]


def test_echo_scores_the_prompt_even_if_it_is_cached(client):
    prompt = [*b"~" * 100, *b":[x"]
    for _ in range(2):
        result = client.completions.create(
            model="m", prompt=[prompt], max_tokens=1, logprobs=1, echo=True, n=2
        )
        for found in (choice.logprobs for choice in result.choices):
            assert found.tokens[-4:] == [":", "[", "x", "</s>"]
            assert found.text_offset == list(range(len(prompt) + 1))
            assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
            pairs = zip(found.token_logprobs[-5:], found.top_logprobs[-5:], strict=True)
            greedy = [value == max(top.values()) for value, top in pairs]
            assert greedy == [True, False, True, False, True]


def test_chat_logprobs_hold_each_tokens_bytes(client):
    for choice in whole_and_streamed(client, messages=asking(":"), logprobs=True, top_logprobs=2):
        entries = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries) == f"{ANSWER}<|end|>".encode()
        assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in entries)
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_structured_output_overrules_the_model(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    request = {"messages": asking(":"), "temperature": 0, "logit_bias": {"60": -100, "259": -100}}
    for choice in whole_and_streamed(client, response_format=wanted, **request):
        assert json.loads(choice.message.content) in ({"n": 2}, {"n": 3})
    for tool_choice in ("required", {"type": "function", "function": {"name": "add"}}):
        (choice,) = client.chat.completions.create(
            model="m", tools=TOOLS, tool_choice=tool_choice, max_tokens=200, **request
        ).choices
        (call,) = choice.message.tool_calls
        assert json.loads(call.function.arguments) in ({"n": 2}, {"n": 3})
    extra = {"structured_outputs": {"regex": "[xy]{3}"}}
    result = client.completions.create(model="m", prompt=":", n=3, extra_body=extra)
    assert all(re.fullmatch("[xy]{3}", choice.text) for choice in result.choices)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": None}, "messages: expected a list, found nothing"),
        ({"messages": []}, "messages: expected a list"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content: expected a string"),
        ({"messages": asking([{"type": "image_url"}])}, "only text content is implemented"),
        ({"messages": asking("\ud800")}, "not valid Unicode"),
        ({"messages": asking("x" * CONTEXT)}, f"context of {CONTEXT}"),
        ({"messages": asking("x" * 4_000_000)}, f"characters do not fit the context of {CONTEXT}"),
        ({"temperature": "1"}, "temperature: expected a number"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": True}, "max_tokens: expected an integer"),
        ({"stream": "yes"}, "stream: expected true or false"),
        ({"n": limits.CHOICES + 1}, f"n: expected at most {limits.CHOICES}"),
        ({"stop": ["a"] * 33}, "stop: "),
        ({"logit_bias": {"abc": 1}}, "logit_bias"),
        ({"logit_bias": {str(VOCABULARY): -100}}, "logit_bias"),
        ({"use_beam_search": True}, "use_beam_search: not implemented"),
        ({"best_of": 2}, "best_of: not implemented"),
        ({"chat_template": "x"}, "chat_template: not implemented"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type: 'custom' is not implemented"),
        ({"tools": [{"function": {"name": 'a"'}}]}, "tools[0]: expected a unique name"),
        ({"tool_choice": "required"}, "tool_choice: "),
        ({"response_format": {"type": "xml"}}, "response_format.type: 'xml' is not implemented"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar: not implemented"),
        (with_schema({"type": "nothing"}), "response_format: cannot be enforced"),
        (with_schema({"const": "x" * limits.GRAMMAR_CHARACTERS}), "response_format: characters"),
        ({"metadata": nested(limits.NESTING)}, f"nested more than {limits.NESTING} deep"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, fields, message):
    request = {"messages": asking(":"), "stream": True} | fields
    assert message in server.json(CHAT, request, status=400)["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"top_p": NaN}', b"[" * 100_000])
def test_a_body_must_be_a_json_object(server, body):
    assert server.json(COMPLETIONS, body, status=400)["error"]["param"] == "body"


def test_other_failures_have_their_own_status(server, client):
    with pytest.raises(openai.NotFoundError, match="model: expected m, found 'other'"):
        client.completions.create(model="other", prompt=":")
    server.json("/v1/embeddings", {}, status=404)
    server.json(CHAT, status=405)
    server.json(CHAT, b"", {"Content-Length": str(limits.BODY_BYTES + 1)}, status=413)
    server.json(COMPLETIONS, {"prompt": ":"}, {"Origin": "http://localhost:3000"}, status=403)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-3, 3) | st.sampled_from(["", ":", "1"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "function", "name", "role", "json", "1"]), inner)
    ),
    max_leaves=5,
)
NAMES = """prompt messages tools tool_choice response_format structured_outputs stop seed top_k n
logit_bias logprobs top_logprobs echo stop_token_ids allowed_token_ids min_tokens min_p cache_salt
chat_template_kwargs documents stream_options repetition_penalty tokens reasoning_effort"""


@settings(max_examples=300)
@given(
    st.sampled_from([CHAT, COMPLETIONS, "/tokenize", "/detokenize"]),
    st.dictionaries(st.sampled_from(NAMES.split()), JSON, min_size=1, max_size=2),
)
def test_no_field_of_any_shape_is_an_internal_error(server, path, fields):
    request = {"prompt": ":", "messages": asking(":"), "max_tokens": 2} | fields
    assert server.request(path, request).status in (200, 400)


def test_metrics_count_under_vllms_names(server):
    names = [
        *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
        *("time_to_first_token_seconds_count", "inter_token_latency_seconds_count"),
        *("e2e_request_latency_seconds_count", "request_generation_tokens_sum"),
    ]
    before = [server.metric(name) for name in names]
    server.json(COMPLETIONS, {"prompt": "ab~", "max_tokens": 5})
    after = [server.metric(name) for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [4, 5, 1, 1, 4, 1, 5]
    labels = {s.name: s.labels for s in server.metrics()}
    assert labels["vllm:kv_cache_usage_perc"] == {"model_name": "m", "engine": "0"}


def test_the_benchmark_counts_what_the_server_sent(server):
    command = ["bench", "serve", "--base-url", server.url, "--num-prompts", 6]
    command += ["--random-input-len", 4, "--random-output-len", 20]
    report = report_of(*command, "--max-concurrency", 2)
    assert (report["model"], report["completed"], report["output_tokens"]) == ("m", 6, 120)
    assert 0 < report["ttft_ms"]["median"] <= report["e2e_ms"]["median"]
    assert "120 out" in output_of(*command, "--chat", "--request-rate", 1000)
    assert "status 404" in error_of(*command, "--model", "other")
