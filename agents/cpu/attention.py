"""Attention over a prefix tree, read from the pool in place and computed in float32.

Queries are put in prefix order and cut into *tiles*, with one query head in each lane of a vector. A tile lists the
keys that any of its lanes sees, shared ones once, and holds one vector of scores for each. Softmax then never crosses
lanes, and one routine serves prompts, decoded tokens and training.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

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
    exp,
    full,
    function,
    if_less,
    load,
    outer,
    prefetch,
    release,
    scratch,
    store,
    zeros,
)

_CHUNK = 32
"""Keys that are converted to float32 at a time."""
_ROW, _POSITION, _PATH, _SHARED, _FIELDS = range(5)
"""A query token's row in the flat batch and its position; where its run's slots start in the list of all; and how many
of those the run before it shares."""


@function
def _list_keys(tile: int, tokens: Any, paths: Any, queries: int, group: int, window: int) -> tuple[Any, Any, int]:
    """The slots that a tile reads; for each, 0 in the lanes that see it and -inf in the rest; and their number."""
    token, positions, limits = scratch(LANES, INDEX), scratch(LANES, FLOAT), scratch(LANES, FLOAT)
    most, earliest = ROWS, 1 << 40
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
def _places(places: Any, tile: int, head: int, tokens: Any, queries: int, heads: int, group: int, size: int) -> int:
    """Find each lane's query in a tensor [T, heads, size]. Gives the number of lanes in use."""
    used = min(LANES, queries - tile * LANES)
    for lane in range(used):
        token, member = divmod(tile * LANES + lane, group)
        places[lane] = (tokens[token * _FIELDS + _ROW] * heads + head * group + member) * size
    return used


@function
def _read_lanes(rows: Any, columns: Any, source: Any, places: Any, used: int, size: int, scale: float) -> None:
    """Each lane's row of the source, as `rows` [LANES, size] and as `columns` [size, LANES]."""
    for lane in range(LANES):
        for at in range(0, size, LANES):
            store(rows + (lane * size + at), load(source + (places[lane] + at)) * scale if lane < used else full(0))
    for at in range(size):
        for lane in range(LANES):
            columns[at * LANES + lane] = rows[lane * size + at]


@function
def _write_lanes(out: Any, columns: Any, places: Any, used: int, size: int, scale: float) -> None:
    part = scratch(LANES, FLOAT)
    for lane in range(used):
        for start in range(0, size, LANES):
            for at in range(LANES):
                part[at] = columns[(start + at) * LANES + lane]
            store(out + (places[lane] + start), load(part) * scale)


@function
def _gather(chunk: Any, pool: Any, slots: Any, start: int, count: int, stride: int, size: int) -> int:
    """Convert the rows of a chunk of slots, and start to fetch the next. Gives their number."""
    length = min(_CHUNK, count - start)
    for key in range(length):
        now, later = pool + slots[start + key] * stride, pool + slots[min(start + key + _CHUNK, count - 1)] * stride
        for at in range(0, size, LANES):
            prefetch(later + at)
            store(chunk + (key * size + at), load(now + at))
    return length


@function
def _add_product(out: Any, left: Any, across: int, along: int, right: Any, rows: int, steps: int) -> None:
    """Vectors `out[i] += sum(left[i * across + j * along] * right[j])`, for i below `rows` and j below `steps`."""
    for row in range(0, rows, ROWS):
        sums = zeros()
        for step in range(steps):
            sums = outer(sums, left + (row * across + step * along), across, right + step * LANES)
        for i in range(ROWS):
            at = out + (row + i) * LANES
            store(at, load(at) + sums[i])


@function
def _add_scores(scores: Any, columns: Any, pool: Any, slots: Any, count: int, stride: int, size: int) -> None:
    """[count, LANES] += pool[slots] @ [size, LANES]"""
    chunk = scratch(_CHUNK * size, FLOAT)
    for start in range(0, count, _CHUNK):
        length = _gather(chunk, pool, slots, start, count, stride, size)
        _add_product(scores + start * LANES, chunk, size, 1, columns, length, size)


@function
def _mix(columns: Any, weights: Any, pool: Any, slots: Any, count: int, stride: int, size: int) -> None:
    """[size, LANES] = pool[slots].T @ [count, LANES]"""
    chunk = scratch(_CHUNK * size, FLOAT)
    for at in range(size):
        store(columns + at * LANES, full(0))
    for start in range(0, count, _CHUNK):
        length = _gather(chunk, pool, slots, start, count, stride, size)
        _add_product(columns, chunk, 1, size, weights + start * LANES, size, length)


