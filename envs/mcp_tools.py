"""The tools of an MCP server. The episodes of a process share one connection, which ends with its last user."""

import asyncio
import contextlib
import os
import shlex
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from typing import Any, ClassVar

from .background import Job
from .errors import EnvError, UsageError
from .loading import require


class McpServer:
    """`mcp` is a command, spoken to over stdio, or an address. `only` limits which of its tools are offered.

    A command sees few environment variables, and those named in `pass_env`. `token_env` names the one that holds an
    address's bearer token.
    """

    _open: ClassVar[dict[str, McpServer]] = {}
    _lock = threading.Lock()

    def __init__(
        self,
        mcp: str | Sequence[str],
        only: Sequence[str] | None = None,
        pass_env: Sequence[str] = (),
        token_env: str | None = None,
    ) -> None:
        self._mcp = require("mcp", "mcp")
        for name in {*pass_env, *filter(None, [token_env])} - os.environ.keys():
            raise UsageError(f"the MCP server {mcp} needs the environment variable {name}, which is not set")
        self._where, self._pass_env, self._token_env = mcp, pass_env, token_env
        self._users = 0
        self._broken = False
        self._listed: futures.Future[list[Any]] = futures.Future()
        self._ended: futures.Future[Any] = futures.Future()
        self._job = Job(self._hold, lambda _, error: self._ended.set_result(error))
        futures.wait([self._listed, self._ended], 120, futures.FIRST_COMPLETED)
        if not self._listed.done():
            cause = self._ended.result() if self._ended.done() else "it did not answer"
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            self._shut_down()
            raise UsageError(f"cannot start or reach the MCP server {mcp}: {str(cause) or repr(cause)}")
        self.tools = [tool for tool in self._listed.result() if only is None or tool.name in only]
        for name in {*(only or ())} - {tool.name for tool in self.tools}:
            self._shut_down()
            raise UsageError(f"the MCP server {mcp} has no tool {name!r}")

    @classmethod
    def acquire(cls, **options: Any) -> McpServer:
        """The connection for these options, which the caller must `release`."""
        with cls._lock:
            server = cls._open.get(key := repr(options))
            if server is None or server._broken or server._ended.done():
                server = cls._open[key] = cls(**options)
            server._users += 1
            return server

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._shut_down()

    def _shut_down(self) -> None:
        self._broken = True
        self._job.cancel(2)
        futures.wait([self._ended], 8)

    def caller(self, tool: str) -> Callable[[dict[str, Any]], Awaitable[str]]:
        async def call(arguments: dict[str, Any]) -> str:
            try:
                result = await self._while_connected(self._session.call_tool(tool, arguments))
            except Exception as error:
                if type(error) is self._mcp.MCPError:  # Its subclasses are for a lost connection or session.
                    raise ValueError(str(error)) from None
                # The model is not to blame, so it must not learn from this episode.
                self._broken = True
                raise EnvError(f"the MCP server {self._where} has gone away: {error!r}") from None
            text = "\n".join(
                getattr(getattr(part, "resource", part), "text", f"[{part.type}]") for part in result.content
            )
            if result.is_error:
                raise ValueError(text)
            return text

        return call

    async def _while_connected(self, request: Awaitable[Any]) -> Any:
        """The library leaves a request waiting for ever when its transport breaks."""
        answer = asyncio.ensure_future(request)
        try:
            await asyncio.wait([answer, self._holder], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise ConnectionError("the connection broke")
            return answer.result()
        finally:
            answer.cancel()

    async def _hold(self) -> None:
        """Keep the session open until cancelled. The library wants one task to both enter and leave it."""
        self._holder: Any = asyncio.current_task()
        async with contextlib.AsyncExitStack() as stack:
            self._session = await stack.enter_async_context(self._mcp.Client(await self._transport(stack)))
            tools, cursor = [], None
            while cursor or not tools:
                page = await self._session.list_tools(cursor=cursor)
                tools, cursor = tools + page.tools, page.next_cursor
                if not (tools or cursor):
                    raise ValueError("it has no tools")
            self._listed.set_result(tools)
            with contextlib.suppress(asyncio.CancelledError):  # So that the server is shut down in order.
                await asyncio.Future()

    async def _transport(self, stack: contextlib.AsyncExitStack) -> Any:
        where = self._where
        if isinstance(where, str) and where.startswith(("http://", "https://")):
            module = require("mcp.client.streamable_http", "mcp")
            headers = {"Authorization": f"Bearer {os.environ[self._token_env]}"} if self._token_env else None
            client = await stack.enter_async_context(module.create_mcp_http_client(headers))
            return module.streamable_http_client(where, http_client=client)
        command, *arguments = shlex.split(where) if isinstance(where, str) else where
        variables = {name: os.environ[name] for name in self._pass_env}
        parameters = self._mcp.StdioServerParameters(command=command, args=arguments, env=variables)
        return self._mcp.stdio_client(parameters, errlog=sys.__stderr__)
