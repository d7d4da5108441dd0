"""From a name that is no setting to the settings that it may mean: for keys in files and Python, and for flags."""

import difflib
from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo

from ...agents.settings import Settings, options, sections, traits
from ...envs import UsageError
from ...envs.support.loading import question
from ..registry import ALGORITHMS


def refuse_unknown_keys(values: Mapping[str, Any], cls: type[Settings]) -> None:
    """A section knows only its own keys. With all those of `cls`, this can say where a key belongs."""
    known = dict(options(cls)) | cls.model_fields
    for key in sorted(values.keys() - cls.model_fields.keys()):
        raise UsageError(f"unknown key {key!r}{question([*map(repr, near_settings(key, known))])}")
    added = {f"algorithm.{key}" for record in ALGORITHMS.parts.values() for key in record.defaults}
    for table in sorted(sections(cls)):
        for key in values[table] if isinstance(values.get(table), Mapping) else ():
            if f"{table}.{key}" not in {*known, *added} and (meant := _same(key, known)):
                above = "; it belongs at the top level, above the first [table]"
                hint = above if key in known else question([*map(repr, meant)])
                raise UsageError(f"[{table}] unknown key {key!r}{hint}")


def near_settings(name: str, known: Mapping[str, FieldInfo]) -> list[str]:
    """Of the `known` dotted names, those of `_same`, or else the nearest in spelling, first in the section named."""
    if same := _same(name, known):
        return same
    neighbours = [each for each in known if each.rpartition(".")[0] == name.rpartition(".")[0]]
    for among in neighbours, known:
        if nearest := difflib.get_close_matches(_key(name), map(_key, among), n=1, cutoff=0.75):
            return [each for each in among if _key(each) == nearest[0]]
    return []


def _same(name: str, known: Mapping[str, FieldInfo]) -> list[str]:
    """The settings that are `name` in another section, or in another library."""
    key = _key(name)
    found = [each for each, field in known.items() if key in traits(field).get("elsewhere", "").split()]
    return found + [each for each in known if key in (_key(each), each.replace(".", "_"))]


def _key(name: str) -> str:
    return name.rpartition(".")[2]
