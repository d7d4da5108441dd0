"""A run's split of its tasks: made when it starts, and read from its folder once it has trained."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...envs import UsageError
from ...envs.tasks.holdout import Split, TaskSet, divide, divide_by_place, new_split, recovered_split
from ...interactions import read_episodes
from ..config.saved import checkpoints_in, is_run, numbered, record_of


def split_tasks(sets: Sequence[TaskSet], run: Any, model: Any, trains: bool) -> Split | None:
    """Divide `sets` for the run in the folder `run`, which started from `model`. Returns what its run.json records.

    The first set is the run's own tasks. `trains` is False for settings that are only evaluated.
    """
    folder = Path(run).expanduser() if is_run(run) else None
    has_rows = any(each.rows for each in sets)
    if folder is None or not (checkpoints_in(folder) or (folder / "model").is_dir()):
        inherited = _split_behind(model)
        for each in sets[1:] if not (trains or inherited) else ():
            each.trains = False
        divide(sets, split := new_split(sets, inherited))
        return split
    played = functools.cache(lambda: list(_tasks_in(numbered(folder, "episodes", ".jsonl") if has_rows else [])))
    if (record := record_of(folder)).get("split"):
        split = Split(**record["split"])
    else:
        # This run holds out rows by their numbers, which mean the same only while there are as many.
        evaluated = list(_tasks_in(numbered(folder, "eval/**", ".jsonl")[:1]))
        before = record.get("rows"), record.get("settings", {}).get("eval.holdout")
        if before[0] is None or sets[0].named is not None or before == (len(sets[0].rows), sets[0].fraction):
            divide_by_place(sets, played, evaluated)
            return None
        if not (split := recovered_split(sets, played(), evaluated)).held_out:
            raise UsageError(
                f"{folder} holds a run on {before[0]:,} tasks with eval.holdout {before[1]:g}, not "
                f"{len(sets[0].rows):,} with {sets[0].fraction:g}, so rows that it trained on would pass for held out; "
                "restore the file"
            )
    divide(sets, split, played)
    if split.drawn and not any(each.evaluation for each in sets):
        raise UsageError(f"none of the questions that {folder} holds out is in its tasks any more; restore the file")
    if any(each.trains and each.rows and not each.training for each in sets):
        raise UsageError(f"only questions that {folder} holds out are left in its tasks; restore the file")
    return split


def _split_behind(model: Any) -> Split | None:
    """That of the run whose `model/` or checkpoint this is."""
    path = Path(model).expanduser().absolute() if isinstance(model, str | Path) else Path()
    run = path.parent.parent if path.parent.name == "checkpoints" else path.parent if path.name == "model" else None
    return Split(**split) if (split := record_of(run).get("split")) else None


def _tasks_in(paths: Sequence[Path]) -> Iterator[Any]:
    episodes = (episode for path in paths for episode in read_episodes(path))
    return (episode.task for episode in episodes if episode.task is not None)
