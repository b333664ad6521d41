"""Calls inside <tool_call>: JSON from Qwen2.5 and Qwen3, XML from Nemotron and Qwen3.5."""

import ast
import contextlib
import json
from typing import Any

from nybble.replies.json_calls import MALFORMED, json_call
from nybble.replies.reader import Waits
from nybble.replies.reply import Reply, to_json

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n</function>")


def _types(schema: Any, root: Any, depth: int = 8) -> set[str]:
    """The JSON types that a schema names. Empty if it names none."""
    if not isinstance(schema, dict) or not depth:
        return set()
    named = schema.get("type")
    types = {str(name) for name in (named if isinstance(named, list) else [named]) if name}
    if isinstance(values := schema.get("enum"), list) and not types:
        types = {"string" if isinstance(value, str) else "other" for value in values}
    with contextlib.suppress(KeyError, TypeError, AttributeError, ValueError):
        _, section, name = schema["$ref"].split("/")
        # A referenced schema is read without its own references, which could multiply the work.
        types |= _types(root[section][name], None, depth - 1)
    for key in ("anyOf", "oneOf", "allOf"):
        for option in options if isinstance(options := schema.get(key), list) else []:
            types |= _types(option, root, depth - 1)
    return types


def _typed_json(text: str, types: set[str]) -> str:
    """Templates print values as JSON or as Python does, and strings bare."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*MALFORMED):
            value = parse(text.strip())
            if types != {"string", "null"} or value is None:
                return to_json(value)
    return to_json(text)


def _value(reply: Reply, types: set[str]) -> Waits[str | None]:
    """Returns the marker that ended it."""
    yield from reply.take("\n")
    if types == {"string"}:
        reply.arguments('"')
        end = yield from reply.until(_VALUE_ENDS, lambda text: reply.arguments(to_json(text)[1:-1]))
        reply.arguments('"' if end else "")
        return end
    text, end = yield from reply.collect(*_VALUE_ENDS)
    reply.arguments(_typed_json(text, types) if end else "")
    return end


def _attribute(reply: Reply, tag: str) -> Waits[str | None]:
    if not (yield from reply.word(f"<{tag}=")):
        return None
    name, end = yield from reply.collect(">", "\n")
    return name.strip() if end == ">" else None


def _xml_call(reply: Reply) -> Waits[bool]:
    if not (name := (yield from reply.attempt(_attribute(reply, "function")))):
        return False
    schema = reply.tools.get(name, {})
    properties = found if isinstance(found := schema.get("properties"), dict) else {}
    reply.call(name)
    reply.arguments("{")
    separator = ""
    while key := (yield from reply.attempt(_attribute(reply, "parameter"))):
        reply.arguments(f"{separator}{to_json(key)}: ")
        separator = ", "
        if not (yield from _value(reply, _types(properties.get(key), schema))):
            return True  # Cut off: leave the JSON open, so that it cannot pass for whole.
    if (yield from reply.word("</function>")) or (yield from reply.word(CLOSE)):
        reply.arguments("}")
    return True


def parse_tagged(reply: Reply) -> Waits[None]:
    while (yield from reply.until([OPEN], reply.content, trim=True)):
        if (yield from _xml_call(reply)) or (yield from json_call(reply)):
            yield from reply.word(CLOSE)
            yield from reply.skip_space()
        else:
            reply.content(OPEN)
