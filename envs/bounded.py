"""Runs a check of a model's answer where it cannot harm the run: an answer such as 9^9^9 never finishes computing."""

import contextlib
import functools
import os
import queue
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from .errors import EnvError
from .loading import format_error
from .processes import Forker, Worker, WorkerDiedError


def bounded(function: Callable[..., float], *arguments: Any, seconds: float = 5.0) -> float:
    """`function(*arguments)` in a worker process, or 0 if it needs over `seconds` of CPU time, however busy we are."""
    forker, idle = _workers(os.getpid())
    worker = idle.get()
    try:
        worker = worker or forker.fork()
        result = worker.call(function, arguments, seconds)
    except BaseException as error:
        idle.put(None)
        if worker:
            worker.close(0)
        if isinstance(error, WorkerDiedError) and error.status == -signal.SIGPROF:
            return 0.0
        raise
    idle.put(worker)
    return result


@functools.cache
def _workers(pid: int) -> tuple[Forker, queue.LifoQueue[Worker | None]]:
    idle: queue.LifoQueue[Worker | None] = queue.LifoQueue()
    for _ in range(min(os.cpu_count() or 1, 8)):
        idle.put(None)
    return Forker("the check of an answer", _serve), idle


def _serve(connection: Connection) -> None:
    with contextlib.suppress(EOFError):
        while request := connection.recv():
            function, arguments, seconds = request
            signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process, whatever that is doing.
            try:
                answer = function(*arguments)
            except Exception as error:
                answer = EnvError(f"the check of an answer failed\n{format_error(error)}")
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(answer)
