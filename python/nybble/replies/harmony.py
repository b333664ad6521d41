"""gpt-oss's harmony: a reply is several messages, each with a channel and perhaps a recipient."""

import re

from nybble.replies.reader import Sink, Waits
from nybble.replies.reply import Reply

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END = "<|end|>"
_ENDS = (END, "<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)

_FUNCTION = re.compile(r"to=functions\.([^\s<]+)")


def _destination(reply: Reply, header: str) -> Sink:
    if function := _FUNCTION.search(header):
        reply.call(function[1])
        return reply.arguments
    # A message to a built-in tool, which no client offers, is part of the reasoning.
    return reply.reasoning if f"{CHANNEL}analysis" in header or "to=" in header else reply.content


def parse_harmony(reply: Reply) -> Waits[None]:
    while True:
        sink: Sink = reply.content
        if opening := (yield from reply.word(START, CHANNEL, "to=", MESSAGE)):
            header = "" if opening == MESSAGE else (yield from reply.collect(MESSAGE))[0]
            sink = _destination(reply, opening + header)
        if not (yield from reply.until(_ENDS, sink)):
            return
