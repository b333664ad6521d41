"""What stands before every route: who may call, how many at once, and errors as JSON."""

import asyncio
import hmac
import logging
import traceback
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from nybble._native import Error
from nybble.server.engine import Engine
from nybble.server.errors import HttpError, error_body, status_of

_PROBES = ("/health", "/ping", "/metrics")  # Load balancers and scrapers have no key.


class Guard:
    def __init__(self, engine: Engine, api_keys: Sequence[str], origins: Sequence[str]) -> None:
        self.accepting = True
        self.idle = asyncio.Event()
        self.idle.set()
        self._engine = engine
        self._keys = [key.encode(errors="surrogateescape") for key in api_keys]
        self._origins = origins
        self._open = 0

    def tenant(self, request: web.Request) -> int:
        """Which of the keys the request bears."""
        if not self._keys:
            return 0
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        given = key.strip().encode(errors="surrogateescape")
        matches = [hmac.compare_digest(given, known) for known in self._keys]
        if scheme.lower() != "bearer" or True not in matches:
            raise HttpError(401, "expected the server's API key, as 'Authorization: Bearer KEY'")
        return matches.index(True)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        error: Error
        try:
            return await self._admit(request, handler)
        except Error as refusal:
            return web.json_response(error_body(refusal), status=status_of(refusal))
        except web.HTTPError as refusal:
            error = HttpError(refusal.status, f"{request.method} {request.path}: {refusal.reason}")
        except ConnectionError:
            error = Error("the connection was lost")
        except Exception as fault:
            # Its message could quote a prompt.
            where = traceback.extract_tb(fault.__traceback__)[-1]
            logging.getLogger("nybble").error(
                "internal error: %s at %s:%s", type(fault).__name__, where.filename, where.lineno
            )
            error = HttpError(500, "internal error")
        return web.json_response(error_body(error), status=status_of(error))

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if (origin := request.headers.get("Origin")) and self._allows(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Vary"] = "Origin"
            if asked := request.headers.get("Access-Control-Request-Headers"):
                response.headers["Access-Control-Allow-Headers"] = asked

    def _allows(self, origin: str) -> bool:
        return origin in self._origins or "*" in self._origins

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Without CORS headers a page cannot read the answer, but could still start the work.
        if (origin := request.headers.get("Origin")) is not None:
            if not self._allows(origin):
                raise HttpError(403, "requests from web pages need --allowed-origins")
            if request.method == "OPTIONS":
                return web.Response(status=204)
        if not self.accepting and request.path != "/metrics":
            raise HttpError(503, "the server is shutting down")
        if request.path in _PROBES:
            return await handler(request)
        self.tenant(request)
        self._engine.check_room(self._open + 1)
        self._open += 1
        self.idle.clear()
        try:
            return await handler(request)
        finally:
            self._open -= 1
            if not self._open:
                self.idle.set()
