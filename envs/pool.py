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

from .contract import FIRST_EVALUATION_SEED
from .errors import UsageError
from .host import CLOSE_TIMEOUT, Hosts, LocalHosts, check_methods
from .instance import Instance
from .loading import name_of, suggestion
from .mailbox import Mailbox
from .process_host import ProcessHosts
from .ray_host import RayHosts
from .sources import Source, resolve
from .task_env import one_turn
from .tasks import hold_out, load_tasks

Isolation = Literal["thread", "process", "ray"]


_ISOLATIONS: dict[str, Callable[[Source], Hosts]] = {"thread": LocalHosts, "process": ProcessHosts, "ray": RayHosts}
_MOST_CHECKED = 100_000
"""Rows. Of more, an even sample is checked, so that a run starts within seconds."""


@dataclass
class _Member:
    """One environment of a mixture."""

    name: str
    source: Source
    hosts: Hosts
    weight: float = 1.0
    own_task: Callable[[int | None], Any] | None = None
    idle: list[Instance] = field(default_factory=list)


class EnvPool:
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
        pool._open([_Member(source.name, source, LocalHosts(source, env))], max_envs=1)
        return pool

    def _open(self, members: list[_Member], max_envs: int | None) -> None:
        self.name = " + ".join(member.name for member in members)
        self._members = members
        self._max_envs = max_envs or 2**31
        self._live: set[Instance] = set()
        self._mailbox: Mailbox | None = None
        self._slots = asyncio.Semaphore()
        weakref.finalize(self, _close_all, self._live, members)

    def check_tasks(self, tasks: Sequence[Any]) -> None:
        """Refuse now a row that would stop the run when its turn came."""
        for member in self._members:
            if member.own_task is None:
                _check_tasks(member.source, tasks)

    @contextlib.asynccontextmanager
    async def lease(self, seed: int | None = None) -> AsyncIterator[Instance]:
        """An instance for one episode. In a mixture, `seed` picks the environment, so a group shares it."""
        if self._mailbox is None or self._mailbox.loop is not asyncio.get_running_loop():
            self._mailbox, self._slots = Mailbox(), asyncio.Semaphore(self._max_envs)
        mailbox, member = self._mailbox, self._pick(seed)
        async with self._slots:
            instance = member.idle.pop() if member.idle else await self._start(member, mailbox)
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

    async def _start(self, member: _Member, mailbox: Mailbox) -> Instance:
        spare = next((other.idle for other in self._members if other.idle), None)
        replaced = spare.pop() if spare and len(self._live) >= self._max_envs else None
        if replaced:
            await replaced.aclose()
            self._live.discard(replaced)
        instance = Instance(member.name, member.hosts.make(), mailbox, member.own_task)
        self._live.add(instance)
        return instance

    def close(self) -> None:
        """Close every instance, side by side. A later lease starts a new one."""
        _close_all(self._live, self._members)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _close_all(live: set[Instance], members: list[_Member]) -> None:
    instances = list(live)
    live.clear()
    for instance in instances:
        instance.close()
    deadline = time.monotonic() + CLOSE_TIMEOUT
    for instance in instances:
        instance.wait_closed(deadline - time.monotonic())
    for member in members:
        member.idle.clear()
        member.hosts.close()


def _member(entry: Any, isolation: Isolation) -> _Member:
    entry = entry if isinstance(entry, Mapping) else {"env": entry}
    keys = ("env", "env_args", "weight", "name", "tasks", "eval_tasks", "reward")
    for key in entry.keys() - keys:
        raise UsageError(f"unknown key {key!r} in a mixture{suggestion(key, keys)}")
    env, reward, weight = entry.get("env"), entry.get("reward"), entry.get("weight", 1.0)
    if (env is None) == (reward is None):
        raise UsageError("set env, or else tasks and reward")
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise UsageError(f"a weight in a mixture must be a number of 0 or more, not {weight!r}")
    source = resolve(one_turn(reward) if env is None else env, entry.get("env_args"))
    member = _Member(entry.get("name") or source.name, source, _ISOLATIONS[isolation](source), weight)
    if entry.get("tasks") is not None:
        tasks, held = load_tasks(entry["tasks"]), entry.get("eval_tasks")
        rows = hold_out(tasks, 0.05) if held is None else (tasks, load_tasks(held))
        _check_tasks(source, tasks)
        _check_tasks(source, () if held is None else rows[1])
        member.own_task = functools.partial(_own_task, *rows)
    return member


def _check_tasks(source: Source, tasks: Sequence[Any]) -> None:
    if source.check_task is None:
        return
    for at in range(0, len(tasks), len(tasks) // _MOST_CHECKED + 1):
        try:
            source.check_task(tasks[at])
        except UsageError as error:
            raise UsageError(f"row {at + 1} of the tasks: {error}") from None


def _own_task(training: Sequence[Any], held: Sequence[Any], seed: int | None) -> Any:
    return random.Random(seed).choice(held if (seed or 0) >= FIRST_EVALUATION_SEED and len(held) else training)
