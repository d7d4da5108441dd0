"""The live instances of a run's environments. They are reused through `reset`; one that failed is replaced."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Literal, Self

from ..mixture import Member, pick, read_members
from ..sources import Source
from ..support.errors import UsageError
from ..support.loading import name_of
from .host import CLOSE_TIMEOUT, Hosts, check_methods
from .instance import Instance
from .mailbox import Mailbox
from .process_host import ProcessHosts
from .ray_host import RayHosts
from .thread_host import ThreadHosts

Isolation = Literal["thread", "process", "ray"]

_ISOLATIONS: dict[str, Callable[[Source], Hosts]] = {"thread": ThreadHosts, "process": ProcessHosts, "ray": RayHosts}


class EnvPool(contextlib.AbstractContextManager["EnvPool"]):
    """Lends instances of `env`, at most `max_envs` at a time. It serves one event loop at a time, and outlives it.

    `env` may be a mixture: a list of dicts with `env` (or `reward`) and, optionally, `env_args`, `weight`, `name`,
    `tasks` and `eval_tasks`.
    """

    def __init__(
        self,
        env: Any,
        env_args: Mapping[str, Any] | None = None,
        isolation: Isolation = "thread",
        max_envs: int | None = None,
    ) -> None:
        if isolation not in _ISOLATIONS:
            raise UsageError(f"env_isolation must be one of {', '.join(_ISOLATIONS)}, not {isolation!r}")
        if max_envs is not None and max_envs < 1:
            raise UsageError(f"max_envs must be at least 1, not {max_envs}")
        self.members = read_members(env, env_args)
        self.name = " + ".join(member.name for member in self.members)
        self._hosts = {member: _ISOLATIONS[isolation](member.source) for member in self.members}
        self._idle: dict[Member, list[Instance]] = {member: [] for member in self.members}
        self._live: set[Instance] = set()
        self._max_envs = max_envs or 2**31
        self._mailbox: Mailbox | None = None
        weakref.finalize(self, _close_all, self._live, self._hosts)

    @classmethod
    def borrowing(cls, env: Any) -> Self:
        """A pool of one instance that stays its owner's: it is played, but never closed."""
        check_methods(env, name_of(env))
        return cls(Source(name_of(env), lambda: env, borrowed=True), max_envs=1)

    def check_tasks(self, tasks: Sequence[Any]) -> None:
        """Refuse now a row that would stop the run when its turn came."""
        for member in self.members:
            if not member.tasks:
                member.check(tasks)

    @contextlib.asynccontextmanager
    async def lease(self, seed: int | None = None) -> AsyncIterator[Instance]:
        """An instance for one episode. In a mixture, `seed` picks the environment."""
        if self._mailbox is None or self._mailbox.loop is not asyncio.get_running_loop():
            self._mailbox, self._slots = Mailbox(), asyncio.Semaphore(self._max_envs)
        mailbox, idle = self._mailbox, self._idle[member := pick(self.members, seed)]
        async with self._slots:
            instance = idle.pop() if idle else await self._start(member, mailbox)
            instance.mailbox = mailbox
            try:
                yield instance
            finally:
                if instance.healthy and instance in self._live:
                    idle.append(instance)
                else:
                    await self._retire(instance)

    async def _start(self, member: Member, mailbox: Mailbox) -> Instance:
        if len(self._live) >= self._max_envs and (spare := next(filter(None, self._idle.values()), None)):
            await self._retire(spare.pop())
        self._live.add(instance := Instance(member, self._hosts[member].make(), mailbox))
        return instance

    async def _retire(self, instance: Instance) -> None:
        await instance.aclose()
        self._live.discard(instance)

    def close(self) -> None:
        """Close every instance, side by side. A later lease starts a new one."""
        for idle in self._idle.values():
            idle.clear()
        _close_all(self._live, self._hosts)

    def __exit__(self, *error: object) -> None:
        self.close()


def _close_all(live: set[Instance], hosts: Mapping[Member, Hosts]) -> None:
    instances = list(live)
    live.clear()
    for instance in instances:
        instance.close()
    deadline = time.monotonic() + CLOSE_TIMEOUT
    for instance in instances:
        instance.closed.wait(max(deadline - time.monotonic(), 0))
    for each in hosts.values():
        each.close()
