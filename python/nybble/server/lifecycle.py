"""Starts the server, and ends it in good order."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

import uvloop
from aiohttp import web

from nybble._native import Error
from nybble.server import limits
from nybble.server.engine import Engine
from nybble.server.errors import HttpError
from nybble.server.guard import Guard
from nybble.server.metrics import Metrics
from nybble.server.model import ServedModel
from nybble.server.routes import Routes

_BACKLOG = 4096
_FLUSH_SECONDS = 2  # For the last errors to reach their clients.

_log = logging.getLogger("nybble")


@dataclass(frozen=True)
class ServerSettings:
    api_keys: Sequence[str]
    allowed_origins: Sequence[str]
    max_queue: int
    drain_seconds: float


def bind(host: str, port: int) -> socket.socket:
    """Claims the address without listening, so that a clash shows before the model is loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise Error(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def serve(model: ServedModel, listener: socket.socket, settings: ServerSettings) -> None:
    """Returns after SIGTERM or SIGINT, and raises if the engine dies."""
    allow_many_connections()
    # aiohttp's own log quotes malformed requests, and so prompts.
    logging.getLogger("aiohttp.server").disabled = True
    gc.freeze()  # A full collection would stall every stream to walk the imported modules.
    uvloop.run(_serve(model, listener, settings))


async def _serve(model: ServedModel, listener: socket.socket, settings: ServerSettings) -> None:
    metrics = Metrics(model.llm, model.names[0])
    engine = Engine(model.llm, metrics, settings.max_queue)
    guard = Guard(engine, settings.api_keys, settings.allowed_origins)
    app = web.Application(middlewares=[guard.middleware], client_max_size=limits.BODY_BYTES)
    app.on_response_prepare.append(guard.add_cors_headers)
    app.add_routes(Routes(model, engine, guard, metrics).table())
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=_FLUSH_SECONDS
    )
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    await runner.setup()
    try:
        site = web.SockSite(runner, listener, backlog=_BACKLOG)
        await site.start()
        _log.info("serving %s at %s", model.names[0], site.name)
        await _first_of(asyncio.shield(engine.failure), signals.get())
        guard.accepting = False
        if not engine.failure.done() and not guard.idle.is_set():
            _log.info("finishing the open requests; another signal ends them")
            await _first_of(guard.idle.wait(), signals.get(), seconds=settings.drain_seconds)
        engine.abort(HttpError(503, "the server is shutting down"))
    finally:
        await runner.cleanup()
        engine.close()
    if engine.failure.done():
        raise Error(f"the engine has failed: {engine.failure.result()}")


async def _first_of(*events: Awaitable[object], seconds: float | None = None) -> None:
    tasks = [asyncio.ensure_future(event) for event in events]
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
