"""DeepSeek's calls. V3 and R1 name the function after the separator, and V3.1 before it."""

from nybble.replies.reader import Waits, discard
from nybble.replies.reply import Reply


def _marker(words: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}tool{space}{words.replace(' ', space)}{bar}>"


MARKERS = tuple(map(_marker, ("calls begin", "call begin", "sep", "call end", "calls end")))
CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = MARKERS


def _name(reply: Reply) -> Waits[str | None]:
    if not (yield from reply.word(CALL_BEGIN)):
        return None
    name, _ = yield from reply.collect(SEPARATOR)
    yield from reply.skip_space()
    if not (yield from reply.peek("{")):
        name, _ = yield from reply.collect("\n")
        yield from reply.word("```json")
        yield from reply.skip_space()
    return name.strip() if (yield from reply.peek("{")) else None


def parse_deepseek(reply: Reply) -> Waits[None]:
    while (yield from reply.until([CALLS_BEGIN], reply.content, trim=True)):
        while name := (yield from reply.attempt(_name(reply))):
            reply.call(name)
            yield from reply.bracketed(reply.arguments)
            yield from reply.until([CALL_END], discard)
        yield from reply.word(CALLS_END)
        yield from reply.skip_space()
