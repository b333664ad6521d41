"""Calls written as {"name": ..., "arguments": ...}: in tags by Qwen, in a list by Granite, and
bare by Llama."""

import ast
import contextlib
import json

from nybble.replies.reader import Waits, discard
from nybble.replies.reply import Reply, to_json

LLAMA_MARKERS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")
GRANITE_MARKERS = ("<|tool_call|>", "<tool_call>")  # Told the first, 3.1 writes the second.

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
MALFORMED = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

_Calls = list[tuple[str, str]]  # Names and arguments.


def _usual_opening(reply: Reply, declared_only: bool) -> Waits[str | None]:
    """Reads up to the arguments and returns the name, if the call is laid out as usual."""
    for literal in ("{", '"name"', ":", '"'):
        if not (yield from reply.word(literal)):
            return None
    name, _ = yield from reply.collect('"')
    if "\\" in name or (declared_only and name not in reply.tools):
        return None
    for literals in ((",",), _ARGUMENT_KEYS, (":",)):
        if not (yield from reply.word(*literals)):
            return None
    yield from reply.skip_space()
    return name if (yield from reply.peek("{")) else None


def _whole_object(reply: Reply, declared_only: bool) -> Waits[_Calls]:
    yield from reply.skip_space()
    if not (yield from reply.peek("{")):
        return []
    pieces: list[str] = []
    yield from reply.bracketed(pieces.append)
    with contextlib.suppress(*MALFORMED):
        call = json.loads("".join(pieces))
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(name, str) and name.isprintable() and name:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            return [(name, to_json(arguments))] if name in reply.tools or not declared_only else []
    return []


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _python_arguments(text: str) -> str:
    call = ast.parse(f"f({text}", mode="eval").body
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError("expected only keywords")
    return to_json(
        {k.arg: ast.literal_eval(_JsonConstants().visit(k.value)) for k in call.keywords}
    )


def _python_list(reply: Reply) -> Waits[_Calls]:
    """Llama 4's [f(a="b"), g()]."""
    calls: _Calls = []
    while (yield from reply.word("," if calls else "[")):
        if not (opening := (yield from reply.word(*(f"{name}(" for name in reply.tools)))):
            break
        pieces: list[str] = []
        yield from reply.bracketed(pieces.append, quotes="\"'", depth=1)
        try:
            calls.append((opening[:-1], _python_arguments("".join(pieces))))
        except MALFORMED:
            return []
    return calls if calls and (yield from reply.word("]")) else []


def _report(reply: Reply, calls: _Calls) -> bool:
    for name, arguments in calls:
        reply.call(name)
        reply.arguments(arguments)
    return bool(calls)


def json_call(reply: Reply, *, declared_only: bool = False) -> Waits[bool]:
    """Reads one call, or nothing. One that is laid out as usual is passed on as it arrives."""
    if name := (yield from reply.attempt(_usual_opening(reply, declared_only))):
        reply.call(name)
        yield from reply.bracketed(reply.arguments)
        yield from reply.bracketed(discard, depth=1)
        return True
    return _report(reply, (yield from reply.attempt(_whole_object(reply, declared_only))))


def _bare_call(reply: Reply) -> Waits[bool]:
    if (yield from json_call(reply, declared_only=True)):
        return True
    return _report(reply, (yield from reply.attempt(_python_list(reply))))


def parse_llama(reply: Reply) -> Waits[None]:
    """Nothing marks a call for certain, so it must open the reply and name a declared function."""
    while True:
        while (yield from _bare_call(reply)):
            yield from reply.word(";", ",")
            yield from reply.skip_space()
        if not (yield from reply.until(LLAMA_MARKERS, reply.content)):
            return


def _json_list(reply: Reply) -> Waits[bool]:
    yield from reply.word("[")
    found = False
    while (yield from json_call(reply)):
        found = True
        yield from reply.word(",")
    yield from reply.word("]")
    return found


def parse_granite(reply: Reply) -> Waits[None]:
    while marker := (yield from reply.until(GRANITE_MARKERS, reply.content, trim=True)):
        if not (yield from reply.attempt(_json_list(reply))):
            reply.content(marker)
