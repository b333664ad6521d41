"""The grammars of whole replies, run by llguidance."""

import pytest

from fixtures.scripted import EOS, byte_tokenizer
from nybble.replies.dialects import TOOL_PARSERS, Dialect
from nybble.replies.grammar import Constraint, choice_rule, json_rule, regex_rule, write_grammar

llguidance = pytest.importorskip("llguidance")

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
GOOD, BAD = '{"n": 2}', '{"n": "2"}'


def judge(dialect, constraint, prompt="", *, markers_are_tokens=True):
    """A function that says whether the grammar accepts a reply."""
    source = byte_tokenizer()
    markers = dialect.markers if markers_are_tokens else []
    source.add_special_tokens(markers)
    tokens = {marker: source.token_to_id(marker) for marker in markers}
    grammar = write_grammar(dialect, prompt, constraint, tokens)
    vocabulary = llguidance.LLTokenizer(source.to_str(), eos_token=EOS)
    start = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    assert not start.is_error(), start.get_error()

    def accepts(reply):
        matcher = start.deep_copy()
        ids = source.encode(reply, add_special_tokens=False).ids
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize(
    "name", ["hermes", "granite", "llama3_json", "deepseek_v3", "deepseek_v31", "openai"]
)
def test_calls_follow_their_schemas(name, markers_are_tokens):
    syntax = TOOL_PARSERS[name]
    text = "<|channel|>final<|message|>Hi" if name == "openai" else "Hi"
    for must_call in (True, False):
        constraint = Constraint(calls={"f": SCHEMA, "g": {}}, must_call=must_call)
        accepts = judge(Dialect(False, syntax), constraint, markers_are_tokens=markers_are_tokens)
        assert accepts(syntax.spell([("f", GOOD)]))
        assert not accepts(syntax.spell([("f", BAD)]))
        assert not accepts(syntax.spell([("h", GOOD)]))
        assert accepts(syntax.spell([("f", GOOD), ("g", "{}")])) == (syntax.between is not None)
        assert accepts(text) != must_call
    assert accepts(text + syntax.spell([("f", GOOD)])) or not syntax.follows_text


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("", ["", "<think>a\n</think>\n\n"], ["a", "a</think>"]),
        ("<think>\n", ["a</think>"], [""]),
        ("<think></think>", [""], ["<think>a</think>"]),
    ],
)
def test_reasoning_is_free_and_the_answer_is_not(prompt, good, bad, markers_are_tokens):
    constraint = Constraint(json_rule(SCHEMA))
    accepts = judge(Dialect(True, None), constraint, prompt, markers_are_tokens=markers_are_tokens)
    assert all(accepts(start + GOOD) and not accepts(start + BAD) for start in good)
    assert not any(accepts(start + GOOD) for start in bad)


@pytest.mark.parametrize("opener", TOOL_PARSERS["granite"].markers)
def test_granites_calls_are_enforced_after_either_marker(opener):
    dialect, constraint = Dialect(False, TOOL_PARSERS["granite"]), Constraint(calls={"f": SCHEMA})
    accepts = judge(dialect, constraint, markers_are_tokens=False)
    start = f'Hi{opener}[{{"name": "f", "arguments": '
    assert [accepts(start + arguments + "}]") for arguments in (GOOD, BAD)] == [True, False]


def test_harmony_constrains_only_its_final_channel():
    accepts = judge(Dialect(False, TOOL_PARSERS["openai"]), Constraint(json_rule(SCHEMA)))
    start = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>"
    assert accepts(start + GOOD)
    assert not accepts(start + BAD)


def test_a_regex_or_a_choice_may_hold_the_grammars_own_signs():
    accepts = judge(Dialect(False, None), Constraint(regex_rule("a/\\/\n\\\\/\\d")))
    assert accepts("a//\n\\/1")
    accepts = judge(Dialect(False, None), Constraint(choice_rule(['"a" | b', "😀\n"])))
    assert [accepts(reply) for reply in ('"a" | b', "😀\n", "b")] == [True, True, False]
