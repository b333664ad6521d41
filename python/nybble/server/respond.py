"""Sends a generation to the client, whole or as server-sent events."""

import asyncio
import json
import secrets
import time
from typing import Any

from aiohttp import web

from nybble._native import Error
from nybble.server import limits
from nybble.server.engine import Generation, News
from nybble.server.errors import error_body
from nybble.server.fields import Fields
from nybble.server.view import Json, View

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


def _event(value: Any) -> str:
    return f"data: {_encode(value)}\n\n"


class Responder:
    def __init__(self, view: View, fields: Fields, model_name: str) -> None:
        self.streamed = fields.flag("stream")
        options = fields.child("stream_options")
        self._final_usage = options.flag("include_usage")
        self._running_usage = self._final_usage and options.flag("continuous_usage_stats")
        self._view = view
        self._head = {
            "id": f"{view.id_prefix}-{secrets.token_hex(16)}",
            "object": view.chunk_object if self.streamed else view.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    async def send(self, request: web.Request, generation: Generation) -> web.StreamResponse:
        if self.streamed:
            return await self._stream(request, generation)
        news = await generation.news()
        text = await asyncio.to_thread(self._whole, news, generation.usage())
        return web.json_response(text=text)

    def _whole(self, news: list[News], usage: Json) -> str:
        choices = [self._view.choice(item, streamed=False) for item in news]
        return _encode(self._head | {"choices": choices, "usage": usage})

    def _chunks(self, news: list[News], usage: Json | None) -> str:
        head = self._head | {"usage": usage} if usage else self._head
        choices = (self._view.choice(item, streamed=True) for item in news)
        return "".join([_event(head | {"choices": [choice]}) for choice in choices if choice])

    async def _next_events(self, generation: Generation) -> tuple[str, bool]:
        """Also says whether they are the last."""
        try:
            news = await generation.news()
        except Error as error:
            return _event(error_body(error)), True
        last = not generation.unfinished
        usage = generation.usage() if self._running_usage else None
        if self._view.job.params.logprobs is None:
            events = self._chunks(news, usage)
        else:  # With echo, there is an entry for each token of the prompt.
            events = await asyncio.to_thread(self._chunks, news, usage)
        if last and self._final_usage:
            events += _event(self._head | {"choices": [], "usage": generation.usage()})
        return events, last

    async def _stream(self, request: web.Request, generation: Generation) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        if (transport := request.transport) is None:
            return response
        # A write never waits for the client. One that falls too far behind is dropped instead.
        transport.set_write_buffer_limits(high=2**31 - 1)
        await response.prepare(request)
        largest_write = 0
        while transport.get_write_buffer_size() <= limits.UNREAD_BYTES + largest_write:
            events, last = await self._next_events(generation)
            if last:
                await response.write_eof(f"{events}data: [DONE]\n\n".encode())
                return response
            if events:
                largest_write = max(largest_write, len(events))
                await response.write(events.encode())
        transport.abort()
        return response
