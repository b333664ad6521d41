"""The ways to write a reply, and which of them a model uses."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nybble._native import Error
from nybble.replies import deepseek, harmony, json_calls, tagged_calls
from nybble.replies.reader import Waits
from nybble.replies.reply import Piece, Reply

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class CallSyntax:
    """Calls read: `opening`, then for each `before` + JSON arguments + `after`, then `closing`."""

    parse: Callable[[Reply], Waits[None]]
    markers: tuple[str, ...]  # What the parser must see, even if it is a special token.
    before: str  # With NAME for the function's.
    after: str = ""
    between: str | None = None  # None if the model makes one call at a time.
    opening: str = ""
    closing: str = ""
    follows_text: bool = True  # Whether calls, which then start with markers[0], can follow text.
    openers: int = 1  # So many of the first markers are spellings of that one.

    def before_arguments(self, name: str) -> str:
        return self.before.replace("NAME", name)

    def spell(self, calls: list[tuple[str, str]]) -> str:
        spelled = (self.before_arguments(name) + text + self.after for name, text in calls)
        return self.opening + (self.between or "").join(spelled) + self.closing


TAGGED = CallSyntax(
    tagged_calls.parse_tagged,
    (tagged_calls.OPEN, tagged_calls.CLOSE),
    before=tagged_calls.OPEN + '\n{"name": "NAME", "arguments": ',
    after="}\n" + tagged_calls.CLOSE,
    between="\n",
)
LLAMA = CallSyntax(
    json_calls.parse_llama,
    json_calls.LLAMA_MARKERS,
    before='{"name": "NAME", "parameters": ',
    after="}",
    follows_text=False,
)
GRANITE = CallSyntax(
    json_calls.parse_granite,
    json_calls.GRANITE_MARKERS,
    before='{"name": "NAME", "arguments": ',
    after="}",
    between=", ",
    opening=json_calls.GRANITE_MARKERS[0] + "[",
    closing="]",
    openers=2,
)
DEEPSEEK_V3 = CallSyntax(
    deepseek.parse_deepseek,
    deepseek.MARKERS,
    before=f"{deepseek.CALL_BEGIN}function{deepseek.SEPARATOR}NAME\n```json\n",
    after=f"\n```{deepseek.CALL_END}",
    between="\n",
    opening=deepseek.CALLS_BEGIN,
    closing=deepseek.CALLS_END,
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    before=f"{deepseek.CALL_BEGIN}NAME{deepseek.SEPARATOR}",
    after=deepseek.CALL_END,
    between="",
)
HARMONY = CallSyntax(
    harmony.parse_harmony,
    harmony.MARKERS,
    before=f"{harmony.CHANNEL}commentary to=functions.NAME"
    f" {harmony.CONSTRAIN}json{harmony.MESSAGE}",
    follows_text=False,
)

# By the names that vLLM and trtllm-serve give their parsers.
TOOL_PARSERS = {
    **dict.fromkeys(("hermes", "qwen3", "qwen3_coder", "qwen3_xml"), TAGGED),
    **dict.fromkeys(("llama3_json", "llama4_json", "llama4_pythonic", "pythonic"), LLAMA),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "granite": GRANITE,
    "openai": HARMONY,
}
_THINK_PARSERS = ("deepseek_r1", "deepseek_v3", "nano_v3", "nemotron_v3", "qwen3")
_HARMONY_PARSER = "openai_gptoss"


def reads(template: str, variable: str) -> bool:
    return re.search(rf"\b{variable}\b", template) is not None


def _syntax_in(template: str) -> CallSyntax | None:
    if harmony.CHANNEL in template and harmony.MESSAGE in template:
        return HARMONY
    if deepseek.SEPARATOR in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if tagged_calls.OPEN in template and "<arg_key>" not in template:
        return TAGGED
    if json_calls.GRANITE_MARKERS[0] in template:
        return GRANITE
    if '"parameters": dictionary of argument name' in template:
        return LLAMA
    # A template that knows no tools is told of them in a system message, which teaches the tags.
    return None if reads(template, "tools") else TAGGED


def _choice(option: str, value: str, names: list[str]) -> str:
    if (name := value.replace("-", "_")) not in ("auto", "none", *names):
        raise Error(f"{option}: expected one of auto, none, {', '.join(names)}; found {value!r}")
    return name


@dataclass(frozen=True)
class Dialect:
    thinks: bool  # Whether reasoning stands between <think> and </think>.
    calls: CallSyntax | None

    @classmethod
    def of(cls, template: str, reasoning: str = "auto", tools: str = "auto") -> "Dialect":
        """Chosen from the chat template, unless a parser is named."""
        reasoning = _choice("--reasoning-parser", reasoning, [*_THINK_PARSERS, _HARMONY_PARSER])
        tools = _choice("--tool-call-parser", tools, list(TOOL_PARSERS))
        found = _syntax_in(template)
        if found is HARMONY or reasoning == _HARMONY_PARSER:
            return cls(thinks=False, calls=HARMONY)  # Even plain text comes in a channel.
        return cls(
            thinks=END_THINK in template if reasoning == "auto" else reasoning != "none",
            calls=found if tools == "auto" else TOOL_PARSERS.get(tools),
        )

    @property
    def markers(self) -> list[str]:
        return [*([THINK, END_THINK] * self.thinks), *(self.calls.markers if self.calls else ())]

    def without_calls(self) -> "Dialect":
        """For a request that offers no function, whose reply is text whatever it looks like."""
        return self if self.calls is HARMONY else replace(self, calls=None)

    def opens_reasoning(self, prompt: str) -> bool:
        return self.thinks and prompt.rstrip().endswith(THINK)


class ReplyParser:
    """Splits the reply to `prompt` into pieces."""

    def __init__(self, dialect: Dialect, prompt: str, tools: Mapping[str, Any]) -> None:
        self._reply = Reply(tools)
        self._parser = self._parse(dialect, dialect.opens_reasoning(prompt))

    def add(self, text: str, *, last: bool = False) -> list[Piece]:
        self._reply.feed(text, last=last)
        next(self._parser, None)
        pieces, self._reply.pieces = self._reply.pieces, []
        return pieces

    def _parse(self, dialect: Dialect, in_reasoning: bool) -> Waits[None]:
        reply = self._reply
        if dialect.thinks and ((yield from reply.word(THINK)) or in_reasoning):
            yield from reply.skip_space()
            yield from reply.until([END_THINK], reply.reasoning, trim=True)
            yield from reply.skip_space()
        if dialect.calls:
            yield from dialect.calls.parse(reply)
        else:
            yield from reply.until([], reply.content)
