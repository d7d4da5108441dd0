"""Attention over a plan of tiles, from plain matrix products, for sampling and for training on any device.

On a CPU these are over twice as fast as `scaled_dot_product_attention`. As in flash attention, the backward pass
computes the probabilities again, so memory stays linear in the tokens.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.attention import AttentionRule, Mask, Segment
from ..model.network import Network
from .selection import Dropped, dropped_groups
from .tiles import Block, plan

_KEY_COST = {False: 8, True: 16}
"""Of gathering a key, in query-key pairs. Training also sums gradients into it."""


class _Options(NamedTuple):
    scale: float
    cap: float | None
    sharp: bool
    dropped: Dropped | None


class _Indexed:
    """A block for one shape of layer. Its indices address heads, so that gathering also makes the layout N.

    N = kv_heads * B is the batch of the products, and the G query heads that share keys are stacked as G * Q rows.
    """

    def __init__(self, block: Block, heads: int, kv_heads: int, mask: Mask, like: Tensor) -> None:
        group, kv_head = heads // kv_heads, np.arange(kv_heads)[:, None, None]
        head = (kv_head * group + np.arange(group)[:, None])[:, None]
        rows = block.rows[:, None, :]
        self.queries = np.where(rows < 0, -1, rows * heads + head).reshape(-1)
        self.keys = torch.from_numpy((block.slots * kv_heads + kv_head).reshape(-1)).to(like.device)
        unseen = torch.from_numpy(block.unseen(mask)[:, None]).to(like.device)
        self.mask = like.new_zeros(unseen.shape).masked_fill_(unseen, -math.inf)
        self.count, self.shape = kv_heads * len(rows), (kv_heads, len(rows), group, *unseen.shape[2:])
        self._at = block.rows, block.key_at

    def gather(self, source: Tensor) -> Tensor:
        """[slots * kv_heads, D] -> [N, K, D]"""
        return source.index_select(0, self.keys).view(self.count, self.shape[-1], -1)

    def probabilities(self, q: Tensor, k: Tensor, sinks: Tensor | None, options: _Options) -> tuple[Tensor, Any, Any]:
        """Also those of the sinks, and the tanh of a soft-cap.  [N, G * Q, D], [N, K, D], [heads] -> [N, G * Q, K]"""
        scale, cap, sharp, dropped = options
        scores, tanh = torch.bmm(q.float(), k.float().mT) if sharp else torch.bmm(q, k.mT), None
        if cap:
            tanh = scores.float().mul_(scale / cap).tanh_()
            scores, scale = tanh.clone(), cap
        by_head = torch.add(self.mask, scores.view(self.shape), alpha=scale, out=scores.view(self.shape))
        if dropped:
            by_head.masked_fill_(dropped.hides(*self._at)[:, None], -math.inf)
        if sinks is None:
            return scores.softmax(2).to(q.dtype), None, tanh
        column = sinks.to(scores.dtype).view(len(by_head), 1, -1, 1, 1).expand(*self.shape[:-1], 1)
        weights = torch.cat([by_head, column], 4).view(*scores.shape[:2], -1).softmax(2).to(q.dtype)
        return weights[..., :-1].contiguous(), weights[..., -1], tanh


class _Layout:
    """All blocks for one shape of layer, their queries one after another."""

    def __init__(self, blocks: list[_Indexed], device: torch.device) -> None:
        rows = np.concatenate([block.queries for block in blocks])
        self.blocks, self.sizes = blocks, [len(block.queries) for block in blocks]
        self.rows = torch.from_numpy(rows.clip(0)).to(device)
        back = np.empty(rows.max() + 1, np.int64)
        back[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        self.back = torch.from_numpy(back).to(device)

    def split(self, tiled: Tensor) -> list[Tensor]:
        parts = zip(self.blocks, tiled.split_with_sizes(self.sizes), strict=True)
        return [part.view(block.count, -1, tiled.shape[1]) for block, part in parts]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: _Options) -> Tensor:
        """[T * heads, D], [slots * kv_heads, D], [slots * kv_heads, Dv] -> [T * heads, Dv]"""
        out = q.new_empty(len(self.rows), v.shape[1])
        for block, queries, part in zip(
            self.blocks, self.split(q.index_select(0, self.rows)), self.split(out), strict=True
        ):
            torch.bmm(block.probabilities(queries, block.gather(k), sinks, options)[0], block.gather(v), out=part)
        return out.index_select(0, self.back)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: _Options
    ) -> tuple[Tensor | None, ...]:
        grads = self.split(grad.new_zeros(len(self.rows), grad.shape[1]).index_copy_(0, self.back, grad))
        tiled = q.index_select(0, self.rows)  # a block's queries give way to their gradients
        # A shared prefix gets a gradient from every tile, which bfloat16 could not sum.
        to_k, to_v = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
        to_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for block, queries, to_out in zip(self.blocks, self.split(tiled), grads, strict=True):
            keys = block.gather(k)
            weights, sunk, tanh = block.probabilities(queries, keys, sinks, options)
            to_v.index_add_(0, block.keys, torch.bmm(weights.mT, to_out).flatten(0, 1).float())
            to_weights = torch.bmm(to_out, block.gather(v).mT)
            to_scores = torch._softmax_backward_data(to_weights, weights, 2, q.dtype)
            if to_sinks is not None:
                lost = sunk * (weights * to_weights).sum(2, dtype=torch.float32)
                to_sinks -= lost.view(block.shape[:-1]).sum((1, 3)).flatten()
            if options.cap:
                to_scores *= 1 - tanh.square_()
            to_k.index_add_(0, block.keys, torch.bmm(to_scores.mT, queries).flatten(0, 1).float())
            torch.bmm(to_scores, keys, out=queries)
        to_q = tiled.index_select(0, self.back).mul_(options.scale)
        return to_q, to_k.mul_(options.scale).to(k.dtype), to_v.to(v.dtype), to_sinks


class _Trainable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, layout: _Layout, options: _Options) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.layout, ctx.options = layout, options
        return layout.forward(q, k, v, sinks, options)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.layout.backward(grads[0], *ctx.saved_tensors, ctx.options), None, None


class TiledAttention:
    """The plan for one flat batch, made once and used by every layer."""

    def __init__(self, segments: Sequence[Segment], network: Network) -> None:
        self._blocks, self._sharp = plan(segments, _KEY_COST[torch.is_grad_enabled()]), network.traits.sharp_layers
        self._segments, self._layouts = segments, dict[tuple[int, int, Mask], _Layout]()

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        """Attention of the flat batch's queries [T, heads, D] to keys and values [slots, kv_heads, D]."""
        (tokens, heads, _), kv_heads = q.shape, k.shape[1]
        if (kind := (heads, kv_heads, rule.mask)) not in self._layouts:
            self._layouts[kind] = _Layout([_Indexed(block, *kind, q) for block in self._blocks], q.device)
        options = _Options(rule.scale, rule.softcap, layer in self._sharp, dropped_groups(rule.indexer, self._segments))
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        if torch.is_grad_enabled():
            return _Trainable.apply(q, k, v, rule.sinks, self._layouts[kind], options).view(tokens, heads, -1)
        return self._layouts[kind].forward(q, k, v, rule.sinks, options).view(tokens, heads, -1)
