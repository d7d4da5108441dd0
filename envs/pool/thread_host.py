"""`env_isolation = "thread"`: environments in this process, until one turns out to seed a global generator.

Threads share those generators, so such an environment's episodes would get one another's draws. Its call is stopped
just before the seeding, and the episode so far is played again in a process of its own, as are all later episodes.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

from ..contract import Step
from ..seeding import PrivateGenerators, look_out, watch
from ..sources import Source
from ..support.background import Job, Stopped, in_thread
from ..support.errors import EnvError, UsageError
from .host import Host, LocalHost, SeededHost
from .process_host import ProcessHosts


class ThreadHosts:
    """Makes the hosts of one source."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.seeded: str | None = "random" if source.seeds_globally else None
        """The library whose generator an instance has seeded."""
        self.seeded_unnoticed = look_out()
        self._make_apart: Callable[[], Host] | None = None
        self._lock = threading.Lock()

    def make(self) -> ThreadHost:
        return ThreadHost(self)

    def make_apart(self) -> Host:
        """A host whose global generators are its own."""
        with self._lock:
            make = self._make_apart = self._make_apart or self._way_apart()
        return make()

    def close(self) -> None:
        self._make_apart = None  # Its helper stays for the next pool, which need not wait for the imports again.

    def _way_apart(self) -> Callable[[], Host]:
        source, processes = self.source, None
        if not source.borrowed:
            with contextlib.suppress(UsageError):  # It cannot be pickled, or this system cannot fork.
                processes = ProcessHosts(source).lasting()
        if source.preload is None:  # A suite's users cannot change how it draws.
            way = "each instance has a process of its own" if processes else "its instances take turns"
            warnings.warn(
                f"{source.name} seeds the global generator of {self.seeded}, so {way}. "
                "To play side by side in threads, draw from self.np_random",
                stacklevel=1,
            )
        return processes.make if processes else lambda: _TurnTakingHost(source)


class ThreadHost:
    """A `LocalHost` that is watched, and that is replaced once its source is known to seed."""

    def __init__(self, hosts: ThreadHosts) -> None:
        self._hosts = hosts
        self._local = LocalHost(hosts.source)
        self._host: Host = self._local
        self._played: list[tuple[str, tuple[Any, ...], Any]] = []
        """The episode's calls so far, each with its arguments and outcome."""
        self._seeded = False
        self._closed = False
        self.steps_on_loop = False

    @property
    def in_this_process(self) -> bool:
        return isinstance(self._host, LocalHost)

    def call(self, method: str, *arguments: Any) -> Step:
        if self._host is not self._local:
            return self._host.call(method, *arguments)
        if method == "reset":
            self._played.clear()
            if self._hosts.seeded:
                return self._move(method, arguments)
            watch(None)  # What a constructor seeds decides no episode.
            self._local.build()
            watch(self._notice)
        try:
            step = self._local.call(method, *arguments)
        except BaseException:
            if not self._must_move():
                raise
        else:
            if not self._must_move():  # The environment may have caught what `_notice` raised.
                self._played.append((method, arguments, _outcome(step)))
                self.steps_on_loop = self._local.is_async
                return step
        return self._move(method, arguments)

    def start_step(self, action: str, done: Callable[[Any, BaseException | None], Any]) -> None:
        """Play a step that `steps_on_loop`, without the detour through a thread."""

        def finished(step: Any, error: BaseException | None) -> None:
            if self._must_move():
                moved = in_thread(self._move, "step", (action,))
                moved.add_done_callback(lambda _: done(moved.exception() or moved.result(), moved.exception()))
            else:
                self._played.append(("step", (action,), step and _outcome(step)))
                done(step, error)

        async def step() -> Step:
            watch(self._notice)
            return await self._local.async_step(action)

        self._local.job = Job(step, finished)

    def close(self) -> None:
        self._closed = True
        self._host.close()

    def abort(self) -> None:
        self._host.abort()

    def _must_move(self) -> bool:
        seeded = None if self._closed else self._hosts.seeded_unnoticed()
        self._hosts.seeded = self._hosts.seeded or seeded
        return self._seeded or bool(seeded)

    def _notice(self, library: str) -> None:
        if not self._seeded:  # Only once, or an environment that catches everything and tries again would never end.
            self._seeded, self._hosts.seeded = True, library
            raise Stopped

    def _move(self, method: str, arguments: tuple[Any, ...]) -> Step:
        """Make a call in a host apart, after bringing that to the same point of the episode."""
        watch(None)
        self.steps_on_loop = False
        with contextlib.suppress(Exception):  # It was stopped halfway through a call.
            self._local.close()
        self._host = self._hosts.make_apart()
        if self._closed:
            raise Stopped
        for earlier, given, outcome in self._played:
            if _outcome(self._host.call(earlier, *given)) != outcome:
                raise EnvError(
                    f"{self._hosts.source.name} seeded a global generator in mid-episode, and went another way when "
                    "the episode was played again with generators of its own"
                )
        return self._host.call(method, *arguments)


def _outcome(step: Step) -> tuple[Any, ...]:
    return step.observation, step.reward, step.terminated, step.truncated


class _TurnTakingHost(SeededHost):
    """For an environment that cannot leave this process: one call at a time has the generators."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._generators = PrivateGenerators()

    def call(self, method: str, *arguments: Any) -> Step:
        with self._generators.turn():
            return super().call(method, *arguments)

    def abort(self) -> None:
        super().abort()
        if self._generators.end_turn():
            raise UsageError(
                f"{self.source.name} timed out while it had the global generators, which held up every other episode. "
                "Draw from self.np_random, or make it an environment that env_isolation = 'process' can run"
            )
