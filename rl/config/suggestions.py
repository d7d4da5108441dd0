"""From a name that is no setting to the settings that it may mean: for keys in files and Python, and for flags."""

import difflib
from collections.abc import Mapping
from typing import Any

from ...agents.settings import Settings, keys_with, options, sections
from ...envs import UsageError
from ..registry import ALGORITHMS


def refuse_unknown_keys(values: Mapping[str, Any], cls: type[Settings]) -> None:
    """A section knows only its own keys. With all those of `cls`, this can say where a key belongs."""
    for key in sorted(values.keys() - cls.model_fields.keys()):
        raise UsageError(f"unknown key {key!r}{question([*map(repr, near_settings(key, cls))])}")
    added = {f"algorithm.{key}" for record in ALGORITHMS.parts.values() for key in record.defaults}
    for table, section in sorted(sections(cls).items()):
        for key in values[table] if isinstance(values.get(table), Mapping) else ():
            if key not in section.model_fields and f"{table}.{key}" not in added and (meant := _same(key, cls)):
                above = "; it belongs at the top level, above the first [table]"
                hint = above if key in cls.model_fields else question([*map(repr, meant)])
                raise UsageError(f"[{table}] unknown key {key!r}{hint}")


def near_settings(name: str, cls: type[Settings]) -> list[str]:
    """The dotted names of `_same`, or else the nearest in spelling: first in the section named, then anywhere."""
    if same := _same(name, cls):
        return same
    known = _names(cls)
    neighbours = [each for each in known if each.rpartition(".")[0] == name.rpartition(".")[0]]
    for among in neighbours, known:
        if nearest := difflib.get_close_matches(_key(name), map(_key, among), n=1, cutoff=0.75):
            return [each for each in among if _key(each) == nearest[0]]
    return []


def question(meant: list[str]) -> str:
    """The end of a message that offers these."""
    return f"; did you mean {' or '.join(meant)}?" if meant else ""


def _same(name: str, cls: type[Settings]) -> list[str]:
    """The settings that are `name` in another section, or in another library."""
    key = _key(name)
    found = [ours for ours, theirs in keys_with("elsewhere", cls).items() if key in theirs.split()]
    return found + [each for each in _names(cls) if key in (_key(each), each.replace(".", "_"))]


def _names(cls: type[Settings]) -> list[str]:
    return [*dict(options(cls)), *sections(cls)]


def _key(name: str) -> str:
    return name.rpartition(".")[2]
