"""Fits OpenAI's messages and tools to what a chat template understands."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from nybble._native import Error
from nybble.replies.dialects import HARMONY, CallSyntax, Dialect, reads

_Object = dict[str, Any]
_to_json = partial(json.dumps, ensure_ascii=False)


def _describe(tools: Sequence[_Object], syntax: CallSyntax) -> str:
    functions = "\n".join(_to_json(tool["function"]) for tool in tools)
    example = syntax.spell([("FUNCTION_NAME", '{"ARGUMENT": VALUE}')])
    return f"You may call these functions:\n{functions}\n\nWrite a call like this:\n{example}"


def _call_as_text(call: Any) -> tuple[str, str]:
    try:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
    except (KeyError, TypeError):
        raise Error("tool_calls: expected a 'function' with a 'name' and 'arguments'") from None
    return str(name), arguments if isinstance(arguments, str) else _to_json(arguments)


def _as_plain_text(message: _Object, syntax: CallSyntax) -> _Object:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The function returned:\n{message['content']}"}
    if calls := message.get("tool_calls"):
        spelled = syntax.spell([_call_as_text(call) for call in calls])
        return {"role": message["role"], "content": message["content"] + spelled}
    return message


class History:
    def __init__(self, template: str, dialect: Dialect) -> None:
        self._syntax = dialect.calls
        self._knows_developer = reads(template, "developer")
        self._shows_calls = reads(template, "tool_calls")
        self._shows_tools = reads(template, "tools")

    def fit(self, messages: list[_Object], tools: list[_Object]) -> tuple[list[_Object], Any]:
        """The messages and the `tools` variable. Takes the result of `plain_messages`."""
        messages = [self._fit_message(message) for message in messages]
        if self._syntax is HARMONY:  # Its template fails without a description.
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        if not tools or self._shows_tools or self._syntax is None:
            return messages, tools or None
        text = _describe(tools, self._syntax)
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        return [{"role": "system", "content": text}, *messages], None

    def _fit_message(self, message: _Object) -> _Object:
        if message["role"] == "developer" and not self._knows_developer:
            message = message | {"role": "system"}
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            message = message | {"reasoning_content": reasoning}
            if self._syntax is HARMONY and not message["content"]:
                message["thinking"] = reasoning
        if self._syntax is None or self._shows_calls:
            return message
        return _as_plain_text(message, self._syntax)
