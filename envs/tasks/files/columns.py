"""The columns that a run reads. A file's reader finds the header by them, and the hold-out finds the question."""

import re
import string
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

from ...support.errors import UsageError


@dataclass(frozen=True)
class Columns:
    """All are empty for an environment of the user's own, which may read any column."""

    question: tuple[str, ...] = ()
    """What the model is shown."""
    answers: tuple[str, ...] = ()
    """What a reply is compared with, which may be text or a number."""
    numbers: tuple[str, ...] = ()
    """What must be a number."""
    others: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.question, *self.answers, *self.numbers, *self.others)

    def __or__(self, other: Columns) -> Columns:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Columns(*(tuple(dict.fromkeys(mine + theirs)) for mine, theirs in pairs))

    def spellings(self, keys: Iterable[Any]) -> dict[str, str]:
        """For each of `keys` that is one of these columns spelled another way, as `Prompt` is, the column's name."""
        keys, found = [key for key in keys if isinstance(key, str)], {}
        for name in set(self.names).difference(keys):
            alike = [key for key in keys if folded(key) == folded(name) and key not in self.names]
            if len(alike) > 1:
                raise UsageError(f"{' and '.join(map(repr, alike))} could each be the column {name!r}; rename one")
            found |= dict.fromkeys(alike, name)
        return found


def folded(name: str) -> str:
    """A column's name without its case, spacing and marks: `Final Answer:` is `final_answer`."""
    return re.sub(r"[\s_\-:*\ufeff]+", "", name).casefold()


def prompt_keys(prompt: str) -> tuple[str, ...]:
    """The columns that a `prompt` setting reads: itself, or the fields of a template such as "Solve: {question}"."""
    if "{" not in prompt:
        return (prompt,)
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(prompt) if field]
    except ValueError as error:
        raise UsageError(f"the prompt template does not fit any task: {error}. Write a literal brace twice") from None
    return tuple(dict.fromkeys(re.split(r"[.\[]", field)[0] for field in fields))
