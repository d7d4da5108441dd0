"""Which pool slot holds the keys of which token: a trie with a node per slot, so equal prefixes share by content.

Nothing is reference-counted. When slots run short, the paths still in use are marked and all else is swept.
"""

from collections.abc import Collection
from weakref import WeakSet

import numpy as np

_ROOT, _SLOTS = -1, 1 << 32
_FIRST_SIZE = 1 << 15


class Path:
    """The slots of a sequence's leading tokens. They are kept while the path is alive, unless evicted."""

    def __init__(self) -> None:
        self._slots = np.empty(256, np.int64)
        self.length = 0
        self.used = 0
        """When it was last extended; the least recently used are evicted first."""

    @property
    def slots(self) -> np.ndarray:
        return self._slots[: self.length]

    @property
    def last(self) -> int:
        return self._slots.item(self.length - 1) if self.length else _ROOT

    def add(self, slots: list[int]) -> None:
        start, self.length = self.length, self.length + len(slots)
        if self.length > len(self._slots):
            self._slots = np.resize(self._slots, 2 * self.length)
        self._slots[start : self.length] = slots


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._children: dict[int, int] = {}
        """`slot + next token * _SLOTS` -> slot. Tuples as keys would keep the garbage collector busy."""
        self._free: list[int] = []
        self._size = 0
        """Slots handed out so far. It grows only when sweeping frees too few, so memory follows the work."""
        self._paths: WeakSet[Path] = WeakSet()
        self._clock = 0

    def new_path(self) -> Path:
        self._paths.add(path := Path())
        return path

    def match(self, path: Path, tokens: list[int]) -> list[int]:
        """Extend `path` over as many as are cached of `tokens`, which follow it. Gives the rest."""
        slot, found = path.last, []
        for token in tokens:
            if (slot := self._children.get(slot + token * _SLOTS)) is None:
                break
            found.append(slot)
        if found:
            path.add(found)
        return tokens[len(found) :]

    def extend(self, path: Path, tokens: list[int]) -> None:
        """Give slots to `tokens`, which follow `path` and are not cached. Call `reserve` first."""
        slots = self._free[: -len(tokens) - 1 : -1]
        del self._free[-len(tokens) :]
        parent, children = path.last, self._children
        for token, slot in zip(tokens, slots, strict=True):
            children[parent + token * _SLOTS], parent = slot, slot
        path.add(slots)
        path.used = self._clock = self._clock + 1

    def name_last(self, path: Path, stand_in: int, token: int) -> None:
        """Say which token the last slot of `path` holds. If that one was cached already, this slot is not shared."""
        parent = path.slots.item(-2)
        self._children.setdefault(parent + token * _SLOTS, self._children.pop(parent + stand_in * _SLOTS))

    def tips(self) -> set[int]:
        """The last slot of each live path."""
        return {path.last for path in self._paths}

    def held(self) -> np.ndarray:
        """For each slot, whether a live path passes through it."""
        held = np.zeros(self._size, bool)
        for path in self._paths:
            held[path.slots] = True
        return held

    def has(self, count: int) -> bool:
        return len(self._free) >= count

    def reserve(self, count: int, keep: Collection[Path], evict_last: list[Path]) -> bool:
        """Try to free `count` slots, never those of `keep`.

        Dead sequences go first, then idle ones from the least recently used, then `evict_last` from its end.
        """
        busy = {*keep, *evict_last}
        victims = evict_last + sorted((p for p in self._paths if p not in busy), key=lambda path: -path.used)
        holders = np.zeros(self._size, np.int32)
        for path in (*keep, *victims):
            holders[path.slots] += 1
        held = int(np.count_nonzero(holders))
        size = min(self.capacity, max(self._size, _FIRST_SIZE, 2 * (held + count)))
        # Evict a little beyond the need, or a full pool would be swept at every step.
        while victims and size - held < count + (0 if victims[-1] in busy else size // 16):
            path = victims.pop()
            holders[path.slots] -= 1
            held -= int(np.count_nonzero(holders[path.slots] == 0))
            path.length = 0
        alive = holders.tolist()
        self._children = {key: slot for key, slot in self._children.items() if alive[slot]}
        self._free = [*range(size - 1, self._size - 1, -1), *np.flatnonzero(holders == 0)[::-1].tolist()]
        self._size = size
        return self.has(count)
