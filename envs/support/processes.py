"""Processes that can be killed, forked in milliseconds from a clean helper that has done the importing once.

The player itself is never forked: it has threads, and perhaps a GPU. Each worker leads a process group, so whatever it
starts dies with it, and the helper ends every group when its player goes away, however that happens.
"""

import contextlib
import gc
import importlib.machinery
import importlib.util
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, Self

import numpy as np

from .background import Stopped, allow_many_sockets, in_thread
from .errors import CrashError, UsageError
from .loading import format_error, own_modules
from .signatures import pickled, recipe_of

_GRACE = 1.0
"""Seconds that a worker has to clean up, once it is told to stop."""
_lasting: dict[Any, Any] = {}


class Forker:
    """Starts workers that each run `serve(connection)`. `preload()` runs once, before any is forked."""

    def __init__(
        self, name: str, serve: Callable[[Connection], None], preload: Callable[[], Any] | None = None
    ) -> None:
        if not hasattr(os, "fork"):
            raise UsageError(f"{name} needs processes of its own, which need Linux or macOS")
        self.name, self._serve = name, recipe_of(name, (serve, preload))
        self._lock = threading.RLock()
        self._helper: subprocess.Popen[bytes] | None = None

    def lasting(self) -> Self:
        """This forker, or the last one that was asked, if a new helper would do just what that one's has done.

        Its users do not close it. It ends with the program, or once another has taken its place and none holds it.
        """
        edited = [(file, os.stat(file).st_mtime_ns) for file in own_modules() if os.path.exists(file)]
        key = os.getpid(), self.name, self._serve, os.getcwd(), *sys.path, *os.environ.items(), *edited
        if key not in _lasting:
            _lasting.clear()
        return _lasting.setdefault(key, self)

    def fork(self) -> Worker:
        ours, theirs = Pipe()
        with theirs, self._lock:
            try:
                if self._helper is None or self._helper.poll() is not None:
                    self._start_helper()
                self._control.send(None)
                send_handle(self._control, theirs.fileno(), None)
                os.set_blocking(self._control.fileno(), True)  # `socket.setdefaulttimeout` makes that call undo it.
                return Worker(self, self._control.recv(), ours)
            except BaseException:
                self.close()  # Half an exchange would put every later answer out of step.
                raise

    def reap(self, pid: int) -> int | None:
        """Kill a worker's group, and return how the worker ended."""
        with self._lock:
            try:
                self._control.send(pid)
                return self._control.recv()
            except EOFError, OSError:
                return None

    def close(self) -> None:
        with self._lock:
            if self._helper is not None:
                self._control.close()
                self._helper.wait()
                self._helper = None

    def _start_helper(self) -> None:
        allow_many_sockets()
        self._control, theirs = Pipe()
        start = (
            f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _run_helper as run; run({theirs.fileno()})"
        )
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-c", start, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the player, which then closes its environments in order.
                env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ},
            )
        in_thread(self._helper.wait)  # A forker that is dropped hangs up, and that ends its helper too.
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
        self._control.send((files, self._serve))
        if error := self._control.recv():
            raise UsageError(f"{self.name} cannot be loaded in another process:\n{error}")


class Worker:
    """The player's end of one forked process."""

    def __init__(self, forker: Forker, pid: int, connection: Connection) -> None:
        self._forker, self._pid, self._connection = forker, pid, connection
        self._calling = threading.Lock()
        self._reaping = threading.Lock()
        self.status: int | None = None
        """Once it has ended: its exit code, or minus its signal."""
        self.alive = True

    def call(self, *request: Any) -> Any:
        """Send a request and wait for the answer, which is raised if it is an exception."""
        with self._calling:
            try:
                self._connection.send_bytes(pickled(request))
                answer = self._connection.recv()
            except EOFError, OSError:
                self._kill()
                status = self.status or 0
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with code {status}"
                raise CrashError(f"{self._forker.name}: its process {how}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def abort(self) -> None:
        """End the call in progress, and the process with it."""
        with self._reaping, contextlib.suppress(ProcessLookupError):
            if self.alive:
                os.kill(self._pid, signal.SIGTERM)
        if self._calling.acquire(timeout=_GRACE):
            self._calling.release()
        self._kill()

    def close(self, seconds: float) -> None:
        """Ask the worker to end, and kill it after `seconds`."""
        if self.alive:
            with contextlib.suppress(OSError):
                self._connection.send(None)
                self._connection.poll(seconds)
        self._kill()
        with self._calling:
            self._connection.close()

    def _kill(self) -> None:
        with self._reaping:
            if self.alive:
                self.alive, self.status = False, self._forker.reap(self._pid)


class _PlayersModules:
    """Finds the modules that the player loaded from files outside `sys.path`."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if file := self._files.get(name):
            return importlib.util.spec_from_file_location(name, file)
        holds_one = any(file and other.startswith(f"{name}.") for other, file in self._files.items())
        return importlib.machinery.ModuleSpec(name, None, is_package=True) if holds_one else None


def _run_helper(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    control = Connection(descriptor)
    files, recipe = control.recv()
    sys.meta_path.append(_PlayersModules(files))
    try:
        serve, preload = pickle.loads(recipe)
        if preload:
            preload()
    except BaseException as error:
        control.send(format_error(error))
        os._exit(1)
    control.send(None)
    gc.freeze()  # Or each worker's collector would copy the pages that they all share.
    workers: set[int] = set()
    with contextlib.suppress(EOFError, OSError):
        while True:
            if pid := control.recv():
                control.send(_reap(pid) if pid in workers else None)
                workers.discard(pid)
                continue
            descriptor = recv_handle(control)
            os.set_blocking(control.fileno(), True)
            _flush()
            if not (pid := os.fork()):
                control.close()
                _run_worker(serve, descriptor)
            os.setpgid(pid, pid)
            os.close(descriptor)
            workers.add(pid)
            control.send(pid)
    for pid in workers:
        os.kill(pid, signal.SIGTERM)
    time.sleep(_GRACE if workers else 0)
    for pid in workers:
        _reap(pid)
    os._exit(0)


def _reap(pid: int) -> int:
    # Workers are waited for only here, so until now the number cannot have passed to another process.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _run_worker(serve: Callable[[Connection], None], descriptor: int) -> None:
    def stop(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Stopped

    status = 1
    try:
        signal.signal(signal.SIGTERM, stop)
        os.set_inheritable(descriptor, False)
        random.seed()
        np.random.seed()
        connection = Connection(descriptor)  # Open until the exit: the player takes its closing for the end.
        serve(connection)
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)


def _flush() -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
