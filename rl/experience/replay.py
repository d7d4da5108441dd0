"""The priority queue: earlier groups that are trained on again, the newest and least used first."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

from ...interactions import Episode
from ...interactions.files import from_record, to_line
from ..config.sections import BufferConfig

_FILE = "buffer/replay.jsonl"


@dataclass
class _Group:
    episodes: list[Episode]
    uses: int = 1


class Replay:
    """It changes only in `commit`, so that a step that is cut short leaves no trace."""

    def __init__(self, config: BufferConfig) -> None:
        self._config = config
        self._groups: list[_Group] = []
        """From the highest priority down."""

    def best(self) -> list[Episode]:
        return [episode for group in self._groups[: self._config.replay] for episode in group.episodes]

    def commit(self, fresh: list[Episode]) -> None:
        """A step has trained on `best` and on `fresh`, which come group by group."""
        if not (self._config.replay and fresh):
            return
        for group in self._groups[: self._config.replay]:
            group.uses += 1
        added = [_Group(list(members)) for _, members in itertools.groupby(fresh, lambda episode: episode.group)]
        ranked = sorted(added + self._groups, key=self._priority, reverse=True)
        sizes = itertools.accumulate(len(group.episodes) for group in ranked)
        self._groups = [group for group, size in zip(ranked, sizes, strict=True) if size <= self._config.capacity]

    def _priority(self, group: _Group) -> float:
        return group.episodes[0].policy_version - self._config.decay * group.uses

    def save(self, folder: Path) -> None:
        if self._groups:
            (folder / _FILE).parent.mkdir(exist_ok=True)
            lines = (f"[{group.uses},{','.join(map(to_line, group.episodes))}]\n" for group in self._groups)
            (folder / _FILE).write_text("".join(lines))

    def load(self, folder: Path) -> None:
        lines = (folder / _FILE).read_text().splitlines() if (folder / _FILE).exists() else []
        self._groups = [_Group(list(map(from_record, records)), uses) for uses, *records in map(json.loads, lines)]
