"""Checks a model's answer where it cannot harm the run: 9^9^9 never finishes, and a matrix can fill memory."""

import contextlib
import functools
import os
import queue
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ...support.errors import CrashError
from ...support.loading import format_error
from ...support.processes import Forker, Worker

_MEMORY = 256 << 20
"""Bytes that one check may add to its worker. A worker that has kept as many is replaced."""


def bounded(function: Callable[..., float], *arguments: Any, seconds: float = 5.0) -> float:
    """`function(*arguments)` in a worker process, or 0 if it needs over 256 MiB or `seconds` of CPU time.

    The clock would not do, as the result would then depend on how busy the machine is.
    """
    forker, idle = _workers(os.getpid())
    worker = idle.get()
    try:
        worker = worker or forker.fork()
        result, is_bloated = worker.call(function, arguments, seconds)
        if is_bloated:
            worker.close(0)
    except BaseException as error:
        idle.put(None)
        if worker:
            worker.close(0)
        ran_out = worker and worker.status in (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT)
        if ran_out and isinstance(error, CrashError):  # Of time, of stack, or of memory in compiled code.
            return 0.0
        raise
    idle.put(None if is_bloated else worker)
    return result


@functools.cache
def _workers(pid: int) -> tuple[Forker, queue.LifoQueue[Worker | None]]:
    idle: queue.LifoQueue[Worker | None] = queue.LifoQueue()
    for _ in range(min(os.cpu_count() or 1, 8)):
        idle.put(None)
    return Forker("the check of an answer", _serve), idle


def _serve(connection: Connection) -> None:
    import resource  # Here, as Windows has none.

    import psutil

    process, limits, first = psutil.Process(), resource.getrlimit(resource.RLIMIT_AS), 0
    with contextlib.suppress(EOFError):
        while request := connection.recv():
            function, arguments, seconds = request
            size = process.memory_info().vms
            first = first or size
            most = size + _MEMORY if limits[0] == resource.RLIM_INFINITY else min(size + _MEMORY, limits[0])
            resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
            signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process, whatever that is doing.
            try:
                result = function(*arguments)
            except MemoryError, RecursionError:
                result = 0.0
            except Exception as error:
                result = CrashError(f"the check of an answer failed\n{format_error(error)}")
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, limits)
            is_bloated = process.memory_info().vms > first + _MEMORY
            connection.send(result if isinstance(result, CrashError) else (result, is_bloated))
