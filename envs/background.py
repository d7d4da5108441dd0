"""Where environments' coroutines and side jobs run. Every thread here is a daemon, so none can block exit."""

import asyncio
import contextlib
import ctypes
import inspect
import os
import queue
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Stopped(BaseException):
    """Raised inside a thread whose call is no longer wanted."""


def interrupt(thread: threading.Thread) -> None:
    """Raise `Stopped` in a thread, as soon as it next runs Python code."""
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Stopped))


def in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Start a call on a new thread."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="turngym-job", daemon=True).start()
    return future


class _Executor(ThreadPoolExecutor):
    """For `asyncio.to_thread`, whose own executor lets only a few calls wait at once and joins them at exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return in_thread(function, *args, **kwargs)


class Relay:
    """Runs calls on an event loop for other threads, in order, waking it once for as many as have piled up."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._calls: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()
        self._woken = False

    def call(self, function: Callable[..., Any], *args: Any) -> None:
        self._calls.append((function, args))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
                self.loop.call_soon_threadsafe(self.flush)

    def flush(self) -> None:
        self._woken = False
        while self._calls:
            function, args = self._calls.popleft()
            function(*args)


_relays: dict[int, Relay] = {}


def _shared() -> Relay:
    """To the loop of all async environments: they may share clients and locks, and cannot block their player."""
    if (relay := _relays.get(os.getpid())) is None:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_Executor())
        relay = _relays.setdefault(os.getpid(), Relay(loop))
        if relay.loop is loop:
            threading.Thread(target=loop.run_forever, name="turngym-async", daemon=True).start()
        else:
            loop.close()
    return relay


class Job:
    """Awaits `call()` on the shared loop, then calls `done(result, error)` there."""

    def __init__(self, call: Callable[[], Awaitable[Any]], done: Callable[[Any, BaseException | None], Any]) -> None:
        self._relay = _shared()
        self._relay.call(self._start, call, done)

    def _start(self, call: Callable[[], Awaitable[Any]], done: Callable[[Any, BaseException | None], Any]) -> None:
        async def run() -> None:
            try:
                result = await call()
            except BaseException as error:  # SystemExit too, which would stop the loop.
                done(None, error)
            else:
                done(result, None)

        self._task = self._relay.loop.create_task(run())

    def cancel(self, seconds: float) -> bool:
        """Cancel the job. False if the loop is blocked for `seconds`; later jobs then get a new one."""
        answered = threading.Event()
        self._relay.call(lambda: self._relay.loop.call_soon(self._task.cancel))
        self._relay.call(answered.set)
        if not answered.wait(seconds) and _relays.get(os.getpid()) is self._relay:
            _relays.pop(os.getpid(), None)
        return answered.is_set()


def settle(result: Any, started: Callable[[Job], Any] = id) -> Any:
    """The result of a call that may have been to an `async def`, whose job is shown to `started`."""
    if not inspect.isawaitable(result):
        return result
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    started(Job(lambda: result, lambda *done: outcome.put(done)))
    value, error = outcome.get()
    if error is not None:
        raise error
    return value
