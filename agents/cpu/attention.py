"""Attention over a prefix tree, read from the pool in place. Scores and sums are float32.

Queries are put in prefix order and cut into *tiles*, with one query head in each lane of a vector. A tile lists the
keys that any of its lanes sees, shared ones once, and holds one vector of scores for each. Softmax then never crosses
lanes, and one routine serves prompts, decoded tokens and training.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention import Run
from .launching import Kernel, Operation
from .vectors import (
    FLOAT,
    INDEX,
    LANES,
    ROWS,
    allocate,
    copy_pair,
    exp,
    full,
    function,
    if_less,
    load,
    outer,
    prefetch,
    release,
    scratch,
    spaced,
    store,
    store_pairs,
    zeros,
)

Lanes = tuple[Any, int, int]
"""Where each lane's query lies in a tensor [T, heads, size]; how many lanes are in use; the size."""
Keys = tuple[Any, int, int]
"""A tile's slots, their number, and the distance between slots in the pool."""

_CHUNK = 32
"""Keys that are laid out, and fetched ahead, at a time."""
_ROW, _POSITION, _PATH, _SHARED, _FIELDS = range(5)
"""A query token's row in the flat batch and its position; where its run's slots start in the list of all; and how many
of those the run before it shares."""


@function
def _list_keys(tile: int, tokens: Any, paths: Any, queries: int, group: int, window: int) -> tuple[Any, Any, int]:
    """The slots that a tile reads; for each, 0 in the lanes that see it and -inf in the rest; and their number.

    Say that the tile holds the ends of runs A, B and C, where B shares 100 keys with A, and C 40 with B. All of A's
    keys are listed, with a limit of 100 in B's lanes and 40 in C's; then B's from 100 on; then C's from 40 on.
    """
    token, positions, limits = scratch(LANES, INDEX), scratch(LANES, FLOAT), scratch(LANES, FLOAT)
    most, earliest = ROWS, 1 << 40  # room for every run's whole path, and the first position in any window
    for lane in range(LANES):  # spare lanes repeat the last query
        token[lane] = min(tile * LANES + lane, queries - 1) // group * _FIELDS
        position = tokens[token[lane] + _POSITION]
        positions[lane], earliest = position, min(earliest, position - window + 1)
        if not lane or tokens[token[lane] + _PATH] != tokens[token[lane - 1] + _PATH]:
            most += position + LANES
    slots, scores, count, first = allocate(most // 4 + 1, INDEX), allocate(most, FLOAT), 0, 0
    while first < LANES:  # the lanes of one run, and the keys that the run before does not have
        path, shared, end, after = tokens[token[first] + _PATH], 1 << 40, 0, first
        for lane in range(LANES):
            position = tokens[token[lane] + _POSITION]
            if tokens[token[lane] + _PATH] == path:
                end, after = position + 1, lane + 1
            elif lane > first:
                shared = min(shared, tokens[token[lane] + _SHARED])
            limits[lane] = min(shared, position + 1) if lane >= first else 0
        for at in range(max(earliest, tokens[token[first] + _SHARED] if first else 0), end):
            slots[count] = paths[path + at]
            near = if_less(load(positions), at + window, 0, -math.inf)
            store(scores + count * LANES, if_less(at, load(limits), near, -math.inf))
            count += 1
        first = after
    while count % ROWS:
        slots[count] = slots[0]
        store(scores + count * LANES, full(-math.inf))
        count += 1
    return slots, scores, count


@function
def _find_lanes(places: Any, tile: int, head: int, tokens: Any, queries: int, heads: int, group: int, size: int) -> int:
    """Find each lane's query in a tensor [T, heads, size]. Gives the number of lanes in use."""
    used = min(LANES, queries - tile * LANES)
    for lane in range(used):
        token, member = divmod(tile * LANES + lane, group)
        places[lane] = (tokens[token * _FIELDS + _ROW] * heads + head * group + member) * size
    return used


@function
def _slot_offsets(slots: Any, stride: int) -> tuple[int, ...]:
    a, b, c, d, e, f, g, h = slots[0], slots[1], slots[2], slots[3], slots[4], slots[5], slots[6], slots[7]
    return a * stride, b * stride, c * stride, d * stride, e * stride, f * stride, g * stride, h * stride


@function
def _prefetch_rows(pool: Any, slots: Any, first: int, end: int, stride: int, size: int) -> None:
    for key in range(first, end):
        for at in range(0, size, LANES):
            prefetch(pool + (slots[key] * stride + at))


@function
def _add_scores(scores: Any, source: Any, lanes: Lanes, pool: Any, keys: Keys, scale: float) -> None:
    """[count, LANES] += scale * pool[slots] @ source[places].T"""
    (places, used, size), (slots, count, stride) = lanes, keys
    columns = scratch(size * LANES, source)
    for at in range(0, size, 2):
        for lane in range(LANES):
            copy_pair(columns + (at * LANES + 2 * lane), source + (places[min(lane, used - 1)] + at))
    for key in range(0, count, ROWS):
        _prefetch_rows(pool, slots, key + _CHUNK, min(count, key + _CHUNK + ROWS), stride, size)
        sums, offsets = zeros(), _slot_offsets(slots + key, stride)
        for at in range(0, size, 2):
            sums = outer(sums, pool + at, offsets, columns + at * LANES)
        for i in range(ROWS):
            at = scores + (key + i) * LANES
            store(at, load(at) + sums[i] * scale)


@function
def _mix(out: Any, weights: Any, lanes: Lanes, pool: Any, keys: Keys) -> None:
    """out[places] = [count, LANES].T @ pool[slots]"""
    (places, used, size), (slots, count, stride) = lanes, keys
    left, right = scratch(_CHUNK * size, pool), scratch(_CHUNK * LANES, pool)
    columns, row = scratch(size * LANES, FLOAT), scratch(LANES, FLOAT)
    _clear(columns, size)
    for start in range(0, count, _CHUNK):
        length = min(_CHUNK, count - start)
        _prefetch_rows(pool, slots, start + _CHUNK, min(count, start + 2 * _CHUNK), stride, size)
        for key in range(0, length, 2):
            first, second = pool + slots[start + key] * stride, pool + slots[start + key + 1] * stride
            for at in range(0, size, LANES):
                store_pairs(left + (key * size + 2 * at), first + at, second + at)
            weight = weights + (start + key) * LANES
            store_pairs(right + key * LANES, load(weight), load(weight + LANES))
        for at in range(0, size, ROWS):
            sums = zeros()
            for key in range(0, length, 2):
                sums = outer(sums, left + (key * size + 2 * at), spaced(2), right + key * LANES)
            for i in range(ROWS):
                column = columns + (at + i) * LANES
                store(column, load(column) + sums[i])
    for lane in range(used):
        for start in range(0, size, LANES):
            for at in range(LANES):
                row[at] = columns[(start + at) * LANES + lane]
            store(out + (places[lane] + start), load(row))


@function
def _scatter(sink: Any, weights: Any, source: Any, lanes: Lanes, keys: Keys) -> None:
    """sink[slots] += [count, LANES] @ source[places]"""
    (places, used, size), (slots, count, _) = lanes, keys
    left, right = scratch(ROWS * LANES, source), scratch(LANES * size, source)
    for lane in range(0, used, 2):
        for at in range(0, size, LANES):
            second = load(source + (places[lane + 1] + at)) if lane + 1 < used else full(0)
            store_pairs(right + (lane * size + 2 * at), load(source + (places[lane] + at)), second)
    for key in range(0, count, ROWS):
        for i in range(ROWS):
            store(left + i * LANES, load(weights + (key + i) * LANES))
        for at in range(0, size, LANES):
            sums = zeros()
            for lane in range(0, used, 2):
                sums = outer(sums, left + lane, spaced(LANES), right + (lane * size + 2 * at))
            for i in range(ROWS):
                target = sink + (slots[key + i] * size + at)
                store(target, load(target) + sums[i])


@function
def _clear(vectors: Any, count: int) -> None:
    for at in range(count):
        store(vectors + at * LANES, full(0))


@function
def _softmax(scores: Any, count: int) -> None:
    largest, summed = full(-math.inf), full(0)
    for key in range(count):
        score = load(scores + key * LANES)
        largest = if_less(largest, score, score, largest)
    for key in range(count):
        weight = exp(load(scores + key * LANES) - largest)
        store(scores + key * LANES, weight)
        summed += weight
    share = 1 / summed
    for key in range(count):
        store(scores + key * LANES, load(scores + key * LANES) * share)


@Kernel
def _forward(
    index: int, out: Any, q: Any, k: Any, v: Any,
    tokens: Any, paths: Any, queries: int, heads: int, group: int, size: int, window: int, scale: float,
) -> None:  # fmt: skip
    """One tile, for one head of keys."""
    (tile, head), places = divmod(index, heads // group), scratch(LANES, INDEX)
    lanes = places, _find_lanes(places, tile, head, tokens, queries, heads, group, size), size
    slots, weights, count = _list_keys(tile, tokens, paths, queries, group, window)
    keys = slots, count, heads // group * size
    _add_scores(weights, q, lanes, k + head * size, keys, scale)
    _softmax(weights, count)
    _mix(out, weights, lanes, v + head * size, keys)
    release(slots)
    release(weights)


@Kernel
def _backward(
    index: int, to_q: Any, to_kv: Any, to_out: Any, q: Any, k: Any, v: Any, length: int, shares: int,
    tokens: Any, paths: Any, queries: int, heads: int, group: int, size: int, window: int, scale: float,
) -> None:  # fmt: skip
    """One of `shares` of the tiles, for one head of keys. It sums into its own [2, length, size] of `to_kv`."""
    (share, head), places = divmod(index, heads // group), scratch(LANES, INDEX)
    k, v, to_k = k + head * size, v + head * size, to_kv + index * 2 * length * size
    _clear(to_k, 2 * length * size // LANES)
    for tile in range(share, (queries + LANES - 1) // LANES, shares):
        lanes = places, _find_lanes(places, tile, head, tokens, queries, heads, group, size), size
        slots, weights, count = _list_keys(tile, tokens, paths, queries, group, window)
        keys = slots, count, heads // group * size
        _add_scores(weights, q, lanes, k, keys, scale)
        _softmax(weights, count)
        _scatter(to_k + length * size, weights, to_out, lanes, keys)

        to_scores, mean = allocate(count, FLOAT), full(0)
        _clear(to_scores, count)
        _add_scores(to_scores, to_out, lanes, v, keys, scale)
        for at in range(0, count * LANES, LANES):
            mean += load(weights + at) * load(to_scores + at)
        for at in range(0, count * LANES, LANES):
            store(to_scores + at, load(weights + at) * (load(to_scores + at) - mean))
        _scatter(to_k, to_scores, q, lanes, keys)
        _mix(to_q, to_scores, lanes, k, keys)
        release(slots)
        release(weights)
        release(to_scores)


class _Plan(NamedTuple):
    """The last arguments of both kernels."""

    tokens: Tensor
    paths: Tensor
    queries: int
    """For each head of keys: the tokens, times the `group` of query heads that share it."""
    heads: int
    group: int
    size: int
    window: int
    scale: float


class _Attention(Operation):
    @staticmethod
    def compute(q: Tensor, k: Tensor, v: Tensor, plan: _Plan) -> Tensor:
        out = torch.empty_like(q)
        _forward(-(-plan.queries // LANES) * k.shape[1], out, q, k, v, *plan)
        return out

    @staticmethod
    def gradients(to_out: Tensor, q: Tensor, k: Tensor, v: Tensor, plan: _Plan) -> tuple[Tensor | None, ...]:
        (length, kv_heads, size), threads = k.shape, torch.get_num_threads()
        shares = threads // math.gcd(threads, kv_heads)
        to_q, to_kv = torch.empty_like(q), q.new_empty(shares, kv_heads, 2, length, size, dtype=torch.float32)
        _backward(shares * kv_heads, to_q, to_kv, to_out, q, k, v, length, shares, *plan)
        to_k, to_v = to_kv.sum(0).permute(1, 2, 0, 3).to(k.dtype, memory_format=torch.contiguous_format)
        return to_q, to_k, to_v, None


def serves(size: int, value_size: int, softcap: float | None) -> bool:
    return size == value_size and not size % LANES and not softcap


class LaneAttention:
    """The plan for one flat batch, made once and used by every layer."""

    def __init__(self, runs: Sequence[Run]) -> None:
        rows = accumulate((run.new for run in runs), initial=0)
        ordered = sorted(zip(rows, runs, strict=False), key=lambda item: item[1].slots.tobytes())
        fields, before, path = [], runs[0].slots[:0], 0
        for row, (slots, new) in ordered:
            # Two paths of a tree never meet again once they part.
            shared = np.count_nonzero(before[: len(slots)] == slots[: len(before)])
            fields.append((row, len(slots) - new, path, shared))
            before, path = slots, path + len(slots)
        counts = np.array([run.new for _, run in ordered])
        tokens = np.repeat(np.array(fields, np.int64), counts, 0)
        tokens[:, :_PATH] += (np.arange(len(tokens)) - np.repeat(counts.cumsum() - counts, counts))[:, None]
        self._tokens = torch.from_numpy(tokens)
        self._paths = torch.from_numpy(np.concatenate([run.slots for _, run in ordered], dtype=np.int64))

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """Attention of the flat batch's queries [T, heads, D] to keys and values [slots, kv_heads, D], with no cap."""
        length, heads, size = q.shape
        group = heads // k.shape[1]
        plan = _Plan(self._tokens, self._paths, length * group, heads, group, size, window or 1 << 40, float(scale))
        return _Attention.run(q.contiguous(), k.contiguous(), v.contiguous(), plan)
