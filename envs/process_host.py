"""`env_isolation = "process"`: each live environment in a process of its own."""

import contextlib
import functools
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from .contract import End, Step
from .generators import Habits
from .host import CLOSE_TIMEOUT, LocalHost, failure
from .processes import Forker, StopWorker, Worker
from .sources import Source


class ProcessHosts:
    """Makes the hosts of one source."""

    def __init__(self, source: Source) -> None:
        self._forker = Forker(source.name, functools.partial(_serve, source))

    def make(self) -> "ProcessHost":
        return ProcessHost(self._forker)

    def close(self) -> None:
        self._forker.close()


class ProcessHost:
    """Passes each call to a `LocalHost` in a worker process."""

    def __init__(self, forker: Forker) -> None:
        self._forker = forker
        self._worker: Worker | None = None
        self._closed = False

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        return self._call("reset", seed, options)

    def step(self, action: str) -> Step:
        return self._call("step", action)

    def finish(self, end: End) -> float:
        return self._call("finish", end)

    def close(self) -> None:
        self._closed = True
        if self._worker:
            self._worker.close(CLOSE_TIMEOUT - 1)

    def abort(self) -> None:
        if self._worker:
            self._worker.abort()

    def _call(self, *request: Any) -> Any:
        self._worker = self._worker or self._forker.fork()
        if self._closed:  # While it was being forked.
            self._worker.close(0)
        return self._worker.call(*request)


def _serve(source: Source, connection: Connection) -> None:
    host = LocalHost(source, Habits(seeds=False))
    with contextlib.suppress(StopWorker, EOFError, OSError):
        while request := connection.recv():
            try:
                answer = getattr(host, request[0])(*request[1:])
            except (Exception, SystemExit) as error:
                answer = failure(source.name, request[0], error)
            connection.send_bytes(pickled(answer))
    try:
        host.close()
    except Exception as error:
        print(failure(source.name, "close", error), f"(in process {os.getpid()})", file=sys.stderr)


def pickled(answer: Any) -> bytes:
    try:
        return cloudpickle.dumps(answer)
    except Exception:
        answer.info = _sendable(answer.info)
        return cloudpickle.dumps(answer)


def _sendable(value: Any) -> Any:
    """`value`, with whatever cannot leave this process, such as an open file, replaced by its `repr`."""
    if isinstance(value, dict):
        return {key: _sendable(item) for key, item in value.items()}
    try:
        cloudpickle.dumps(value)
    except Exception:
        return repr(value)
    return value
