"""`${env:NAME}` in a setting: the name is what a run records, and the value is read where the setting is used."""

import os
import re
from typing import Any

from .errors import UsageError
from .redaction import VARIABLE, WITHHELD, mapped, remember


def with_variables(settings: Any) -> Any:
    """`settings` with the value of each variable that its strings name. Their secrets are hidden from then on."""
    remember(settings)
    return mapped(settings, lambda _, value: VARIABLE.sub(_value, value) if type(value) is str else value)


def require_secrets(settings: Any) -> None:
    """Refuse recorded settings whose secrets have not been given again."""

    def require(key: str, value: Any) -> Any:
        if isinstance(value, str) and WITHHELD in value:
            raise UsageError(
                f"the setting {key} held a secret, which was not recorded; give it again, best as '${{env:NAME}}', "
                "which names an environment variable and is recorded"
            )
        return value

    mapped(settings, require)


def _value(match: re.Match[str]) -> str:
    if not (value := os.environ.get(match[1], "").strip()):
        raise UsageError(f"a setting names the environment variable {match[1]}, which is not set")
    return value
