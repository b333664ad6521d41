"""The endpoints. Whatever takes time in proportion to a request's size runs on a thread."""

import asyncio
import hashlib
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from aiohttp import web

from nybble import _native, checks
from nybble.server import limits, metrics
from nybble.server.chat import ChatView, Tools, chat_prompt
from nybble.server.completions import CompletionView
from nybble.server.engine import Engine, Generation
from nybble.server.errors import HttpError
from nybble.server.fields import Fields, parse_object
from nybble.server.guard import Guard
from nybble.server.model import ServedModel
from nybble.server.respond import Responder
from nybble.server.view import Json, View

T = TypeVar("T")

_LONG_BODY_BYTES = 256 << 10


async def _read_body(request: web.Request) -> bytes:
    too_large = HttpError(413, f"body: expected at most {limits.BODY_BYTES} bytes")
    if (request.content_length or 0) > limits.BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise HttpError(400, "body: its encoding is broken") from None
    except TimeoutError:
        raise HttpError(408, f"body: not complete after {limits.BODY_SECONDS} s") from None


class Routes:
    def __init__(
        self, model: ServedModel, engine: Engine, guard: Guard, meters: metrics.Metrics
    ) -> None:
        self._model = model
        self._engine = engine
        self._guard = guard
        self._meters = meters
        # Tokenizing takes far more memory than the text, so long texts take turns.
        self._long_bodies = ThreadPoolExecutor(2, "long-body")
        self._started = int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", partial(self._generate, ChatView)),
            web.post("/v1/completions", partial(self._generate, CompletionView)),
            web.post("/tokenize", partial(self._answer, self._tokenize)),
            web.post("/detokenize", partial(self._answer, self._detokenize)),
            web.get("/v1/models", self._models),
            web.get("/tokenizer_info", self._tokenizer_info),
            web.get("/version", self._version),
            web.get("/metrics", self._metrics),
            web.get("/health", self._health),
            web.route("*", "/ping", self._health),
        ]

    async def _read(self, request: web.Request, use: Callable[[Fields], T]) -> tuple[Fields, T]:
        def work(body: bytes) -> tuple[Fields, T]:
            fields, names = Fields(parse_object("body", body)), self._model.names
            if (name := fields.get("model", str)) and name not in names:
                raise HttpError(404, f"model: expected {' or '.join(names)}, found {name!r:.100}")
            return fields, use(fields)

        body = await _read_body(request)
        threads = self._long_bodies if len(body) > _LONG_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(threads, work, body)

    async def _generate(
        self, new_view: Callable[[ServedModel, Fields], View], request: web.Request
    ) -> web.StreamResponse:
        arrived = time.monotonic()
        fields, view = await self._read(request, partial(new_view, self._model))
        responder = Responder(view, fields, fields.get("model", str) or self._model.names[0])
        salt = checks.text("cache_salt", fields.get("cache_salt", str) or "")
        salt = hashlib.sha256(f"{self._guard.tenant(request)}:{salt}".encode()).hexdigest()
        generation = Generation(view.job, arrived, streamed=responder.streamed)
        with self._engine.run(generation, salt):
            return await responder.send(request, generation)

    async def _answer(self, use: Callable[[Fields], Json], request: web.Request) -> web.Response:
        _, text = await self._read(request, lambda fields: json.dumps(use(fields)))
        return web.json_response(text=text)

    def _tokenize(self, fields: Fields) -> Json:
        tokenizer = self._model.tokenizer
        if "messages" in fields.values:
            ids = chat_prompt(self._model, fields, Tools(fields))["prompt_token_ids"]
        else:
            special = fields.flag("add_special_tokens", default=True)
            ids = tokenizer.encode(fields.required("prompt", str), add_special_tokens=special)
        spelled = fields.flag("return_token_strs")
        return {
            "count": len(ids),
            "max_model_len": self._model.context,
            "tokens": ids,
            "token_strs": [tokenizer.backend.id_to_token(i) for i in ids] if spelled else None,
        }

    def _detokenize(self, fields: Fields) -> Json:
        ids = self._model.token_ids("tokens", fields.required("tokens", list))
        return {"prompt": self._model.tokenizer.decode(ids, skip_special_tokens=False)}

    async def _models(self, _request: web.Request) -> web.Response:
        card = {
            "object": "model",
            "created": self._started,
            "owned_by": "nybble",
            "root": self._model.root,
            "max_model_len": self._model.context,
        }
        cards = [{"id": name} | card for name in self._model.names]
        return web.json_response({"object": "list", "data": cards})

    async def _tokenizer_info(self, _request: web.Request) -> web.Response:
        named = self._model.tokenizer.special_tokens
        tokens = {name: named.get(name) for name in ("bos_token", "eos_token", "pad_token")}
        return web.json_response(tokens | {"chat_template": self._model.template_source})

    async def _version(self, _request: web.Request) -> web.Response:
        return web.json_response({"version": _native.version})

    async def _metrics(self, _request: web.Request) -> web.Response:
        headers = {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=self._meters.render(), headers=headers)

    async def _health(self, _request: web.Request) -> web.Response:
        return web.Response(status=503 if self._engine.failure.done() else 200)
