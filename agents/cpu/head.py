"""Log-probs, entropies and their gradient, straight from the output layer's logits, with no copy in float32."""

import math
from typing import Any

import torch
from torch import Tensor

from .launching import Kernel, Operation
from .vectors import FLOAT, LANES, exp, full, function, if_less, load, scratch, store, total


@function
def _distribution(logits: Any, width: int, scale: float) -> tuple[Any, Any]:
    """The log of the softmax's denominator, and the entropy."""
    lanes, tops = scratch(LANES, FLOAT), full(-math.inf)
    for at in range(0, width, LANES):
        logit = load(logits + at) * scale
        tops = if_less(tops, logit, logit, tops)
    store(lanes, tops)
    top = lanes[0]
    for lane in range(LANES):
        top = max(top, lanes[lane])
    mass, moment = full(0), full(0)
    for at in range(0, width, LANES):
        below = load(logits + at) * scale - top
        weight = exp(below)
        mass, moment = mass + weight, moment + weight * below
    return top + math.log(total(mass)), math.log(total(mass)) - total(moment) / total(mass)


@Kernel
def _forward(row: int, out: Any, logits: Any, width: int, scale: float) -> None:
    out[2 * row], out[2 * row + 1] = _distribution(logits + row * width, width, scale)


@Kernel
def _backward(row: int, to_logits: Any, to_out: Any, logits: Any, targets: Any, width: int, scale: float) -> None:
    logits, to_logits, target = logits + row * width, to_logits + row * width, targets[row]
    (log_mass, entropy), to_logprob, to_entropy = (
        _distribution(logits, width, scale),
        to_out[2 * row],
        to_out[2 * row + 1],
    )
    picked = scratch(LANES, FLOAT)
    store(picked, full(0))
    picked[target % LANES] = to_logprob
    for at in range(0, width, LANES):
        logprob = load(logits + at) * scale - log_mass
        grad = exp(logprob) * (0 - to_logprob - (logprob + entropy) * to_entropy)
        store(to_logits + at, (grad + load(picked) if at <= target < at + LANES else grad) * scale)


class _Scores(Operation):
    @staticmethod
    def compute(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        out = logits.new_empty(len(logits), 2, dtype=torch.float32)
        _forward(len(logits), out, logits, logits.shape[1], scale)
        out[:, 0] = logits.gather(1, targets[:, None])[:, 0].float() * scale - out[:, 0]
        return out

    @staticmethod
    def gradients(to_out: Tensor, logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor | None, ...]:
        to_logits = torch.empty_like(logits)
        _backward(len(logits), to_logits, to_out, logits, targets, logits.shape[1], scale)
        return to_logits, None, None


def serves(network: Any) -> bool:
    return network.traits.rule.cap is None and not network.vocabulary % LANES


def scores(network: Any, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Each target's log-prob, and the entropy.  [N, H], [N] -> [N, 2]"""
    scale = network.traits.rule.scale / temperature
    return _Scores.run(network.project(hidden).contiguous(), targets.contiguous(), scale)
