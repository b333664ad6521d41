"""Grammars, in llguidance's Lark, for a whole reply: free reasoning, then an answer or calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nybble.control_tokens import any_of
from nybble.replies import harmony
from nybble.replies.dialects import END_THINK, HARMONY, LLAMA, THINK, CallSyntax, Dialect

# With free white space, a weak model can write nothing else until it runs out of tokens.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_LAYOUT})


def regex_rule(pattern: str) -> str:
    # Every character is kept, but those that would end Lark's /.../ are escaped.
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
    body = re.sub(r"(?s)\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), pattern)
    return f"/{body}/"


def choice_rule(choices: list[str]) -> str:
    return " | ".join(map(_quoted, choices))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass(frozen=True)
class Constraint:
    """What may follow the reasoning."""

    answer: str | None = None  # A rule that an answer must match; None for any text.
    calls: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Schemas by name.
    must_call: bool = False
    parallel_calls: bool = True


class _Writer:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.rules = ["TEXT: /(?s:.*)/"]
        self._tokens = tokens
        self._split = re.compile(f"({any_of(tokens).pattern})").split

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        parts = filter(None, self._split(text))
        return " ".join(
            f"<[{self._tokens[p]}]>" if p in self._tokens else _quoted(p) for p in parts
        )

    def text_through(self, marker: str) -> str:
        return self.rule(f"TEXT {self.literal(marker)}", "" if marker in self._tokens else "[lazy]")

    def calls(self, syntax: CallSyntax, constraint: Constraint, *, after_text: bool) -> str:
        arguments = {name: self.rule(json_rule(s)) for name, s in constraint.calls.items()}

        def one_call(lead: str, written: str = "") -> str:
            heads = {name: lead + syntax.before_arguments(name) for name in arguments}
            options = [
                f"{self.literal(heads[name].removeprefix(written))} {rule}"
                for name, rule in arguments.items()
            ]
            return f"({' | '.join(options)}) {self.literal(syntax.after)}"

        opener = syntax.markers[0] if after_text else ""
        body = one_call(syntax.opening, opener)
        if after_text:
            texts = map(self.text_through, syntax.markers[: syntax.openers])
            body = f"({' | '.join(texts)}) {body}"
        if constraint.parallel_calls and syntax.between is not None:
            body += f" ({one_call(syntax.between)})*"
        return self.rule(f"{body} {self.literal(syntax.closing)}")

    def reasoning(self, dialect: Dialect, prompt: str) -> str:
        if dialect.calls is HARMONY:
            opening = self.literal(f"{harmony.CHANNEL}analysis{harmony.MESSAGE}")
            again = self.literal(f"{harmony.START}assistant")
            return f"({opening} {self.text_through(harmony.END)} {again})?"
        if not dialect.thinks or prompt.rstrip().endswith(END_THINK):
            return ""
        rest = rf"{self.text_through(END_THINK)} /\n{{1,2}}/?"
        return rest if dialect.opens_reasoning(prompt) else f"({self.literal(THINK)} {rest})?"


def write_grammar(
    dialect: Dialect, prompt: str, constraint: Constraint, tokens: Mapping[str, int]
) -> str:
    """`tokens` holds the markers that must be named by id, because no text matches them."""
    writer, syntax = _Writer(tokens), dialect.calls
    options = []
    if not constraint.must_call:
        # Where nothing marks a call, free text must not open like one.
        free = r"/[^{\[\s](?s:.*)/" if syntax is LLAMA else "TEXT"
        final = f"{harmony.CHANNEL}final{harmony.MESSAGE}" if syntax is HARMONY else ""
        options.append(f"{writer.literal(final)} {writer.rule(constraint.answer or free)}")
    if syntax and constraint.calls:
        after_text = syntax.follows_text and not constraint.must_call and not constraint.answer
        options.append(writer.calls(syntax, constraint, after_text=after_text))
    start = f"start: {writer.reasoning(dialect, prompt)} ({' | '.join(options)})"
    return "\n".join([start, *writer.rules])
