"""The routes, and who may use them.

It listens on loopback, where other users of the host and any web page can still call. The token
keeps out the first. The check of ``Host`` keeps out a page whose own name resolves to loopback.
"""

import hmac
import os
import socket
from collections.abc import Callable
from typing import Any, cast

import hypercorn
import hypercorn.trio
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from .._addresses import LOOPBACK
from .page import build_page, encode
from .prometheus import ViewCollector
from .view import View

_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


async def serve(listener: socket.socket, token: str, current: Callable[[], View]) -> None:
    """Until cancelled."""
    config = hypercorn.Config()
    config.bind, config.loglevel = [f"fd://{os.dup(listener.fileno())}"], "WARNING"
    config.include_server_header = False
    await hypercorn.trio.serve(cast(Any, _application(token, current)), config)


def _application(token: str, current: Callable[[], View]) -> Starlette:
    page, registry = build_page().encode(), CollectorRegistry()
    registry.register(ViewCollector(current))

    def metrics(request: Request) -> tuple[bytes, str]:
        encoder, media_type = choose_encoder(request.headers.get("Accept", ""))
        return encoder(registry), media_type

    def route(path: str, answer: Callable[[Request], tuple[bytes, str]]) -> Route:
        async def endpoint(request: Request) -> Response:
            bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
            given = request.query_params.get("token", bearer)
            if not hmac.compare_digest(given.encode(), token.encode()):
                text = "Open the address that `nexus-trio dashboard` has printed, with its token."
                return PlainTextResponse(text, 401, _HEADERS | {"WWW-Authenticate": "Bearer"})
            body, media_type = answer(request)
            return Response(body, headers=_HEADERS, media_type=media_type)

        return Route(path, endpoint)

    routes = [
        route("/", lambda _: (page, "text/html")),
        route("/view", lambda _: (encode(current()), "application/json")),
        route("/metrics", metrics),
    ]
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])
    return Starlette(routes=routes, middleware=[hosts])
