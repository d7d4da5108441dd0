"""One live environment on a thread of its own, awaited from an event loop. Every wait ends."""

import asyncio
import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Coroutine
from concurrent import futures
from typing import Any

from ..contract import End, Step
from ..mixture import Member
from ..support.background import Stopped, in_thread, interrupt
from ..support.errors import CrashError, EnvError, UsageError
from ..support.redaction import hide
from .host import CLOSE_TIMEOUT, Host, failure
from .mailbox import Inbox, Mailbox
from .thread_host import ThreadHost

Pending = Coroutine[Any, Any, Step]


class Instance:
    """A live environment, as `EnvPool.lease` lends it.

    Its methods raise `EnvError`, which costs the episode, or `UsageError`, which should stop the run. After either,
    or a cancelled call, the instance is no longer `healthy`.
    """

    def __init__(self, member: Member, host: Host, mailbox: Mailbox) -> None:
        self.name, self.mailbox = member.name, mailbox
        self.task: Any = None
        """The task of the last reset. A member of a mixture may have its own."""
        self.healthy = True
        self._member, self._host = member, host
        self._local = host if isinstance(host, ThreadHost) else None
        self._inbox = Inbox()
        self._busy = False
        self._closing = False
        self._stuck: UsageError | None = None
        self._clock: int | None = None
        self._close_once = threading.Lock()
        self.closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name=f"turngym-env {self.name}", daemon=True)
        self._thread.start()

    def reset(self, seed: int | None, options: dict[str, Any] | None, timeout: float | None = None) -> Pending:
        """Start an episode, constructing the environment first if this is its first."""
        if self._member.tasks:
            options = {**(options or {}), "task": self._member.own_task(seed)}
        self.task = (options or {}).get("task")
        return self._call("reset", (seed, options), timeout)

    def step(self, action: str, timeout: float | None = None) -> Pending:
        return self._call("step", (action,), timeout)

    def finish(self, end: End, timeout: float | None = None) -> Pending:
        """The last reward of an episode that a budget ended: 0 unless the environment has a `finish` method."""
        return self._call("finish", (end,), timeout)

    async def _call(self, method: str, arguments: tuple[Any, ...], timeout: float | None) -> Step:
        if not self.healthy or self._closing:
            raise EnvError(f"{self.name}: this instance has failed or was closed")
        future = self.mailbox.expect(timeout)
        self.healthy, self._busy = False, True
        if method == "step" and self._local and self._local.steps_on_loop:
            self._local.start_step(arguments[0], functools.partial(self._answer, method, future))
        else:
            self.mailbox.send(self._inbox, (method, arguments, future))
        result = await future
        if type(result) is Step:
            self.healthy = True
            result.observation = hide(result.observation)
            for key in ("system", "tools"):  # The model is shown these too.
                if key in result.info:
                    result.info[key] = hide(result.info[key])
            return result
        if not isinstance(result, TimeoutError):
            raise result
        await self.aclose()
        raise self._stuck or CrashError(f"{self.name}: {method} timed out after {timeout:g} s", "timeout")

    def _serve(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        with contextlib.suppress(Stopped):
            while call := self._inbox.get():
                self.mailbox.woken(self._inbox)
                self._run(*call)
        self._inbox.deserted = True
        self.mailbox.woken(self._inbox)
        self._close_host()

    def _run(self, method: str, arguments: tuple[Any, ...], future: asyncio.Future[Any]) -> None:
        try:
            if self._closing:  # The call was given up before its thread woke.
                raise Stopped
            result = self._host.call(method, *arguments)
        except BaseException as error:
            self._answer(method, future, None, error)
        else:
            self._answer(method, future, result, None)

    def _answer(self, method: str, future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
        self._busy = False
        self.mailbox.post(future, result if error is None else failure(self.name, method, error))

    def close(self) -> None:
        """Begin to close the environment, stopping any call in progress. Returns at once."""
        if not self._closing:
            self._closing = True
            if self._busy:
                in_thread(self._stop)
            else:
                self.mailbox.send(self._inbox, None)

    async def aclose(self) -> None:
        """Close the environment, and wait a limited time for that."""
        self.close()
        await asyncio.wrap_future(in_thread(self.closed.wait, CLOSE_TIMEOUT))

    def _stop(self) -> None:
        try:
            self._host.abort()
            if self._local and self._local.in_this_process:  # Otherwise the thread only waits, and was woken.
                self._interrupt()
        except UsageError as error:
            self._stuck = error
        self._inbox.put(None)
        if self._busy:
            # Its own thread may never get there. `close` may wait for the stuck call in turn, so it gets little time.
            futures.wait([in_thread(self._close_host)], 1)
            self.closed.set()

    def _interrupt(self) -> None:
        """Raise an exception in the call in progress. A thread that only waits is abandoned: it does no harm."""
        for _ in range(20):
            used = self._cpu_time()
            time.sleep(0.02)
            if self._busy:
                interrupt(self._thread)
                time.sleep(0.12)
            if not self._busy or self._cpu_time() - used < 0.002:
                return
        raise UsageError(
            f"{self.name} keeps computing after its timeout and its thread cannot be stopped, which would slow the "
            "whole run. Set env_isolation = 'process'"
        )

    def _cpu_time(self) -> float:
        try:
            return 0.0 if self._clock is None else time.clock_gettime(self._clock)
        except OSError:  # The thread has ended.
            return 0.0

    def _close_host(self) -> None:
        if self._close_once.acquire(blocking=False):
            try:
                self._host.close()
            except BaseException as error:
                warnings.warn(str(failure(self.name, "close", error)), stacklevel=1)
            finally:
                self.closed.set()
