"""Attention over a prefix tree from stock torch operators, for sampling and for training, on any device.

Queries are cut into tiles. A tile gathers the keys that its queries can see, shared ones once, and tiles of like size
go through one batched call. So the cost follows what each sequence can see, and not the size of the pool.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from .attention import Run

# Costs are counted in query-key pairs.
_CALL_COST = 4000
_MOST_PAIRS = 1 << 20
_MOST_KEYS = 1 << 14


@dataclass
class _Tile:
    queries: int = 0
    keys: int = 0
    pieces: list[tuple[int, Run, int]] = field(default_factory=list)
    """Each run's first row in the flat batch, the run, and how many keys it shares with the piece before it."""


def _pieces(runs: Sequence[Run], key_cost: int) -> Iterator[tuple[int, Run]]:
    """The runs in prefix order, long ones cut to the length at which reading keys again costs what masking wastes."""
    rows = accumulate((run.new for run in runs), initial=0)
    for row, (slots, new) in sorted(zip(rows, runs, strict=False), key=lambda item: item[1].slots.tobytes()):
        while new:
            seen = len(slots) - new
            count = math.ceil(new / math.ceil(new / max(48, math.isqrt(2 * seen * key_cost))))
            yield row, Run(slots[: seen + count], count)
            row, new = row + count, new - count


def _tiles(runs: Sequence[Run], key_cost: int) -> list[_Tile]:
    """Let neighbouring pieces share a tile while that is cheaper than reading their common keys twice."""
    tiles: list[_Tile] = []
    for row, run in _pieces(runs, key_cost):
        shared, length = 0, len(run.slots)
        if tiles:
            tile, before = tiles[-1], tiles[-1].pieces[-1][1].slots
            # Two paths of a tree never meet again once they part.
            shared = int(np.count_nonzero(before[:length] == run.slots[: len(before)]))
            together = (tile.keys + length - shared) * (key_cost + tile.queries + run.new)
            if together > tile.keys * (key_cost + tile.queries) + length * (key_cost + run.new):
                shared = 0
        if not shared:
            tiles.append(_Tile())
        tiles[-1].pieces.append((row, run, shared))
        tiles[-1].queries += run.new
        tiles[-1].keys += length - shared
    return tiles


