"""The environments of a run, each with its weight and perhaps tasks of its own. Most runs have one."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .contract import FIRST_EVALUATION_SEED
from .errors import UsageError
from .loading import suggestion
from .sources import Source, resolve
from .task_env import one_turn
from .tasks import hold_out, load_tasks

_KEYS = "env", "env_args", "weight", "name", "tasks", "eval_tasks", "reward"
_MOST_CHECKED = 100_000
"""Rows. Of more, an even sample is checked, so that a run starts within seconds."""


@dataclass(eq=False)
class Member:
    name: str
    source: Source
    weight: float
    tasks: Sequence[Any] = ()
    eval_tasks: Sequence[Any] = ()

    def own_task(self, seed: int | None) -> Any:
        evaluates = (seed or 0) >= FIRST_EVALUATION_SEED and self.eval_tasks
        return random.Random(seed).choice(self.eval_tasks if evaluates else self.tasks)

    def check(self, tasks: Sequence[Any]) -> None:
        """Refuse now a row that would stop the run when its turn came."""
        if self.source.check_task is None:
            return
        for at in range(0, len(tasks), len(tasks) // _MOST_CHECKED + 1):
            try:
                self.source.check_task(tasks[at])
            except UsageError as error:
                raise UsageError(f"row {at + 1} of the tasks: {error}") from None


def read_members(env: Any, env_args: Mapping[str, Any] | None) -> list[Member]:
    """Of one environment, or of a list of them. Each entry of that may be a dict with `_KEYS`."""
    if not isinstance(env, list | tuple):
        return [_member({"env": env, "env_args": env_args})]
    if env_args or not env:
        raise UsageError("a mixture is a list of one or more environments, each with its own env_args")
    members = [_member(entry if isinstance(entry, Mapping) else {"env": entry}) for entry in env]
    if not any(member.weight for member in members):
        raise UsageError("a mixture needs an environment whose weight is above 0")
    names = [member.name for member in members]
    for number, member in enumerate(members, 1):
        if names.count(member.name) > 1:
            member.name += f"#{number}"
    return members


def pick(members: Sequence[Member], seed: int | None) -> Member:
    """By weight. The seed decides, so a group shares its environment."""
    if len(members) == 1:
        return members[0]
    chance = random.Random(None if seed is None else f"mixture {seed}")
    return chance.choices(members, [member.weight for member in members])[0]


def _member(entry: Mapping[str, Any]) -> Member:
    for key in entry.keys() - _KEYS:
        raise UsageError(f"unknown key {key!r} in a mixture{suggestion(key, _KEYS)}")
    env, reward, weight = entry.get("env"), entry.get("reward"), entry.get("weight", 1.0)
    if (env is None) == (reward is None):
        raise UsageError("set env, or else tasks and reward")
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise UsageError(f"a weight in a mixture must be a number of 0 or more, not {weight!r}")
    source = resolve(one_turn(reward) if env is None else env, entry.get("env_args"))
    member = Member(entry.get("name") or source.name, source, weight)
    if entry.get("tasks") is not None:
        member.check(tasks := load_tasks(entry["tasks"]))
        if entry.get("eval_tasks") is None:
            member.tasks, member.eval_tasks = hold_out(tasks, 0.05)
        else:
            member.tasks, member.eval_tasks = tasks, load_tasks(entry["eval_tasks"])
            member.check(member.eval_tasks)
    return member
