"""One live environment on a thread of its own, awaited from an event loop. Every wait ends."""

import asyncio
import contextlib
import functools
import math
import queue
import threading
import time
import warnings
from collections.abc import Callable
from concurrent import futures
from typing import Any

from .background import Relay, Stopped, in_thread, interrupt
from .contract import End, Step
from .errors import EnvError, UsageError
from .host import CLOSE_TIMEOUT, Host, LocalHost, failure


class Mailbox:
    """Carries results from threads to one event loop: one wake-up for many results, one timer for all deadlines."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._relay = Relay(self.loop)
        self._deadlines: dict[asyncio.Future[Any], float] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def expect(self, timeout: float | None) -> asyncio.Future[Any]:
        """A future for the next result, which is a `TimeoutError` instance if none is posted in time."""
        future = self.loop.create_future()
        if timeout is not None:
            deadline = self._deadlines[future] = self.loop.time() + timeout
            if deadline < self._alarm_at:
                self._set_alarm(deadline)
        return future

    def post(self, future: asyncio.Future[Any], result: Any) -> None:
        """Deliver a result, from any thread."""
        self._relay.call(self._deliver, future, result)

    def _deliver(self, future: asyncio.Future[Any], result: Any) -> None:
        self._deadlines.pop(future, None)
        if not future.done():
            future.set_result(result)

    def _set_alarm(self, when: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at, self._alarm = when, self.loop.call_at(when, self._expire) if when < math.inf else None

    def _expire(self) -> None:
        now = self.loop.time()
        self._relay.flush()  # Results that came in time while the loop was busy still count.
        for future in [future for future, deadline in self._deadlines.items() if deadline <= now]:
            self._deliver(future, TimeoutError())
        self._set_alarm(min(self._deadlines.values(), default=math.inf))


class Instance:
    """A live environment, as `EnvPool.lease` lends it.

    Its methods raise `EnvError`, which costs the episode, or `UsageError`, which should stop the run. After either,
    or a cancelled call, the instance is no longer `healthy`.
    """

    mailbox: Mailbox

    def __init__(self, name: str, host: Host, own_task: Callable[[int | None], Any] | None = None) -> None:
        self.name = name
        self.task: Any = None
        """The task of the last reset. A member of a mixture may have its own."""
        self.healthy = True
        self._host = host
        self._own_task = own_task
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._busy = False
        self._closing = False
        self._stuck: UsageError | None = None
        self._clock: int | None = None
        self._close_once = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name=f"turngym-env {name}", daemon=True)
        self._thread.start()

    async def reset(self, seed: int | None, options: dict[str, Any] | None, timeout: float | None = None) -> Step:
        """Start an episode, constructing the environment first if this is its first."""
        if self._own_task:
            options = {**(options or {}), "task": self._own_task(seed)}
        self.task = (options or {}).get("task")
        return await self._call(self._host.reset, (seed, options), timeout)

    async def step(self, action: str, timeout: float | None = None) -> Step:
        return await self._call(self._host.step, (action,), timeout)

    async def finish(self, end: End, timeout: float | None = None) -> float:
        """The last reward of an episode that a budget ended: 0 unless the environment has a `finish` method."""
        return await self._call(self._host.finish, (end,), timeout)

    async def _call(self, method: Callable[..., Any], arguments: tuple[Any, ...], timeout: float | None) -> Any:
        if not self.healthy or self._closing:
            raise EnvError(f"{self.name}: this instance has failed or was closed")
        future = self.mailbox.expect(timeout)
        self.healthy, self._busy = False, True
        if isinstance(host := self._host, LocalHost) and host.steps_on_loop and method == host.step:
            host.start_step(arguments[0], functools.partial(self._answer, "step", future))
        else:
            self._calls.put((method, arguments, future))
        result = await future
        if not isinstance(result, Exception):
            self.healthy = True
            return result
        if not isinstance(result, TimeoutError):
            raise result
        await self.aclose()
        raise self._stuck or EnvError(f"{self.name}: {method.__name__} timed out after {timeout:g} s", "timeout")

    def _serve(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        with contextlib.suppress(Stopped):
            while call := self._calls.get():
                method, arguments, future = call
                try:
                    result = method(*arguments)
                except BaseException as error:
                    self._answer(method.__name__, future, None, error)
                else:
                    self._answer(method.__name__, future, result, None)
        self._close_host()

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
                self._calls.put(None)

    def wait_closed(self, timeout: float) -> bool:
        return self._closed.wait(max(timeout, 0))

    async def aclose(self) -> None:
        """Close the environment, and wait a limited time for that."""
        self.close()
        pause, deadline = 0.001, time.monotonic() + CLOSE_TIMEOUT
        while not self._closed.is_set() and time.monotonic() < deadline:
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)

    def _stop(self) -> None:
        try:
            self._host.abort()
            if isinstance(self._host, LocalHost):  # Any other host's thread only waits, and `abort` has woken it.
                self._interrupt()
        except UsageError as error:
            self._stuck = error
        self._calls.put(None)
        if self._busy:
            # Its own thread may never get there. `close` may wait for the stuck call in turn, so it gets little time.
            futures.wait([in_thread(self._close_host)], 1)
            self._closed.set()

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
                self._closed.set()
