"""The environments of a run, each with its weight and perhaps tasks of its own. Most runs have one."""

import functools
import math
import operator
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .contract import FIRST_EVALUATION_SEED
from .sources import Source, resolve
from .support.errors import UsageError
from .support.loading import suggestion
from .tasks.files.columns import Columns
from .tasks.files.reading import load_tasks
from .tasks.holdout import TaskSet, divide, new_split
from .tasks.task_env import one_turn

_KEYS = "env", "env_args", "weight", "name", "tasks", "eval_tasks", "reward"
_MOST_CHECKED = 100_000
"""Rows. Of more, an even sample is checked, so that a run starts within seconds."""


@dataclass(eq=False)
class Member:
    name: str
    source: Source
    weight: float
    tasks: TaskSet | None = None

    @property
    def can_evaluate(self) -> bool:
        """A member with too few rows to hold any out is left out of evaluations."""
        return bool(self.weight and (self.tasks is None or self.tasks.evaluation))

    def own_task(self, seed: int | None) -> Any:
        assert self.tasks is not None
        return random.Random(seed).choice(self.tasks.evaluation if _evaluates(seed) else self.tasks.training)

    def load(self, source: Any) -> Sequence[Any]:
        self.check(tasks := load_tasks(source, self.source.columns))
        return tasks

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
        if member.tasks:
            member.tasks.name = member.name
    sets = task_sets(members)
    divide(sets, new_split(sets))
    return members


def task_sets(members: Sequence[Member]) -> list[TaskSet]:
    return [member.tasks for member in members if member.tasks]


def shared_columns(members: Sequence[Member]) -> Columns:
    """What is read of the run's tasks, by the members that have none of their own."""
    return functools.reduce(operator.or_, (member.source.columns for member in members if not member.tasks), Columns())


def pick(members: Sequence[Member], seed: int | None) -> Member:
    """By weight. The seed decides, so a group shares its environment."""
    if _evaluates(seed) and not (members := [member for member in members if member.can_evaluate]):
        raise UsageError("the mixture has too few tasks to hold any out; give its members eval_tasks")
    if len(members) == 1:
        return members[0]
    chance = random.Random(None if seed is None else f"mixture {seed}")
    return chance.choices(members, [member.weight for member in members])[0]


def _evaluates(seed: int | None) -> bool:
    return (seed or 0) >= FIRST_EVALUATION_SEED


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
        named = None if entry.get("eval_tasks") is None else member.load(entry["eval_tasks"])
        member.tasks = TaskSet(member.name, member.load(entry["tasks"]), named, member.source.columns.question, 0.05)
    return member
