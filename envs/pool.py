"""The live instances of a run's environments. They are reused through `reset`; one that failed is replaced."""

import asyncio
import contextlib
import functools
import math
import random
import time
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from .errors import UsageError
from .generators import Habits
from .host import Host, LocalHost, check_methods
from .instance import CLOSE_TIMEOUT, Instance, Mailbox
from .loading import name_of, suggestion
from .sources import Source, resolve
from .tasks import load_tasks

Isolation = Literal["thread", "process", "ray"]


def _in_threads(source: Source) -> Callable[[], Host]:
    return functools.partial(LocalHost, source, Habits())


_ISOLATIONS: dict[str, Callable[[Source], Callable[[], Host]]] = {"thread": _in_threads}
"""For each `env_isolation`, how a source becomes a maker of hosts."""


@dataclass
class _Member:
    """One environment of a mixture."""

    name: str
    make_host: Callable[[], Host]
    weight: float = 1.0
    tasks: Sequence[Any] | None = None
    idle: list[Instance] = field(default_factory=list)


class EnvPool:
    """Lends instances of `env`, at most `max_envs` at a time. It serves one event loop at a time, and outlives it.

    `env` may be a mixture: a list of dicts with `env` and, optionally, `weight`, `env_args`, `tasks` and `name`.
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
        if not isinstance(env, list | tuple):
            env = [{"env": env, "env_args": env_args}]
        elif env_args or not env:
            raise UsageError("a mixture is a list of one or more environments, each with its own env_args")
        members = [_member(entry, isolation) for entry in env]
        names = [member.name for member in members]
        for index, member in enumerate(members):
            if names.count(member.name) > 1:
                member.name += f"#{index + 1}"
        if not any(member.weight for member in members):
            raise UsageError("a mixture needs an environment whose weight is above 0")
        self._open(members, max_envs)

    @classmethod
    def borrowing(cls, env: Any) -> Self:
        """A pool of one instance that stays its owner's: it is played, but never closed."""
        source = Source(name_of(env), lambda: env)
        check_methods(env, source.name)
        pool = cls.__new__(cls)
        pool._open([_Member(source.name, functools.partial(LocalHost, source, Habits(), env))], max_envs=1)
        return pool

    def _open(self, members: list[_Member], max_envs: int | None) -> None:
        self.name = " + ".join(member.name for member in members)
        self._members = members
        self._max_envs = max_envs or 2**31
        self._live: set[Instance] = set()
        self._mailbox: Mailbox | None = None
        self._slots = asyncio.Semaphore()
        weakref.finalize(self, _close_all, self._live)

    @contextlib.asynccontextmanager
    async def lease(self, seed: int | None = None) -> AsyncIterator[Instance]:
        """An instance for one episode. In a mixture, `seed` picks the environment, so a group shares it."""
        if self._mailbox is None or self._mailbox.loop is not asyncio.get_running_loop():
            self._mailbox, self._slots = Mailbox(), asyncio.Semaphore(self._max_envs)
        mailbox, member = self._mailbox, self._pick(seed)
        async with self._slots:
            instance = member.idle.pop() if member.idle else await self._start(member)
            instance.mailbox = mailbox
            try:
                yield instance
            finally:
                if instance.healthy and instance in self._live:
                    member.idle.append(instance)
                else:
                    await instance.aclose()
                    self._live.discard(instance)

    def _pick(self, seed: int | None) -> _Member:
        if len(self._members) == 1:
            return self._members[0]
        chance = random.Random(None if seed is None else f"mixture {seed}")
        return chance.choices(self._members, [member.weight for member in self._members])[0]

    async def _start(self, member: _Member) -> Instance:
        spare = next((other.idle for other in self._members if other.idle), None)
        replaced = spare.pop() if spare and len(self._live) >= self._max_envs else None
        if replaced:
            await replaced.aclose()
            self._live.discard(replaced)
        instance = Instance(member.name, member.make_host(), member.tasks)
        self._live.add(instance)
        return instance

    def close(self) -> None:
        """Close every instance, side by side. A later lease starts a new one."""
        for member in self._members:
            member.idle.clear()
        _close_all(self._live)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _close_all(live: set[Instance]) -> None:
    instances = list(live)
    live.clear()
    for instance in instances:
        instance.close()
    deadline = time.monotonic() + CLOSE_TIMEOUT
    for instance in instances:
        instance.wait_closed(deadline - time.monotonic())


def _member(entry: Any, isolation: Isolation) -> _Member:
    entry = entry if isinstance(entry, Mapping) else {"env": entry}
    keys = ("env", "weight", "env_args", "tasks", "name")
    for key in entry.keys() - keys:
        raise UsageError(f"unknown key {key!r} in a mixture{suggestion(key, keys)}")
    if entry.get("env") is None:
        raise UsageError("no environment is given: set env")
    weight = entry.get("weight", 1.0)
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise UsageError(f"a weight in a mixture must be a number of 0 or more, not {weight!r}")
    source = resolve(entry["env"], entry.get("env_args"))
    tasks = None if entry.get("tasks") is None else load_tasks(entry["tasks"])
    return _Member(entry.get("name") or source.name, _ISOLATIONS[isolation](source), weight, tasks)
