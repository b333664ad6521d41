"""A control token's spelling in a user's text stays text."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import nybble
from fixtures.scripted import BOS, END_OF_TURN, byte_tokenizer, write_model
from nybble.chat import ChatTemplate
from nybble.tokenizer import Tokenizer

THINK, END_THINK, TABLE = 259, 260, 261
TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}"
    "{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}{{ '<|' + 'end|>' }}"
    "{% endfor %}{% if key %}<{{ key }}>{% endif %}{# <think></think> #}"
)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    source = byte_tokenizer()
    source.add_tokens(["<think>", "</think>", "<table>"])
    source.save(str(folder / "tokenizer.json"))
    return ChatTemplate(Tokenizer(folder), TEMPLATE)


def ids_of(template, content, role="user", **variables):
    return template.prompt([{"role": role, "content": content}], **variables)["prompt_token_ids"]


@given(st.lists(st.sampled_from(["<|end|>", "<s>", "</think>", "<", "|", "end|>", "s>", "é"])))
def test_only_the_template_writes_control_tokens(template, parts):
    text = "".join(parts)
    for role in ("system", "user", "tool"):
        assert ids_of(template, text, role) == [BOS, *text.encode(), END_OF_TURN]
    assert template.render([{"role": "user", "content": text}]) == f"<s>{text}<|end|>"


def test_schemas_and_arguments_are_text_too(template):
    tools = [{"<s>": "<|end|>"}]
    assert ids_of(template, "", tools=tools) == [BOS, *json.dumps(tools).encode(), END_OF_TURN]
    call = {"function": {"arguments": r'{"a": "\u003cs>"}'}}
    ids = template.prompt([{"role": "assistant", "tool_calls": [call]}])["prompt_token_ids"]
    assert ids == [BOS, *b'{"a": "<s>"}', END_OF_TURN]


def test_a_templates_brackets_cannot_complete_a_spelling(template):
    assert ids_of(template, "", key="|end|") == [BOS, END_OF_TURN, *b"<|end|>"]


def test_a_model_keeps_its_reasoning_tags_and_anyone_ordinary_added_tokens(template):
    ids = ids_of(template, "<think><s></think>", "assistant")
    assert ids == [BOS, THINK, *b"<s>", END_THINK, END_OF_TURN]
    assert ids_of(template, "<table><s>") == [BOS, TABLE, *b"<s>", END_OF_TURN]


def test_llm_chat_keeps_a_spelling_as_text(scripted_model):
    (result,) = nybble.LLM(scripted_model).chat([{"role": "user", "content": "<|end|>"}])
    assert result.prompt_token_ids == [BOS, *b"user=<|end|>", END_OF_TURN, *b"assistant:"]


# The words of o200k and of Qwen, whose quantifiers can exhaust a backtracking engine's stack.
@pytest.mark.parametrize(
    "pattern",
    [r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}]*[\p{Ll}\p{Lo}\p{M}]+", r"[^\r\n\p{L}\p{N}]?\p{L}+"],
)
def test_one_long_word_is_tokenized(tmp_path, pattern):
    vocabulary = {"a": 0, "aa": 1, "aaaa": 2}
    source = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "a"), ("aa", "aa")]))
    source.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    source.add_special_tokens(["<|aaa|>"])
    source.save(str(tmp_path / "tokenizer.json"))
    template = ChatTemplate(Tokenizer(tmp_path), "{{ messages[0].content }}")
    assert ids_of(template, "a" * 131072) == [2] * 32768
