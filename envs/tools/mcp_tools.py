"""A connection to an MCP server: a session with an address, or a process that a command starts."""

import asyncio
import contextlib
import json
import os
import shlex
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from typing import Any

from ..support.background import Job, allow_many_sockets, settle
from ..support.errors import CrashError, EnvError, UsageError
from ..support.loading import require
from ..support.values import to_json

_START_TIMEOUT = 120
_PAUSES = (0, 0.5, 2)
"""Seconds before each try to reach an address, whose server may be restarting."""
_starting = threading.Semaphore(2 * (os.cpu_count() or 1))
"""Hundreds of processes that started at once would all miss their timeout."""


class McpServer:
    """`mcp` is a command, spoken to over stdio, or an address. `only` limits which of its tools are offered.

    A command sees few environment variables, and those named in `pass_env`. `token_env` names the one that holds an
    address's bearer token. A connection that is not `shared` serves one episode.
    """

    def __init__(
        self,
        mcp: str | Sequence[str],
        only: Sequence[str] | None = None,
        pass_env: Sequence[str] = (),
        token_env: str | None = None,
        shared: bool = False,
    ) -> None:
        self._mcp = require("mcp", "mcp")
        if isinstance(only, str) or isinstance(pass_env, str):
            raise UsageError(f"the MCP server {mcp}: `only` and `pass_env` are lists of names")
        for name in {*pass_env, *filter(None, [token_env])} - os.environ.keys():
            raise UsageError(f"the MCP server {mcp} needs the environment variable {name}, which is not set")
        if not mcp:
            raise UsageError("mcp must be a command or an address, and is empty")
        self._where, self._pass_env, self._token_env, self._shared = mcp, pass_env, token_env, shared
        self._is_address = isinstance(mcp, str) and mcp.startswith(("http://", "https://"))
        self._holds_state = False
        """Whether the one episode of this session has made a call, whose effects a new session would not have."""
        self._closed = False
        self._renewing = threading.Lock()
        self._session = self._connect()
        self.tools = [tool for tool in self._session.tools if only is None or tool.name in only]
        for name in {*(only or ())} - {tool.name for tool in self.tools}:
            self.close()
            raise UsageError(f"the MCP server {mcp} has no tool {name!r}")

    def close(self) -> None:
        self._closed = True
        self._session.close()

    def call(self, tool: str, arguments: dict[str, Any], may_repeat: bool = True) -> str:
        """What the model is shown. `ValueError` is the server's refusal, and `EnvError` means that it was lost."""
        to_json(arguments, ensure_ascii=False).encode()  # A lone surrogate would break the connection.
        session = self._live_session()
        try:
            result = settle(session.client.call_tool(tool, arguments))
        except Exception as error:
            if self._is_refusal(error):
                self._holds_state = not self._shared
                raise ValueError(str(error)) from None
            session.lost = True
            unreached = isinstance(error.__cause__, require("httpx2", "mcp").ConnectError)
            never_ran = unreached or isinstance(error, self._mcp.SessionNotFoundError)
            if may_repeat and never_ran and not self._holds_state:
                return self.call(tool, arguments, may_repeat=False)
            # Only one episode's calls can have ended a process that is its own.
            died = isinstance(error, self._mcp.ConnectionClosedError) and not (self._shared or self._is_address)
            self._holds_state = False
            raise (CrashError if died else EnvError)(f"the MCP server {self._where} has gone away: {error!r}") from None
        self._holds_state = not self._shared
        text = _text(tool, result)
        if result.is_error:
            raise ValueError(text)
        return text

    def _is_refusal(self, error: Exception) -> bool:
        """Whether the server objects to the call itself. The library's subclasses are for a lost connection."""
        types = self._mcp.types
        not_the_models = types.CONNECTION_CLOSED, types.INVALID_REQUEST, types.PARSE_ERROR, types.METHOD_NOT_FOUND
        return (
            type(error) is self._mcp.MCPError
            and getattr(error, "code", None) not in not_the_models
            and str(error) != "Server returned an error response"  # How the library words a bare HTTP status.
        )

    def _live_session(self) -> _Session:
        with self._renewing:
            if self._session.lost and not self._closed:
                self._session.close()
                self._session = self._connect()
        if self._closed:
            self._session.close()
            raise EnvError(f"the connection to the MCP server {self._where} was closed")
        return self._session

    def _connect(self) -> _Session:
        allow_many_sockets()
        problem: Any = None
        for pause in _PAUSES if self._is_address else _PAUSES[:1]:
            time.sleep(pause)
            try:
                with contextlib.nullcontext() if self._is_address else _starting:
                    return _Session(self._client)
            except Exception as error:
                problem = error
            while isinstance(problem, BaseExceptionGroup):
                problem = problem.exceptions[0]
        raise EnvError(f"cannot start or reach the MCP server {self._where}: {str(problem) or repr(problem)}")

    async def _client(self, stack: contextlib.AsyncExitStack) -> Any:
        where = self._where
        if self._is_address:
            module = require("mcp.client.streamable_http", "mcp")
            headers = {"Authorization": f"Bearer {os.environ[self._token_env]}"} if self._token_env else None
            http = await stack.enter_async_context(module.create_mcp_http_client(headers))
            transport = module.streamable_http_client(
                where, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            )
        else:
            command, *arguments = shlex.split(where) if isinstance(where, str) else map(str, where)
            variables = {name: os.environ[name] for name in self._pass_env}
            parameters = self._mcp.StdioServerParameters(command=command, args=arguments, env=variables)
            transport = self._mcp.stdio_client(parameters, errlog=sys.__stderr__)
        return await stack.enter_async_context(self._mcp.Client(transport, validate_tool_results=False))


