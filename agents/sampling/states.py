"""The states that a sampler keeps for recurrent layers. Each belongs to a slot, and sums up the tokens up to that one.

A state is as large as the keys of thousands of tokens. So one is kept only where a live sequence ends, and where
prompts part. Whatever follows the last kept state of a sequence is run again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..model.attention import Segment
from ..model.recurrent import Pieces, StatePool
from .cache import PrefixCache

_PER_SEGMENT = 4
"""The most states that one segment can need in a pass: its first, its last, and two where it is cut or cuts another."""


class StateCache:
    def __init__(self, capacity: int, cache: PrefixCache) -> None:
        self.capacity, self.pool, self._cache = max(capacity, _PER_SEGMENT), StatePool(), cache
        self._places: dict[int, int] = {}
        """Slot -> place in the pool, the least recently used first."""
        self._free: list[int] = []
        self._forks: set[int] = set()
        """Slots whose state is kept although no sequence ends there, since more may branch off."""
        self._wanted: set[int] = set()
        self._passing: set[int] = set()
        """Of the pass being planned: the slots whose states it must recover, and all that it computes."""

    def has_room(self, segments: int) -> bool:
        """Whether one pass may hold this many."""
        return segments * _PER_SEGMENT <= self.capacity

    def resume(self, slots: np.ndarray) -> int:
        """The length of the longest prefix of these slots whose state is kept, or is computed by this pass."""
        length = len(slots)
        while length and (slot := slots.item(length - 1)) not in self._places and slot not in self._passing:
            length -= 1
        if length < len(slots):
            self._wanted.add(slots.item(-1))
        return length

    def add(self, segment: Segment) -> None:
        self._passing.update(segment.slots[-segment.new :].tolist())

    def plan(self, segments: Sequence[Segment]) -> Pieces:
        """Give the pass's pieces their places. The last to read a state that nothing else needs writes over it."""
        pieces, tips = Pieces.cut(segments, self._wanted), self._cache.tips()
        parents, before, last = pieces.parents.tolist(), pieces.before.tolist(), pieces.last.tolist()
        readers = {slot: index for index, slot in enumerate(before) if parents[index] < 0 <= slot}
        read = {slot: self._places.pop(slot) for slot in readers}
        targets = {index: read[slot] for slot, index in readers.items() if slot not in tips and slot not in self._forks}
        self._free += [self._places.pop(slot) for slot in self._passing & self._places.keys()]  # They are rewritten.
        self._reserve(len(last) - len(targets), tips)
        kept = {slot: place for slot, place in read.items() if readers[slot] not in targets}
        places = [targets[index] if index in targets else self._free.pop() for index in range(len(last))]
        sources = [
            places[parent] if parent >= 0 else read.get(slot, -1) for parent, slot in zip(parents, before, strict=True)
        ]
        for slot, place in (*kept.items(), *zip(last, places, strict=True)):
            if self._places.setdefault(slot, place) != place:  # The pass computes this one twice.
                self._free.append(place)
        self._forks = (self._forks - self._passing) | self._wanted | {last[parent] for parent in parents if parent >= 0}
        self._wanted, self._passing = set(), set()
        return replace(pieces, sources=np.array(sources), targets=np.array(places))

    def _reserve(self, count: int, tips: set[int]) -> None:
        """Free `count` places: first those that no live sequence needs, then new ones, then the least recently used."""
        if len(self._free) < count:
            held = self._cache.held()
            self._forks = {slot for slot in self._forks if held[slot]}
            self._free += [self._places.pop(slot) for slot in self._places.keys() - tips - self._forks]
        if len(self._free) < count:
            size = min(self.capacity, self.pool.size + max(count - len(self._free), self.pool.size // 2))
            self._free[:0], self.pool.size = range(size - 1, self.pool.size - 1, -1), size
        while len(self._free) < count:
            self._free.append(self._places.pop(next(iter(self._places))))
