"""Whether two sets of settings are those of one run, which may then be resumed. Nothing here loads torch."""

import contextlib
import json
from collections.abc import Mapping
from os.path import isabs, relpath
from pathlib import Path
from typing import Any

from ...agents.settings import keys_with, options
from ...envs import UsageError
from ...envs.support.loading import public_names
from ...envs.support.redaction import concealed, mapped
from ...envs.support.variables import with_variables
from ..config.files import flattened
from ..config.settings import TrainConfig

_FREE_KEYS = keys_with("free", TrainConfig)
"""The settings that may change when a run resumes: they say how long and where it runs, not what it learns."""


def identity_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's recorded settings, those that say what it learns, under dotted names."""
    return {key: value for key, value in flattened(settings).items() if key not in _FREE_KEYS}


def difference(before: Mapping[str, Any], now: Mapping[str, Any], there: str | Path, here: Path) -> str | None:
    """How the identity `before`, of a run in the folder `there`, differs from `now`. A secret may have changed."""
    # Older runs name turngym's own objects by modules that have moved since.
    before, now = json.loads(public_names(json.dumps([before, now])))
    # A run from before a setting existed has that setting's default.
    tables = {key.rpartition(".")[0] for key in before}
    defaults = {key: field.default for key, field in options(TrainConfig) if key.rpartition(".")[0] in tables}
    before = {key: value for key, value in now.items() if key in defaults and value == defaults[key]} | dict(before)
    for key in sorted({*before, *now}):
        old, new = (concealed({key: each[key]})[key] if key in each else "unset" for each in (before, now))
        # A project that has moved as a whole names the same files, as seen from the run.
        if old != new and _seen_from(there, old) != _seen_from(here, new) and _read(key, old) != _read(key, new):
            return f"its {key} is {old!r}, not {new!r}"
    return None


def _read(key: str, value: Any) -> Any:
    """A value with its variables read, so that one can take the place of a secret that was written out."""
    with contextlib.suppress(UsageError):
        value = with_variables({key: value})[key]
    return concealed({key: value})[key]


def _seen_from(folder: str | Path, value: Any) -> Any:
    return mapped(value, lambda _, item: relpath(item, folder) if isinstance(item, str) and isabs(item) else item)
