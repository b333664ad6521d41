"""Reasoning and tool calls, as each family writes them."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nybble
from nybble.chat import ChatTemplate, plain_messages
from nybble.replies import deepseek
from nybble.replies.dialects import TOOL_PARSERS, Dialect, ReplyParser
from nybble.replies.history import History
from nybble.tokenizer import Tokenizer

PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"$ref": "#/$defs/text"},
    "days": {"type": "integer"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "hot": {"type": "boolean"},
    "at": {"type": "object"},
}
SCHEMAS = {
    "get-weather": {"properties": PROPERTIES, "$defs": {"text": {"type": "string"}}},
    "now": {},
}
ARGUMENTS = {
    "city": ' "Zü}rich\\\n<b> ',
    "zip": "8001",
    "days": 3,
    "note": "12",
    "hot": True,
    "at": {"x": [1.5, None]},
}
WEATHER, NOW, TEXT = ("get-weather", ARGUMENTS), ("now", {}), json.dumps(ARGUMENTS)
BEGIN, CALL, SEP, END, ALL_END = deepseek.MARKERS

# The parser's name, the reply, and its reasoning, content and calls.
REPLIES = [
    ("hermes", "<think>\nHm <\n</think>\n\n a <b> ", "Hm <", "a <b> ", []),
    ("hermes", " a <think>b</think>", "", " a <think>b</think>", []),
    ("hermes", "<think>cut of", "cut of", "", []),
    (
        "hermes",
        f'Ok.\n<tool_call>\n{{"name": "get-weather", "arguments": {TEXT}}}\n</tool_call>\n'
        '<tool_call>{"arguments": "{}", "name": "now"}</tool_call>\n<tool_call>{"name":"now"}',
        "",
        "Ok.",
        [WEATHER, NOW, NOW],
    ),
    ("hermes", '<tool_call>{"name": 3}</tool_call>', "", '<tool_call>{"name": 3}</tool_call>', []),
    (
        "qwen3_xml",
        "<tool_call>\n<function=get-weather>\n<parameter=note>\nNone\n</parameter>\n"
        "<parameter=days>\nmany\n</parameter>\n<parameter=new>1</parameter></function></tool_call>",
        "",
        "",
        [("get-weather", {"note": None, "days": "many", "new": 1})],
    ),
    (
        "llama3_json",
        f'<|python_tag|>{{"name": "get-weather", "parameters": {TEXT}}}; '
        '{"type": "function", "name": "now", "parameters": {}}',
        "",
        "",
        [WEATHER, NOW],
    ),
    (
        "llama3_json",
        '{"name": "Ann", "parameters": {}}',
        "",
        '{"name": "Ann", "parameters": {}}',
        [],
    ),
    (
        "llama4_pythonic",
        "<|python_start|>[get-weather(city='a]\"', hot=true, at={'x': None}), now()]<|python_end|>",
        "",
        "",
        [("get-weather", {"city": 'a]"', "hot": True, "at": {"x": None}}), NOW],
    ),
    ("llama4_pythonic", "[now(1)] [1]", "", "[now(1)] [1]", []),
    (
        "granite",
        f'Ok. <|tool_call|>[{{"name": "get-weather", "arguments": {TEXT}}},\n{{"name": "now"}}]',
        "",
        "Ok.",
        [WEATHER, NOW],
    ),
    ("granite", "<tool_call>[1, 2]", "", "<tool_call>[1, 2]", []),
    ("granite", '<tool_call>[{"arguments": {}, "name": "now"}]', "", "", [NOW]),
    (
        "deepseek_v3",
        f"So.{BEGIN}{CALL}function{SEP}get-weather\n```json\n{TEXT}\n```{END}\n"
        f"{CALL}function{SEP}now\n```json\n{{}}\n```{END}{ALL_END}",
        "",
        "So.",
        [WEATHER, NOW],
    ),
    ("deepseek_v31", f"{BEGIN}{CALL}get-weather{SEP}{TEXT}{END}{ALL_END}", "", "", [WEATHER]),
    (
        "openai",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi",
        "Hm.",
        "Hi",
        [],
    ),
    (
        "openai",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary"
        f" to=functions.get-weather<|constrain|>json<|message|>{TEXT}",
        "",
        "Wait.",
        [WEATHER],
    ),
    ("openai", " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", "", "", [NOW]),
    ("openai", "<|channel|>analysis to=python code<|message|>1+1", "1+1", "", []),
    ("openai", "no channel", "", "no channel", []),
]


def dialect_of(name):
    return Dialect(thinks=name != "openai", calls=TOOL_PARSERS[name])


def parse(dialect, pieces, prompt=""):
    parser = ReplyParser(dialect, prompt, SCHEMAS)
    texts, calls = {"reasoning": "", "content": ""}, []
    for index, piece in enumerate(pieces, 1):
        for kind, text in parser.add(piece, last=index == len(pieces)):
            if kind == "name":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                texts[kind] += text
    return texts["reasoning"], texts["content"], calls


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(("name", "reply", "reasoning", "content", "calls"), REPLIES)
def test_a_reply_is_split_alike_wherever_it_is_cut(name, reply, reasoning, content, calls):
    whole = parse(dialect_of(name), [reply])
    assert (*whole[:2], decoded(whole[2])) == (reasoning, content, calls)
    assert parse(dialect_of(name), list(reply)) == whole
    for at in range(len(reply) + 1):
        assert parse(dialect_of(name), [reply[:at], reply[at:]]) == whole


@pytest.mark.parametrize("name", sorted({row[0] for row in REPLIES}))
@given(data=st.data())
def test_streamed_equals_whole_for_damaged_replies_too(name, data):
    replies = st.sampled_from([row[1] for row in REPLIES if row[0] == name])
    parts = data.draw(st.lists(st.tuples(replies, st.integers(0, 40), st.integers(0, 300))))
    text = "".join(reply[start if start % 2 else 0 : end] for reply, start, end in parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
    whole = parse(dialect_of(name), [text])
    assert parse(dialect_of(name), pieces) == whole == parse(dialect_of(name), [*text, ""])


def test_the_prompt_can_open_the_reasoning():
    assert parse(dialect_of("hermes"), ["a</think>b"], "x<think>\n") == ("a", "b", [])


@pytest.mark.parametrize(
    "start",
    [
        '<tool_call>{"name": "get-weather", "arguments": {"city": "Zu',
        "<tool_call><function=get-weather><parameter=city>\nZu",
    ],
)
def test_arguments_are_sent_before_they_are_complete(start):
    name, *arguments = ReplyParser(dialect_of("hermes"), "", SCHEMAS).add(start)
    assert (name.text, "".join(text for _, text in arguments)) == ("get-weather", '{"city": "Zu')


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_a_call_as_the_grammar_spells_it_is_read_back(name):
    reply = TOOL_PARSERS[name].spell([("get-weather", TEXT)])
    assert parse(dialect_of(name), [reply]) == ("", "", [["get-weather", TEXT]])


def render(folder, source, messages):
    tools = [{"type": "function", "function": {"name": "get-weather", "parameters": {}}}]
    messages, tools = History(source, Dialect.of(source)).fit(plain_messages(messages), tools)
    template = ChatTemplate(Tokenizer(folder), source)
    return template.render(messages, tools=tools, add_generation_prompt=False)


QUESTION = {"role": "user", "content": "Hot?"}
CALLING = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"type": "function", "function": {"name": "get-weather", "arguments": TEXT}}],
}


def test_each_published_template_writes_calls_that_its_parser_reads(scripted_model, data):
    paths = sorted((data / "chat-templates").glob("*.jinja"))
    assert paths
    for path in paths:
        source = path.read_text()
        asked = render(scripted_model, source, [QUESTION])
        answered = render(scripted_model, source, [QUESTION, CALLING])
        assert "get-weather" in asked, path.name
        # The reply starts after the header of the assistant's turn.
        reply = re.split(r"(?i)assistant(?:<\|\w+\|>|.>)?", answered[len(asked) :], maxsplit=1)[1]
        assert decoded(parse(Dialect.of(source), [reply])[2]) == [WEATHER], path.name


def test_a_template_without_tools_is_told_of_them(scripted_model):
    source = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    text = render(scripted_model, source, [QUESTION, CALLING, {"role": "tool", "content": "31"}])
    told, turns = text.split("[user]Hot?[assistant]")
    assert told.startswith("[system]")
    assert '"get-weather"' in told
    assert decoded(parse(Dialect.of(source), [turns])[2]) == [WEATHER]
    assert turns.endswith("31")


def test_an_unknown_parser_is_refused():
    with pytest.raises(nybble.Error, match=r"--tool-call-parser: .* found 'mistral'"):
        Dialect.of("", tools="mistral")
