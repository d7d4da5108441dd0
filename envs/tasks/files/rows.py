"""A sequence of rows, and what every row must keep to."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...support.errors import UsageError
from .columns import Columns

MAX_DEPTH = 100
MAX_TASK_SIZE = 8_000_000
"""Characters: about two million tokens."""
_IMAGES = frozenset({"image", "images", "Image", "Images"})
_NO_PICTURE = re.compile(r"|[\w./-]+:[\w.-]+(?:@sha256:\w+)?")
"""Nothing, or the name of a container's image, such as `python:3.12`."""


class Rows(Sequence[Any]):
    """Rows that are built when asked for, so that a large file starts quickly and stays compact.

    `every` gives them all in order, where that is quicker than asking for each.
    """

    def __init__(self, count: int, row: Callable[[int], Any], every: Callable[[], Iterator[Any]] | None = None) -> None:
        self._indices, self._row, self._every = range(count), row, every

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            chosen = self._indices[index]
            return Rows(len(chosen), lambda at: self._row(chosen[at]))
        return self._row(self._indices[index])

    def __iter__(self) -> Iterator[Any]:
        return self._every() if self._every else map(self._row, self._indices)


@dataclass(frozen=True)
class RowRules:
    """What the rows of the source called `name` are read for, and held to."""

    name: str
    columns: Columns
    max_size: int

    @property
    def refused(self) -> frozenset[str]:
        """Columns of images, which a built-in reader would pass over. The user's own code may know what they are."""
        return _IMAGES if self.columns.question else frozenset()

    def check(self, row: Any, number: int, unit: str = "row") -> Any:
        """`row`, unless it is too large, is nested too deeply or has an image."""
        size, level = 0, [row]
        for _ in range(MAX_DEPTH + 1):
            below = []
            for value in level:
                if isinstance(value, (str, bytes)):
                    size += len(value)
                elif isinstance(value, (dict, list, tuple)):
                    below += value.values() if isinstance(value, dict) else value
                    size += len(value)
                elif isinstance(value, np.ndarray):
                    size += value.size
                if size > self.max_size:
                    raise self.too_large(number, unit)
            if not (level := below):
                break
        else:
            raise self.too_deep(number, unit)
        for key in self.refused.intersection(row) if isinstance(row, dict) else ():
            value = row[key]
            is_empty = value is None or (isinstance(value, list | tuple) and not value)
            if not (is_empty or (isinstance(value, str) and _NO_PICTURE.fullmatch(value))):
                cause = f"it has an image in {key!r}, and images cannot be shown yet; remove that column"
                raise self.error(number, unit, cause)
        return row

    def checked(self, rows: Sequence[Any]) -> Rows:
        for number, row in enumerate(rows, 1):
            self.check(row, number)
        return Rows(len(rows), rows.__getitem__, rows.__iter__)

    def too_large(self, number: int, unit: str) -> UsageError:
        return self.error(number, unit, f"a row may hold at most {self.max_size:,} characters, and this has more")

    def too_deep(self, number: int, unit: str) -> UsageError:
        return self.error(number, unit, f"it is nested too deeply; a row may have at most {MAX_DEPTH} levels")

    def error(self, number: int, unit: str, cause: str) -> UsageError:
        return UsageError(f"{self.name}, {unit} {number}: {cause}")