@function
def _scatter(pool: Any, weights: Any, rows: Any, slots: Any, count: int, stride: int, size: int) -> None:
    """pool[slots] += [count, LANES] @ [LANES, size]"""
    for start in range(0, count, ROWS):
        for column in range(0, size, LANES):
            sums = zeros()
            for lane in range(LANES):
                sums = outer(sums, weights + (start * LANES + lane), LANES, rows + (lane * size + column))
            for i in range(ROWS):
                at = pool + (slots[start + i] * stride + column)
                store(at, load(at) + sums[i])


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
    index: int,
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    tokens: Any,
    paths: Any,
    queries: int,
    heads: int,
    group: int,
    size: int,
    window: int,
    scale: float,
) -> None:
    """One tile, for one head of keys."""
    (tile, head), stride = divmod(index, heads // group), heads // group * size
    places, rows, columns = scratch(LANES, INDEX), scratch(LANES * size, FLOAT), scratch(size * LANES, FLOAT)
    used = _places(places, tile, head, tokens, queries, heads, group, size)
    slots, weights, count = _list_keys(tile, tokens, paths, queries, group, window)
    _read_lanes(rows, columns, q, places, used, size, scale)
    _add_scores(weights, columns, k + head * size, slots, count, stride, size)
    _softmax(weights, count)
    _mix(columns, weights, v + head * size, slots, count, stride, size)
    _write_lanes(out, columns, places, used, size, FLOAT(1))
    release(slots)
    release(weights)


@Kernel
def _backward(
    index: int,
    to_q: Any,
    to_kv: Any,
    to_out: Any,
    q: Any,
    k: Any,
    v: Any,
    length: int,
    shares: int,
    tokens: Any,
    paths: Any,
    queries: int,
    heads: int,
    group: int,
    size: int,
    window: int,
    scale: float,
) -> None:
    """One of `shares` of the tiles, for one head of keys. It sums into its own [2, length, size] of `to_kv`."""
    (share, head), stride = divmod(index, heads // group), heads // group * size
    places, columns = scratch(LANES, INDEX), scratch(size * LANES, FLOAT)
    q_rows, out_rows = scratch(LANES * size, FLOAT), scratch(LANES * size, FLOAT)
    k, v, to_k = k + head * size, v + head * size, to_kv + index * 2 * length * size
    for at in range(0, 2 * length * size, LANES):
        store(to_k + at, full(0))
    for tile in range(share, (queries + LANES - 1) // LANES, shares):
        used = _places(places, tile, head, tokens, queries, heads, group, size)
        slots, weights, count = _list_keys(tile, tokens, paths, queries, group, window)
        _read_lanes(q_rows, columns, q, places, used, size, scale)
        _add_scores(weights, columns, k, slots, count, stride, size)
        _softmax(weights, count)

        _read_lanes(out_rows, columns, to_out, places, used, size, FLOAT(1))
        _scatter(to_k + length * size, weights, out_rows, slots, count, size, size)
        to_scores, mean = allocate(count, FLOAT), full(0)
        for key in range(count):
            store(to_scores + key * LANES, full(0))
        _add_scores(to_scores, columns, v, slots, count, stride, size)
        for key in range(count):
            mean += load(weights + key * LANES) * load(to_scores + key * LANES)
        for key in range(count):
            store(to_scores + key * LANES, load(weights + key * LANES) * (load(to_scores + key * LANES) - mean))

        _scatter(to_k, to_scores, q_rows, slots, count, size, size)
        _mix(columns, to_scores, k, slots, count, stride, size)
        _write_lanes(to_q, columns, places, used, size, scale)
        release(slots)
        release(weights)
        release(to_scores)


class _Attention(Operation):
    @staticmethod
    def compute(q: Tensor, k: Tensor, v: Tensor, plan: tuple[Any, ...]) -> Tensor:
        out = torch.empty_like(q)
        _forward(-(-plan[2] // LANES) * k.shape[1], out, q, k, v, *plan)
        return out

    @staticmethod
    def gradients(to_out: Tensor, q: Tensor, k: Tensor, v: Tensor, plan: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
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
        plan = self._tokens, self._paths, length * group, heads, group, size, window or 1 << 40, float(scale)
        return _Attention.run(q.contiguous(), k.contiguous(), v.contiguous(), plan)
