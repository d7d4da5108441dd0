"""`turngym serve-env`: a pool of environments behind HTTP, spoken to in JSON only.

A client picks an id and posts `reset`, `step`, `finish` and `close` to `/v1/instances/ID/`. Each call but `close` has a
number. The last call's answer is kept, so repeating that number repeats the answer and not the step.
"""

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel

from .contract import Action, End, Step, Stop, ToolCall
from .http.remote import TOKEN_ENV
from .http.serving import Answer, HttpServer, Post, Routes
from .pool.instance import Instance
from .pool.pool import EnvPool
from .support.errors import CrashError, EnvError, UsageError


class _Call(BaseModel):
    call: int
    seed: int | None = None
    options: dict[str, Any] | None = None
    action: Any = ""
    reasoning: Any = ""
    stop: Stop = "eos"
    tool_calls: list[ToolCall] = []
    said: Any = None
    usage: tuple[int, int] = (0, 0)
    end: End = "max_turns"


@dataclass
class _Session:
    """One client's instance. It holds a lease only during an episode."""

    lease: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    instance: Instance | None = None
    call: int = 0
    answer: asyncio.Task[Answer] | None = None
    used: float = field(default_factory=time.monotonic)

    async def release(self) -> None:
        self.instance = None
        await self.lease.aclose()


class EnvServer(HttpServer):
    """Serves `pool` while it is entered. Beyond loopback it needs a `token`."""

    token_env = TOKEN_ENV

    def __init__(
        self,
        pool: EnvPool,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        idle_timeout: float = 1800,
        call_timeout: float = 900,
    ) -> None:
        super().__init__(host, port, token)
        if not (idle_timeout > 0 and call_timeout > 0):
            raise UsageError("idle_timeout and call_timeout must be above 0")
        self._pool = pool
        self._idle_timeout, self._call_timeout = idle_timeout, call_timeout
        self._sessions: dict[str, _Session] = {}

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._expiring = asyncio.create_task(self._expire())
        return self

    async def __aexit__(self, *error: object) -> None:
        self._expiring.cancel()
        await super().__aexit__()
        await asyncio.gather(*map(self._close, list(self._sessions)))

    def routes(self) -> Routes:
        methods = "reset", "step", "finish", "close"
        routes: Routes = {f"/v1/instances/{{key}}/{each}": functools.partial(self._answer, each) for each in methods}
        return routes | {"/v1/hello": self._hello}

    def refuse(self, status: int, message: str) -> Answer:
        return _error(status, message, "error" if status in (400, 408, 413) else "usage")

    async def _hello(self, post: Post) -> Answer:
        return 200, {"env": self._pool.name}

    async def _answer(self, method: str, post: Post, key: str) -> Answer:
        if method == "close":
            await self._close(key)
            return 200, {}
        call = post.read(_Call)
        session = self._sessions.setdefault(key, _Session()) if method == "reset" else self._sessions.get(key)
        if session is None:
            return _error(410, f"the instance expired after {self._idle_timeout:g} s idle, or the server restarted")
        if session.answer is None or call.call != session.call:
            if session.answer and (call.call < session.call or not session.answer.done()):
                return _error(409, f"call {call.call} is out of order: the instance is at call {session.call}")
            session.call, session.answer = call.call, asyncio.create_task(self._play(session, method, call))
        await asyncio.wait([answer := session.answer])
        return _error(410, "the instance was closed") if answer.cancelled() else answer.result()

    async def _play(self, session: _Session, method: str, call: _Call) -> Answer:
        ended = True
        try:
            if method == "reset":
                await session.release()
                session.instance = await session.lease.enter_async_context(self._pool.lease(call.seed))
            if session.instance is None:
                return _error(409, "the episode has ended: reset first")
            action = Action(str(call.action), str(call.reasoning), call.stop, call.tool_calls)
            action.said, action.usage = call.said, call.usage
            arguments = {"reset": (call.seed, call.options), "step": (action,), "finish": (call.end,)}[method]
            result: Step = await getattr(session.instance, method)(*arguments, self._call_timeout)
            ended = method == "finish" or result.terminated or result.truncated
            return 200, {name: getattr(result, name) for name in Step.__slots__}
        except (EnvError, UsageError) as error:
            status, answer = _error(500, str(error), getattr(error, "end", "usage"))
            return status, answer | {"crashed": isinstance(error, CrashError)}
        finally:
            session.used = time.monotonic()
            if ended:
                await session.release()

    async def _close(self, key: str) -> None:
        if session := self._sessions.pop(key, None):
            if session.answer:
                session.answer.cancel()
                await asyncio.wait([session.answer])
            if session.instance:  # Left in mid-episode, perhaps with much to release.
                session.instance.healthy = False
            await session.release()

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(min(self._idle_timeout / 4, 60))
            since = time.monotonic() - self._idle_timeout
            old = {key: each.answer for key, each in self._sessions.items() if each.used < since}
            await asyncio.gather(*(self._close(key) for key, answer in old.items() if answer and answer.done()))
            if not self._sessions:
                self._pool.close()


def _error(status: int, message: str, kind: str = "error") -> Answer:
    return status, {"kind": kind, "message": message}
