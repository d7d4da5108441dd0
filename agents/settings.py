"""The base class of every section of settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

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


def explained(error: ValidationError) -> str:
    """The first mistake, in a line."""
    first = error.errors()[0]
    key = ".".join(part for part in first["loc"][:2] if isinstance(part, str))
    if first["type"] == "missing":
        return f"{key} is not set"
    if first["type"] == "value_error":
        return (f"[{key}] " if key else "") + str(first.get("ctx", {})["error"])
    return f"{key}: {first['msg'].replace('Input should', 'must')}, not {first['input']!r}"
