"""Attention over a plan of tiles, from plain matrix products, for sampling and for training on any device.

On a CPU these are over twice as fast as `scaled_dot_product_attention`. As in flash attention, the backward pass
computes the probabilities again, so memory stays linear in the tokens.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.attention import Segment
from ..model.network import Network
from .tiles import Block, plan

_KEY_COST = {False: 8, True: 16}
"""Of gathering a key, in query-key pairs. Training also sums gradients into it."""


class _Indexed:
    """A block for one shape of layer. Its indices address heads, so that gathering also makes the layout N.

    N = kv_heads * B is the batch of the products, and the G query heads that share keys are stacked as G * Q rows.
    """

    def __init__(self, block: Block, heads: int, kv_heads: int, window: int | None, like: Tensor) -> None:
        group, kv_head = heads // kv_heads, np.arange(kv_heads)[:, None, None]
        head = (kv_head * group + np.arange(group)[:, None])[:, None]
        rows = block.rows[:, None, :]
        self.queries = np.where(rows < 0, -1, rows * heads + head).reshape(-1)
        self.keys = torch.from_numpy((block.slots * kv_heads + kv_head).reshape(-1)).to(like.device)
        unseen = torch.from_numpy(block.unseen(window)[:, None]).to(like.device)
        self.mask = like.new_zeros(unseen.shape).masked_fill_(unseen, -math.inf)
        self.count, self.shape = kv_heads * len(rows), (kv_heads, len(rows), group, *unseen.shape[2:])

    def gather(self, source: Tensor) -> Tensor:
        """[slots * kv_heads, D] -> [N, K, D]"""
        return source.index_select(0, self.keys).view(self.count, self.shape[-1], -1)

    def probabilities(self, q: Tensor, k: Tensor, scale: float, cap: float | None, sharp: bool) -> tuple[Tensor, Any]:
        """Also the tanh of a soft-cap.  [N, G * Q, D], [N, K, D] -> [N, G * Q, K]"""
        scores, tanh = torch.bmm(q.float(), k.float().mT) if sharp else torch.bmm(q, k.mT), None
        if cap:
            tanh = scores.float().mul_(scale / cap).tanh_()
            scores, scale = tanh.clone(), cap
        torch.add(self.mask, scores.view(self.shape), alpha=scale, out=scores.view(self.shape))
        return scores.softmax(2).to(q.dtype), tanh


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

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, sharp: bool) -> Tensor:
        """[T * heads, D], [slots * kv_heads, D], [slots * kv_heads, Dv] -> [T * heads, Dv]"""
        out = q.new_empty(len(self.rows), v.shape[1])
        for block, queries, part in zip(
            self.blocks, self.split(q.index_select(0, self.rows)), self.split(out), strict=True
        ):
            torch.bmm(block.probabilities(queries, block.gather(k), scale, cap, sharp)[0], block.gather(v), out=part)
        return out.index_select(0, self.back)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, sharp: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads = self.split(grad.new_zeros(len(self.rows), grad.shape[1]).index_copy_(0, self.back, grad))
        tiled = q.index_select(0, self.rows)  # a block's queries give way to their gradients
        # A shared prefix gets a gradient from every tile, which bfloat16 could not sum.
        to_k, to_v = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
        for block, queries, to_out in zip(self.blocks, self.split(tiled), grads, strict=True):
            keys = block.gather(k)
            weights, tanh = block.probabilities(queries, keys, scale, cap, sharp)
            to_v.index_add_(0, block.keys, torch.bmm(weights.mT, to_out).flatten(0, 1).float())
            to_scores = torch._softmax_backward_data(torch.bmm(to_out, block.gather(v).mT), weights, 2, q.dtype)
            if cap:
                to_scores *= 1 - tanh.square_()
            to_k.index_add_(0, block.keys, torch.bmm(to_scores.mT, queries).flatten(0, 1).float())
            torch.bmm(to_scores, keys, out=queries)
        return tiled.index_select(0, self.back).mul_(scale), to_k.mul_(scale).to(k.dtype), to_v.to(v.dtype)


class _Trainable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: _Layout, options: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.rule = partial(layout.backward, **options)
        return layout.forward(q, k, v, **options)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.rule(grads[0], *ctx.saved_tensors), None, None


class TiledAttention:
    """The plan for one flat batch, made once and used by every layer."""

    def __init__(self, segments: Sequence[Segment], network: Network) -> None:
        self._blocks, self._sharp = plan(segments, _KEY_COST[torch.is_grad_enabled()]), network.traits.sharp_layers
        self._layouts: dict[tuple[int, int, int | None], _Layout] = {}

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """Attention of the flat batch's queries [T, heads, D] to keys and values [slots, kv_heads, D]."""
        (tokens, heads, _), kv_heads = q.shape, k.shape[1]
        if (kind := (heads, kv_heads, window)) not in self._layouts:
            self._layouts[kind] = _Layout([_Indexed(block, *kind, q) for block in self._blocks], q.device)
        options = {"scale": scale, "cap": softcap, "sharp": layer in self._sharp}
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        if torch.is_grad_enabled():
            return _Trainable.apply(q, k, v, self._layouts[kind], options).view(tokens, heads, -1)
        return self._layouts[kind].forward(q, k, v, **options).view(tokens, heads, -1)
