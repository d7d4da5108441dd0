"""Where environments' coroutines and side jobs run. Every thread here is a daemon, so none can block exit."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Stopped(BaseException):
    """Raised inside a thread or a worker process whose call is no longer wanted, so that it can clean up."""


def interrupt(thread: threading.Thread) -> None:
    """Raise `Stopped` in a thread, as soon as it next runs Python code."""
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Stopped))


def in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Start a call on a new thread, with this one's context variables."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="turngym-job", daemon=True).start()
    return future


class _Executor(ThreadPoolExecutor):
    """For `asyncio.to_thread`, whose own executor lets only a few calls wait at once and joins them at exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return in_thread(function, *args, **kwargs)


_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _shared_loop() -> asyncio.AbstractEventLoop:
    """The loop of all async environments: they may share clients and locks, and cannot block their player."""
    if (loop := _loops.get(os.getpid())) is None:
        new = asyncio.new_event_loop()
        new.set_default_executor(_Executor())
        if (loop := _loops.setdefault(os.getpid(), new)) is new:
            threading.Thread(target=loop.run_forever, name="turngym-async", daemon=True).start()
        else:
            new.close()
    return loop


class Job:
    """Awaits `call()` on the shared loop, then calls `done(result, error)` there."""

    def __init__(self, call: Callable[[], Awaitable[Any]], done: Callable[[Any, BaseException | None], Any]) -> None:
        self._loop = _shared_loop()
        self._loop.call_soon_threadsafe(self._start, call, done)

    def _start(self, call: Callable[[], Awaitable[Any]], done: Callable[[Any, BaseException | None], Any]) -> None:
        async def run() -> None:
            try:
                result = await call()
            except BaseException as error:  # SystemExit too, which would stop the loop.
                done(None, error)
            else:
                done(result, None)

        self._task = self._loop.create_task(run())

    def cancel(self, seconds: float) -> bool:
        """Cancel the job. False if the loop is blocked for `seconds`; later jobs then get a new one."""
        answered = threading.Event()
        self._loop.call_soon_threadsafe(lambda: self._loop.call_soon(self._task.cancel))
        self._loop.call_soon_threadsafe(answered.set)
        if not answered.wait(seconds) and _loops.get(os.getpid()) is self._loop:
            _loops.pop(os.getpid(), None)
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


def allow_many_sockets() -> None:
    """Each episode in flight holds a connection, and a shell often allows only 256 or 1,024 open files."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 10240:
            resource.setrlimit(resource.RLIMIT_NOFILE, (10240 if hard < 0 else min(10240, hard), hard))
