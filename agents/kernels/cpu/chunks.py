"""Attention's products, between a chunk of keys, which is read from the pool in place, and the lanes of a tile."""

from typing import Any

from .vectors import (
    LANES,
    ROWS,
    copy_pair,
    full,
    function,
    inlined,
    listed,
    load,
    load_rows,
    outer,
    prefetch,
    spaced,
    store,
    store_pairs,
    store_rows,
    zeros,
)

CHUNK, WIDEST = 64, 4 * LANES
"""The most keys in a chunk, and the most lanes in a tile."""
AHEAD = 2 * ROWS
"""How many keys ahead of its products the pool is fetched."""

Chunk = tuple[Any, Any, int, int, int]
"""A pool of keys or values; the slots; how many, a multiple of `ROWS`; their stride; the size of a head."""


@inlined
def clear(numbers: Any, count: int) -> None:
    for at in range(0, count, LANES):
        store(numbers + at, full(0))


@inlined
def fetch_rows(source: Any, places: Any, used: int, size: int) -> None:
    for at in range(0, size, 2 * LANES):
        for lane in range(used):
            prefetch(source + (places[lane] * size + at))


@function
def as_columns(out: Any, source: Any, places: Any, used: int, size: int) -> None:
    """Lay out rows for `multiply_keys`: for each vector of lanes, [size / 2, LANES, 2]."""
    fetch_rows(source, places, used, size)
    for first in range(0, used, LANES):
        for lane in range(0, LANES, ROWS):
            offsets, target = listed(size, places + (first + lane)), out + (first * size + 2 * lane)
            for at in range(0, size, 2):
                for i in range(ROWS):
                    copy_pair(target + (at * LANES + 2 * i), source + (offsets[i] + at))


@function
def as_pairs(out: Any, source: Any, places: Any, used: int, size: int) -> None:
    """Lay out rows for `scatter`: [size / LANES, WIDEST / 2, LANES, 2]."""
    for lane in range(0, used, 2):
        for at in range(0, size, LANES):
            first, second = source + (places[lane] * size + at), source + (places[lane + 1] * size + at)
            store_pairs(out + (at * WIDEST + lane * LANES), first, second)


@function
def multiply_keys(scores: Any, columns: Any, chunk: Chunk, later: Chunk, fetch: bool) -> None:
    """[length, LANES] = pool[slots] @ columns. With `fetch`, prefetch the keys ahead, and these slots of `later`."""
    (pool, slots, length, stride, size), (later_pool, _, _, later_stride, later_size) = chunk, later
    for key in range(0, length, ROWS):
        even, odd, offsets = zeros(), zeros(), listed(stride, slots + key)
        if fetch:
            ahead = listed(stride, slots + (key + AHEAD))
            beside = listed(later_stride, slots + key)
            for at in range(0, size, 2 * LANES):
                for i in range(ROWS):
                    prefetch(pool + (ahead[i] + at))
            for at in range(0, later_size, 2 * LANES):
                for i in range(ROWS):
                    prefetch(later_pool + (beside[i] + at))
        for at in range(0, size, 4):
            even = outer(even, pool + at, offsets, columns + at * LANES)
            odd = outer(odd, pool + (at + 2), offsets, columns + (at + 2) * LANES)
        for i in range(ROWS):
            store(scores + (key + i) * LANES, even[i] + odd[i])


@inlined
def _second(at: int, size: int) -> int:
    """Where the second of two vectors lies. At the end of a head that has an odd number, the first is done twice."""
    return min(at + LANES, size - LANES)


@function
def mix(sums: Any, weights: Any, chunk: Chunk, first: int, last: int) -> None:
    """[LANES, size] += weights.T @ pool[slots], in lanes `first` to `last`. The weights are [length / 2, LANES, 2]."""
    pool, slots, length, stride, size = chunk
    for lane in range(max(0, first), min(LANES, last), ROWS):
        tile, apart = sums + lane * size, spaced(size, ROWS)
        for at in range(0, size, 2 * LANES):
            upper = _second(at, size)
            low, high = load_rows(tile + at, apart), load_rows(tile + upper, apart)
            for key in range(0, length, 2):
                left, offsets = weights + (key * LANES + 2 * lane), spaced(2, ROWS)
                one, other = pool + slots[key] * stride, pool + slots[key + 1] * stride
                low = outer(low, left, offsets, one + at, other + at)
                high = outer(high, left, offsets, one + upper, other + upper)
            store_rows(tile + at, apart, low)
            store_rows(tile + upper, apart, high)


@function
def scatter(sink: Any, weights: Any, pairs: Any, chunk: Chunk, first: int, last: int) -> None:
    """sink[slots] += [length, WIDEST] @ pairs, over lanes `first` to `last`"""
    _, slots, length, _, size = chunk
    for key in range(0, length, ROWS):
        rows = listed(size, slots + key)
        for at in range(0, size, 2 * LANES):
            upper, low, high = _second(at, size), zeros(), zeros()
            for lane in range(first, last, 2):
                left, offsets = weights + (key * WIDEST + lane), spaced(WIDEST, ROWS)
                low = outer(low, left, offsets, pairs + (at * WIDEST + lane * LANES))
                high = outer(high, left, offsets, pairs + (upper * WIDEST + lane * LANES))
            for i in range(ROWS):
                store(sink + (rows[i] + at), load(sink + (rows[i] + at)) + low[i])
                if upper > at:
                    store(sink + (rows[i] + upper), load(sink + (rows[i] + upper)) + high[i])
