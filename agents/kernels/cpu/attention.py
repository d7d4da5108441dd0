"""Attention over a prefix tree, read from the pool in place. Scores and sums are float32.

Queries are put in prefix order and cut into *tiles* of a few vectors, with one query head in each lane. A tile walks
over the keys that any of its lanes sees, shared ones once, a *chunk* at a time, and keeps a running softmax. That
never crosses lanes, and one routine serves prompts, decoded tokens and training.
"""

import copy
import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...model.attention import AttentionRule, Segment
from ..linear import require_first_order
from ..selection import WORD, dropped_groups
from .chunks import AHEAD, CHUNK, WIDEST, as_columns, as_pairs, clear, fetch_rows, mix, multiply_keys, scatter
from .launching import Kernel
from .vectors import (
    FLOAT,
    INDEX,
    LANES,
    LOG2_E,
    ROWS,
    as_stored,
    exp2,
    full,
    function,
    if_less,
    inlined,
    load,
    nearest_integer,
    scratch,
    store,
    store_pairs,
    total,
)

Tile = tuple[Any, Any, Any, Any, int]
"""For each lane: its token, its place in a tensor [T, heads], and the first position that it sees, and the end of
those, in the segment being read. Then the number of lanes in use."""

_FAR = 1 << 40
"""Past every position."""
_ROW, _POSITION, _PATH, _SHARED, _FIELDS = range(5)
"""A query token's row in the flat batch and its position; where its segment's slots start in the list of all; and how
many of those the segment before it shares."""


@function
def _find_lanes(tile: Tile, first: int, head: int, tokens: Any, heads: int, group: int, window: int, span: int) -> None:
    owners, places, starts, _, used = tile
    for lane in range(WIDEST):  # spare lanes repeat the last query
        token, member = divmod(first + min(lane, used - 1), group)
        owners[lane] = token * _FIELDS
        places[lane] = tokens[token * _FIELDS + _ROW] * heads + head * group + member
        position = tokens[token * _FIELDS + _POSITION]
        starts[lane] = max(position + 1 - window, position - position % span)


@function
def _next_run(tile: Tile, first: int, tokens: Any) -> tuple[int, int, int, int]:
    """For the segment whose lanes begin at `first`: its path, the range of keys to read in it, and the next one's lane.

    Say that it holds segments A, B and C, where B shares 100 keys with A, and C 40 with B. All of A's keys are read,
    with an end of 100 in B's lanes and 40 in C's; then B's from 100 on; then C's from 40 on.
    """
    owners, _, starts, ends, used = tile
    path, shared, end, after, earliest = tokens[owners[first] + _PATH], _FAR, 0, first, _FAR
    clear(ends, WIDEST)
    for lane in range(first, used):
        seen = tokens[owners[lane] + _POSITION] + 1
        if tokens[owners[lane] + _PATH] == path:
            end, after = seen, lane + 1
        else:
            shared = min(shared, tokens[owners[lane] + _SHARED])
        ends[lane], earliest = min(shared, seen, end), min(earliest, int(starts[lane]))
    return path, max(earliest, tokens[owners[first] + _SHARED] if first else 0), end, after


