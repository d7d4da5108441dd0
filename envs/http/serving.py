"""The HTTP that every turngym server speaks, with its guards.

A server listens on loopback, and answers only requests that are addressed to it there, unless it has a token. Every
request is a POST of JSON, which no web page can send to another site unasked; the one exception is a page of our own.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import socket
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import h11

from ..support.background import allow_many_sockets
from ..support.errors import UsageError
from ..support.values import to_json

_MOST_MIB = 16


class Content(NamedTuple):
    """An answer that is not JSON."""

    kind: str
    data: bytes


Answer = tuple[int, Any]
"""A status, with `Content` or with a value to send as JSON."""


@dataclass
class Post:
    """A request that has passed the guards."""

    path: str
    body: bytearray
    host: str
    """How the client addresses this server."""
    gone: Callable[[], bool]
    """Whether the client has stopped waiting."""


class HttpServer:
    """Listens while it is entered. Beyond loopback it needs a `token`, which users set in the variable `token_env`."""

    page: bytes | None = None
    """HTML for `GET /`. A browser cannot send a token with that request, so the page must hold no data."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0, token: str | None = None, token_env: str = "") -> None:
        if not token and not _is_loopback(host):
            raise UsageError(f"to serve on {host!r} rather than loopback, set a secret token in {token_env}")
        self._host, self._port, self._token = host, port, token
        self._connections: set[asyncio.StreamWriter] = set()

    async def answer(self, post: Post) -> Answer:
        raise NotImplementedError

    def refuse(self, status: int, message: str) -> Answer:
        """An error, in the form that this server's clients read."""
        return status, {"error": {"message": message}}

    async def __aenter__(self) -> Self:
        allow_many_sockets()
        try:
            self._server = await asyncio.start_server(self._talk, self._host, self._port, backlog=socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            raise UsageError(f"cannot listen on {self._host} port {self._port}: {error}") from None
        host, port = self._server.sockets[0].getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        return self

    async def __aexit__(self, *error: object) -> None:
        self._server.close()
        for writer in self._connections:
            writer.close()

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer the requests of one connection. A request that is refused by its head is not kept."""
        http = h11.Connection(h11.SERVER)

        async def receive() -> Any:
            while (event := http.next_event()) is h11.NEED_DATA:
                async with asyncio.timeout(120):
                    http.receive_data(await reader.read(2**16))
            return event

        def gone() -> bool:
            return reader.at_eof() or writer.is_closing()

        self._connections.add(writer)
        with contextlib.closing(writer), contextlib.suppress(h11.ProtocolError, OSError, asyncio.CancelledError):
            while isinstance(request := await receive(), h11.Request):
                host, body = dict(request.headers).get(b"host", b"").decode("latin-1"), bytearray()
                early = self._answer_by_head(request, host)
                while not early and isinstance(part := await receive(), h11.Data):
                    body += part.data
                status, content = early or await self.answer(Post(request.target.decode("latin-1"), body, host, gone))
                if not isinstance(content, Content):
                    content = Content("application/json", to_json(content).encode())
                headers = [("Content-Type", content.kind), ("Content-Length", str(len(content.data)))]
                headers += [("Connection", "close")] * bool(early)
                head = h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase)
                parts = head, h11.Data(content.data), h11.EndOfMessage()
                writer.write(b"".join(http.send(part) or b"" for part in parts))
                await writer.drain()
                if early:
                    await _discard_rest(reader, writer)
                    break
                http.start_next_cycle()
        self._connections.discard(writer)

    def _answer_by_head(self, request: h11.Request, host: str) -> Answer | None:
        headers = dict(request.headers)
        # A web page could reach this server by a name of its own that it points at loopback.
        if not self._token and not _is_loopback(host):
            return self.refuse(403, "without a token, the server must be addressed as localhost or 127.0.0.1")
        if self.page and (request.method, request.target) == (b"GET", b"/"):
            return 200, Content("text/html; charset=utf-8", self.page)
        given = headers.get(b"authorization", b"")
        if self._token and not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
            return self.refuse(401, "the bearer token is missing or wrong")
        if request.method != b"POST" or not headers.get(b"content-type", b"").startswith(b"application/json"):
            return self.refuse(415, "every request is a POST of application/json")
        if b"transfer-encoding" in headers:
            return self.refuse(413, f"a request needs a Content-Length, of at most {_MOST_MIB} MiB")
        if (size := int(headers.get(b"content-length", 0))) > _MOST_MIB * 2**20:
            return self.refuse(413, f"the request has {size:,} bytes, which is over the limit of {_MOST_MIB} MiB")
        return None


async def _discard_rest(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closing on unread data resets the connection, and a client that is still sending would never see its answer."""
    writer.write_eof()
    async with asyncio.timeout(5):
        while await reader.read(2**16):
            pass


def _is_loopback(host: str) -> bool:
    """Whether a name or address, with or without a port, is this machine's own."""
    try:
        name = host if host == "::1" else urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
