"""Copies and spellings of the values that environments hand over."""

import copy
import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from .redaction import hide

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
# Control characters but tab and newline, lone surrogates, and the marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def snapshot(value: Any) -> Any:
    """A deep copy, quick for plain data. What cannot be copied, such as a lock, is shared."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is dict:
        return {key: item if type(item) in _ATOMS else snapshot(item) for key, item in value.items()}
    if kind is list:
        return [item if type(item) in _ATOMS else snapshot(item) for item in value]
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def is_gap(value: Any) -> bool:
    """Whether this is what a data frame has in place of a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NaTType"


def without_arrays(value: Any) -> Any:
    """`value` with lists in place of the arrays that a data frame's records hold, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: without_arrays(item) for key, item in value.items()}
    return list(map(without_arrays, value)) if isinstance(value, list) else value


def plain_json(value: Any) -> Any:
    """The `default` for `json.dumps`: arrays and sets as lists, records as objects, anything else as text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return str(value)


def to_json(value: Any, **options: Any) -> str:
    """`json.dumps` for any value. Keys become text, and what has no spelling, such as a cycle, the name of its type."""
    try:
        return json.dumps(value, default=plain_json, **options)
    except Exception:
        return json.dumps(_writable(value, levels=4), **options)


def as_text(value: Any, ensure_ascii: bool = False) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else to_json(value, ensure_ascii=ensure_ascii)


def _writable(value: Any, levels: int) -> Any:
    """The fault is sought only some `levels` down, as a cycle has no bottom."""
    try:
        json.dumps(plain := _plain(value))
        return plain
    except Exception:
        if levels and isinstance(value, dict):
            return {str(key): _writable(item, levels - 1) for key, item in value.items()}
        if levels and isinstance(value, list):
            return [_writable(item, levels - 1) for item in value]
        return f"<{type(value).__name__}>"


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else _plain(plain_json(value))


def printable(text: str) -> str:
    """`text` without secrets, and with whatever could steer a terminal spelled out as an escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), hide(text))