@inlined
def _chunk(tile: Tile, start: int, end: int) -> tuple[int, int, int]:
    """The length of the chunk at `start`, and the range of lanes that may see it, from a multiple of `ROWS`."""
    length, first, (_, _, _, ends, last) = min(CHUNK, -((start - end) // ROWS) * ROWS), 0, tile
    while first < last and ends[first] <= start:
        first += 1
    while first < last and ends[last - 1] <= start:
        last -= 1
    return length, first // ROWS * ROWS, last


@function
def _drop(scores: Any, length: int, places: Any, heads: int, start: int, dropped: Any, words: int, pooled: int) -> None:
    """Give a vector's scores -inf where an indexer has left out the key's group, of `pooled` tokens."""
    for lane in range(LANES):
        bits = dropped + places[lane] // heads * words
        for group in range(start // pooled, min((start + length - 1) // pooled + 1, words * WORD)):
            if bits[group // WORD] >> group % WORD & 1:
                for key in range(max(0, group * pooled - start), min(length, (group + 1) * pooled - start)):
                    scores[key * LANES + lane] = -math.inf


@inlined
def _mask(scores: Any, length: int, tile: Tile, lane: int, start: int, scale: float) -> Any:
    """Scale a vector's scores for base 2, with -inf where a lane does not see the key. Gives each lane's largest."""
    largest, position, starts, ends = full(-math.inf), full(start), load(tile[2] + lane), load(tile[3] + lane)
    factor = full(scale * LOG2_E)
    for at in range(0, length * LANES, LANES):
        score = if_less(position, starts, -math.inf, if_less(position, ends, load(scores + at) * factor, -math.inf))
        store(scores + at, score)
        position, largest = position + 1, if_less(largest, score, score, largest)
    return largest


@Kernel
def _forward(
    index: int, out: Any, logs: Any, q: Any, k: Any, v: Any, sinks: Any,
    tokens: Any, paths: Any, queries: int, width: int, heads: int, group: int, size: int, v_size: int,
    window: int, span: int, dropped: Any, words: int, pooled: int, scale: float,
) -> None:  # fmt: skip
    """One tile, for one head of keys. `logs` gets the binary log of each softmax's denominator."""
    head, number = divmod(index, (queries + width - 1) // width)
    k, v, used = k + head * size, v + head * v_size, min(width, queries - number * width)
    tile = scratch(WIDEST, INDEX), scratch(WIDEST, INDEX), scratch(WIDEST, FLOAT), scratch(WIDEST, FLOAT), used
    _find_lanes(tile, number * width, head, tokens, heads, group, window, span)
    columns, sums = scratch(WIDEST * size, q), scratch(WIDEST * v_size, FLOAT)
    scores, weights = scratch(CHUNK * LANES, FLOAT), scratch(CHUNK * LANES, q)
    largest, mass, shrink = scratch(WIDEST, FLOAT), scratch(WIDEST, FLOAT), scratch(LANES, FLOAT)
    as_columns(columns, q, tile[1], used, size)
    fetch_rows(out, tile[1], used, v_size)
    clear(sums, width * v_size)
    for lane in range(WIDEST):
        mass[lane] = sinks[tile[1][lane] % heads] * LOG2_E
    for lane in range(0, width, LANES):  # Each softmax starts from its sink.
        top = nearest_integer(load(mass + lane))
        store(largest + lane, top)
        store(mass + lane, exp2(load(mass + lane) - top, 0))
    segment = 0
    while segment < used:
        path, begin, end, segment = _next_run(tile, segment, tokens)
        for start in range(begin, end, CHUNK):
            length, first, last = _chunk(tile, start, end)
            keys = k, paths + (path + start), length, heads // group * size, size
            values = v, paths + (path + start), length, heads // group * v_size, v_size
            for lane in range(first // LANES * LANES, last, LANES):
                multiply_keys(scores, columns + lane * size, keys, values, lane <= first)
                if words:
                    _drop(scores, length, tile[1] + lane, heads, start, dropped, words, pooled)
                # Against a power of two, a weight rounds the same in any batch, so sampler and scorer agree.
                before, top = load(largest + lane), nearest_integer(_mask(scores, length, tile, lane, start, scale))
                top, summed = if_less(before, top, top, before), full(0)
                for at in range(0, length * LANES, 2 * LANES):
                    one, other = exp2(load(scores + at), top), exp2(load(scores + (at + LANES)), top)
                    store_pairs(weights + at, one, other)
                    summed += as_stored(weights, one) + as_stored(weights, other)
                store(shrink, exp2(before - top, 0))
                store(largest + lane, top)
                store(mass + lane, load(mass + lane) * load(shrink) + summed)
                for row in range(max(lane, first), min(lane + LANES, last)):
                    _scale(sums + row * v_size, sums + row * v_size, v_size, shrink[row - lane])
                mix(sums + lane * v_size, weights, values, first - lane, last - lane)
    for lane in range(used):
        _scale(out + tile[1][lane] * v_size, sums + lane * v_size, v_size, 1 / mass[lane])
        logs[tile[1][lane]] = largest[lane] + math.log2(mass[lane])


@inlined
def _scale(out: Any, row: Any, size: int, factor: float) -> None:
    for at in range(0, size, LANES):
        store(out + at, load(row + at) * factor)


@Kernel
def _backward(
    index: int, to_q: Any, to_k: Any, to_v: Any, to_out: Any, slots: int, shares: int,
    out: Any, logs: Any, q: Any, k: Any, v: Any,
    tokens: Any, paths: Any, queries: int, width: int, heads: int, group: int, size: int, v_size: int,
    window: int, span: int, dropped: Any, words: int, pooled: int, scale: float,
) -> None:  # fmt: skip
    """One of `shares` of the tiles, for one head of keys. It sums into its own slots of `to_k` and `to_v`."""
    share, head = divmod(index, heads // group)
    k, v, to_k, to_v = k + head * size, v + head * v_size, to_k + index * slots * size, to_v + index * slots * v_size
    clear(to_k, slots * size)
    clear(to_v, slots * v_size)
    lanes = scratch(WIDEST, INDEX), scratch(WIDEST, INDEX), scratch(WIDEST, FLOAT), scratch(WIDEST, FLOAT)
    columns, to_columns, sums = scratch(WIDEST * size, q), scratch(WIDEST * v_size, q), scratch(WIDEST * size, FLOAT)
    pairs, to_pairs = scratch(WIDEST * size, q), scratch(WIDEST * v_size, q)
    scores, to_weights = scratch(CHUNK * LANES, FLOAT), scratch(CHUNK * LANES, FLOAT)
    weights, to_scores, paired = scratch(CHUNK * WIDEST, q), scratch(CHUNK * WIDEST, q), scratch(CHUNK * LANES, q)
    log, mean, places = scratch(WIDEST, FLOAT), scratch(WIDEST, FLOAT), lanes[1]
    for offset in range(share * width, queries, shares * width):
        used = min(width, queries - offset)
        tile = (*lanes, used)
        _find_lanes(tile, offset, head, tokens, heads, group, window, span)
        as_columns(columns, q, places, used, size)
        as_columns(to_columns, to_out, places, used, v_size)
        as_pairs(pairs, q, places, used, size)
        as_pairs(to_pairs, to_out, places, used, v_size)
        clear(sums, width * size)
        for lane in range(width):
            summed = full(0)
            for at in range(places[lane] * v_size, (places[lane] + 1) * v_size, LANES):
                summed += load(out + at) * load(to_out + at)
            log[lane], mean[lane] = logs[places[lane]], total(summed)
        segment = 0
        while segment < used:
            path, begin, end, segment = _next_run(tile, segment, tokens)
            for start in range(begin, end, CHUNK):
                length, first, last = _chunk(tile, start, end)
                keys = k, paths + (path + start), length, heads // group * size, size
                values = v, paths + (path + start), length, heads // group * v_size, v_size
                for lane in range(first // LANES * LANES, last, LANES):
                    multiply_keys(scores, columns + lane * size, keys, values, lane <= first)
                    multiply_keys(to_weights, to_columns + lane * v_size, values, values, lane < 0)
                    if words:
                        _drop(scores, length, places + lane, heads, start, dropped, words, pooled)
                    _mask(scores, length, tile, lane, start, scale)
                    for key in range(length):
                        weight = exp2(load(scores + key * LANES) - load(log + lane), 0)
                        store(weights + (key * WIDEST + lane), weight)
                        to_score = weight * (load(to_weights + key * LANES) - load(mean + lane)) * scale
                        store(to_scores + (key * WIDEST + lane), to_score)
                    for key in range(0, length, 2):
                        row = to_scores + (key * WIDEST + lane)
                        store_pairs(paired + key * LANES, row, row + WIDEST)
                    mix(sums + lane * size, paired, keys, first - lane, last - lane)
                scatter(to_k, to_scores, pairs, keys, first, last)
                scatter(to_v, weights, to_pairs, values, first, last)
        for lane in range(used):
            _scale(to_q + places[lane] * size, sums + lane * size, size, 1.0)


class _Plan(NamedTuple):
    """The last arguments of both kernels."""

    tokens: Tensor
    paths: Tensor
    queries: int
    """For each head of keys: the tokens, times the `group` of query heads that share it."""
    width: int
    """The lanes of a tile."""
    heads: int
    group: int
    size: int
    v_size: int
    window: int
    span: int
    """Of the model's chunks, where its attention is chunked."""
    dropped: Tensor
    words: int
    """In a row of `dropped`; 0 if no key is."""
    pooled: int
    scale: float


@cache
def _no_sinks(heads: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.full([heads], -1e30, dtype=torch.float32, device="cpu")


def _attended(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, plan: _Plan) -> tuple[Tensor, Tensor]:
    out, logs = q.new_empty(*q.shape[:2], plan.v_size), q.new_empty(q.shape[:2], dtype=torch.float32)
    _forward(-(-plan.queries // plan.width) * k.shape[1], out, logs, q, k, v, sinks, *plan)
    return out, logs


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, plan: _Plan) -> Tensor:
        ctx.plan, (out, logs) = plan, _attended(q, k, v, sinks, plan)
        ctx.save_for_backward(out, logs, q, k, v, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        out, logs, q, k, v, sinks = ctx.saved_tensors
        (slots, kv_heads, _), threads = k.shape, torch.get_num_threads()
        shares, to_out, to_q = threads // math.gcd(threads, kv_heads), grads[0].contiguous(), torch.empty_like(q)
        sums = [x.new_empty(shares, kv_heads, slots, x.shape[2], dtype=torch.float32) for x in (k, v)]
        _backward(shares * kv_heads, to_q, *sums, to_out, slots, shares, out, logs, q, k, v, *ctx.plan)
        to_k, to_v = (each.sum(0).transpose(0, 1).to(k.dtype, memory_format=torch.contiguous_format) for each in sums)
        if not ctx.needs_input_grad[3]:
            return to_q, to_k, to_v, None, None
        to_sinks = -((sinks * LOG2_E - logs).exp2() * torch.linalg.vecdot(out.float(), to_out.float())).sum(0)
        return to_q, to_k, to_v, to_sinks, None


def serves(size: int, value_size: int, softcap: float | None) -> bool:
    return not (size % LANES or value_size % LANES or softcap)


class LaneAttention:
    """The plan for one flat batch, made once and used by every layer."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        rows = accumulate((segment.new for segment in segments), initial=0)
        ordered = sorted(zip(rows, segments, strict=False), key=lambda item: item[1].slots.tobytes())
        fields, before, path = [], segments[0].slots[:0], 0
        for row, (slots, new) in ordered:
            # Two paths of a tree never meet again once they part.
            shared = np.count_nonzero(before[: len(slots)] == slots[: len(before)])
            fields.append((row, len(slots) - new, path, shared))
            before, path = slots, path + len(slots)
        counts = np.array([segment.new for _, segment in ordered])
        tokens = np.repeat(np.array(fields, np.int64), counts, 0)
        tokens[:, :_PATH] += (np.arange(len(tokens)) - np.repeat(counts.cumsum() - counts, counts))[:, None]
        self._segments, self._tokens = segments, torch.from_numpy(tokens)
        spare = np.full(ROWS + AHEAD, before[0])  # which the last chunk reads, and masks
        self._paths = torch.from_numpy(
            np.concatenate([*(segment.slots for _, segment in ordered), spare], dtype=np.int64)
        )

    def only(self, rows: Tensor) -> LaneAttention:
        """The plan for the queries at some `rows`, which are distinct and in order."""
        tokens, wanted, twin = self._tokens.numpy(), rows.numpy(), copy.copy(self)
        kept = np.flatnonzero(np.isin(tokens[:, _ROW], wanted))
        # A token shares with the last one kept what the segments between them all do, as far as that one sees.
        starts_segment = np.diff(tokens[:, _PATH], prepend=-1) != 0
        shared = np.where(starts_segment, tokens[:, _SHARED], _FAR)[: kept[-1] + 1]
        shared = np.minimum.reduceat(shared, np.append(0, kept[:-1] + 1))
        tokens = tokens[kept]
        shared[1:] = np.minimum(shared[1:], tokens[:-1, _POSITION] + 1)
        _, first, segment = np.unique(tokens[:, _PATH], return_index=True, return_inverse=True)
        tokens[:, _ROW], tokens[:, _SHARED] = np.searchsorted(wanted, tokens[:, _ROW]), shared[first][segment]
        twin._tokens = torch.from_numpy(tokens)
        return twin

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        """Attention of the flat batch's queries [T, heads, D] to keys and values [slots, kv_heads, D], with no cap."""
        length, heads, size = q.shape
        group = heads // k.shape[1]
        width = min(WIDEST, LANES * (1 + length * heads // (4 * LANES * torch.get_num_threads())))
        sizes, (window, span) = (length * group, width, heads, group, size, v.shape[2]), rule.mask
        dropped = dropped_groups(rule.indexer, self._segments)
        selection = (dropped.bits, dropped.bits.shape[1], dropped.size) if dropped else (self._tokens, 0, 1)
        plan = _Plan(self._tokens, self._paths, *sizes, window or _FAR, span or _FAR, *selection, float(rule.scale))
        sinks = _no_sinks(heads) if rule.sinks is None else rule.sinks.float().contiguous()
        inputs = q.contiguous(), k.contiguous(), v.contiguous(), sinks, plan
        return _Attention.apply(*inputs) if torch.is_grad_enabled() else _attended(*inputs)[0]