class _Batch:
    """Tiles padded to one shape: B tiles of Q queries and K keys."""

    def __init__(self, tiles: list[_Tile], device: torch.device) -> None:
        self.shape = count, queries, keys = len(tiles), max(t.queries for t in tiles), max(t.keys for t in tiles)
        self.rows = np.full((count, queries), -1)
        slots = np.full((count, keys), tiles[0].pieces[0][1].slots[0])
        self._query_at, self._key_at = np.zeros((count, queries), np.int32), np.zeros((count, keys), np.int32)
        self._on_path = np.zeros((count, queries, keys), bool)
        self._on_path[:, :, 0] = True  # padding queries see one key, so that they stay finite
        for index, tile in enumerate(tiles):
            query = key = 0
            path = np.zeros(keys, bool)
            for row, run, shared in tile.pieces:
                length, new = len(run.slots), slice(query, query + run.new)
                own = slice(key, key + length - shared)
                path &= self._key_at[index] < shared
                path[own] = True
                slots[index, own], self._key_at[index, own] = run.slots[shared:], np.arange(shared, length)
                self.rows[index, new] = np.arange(row, row + run.new)
                self._query_at[index, new] = np.arange(length - run.new, length)
                self._on_path[index, new] = path
                query, key = new.stop, own.stop
        self.slots = torch.from_numpy(slots.reshape(-1)).to(device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def _mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor:
        """0 where a query sees a key, else minus infinity.  -> [B, 1, Q * repeats, K]"""
        if (window, repeats) not in self._masks:
            query_at, key_at = self._query_at[:, :, None], self._key_at[:, None, :]
            hidden = ~self._on_path | (key_at > query_at)
            if window:
                hidden |= key_at <= query_at - window
            hidden = torch.from_numpy(hidden).to(like.device).repeat(1, repeats, 1)[:, None]
            self._masks[window, repeats] = like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
        return self._masks[window, repeats]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
        """[B * Q, heads, D], [B * K, kv_heads, D], [B * K, kv_heads, Dv] -> [B * Q, heads, Dv]"""
        (count, queries, keys), heads, kv_heads = self.shape, q.shape[1], k.shape[1]
        q = q.view(count, queries, heads, -1).transpose(1, 2)
        k, v = k.view(count, keys, kv_heads, -1).transpose(1, 2), v.view(count, keys, kv_heads, -1).transpose(1, 2)
        # With few queries, the heads that share keys are stacked as further queries, for one read of those keys.
        stacked = heads // kv_heads if cap or queries <= 64 else 1
        q, mask = q.reshape(count, heads // stacked, stacked * queries, -1), self._mask(window, stacked, q)
        if cap:
            out = checkpoint(_capped_attention, q, k, v, mask, scale, cap, use_reentrant=False)
        else:
            out = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=stacked == 1)
        assert out is not None
        return out.reshape(count, heads, queries, -1).transpose(1, 2).reshape(count * queries, heads, -1)


def _capped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    scores = torch.tanh((q @ k.mT).float() * (scale / cap)) * cap
    return (scores + mask).softmax(-1).to(v.dtype) @ v


def _batches(tiles: list[_Tile], key_cost: int) -> Iterator[list[_Tile]]:
    """Group tiles while padding them to one shape costs less than another call would."""
    batch: list[_Tile] = []
    queries = keys = 0
    for tile in sorted(tiles, key=lambda tile: (-(tile.queries**2).bit_length(), -tile.keys)):
        apart = len(batch) * keys * (key_cost + queries) + tile.keys * (key_cost + tile.queries) + _CALL_COST
        queries, keys = max(queries, tile.queries), max(keys, tile.keys)
        gathered = (len(batch) + 1) * keys
        too_large = gathered > _MOST_KEYS or gathered * queries > _MOST_PAIRS
        if batch and (too_large or gathered * (key_cost + queries) > apart):
            yield batch
            batch, queries, keys = [], tile.queries, tile.keys
        batch.append(tile)
    yield batch


class TiledAttention:
    """The plan for one flat batch, made once and used by every layer."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        key_cost = 24 if torch.is_grad_enabled() else 6  # of gathering a key, which training also stores and sums into
        self.batches = [_Batch(tiles, device) for tiles in _batches(_tiles(runs, key_cost), key_cost)]
        rows = np.concatenate([batch.rows.reshape(-1) for batch in self.batches])
        self.rows = torch.from_numpy(rows.clip(0)).to(device)
        self.back = torch.from_numpy(rows.argsort()[np.count_nonzero(rows < 0) :]).to(device)
        self.slots = torch.cat([batch.slots for batch in self.batches])

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """Attention of the flat batch's queries [T, heads, D] to keys and values [slots, kv_heads, D]."""
        queries = q.index_select(0, self.rows).split([batch.rows.size for batch in self.batches])
        parts = zip(self.batches, queries, self._gather(k), self._gather(v), strict=True)
        out = [batch.attend(*tensors, scale, window, softcap) for batch, *tensors in parts]
        return (torch.cat(out) if len(out) > 1 else out[0]).index_select(0, self.back)

    def _gather(self, source: Tensor) -> Iterable[Tensor]:
        if not source.requires_grad:  # a batch at a time, to stay in the processor's cache
            return (source.index_select(0, batch.slots) for batch in self.batches)
        return gather_rows(source, self.slots).split([len(batch.slots) for batch in self.batches])


class _Gather(torch.autograd.Function):
    """`index_select` whose gradients are summed in float32: a shared prefix gets one from every tile."""

    @staticmethod
    def forward(ctx, source: Tensor, rows: Tensor) -> Tensor:  # noqa: ANN001
        ctx.rows, ctx.shape = rows, source.shape
        return source.index_select(0, rows)

    @staticmethod
    def backward(ctx, *grads: Tensor) -> tuple[Tensor, None]:  # noqa: ANN001
        total = grads[0].new_zeros(ctx.shape, dtype=torch.float32).flatten(1)
        return total.index_add_(0, ctx.rows, grads[0].flatten(1).float()).view(ctx.shape).to(grads[0].dtype), None


def gather_rows(source: Tensor, rows: Tensor) -> Tensor:
    return _Gather.apply(source, rows)
