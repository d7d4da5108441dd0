"""`${env:NAME}` in a setting: the name is what a run records, and the value is read where the setting is used."""

import os
import re
from typing import Any

from .errors import UsageError
from .redaction import VARIABLE, remember


def with_variables(settings: Any) -> Any:
    """`settings` with the value of each variable that its strings name. Their secrets are hidden from then on."""
    remember(settings)
    return _filled(settings)


def _filled(value: Any) -> Any:
    if isinstance(value, str):
        return VARIABLE.sub(_value, value) if "${env:" in value else value
    if type(value) not in (dict, list, tuple):
        return value
    items = list(value.values()) if isinstance(value, dict) else value
    filled = list(map(_filled, items))
    if all(new is old for new, old in zip(filled, items, strict=True)):
        return value  # An argument may be a list that its owner goes on using.
    return dict(zip(value, filled, strict=True)) if isinstance(value, dict) else type(value)(filled)


def _value(match: re.Match[str]) -> str:
    if not (value := os.environ.get(match[1], "").strip()):
        raise UsageError(f"a setting names the environment variable {match[1]}, which is not set")
    return value
