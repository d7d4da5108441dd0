"""A run's folder wherever a model or settings are wanted. Nothing here loads torch or writes."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ...envs import UsageError

FORMAT = 1
"""Of run.json, and of a checkpoint's state.json."""


def is_run(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(Path(path).expanduser() / "run.json")


def is_adapter(model: Any) -> bool:
    """Whether `model` names a folder of LoRA adapters, which then go on training."""
    return isinstance(model, str | Path) and (Path(model).expanduser() / "adapter_config.json").exists()


def trained_weights(run: str | os.PathLike[str]) -> str:
    """A run's latest weights: its `model/`, unless it has saved a checkpoint since it published that."""
    run = Path(run).expanduser()
    steps = {step_of(path): path for path in checkpoints_in(run)}
    if (run / "model").is_dir():
        steps[record_of(run).get("finished", 0)] = run / "model"
    if not steps:
        raise UsageError(f"the run {run} has saved no weights yet; to play another model, give it as --model")
    return str(steps[max(steps)])


def checkpoints_in(run: Path) -> list[Path]:
    return numbered(run, "checkpoints", "")


def numbered(run: Path, folder: str, suffix: str) -> list[Path]:
    """What the run itself named for a step, in order. A user's copy, such as `step-000025 2`, is left alone."""
    found = run.glob(f"{folder}/step-*")
    return sorted((path for path in found if re.fullmatch(rf"step-\d+{re.escape(suffix)}", path.name)), key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.split("-")[1])


def record_of(run: Any) -> dict[str, Any]:
    """What a folder's run.json says, if it has one."""
    return read_json(Path(run).expanduser() / "run.json") if is_run(run) else {}


def read_json(file: Path) -> dict[str, Any]:
    try:
        record = json.loads(file.read_bytes())
    except ValueError as error:
        raise UsageError(f"{file} is damaged: {error}") from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise UsageError(f"{file} is not of format {FORMAT}, the one that this version of turngym reads")
    return record
