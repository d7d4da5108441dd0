"""What every turngym server shares: uvicorn's HTTP, Starlette's routing, and the guards in front of them.

A server listens on loopback, and answers only requests that are addressed to it there, unless it has a token. Every
request is a POST of JSON, which no web page can send to another site unasked; the one exception is a page of our own.
Both libraries are imported when a server starts, so a run without one never loads them.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from ..support.background import allow_many_sockets
from ..support.errors import UsageError
from ..support.values import to_json

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.types import ASGIApp, Receive, Scope, Send

_MOST_MIB = 16
_PATIENCE = 120
"""Seconds that a connection may be idle, and that a body may take to arrive."""
_LOG = logging.Logger("turngym.server", logging.ERROR)
"""In place of uvicorn's loggers, which a user's own server may have set up. A path holds an episode's secret key."""


class Content(NamedTuple):
    """An answer that is not JSON."""

    kind: str
    data: bytes


Answer = tuple[int, Any]
"""A status, with `Content` or with a value to send as JSON."""
Routes = dict[str, Callable[..., Awaitable[Answer]]]
"""For each path, a function of the `Post` and of the path's `{parts}`. A `UsageError` from it is answered with 400."""


@dataclass
class Post:
    """A request that has passed the guards."""

    body: bytes
    host: str
    """How the client addresses this server."""
    gone: Callable[[], bool]
    """Whether the client has stopped waiting."""

    def read[T: BaseModel](self, model: type[T]) -> T:
        try:
            return model.model_validate(json.loads(self.body))  # Pydantic's own parser refuses a lone surrogate.
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"the request is not JSON: {error}") from None


class HttpServer:
    """Listens while it is entered. Beyond loopback it needs a `token`, which users set in the variable `token_env`."""

    token_env = ""
    page: bytes | None = None
    """HTML for `GET /`. A browser cannot send a token with that request, so the page must hold no data."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0, token: str | None = None) -> None:
        if not token and not _is_loopback(host):
            raise UsageError(f"to serve on {host!r} rather than loopback, set a secret token in {self.token_env}")
        self._host, self._port, self._token = host, port, token

    def routes(self) -> Routes:
        raise NotImplementedError

    def refuse(self, status: int, message: str) -> Answer:
        """An error, in the form that this server's clients read."""
        return status, {"error": {"message": message}}

    async def serve(self, started: Callable[[str], Any]) -> None:
        """Listen until Ctrl-C or SIGTERM, as a command does. `started` hears the address."""
        stop = asyncio.Event()
        with contextlib.suppress(NotImplementedError):  # Windows has only Ctrl-C.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        async with self:
            started(self.url)
            await stop.wait()

    async def __aenter__(self) -> Self:
        from starlette.routing import Route, Router
        from uvicorn import Config
        from uvicorn.protocols.http.h11_impl import H11Protocol
        from uvicorn.server import ServerState

        def connection() -> H11Protocol:
            protocol = H11Protocol(config, self._state, {})
            protocol.logger = protocol.access_logger = _LOG
            # uvicorn times a connection only once it has answered there.
            protocol.timeout_keep_alive_task = loop.call_later(_PATIENCE, lambda: protocol.transport.close())
            return protocol

        routes = [Route(path, partial(self._call, to), methods=["POST"]) for path, to in self.routes().items()]
        unknown = _response(self.refuse(404, f"this server has only the paths {', '.join(self.routes())}"))
        app = partial(self._guarded, Router(routes, redirect_slashes=False, default=unknown))
        config = Config(app, ws="none", workers=1, log_config=None, proxy_headers=False, timeout_keep_alive=_PATIENCE)
        loop, self._state = asyncio.get_running_loop(), ServerState()
        allow_many_sockets()
        try:  # Not `uvicorn.Server`, which takes over signals, polls and sleeps: each own loop in flight has a server.
            self._listener = await loop.create_server(connection, self._host, self._port, backlog=socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            raise UsageError(f"cannot listen on {self._host} port {self._port}: {error}") from None
        host, port = self._listener.sockets[0].getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        return self

    async def __aexit__(self, *error: object) -> None:
        self._listener.close()
        for connection in self._state.connections:
            connection.transport.close()

    async def _guarded(self, router: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """The ASGI application. Nothing is kept of a request that is refused by its head."""
        from starlette.requests import ClientDisconnect, Request

        with contextlib.suppress(ClientDisconnect, asyncio.CancelledError):
            if not (early := self._answer_by_head(request := Request(scope, receive))):
                return await router(scope, receive, send)
            response = _response(early, {"Connection": "close"})
            await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            # Closing on unread data resets the connection, and a client that still sends would never see its answer.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(5):
                    async for _ in request.stream():
                        pass
            await send({"type": "http.response.body"})

    def _answer_by_head(self, request: Request) -> Answer | None:
        headers = request.headers
        # A web page could reach this server by a name of its own that it points at loopback.
        if not self._token and not _is_loopback(headers.get("host", "")):
            return self.refuse(403, "without a token, the server must be addressed as localhost or 127.0.0.1")
        if self.page and (request.method, request["path"]) == ("GET", "/"):
            return 200, Content("text/html", self.page)
        given = headers.get("authorization", "").encode("latin-1")
        if self._token and not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
            return self.refuse(401, "the bearer token is missing or wrong")
        if request.method != "POST" or not headers.get("content-type", "").startswith("application/json"):
            return self.refuse(415, "every request is a POST of application/json")
        if "transfer-encoding" in headers:
            return self.refuse(413, f"a request needs a Content-Length, of at most {_MOST_MIB} MiB")
        if (size := int(headers.get("content-length", 0))) > _MOST_MIB * 2**20:
            return self.refuse(413, f"the request has {size:,} bytes, which is over the limit of {_MOST_MIB} MiB")
        return None

    async def _call(self, route: Callable[..., Awaitable[Answer]], request: Request) -> Response:
        try:
            body = await asyncio.wait_for(request.body(), _PATIENCE)
        except TimeoutError:
            return _response(self.refuse(408, f"the request did not arrive within {_PATIENCE} s"))
        disconnect = asyncio.ensure_future(request.receive())  # It also ends when the answer has been sent.
        try:
            answer = await route(Post(body, request.headers.get("host", ""), disconnect.done), **request.path_params)
        except UsageError as error:
            answer = self.refuse(400, str(error))
        return _response(answer)


def _response(answer: Answer, headers: dict[str, str] | None = None) -> Response:
    from starlette.responses import Response

    status, content = answer
    kind, data = content if isinstance(content, Content) else ("application/json", to_json(content))
    return Response(data, status, headers, kind)


def _is_loopback(host: str) -> bool:
    """Whether a name or address, with or without a port, is this machine's own."""
    try:
        name = host if host == "::1" else urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
