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
    if folder is None or not (checkpoints_in(folder) or (folder / "model").is_dir()):
        earlier = _run_behind(model)
        inherited = Split(**split) if (split := record_of(earlier).get("split")) else None
        played = functools.cache(lambda: _played_by(earlier))
        for each in sets[1:] if not (trains or inherited) else ():
            each.trains = False
        divide(sets, split := new_split(sets, inherited, played), played)
        return split
    played = functools.cache(lambda: _played_by(folder) if any(each.rows or each.named for each in sets) else [])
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


def _played_by(run: Path | None) -> list[Any]:
    """The tasks of a run's training, and of the runs whose weights it went on from."""
    runs: list[Path] = []
    while run and run not in runs:
        runs.append(run)
        run = _run_behind(record_of(run).get("settings", {}).get("model"))
    return [task for run in runs for task in _tasks_in(numbered(run, "episodes", ".jsonl"))]


def _run_behind(model: Any) -> Path | None:
    """The run whose `model/` or checkpoint this is."""
    path = Path(model).expanduser().absolute() if isinstance(model, str | Path) else Path()
    run = path.parent.parent if path.parent.name == "checkpoints" else path.parent if path.name == "model" else None
    return run if is_run(run) else None


def _tasks_in(paths: Sequence[Path]) -> Iterator[Any]:
    episodes = (episode for path in paths for episode in read_episodes(path))
    return (episode.task for episode in episodes if episode.task is not None)
