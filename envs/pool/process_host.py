"""`env_isolation = "process"`: each live environment in a process of its own."""

import contextlib
import functools
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

from ..contract import Step
from ..sources import Source
from ..support.background import Stopped
from ..support.processes import Forker, Worker
from .host import CLOSE_TIMEOUT, SeededHost, failure


class ProcessHosts(Forker):
    """Makes the hosts of one source."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, functools.partial(_serve, source), source.preload)

    def make(self) -> ProcessHost:
        return ProcessHost(self)


class ProcessHost:
    """Passes each call to a `SeededHost` in a worker process."""

    def __init__(self, forker: Forker) -> None:
        self._forker = forker
        self._worker: Worker | None = None
        self._closed = False

    def call(self, method: str, *arguments: Any) -> Step:
        self._worker = self._worker or self._forker.fork()
        if self._closed:  # While it was being forked.
            self._worker.close(0)
        return self._worker.call(method, *arguments)

    def close(self) -> None:
        self._closed = True
        if self._worker:
            self._worker.close(CLOSE_TIMEOUT - 1)

    def abort(self) -> None:
        if self._worker:
            self._worker.abort()


def _serve(source: Source, connection: Connection) -> None:
    host = SeededHost(source)
    with contextlib.suppress(Stopped, EOFError, OSError):
        while request := connection.recv():
            connection.send_bytes(host.pickled_call(*request))
    try:
        host.close()
    except Exception as error:
        print(failure(source.name, "close", error), f"(in process {os.getpid()})", file=sys.stderr)
