"""`turngym view --export`: the page with its data, in one file."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ...envs import UsageError
from .assembly import assemble
from .reader import RunReader


def export(runs: Sequence[RunReader], most: int = 2000) -> str:
    """HTML with every curve, and about `most` episodes of each run: whole groups, spread evenly over its steps."""
    return assemble([run.refresh() | {"curves": run.curves(), "episodes": _sample(run, most)} for run in runs])


def _sample(run: RunReader, most: int) -> list[dict[str, Any]]:
    groups, episodes = run.index.groups(), []
    kept = min(len(groups), -(-most * len(groups) // max(1, sum(map(len, groups)))))
    for at in range(kept):
        for place in map(run.index.place, groups[at * (len(groups) - 1) // max(1, kept - 1)][:most]):
            with contextlib.suppress(UsageError):
                episodes.append(run.episode(*place) | {"tokens": run.tokens(*place)})
    return episodes
