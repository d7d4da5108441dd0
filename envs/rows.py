"""A sequence of rows, and what every row must keep to."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any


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
