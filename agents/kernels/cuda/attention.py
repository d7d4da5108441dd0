"""Attention by the kernels: over the pool for sampling, and over a packed tree, with gradients, for training.

Both are torch operators, so that `torch.compile` takes a whole layer as one graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...model.attention import AttentionRule, Segment
from ..selection import dropped_groups
from . import attention_kernels as kernels

_LANES = 64
_SPAN_KEYS, _SPAN_QUERIES = 64, 512


def _cut(lengths: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut stretches into pieces of at most `most`. For each piece: its stretch, and its offset in that."""
    counts = -(-lengths // most)
    stretch = np.repeat(np.arange(len(lengths)), counts)
    return stretch, (np.arange(len(stretch)) - (counts.cumsum() - counts)[stretch]) * most


def tile_length(config: Any) -> int:
    """The tokens in a tile: as many as fill a block of lanes. Any other number would be as right, but slower."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    return max(1, _LANES * (getattr(config, "num_key_value_heads", None) or heads) // heads)


class Layout:
    """A flat batch of T tokens as the forward kernel reads it. Its table is the segments' slots, end to end."""

    def __init__(self, segments: Sequence[Segment], tile: int) -> None:
        lengths, new = np.array([[len(segment.slots) for segment in segments], [segment.new for segment in segments]])
        starts, rows, seen = lengths.cumsum() - lengths, new.cumsum() - new, lengths - new
        self.table_size = int(lengths.sum())
        segment, offset = _cut(new, tile)
        count = np.minimum(tile, new[segment] - offset)
        self.tiles = np.stack([rows[segment] + offset, count, seen[segment] + offset, starts[segment]], 1)
        """[at most T, 4]"""
        segment, offset = _cut(new, 1)
        self.positions = seen[segment] + offset
        """[T]"""
        self.entries = starts[segment] + self.positions
        """[T]: where in the table each token's own slot is."""


def _settings(rule: AttentionRule, segments: Sequence[Segment]) -> tuple[Any, ...]:
    """The rule as the last arguments of an operator: sinks, dropped, pooled, scale, window, chunk, cap."""
    dropped, (window, chunk) = dropped_groups(rule.indexer, segments) if rule.indexer else None, rule.mask
    return rule.sinks, *(dropped or (None, 0)), rule.scale, window or 0, chunk or 0, rule.softcap or 0.0


def _words(dropped: Tensor | None) -> int:
    return 0 if dropped is None else dropped.shape[1]


def _forward(
    q: Tensor, k: Tensor, v: Tensor, tiles: Tensor, table: Tensor, tile: int,
    sinks: Tensor | None, dropped: Tensor | None, pooled: int, scale: float, window: int, chunk: int, cap: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rows that no tile covers are zero.  -> [T, heads, Dv], log-normalisers [T, heads]"""
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)
    constants = kernels.constants(q, v, window, chunk, pooled, cap)
    grid = len(tiles), v.shape[1], -(-tile * constants["GROUP"] // constants["LANES"])
    inputs = q.contiguous(), k.contiguous(), v.contiguous(), sinks
    with torch.cuda.device_of(q):
        kernels.forward[grid](*inputs, out, lse, tiles, table, dropped, _words(dropped), scale, **constants)  # pyright: ignore
    return out, lse


@torch.library.custom_op("turngym::pool_attention", mutates_args=("keys", "values"))
def _pool_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, written: Tensor,
    tiles: Tensor, table: Tensor, tile: int,
    sinks: Tensor | None, dropped: Tensor | None, pooled: int, scale: float, window: int, chunk: int, cap: float,
) -> Tensor:  # fmt: skip
    keys.index_copy_(0, written, k)
    values.index_copy_(0, written, v)
    return _forward(q, keys, values, tiles, table, tile, sinks, dropped, pooled, scale, window, chunk, cap)[0]


@_pool_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


@dataclass
class _PoolLayer:
    """One layer's attention: it stores the new keys and values at the `written` slots, then reads the pool."""

    keys: Tensor
    values: Tensor
    written: Tensor
    tiles: Tensor
    table: Tensor
    tile: int

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        assert rule.indexer is None, "this pool has no room for an indexer's keys"
        plan = self.written, self.tiles, self.table, self.tile
        return _pool_attention(q, k, v, self.keys, self.values, *plan, *_settings(rule, ()))


class Pool:
    """Attention for one pass of the sampler. Each layer has keys and values [slots, kv_heads, D]."""

    def __init__(self, layers: Mapping[int, tuple[Tensor, Tensor]], *plan: Any) -> None:
        self.layers, self.plan = layers, plan

    def layer(self, index: int) -> _PoolLayer:
        return _PoolLayer(*self.layers[index], *self.plan)

    def __call__(self, layer: int, *inputs: Any) -> Tensor:
        return self.layer(layer)(layer, *inputs)


class SlotAttention:
    """The plan for a pass without gradients, whose keys and values are given for every slot. Every layer uses it."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, tile: int) -> None:
        arrays = Layout(segments, tile).tiles, np.concatenate([segment.slots for segment in segments])
        self.tiles, self.table = (torch.from_numpy(array.astype(np.int32)).to(device) for array in arrays)
        self.segments, self.tile = segments, tile

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        return _forward(q, k, v, self.tiles, self.table, self.tile, *_settings(rule, self.segments))[0]


@torch.library.custom_op("turngym::tree_attention", mutates_args=())
def _tree_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, ends: Tensor, positions: Tensor,
    tiles: Tensor, table: Tensor, tile: int,
    sinks: Tensor | None, dropped: Tensor | None, pooled: int, scale: float, window: int, chunk: int, cap: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _forward(q, k, v, tiles, table, tile, sinks, dropped, pooled, scale, window, chunk, cap)


@_tree_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)


@torch.library.custom_op("turngym::tree_attention_backward", mutates_args=())
def _tree_gradients(
    d_out: Tensor, delta: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor,
    spans: Tensor, ends: Tensor, positions: Tensor,
    dropped: Tensor | None, pooled: int, scale: float, window: int, chunk: int, cap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d_q, d_k, d_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
    constants = kernels.constants(q, v, window, chunk, pooled, cap, for_backward=True)
    grid = len(spans), v.shape[1], _SPAN_KEYS // constants["KEYS"]
    inputs = (x.contiguous() for x in (q, k, v, lse, d_out, delta))
    plan = spans, ends, positions, dropped, _words(dropped)
    with torch.cuda.device_of(q):
        kernels.backward[grid](*inputs, d_q, d_k, d_v, *plan, scale, **constants)  # pyright: ignore
    return d_q, d_k, d_v


@_tree_gradients.register_fake
def _(d_out: Tensor, delta: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape, dtype=torch.float32) for x in (q, k, v))


def _keep(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, inputs[9], *inputs[:6], inputs[10])
    ctx.settings = inputs[11:]


def _differentiate(ctx: Any, d_out: Tensor, _d_lse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, sinks, *inputs = ctx.saved_tensors
    delta = (out.float() * d_out.float()).sum(2)
    grads = (grad.to(out.dtype) for grad in _tree_gradients(d_out, delta, lse, *inputs, *ctx.settings))
    d_sinks = None if sinks is None else -((sinks - lse).exp() * delta).sum(0).to(sinks.dtype)
    return *grads, *[None] * 6, d_sinks, *[None] * 6


_tree_attention.register_autograd(_differentiate, setup_context=_keep)


class TreeAttention:
    """The plan for a tree packed depth-first, whose segments' slots are its own rows. Every layer uses it."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, tile: int) -> None:
        layout = Layout(segments, tile)
        ends = np.empty_like(layout.positions)
        for segment in segments:  # the last segment that passes through a row ends its subtree
            ends[segment.slots] = segment.slots[-1] + 1
        # Every query sees the system prompt, so its queries are dealt out in spans, or one program would have them all.
        firsts = np.arange(0, len(ends), _SPAN_KEYS)
        reach = np.maximum.reduceat(ends, firsts)
        block, offset = _cut(reach - firsts, _SPAN_QUERIES)
        keys, queries = firsts[block], firsts[block] + offset
        spans = np.stack([keys, np.minimum(keys + _SPAN_KEYS, len(ends)), queries, queries + _SPAN_QUERIES], 1)
        # An empty span and tile, since torch would compile a layer again for a tensor of length 1.
        spans, tiles = (np.pad(array, ((0, 1), (0, 0))) for array in (spans, layout.tiles))
        arrays = spans, ends, layout.positions, tiles, np.concatenate([segment.slots for segment in segments])
        self.plan = tuple(torch.from_numpy(array.astype(np.int32)).to(device) for array in arrays)
        self.segments, self.tile = segments, tile

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        return _tree_attention(q, k, v, *self.plan, self.tile, *_settings(rule, self.segments))[0]