class _Session:
    """An open client and its tools. One task holds it, as the library wants the same one to enter and leave it."""

    def __init__(self, enter: Callable[[contextlib.AsyncExitStack], Awaitable[Any]]) -> None:
        self.lost = False
        self._closing = threading.Lock()
        self._listed: futures.Future[list[Any]] = futures.Future()
        self._ended: futures.Future[Any] = futures.Future()
        self._job = Job(lambda: self._hold(enter), lambda _, error: self._ended.set_result(error))
        try:
            futures.wait([self._listed, self._ended], _START_TIMEOUT, futures.FIRST_COMPLETED)
            if not self._listed.done():
                raise self._ended.result() if self._ended.done() else TimeoutError("it did not answer")
        except BaseException:
            self.close()
            raise
        self.tools = self._listed.result()

    def close(self) -> None:
        with self._closing:
            if not self._ended.done():
                self._job.cancel(2)
                futures.wait([self._ended], 8)

    async def _hold(self, enter: Callable[[contextlib.AsyncExitStack], Awaitable[Any]]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            self.client = await enter(stack)
            tools, cursor = [], None
            while cursor or not tools:
                page = await self.client.list_tools(cursor=cursor)
                tools, cursor = tools + page.tools, page.next_cursor
                if not (tools or cursor):
                    raise ValueError("it has no tools")
            self._listed.set_result(tools)
            with contextlib.suppress(asyncio.CancelledError):  # So that the server is shut down in order.
                await asyncio.Future()


def _text(tool: str, result: Any) -> str:
    """A result's content, and then its structured content, unless that says the same."""
    parts = [_part(tool, part) for part in result.content]
    value = structured = result.structured_content
    if isinstance(structured, dict) and structured.keys() == {"result"}:  # How servers wrap what is not an object.
        value = structured["result"]
    is_one_each = isinstance(value, list) and 0 < len(value) == len(parts)
    listed = is_one_each and all(_spells(part, item) for part, item in zip(parts, value, strict=True))
    if not (value is None or listed or any(_spells(part, value) or _spells(part, structured) for part in parts)):
        parts.append(to_json(structured, ensure_ascii=False))
    return "\n".join(parts)


def _part(tool: str, part: Any) -> str:
    if part.type == "resource_link":
        return part.model_dump_json(include={"uri", "name", "description"}, exclude_none=True)
    held = getattr(part, "resource", part)
    if not hasattr(held, "text"):
        raise UsageError(
            f"the MCP tool {tool} returned {held.mime_type or 'binary'} data, and the model can be shown only text, "
            "not images or audio. Leave the tool out with `only`"
        )
    return held.text


def _spells(text: str, value: Any) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return text == value or json.loads(text) == value
    return False
