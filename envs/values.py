"""Copies and spellings of the values that environments hand over."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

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


def printable(text: str) -> str:
    """`text` with whatever could steer a terminal spelled out as an escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
