# pyright: basic, reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false
"""From a chunk of raw logits to log-probs and entropy in one pass each way, with no float32 copy of the chunk."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .attention_kernels import soft_cap, through_soft_cap

LAUNCH = {"BLOCK": 4096, "num_warps": 8}


@triton.jit
def forward(
    raw: tensor, targets: tensor, stats: tensor, scale: float, sharpness: float,
    V: constexpr, CAP: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program for each row. Its three `stats` are the target's log-prob, the entropy and the log-normaliser."""
    row = tl.program_id(0).to(tl.int64)
    top, total, moment = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, V, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logit = soft_cap(tl.load(raw + row * V + column, column < V, 0.0).to(tl.float32) * scale, CAP) * sharpness
        new_top = tl.maximum(top, tl.max(tl.where(column < V, logit, -1e30), 0))
        weight, decay = tl.exp(tl.where(column < V, logit - new_top, float("-inf"))), tl.exp(top - new_top)
        moment = (moment + total * (top - new_top)) * decay + tl.sum(weight * (logit - new_top), 0)
        total = total * decay + tl.sum(weight, 0)
        top = new_top
    picked = soft_cap(tl.load(raw + row * V + tl.load(targets + row)).to(tl.float32) * scale, CAP) * sharpness
    tl.store(stats + row * 3, picked - top - tl.log(total))
    tl.store(stats + row * 3 + 1, tl.log(total) - moment / total)
    tl.store(stats + row * 3 + 2, top + tl.log(total))


@triton.jit
def backward(
    raw: tensor, targets: tensor, stats: tensor, d_scores: tensor, d_raw: tensor, scale: float, sharpness: float,
    V: constexpr, CAP: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program for each block of each row. `d_scores` has the gradients of a row's log-prob and entropy."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    capped = soft_cap(tl.load(raw + row * V + column, column < V, 0.0).to(tl.float32) * scale, CAP)
    logprob = tl.where(column < V, capped * sharpness - tl.load(stats + row * 3 + 2), 0.0)
    d_picked, d_entropy = tl.load(d_scores + row * 2), tl.load(d_scores + row * 2 + 1)
    grad = tl.where(column == tl.load(targets + row), d_picked, 0.0)
    grad -= tl.exp(logprob) * (d_picked + d_entropy * (logprob + tl.load(stats + row * 3 + 1)))
    tl.store(d_raw + row * V + column, through_soft_cap(grad, capped, CAP) * (scale * sharpness), column < V)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Tensor, targets: Tensor, scale: float, cap: float, temperature: float) -> Tensor:
        stats = raw.new_empty(len(raw), 3, dtype=torch.float32)
        ctx.settings = float(scale), 1 / temperature, raw.shape[1], cap
        with torch.cuda.device_of(raw):
            forward[(len(raw),)](raw, targets, stats, *ctx.settings, **LAUNCH)
        ctx.save_for_backward(raw, targets, stats)
        return stats[:, :2].clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        raw, targets, stats = ctx.saved_tensors
        d_raw, grid = torch.empty_like(raw), (len(raw), triton.cdiv(raw.shape[1], LAUNCH["BLOCK"]))
        with torch.cuda.device_of(raw):
            backward[grid](raw, targets, stats, grads[0].contiguous(), d_raw, *ctx.settings, **LAUNCH)
        return d_raw, None, None, None, None


def scores(raw: Tensor, targets: Tensor, scale: float, cap: float | None, temperature: float) -> Any:
    """Each target's log-prob and the entropy, of `cap * tanh(scale * raw / cap) / temperature`.

    [N, V], [N] -> [N, 2]
    """
    return _Scores.apply(raw.contiguous(), targets.contiguous(), scale, cap or 0.0, temperature)
