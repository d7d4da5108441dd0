"""How settings are declared: the base class of every section, and what the declaration of a key can say."""

import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypedDict, Unpack

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from ..envs.support.loading import suggestion


class Settings(BaseModel):
    """Options declared once, each with its type, default and help. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_nearest_key(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config.get("extra") == "forbid":
            for key in sorted(values.keys() - cls.model_fields.keys()):
                raise ValueError(f"unknown key {key!r}{suggestion(key, cls.model_fields)}")
        return values


class Traits(TypedDict, total=False):
    """What a key says of itself, besides its type, default and help. `keys_with` finds the keys that have each."""

    path: Literal["any", "code"]
    """It may name a file or folder, or only a Python file. That is looked for beside the settings file."""
    named: bool
    """It holds a table, for which a bare word is short for one with only that `name`."""
    game: bool
    """It describes the game, so `turngym check` and `turngym play` read it."""
    free: bool
    """It may change when a run resumes: it says how long or where the run goes on, not what it learns."""
    only_for: str
    """What reads it: "api", any "advantage", or parts such as "advantage:opmd loss:opmd,ilql". Others refuse it."""
    flag: str | Literal[False]
    """A shorter flag for it, or False if it has no flag at all."""
    elsewhere: str
    """What other libraries call it, or have in its place. These are only suggested, since their units may differ."""


def option(
    default: Any, *, ge: Any = None, gt: Any = None, le: Any = None, lt: Any = None, **more: Unpack[Traits]
) -> Any:
    """The declaration of a key, with the bounds of its value. A default of `...` means that it must be given."""
    return Field(default, ge=ge, gt=gt, le=le, lt=lt, json_schema_extra=typing.cast(Any, more))


def traits(field: FieldInfo) -> Mapping[str, Any]:
    return typing.cast(Any, field.json_schema_extra) or {}


def keys_with(trait: str, cls: type[Settings]) -> dict[str, Any]:
    """The dotted name of each key of `cls` that declares this trait, and what it declares."""
    return {name: traits(field)[trait] for name, field in options(cls) if trait in traits(field)}


def sections(cls: type[Settings]) -> dict[str, type[Settings]]:
    """The keys of `cls` that are tables of further settings."""
    return {
        name: kind
        for name, field in cls.model_fields.items()
        for kind in typing.cast(tuple[Any, ...], (field.annotation, *typing.get_args(field.annotation)))
        if type(kind) is type(Settings) and issubclass(kind, Settings)
    }


def options(cls: type[Settings]) -> Iterator[tuple[str, FieldInfo]]:
    """Every option under its dotted name, the top level's first."""
    tables = sections(cls)
    yield from ((name, field) for name, field in cls.model_fields.items() if name not in tables)
    for table, kind in tables.items():
        yield from ((f"{table}.{name}", field) for name, field in options(kind))


def explained(error: ValidationError) -> str:
    """The first mistake, in a line."""
    first = error.errors()[0]
    key = ".".join(part for part in first["loc"][:2] if isinstance(part, str))
    if first["type"] == "missing":
        return f"{key} is not set"
    if first["type"] == "value_error":
        return (f"[{key}] " if key else "") + str(first.get("ctx", {})["error"])
    return f"{key}: {first['msg'].replace('Input should', 'must')}, not {first['input']!r}"
