"""Chat templates, against transformers' rendering."""

import pytest
import transformers

import nybble
from fixtures.scripted import TEMPLATE, edit_json
from nybble.chat import ChatTemplate
from nybble.tokenizer import Tokenizer

QUESTION = [{"role": "user", "content": "Hi"}]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is 1 < 2, à peu près?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": " Sure?\n"},
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds <a> & 'é'.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
        },
    }
]
EVERY_EXTENSION = """
{{- bos_token }}{{ strftime_now('%Y') | length }}{{ tools | tojson(indent=1) }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% if message.role == 'assistant' %}{% break %}{% endif %}
{% endfor %}
{{ eos_token }}{{ add_generation_prompt }}{{ documents }}
"""


def render(folder, messages=QUESTION, source=None, **variables):
    template = ChatTemplate(Tokenizer(folder), source, for_tools="tools" in variables)
    return template.render(messages, **variables)


def assert_renders_as_transformers(folder, source):
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>", eos_token="<|end|>"
    )
    for variables in ({}, {"tools": TOOLS}, {"enable_thinking": False}):
        assert render(folder, CONVERSATION, source, **variables) == reference.apply_chat_template(
            CONVERSATION,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=True,
            **variables,
        )


def test_every_extension_renders_as_in_transformers(scripted_model):
    assert_renders_as_transformers(scripted_model, EVERY_EXTENSION)


def test_published_templates_render_as_in_transformers(scripted_model, data):
    paths = sorted((data / "chat-templates").glob("*.jinja"))
    assert paths
    for path in paths:
        assert_renders_as_transformers(scripted_model, path.read_text())


def test_a_template_file_wins_over_the_config(scripted_model):
    (scripted_model / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffrom\r\nthe file")
    assert render(scripted_model) == "from\nthe file"


def test_a_list_of_templates_has_one_for_tools(scripted_model):
    templates = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
    edit_json(scripted_model / "tokenizer_config.json", chat_template=templates)
    assert (render(scripted_model), render(scripted_model, tools=TOOLS)) == ("D", "T")


def test_text_parts_are_joined(scripted_model):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert "user=a\nb<|end|>" in render(scripted_model, [{"role": "user", "content": parts}])


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", QUESTION, "roles must alternate"),
        ("\n{% if %}", QUESTION, "line 2"),
        ("{{ 1 + 'a' }}", QUESTION, "chat template: unsupported operand"),
        ("{{ messages.__class__.__name__ }}", QUESTION, "unsafe"),
        ("{{ messages.clear() }}", QUESTION, "unsafe"),
        ("{% include 'config.json' %}", QUESTION, "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", QUESTION, "recursion"),
        (TEMPLATE, [], "messages: expected a list"),
        (TEMPLATE, ["Hi"], r"messages\[0\]: expected a dict"),
        (TEMPLATE, [{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
    ],
)
def test_a_failure_is_an_error_with_its_cause(scripted_model, source, messages, message):
    with pytest.raises(nybble.Error, match=message):
        render(scripted_model, messages, source)
